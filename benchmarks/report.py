"""Benchmark rows as speed-ups, tables and plots."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from hpfpy.benchmarks.session import Row
from hpfpy.benchmarks.suite import KERNELS

_HEADINGS = (
    *("kernel", "implementation", "ranks", "ms", "× NumPy", "× Numba", "× C", "× SciPy"),
    *("interpreted", "compile s", "first ms", "sent", "messages", "peak", "form"),
)


def label(row: Row) -> str:
    passed = "DistArrays" if row.get("arguments") == "distarray" else ""
    return ", ".join(filter(None, [row["implementation"], passed, row["variant"]]))


def speedup(row: Row, rows: Sequence[Row], peer: str) -> float | None:
    """How many times faster `row` is than `peer` at its size; for Numba and C, on as many cores too."""
    for other in rows:
        alike = (other["kernel"], tuple(other["size"])) == (row["kernel"], tuple(row["size"]))
        fair = peer in ("numpy", "scipy") or other["ranks"] == row["ranks"]
        if other["implementation"] == peer and alike and fair and "time" in other and "time" in row:
            return float(other["time"] / row["time"])
    return None


def summarize(rows: Sequence[Row]) -> list[Row]:
    """Geometric means of hpfpy's speed-ups. Extrapolated times are left out."""
    measured = [row for row in rows if "extrapolated_from" not in row]
    ratios: dict[tuple[str, int, str, str], dict[str, float]] = defaultdict(dict)
    for row in rows:
        for peer in ("numpy", "numba", "c-mpi") if row["implementation"] == "hpfpy" else ():
            if ratio := speedup(row, measured, peer):
                whole = KERNELS[row["kernel"]].group == "programs"
                # Smith-Waterman is explicit loops, where any compiler gains hundreds of times.
                if row["kernel"] != "smith_waterman":
                    ratios[label(row), row["ranks"], "programs" if whole else "kernels", peer][
                        row["kernel"]
                    ] = ratio
    return [
        {
            **dict(zip(("implementation", "ranks", "on", "against"), key, strict=True)),
            "count": len(found),
            "geometric mean": statistics.geometric_mean(found.values()),
            "least": min(found.values()),
            "least on": min(found, key=found.__getitem__),
        }
        for key, found in sorted(ratios.items())
    ]


def kernel_table(rows: Sequence[Row], width: int) -> Table:
    """The rows as a table. Columns are left out, from the right, until it fits in `width` characters."""
    lines = [_cells(row, rows) for row in rows]
    headings = [heading for heading in _HEADINGS if any(line.get(heading) for line in lines)]
    notes = ["~ NumPy's time is extrapolated from a smaller size"] * any(
        "extrapolated_from" in r for r in rows
    )

    def needed(heading: str) -> int:
        return 2 + max(len(heading), *(len(line.get(heading, "")) for line in lines))

    omitted = []
    while sum(map(needed, headings)) + 2 > width and len(headings) > 5:
        omitted.append(headings.pop())
    notes += [f"only in the JSON, for lack of room: {', '.join(reversed(omitted))}"] * bool(omitted)

    table = Table(
        box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, caption="; ".join(notes) or None
    )
    for heading in headings:
        table.add_column(
            heading, justify="left" if heading in ("kernel", "implementation", "form") else "right"
        )
    for _, group in itertools.groupby(lines, key=lambda line: line["kernel"]):
        for number, line in enumerate(group):
            cells = line | {"kernel": ""} if number else line
            table.add_row(*(cells.get(heading, "") for heading in headings))
    return table


