"""Studies that set verified cases of the suite side by side."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from hpfpy.benchmarks import harness, report
from hpfpy.benchmarks.harness import Options
from hpfpy.benchmarks.measure import THREADS
from hpfpy.benchmarks.session import Row, Session
from hpfpy.benchmarks.suite import KERNELS

_AFFECTED = {
    "merge": ("jacobi2d", "adi"),
    "fuse": ("elementwise", "softmax", "shallow_water"),
    "overlap": ("horizontal_diffusion", "cavity_flow"),
    "time-tile": ("jacobi2d", "heat3d"),
    "symbolic": ("packed_triangle", "butterfly"),
    "tasks": ("lu_loops", "gauss_seidel"),
}


def _measure(
    session: Session, options: Options, *requests: tuple[Sequence[str], dict[str, Any]]
) -> list[Row]:
    """The rows for some kernels under some changed options each, on DistArrays and the most ranks."""
    usual = Options(
        options.preset, options.ranks[-1:], ("hpfpy",), arguments=("distarray",), seconds=options.seconds
    )
    cases = {
        case: None
        for names, changes in requests
        for case in harness.plan([KERNELS[name] for name in names], replace(usual, **changes))
    }
    found = dict(harness.run(session, list(cases), options.isolated))
    return [row for case in cases for row in found[case]]


def _ours(rows: list[Row]) -> list[Row]:
    return [row for row in rows if row["implementation"] == "hpfpy" and "time" in row]


def _failures(rows: list[Row]) -> list[Row]:
    failed = (row for row in rows if "error" in row)
    return [{"error": f"{row['kernel']}, {report.label(row)}: {row['error']}"} for row in failed]


def _figures(row: Row) -> Row:
    return {"ms": 1e3 * row["time"], "MB sent": row["bytes"] / 1e6, "messages": row["messages"]}


def layouts(session: Session, options: Options) -> list[Row]:
    """Automatic layouts beside `--disable merge` and beside directives"""
    names = [name for name, kernel in KERNELS.items() if kernel.directives]
    rows = _measure(session, options, (names, {"disable": (("merge",),), "directives": True}))
    table = []
    for row in _ours(rows):
        directed = KERNELS[row["kernel"]].directives
        times = [r["time"] for r in _ours(rows) if r["kernel"] == row["kernel"] and r["variant"] in directed]
        ratio = row["time"] / min(times) if times else None
        line = {"kernel": row["kernel"], "layouts": row["variant"] or "automatic"}
        table.append(line | _figures(row) | {"time against the best directives": ratio})
    return table + _failures(rows)


def optimizations(session: Session, options: Options) -> list[Row]:
    """What each `--disable` option costs. Set-up is the first run's time beyond that of the best"""
    requests = [(names, {"disable": ((option,),)}) for option, names in _AFFECTED.items()]
    rows = _measure(session, options, *requests)
    usual = {row["kernel"]: row["time"] for row in _ours(rows) if not row["variant"]}
    table = [
        {"kernel": row["kernel"], "options": row["variant"] or "all on"}
        | _figures(row)
        | {
            "set-up ms": 1e3 * (row["times"][0] - row["time"]),
            "peak MB": (row["peak_memory"] or 0) / 1e6,
            "slower by": row["time"] / usual[row["kernel"]] if row["kernel"] in usual else None,
        }
        for row in sorted(_ours(rows), key=lambda row: list(KERNELS).index(row["kernel"]))
    ]
    return table + _failures(rows)


def solvers(session: Session, options: Options) -> list[Row]:
    """µs for a step of two solvers beside C with MPI: in a whole call, and for each further step"""
    most, table = max(options.ranks), []
    for name, steps in ("jacobi_converging", 2000), ("cg_stencil", 150):
        for n in (17,) if options.preset == "tiny" else (64, 128, 192, 256, 512, 1024):
            long = min(steps, 2 * n**2 // 20, 100_000_000 // n**2)
            wanted = Options(options.preset, (1, most), ("c-mpi", "hpfpy", THREADS), arguments=("distarray",))
            plans = []
            for count in (long, long // 4):
                kernel = replace(KERNELS[name], sizes={**KERNELS[name].sizes, options.preset: (n, count)})
                plans.append(
                    [case for case in harness.plan([kernel], wanted) if not case.threaded or case.ranks > 1]
                )
            table.append((name, n, long, plans))
    cases = [case for *_, plans in table for plan in plans for case in plan]
    found = dict(harness.run(session, cases, options.isolated))
    lines = []
    for name, n, steps, plans in table:
        whole: Row = {"kernel": name, "n": n, "steps": steps}
        further: Row = {**whole, "steps": "further"}
        for case, brief in zip(*plans, strict=True):
            if (
                case.implementation != "numpy"
                and "time" in (row := found[case][0])
                and "time" in found[brief][0]
            ):
                who = "C" if case.implementation == "c-mpi" else THREADS if case.threaded else "ranks"
                whole[f"{who}: {case.ranks}"] = 1e6 * row["time"] / steps
                further[f"{who}: {case.ranks}"] = (
                    1e6 * (row["time"] - found[brief][0]["time"]) / (steps - steps // 4)
                )
        lines += [whole, further]
    return lines + _failures([row for rows in found.values() for row in rows])


def streaming(session: Session, options: Options) -> list[Row]:
    """One-pass kernels: arguments and results, counted once, against the triad's bandwidth"""
    names = [name for name, kernel in KERNELS.items() if kernel.group == "one-pass"]
    rows = _measure(session, options, (names, {"implementations": ("hpfpy", "numba")}))
    (triad,) = session.run("experiments.bandwidth", options.effort, ranks=options.ranks[-1])
    table = []
    for row in _ours(rows) if "GB/s" in triad else ():
        nbytes = sum(row["arrays"])
        extra = max((row["peak_memory"] or 0) * row["ranks"] - nbytes, 0)
        table.append(
            {
                "kernel": row["kernel"],
                "ms": 1e3 * row["time"],
                "GB/s": nbytes / row["time"] / 1e9,
                "% of the triad": 100 * nbytes / row["time"] / 1e9 / triad["GB/s"],
                "× Numba": report.speedup(row, rows, "numba"),
                "temporaries, in largest arrays": round(extra / max(row["arrays"]), 2),
            }
        )
    return [*table, {"kernel": "triad"} | triad, *_failures(rows)]
