"""The results of a run: `{"machine": {...}, "cases": {"suite/case": outcome}}`."""

import collections
import json
import pathlib
from typing import Any

from bench.case import Row

Results = dict[str, Any]


def write_atomically(path: pathlib.Path, text: str) -> None:
    partial = path.with_name(path.name + ".partial")
    partial.write_text(text)
    partial.replace(path)


def save(results: Results, path: pathlib.Path) -> None:
    """Also gives a `percent` to each row whose `percent_of` names a group: of that group's best."""
    by_name = groups(results)
    for rows in by_name.values():
        for row in rows:
            if others := by_name.get(row.get("percent_of", "")):
                row["percent"] = 100 * row["value"] / max(other["value"] for other in others)
    write_atomically(path, json.dumps(results, indent=1) + "\n")


def groups(results: Results, suite: str | None = None) -> dict[str, list[Row]]:
    found = collections.defaultdict(list)
    for name, outcome in results["cases"].items():
        if suite in (None, name.partition("/")[0]):
            for row in outcome.get("rows", ()):
                found[row["group"]].append(row)
    return dict(found)


def figure(row: Row) -> str:
    """A row's value, with what a reader needs beside it."""
    value = row["value"]
    if isinstance(value, float):
        value = f"{value:.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    parts = [f"{value} {row['unit']}"]
    if "percent" in row:
        parts.append(f"{row['percent']:.1f}% of {row['percent_of']}")
    return "; ".join([*parts, row["note"]] if row.get("note") else parts)


def summary(results: Results) -> str:
    lines = []
    for group, rows in groups(results).items():
        width = max(len(row["name"]) for row in rows)
        lines += ["", group, *(f"  {row['name']:{width}}  {figure(row)}" for row in rows)]
    by_reason = collections.defaultdict(list)
    for name, outcome in results["cases"].items():
        if outcome["status"] != "ok":
            by_reason[outcome["status"], " ".join(outcome["reason"].split())[:300]].append(name)
    for (status, reason), names in sorted(by_reason.items(), reverse=True):
        more = f"; and {len(names) - 5} more" if len(names) > 5 else ""
        lines += ["", f"{status.capitalize()}: {reason}", f"  {'; '.join(names[:5])}{more}"]
    count = collections.Counter(outcome["status"] for outcome in results["cases"].values())
    total = ", ".join(f"{count[status]} {status}" for status in ("ok", "failed", "skipped"))
    return "\n".join([*lines, "", f"{total}, on {results['machine']['device']}."])
