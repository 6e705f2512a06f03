"""Checks the arrays that `attend` and `append` are given."""

from typing import Any

import jax

from jaxattn._core import checks
from jaxattn._core.batch import New
from jaxattn.cache import AttentionMetadata, KVCache


def check_array(cache: KVCache, name: str, x: object, *, any_dtype: bool = False) -> None:
    checks.array(name, x, f"{'tokens' if cache.batch is None else 'batch, tokens'}, heads, dim")
    if not any_dtype:
        checks.same_dtype(name, x, "the cache", cache.spec.dtype)


def check_rows(meta: AttentionMetadata, name: str, x: jax.Array) -> None:
    """Comes before the other checks, which take the last two axes for the heads and their size."""
    lead = meta.positions.shape
    if x.shape[:-2] == lead:
        return
    swapped = (*x.shape[:-3], x.shape[-2]) == lead
    fix = f"Its heads seem to come first: pass {name}.swapaxes(-3, -2)."
    raise ValueError(
        f"{name} has shape {tuple(x.shape)} but must be ({', '.join(map(str, lead))}, heads, dim): "
        f"meta's tokens, padding included.{f' {fix}' * swapped}"
    )


def checked_new(cache: KVCache, k: Any, v: Any, extra: Any) -> New | None:
    if k is None:
        if v is not None:
            raise ValueError("k and v go together. Pass both, or None for both to only read.")
        if extra:
            raise ValueError("extra is written with k and v. Pass those too, or leave it out.")
        return None
    for name, x in [("k", k)] if v is None else [("k", k), ("v", v)]:
        check_array(cache, name, x)
    for role, x in (extra or {}).items():
        check_array(cache, f"extra[{role!r}]", x, any_dtype=True)
    return New(k, v, dict(extra or {}))


def check_new(cache: KVCache, meta: AttentionMetadata, new: New, index: int) -> None:
    """Checks that a stack can take these arrays."""
    stack, planes, lead = cache.spec.stacks[index], cache.planes[index], meta.positions.shape
    if stack.cross != meta.encoding:
        raise ValueError(
            "An encoder step's meta writes the cross layers, with ja.append, and no other meta "
            "does. To read a cross layer, pass k=None, v=None."
        )
    if stack.latent and new.v is not None:
        raise ValueError("A latent layer's values are part of its keys. Pass v=None.")
    if not stack.latent and new.v is None:
        raise ValueError("k and v go together. Pass both, or None for both to only read.")
    why = "meta's tokens, and the LayerSpec's"
    check_rows(meta, "k", new.k)

    def heads_of(role: str, x: jax.Array) -> int:
        """A plane that has a head on several devices takes it once, or once for each."""
        stored = planes[role].shape[1]
        distinct = min(stored, next(plane.heads for plane in stack.planes if plane.role == role))
        return stored if x.shape[-2] == stored else distinct

    kv_heads, dim = heads_of("key", new.k), stack.head_dim
    checks.same_shape("k", new.k, (*lead, kv_heads, dim), f"{why} kv_heads and head_dim")
    if new.v is not None:
        checks.same_shape("v", new.v, (*lead, kv_heads, stack.v_dim), f"{why} kv_heads and v_dim")
    if new.extra.keys() != (roles := {plane.role for plane in stack.extra}):
        raise ValueError(f"extra must have the layer's roles {sorted(roles)}, got {[*new.extra]}.")
    for role, x in new.extra.items():
        name, heads, dim = f"extra[{role!r}]", heads_of(role, x), planes[role].shape[3]
        checks.same_shape(name, x, (*lead, heads, dim), f"{why} PlaneSpec")
        checks.same_dtype(name, x, "its plane", planes[role].dtype)
