"""Copies arrays to the host through pinned memory, so that one can ask whether they have arrived.

`copy_to_host_async` does not allow that: `is_ready` then speaks of the array on the device, and
reading it waits for the copy. The other way needs no help, since XLA stages each NumPy array that
it sends to a GPU in pinned memory.
"""

from typing import TypeVar

import jax

T = TypeVar("T")


def start_copy(arrays: T) -> T:
    """Each shard goes to its own device's pinned memory."""
    return jax.device_put(arrays, jax.tree.map(_pinned, arrays))


def have_arrived(copies: object) -> bool:
    return all(copy.is_ready() for copy in jax.tree.leaves(copies))


def _pinned(array: jax.Array) -> jax.sharding.Sharding:
    return array.sharding.with_memory_kind("pinned_host")
