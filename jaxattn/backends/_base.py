"""What a backend is given, and what it must do."""

import abc
import dataclasses
from typing import Any

import jax
import numpy as np

from jaxattn._batch import Batch, Pages
from jaxattn._masks import Mask
from jaxattn.cache import PlaneSpec, PoolSpec
from pallas_kernels import Target, current_target


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """Everything static about one attention call, as one device sees it. Hashable.

    Attributes:
        tokens: Rows of `q`, padding included.
        max_q_len: No sequence has more new tokens than this. 1 is a pure decode step.
        pools: All pools of the cache being read; empty for `paged_attention`.
        extra: The layer's planes beyond key and value, which `run` finds in `pages.extra`.
        gpu: The NVIDIA GPU to trace for, or `None` on any other device.
    """

    tokens: int
    seqs: int
    max_q_len: int
    heads: int
    kv_heads: int
    head_dim: int
    v_dim: int
    page_size: int
    dtype: np.dtype
    mask: Mask
    pools: tuple[PoolSpec, ...] = ()
    extra: tuple[PlaneSpec, ...] = ()
    gpu: Target | None = dataclasses.field(default_factory=current_target)

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.heads // self.kv_heads


class Backend(abc.ABC):
    """One way to compute paged attention. `plan` and `run` are traced, so they must be pure."""

    single_pool: bool = False
    """Set it to refuse a cache whose layers do not all share one page table."""

    def supports(self, problem: Problem) -> str | None:
        """`None` if this backend can run `problem`, else the reason why not."""
        return None

    def plan(self, problem: Problem, batch: Batch) -> Any:
        """Work that all layers of a step can share, as a pytree of arrays for `run`."""
        return ()

    @abc.abstractmethod
    def run(
        self,
        problem: Problem,
        plan: Any,
        batch: Batch,
        q: jax.Array,
        pages: Pages,
        scale: float | jax.Array,
    ) -> tuple[jax.Array, jax.Array]:
        """Attends `q` `[tokens, heads, head_dim]` to the pages.

        Slots that no query sees, and their table entries, may hold anything.

        Returns:
            The output `[tokens, heads, v_dim]` in `q`'s dtype, and the float32 log-sum-exp
            `[tokens, heads]`. They are 0 and -inf for padding, and for a row that sees no key.
        """
