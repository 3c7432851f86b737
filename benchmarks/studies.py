"""Figures other than the time of a kernel. A study starts experiments (experiments.py) and tabulates them."""

from __future__ import annotations

from collections.abc import Callable

from hpfpy.benchmarks.comparisons import layouts, optimizations, solvers, streaming
from hpfpy.benchmarks.compiling import compiling
from hpfpy.benchmarks.harness import Options
from hpfpy.benchmarks.libraries import libraries, transforms
from hpfpy.benchmarks.prediction import prediction
from hpfpy.benchmarks.scaling import scaling
from hpfpy.benchmarks.schedules import methods, simulated, tasks
from hpfpy.benchmarks.session import Row, Session
from hpfpy.benchmarks.simgrid import simgrid


def _several(options: Options) -> int:
    return max(*options.ranks, 2)


def bandwidth(session: Session, options: Options) -> list[Row]:
    """Memory bandwidth of all ranks together, in a triad"""
    runs = (
        session.run("experiments.bandwidth", options.effort, ranks=p) for p in sorted({1, *options.ranks})
    )
    return [row for rows in runs for row in rows]


def overhead(session: Session, options: Options) -> list[Row]:
    """Time of a call on DistArrays from tiny to large, on one rank and on several"""
    ranks = _several(options)
    one, many = (
        session.run("experiments.calls", options.effort, session.directory, ranks=p) for p in (1, ranks)
    )
    return [row for row in one + many if "error" in row] or [
        {
            "kernel": a["kernel"],
            "size": a["size"],
            "µs on 1": a["µs"],
            f"µs on {ranks}": b["µs"],
            "ratio": b["µs"] / a["µs"],
            "µs beyond 1.1 times": max(b["µs"] - 1.1 * a["µs"], 0.0),
        }
        for a, b in zip(one, many, strict=True)
    ]


def memory(session: Session, options: Options) -> list[Row]:
    """Peak memory above the idle process, against a rank's share: a stencil on 4 ranks, and a gather on 8"""
    totals = (1.5e9 * options.effort, 1.5e8 * options.effort)
    runs = [
        ("stencil", session.run("experiments.memory", total, session.directory, ranks=4)) for total in totals
    ]
    runs.append(("gather", session.run("experiments.gather_memory", totals[0], ranks=8)))
    return [{"program": name} | row for name, rows in runs for row in rows]


def plans(session: Session, options: Options) -> list[Row]:
    """Time for one rank to plan a halo exchange, among simulated ranks"""
    return session.run("experiments.plans", options.effort)


def scheduler(session: Session, options: Options) -> list[Row]:
    """Time to schedule random task graphs on 8 processors"""
    return session.run("experiments.scheduler", options.effort)


def clock(session: Session, options: Options) -> list[Row]:
    """Spread of the instants at which the ranks of one node leave, in µs"""
    return session.run("experiments.skew", options.effort, ranks=_several(options))


def patterns(session: Session, options: Options) -> list[Row]:
    """Synchronized patterns beside Sendrecv, Alltoall and Bcast, the synchronization counted"""
    return session.run("experiments.patterns", options.effort, ranks=_several(options))


def balance(session: Session, options: Options) -> list[Row]:
    """A compute-bound kernel on 2 ranks or threads, one of which shares its core with a busy loop"""
    profile = session.directory / "shared-core.json"
    rows = session.run("experiments.calibrate_disturbed", options.effort, profile, ranks=2)
    for split, path in ("equal", ""), ("calibrated", str(profile)):
        arguments = (split, options.preset, session.directory)
        rows += session.run("experiments.time_disturbed", *arguments, ranks=2, env={"HPFPY_MACHINE": path})
    arguments = ("threads", options.preset, session.directory)
    rows += session.run(
        "experiments.time_disturbed", *arguments, ranks=1, threads=2, env={"HPFPY_MACHINE": ""}
    )
    for row in rows[1:] if not any("error" in row for row in rows) else ():
        row["speed-up"] = rows[0]["ms"] / row["ms"]
    return rows


STUDIES: dict[str, Callable[[Session, Options], list[Row]]] = {
    study.__name__: study
    for study in (
        *(layouts, optimizations, solvers, streaming, overhead, compiling, memory, bandwidth),
        *(plans, tasks, simulated, methods, scheduler, clock, patterns, balance, prediction),
        *(scaling, simgrid, libraries, transforms),
    )
}
