"""How a `CacheSpec`'s layers divide into pools and stacks, and how many pages each pool gets."""

from __future__ import annotations

import bisect
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import jax.numpy as jnp
import numpy as np

from jaxattn._core.checks import MAX_SEQ_LEN
from jaxattn._core.formats import FORMATS, PlaneSpec
from jaxattn._core.layer_spec import LayerSpec
from jaxattn.cache._state_pool import snapshots_for, states_per_seq
from jaxattn.sparse import Keeps, Params, StateSpec

if TYPE_CHECKING:
    from jaxattn.cache._spec import CacheSpec

_IDLE_SHARE = 1 / 40


@dataclasses.dataclass(frozen=True)
class PoolSpec:
    """Layers that share a page table, because they need the same tokens.

    Attributes:
        window: The layers' effective window; `max_seq_len` if they have none, and
            `max_encoder_len` for cross layers.
        layers: Their indices in the spec.
        pages: How many pages each layer has.
        page_bytes: The size of one page, over all these layers.
        cross: Whether it holds an encoder's tokens.
        sink_pages: How many of a sequence's first pages stay, although they are behind the window.
        prompt_budget: A longer prompt is compacted to this many keys once it has been read.
        recurrent: Whether it holds the recurrent layers' states. Each of its pages is one state.
    """

    window: int
    layers: tuple[int, ...]
    pages: int
    page_bytes: int
    cross: bool = False
    sink_pages: int = 0
    prompt_budget: int | None = None
    recurrent: bool = False

    @property
    def self_attention(self) -> bool:
        """Whether its pages hold the sequences' own tokens."""
        return not (self.cross or self.recurrent)

    def columns(self, end: int, gap: int) -> np.ndarray:
        """The table columns of a sequence that has given back `gap` of its `end` pages."""
        columns = np.arange(end - gap)
        columns[self.sink_pages :] += gap
        return columns


@dataclasses.dataclass(frozen=True)
class Stack:
    """Layers of one pool with equal planes and masks. They share arrays, layer after layer."""

    pool: int
    layers: tuple[int, ...]
    planes: tuple[PlaneSpec, ...]
    window: int | None  # None if it never hides a key.
    chunk: int | None  # Likewise.
    head_dim: int
    v_dim: int
    kv_dtype: np.dtype | None
    extra: tuple[PlaneSpec, ...]  # Those of `planes` that the `LayerSpec` added.
    latent: bool
    cross: bool
    sparse: Params | None
    sparse_planes: tuple[PlaneSpec, ...]  # The last of `planes`, which the algorithm writes.
    state: tuple[StateSpec, ...]  # What it keeps of each prompt; the shapes begin with the heads.


def pools_of(spec: CacheSpec) -> tuple[PoolSpec, ...]:
    fraction, budget = spec.cross_kv_cache_fraction, spec.max_bytes
    if budget is None:
        own, cross = (
            spec.pages_for(spec.max_tokens or 0) or spec.max_seqs * spec.pages_for(longest)
            for longest in (spec.max_seq_len, spec.max_encoder_len or 0)
        )
        pools = _own_pools(spec, own) + _cross_pools(spec, cross)
        if fraction is None:
            return pools
        budget = total_bytes(pools)
    given = f"max_bytes={budget}" if spec.max_bytes else f"max_tokens={spec.max_tokens}"
    if spec.max_bytes:
        budget -= state_bytes(spec)
    own_pools, cross_pools = (functools.partial(f, spec) for f in (_own_pools, _cross_pools))
    if spec.state_stacks:
        given += (
            f", after {states_per_seq(spec)} recurrent states for each of max_seqs={spec.max_seqs}"
            f"{f' and max_snapshots={spec.max_snapshots}' * bool(spec.max_snapshots)},"
        )
    if not spec.max_encoder_len:
        return _fit(own_pools, budget, given)
    cross = int(budget * (fraction or 0.5))
    given += f" with cross_kv_cache_fraction={fraction or 0.5}"
    return _fit(own_pools, budget - cross, given) + _fit(cross_pools, cross, given)


