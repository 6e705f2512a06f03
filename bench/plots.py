"""Draws one image for each suite, with a bar chart for each group of rows."""

import importlib
import pathlib

from bench import results as _results


def draw(results: _results.Results, folder: pathlib.Path) -> None:
    try:
        figures = importlib.import_module("matplotlib.figure")
    except ImportError:
        print("No plots, as matplotlib is missing. Install it, and draw them with --load.")
        return
    machine = results["machine"]
    for suite in dict.fromkeys(name.partition("/")[0] for name in results["cases"]):
        charts: dict[tuple[str, str], list[dict]] = {}
        for group, rows in _results.groups(results, suite).items():
            for row in rows:
                if isinstance(row["value"], int | float):
                    charts.setdefault((group, row["unit"]), []).append(row)
        if not charts:
            continue
        heights = [0.22 * len(rows) + 0.7 for rows in charts.values()]
        figure = figures.Figure(figsize=(13, sum(heights) + 0.5))
        title = f"{suite}: {machine['device']}, {machine['cpu']}, {machine['date']}"
        top = sum(heights)
        figure.suptitle(title, x=0.62, y=1 - 0.1 / (top + 0.5))
        for ((group, unit), rows), height in zip(charts.items(), heights, strict=True):
            top -= height
            bottom, tall = (x / figure.get_figheight() for x in (top + 0.35, height - 0.7))
            axes = figure.add_axes((0.36, bottom, 0.62, tall))
            bars = axes.barh(range(len(rows)), [row["value"] for row in rows])
            axes.bar_label(bars, [_results.figure(row) for row in rows], padding=3, fontsize=7)
            axes.set_yticks(range(len(rows)), [row["name"] for row in rows], fontsize=8)
            axes.set_ylim(len(rows) - 0.5, -0.5)
            axes.set_title(f"{group} ({unit})", loc="left", fontsize=9)
            axes.tick_params(axis="x", labelsize=7)
            axes.margins(x=0.9)
        figure.savefig(folder / f"{suite}.png", dpi=90, bbox_inches="tight")
