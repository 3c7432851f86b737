"""A check of predictions: SimGrid replays every rank's messages on a fat tree, where they contend for links.

Kernels and copying take the times that our model gives them, so it is the communication that is checked.
"""

from __future__ import annotations

import itertools
import math
import re
import shutil
import subprocess
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from hpfpy.benchmarks import scaling
from hpfpy.benchmarks.harness import Options
from hpfpy.benchmarks.session import Row, Session
from hpfpy.report import explanation, timing
from hpfpy.report.durations import Durations
from hpfpy_runtime.data import trace
from hpfpy_runtime.data.exchange import TAG
from hpfpy_runtime.machine.cost import Machine
from hpfpy_runtime.program import cost
from hpfpy_runtime.program import operations as ops

INSTALL = "`apt install libsimgrid-dev`, or `micromamba install -c conda-forge simgrid`"
SPEED = 1e9
"""The hosts' operations in a second."""

HOURS = 3600
SHRUNK = {"tiny": dict.fromkeys(scaling.EXTENTS, 16), "quick": {"lu": 4}, "full": {}}
"""By how much extents are divided. Every rank's tiles must be planned here, which for LU takes long."""

STEPS = {"tiny": 4, "quick": 16, "full": 200}
"""SimGrid takes long over messages that contend, and further steps only repeat them."""


def simgrid(session: Session, options: Options) -> list[Row]:
    """Our prediction beside SimGrid's replay of the same messages on a fat tree. Both are simulated"""
    if shutil.which("smpirun") is None:
        return [{"program": f"skipped: install SimGrid with {INSTALL}"}]
    ranks, patient = 25 if options.preset == "tiny" else 1024, Session(session.directory, 2 * HOURS)
    rows = []
    for name, extent in scaling.EXTENTS.items():
        extent //= SHRUNK[options.preset].get(name, 1)
        folder = session.directory / f"simgrid-{name}"
        rows += patient.run("simgrid.replay", name, extent, STEPS[options.preset], ranks, folder)
    return [*rows, {"program": f"SimGrid comes with {INSTALL}"}]


def replay(name: str, extent: int, steps: int, ranks: int, folder: Path) -> Iterator[Row]:
    """`ranks` is a square."""
    folder.mkdir(exist_ok=True)
    machine, messages = scaling.machine(ranks), 0
    with scaling.rehearsed(scaling.call(name, extent, steps).signature) as rehearsal:
        report = explanation.report(rehearsal, machine)
        totals = [(event, times) for _, event, times in report.steps]
        durations = Durations(machine, [each.function for each in rehearsal.compiled], totals, built=False)
        for rank in range(ranks):
            actions = ["init", *_history(totals, durations, rank), "finalize"]
            messages += sum(action.startswith("isend") for action in actions)
            (folder / f"{rank}.txt").write_text("".join(f"{rank} {action}\n" for action in actions))
    yield {
        "program": name,
        "extent": extent,
        "steps": steps if name in ("stencil", "mesh") else None,
        "ranks": ranks,
        "messages": messages,
        "ours, simulated s": report.seconds,
        "SimGrid, simulated s": (theirs := _simulate(folder, machine)),
        "ratio": theirs / report.seconds,
    }
    shutil.rmtree(folder)


def _history(totals: Sequence[tuple[trace.Event, float]], durations: Durations, rank: int) -> Iterator[str]:
    """Neighbouring events that happen equally often are the rounds of one loop."""
    machine = durations.machine
    for times, events in itertools.groupby(totals, key=lambda total: total[1]):
        actions: list[str] = []
        for event, _ in events:
            if isinstance(event, trace.Transfer):
                program = timing.exchange_program(event.traffic, rank, machine.size)
                actions += _actions(program, machine, lambda program, run: 0.0)
            elif isinstance(event, trace.Schedule):
                actions += _actions(event.way.program(rank), machine, event.way.running)
            elif isinstance(event, trace.Launch) and event.plan.demands.of(rank).covers[event.member]:
                actions.append(_compute(durations.total(event, times) / times))
            if isinstance(event, trace.Launch) and event.collectives:
                actions.append(f"allreduce {cost.RESULTS_BYTES} 0")
        yield from actions * round(times)


