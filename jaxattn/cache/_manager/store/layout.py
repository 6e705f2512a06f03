"""What a block's bytes mean under a spec, whatever its capacity and its mesh."""

import dataclasses
import enum
import functools
import hashlib
import json
import math
import numbers
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxattn._core.formats import FORMATS, FP8
from jaxattn.cache._draft import Key
from jaxattn.cache._manager.blocks import Content
from jaxattn.cache._manager.prefix import Name
from jaxattn.cache._manager.store.envelope import Damaged, Tensors
from jaxattn.cache._manager.transfers import contents_of
from jaxattn.cache._pools import Stack
from jaxattn.cache._spec import CacheSpec


class Layout:
    def __init__(self, spec: CacheSpec) -> None:
        self.spec = spec
        self._arrays = [[*contents_of(spec, pool)] for pool in range(len(spec.pools))]

    @functools.cached_property
    def digest(self) -> str:
        """Stored pages carry it. So a later field must be left out wherever it has its default."""
        spec = self.spec
        described = {
            "page_size": spec.page_size,
            "dtype": spec.dtype.name,
            "attention": [_describe(spec, stack) for stack in spec.stacks],
            "recurrent": [
                [layers, kind.state, kind.conv, kind.custom, kind.dtype.name]
                for layers, kind in spec.state_stacks
            ],
        }
        return hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()

    def block_bytes(self, pool: int) -> int:
        return self.spec.pools[pool].page_bytes

    def to_tensors(self, name: Name, content: Content) -> Tensors:
        """Flat bytes, with zeros in the slots past the name's tokens."""
        tensors, page_size = {}, self.spec.page_size
        for key, array in content.items():
            if name.tokens < page_size and not self.spec.pools[name.pool].recurrent:
                array = array.copy()
                # A row for several tokens goes too, if it has a later one. The next step makes it.
                array[:, :, name.tokens * array.shape[2] // page_size :] = 0
            tensors[_label(key)] = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        return tensors

    def from_tensors(self, pool: int, tensors: Tensors) -> Content:
        sizes = {label: (x.dtype, x.shape) for label, x in tensors.items()}
        if sizes != {
            _label(key): (np.dtype(np.uint8), (math.prod(shape) * dtype.itemsize,))
            for key, shape, dtype in self._arrays[pool]
        }:
            raise Damaged("their arrays are not those of their layout")
        return {
            key: tensors[_label(key)].view(dtype).reshape(shape)
            for key, shape, dtype in self._arrays[pool]
        }

    def is_sound(self, pool: int, tensors: Tensors) -> bool:
        """Whether a block has no NaN, and no infinite key or value. Others may mean an infinity."""
        for (index, role), array in self.from_tensors(pool, tensors).items():
            own = index < len(self.spec.stacks) and role.removesuffix("_scale") in ("key", "value")
            if own and role.endswith(FORMATS[self.spec.stacks[index].kv_dtype].nan_in or ""):
                array = array.view(FP8) if array.dtype == np.uint8 else array
            if jnp.issubdtype(array.dtype, jnp.floating):
                with np.errstate(invalid="ignore"):
                    if (~np.isfinite(array) if own else np.isnan(array)).any():
                        return False
        return True


def _label(key: Key) -> str:
    return f"{key[0]}.{key[1]}"


def _describe(spec: CacheSpec, stack: Stack) -> dict[str, Any]:
    """Windows and sparse params count, since they change what later layers store."""
    return {
        "pool": stack.pool,
        "layers": stack.layers,
        "planes": [
            [p.role, p.heads, p.dim, np.dtype(p.dtype).name, p.tokens] for p in stack.planes
        ],
        "dims": [stack.head_dim, stack.v_dim],
        "kv_dtype": None if stack.kv_dtype is None else stack.kv_dtype.name,
        "scales": [spec.layers[i].scales().astype("<f4").tobytes().hex() for i in stack.layers],
        "window": stack.window,
        "chunk": stack.chunk,
        "latent": stack.latent,
        "cross": stack.cross,
        "sparse": _plain(stack.sparse),
    }


def _plain(value: Any) -> Any:
    """Sparse params as JSON. A field that has its default is left out."""
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, str):
        return value
    if isinstance(value, numbers.Integral | np.bool_):
        return int(value)
    if isinstance(value, numbers.Real):
        return int(float(value)) if float(value).is_integer() else float(value).hex()
    if isinstance(value, bytes):
        return {"bytes": value.hex()}
    if isinstance(value, tuple):
        return [*map(_plain, value)]
    if isinstance(value, frozenset):
        return {"set": sorted(map(_plain, value), key=json.dumps)}
    if isinstance(value, np.dtype | type(jnp.float32)):
        return {"dtype": jnp.dtype(value).name}
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = ((f, getattr(value, f.name)) for f in dataclasses.fields(value) if f.compare)
        return {type(value).__name__: {f.name: _plain(x) for f, x in fields if x != f.default}}
    raise ValueError(
        f"sparse holds a {type(value).__name__}, which another process could not compare. For "
        "pages to leave this one, make the params a dataclass of numbers, strings and tuples."
    )
