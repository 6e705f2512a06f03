"""Lowers a kernel launch to one host callback that simulates it."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from jax._src import callback, config
from jax._src.interpreters import mlir
from jax._src.pallas import mpmd
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxattn.testing._recording import Launch, Recording, open_recordings
from jaxattn.testing._simulator.launch import Kernel
from jaxattn.testing._simulator.memory import poison

_lower_for_device: Any = mlir._lowerings[mpmd.mpmd_map_p].rule


Run = Callable[[Sequence[np.ndarray], Recording], tuple[list[np.ndarray], Launch]]


class Runner(abc.ABC):
    """A way to run kernels on the host.

    It stands in a launch's `interpret` parameter and in the keys of JAX's caches, so it must hash.
    """

    @abc.abstractmethod
    def prepare(self, params: Mapping[str, Any], inputs: Sequence[Any]) -> Run:
        """From a launch's parameters and its inputs' types, a function that never calls JAX."""


@dataclasses.dataclass(frozen=True)
class Simulator(Runner):
    arch: str

    def prepare(self, params: Mapping[str, Any], inputs: Sequence[Any]) -> Run:
        [jaxpr], aliases = params["jaxprs"], dict(params["input_output_aliases"])
        unsafe = getattr(params["compiler_params"], "unsafe_no_auto_barriers", False)
        mesh = params["meshes"][0]
        kernel = Kernel(params["name"], self.arch, mesh, jaxpr, aliases, auto_barriers=not unsafe)
        return lambda arrays, recording: kernel.run(arrays, recording.timeout)


@contextlib.contextmanager
def run_kernels_with(runner: Runner | None) -> Iterator[None]:
    """Marks the kernels traced inside, by this thread, for `runner`."""
    setting = config.pallas_tpu_interpret_mode_context_manager
    previous = setting.swap_local(runner)
    try:
        yield
    finally:
        setting.set_local(previous)


def _lower_launch(ctx: mlir.LoweringRuleContext, *operands: Any, **params: Any) -> Sequence[Any]:
    runner, mesh = params["interpret"], params["meshes"][0]
    if not isinstance(runner, Runner):
        return _lower_for_device(ctx, *operands, **params)
    if not isinstance(mesh, plgpu.Mesh):
        raise NotImplementedError(f"interpret_gpu runs Mosaic GPU kernels, not ones on {mesh}.")
    avals_in: Sequence[Any] = ctx.avals_in
    avals_out: Sequence[Any] = ctx.avals_out
    run_kernel = runner.prepare(params, avals_in)
    axes = ctx.module_context.axis_context
    spans_devices = getattr(axes, "num_devices", None) != 1

    def run(*inputs: np.ndarray) -> Sequence[np.ndarray]:
        recordings = open_recordings[-1:]
        recording = recordings[0] if recordings else Recording(timeout=None)
        try:
            outputs, launch = run_kernel(inputs, recording)
        except Exception as failure:
            recording.failures.append(failure)
            if not (spans_devices and recordings):
                raise
            # Were this device to stop, the others would wait for it at their next collective.
            return [poison(aval.shape, aval.dtype) for aval in avals_out]
        recording.launches.append(launch)
        return outputs

    # `io_callback` would first `device_put` the arguments, which for a large one waits on the
    # thread pool that the callback itself occupies.
    results, _, _ = callback.emit_python_callback(
        ctx,
        run,
        None,
        list(operands),
        avals_in,
        avals_out,
        has_side_effect=True,
        returns_token=False,
        sharding=callback._callback_op_sharding(axes, None, avals_out),
    )
    return results


# This module is first imported on entering `interpret_gpu`. Unmarked launches lower as before.
mlir.register_lowering(mpmd.mpmd_map_p, _lower_launch)
