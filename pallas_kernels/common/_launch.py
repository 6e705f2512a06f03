"""What all our kernels' launches have in common."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import jax
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.common._tiles import Ref
from pallas_kernels.target import Target

T = TypeVar("T")
Output = jax.Array | jax.ShapeDtypeStruct


def run_kernel(
    body: Callable[[T, Sequence[Ref], dict[str, Any]], None],
    inputs: T,
    outputs: Sequence[Output],
    *,
    name: str,
    target: Target,
    blocks: int,
    warpgroups: int | None = None,
    scratch: Mapping[str, Any] | None = None,
    reduces: bool = False,
) -> list[jax.Array]:
    """Runs `body(inputs, outputs, scratch)` on references.

    It has the axis "block" and, if `warpgroups` is given, "warpgroup". If not, there is one.
    An output that is an array is updated in place. One that is a type begins unwritten.
    `reduces` sets shared memory aside for sums and maxima across warps.
    """
    arrays, structure = jax.tree.flatten(inputs)
    fresh = {i: x for i, x in enumerate(outputs) if isinstance(x, jax.ShapeDtypeStruct)}
    given = {i: x for i, x in enumerate(outputs) if i not in fresh}

    def in_order(*both: Any) -> list[Any]:
        by_place = dict(zip([*given, *fresh], both, strict=True))
        return [by_place[i] for i in range(len(outputs))]

    def flat_body(*refs: Ref, **buffers: Any) -> None:
        if target.has_tma:
            # A dependent launch: this kernel was set up while the last still ran, and so may the
            # next be. Nothing may touch global memory before the wait.
            plgpu.griddepcontrol_wait()
            plgpu.griddepcontrol_launch_dependents()
        own = jax.tree.unflatten(structure, refs[: len(arrays)])
        body(own, in_order(*refs[len(arrays) :]), buffers)

    kernel = plgpu.kernel(
        flat_body,
        out_type=tuple(fresh.values()),
        scratch_types=scratch or {},
        grid=(blocks,),
        grid_names=("block",),
        num_threads=warpgroups,
        thread_name="warpgroup" if warpgroups else None,
        kernel_name=name,
        compiler_params=plgpu.CompilerParams(
            approx_math=True,
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            reduction_scratch_bytes=2048 * reduces,
        ),
    )

    def launch(arrays: list[jax.Array], updated: list[Output]) -> list[jax.Array]:
        refs = list(map(jax.new_ref, updated))
        made = kernel(*arrays, *refs)
        return in_order(*map(jax.freeze, refs), *made)

    # JAX cannot batch a kernel that writes to references.
    batchable = jax.custom_batching.sequential_vmap(launch) if given else launch
    return batchable(arrays, list(given.values()))
