"""The traced side of a `Dispatch`. Every attention function ends in it, and algorithms get it."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxattn._core.batch import Batch, Pages
from jaxattn._core.errors import Unsupported
from jaxattn._core.masks import Mask
from jaxattn._core.merge import merge_attention
from jaxattn._ops import chosen
from jaxattn._ops.dispatch import Dispatch, Plan
from jaxattn.backends._phases import Decoding, no_keys, with_keys_for
from jaxattn.sparse import Call
from pallas_kernels.merge import Partial
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Sight


@dataclasses.dataclass(frozen=True)
class BackendCall(Call):
    dispatch: Dispatch
    mask: Mask | None  # None if `batch` has the sight.
    scoring: Scoring
    plans: tuple[Plan, ...] | None = None  # Of `dispatch`, if they are ready.

    @classmethod
    def of(
        cls,
        dispatch: Dispatch,
        mask: Mask | None,
        batch: Batch,
        q: jax.Array,
        pages: Pages,
        scoring: Scoring,
    ) -> "BackendCall":
        if isinstance(scoring.scale, float):  # It came into `jit` as a subclass, which is static.
            scoring = scoring._replace(scale=float(scoring.scale))
        bound = dispatch.problem.max_q_len
        return cls(q, pages, batch, bound, scoring.scale, {}, dispatch, mask, scoring)

    def finish(self) -> Partial:
        """The result, by the sparse algorithm if there is one."""
        return self.dense() if self.dispatch.sparse is None else self.dispatch.sparse.attend(self)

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
        problem, (_, _, counts, kv_lens) = self.dispatch.problem, self.batch.spans
        decoding = counts == 1
        if self.prompt_lens is not None:
            decoding &= kv_lens > self.prompt_lens
        others = (counts > 0) & ~decoding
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
        problem = self.dispatch.problem
        _check_list("columns", columns, (problem.seqs, problem.kv_heads), "[seqs, kv_heads, n]")
        self._refuse_positions("chosen pages", tree=True)
        return chosen.over_pages(self, columns)

    def over_keys(self, indices: jax.Array) -> Partial:
        _check_list("indices", indices, (len(self.q),), "[tokens, n]")
        self._refuse_positions("chosen keys", tree=False)
        return chosen.over_keys(self, indices)

    def _refuse_positions(self, what: str, *, tree: bool) -> None:
        if self.scoring.bias is not None or (tree and self.dispatch.problem.tree):
            culprit = "a tree mask" if self.scoring.bias is None else "bias"
            raise Unsupported(
                f"{what} lose their positions, which {culprit} needs. Drop one of them."
            )


def _check_list(name: str, value: jax.Array, lead: tuple[int, ...], axes: str) -> None:
    if value.shape[:-1] != lead or not value.shape[-1] or value.dtype != jnp.int32:
        raise ValueError(
            f"{name} must be int32 {axes}, beginning {lead}; got {value.dtype} {value.shape}."
        )
