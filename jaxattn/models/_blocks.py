"""What the models share: blocks that are scanned or unrolled, and the output's projection."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx

from jaxattn.nn import Linear, matmul_precision

Carry = TypeVar("Carry")


def new_blocks(new: Callable[[nnx.Rngs], Any], count: int, *, scan: bool, rngs: nnx.Rngs) -> Any:
    """With `scan`, one block whose weights are stacked. Otherwise a list of blocks."""
    from_key = jax.jit(lambda key: new(nnx.Rngs(key)))
    keys = jax.random.split(rngs.params(), count)
    return jax.vmap(from_key)(keys) if scan else nnx.List(map(from_key, keys))


def fold(blocks: Any, layer: Callable[[Carry, Any, jax.Array], Carry], carry: Carry) -> Carry:
    """Passes `carry` through `layer(carry, block, index)` for each of `new_blocks`' blocks."""
    # Under its own jit the layer is traced and lowered once, even when unrolled.
    run = jax.jit(lambda carry, item: (layer(carry, *item), None))
    if not isinstance(blocks, nnx.List):
        indices = jnp.arange(len(jax.tree.leaves(blocks)[0]), dtype=jnp.int32)
        return jax.lax.scan(run, carry, (blocks, indices))[0]
    for index, block in enumerate(blocks):
        carry, _ = run(carry, (block, jnp.int32(index)))
    return carry


def logits_of(x: jax.Array, head: nnx.Embed | Linear) -> jax.Array:
    """float32 logits, by an output layer or by the embedding that stands for one."""
    return jnp.einsum(
        "...f,vf->...v" if isinstance(head, nnx.Embed) else "...f,fv->...v",
        x,
        (head.embedding if isinstance(head, nnx.Embed) else head.kernel)[...],
        precision=matmul_precision(x.dtype),
        preferred_element_type=jnp.float32,
    )
