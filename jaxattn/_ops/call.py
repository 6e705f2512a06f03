"""The `Call` that a sparse algorithm gets, and that every attention function ends in."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._core.batch import Batch, Pages
from jaxattn._core.errors import Unsupported
from jaxattn._core.masks import Mask
from jaxattn._core.merge import merge_attention
from jaxattn._ops import chosen
from jaxattn._ops.dispatch import Job
from jaxattn.backends._phases import no_keys, put_rows
from jaxattn.sparse import Call
from pallas_kernels.merge import Partial
from pallas_kernels.schedule import bucket_of, running_total
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Sight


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
            parts.append(
                self.job.run_as(batch, self.q, self.pages, self.scoring, mask=None, sinks=sinks)
            )
        return merge_attention(*parts)

    def over_pages(self, columns: jax.Array) -> Partial:
        problem = self.job.problem
        _check_list("columns", columns, (problem.seqs, problem.kv_heads), "[seqs, kv_heads, n]")
        self._refuse_positions("chosen pages", tree=True)
        return chosen.over_pages(
            self.job, self.batch, self.sight, self.q, self.pages, self.scoring, columns
        )

    def over_keys(self, indices: jax.Array) -> Partial:
        _check_list("indices", indices, (len(self.q),), "[tokens, n]")
        self._refuse_positions("chosen keys", tree=False)
        return chosen.over_keys(
            self.job, self.batch, self.sight, self.q, self.pages, self.scoring, indices
        )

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