def stacks_of(spec: CacheSpec) -> tuple[Stack, ...]:
    members: dict[Stack, list[int]] = {}
    for index, pool in enumerate(spec.pools):
        for i in () if pool.recurrent else pool.layers:
            members.setdefault(_stack_for(spec, i, index), []).append(i)
    return tuple(dataclasses.replace(s, layers=tuple(own)) for s, own in members.items())


def _attention(spec: CacheSpec) -> dict[int, LayerSpec]:
    return {i: layer for i, layer in enumerate(spec.layers) if isinstance(layer, LayerSpec)}


def _reach(spec: CacheSpec, layer: LayerSpec) -> int:
    """The effective window."""
    return min(layer.window or MAX_SEQ_LEN, layer.chunk or MAX_SEQ_LEN, spec.max_seq_len)


def _params_for(spec: CacheSpec, index: int) -> Params | None:
    if spec.sparse is None or spec.layers[index].cross:
        return None
    return spec.sparse.for_layer(index, spec.layers[index], spec)


def _pool_for(spec: CacheSpec, index: int) -> PoolSpec:
    """The pool that a self-attention layer belongs in, with no layers or pages yet."""
    sparse, reach = _params_for(spec, index), _reach(spec, spec.layers[index])
    keeps = Keeps() if sparse is None else sparse.keeps()
    if keeps.prompt_budget is not None and keeps.prompt_budget < spec.max_seq_len:
        layer = spec.layers[index]
        own = (*layer.extra, *sparse.planes(layer)) if sparse else ()
        if keeps.window or reach < spec.max_seq_len or {p.heads for p in own} - {layer.kv_heads}:
            raise ValueError(
                f"Each KV head of layer {index} would keep other keys of a prompt, which rules "
                "out a window, and an extra plane with other heads. Raise prompt_budget to "
                f"max_seq_len={spec.max_seq_len}."
            )
        return PoolSpec(reach, (), 0, 0, prompt_budget=keeps.prompt_budget)
    if keeps.window is None or keeps.window + keeps.sink_tokens >= reach:
        return PoolSpec(reach, (), 0, 0)
    return PoolSpec(keeps.window, (), 0, 0, sink_pages=spec.pages_for(keeps.sink_tokens))


def _stack_for(spec: CacheSpec, index: int, pool: int) -> Stack:
    """The stack that a layer belongs in, with no layers yet."""
    layer, sparse = spec.layers[index], _params_for(spec, index)
    chunk = layer.chunk if layer.chunk and layer.chunk < spec.max_seq_len else None
    window = _reach(spec, layer) if _reach(spec, layer) < (chunk or spec.max_seq_len) else None
    added = sparse.planes(layer) if sparse else ()
    stored = dataclasses.replace(layer, extra=(*layer.extra, *added))
    kv_dtype = spec.kv_dtype if FORMATS[spec.kv_dtype].for_cross or not layer.cross else None
    planes = stored.planes(spec.dtype, kv_dtype)
    own = planes[: len(planes) - len(added)]
    for plane in planes:
        if spec.page_size % plane.tokens or (plane.tokens > 1 and plane in own):
            raise ValueError(
                f"Plane {plane.role!r} has tokens={plane.tokens}. That must divide page_size="
                f"{spec.page_size} in a sparse algorithm's plane, and be 1 in any other."
            )
    evicts = sparse is not None and _pool_for(spec, index).prompt_budget
    state = sparse.prompt_state(layer) if sparse and evicts else ()
    return Stack(
        pool=pool,
        layers=(),
        planes=planes,
        window=window,
        chunk=chunk,
        head_dim=layer.head_dim,
        v_dim=layer.v_dim or layer.head_dim,
        kv_dtype=kv_dtype,
        extra=own[len(own) - len(layer.extra) :],
        latent=layer.latent,
        cross=layer.cross,
        sparse=sparse,
        sparse_planes=planes[len(own) :],
        state=tuple(
            StateSpec(role, (layer.kv_heads, *shape), jnp.dtype(dtype or spec.dtype))
            for role, shape, dtype in state
        ),
    )


