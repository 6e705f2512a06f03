"""A kernel's static description: the problem, the tunable parameters, and what follows."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels.scoring import BiasKind
from pallas_kernels.sight import Visibility
from pallas_kernels.target import SMEM_BYTES, Target

ROWS = 64  # Query rows of one computing warpgroup. With tensor memory it has twice as many.
_TMEM_COLUMNS = 512
MAX_HEAD_DIM = 256
_MAX_LATENT = 576, 512  # Of a key, and of the value within it.
_WIDE_HEAD_DIM = 512  # Gemma 4's, which only Hopper takes.
MAX_SOFT_CAP = 1000
RESERVED_SMEM = 1024  # Barriers and alignment.


@dataclasses.dataclass(frozen=True)
class Tuning:
    """What can be varied without changing the result.

    Attributes:
        keys: Keys in one step.
        stages: Steps that shared memory holds at once.
        consumers: Computing warpgroups in a block, each with its own query rows.
        overlap: Run a step's softmax while the last step's values are multiplied (Hopper).
        q_in_registers: Keep the queries in registers rather than shared memory (Hopper).
        blocks_per_sm: How many workers share an SM when keys are split.
        tcgen05: Multiply in tensor memory, and not with `mma` (sm_100a and sm_103a).
    """

    keys: int
    stages: int
    consumers: int = 1
    overlap: bool = False
    q_in_registers: bool = False
    blocks_per_sm: int = 1
    tcgen05: bool = False


class Registers(NamedTuple):
    """Of each thread, by what its warpgroup does."""

    computing: int
    loading: int
    converting: int = 0
    issuing: int = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class Config:
    """One kernel. With `split` it is for decode: a block stays, and takes an equal share of keys.

    Attributes:
        visibility: `None` if a `Sight` says what each token sees; with drafts if `tree`.
        reads_tables: A custom mask or score indexes an array.
        kv_dtype: float8_e4m3fn, int8 or float4_e2m1fn, if the pages are not of `dtype`.
        indexed: Each token is a sequence, whose keys are those that `Paged.listed` has for it.
        latent: A value is the first `v_dim` channels of its key.
        batch_invariant: Every step runs the same instructions, so that a row's bits do not depend
            on which tile it is in.
    """

    target: Target
    split: bool
    kv_heads: int
    group: int
    head_dim: int
    v_dim: int
    page_size: int
    max_q_len: int
    dtype: np.dtype
    visibility: Visibility | None
    tree: bool = False
    soft_cap: float | None = None
    bias: BiasKind | None = None
    custom_mask: bool = False
    custom_score: bool = False
    reads_tables: bool = False
    skip_softmax: bool = False
    kv_dtype: np.dtype | None = None
    latent: bool = False
    indexed: bool = False
    batch_invariant: bool = False
    tuning: Tuning

    @property
    def fp8(self) -> bool:
        return self.kv_dtype == jnp.float8_e4m3fn

    @property
    def fp4(self) -> bool:
        return self.kv_dtype == jnp.float4_e2m1fn

    @property
    def head_scaled(self) -> bool:
        """Whether each KV head has scales, which go into the scores and the output."""
        return self.fp8 or self.fp4

    @property
    def fetches(self) -> bool:
        """Whether rows are loaded one by one, and not as whole pages."""
        return self.indexed or self.fp4

    @property
    def widens(self) -> bool:
        """Whether narrow pages are copied as they are, and then converted."""
        return self.kv_dtype is not None and not self.fetches

    @property
    def stored_dtype(self) -> np.dtype:
        """Of the pages as the kernel takes them: fp8 and fp4 come as their bits."""
        if self.kv_dtype is None:
            return self.dtype
        return jnp.dtype(jnp.uint8) if self.head_scaled else self.kv_dtype

    @property
    def plane_dims(self) -> tuple[int, ...]:
        return (self.head_dim,) if self.latent else (self.head_dim, self.v_dim)

    @property
    def wide(self) -> bool:
        """Whether keys and values of their own are as wide as a latent."""
        return not self.latent and self.head_dim == self.v_dim == _WIDE_HEAD_DIM

    @property
    def rows(self) -> int:
        """Of one consumer."""
        return 2 * ROWS if self.tuning.tcgen05 else ROWS

    @property
    def reads_smem_itself(self) -> bool:
        """Whether the matmul does, as opposed to taking its operands from registers."""
        return self.target.has_wgmma or self.tuning.tcgen05

    @property
    def wide_stages(self) -> int:
        """Of converted tiles. Consumers may be at different steps, or one's two matmuls."""
        return 2 if self.tuning.tcgen05 else self.tuning.consumers

    @property
    def has_start(self) -> bool:
        """Whether a row may see less than everything from key 0 on."""
        return self.visibility is None or self.visibility.reach is not None

    @property
    def copy_rows(self) -> int:
        """Keys in one copy, which lies inside one page and one step."""
        return math.gcd(self.page_size, self.tuning.keys)

    @property
    def column_parts(self) -> int:
        """How many consumers share a row. An output of 512 columns is too wide for one."""
        return 1 if self.v_dim <= MAX_HEAD_DIM else 2

    @property
    def row_parts(self) -> int:
        """How many times `rows` a tile has."""
        if self.column_parts == 1:
            return self.tuning.consumers
        return 2 if self.split and self.max_q_len * self.group > ROWS else 1

    @property
    def blocks_per_worker(self) -> int:
        """Blocks that take parts of the same items side by side, and so share their keys in L2."""
        return self.row_parts * self.column_parts // self.tuning.consumers

    @property
    def too_wide_for_two(self) -> bool:
        """Whether converting narrow pages leaves registers for only one consumer."""
        shares = self.fetches and self.latent and self.column_parts > 1 and self.split
        return self.kv_dtype is not None and self.v_dim > 128 and not shares

    @property
    def relays(self) -> bool:
        """Whether two consumers share rows, and one computes the scores for both."""
        return self.column_parts > 1 and self.tuning.consumers > 1

    @property
    def query_tiles(self) -> int:
        return 1 if self.relays else self.tuning.consumers

    @property
    def has_many_descriptors(self) -> bool:
        return self.head_dim >= MAX_HEAD_DIM and self.target.has_wgmma

    @property
    def own_columns(self) -> int:
        return self.v_dim // self.column_parts

    @property
    def tile_rows(self) -> int:
        return self.rows * self.row_parts

    @property
    def slots(self) -> int:
        """One for each worker that runs at a time; 0 if no segment may be cut."""
        blocks = self.target.sms * self.tuning.blocks_per_sm
        return 0 if self.batch_invariant else max(blocks // self.blocks_per_worker, 1)

    @property
    def slot_rows(self) -> int:
        return min(self.tile_rows, self.max_q_len * self.group) if self.split else self.tile_rows

    @property
    def slot_dtype(self) -> np.dtype:
        """Prefill's slots have many rows, and would double a layer's temporaries in float32."""
        return jnp.dtype(jnp.float32) if self.split else self.dtype

    @property
    def looks_ahead(self) -> bool:
        """Whether a consumer takes the next step's keys while it still holds this one's values."""
        return self.target.has_wgmma and not (self.latent or self.wide or self.skip_softmax)

    @property
    def has_unmasked_loop(self) -> bool:
        """Decode waits for memory anyway, and a second loop makes large heads spill."""
        widest = MAX_HEAD_DIM if self.reads_smem_itself else 128
        if self.batch_invariant or self.custom_mask or self.v_dim > widest:
            return False
        return not self.split or self.tree or self.row_parts > 1 or self.tuning.tcgen05

    @property
    def helpers(self) -> int:
        """Warpgroups that load or convert. Two consumers of a latent leave registers for one."""
        return self.target.has_tma * (1 + (self.kv_dtype is not None and not self.relays))

    @property
    def warpgroups(self) -> int:
        return self.tuning.consumers + self.helpers + self.tuning.tcgen05

    @property
    def registers(self) -> Registers | None:
        """How the warpgroups share them, if an even share is too few for a consumer."""
        if self.warpgroups < 3:
            return None
        if self.tuning.tcgen05:
            if self.kv_dtype is not None:
                return Registers(216, 120, 120, 56) if self.fetches else Registers(216, 80, 168, 48)
            return (
                Registers(208, 56, 0, 40)
                if self.tuning.consumers > 1
                else Registers(256, 120, 0, 120)
            )
        if self.kv_dtype is None:
            return Registers(224, 56) if self.split else Registers(232, 40)
        if self.tuning.consumers > 1:
            return Registers(208, 88) if self.relays else Registers(216, 40, 40)
        return Registers(256, 120, 120) if self.fetches else Registers(256, 80, 168)

    def refusal(self) -> str | None:
        """Why no kernel can be built for this, if none can."""
        own = self.tcgen05_refusal() if self.tuning.tcgen05 else self._tuning_refusal()
        return self._shape_refusal() or own or self._smem_refusal()

    def tcgen05_refusal(self) -> str | None:
        tuning = self.tuning
        if not self.target.has_tcgen05:
            return f"{tuning} needs a GPU with tensor memory"
        if self.latent or self.indexed or self.skip_softmax:
            return "the tcgen05 kernel has no MLA, chosen keys or skip-softmax"
        if any(size % 64 or size > MAX_HEAD_DIM for size in self.plane_dims):
            return f"the tcgen05 kernel takes head sizes in multiples of 64 up to {MAX_HEAD_DIM}"
        if tuning.keys not in (64, 128) or tuning.stages < 1:
            return f"{tuning} needs 64 or 128 keys, and a stage"
        if tuning.overlap or tuning.q_in_registers or tuning.blocks_per_sm != 1:
            return f"{tuning} needs an SM for each block, and has none of Hopper's options"
        if not 1 <= tuning.consumers <= self.most_in_tensor_memory:
            return f"{tuning} has too many consumers for tensor memory, or for the registers"
        return None

    @property
    def most_in_tensor_memory(self) -> int:
        """Consumers. Each has its sum there, beside two buffers of scores."""
        fit = (_TMEM_COLUMNS - 2 * self.tuning.keys) // self.v_dim
        return min(fit, 2 if self.kv_dtype is None else 1)

    def _shape_refusal(self) -> str | None:
        if self.dtype not in (jnp.bfloat16, jnp.float16):
            return f"the tensor cores take bfloat16 or float16, not {self.dtype}"
        # `cp.async` spreads a copy over all 128 threads, which needs at least 16 rows of 64.
        columns, rows = (16, 8) if self.target.has_tma else (64, 16)
        columns = 64 if self.latent else columns * 2 // self.stored_dtype.itemsize
        if self.fetches:
            columns, rows = 64 if self.latent or self.kv_dtype is None else 32, 1
        for size, most in zip((self.head_dim, self.v_dim), _MAX_LATENT, strict=True):
            most = most if self.latent else MAX_HEAD_DIM
            if size % columns or (size > most and not (self.wide and self.target.has_wgmma)):
                also = f", or both {_WIDE_HEAD_DIM} on Hopper" * (size > most and not self.latent)
                return f"head sizes must be multiples of {columns} up to {most}{also}, not {size}"
        if self.latent and self.own_columns % 64:
            return f"a latent wider than {MAX_HEAD_DIM} must be a multiple of 128, not {self.v_dim}"
        if self.page_size % rows:
            return f"page_size must be a multiple of {rows}, not {self.page_size}"
        if self.soft_cap is not None and self.soft_cap > MAX_SOFT_CAP:
            return f"a soft_cap above {MAX_SOFT_CAP} would round small logits too much"
        return None

    def _tuning_refusal(self) -> str | None:
        tuning = self.tuning
        sizes = (
            [64, 128, 256]
            if self.target.has_wgmma and not (self.wide and self.widens)
            else [32, 64, 128]
        )
        sizes = [size for size in sizes if size <= 128 or self.kv_dtype is None]
        if tuning.keys not in sizes or tuning.stages < 1 + tuning.overlap:
            return f"{tuning} needs keys in {sizes}, and a stage for each step in flight"
        if not 1 <= tuning.consumers <= 1 + self.target.has_tma:
            return f"{tuning} has too many consumers: a GPU with TMA can have two"
        if tuning.consumers > 1 and self.slot_rows < ROWS and not self.relays:
            return f"{tuning} has too many consumers: decode has too few rows for two"
        if tuning.consumers > 1 and self.too_wide_for_two:
            return f"{tuning} has too many consumers for 8-bit pages of this size"
        if (tuning.q_in_registers or self.relays) and not self.target.has_wgmma:
            return f"{tuning} needs Hopper's matmul"
        if tuning.overlap and (not self.looks_ahead or self.kv_dtype is not None):
            return f"{tuning} needs Hopper's matmul, and 16-bit keys and values of their own"
        return None

    def _smem_refusal(self) -> str | None:
        if (needed := self._smem_bytes()) > SMEM_BYTES[self.target.arch]:
            return f"it needs {needed // 1024} KiB of shared memory, and the GPU has less"
        return None

    def _smem_bytes(self) -> int:
        tuning, step = self.tuning, self.tuning.keys * sum(self.plane_dims)
        weights = self.relays if self.reads_smem_itself else tuning.consumers
        elements = self.rows * (weights * tuning.keys + self.query_tiles * self.head_dim)
        elements += self.wide_stages * step * self.widens
        in_ring = self.stored_dtype if self.widens else self.dtype
        other = tuning.stages * step * in_ring.itemsize + 1024 * self.relays
        other += 1024 * (self.kv_dtype == jnp.int8)  # One step's scales, padded as Pallas pads.
        return elements * self.dtype.itemsize + other + RESERVED_SMEM
