"""RocketKV's choice of pages in a kernel, whose list the attention kernel then reads."""

import jax
import jax.numpy as jnp

from jaxattn._core.batch import Batch
from jaxattn.backends._base import Problem
from jaxattn.sparse import Call, Params
from jaxattn.sparse._rocket import RocketParams
from pallas_kernels.target import H100


def has_kernel(problem: Problem, params: Params) -> bool:
    """A list has no positions, so a decoding token must see every key that is on it."""
    from pallas_kernels import attention

    plain = problem.mask is not None and problem.mask.visibility.reach is None
    return type(params) is RocketParams and plain and problem.group <= attention.MOST_GROUP


def choose(problem: Problem, params: Params, call: Call) -> tuple[Batch, jax.Array]:
    """The batch with the most keys that any layer can choose, and this layer's `Paged.chosen`."""
    from pallas_kernels import attention

    assert isinstance(params, RocketParams)
    pages, batch, size = call.pages, call.batch, problem.page_size
    bounds = attention.Paged((pages.extra["key_bounds"],), pages.table, pages.rows, pages.offset)
    kv_lens = jnp.where(call._decoding, batch.kv_lens, 0)
    probes = params.probes(call.q.at[batch.q_starts[:-1]].get(mode="clip"), problem.kv_heads)
    chosen = attention.choose_pages(
        problem.gpu or H100, bounds, probes, kv_lens, page_size=size, best=params.topk
    )
    left_out = jnp.maximum((kv_lens - 1) // size - params.topk, 0)
    return batch._replace(kv_lens=batch.kv_lens - left_out * size), chosen
