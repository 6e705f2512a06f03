"""What the models share: blocks that are scanned or unrolled, and the output's projection."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.extend.backend import get_default_device

from jaxattn.nn import Linear, matmul_precision

Carry = TypeVar("Carry")
Kind = TypeVar("Kind")


class Stacks(nnx.Module):
    """Layers of several kinds. Layer `i` is in `stacks[kinds[i]]`, after the earlier ones."""

    def __init__(self, stacks: Sequence[Any], kinds: Sequence[int]) -> None:
        self.stacks, self.kinds = nnx.List(stacks), tuple(kinds)

    def layers_in(self, stack: int) -> list[int]:
        return [layer for layer, kind in enumerate(self.kinds) if kind == stack]


def new_blocks(new: Callable[[nnx.Rngs], Any], count: int, *, scan: bool, rngs: nnx.Rngs) -> Any:
    """With `scan`, one block whose weights are stacked. Otherwise a list of blocks."""
    from_key = jax.jit(lambda key: new(nnx.Rngs(key)))
    keys = jax.random.split(rngs.params(), count)
    return jax.vmap(from_key)(keys) if scan else nnx.List(map(from_key, keys))


def new_mixed_blocks(
    new: Callable[[Kind, nnx.Rngs], Any], kinds: Sequence[Kind], *, scan: bool, rngs: nnx.Rngs
) -> Any:
    """`new_blocks` for layers that may differ. If they do, `scan` gives `Stacks`."""
    made = {
        kind: new_blocks(functools.partial(new, kind), kinds.count(kind), scan=scan, rngs=rngs)
        for kind in dict.fromkeys(kinds)
    }
    if len(made) == 1:
        return made[kinds[0]]
    if scan:
        return Stacks([*made.values()], [*map([*made].index, kinds)])
    unused = {kind: iter(blocks) for kind, blocks in made.items()}
    return nnx.List(next(unused[kind]) for kind in kinds)


def checked_unroll(unroll: bool | None, scan_layers: bool) -> bool | None:
    if not isinstance(unroll, bool | None):
        raise TypeError(f"unroll must be True, False or None; got {unroll!r}.")
    if unroll is False and not scan_layers:
        raise ValueError("A loop needs stacked weights. With unroll=False, pass scan_layers=True.")
    return unroll


def fold(
    blocks: Any, layer: Callable[[Carry, Any, jax.Array], Carry], carry: Carry, unroll: bool | None
) -> Carry:
    """Passes `carry` through `layer(carry, block, index)` for each block.

    Unless it is unrolled, every run of layers that repeats is a loop, and loops nest. Five local
    layers and a global one, over and over, compile as two layers.
    """
    run = jax.jit(layer)  # So that each kind is traced and lowered once, even when unrolled.
    if isinstance(blocks, nnx.List):
        for index, block in enumerate(blocks):
            carry = run(carry, block, jnp.int32(index))
        return carry

    if isinstance(blocks, Stacks):
        stacks, kinds = [*blocks.stacks], blocks.kinds
    else:
        stacks, kinds = [blocks], (0,) * len(jax.tree.leaves(blocks)[0])
    places = np.array([kinds[:index].count(kind) for index, kind in enumerate(kinds)], np.int32)
    on_gpu = get_default_device().platform == "gpu"
    if on_gpu if unroll is None else unroll:  # XLA leaves a loop out of the step's CUDA graph.
        for index, (kind, place) in enumerate(zip(kinds, places, strict=True)):
            carry = run(carry, _block_of(stacks[kind], jnp.int32(place)), jnp.int32(index))
        return carry

    def walk(kinds: tuple[int, ...], carry: Carry, indices: jax.Array) -> tuple[Carry, None]:
        if len(kinds) == 1:
            index, take = indices.reshape(()), _block_of if on_gpu else _copy_of
            place = index if len(stacks) == 1 else jnp.asarray(places)[index]
            return run(carry, take(stacks[kinds[0]], place), index), None
        while kinds:
            period, times = _repeat(kinds)
            now, indices = jnp.split(indices, [period * times])
            group = functools.partial(walk, kinds[:period])
            # With a counter in the carry, XLA would fail to evaluate `_block_of`'s barrier.
            turns = now.reshape(times, period)
            carry, _ = jax.lax.scan(group, carry, turns) if times > 1 else group(carry, now)
            kinds = kinds[period * times :]
        return carry, None

    return walk(kinds, carry, jnp.arange(len(kinds), dtype=jnp.int32))[0]


def _repeat(kinds: tuple[int, ...]) -> tuple[int, int]:
    """The length and count of the group whose repeats cover most of the start; else 1 and 1."""
    best = 1, 1
    for period in range(1, len(kinds) // 2 + 1):
        times = 1
        while kinds[times * period : (times + 1) * period] == kinds[:period]:
            times += 1
        if times > 1 and period * times > best[0] * best[1]:
            best = period, times
    return best


def _copy_of(stack: Any, index: jax.Array) -> Any:
    take = functools.partial(jax.lax.dynamic_index_in_dim, allow_negative_indices=False)
    return jax.tree.map(lambda weights: take(weights, index, keepdims=False), stack)


@jax.jit
def _block_of(stack: Any, index: jax.Array) -> Any:
    """One layer's weights, sliced so that a GPU's products read them where they lie."""
    # Were the index a constant, each layer would compile and autotune kernels of its own.
    hidden = jax.lax.optimization_barrier(index)

    def own(weights: jax.Array) -> jax.Array:
        if weights.ndim < 2 or jax.typeof(weights).sharding.mesh.size > 1:
            return weights[index]  # The reshape below would gather an axis that a mesh splits.
        # Of the slices that Q, K and V's one product reads, XLA fuses all only in this form.
        rows = weights.reshape(-1, *weights.shape[2:][-1:])
        size = len(rows) // len(weights)
        part = jax.lax.dynamic_slice_in_dim(rows, hidden * size, size, allow_negative_indices=False)
        return part.reshape(weights.shape[1:])

    return jax.tree.map(own, stack)


def embed(table: nnx.Embed, tokens: jax.Array) -> jax.Array:
    """Under Explicit axes, JAX must be told that the result is split as the tokens are."""
    if not any(split := jax.typeof(tokens).sharding.spec):
        return table(tokens)
    where = jax.typeof(tokens).sharding.update(spec=jax.P(*split, None))
    return table.embedding[...].at[tokens].get(mode="fill", out_sharding=where)


def logits_of(x: jax.Array, head: nnx.Embed | Linear) -> jax.Array:
    """float32 logits, by an output layer or by the embedding that stands for one."""
    return jnp.einsum(
        "...f,vf->...v" if isinstance(head, nnx.Embed) else "...f,fv->...v",
        x,
        (head.embedding if isinstance(head, nnx.Embed) else head.kernel)[...],
        precision=matmul_precision(x.dtype),
        preferred_element_type=jnp.float32,
    )
