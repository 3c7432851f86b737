"""What rank programs send, hold and take: LogGP for their messages, given the times of their kernels."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from hpfpy_runtime.data import boxes
from hpfpy_runtime.machine.cost import Machine
from hpfpy_runtime.machine.profile import Processor
from hpfpy_runtime.program import operations as ops
from hpfpy_runtime.program.operations import AllToAll, Broadcast, Gather, Program, Run, Send, Synchronized

Running = Callable[[Program, Run], float]
"""The seconds that a `Run` of a program takes."""

RESULTS_BYTES = 64


def sent(program: Program) -> list[tuple[int, int]]:
    """The peer and the bytes of each message of array data. A collective counts as one to each other rank."""
    messages = []
    for operation in program.operations:
        match operation:
            case Send(staging, peer):
                messages.append((peer, program.stagings[staging]))
            case Synchronized(sends=sends):
                messages += [(peer, program.stagings[staging]) for peer, staging in sends]
            case AllToAll(sends=places):
                messages += [(peer, length) for peer, _, length in places]
            case Broadcast(staging, root) if root == program.rank:
                messages += _to_all(program, staging)
            case Gather(part) if program.stagings[part]:
                messages += _to_all(program, part)
    return messages


def _to_all(program: Program, staging: int) -> list[tuple[int, int]]:
    return [(peer, program.stagings[staging]) for peer in range(program.size) if peer != program.rank]


def working_bytes(program: Program) -> int:
    """The most that a program holds at once beside its operands: its locals, and messages."""
    last = {staging: k for k, op in enumerate(program.operations) for staging in ops.stagings_of(op)}
    live: set[int] = set()
    held = peak = 0
    for number, operation in enumerate(program.operations):
        for staging in set(ops.stagings_of(operation)) - live:
            live.add(staging)
            peak = max(peak, held := held + program.stagings[staging])
        held -= sum(program.stagings[s] for s in set(ops.stagings_of(operation)) if last[s] == number)
    own = (local for local in program.locals if local.over is None)
    return peak + sum(
        boxes.volume(local.block) * program.operands[local.like].dtype.itemsize for local in own
    )


def copying(operation: ops.Pack | ops.Unpack | ops.Reset, processor: Processor) -> float:
    """Seconds to read and write the elements of a message."""
    length = operation.message.length
    return 2 * length / processor.streaming(2 * length)


@dataclass
class Course:
    """How a program went: when it ended, and the start and end of each `Run`."""

    seconds: float = 0.0
    runs: list[tuple[Run, float, float]] = field(default_factory=list)


def replay(programs: Sequence[Program], machine: Machine, running: Running) -> list[Course]:
    """Follow programs that start together. Ranks that are not among them are taken to keep nobody waiting."""
    arrivals: dict[object, deque[float]] = defaultdict(deque)
    present = {program.rank for program in programs}
    players = [_Player(program, machine, present, arrivals) for program in programs]
    unfinished = [player.play(running) for player in players]
    while unfinished:
        unfinished = [steps for steps in unfinished if next(steps, False)]
    return [player.course for player in players]


class _Player:
    """A rank's clock. Its messages leave one at a time and come in one at a time, beside its other work."""

    def __init__(
        self, program: Program, machine: Machine, present: set[int], arrivals: dict[object, deque[float]]
    ) -> None:
        self.program, self.machine, self.present, self.arrivals = program, machine, present, arrivals
        self.processor, self.course = machine.processor(program.rank), Course()
        self.now = self.sent_by = self.received_by = 0.0
        self.leaving: dict[int, float] = {}
        self.posted: dict[int, tuple[ops.Receive, float]] = {}

    def play(self, running: Running) -> Iterator[bool]:
        """Yields while it waits for a message that has not been sent yet."""
        for operation in self.program.operations:
            if isinstance(operation, Run):
                start, self.now = self.now, self.now + running(self.program, operation)
                self.course.runs.append((operation, start, self.now))
            elif isinstance(operation, ops.Wait):
                for staging in operation.stagings:
                    yield from self._wait(staging)
            else:
                self.now += self._start(operation)
        self.course.seconds = self.now

    def _start(self, operation: ops.Operation) -> float:
        """The time for which an operation occupies the rank."""
        machine, rank, lengths = self.machine, self.program.rank, self.program.stagings
        match operation:
            case ops.Pack() | ops.Unpack() | ops.Reset():
                return copying(operation, self.processor)
            case Send(staging, peer, tag):
                link = machine.link(rank, peer)
                start = max(self.now + link.overhead, self.sent_by)
                self.leaving[staging] = start + lengths[staging] / link.bandwidth
                self.sent_by = max(self.leaving[staging], start + link.gap)
                self.arrivals[rank, peer, tag].append(self.leaving[staging] + link.latency)
                return link.overhead
            case ops.Receive(_, staging):
                self.posted[staging] = operation, self.now
            case Broadcast(staging):
                return machine.collective_time("broadcast", lengths[staging]) - machine.exchange_overhead
            case Gather(_, staging):
                return machine.collective_time("allgather", lengths[staging]) - machine.exchange_overhead
            case ops.Reduce() if machine.size > 1:
                return (machine.size - 1).bit_length() * machine.message_time(RESULTS_BYTES)
            case Synchronized(_, sends, receives):
                longer = max(
                    ([lengths[staging] for _, staging in side] for side in (sends, receives)), key=sum
                )
                return machine.exchange_time(len(longer), sum(longer))
            case AllToAll(_, outgoing, _, incoming):
                longer = max(([length for *_, length in side] for side in (outgoing, incoming)), key=sum)
                return machine.exchange_time(len(longer), sum(longer))
        return 0.0

    def _wait(self, staging: int) -> Iterator[bool]:
        self.now = max(self.now, self.leaving.pop(staging, 0.0))
        if staging not in self.posted:
            return
        (message, _, tag, _), posted = self.posted.pop(staging)
        link, key = self.machine.link(message.peer, self.program.rank), (message.peer, self.program.rank, tag)
        while message.peer in self.present and not self.arrivals[key]:
            yield True
        flowing = message.length / link.bandwidth
        arrival = self.arrivals[key].popleft() if self.arrivals[key] else posted + link.latency + flowing
        self.received_by = max(arrival, max(posted, self.received_by) + flowing)
        self.now = max(self.now, self.received_by) + link.overhead