def _own_pools(spec: CacheSpec, full_pages: int) -> tuple[PoolSpec, ...]:
    """Those of self-attention, and then that of the recurrent layers."""
    pools, stacks = _self_pools(spec, full_pages), spec.state_stacks
    if not stacks:
        return pools
    layers = tuple(sorted(index for stack in stacks for index in stack.layers))
    size = sum(len(stack.layers) * stack.kind.nbytes for stack in stacks)
    slots = spec.max_seqs * states_per_seq(spec)
    slots += snapshots_for(spec, size, full_pages, total_bytes(pools))
    return *pools, PoolSpec(spec.max_seq_len, layers, slots, size, recurrent=True)


def _self_pools(spec: CacheSpec, full_pages: int) -> tuple[PoolSpec, ...]:
    kinds = {i: _pool_for(spec, i) for i, layer in _attention(spec).items() if not layer.cross}
    pools = []
    for kind in dict.fromkeys(kinds.values()):
        layers = tuple(i for i, other in kinds.items() if other == kind)
        size = _page_bytes(spec, layers)
        pools.append(dataclasses.replace(kind, layers=layers, pages=full_pages, page_bytes=size))

    windowed = [pool for pool in pools if pool.window < spec.max_seq_len]
    if not windowed:
        return tuple(pools)

    # An idle conversation can go on only while its last window is cached. Room for those is a share
    # of the full pools' bytes, and two for each longest sequence that no row could be running.
    one_window = sum(spec.pages_for(_held(spec, pool)) * pool.page_bytes for pool in windowed)
    idle = int(_IDLE_SHARE * (total_bytes(pools) - total_bytes(windowed)) / one_window)
    idle += 2 * max(full_pages // spec.max_pages - spec.max_seqs, 0)
    return tuple(
        dataclasses.replace(pool, pages=min(pool.pages, _window_pages(spec, pool, idle)))
        if pool in windowed
        else pool
        for pool in pools
    )


def _held(spec: CacheSpec, pool: PoolSpec) -> int:
    """The most tokens' room that a sequence takes in a window pool, between steps."""
    return pool.window + spec.max_rollback + (pool.sink_pages + 2) * spec.page_size


def _window_pages(spec: CacheSpec, pool: PoolSpec, idle: int) -> int:
    return spec.pages_for((spec.max_seqs + idle) * _held(spec, pool) + spec.max_step_tokens)


def sized_by(spec: CacheSpec, pool: PoolSpec) -> str:
    """The fields of the spec to raise, for this pool to have more pages."""
    capacity = "max_bytes" if spec.max_bytes else "max_tokens"
    if pool.cross:
        return f"{capacity} or cross_kv_cache_fraction"
    if pool.window < spec.max_seq_len and pool.pages >= _window_pages(spec, pool, 0):
        return "max_step_tokens, which is all that a window pool holds past its windows"
    return capacity


def _cross_pools(spec: CacheSpec, pages: int) -> tuple[PoolSpec, ...]:
    if spec.max_encoder_len is None:
        return ()
    layers = tuple(i for i, layer in _attention(spec).items() if layer.cross)
    return (PoolSpec(spec.max_encoder_len, layers, pages, _page_bytes(spec, layers), True),)


def _page_bytes(spec: CacheSpec, layers: Sequence[int]) -> int:
    planes = (p for i in layers for p in _stack_for(spec, i, 0).planes)
    return sum(math.prod(p.page_shape(spec.page_size)) * p.dtype.itemsize for p in planes)


def state_bytes(spec: CacheSpec) -> int:
    state = (s for i in _attention(spec) for s in _stack_for(spec, i, 0).state)
    return spec.max_seqs * sum(math.prod(s.shape) * s.dtype.itemsize for s in state)


def _fit(
    make: Callable[[int], tuple[PoolSpec, ...]], budget: int, given: str
) -> tuple[PoolSpec, ...]:
    """The largest pools within `budget` bytes."""
    if budget < (least := total_bytes(make(1))):
        raise ValueError(f"{given} holds no page. One takes {least} bytes, and {budget} are left.")
    return make(bisect.bisect(range(1, budget + 1), budget, key=lambda n: total_bytes(make(n))))


def total_bytes(pools: Sequence[PoolSpec]) -> int:
    return sum(pool.pages * pool.page_bytes for pool in pools)
