"""Attention over some of the keys, put to a backend as ordinary attention over fewer.

Chosen pages become a shorter table for each KV head, and are read in place. Chosen keys are
gathered into pages of their own, a block of tokens at a time.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._batch import Batch, Pages, by_page
from jaxattn._errors import Unsupported
from jaxattn._masks import Full, Mask
from jaxattn._merge import merge_attention
from jaxattn._quantized import Quantized
from jaxattn._run import Job
from jaxattn.backends._phases import count_sinks, no_keys, put_rows
from jaxattn.sparse import Call
from pallas_kernels.merge import Partial, sink_share
from pallas_kernels.schedule import bucket_of, cdiv, running_total
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Sight

_NONE = jnp.iinfo(jnp.int32).max
_GATHERED_PAGE = 64
_GATHERED_BYTES = 2**28


@dataclasses.dataclass(frozen=True)
class JobCall(Call):
    job: Job
    mask: Mask | None  # None if `batch` has the sight.
    scoring: Scoring
    plans: Any = None  # Of `job`, if they are ready.

    @classmethod
    def of(
        cls,
        job: Job,
        mask: Mask | None,
        batch: Batch,
        q: jax.Array,
        pages: Pages,
        scoring: Scoring,
        *,
        inputs: Mapping[str, jax.Array] | None = None,
        plans: Any = None,
    ) -> "JobCall":
        bound = job.problem.max_q_len
        return cls(q, pages, batch, bound, scoring.scale, inputs or {}, job, mask, scoring, plans)

    def finish(self) -> Partial:
        """The result, by the job's sparse algorithm if it has one."""
        return self.dense() if self.job.sparse is None else self.job.sparse.attend(self)

    @property
    def sight(self) -> Sight:
        if self.mask is not None:
            return self.mask.sight(self.batch, len(self.q))
        assert self.batch.sight is not None
        return self.batch.sight

    def only(self, seqs: jax.Array) -> "JobCall":
        batch = self.batch._replace(kv_lens=jnp.where(seqs, self.batch.kv_lens, 0))
        if batch.sight is not None:
            batch = batch._replace(
                sight=batch.sight.within(0, batch.kv_lens[batch.locate(len(self.q))[0]])
            )
        return dataclasses.replace(self, batch=batch, plans=None)

    def when_decoding(self, finish: Callable[[Call], Partial]) -> Partial:
        problem, (_, first, counts, kv_lens) = self.job.problem, self.batch.spans
        decoding = counts == 1
        if self.prompt_lens is not None:
            decoding &= kv_lens > self.prompt_lens
        others = (counts > 0) & ~decoding
        result = lax.cond(others.any(), self.only(others).dense, lambda: no_keys(problem))

        size, count = min(problem.seqs, problem.tokens), decoding.sum(dtype=jnp.int32)
        place = jnp.arange(size + 1, dtype=jnp.int32)
        seq = jnp.minimum(bucket_of(running_total(decoding), place[:-1]), problem.seqs - 1)
        live, row = place[:-1] < count, jnp.minimum(first[seq], problem.tokens - 1)
        sight = jax.tree.map(lambda field: field[row], self.sight)
        lengths = jnp.where(live, kv_lens[seq], 0)
        own = JobCall.of(
            self.job.changed(tokens=size, seqs=size, max_q_len=1, mask=None),
            None,
            Batch(lengths, jnp.minimum(place, count), sight.within(0, lengths)),
            self.q[row],
            dataclasses.replace(self.pages, rows=self.pages.rows[seq]),
            self.scoring,
            inputs={name: x[row] for name, x in self.inputs.items()},
        )
        return put_rows(result, jnp.where(live, row, problem.tokens), finish(own))

    def dense(self, skip_below: jax.Array | None = None) -> Partial:
        if (skip_below is not None) != self.job.problem.skip_softmax:
            raise ValueError("skip_below goes with `skips = True` on the params' class. Set both.")
        plans = self.plans or self.job.plan(self.mask, self.batch, self.pages)
        return self.job.run(plans, self.q, self.pages, self.scoring._replace(skip_below=skip_below))

    def within(self, *ranges: tuple[Any, Any]) -> Partial:
        sight, parts = self.sight, list[Partial]()
        for bounds in ranges:
            batch = self.batch._replace(sight=sight.within(*bounds))
            sinks = self.job.problem.sinks and not parts
            parts.append(self._run(batch, self.q, self.pages, self.scoring, mask=None, sinks=sinks))
        return merge_attention(*parts)

    def over_pages(self, columns: jax.Array) -> Partial:
        """Each KV head of each sequence becomes a sequence, in a pool viewed as having one head."""
        problem, batch, pages = self.job.problem, self.batch, self.pages
        tokens, heads, size = problem.tokens, problem.kv_heads, problem.page_size
        _check_list("columns", columns, (problem.seqs, heads), "[seqs, kv_heads, n]")
        self._refuse_positions("chosen pages", tree=True)
        columns = _distinct(columns, columns < ((batch.kv_lens + size - 1) // size)[:, None, None])
        seq, head = jnp.indices((problem.seqs, heads), jnp.int32)
        ids = jnp.clip(pages.ids(seq[..., None], columns), 0, pages.k.shape[0] - 1)
        table = (ids * heads + head[..., None]).reshape(seq.size, -1)
        columns = columns.reshape(table.shape)

        def kept_before(own: jax.Array, key: jax.Array) -> jax.Array:
            """How many chosen keys of the sequences `own` come before these keys."""
            column, slot = jnp.divmod(key[:, None], size)
            kept = jnp.where(
                columns[own] == column, slot, jnp.where(columns[own] < column, size, 0)
            )
            return kept.sum(axis=1, dtype=jnp.int32)

        starts = heads * batch.q_starts[seq] + head * batch.spans.tokens[seq]
        lengths = kept_before(jnp.arange(seq.size), batch.kv_lens[seq.ravel()])
        split = Batch(lengths, jnp.append(starts, heads * batch.q_starts[-1:]))
        own, _, real = split.locate(heads * tokens)
        token = (
            batch.q_starts[own // heads] + jnp.arange(own.size, dtype="int32") - starts.ravel()[own]
        )
        token, sight = jnp.clip(token, 0, tokens - 1), self.sight
        start, stop = (kept_before(own, bound[token]) for bound in (sight.start, sight.stop))
        split = split._replace(sight=Sight(sight.position[token], start, jnp.where(real, stop, 0)))

        q, gain = self.q.reshape(tokens, heads, problem.group, -1), None
        k, v = (by_page(lambda x: x.reshape(-1, 1, *x.shape[2:]), x) for x in (pages.k, pages.v))
        if scales := pages.head_scales:  # One head has one scale, so the rest goes into q and out.
            largest, gain = scales[0].max(keepdims=True), scales[1][None, :, None, None]
            q = (q.astype("float32") * (scales[0] / largest)[None, :, None, None]).astype(q.dtype)
            gain /= scales[1].max()
            k, v = (
                Quantized(k.values, largest),
                v and Quantized(v.values, scales[1].max(keepdims=True)),
            )
        out, lse = self._run(
            split,
            q[token, own % heads],
            Pages.of(k, v, table),
            self.scoring,
            heads=problem.group,
            kv_heads=1,
            mask=None,
            sinks=False,
        )

        seq, _, real = batch.locate(tokens)
        row = starts[seq] + (jnp.arange(tokens, dtype=jnp.int32) - batch.q_starts[seq])[:, None]
        row = jnp.where(real[:, None], row, len(out))
        out = out.at[row].get(mode="fill", fill_value=0).astype(jnp.float32)
        out = (out if gain is None else out * gain).reshape(tokens, problem.heads, -1)
        lse = lse.at[row].get(mode="fill", fill_value=-float("inf")).reshape(tokens, -1)
        return self._with_sinks(out, lse)

    def over_keys(self, indices: jax.Array) -> Partial:
        """Each token becomes a sequence of one query, with its keys copied into new pages."""
        problem, pages = self.job.problem, self.pages
        _check_list("indices", indices, (problem.tokens,), "[tokens, n]")
        self._refuse_positions("chosen keys", tree=False)
        indices = _distinct(indices, self.sight.look(indices)[0])
        width = cdiv(indices.shape[1], _GATHERED_PAGE)
        spare = width * _GATHERED_PAGE - indices.shape[1]
        indices = jnp.pad(indices, ((0, 0), (0, spare)), constant_values=_NONE)
        counts, seqs = (
            (indices != _NONE).sum(axis=1, dtype=jnp.int32),
            self.batch.locate(problem.tokens)[0],
        )
        row_bytes = sum(
            x.shape[1] * x.shape[3] * x.itemsize
            for x in jax.tree.leaves((pages.k, pages.v))
            if x.ndim > 1
        )
        block = min(max(_GATHERED_BYTES // (indices.shape[1] * row_bytes), 1), problem.tokens)
        table = jnp.arange(block * width, dtype=jnp.int32).reshape(block, width)

        def one_block(rows: jax.Array, result: Partial) -> Partial:
            column, slot = jnp.divmod(
                jnp.where(indices[rows] == _NONE, 0, indices[rows]), problem.page_size
            )
            page = pages.ids(seqs[rows, None], column)
            page, slot = (x.reshape(-1, 1, _GATHERED_PAGE) for x in (page, slot))
            head = jnp.arange(problem.kv_heads, dtype=jnp.int32)[None, :, None]
            k, v = (
                by_page(lambda x: x.at[page, head, slot].get(mode="clip"), x)
                for x in (pages.k, pages.v)
            )
            batch = Batch(counts[rows], jnp.arange(block + 1, dtype=jnp.int32))
            changes = {"mask": Full(), "tree": False, "max_q_len": 1, "page_size": _GATHERED_PAGE}
            new = self._run(batch, self.q[rows], Pages.of(k, v, table), self.scoring, **changes)
            return put_rows(result, rows, new)

        wanted = jnp.argsort(counts == 0, stable=True).astype(jnp.int32)  # Those with keys first.

        def next_block(index: jax.Array, result: Partial) -> Partial:
            return one_block(lax.dynamic_slice_in_dim(wanted, index * block, block), result)

        blocks = (jnp.sum(counts > 0, dtype=jnp.int32) + block - 1) // block
        out, lse = lax.fori_loop(0, blocks, next_block, no_keys(problem))
        empty = count_sinks(no_keys(problem)[1], self.scoring.sinks, self.batch)
        return out, jnp.where(counts[:, None] > 0, lse, empty)

    def _run(self, batch: Batch, q: Any, pages: Pages, scoring: Scoring, **changes: Any) -> Partial:
        job = self.job.changed(tokens=len(q), seqs=batch.kv_lens.size, **changes)
        return job.run(job.plan(None, batch, pages), q, pages, scoring)

    def _with_sinks(self, out: jax.Array, lse: jax.Array) -> Partial:
        if (sinks := self.scoring.sinks) is not None:
            out *= sink_share(lse, sinks)
        return out.astype(self.q.dtype), count_sinks(lse, sinks, self.batch)

    def _refuse_positions(self, what: str, *, tree: bool) -> None:
        if self.scoring.bias is not None or (tree and self.job.problem.tree):
            culprit = "a tree mask" if self.scoring.bias is None else "bias"
            raise Unsupported(
                f"{what} lose their positions, which {culprit} needs. Drop one of them."
            )


def _check_list(name: str, value: Any, lead: tuple[int, ...], axes: str) -> None:
    if value.shape[:-1] != lead or not value.shape[-1] or value.dtype != jnp.int32:
        raise ValueError(
            f"{name} must be int32 {axes}, beginning {lead}; got {value.dtype} {value.shape}."
        )


def _distinct(listed: jax.Array, wanted: jax.Array) -> jax.Array:
    """Each list's wanted entries that are not negative, in order and once each, then `_NONE`."""
    listed = jnp.sort(jnp.where(wanted & (listed >= 0), listed, _NONE), axis=-1)
    repeats = jnp.diff(listed, axis=-1, prepend=jnp.int32(-1)) == 0
    return jnp.sort(jnp.where(repeats, _NONE, listed), axis=-1)
