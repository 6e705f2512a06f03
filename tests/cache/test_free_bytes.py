import sys
import types

import jax
import pytest

import jaxattn as ja
from jaxattn._support import memory


def card(stats):
    return types.SimpleNamespace(platform="gpu", memory_stats=lambda: stats)


def test_an_accelerator_has_what_its_allocator_has_left():
    assert ja.free_bytes(card({"bytes_limit": 1000, "bytes_in_use": 300})) == 700
    with pytest.raises(ValueError, match="reports no limit"):
        ja.free_bytes(card(None))
    with pytest.raises(TypeError, match="local_devices"):
        ja.free_bytes(0)


def test_the_default_device_has_some():
    assert type(free := ja.free_bytes()) is int and free > 0


@pytest.mark.skipif(sys.platform != "linux", reason="it has no cgroups")
@pytest.mark.parametrize(("limit", "free"), [("max", 5000), ("9000", 5000), ("4000", 1200)])
def test_a_cpu_has_the_ram_that_its_container_can_still_take(tmp_path, monkeypatch, limit, free):
    files = {"max": limit, "current": "3000", "stat": "active_file 900\ninactive_file 200"}
    for name, content in files.items():
        (tmp_path / f"memory.{name}").write_text(content + "\n")
    monkeypatch.setattr(memory, "_CGROUP", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: types.SimpleNamespace(available=5000))
    assert ja.free_bytes(jax.devices("cpu")[0]) == free
