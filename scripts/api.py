"""Writes docs/api.md from the docstrings: `python scripts/api.py`.

With `--pin`, it also writes tests/public_api.txt, the signatures that later releases must keep.
"""

import argparse
import importlib
import inspect
import pathlib
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

ROOT = pathlib.Path(__file__).parent.parent
MODULES = ["jaxattn", *(f"jaxattn.{name}" for name in ("sparse", "backends", "nn", "models"))]
MODULES += ["jaxattn.engine", "jaxattn.testing", "jaxattn.testing.conformance", "pallas_kernels"]

# These serve the library itself, and are not promised to users.
MADE_BY_US = {"AttentionMetadata", "Call", "KVCache", "PoolSpec", "Request"}
PLUMBING = {
    "Batch": ("clamped", "spans"),
    "CacheSpec": ("first_page", "stacks", "table_width"),
    "LayerSpec": ("planes", "scales"),
    "Pages": ("head_scales",),
    "PoolSpec": ("columns",),
    "PoolStats": ("of",),
    "Problem": ("sight",),
    "Sight": ("over",),
    "YarnScaling": ("amplitude", "gain"),
}


class Entry(NamedTuple):
    name: str
    signature: str
    doc: str
    member: bool = False


def entries(module_name: str) -> Iterator[Entry]:
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__, key=str.lower):
        value = getattr(module, name)
        if inspect.ismodule(value):
            continue
        signature = "" if name in MADE_BY_US else _signature(value)
        yield Entry(name, signature, _doc(value) if callable(value) else "")
        for own, member in _members(value) if inspect.isclass(value) else ():
            yield Entry(f"{name}.{own}", _signature(member), _doc(member), member=True)


def reference() -> str:
    lines = ["# API reference", "", "Generated from the docstrings by `python scripts/api.py`."]
    lines += ["What this page names is public. Anything else may change."]
    for module in MODULES:
        lines += ["", f"## `{module}`"]
        for entry in entries(module):
            lines += ["", f"{'####' if entry.member else '###'} `{entry.name}`"]
            text = f"{entry.name}{entry.signature}\n\n" * bool(entry.signature) + entry.doc
            lines += ["", "```text", text.strip(), "```"] if text else []
    return "\n".join(lines) + "\n"


def signatures() -> list[str]:
    lines = [f"{m}.{entry.name}{entry.signature}" for m in MODULES for entry in entries(m)]
    return lines + sorted(_flags())


def _flags() -> Iterator[str]:
    from jaxattn.cli._main import _SUBCOMMANDS

    subparsers = argparse.ArgumentParser().add_subparsers()
    for subcommand in _SUBCOMMANDS:
        subcommand.register(subparsers)
    for name, parser in subparsers.choices.items():
        for action in parser._actions:
            yield from (f"jaxattn {name} {flag}" for flag in action.option_strings)


def _members(cls: type) -> Iterator[tuple[str, Any]]:
    """The methods and properties that this project defines."""
    for name, member in inspect.getmembers_static(cls):
        member = getattr(member, "__func__", member)
        function = getattr(member, "fget", None) or getattr(member, "func", member)
        ours = getattr(function, "__module__", "") or ""
        public = not name.startswith("_") or name == "__call__"
        public &= name not in PLUMBING.get(cls.__name__, ())
        if public and inspect.isfunction(function) and ours.startswith(("jaxattn", "pallas_k")):
            yield name, member


class _Shown(str):
    __repr__ = str.__str__


def _signature(value: Any) -> str:
    """Without annotations, which differ between versions of Python and JAX."""
    if inspect.isclass(value) and issubclass(value, BaseException):
        return ""
    if inspect.isclass(value) and not issubclass(value, tuple):
        value = value.__init__ if inspect.isfunction(value.__init__) else lambda: None
    if not callable(value):
        return ""

    def shown(default: Any) -> Any:
        name = getattr(default, "__name__", None)
        return default if default is inspect.Parameter.empty else _Shown(name or repr(default))

    parameters = [
        each.replace(annotation=each.empty, default=shown(each.default))
        for each in inspect.signature(value).parameters.values()
        if each.name not in ("self", "cls")
    ]
    return str(inspect.Signature(parameters))


def _doc(value: Any) -> str:
    doc = inspect.cleandoc(value.__doc__ or "")
    return "" if doc.startswith(f"{getattr(value, '__name__', '')}(") else doc  # A made-up one.


if __name__ == "__main__":
    (ROOT / "docs/api.md").write_text(reference())
    if sys.argv[1:] == ["--pin"]:
        (ROOT / "tests/public_api.txt").write_text("\n".join(signatures()) + "\n")
