"""Which ptxas assembles the kernels, and the warning about those that miscompile."""

import os
import warnings

import jax
import pytest

from jaxattn.testing import GPUS, conformance, timing
from jaxattn.testing._topology import target_devices
from pallas_kernels import assume_arch, ptxas
from tests.support import case, fake_ptxas, fresh_trace, needs_compiler

pytestmark = pytest.mark.skipif(os.name != "posix", reason="the stand-ins are shell scripts")


@pytest.fixture
def on_path(tmp_path, monkeypatch):
    def install(*versions):
        paths = [fake_ptxas(tmp_path / version, version) for version in versions]
        monkeypatch.setenv("PATH", os.pathsep.join(str(path.parent) for path in paths))
        return paths

    ptxas.warn_if_it_miscompiles.cache_clear()
    yield install
    ptxas.warn_if_it_miscompiles.cache_clear()


def test_path_comes_before_cuda_home_and_what_xla_rejects_is_passed_over(
    on_path, tmp_path, monkeypatch
):
    home = fake_ptxas(tmp_path / "home/bin", "13.1.2")
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))
    *_, usable = on_path("11.2.152", "12.3.103", "nonsense", "12.6.85")
    assert ptxas.in_use() == (usable, (12, 6, 85))
    usable.unlink()
    assert ptxas.in_use().path == home


@pytest.mark.parametrize(
    ("version", "bad"),
    [
        ("12.6.85", 0),
        ("12.8.61", 1),
        ("12.8.93", 1),
        ("12.9.41", 1),
        ("12.9.86", 0),
        ("13.0.88", 0),
    ],
)
def test_one_that_miscompiles_is_named_once(on_path, version, bad):
    [path] = on_path(version)
    with warnings.catch_warnings(record=True, action="always") as caught:
        ptxas.warn_if_it_miscompiles()
        ptxas.warn_if_it_miscompiles()
    assert [f"{path}, version {version}" in str(each.message) for each in caught] == [True] * bad
    described = f"{version}, from a CUDA toolkit{', which can miscompile attention' * bad}"
    assert timing._describe_ptxas() == described


@needs_compiler
def test_a_kernel_for_a_card_warns_and_an_interpreted_one_does_not(on_path):
    def trace():
        with fresh_trace(object()):
            one = case("given-scale")
            jax.eval_shape(
                conformance.call(one, backend="mosaic"), *conformance.inputs(one, "float16")
            )

    on_path("12.8.93")
    wheel = ptxas.from_wheels("bin/ptxas")[0].parent
    with jax.default_device(target_devices(GPUS["h100"], 1)[0]):
        with assume_arch("sm_90a"):
            trace()
        with pytest.warns(RuntimeWarning, match=f"Put {wheel} first on PATH"):
            trace()
