"""Dry runs of five programs on thousands of ranks, on the default profile. Only planning is really timed."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from hpfpy.benchmarks.harness import Options
from hpfpy.benchmarks.session import Row, Session
from hpfpy.report import explanation, merging, timing
from hpfpy.report.explanation import Report
from hpfpy.report.rehearsal import Rehearsal
from hpfpy.report.subjects import Question, subjects
from hpfpy_runtime.data import trace
from hpfpy_runtime.execute.encoding import Encoded
from hpfpy_runtime.execute.executor import Executable
from hpfpy_runtime.machine import cost, profile
from hpfpy_runtime.program.cost import working_bytes

SOURCE = Path(__file__).with_name("scaling.hpy")
RANKS = (64, 256, 1024, 4096)
EXTENTS = {"stencil": 2048, "product": 131072, "fft": 4096, "lu": 131072, "mesh": 1024}
WEAK_EXTENT = 512
"""The side of each rank's cube in weak scaling."""


class Call(NamedTuple):
    """`nbytes` are those of the arguments and results."""

    signature: str
    nbytes: int


def call(name: str, n: int, steps: int = 200) -> Call:
    """The mesh has n ** 3 nodes, and seven entries in each row."""
    matrix, nodes = f"float64[{n}, {n}]", n**3
    sparse = f"float64[{7 * nodes}], int64[{7 * nodes}], int64[{nodes + 1}], float64[{nodes}]"
    arguments, nbytes = {
        "stencil": (f"float64[{n}, {n}, {n}], {steps}", 8 * nodes),
        "product": (f"{matrix}, {matrix}", 24 * n * n),
        "fft": (f"complex128[{n}, {n}, {n}]", 32 * nodes),
        "lu": (matrix, 8 * n * n),
        "mesh": (f"{sparse}, {steps}", 128 * nodes),
    }[name]
    return Call(f"{name}({arguments})", nbytes)


def machine(ranks: int) -> cost.Machine:
    return cost.Machine(profile.default(ranks))


@contextlib.contextmanager
def rehearsed(signature: str) -> Iterator[Rehearsal]:
    with subjects(Question(str(SOURCE), [signature])) as (subject,):
        yield subject.rehearsal


def scaling(session: Session, options: Options) -> list[Row]:
    """Predicted efficiency and memory on simulated ranks, and the measured time to plan and to explain"""
    counts = (16,) if options.preset == "tiny" else RANKS
    return [*session.run("scaling.strong", counts), *session.run("scaling.weak", counts)]


def strong(counts: tuple[int, ...]) -> Iterator[Row]:
    for name, extent in EXTENTS.items():
        signature, nbytes = call(name, extent if max(counts) > 16 else extent // 16)
        with rehearsed(signature) as rehearsal:
            alone = explanation.report(rehearsal, machine(1)).seconds
            for ranks in counts:
                explaining, report = _timed(merging.explained, rehearsal, machine(ranks))
                yield {
                    "program": name,
                    "ranks": ranks,
                    "predicted s": report.seconds,
                    "efficiency %": 100 * alone / ranks / report.seconds,
                    "arrays / share": report.memory * ranks / nbytes,
                    "messages / share": _staged(report) * ranks / nbytes,
                    "planning s": max(_planning(rehearsal, report, r) for r in (0, ranks // 3, ranks - 1)),
                    "explain s": explaining,
                }


def weak(counts: tuple[int, ...]) -> Iterator[Row]:
    """Against one rank, by the points that each updates in a second."""
    paces = {}
    for ranks in (1, *counts):
        side = round(WEAK_EXTENT * ranks ** (1 / 3))
        with rehearsed(call("stencil", side + 2).signature) as rehearsal:
            seconds = explanation.report(rehearsal, machine(ranks)).seconds
        paces[ranks] = side**3 / ranks / seconds
        if ranks > 1:
            row = {"program": "stencil, weak", "ranks": ranks, "predicted s": seconds}
            yield row | {"efficiency %": 100 * paces[ranks] / paces[1]}


def _staged(report: Report) -> int:
    """The most that messages take beside the arrays, among which panels and tiles are counted."""
    programs = (
        timing.exchange_program(event.traffic, rank, report.machine.size)
        for _, event, _ in report.steps
        if isinstance(event, trace.Transfer) and event.kind != "panels"
        for rank in event.traffic.loads
    )
    return max(map(working_bytes, programs), default=0)


def _planning(rehearsal: Rehearsal, report: Report, rank: int) -> float:
    """A rank's decisions and plans, and what a dry run leaves out: its tables of calls, and its code."""
    seconds, _ = _timed(rehearsal.run, machine(report.machine.size), rank=rank)
    for _, event, _ in report.steps:
        programs = [event.way.program(rank)] if isinstance(event, trace.Schedule) else []
        if isinstance(event, trace.Launch) and not event.member:
            whole, planned = _timed(event.plan.of, rank)
            seconds += max(whole - _timed(event.plan.of, rank, calls=False)[0], 0)
            programs = planned.programs
        seconds += sum(_timed(Encoded, p, Executable(p).results)[0] for p in programs if p.is_compiled)
    return seconds


def _timed(function: Callable[..., Any], *arguments: Any, **keywords: Any) -> tuple[float, Any]:
    started = time.process_time()
    result = function(*arguments, **keywords)
    return time.process_time() - started, result
