"""Buffers, views of them, and the record of who touched each element."""

import dataclasses
import enum
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax._src.state.indexing import NDIndexer
from jax._src.state.types import ReshapeTransform, TransposeTransform
from jax.dtypes import itemsize_bits
from jax.experimental import pallas as pl

from jaxattn.testing._failures import OutOfBoundsError, RaceError
from jaxattn.testing._simulator.ordering import Block, Clock, Kind, Stream, Warpgroup
from jaxattn.testing._simulator.unions import ExtractAliasedRef, Member

_ASYNC_PROXY = frozenset({Kind.WGMMA, Kind.MMA_SHARED, Kind.TMA_LOAD, Kind.TMA_STORE_READ})
_OUTLASTING = _ASYNC_PROXY | {Kind.MMA_TENSOR, Kind.TMEM_STORE}
_UNTIL_COMMIT = "A tcgen05_mma runs until a barrier_wait sees it committed."
_BETWEEN_THREADS = " Only barriers with orders_tensor_core=True tell another thread so."
_REMEDIES = {
    Kind.THREAD: "Order the two with a barrier.",
    Kind.COMMITTED: "A commit_smem must come between the two.",
    Kind.WGMMA: "A wgmma runs until a wgmma_wait, or a read of an accumulator, retires it.",
    Kind.CP_ASYNC: "The copy runs until a wait_gmem_to_smem retires it.",
    Kind.TMA_LOAD: "The copy runs until a barrier_wait sees its phase complete.",
    Kind.TMA_STORE_READ: "The copy runs until a wait_smem_to_gmem retires it.",
    Kind.TMA_STORE_WRITE: "The copy writes until a full wait_smem_to_gmem retires it.",
    Kind.MMA_SHARED: _UNTIL_COMMIT,
    Kind.MMA_TENSOR: _UNTIL_COMMIT + _BETWEEN_THREADS,
    Kind.TMEM_LOAD: "The load reads until a wait_load_tmem." + _BETWEEN_THREADS,
    Kind.TMEM_STORE: "The store writes until a commit_tmem." + _BETWEEN_THREADS,
    Kind.OTHER_BLOCK: "Blocks run in any order, so they cannot share what one of them writes.",
}


class Space(enum.Enum):
    GLOBAL = "global memory"
    SHARED = "shared memory"
    TENSOR = "tensor memory"
    REGISTERS = "registers"


