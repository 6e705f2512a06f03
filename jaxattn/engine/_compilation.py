"""Keeps compiled steps between runs."""

import os
import pathlib

import jax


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
