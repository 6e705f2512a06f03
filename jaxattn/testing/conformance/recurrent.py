"""The same for recurrent layers: the cases, and the float64 recurrences that judge them.

    @pytest.mark.parametrize("case", recurrent.CASES, ids=str)
    def test_my_backend(case):
        recurrent.check(case, backend="mine")

Padding holds NaN, and so does every slot that the step does not read.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxattn as ja

__all__ = ["CASES", "RecurrentCase", "check"]

Arrays = dict[str, np.ndarray]
_WEIGHTS = "a", "d", "weight", "bias"  # The other arrays have a row for each token.


@dataclasses.dataclass(frozen=True)
class RecurrentCase:
    """One step. `seqs` holds each sequence's `(new tokens, tokens before them)`."""

    name: str
    rule: str  # The name of a function.
    seqs: tuple[tuple[int, int], ...]
    shape: tuple[int, ...] = (4, 32, 32)  # The layer's `state` or `conv`.
    groups: int = 2
    max_rollback: int = 0
    snapshot_tokens: int = 256
    state_dtype: str = "float32"
    decay: float = 0.1  # The usual size of a token's log-decay.
    resets: bool = False  # One token in eight has a log-decay of -10,000 or less.
    same_keys: bool = False  # Each key undoes the last, which is the worst case for a chunk.
    optional: bool = True  # Whether to pass `d` or `bias`.
    padding: int = 3

    def __str__(self) -> str:
        return f"{self.rule}/{self.name}"


_MIXED = (1, 0), (150, 7), (0, 9), (1, 40), (64, 0), (2, 1)
_DECODE = (1, 0), (0, 3), (1, 1), (1, 255), (1, 9)
_STEPS: dict[str, dict[str, Any]] = {
    "mixed": {"seqs": _MIXED},
    "decode": {"seqs": _DECODE},
    "snapshots": {"seqs": ((130, 70), (3, 98), (1, 99)), "snapshot_tokens": 50, "optional": False},
    "only-drafts": {"seqs": ((1, 5), (4, 0), (2, 1)), "max_rollback": 3},
    "drafts": {"seqs": ((4, 5), (1, 0), (3, 0), (70, 2), (5, 9)), "max_rollback": 3},
    "16-bit-state": {"seqs": ((70, 5), (1, 5)), "state_dtype": "bfloat16"},
}
_GATED: dict[str, dict[str, Any]] = {
    "strong-decay": {"seqs": ((100, 3), (1, 3)), "decay": 60.0},
    "resets": {"seqs": ((100, 3), (1, 3)), "decay": 0.01, "resets": True},
    "same-keys": {"seqs": ((128, 3),), "decay": 0.0, "same_keys": True},
    "128x128": {"seqs": ((70, 5), (1, 5)), "shape": (2, 128, 128), "groups": 1},
    "128x64": {"seqs": ((70, 5), (1, 5)), "shape": (3, 128, 64), "groups": 3},
}
_FILTER: dict[str, Any] = {"shape": (4, 264)}
_CONV: dict[str, dict[str, Any]] = {
    f"width-{width}": {"seqs": _MIXED, "shape": (width, 200)} for width in (1, 2, 7)
}
CASES = (
    *(
        RecurrentCase(name, rule, **fields)
        for rule in ("gated_delta_rule", "mamba2")
        for name, fields in (_STEPS | _GATED).items()
    ),
    *(
        RecurrentCase(name, "causal_conv", **_FILTER | fields)
        for name, fields in (_STEPS | _CONV).items()
    ),
)


def check(
    case: RecurrentCase,
    *,
    backend: str,
    dtype: Any = jnp.bfloat16,
    transform: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda fn: fn,
) -> float:
    """Runs one case, through `transform`, and asserts that its output and its states are right.

    Returns the largest error, as a fraction of what is allowed.

    Raises:
        jaxattn.Unsupported: The backend refuses the case.
    """
    rng, role = np.random.default_rng(0), "conv" if case.rule == "causal_conv" else "state"
    cache, meta = prepared(case)
    assert meta.slots is not None
    (reads, writes), starts = map(np.asarray, meta.slots), np.asarray(meta.q_starts)
    pool = np.full_like(np.asarray(cache.planes[0][role]), np.nan)
    offset = len(pool) // 2  # Of the second layer.
    for slot in reads[reads >= 0]:
        pool[offset + slot] = rng.standard_normal(pool.shape[1:]) / 2
    arrays = inputs(case, rng, starts[-1], dtype)
    padded = {n: x if n in _WEIGHTS else meta.pad(x, np.nan) for n, x in arrays.items()}

    def step(cache: ja.KVCache, meta: ja.AttentionMetadata, arrays: Arrays) -> Any:
        return getattr(ja, case.rule)(cache, meta, **arrays, layer=1, backend=backend)

    cache = dataclasses.replace(cache, planes=({role: jnp.asarray(pool)},))
    out, cache = transform(step)(cache, meta, padded)
    assert out.dtype == jnp.dtype(dtype)

    def judged(rounded: Any) -> tuple[np.ndarray, np.ndarray]:
        want_out, want_pool = np.zeros(out.shape), pool.astype(float)
        for seq, slot in enumerate(reads):
            state = pool[offset + slot].astype(float) if slot >= 0 else np.zeros(pool.shape[1:])
            for row in range(starts[seq], starts[seq + 1]):
                want_out[row], state = one_token(arrays, row, state, rounded)
                if writes[row] >= 0:
                    want_pool[offset + writes[row]] = state
        return want_out.astype(rounded).astype(float), want_pool

    got = np.asarray(out, float), np.asarray(cache.planes[0][role], float)
    np.testing.assert_array_equal(got[0][starts[-1] :], 0, "Padding must be 0.")
    parts = zip(("out", role), got, judged(float), judged(dtype), (dtype, pool.dtype), strict=True)
    # With keys that are alike, a chunk's 64 roundings all land in one direction of the state.
    piled = case.same_keys * 64**0.5 * float(jnp.finfo(dtype).eps) / 2
    return max(_compare(*part, piled) for part in parts)


