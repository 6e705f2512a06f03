"""The Pallas Mosaic GPU kernels, as a backend."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxattn._core.batch import Batch, Pages
from jaxattn._core.formats import Quantized, format_of
from jaxattn.backends._base import Backend, Problem
from jaxattn.backends._phases import Phases, count_sinks, put_rows
from pallas_kernels.config import ROWS, Config
from pallas_kernels.schedule import Spans
from pallas_kernels.scoring import Scoring
from pallas_kernels.target import H100, SMEM_BYTES
from pallas_kernels.tuning import tuned

_OLDEST_JAX = (0, 11, 2)
_LATENT_DRAFTS = 4


class MosaicBackend(Backend):
    features = frozenset(
        {"alibi", "dense_bias", "relative_bias", "sinks", "soft_cap"}
        | {"chunk", "sight", "tree", "skip_softmax", "batch_invariant", "fp8", "int8", "latent"}
    )

    def supports(self, problem: Problem) -> str | None:
        if jax.__version_info__ < _OLDEST_JAX:
            return f"the kernels need JAX 0.11.2 or newer, and this is {jax.__version__}"
        if problem.gpu is not None and problem.gpu.arch not in SMEM_BYTES:
            return f"there are kernels for {', '.join(SMEM_BYTES)}, and none for {problem.gpu.arch}"
        reasons = (config.refusal() for config in _configs(problem).values())
        return next(filter(None, reasons), None)

    def plan(self, problem: Problem, batch: Batch) -> dict[str, Any]:
        from pallas_kernels import attention  # Loads Pallas, which takes a while.

        phases, configs, tokens = _phases(problem), _configs(problem), problem.tokens
        plan: dict[str, Any] = {}
        sight = problem.rule_or_sight(batch)
        wanted = jnp.arange(tokens, dtype=jnp.int32)
        if "prefill" in configs:
            spans = _with_padding(phases.prefill_spans(batch), batch, tokens)
            plan["prefill"] = attention.plan(
                configs["prefill"], spans, sight, wanted, tokens=tokens
            )
        if "decode" in configs:
            if "prefill" in configs:  # Then decode takes only sequences of one new token.
                plan["rows"] = wanted = phases.decode_rows(batch, tokens)
            spans = phases.decode_spans(batch)
            plan["decode"] = attention.plan(configs["decode"], spans, sight, wanted, tokens=tokens)
        return plan

    def run(
        self,
        problem: Problem,
        plan: dict[str, Any],
        batch: Batch,
        q: jax.Array,
        pages: Pages,
        scoring: Scoring,
    ) -> tuple[jax.Array, jax.Array]:
        from pallas_kernels import attention

        planes = [plane for plane in (pages.k, pages.v) if plane is not None]
        narrow = [plane for plane in planes if isinstance(plane, Quantized)]
        scales = tuple(plane.scale.reshape(plane.scale.shape[:3]) for plane in narrow)
        values = tuple(format_of(plane).parts(plane)[0] for plane in planes)
        paged = attention.Paged(values, pages.table, pages.rows, pages.offset, scales)
        results = {
            phase: attention.attend(config, plan[phase], q, paged, scoring, batch.sight)
            for phase, config in _configs(problem).items()
        }
        out, lse = results.popitem()[1]
        if results:
            out, lse = put_rows(results["prefill"], plan["rows"], (out, lse))
        return out, count_sinks(lse, scoring.sinks, batch)


def _phases(problem: Problem) -> Phases:
    # With many heads to a latent, even a short draft has more rows than a tile.
    drafts = _LATENT_DRAFTS if problem.latent else 1
    short = problem.max_q_len if problem.few_tiles else max(ROWS // problem.group, drafts)
    return Phases.of(problem, most_short=short)


def _configs(problem: Problem) -> dict[str, Config]:
    phases = _phases(problem)
    bounds = {"prefill": problem.max_q_len * phases.prefill, "decode": phases.short}
    return {
        phase: tuned(
            target=problem.gpu or H100,
            split=phase == "decode",
            kv_heads=problem.kv_heads,
            group=problem.group,
            head_dim=problem.head_dim,
            v_dim=problem.v_dim,
            page_size=problem.page_size,
            max_q_len=max_q_len,
            dtype=problem.dtype,
            visibility=problem.mask and problem.mask.visibility,
            tree=problem.tree,
            soft_cap=problem.soft_cap,
            bias=problem.bias,
            skip_softmax=problem.skip_softmax,
            kv_dtype=problem.kv_dtype,
            latent=problem.latent,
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
