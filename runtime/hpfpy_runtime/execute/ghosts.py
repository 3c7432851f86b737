"""Ghosts: the remote elements that irregular subscripts touch, and the schedules that move them.

Storage is addressed in global coordinates, so a ghost lies where the element itself would, unless it is
renumbered, and the executor is the serial kernel. Ghosts that are read are fetched before it; those that it
updates start from the identity, and go to their owners after it, as do those that it stores.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Iterable, Sequence

from hpfpy_runtime.data import boxes, trace
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.buffer import Buffer, stamp
from hpfpy_runtime.data.exchange import Exchange, Parcels, Rounds, sparse_exchange
from hpfpy_runtime.describe.irregular import Found
from hpfpy_runtime.describe.references import Reference
from hpfpy_runtime.execute import renumbering, touches
from hpfpy_runtime.execute.executor import Executable, Executor
from hpfpy_runtime.execute.renumbering import Group, Numbering
from hpfpy_runtime.execute.touches import Marks
from hpfpy_runtime.job.world import World
from hpfpy_runtime.plan import table
from hpfpy_runtime.plan.builder import Builder
from hpfpy_runtime.plan.chains import ChainPlan
from hpfpy_runtime.program.operations import Array, Callee, Reset

MAX_SCHEDULES = 64

SCANNED_RANKS = 64
"""Among so many ranks, each solves the formulas for all. Among more, it tells the owners what it needs."""

ROUNDS = 8
"""Renumbered ghosts travel in so many parts, which bounds the memory for messages."""

Route = tuple[int, bool]
"""A slot, and whether its ghosts are written rather than read."""
Sets = tuple[dict[int, list[Box]], dict[int, list[Box]]]
"""A rank's ghosts by their owner, and its own elements by the rank that has them as ghosts."""


