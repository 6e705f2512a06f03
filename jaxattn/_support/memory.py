"""How much memory there is, and the refusal of an allocation that could never fit."""

import contextlib
import os
import pathlib
import sys
from collections.abc import Iterator
from typing import Any

import jax
import psutil  # type: ignore[import-untyped]
from jax.extend.backend import get_default_device

_CGROUP = pathlib.Path("/sys/fs/cgroup")
# For each version of cgroups: the limit's file, the usage's, and the entry for idle page cache.
_CONTAINERS = (
    ("memory.max", "memory.current", "inactive_file"),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "total_inactive_file"),
)


def free_bytes(device: jax.Device | None = None) -> int:
    """How much more JAX can allocate on `device`, or on the default one. On a CPU, available RAM.

    On an accelerator it counts within JAX's own share of the memory. A step's temporaries need
    some of it too.
    """
    device = get_default_device() if device is None else device
    if not hasattr(device, "memory_stats"):
        raise TypeError(f"device must be one of jax.local_devices(), got {device!r}.")
    if device.platform == "cpu":
        return max(min(_host_room()), 0)
    stats = device.memory_stats() or {}
    if not stats.get("bytes_limit"):
        raise ValueError(
            f"The allocator of {device} reports no limit. Unset XLA_PYTHON_CLIENT_ALLOCATOR, or "
            "choose the cache's size yourself."
        )
    return max(stats["bytes_limit"] - stats["bytes_in_use"], 0)


def check_fits(what: str, nbytes: int, fix: str, device: Any = None) -> None:
    """Raises `ValueError` if that is more than all of `device`'s memory, or else the host's."""
    if device is None or device.platform == "cpu":
        limit, holder = _host_bytes(), "this process may have"
    else:
        limit, holder = (device.memory_stats() or {}).get("bytes_limit"), "its device has"
    if limit and nbytes > limit:
        raise ValueError(
            f"{what} would take {nbytes / 2**30:.1f} GiB, and {holder} {limit / 2**30:.1f}. {fix}"
        )


def _host_room() -> Iterator[int]:
    """What is left of the machine's memory, and under each limit on this process."""
    yield psutil.virtual_memory().available
    if sys.platform != "linux":
        return
    process = psutil.Process()
    used = process.memory_info()
    for kind, taken in (psutil.RLIMIT_AS, used.vms), (psutil.RLIMIT_DATA, used.data):
        if (most := process.rlimit(kind)[0]) > 0:
            yield most - taken
    for limit, usage, idle in _CONTAINERS:
        with contextlib.suppress(OSError, ValueError):  # With no limit, it may read "max".
            room = int((_CGROUP / limit).read_text()) - int((_CGROUP / usage).read_text())
            words = (_CGROUP / limit).with_name("memory.stat").read_text().split()
            yield room + int(words[words.index(idle) + 1])


def _host_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path, *_ in _CONTAINERS:
        with contextlib.suppress(OSError, ValueError):  # With no limit, it may read "max".
            limits.append(int((_CGROUP / path).read_text()))
    return min(limit for limit in limits if limit > 0)
