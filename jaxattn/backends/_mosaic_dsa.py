"""DSA's choice of keys in kernels, whose lists the attention kernel then reads."""

import jax
import jax.numpy as jnp

from jaxattn.backends._base import Problem
from jaxattn.sparse import Call, Params
from jaxattn.sparse._dsa import DSAParams
from pallas_kernels.indexed.operands import Tokens, fits
from pallas_kernels.target import H100


def has_kernel(problem: Problem, params: Params) -> bool:
    """The kernels take each token's keys as one range, which a tree's are not."""
    if type(params) is not DSAParams or problem.tree:
        return False
    return fits(problem.gpu or H100, params.heads, params.dim, problem.dtype)


def choose(problem: Problem, params: Params, call: Call) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each token's keys and their number, and which sequences are short enough to need no list.

    In batch-invariant mode none is, or a token's path would depend on where its step ends.
    """
    from pallas_kernels import attention
    from pallas_kernels.indexed.launch import best_keys

    assert isinstance(params, DSAParams)
    params.check_inputs(call)
    pages, batch, sight = call.pages, call.batch, call.sight
    seq = batch.locate(problem.tokens)[0]
    short = (batch.kv_lens <= params.topk) & (not problem.batch_invariant)
    stop = jnp.where(short[seq], 0, jnp.minimum(sight.stop, batch.kv_lens[seq]))
    start = jnp.clip(sight.start, 0, stop)
    scales = (pages.extra["index_scale"][..., 0],) if params.fp8 else ()
    keys = attention.Paged((pages.extra["index_key"],), pages.table, (), pages.offset, scales)
    tokens = Tokens(
        call.inputs["index_q"], call.inputs["index_weights"], pages.rows[seq], start, stop
    )
    best = min(params.topk, pages.table.shape[1] * problem.page_size)
    listed = best_keys(problem.gpu or H100, keys, tokens, best=best, max_q_len=problem.max_q_len)
    return listed, jnp.minimum(stop - start, best), short