class Schedule:
    """The sets of each route, for index arrays as of `stamp`. `fetched` has the versions that ghosts hold.

    `stored` has the ghosts that the kernel stores, with those that lose to another rank's and are not sent.
    The arrays in `compact` have their ghosts renumbered on some rank. Here `indices` are the copies for that.
    """

    def __init__(self, stamp: object) -> None:
        self.stamp = stamp
        self.sets: dict[Route, Sets] = {}
        self.stored: dict[int, list[Box]] = {}
        self.fetched: dict[int, object] = {}
        self.exchanges: dict[tuple[Route, ...], Exchange] = {}
        self.programs: dict[object, Executable] = {}
        self.compact: set[int] = set()
        self.indices: dict[int, Buffer] = {}

    def operands(self, buffers: Sequence[Buffer]) -> Sequence[Buffer]:
        """What the kernel is to run on."""
        return (
            [self.indices.get(slot, buffer) for slot, buffer in enumerate(buffers)]
            if self.indices
            else buffers
        )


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
        self.cover = self.demands.of(world.rank).covers[0]
        self.inspected = {route for route, found in self.routes.items() if any(map(self._level, found))}
        self.told = set(self.routes) if world.size > SCANNED_RANKS and world.comm else self.inspected
        self.solved = {route: self._sets(route, world.rank) for route in self.routes.keys() - self.told}
        # Renumbered ghosts take the places of other elements, of which there must be no copies.
        copied = {slot for slot, state in enumerate(plan.states) if state.facts.copies or state.facts.serial}
        copied.update(slot for slot, facts in enumerate(plan.initial) if facts.copies)
        self.groups = [group for group in renumbering.groups(step) if copied.isdisjoint(group.targets)]
        about = step.sizes, step.slots, step.partition, step.layouts, [*self.routes], self.groups
        self.key = step.region, repr(about)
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

    def _ghosts(self, found: Sequence[Reference], rank: int, marks: Marks) -> dict[int, list[Box]]:
        """What a rank touches of others' elements, by their owner."""
        step, cover = self.step, self.demands.of(rank).covers[0]
        peers = (peer for peer in touches.owners(step, found, cover, rank, marks) if peer != rank)
        return {peer: some for peer in peers if (some := touches.touched(step, found, cover, peer, marks))}

    def _sets(self, route: Route, rank: int) -> Sets:
        """Both sides work out the same boxes, from the formulas or from the marks that a dry run assumes."""
        step, found, replica = self.step, self.routes[route], self.step.layouts[route[0]].mapping.replica
        peers: Iterable[int] = range(self.world.size)
        if route in self.inspected:
            everything = [(axis,) for axis in step.space]
            probing = [reference for reference in found if self._level(reference)]
            peers = touches.owners(step, probing, everything, rank, touches.assumed(step, rank, widths=2))
        theirs = {
            peer: touches.touched(
                step, found, self.demands.of(peer).covers[0], rank, touches.assumed(step, peer)
            )
            for peer in peers
            if peer != rank and replica(peer) == replica(rank)
        }
        return self._ghosts(found, rank, touches.assumed(step, rank)), theirs

    def fetch(self, buffers: Sequence[Buffer], values: Sequence[bytes]) -> Schedule:
        """Get ready for the kernel, inspecting if need be. Collective."""
        step, inspector = self.step, self.step.region.inspector
        now = None
        if inspector is not None and self.inspected:
            sources = [buffers[slot] for slot in sorted(step.region.slots_of(inspector.sources, step.slots))]
            now = stamp(sources), [values[0][8 * k : 8 * k + 8] for k in inspector.values]
        known: dict[object, Schedule] = self.world.caches.setdefault(Schedule, {})
        self._reserve(buffers, spared=[slot for group in self.groups for slot in group.targets])
        schedule = known.get(self.key)
        if schedule is None or schedule.stamp != now:
            if len(known) >= MAX_SCHEDULES:
                known.clear()
            schedule = known[self.key] = Schedule(now)
            self.executor.unrepeatable()
            schedule.sets |= self.solved
            if self.world.comm is None:
                schedule.sets |= {route: self._sets(route, self.world.rank) for route in self.inspected}
            elif self.told:
                self._inspect(schedule, buffers, values)
        self._refresh(schedule, buffers, values, [slot for slot, writes in self.routes if not writes])
        for (slot, writes), (reference, *_) in self.routes.items():
            if writes:
                self.executor.run(self._readying(schedule, slot, reference.op), buffers, values)
        return schedule

    def deliver(self, schedule: Schedule, buffers: Sequence[Buffer], values: Sequence[bytes]) -> None:
        """Take what the kernel wrote to its owners. Collective."""
        for (slot, writes), (reference, *_) in self.routes.items():
            if writes:
                self._run(schedule, ((slot, True),), buffers, values, reference.op)

    def _landings(self, slot: int) -> list[Box]:
        """Element 0 of each irregular axis, on which a subscript that fails lands."""
        wanted: list[Box] = []
        for reference in self.step.by_slot[slot] if self.cover is not None else ():
            assert self.cover is not None
            axes = reference.axes(self.cover)
            for k in self.step.irregular(reference):
                axes[k] = [range(1)]
            wanted += itertools.product(*axes)
        return wanted

    def _reserve(self, buffers: Sequence[Buffer], spared: Sequence[int]) -> None:
        """Make room for the landings. The `spared` get it only if need be, as it may take many addresses."""
        for slot in self.step.scheduled if self.cover is not None and self.world.comm is not None else ():
            held = buffers[slot].storage
            if held is None or not (held.complete or self.request in held.served):
                wanted = self._landings(slot)
                if slot in spared and boxes.volume(owned := self.step.layouts[slot].owned(self.world.rank)):
                    wanted = [owned]
                buffers[slot].reserve(wanted or [boxes.whole(buffers[slot].shape)], request=self.request)

    def _refresh(
        self, schedule: Schedule, buffers: Sequence[Buffer], values: Sequence[bytes], slots: Iterable[int]
    ) -> None:
        """Fetch the ghosts of those buffers that have been written since they last were."""
        stale = [slot for slot in slots if schedule.fetched.get(slot) != buffers[slot].version]
        if stale:
            self._run(schedule, tuple([(slot, False) for slot in stale]), buffers, values)
            schedule.fetched |= {
                slot: buffers[slot].version for slot in stale if slot not in schedule.compact
            }
        if schedule.compact:  # Other ghosts and copies share the places of these, so none can be kept.
            overwritten = {buffers[slot].version for slot in schedule.compact}
            for other in self.world.caches[Schedule].values():
                other.fetched = {
                    k: version for k, version in other.fetched.items() if version not in overwritten
                }

    def _inspect(self, schedule: Schedule, buffers: Sequence[Buffer], values: Sequence[bytes]) -> None:
        """Find the sets level by level, since an index array may itself be read through another."""
        step, inspector, started = self.step, self.step.region.inspector, time.perf_counter()
        sources = step.region.slots_of(inspector.sources, step.slots) if inspector else set()
        levels = {route: max(map(self._level, self.routes[route])) for route in self.routes}
        last, marks = max(levels.values()), Marks()
        grouped = {slot for group in self.groups for slot in group.targets}
        marked = [r for route in self.inspected if route[0] not in grouped for r in self.routes[route]]
        for level in range(last + 1):
            if inspector and any(
                inspector.levels[probe] == level for r in marked for probe in self._probes(r)
            ):
                marks |= self._mark(level, buffers, values)
            indices = [route for route in self.routes if route[0] in sources and level < last]
            asked = {
                route: [reference for reference in self.routes[route] if self._level(reference) <= level]
                for route in sorted(self.told)
                if route[0] not in grouped
                and (levels[route] == level or (route in indices and level < levels[route]))
            }
            if any(asked.values()):
                self._adopt(schedule, self._negotiate(schedule, asked, marks))
            self._refresh(
                schedule, buffers, values, [route[0] for route in indices if route in schedule.sets]
            )
        for group in self.groups:
            self._refresh(
                schedule, buffers, values, sorted(group.indices & {slot for slot, _ in self.routes})
            )
            self._number(schedule, group, buffers, marks)
        if trace.recordings and self.inspected:
            self._report(
                "inspect",
                sorted(sources),
                trace.traffic(self.world, lambda rank: self._part(rank, {})),
                started,
            )

    def _adopt(self, schedule: Schedule, sets: dict[Route, Sets]) -> None:
        schedule.sets |= sets
        schedule.exchanges.clear()
        schedule.programs.clear()
        for slot, _ in sets:
            schedule.fetched.pop(slot, None)

    def _number(self, schedule: Schedule, group: Group, buffers: Sequence[Buffer], marks: Marks) -> None:
        """Read the ghosts of a group off its index arrays, and renumber them if they are scattered."""
        step, rank, cover = self.step, self.world.rank, self.cover
        used: dict[int, list[Box]] = {}
        for slot in sorted(group.indices) if cover is not None else ():
            assert cover is not None
            if slot in step.scheduled:
                ranks = touches.owners(step, step.by_slot[slot], cover, rank, marks)
                used[slot] = [
                    b for r in ranks for b in touches.touched(step, step.by_slot[slot], cover, r, marks)
                ]
            else:
                used[slot] = boxes.disjoint(box for r in step.by_slot[slot] for box in r.image(cover))
        layout = step.layouts[min(group.targets)]
        numbering = Numbering(buffers, used, boxes.bounds(layout.owned(rank)[0]), layout.shape[0])
        asked = {route: found for route, found in self.routes.items() if route[0] in group.targets}
        regular = [reference for found in asked.values() for reference in found if reference.access < 0]
        is_compact = (
            bool(numbering.own)
            and not any(buffers[slot].wrapped for slot in group.targets)
            and not self._ghosts(regular, rank, {})
            and numbering.saves_memory(buffers, group.targets)
        )
        for slot in used if is_compact else ():
            also = self._landings(slot) if slot in step.scheduled else []
            schedule.indices[slot] = numbering.renumbered(buffers, slot, also)
        if numbering.may_fail or not group.indices.isdisjoint(step.scheduled):
            for slot in (slot for slot in group.targets if cover is not None):
                buffers[slot].reserve(self._landings(slot))
        sets = self._negotiate(schedule, asked, dict.fromkeys(group.probes, boxes.unite([numbering.ghosts])))
        for ghosts, _ in sets.values() if is_compact else ():
            ghosts |= {peer: list(map(numbering.place, some)) for peer, some in ghosts.items()}
        self._adopt(schedule, sets)
        if self.world.comm.allreduce(is_compact):
            schedule.compact |= group.targets

    def _mark(self, level: int, buffers: Sequence[Buffer], values: Sequence[bytes]) -> Marks:
        """Run one kernel of the inspector. If it fails, so will the executor, which reports it."""
        step, inspector = self.step, self.step.region.inspector
        assert inspector is not None
        tables = {
            given.probe: touches.Table(length)
            for access in step.accesses
            for given, length in zip(
                access.subscripts, step.facts[step.slots[access.buffer]].shape, strict=True
            )
            if isinstance(given, Found) and inspector.levels[given.probe] == level
        }
        if (cover := self.cover) is not None:
            marks = (tables.get(k) or touches.Table(1) for k in range(len(inspector.levels)))
            operands = [*buffers, *(Buffer.wrap(each.array) for each in marks)]
            arrays = [Array(operand.shape, operand.dtype) for operand in operands]
            builder = Builder(self.world.rank, self.world.size, arrays, [step.region])
            slots = (*range(len(buffers), len(operands)), *step.slots)
            callee = Callee(step.region, slots, len(cover), level=level)
            builder.add(table.in_order([callee], [table.Call(0, cover)]))
            self.executor.run(Executable(builder.program()), operands, values)
        return {probe: each.marked() for probe, each in tables.items()}

    def _negotiate(
        self, schedule: Schedule, asked: dict[Route, list[Reference]], marks: Marks
    ) -> dict[Route, Sets]:
        """Tell the owners which of their elements are ghosts here. Collective."""
        rank, sets = self.world.rank, {}
        ghosts = {route: self._ghosts(found, rank, marks) for route, found in asked.items()}
        peers = sorted(set().union(*ghosts.values()))
        told = sparse_exchange(self.world, {p: [ghosts[route].get(p, []) for route in asked] for p in peers})
        for number, (route, found) in enumerate(asked.items()):
            theirs = {peer: lists[number] for peer, lists in told.items() if lists[number]}
            if route[1] and not found[0].op:
                schedule.stored[route[0]] = [box for some in ghosts[route].values() for box in some]
                # The last store wins. Positions ascend with the rank, so only the highest rank need send.
                if min(theirs, default=rank) < rank:
                    theirs[rank] = touches.touched(self.step, found, self.cover, rank, marks)
                theirs = {peer: won for peer, won in _winning(theirs).items() if won and peer != rank}
                ghosts[route] = sparse_exchange(self.world, theirs)
            sets[route] = ghosts[route], theirs
        return sets

    def _exchange(self, schedule: Schedule, routes: tuple[Route, ...]) -> Exchange:
        if routes not in schedule.exchanges:
            rounds = 1 if schedule.compact.isdisjoint(slot for slot, _ in routes) else ROUNDS
            sets = {route: schedule.sets[route] for route in routes}
            schedule.exchanges[routes] = self._part(self.world.rank, sets, rounds)
        return schedule.exchanges[routes]

    def _readying(self, schedule: Schedule, slot: int, op: str | None) -> Executable:
        """The program that makes room for the ghosts to be written, and starts updates from the identity."""
        if slot not in schedule.programs:
            builder, exchange = self.plan.builder(self.world.rank), self._exchange(schedule, ((slot, True),))
            builder.reserve(slot, [*exchange.read.get(slot, []), *schedule.stored.get(slot, [])])
            if op:
                builder.add(*(Reset(message, op) for message in exchange.sends))
            schedule.programs[slot] = Executable(builder.program())
        return schedule.programs[slot]

    def _part(self, rank: int, sets: dict[Route, Sets], rounds: int = 1) -> Exchange:
        sends: Parcels = {}
        receives: Parcels = {}
        for (slot, writes), sides in sets.items():
            for parcels, side in zip((sends, receives) if writes else (receives, sends), sides, strict=True):
                for peer, found in side.items():
                    for box in found:
                        parcels.setdefault(peer, []).append((slot, box))
        size = self.world.size
        if rounds == 1:
            return Exchange(rank, size, self.dtypes, sends, receives)

        def during(turn: int, parcels: Parcels) -> Parcels:
            return {peer: parcel for peer, parcel in parcels.items() if (rank + peer) % rounds == turn}

        parts = [
            Exchange(rank, size, self.dtypes, during(k, sends), during(k, receives)) for k in range(rounds)
        ]
        return Rounds(rank, size, parts)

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


def _winning(stores: dict[int, list[Box]]) -> dict[int, list[Box]]:
    """Of the elements that each rank stores, those that no higher rank does."""
    later: list[Box] = []
    won = {}
    for rank, mine in sorted(stores.items(), reverse=True):
        for box in later:
            mine = boxes.subtract(mine, box)
        won[rank] = mine
        later += mine
    return dict(reversed(won.items()))
