"""Checking rank programs without running them. HPFPY_CHECK_PLANS has that done for every plan."""

from __future__ import annotations

import itertools
import traceback
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Block, Box
from hpfpy_runtime.data.exchange import Message
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe.kernel import Kernel
from hpfpy_runtime.job.world import World, flag
from hpfpy_runtime.place.step import Step
from hpfpy_runtime.program import operations as ops
from hpfpy_runtime.program.operations import Program, Run

MAX_RANKS, MAX_CALLS = 16, 2000
"""Every plan is checked only up to this many ranks, and reads and races only up to this many calls."""


class InvalidPlan(AssertionError):
    pass


def is_due(world: World) -> bool:
    return (
        world.comm is not None and world.rank == 0 and world.size <= MAX_RANKS and flag("HPFPY_CHECK_PLANS")
    )


@contextmanager
def fatal(world: World) -> Iterator[None]:
    """Only one rank checks, so a failure must end the job: the others would wait for it for ever."""
    try:
        yield
    except Exception:
        if world.size > 1:
            traceback.print_exc()
            world.comm.Abort(1)
        raise


def check(
    programs: Sequence[Sequence[Program]], facts: Sequence[Facts] = (), steps: Sequence[Step] = ()
) -> None:
    """Check the programs of each rank. For those of a chain, give its `steps` and the `facts` before it."""
    for together in zip(*programs, strict=True):
        check_messages(together)
    for own in programs if steps else ():
        runs = [op for program in own for op in program.operations if isinstance(op, Run)]
        if sum(len(run.calls) for run in runs) <= MAX_CALLS:
            check_reads(own, facts, steps)
            for run in runs:
                check_races(run, steps)


def check_messages(programs: Sequence[Program]) -> None:
    """Every send meets a receive of the same elements, and all ranks end even if MPI buffers nothing."""
    network = _Network()
    running = {program.rank: _messages(program, network) for program in programs}
    while running:
        before = network.events
        running = {rank: steps for rank, steps in running.items() if next(steps, False)}
        if running and network.events == before:
            raise InvalidPlan(f"the ranks {sorted(running)} wait for ever")
    if any(len(calls) != len(programs) or len(set(calls)) > 1 for calls in network.collectives.values()):
        raise InvalidPlan("the ranks make different collective calls")
    if any(network.balance.values()):
        raise InvalidPlan("the ranks disagree on the lengths in an all-to-all")


class _Network:
    """Sends and receives that have found no partner yet, in order, and the requests that have."""

    def __init__(self) -> None:
        self.unmatched: dict[object, deque[tuple[object, Any]]] = defaultdict(deque)
        self.matched: set[object] = set()
        self.collectives: dict[int, list[object]] = defaultdict(list)
        self.balance: Counter[tuple[int, int, int]] = Counter()
        self.events = 0

    def post(self, sends: bool, source: int, destination: int, tag: object, message: Message) -> object:
        request, contents = object(), [(p.dtype, _listed(p.box)) for p in message.pieces]
        self.events += 1
        if waiting := self.unmatched[not sends, source, destination, tag]:
            partner, expected = waiting.popleft()
            if contents != expected:
                raise InvalidPlan(f"ranks {source} and {destination} disagree on what a message holds")
            self.matched |= {request, partner}
        else:
            self.unmatched[sends, source, destination, tag].append((request, contents))
        return request


def _listed(box: Box) -> list[object]:
    axes = [axis if isinstance(axis, range) else boxes.compact(axis) for axis in box]
    return [axis if isinstance(axis, range) else axis.tolist() for axis in axes]


def _messages(program: Program, network: _Network) -> Iterator[bool]:
    """Go through a program's messages, yielding whenever it has to wait."""
    rank, collectives = program.rank, itertools.count()
    contents: dict[int, Message] = {}
    pending: dict[int, list[object]] = defaultdict(list)
    receiving: set[int] = set()
    for operation in program.operations:
        match operation:
            case ops.Pack(message, staging):
                contents[staging] = message
            case ops.Receive(message, staging, tag):
                contents[staging] = message
                receiving.add(staging)
                pending[staging].append(network.post(False, message.peer, rank, tag, message))
            case ops.Send(staging) | ops.Unpack(_, staging) if staging in receiving:
                raise InvalidPlan(f"rank {rank} uses a message before it has arrived")
            case ops.Send(staging, peer, tag):
                pending[staging].append(network.post(True, rank, peer, tag, contents[staging]))
            case ops.Wait(stagings):
                requests = [request for staging in stagings for request in pending.pop(staging, ())]
                while not network.matched.issuperset(requests):
                    yield True
                receiving.difference_update(stagings)
                network.events += 1
            case ops.Broadcast() | ops.Gather() | ops.Reduce() | ops.Synchronized() | ops.AllToAll():
                if isinstance(operation, ops.AllToAll):
                    network.balance.update((rank, peer, n) for peer, _, n in operation.sends)
                    network.balance.subtract((peer, rank, n) for peer, _, n in operation.receives)
                calls = network.collectives[next(collectives)]
                calls.append(_signature(program, operation))
                network.events += 1
                while len(calls) < program.size:
                    yield True
    if pending:
        raise InvalidPlan(f"rank {rank} ends with messages under way")
    network.events += 1


