"""What it costs a layer to write a step's keys and values: alone, and as part of `attend`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from bench import measure, peers, steps
from bench.case import Row
from jaxattn.testing import timing
from jaxattn.testing.timing import Workload


def case(workload: Workload, layers: int) -> list[Row]:
    """A launch goes through `layers` layers, each with arrays of its own."""
    given = measure.fresh_inputs(workload)
    q, k, v = map(np.asarray, peers.dense(workload, given))
    k, v = (x[:, : workload.kv_lens[0]] for x in (k, v))
    unwritten = functools.partial(steps.prepare, workload, layers, k, v)

    cache, meta = unwritten()
    new = [steps.rows(meta, x[:, -workload.q_len :]) for x in (q, k, v)]
    sets = timing.argument_sets(new, layers)
    append = steps.InPlace(_append, cache, (meta, [own[1:] for own in sets]))
    read = steps.InPlace(_attend, cache, (meta, [(own[0], None, None) for own in sets]))
    both = steps.InPlace(_attend, cache, (meta, sets))

    def checked(step: steps.InPlace, cache: ja.KVCache) -> float:
        outs, _ = step.run(cache)
        return workload.verify(outs[-1][: workload.tokens], given)

    apart = checked(read, append.run(cache)[1])
    together = checked(both, unwritten()[0])

    cache, found = unwritten()[0], []
    for name, step, error in (
        ("ja.append", append, apart),
        ("ja.attend, only reading", read, apart),
        ("ja.attend, with new k and v", both, together),
    ):
        took, cache = step.time(cache, calls=layers)
        found.append(measure.time_row(f"append, {workload.name}", name, took, error))
    difference = {"name": "the append in ja.attend", "value": found[2]["value"] - found[1]["value"]}
    shared = {key: found[2][key] for key in ("group", "unit", "on_gpu")}
    return [*found, shared | difference | {"note": "the difference of the two above"}]


def _append(cache: ja.KVCache, meta: ja.AttentionMetadata, sets: Any) -> tuple[Any, ja.KVCache]:
    for layer, (k, v) in enumerate(sets):
        cache = ja.append(cache, meta, k, v, layer=layer)
    return jnp.zeros(()), cache  # Something to wait for: a launch's results are ready together.


def _attend(cache: ja.KVCache, meta: ja.AttentionMetadata, sets: Any) -> tuple[Any, ja.KVCache]:
    meta = ja.plan(cache, meta, heads=sets[0][0].shape[1], backend="mosaic")
    outs, out = [], None
    for layer, own in enumerate(sets):
        # As in a model, a layer starts when the last has ended, and XLA fuses none with the next.
        (q, k, v), out = jax.lax.optimization_barrier((own, out))
        outs.append(out)
        out, cache = ja.attend(cache, meta, q, k, v, layer=layer, backend="mosaic")
    return [*outs, out], cache
