"""The kernel that lists each token's best keys, exactly and with no sort. The earlier wins a tie.

A block takes a token. Each of its *lanes* has every so-manyth key, and lists those that pass.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._cutoff import Cutoff, find_cutoff
from pallas_kernels.common._inline import gather, scatter
from pallas_kernels.common._launch import run_kernel
from pallas_kernels.common._rules import nth_slice
from pallas_kernels.common._tiles import Ref, div, for_each_index, iota
from pallas_kernels.target import Target

_LANES = 1024
_AT_ONCE = 4  # Loads for each lane, which overlap.
TURN = _LANES * _AT_ONCE  # It divides a row of scores.
_BLOCKS_PER_SM = 4


def select(
    target: Target, scores: jax.Array, start: jax.Array, stop: jax.Array, best: int
) -> jax.Array:
    """int32 `[tokens, best]`, of which a token with fewer keys leaves the rest unwritten."""
    (tokens, room), layout = scores.shape, plgpu.Layout.WG_STRIDED((_LANES,), vec_size=4)
    blocks = min(tokens, _BLOCKS_PER_SM * target.sms)

    def one_token(token: jax.Array, refs: Sequence[Ref], listed: Ref, counts: Ref) -> None:
        scores, start, stop = refs[0], refs[1][token], refs[2][token]
        lane = iota((_LANES,), 0, layout)

        def scan(
            cutoff: Cutoff, so_far: jax.Array, visit: Callable[..., None] | None = None
        ) -> jax.Array:
            """Adds to each lane how many of its keys pass."""

            def one_turn(turn: jax.Array, so_far: jax.Array) -> jax.Array:
                parts = [turn * _AT_ONCE + i for i in range(_AT_ONCE)]
                own = (scores.at[token, nth_slice(part, _LANES)] for part in parts)
                loaded = [plgpu.load(each, layout=layout, optimized=False) for each in own]
                for part, values in zip(parts, loaded, strict=True):
                    key = part * _LANES + lane
                    passes = (key >= start) & (key < stop) & cutoff.passes(values, key)
                    if visit is not None:
                        visit(key, so_far, passes)
                    so_far += passes.astype(jnp.int32)
                return so_far

            return lax.fori_loop(div(start, TURN), div(stop + (TURN - 1), TURN), one_turn, so_far)

        sizes: Any = {"total": stop - start, "room": room, "signed": True}
        cutoff = find_cutoff(lambda cutoff: scan(cutoff, lane * 0).sum(), best, **sizes)
        total = own = scan(cutoff, lane * 0)
        for distance in (2**i for i in range(_LANES.bit_length() - 1)):  # A running total.
            counts[...] = total
            before = gather(counts, jnp.maximum(lane - distance, 0), layout=layout)
            total += jnp.where(lane >= distance, before, 0)

        def write(key: jax.Array, place: jax.Array, passes: jax.Array) -> None:
            scatter(listed, (token, place), key, passes, layout=layout)

        scan(cutoff, total - own, write)

    def body(refs: Sequence[Ref], results: Sequence[Ref], scratch: dict[str, Any]) -> None:
        @for_each_index(lax.axis_index("block"), tokens, blocks)
        def each(token: jax.Array) -> None:
            work = functools.partial(one_token, token, refs, results[0], scratch["counts"])
            pl.when(refs[1][token] < refs[2][token])(work)

    return run_kernel(
        body,
        (scores, start, stop),
        [jax.ShapeDtypeStruct((tokens, best), jnp.int32)],
        name="index_select",
        target=target,
        blocks=blocks,
        scratch={"counts": plgpu.SMEM((_LANES,), jnp.int32)},
        reduces=True,
    )[0]
