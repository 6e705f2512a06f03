"""What a backend is given, and what it must do."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxattn._core.batch import Batch, New, Pages
from jaxattn._core.formats import FORMATS
from jaxattn._core.masks import Causal, Full
from jaxattn.backends._recurrence import Inputs, Recurrence, RowsRun, Rule
from jaxattn.cache import PlaneSpec, PoolSpec
from jaxattn.sparse import Call, Params
from pallas_kernels import Target, current_target
from pallas_kernels.backward.operands import Backward, Gradients, Wanted
from pallas_kernels.functions import Signature
from pallas_kernels.recurrent.operands import States
from pallas_kernels.scoring import BiasKind, Scoring
from pallas_kernels.sight import Sight, Visibility

_FLAGS: tuple[str, ...] = "tree", "soft_cap", "sinks", "skip_softmax", "latent", "batch_invariant"
_FLAGS += "custom_mask", "custom_score"
FEATURES = frozenset(
    {*_FLAGS, "sight", "chunk", *(kind.value for kind in BiasKind)}
    | {each.feature for each in FORMATS.values() if each.feature}
)
SparseRun = Callable[[Call, Scoring], tuple[jax.Array, jax.Array]]
KeysRun = Callable[[Call, Scoring, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Problem:
    """Everything static about one attention call, as one device sees it. Hashable.

    Attributes:
        tokens: Rows of `q`, padding included.
        max_q_len: No sequence has more new tokens than this. 1 is a pure decode step.
        mask: `None` if the batch's `sight` says what each row sees.
        tree: Whether that sight has drafts.
        sinks, bias, skip_softmax: What `run` finds in its `scoring`.
        kv_dtype: float8_e4m3fn, int8 or float4_e2m1fn, if the pages are `Quantized`.
        latent: There are no value pages: a value is the first `v_dim` channels of its key.
        batch_invariant: A row's bits must depend on nothing but its query and the keys it sees.
        few_tiles: A hint that the queries, however grouped, are too few to fill a GPU.
        pools: All pools of the cache being read; empty for `paged_attention`.
        extra: The layer's planes beyond key and value, which `run` finds in `pages.extra`.
        custom_mask, custom_score: The user's functions, which `scoring.bias.apply` calls.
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
    mask: Causal | Full | None
    tree: bool = False
    soft_cap: float | None = None
    sinks: bool = False
    bias: BiasKind | None = None
    skip_softmax: bool = False
    kv_dtype: np.dtype | None = None
    latent: bool = False
    batch_invariant: bool = False
    few_tiles: bool = False
    pools: tuple[PoolSpec, ...] = ()
    extra: tuple[PlaneSpec, ...] = ()
    custom_mask: Signature | None = None
    custom_score: Signature | None = None
    gpu: Target | None = dataclasses.field(default_factory=current_target)

    @property
    def group(self) -> int:
        """Query heads per KV head."""
        return self.heads // self.kv_heads

    @property
    def features(self) -> frozenset[str]:
        """Those of `FEATURES` that this call uses."""
        stored = FORMATS[None if self.kv_dtype is None else np.dtype(self.kv_dtype)]
        mask = "sight" if self.mask is None else "chunk" if self.mask.visibility.chunk else None
        used = mask, None if self.bias is None else self.bias.value, stored.feature
        return frozenset(filter(None, used)).union(name for name in _FLAGS if getattr(self, name))

    def sight(self, batch: Batch) -> Sight:
        """Each row's position and the keys that it sees, whatever the mask. Padding sees none."""
        if self.mask is not None:
            return self.mask.sight(batch, self.tokens)
        assert batch.sight is not None
        return batch.sight

    def rule_or_sight(self, batch: Batch) -> Visibility | Sight:
        """The same as the schedule takes it, which is cheaper if there is a static rule."""
        return self.sight(batch) if self.mask is None else self.mask.visibility


class Backend(abc.ABC):
    """One way to compute paged attention. `plan` and `run` are traced, so they must be pure.

    Attributes:
        features: Those of `FEATURES` that it implements. A call that uses another is refused.
            List them by name, since `FEATURES` grows.
        single_pool: Set it to refuse a cache whose layers do not all share one page table.
    """

    features: frozenset[str] = frozenset()
    single_pool: bool = False

    def supports(self, problem: Problem) -> str | None:
        """`None` if this backend can run `problem`, else the reason why not."""
        return None

    def variant(self, problem: Problem) -> str | None:
        """Which of its kernels would run, for `ja.backends.describe`, if it has a choice."""
        return None

    def plan(self, problem: Problem, batch: Batch) -> Any:
        """Work that all layers of a step can share, as a pytree of arrays for `run`."""
        return ()

    def append_step(
        self, problem: Problem, plan: Any, batch: Batch, pages: Pages, new: New
    ) -> Pages:
        """Writes `attend`'s `new.k`, `new.v` and `new.extra` before `run`. XLA's scatters do."""
        return pages.append(batch, *new)

    def own_sparse(self, problem: Problem, params: Params) -> SparseRun | None:
        """A function of `(call, scoring)` that is a faster way to `params.attend(call)`, if any."""
        return None

    def own_keys(self, problem: Problem) -> KeysRun | None:
        """A way to attend to each token's own list of keys where they lie, if there is one.

        It takes the call, its scoring, int32 `[tokens, n]` of distinct visible keys, and how many
        of each token's count. Without one, the keys are copied into new pages for `run`.
        """
        return None

    def supports_backward(self, problem: Problem) -> str | None:
        """Like `supports`, for `backward`."""
        return "it has no backward pass"

    def backward(self, problem: Problem, operands: Backward, wanted: Wanted) -> Gradients:
        """The gradients of a call with no cache, whichever backend ran it forward."""
        raise NotImplementedError

    def recur_rows(self, rule: Rule) -> RowsRun | None:
        """A function that runs a recurrent layer with no cache, if there is one.

        It takes inputs `[B, T, ...]`, which tokens are valid, and their positions. It returns the
        output, and JAX must be able to differentiate it.
        """
        return None

    def supports_recurrence(self, problem: Recurrence) -> str | None:
        """Like `supports`, for `recur`."""
        return f"it does not implement {problem.rule}"

    def recur(
        self, problem: Recurrence, batch: Batch, inputs: Inputs, states: States
    ) -> tuple[jax.Array, jax.Array]:
        """Runs a recurrent layer's step, with `Gated` or `Convolved` inputs.

        Returns:
            The output, which is like `inputs.v` or `inputs.x` and 0 for padding, and `states.pool`
            with the step's writes.
        """
        raise NotImplementedError

    @abc.abstractmethod
    def run(
        self,
        problem: Problem,
        plan: Any,
        batch: Batch,
        q: jax.Array,
        pages: Pages,
        scoring: Scoring,
    ) -> tuple[jax.Array, jax.Array]:
        """Attends `q` `[tokens, heads, head_dim]` to the pages.

        Slots that no query sees, and their table entries, may hold anything.

        Returns:
            The output `[tokens, heads, v_dim]` in `q`'s dtype, and the float32 log-sum-exp
            `[tokens, heads]`. They are 0 and -inf for padding, and for a row that sees no key;
            that row's log-sum-exp is its sink's logit, if it has one.
        """