def _compute(seconds: float) -> str:
    return f"compute {seconds * SPEED:.0f}"


def _actions(program: ops.Program, machine: Machine, running: cost.Running) -> Iterator[str]:
    """In SimGrid's format for time-independent traces."""
    rank, lengths, started = program.rank, program.stagings, defaultdict[int, list[str]](list)
    for operation in program.operations:
        match operation:
            case ops.Run():
                yield _compute(running(program, operation))
            case ops.Pack() | ops.Unpack() | ops.Reset():
                yield _compute(cost.copying(operation, machine.processor(rank)))
            case ops.Send(staging, peer, tag):
                started[staging].append(f"wait {rank} {peer} {tag}")
                yield f"isend {peer} {tag} {lengths[staging]}"
            case ops.Receive(message, staging, tag):
                started[staging].append(f"wait {message.peer} {rank} {tag}")
                yield f"irecv {message.peer} {tag} {message.length}"
            case ops.Wait(stagings):
                yield from (wait for staging in stagings for wait in started.pop(staging, ()))
            case ops.AllToAll():
                yield from _pairwise(operation, rank, program.size)
            case ops.Broadcast(staging, root):
                yield f"bcast {lengths[staging]} {root}"
            case ops.Gather(part, _, counts):
                yield f"allgatherv {lengths[part]} {' '.join(map(str, counts))}"
            case ops.Reduce():
                yield f"allreduce {cost.RESULTS_BYTES} 0"
            case ops.Synchronized() | ops.Spread():
                raise NotImplementedError(f"SimGrid has no action for {type(operation).__name__}")


def _pairwise(operation: ops.AllToAll, rank: int, size: int) -> Iterator[str]:
    """With one partner at a time, as MPI libraries do it for long messages."""
    sends, receives = ({peer: n for peer, _, n in side} for side in (operation.sends, operation.receives))
    for peer in sorted(sends.keys() | receives.keys(), key=lambda peer: rank ^ peer):
        waits = []
        if peer in receives:
            waits.append(f"wait {peer} {rank} {TAG}")
            yield f"irecv {peer} {TAG} {receives[peer]}"
        if peer in sends:
            waits.append(f"wait {rank} {peer} {TAG}")
            yield f"isend {peer} {TAG} {sends[peer]}"
        yield from waits


def _simulate(folder: Path, machine: Machine) -> float:
    """On two levels of switches with full bisection, whose four links add up to the profile's latency."""
    ranks, side, link = machine.size, math.isqrt(machine.size), machine.slowest_link
    (folder / "tree.xml").write_text(
        '<?xml version="1.0"?>\n<!DOCTYPE platform SYSTEM "https://simgrid.org/simgrid.dtd">\n'
        f'<platform version="4.1"><cluster id="tree" prefix="node" suffix="" radical="0-{ranks - 1}"\n'
        f'speed="{SPEED}f" bw="{link.bandwidth}Bps" lat="{link.latency / 4}s" sharing_policy="SPLITDUPLEX"\n'
        f'topology="FAT_TREE" topo_parameters="2;{side},{side};1,{side};1,1"/></platform>\n'
    )
    (folder / "hosts").write_text("".join(f"node{rank}\n" for rank in range(ranks)))
    (folder / "traces").write_text("".join(f"{rank}.txt\n" for rank in range(ranks)))
    # SimGrid's defaults are corrections for TCP over Ethernet.
    settings = ["network/model:CM02", "network/TCP-gamma:0", "network/crosstraffic:0"]
    settings += [f"smpi/{name}:0:{link.overhead}:0" for name in ("os", "ois", "or")]
    # It shares out the links anew at each instant that it tells apart, which is nearly all of its work.
    settings += ["surf/precision:1e-5", "smpi/privatization:no", "contexts/stack-size:256"]
    command = [
        "smpirun",
        "-np",
        str(ranks),
        "-platform",
        "tree.xml",
        "-hostfile",
        "hosts",
        "-replay",
        "traces",
    ]
    command += [f"--cfg={setting}" for setting in settings]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if ran.returncode or not (found := re.search(r"Simulation time ([\d.]+)", ran.stderr)):
        raise RuntimeError(f"SimGrid's replay did not finish: {ran.stderr[-2000:]}")
    return float(found[1])
