"""The backward kernel. One launch sums the queries' gradient, and another the keys' and values'.

They are each other's mirror. With `a` and `b` for the held tiles, and `x` and `y` for a step's:

```py
weights = exp(a @ x.T - lse)
gradient = weights * (b @ y.T - delta)
d_a += gradient @ x
d_b += weights @ y  # when b is the values
```
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels import ptxas
from pallas_kernels.backward._matmul import Matmul, Mma, Wgmma
from pallas_kernels.backward._stream import AsyncCopyStream, Stream, Tiles, TmaStream
from pallas_kernels.backward._weights import Place, Rules, Weights
from pallas_kernels.backward.config import Config, Job
from pallas_kernels.backward.operands import Ranges
from pallas_kernels.common._inline import gather, scatter
from pallas_kernels.common._launch import run_kernel
from pallas_kernels.common._rules import check_registers, nth_slice
from pallas_kernels.common._tiles import (
    STRIP,
    Ref,
    by_element,
    by_row,
    changing_zero,
    copy_layout,
    div,
    full,
    iota,
    rem,
    strips,
)
from pallas_kernels.config import ROWS
from pallas_kernels.target import on_a_card

_COMPUTING, _LOADING = 240, 24  # Registers, where three warpgroups share them.


class Operands(NamedTuple):
    """Queries and keys are packed and padded, and those that take no part are 0."""

    queries: Tiles  # [tokens, heads * dim] twice, and [heads, 2, tokens], with `lse` in base 2
    keys: Tiles
    rules: Rules
    work: Any  # int32 [tiles, 5]: a tile's number and its `Ranges`, the longest first
    places: Any  # int32: the row of the result for each held row; past the end for none


def launch(config: Config, job: Job, operands: Operands, rows: int) -> list[jax.Array]:
    """The gradients in `job.outputs`, each with this many rows.

    If it renormalises, the queries' kernel also gives `[heads, tokens]`: the sum of each row's
    weights and of the third of `Tiles.rows`, which is then its sink's weight.
    """
    target, heads = config.target, _heads(config, job)
    stream_type = TmaStream if target.has_tma else AsyncCopyStream
    matmul_type: type[Matmul] = Wgmma if target.has_wgmma else Mma
    if on_a_card():
        ptxas.warn_if_it_miscompiles()

    def body(refs: Operands, results: Sequence[Ref], scratch: dict[str, Any]) -> None:
        warpgroup = lax.axis_index("warpgroup")

        def begin(registers: int, action: Any) -> tuple[_Block, Any]:
            if job.consumers > 1:  # First, or what was read before it would be spilled.
                plgpu.set_max_registers(registers, action=action)
            block = _Block(config, job, refs)
            return block, stream_type(job, scratch, block.streamed, block.steps)

        def compute() -> None:
            me = warpgroup if job.consumers > 1 else jnp.int32(0)
            _compute(*begin(_COMPUTING, "increase"), matmul_type(config), me, results)

        def load() -> None:
            begin(_LOADING, "decrease")[1].load()

        lax.cond(warpgroup < job.consumers, compute, load) if target.has_tma else compute()

    if job.consumers > 1:
        check_registers(job.consumers, _COMPUTING, _LOADING)
    dims = (config.v_dim if name == "v" else config.head_dim for name in job.outputs)
    outputs = [jax.ShapeDtypeStruct((rows, heads, dim), config.dtype) for dim in dims]
    if config.renormalises and not job.holds_keys:
        outputs.append(jax.ShapeDtypeStruct((heads, operands.places.size), jnp.float32))
    return run_kernel(
        body,
        operands,
        outputs,
        name=f"backward_{job.outputs}",
        target=target,
        blocks=len(operands.work) * heads,
        warpgroups=job.consumers + target.has_tma,
        scratch=stream_type.scratch_types(config, job),
    )


def _heads(config: Config, job: Job) -> int:
    return config.kv_heads * (1 if job.holds_keys else config.group)


class _Block:
    """A tile under one head. Held keys take each step once for every head of their group."""

    def __init__(self, config: Config, job: Job, refs: Operands, zero: Any = 0) -> None:
        self.config, self.job, self.refs = config, job, refs
        block, heads = lax.axis_index("block") + zero, _heads(config, job)
        self.head, turn = rem(block, heads), div(block, heads)
        self.tile, *bounds = (refs.work[turn, field] for field in range(refs.work.shape[1]))
        self._ranges, self._repeats = Ranges(*bounds), config.group if job.holds_keys else 1
        self.steps = (self._ranges.end - self._ranges.first) * self._repeats
        self.clear_steps = (self._ranges.clear_end - self._ranges.clear_first) * self._repeats

    def again(self) -> "_Block":
        """The same, read anew, so that none of it need stay in registers through a loop."""
        return _Block(self.config, self.job, self.refs, changing_zero(self.clear_steps))

    def index(self, consumer: jax.Array) -> jax.Array:
        """Of the 64 rows that it holds."""
        return self.tile * self.job.consumers + consumer

    def other_side(self, step: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The number of a step's tile, and its head. Those that need no mask come first."""
        (first, clear_first, _, end), repeats = self._ranges, self._repeats
        tile = clear_first + div(step, repeats)
        tile = jnp.where(tile < end, tile, tile - (end - first))
        if self.job.holds_keys:
            return tile, self.head * repeats + rem(step, repeats)
        return tile, div(self.head, self.config.group)

    def held(self, index: jax.Array) -> Tiles:
        side = self.refs.keys if self.job.holds_keys else self.refs.queries
        return self._cut(side, index, self.head, ROWS)

    def streamed(self, step: jax.Array) -> Tiles:
        side = self.refs.queries if self.job.holds_keys else self.refs.keys
        return self._cut(side, *self.other_side(step), self.job.step)

    def _cut(self, side: Tiles, index: jax.Array, head: jax.Array, size: int) -> Tiles:
        rows, dims = nth_slice(index, size), (self.config.head_dim, self.config.v_dim)
        first, second = (x.at[rows, nth_slice(head, n)] for x, n in zip(side, dims, strict=False))
        return Tiles(first, second, None if side.rows is None else side.rows.at[head, :, rows])


