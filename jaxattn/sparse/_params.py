"""What an algorithm is once lowered, and what it is given to work with."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, NamedTuple

import jax

from jaxattn._core.batch import Batch, Pages
from jaxattn._core.formats import PlaneSpec
from jaxattn._core.layer_spec import LayerSpec
from pallas_kernels.merge import Partial
from pallas_kernels.sight import Sight


@dataclasses.dataclass(frozen=True)
class Call(abc.ABC):
    """One layer's attention on one device, inside `jit`. Its methods are the ways to finish it.

    Each returns `(out, lse)`, and keeps the caller's backend, mask and options.

    Attributes:
        q: `[tokens, heads, dim]`, packed.
        pages: With the step's keys and values in them, and the algorithm's planes in `extra`.
        batch: The sequences' lengths, and where each starts in `q`.
        max_q_len: A static bound on one sequence's new tokens. 1 is a pure decode step.
        scale: Multiplies `q · k`.
        inputs: The `sparse_inputs` of `attend`, each with a row for each row of `q`.
        prompt_lens: int32 `[seqs]`: how many of each sequence's first keys are its prompt's. Only
            a manager's steps have it, for params that are not `recomputable` or that evict.
        state_rows: int32 `[seqs]`: each sequence's index into the `Params.prompt_state` arrays,
            which are in `pages.extra`. `None` if the cache evicts from no prompt.
    """

    q: jax.Array
    pages: Pages
    batch: Batch
    max_q_len: int
    scale: float | jax.Array
    inputs: Mapping[str, jax.Array]
    _: dataclasses.KW_ONLY
    prompt_lens: jax.Array | None = None
    state_rows: jax.Array | None = None

    @property
    def _decoding(self) -> jax.Array:
        """bool `[seqs]`: those that `when_decoding` picks out."""
        one = self.batch.spans.tokens == 1
        return one if self.prompt_lens is None else one & (self.batch.kv_lens > self.prompt_lens)

    @property
    @abc.abstractmethod
    def sight(self) -> Sight:
        """Each row's position, and the keys that the mask lets it see."""

    @abc.abstractmethod
    def dense(self, skip_below: jax.Array | None = None) -> Partial:
        """Over every visible key. `skip_below` is that of `Scoring`, and needs `Params.skips`."""

    @abc.abstractmethod
    def within(self, *ranges: tuple[Any, Any]) -> Partial:
        """Over the keys in some disjoint ranges `(start, stop)`: numbers, or int32 `[tokens]`."""

    @abc.abstractmethod
    def over_pages(self, columns: jax.Array) -> Partial:
        """Over some pages: int32 `[seqs, kv_heads, n]`, as in `ChosenPages`."""

    @abc.abstractmethod
    def over_keys(self, indices: jax.Array) -> Partial:
        """Over some keys: int32 `[tokens, n]`, as in `ChosenKeys`."""

    @abc.abstractmethod
    def only(self, seqs: jax.Array) -> "Call":
        """The same call, in which the sequences that are not in bool `seqs` have no keys."""

    @abc.abstractmethod
    def when_decoding(self, finish: Callable[["Call"], Partial]) -> Partial:
        """Dense, except for the sequences that have one new token, past any `prompt_lens`.

        `finish` gets a call with only those, in front of any padding: row `i` is sequence `i`'s.
        """


class Keeps(NamedTuple):
    """The keys that an algorithm can still read. The cache gives back the pages of the others.

    Attributes:
        window: No query reads a key before the last this many up to its own, but for sink tokens.
        sink_tokens: How many of a sequence's first keys stay, although they are behind the window.
        prompt_budget: A longer prompt is compacted to this many keys once it has been read; see
            `Params.choose_kept`. A `Call` then counts keys and positions without the evicted ones.
        prompt_tail: How many of such a prompt's last tokens `Params.write` must see.
    """

    window: int | None = None
    sink_tokens: int = 0
    prompt_budget: int | None = None
    prompt_tail: int = 1


