"""The errors that callers may want to catch. Other bad input is a `ValueError` or `TypeError`."""


class CacheFull(RuntimeError):
    """A step needs more than the cache has free. Nothing was changed."""


class Unsupported(ValueError):
    """The input is valid, but the backend that was asked for cannot run it."""