def _compute(
    block: _Block, stream: Stream, matmul: Matmul, me: jax.Array, results: Sequence[Ref]
) -> None:
    config, job = block.config, block.job
    source, weigher = (
        block.held(block.index(me)),
        Weights(config, job, block.refs.rules, matmul.layout),
    )
    own = None if job.holds_keys else [weigher.read(source.rows, i) for i in range(2)]
    held = stream.hold(me, source)

    def step(block: _Block, masked: bool, i: jax.Array, state: Any) -> Any:
        (totals, sums), (other, head), index = state, block.other_side(i), block.index(me)
        if own is None:
            place = Place(other * job.step, index * ROWS, head)
        else:
            place = Place(index * ROWS, other * job.step, block.head)
        mask, tiles = weigher.mask(place) if masked else None, stream.acquire(i)
        by_query = functools.partial(weigher.read, tiles.rows) if own is None else own.__getitem__

        def use(results: Any) -> tuple[list[jax.Array], list[jax.Array]]:
            weights, gradient = weigher.of(results, by_query, place, mask)
            own = [(weights if n == "v" else gradient).astype(config.dtype) for n in job.outputs]
            return own, [sum(strips(weights).values(), so_far) for so_far in sums]

        # Or the compiler would keep every descriptor of the held tiles in registers.
        slot = me + changing_zero(i) if config.target.has_wgmma else 0
        lefts = [x.at[slot] for x in stream.scratch["held"]]
        pairs = [*zip(lefts, tiles, strict=False)][: 1 if job.outputs == "v" else 2]
        rights = (tiles.second if name == "v" else tiles.first for name in job.outputs)
        factors, sums = matmul.scores(pairs, use)
        totals = matmul.add(totals, [*zip(factors, rights, strict=True)])
        stream.release(i, by_threads=job.holds_keys or not config.target.has_wgmma)
        return totals, sums

    results, sums_at = results[: len(job.outputs)], results[len(job.outputs) :]
    totals = [full((ROWS, result.shape[2]), 0.0, matmul.layout) for result in results]
    state, first = (
        (totals, [full((ROWS, STRIP), 0.0, matmul.layout) for _ in sums_at]),
        jnp.int32(0),
    )
    if config.has_unmasked_loop:
        clear = functools.partial(step, block, False)
        state, block = lax.fori_loop(first, block.clear_steps, clear, state), block.again()
        first = block.clear_steps
    totals, sums = lax.fori_loop(first, block.steps, functools.partial(step, block, True), state)

    block = block.again()
    for ref, parts in zip(sums_at, sums, strict=True):
        by_query = matmul.layout.reduce(1)
        whole = parts.sum(axis=1) + weigher.read(block.held(block.index(me)).rows, 2)
        whole = jnp.where(whole == 0.0, 1.0, whole)
        token = block.index(me) * ROWS + iota((ROWS,), 0, by_query)
        scatter(ref, (block.head, token), whole, token >= 0, layout=by_query)
        totals = [total * by_row(1 / whole, total) for total in totals]
    for name, total, result in zip(job.outputs, totals, results, strict=True):
        total = total if name == "v" else total * block.refs.rules.scale[1]
        _store(block, block.index(me), total, held.second if name == "v" else held.first, result)


def _store(block: _Block, index: jax.Array, total: jax.Array, tile: Ref, result: Ref) -> None:
    """After a detour through a held tile, a thread stores 16 bytes and not 4."""
    layout, places = copy_layout(total.shape, tile.dtype), block.refs.places
    tile[...] = total.astype(tile.dtype)
    across = layout.reduce(1)
    row = gather(places, index * ROWS + iota((ROWS,), 0, across), layout=across)
    live, *where = by_element((row < result.shape[0], row, block.head), 0, total.shape, layout)
    scatter(result, where, plgpu.load(tile, layout=layout), live, layout=layout, in_runs=True)