def _cells(row: Row, rows: Sequence[Row]) -> dict[str, str]:
    cells = {"kernel": row["kernel"], "implementation": label(row), "ranks": str(row["ranks"])}
    if "time" not in row:
        return cells | {"ms": "failed"}
    if "extrapolated_from" in row:
        return cells | {"ms": "~" + _text(1e3 * row["time"])}
    measured = [other for other in rows if "extrapolated_from" not in other]
    for heading, peer in ("× NumPy", "numpy"), ("× Numba", "numba"), ("× C", "c-mpi"), ("× SciPy", "scipy"):
        compared = row["implementation"] == "hpfpy" or peer == "numpy" != row["implementation"]
        if compared and (ratio := speedup(row, rows, peer)):
            cells[heading] = ("" if speedup(row, measured, peer) else "~") + _text(ratio)
    return cells | {
        "ms": _text(1e3 * row["time"]),
        "first ms": _text(1e3 * row["times"][0]),
        "compile s": _text(row.get("compile_time")),
        "sent": decimal(row["bytes"]) if "bytes" in row else "",
        "messages": _text(row.get("messages")),
        "peak": "" if row["peak_memory"] is None else decimal(max(row["peak_memory"], 0)),
        "interpreted": _text(row.get("interpreted")),
        "form": ", ".join(row.get("forms", ())),
    }


def _text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"
    return "" if value is None else str(value)


def plain_table(title: str, rows: Sequence[Row]) -> Table:
    columns = [key for key in dict.fromkeys(key for row in rows for key in row) if key != "log"]
    table = Table(*columns, title=title, title_justify="left", min_width=len(title), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(_text(row.get(column))) for column in columns))
    return table


def plot(rows: Sequence[Row], directory: Path, weak: bool) -> list[Path]:
    """Write the plots that the rows allow, and return their paths."""
    timed = [row for row in rows if "time" in row and row["implementation"] != "numpy"]
    figures = {"speedup.png": _speedups(timed, rows), "scaling.png": _scaling(timed, weak)}
    for name, figure in figures.items():
        if figure:
            figure.savefig(directory / name, dpi=130)
        else:
            (directory / name).unlink(missing_ok=True)  # It would pass for one of this run's.
    return [directory / name for name, figure in figures.items() if figure]


def _speedups(timed: Sequence[Row], rows: Sequence[Row]) -> Any:
    from matplotlib.figure import Figure

    points: dict[str, dict[str, float]] = defaultdict(dict)
    for row in sorted(timed, key=lambda row: row["ranks"]):
        if ratio := speedup(row, rows, "numpy"):
            points[label(row)][row["kernel"]] = ratio
    if not points:
        return None
    kernels = list(dict.fromkeys(row["kernel"] for row in timed))
    estimated = {row["kernel"] for row in rows if "extrapolated_from" in row}
    figure = Figure(figsize=(9, 1.8 + 0.25 * len(kernels)), layout="constrained")
    axes = figure.subplots()
    for number, (name, ratios) in enumerate(points.items()):
        marker = "o" if name.startswith("hpfpy") else "x+1"[number % 3]
        axes.plot(list(ratios.values()), [kernels.index(kernel) for kernel in ratios], marker, label=name)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(kernels)), [kernel + " *" * (kernel in estimated) for kernel in kernels])
    note = " (* NumPy's time extrapolated)" if estimated else ""
    axes.set(xscale="log", xlabel=f"times as fast as NumPy, on the most ranks{note}", ylim=(len(kernels), -1))
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=5)
    return figure


def _scaling(timed: Sequence[Row], weak: bool) -> Any:
    from matplotlib.figure import Figure

    curves: dict[str, dict[str, dict[int, float]]] = defaultdict(lambda: defaultdict(dict))
    for row in timed:
        curves[row["kernel"]][label(row)][row["ranks"]] = row["time"]
    counts = sorted({row["ranks"] for row in timed})
    if len(counts) < 2:
        return None
    names = list(dict.fromkeys(map(label, timed)))
    columns = min(len(curves), 5)
    height = -(-len(curves) // columns)
    figure = Figure(figsize=(3 + 3 * columns, 1 + 2.4 * height), layout="constrained")
    lines = {}
    for place, (kernel, by_name) in enumerate(curves.items(), start=1):
        axes = figure.add_subplot(height, columns, place, title=kernel, xscale="log", yscale="log")
        for name, times in by_name.items():
            (lines[name],) = axes.plot(list(times), list(times.values()), "o-", color=f"C{names.index(name)}")
        axes.set_xticks(counts, list(map(str, counts)))
        axes.set_xticks([], minor=True)
    figure.supxlabel("ranks, with work in proportion" if weak else "ranks")
    figure.supylabel("seconds")
    figure.legend(lines.values(), lines.keys(), loc="outside right upper")
    return figure
