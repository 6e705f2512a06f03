"""What can go wrong in loading a model."""

import importlib
from types import ModuleType

IS_AN_ADAPTER = (
    "It is an adapter. Load the model that its adapter_config.json names as "
    "base_model_name_or_path, and add it with Adapters, or with --adapter."
)


class CheckpointError(ValueError):
    """A checkpoint is missing or damaged, or asks for something that is not implemented."""


def import_extra(name: str) -> ModuleType:
    """Imports a package of the `models` extra, or says how to install it."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"Loading a model needs the `models` extra ({error}). "
            "In a clone of jaxattn, run: pip install '.[models]'",
            name=error.name,
        ) from error
