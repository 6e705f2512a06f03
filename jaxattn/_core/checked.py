"""The checked mode: looks at the values of a call's lengths and page ids, on the host."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxattn._core import checks
from jaxattn._core.batch import Batch, Pages

_enabled = jax.make_user_context(default_value=False)


@contextlib.contextmanager
def checked(enabled: bool = True) -> Iterator[None]:
    """Makes the calls inside catch bad input that only values show, under `jit` too.

    That is: page ids out of range, lengths past the table or the cache, `q_starts` out of order,
    more new tokens than `max_q_len`, two writers of one slot, and a `layer` that is not in the
    cache. Each call then waits for the host, so this is for debugging.

    Where the values are concrete, the error is a `ValueError`. Otherwise it arrives with the
    result, as a `jax.errors.JaxRuntimeError` with the same message.
    """
    with _enabled(checks.flag("enabled", enabled)):
        yield


def is_checked() -> bool:
    return _enabled.value


def check_batch(
    batch: Batch,
    pages: Pages,
    *,
    tokens: int,
    max_q_len: int,
    layers: int = 1,
    reads_from: jax.Array | None = None,
    writes: bool = False,
) -> Batch:
    """`batch`, once it has passed. `reads_from` is each sequence's first key, if it is dense."""
    if not _enabled.value:
        return batch
    pool, page_size = pages.k.shape[0] // layers, pages.k.shape[2]
    sizes: Any = {"tokens": tokens, "max_q_len": max_q_len, "pool": pool, "page_size": page_size}
    arrays = batch.kv_lens, batch.q_starts, pages.table, pages.rows, reads_from
    passed = _on_host(functools.partial(_check_batch, **sizes, writes=writes), *arrays)
    return batch._replace(kv_lens=jnp.where(passed, batch.kv_lens, 0))


def check_starts(name: str, starts: jax.Array, tokens: int, max_q_len: int) -> jax.Array:
    """`starts`, once it has passed."""
    check = functools.partial(checks.starts, name, tokens=tokens, max_q_len=max_q_len)
    return jnp.where(_on_host(check, starts), starts, 0) if _enabled.value else starts


def require(condition: jax.Array, message: str, batch: Batch) -> Batch:
    """`batch`, once `condition` is found true. Call it only in the checked mode."""

    def check(condition: np.ndarray) -> None:
        if not condition:
            raise ValueError(message)

    return batch._replace(kv_lens=jnp.where(_on_host(check, condition), batch.kv_lens, 0))


def _on_host(check: Callable[..., None], *arrays: Any) -> Any:
    """True. Whatever uses it waits for the check, so a call that fails has written nothing."""

    def run(*arrays: Any) -> np.ndarray:
        check(*jax.tree.map(lambda x: np.asarray(x, np.int64), arrays))
        return np.array(True)

    if checks.known(*arrays):
        return run(*arrays)
    return jax.pure_callback(run, jax.ShapeDtypeStruct((), bool), *arrays)


def _check_batch(
    kv_lens: np.ndarray,
    q_starts: np.ndarray,
    table: np.ndarray,
    rows: np.ndarray,
    reads_from: np.ndarray | None,
    *,
    tokens: int,
    max_q_len: int,
    pool: int,
    page_size: int,
    writes: bool,
) -> None:
    checks.lengths(kv_lens, limit=table.shape[1] * page_size)
    checks.starts("q_starts", q_starts, tokens=tokens, max_q_len=max_q_len)
    counts = np.diff(q_starts)
    slots: dict[int, int] = {}
    for seq in np.flatnonzero(counts).tolist():
        stop, ids = kv_lens[seq], table[rows[seq]]
        new = np.arange(max(stop - counts[seq], 0) if writes else stop, stop)
        first = new[:1].min(initial=stop if reads_from is None else reads_from[seq])
        columns = np.arange(first // page_size, (stop - 1) // page_size + 1)[: max(stop - first, 0)]
        if (bad := columns[(ids[columns] < 0) | (ids[columns] >= pool)]).size:
            raise ValueError(
                f"page_table[{seq}, {bad[0]}] is {ids[bad[0]]}, which is in use and is "
                f"not among the {pool} pages. Give the sequence a page there, or lower its length."
            )
        for slot in (ids[new // page_size] * page_size + new % page_size).tolist():
            if slot in slots:
                raise ValueError(
                    f"Sequences {slots[slot]} and {seq} both write slot {slot % page_size} of page "
                    f"{slot // page_size}. Copy a shared page before writing to it."
                )
            slots[slot] = seq
