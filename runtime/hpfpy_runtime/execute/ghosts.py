"""Ghosts: the remote elements that irregular subscripts touch, and the schedules that move them.

Storage is addressed in global coordinates, so a ghost lies where the element itself would, and the
executor is the serial kernel. Ghosts that are read are fetched before it; those that it updates start
from the identity, and go to their owners after it, as do those that it stores.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes, trace
from hpfpy_runtime.data.boxes import Axis, Box
from hpfpy_runtime.data.buffer import Buffer, stamp
from hpfpy_runtime.data.exchange import Exchange, Parcels
from hpfpy_runtime.describe.irregular import Found, Solved
from hpfpy_runtime.describe.references import Reference
from hpfpy_runtime.execute.executor import Executable, Executor
from hpfpy_runtime.job.world import World
from hpfpy_runtime.plan import table
from hpfpy_runtime.plan.builder import Builder
from hpfpy_runtime.plan.chains import ChainPlan
from hpfpy_runtime.program.operations import Array, Callee, Reset

MAX_SCHEDULES = 64

Marks = dict[int, NDArray[np.bool_]]
Route = tuple[int, bool]
"""A slot, and whether its ghosts are written rather than read."""
Sets = tuple[dict[int, list[Box]], dict[int, list[Box]]]
"""A rank's ghosts by their owner, and its own elements by the rank that has them as ghosts."""


class Schedule:
    """The sets of each route, for index arrays as of `stamp`. `fetched` has the versions that ghosts hold."""

    def __init__(self, stamp: object) -> None:
        self.stamp = stamp
        self.sets: dict[Route, Sets] = {}
        self.fetched: dict[int, object] = {}
        self.exchanges: dict[tuple[Route, ...], Exchange] = {}
        self.programs: dict[object, Executable] = {}


def forget(world: World) -> None:
    """Drop all schedules, as at the end of a call: until the next, any index array may change unseen."""
    world.caches.pop(Schedule, None)


