"""Reads a config from a file or from text. Nothing but plain values is ever built from either."""

import json
import os
import re
import warnings
from collections.abc import Mapping
from typing import Any

from jaxattn._support.text import to_text
from jaxattn.sparse._config import SECTION, Config, from_dict
from jaxattn.sparse._unread import SECTIONS

_MOST_BYTES = 2**20
_MOST_NODES = 10_000  # After aliases, which can make a small file endless.
_QUOTING = """A shell needs quotes around all of it: '{"algorithm": "rocket"}'. Or use a file."""
_NUMBER = re.compile(r"[-+]?((0|[1-9][0-9_]*)(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_SUSPECTS = {
    r"^ *\t": "Indent with spaces, not tabs.",
    r"^[ \t]*/[/*]": "Begin comments with #.",
    r"^```": "Remove the ``` lines.",
    "[\xa0\u3000]": "Retype the spaces that are not plain ones.",
    "[\u2018\u2019\u201c\u201d]": "Retype the curly quotes.",
}
_TAG = "tag:yaml.org,2002:"


def load(
    file_or_json: str | os.PathLike[str], *, checkpoint: Mapping[str, Any] | None = None
) -> Config:
    """The config in a YAML or JSON file, or in JSON text, as `from_dict` reads it.

    Whatever is wrong with it is a `ValueError`, a missing file included.
    """
    if not isinstance(file_or_json, str | os.PathLike):
        raise TypeError(
            f"file_or_json must be a path or JSON text, got {type(file_or_json).__name__}. For a "
            "dict, use ja.sparse.from_dict."
        )
    source = os.fspath(file_or_json)
    inline = bool(re.match(r"""[\s'"\ufeff]*\{""", source)) and not os.path.exists(source)
    text = ""
    try:
        text = source.lstrip("\ufeff") if inline else _read(source)
        options = _parse(text, hint=_QUOTING if inline else "")
        if not isinstance(options, dict):
            raise ValueError(
                _QUOTING if inline else "It must hold fields, such as `algorithm: rocket`."
            )
        return from_dict(options, checkpoint=checkpoint)
    except (ValueError, RecursionError) as error:
        why = error if isinstance(error, ValueError) else "It nests too deep, or contains itself."
        parts = [f"{'Sparse config' if inline else source[:200]}:", str(why).strip()]
        if "is not valid" in str(why):
            parts += [fix for odd, fix in _SUSPECTS.items() if re.search(odd, text, re.MULTILINE)]
        raise ValueError(" ".join(parts)) from None


def _read(path: str) -> str:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            data = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise ValueError(
            f"{error.strerror}. Give a YAML or JSON file, or JSON text. {_QUOTING}"
        ) from None
    if len(data) > _MOST_BYTES:
        raise ValueError("It is over 1 MiB, which is too large for an options file.")
    # Every name and value is ASCII, so a comment in a legacy code page does no harm.
    return to_text(data, path, "replace").lstrip("\ufeff").rstrip("\x1a")


def _parse(text: str, hint: str) -> object:
    if not text.lstrip().startswith("{"):
        return _yaml(text)
    try:
        return json.loads(text, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        invalid = ValueError(f"It is not valid JSON: {error}. {hint}")
    # Trailing commas, single quotes and quotes that a shell took away leave valid YAML.
    try:
        options = _yaml(text.replace("\t", " "))
    except ValueError:
        raise invalid from None
    section = options.get(SECTION) if isinstance(options, dict) else None
    if not all(key.isidentifier() for x in (options, section) if isinstance(x, dict) for key in x):
        raise invalid
    return options


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    result: dict[str, Any] = {}
    for key, value in pairs:
        if key in result:
            raise ValueError(f"{key!r} is given twice. Keep one.")
        result[key] = value
    return result


def _yaml(text: str) -> dict[str, object] | None:
    try:
        import yaml
    except ImportError:
        raise ImportError(
            "This config is not JSON, and YAML needs PyYAML: pip install '.[yaml]' in a clone."
        ) from None
    try:
        documents = [n for n in yaml.compose_all(text, yaml.SafeLoader) if n.value != ""]
    except yaml.YAMLError as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", None)
        where = f" on line {mark.line + 1}" if mark else ""
        problem = problem or str(error).partition("\n")[0]
        raise ValueError(f"It is not valid YAML{where}: {problem}.") from None
    if len(documents) > 1:
        raise ValueError("It has several YAML documents. Keep one.")
    if not documents or not isinstance(documents[0], yaml.MappingNode):
        return None
    reader = _Nodes()
    top = reader.entries(documents[0])
    wanted = {SECTION} if SECTION in top else top if "algorithm" in top else ()
    options = {key: reader.value(node) if key in wanted else None for key, node in top.items()}
    for key in SECTIONS.intersection(top).difference(wanted):
        try:
            options[key] = _Nodes().value(top[key])
        except (ValueError, RecursionError) as error:  # It is read only to warn of it.
            warnings.warn(f"{key} is not applied, and was not understood: {error}", stacklevel=4)
    return options


class _Nodes:
    """Turns YAML nodes into values, up to a limit."""

    def __init__(self) -> None:
        self.seen = 0

    def entries(self, node: Any) -> dict[str, Any]:
        """A mapping's nodes by key, with those that `<<` brings in."""
        self._count(1 + len(node.value))
        if node.id != "mapping" or any(key.id != "scalar" for key, _ in node.value):
            raise ValueError(f"Line {node.start_mark.line + 1} must begin `name: value` pairs.")
        own = _unique([(key.value, value) for key, value in node.value])
        if (merged := own.pop("<<", None)) is not None:
            for other in merged.value if merged.id == "sequence" else [merged]:
                own = self.entries(other) | own
        return own

    def value(self, node: Any) -> object:
        self._count(1)
        kind, text = node.tag.removeprefix(_TAG), node.value
        if kind == "map":
            return {key: self.value(item) for key, item in self.entries(node).items()}
        if kind == "seq" and node.id == "sequence":
            return [self.value(item) for item in text]
        if node.id != "scalar" or kind not in ("str", "int", "float", "bool", "null"):
            raise ValueError(f"Line {node.start_mark.line + 1} has a {kind}. Use a plain value.")
        # PyYAML takes 1e3 for text, 010 for 8 and 1:30 for 90. Only decimals are numbers here.
        if node.style is None and _NUMBER.fullmatch(text):
            return float(text) if set(text) & set(".eE") else int(text)
        if kind == "bool":
            return text.lower() in ("true", "yes", "on")
        return None if kind == "null" else text

    def _count(self, nodes: int) -> None:
        self.seen += nodes
        if self.seen > _MOST_NODES:
            raise ValueError(f"It expands to over {_MOST_NODES} values. Check its aliases.")