def poison(shape: Sequence[int], dtype: Any) -> np.ndarray:
    """What uninitialised memory holds: NaN, or the largest integer."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.full(shape, jnp.iinfo(dtype).max, dtype)
    return np.full(shape, np.nan, dtype)


@dataclasses.dataclass(eq=False)
class Buffer:
    """An allocation, and for each stream the last event that read or wrote each element."""

    name: str
    space: Space
    data: np.ndarray
    operand: int | None = None  # Its position among the kernel's inputs.
    read_only: bool = False
    tilings: dict[Any, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    """Keyed by the transform that selects a member of a `RefUnion`, or by None."""
    members: dict[Any, Member] = dataclasses.field(default_factory=dict)
    """Keyed likewise."""

    def __post_init__(self) -> None:
        self._bytes = self.data.reshape(-1).view(np.uint8)
        self._events: dict[tuple[Stream, bool], np.ndarray] = {}
        self._latest: dict[tuple[Stream, bool], int] = {}
        self._in_this_block: list[tuple[View, bool, int]] = []
        self.whole = View.of(self, 0, self.data.shape, self.data.dtype)

    def __str__(self) -> str:
        return f"{self.name} ({self.data.dtype}{list(self.data.shape)} in {self.space.value})"

    def access(
        self, view: "View", group: Warpgroup, stream: Stream, event: int, *, write: bool
    ) -> np.ndarray:
        """Returns the elements of `view`, if every conflicting access is known to be over."""
        if not self.read_only:
            self._check(view, group, stream, event, write)
            self._mark(view, stream, write, event)
            if self.space is Space.GLOBAL:
                self._in_this_block.append((view, write, event))
        return np.ndarray(view.shape, view.dtype, self._bytes, view.offset, view.strides)

    def end_block(self) -> None:
        """Makes the finished block's accesses conflict with those of all later blocks."""
        for view, write, event in self._in_this_block:
            self._mark(view, Stream(Kind.OTHER_BLOCK, 0), write, event)
        self._in_this_block.clear()

    def end_launch(self) -> None:
        """Breaks the cycle through `whole`, or a copy of a pool would wait for Python's GC."""
        del self.whole

    def last_read(self, stream: Stream) -> int:
        return self._latest.get((stream, False), 0)

    def free(self, block: Block, clock: Clock) -> None:
        """Checks that copies and matmuls are known to have finished with this buffer."""
        for (stream, _), event in self._latest.items():
            if stream.kind in _OUTLASTING and event > clock.get(stream, 0):
                raise RaceError(
                    f"Race on {self}: it is freed while still in use.\n"
                    f"  {block.events[event - 1]}\n{_REMEDIES[stream.kind]}"
                )

    def _check(self, view: "View", group: Warpgroup, by: Stream, event: int, write: bool) -> None:
        needs_commit = self.space is Space.SHARED and by.kind in _ASYNC_PROXY
        for key, latest in self._latest.items():
            stream, wrote = key
            if not (write or wrote):
                continue
            if stream == by and (self.space is Space.REGISTERS or by.kind is Kind.MMA_TENSOR):
                continue  # One thread's matmuls run in order.
            required = stream
            if needs_commit and stream.kind is Kind.THREAD:
                required = Stream(Kind.COMMITTED, stream.owner)
            floor = 0 if stream.kind is Kind.OTHER_BLOCK else group.block.start
            known = max(group.clock.get(required, 0), floor)
            if latest <= known:
                continue
            earlier = int(self._elements(self._events[key], view)[view.picked].max(initial=0))
            if earlier > known:
                cause = stream if earlier > group.clock.get(stream, 0) else required
                events = group.block.events
                raise RaceError(
                    f"Race on {self}: these accesses overlap and nothing orders them.\n"
                    f"  {events[earlier - 1]}\n  {events[event - 1]}\n{_REMEDIES[cause.kind]}"
                )

    def _mark(self, view: "View", stream: Stream, write: bool, event: int) -> None:
        key = stream, write
        if key not in self._events:
            self._events[key] = np.zeros(self.data.size, np.int32)
        self._elements(self._events[key], view)[view.picked] = event
        self._latest[key] = event

    def _elements(self, events: np.ndarray, view: "View") -> np.ndarray:
        """The entries of `events` under `view`. A union may have several for an element."""
        size, width = self.data.itemsize, events.itemsize
        shape = (*view.shape, view.dtype.itemsize // size)
        strides = [stride // size * width for stride in view.strides] + [width]
        return np.ndarray(shape, events.dtype, events, view.offset // size * width, strides)


class View(NamedTuple):
    """A strided window on a buffer, in bytes, which may reach outside it."""

    buffer: Buffer
    dtype: np.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    valid: tuple[tuple[int, int], ...]  # Per axis, the range of indices inside the buffer.
    missed: bool = False  # An axis that is now indexed away was out of range.
    negative: bool = False  # Some index was below zero.
    member: Any = None  # Which member of a `RefUnion` this is.
    picked: Any = ...  # Arrays of indices, if an access is to only those elements.

    @classmethod
    def of(
        cls,
        buffer: Buffer,
        offset: int,
        shape: Sequence[int],
        dtype: Any,
        strides: tuple[int, ...] | None = None,
    ) -> "View":
        dtype = np.dtype(dtype)
        if strides is None:
            strides = tuple(dtype.itemsize * math.prod(shape[i + 1 :]) for i in range(len(shape)))
        return cls(buffer, dtype, offset, tuple(shape), strides, tuple((0, n) for n in shape))

    @property
    def nbytes(self) -> int:
        return -(-math.prod(self.shape) * itemsize_bits(self.dtype) // 8)

    def inside(self) -> bool:
        if self.missed:
            return False
        for size, (lo, hi) in zip(self.shape, self.valid, strict=True):
            if lo > 0 or size > hi:
                return False
        return True

    def require_inside(self, group: Warpgroup, action: str) -> "View":
        if not self.inside():
            raise OutOfBoundsError(
                f"An access of shape {list(self.shape)} is out of bounds of {self.buffer}: it "
                f"starts at flat index {self.offset // self.dtype.itemsize}.\n"
                f"  {group.describe(action)}"
            )
        return self

    def clipped(self) -> tuple["View", tuple[Any, ...]] | None:
        """The part inside the buffer, and where it lies in this view; None if there is none."""
        spans = [(max(a, 0), min(b, n)) for n, (a, b) in zip(self.shape, self.valid, strict=True)]
        if self.missed or any(lo >= hi for lo, hi in spans):
            return None
        part = self.select([(lo, hi - lo, 1) for lo, hi in spans])
        return part, (*(slice(*span) for span in spans), ...)

    def select(self, indices: Sequence[tuple[int, int | None, int]]) -> "View":
        """Takes (start, size, step) along each axis. A size of None drops the axis."""
        offset, missed, negative = self.offset, self.missed, self.negative
        shape, strides, valid = [], [], []
        for (start, size, step), stride, (lo, hi) in zip(
            indices, self.strides, self.valid, strict=True
        ):
            offset += start * stride
            negative |= start < lo
            if size is None:
                missed |= not lo <= start < hi
            else:
                shape.append(size)
                strides.append(stride * step)
                valid.append((-((start - lo) // step), -((start - hi) // step)))
        axes = tuple(shape), tuple(strides), tuple(valid)
        return View(self.buffer, self.dtype, offset, *axes, missed, negative, self.member)

    def transpose(self, order: Sequence[int]) -> "View":
        return self._replace(
            shape=tuple(self.shape[i] for i in order),
            strides=tuple(self.strides[i] for i in order),
            valid=tuple(self.valid[i] for i in order),
        )

    def reshape(self, shape: Sequence[int]) -> "View":
        # Only the strides of this stand-in are ever read.
        old = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), self.shape, self.strides)
        try:
            strides = old.reshape(shape, copy=False).strides
        except ValueError:
            raise NotImplementedError(
                f"interpret_gpu cannot reshape a strided slice of {self.buffer} to {shape}."
            ) from None
        valid = tuple((0, n) for n in shape)
        return self._replace(
            shape=tuple(shape), strides=strides, valid=valid, missed=not self.inside()
        )


@dataclasses.dataclass(frozen=True)
class _Operand:
    """Stands for a traced index: its position among an equation's operands."""

    position: int


Locator = Callable[[Sequence[Any]], View]


def locator(ref: int, tree: Any, first_index: int) -> Locator:
    """Returns a function from an equation's operands to the view that it names.

    Args:
      ref: The position of the buffer among the operands.
      tree: The tree structure of the buffer's transforms.
      first_index: The position of that tree's first leaf.
    """
    leaves = [_Operand(first_index + i) for i in range(tree.num_leaves)]
    steps = [_transformation(transform) for transform in tree.unflatten(leaves) or ()]

    def locate(operands: Sequence[Any]) -> View:
        view = operands[ref].whole
        for step in steps:
            view = step(view, operands)
        return view

    return locate


def _transformation(transform: Any) -> Callable[[View, Sequence[Any]], View]:
    match transform:
        case NDIndexer() if not transform.int_indexer_shape:
            axes = [
                (i.start, i.size, i.stride) if isinstance(i, pl.Slice) else (i, None, 1)
                for i in transform.indices
            ]
            return lambda view, operands: view.select(
                [(_resolve(i, operands), _resolve(n, operands), step) for i, n, step in axes]
            )
        case TransposeTransform():
            return lambda view, _: view.transpose(transform.permutation)
        case ReshapeTransform():
            return lambda view, _: view.reshape(transform.shape)
        case ExtractAliasedRef():
            return lambda view, _: View.of(view.buffer, *view.buffer.members[transform])._replace(
                member=transform
            )
    what = "an array of indices" if isinstance(transform, NDIndexer) else type(transform).__name__
    raise NotImplementedError(f"interpret_gpu cannot apply {what} to a ref.")


def _resolve(index: Any, operands: Sequence[Any]) -> Any:
    return int(operands[index.position]) if type(index) is _Operand else index
