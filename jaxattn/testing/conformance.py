"""The cases that every backend must pass, and the float64 attention that judges them.

    @pytest.mark.parametrize("case", conformance.CASES, ids=str)
    def test_my_backend(case):
        conformance.check(case, backend="mine")

Every slot that no query sees holds NaN, and every unused table entry is far out of range.
"""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import chex
import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from jaxattn._masks import Mask


@dataclasses.dataclass(frozen=True)
class Case:
    """A batch and a shape. `seqs` holds each sequence's `(new tokens, kv_len)`."""

    name: str
    seqs: tuple[tuple[int, int], ...]
    mask: Mask = dataclasses.field(default_factory=ja.Causal)
    group: int = 2
    kv_heads: int = 1
    head_dim: int = 64
    v_dim: int | None = None
    page_size: int = 16
    padding: tuple[int, int] = (0, 0)  # Rows before the first sequence and after the last.
    scale: float | None = None
    max_q_len: int | None = None
    q_gain: float = 1.0  # Multiplies the random queries.

    def __str__(self) -> str:
        return self.name


class Inputs(NamedTuple):
    """The positional arguments of `paged_attention`."""

    q: Any
    k_pages: Any
    v_pages: Any
    page_table: Any
    kv_lens: Any
    q_starts: Any


class Errors(NamedTuple):
    """The largest errors against float64, each as a fraction of what is allowed."""

    out: float
    lse: float


_MIXED = ((1, 70), (40, 40), (1, 200), (30, 170))
_DECODE = ((1, 1), (1, 300), (1, 16), (1, 129))

CASES = (
    Case("mixed", _MIXED, kv_heads=2, head_dim=128, padding=(0, 8)),
    Case("decode", _DECODE, group=4, kv_heads=2, head_dim=128, max_q_len=1, padding=(0, 2)),
    Case("short-drafts", ((3, 140), (0, 9), (4, 4), (1, 260)), group=4, max_q_len=4),
    Case("one-long-among-short", ((1, 5), (1, 1500), (1, 40)), kv_heads=2, max_q_len=1),
    Case("192-tokens", ((192, 192),), group=1),
    Case("chunk-after-long-prefix", ((70, 700),), group=4, head_dim=128, page_size=64),
    Case("32-keys-in-a-page-of-128", ((1, 32), (20, 32)), page_size=128),
    Case("empty-sequences", ((5, 20), (2, 0), (0, 30), (0, 0), (1, 0), (1, 9))),
    Case("nothing-but-padding", ((0, 0), (0, 7)), padding=(0, 5)),
    Case("padding-on-both-sides", ((9, 20), (1, 3)), padding=(3, 70)),
    Case("9-queries-over-4-keys", ((9, 4),)),
    Case("mean-of-77-values", ((3, 77),), mask=ja.Full(), q_gain=0.0),
    Case("full-mask", ((70, 300), (1, 50), (9, 4)), mask=ja.Full()),
    Case("window-5", ((20, 43), (1, 23), (3, 3)), mask=ja.Causal(window=5)),
    Case("window-1", ((1, 128), (1, 129)), mask=ja.Causal(window=1), max_q_len=1),
    Case("window-over-many-tiles", ((150, 800),), mask=ja.Causal(window=450), group=1),
    Case("window-4095", ((1, 4352),), mask=ja.Causal(window=4095), page_size=32, max_q_len=1),
    Case("window-128-over-32k", ((1, 32768), (7, 32001)), mask=ja.Causal(window=128)),
    Case("large-logits", ((40, 300), (1, 300)), q_gain=30.0),
    Case("given-scale", ((20, 50),), scale=0.3),
    Case("negative-scale", ((20, 50), (1, 9)), scale=-0.2),
    Case("zero-scale", ((20, 50), (1, 9)), scale=0.0),
    *(Case(f"group-{n}", ((1, 140), (45, 60)), group=n, kv_heads=2) for n in (1, 3, 5, 7, 16)),
    Case("group-71", ((1, 140), (3, 60)), group=71),
    Case("group-71-decode", ((1, 140), (1, 60)), group=71, max_q_len=1),
    *(
        Case(f"head-{n}", ((1, 150), (50, 140)), group=3, head_dim=n)
        for n in (16, 32, 80, 96, 256, 512)
    ),
    Case("keys-192-values-128", ((1, 150), (50, 140)), head_dim=192, v_dim=128),
    *(Case(f"page-{n}", ((1, 530), (30, 270)), page_size=n) for n in (24, 32, 48, 64, 256)),
)


