"""Turns a sweep's rows into the kernels' `tuning.json`."""

import json
import pathlib
import re
from typing import Any

from bench.results import Results, groups, write_atomically

STORED = pathlib.Path(__file__).parent.parent / "pallas_kernels" / "tuning.json"
_NOISE = 1.01  # A candidate must beat the stored parameters by this factor.


def stored() -> dict[str, Any]:
    return json.loads(STORED.read_text())


def winners(results: Results) -> list[dict[str, Any]]:
    """The `sweep` entry of each sweep's fastest row. Only rows timed on a GPU count."""
    sweeps = (
        [row for row in rows if "sweep" in row and row["on_gpu"]]
        for rows in groups(results).values()
    )
    return [max(rows, key=_merit)["sweep"] for rows in sweeps if rows]


def write(found: list[dict[str, Any]], path: pathlib.Path) -> None:
    """Writes the stored tunings, with the entries that were swept replaced."""
    table = stored()
    for winner in found:
        table[winner["arch"]][winner["phase"]][str(winner["head_dim"])] = winner["tuning"]
    text = json.dumps(table, indent=2)
    text = re.sub(r"\{[^{}]*\}", lambda entry: json.dumps(json.loads(entry[0])), text)
    write_atomically(path, text + "\n")


def _merit(row: dict[str, Any]) -> float:
    return row["value"] * (_NOISE if row["sweep"]["stored"] else 1)
