"""Gives attention with no cache its gradient, on any backend and under any mesh.

The rule lies outside the `shard_map`, so that only what a device shares with others is summed
across them. It keeps `q`, `k`, `v`, the output and the log-sum-exp, and nothing else.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero
from jax.sharding import PartitionSpec as P

from jaxattn._core.errors import Unsupported, explaining_no_gpu
from jaxattn._core.formats import read
from jaxattn._core.mesh import Placement, names_of
from jaxattn._core.varying import varying_alike
from jaxattn._ops import boundary, cacheless
from jaxattn._ops.cacheless import Scene
from jaxattn._ops.dispatch import Dispatch
from jaxattn.backends import Problem
from pallas_kernels.backward.operands import Backward, Gradients, Packing, Wanted
from pallas_kernels.merge import Partial
from pallas_kernels.schedule import running_total
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Sight

_ONCE = "jaxattn has first derivatives only, by jax.grad or jax.vjp."


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Moving:
    """Which leaves of the arrays have a gradient to get."""

    leaves: tuple[bool, ...]


def attend(
    placement: Placement,
    dispatch: Dispatch,
    describe: Callable[..., Scene],
    arrays: tuple[Any, ...],
    specs: tuple[Any, ...],
    out_spec: P,
) -> Partial:
    """The result of `describe(*arrays)` on each device, with the leading axes of `arrays[0]`.

    `arrays` begin with `q`, `k`, `v` and the scoring. Only a dense bias may follow with floats that
    have a gradient. `specs` are prefixes of them, as for `Placement.run`.
    """
    arrays = varying_alike(jax.tree.map(placement.reshard, specs, arrays))
    leaves, structure = jax.tree.flatten(arrays)
    by_leaf = jax.tree.leaves(jax.tree.broadcast(specs, arrays))

    def forward_shard(*arrays: Any) -> Partial:
        out, lse = cacheless.forward(dispatch, describe(*arrays))
        lead = arrays[0].shape[:-1]
        return out.reshape(*lead, -1), lse.reshape(lead)

    def forward(*leaves: jax.Array) -> Partial:
        arrays = boundary.no_gradient(jax.tree.unflatten(structure, leaves), _ONCE)
        return placement.run(forward_shard, arrays, specs, out_spec)

    def save(*primals: Any) -> tuple[Partial, Any]:
        result = forward(*(leaves := [primal.value for primal in primals]))
        moving = (p.perturbed and jnp.issubdtype(p.value.dtype, jnp.floating) for p in primals)
        return result, (_Moving(tuple(moving)), leaves, result)

    def backward(saved: Any, cotangents: Any) -> tuple[Any, ...]:
        moving, leaves, result = saved
        places = [i for i, flag in enumerate(moving.leaves) if flag]
        wanted = _wanted(jax.tree.unflatten(structure, moving.leaves))

        def shard(leaves: list[jax.Array], result: Partial, cotangents: Any) -> list[jax.Array]:
            def floats(own: list[jax.Array]) -> Any:
                every = dict(enumerate(leaves)) | dict(zip(places, own, strict=True))
                return _floats(describe(*jax.tree.unflatten(structure, every.values())), wanted)

            scene = describe(*jax.tree.unflatten(structure, leaves))
            gradients = _gradients(dispatch, scene, wanted, result, cotangents)
            [own] = jax.vjp(floats, [leaves[i] for i in places])[1](gradients)
            return [_summed(placement, by_leaf[i], x) for i, x in zip(places, own, strict=True)]

        given = [None if isinstance(x, SymbolicZero) else x for x in cotangents]
        operands = boundary.no_gradient((leaves, result, given), _ONCE)
        with explaining_no_gpu():
            own = placement.run(
                shard, operands, (by_leaf, out_spec, out_spec), [by_leaf[i] for i in places]
            )
        return tuple(map(dict(zip(places, own, strict=True)).get, range(len(leaves))))

    differentiable = jax.custom_vjp(forward)
    differentiable.defvjp(save, backward, symbolic_zeros=True)
    return differentiable(*leaves)


def _wanted(moving: tuple[Any, ...]) -> Wanted:
    """From the arrays with a flag in place of each."""
    scoring, rest = moving[3], moving[4:]
    functions = scoring.bias and scoring.bias.functions
    flags = (
        scoring.scale,
        (scoring.bias and scoring.bias.values, rest),
        functions and functions.score,
    )
    return Wanted(*(any(leaf is True for leaf in jax.tree.leaves(each)) for each in flags))


def _floats(scene: Scene, wanted: Wanted) -> tuple[Gradients, jax.Array | None]:
    """What `_gradients` gives those of."""
    return Gradients(scene.q, scene.k, scene.v, *wanted.arrays(scene.scoring)), scene.scoring.sinks


def _summed(placement: Placement, spec: P, x: jax.Array) -> jax.Array:
    """Over the devices that had the same array, and other heads or rows."""
    own = {name for axis in spec for name in names_of(axis)}
    shared = [name for axis in placement[1:] for name in names_of(axis) if name not in own]
    return lax.psum(x.astype(jnp.float32), shared).astype(x.dtype) if shared else x


def _gradients(
    dispatch: Dispatch, scene: Scene, wanted: Wanted, result: Partial, cotangents: Any
) -> tuple[Gradients, jax.Array | None]:
    problem, sinks = dispatch.problem, scene.scoring.sinks
    out, lse, d_out, d_lse = (
        jnp.zeros_like(like).reshape(problem.tokens, *like.shape[result[1].ndim - 1 :])
        if x is None
        else x.reshape(problem.tokens, *x.shape[result[1].ndim - 1 :])
        for x, like in zip((*result, *cotangents), result * 2, strict=True)
    )
    if scene.scoring.bias is not None:  # It may hide a whole row, which the sight does not show.
        empty = lse <= (-jnp.inf if sinks is None else sinks[None])
        d_out = jnp.where(empty[..., None] & ~jnp.isfinite(d_out), 0, d_out)
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(axis=-1) - d_lse
    # Whatever came back for a row with no keys is dropped.
    delta, d_lse = (jnp.where(lse == -jnp.inf, 0.0, x) for x in (delta, d_lse))
    k, v = _as_attended(problem, scene)

    sights, parts = _sights(dispatch, scene.sight), []
    for sight in sights:
        arrays = scene.q, k, v, d_out, lse, delta, *_packed(scene, sight)
        operands = Backward(*arrays, d_lse if len(sights) == 1 else None)
        parts.append(dispatch.backward(operands, wanted))
    total: Gradients = functools.reduce(functools.partial(jax.tree.map, jnp.add), parts)
    if scene.v is None:
        total = total._replace(k=total.k.at[..., : problem.v_dim].add(total.v), v=None)
    if sinks is None:
        return total, None
    share = jnp.exp(sinks[None] - jnp.where(lse == -jnp.inf, jnp.inf, lse))
    return total, -(share * delta).sum(axis=0)


def _as_attended(problem: Problem, scene: Scene) -> tuple[jax.Array, jax.Array]:
    """Keys and values as the pages held them. The gradient passes straight through any rounding."""
    k, *v = (
        read(plane, lambda x: x[:, :, None], problem.dtype)[:, :, 0]
        for plane in scene.stored(problem)
    )
    return k, v[0] if v else k[..., : problem.v_dim]


def _sights(dispatch: Dispatch, sight: Sight) -> list[Sight]:
    """Over disjoint keys. With the whole's log-sum-exp, their gradients add up."""
    if dispatch.sparse is None:
        return [sight]
    if (ranges := dispatch.sparse.ranges(sight)) is None:
        name = type(dispatch.sparse).__name__
        raise Unsupported(f"{name} has no gradient. To train, leave out sparse.")
    return [sight.within(*bounds) for bounds in ranges]


