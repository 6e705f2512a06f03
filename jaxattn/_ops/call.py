"""The traced side of a `Dispatch`. Every attention function ends in it, and algorithms get it.

Attention over some of the keys is put to a backend as ordinary attention over fewer. Chosen pages
become a shorter table for each KV head, and are read in place. Unless the backend reads chosen keys
in place too, they are gathered into pages of their own, a block of tokens at a time.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._core.batch import Batch, New, Pages
from jaxattn._core.errors import Unsupported
from jaxattn._core.formats import Planes, by_page, with_head_scale
from jaxattn._core.masks import Full, Rule
from jaxattn._core.merge import merge_attention
from jaxattn._ops.dispatch import Dispatch, Plan
from jaxattn.backends._phases import Decoding, count_sinks, no_keys, put_rows, with_keys_for
from jaxattn.sparse import Call
from pallas_kernels.merge import Partial, sink_share
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Sight

_NONE = jnp.iinfo(jnp.int32).max
_GATHERED_PAGE = 64
_GATHERED_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class BackendCall(Call):
    dispatch: Dispatch
    mask: Rule | None  # None if `batch` has the sight.
    scoring: Scoring
    plans: tuple[Plan, ...] | None = None  # Of `dispatch`, if they are ready.

    @classmethod
    def of(
        cls,
        dispatch: Dispatch,
        mask: Rule | None,
        batch: Batch,
        q: jax.Array,
        pages: Pages,
        scoring: Scoring,
    ) -> "BackendCall":
        if isinstance(scoring.scale, float):  # It came into `jit` as a subclass, which is static.
            scoring = scoring._replace(scale=float(scoring.scale))
        bound = dispatch.problem.max_q_len
        return cls(q, pages, batch, bound, scoring.scale, {}, dispatch, mask, scoring)

    def appended(self, new: New) -> "BackendCall":
        """The call once the step's own keys and values are in its pages."""
        plans = self.plans or self.dispatch.plan(self.mask, self.batch, self.pages)
        pages = self.dispatch.append(plans[0].own, self.batch, self.pages, new)
        return dataclasses.replace(self, pages=pages, plans=plans)

    def finish(self) -> Partial:
        """The result, by the sparse algorithm if there is one."""
        if self.dispatch.sparse is None:
            return self.dense()
        return self.dispatch.attend_sparsely(self.dispatch.sparse, self, self.scoring)

    def dense(self, skip_below: jax.Array | None = None) -> Partial:
        if (skip_below is not None) != self.dispatch.problem.skip_softmax:
            raise ValueError("skip_below goes with `skips = True` on the params' class. Set both.")
        plans = self.plans or self.dispatch.plan(self.mask, self.batch, self.pages)
        results = []
        for each, (batch, rows, plan) in zip(self.dispatch.passes, plans, strict=True):
            sinks = self.scoring.sinks if each.problem.sinks else None
            scoring = self.scoring._replace(sinks=sinks, skip_below=skip_below)
            operands = batch, self.q, dataclasses.replace(self.pages, rows=rows), scoring
            if each.elsewhere is None:
                results.append(each.run(plan, operands))
            else:
                results.append(lax.platform_dependent(**each.branches(plan, operands)))
        return results[0] if len(results) == 1 else merge_attention(*results)

    def dense_as(self, batch: Batch, q: jax.Array, pages: Pages, **changes: Any) -> Partial:
        """Another batch, as one dense pass of a problem with these changes."""
        dispatch = self.dispatch.changed(tokens=len(q), seqs=batch.kv_lens.size, **changes)
        return self.of(dispatch, None, batch, q, pages, self.scoring).dense()

    @property
    def sight(self) -> Sight:
        if self.mask is not None:
            return self.mask.sight(self.batch, len(self.q))
        assert self.batch.sight is not None
        return self.batch.sight

    def only(self, seqs: jax.Array) -> "BackendCall":
        return dataclasses.replace(self, batch=with_keys_for(self.batch, seqs), plans=None)

    def when_decoding(self, finish: Callable[[Call], Partial]) -> Partial:
        problem, decoding = self.dispatch.problem, self._decoding
        others = (self.batch.spans.tokens > 0) & ~decoding
        result = lax.cond(others.any(), self.only(others).dense, lambda: no_keys(problem))

        part = Decoding.of(problem, self.batch._replace(sight=self.sight), decoding)
        size = len(part.rows)
        dispatch = self.dispatch.changed(tokens=size, seqs=size, max_q_len=1, mask=None)
        own = self.of(dispatch, None, *part.take(self.q, self.pages, self.scoring))
        inputs = {name: x[part.rows] for name, x in self.inputs.items()}
        return part.put(result, finish(dataclasses.replace(own, inputs=inputs)))

    def within(self, *ranges: tuple[jax.Array | int, jax.Array | int]) -> Partial:
        sight, parts = self.sight, list[Partial]()
        for bounds in ranges:
            batch = self.batch._replace(sight=sight.within(*bounds))
            sinks = self.dispatch.problem.sinks and not parts
            parts.append(self.dense_as(batch, self.q, self.pages, mask=None, sinks=sinks))
        return merge_attention(*parts)

    def over_pages(self, columns: jax.Array) -> Partial:
        """Each KV head of each sequence becomes a sequence, in a pool seen as having one head."""
        problem, batch, pages, sight = self.dispatch.problem, self.batch, self.pages, self.sight
        _check_list("columns", columns, (problem.seqs, problem.kv_heads), "[seqs, kv_heads, n]")
        self._refuse_positions("chosen pages", tree=True)
        tokens, heads, size = problem.tokens, problem.kv_heads, problem.page_size
        columns = _distinct(columns, columns < ((batch.kv_lens + size - 1) // size)[:, None, None])
        seq, head = jnp.indices((problem.seqs, heads), jnp.int32)
        ids = jnp.minimum(pages.ids(seq[..., None], columns), pages.k.shape[0] - 1)
        table = (ids * heads + head[..., None]).reshape(seq.size, -1)
        starts = heads * batch.q_starts[seq] + head * batch.spans.tokens[seq]

        split, token, own_head = _split_by_head(batch, sight, starts, columns, size)
        q, (k, v), gain = _as_one_head(self.q.reshape(tokens, heads, problem.group, -1), pages)
        changes = {"heads": problem.group, "kv_heads": 1, "mask": None, "sinks": False}
        out, lse = self.dense_as(split, q[token, own_head], Pages.of(k, v, table), **changes)

        seq, _, real = batch.locate(tokens)
        row = starts[seq] + (jnp.arange(tokens, dtype=jnp.int32) - batch.q_starts[seq])[:, None]
        row = jnp.where(real[:, None], row, len(out))
        out = out.at[row].get(mode="fill", fill_value=0).astype(jnp.float32)
        out = (out if gain is None else out * gain).reshape(tokens, problem.heads, -1)
        lse = lse.at[row].get(mode="fill", fill_value=-float("inf")).reshape(tokens, -1)
        if self.scoring.sinks is not None:
            out *= sink_share(lse, self.scoring.sinks)
        return out.astype(q.dtype), count_sinks(lse, self.scoring.sinks, batch)

    def over_keys(self, indices: jax.Array) -> Partial:
        _check_list("indices", indices, (len(self.q),), "[tokens, n]")
        self._refuse_positions("chosen keys", tree=False)
        indices = _distinct(indices, self.sight.look(indices)[0])
        counts = (indices != _NONE).sum(axis=1, dtype=jnp.int32)
        copying = functools.partial(self._over_copies, indices, counts)
        return self.dispatch.attend_to_keys(self, self.scoring, indices, counts, copying)

    def _over_copies(self, indices: jax.Array, counts: jax.Array) -> Partial:
        """Each token becomes a sequence of one query, with its keys copied into new pages."""
        problem, batch, pages = self.dispatch.problem, self.batch, self.pages
        spare = -indices.shape[1] % _GATHERED_PAGE
        indices = jnp.pad(indices, ((0, 0), (0, spare)), constant_values=_NONE)
        seqs = batch.locate(problem.tokens)[0]
        wanted = jnp.argsort(counts == 0, stable=True).astype(jnp.int32)  # Those with keys first.

        planes = (x for x in jax.tree.leaves((pages.k, pages.v)) if x.ndim > 1)
        token_bytes = indices.shape[1] * sum(x.shape[1] * x.shape[3] * x.itemsize for x in planes)
        block = min(max(_GATHERED_BYTES // token_bytes, 1), problem.tokens)
        changes = {"mask": Full(), "tree": False, "max_q_len": 1, "page_size": _GATHERED_PAGE}

        def one_block(index: jax.Array, result: Partial) -> Partial:
            rows = lax.dynamic_slice_in_dim(wanted, index * block, block)
            own = Batch(counts[rows], jnp.arange(block + 1, dtype=jnp.int32))
            gathered = _gathered(pages, seqs[rows], indices[rows])
            return put_rows(result, rows, self.dense_as(own, self.q[rows], gathered, **changes))

        blocks = (jnp.sum(counts > 0, dtype=jnp.int32) + block - 1) // block
        out, lse = lax.fori_loop(0, blocks, one_block, no_keys(problem))
        empty = count_sinks(no_keys(problem)[1], self.scoring.sinks, batch)
        return out, jnp.where(counts[:, None] > 0, lse, empty)

    def _refuse_positions(self, what: str, *, tree: bool) -> None:
        if self.scoring.bias is not None or (tree and self.dispatch.problem.tree):
            culprit = "a tree mask" if self.scoring.bias is None else "bias or a CustomMask"
            raise Unsupported(
                f"{what} lose their positions, which {culprit} needs. Drop one of them."
            )


def _check_list(name: str, value: jax.Array, lead: tuple[int, ...], axes: str) -> None:
    if value.shape[:-1] != lead or not value.shape[-1] or value.dtype != jnp.int32:
        raise ValueError(
            f"{name} must be int32 {axes}, beginning {lead}; got {value.dtype} {value.shape}."
        )


def _split_by_head(
    batch: Batch, sight: Sight, starts: jax.Array, columns: jax.Array, page_size: int
) -> tuple[Batch, jax.Array, jax.Array]:
    """The batch whose sequences begin at `starts[seq, head]`, and each row's token and head."""
    heads, tokens = starts.shape[1], sight.start.size
    starts, columns = starts.ravel(), columns.reshape(starts.size, -1)

    def chosen_before(own: jax.Array, key: jax.Array) -> jax.Array:
        """How many chosen keys of the sequences `own` come before these keys."""
        column, slot = jnp.divmod(key[:, None], page_size)
        whole = jnp.where(columns[own] < column, page_size, 0)
        return jnp.where(columns[own] == column, slot, whole).sum(axis=1, dtype=jnp.int32)

    lengths = chosen_before(jnp.arange(starts.size), jnp.repeat(batch.kv_lens, heads))
    split = Batch(lengths, jnp.append(starts, heads * batch.q_starts[-1:]))
    own, _, real = split.locate(heads * tokens)
    token = batch.q_starts[own // heads] + jnp.arange(own.size, dtype=jnp.int32) - starts[own]
    token = jnp.clip(token, 0, tokens - 1)
    start, stop = (chosen_before(own, bound[token]) for bound in (sight.start, sight.stop))
    sight = Sight(sight.position[token], start, jnp.where(real, stop, 0))
    return split._replace(sight=sight), token, own % heads


def _as_one_head(q: jax.Array, pages: Pages) -> tuple[jax.Array, Planes, jax.Array | None]:
    """`q`, the keys and values, and a factor for the output.

    One fp8 head has one scale, so what differs between heads goes into `q` and that factor.
    """
    k, v = _by_page(lambda x: x.reshape(-1, 1, *x.shape[2:]), pages)
    if (scales := pages.head_scales) is None:
        return q, (k, v), None
    k_scale, v_scale = (scale.max(keepdims=True) for scale in scales)
    q = (q.astype(jnp.float32) * (scales[0] / k_scale)[None, :, None, None]).astype(q.dtype)
    gain = (scales[1] / v_scale)[None, :, None, None]
    return q, (with_head_scale(k, k_scale), v and with_head_scale(v, v_scale)), gain


def _by_page(fn: Callable[[jax.Array], jax.Array], pages: Pages) -> Planes:
    return by_page(fn, pages.k), None if pages.v is None else by_page(fn, pages.v)


def _gathered(pages: Pages, seqs: jax.Array, indices: jax.Array) -> Pages:
    """New pages, in which sequence `i` has the keys `indices[i]` of sequence `seqs[i]`."""
    _, kv_heads, page_size, _ = pages.k.shape
    column, slot = jnp.divmod(jnp.where(indices == _NONE, 0, indices), page_size)
    page, slot = (
        x.reshape(-1, 1, _GATHERED_PAGE) for x in (pages.ids(seqs[:, None], column), slot)
    )
    head = jnp.arange(kv_heads, dtype=jnp.int32)[None, :, None]
    k, v = _by_page(lambda x: x.at[page, head, slot].get(mode="clip"), pages)
    return Pages.of(k, v, jnp.arange(len(page), dtype=jnp.int32).reshape(len(seqs), -1))


def _distinct(listed: jax.Array, wanted: jax.Array) -> jax.Array:
    """Each list's wanted entries that are not negative, in order and once each, then `_NONE`."""
    listed = jnp.sort(jnp.where(wanted & (listed >= 0), listed, _NONE), axis=-1)
    repeats = jnp.diff(listed, axis=-1, prepend=jnp.int32(-1)) == 0
    return jnp.sort(jnp.where(repeats, _NONE, listed), axis=-1)
