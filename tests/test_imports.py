"""Every module imports first in a fresh process, and every import path in the source exists."""

import ast
import importlib
import pathlib
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parent.parent
PACKAGES = "jaxattn", "pallas_kernels"
FILES = sorted(path for package in PACKAGES for path in (ROOT / package).rglob("*.py"))
MODULES = [
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")
    for path in FILES
]

# Each module gets its own process, forked before any of its siblings has been imported. One that
# its package imports anyway has no other way to come first.
IMPORT_EACH = """
import importlib, os, sys, traceback, warnings
import chex, flax.nnx, jax
warnings.simplefilter("ignore", DeprecationWarning)  # Forking: no thread has started yet.
sys.dont_write_bytecode, sys.pycache_prefix = False, sys.argv[1]  # So each file compiles once.
sys.path.append(sys.argv[1])

def import_children(package):
    for name in (name for name in sys.argv[2:] if name.rpartition(".")[0] == package):
        if name in sys.modules:
            print(name, flush=True)
            import_children(name)
        elif not os.fork():
            try:
                importlib.import_module(name)
                assert not jax._src.xla_bridge.backends_are_initialized(), "it starts a device"
                print(name, flush=True)
                import_children(name)
            except BaseException:
                traceback.print_exc()
            os._exit(0)
        else:
            os.wait()

import_children("")
"""


def python(code, *args):
    command = [sys.executable, "-c", code, *args]
    return subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False)


@pytest.mark.exhaustive
def test_every_module_imports_first_and_starts_no_device(tmp_path):
    done = python(IMPORT_EACH, str(tmp_path), "jaxattn.no_such_module", *MODULES)
    assert sorted(done.stdout.split()) == sorted(MODULES), done.stderr


def test_a_cycle_and_a_started_device_are_noticed(tmp_path):
    sources = {
        "first": "ONE = 1\nfrom faulty.second import TWO",
        "second": "from faulty.first import ONE\nTWO = 2",  # It imports only after `first`.
        "device": "import jax\njax.devices()",
    }
    (tmp_path / "faulty").mkdir()
    for name, source in sources.items():
        (tmp_path / "faulty" / f"{name}.py").write_text(source)
    done = python(IMPORT_EACH, str(tmp_path), "faulty", *(f"faulty.{name}" for name in sources))
    assert done.stdout.split() == ["faulty", "faulty.first"]
    assert "circular import" in done.stderr and "it starts a device" in done.stderr


def test_importing_jaxattn_loads_nothing_heavy():
    heavy = "{'flax', 'transformers', 'torch', 'jax.experimental.pallas'}"
    done = python(f"import sys, jaxattn; print({heavy} & sys.modules.keys())")
    assert done.stdout == "set()\n", done.stderr


def stale_imports(source):
    """Imports of this project that do not resolve, those inside functions included."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            wanted = [(alias.name, None) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            wanted = [(node.module or "", alias.name) for alias in node.names]
        else:
            continue
        for module, name in wanted:
            if module.partition(".")[0] in PACKAGES and f"{module}.{name}" not in MODULES:
                found = module in MODULES
                if not found or (name and not hasattr(importlib.import_module(module), name)):
                    yield module, name


def test_no_import_path_is_stale():
    files = [*FILES, *(ROOT / "bench").rglob("*.py")]
    assert {path: stale for path in files if (stale := [*stale_imports(path.read_text())])} == {}


@pytest.mark.parametrize("line", ["import jaxattn.gone", "from jaxattn.cache import Gone"])
def test_a_stale_path_is_noticed(line):
    assert len([*stale_imports(f"def later():\n    {line}")]) == 1
