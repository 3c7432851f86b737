"""What the studies run inside a `Session`'s processes. `effort` scales sizes and repetitions, up to 1."""

from __future__ import annotations

import contextlib
import functools
import os
import random
import statistics
import subprocess
import sys
import time
import timeit
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

import hpfpy
import hpfpy_runtime as rt
from hpfpy.benchmarks import inputs, measure
from hpfpy.benchmarks.session import Row
from hpfpy.benchmarks.suite import KERNELS
from hpfpy.codegen import toolchain
from hpfpy_runtime.data import exchange, layout
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.job import startup, world
from hpfpy_runtime.machine import clock, cost, profile


def _pin() -> None:
    """Give each rank of a node a core of its own, unless the launcher has."""
    from mpi4py import MPI

    node = world.current().comm.Split_type(MPI.COMM_TYPE_SHARED)
    if hasattr(os, "sched_setaffinity"):
        allowed = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {allowed[node.rank % len(allowed)]})
    node.Free()


def software() -> Iterator[Row]:
    """Name the MPI library. Also gets the probing of the C compiler out of the first compile time."""
    world.current()
    toolchain.identity(None)
    yield {"mpi": startup.library_name()}


def bandwidth(effort: float) -> Iterator[Row]:
    comm = world.current().comm
    from hpfpy_runtime.machine import probes

    rate = comm.allreduce(probes.bandwidth(comm, int(effort * 768e6), 2 * effort))
    yield {"ranks": comm.size, "GB/s": rate / 1e9}


def calls(effort: float, directory: Path) -> Iterator[Row]:
    comm = world.current().comm
    from hpfpy_runtime.machine import probes

    families = {
        "elementwise": (),
        "jacobi2d": (4,),
        "heat3d": (2,),
        "matvec": (),
        "softmax": (32,),
        "adi": (1,),
    }
    for name, rest in families.items():
        kernel = KERNELS[name]
        subject = measure.Subject(measure.compiled(kernel, directory), comm, measure.by_rows)
        for elements in (8**k for k in range(2, 8) if 8**k <= 4 * effort * 8**7):
            extent = round(elements ** (1 / kernel.power)) // (32 if name == "softmax" else 1)
            arguments = measure.verified(kernel, subject, kernel.make(extent, *rest))
            call = functools.partial(subject.function, *arguments)
            yield {"kernel": name, "size": extent, "µs": 1e6 * probes.median_time(comm, call, 0.1 * effort)}


def memory(total: float, directory: Path) -> Iterator[Row]:
    comm = world.current().comm
    relax = measure.compiled(KERNELS["jacobi2d"], directory)

    def solve(n: int) -> None:
        relax(rt.random(0, (n, n), "BLOCK, *"), rt.random(0, (n, n), "BLOCK, *"), 8)

    measure.verified(
        KERNELS["jacobi2d"], measure.Subject(relax, comm, measure.by_rows), inputs.jacobi2d(200, 8)
    )
    solve(200)
    idle = measure.resident()
    measure.forget_peak()
    n = round((total / 16) ** 0.5)
    solve(n)
    share, peak = 16 * n * n / comm.size, max(comm.allgather(measure.resident("VmHWM") - idle))
    yield {"problem MB": 16e-6 * n * n, "share MB": share / 1e6, "peak MB": peak / 1e6, "ratio": peak / share}


