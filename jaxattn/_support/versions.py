"""Turns packages that do not go together into one line that says what to install.

pip keeps them in step only while it installs jaxattn. A later `pip install -U jax` does not, and
what follows is an error from deep inside Flax or, with another version's CUDA plugin, a crash.
Importing this module checks JAX, so the package imports it first.
"""

import importlib
import importlib.metadata
import sys

OLDEST_JAX = (0, 10, 2)
# What constraints.txt has. The newer JAX needs Python 3.12.
TESTED_JAX, TESTED_FLAX = (
    ("0.12.1", "0.12.12") if sys.version_info >= (3, 12) else ("0.10.2", "0.12.8")
)


def installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def check_plugins() -> None:
    """Raises `ImportError` if a CUDA plugin is not of jaxlib's version."""
    jaxlib = installed("jaxlib")
    for name, version in _plugins().items():
        if jaxlib and _release(version) != _release(jaxlib):
            raise _mismatch(f"{name} {version} does not work with jaxlib {jaxlib}")


def check_flax() -> None:
    """Raises `ImportError` if Flax does not import. It uses private names, which JAX changes."""
    try:
        importlib.import_module("flax.nnx")
    except (ImportError, AttributeError, TypeError) as error:
        flax, cause = installed("flax"), " ".join(str(error).split()).partition(" (/")[0]
        problem = f"Flax {flax} does not import with JAX {installed('jax')} ({cause})"
        raise _mismatch(problem if flax else "Flax is not installed") from None


def _check_jax() -> None:
    try:
        import jax
    except RuntimeError as error:
        if "jaxlib" not in str(error):
            raise
        problem = f"JAX {installed('jax')} does not work with jaxlib {installed('jaxlib')}"
        raise _mismatch(problem) from None
    if jax.__version_info__ < OLDEST_JAX:
        raise _mismatch(f"JAX {jax.__version__} is too old for jaxattn")
    platforms = jax.config.values["jax_platforms"] or "cuda"
    if "cuda" in platforms or "gpu" in platforms:  # Otherwise JAX does not start the plugin.
        check_plugins()


def _plugins() -> dict[str, str]:
    names = (f"jax-cuda{cuda}-{part}" for cuda in (12, 13) for part in ("plugin", "pjrt"))
    return {name: version for name in names if (version := installed(name))}


def _release(version: str) -> list[str]:
    """Without what a nightly or a local build adds, which JAX ignores too."""
    return [part for part in version.partition("+")[0].split(".") if part.isdigit()]


def _mismatch(problem: str) -> ImportError:
    pins = " ".join(f"{name}=={TESTED_JAX}" for name in ("jax", "jaxlib", *_plugins()))
    return ImportError(f"{problem}. Run: pip install {pins} flax=={TESTED_FLAX}")


_check_jax()
