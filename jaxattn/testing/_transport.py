"""Sends a call to another process, where its meshes are rebuilt on other devices."""

import io
import pickle
import sys
import types
from collections.abc import Callable
from importlib.machinery import PathFinder
from typing import Any

import cloudpickle  # type: ignore[import-untyped]
from jax.sharding import AbstractMesh, Mesh


class _Pickler(cloudpickle.Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.meshes: list[AbstractMesh] = []
        self.by_value: list[types.ModuleType] = []

    def persistent_id(self, obj: Any) -> Any:
        if not isinstance(obj, Mesh | AbstractMesh) or obj.empty:
            return None
        self.meshes.append(obj.abstract_mesh)
        return isinstance(obj, Mesh), obj.axis_sizes, obj.axis_names, obj.axis_types

    def reducer_override(self, obj: Any) -> Any:
        name = obj.__name__ if isinstance(obj, types.ModuleType) else None
        if isinstance(obj, types.FunctionType | type):
            name = obj.__module__
        module = sys.modules.get(name or "")
        registered = name in cloudpickle.list_registry_pickle_by_value()
        if module is not None and not registered and not _importable(module):
            cloudpickle.register_pickle_by_value(module)
            self.by_value.append(module)
        return super().reducer_override(obj)


def _importable(module: types.ModuleType) -> bool:
    """False for a module that was loaded from a path, as pytest loads test files."""
    top = module.__name__.partition(".")[0]
    if top in sys.stdlib_module_names or top == "__main__" or PathFinder.find_spec(top):
        return True
    finders = (f for f in sys.meta_path if not type(f).__module__.startswith("_pytest"))
    return any(finder.find_spec(top, None) for finder in finders)


def dumps(call: Any) -> tuple[bytes, list[AbstractMesh]]:
    """Returns the pickled call, and the meshes in it."""
    file = io.BytesIO()
    pickler = _Pickler(file)
    try:
        pickler.dump(call)
    except (pickle.PicklingError, TypeError) as error:
        raise TypeError(
            f"compile_for cannot send fn and its arguments to another process: {error}. "
            "Build that object inside fn."
        ) from error
    finally:
        for module in pickler.by_value:
            cloudpickle.unregister_pickle_by_value(module)
    return file.getvalue(), pickler.meshes


def loads(data: bytes, place: Callable[[AbstractMesh], Mesh]) -> Any:
    """Unpickles a call. `place` gives the devices of each mesh."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, saved: Any) -> Mesh | AbstractMesh:
            concrete, *axes = saved
            mesh = place(AbstractMesh(*axes))
            return mesh if concrete else mesh.abstract_mesh  # Which names the kind of device.

    return Unpickler(io.BytesIO(data)).load()
