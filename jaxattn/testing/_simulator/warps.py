"""Runs the four warps of a warp mesh as threads of their own."""

from collections.abc import Callable, Generator, Hashable
from typing import Any

from jaxattn.testing._simulator.ordering import WARPS, Wait, Warpgroup, join


def run_warps(
    group: Warpgroup, axis: Hashable, start: Callable[[Warpgroup], Generator[Wait, None, Any]]
) -> Generator[Wait, None, None]:
    """Gives each warp a turn, and yields, until all have finished."""
    if group.warp is not None:
        raise NotImplementedError("Mosaic GPU cannot nest warp meshes.")
    group.warps = group.warps or [Warpgroup(group.block, group.index, {}, i) for i in range(WARPS)]
    group.warps[0].queues = group.queues  # One lane of this warp issues for the warpgroup too.
    for i, warp in enumerate(group.warps):
        warp.axes = {**group.axes, axis: (i, WARPS)}
        join(warp.clock, group.clock)
    running = {warp: start(warp) for warp in group.warps}
    while True:
        waits = {warp: wait for warp, run in running.items() if (wait := next(run, None))}
        if not waits:
            break
        running = {warp: running[warp] for warp in waits}
        yield [pair for wait in waits.values() for pair in wait]
    # Without a barrier here, the warpgroup knows only what each of its warps does.
    pick = max if group.block.auto_barriers else min
    for stream in {stream for warp in group.warps for stream in warp.clock}:
        group.clock[stream] = pick(warp.clock.get(stream, 0) for warp in group.warps)
