"""What the models share: blocks that are scanned or unrolled, and the output's projection."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.extend.backend import get_default_device

from jaxattn.nn import Linear, matmul_precision

Carry = TypeVar("Carry")


def new_blocks(new: Callable[[nnx.Rngs], Any], count: int, *, scan: bool, rngs: nnx.Rngs) -> Any:
    """With `scan`, one block whose weights are stacked. Otherwise a list of blocks."""
    from_key = jax.jit(lambda key: new(nnx.Rngs(key)))
    keys = jax.random.split(rngs.params(), count)
    return jax.vmap(from_key)(keys) if scan else nnx.List(map(from_key, keys))


def checked_unroll(unroll: bool | None, scan_layers: bool) -> bool | None:
    if not isinstance(unroll, bool | None):
        raise TypeError(f"unroll must be True, False or None; got {unroll!r}.")
    if unroll is False and not scan_layers:
        raise ValueError("A loop needs stacked weights. With unroll=False, pass scan_layers=True.")
    return unroll


def fold(
    blocks: Any, layer: Callable[[Carry, Any, jax.Array], Carry], carry: Carry, unroll: bool | None
) -> Carry:
    """Passes `carry` through `layer(carry, block, index)` for each of `new_blocks`' blocks."""
    run = jax.jit(layer)  # So that it is traced and lowered once, even when unrolled.
    if isinstance(blocks, nnx.List):
        for index, block in enumerate(blocks):
            carry = run(carry, block, jnp.int32(index))
        return carry

    on_gpu, count = get_default_device().platform == "gpu", len(jax.tree.leaves(blocks)[0])
    if on_gpu if unroll is None else unroll:  # XLA leaves a loop out of the step's CUDA graph.
        for index in range(count):
            carry = run(carry, _block_of(blocks, jnp.int32(index)), jnp.int32(index))
        return carry

    def turn(carry: Carry, item: tuple[Any, jax.Array]) -> tuple[Carry, None]:
        block, index = item
        return run(carry, _block_of(blocks, index) if on_gpu else block, index), None

    # With a counter in the carry, XLA would try to evaluate `_block_of`'s barrier, and fail.
    return jax.lax.scan(turn, carry, (blocks, jnp.arange(count, dtype=jnp.int32)))[0]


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


def logits_of(x: jax.Array, head: nnx.Embed | Linear) -> jax.Array:
    """float32 logits, by an output layer or by the embedding that stands for one."""
    return jnp.einsum(
        "...f,vf->...v" if isinstance(head, nnx.Embed) else "...f,fv->...v",
        x,
        (head.embedding if isinstance(head, nnx.Embed) else head.kernel)[...],
        precision=matmul_precision(x.dtype),
        preferred_element_type=jnp.float32,
    )
