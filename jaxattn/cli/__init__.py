"""The `jaxattn` command."""

from jaxattn.cli._main import main

__all__ = ["main"]
