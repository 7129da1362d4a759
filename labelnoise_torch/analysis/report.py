"""The rows of a series of checkpoints as a CSV file, a figure, TensorBoard events and a table."""

import csv
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..checkpoints import natural_order
from .measures import MEASURES, Measure

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Row = dict[str, Any]
CSV, FIGURE = "measures.csv", "measures.png"
_EVENTS = ".measures"  # the end of the names of our event files
_MOST_IN_A_LEGEND = 12


def _is_known(value: Any) -> bool:
    return value is not None and not (isinstance(value, float) and math.isnan(value))


def _measures_in(rows: Sequence[Row]) -> dict[str, Measure]:
    return {name: each for name, each in MEASURES.items() if any(name in row for row in rows)}


def printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def _by_run(rows: Sequence[Row]) -> dict[str, list[Row]]:
    """Each run is named by the part of its path that the others lack. A single one has no name."""
    folders = {row["run"]: os.path.abspath(row["run"]) for row in rows}
    root = os.path.commonpath([*folders.values()]) if folders else ""
    runs: dict[str, list[Row]] = {}
    for row in sorted(rows, key=lambda row: natural_order(row["run"])):
        runs.setdefault(os.path.relpath(folders[row["run"]], root), []).append(row)
    return runs


def write_csv(rows: Sequence[Row], folder: Path) -> None:
    """A spreadsheet would take a name such as ``=a.pt`` for a formula, and ``1e3`` for a number. So
    each relative path starts with ``./``."""
    measured = (column for each in _measures_in(rows).values() for column in each.columns)
    columns, partial = ["checkpoint", "run", "step", *measured, "error"], folder / f".{CSV}.partial"
    with partial.open("w", newline="", encoding="utf-8") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(columns)
        for row in rows:
            cells = row | {key: os.path.join(".", row[key]) for key in ("checkpoint", "run")}
            values = (cells.get(column) for column in columns)
            writer.writerow(_cell(value) for value in values)
    partial.replace(folder / CSV)


def _cell(value: Any) -> Any:
    return printable(value) if isinstance(value, str) else value if _is_known(value) else ""


def write_events(rows: Sequence[Row], folder: Path) -> None:
    """They replace our earlier ones, as TensorBoard needs the steps of a run in order."""
    from torch.utils.tensorboard import SummaryWriter

    for old in folder.rglob(f"events.out.tfevents.*{_EVENTS}"):
        if not any((parent / CSV).exists() for parent in old.parents if folder in parent.parents):
            old.unlink()
    for run, own in _by_run(rows).items():
        with SummaryWriter(str(folder / run), filename_suffix=_EVENTS) as writer:
            for step, row in _on_an_axis(own):
                for name, measure in _measures_in([row]).items():
                    for column in measure.columns:
                        if _is_known(row[column]):
                            writer.add_scalar(measure.tag + column[len(name) :], row[column], step)


def _on_an_axis(rows: Sequence[Row]) -> list[tuple[int, Row]]:
    """By their steps, or by their places if none has a step."""
    return [(row["step"], row) for row in rows if row["step"] is not None] or [*enumerate(rows)]


def write_figure(rows: Sequence[Row], folder: Path) -> None:
    from matplotlib.figure import Figure

    measures, runs = _measures_in(rows), _by_run(rows)
    across = min(len(measures), 3 if len(measures) != 4 else 2)
    down = -(-len(measures) // across)
    figure = Figure(figsize=(1 + 4.2 * across, 0.4 + 3.2 * down), layout="constrained")
    for place, (name, measure) in enumerate(measures.items(), 1):
        ax = figure.add_subplot(down, across, place)
        lines = [_draw_run(ax, name, measure, own) for own in runs.values()]
        ax.set(xlabel="step" if any(_is_known(row["step"]) for row in rows) else "checkpoint")
        ax.set(ylabel=measure.title + ("\n± 2 standard errors" if "trace" in name else ""))
        ax.locator_params("x", integer=True, nbins=6)
        ax.grid(alpha=0.3)
    if 1 < len(runs) <= _MOST_IN_A_LEGEND:
        labels = [printable(run).replace("$", r"\$") for run in runs]
        figure.legend(lines, labels, loc="outside upper center", ncols=min(len(runs), 2 * across))
    figure.savefig(folder / FIGURE, dpi=120)


def _draw_run(ax: "Axes", name: str, measure: Measure, rows: Sequence[Row]) -> Any:
    known = [(step, row) for step, row in _on_an_axis(rows) if _is_known(row.get(name))]
    column, times = measure.band or (name, 0)
    steps, values = [step for step, _ in known], [row[name] for _, row in known]
    errors = [times * row[column] if math.isfinite(row[column]) else math.nan for _, row in known]
    return ax.errorbar(steps, values, errors if times else None, marker="o", markersize=3.5)


def table(rows: Sequence[Row]) -> str:
    """For a terminal. A star marks a value that has not converged."""
    measures = _measures_in(rows)
    lines = [["checkpoint", "step", *measures]]
    for row in rows:
        cells = [_summary(row, name, measure) for name, measure in measures.items()]
        step = "" if row["step"] is None else str(row["step"])
        lines.append([printable(row["checkpoint"]), step, *cells])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    text = "\n".join(
        "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])
        for first, *others in lines
    )
    has_star = any(cell.endswith("*") for line in lines for cell in line[2:])
    return text + "\n* not converged" * has_star


def _summary(row: Row, name: str, measure: Measure) -> str:
    star = " *" if row.get(f"{name}_converged") is False else ""
    if not _is_known(row.get(name)):
        return "failed" if row.get("error") and not star else f"-{star}"
    error = f" ± {row[measure.band[0]]:.2g}" if measure.band else ""
    return f"{row[name]:.5g}{error}{star}"
