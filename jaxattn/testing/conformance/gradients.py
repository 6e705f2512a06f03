"""The cases that a backward pass must pass, judged by a dense float64 attention's gradients.

    @pytest.mark.parametrize("case", gradients.CASES, ids=str)
    def test_my_backward(case):
        gradients.check(case, backend="mine")

Every row of padding, and every key that no query sees, holds NaN.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from jaxattn.testing.conformance._cases import Case
from jaxattn.testing.conformance._inputs import options, rng_of
from jaxattn.testing.conformance._judge import look, relative_buckets

__all__ = ["CASES", "GradientCase", "check"]


@dataclasses.dataclass(frozen=True)
class GradientCase(Case):
    """It runs through `ragged_attention`, so it has no pages."""

    def __str__(self) -> str:
        return f"gradients/{self.name}"


_DRAWS = 6
_SEQS = (150, 150), (1, 40), (70, 260), (2, 0), (0, 9), (14, 4)
RAGGED = GradientCase("ragged", _SEQS, group=2, kv_heads=2, padding=(2, 3))
FEATURES: tuple[str, ...] = (
    "window",
    "chunk",
    "spans",
    "tree",
    "cached",
    "soft_cap",
    "sinks",
    "alibi",
)
FEATURES += "relative_bias", "custom_mask", "custom_score"
_LONG = ((300, 300), (20, 30))
CASES = (
    GradientCase("causal", ((400, 400),), head_dim=128),
    RAGGED,
    GradientCase("full-mask", ((70, 300), (200, 50), (9, 4)), mask=ja.Full(), group=3),
    GradientCase("many-short", ((3, 3), (1, 1), (7, 7)) * 15, group=1),
    GradientCase("nothing-but-padding", ((0, 0), (0, 7)), padding=(0, 5)),
    GradientCase("window-1", ((130, 130),), mask=ja.Causal(window=1), sinks=True),
    GradientCase("large-logits", _LONG, q_gain=30.0),
    GradientCase("negative-scale", _LONG, scale=-0.2),
    GradientCase("zero-scale", _LONG, scale=0.0),
    GradientCase("head-80", _LONG, head_dim=80),
    GradientCase("head-256", _LONG, head_dim=256),
    GradientCase("keys-192-values-128", _LONG, head_dim=192, v_dim=128),
    *map(RAGGED.using, FEATURES),
    RAGGED.using("tree", "window", "relative_bias", "sinks"),
    RAGGED.using("custom_mask", "chunk", "custom_score", "soft_cap"),
)


def check(
    case: Case,
    *,
    backend: str,
    dtype: Any = jnp.bfloat16,
    transform: Callable[[Callable[..., Any]], Callable[..., Any]] = jax.jit,
) -> float:
    """Asserts that each gradient is right, to twice a plain implementation's error and a rounding.

    They are those of a loss on the output and the log-sum-exp, by `q`, `k`, `v`, the scale, and any
    sinks and bias. Returns the largest error, over what is allowed.

    Raises:
        jaxattn.Unsupported: The backend refuses the case.
    """
    given, cotangents = inputs(case, dtype)
    got = transform(functools.partial(_pull, call(case, backend=backend)))(given, cotangents)
    exact, usual = _expected(case, jnp.dtype(dtype))
    rounding = max(float(jnp.finfo(dtype).eps) / 4, 8 * float(np.finfo(np.float32).eps))
    worst, others = 0.0, map(jax.tree.leaves, (given, exact, usual))
    for (path, own), like, want, plain in zip(jax.tree.leaves_with_path(got), *others, strict=True):
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if (own.shape, own.dtype) != (like.shape, like.dtype):
            raise AssertionError(f"The gradient of {name} is {own.dtype} {own.shape}.")
        own = np.asarray(own).astype(np.float64)
        np.testing.assert_array_equal(own[np.isnan(like)], 0, f"Padding of {name} must get 0.")
        allowed = 2 * plain + rounding * np.abs(want).max(initial=1e-3)
        if not (error := np.abs(own - want).max()) <= allowed:
            raise AssertionError(f"{name} is off by {error:.3g}; {allowed:.3g} is allowed.")
        worst = max(worst, float(error / allowed))
    return worst


def inputs(case: Case, dtype: Any) -> tuple[dict[str, Any], tuple[np.ndarray, np.ndarray]]:
    """What has a gradient, by name; and the cotangents of the output and the log-sum-exp."""
    rng, heads, v_dim = rng_of(case), case.kv_heads * case.group, case.v_dim or case.head_dim
    visible, own = _dense(case)[0], options(case)
    tokens, keys = visible.shape

    def normal(*shape: int, used: Any = True) -> np.ndarray:
        return np.where(
            np.reshape(used, (-1, 1, 1)), rng.standard_normal(shape, np.float32), np.nan
        )

    arrays = {
        "q": case.q_gain * normal(tokens, heads, case.head_dim, used=_real(case)),
        "k": normal(keys, case.kv_heads, case.head_dim, used=visible.any(axis=0)),
        "v": normal(keys, case.kv_heads, v_dim, used=visible.any(axis=0)),
    }
    given = {name: x.astype(jnp.dtype(dtype)) for name, x in arrays.items()}
    given["scale"] = np.float32(case.head_dim**-0.5 if case.scale is None else case.scale)
    given |= {name: jax.tree.map(np.asarray, own[name]) for name in ("sinks", "bias")}
    d_out = normal(tokens, heads, v_dim).astype(jnp.dtype(dtype))
    return given, (d_out, rng.standard_normal((tokens, heads), np.float32))


def call(case: Case, *, backend: str) -> Callable[..., Any]:
    """`ragged_attention` with the case's options, from the first result of `inputs`."""
    fixed = {"mask": options(case)["mask"], "soft_cap": case.soft_cap, "backend": backend}
    q_starts, kv_starts = _starts(case)
    attend: Callable[..., Any] = ja.ragged_attention
    return lambda x: attend(**x, q_starts=q_starts, kv_starts=kv_starts, return_lse=True, **fixed)