def _compare(
    name: str, got: np.ndarray, want: np.ndarray, plain: np.ndarray, dtype: Any, piled: float
) -> float:
    """To three times the error of rounding each token's operands, and a rounding or two on top."""
    np.testing.assert_array_equal(np.isnan(got), np.isnan(want), f"{name} has NaN misplaced.")
    eps = max(piled, float(jnp.finfo(dtype).eps) / 2, 16 * float(np.finfo(np.float32).eps))
    allowed = 3 * np.nanmax(np.abs(plain - want)) + eps * np.nanmax(np.abs(want))
    if not (error := np.nanmax(np.abs(got - want))) <= allowed:
        raise AssertionError(f"{name} is off by {error:.3g}; {allowed:.3g} is allowed.")
    return float(error / allowed)


def prepared(case: RecurrentCase, layers: int = 2) -> tuple[ja.KVCache, ja.AttentionMetadata]:
    """The case's step. The one before it has not been run."""
    role = "conv" if case.rule == "causal_conv" else "state"
    layer = ja.RecurrentSpec(**{role: case.shape}, dtype=case.state_dtype)
    new, before = (dict(enumerate(counts)) for counts in zip(*case.seqs, strict=True))
    spec = ja.CacheSpec(
        [layer] * layers,
        max_seq_len=max(map(sum, case.seqs)),
        max_seqs=len(case.seqs) + 1,
        max_step_tokens=max(sum(new.values()) + case.padding, sum(before.values())),
        max_rollback=case.max_rollback,
        snapshot_tokens=case.snapshot_tokens,
        max_snapshots=8,
    )
    manager, cache = ja.CacheManager(spec), ja.KVCache.create(spec)
    for seq in new:
        manager.add(seq, [seq])
    return manager.prepare(
        manager.prepare(cache, before)[0], new, pad_to=sum(new.values()) + case.padding
    )


def inputs(case: RecurrentCase, rng: np.random.Generator, tokens: int, dtype: Any) -> Arrays:
    """The function's arrays, by the names of its arguments."""

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    if case.rule == "causal_conv":
        bias = {"bias": normal(case.shape[1])} if case.optional else {}
        x, weight = normal(tokens, case.shape[1]), normal(*case.shape)
        return {"x": x.astype(dtype), "weight": weight.astype(dtype), **bias}
    heads, k_dim, v_dim = case.shape
    q, k = normal(2, tokens, case.groups, k_dim)
    k = k[:1] + k / 50 if case.same_keys else k
    q, k = q.astype(dtype), (k / np.linalg.norm(k, axis=-1, keepdims=True)).astype(dtype)
    v, gates = normal(tokens, heads, v_dim).astype(dtype), rng.random((2, tokens, heads), "f")
    resets = case.resets & (rng.random((tokens, heads)) < 1 / 8)
    if case.rule == "mamba2":
        a = -np.where(resets[0], 1e6, 4 * case.decay * gates[1, 0]).astype(np.float32)
        d = {"d": normal(heads)} if case.optional else {}
        return {"x": v, "dt": gates[0], "a": a, "b": k, "c": q, **d}
    g = np.where(resets, np.where(gates[0] < 0.5, -1e4, -np.inf), -2 * case.decay * gates[0])
    beta = 1 - gates[1] / 50 if case.same_keys else gates[1]
    return {"q": q, "k": k, "v": v, "g": g.astype(np.float32), "beta": beta.astype(dtype)}


def one_token(
    arrays: Arrays, row: int, state: np.ndarray, rounded: Any = float
) -> tuple[np.ndarray, np.ndarray]:
    """A token's output and the state after it. What a product takes is first `rounded`."""
    x = {name: (y if name in _WEIGHTS else y[row]).astype(float) for name, y in arrays.items()}
    if "weight" in x:
        window = np.column_stack([state, x["x"]])
        return (window.T[-len(x["weight"]) :] * x["weight"]).sum(0) + x.get("bias", 0), window[
            :, 1:
        ]

    def by_head(name: str) -> np.ndarray:
        return x[name].repeat(len(state) // len(x[name]), axis=0)[:, :, None]

    def operand(y: np.ndarray) -> np.ndarray:
        return y.astype(rounded).astype(float)

    if "dt" in x:
        state = np.exp(x["dt"] * x["a"])[:, None, None] * state
        state += by_head("b") * operand(x["dt"][:, None] * x["x"])[:, None]
        skipped = x["d"][:, None] * x["x"] if "d" in x else 0
        return (by_head("c") * operand(state)).sum(axis=1) + skipped, state
    state = np.exp(x["g"])[:, None, None] * state
    news = x["beta"][:, None] * (x["v"] - (by_head("k") * operand(state)).sum(axis=1))
    state += by_head("k") * operand(news)[:, None]
    return (by_head("q") * operand(state)).sum(axis=1) / state.shape[1] ** 0.5, state
