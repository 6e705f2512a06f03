"""RocketKV: evicts most of a long prompt for good, and then picks pages at each decode step."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._core.batch import Batch, Pages
from jaxattn._core.errors import Unsupported
from jaxattn._core.formats import PlaneSpec, read, with_head_scale
from jaxattn._core.layer_spec import LayerSpec
from jaxattn.sparse import _bounds
from jaxattn.sparse._params import Call, Keeps, Params, StateSpec
from pallas_kernels.merge import Partial
from pallas_kernels.schedule import cdiv, running_total

_GROUP = 16  # Query heads for each KV head that there is room for, unless the layer says.
# How many sequences are scored side by side, and how many blocks of each at a time.
_ON_A_CPU = {"lanes": 1, "chunk": 576}
_ON_A_GPU = {"lanes": 32, "chunk": 1024}
_REMEMBERED_BLOCKS = 2**13


@dataclasses.dataclass(frozen=True)
class RocketParams(Params):
    """The fields are those of `RocketConfig`. A *block* is `page_size` consecutive kept keys."""

    window_size: int
    kernel_size: int
    prompt_budget: int
    topr: int
    topk: int
    page_size: int
    kt_cache_dtype: str

    recomputable = False
    whole_groups = True

    def for_layer(self, index: int, layer: LayerSpec, spec: Any) -> Params | None:
        if super().for_layer(index, layer, spec) is None:
            return None
        if layer.latent:
            raise ValueError(
                f"rocket needs keys for each KV head, and layer {index} is latent. Use streaming "
                "or dsa."
            )
        if spec.page_size % self.page_size:
            raise ValueError(
                f"rocket's page_size={self.page_size} must divide the cache's page_size="
                f"{spec.page_size}. Change one of them."
            )
        return self

    def keeps(self) -> Keeps:
        return Keeps(prompt_budget=self.prompt_budget, prompt_tail=self.window_size)

    def planes(self, layer: LayerSpec) -> tuple[PlaneSpec, ...]:
        """For each block, every channel's minimum, and then every channel's maximum."""
        bits = _bounds.STORED_AS[self.kt_cache_dtype]
        return (PlaneSpec("key_bounds", layer.kv_heads, 2 * layer.head_dim, bits, self.page_size),)

    def prompt_state(self, layer: LayerSpec) -> tuple[StateSpec, ...]:
        """The last queries, and two terms for them: their scale, and the heads in a group."""
        group = layer.heads // layer.kv_heads if layer.heads else _GROUP
        return (
            StateSpec("queries", (self.window_size, group * layer.head_dim)),
            StateSpec("query_terms", (1, 2), jnp.float32),
        )

    def write(self, call: Call) -> Pages:
        pages = self.summarise(call.pages, call.batch, len(call.q))
        if call.state_rows is None:
            return pages
        return dataclasses.replace(pages, extra=pages.extra | self._with_last_queries(call))

    def summarise(self, pages: Pages, batch: Batch, tokens: int) -> Pages:
        """Bounds each block with a new key from all its keys, so no truncated one lingers."""
        size, plane, counts = self.page_size, pages.extra["key_bounds"], batch.spans.tokens
        ends = (batch.kv_lens + size - 1) // size
        touched = jnp.where((counts > 0) & (batch.cached >= 0), ends - batch.cached // size, 0)
        most = min(tokens, tokens // size + 2 * counts.size)
        seq, block, real = Batch(ends, jnp.pad(running_total(touched), (1, 0))).locate(most)
        column, row = jnp.divmod(block, plane.shape[2])
        page, row = pages.ids(seq, column)[:, None], row[:, None]
        head = jnp.arange(plane.shape[1], dtype=jnp.int32)[None]

        # A block's last key stands in for those that it lacks.
        last = jnp.clip(batch.kv_lens[seq] - 1 - block * size, 0, size - 1)[:, None]
        slot = row * size + jnp.minimum(jnp.arange(size, dtype=jnp.int32)[None], last)
        index = page[..., None], head[..., None], slot[:, None]
        keys = read(pages.k, lambda x: x.at[index].get(mode="clip"), jnp.float32)
        bounds = _bounds.encode(keys.min(axis=2), keys.max(axis=2), plane.dtype)
        page = jnp.where(real[:, None], page, len(plane))
        plane = plane.at[page, head, row].set(bounds, mode="drop", unique_indices=True)
        return dataclasses.replace(pages, extra=pages.extra | {"key_bounds": plane})

    def choose_kept(
        self, pages: Pages, state: Mapping[str, jax.Array], length: jax.Array
    ) -> jax.Array:
        heads, dim, window = *pages.k.shape[1::2], self.window_size
        last = length - window + jnp.arange(window, dtype=jnp.int32)
        last = jnp.broadcast_to(last, (heads, window))
        if self.prompt_budget == window:
            return last
        ids = pages.ids(jnp.int32(0), jnp.arange(pages.table.shape[1], dtype=jnp.int32))
        early = jnp.arange(ids.size * pages.k.shape[2], dtype=jnp.int32) < length - window

        def votes_of(head: jax.Array) -> jax.Array:
            queries, (scale, group) = state["queries"][head], state["query_terms"][head, 0]
            voting = jnp.arange(queries.shape[1] // dim, dtype=jnp.float32) < group
            logits = _product("qd,kd->qk", queries.reshape(-1, dim), _keys_of(pages, ids, head))
            weights = jax.nn.softmax(jnp.where(early[None], logits * scale, -jnp.inf))
            return jnp.where(jnp.tile(voting, window)[:, None], weights, 0).sum(axis=0)

        votes = lax.map(votes_of, jnp.arange(heads, dtype=jnp.int32))
        kernel = min(self.kernel_size, 2 * early.size)
        around = (0, 0), (kernel // 2, (kernel - 1) // 2)
        pooled = lax.reduce_window(votes, -jnp.inf, lax.max, (1, kernel), (1, 1), around)
        chosen = lax.top_k(jnp.where(early[None], pooled, -1), self.prompt_budget - window)[1]
        return jnp.concatenate([jnp.sort(chosen, axis=1), last], axis=1)

    def attend(self, call: Call) -> Partial:
        if call.sight.drafts is not None:
            raise Unsupported("A tree mask cannot go with rocket. Drop one of them.")
        return call.when_decoding(self._decode)

    def probes(self, q: jax.Array, kv_heads: int) -> jax.Array:
        """float32 `[rows, kv_heads, group, 2 * dim]`. A block's logit is one times its bounds."""
        dim = q.shape[2]
        q = q.reshape(len(q), kv_heads, -1, dim).astype(jnp.float32)
        if self.topr < dim:  # Comparing all pairs is one operation, where `top_k` is a sort.
            size = jnp.abs(q).sum(axis=2, keepdims=True)
            other, earlier = size.swapaxes(2, 3), ~jnp.tri(dim, dtype=bool)[None, None]
            ahead = (other > size) | ((other == size) & earlier)
            q = jnp.where(ahead.sum(axis=2, keepdims=True, dtype=jnp.int32) < self.topr, q, 0)
        # Zeros pick each channel's bound. On a CPU that is much faster than selecting among them.
        upward, q = q.sum(axis=2, keepdims=True) > 0, q * dim**-0.5
        return jnp.concatenate([jnp.where(upward, 0, q), jnp.where(upward, q, 0)], axis=3)

    def _with_last_queries(self, call: Call) -> dict[str, jax.Array]:
        """The state, with those of the step's queries that are among their prompt's last."""
        assert call.state_rows is not None and call.prompt_lens is not None
        queries, terms = (call.pages.extra[role] for role in ("queries", "query_terms"))
        (rows, heads, window, room), (tokens, q_heads, dim) = queries.shape, call.q.shape
        if (group := q_heads // heads) * dim > room:
            raise ValueError(
                f"q has {group} heads for each KV head, and rocket has room for {room // dim}. "
                "Pass the number of query heads as ja.LayerSpec(heads=)."
            )
        seq, position, real = call.batch.locate(tokens)
        slot = position - (call.prompt_lens[seq] - window)
        row = jnp.where(real & (slot >= 0) & (slot < window), call.state_rows[seq], rows)[:, None]
        head = jnp.arange(heads, dtype=jnp.int32)[None]
        new = jnp.pad(call.q.reshape(tokens, heads, -1), ((0, 0), (0, 0), (0, room - group * dim)))
        pair = jnp.stack([jnp.asarray(x, jnp.float32) for x in (call.scale, group)])
        return {
            "queries": queries.at[row, head, slot[:, None]].set(
                new, mode="drop", unique_indices=True
            ),
            "query_terms": terms.at[row, head, 0].set(pair, mode="drop"),
        }

    def _decode(self, call: Call) -> Partial:
        """Row `i` of `call.q` is sequence `i`'s, and the sequences with a token come first."""
        _, heads, page_size, _ = call.pages.k.shape
        q = self.probes(call.q, heads)
        find = functools.partial(self._top_blocks, call.pages, call.batch, q)
        blocks = lax.platform_dependent(
            cpu=functools.partial(find, **_ON_A_CPU), default=functools.partial(find, **_ON_A_GPU)
        )
        newest = (call.batch.kv_lens - 1) // page_size
        newest = jnp.broadcast_to(newest[:, None, None], (len(q), heads, 1))
        columns = blocks // (page_size // self.page_size)
        return call.over_pages(jnp.concatenate([columns, newest], axis=2))

    def _top_blocks(
        self, pages: Pages, batch: Batch, q: jax.Array, *, lanes: int, chunk: int
    ) -> jax.Array:
        """int32 `[seqs, kv_heads, topk]`. Neither time nor memory follows the table's width.

        A first pass over the blocks finds the softmax's denominators, and a second ranks them.
        Both take chunks of one size, so no sum's order depends on another sequence.
        """
        plane, (seqs, heads, group, _) = pages.extra["key_bounds"], q.shape
        width, per_page, lanes = pages.table.shape[1], plane.shape[2], min(lanes, seqs)
        columns = min(cdiv(chunk, per_page), width)
        chunk, topk = columns * per_page, min(self.topk, width * per_page)
        lengths = (batch.kv_lens + self.page_size - 1) // self.page_size
        # The second pass scores again the chunks past these.
        usual = min(2 * self.prompt_budget // self.page_size, _REMEMBERED_BLOCKS, width * per_page)
        remembered = max(cdiv(usual, chunk), 1)

        def some_sequences(step: jax.Array, found: jax.Array) -> jax.Array:
            seq = jnp.minimum(step * lanes + jnp.arange(lanes, dtype=jnp.int32), seqs - 1)
            own, length = q[seq], lengths[seq][:, None, None, None]
            chunks = (length.max() + chunk - 1) // chunk

            def logits_of(i: jax.Array) -> jax.Array:
                column = i * columns + jnp.arange(columns, dtype=jnp.int32)[None]
                ids = pages.ids(seq[:, None], column)
                bits = plane.at[ids].get(mode="clip", wrap_negative_indices=False)
                bounds = _bounds.decode(bits.swapaxes(1, 2).reshape(lanes, heads, chunk, -1))
                block = i * chunk + jnp.arange(chunk, dtype=jnp.int32)[None, None, None]
                return jnp.where(block < length, _product("shgd,shbd->shgb", own, bounds), -jnp.inf)

            def add_up(back: jax.Array, state: Any) -> Any:
                """From the last chunk down, so that the earliest are those left in `memory`."""
                (memory, peak, total), i = state, chunks - 1 - back
                top = jnp.maximum(peak, (logits := logits_of(i)).max(axis=3, keepdims=True))
                total = total * jnp.exp(peak - top) + jnp.exp(logits - top).sum(3, keepdims=True)
                place = jnp.minimum(i, remembered - 1)
                return lax.dynamic_update_index_in_dim(memory, logits, place, 0), top, total

            zero = jnp.zeros((lanes, heads, group, 1), jnp.float32)
            memory = jnp.zeros((remembered, lanes, heads, group, chunk), jnp.float32)
            start = memory, zero + jnp.finfo(jnp.float32).min, zero
            memory, peak, total = lax.fori_loop(0, chunks, add_up, start)

            def rank(i: jax.Array, best: Any) -> Any:
                """Of equal scores `top_k` takes the first, which is the earlier block."""
                logits = lax.cond(i < remembered, lambda i: memory[i], logits_of, i)
                scores = (jnp.exp(logits - peak) / total).sum(axis=2)
                scores, at = lax.top_k(jnp.concatenate([best[0], scores], axis=2), topk)
                held = jnp.take_along_axis(best[1], at, axis=2, mode="clip")
                return scores, jnp.where(at < topk, held, i * chunk + at - topk)

            none = jnp.full((lanes, heads, topk), -1, jnp.int32)
            best = lax.fori_loop(0, chunks, rank, (none.astype(jnp.float32), none))
            return found.at[seq].set(best[1])

        steps = (batch.q_starts[-1] + lanes - 1) // lanes
        return lax.fori_loop(0, steps, some_sequences, jnp.full((seqs, heads, topk), -1, jnp.int32))


def _keys_of(pages: Pages, ids: jax.Array, head: jax.Array) -> jax.Array:
    """float32 `[keys, dim]`: one KV head's keys in these pages."""
    scales = pages.head_scales
    keys = pages.k if scales is None else with_head_scale(pages.k, scales[0][head, None])
    taken = read(keys, lambda x: x.at[ids, head].get(mode="clip")[:, None], jnp.float32)
    return taken.reshape(-1, taken.shape[3])


def _product(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
    return jnp.einsum(spec, a.astype(jnp.float32), b, precision="highest")