def inputs(case: Case, dtype: Any) -> Inputs:
    """Seeded NumPy inputs, with the pages in random order."""
    rng = np.random.default_rng(zlib.crc32(case.name.encode()))
    counts, kv_lens = np.array(case.seqs, np.int32).T
    q_starts = (case.padding[0] + np.append(0, np.cumsum(counts))).astype(np.int32)
    shape = q_starts[-1] + case.padding[1], case.kv_heads * case.group, case.head_dim
    q = case.q_gain * rng.standard_normal(shape, np.float32)
    q[: q_starts[0]] = q[q_starts[-1] :] = np.nan

    seen = [np.flatnonzero(_visible(case.mask, *seq).any(axis=0)) for seq in case.seqs]
    columns = [np.unique(keys // case.page_size) for keys in seen]
    pages = sum(map(len, columns)) + 2
    free = iter(rng.permutation(pages))
    width = kv_lens.max() // case.page_size + 2
    table = rng.choice(np.array([2**31 - 1, 2**30, -1, -(2**31)], np.int32), (len(counts), width))
    planes = [
        np.full((pages, case.kv_heads, case.page_size, dim), np.nan, np.float32)
        for dim in (case.head_dim, case.v_dim or case.head_dim)
    ]
    for row, keys, used in zip(table, seen, columns, strict=True):
        row[used] = [next(free) for _ in used]
        for plane in planes:
            values = rng.standard_normal((len(keys), case.kv_heads, plane.shape[3]), np.float32)
            plane[row[keys // case.page_size], :, keys % case.page_size] = values
    q, k_pages, v_pages = (x.astype(jnp.dtype(dtype)) for x in (q, *planes))
    return Inputs(q, k_pages, v_pages, table, kv_lens, q_starts)


def attention(
    given: Inputs, *, mask: Mask, scale: float | None = None, plain: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """Paged attention and its log-sum-exp, in NumPy and float64.

    With `plain`, it is computed as an ordinary implementation would: in float32, with the weights
    and the output rounded to the inputs' dtype.
    """
    q, k_pages, v_pages, table, kv_lens, q_starts = map(np.asarray, given)
    work = np.float32 if plain else np.float64
    rounded = q.dtype if plain else work
    (tokens, heads, dim), (_, kv_heads, page_size, v_dim) = q.shape, v_pages.shape
    out, lse = np.zeros((tokens, heads, v_dim)), np.full((tokens, heads), -np.inf)
    for seq, kv_len in enumerate(kv_lens):
        visible = _visible(mask, q_starts[seq + 1] - q_starts[seq], kv_len)
        rows, keys = np.flatnonzero(visible.any(axis=1)), np.flatnonzero(visible.any(axis=0))
        if not len(rows):
            continue
        visible, rows = visible[np.ix_(rows, keys)], rows + q_starts[seq]
        for head in range(heads):
            slots = table[seq, keys // page_size], head // (heads // kv_heads), keys % page_size
            scores = q[rows, head].astype(work) @ k_pages[slots].astype(work).T
            scores = np.where(visible, scores * (dim**-0.5 if scale is None else scale), -np.inf)
            peak = scores.max(axis=1, keepdims=True)
            total = np.exp(scores - peak).sum(axis=1, keepdims=True)
            weights = (np.exp(scores - peak) / total).astype(rounded).astype(work)
            out[rows, head] = (weights @ v_pages[slots].astype(work)).astype(rounded)
            lse[rows, head] = (peak + np.log(total))[:, 0]
    return out, lse


def compare(
    result: tuple[Any, Any], given: Inputs, *, mask: Mask, scale: float | None = None
) -> Errors:
    """Asserts that `(out, lse)` is right, to twice the error of a plain implementation.

    A few roundings are allowed on top, since that error can be near 0 by luck.
    """
    exact = attention(given, mask=mask, scale=scale)
    plain = attention(given, mask=mask, scale=scale, plain=True)
    chex.assert_type(list(result), [given.q.dtype, jnp.float32])
    chex.assert_trees_all_equal_shapes(tuple(result), exact)
    out, lse = (np.asarray(x).astype(np.float64) for x in result)
    sees = np.isfinite(exact[1])
    np.testing.assert_array_equal(out[~sees], 0, "A row that sees no key must be 0.")
    np.testing.assert_array_equal(lse[~sees], -np.inf, "A row that sees no key has an LSE of -inf.")

    fractions = []
    for name, got, want, usual in zip(Errors._fields, (out, lse), exact, plain, strict=True):
        got, want, usual = got[sees], want[sees], usual[sees]
        size = np.abs(want).max(initial=1e-3)
        rounding = jnp.finfo(given.q.dtype).eps / 4 if name == "out" else 0
        slack = size * max(float(rounding), 8 * float(np.finfo(np.float32).eps))
        allowed = 2 * np.abs(usual - want).max(initial=0) + slack
        error = np.abs(got - want).max(initial=0)
        if not error <= allowed:
            raise AssertionError(f"{name} is off by {error:.3g}; {allowed:.3g} is allowed.")
        fractions.append(float(error / allowed))
    return Errors(*fractions)


def check(
    case: Case,
    *,
    backend: str,
    dtype: Any = jnp.bfloat16,
    transform: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda fn: fn,
) -> Errors:
    """Runs one case, through `transform` (such as `jax.jit`), and asserts that it is right.

    Raises:
        jaxattn.Unsupported: The backend refuses the case.
    """

    def attend(*arrays: Any) -> Any:
        return ja.paged_attention(
            *arrays,
            mask=case.mask,
            scale=case.scale,
            max_q_len=case.max_q_len,
            return_lse=True,
            backend=backend,
        )

    given = inputs(case, dtype)
    return compare(transform(attend)(*given), given, mask=case.mask, scale=case.scale)


def _visible(mask: Mask, count: int, kv_len: int) -> np.ndarray:
    """bool `[count, kv_len]`."""
    if isinstance(mask, ja.Full):
        return np.ones((count, kv_len), bool)
    distance = np.arange(kv_len - count, kv_len)[:, None] - np.arange(kv_len)
    return (distance >= 0) & (distance < (mask.window or np.inf))
