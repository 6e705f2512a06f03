"""Spare rows, which fill the last shards of a fixed batch that its mesh axis does not divide.

They never have a token, and the caller never sees them. Each public function adds them to its
arguments and takes them off its results, so nothing below it knows of them.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeVar, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec as P

from jaxattn._core import checks
from jaxattn._core.masks import ImageSpans, Tree
from jaxattn._core.mesh import Placement, spec_of
from jaxattn.cache._kv_cache import KVCache
from jaxattn.cache._metadata import AttentionMetadata

F = TypeVar("F", bound=Callable[..., Any])
_SEEN = "positions", "last_rows", "encoder_lens"  # The fields of `meta` that have the user's rows.
_MASK_ARRAYS = {ImageSpans: ("ids", 2), Tree: ("visible", 3)}  # With their ranks, if by row.


def with_spare_rows(*names: str) -> Callable[[F], F]:
    """For a function of a cache, whose arguments with these names have a row for each of its."""

    def decorate(fn: F) -> F:

        @functools.wraps(fn)
        def call(cache: Any, *args: Any, **kwargs: Any) -> Any:
            if not has_spare_rows(cache):
                return fn(cache, *args, **kwargs)
            return call_padded(
                fn, names, inspect.signature(fn).bind(cache, *args, **kwargs).arguments
            )

        return cast(F, call)

    return decorate


def has_spare_rows(cache: object) -> bool:
    rows = cache.batch if isinstance(cache, KVCache) else None
    return rows is not None and cast(KVCache, cache).placement.stored_rows(rows) != rows


def call_padded(fn: Callable[..., Any], names: Iterable[str], arguments: Mapping[str, Any]) -> Any:
    cache, given = arguments["cache"], dict(arguments)
    rows, stored = cache.batch, cache.placement.stored_rows(cache.batch)
    for name in given.keys() & {"meta", *names}:
        given[name] = _padded(name, given[name], rows, stored)
    given["cache"] = dataclasses.replace(cache, batch=stored)
    return _trimmed(fn(**given), cache.placement, rows)


def _padded(name: str, x: Any, rows: int, stored: int) -> Any:
    again = functools.partial(_padded, rows=rows, stored=stored)
    if isinstance(x, AttentionMetadata):
        return dataclasses.replace(x, **{n: again(f"meta.{n}", getattr(x, n)) for n in _SEEN})
    if isinstance(x, ImageSpans | Tree):
        field, rank = _MASK_ARRAYS[type(x)]
        array = checks.from_list(getattr(x, field))
        ready = np.ndim(array) != rank or len(array) == stored  # As `meta.mask` is.
        return x if ready else dataclasses.replace(x, **{field: again(f"mask.{field}", array)})
    if isinstance(x, Mapping):
        return {key: again(f"{name}[{key!r}]", value) for key, value in x.items()}
    if not getattr(x := checks.from_list(x), "shape", ()):
        return x
    checks.same_shape(name, x, (rows, *x.shape[1:]), f"the cache was made with batch={rows}")
    widths = [(0, stored - rows), *[(0, 0)] * (x.ndim - 1)]
    xp = np if isinstance(x, np.ndarray) else jnp
    return xp.pad(x, widths, constant_values=-1 if name == "path" else 0)


def _trimmed(x: Any, placement: Placement, rows: int) -> Any:
    again = functools.partial(_trimmed, placement=placement, rows=rows)
    if isinstance(x, KVCache):
        return dataclasses.replace(x, batch=rows)
    if isinstance(x, AttentionMetadata):
        return dataclasses.replace(x, **{name: again(getattr(x, name)) for name in _SEEN})
    if isinstance(x, tuple):
        return tuple(map(again, x))
    return None if x is None else _first_rows(x, placement.following(x), rows)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _first_rows(x: jax.Array, placement: Placement, rows: int) -> jax.Array:
    return placement.reshard(P(None, *spec_of(x)[1:]), x)[:rows]
