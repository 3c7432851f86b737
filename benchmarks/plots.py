"""Benchmark rows as pictures."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from hpfpy.benchmarks.measure import THREADS
from hpfpy.benchmarks.report import label, speedup
from hpfpy.benchmarks.session import Row

_PEERS = {
    "numba": ("Numba loops", "o", "#d9730d"),
    "c-mpi": ("C and MPI", "s", "#222222"),
    "devito": ("Devito", "D", "#8e44ad"),
    "scipy": ("SciPy", "^", "#2e8b57"),
}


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
    """A bar for hpfpy on the most cores, on threads if it ran so, and a mark for each peer."""
    from matplotlib.figure import Figure

    points: dict[str, dict[str, float]] = defaultdict(dict)
    for row in sorted(timed, key=lambda row: (row["ranks"], row["variant"], row["arguments"] == "distarray")):
        if row["variant"] in ("", THREADS) and (ratio := speedup(row, rows, "numpy")):
            points[row["implementation"]][row["kernel"]] = ratio
    if not points:
        return None
    ours = points.pop("hpfpy", {})
    kernels = sorted(dict.fromkeys(row["kernel"] for row in timed), key=lambda kernel: -ours.get(kernel, 0))
    estimated = {row["kernel"] for row in rows if "extrapolated_from" in row}
    figure = Figure(figsize=(max(3 + 0.19 * len(kernels), 7), 4.4), layout="constrained")
    axes = figure.subplots()
    heights = [ratio - 1 for ratio in ours.values()]
    ranks = max(row["ranks"] for row in timed)
    axes.bar(
        list(map(kernels.index, ours)), heights, bottom=1, color="#3b78b8", label=f"hpfpy on {ranks} cores"
    )
    for peer, ratios in points.items():
        name, marker, colour = _PEERS[peer]
        places = list(map(kernels.index, ratios))
        axes.plot(places, list(ratios.values()), marker, color=colour, markeredgecolor="white", label=name)
    axes.axhline(1, color="black", linewidth=0.8)
    names = [kernel + " *" * (kernel in estimated) for kernel in kernels]
    axes.set_xticks(range(len(kernels)), names, rotation=55, ha="right", rotation_mode="anchor", size=8)
    axes.set(yscale="log", ylabel="times as fast as NumPy", xlim=(-0.8, len(kernels) - 0.2), axisbelow=True)
    axes.set_xlabel(
        "* NumPy's time is extrapolated from a smaller size" * bool(estimated), size=8, loc="right"
    )
    axes.yaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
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
