"""How a request's tokens are chosen, and the function that chooses them on the device."""

import dataclasses
import hashlib
import numbers
import struct
from collections.abc import Collection

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

_TINY, _HUGE = float(np.finfo(np.float32).tiny), float(np.finfo(np.float32).max)
_MOST_SAMPLES = _MOST_STOP_TOKENS = 2**20


def whole(name: str, value: object, least: int, below: int = 2**31) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name} must be a whole number; got {value!r}.")
    if not least <= int(value) < below:
        raise ValueError(f"{name} must be at least {least} and below {below}; got {value}.")
    return int(value)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """What to generate for a prompt. The default is greedy.

    Attributes:
        temperature: Divides the logits; 0 takes the likeliest token.
        top_k: Keeps this many of the likeliest tokens, and any that tie with the last.
        top_p: Of those, keeps the fewest whose probabilities add up to this share.
        seed: Of this request alone, below 2**64. By default a random one.
        n: How many samples to draw, at most 2**20. They share the prompt's pages.
        stop_tokens: Ids that end a sample, as its last token. `None` is the engine's end tokens.
    """

    max_new_tokens: int = 64
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int | None = None
    n: int = 1
    stop_tokens: Collection[int] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "n", whole("n", self.n, 1, _MOST_SAMPLES + 1))
        for name in "max_new_tokens", *(() if self.top_k is None else ["top_k"]):
            object.__setattr__(self, name, whole(name, getattr(self, name), 1))
        if self.seed is not None:
            object.__setattr__(self, "seed", whole("seed", self.seed, 0, 2**64))
        for name in "temperature", "top_p":
            if not isinstance(value := getattr(self, name), numbers.Real):
                raise TypeError(f"{name} must be a number; got {value!r}.")
        if not 0 <= self.temperature <= _HUGE:
            raise ValueError(f"temperature must be finite and at least 0; got {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1; got {self.top_p}.")
        if self.stop_tokens is not None:
            object.__setattr__(self, "stop_tokens", token_set("stop_tokens", self.stop_tokens))


def token_set(name: str, tokens: object, vocab_size: int = 2**31) -> frozenset[int]:
    if not isinstance(tokens, Collection):
        raise TypeError(f"{name} must be a list of token ids; got {tokens!r}.")
    if len(tokens) > _MOST_STOP_TOKENS:
        raise ValueError(f"{name} has {len(tokens)} ids, past the limit of {_MOST_STOP_TOKENS}.")
    return frozenset(whole(f"Each of {name}", token, 0, vocab_size) for token in tokens)


_DRAW = struct.Struct("=2f5I")
GREEDY = bytes(_DRAW.size)


def noise_key(seed: int, prompt: list[int]) -> int:
    """Prompts that share a seed must not share their luck."""
    data = np.array([seed, *prompt], "<u8").tobytes()
    return int.from_bytes(hashlib.sha256(data).digest()[:8])


def draw_of(options: Sampling, key: int, sample: int, first: int) -> bytes:
    """A row of `choose`'s `draws`, for a sample whose prompt ends at position `first`."""
    if not options.temperature:
        return GREEDY
    floats = max(options.temperature, _TINY), max(options.top_p, _TINY)
    return _DRAW.pack(*floats, options.top_k or 0, *divmod(key, 2**32), sample, first)


def choose(
    logits: jax.Array, draws: jax.Array, positions: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """A token for each row, and its log-probability under the logits as they are.

    Args:
        draws: Each row's `draw_of`, as int32.
        positions: Those of the tokens that the logits came from.
    """
    floats = lax.bitcast_convert_type(draws[:, :2], jnp.float32)
    ints = jnp.column_stack([draws[:, 2:6], positions - draws[:, 6]]).astype(jnp.uint32)
    logits = logits.astype(jnp.float32)
    top, ids = logits.max(axis=-1, keepdims=True), jnp.arange(logits.shape[1], dtype=jnp.int32)
    best = jnp.where(logits == top, ids[None], ids[-1]).min(axis=-1)  # A CPU's argmax is slow.
    random = floats[:, 0] > 0
    tokens = lax.cond(
        random.any(),
        lambda: jnp.where(random, _draw(jnp.abs(top - logits), floats, ints), best),
        lambda: best,
    )
    own = jnp.take_along_axis(logits, tokens[:, None], axis=-1) - top
    return tokens, own[:, 0] - jnp.log(jnp.exp(logits - top).sum(axis=-1))


def _draw(gaps: jax.Array, floats: jax.Array, ints: jax.Array) -> jax.Array:
    """Gumbel-max, with noise that depends on nothing but the row's own four numbers."""
    temperature, top_p, top_k = floats[:, :1], floats[:, 1:], ints[:, :1].astype(jnp.float32)
    scores = -gaps / jnp.maximum(temperature, _TINY)
    kept = _nearest(gaps, jnp.ones_like(gaps), top_k, top_k > 0)
    mass = jnp.where(kept, jnp.exp(scores), 0)
    wanted = top_p * mass.sum(axis=-1, keepdims=True)
    kept &= _nearest(gaps, mass, wanted, (top_p < 1) & (temperature > 0))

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
    first = jax.random.uniform(key, (count,), jnp.float32, minval=_TINY)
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
