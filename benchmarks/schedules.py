"""The studies of task graphs: scheduled against owner-computes, measured and simulated."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hpfpy.benchmarks import measure
from hpfpy.benchmarks.harness import Options
from hpfpy.benchmarks.session import Row, Session
from hpfpy.benchmarks.suite import KERNELS
from hpfpy.report.subjects import Question, subjects
from hpfpy_runtime.data import trace
from hpfpy_runtime.execute import queue
from hpfpy_runtime.job import world
from hpfpy_runtime.machine.cost import Machine
from hpfpy_runtime.machine.profile import Network, Node, Processor, Profile
from hpfpy_runtime.plan.tasks.runs import Everywhere

NAMES = ("lu_loops", "cholesky", "gauss_seidel")
OWNERS = {"HPFPY_OWNER_COMPUTES": "1"}
RUNS = 4

METHODS = ("pipeline", "owner-computes", "cyclic", "block-cyclic", "clustering", "list")
GRAPHS = {
    "lu_loops": "float64[3000, 3000]",
    "cholesky": "float64[3000, 3000]",
    "gauss_seidel": "float64[3000, 3000], 20",
    "edit_distance": "uint8[20000], uint8[20000]",
    "triangular_solve": "float64[12000, 12000], float64[12000]",
}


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


def methods(session: Session, options: Options) -> list[Row]:
    """How often each way to schedule a task graph is the best, on simulated machines"""
    return session.run("schedules.contest", options.preset)


def machines(ranks: int) -> dict[str, Machine]:
    fast, slow = Processor(30e9, 8e9, count=ranks // 2), Processor(12e9, 6e9, count=ranks // 2)
    links = {"near": Network(0.5e-6, 8e9, 0.3e-6), "far": Network(20e-6, 1e9, 2e-6)}
    nodes = {
        "equal": (Node((fast, fast), "near"),),
        "unequal cores": (Node((fast, slow), "near"),),
        "unequal links": (Node((fast,), "near", "far", count=2),),
        "both": (Node((fast,), "near", "far"), Node((slow,), "near", "far")),
    }
    return {name: Machine(Profile(some, links)) for name, some in nodes.items()}


def contest(preset: str) -> Iterator[Row]:
    """A method wins if it comes within 1% of the best, so several may."""
    times: dict[str, list[dict[str, float]]] = defaultdict(list)
    for name, signature in list(GRAPHS.items())[: 1 if preset == "tiny" else None]:
        with subjects(Question(str(KERNELS[name].path), [f"kernel({signature})"])) as (subject,):
            for ranks in (4,) if preset == "tiny" else (4, 8):
                for kind, machine in machines(ranks).items():
                    for event, _ in subject.rehearsal.run(machine).totals:
                        if isinstance(event, trace.Schedule) and not isinstance(event.way, Everywhere):
                            found = {plan.method: plan.seconds for plan in event.way.planner.candidates()}
                            times[kind].append(event.estimates | found)
    for kind, graphs in times.items():
        wins = Counter(name for each in graphs for name in each if each[name] <= 1.01 * min(each.values()))
        yield {"machine": kind, "graphs": len(graphs)} | {name: wins[name] for name in METHODS}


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
