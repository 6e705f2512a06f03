"""The Pallas Mosaic GPU kernels, as a backend."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxattn._core.batch import Batch, New, Pages
from jaxattn._core.formats import Quantized, by_page, format_of
from jaxattn._core.masks import Full
from jaxattn.backends import _mosaic_dsa, _mosaic_recurrent, _mosaic_rocket, _xla_backward
from jaxattn.backends._base import Backend, KeysRun, Problem, SparseRun
from jaxattn.backends._phases import Phases
from jaxattn.backends._recurrence import Inputs, Recurrence
from jaxattn.sparse import Call, Params
from pallas_kernels.backward import config as backward_config
from pallas_kernels.backward.operands import Backward, Gradients, Wanted
from pallas_kernels.config import ROWS, Config
from pallas_kernels.evaluate import examine
from pallas_kernels.merge import Partial
from pallas_kernels.recurrent.operands import States
from pallas_kernels.schedule import Spans
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Visibility
from pallas_kernels.target import H100, SMEM_BYTES, Target
from pallas_kernels.tuning import tuned

_OLDEST_JAX = (0, 11, 2)
_LATENT_DRAFTS = 4


class MosaicBackend(Backend):
    features = frozenset(
        {"alibi", "dense_bias", "relative_bias", "sinks", "soft_cap"}
        | {"custom_mask", "custom_score", "nvfp4"}
        | {"chunk", "sight", "tree", "skip_softmax", "batch_invariant", "fp8", "int8", "latent"}
    )

    def supports(self, problem: Problem) -> str | None:
        if reason := _cannot_build(problem.gpu) or _functions(problem)[0]:
            return reason
        reasons = (config.refusal() for config in _configs(problem).values())
        return next(filter(None, reasons), None)

    def variant(self, problem: Problem) -> str | None:
        if problem.gpu is None or not problem.gpu.has_tcgen05:
            return None
        names = ("tcgen05" if c.tuning.tcgen05 else "mma" for c in _configs(problem).values())
        return "+".join(dict.fromkeys(names))

    def supports_backward(self, problem: Problem) -> str | None:
        reason = _cannot_build(problem.gpu) or _functions(problem, "slope")[0]
        return reason or backward_config.Config(**_shared(problem)).refusal()

    def backward(self, problem: Problem, operands: Backward, wanted: Wanted) -> Gradients:
        from pallas_kernels.backward import launch

        config = backward_config.Config(**_shared(problem))
        own = launch.backward(config, operands)
        if not any(wanted):
            return own
        # Every block would add to these. XLA drops the rest of its own pass.
        return Gradients(*own[:3], *_xla_backward.backward(problem, operands, wanted)[3:])

    def supports_recurrence(self, problem: Recurrence) -> str | None:
        return _cannot_build(problem.gpu) or _mosaic_recurrent.refusal(problem)

    def recur(
        self, problem: Recurrence, batch: Batch, inputs: Inputs, states: States
    ) -> tuple[jax.Array, jax.Array]:
        return _mosaic_recurrent.recur(problem, batch, inputs, states)

    def plan(self, problem: Problem, batch: Batch) -> dict[str, Any]:
        seq, position, real = batch.locate(problem.tokens)
        places = jnp.stack([seq, jnp.where(real, position, -1)], axis=1)
        return {"places": places} | _dense_plans(problem, batch, True)

    def append_step(
        self, problem: Problem, plan: dict[str, Any], batch: Batch, pages: Pages, new: New
    ) -> Pages:
        from pallas_kernels import attention

        stored = format_of(pages.k)
        both = (pages.k, new.k), (pages.v, new.v)
        pairs = [(plane, x) for plane, x in both if plane is not None and x is not None]
        parts = tuple(part for plane, _ in pairs for part in stored.parts(plane))
        rows = [part for plane, x in pairs for part in stored.parts(stored.encode(plane, x))]
        paged = attention.Paged(parts, pages.table, pages.rows, pages.offset)
        written = iter(attention.append(problem.gpu or H100, paged, rows, plan["places"]))
        k, *v = (by_page(lambda _: next(written), plane) for plane, _ in pairs)
        pages = dataclasses.replace(pages, k=k, v=v[0] if v else None)
        return pages.append(batch, None, None, new.extra) if new.extra else pages

    def run(
        self,
        problem: Problem,
        plan: dict[str, Any],
        batch: Batch,
        q: jax.Array,
        pages: Pages,
        scoring: Scoring,
        chosen: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        from pallas_kernels import attention

        phases = [(config, plan[phase]) for phase, config in _configs(problem).items()]
        result = attention.attend(phases, q, _paged(pages, chosen), scoring, batch.sight)
        return _without_padding(result, batch, scoring)

    def own_keys(self, problem: Problem) -> KeysRun | None:
        return (
            None if _indexed_config(problem).refusal() else functools.partial(_over_keys, problem)
        )

    def own_sparse(self, problem: Problem, params: Params) -> SparseRun | None:
        def rocket(call: Call, scoring: Scoring) -> Partial:
            batch, chosen = _mosaic_rocket.choose(problem, params, call)
            plan = self.plan(problem, batch)  # XLA keeps one for all layers.
            return self.run(problem, plan, batch, call.q, call.pages, scoring, chosen)

        def dsa(call: Call, scoring: Scoring) -> Partial:
            return _over_keys(problem, call, scoring, *_mosaic_dsa.choose(problem, params, call))

        if _mosaic_dsa.has_kernel(problem, params) and self.own_keys(problem):
            return dsa
        return rocket if _mosaic_rocket.has_kernel(problem, params) else None


def _dense_plans(problem: Problem, batch: Batch, seqs: jax.Array | bool) -> dict[str, Any]:
    """By phase, for these sequences and the padding."""
    from pallas_kernels import attention  # Loads Pallas, which takes a while.

    phases, tokens, sight = _phases(problem), problem.tokens, problem.rule_or_sight(batch)
    plans = {}
    for index, (phase, config) in enumerate(_configs(problem).items()):
        spans = phases.decode_spans(batch) if config.split else phases.prefill_spans(batch)
        spans = spans if seqs is True else spans._replace(tokens=jnp.where(seqs, spans.tokens, 0))
        spans = spans if index else _with_padding(spans, batch, tokens)
        plans[phase] = attention.plan(config, spans, sight, tokens=tokens)
    return plans


def _over_keys(
    problem: Problem,
    call: Call,
    scoring: Scoring,
    listed: jax.Array,
    counts: jax.Array,
    dense: jax.Array | None = None,
) -> Partial:
    """Each token attends to its list, unless its sequence is among the `dense` ones."""
    from pallas_kernels import attention

    batch, config, phases = call.batch, _indexed_config(problem), []
    seq, _, real = batch.locate(problem.tokens)
    token = jnp.arange(problem.tokens, dtype=jnp.int32)
    by_list = jnp.ones_like(real)
    if dense is not None and not problem.batch_invariant:
        plans, by_list = _dense_plans(problem, batch, dense), real & ~dense[seq]
        phases = [(each, plans[phase]) for phase, each in _configs(problem).items()]
    spans = Spans(token, token, by_list.astype(jnp.int32), counts)
    phases.append((config, attention.plan(config, spans, Visibility(False), tokens=problem.tokens)))
    lists = call.pages.rows[seq], listed
    result = attention.attend(phases, call.q, _paged(call.pages), scoring, batch.sight, lists)
    return _without_padding(result, batch, scoring)


def _paged(pages: Pages, chosen: jax.Array | None = None) -> Any:
    from pallas_kernels import attention

    planes = [plane for plane in (pages.k, pages.v) if plane is not None]
    narrow = [plane for plane in planes if isinstance(plane, Quantized)]
    scales = tuple(plane.scale.reshape(plane.scale.shape[:3]) for plane in narrow)
    blocks = tuple(plane.block_scales for plane in narrow if plane.block_scales is not None)
    values = tuple(format_of(plane).parts(plane)[0] for plane in planes)
    return attention.Paged(values, pages.table, pages.rows, pages.offset, scales, chosen, blocks)


def _without_padding(result: Partial, batch: Batch, scoring: Scoring) -> Partial:
    """To the kernel, padding is rows that see only their sink."""
    if scoring.sinks is None:
        return result
    return result[0], jnp.where(batch.locate(len(result[1]))[2][:, None], result[1], -jnp.inf)


def _indexed_config(problem: Problem) -> Config:
    one_each = dataclasses.replace(
        problem, seqs=problem.tokens, max_q_len=1, mask=Full(), tree=False, skip_softmax=False
    )
    [config] = _configs(one_each, indexed=True).values()
    return config


def _cannot_build(gpu: Target | None) -> str | None:
    if jax.__version_info__ < _OLDEST_JAX:
        return f"the kernels need JAX 0.11.2 or newer, and this is {jax.__version__}"
    if gpu is not None and gpu.arch not in SMEM_BYTES:
        return f"there are kernels for {', '.join(SMEM_BYTES)}, and none for {gpu.arch}"
    return None


def _functions(problem: Problem, score: str = "score") -> tuple[str | None, bool]:
    """Why a kernel cannot lower the user's functions, if so; and whether they read tables."""
    reads_tables = False
    for name, signature in ("Mask", problem.custom_mask), ("Score", problem.custom_score):
        if signature is not None:
            lacking, reads = examine(signature, "mask" if name == "Mask" else score)
            if lacking:
                return f"the Custom{name}'s function uses {lacking}, which a kernel cannot", False
            reads_tables |= reads
    return None, reads_tables