class StateSpec(NamedTuple):
    """An array of `[kv_heads, *shape]` that a layer stores for each sequence, as `role`.

    `dtype` is by default the cache's.
    """

    role: str
    shape: tuple[int, ...]
    dtype: Any = None


class Params(abc.ABC):
    """A sparse algorithm as a trace sees it. Subclass it as a frozen dataclass.

    Only `attend` is required. Equal params share a compilation, so every field must be hashable.

    Attributes:
        in_encoder: Whether it applies to attention with no cache. If not, that is dense.
        skips: Whether it passes `skip_below` to `Call.dense`.
        takes_bias: Whether it works with `bias`. `Call.over_pages` and `Call.over_keys` do not.
        recomputable: Whether prefilling a sequence's tokens again gives the cache that decoding
            them gave. If not, a scheduler must preempt by suspending. Only this one defaults to
            true.
        whole_groups: Whether the query heads of a KV head choose together, and so must be on one
            device.
        input_names: The `sparse_inputs` that `attend` must be given.
    """

    in_encoder: ClassVar[bool] = False
    skips: ClassVar[bool] = False
    takes_bias: ClassVar[bool] = False
    recomputable: ClassVar[bool] = True
    whole_groups: ClassVar[bool] = False
    input_names: ClassVar[tuple[str, ...]] = ()

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)

    def for_layer(self, index: int, layer: LayerSpec, spec: Any) -> "Params | None":
        """The params of one self-attention layer of a `CacheSpec`, or `None` to leave it dense.

        Raises `ValueError` if they do not suit it. By default, layers with a window stay dense.
        """
        reach = min(filter(None, (layer.window, layer.chunk, spec.max_seq_len)))
        return self if reach == spec.max_seq_len else None

    def keeps(self) -> Keeps:
        """What a layer's pool must hold of each sequence. By default, everything."""
        return Keeps()

    def planes(self, layer: LayerSpec) -> tuple[PlaneSpec, ...]:
        """What a layer stores for the algorithm, beside its keys and values."""
        return ()

    def prompt_state(self, layer: LayerSpec) -> tuple[StateSpec, ...]:
        """What `write` gathers from a prompt's tail for `choose_kept`. It follows the sequence."""
        return ()

    def choose_kept(
        self, pages: Pages, state: Mapping[str, jax.Array], length: jax.Array
    ) -> jax.Array:
        """int32 `[kv_heads, prompt_budget]`: the keys that stay of a prompt of `length`, in order.

        The prompt is sequence 0 of `pages`, and `state` is its own.
        """
        raise NotImplementedError(f"{type(self).__name__} has a prompt_budget but no choose_kept.")

    def summarise(self, pages: Pages, batch: Batch, tokens: int) -> Pages:
        """Rewrites the planes that have a row for several tokens, for `batch`'s new keys.

        The cache calls it on a compacted prompt, having moved the other planes. `tokens` is a
        static bound on the new keys.
        """
        return pages

    def ranges(self, sight: Sight) -> list[tuple[Any, Any]] | None:
        """Those that `attend` passes to `Call.within`, if that is all it does.

        Only then does the algorithm have a gradient.
        """
        return None

    def write(self, call: Call) -> Pages:
        """`call.pages` with its planes and state up to date. It runs just before `attend`."""
        return call.pages

    @abc.abstractmethod
    def attend(self, call: Call) -> Partial:
        """Chooses keys, and attends to them through one of `call`'s methods."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ChosenPages:
    """For `paged_attention`: each KV head of each sequence reads only the pages listed for it.

    `columns` is int32 `[seqs, kv_heads, n]`: columns of the page table, in any order. One that is
    negative, repeated, or past the sequence's end is ignored. The mask still applies.
    """

    columns: jax.Array


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ChosenKeys:
    """For `paged_attention`: each token reads only the keys listed for it, with all its heads.

    `indices` is int32 `[tokens, n]`: places in its sequence, in any order. One that is negative,
    repeated or masked is ignored.
    """

    indices: jax.Array