def gather_memory(total: float) -> Iterator[Row]:
    """`x[index]` with random indices. The problem is those two arrays and the result."""
    comm = world.current().comm
    gather = hpfpy.jit(_gather)

    def run(n: int) -> None:
        x, index = rt.random(0, (n,), "BLOCK"), rt.zeros((n,), dist="BLOCK", dtype=np.int64)
        rng = np.random.default_rng(comm.rank)
        for part in np.array_split(index.local, 256):
            part[:] = rng.integers(n, size=len(part))
        gather(x, index)

    n = round(total / 24)
    run(n // 8)
    idle = measure.resident()
    measure.forget_peak()
    run(n)
    share, peak = 24 * n / comm.size, max(comm.allgather(measure.resident("VmHWM") - idle))
    yield {"problem MB": 24e-6 * n, "share MB": share / 1e6, "peak MB": peak / 1e6, "ratio": peak / share}


def _gather(x: Any, index: Any) -> Any:
    return x[index]


def plans(effort: float) -> Iterator[Row]:
    def plan(side: int) -> exchange.Exchange:
        """The halo of a nine-point stencil, for a rank in the middle of a square grid."""
        shape, ranks, dtype = (500 * side, 500 * side), side * side, np.dtype(float)
        blocks = layout.parse("BLOCK, BLOCK", shape, ranks)

        def wanted(rank: int) -> list[Box]:
            return [tuple(range(max(a[0] - 1, 0), min(a[-1] + 2, 500 * side)) for a in blocks.owned(rank))]

        facts = Facts(shape, dtype, blocks, defined=True)
        demand = exchange.Demand(0, facts, wanted, lambda rank: blocks.mapping.holders(wanted(rank)[0]))
        return exchange.satisfy([demand], (ranks + side) // 2, ranks, [dtype])

    for side in 10, 100, 1000:
        seconds = min(timeit.repeat(functools.partial(plan, side), number=1, repeat=3 + round(100 * effort)))
        yield {"ranks": side * side, "messages": len(plan(side).sends), "µs": 1e6 * seconds}


def scheduler(effort: float) -> Iterator[Row]:
    from hpfpy.scheduling import schedule

    for count in (round(effort * n) for n in (1000, 10_000, 100_000)):
        rng = random.Random(0)
        tasks = {task: rng.uniform(1, 10) for task in range(count)}
        edges = {
            (rng.randrange(max(0, task - 100), task), task): rng.uniform(0, 10)
            for task in range(1, count)
            for _ in range(3)
        }
        start = time.perf_counter()
        makespan = schedule(tasks, edges, 8).makespan
        seconds = time.perf_counter() - start
        efficiency = sum(tasks.values()) / (8 * makespan)
        yield {
            "tasks": count,
            "edges": len(edges),
            "s": seconds,
            "µs per task": 1e6 * seconds / count,
            "efficiency": efficiency,
        }


def skew(effort: float) -> Iterator[Row]:
    """Exits are read on CLOCK_MONOTONIC, which only the ranks of one node share."""
    comm = world.current().comm
    from mpi4py import MPI

    _pin()
    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    true = clock.system_timer()
    rate, offset = 1 + 100e-6 * comm.rank / (comm.size - 1), 0.25 * comm.rank
    wrong = clock.Timer(lambda: rate * true.now() + offset, lambda at: true.wait_until((at - offset) / rate))
    methods = {
        "MPI_Barrier": comm.Barrier,
        "rt.synchronize()": rt.synchronize,
        "the same, on clocks 100 ppm and 0.25 s apart": clock.Clock(comm, MPI.MAX, wrong).synchronize,
    }
    rng = random.Random(comm.rank)
    for name, leave in methods.items():
        trials = []
        for _ in range(20 + round(5000 * effort)):
            true.wait_until(true.now() + rng.uniform(0, 100e-6))
            arrival = true.now()
            on_time = leave()
            trials.append((true.now(), arrival, on_time is False))
        exits, arrivals, missed = np.array(node.allgather(trials)).transpose(2, 0, 1)
        spread = 1e6 * np.percentile(np.ptp(exits, axis=0), [50, 95, 99, 100])
        yield {
            "method": name,
            **dict(zip(("median", "95%", "99%", "worst"), spread.tolist(), strict=True)),
            "missed %": 100 * missed.any(axis=0).mean(),
            "median cost": 1e6 * np.median(exits.max(axis=0) - arrivals.max(axis=0)),
        }
    node.Free()


def patterns(effort: float) -> Iterator[Row]:
    ranks = world.current()
    from hpfpy_runtime.machine import probes

    _pin()
    for pattern in profile.PATTERNS:
        for size in (8, 1 << 10, 1 << 15, 1 << 20):
            plain, synchronized = probes.pattern_times(ranks, pattern, size, 0.3 * effort)
            yield {
                "pattern": pattern,
                "bytes": size,
                "plain µs": 1e6 * plain,
                "synchronized µs": 1e6 * synchronized,
            }


@contextlib.contextmanager
def _disturbed() -> Iterator[None]:
    """Share the last rank's core with a busy loop, which ends by itself should that rank die.

    The threads of a single rank are left to the system, and the loop takes a core from one of them.
    """
    if rt.size() > 1:
        _pin()
    if rt.rank() != rt.size() - 1:
        yield
        return
    with subprocess.Popen(
        [sys.executable, "-c", f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(9999))"]
    ) as busy:
        try:
            yield
        finally:
            busy.kill()


def calibrate_disturbed(effort: float, output: Path) -> list[Row]:
    ranks = world.current()
    from hpfpy_runtime.machine import calibration

    with _disturbed():
        measured = calibration.calibrate(ranks, 6 * effort)
    if ranks.rank == 0:
        profile.save(measured, output)
    return []


def time_disturbed(split: str, preset: str, directory: Path) -> Iterator[Row]:
    kernel = KERNELS["polynomial_map"]
    subject = measure.Subject(measure.compiled(kernel, directory), world.current().comm)
    extent, steps = kernel.size(preset)
    # Long enough for each rank to see many of the operating system's time slices.
    arguments = kernel.make(extent, 20 * steps)
    measure.verified(kernel, subject, kernel.inputs("tiny"))
    with _disturbed():
        times = [subject.run(subject.copy(arguments))[0] for _ in range(5)]
    weights = ", ".join(f"{weight:.2f}" for weight in cost.current(rt.size()).weights())
    yield {"split": split, "weights": weights, "ms": 1e3 * statistics.median(times)}
