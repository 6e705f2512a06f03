"""Recurrent layers with no cache. JAX differentiates what the backend gives."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec as P

from jaxattn._core.errors import Unsupported
from jaxattn._core.mesh import Placement
from jaxattn._ops import boundary, cacheless, states, uncached
from jaxattn.backends._choice import Candidates
from jaxattn.backends._recurrence import Inputs, Rule
from jaxattn.backends._registry import Choice
from jaxattn.cache import AttentionMetadata
from pallas_kernels.recurrent.operands import Convolved


def recur(
    rule: Rule,
    backend: str,
    meta: AttentionMetadata,
    inputs: Inputs,
    layer: jax.Array,
    fitting: tuple[int, ...],
) -> jax.Array:
    """`fitting` are the layers that can take the inputs."""
    assert meta.rows is not None
    able = [c for c in Candidates.of(backend).choices if c.backend.recur_rows(rule) is not None]
    if not able:
        raise Unsupported(f"backend={backend!r} cannot run {rule} with no cache. Try 'auto'.")
    like = states.like_output(inputs)
    placement, count = uncached.placement_for(meta, like), like.shape[2]
    cacheless.check_divides(placement, "head_axis", count, f"the {count} heads or channels")
    tokens = meta.rows.valid, meta.positions
    return _recur(placement, able[0], rule, fitting, inputs, tokens, layer)


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def _recur(
    placement: Placement,
    choice: Choice,
    rule: Rule,
    fitting: tuple[int, ...],
    inputs: Inputs,
    tokens: tuple[jax.Array, jax.Array],
    layer: jax.Array,
) -> jax.Array:
    like, rows = states.like_output(inputs), P(placement.batch_axis)
    by_row = {
        n: getattr(inputs, n) for n in inputs._fields[: 1 if isinstance(inputs, Convolved) else 5]
    }
    by_row, tokens = uncached.with_spare(placement, (by_row, tokens))
    by_head = P(placement.batch_axis, None, placement.head_axis)
    inputs, specs = states.split(placement, inputs._replace(**by_row), by_head)
    run: Any = choice.backend.recur_rows(rule)
    out = placement.run(run, (inputs, *tokens), (specs, rows, rows), by_head)
    fits = jnp.isin(layer, jnp.array(fitting, layer.dtype))
    return boundary.spoil(uncached.like(placement, like, out), ~fits)
