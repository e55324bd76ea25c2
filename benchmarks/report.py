"""Markdown tables, and the chart."""

import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

OURS = "mstrain"
EAGER = "PyTorch"
COMPILED = "torch.compile"


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
    return "" if value is None else str(value)


def print_table(title: str, rows: Mapping[str, Mapping[str, Any]], averaged: Sequence[str] = ()) -> None:
    """Print rows by name. The columns `averaged` get their geometric mean in a last row."""
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    means = {column: statistics.geometric_mean(row[column] for row in rows.values()) for column in averaged}
    lines = [["", *columns], ["---", *["---:"] * len(columns)]]
    for name, row in {**rows, **({"geometric mean": means} if means else {})}.items():
        lines.append([name, *(_cell(row.get(column)) for column in columns)])
    widths = [max(map(len, column)) for column in zip(*lines)]
    print(f"\n{title}\n")
    for line in lines:
        print("| " + " | ".join(cell.rjust(width) for cell, width in zip(line, widths)) + " |", flush=True)


def draw_chart(times: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """Draw each runner's steps per second, relative to eager PyTorch's."""
    from matplotlib.figure import Figure

    runners = list(next(iter(times.values())))
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.85 / len(runners)
    for index, runner in enumerate(runners):
        places = [number + (index - (len(runners) - 1) / 2) * width for number in range(len(times))]
        bars = axes.bar(places, [row[EAGER] / row[runner] for row in times.values()], width, label=runner)
        if runner == OURS:
            axes.bar_label(bars, fmt="%.1f")
    axes.set_xticks(range(len(times)), list(times))
    axes.set_ylabel("Training speed (eager PyTorch = 1)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(runners), frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)
