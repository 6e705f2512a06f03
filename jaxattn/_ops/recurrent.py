"""Recurrent layers over a `KVCache`: their public functions, and the checks of their arguments."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._core import checks
from jaxattn._core.errors import Unsupported, explaining_no_gpu
from jaxattn._core.masks import Full, rule_of
from jaxattn._ops import boundary, states, uncached_recurrent
from jaxattn._ops.layer import with_rule
from jaxattn._ops.stacks import fitting_stacks, stacks_with
from jaxattn.backends import Recurrence
from jaxattn.backends._choice import Candidates
from jaxattn.backends._recurrence import Inputs, Rule
from jaxattn.cache import AttentionMetadata, KVCache
from jaxattn.cache._metadata import check_any_step
from jaxattn.cache._slots import has_state
from jaxattn.cache._spare import with_spare_rows
from jaxattn.cache._state_pool import lens_role
from pallas_kernels.recurrent.operands import Convolved, Gated


@with_spare_rows("q", "k", "v", "g", "beta")
def gated_delta_rule(
    cache: KVCache | None,
    meta: AttentionMetadata,
    q: jax.Array,
    k: jax.Array,
    v: jax.Array,
    g: jax.Array,
    beta: jax.Array,
    *,
    layer: int | jax.Array,
    scale: float | jax.Array | None = None,
    backend: str = "auto",
) -> tuple[jax.Array, Any]:
    """Runs a step's tokens through a layer's state `S`, by the gated delta rule (Gated DeltaNet).

        S *= exp(g)
        S += outer(k, beta * (v - k @ S))
        out = scale * q @ S

    `S` is zero at position 0. Normalise `q` and `k` first, if the model does.

    Args:
        cache: `None` with a `meta` from `ja.uncached`. Nothing is stored, and there are gradients.
        q, k: `[tokens, groups, k_dim]`. Here and below, `tokens` is `meta.padded_tokens`, or a
            fixed batch's `B, T`. Head `h` reads group `h // (heads // groups)`.
        v: `[tokens, heads, v_dim]`, of the same dtype.
        g, beta: `[tokens, heads]`, of any float dtype.
        layer: An index into `spec.layers`, of a `RecurrentSpec` with a `state`. It may be traced;
            then one that does not fit writes nothing and gives NaN.
        scale: By default `k_dim ** -0.5`.

    Returns:
        The output, which is like `v` and 0 for padding, and the updated cache.
    """
    _check_step(cache, meta)
    shape = _check_gated(meta, {"q": q, "k": k, "v": v}, {"g": g, "beta": beta})
    inputs = Gated(q, k, v, g, beta, boundary.static_scale(scale, shape[1]))
    return _recur("gated_delta_rule", cache, meta, inputs, shape, layer, backend)


@with_spare_rows("x", "dt", "b", "c")
def mamba2(
    cache: KVCache | None,
    meta: AttentionMetadata,
    x: jax.Array,
    dt: jax.Array,
    a: jax.Array,
    b: jax.Array,
    c: jax.Array,
    *,
    layer: int | jax.Array,
    d: jax.Array | None = None,
    backend: str = "auto",
) -> tuple[jax.Array, Any]:
    """Runs a step's tokens through a layer's state `S`, as Mamba-2 does.

        S = exp(dt * a) * S + dt * outer(b, x)
        out = c @ S + d * x

    Apply softplus to `dt` first. The rest is as for `gated_delta_rule`.

    Args:
        x: `[tokens, heads, v_dim]`.
        dt: `[tokens, heads]`, of any float dtype.
        a, d: `[heads]`, of any float dtype. `a` is negative.
        b, c: `[tokens, groups, k_dim]`, of `x`'s dtype.
    """
    _check_step(cache, meta)
    shape = _check_gated(meta, {"c": c, "b": b, "x": x}, {"dt": dt})
    a = _checked_weights("a", a, "heads", shape[:1])
    d = None if d is None else _checked_weights("d", d, "heads", shape[:1])
    inputs = Gated(c, b, x, dt, dt, boundary.static_scale(1.0, 1), a, d)
    return _recur("mamba2", cache, meta, inputs, shape, layer, backend)


@with_spare_rows("x")
def causal_conv(
    cache: KVCache | None,
    meta: AttentionMetadata,
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None = None,
    *,
    layer: int | jax.Array,
    backend: str = "auto",
) -> tuple[jax.Array, Any]:
    """Convolves each channel with its own filter, over a sequence's tokens in all steps so far.

    Inputs before position 0 are zero. No activation is applied. The rest is as for
    `gated_delta_rule`, with a `RecurrentSpec` that has a `conv`.

    Args:
        x: `[tokens, channels]`.
        weight: `[width, channels]`, of any float dtype. Its last row is for the current token.
        bias: `[channels]`.
    """
    _check_step(cache, meta)
    _check_rows(meta, "x", x, "channels")
    checks.float_dtype("x", x.dtype)
    weight = _checked_weights("weight", weight, "width, channels", x.shape[-1:])
    bias = None if bias is None else _checked_weights("bias", bias, "channels", x.shape[-1:])
    inputs = Convolved(x, weight, bias)
    return _recur("causal_conv", cache, meta, inputs, weight.shape, layer, backend)


@with_spare_rows()
def read_state(
    cache: KVCache | None, meta: AttentionMetadata, *, layer: int | jax.Array
) -> jax.Array:
    """A layer's `custom` state before this step, for a recurrence of your own.

    It is `[seqs, *custom]`, with a row for each of `meta.last_rows`: the step's sequences in order,
    and then zeros. A sequence at position 0 has zeros too. If `layer` is traced, all layers with a
    `custom` state must agree in its shape and dtype. With no cache it is all zeros, and your
    recurrence must start again wherever `meta.positions` does.
    """
    _check_step(cache, meta)
    layer, indices = _stacks_for(cache, meta, layer, "custom", lambda _: None)
    kinds = [meta.spec.state_stacks[index].kind for index in indices]
    if len({(kind.custom, kind.dtype) for kind in kinds}) > 1:
        raise ValueError("The layers' custom states differ in shape or dtype. Pass a static layer.")
    if cache is None:
        return jnp.zeros((len(meta.positions), *kinds[0].shapes["custom"][1:]), kinds[0].dtype)
    placement = cache.placement.following(meta.positions)
    return states.read(placement, indices, cache, with_rule(meta), layer)


@with_spare_rows("state")
def write_state(
    cache: KVCache | None, meta: AttentionMetadata, state: jax.Array, *, layer: int | jax.Array
) -> Any:
    """Stores a layer's `custom` state after this step. Call it in every step, after `read_state`.

    `state` has the shape and dtype that `read_state` gives. Its rows for sequences with no new
    token are ignored.
    """
    _check_step(cache, meta)
    if not hasattr(state, "dtype"):
        raise TypeError(f"state must be an array [seqs, *custom], got {type(state).__name__}.")

    def check(index: int) -> None:
        kind = meta.spec.state_stacks[index].kind
        shape = len(meta.table_rows), *kind.shapes["custom"][1:]
        checks.same_shape("state", state, shape, "meta's sequences, and the RecurrentSpec's custom")
        checks.same_dtype("state", state, "the RecurrentSpec", kind.dtype)

    layer, indices = _stacks_for(cache, meta, layer, "custom", check)
    if cache is None:
        return None
    placement, meta = cache.placement.following(state, meta.positions), with_rule(meta)
    planes = states.write(placement, indices, cache, meta, layer, boundary.no_gradient(state))
    return dataclasses.replace(cache, planes=planes)


def _recur(
    rule: Rule,
    cache: KVCache | None,
    meta: AttentionMetadata,
    inputs: Inputs,
    given: tuple[int, ...],
    layer: Any,
    backend: str,
) -> tuple[jax.Array, Any]:
    """`given` is the `state` or `conv` that the inputs imply."""
    if meta.batch_invariant:
        raise Unsupported(
            f"batch_invariant=True cannot go with {rule}, whose rounding depends on how a "
            "sequence is cut into steps. Leave it out."
        )
    spec, conv = meta.spec, isinstance(inputs, Convolved)
    role, like = "conv" if conv else "state", states.like_output(inputs)

    def stored(index: int) -> tuple[int, ...]:
        """Inside a caller's `shard_map`, it is smaller than the spec says."""
        if cache is not None:
            return cache.planes[len(spec.stacks) + index][role].shape[1:]
        (whole, *rest), own = spec.state_stacks[index].kind.shapes[role], like.shape[2]
        split = jax.sharding.get_abstract_mesh().manual_axes and own and whole % own == 0
        return own if split else whole, *rest

    def check(index: int) -> None:
        width = spec.state_stacks[index].kind.conv
        own = (width[0], stored(index)[0]) if conv and width else stored(index)
        if tuple(given) != own:
            axes = "width, channels" if conv else "heads, k_dim, v_dim"
            raise ValueError(
                f"The arrays have ({axes}) = {tuple(given)}, but the layer has {role}={own}."
            )

    layer, indices = _stacks_for(cache, meta, layer, role, check)
    if cache is None:
        fitting = tuple(n for index in indices for n in spec.state_stacks[index].layers)
        return uncached_recurrent.recur(rule, backend, meta, inputs, layer, fitting), None
    placement, meta = cache.placement.following(like, meta.positions), with_rule(meta)
    by_head, by_row = map(placement.shards, (placement.head_axis, placement.batch_axis))
    tokens, seqs = meta.padded_tokens // by_row, len(meta.table_rows) // by_row
    snapshots = 0 if cache.batch else tokens // spec.snapshot_tokens + seqs
    split, *rest = stored(indices[0])
    problem = Recurrence(
        rule=rule,
        tokens=tokens,
        seqs=seqs,
        # A broken promise would leave a wrong state behind, so it is not relied on.
        max_q_len=meta.positions.shape[-1] if meta.promised else meta.max_q_len,
        shape=(split // by_head, *rest),
        dtype=np.dtype(like.dtype),
        max_rollback=spec.max_rollback,
        most_writes=min(tokens, seqs * (spec.max_rollback + 1) + snapshots),
    )
    call = states.Call.of(problem, Candidates.of(backend), role)
    with explaining_no_gpu():
        arrays = cache, meta, layer, boundary.no_gradient(inputs)
        out, planes = states.recur(placement, call, indices, *arrays)
    return out, dataclasses.replace(cache, planes=planes)


def _check_step(cache: KVCache | None, meta: AttentionMetadata) -> None:
    check_any_step(cache, meta)
    if meta.encoding:
        raise ValueError("meta is for an encoder step. Recurrent layers take the decoder's.")
    if isinstance(rule_of(meta.mask), Full):
        raise Unsupported("A recurrent layer cannot see later tokens. Drop mask=Full() from meta.")


def _stacks_for(
    cache: KVCache | None,
    meta: AttentionMetadata,
    layer: Any,
    role: str,
    check: Callable[[int], None],
) -> tuple[Any, tuple[int, ...]]:
    """The layer as an int32 scalar, and the stacks that it may be in and that pass `check`."""
    stacks = meta.spec.state_stacks
    layer, indices = stacks_with(meta.spec, layer, stacks, "a recurrent")
    if not (indices := [i for i in indices if role in stacks[i].kind.shapes]):
        raise ValueError(f"The layer has no {role}. Give it ja.RecurrentSpec({role}=...).")
    indices = fitting_stacks(indices, check)
    planes = {} if cache is None else cache.planes[len(meta.spec.stacks) + indices[0]]
    lens = planes.get(lens_role(role))
    if lens is not None and meta.batch.shards == 1 and checks.known(layer, lens, *meta.batch[:2]):
        own = stacks[indices[0]].layers
        by_layer = np.asarray(lens)[:, 0].reshape(len(own), len(meta.table_rows), -1)
        _check_lengths(by_layer[own.index(layer)], meta)
    return layer, tuple(indices)


def _check_lengths(lens: np.ndarray, meta: AttentionMetadata) -> None:
    batch = jax.device_get(meta.batch)
    cached = batch.kv_lens - np.diff(batch.q_starts)
    if (lost := np.flatnonzero(~has_state(lens, cached) & (batch.kv_lens > cached))).size:
        raise ValueError(
            f"cached_lens gives row {lost[0]} {cached[lost[0]]} tokens, but this layer has its "
            f"state only at {sorted({0, *lens[lost[0]].tolist()})}. Run each step once, and go "
            f"back at most max_rollback={meta.spec.max_rollback} tokens."
        )


def _check_rows(meta: AttentionMetadata, name: str, x: Any, axes: str) -> None:
    lead = meta.positions.shape
    checks.array(name, x, f"{'tokens' if len(lead) == 1 else 'batch, tokens'}, {axes}")
    checks.same_shape(name, x, (*lead, *x.shape[len(lead) :]), "meta's tokens, padding included")


def _check_gated(
    meta: AttentionMetadata, vectors: dict[str, Any], gates: dict[str, Any]
) -> tuple[int, int, int]:
    """Returns `(heads, k_dim, v_dim)`. `vectors` are `q`, `k` and `v` under the caller's names."""
    (q_name, q), (k_name, k), (v_name, v) = vectors.items()
    _check_rows(meta, v_name, v, "heads, v_dim")
    for name, x in (q_name, q), (k_name, k):
        _check_rows(meta, name, x, "groups, k_dim")
        checks.same_dtype(name, x, v_name, checks.float_dtype(v_name, v.dtype))
    checks.same_shape(k_name, k, q.shape, f"that of {q_name}")
    if not q.shape[-2] or v.shape[-2] % q.shape[-2]:
        raise ValueError(
            f"{v_name} has {v.shape[-2]} heads, which is not a multiple of the {q.shape[-2]} "
            f"groups of {q_name} and {k_name}."
        )
    for name, x in gates.items():
        _check_rows(meta, name, x, "heads")
        checks.same_shape(name, x, v.shape[:-1], f"the tokens and heads of {v_name}")
        checks.float_dtype(name, x.dtype)
    return v.shape[-2], q.shape[-1], v.shape[-1]


def _checked_weights(name: str, value: Any, axes: str, last: tuple[int, ...]) -> Any:
    checks.array(name, value := checks.from_list(value, np.float32), axes)
    checks.same_shape(name, value, (*value.shape[:-1], *last), f"it is [{axes}]")
    if not jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(f"{name} must hold floats, got {value.dtype}.")
    return value if value.dtype in checks.FLOAT_DTYPES else value.astype(np.float32)
