import jax
import numpy as np
import pytest

import jaxattn as ja

pytestmark = pytest.mark.strict


def append(table, kv_lens, q_starts, tokens, transform=jax.jit):
    """Pages of 4 slots that hold token numbers, counted from 1, and 0 where nothing is written."""
    k = np.arange(1, tokens + 1, dtype=np.float32).reshape(-1, 1, 1) * np.ones((1, 2, 3), "f4")
    pages = np.zeros((3, 2, 4, 3), np.float32)
    arrays = k, -k[..., :2], pages, pages[..., :2], *map(np.int32, (table, kv_lens, q_starts))
    k_pages, v_pages = map(np.asarray, transform(ja.append_pages)(*arrays))
    assert (k_pages == k_pages[:, :1, :, :1]).all() and (v_pages == -k_pages[..., :2]).all()
    return k_pages[:, 0, :, 0].tolist()


@pytest.mark.parametrize("transform", [jax.jit, lambda fn: fn], ids=["jit", "eager"])
def test_tokens_land_at_their_last_positions(transform):
    got = append([[2, 0], [9, 9], [1, -7]], [6, 3, 2], [0, 3, 3, 4], 4, transform)
    assert got == [[2, 3, 0, 0], [0, 4, 0, 0], [0, 0, 0, 1]]


def test_padding_writes_nothing():
    assert append([[2, 0]], [1], [2, 3], 6) == [[0] * 4, [0] * 4, [3, 0, 0, 0]]


@pytest.mark.parametrize("page", [-1, -3, 3, 2**31 - 1, -(2**31)])
def test_a_page_outside_the_pool_writes_nothing(page):
    assert append([[page, 1]], [5], [0, 2], 2) == [[0] * 4, [2, 0, 0, 0], [0] * 4]


def test_positions_outside_the_table_write_nothing():
    assert append([[0], [1]], [1, 5], [0, 3, 5], 5) == [[3, 0, 0, 0], [0, 0, 0, 4], [0] * 4]
