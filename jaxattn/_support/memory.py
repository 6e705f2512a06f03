"""Refuses an allocation that could never fit, before it is tried."""

import contextlib
import os
import pathlib
import sys
from typing import Any

_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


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


def _host_bytes() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    limits += [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # With no limit, it may read "max".
            limits.append(int(pathlib.Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)
