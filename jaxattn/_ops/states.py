"""The traced side of recurrent layers: finds a layer's states on each device, and updates them."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec as P

from jaxattn._core.batch import Batch
from jaxattn._core.checked import is_checked, require
from jaxattn._core.mesh import Placement, spec_of
from jaxattn._ops.boundary import poison
from jaxattn._ops.layer import Planes, cache_specs
from jaxattn._ops.stacks import look_up
from jaxattn.backends import Recurrence
from jaxattn.backends._choice import Candidates, warn_of_fallback
from jaxattn.backends._deferred import on_its_device
from jaxattn.backends._recurrence import Inputs
from jaxattn.cache import AttentionMetadata, KVCache
from jaxattn.cache._slots import has_state, lens_after
from jaxattn.cache._state_pool import lens_role
from pallas_kernels.recurrent.operands import SKIP, Convolved, Gated, States
from pallas_kernels.target import Target, other_device

Use = Callable[[States], tuple[Any, jax.Array | None]]  # Gives a result, and the pool if it writes.


class Call(NamedTuple):
    """All that is static about a call. Hashable."""

    problem: Recurrence
    among: Candidates
    role: str
    elsewhere: jax.Device | None  # The other kind of device, if there is one.

    @classmethod
    def of(cls, problem: Recurrence, among: Candidates, role: str) -> "Call":
        if (elsewhere := other_device()) is None:
            warn_of_fallback(among.first(problem)[1])
        return cls(problem, among, role, elsewhere)

    def run(self, batch: Batch, inputs: Inputs, states: States) -> tuple[jax.Array, jax.Array]:
        """A trace does not know where its arrays are, so each kind of device has a branch."""
        like = like_output(inputs), states.pool
        return on_its_device(
            self._run, (batch, inputs, states), like=like, elsewhere=self.elsewhere
        )

    def _run(self, gpu: Target | None, batch: Batch, inputs: Inputs, states: States) -> Any:
        problem = dataclasses.replace(self.problem, gpu=gpu)
        choice, passed_over = self.among.first(problem)
        warn_of_fallback(passed_over)
        result = choice.backend.recur(problem, batch, inputs, states)
        want = [(x.shape, x.dtype) for x in (like_output(inputs), states.pool)]
        if (got := [(x.shape, x.dtype) for x in jax.tree.leaves(result)]) != want:
            raise TypeError(
                f"backend={choice.name!r} must return (out, pool) as {want}, got {got}."
            )
        return tuple(result)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def recur(
    placement: Placement,
    call: Call,
    stacks: tuple[int, ...],
    cache: KVCache,
    meta: AttentionMetadata,
    layer: jax.Array,
    inputs: Inputs,
) -> tuple[jax.Array, Planes]:
    def shard(cache: KVCache, meta: AttentionMetadata, layer: jax.Array, inputs: Inputs) -> Any:
        fields = inputs._fields[: 1 if isinstance(inputs, Convolved) else 5]
        if meta.padding is not None and meta.padded_tokens == meta.table_rows.size:
            return _unpacked(call, stacks, cache, meta, layer, inputs, fields)
        packed = inputs._replace(**{name: meta.pack(getattr(inputs, name)) for name in fields})
        use = functools.partial(call.run, meta.batch, packed)
        out, lost, planes = _in_layer(cache, meta, layer, stacks, call.role, use)
        seq, _, real = meta.batch.locate(len(out))
        return meta.unpack(poison(out, lost[seq] & real if lost.ndim else lost)), planes

    own, rows = cache_specs(placement, cache), P(placement.batch_axis)
    by_head = P(placement.batch_axis, *[None] * (meta.positions.ndim - 1), placement.head_axis)
    like = spec_of(like_output(inputs))
    inputs, specs = split(placement, inputs, by_head)
    arrays, specs = (cache, meta, layer, inputs), (own, rows, P(), specs)
    out, planes = placement.run(shard, arrays, specs, (by_head, own.planes))
    return placement.reshard(like, out), planes


@functools.partial(jax.jit, static_argnums=(0, 1))
def read(
    placement: Placement,
    stacks: tuple[int, ...],
    cache: KVCache,
    meta: AttentionMetadata,
    layer: jax.Array,
) -> jax.Array:
    def use(states: States) -> tuple[jax.Array, None]:
        return _load_all(states)[:, 0], None

    def shard(cache: KVCache, meta: AttentionMetadata, layer: jax.Array) -> jax.Array:
        state, lost, _ = _in_layer(cache, meta, layer, stacks, "custom", use)
        return poison(state, lost)

    rows = P(placement.batch_axis)
    specs = cache_specs(placement, cache), rows, P()
    return placement.run(shard, (cache, meta, layer), specs, rows)


@functools.partial(jax.jit, static_argnums=(0, 1))
def write(
    placement: Placement,
    stacks: tuple[int, ...],
    cache: KVCache,
    meta: AttentionMetadata,
    layer: jax.Array,
    state: jax.Array,
) -> Planes:
    def shard(cache: KVCache, meta: AttentionMetadata, layer: jax.Array, state: Any) -> Planes:
        starts = meta.batch.q_starts
        last = jnp.where(jnp.diff(starts) > 0, starts[1:] - 1, meta.padded_tokens)

        def use(states: States) -> tuple[None, jax.Array]:
            # XLA merges this read with `read`'s, and so knows that to be over. If `state` did not
            # depend on it, as in a token shift, the pool would be copied for it.
            idle = jnp.expand_dims(last == meta.padded_tokens, range(1, states.pool.ndim))
            new = jnp.where(idle, _load_all(states), state[:, None])
            return None, states.store(last, new).pool

        return _in_layer(cache, meta, layer, stacks, "custom", use)[2]

    own, rows = cache_specs(placement, cache), P(placement.batch_axis)
    return placement.run(shard, (cache, meta, layer, state), (own, rows, P(), rows), own.planes)


def _unpacked(
    call: Call,
    stacks: tuple[int, ...],
    cache: KVCache,
    meta: AttentionMetadata,
    layer: jax.Array,
    inputs: Inputs,
    by_row: tuple[str, ...],
) -> tuple[jax.Array, Planes]:
    """A step with one token for each row. It skips the idle rows, where packing would copy all."""
    seqs, lead = meta.padded_tokens, meta.positions.ndim
    # The maximum changes nothing, but XLA would launch a bare `arange` again for each layer.
    starts = jnp.maximum(jnp.arange(seqs + 1, dtype=jnp.int32), meta.batch.q_starts)
    batch = meta.batch._replace(q_starts=starts)
    active, like = jnp.diff(meta.batch.q_starts) > 0, like_output(inputs)
    rows = inputs._replace(**{n: lax.collapse(getattr(inputs, n), 0, lead) for n in by_row})

    def use(states: States) -> tuple[jax.Array, jax.Array]:
        reads, writes = jnp.where(active, states.reads, SKIP), meta.unpack(states.writes).ravel()
        return call.run(batch, rows, states._replace(reads=reads, writes=writes))

    out, lost, planes = _in_layer(cache, meta, layer, stacks, call.role, use)
    out = jnp.where(jnp.expand_dims(active, range(1, out.ndim)), poison(out, lost), 0)
    return out.reshape(like.shape), planes


def _in_layer(
    cache: KVCache,
    meta: AttentionMetadata,
    layer: jax.Array,
    stacks: tuple[int, ...],
    role: str,
    use: Use,
) -> tuple[Any, jax.Array, Planes]:
    """`use` on a layer's states: its result, which sequences had no state, and the new planes.

    In a step from `prepare` all sequences have one or none has, and that is a scalar.
    """
    spec, batch, slots = cache.spec, meta.batch, meta.slots
    assert slots is not None

    def in_stack(index: int, planes: Planes) -> tuple[Any, jax.Array, Planes]:
        layers, at = spec.state_stacks[index].layers, len(spec.stacks) + index
        # A layer that is not here lands past the last slot, where writes are dropped.
        place = look_up({n: i for i, n in enumerate(layers)}, layer, len(layers))
        own, lost = dict(planes[at]), place == len(layers)
        if meta.padding is not None:
            lost |= batch.cached < 0
        if (lens := own.get(lens_role(role))) is not None:
            first, seqs = place * batch.cached.size, batch.cached.size
            before = lax.dynamic_slice_in_dim(lens, first, seqs)[:, 0]
            lost |= ~has_state(before, batch.cached) & (batch.kv_lens > batch.cached)
        offset = place * (len(own[role]) // len(layers))
        if is_checked():
            offset = require(~lost.any(), _NO_STATE, Batch(offset, offset)).kv_lens
        result, pool = use(States(own[role], offset, *slots))
        if pool is None:
            return result, lost, ()
        own[role] = pool
        if lens is not None:
            after = lens_after(before, batch, only_last=role == "custom")
            after = jnp.where(place < len(layers), after, before)[:, None]
            own[lens_role(role)] = lax.dynamic_update_slice_in_dim(lens, after, first, 0)
        return result, lost, (*planes[:at], own, *planes[at + 1 :])

    which = {n: i for i, index in enumerate(stacks) for n in spec.state_stacks[index].layers}
    cases = [functools.partial(in_stack, index) for index in stacks]
    return lax.switch(look_up(which, layer, 0), cases, cache.planes)


def _load_all(states: States) -> jax.Array:
    return states.load(slice(None)).astype(states.pool.dtype)


_NO_STATE = (
    "A sequence has no state to start from: layer does not fit the call's arrays, it has outgrown "
    "max_seq_len or its reservation, or cached_lens has gone back more than max_rollback."
)


def like_output(inputs: Inputs) -> jax.Array:
    return inputs.x if isinstance(inputs, Convolved) else inputs.v


def split(placement: Placement, inputs: Inputs, by_head: P) -> tuple[Inputs, Any]:
    """The inputs with enough groups for the devices, and how to split them."""
    axis: Any = P(placement.head_axis)
    spec: Any = by_head
    if isinstance(inputs, Convolved):
        return inputs, Convolved(spec, P(None, placement.head_axis), axis)  # type: ignore[arg-type]
    groups = inputs.q.shape[-2]
    if (copies := math.lcm(groups, placement.shards(placement.head_axis)) // groups) > 1:
        q, k = (placement.reshard(P(*by_head[:-1]), x) for x in inputs[:2])
        q, k = (
            jnp.stack([x] * copies, axis=-2).reshape(*x.shape[:-2], -1, x.shape[-1]) for x in (q, k)
        )
        inputs = inputs._replace(q=q, k=k)
    return inputs, Gated(spec, spec, spec, spec, spec, P(), axis, axis)  # type: ignore[arg-type]
