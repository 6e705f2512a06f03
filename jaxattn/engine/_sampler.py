"""Chooses tokens from logits, on the device."""

import hashlib
import math
import struct
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxattn.engine._sampling import TINY, Sampling

_DRAW = struct.Struct("=3f5I")
GREEDY = bytes(_DRAW.size)


def noise_key(seed: int, prompt: list[int]) -> int:
    """Prompts that share a seed must not share their luck."""
    data = np.array([seed, *prompt], "<u8").tobytes()
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def draw_of(options: Sampling, key: int, sample: int, first: int) -> bytes:
    """A row of `choose`'s `draws`, for a sample whose prompt ends at position `first`."""
    if not options.temperature:
        return GREEDY
    floor = math.log(options.min_p) if options.min_p else -math.inf
    floats = max(options.temperature, TINY), max(options.top_p, TINY), floor
    return _DRAW.pack(*floats, options.top_k or 0, *divmod(key, 2**32), sample, first)


def choose(
    logits: jax.Array, draws: jax.Array, positions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A token for each row, and its log-probability under the logits as they are.

    Args:
        draws: Each row's `draw_of`, as int32.
        positions: Those of the tokens that the logits came from.
    """
    floats = lax.bitcast_convert_type(draws[:, :3], jnp.float32)
    ints = jnp.column_stack([draws[:, 3:7], positions - draws[:, 7]]).astype(jnp.uint32)
    logits = logits.astype(jnp.float32)
    top, ids = logits.max(axis=-1, keepdims=True), jnp.arange(logits.shape[1], dtype=jnp.int32)
    best = jnp.where(logits == top, ids[None], ids[-1]).min(axis=-1)  # A CPU's argmax is slow.
    random = floats[:, 0] > 0
    tokens = lax.cond(
        random.any(),
        lambda: jnp.where(random, _draw(jnp.abs(top - logits), floats, ints), best),
        lambda: best,
    )
    return tokens, logprobs_of(logits, tokens[:, None])[:, 0]


def logprobs_of(logits: jax.Array, tokens: jax.Array) -> jax.Array:
    """For `[rows, n]` tokens."""
    logits = logits.astype(jnp.float32)
    top = logits.max(axis=-1, keepdims=True)
    own = jnp.take_along_axis(logits, tokens, axis=-1) - top
    return own - jnp.log(jnp.exp(logits - top).sum(axis=-1, keepdims=True))


def as_results(ids: jax.Array, logprobs: jax.Array) -> jax.Array:
    """Both in one int32 array, which is one copy to the host."""
    return jnp.stack([ids, lax.bitcast_convert_type(logprobs, jnp.int32)])


def read(results: jax.Array) -> tuple[list[Any], list[Any]]:
    """The ids and log-probabilities of `as_results`. This waits for their step."""
    ids, logprobs = np.asarray(results)
    return ids.tolist(), logprobs.view(np.float32).tolist()


def _draw(gaps: jax.Array, floats: jax.Array, ints: jax.Array) -> jax.Array:
    """Gumbel-max, with noise that depends on nothing but the row's own four numbers."""
    temperature, top_p, top_k = floats[:, :1], floats[:, 1:2], ints[:, :1].astype(jnp.float32)
    scores = -gaps / jnp.maximum(temperature, TINY)
    kept = _nearest(gaps, jnp.ones_like(gaps), top_k, top_k > 0)
    mass = jnp.where(kept, jnp.exp(scores), 0)
    wanted = top_p * mass.sum(axis=-1, keepdims=True)
    kept &= _nearest(gaps, mass, wanted, (top_p < 1) & (temperature > 0))
    kept &= scores >= floats[:, 2:]

    def noise(row: jax.Array) -> jax.Array:
        key = jax.random.wrap_key_data(row[1:3], impl="threefry2x32")
        key = jax.random.fold_in(jax.random.fold_in(key, row[3]), row[4])
        return _gumbel(key, gaps.shape[1])

    noisy = jnp.where(kept, scores + jax.vmap(noise)(ints), -jnp.inf)
    return noisy.argmax(axis=-1).astype(jnp.int32)


def _gumbel(key: jax.Array, count: int) -> jax.Array:
    """Gumbel noise, with 46 random bits in its upper tail.

    One float32 draw has 23, so its noise ends at 16, and no token more than that behind can win. A
    second draw says where the first lies within its step.
    """
    first = jax.random.uniform(key, (count,), jnp.float32, minval=TINY)
    second = jax.random.uniform(jax.random.fold_in(key, 0), (count,), jnp.float32)
    rest = jnp.minimum(1 - first, 0.5) - second * 2.0**-23
    return -jnp.log(-jnp.where(first < 0.5, jnp.log(first), jnp.log1p(-rest)))


def _nearest(gaps: jax.Array, mass: jax.Array, wanted: jax.Array, applies: jax.Array) -> jax.Array:
    """Marks the smallest gaps whose mass reaches `wanted`, and all in other rows than `applies`.

    Floats that are not negative order as their bits do, so the bound is found in those, unsorted.
    """
    bits = lax.bitcast_convert_type(gaps, jnp.uint32)

    def search() -> jax.Array:
        bound = lax.platform_dependent(bits, mass, wanted, cpu=_by_bits, default=_by_digits)
        return lax.optimization_barrier(bound)  # Or XLA searches whether or not any row needs it.

    bound = lax.cond(applies.any(), search, lambda: jnp.zeros(wanted.shape, jnp.uint32))
    return (bits <= bound) | ~applies


def _by_bits(bits: jax.Array, mass: jax.Array, wanted: jax.Array) -> jax.Array:
    """The highest bound with less than `wanted` below it, in the least arithmetic."""

    def try_bit(index: jax.Array, bound: jax.Array) -> jax.Array:
        higher = bound | (2**30 >> index).astype(jnp.uint32)
        below = jnp.where(bits < higher, mass, 0).sum(axis=-1, keepdims=True)
        return jnp.where(below < wanted, higher, bound)

    return lax.fori_loop(0, 31, try_bit, jnp.zeros(wanted.shape, jnp.uint32))


def _by_digits(bits: jax.Array, mass: jax.Array, wanted: jax.Array) -> jax.Array:
    """The same in eight passes and no loop, which would keep the step out of a CUDA graph."""

    def try_digits(bound: jax.Array, unit: jax.Array) -> tuple[jax.Array, None]:
        parts = [jnp.where(bits < bound + digit * unit, mass, 0) for digit in range(1, 16)]
        # One reduction with 15 results reads the row once.
        below = lax.reduce(parts, [np.float32(0)] * 15, lambda a, b: [*map(lax.add, a, b)], [1])
        return bound + sum(jnp.where(each[:, None] < wanted, unit, 0) for each in below), None

    units = jnp.asarray(16 ** np.arange(8, dtype=np.uint32)[::-1])
    return lax.scan(try_digits, jnp.zeros(wanted.shape, jnp.uint32), units, unroll=True)[0]
