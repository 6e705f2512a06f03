"""Splits the text of a PTX kernel into statements.

Inline assembly reuses the names of labels and registers, so each name belongs to a pair of braces.
"""

import dataclasses
import itertools
import re
from typing import NamedTuple

_TOKEN = re.compile(
    r"\s*(?:(?P<brace>[{}])|\.loc\s+(?P<file>\d+) (?P<line>\d+).*|(?P<label>[$\w]+):(?!:)"
    r"|(?P<statement>[^;]*);)"
)


class Statement(NamedTuple):
    text: str
    scopes: tuple[int, ...]  # Outermost first.
    file: str  # Of the Python source.
    line: int

    def __str__(self):
        return f"{self.file.rpartition('/')[2]}:{self.line} `{self.text[:90]}`"


@dataclasses.dataclass
class Entry:
    params: list[str]
    statements: list[Statement] = dataclasses.field(default_factory=list)
    labels: dict[tuple[int, str], int] = dataclasses.field(default_factory=dict)
    """By scope and name, the index of the statement that follows."""
    registers: dict[tuple[int, str], str] = dataclasses.field(default_factory=dict)
    """By scope and name, the type."""
    tables: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    """By name, the labels among which a `brx` chooses."""


def parse(text):
    files = dict(re.findall(r'\.file\s+(\d+) "(.*?)"', text))
    text = re.sub(r"//.*", "", text)
    head = re.search(r"\.entry \w+\((.*?)\)[^{]*\{", text, re.DOTALL)
    entry = Entry(re.findall(r"\w+_param_\d+", head[1]))
    scopes, fresh, source, at = [0], itertools.count(1), ("", 0), head.end()
    while scopes:
        token = _TOKEN.match(text, at)
        at, statement = token.end(), " ".join((token["statement"] or "").split())
        if token["brace"] == "{":
            scopes.append(next(fresh))
        elif token["brace"]:
            scopes.pop()
        elif token["file"]:
            source = files.get(token["file"], ""), int(token["line"])
        elif token["label"]:
            entry.labels[scopes[-1], token["label"]] = len(entry.statements)
        elif statement.startswith(".branchtargets"):
            (_, name), _ = entry.labels.popitem()
            entry.tables[name] = split(statement.removeprefix(".branchtargets"))
        elif declared := re.match(r"\.reg \.(\w+) (.*)", statement):
            entry.registers |= {(scopes[-1], name): declared[1] for name in _names(declared[2])}
        elif statement and not statement.startswith((".pragma", ".shared")):
            entry.statements.append(Statement(statement, tuple(scopes), *source))
    return entry


def split(text):
    """At the commas outside brackets."""
    parts, depth, start = [], 0, 0
    for i, character in enumerate(text):
        depth += (character in "{[(") - (character in "}])")
        if character == "," and not depth:
            parts.append(text[start:i].strip())
            start = i + 1
    return [*parts, text[start:].strip()] if text.strip() else []


def vector(word):
    """The parts of `{a, b}`, or a lone operand."""
    return split(word[1:-1]) if word[0] == "{" else [word]


def _names(declaration):
    """`%r<3>` declares `%r0`, `%r1` and `%r2`."""
    for name in split(declaration):
        many = re.fullmatch(r"(.*)<(\d+)>", name)
        yield from (f"{many[1]}{i}" for i in range(int(many[2]))) if many else [name]
