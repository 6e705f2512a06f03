"""Global and shared memory, which check bounds, alignment and races.

Races in shared memory are found with vector clocks. An *agent* is a warp, or an mbarrier, which
stands for the TMA loads that report to it. A clock is `[6, AGENTS]`: row 0 has the time of each
agent that is known to have passed, and row 1 the part of it that a proxy fence has covered. Row 2
has each warp's last `tcgen05.mma` that is known to be over, and the rest carry a `tensor` clock
from one warp's fence to another's (see `tensor_memory`).
"""

import numpy as np

from jaxattn.testing import KernelError, OutOfBoundsError, RaceError

AGENTS = 128
MULTIPLIED, FENCED_TENSOR = 2, slice(3, 6)  # Rows of a clock.
IN_FLIGHT = 2**30  # The time of an asynchronous access that no wait has retired.
SMEM_BASE = 1024  # Swizzles go by the absolute address, so this is aligned to the longest.
_SPACING = 40  # Buffers lie 2**40 bytes apart, so that no stray address reaches another.


def new_clock(rows=6):
    return np.zeros((rows, AGENTS), np.int32)


def swizzled(addresses, span):
    """A swizzle of `span` bytes XORs a shared address's bits from 4 up with those from 7 up."""
    return addresses ^ (((addresses >> 7) & (span // 16 - 1)) << 4)


class Buffer:
    """An operand or a result of a launch."""

    def __init__(self, array, *, writable):
        self.array = np.asarray(array, order="C")
        self.bytes = self.array.reshape(-1).view(np.uint8)
        self.writer = np.full(self.bytes.size, -1, np.int32) if writable else None  # A block.

    @classmethod
    def unwritten(cls, like):
        """All ones, which is NaN in every floating-point type."""
        buffer = cls(np.empty(like.shape, like.dtype), writable=True)
        buffer.bytes[...] = 0xFF
        return buffer


class GlobalMemory:
    def __init__(self, buffers):
        self._buffers = buffers
        self.pointers = [(buffers.index(buffer) + 1) << _SPACING for buffer in buffers]

    def load(self, addresses, width, align):
        """uint8 `[addresses, width]`."""
        which, index = self._locate(addresses, width, align)
        return self._buffers[which].bytes[index]

    def store(self, addresses, data, align, block):
        which, index = self._locate(addresses, data.shape[1], align)
        buffer = self._buffers[which]
        if buffer.writer is None:
            raise KernelError(f"A store into operand {which}, which is an input.")
        earlier = buffer.writer[index]
        if ((earlier >= 0) & (earlier != block)).any():
            raise RaceError(f"Two blocks write the same bytes of operand {which}.")
        buffer.writer[index], buffer.bytes[index] = block, data
        if (buffer.bytes[index] != data).any():
            raise RaceError("Two lanes store different values at one global address.")

    def _locate(self, addresses, width, align):
        which = ((int(addresses[0]) + (1 << _SPACING - 1)) >> _SPACING) - 1  # The nearest.
        if not 0 <= which < len(self._buffers):
            raise OutOfBoundsError(f"The global address {int(addresses[0]):#x} is in no buffer.")
        offsets, size = addresses - self.pointers[which], self._buffers[which].bytes.size
        low, high = offsets.min(), offsets.max() + width
        if low < 0 or high > size:
            raise OutOfBoundsError(f"Bytes {low} to {high} of operand {which}, which has {size}.")
        if (addresses & (align - 1)).any():
            raise KernelError(f"A global access is not aligned to {align} bytes.")
        return which, offsets[:, None] + np.arange(width)


class SharedMemory:
    """One block's. It is tracked in *cells* of two bytes."""

    def __init__(self, size, warps, fill, statements):
        self.end, self._warps, self._statements = SMEM_BASE + size, warps, statements
        count = self.end // 2 + 1
        self._cells = np.full(count, fill, np.uint16)
        self._writer, self._write_pc = np.zeros(count, np.uint8), np.zeros(count, np.int32)
        self.written = np.zeros(count, np.int32)  # When, by its writer's time.
        self.read = np.zeros((2, warps, count), np.int32)  # Ordinarily, and asynchronously.
        self._multiplied = {}  # By warp, the last of its `tcgen05.mma`s to read each cell.

    def cells(self, addresses, width, align):
        """The cells `[addresses, width // 2]` of an access."""
        low, high = addresses.min() - SMEM_BASE, addresses.max() + width - SMEM_BASE
        if low < 0 or high > self.end - SMEM_BASE:
            raise OutOfBoundsError(f"Bytes {low} to {high} of {self.end - SMEM_BASE} shared ones.")
        if (addresses & (align - 1)).any():
            raise KernelError(f"A shared access is not aligned to {align} bytes.")
        if width < 2:
            raise NotImplementedError("A shared access of one byte.")
        return (addresses >> 1)[:, None] + np.arange(width // 2)

    def load(self, warp, cells, *, asynchronous=False):
        """Memory that nothing wrote may be read: right kernels do so for rows that they drop."""
        self._check_writes(warp.clock, cells, asynchronous, "read")
        self.read[int(asynchronous), warp.index][cells] = IN_FLIGHT if asynchronous else warp.now
        return self._cells.take(cells)

    def multiply(self, clock, warp, number, cells):
        """A load by the `tcgen05.mma` that `warp` issued as operation `number`."""
        self._check_writes(clock, cells, True, "read")
        if warp not in self._multiplied:
            self._multiplied[warp] = np.zeros_like(self.written)
        self._multiplied[warp][cells] = number
        return self._cells.take(cells)

    def store(self, warp, cells, data, *, in_flight=False):
        self.write(
            warp.clock, cells, data, warp.index, IN_FLIGHT if in_flight else warp.now, warp.pc
        )
        if (self._cells.take(cells) != data).any():
            raise RaceError("Two lanes store different values at one shared address.")

    def write(self, clock, cells, data, agent, time, pc):
        self._check_writes(clock, cells, agent >= self._warps, "write")
        late = self.read.take(cells.ravel(), axis=2).max(axis=2) > clock[0, : self._warps]
        if late.any():
            asynchronous, warp = np.argwhere(late)[0]
            raise RaceError(
                f"A write near shared byte {2 * cells.min() - SMEM_BASE} is not ordered after "
                f"{'an asynchronous' if asynchronous else 'a'} read by warp {warp}."
            )
        for warp, numbers in self._multiplied.items():
            if numbers.take(cells).max() > clock[MULTIPLIED, warp]:
                raise RaceError(
                    f"A write near shared byte {2 * cells.min() - SMEM_BASE} is not ordered after "
                    f"a tcgen05.mma by warp {warp}."
                )
        self._cells[cells], self._writer[cells] = data, agent
        self.written[cells], self._write_pc[cells] = time, pc

    def _check_writes(self, clock, cells, asynchronous, action):
        writer, written = self._writer.take(cells), self.written.take(cells)
        late, problem = written > clock[0].take(writer), "is not ordered after"
        if asynchronous and not late.any():
            late = (written > clock[1].take(writer)) & (writer < self._warps)
            problem = "has no proxy fence after"
        if late.any():
            cell = cells[late][0]
            raise RaceError(
                f"A {action} of shared byte {2 * cell - SMEM_BASE} {problem} the write at "
                f"{self._statements[self._write_pc[cell]]}."
            )
