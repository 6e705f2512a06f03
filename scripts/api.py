"""Writes docs/api.md from the docstrings: `python scripts/api.py`.

With `--pin`, it also writes tests/public_api.txt, the signatures that later releases must keep. It
refuses if a program written against the old ones could break.
"""

import argparse
import ast
import importlib
import inspect
import pathlib
import re
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from jaxattn.cli._main import make_parser

ROOT = pathlib.Path(__file__).parent.parent
PINNED = ROOT / "tests/public_api.txt"
MODULES = ["jaxattn", *(f"jaxattn.{name}" for name in ("sparse", "backends", "nn", "models"))]
MODULES += ["jaxattn.engine", "jaxattn.testing", "jaxattn.testing.conformance"]
MODULES += ["jaxattn.testing.conformance.recurrent", "jaxattn.testing.conformance.gradients"]
MODULES += ["pallas_kernels"]

# These serve the library itself, and are not promised to users.
MADE_BY_US = {"AttentionMetadata", "Call", "ExportedPages", "KVCache", "PoolSpec", "Request"}
PLUMBING = {
    "Batch": ("clamped", "shards", "spans"),
    "CacheSpec": ("first_page", "stacks", "state_stacks", "table_width"),
    "LayerSpec": ("planes", "scales"),
    "Pages": ("head_scales",),
    "PoolSpec": ("columns",),
    "PoolStats": ("of",),
    "Problem": ("rule_or_sight",),
    "Recurrence": ("delta", "short"),
    "RecurrentSpec": ("shapes",),
    "Sight": ("over", "shifted"),
    "Wanted": ("arrays",),
    "YarnScaling": ("amplitude", "gain"),
    **dict.fromkeys(("Cached", "Causal", "Full", "ImageSpans", "Tree"), ("sight", "visibility")),
}

Parameters = dict[str, tuple[int | None, str | None]]


class Entry(NamedTuple):
    name: str
    signature: str
    doc: str
    member: bool = False
    fields: tuple[str, ...] = ()  # A named tuple's.


def entries(module_name: str) -> Iterator[Entry]:
    module = importlib.import_module(module_name)
    for name in sorted(module.__all__, key=str.lower):
        value = getattr(module, name)
        if inspect.ismodule(value):
            continue
        signature = "" if name in MADE_BY_US else _signature(value)
        fields = getattr(value, "_fields", ())
        yield Entry(name, signature, _doc(value) if callable(value) else "", fields=fields)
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
    lines = []
    for module in MODULES:
        for entry in entries(module):
            lines.append(f"{module}.{entry.name}{entry.signature}")
            if entry.fields:  # Even an optional new field breaks `a, b = value`.
                lines.append(f"{module}.{entry.name} unpacks as {', '.join(entry.fields)}")
            lines += [
                f"{module}.{entry.name}.{name}"
                for name in attributes(entry)
                if not re.search(rf"\b{name}\b", entry.signature)
            ]
    return lines + sorted(_flags(make_parser()))


def attributes(entry: Entry) -> list[str]:
    """Those that a class's docstring lists."""
    section = re.search(r"^Attributes:\n((?: +.*\n?)+)", entry.doc, re.MULTILINE)
    listed = re.findall(r"^    (\w[\w, ]*):", section[1] if section else "", re.MULTILINE)
    return [name for names in listed for name in names.split(", ")]


def breaks(old: list[str], new: list[str]) -> list[str]:
    """The `old` signatures that allow a use which the `new` ones do not."""
    now = dict(map(_parameters, new))
    classes = {name.rpartition(".")[2]: parameters for name, parameters in now.items()}

    def keeps_default(before: str | None, after: str | None) -> bool:
        """An object, as in `sampling=Sampling(n=1)`, may gain fields at its class's defaults."""
        if before is None or before == after:
            return True
        cls = before.partition("(")[0]
        if after is None or cls not in classes or not after.startswith(f"{cls}("):
            return False
        had, has = (_defaults(_parameters(each)[1]) for each in (before, after))
        usual = _defaults(classes[cls])
        return had.items() <= has.items() and all(
            usual.get(key) in (has[key], "factory_") for key in has.keys() - had.keys()
        )

    def is_kept(line: str) -> bool:
        name, before = _parameters(line)
        if (after := now.get(name)) is None:
            return False
        added = (each for key, each in after.items() if key not in before)
        return all(default is not None for _, default in added) and all(
            key in after
            and place in (None, after[key][0])
            and keeps_default(default, after[key][1])
            for key, (place, default) in before.items()
        )

    return [line for line in old if not is_kept(line)]


def _defaults(parameters: Parameters) -> dict[str, str | None]:
    return {key: default for key, (_, default) in parameters.items()}


def _parameters(line: str) -> tuple[str, Parameters]:
    """A pinned name, and each parameter's position (unless it is keyword-only) and default."""
    name, _, rest = re.sub(r"<(\w+)>", r"\1_", line).partition("(")
    args: Any = ast.parse(f"def f({rest or ')'}: ...").body[0].args  # type: ignore[attr-defined]
    defaults = [None] * (len(args.args) - len(args.defaults)) + args.defaults + args.kw_defaults
    found = {
        arg.arg: (index if index < len(args.args) else None, default and ast.unparse(default))
        for index, (arg, default) in enumerate(
            zip(args.args + args.kwonlyargs, defaults, strict=True)
        )
    }
    rests = {"*": args.vararg, "**": args.kwarg}
    return name, found | {stars: (None, "") for stars, arg in rests.items() if arg}


def _flags(parser: argparse.ArgumentParser) -> Iterator[str]:
    for action in parser._actions:
        yield from (f"{parser.prog} {flag}" for flag in action.option_strings)
        for subcommand in action.choices.values() if isinstance(action.choices, dict) else ():
            yield from _flags(subcommand) if isinstance(subcommand, argparse.ArgumentParser) else ()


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
        if broken := breaks(PINNED.read_text().splitlines(), signatures()):
            sys.exit("Keep these working:\n" + "\n".join(broken))
        PINNED.write_text("\n".join(signatures()) + "\n")
