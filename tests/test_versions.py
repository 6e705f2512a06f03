"""The declared ranges, the constraints, and the line that mismatched packages give."""

import os
import pathlib
import re
import subprocess
import sys
import tomllib

import jax
import pytest
from packaging.requirements import Requirement

from jaxattn._support import versions

ROOT = pathlib.Path(__file__).parent.parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
DECLARED = [
    requirement
    for group in (PROJECT["dependencies"], *PROJECT["optional-dependencies"].values())
    for requirement in map(Requirement, group)
    if not requirement.extras  # Those of JAX go by the range of JAX itself.
]
FIX = rf"\. Run: pip install jax=={versions.TESTED_JAX} jaxlib==\S+ .*flax==\S+$"


def pinned(file, python):
    lines = [line for line in (ROOT / file).read_text().splitlines() if not line.startswith("#")]
    assert all(re.fullmatch(r"[\w.-]+==[\w.]+( ; [^/@]*)?", line) for line in lines)  # No URL.
    linux = {
        "sys_platform": "linux",
        "python_version": python,
        "python_full_version": f"{python}.1",
    }
    pins = (pin for pin in map(Requirement, lines) if not pin.marker or pin.marker.evaluate(linux))
    return {pin.name: str(pin.specifier).removeprefix("==") for pin in pins}


@pytest.mark.parametrize("python", ["3.11", "3.12", "3.13"])
def test_every_dependency_is_bounded_and_pinned_inside_its_bounds(python):
    pins = pinned("constraints.txt", python)
    for each in DECLARED:
        assert {clause.operator for clause in each.specifier} == {">=", "<"}, each
        assert pins[each.name.lower()] in each.specifier, "Run `make constraints`."
    assert pins["jax"] == pins["jaxlib"] == pins["jax-cuda12-plugin"] == pins["jax-cuda12-pjrt"]


def test_the_versions_that_errors_name_are_the_tested_ones():
    pins = pinned("constraints.txt", "{}.{}".format(*sys.version_info))
    assert (pins["jax"], pins["flax"]) == (versions.TESTED_JAX, versions.TESTED_FLAX)
    oldest = pinned("constraints-oldest.txt", "3.11")["jax"]
    assert oldest == ".".join(map(str, versions.OLDEST_JAX))


def pretend_installed(folder, name, version):
    (info := folder / f"{name.replace('-', '_')}-{version}.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {name}\nVersion: {version}\n")


def python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": f"{folder}{os.pathsep}{ROOT}", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_command_gives_one_line_for_a_flax_that_does_not_import(tmp_path):
    (tmp_path / "flax.py").write_text("from jax._src.tree_util import gone")
    done = python(tmp_path, "-m", "jaxattn", "generate", "--model", "any", "hello")
    [line] = done.stderr.splitlines()
    assert re.match(rf"jaxattn: error: Flax \S+ does not import with JAX .*'gone'.*{FIX}", line)
    assert done.returncode == 1


@pytest.mark.parametrize(
    ("stand_in", "problem"),
    [
        ("__version_info__, __version__ = (0, 9, 2), '0.9.2'", "JAX 0.9.2 is too old"),
        ("raise RuntimeError('jaxlib is version 0.1')", r"JAX \S+ does not work with jaxlib"),
    ],
)
def test_jax_is_checked_before_anything_uses_it(tmp_path, stand_in, problem):
    (tmp_path / "jax.py").write_text(stand_in)
    last_line = python(tmp_path, "-c", "import jaxattn").stderr.splitlines()[-1]
    assert re.match(rf"ImportError: {problem}.*{FIX}", last_line)


@pytest.mark.parametrize("platforms", [None, "cuda,cpu", "cpu"])
def test_a_plugin_of_another_version_is_refused_if_jax_would_start_it(
    tmp_path, monkeypatch, platforms
):
    pretend_installed(tmp_path, "jax-cuda13-pjrt", "0.9.2")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(type(jax.config), "values", {"jax_platforms": platforms})
    if platforms == "cpu":
        return versions._check_jax()
    with pytest.raises(
        ImportError, match=rf"pjrt 0\.9\.2 does not work with jaxlib.*{FIX}"
    ) as error:
        versions._check_jax()
    assert f"jax-cuda13-pjrt=={versions.TESTED_JAX}" in str(error.value)


def test_a_nightly_plugin_goes_with_its_jaxlib(monkeypatch):
    found = {"jaxlib": "0.12.3.dev20261201", "jax-cuda12-plugin": "0.12.3.dev20261202+cuda"}
    monkeypatch.setattr(versions, "installed", found.get)
    versions.check_plugins()
    found["jaxlib"] = "0.12.3.1"
    with pytest.raises(ImportError):
        versions.check_plugins()
