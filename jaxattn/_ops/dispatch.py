"""Hands a checked call to its backend, on one device. Shared by all the attention functions."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxattn._core.batch import Batch, Pages
from jaxattn._core.errors import Unsupported
from jaxattn._core.masks import Causal, Full, Mask, Tree
from jaxattn._core.merge import merge_attention
from jaxattn._ops import cascade
from jaxattn._ops.options import Options
from jaxattn.backends import Problem
from jaxattn.backends._pass import Pass
from jaxattn.sparse import Params
from pallas_kernels.merge import Partial
from pallas_kernels.scoring import Scoring

_MOST_ROWS = 2**30  # So that a row's index, and a tile past it, fit in int32.
_FEW_QUERIES = 64  # Up to here, a step's sequences are decoding or checking drafts.


class PassPlan(NamedTuple):
    batch: Batch
    rows: jax.Array  # Each of its sequences' row of the table.
    own: Any  # From the backend's `plan`.


class Job(NamedTuple):
    """All that is static about a call: passes over disjoint keys, whose results are merged."""

    passes: tuple[Pass, ...]
    backend: str
    sparse: Params | None

    @classmethod
    def of(
        cls, backend: str, mask: Mask | None, options: Options, sparse: Params | None, **shape: Any
    ) -> "Job":
        """Chooses the backends. A `mask` of `None` means that the batch comes with its `sight`."""
        if sparse is not None:
            _check_sparse(sparse, mask, options)
        if (rows := shape["tokens"] * shape["heads"]) > _MOST_ROWS:
            raise ValueError(f"q has {rows} tokens × heads, past the limit of 2**30. Use chunks.")
        by_rule = isinstance(mask, Causal | Full) and not options.cascade
        problem = Problem(
            **shape,
            mask=mask if by_rule else None,  # type: ignore[arg-type]
            tree=isinstance(mask, Tree),
            soft_cap=options.soft_cap,
            sinks=options.sinks is not None,
            bias=None if options.bias is None else options.bias.kind,
            skip_softmax=sparse is not None and sparse.skips,
            batch_invariant=options.batch_invariant,
        )
        problems = [problem]
        if options.cascade:
            changes: Any = {
                "max_q_len": min(problem.max_q_len * problem.seqs, problem.tokens),
                "few_tiles": problem.max_q_len <= _FEW_QUERIES,
            }
            problems.append(dataclasses.replace(problem, tree=False, sinks=False, **changes))
        passes = tuple(Pass.of(backend, each) for each in problems)
        return cls(passes, backend, sparse)

    def changed(self, **changes: Any) -> "Job":
        """One dense pass of a problem that differs from this job's."""
        problem = dataclasses.replace(self.problem, skip_softmax=False, **changes)
        return Job((Pass.of(self.backend, problem),), self.backend, None)

    @property
    def problem(self) -> Problem:
        return self.passes[0].problem

    def plan(self, mask: Mask | None, batch: Batch, pages: Pages) -> tuple[PassPlan, ...]:
        """Reads the table, but not the pages, so one plan serves all layers of a pool."""
        if mask is not None and self.problem.mask is None:
            batch = batch._replace(sight=mask.sight(batch, self.problem.tokens))
        parts = cascade.split(batch, pages) if len(self.passes) > 1 else [(batch, pages.rows)]
        return tuple(
            PassPlan(batch, rows, each.plan(batch))
            for each, (batch, rows) in zip(self.passes, parts, strict=True)
        )

    def run(
        self, plans: tuple[PassPlan, ...], q: jax.Array, pages: Pages, scoring: Scoring
    ) -> Partial:
        """The output and its log-sum-exp."""
        results = [
            each.run(own, batch, q, dataclasses.replace(pages, rows=rows), scoring)
            for each, (batch, rows, own) in zip(self.passes, plans, strict=True)
        ]
        return results[0] if len(results) == 1 else merge_attention(*results)

    def run_as(
        self, batch: Batch, q: jax.Array, pages: Pages, scoring: Scoring, **changes: Any
    ) -> Partial:
        """Plans and runs another batch, as one dense pass of a `changed` problem."""
        job = self.changed(tokens=len(q), seqs=batch.kv_lens.size, **changes)
        return job.run(job.plan(None, batch, pages), q, pages, scoring)


def _check_sparse(sparse: Params, mask: Mask | None, options: Options) -> None:
    clashes = {
        "cascade": options.cascade,
        "mask=Full()": isinstance(mask, Full) and sparse.keeps().window is not None,
        "batch_invariant": options.batch_invariant and sparse.skips,
        "bias": options.bias is not None and not sparse.takes_bias,
    }
    for name in filter(clashes.get, clashes):
        raise Unsupported(f"{name} cannot go with {type(sparse).__name__}. Drop one of them.")


def wanted(result: Partial, with_lse: bool) -> Any:
    """What a public function returns. Choose it inside `jit`.

    A padding row's LSE is -inf, which `jax.debug_infs` would report to a caller who never asked.
    """
    return tuple(result) if with_lse else result[0]


def poison(x: jax.Array, rows: jax.Array) -> jax.Array:
    """NaN in the given leading rows: how a traced call reports input that it cannot refuse."""
    return jnp.where(rows.reshape(rows.shape + (1,) * (x.ndim - rows.ndim)), jnp.nan, x)


def poison_too_long(problem: Problem, batch: Batch, result: Partial) -> Partial:
    """NaN for the sequences that pass `max_q_len`."""
    if problem.max_q_len == problem.tokens:
        return result
    seq, _, real = batch.locate(problem.tokens)
    too_many = real & (batch.spans.tokens[seq] > problem.max_q_len)
    return poison(result[0], too_many), poison(result[1], too_many)


@jax.custom_jvp
def no_gradient(tree: Any) -> Any:
    """The identity, except that differentiating through it is a clear error."""
    return tree


@no_gradient.defjvp
def _refuse_gradient(primals: Any, tangents: Any) -> Any:
    raise NotImplementedError(
        "jaxattn is for inference, and has no gradients. Wrap its inputs in "
        "jax.lax.stop_gradient, or train with jax.nn.dot_product_attention."
    )