def _signature(program: Program, operation: ops.Operation) -> object:
    match operation:
        case ops.Broadcast(staging, root):
            return "broadcast", root, program.stagings[staging]
        case ops.Gather(part, _, lengths):
            return "gather", lengths, program.stagings[part] == lengths[program.rank]
        case ops.Synchronized(pattern):
            return pattern
    return type(operation)


def _touched(callee: ops.Callee, box: Block, steps: Sequence[Step]) -> Iterator[tuple[int, bool, Box]]:
    """The slot of each box that a call may touch, and whether it may write it."""
    if not isinstance(callee.kernel, Kernel):
        yield from ((slot, number == 0, box) for number, slot in enumerate(callee.slots))
        return
    step = steps[callee.launch]
    slots = dict(zip(step.slots, callee.slots, strict=False))
    for reference in step.references:
        for image in reference.image([(axis,) for axis in box]):
            yield slots[reference.slot], reference.writes, image


def check_reads(programs: Sequence[Program], facts: Sequence[Facts], steps: Sequence[Step]) -> None:
    """A rank sends and reads only what it held at the start, or has since received or written."""
    rank = programs[0].rank
    gained: dict[int, list[Box]] = defaultdict(list)

    def require(slot: int, box: Box) -> None:
        missing = facts[slot].missing(rank, [box]) if slot < len(facts) else []
        for other in gained[slot] if missing else ():
            missing = boxes.subtract(missing, other)
        if missing:
            raise InvalidPlan(f"rank {rank} reads {missing[0]} of slot {slot}, which it does not have")

    for operation in (operation for program in programs for operation in program.operations):
        match operation:
            case ops.Pack(message):
                for piece in message.pieces:
                    require(piece.slot, piece.box)
            case ops.Unpack(message):
                for piece in message.pieces:
                    gained[piece.slot].append(piece.box)
            case Run() if programs[0].size > 1:
                for callee, box in operation.boxes():
                    if isinstance(callee.kernel, Kernel):
                        for write in steps[callee.launch].overwrites():
                            gained[write.slot] += write.image([(axis,) for axis in box])
                        for read in steps[callee.launch].reads:
                            # The image of a stride has its gaps filled, which need not be valid.
                            if read.slot in callee.slots and all(abs(s.scale) <= 1 for s in read.subscripts):
                                for image in read.image([(axis,) for axis in box]):
                                    require(read.slot, image)
                    for slot, writes, image in _touched(callee, box, steps):
                        if writes and slot < len(facts) and facts[slot].home is not None:
                            boxes.include(gained[slot], image)


def check_races(run: Run, steps: Sequence[Step]) -> None:
    """Tasks that may run at once share no element that one writes.

    The positions of one launch are taken to be independent, as the compiler has proved.
    """
    if run.tasks is None:
        return
    accesses: dict[tuple[int, bool], list[tuple[int, int, Box]]] = defaultdict(list)
    for task, rows in enumerate(itertools.starmap(slice, itertools.pairwise(run.tasks.starts))):
        found: dict[tuple[int, bool, int], list[Box]] = defaultdict(list)
        for callee, box in run.boxes(rows):
            launch = callee.launch if isinstance(callee.kernel, Kernel) else -1 - task
            for slot, writes, image in _touched(callee, box, steps):
                boxes.include(found[slot, writes, launch], image)
        for (slot, writes, launch), images in found.items():
            accesses[slot, writes] += [(task, launch, image) for image in images]
    for slot in {slot for slot, writes in accesses if writes}:
        for task, launch, written in accesses[slot, True]:
            for other, its_launch, its_box in accesses[slot, True] + accesses[slot, False]:
                if other != task and its_launch != launch and boxes.intersect(written, its_box) is not None:
                    raise InvalidPlan(f"the tasks {task} and {other} race on {written} of slot {slot}")