def _phases(problem: Problem) -> Phases:
    # With many heads to a latent, even a short draft has more rows than a tile.
    drafts = _LATENT_DRAFTS if problem.latent else 1
    short = problem.max_q_len if problem.few_tiles else max(ROWS // problem.group, drafts)
    return Phases.of(problem, most_short=short)


def _shared(problem: Problem) -> dict[str, Any]:
    """The fields that the forward and the backward kernels' configs have alike."""
    same = "kv_heads", "group", "head_dim", "v_dim", "dtype", "tree", "soft_cap", "bias"
    return {name: getattr(problem, name) for name in same} | {
        "target": problem.gpu or H100,
        "custom_mask": problem.custom_mask is not None,
        "custom_score": problem.custom_score is not None,
    }


def _configs(problem: Problem, *, indexed: bool = False) -> dict[str, Config]:
    phases = _phases(problem)
    bounds = {"prefill": problem.max_q_len * phases.prefill, "decode": phases.short}
    return {
        phase: tuned(
            **_shared(problem),
            split=phase == "decode",
            reads_tables=_functions(problem)[1],
            page_size=problem.page_size,
            max_q_len=max_q_len,
            visibility=problem.mask and problem.mask.visibility,
            skip_softmax=problem.skip_softmax,
            kv_dtype=problem.kv_dtype,
            latent=problem.latent,
            indexed=indexed,
            batch_invariant=problem.batch_invariant,
        )
        for phase, max_q_len in bounds.items()
        if max_q_len
    }


def _with_padding(spans: Spans, batch: Batch, tokens: int) -> Spans:
    """Adds the padding on each side as a sequence with no keys, so the kernel zeroes it too."""
    start, stop = batch.q_starts[:1], batch.q_starts[-1:]
    zero = jnp.zeros_like(start)
    before, after = Spans(zero, zero, start, zero), Spans(zero, stop, tokens - stop, zero)
    return jax.tree.map(lambda *parts: jnp.concatenate(parts), before, spans, after)
