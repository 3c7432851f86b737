"""The studies of task graphs: scheduled against owner-computes, measured and simulated."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hpfpy.benchmarks import measure
from hpfpy.benchmarks.harness import Options
from hpfpy.benchmarks.session import Row, Session
from hpfpy.benchmarks.suite import KERNELS
from hpfpy_runtime.data import trace
from hpfpy_runtime.execute import queue
from hpfpy_runtime.job import world

NAMES = ("lu_loops", "cholesky", "gauss_seidel")
OWNERS = {"HPFPY_OWNER_COMPUTES": "1"}
RUNS = 4


def tasks(session: Session, options: Options) -> list[Row]:
    """Task graphs on DistArrays, in ms: with the schedule made anew, and with it cached"""
    ranks, table = max(*options.ranks, 2), []
    for name in NAMES:
        runs = [
            session.run("schedules.timed", name, options.preset, session.directory, ranks=count, env=env)[-1]
            for count, env in ((1, {}), (ranks, {}), (ranks, OWNERS))
        ]
        one, scheduled, owners = runs
        table += [row for row in runs if "error" in row] or [
            {
                "kernel": name,
                "1 rank": one["anew"],
                f"{ranks} ranks, anew": scheduled["anew"],
                "speed-up": one["anew"] / scheduled["anew"],
                "cached": scheduled["cached"],
                "speed-up, cached": one["cached"] / scheduled["cached"],
                "owner-computes, cached": owners["cached"],
            }
        ]
    return table


def simulated(session: Session, options: Options) -> list[Row]:
    """Task graphs on simulated ranks, and the most that a rank borrows with and without freeing"""
    arguments = (options.preset, session.directory)
    scheduled, owners = (session.run("schedules.dry", *arguments, env=env) for env in ({}, OWNERS))
    return [row for row in scheduled + owners if "error" in row] or [
        {**ours, "owner-computes ms": theirs["ms"]} for ours, theirs in zip(scheduled, owners, strict=True)
    ]


def timed(name: str, preset: str, directory: Path) -> Iterator[Row]:
    kernel, ranks = KERNELS[name], world.current()
    subject = measure.Subject(measure.compiled(kernel, directory), ranks.comm, measure.by_rows)
    measure.verified(kernel, subject, kernel.make(*kernel.reference_size(kernel.size(preset))))
    arguments, times = kernel.inputs(preset), []
    for _ in range(RUNS):
        queue.current().graphs.clear()
        times.append([1e3 * subject.run(subject.copy(arguments))[0] for _ in range(2)])
    yield dict(zip(("anew", "cached"), np.min(times, axis=0).tolist(), strict=True))


def dry(preset: str, directory: Path) -> Iterator[Row]:
    for name in NAMES[::2]:
        kernel = KERNELS[name]
        function = measure.compiled(kernel, directory)
        arguments = measure.Subject(function, None, measure.by_rows).copy(kernel.inputs(preset))
        for ranks in (2, 8) if preset == "tiny" else (2, 8, 64):
            report = function.explain(*arguments, ranks=ranks).report
            (graph,) = {id(e): e for _, e, _ in report.steps if isinstance(e, trace.Schedule)}.values()
            freed, kept = (nbytes / 1e6 for nbytes in graph.borrowed)
            row = {"kernel": name, "ranks": ranks, "tiles": len(graph.tasks), "MB": freed, "MB unfreed": kept}
            yield row | {"ms": 1e3 * report.seconds}
