"""The results of a run as a page of Markdown tables."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence

from rich.filesize import decimal

from hpfpy.benchmarks import report
from hpfpy.benchmarks.measure import THREADS
from hpfpy.benchmarks.session import Row
from hpfpy.benchmarks.suite import KERNELS

_PEERS = {"numpy": "NumPy", "numba": "Numba", "c-mpi": "C+MPI", "devito": "Devito", "scipy": "SciPy"}
_FIGURES = (
    "× NumPy",
    "× Numba",
    "× C",
    "× Devito",
    "× SciPy",
    "× 1 rank",
    "compile s",
    "sent",
    "peak",
    "form",
)


def page(results: Row, titles: Mapping[str, str]) -> str:
    """`titles` says what each study measures."""
    machine, rows = results["machine"], results["rows"]
    software = ", ".join(f"{name} {version}" for name, version in machine["versions"].items())
    hardware = f"{machine['cpu']}, {machine['cores']} cores, {decimal(machine['memory'] or 0)}"
    parts = [f"{hardware}; {software}, {machine.get('mpi')}. Preset `{results['options']['preset']}`."]
    if results["summary"]:
        parts += ["## Speed-ups", table(results["summary"])]
    if rows:
        parts.append(
            "Times are in ms, and `~` marks those extrapolated from a smaller size. The speed-ups and what "
            "follows them are for the last of hpfpy's times in the line."
        )
    for group, some in itertools.groupby(rows, key=lambda row: KERNELS[row["kernel"]].group):
        parts += [f"## {group.capitalize()}", table(list(_lines(list(some))))]
    for name, found in results["studies"].items():
        parts += [f"## {titles[name]}", table(found)]
    return "\n\n".join(parts) + "\n"


def _lines(rows: Sequence[Row]) -> Iterator[Row]:
    """A line for each of hpfpy's cases, with its peers and both kinds of arguments side by side."""
    ours = [row for row in rows if row["implementation"] == "hpfpy"] or rows
    several = len({row["ranks"] for row in ours}) > 1
    for (kernel, variant, ranks), group in itertools.groupby(
        ours, lambda r: (r["kernel"], r["variant"].removeprefix(THREADS), r["ranks"])
    ):
        own = list(group)
        line = {
            "kernel": ", ".join(filter(None, [kernel, variant])),
            "size": "" if KERNELS[kernel].is_program else ", ".join(map(str, own[0]["size"])),
            "ranks": ranks if several else "",
        }
        for peer, heading in _PEERS.items():
            other = report.counterpart(own[0], rows, peer)
            line[heading] = report.milliseconds(other) if other else ""
        times = {
            THREADS if row["variant"] == THREADS else row.get("arguments"): report.milliseconds(row)
            for row in own
            if row["implementation"] == "hpfpy"
        }
        line |= {"hpfpy": times.get("numpy", times.get(None)), "on DistArrays": times.get("distarray")}
        line |= {"on threads": times.get(THREADS)}
        own.sort(key=lambda row: row["variant"] == THREADS)
        cells = report.cells_of(own[-1], rows)
        interpreted = own[-1].get("interpreted") or ""
        yield line | {heading: cells.get(heading) for heading in _FIGURES} | {"interpreted": interpreted}


def table(rows: Sequence[Row]) -> str:
    """Columns that would be empty are left out."""
    keys = dict.fromkeys(key for row in rows for key in row if key != "log")
    columns = [key for key in keys if any(report.text(row.get(key)) for row in rows)]
    cells = [
        [report.text(row.get(key)).replace("|", "\\|").replace("\n", " ") for key in columns] for row in rows
    ]
    numeric = [
        all(not cell or cell.lstrip("~-")[:1].isdigit() for cell in column)
        for column in zip(*cells, strict=True)
    ]
    rule = ["--:" if right else "---" for right in numeric]
    return "\n".join(f"| {' | '.join(line)} |" for line in (columns, rule, *cells))