def _packed(scene: Scene, sight: Sight) -> tuple[Scoring, Packing]:
    """Numbers the keys through the whole batch, and marks the rows that take no part."""
    tokens, keys, scoring = len(scene.q), len(scene.k), scene.scoring
    seq = scene.batch.locate(tokens)[0]
    first, sight = scene.kv_starts[seq], sight.within(0, scene.batch.kv_lens[seq])
    sight = sight.shifted(first)
    if scoring.bias is not None and (functions := scoring.bias.functions) is not None:
        origin = first if functions.origin is None else first + functions.origin
        bias = dataclasses.replace(scoring.bias, functions=functions._replace(origin=origin))
        scoring = scoring._replace(bias=bias)
    if scene.whole:
        return scoring, Packing(sight, first, None, None)

    sees = (sight.start < sight.stop).astype(jnp.int32)
    edges = jnp.zeros(keys, jnp.int32).at[sight.start].add(sees, mode="drop")
    seen = running_total(edges.at[sight.stop].add(-sees, mode="drop")) > 0
    q_rows, k_rows = (
        jnp.arange(n, dtype=jnp.int32) if scene.padding is None else scene.padding.source
        for n in (tokens, keys)
    )
    rows = q_rows + (1 - sees) * tokens, jnp.where(seen, k_rows, k_rows + keys)
    return scoring, Packing(sight, first, *rows)
