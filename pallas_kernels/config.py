"""A kernel's static description: the problem, the tunable parameters, and what follows."""

import dataclasses
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from pallas_kernels import limits
from pallas_kernels.limits import MAX_HEAD_DIM
from pallas_kernels.scoring import BiasKind
from pallas_kernels.sight import Visibility
from pallas_kernels.target import Target

ROWS = 64  # Query rows of one computing warpgroup. With tensor memory it has twice as many.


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
        return not self.latent and self.head_dim == self.v_dim == limits.WIDE_HEAD_DIM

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
        return self.head_dim >= MAX_HEAD_DIM and self.reads_smem_itself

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
                return Registers(208, 120, 120, 64) if self.fetches else Registers(208, 80, 160, 64)
            two = self.tuning.consumers > 1
            return Registers(216, 40, issuing=40) if two else Registers(248, 96, issuing=160)
        if self.kv_dtype is None:
            return Registers(224, 56) if self.split else Registers(232, 40)
        if self.tuning.consumers > 1:
            return Registers(208, 88) if self.relays else Registers(216, 40, 40)
        return Registers(256, 120, 120) if self.fetches else Registers(256, 80, 168)

    def refusal(self) -> str | None:
        """Why no kernel can be built for this, if none can."""
        return limits.refusal(self)
