"""The options with which a step that updates a cache is compiled."""

import os

import jax

NO_REMATERIALIZATION = {"xla_disable_hlo_passes": "rematerialization"}


def compiler_options() -> dict[str, str] | None:
    """Turns off rematerialization on a GPU, unless XLA_FLAGS has its own list of passes.

    That pass counts a donated cache several times, and repeats work to free memory that is free.
    """
    own_list = "xla_disable_hlo_passes" in os.environ.get("XLA_FLAGS", "")
    return NO_REMATERIALIZATION if jax.default_backend() == "gpu" and not own_list else None
