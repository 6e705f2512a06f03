"""Seeded arrays for a case."""

import dataclasses
import zlib
from typing import Any

import jax.numpy as jnp
import numpy as np

import jaxattn as ja
from jaxattn.testing.conformance._cases import Case
from jaxattn.testing.conformance._judge import Inputs, look

_DRAFTS = 12  # The size of a tree.
_FP8_SCALES = 0.25, 0.5  # Of the first head's keys and values.


def options(case: Case) -> dict[str, Any]:
    """The options of `paged_attention` that decide the result, which `compare` takes too."""
    rng, heads = rng_of(case), case.kv_heads * case.group
    bias: Any = case.bias and ja.Alibi.standard(heads)
    if case.bias in ("relative", "bidirectional"):
        table = 2 * rng.standard_normal((heads, 32), np.float32)
        bias = ja.RelativeBias(table, bidirectional=case.bias != "relative")  # type: ignore[arg-type]
    if case.bias == "custom":
        gains = 1 + rng.random(len(case.seqs), np.float32)
        bias = ja.CustomScore(_bent, (gains, rng.standard_normal((heads, 7), np.float32)))
    return {
        "mask": _mask(case, rng),
        "scale": case.scale,
        "soft_cap": case.soft_cap,
        "sinks": 3 + 2 * rng.standard_normal(heads, np.float32) if case.sinks else None,
        "bias": bias,
        "v_dim": case.v_dim if case.latent else None,
    }


def inputs(case: Case, dtype: Any) -> Inputs:
    """NumPy inputs, with the pages in random order."""
    rng, mask, size = rng_of(case), options(case)["mask"], case.page_size
    counts, kv_lens = np.array(case.seqs, np.int32).T
    q_starts = (case.padding[0] + np.append(0, np.cumsum(counts))).astype(np.int32)
    shape = q_starts[-1] + case.padding[1], case.kv_heads * case.group, case.head_dim
    q = case.q_gain * rng.standard_normal(shape, np.float32)
    q[: q_starts[0]] = q[q_starts[-1] :] = np.nan

    rows = map(range, q_starts, q_starts[1:])
    seen = [_stored(mask, seq, *each) for seq, each in enumerate(zip(rows, kv_lens, strict=True))]
    columns = [np.unique(keys // size) for keys in seen]
    common = case.shared // size
    pages = sum(map(len, columns)) + common + 2
    free = iter(rng.permutation(pages))
    width = kv_lens.max() // size + 2
    table = rng.choice(np.array([2**31 - 1, 2**30, -1, -(2**31)], np.int32), (len(counts), width))
    dims = [case.head_dim] if case.latent else [case.head_dim, case.v_dim or case.head_dim]
    planes = [np.full((pages, case.kv_heads, size, dim), np.nan, np.float32) for dim in dims]
    prefix = [next(free) for _ in range(common)]
    for row, keys, used, cached in zip(table, seen, columns, kv_lens - counts, strict=True):
        row[used] = [next(free) for _ in used]
        if cached >= case.shared:
            row[:common] = prefix
        for plane in planes:
            values = rng.standard_normal((len(keys), case.kv_heads, plane.shape[3]), np.float32)
            plane[row[keys // size], :, keys % size] = values
    if case.needle is not None:
        match = 3 * q[q_starts[-1] - 1, :: case.group]
        planes[0][table[-1, case.needle // size], :, case.needle % size] = match
    stored = [_in_dtype(x, case.kv_dtype or dtype, _FP8_SCALES[i]) for i, x in enumerate(planes)]
    k_pages, v_pages = (*stored, None)[:2]
    return Inputs(q.astype(jnp.dtype(dtype)), k_pages, v_pages, table, kv_lens, q_starts)


def _striped(seq: Any, head: Any, q_pos: Any, k_pos: Any, periods: Any) -> Any:
    """Like `_bent`, it uses every argument, and works on whole NumPy arrays too."""
    return ((2 * q_pos + k_pos + head) % periods[seq] != 0) & (q_pos != 5)


def _bent(score: Any, seq: Any, head: Any, q_pos: Any, k_pos: Any, gains: Any, table: Any) -> Any:
    xp = np if isinstance(score, np.ndarray) else jnp
    return 4 * xp.tanh(score * gains[seq] / 4) + table[head, (q_pos + 2 * k_pos) % 7]


def rng_of(case: Case) -> np.random.Generator:
    return np.random.default_rng(zlib.crc32(case.name.encode()))


def _mask(case: Case, rng: np.random.Generator) -> Any:
    if case.special is None:
        return case.mask
    local = dataclasses.asdict(case.mask)
    if case.special == "cached":
        return ja.Cached(**local)
    if case.special == "custom":
        periods = rng.integers(3, 9, len(case.seqs), np.int32)
        return ja.CustomMask(_striped, (periods,), causal=bool(local), **local)
    if case.special == "spans":
        tokens = sum(case.padding) + sum(count for count, _ in case.seqs)
        ids: Any = np.repeat(rng.integers(0, 3, tokens), rng.integers(1, 30, tokens))[:tokens]
        return ja.ImageSpans(ids, **local)
    size = min(_DRAFTS, case.max_q_len or _DRAFTS)
    visible: Any = np.tile(np.eye(size, dtype=bool), (len(case.seqs), 1, 1))
    for matrix in visible:
        for token in range(1, size):
            matrix[token] |= matrix[rng.integers(max(token - 3, 0), token)]
    return ja.Tree(visible, **local)


def _stored(mask: Any, seq: int, rows: range, kv_len: int) -> np.ndarray:
    """The keys that hold numbers: those that some query sees."""
    return np.flatnonzero(look(mask, seq, rows, kv_len)[0].any(axis=0))


def _in_dtype(plane: np.ndarray, dtype: Any, first_scale: float) -> Any:
    """Unused slots stay NaN: in their bits for fp8, and else in their scales."""
    if dtype == "int8":
        scale = np.abs(plane).max(axis=3, keepdims=True) / 127
        values: Any = np.nan_to_num(np.round(plane / scale), nan=-128).astype(np.int8)
        return ja.Quantized(values, scale)
    scale = first_scale * (1 + 0.3 * np.arange(plane.shape[1], dtype=np.float32))
    if dtype == "float4_e2m1fn":
        blocks = plane.reshape(*plane.shape[:3], -1, 16) / scale[:, None, None, None]
        steps = (np.abs(blocks).max(axis=4, keepdims=True) / 6).astype(jnp.float8_e4m3fn)
        codes = np.nan_to_num(blocks / steps.astype(np.float32), nan=-6).astype(jnp.float4_e2m1fn)
        pairs = codes.view(np.uint8).reshape(*plane.shape[:3], -1, 2)
        return ja.Quantized(pairs[..., 0] | pairs[..., 1] << 4, scale, steps[..., 0].view(np.uint8))
    if dtype == "float8_e4m3fn":
        return ja.Quantized((plane / scale[:, None, None]).astype(jnp.float8_e4m3fn), scale)
    return plane.astype(jnp.dtype(dtype))
