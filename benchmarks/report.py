"""Benchmark rows as speed-ups and tables."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Sequence

from rich import box
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from hpfpy.benchmarks.session import Row
from hpfpy.benchmarks.suite import KERNELS

_PEERS = {"× NumPy": "numpy", "× Numba": "numba", "× C": "c-mpi", "× Devito": "devito", "× SciPy": "scipy"}
_HEADINGS = (
    *(
        "kernel",
        "implementation",
        "ranks",
        "ms",
        "× NumPy",
        "× Numba",
        "× C",
        "× Devito",
        "× SciPy",
        "× 1 rank",
    ),
    *("interpreted", "compile s", "first ms", "sent", "messages", "peak", "form"),
)


def label(row: Row) -> str:
    passed = "DistArrays" if row.get("arguments") == "distarray" else ""
    return ", ".join(filter(None, [row["implementation"], passed, row["variant"]]))


def counterpart(row: Row, rows: Sequence[Row], peer: str) -> Row | None:
    """The row of `peer` for the same kernel and size; for Numba and C, on as many cores too."""
    for other in rows:
        alike = (other["kernel"], other["size"]) == (row["kernel"], row["size"])
        fair = peer in ("numpy", "scipy") or other["ranks"] == row["ranks"]
        if other["implementation"] == peer and alike and fair:
            return other
    return None


def speedup(row: Row, rows: Sequence[Row], peer: str) -> float | None:
    other = counterpart(row, rows, peer)
    return float(other["time"] / row["time"]) if other and "time" in other and "time" in row else None


def summarize(rows: Sequence[Row]) -> list[Row]:
    """Geometric means of hpfpy's speed-ups. Extrapolated times are left out."""
    measured = [row for row in rows if "extrapolated_from" not in row]
    ratios: dict[tuple[str, int, str, str], dict[str, float]] = defaultdict(dict)
    for row in rows:
        for peer in ("numpy", "numba", "c-mpi", "devito") if row["implementation"] == "hpfpy" else ():
            if ratio := speedup(row, measured, peer):
                kernel = KERNELS[row["kernel"]]
                group = kernel.group if kernel.is_program else "kernels"
                # Smith-Waterman is explicit loops, where any compiler gains hundreds of times.
                if row["kernel"] != "smith_waterman":
                    ratios[label(row), row["ranks"], group, peer][kernel.name] = ratio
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
    lines = [cells_of(row, rows) for row in rows]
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


def cells_of(row: Row, rows: Sequence[Row]) -> dict[str, str]:
    cells = {"kernel": row["kernel"], "implementation": label(row), "ranks": str(row["ranks"])}
    cells["ms"] = milliseconds(row)
    if "time" not in row or "extrapolated_from" in row:
        return cells
    for other in rows if row["ranks"] > 1 else ():
        if (other["kernel"], label(other), other["size"], other["ranks"]) == (
            row["kernel"],
            label(row),
            row["size"],
            1,
        ):
            cells["× 1 rank"] = text(other["time"] / row["time"]) if "time" in other else ""
    measured = [other for other in rows if "extrapolated_from" not in other]
    for heading, peer in _PEERS.items():
        compared = row["implementation"] == "hpfpy" or peer == "numpy" != row["implementation"]
        if compared and (ratio := speedup(row, rows, peer)):
            cells[heading] = ("" if speedup(row, measured, peer) else "~") + text(ratio)
    return cells | {
        "first ms": text(1e3 * row["times"][0]),
        "compile s": text(row.get("compile_time")),
        "sent": decimal(row["bytes"]) if "bytes" in row else "",
        "messages": text(row.get("messages")),
        "peak": "" if row["peak_memory"] is None else decimal(max(row["peak_memory"], 0)),
        "interpreted": text(row.get("interpreted")),
        "form": ", ".join(row.get("forms", ())),
    }


def milliseconds(row: Row) -> str:
    return "~" * ("extrapolated_from" in row) + text(1e3 * row["time"]) if "time" in row else "failed"


def text(value: object) -> str:
    if isinstance(value, float):
        return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"
    return "" if value is None else str(value)


def plain_table(title: str, rows: Sequence[Row]) -> Table:
    columns = [key for key in dict.fromkeys(key for row in rows for key in row) if key != "log"]
    table = Table(*columns, title=title, title_justify="left", min_width=len(title), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*(Text(text(row.get(column))) for column in columns))
    return table