def _pull(fn: Callable[..., Any], given: Any, cotangents: Any) -> Any:
    return jax.vjp(fn, given)[1](cotangents)[0]


def _starts(case: Case) -> np.ndarray:
    """Of the queries and of the keys. Both have the case's padding."""
    return case.padding[0] + np.cumsum([(0, 0), *case.seqs], axis=0, dtype=np.int32).T


def _real(case: Case) -> np.ndarray:
    q_starts = _starts(case)[0]
    row = np.arange(q_starts[-1] + case.padding[1])
    return (row >= q_starts[0]) & (row < q_starts[-1])


def _dense(case: Case) -> tuple[np.ndarray, ...]:
    """`[tokens, keys]`: whether it is visible, its distance, and the query's sequence and place."""
    starts, mask = _starts(case), options(case)["mask"]
    shape = starts[:, -1] + case.padding[1]
    visible, (distance, seq, q_pos) = np.zeros(shape, bool), np.zeros((3, *shape), np.int32)
    for index, (count, kv_len) in enumerate(case.seqs):
        rows, keys = (slice(*each[index : index + 2]) for each in starts)
        own = look(mask, index, range(rows.start, rows.stop), kv_len)
        visible[rows, keys], distance[rows, keys], seq[rows] = *own, index
        q_pos[rows] = -own[1][:, :1] if count and kv_len else 0
    return visible, distance, seq, q_pos


@functools.lru_cache(4)
def _expected(case: Case, dtype: np.dtype) -> tuple[Any, Any]:
    """The gradients in float64, and the errors of a plain implementation in `dtype`.

    That of a scale, a sink or a bias is one sum's, and may be small by luck. For those it is the
    largest over a few cotangents.
    """
    given, cotangents = jax.tree.map(_without_nan, inputs(case, dtype))
    pull = jax.jit(lambda places, *rest: _pull(functools.partial(_attention, case, places), *rest))
    places, exact, errors = _dense(case), [], []
    for turn in range(_DRAWS):
        arrays = given, jax.tree.map(functools.partial(np.roll, shift=turn), cotangents)
        with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
            plain = jax.device_get(pull(places, *arrays))
            with jax.enable_x64():
                wide = jax.tree.map(lambda x: x.astype(np.float64), arrays)
                exact.append(jax.device_get(pull(places, *wide)))
        errors.append(
            jax.tree.map(lambda a, b: np.abs(a - b.astype(a.dtype)).max(), exact[-1], plain)
        )
    return exact[0], jax.tree.map(max, *errors) | {name: errors[0][name] for name in "qkv"}


def _without_nan(x: Any) -> Any:
    return np.where(np.isnan(x), np.zeros((), x.dtype), x)


def _attention(case: Case, places: Any, x: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
    (visible, distance, seq, q_pos), mask, bias = places, options(case)["mask"], x["bias"]
    wide, real = x["scale"].dtype, _real(case)[None, :, None]
    einsum = functools.partial(jnp.einsum, precision="highest")
    k, v = (jnp.repeat(x[name], case.group, axis=1) for name in "kv")
    logits = einsum("qhd,khd->hqk", x["q"], k, preferred_element_type=wide) * x["scale"]
    place = seq, jnp.arange(len(logits))[:, None, None], q_pos, q_pos + distance
    if case.soft_cap is not None:
        logits = case.soft_cap * jnp.tanh(logits / case.soft_cap)
    if isinstance(bias, ja.Alibi):
        logits += bias.slopes[:, None, None] * distance
    elif isinstance(bias, ja.RelativeBias):
        logits += bias.table[:, relative_buckets(bias, _dense(case)[1])]
    elif bias is not None:
        logits = bias.fn(logits, *place, *bias.args)
    if isinstance(mask, ja.CustomMask):
        visible = visible & mask.fn(*place, *map(jnp.asarray, mask.args))
    sinks = -jnp.inf if x["sinks"] is None else x["sinks"][:, None, None]
    sinks = jnp.broadcast_to(jnp.where(real, sinks, -jnp.inf), (*logits.shape[:2], 1))
    logits = jnp.concatenate([jnp.where(visible, logits, -jnp.inf), sinks.astype(wide)], axis=2)
    sees = (logits > -jnp.inf).any(axis=2, keepdims=True)
    logits = jnp.where(sees, logits, 0)
    weights = jnp.where(sees, jax.nn.softmax(logits), 0)[..., :-1].astype(v.dtype)
    lse = jnp.where(sees[..., 0], jax.nn.logsumexp(logits, axis=2), -jnp.inf)
    return einsum("hqk,khd->qhd", weights, v), lse.T
