"""What the functions with no cache share: their checks, and their forward pass.

Keys and values are laid out in pages of their own, at the cost of one copy, and then any backend
attends to them.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxattn._core import checks
from jaxattn._core.batch import Batch, Pages
from jaxattn._core.formats import FORMATS, Plane, PlaneSpec, by_page
from jaxattn._core.masks import Rule
from jaxattn._core.mesh import Placement, checked_axis, spec_of
from jaxattn._ops import boundary
from jaxattn._ops.call import BackendCall
from jaxattn._ops.dispatch import Dispatch
from jaxattn.backends import Problem
from jaxattn.cache._metadata import Padding
from jaxattn.sparse import Params
from jaxattn.sparse._config import checked_params
from pallas_kernels.merge import Partial
from pallas_kernels.schedule import bucket_of, cdiv, running_total
from pallas_kernels.scoring import Scoring
from pallas_kernels.sight import Sight

PAGE_SIZE = 64


class Scene(NamedTuple):
    """A call on one device.

    Attributes:
        q, k, v: `[rows, heads, dim]`. `v` is `None` if the keys begin with the values.
        mask: `None` if `batch` has the sight.
        kv_starts: int32 `[seqs]`: where each sequence starts among the packed keys.
        longest: A static bound on a sequence's keys.
        padding: How the rows of `q`, `k` and `v` are packed, if they are not so already.
        real: bool `[tokens]`: the packed queries that are not padding, if `batch` has more.
        lost: bool `[tokens]`: those past a limit that could not be checked. They get NaN.
        scales: `[2, kv_heads]`, if the pages are fp8.
        whole: Statically, no row of `q` or `k` is padding.
    """

    q: jax.Array
    k: jax.Array
    v: jax.Array | None
    scoring: Scoring
    mask: Rule | None
    batch: Batch
    kv_starts: jax.Array
    longest: int
    padding: Padding | None = None
    real: jax.Array | None = None
    lost: jax.Array | None = None
    scales: jax.Array | None = None
    whole: bool = False

    @property
    def sight(self) -> Sight:
        sight = self.batch.sight if self.mask is None else self.mask.sight(self.batch, len(self.q))
        assert sight is not None
        return sight

    def stored(self, problem: Problem) -> list[Plane]:
        """The rows of the keys, and of any values, in the pages' format."""
        form, planes = FORMATS[problem.kv_dtype], []
        for index, x in enumerate((self.k,) if self.v is None else (self.k, self.v)):
            parts = form.planes(PlaneSpec("", x.shape[1], x.shape[2], x.dtype))
            scale = None if self.scales is None else self.scales[index]
            planes.append(form.encode(form.join([jnp.zeros((), p.dtype) for p in parts], scale), x))
        return planes


def forward(dispatch: Dispatch, scene: Scene) -> Partial:
    problem, batch, padding = dispatch.problem, scene.batch, scene.padding
    size, keys = problem.page_size, len(scene.k)
    counts = (batch.kv_lens + size - 1) // size
    ends, width = running_total(counts), cdiv(scene.longest, size)
    page = jnp.arange(
        min(keys // size + min(counts.size, keys), counts.size * width), dtype="int32"
    )
    seq = jnp.minimum(bucket_of(ends, page), counts.size - 1)
    first = scene.kv_starts[seq] + (page - (ends - counts)[seq]) * size
    source = jnp.minimum(first[:, None] + jnp.arange(size, dtype=jnp.int32)[None], keys - 1)
    source = source if padding is None else padding.source[source]

    def paged(x: jax.Array) -> jax.Array:
        return x.at[source].get(mode="promise_in_bounds").swapaxes(1, 2)

    k, v, *_ = *(by_page(paged, plane) for plane in scene.stored(problem)), None
    pages = Pages.of(k, v, (ends - counts)[:, None] + jnp.arange(width, dtype=jnp.int32)[None])
    q = scene.q if padding is None else scene.q[padding.source]
    out, lse = BackendCall.of(dispatch, scene.mask, batch, q, pages, scene.scoring).finish()
    lse = lse if scene.real is None else jnp.where(scene.real[:, None], lse, -jnp.inf)
    if scene.lost is not None:
        out, lse = boundary.poison(out, scene.lost), boundary.poison(lse, scene.lost)
    return (out, lse) if padding is None else (out[padding.row], lse[padding.row])


def problem_of(
    q: jax.Array, v: jax.Array, seqs: int, max_q_len: int, soft_cap: float | None, invariant: bool
) -> Problem:
    return Problem(
        tokens=math.prod(q.shape[:-2]),
        seqs=seqs,
        max_q_len=max_q_len,
        heads=q.shape[-2],
        kv_heads=v.shape[-2],
        head_dim=q.shape[-1],
        v_dim=v.shape[-1],
        page_size=PAGE_SIZE,
        dtype=jnp.dtype(q.dtype),
        mask=None,
        soft_cap=soft_cap,
        batch_invariant=invariant,
    )


def encoder_params(sparse: Params | None) -> Params | None:
    """The algorithm, if it applies where there is no cache."""
    sparse = checked_params("sparse", sparse)
    return sparse if sparse is not None and sparse.in_encoder else None


def placement_of(
    split: jax.Array, other: jax.Array, head_axis: Any, batch_axis: Any, *, heads_at: int
) -> Placement:
    """Splits the work along the named axes, or else as `split`'s type has its batch and heads."""
    placement = Placement().following(split, other)
    named = checked_axis("head_axis", head_axis), checked_axis("batch_axis", batch_axis)
    fix = "Call this under jax.set_mesh or, inside a shard_map, leave it out."
    Placement(placement.mesh, *named).check_axes(fix)
    if placement.mesh is None:
        return placement
    typed = (*spec_of(split), *[None] * split.ndim)
    by_row = named[1] or (typed[0] if heads_at == 2 else None)
    return Placement(placement.mesh, named[0] or typed[heads_at], by_row)


def check_divides(placement: Placement, name: str, size: int, what: str) -> None:
    if size % (devices := placement.shards(axis := getattr(placement, name))):
        raise ValueError(f"{name}={axis!r} has {devices} devices, which does not divide {what}.")


def check_arrays(names: tuple[str, str, str], arrays: tuple[jax.Array, ...], axes: str) -> None:
    q, k, v = arrays
    for name, x in zip(names, arrays, strict=True):
        checks.array(name, x, axes)
        checks.same_dtype(name, x, names[0], checks.float_dtype(names[0], q.dtype))
        if 0 in x.shape:
            raise ValueError(f"{name} has shape {x.shape}. Give every axis at least 1 entry.")
    checks.same_shape(names[1], k, (*k.shape[:-1], q.shape[-1]), f"its dim is that of {names[0]}")
    why = f"all but its last axis are those of {names[1]}"
    checks.same_shape(names[2], v, (*k.shape[:-1], v.shape[-1]), why)
    checks.heads_divide(q.shape[-2], k.shape[-2])
