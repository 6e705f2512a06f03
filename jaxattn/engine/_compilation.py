"""How steps are compiled, and kept between runs."""

import os
import pathlib

import jax

NO_REMATERIALIZATION = {"xla_disable_hlo_passes": "rematerialization"}


def compiler_options() -> dict[str, str] | None:
    """Turns off rematerialization on a GPU, unless XLA_FLAGS has its own list of passes.

    That pass counts a donated cache several times, and repeats work to free memory that is free.
    """
    own_list = "xla_disable_hlo_passes" in os.environ.get("XLA_FLAGS", "")
    return NO_REMATERIALIZATION if jax.default_backend() == "gpu" and not own_list else None


def use_compilation_cache() -> str | None:
    """Turns on JAX's persistent compilation cache for this process, and returns its folder.

    A folder that is set already stays. Otherwise it is `jaxattn` in the user's cache folder, or
    none if that cannot be written to.
    """
    if not jax.config.values["jax_enable_compilation_cache"]:
        return None
    if jax.config.values["jax_compilation_cache_dir"] is None:
        try:
            home = os.environ.get("XDG_CACHE_HOME") or pathlib.Path.home() / ".cache"
            (folder := pathlib.Path(home, "jaxattn")).mkdir(0o700, parents=True, exist_ok=True)
        except (OSError, RuntimeError):
            return None
        if os.access(folder, os.W_OK):
            jax.config.update("jax_compilation_cache_dir", str(folder))
    return jax.config.values["jax_compilation_cache_dir"]