class Ghosts:
    """One rank's handling of the scheduled buffers of a step that stands alone.

    Schedules are kept by the world, not here: ranks drop plans at will, but must inspect together.
    """

    def __init__(self, plan: ChainPlan, executor: Executor) -> None:
        self.plan, self.demands, self.executor = plan, plan.demands, executor
        self.world = world = executor.world
        self.step = step = plan.last
        self.dtypes = [step.facts[slot].dtype for slot in range(len(step.facts))]
        self.routes: dict[Route, list[Reference]] = {}
        for slot in step.scheduled:
            for reference in step.by_slot[slot]:
                if reference.writes or step.facts[slot].home is not None:
                    self.routes.setdefault((slot, reference.writes), []).append(reference)
        self.inspected = {route for route, found in self.routes.items() if any(map(self._level, found))}
        self.solved = {route: self._sets(route, world.rank) for route in self.routes.keys() - self.inspected}
        self.key = step.region, repr((step.sizes, step.slots, step.partition, step.layouts, [*self.routes]))
        self.request = object()

    def _probes(self, reference: Reference) -> dict[int, int]:
        """The probes that decide whose elements a reference touches, each with the length of its axis."""
        return {
            given.probe: reference.shape[k]
            for k, given in self.step.irregular(reference).items()
            if isinstance(given, Found)
        }

    def _level(self, reference: Reference) -> int:
        inspector = self.step.region.inspector
        return max([inspector.levels[probe] for probe in self._probes(reference) if inspector], default=0)

    def _touched(self, found: Iterable[Reference], rank: int, owner: int, marks: Marks) -> list[Box]:
        """The elements of `owner` that `rank` touches, each once. An axis without marks counts whole."""
        cover, touched = self.demands.of(rank).covers[0], list[Box]()
        for reference in found if cover is not None else ():
            assert cover is not None
            owned = self.step.layouts[reference.slot].owned(owner)
            if not boxes.volume(owned):
                break
            axes = reference.axes(cover)
            for k, given in self.step.irregular(reference).items():
                within = boxes.bounds(owned[k])
                if isinstance(given, Solved):
                    axes[k] = given.elements(cover, within, reference.shape[k])
                elif given.probe in marks:
                    axes[k] = _marked(marks[given.probe], within)
            touched += filter(None, (boxes.intersect(box, owned) for box in itertools.product(*axes)))
        return boxes.disjoint(touched)

    def _peers(self, route: Route, rank: int) -> list[int]:
        replica = self.step.layouts[route[0]].mapping.replica
        return [peer for peer in range(self.world.size) if peer != rank and replica(peer) == replica(rank)]

    def _sets(self, route: Route, rank: int) -> Sets:
        """Both sides work out the same boxes from the formulas, so nothing is negotiated."""
        found, peers = self.routes[route], self._peers(route, rank)
        return (
            {peer: self._touched(found, rank, peer, {}) for peer in peers},
            {peer: self._touched(found, peer, rank, {}) for peer in peers},
        )

    def fetch(self, buffers: Sequence[Buffer], values: Sequence[bytes]) -> Schedule:
        """Get ready for the kernel, inspecting if need be. Collective."""
        step, inspector = self.step, self.step.region.inspector
        now = None
        if inspector is not None and self.inspected:
            sources = [buffers[slot] for slot in sorted(step.region.slots_of(inspector.sources, step.slots))]
            now = stamp(sources), [values[0][8 * k : 8 * k + 8] for k in inspector.values]
        known: dict[object, Schedule] = self.world.caches.setdefault(Schedule, {})
        self._reserve(buffers)
        schedule = known.get(self.key)
        if schedule is None or schedule.stamp != now:
            if len(known) >= MAX_SCHEDULES:
                known.clear()
            schedule = known[self.key] = Schedule(now)
            self.executor.unrepeatable()
            schedule.sets |= self.solved
            if self.world.comm is None:
                schedule.sets |= {route: self._sets(route, self.world.rank) for route in self.inspected}
            elif self.inspected:
                self._inspect(schedule, buffers, values)
        self._refresh(schedule, buffers, values, [slot for slot, writes in self.routes if not writes])
        for (slot, writes), (reference, *_) in self.routes.items():
            if writes and reference.op:
                self.executor.run(self._resetting(schedule, slot, reference.op), buffers, values)
        return schedule

    def deliver(self, schedule: Schedule, buffers: Sequence[Buffer], values: Sequence[bytes]) -> None:
        """Take what the kernel wrote to its owners. Collective."""
        for (slot, writes), (reference, *_) in self.routes.items():
            if writes:
                self._run(schedule, ((slot, True),), buffers, values, reference.op)

    def _reserve(self, buffers: Sequence[Buffer]) -> None:
        """Make room for element 0 of each irregular axis, on which a subscript that fails lands."""
        cover = self.demands.of(self.world.rank).covers[0]
        for slot in self.step.scheduled if cover is not None and self.world.comm is not None else ():
            assert cover is not None
            held = buffers[slot].storage
            if held is None or not (held.complete or self.request in held.served):
                wanted: list[Box] = []
                for reference in self.step.by_slot[slot]:
                    axes = reference.axes(cover)
                    for k in self.step.irregular(reference):
                        axes[k] = [range(1)]
                    wanted += itertools.product(*axes)
                buffers[slot].reserve(wanted or [boxes.whole(buffers[slot].shape)], request=self.request)

    def _refresh(
        self, schedule: Schedule, buffers: Sequence[Buffer], values: Sequence[bytes], slots: Iterable[int]
    ) -> None:
        """Fetch the ghosts of those buffers that have been written since they last were."""
        stale = [slot for slot in slots if schedule.fetched.get(slot) != buffers[slot].version]
        if stale:
            self._run(schedule, tuple([(slot, False) for slot in stale]), buffers, values)
            schedule.fetched |= {slot: buffers[slot].version for slot in stale}

    def _inspect(self, schedule: Schedule, buffers: Sequence[Buffer], values: Sequence[bytes]) -> None:
        """Find the sets level by level, since an index array may itself be read through another."""
        step, inspector, started = self.step, self.step.region.inspector, time.perf_counter()
        assert inspector is not None
        sources = step.region.slots_of(inspector.sources, step.slots)
        levels = {route: max(map(self._level, self.routes[route])) for route in self.routes}
        last, marks = max(levels.values()), Marks()
        for level in range(last + 1):
            wanted = [r for route in self.inspected for r in self.routes[route]]
            if any(inspector.levels[probe] == level for r in wanted for probe in self._probes(r)):
                marks |= self._mark(level, buffers, values)
            indices = [route for route in self.routes if route[0] in sources and level < last]
            asked = {
                route: [reference for reference in self.routes[route] if self._level(reference) <= level]
                for route in sorted(self.inspected)
                if levels[route] == level or (route in indices and level < levels[route])
            }
            if any(asked.values()):
                schedule.sets |= self._negotiate(asked, marks)
                schedule.exchanges.clear()
                schedule.programs.clear()
                for slot, _ in asked:
                    schedule.fetched.pop(slot, None)
            self._refresh(
                schedule, buffers, values, [route[0] for route in indices if route in schedule.sets]
            )
        if trace.recordings:
            self._report(
                "inspect",
                sorted(sources),
                trace.traffic(self.world, lambda rank: self._part(rank, {})),
                started,
            )

    def _mark(self, level: int, buffers: Sequence[Buffer], values: Sequence[bytes]) -> Marks:
        """Run one kernel of the inspector. If it fails, so will the executor, which reports it."""
        step, inspector = self.step, self.step.region.inspector
        assert inspector is not None
        marks = {
            given.probe: np.zeros(length or 1, bool)
            for access in step.accesses
            for given, length in zip(
                access.subscripts, step.facts[step.slots[access.buffer]].shape, strict=True
            )
            if isinstance(given, Found) and inspector.levels[given.probe] == level
        }
        if (cover := self.demands.of(self.world.rank).covers[0]) is not None:
            tables = [Buffer.wrap(marks.get(k, np.zeros(1, bool))) for k in range(len(inspector.levels))]
            operands = [*buffers, *tables]
            arrays = [Array(operand.shape, operand.dtype) for operand in operands]
            builder = Builder(self.world.rank, self.world.size, arrays, [step.region])
            slots = (*range(len(buffers), len(operands)), *step.slots)
            callee = Callee(step.region, slots, len(cover), level=level)
            builder.add(table.in_order([callee], [table.Call(0, cover)]))
            self.executor.run(Executable(builder.program()), operands, values)
        return marks

    def _negotiate(self, asked: dict[Route, list[Reference]], marks: Marks) -> dict[Route, Sets]:
        """Tell the owners which of their elements are ghosts here. Collective."""
        from mpi4py.util import pkl5  # Its messages may pass 2 GiB on any MPI.

        rank, size, comm = self.world.rank, self.world.size, pkl5.Intracomm(self.world.comm)
        ghosts = {
            route: {peer: self._touched(found, rank, peer, marks) for peer in self._peers(route, rank)}
            for route, found in asked.items()
        }
        told = comm.alltoall([[ghosts[route].get(peer, []) for route in asked] for peer in range(size)])
        sets = {}
        for number, (route, found) in enumerate(asked.items()):
            theirs = [lists[number] for lists in told]
            if route[1] and not found[0].op:
                # The last store wins. Positions ascend with the rank, so only the highest rank need send.
                if any(theirs[:rank]):
                    theirs[rank] = self._touched(found, rank, rank, marks)
                theirs = _winning(theirs)
                theirs[rank] = []
                ghosts[route] = dict(enumerate(comm.alltoall(theirs)))
            sets[route] = ghosts[route], dict(enumerate(theirs))
        return sets

    def _exchange(self, schedule: Schedule, routes: tuple[Route, ...]) -> Exchange:
        if routes not in schedule.exchanges:
            schedule.exchanges[routes] = self._part(self.world.rank, {r: schedule.sets[r] for r in routes})
        return schedule.exchanges[routes]

    def _resetting(self, schedule: Schedule, slot: int, op: str) -> Executable:
        """The program that sets the ghosts of an accumulation to the identity."""
        if slot not in schedule.programs:
            builder, exchange = self.plan.builder(self.world.rank), self._exchange(schedule, ((slot, True),))
            builder.reserve(slot, exchange.read.get(slot, []))
            builder.add(*(Reset(message, op) for message in exchange.sends))
            schedule.programs[slot] = Executable(builder.program())
        return schedule.programs[slot]

    def _part(self, rank: int, sets: dict[Route, Sets]) -> Exchange:
        sends: Parcels = {}
        receives: Parcels = {}
        for (slot, writes), sides in sets.items():
            for parcels, side in zip((sends, receives) if writes else (receives, sends), sides, strict=True):
                for peer, found in side.items():
                    for box in found:
                        parcels.setdefault(peer, []).append((slot, box))
        return Exchange(rank, self.world.size, self.dtypes, sends, receives)

    def _run(
        self,
        schedule: Schedule,
        routes: tuple[Route, ...],
        buffers: Sequence[Buffer],
        values: Sequence[bytes],
        op: str | None = None,
    ) -> None:
        started, exchange = time.perf_counter(), self._exchange(schedule, routes)
        if routes not in schedule.programs:
            builder = self.plan.builder(self.world.rank)
            builder.exchange(exchange, op=op)
            schedule.programs[routes] = Executable(builder.program())
        self.executor.run(schedule.programs[routes], buffers, values)
        if trace.recordings:

            def part(rank: int) -> Exchange:
                if rank == self.world.rank:
                    return exchange
                return self._part(rank, {route: self._sets(route, rank) for route in routes})

            kind = "symbolic" if self.inspected.isdisjoint(routes) else "inspected"
            self._report(kind, [slot for slot, _ in routes], trace.traffic(self.world, part), started)

    def _report(self, kind: str, slots: list[int], traffic: trace.Traffic, started: float) -> None:
        region = self.step.region
        names = tuple(region.buffers[self.step.slots.index(slot)] for slot in slots)
        wait = time.perf_counter() - started
        trace.emit(trace.Transfer(kind, traffic, 0, region.source, region.line, region, names, started, wait))


def _marked(marks: NDArray[np.bool_], within: range) -> list[Axis]:
    part = marks[within.start : within.stop]
    first, count = int(part.argmax()), int(np.count_nonzero(part))
    if part[first : first + count].all():
        return [within[first : first + count]]
    return [np.flatnonzero(part) + within.start]


def _winning(stores: list[list[Box]]) -> list[list[Box]]:
    """Of the elements that each rank stores, those that no higher rank does."""
    later: list[Box] = []
    won = []
    for mine in reversed(stores):
        for box in later:
            mine = boxes.subtract(mine, box)
        won.append(mine)
        later += mine
    return won[::-1]
