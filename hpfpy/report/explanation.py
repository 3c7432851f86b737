"""What a dry run and the compiler's own notes say about each source line."""

import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from hpfpy.diagnostics import Span, source_line
from hpfpy.ir import nodes
from hpfpy.ir.walk import statements
from hpfpy.report import timing
from hpfpy.report.durations import Durations
from hpfpy.report.loops import BUDGET
from hpfpy.report.rehearsal import Array, Rehearsal
from hpfpy_runtime.calls.reports import ADVICE
from hpfpy_runtime.calls.routines import routine_of
from hpfpy_runtime.data import trace
from hpfpy_runtime.job import units
from hpfpy_runtime.machine import cost, profile

Place = tuple[str, int]

_TRANSFERS = {
    "panels": "panels of the factors",
    "halo": "fetches neighbouring elements",
    "gather": "gathers on every rank",
    "reorganize": "changes the layout",
    "write-back": "sends results to their owners",
    "accumulate": "combines private sums",
    "symbolic": "fetches by solved sets",
    "inspected": "fetches by an inspector's schedule, if the indices are as local as a partitioned mesh's",
}


@dataclass
class Line:
    """Totals over the call and all ranks; `memory` is the most that one rank holds of the arrays in use."""

    file: str
    line: int
    text: str
    form: str = ""
    layouts: dict[str, str] = field(default_factory=dict)
    grids: list[tuple[int, ...]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    runs: float = 0
    messages: float = 0
    bytes: float = 0
    reorganizations: float = 0
    memory: int = 0
    seconds: float = 0.0

    def note(self, *notes: str, first: bool = False) -> None:
        self.notes = list(dict.fromkeys([*notes, *self.notes] if first else [*self.notes, *notes]))


@dataclass
class Merged:
    """So many `nests`, on these `lines`, that one decomposition serves, and the `grids` that they ran on."""

    lines: list[int]
    nests: int
    equations: list[str]
    solutions: list[str]
    grids: list[tuple[int, ...]]


@dataclass
class Report:
    """One call on one machine. `steps` are its distinct events in order, each with its line and count.

    `traffic` is the bytes by sender and receiver, if every rank was looked at. Unless the report is
    `exact`, its `notes` say why not, or its `doubts`, which are by line.
    """

    call: str
    machine: cost.Machine
    lines: list[Line] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    steps: list[tuple[Line, trace.Event, float]] = field(default_factory=list)
    traffic: dict[tuple[int, int], float] = field(default_factory=lambda: defaultdict(float))
    exact: bool = True
    doubts: dict[int, str] = field(default_factory=dict)
    regions: list[Merged] = field(default_factory=list)
    unmerged: "Report | None" = None

    def total(self, name: str) -> int:
        """Of "messages", "bytes" or "reorganizations"."""
        return round(sum(getattr(line, name) for line in self.lines))

    @property
    def memory(self) -> int:
        return max(line.memory for line in self.lines)

    @property
    def seconds(self) -> float:
        return sum(line.seconds for line in self.lines)


def machine_for(ranks: int, described: profile.Profile | None = None) -> cost.Machine:
    """`ranks` ranks of a profile, by default that of HPFPY_MACHINE, with more nodes if it has too few."""
    if described is None and (path := os.environ.get("HPFPY_MACHINE")):
        described = profile.load(path)
    return cost.Machine(profile.extended(described, ranks) if described else profile.default(ranks), ranks)


def report(
    rehearsal: Rehearsal, machine: cost.Machine, budget: float = BUDGET, merges: bool = True, threads: int = 1
) -> Report:
    """With `threads`, each of the machine's processors stands for so many cores."""
    outcome = rehearsal.run(machine, budget, merges=merges)
    shown = ", ".join(map(_shown, rehearsal.arguments.values()))
    name = rehearsal.function.__name__
    result = Report(f"{name}({shown})" if rehearsal.start is None else _title(rehearsal), machine)
    listing = _Listing(rehearsal, result)
    listing.add_events(outcome.totals, threads)
    listing.add_program()
    result.doubts = dict(outcome.guesses)
    if rehearsal.steered_by_data:
        result.notes.append("Computed values steer this function; each is taken to be 1.")
    if outcome.failure:
        result.doubts[outcome.failure[0]] = f"the dry run ends here: {outcome.failure[1]}"
        result.notes.append(f"The figures cover only what comes before line {outcome.failure[0]}.")
    if rehearsal.needs_python and machine.size > 1:
        result.notes.append(
            "Rank 0 runs this function's Python. What it sends and gathers for that is estimated."
        )
        result.exact = False
    if machine.size > trace.ALL_RANKS:
        result.notes.append("Totals are scaled up from a sample of the ranks.")
    if machine.size == 1:
        result.notes.append(
            "One rank sends nothing: ask about more with `-n P`, or `.explain(..., ranks=P)`."
        )
    for number, doubt in result.doubts.items():
        listing.at("", number).note(doubt)
    result.exact &= not (result.doubts or rehearsal.steered_by_data or machine.size > trace.ALL_RANKS)
    result.lines = listing.ordered()
    return result


def _extent(rehearsal: Rehearsal) -> Span:
    """The lines that are shown whatever they do: the function's, or those of the one stretch."""
    routine = routine_of(rehearsal.function.python) if rehearsal.start is None else rehearsal.start[0].routine
    if routine is None:
        raise TypeError(f"the source of `{rehearsal.function.__name__}` is not available")
    first, last = getattr(routine.node, "lineno", 1), getattr(routine.node, "end_lineno", 1)
    if rehearsal.start is not None:
        steps, position = routine.steps, rehearsal.start[1]
        ends = [
            taken.position for version in rehearsal.versions[routine, position] for taken in version.exits
        ]
        lines = [step.lineno for step in steps.nodes[position : max(*ends, position + 1)]]
        first, last = min(lines), max(lines)
    return Span(routine.unit.file, first, 0, last, 0)


def _title(rehearsal: Rehearsal) -> str:
    span = _extent(rehearsal)
    return f"{os.path.basename(span.file)}, from line {span.line}"


def _shown(value: Any) -> str:
    if getattr(value, "shape", ()) and not isinstance(value, Array):
        return f"{value.dtype}{list(value.shape)}"
    text = repr(value) if isinstance(value, str) else " ".join(str(value).split())
    return text if len(text) < 40 else f"<{type(value).__name__}>"


def _splits(block: nodes.Block) -> bool:
    return any(isinstance(s, nodes.Launch) and s.dims for s in statements(block))


class _Listing:
    def __init__(self, rehearsal: Rehearsal, result: Report) -> None:
        self.result, self.machine = result, result.machine
        self.functions = [compiled.function for compiled in rehearsal.compiled]
        self.interpreted, self.built = rehearsal.interpreted, rehearsal.built
        self.home = _extent(rehearsal)
        self.lines: dict[Place, Line] = {}
        self.program = [s for function in self.functions for s in statements(function.body)]
        self.paths = {os.path.basename(s.span.file): s.span.file for s in self.program}
        self.paths[""] = self.paths[os.path.basename(self.home.file)] = self.home.file
        for number in range(self.home.line, self.home.end_line + 1):
            self.at("", number)

    def at(self, file: str, number: int) -> Line:
        """A line. Without a file, it is the function's; line 0 is its `def`."""
        path = self.paths.get(os.path.basename(file), file)
        place = (os.path.basename(path), number or self.home.line)
        if place not in self.lines:
            self.lines[place] = Line(*place, source_line(path, place[1]).rstrip())
        return self.lines[place]

    def of(self, span: Span) -> Line:
        return self.at(span.file, span.line)

    def ordered(self) -> list[Line]:
        """The function, then those lines of its helpers of which there is something to say."""
        own, first, last = os.path.basename(self.home.file), self.home.line, self.home.end_line
        inside = {place for place in self.lines if place[0] == own and first <= place[1] <= last}
        return [self.lines[place] for place in sorted(self.lines, key=lambda p: (p not in inside, p))]

    def add_events(self, totals: Sequence[tuple[trace.Event, float]], threads: int) -> None:
        self.at("", 0).seconds += timing.call_time(self.machine)
        durations = Durations(self.machine, self.functions, totals, self.built, threads)
        sent: dict[tuple[Place, str], float] = defaultdict(float)
        interpreted = {(os.path.basename(obstacle.file), obstacle.line) for obstacle in self.interpreted}
        for event, times in totals:
            if (
                isinstance(event, trace.Interval)
                and (os.path.basename(event.source), event.line) not in interpreted
            ):
                continue
            line = self.at(event.source, event.line)
            self.result.steps.append((line, event, times))
            line.seconds += durations.total(event, times)
            if id(event) in durations.timed:
                line.note("its kernel was timed here, on made-up values")
            match event:
                case trace.Launch():
                    self._launch(line, event)
                case trace.Schedule():
                    line.form = "tasks"
                    line.note(*filter(None, [event.method]), *event.notes)
                    self._traffic(line, event.traffic, times)
                case trace.Transfer():
                    if nbytes := self._traffic(line, event.traffic, times):
                        moves = event.kind == "halo" and event.reorganizations
                        what = _TRANSFERS.get("reorganize" if moves else event.kind, event.kind)
                        what += f" ({', '.join(dict.fromkeys(event.names))})" * bool(event.names)
                        sent[(line.file, line.line), what + " at the end" * (not event.line)] += nbytes
                    line.reorganizations += times * event.reorganizations
                    self.result.exact &= event.kind != "inspected"
                case trace.Interval():
                    line.note("its time was measured here, on made-up values")
            line.runs += times * (not isinstance(event, trace.Transfer))
            if isinstance(event, trace.Launch | trace.Schedule):
                line.memory = max(line.memory, *event.memory.values(), 0)
                for operand in sorted(event.operands, key=lambda operand: not operand.written):
                    if operand.shape:
                        line.layouts[operand.name] = str(operand.layout or "replicated")
        for (place, what), nbytes in sent.items():
            self.lines[place].note(f"{what}: {units.size(nbytes)}")

    def _launch(self, line: Line, event: trace.Launch) -> None:
        if event.form == "parallel" or (event.space and self.machine.size == 1):
            line.form = "parallel"
        elif not line.form:
            line.form = "serial"
        if event.form == "serial" and event.space and self.machine.size > 1:
            line.note("could be split, but every rank runs all of it where that is too little work to share")
        if event.grid and event.grid not in line.grids:
            line.grids.append(event.grid)
        if event.member == 0:
            deep = event.depth > 1 and self.machine.size > 1
            gains = [f"one exchange {event.depth} layers deep"] * deep + ["tiles in cache"] * bool(
                event.tiles
            )
            if gains and not any(note.startswith("begins a chain") for note in line.notes):
                line.note(f"begins a chain of {event.chain} launches that share {' and '.join(gains)}")
        if event.contracted:
            line.note(f"only a few rows of {', '.join(event.contracted)} exist at a time")
        line.note(*getattr(event.region, "notes", ()))

    def _traffic(self, line: Line, traffic: trace.Traffic, times: float) -> float:
        messages, nbytes = (times * total for total in traffic.totals(self.machine.size))
        line.messages += messages
        line.bytes += nbytes
        for pair, length in traffic.pairs.items():
            self.result.traffic[pair] += times * length
        return nbytes

    def add_program(self) -> None:
        """What the compiler knows, also of lines that this call does not reach."""
        for s in self.program:
            why = s.graph.reason if isinstance(s, nodes.Tasks) else getattr(s, "obstacle", None)
            if why:
                line = self.of(s.span)
                line.form = line.form or "in order"
                leads = {"parallel": "one loop stays serial", "tasks": "not simply parallel"}
                line.note(f"{leads.get(line.form, 'serial')}: {why}", first=True)
        for s in self.program:
            if isinstance(s, nodes.Launch | nodes.Tasks) and self.of(s.span).runs:
                for inner in statements(s.body):
                    part = self.of(inner.span)
                    part.form = part.form or f"in line {s.span.line}"
        for s in self.program:
            if isinstance(s, nodes.If) and self.of(s.span).form == "serial" and _splits(s.orelse):
                self.of(s.span).note("with more data, the loops inside it run in parallel")
            if isinstance(s, nodes.For | nodes.While) and not self.of(s.span).form:
                self.of(s.span).form = "in order" * any(self.of(t.span).runs > 0 for t in statements(s.body))
        for file, number, reason, intended in self.interpreted:
            line = self.at(file, number)
            line.form = "interpreted"
            advice = "as `SERIAL` asks" if intended else f"{reason}; {ADVICE}"
            line.note(f"NumPy runs it on gathered arrays: {advice}", first=True)
