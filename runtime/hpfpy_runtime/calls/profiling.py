"""`HPFPY_PROFILE`: compute time, waiting and imbalance per source line, and a trace that Perfetto opens."""

from __future__ import annotations

import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType
from typing import Any, NamedTuple

from hpfpy_runtime.data import trace
from hpfpy_runtime.job import faults, units
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.machine import clock
from hpfpy_runtime.rewriting import sources

TRACE_VERSION = 1
MAX_SLICES = 200_000
"""The trace holds this many slices in all. The table counts everything."""

Place = tuple[str, int]


class Slice(NamedTuple):
    name: str
    kind: str
    start: float
    seconds: float


@dataclass(slots=True)
class Tally:
    """One rank's totals for one source line."""

    runs: int = 0
    compute: float = 0.0
    wait: float = 0.0
    sent: int = 0


@dataclass(slots=True)
class Log:
    """One rank's profile. It takes events as they come, so that a long call does not pile them up."""

    lines: dict[Place, Tally] = field(default_factory=lambda: defaultdict(Tally))
    texts: dict[str, list[str]] = field(default_factory=dict)
    slices: list[Slice] = field(default_factory=list)
    room: int = MAX_SLICES
    calls: int = 0
    seconds: float = 0.0
    compiling: float = 0.0
    home: Place = ("", 0)

    def append(self, event: trace.Event) -> None:
        place = (os.path.basename(event.source) or self.home[0], event.line) if event.line else self.home
        label, kind = f"{place[0]}:{place[1]}", getattr(event, "kind", "compute")
        compute, wait = getattr(event, "compute", 0.0), getattr(event, "wait", 0.0)
        if compute:
            self.note(Slice(label if kind == "compute" else f"{kind} {label}", kind, event.start, compute))
        if wait:
            name = "combine" if kind == "compute" else kind
            self.note(Slice(f"{name} {label}", "wait", event.start + compute, wait))
        if kind == "compile":
            self.compiling += compute
            return
        tally = self.lines[place]
        tally.runs += not isinstance(event, trace.Transfer)
        tally.compute += compute
        tally.wait += wait
        if isinstance(event, trace.Transfer | trace.Schedule):
            tally.sent += sum([load.sent for load in event.traffic.loads.values()])

    def note(self, piece: Slice) -> None:
        if len(self.slices) < self.room:
            self.slices.append(piece)


_log = Log()


@contextmanager
def profiled(function: FunctionType | None, file: str = "") -> Iterator[None]:
    """Add a call of a compiled function, or the script in `file`, to this rank's profile. Collective."""
    world = worlds.current()
    if not _log.calls:
        _log.room = MAX_SLICES // world.size
        if world is _whole_job():
            clock.of(world)  # With the alignment at the end, this gives the drift.
    _log.calls += 1
    code = function and function.__code__
    _log.home = (os.path.basename(code.co_filename if code else file), code.co_firstlineno if code else 1)
    start = time.perf_counter()
    try:
        with trace.listen(_log):
            yield
    finally:
        _log.seconds += (seconds := time.perf_counter() - start)
        _log.note(Slice(f"{function.__name__}()" if function else _log.home[0], "call", start, seconds))
        _log.texts = {os.path.basename(unit.file): unit.text.split("\n") for unit in sources.units()}


def _whole_job() -> worlds.World | None:
    return worlds.whole_job() if worlds.whole_job.cache_info().currsize else None


def _finish() -> None:
    """Report. Collective over the whole job, unless it only ever ran on sub-communicators."""
    world, logs = _whole_job(), [_log]
    if world is not None and world.size > 1:
        common = clock.of(world)
        common.align()
        offset = common.now() - common.rate * time.perf_counter()
        _log.slices = [piece._replace(start=common.rate * piece.start + offset) for piece in _log.slices]
        _log.lines = dict(_log.lines)
        logs = world.comm.gather(_log)
    if not (worlds.live or _log.calls) or worlds.rank() != 0:
        return
    if not any(log.calls for log in logs):
        print("hpfpy: nothing to profile: no compiled function was called", file=sys.stderr)
        return
    chosen = os.environ["HPFPY_PROFILE"]
    path = chosen if chosen.endswith(".json") else f"{Path(sys.argv[0]).stem.lstrip('-')}.trace.json"
    print(table(logs), file=sys.stderr)
    try:
        with open(path, "w", encoding="utf-8") as stream:
            json.dump(chrome_trace(logs), stream)
    except OSError as error:
        print(f"hpfpy: cannot write the trace to {path}: {error.strerror}", file=sys.stderr)
        return
    part = " of the beginning" if any(len(log.slices) >= log.room for log in logs) else ""
    print(f"A trace{part} is in {path}; Perfetto (ui.perfetto.dev) opens it.", file=sys.stderr)


def table(logs: Sequence[Log]) -> str:
    """Means over the ranks. Imbalance is how much longer than the mean the slowest rank computed."""
    size, texts = len(logs), {name: text for log in logs for name, text in log.texts.items()}
    total, compiling = sum(log.seconds for log in logs) / size, sum(log.compiling for log in logs) / size
    rows = [("line", "runs", "compute", "waiting", "imbalance", "sent", "share", "source")]
    accounted = 0.0
    for file, number in sorted({place for log in logs for place in log.lines}):
        tallies = [log.lines.get((file, number), Tally()) for log in logs]
        compute, wait = sum(t.compute for t in tallies) / size, sum(t.wait for t in tallies) / size
        accounted += compute + wait
        rows.append(
            (
                f"{file}:{number}",
                f"{max(t.runs for t in tallies):,}",
                units.seconds(compute),
                units.seconds(wait),
                f"{max(t.compute for t in tallies) / compute - 1:.0%}" if compute else "",
                units.size(sum(t.sent for t in tallies)),
                f"{(compute + wait) / (total - compiling):.0%}",
                "".join(texts.get(file, [])[number - 1 : number]).strip()[:60],
            )
        )
    calls = units.count(max(log.calls for log in logs), "call")
    return "\n".join(
        [
            f"Profile of {calls} on {units.count(size, 'rank')}: {units.seconds(total)}, as a mean per rank",
            *units.columns(rows, "<>>>>>><"),
            f"Besides: {units.seconds(compiling)} compiling and loading, "
            f"{units.seconds(max(total - compiling - accounted, 0))} in Python and planning.",
        ]
    )


def chrome_trace(logs: Sequence[Log]) -> dict[str, Any]:
    """The Trace Event Format, with a process for each rank, in microseconds from the first call."""
    origin = min(piece.start for log in logs for piece in log.slices)
    events: list[dict[str, Any]] = []
    for rank, log in enumerate(logs):
        where = {"pid": rank + 1, "tid": rank + 1}
        events.append({"name": "process_name", "ph": "M", "args": {"name": f"rank {rank}"}, **where})
        for name, kind, start, seconds in log.slices:
            # Rounding both ends keeps neighbours from overlapping, which Perfetto would refuse.
            first, last = round(1e6 * (start - origin)), round(1e6 * (start + seconds - origin))
            events.append({"name": name, "cat": kind, "ph": "X", "ts": first, "dur": last - first, **where})
    return {"traceEvents": events, "displayTimeUnit": "ms", "metadata": {"hpfpy_trace": TRACE_VERSION}}


if worlds.flag("HPFPY_PROFILE"):
    faults.on_success.append(_finish)
