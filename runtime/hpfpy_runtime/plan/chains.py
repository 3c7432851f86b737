"""The rank program of a chain: exchanges, kernel calls, and the combining of results."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.exchange import Collective, Exchange, staying
from hpfpy_runtime.data.state import intern
from hpfpy_runtime.describe.references import Cover
from hpfpy_runtime.place.step import Step
from hpfpy_runtime.plan import table, threads, tiling
from hpfpy_runtime.plan.accumulation import Accumulation
from hpfpy_runtime.plan.axes import Numbering
from hpfpy_runtime.plan.builder import Builder
from hpfpy_runtime.plan.chain import Chain
from hpfpy_runtime.plan.demand import Demands
from hpfpy_runtime.plan.panels import Panels
from hpfpy_runtime.plan.table import Call
from hpfpy_runtime.plan.tiling import Tiling
from hpfpy_runtime.plan.transfers import Stage, Transfers
from hpfpy_runtime.program.operations import CALLEE, Callee, Fold, Program, Reduce, Run, Tasks

MAX_NEIGHBOURS = 26
"""An exchange with more peers than a block in three dimensions has leaves little interior."""


class Work(NamedTuple):
    """A rank's part in one step."""

    step: Step
    callee: Callee
    call: Call


class RankPlan(NamedTuple):
    """One program; or if ghosts must be fetched and delivered around the kernels, three."""

    programs: tuple[Program, ...]
    tiling: Tiling | None


class ChainPlan:
    """What all ranks know of how a chain runs. It leaves the buffers in `states`."""

    def __init__(self, chain: Chain) -> None:
        self.policy, self.size = chain.policy, chain.policy.size
        self.initial, self.depth = chain.initial, chain.depth
        self.demands = Demands(chain.links, self.size)
        self.steps = self.demands.steps
        self.last = self.steps[-1]
        self.transfers = Transfers(chain, self.demands)
        self.panels = Panels(self.last) if self.last.streamed else None
        self.sums = [Accumulation(self.last, private) for private in self.last.private]
        stages = self.transfers.before + self.transfers.after
        self.reorganizations = sum([stage.reorganizations for stage in stages])
        self.written = {slot for step in self.steps for slot in step.written}
        self.renewed = self.written.union(move.slot for move in self.transfers.moves)
        self.states = [intern(facts) for facts in self.transfers.facts]
        self.released = [
            slot for slot, facts in enumerate(chain.facts) if facts.scratch and not facts.defined
        ]

    def builder(self, rank: int) -> Builder:
        operands = [*self.initial, *self.transfers.vacated.values()]
        return Builder(rank, self.size, operands, [step.region for step in self.steps])

    def of(self, rank: int, calls: bool = True) -> RankPlan:
        """A dry run can do without the kernel `calls`, which are many if a rank's part is huge."""
        room = self.demands.room(rank, self.initial)
        tiles = self._tile(rank, room)
        opening = self.builder(rank)
        main, closing = (
            (self.builder(rank), self.builder(rank)) if self.last.scheduled else (opening, opening)
        )
        for slot, wanted in room.items():
            if tiles is None or slot not in tiles.rings:
                opening.reserve(slot, wanted, padded=tiles is not None or self.initial[slot].scratch)
        self._keep(opening)
        before = [(stage, stage.part(rank)) for stage in self.transfers.before]
        work, early = self._work(rank) if calls else [], list[Run]()
        if (
            before
            and before[-1][1]
            and work
            and work[0].callee.launch == 0
            and not tiles
            and self._overlaps()
        ):
            interior, boundary = _separate(work[0], before[-1][1])
            early, work = self._runs(opening, interior), boundary + work[1:]
        for stage, exchange in before:
            meanwhile = early if exchange is before[-1][1] else ()
            opening.exchange(exchange, meanwhile, pattern=self._pattern(stage, exchange))
        copies = {each.private.slot: each.begin(main) for each in self.sums}
        work = [part._replace(callee=_on(part.callee, copies)) for part in work]
        if self.panels is not None:
            self.panels.add(main)
            work = []
        main.add(*(_tiled(main, work, tiles, room) if tiles and work else self._runs(main, work)))
        for each in self.sums:
            each.end(main, copies[each.private.slot])
        if self.last.region.reports and self.last.partition is not None:
            main.add(Reduce())
        for stage in self.transfers.after:
            closing.exchange(exchange := stage.part(rank), pattern=self._pattern(stage, exchange))
        return RankPlan(tuple([b.program() for b in dict.fromkeys((opening, main, closing))]), tiles)

    def _keep(self, builder: Builder) -> None:
        """Copy to new storage what moves there without a message."""
        for slot, layout, within in self.transfers.moves:
            if (facts := self.transfers.vacated.get(slot)) is not None:
                for box in staying(facts, layout, within, builder.rank):
                    slots = slot, self.transfers.former(slot)
                    for each in slots:
                        builder.reserve(each, [box], padded=True)
                    builder.add(table.sweep(Fold(None), slots, box))

    def _pattern(self, stage: Stage, exchange: Exchange) -> str:
        """The synchronized pattern that calibration found faster for a stage, if there is one."""
        machine = self.policy.machine
        if isinstance(exchange, Collective):
            return "broadcast" if machine.synchronized("broadcast", sum(exchange.lengths)) else ""
        if not machine.profile.synchronized or stage.kind == "gather":
            return ""
        # All ranks must choose alike, so they judge by the messages of the same one.
        longest = max((message.length for message in stage.part(self.size // 2).receives), default=0)
        pattern = "shift" if stage.kind == "halo" and not stage.reorganizations else "exchange"
        return pattern if longest and machine.synchronized(pattern, longest) else ""

    def _tile(self, rank: int, room: dict[int, list[Box]]) -> Tiling | None:
        if len(self.steps) < 2:
            return None
        covers = self.demands.of(rank).covers
        work = [(step, cover) for step, cover in zip(self.steps, covers, strict=True) if cover is not None]
        nbytes = sum(
            max(map(boxes.volume, wanted)) * self.initial[slot].dtype.itemsize
            for slot, wanted in room.items()
        )
        temporaries = {
            slot
            for slot in self.released
            if not self.initial[slot].defined and len(self.initial[slot].shape) > 1
        }
        whole = (step.region.slots_of(step.region.unringed, step.slots) for step in self.steps)
        return tiling.tile(self.policy, work, nbytes, temporaries.difference(*whole))

    def _work(self, rank: int) -> list[Work]:
        work = []
        for launch, (step, cover) in enumerate(zip(self.steps, self.demands.of(rank).covers, strict=True)):
            if cover is not None:
                call = Call(0, cover)
                if step.region.results and step.partition is not None:
                    share = None if step.partition.replica(rank) else step.partition.share(rank, step.space)
                    call = Call(0, cover, share, discards=True)
                work.append(Work(step, Callee(step.region, step.slots, len(cover), launch), call))
        return work

    def _runs(self, builder: Builder, work: Sequence[Work]) -> list[Run]:
        """One step after another, each on as many threads as it can use."""
        if self.policy.threads > 1:
            return [run for part in work for run in threads.share(builder, self.policy, *part)]
        calls = [part.call._replace(callee=number) for number, part in enumerate(work)]
        return [table.in_order([part.callee for part in work], calls)] if work else []

    def _overlaps(self) -> bool:
        """Whether to compute during the last exchange. All ranks judge by the messages of the same one.

        A long message moves only while both ends are in MPI, so a rank that waited for a neighbour that
        computes would start when that one ends.
        """
        step = self.steps[0]
        if step.region.interpreted or step.stands_alone or step.moves:
            return False
        if self.size > MAX_NEIGHBOURS and self.transfers.before[-1].reorganizations:
            return False
        typical = self.transfers.before[-1].part(self.size // 2)
        nbytes = max(typical.bytes, sum(message.length for message in typical.receives))
        operations = (step.work or 1) * step.positions / self.size
        return len(typical.receives) <= MAX_NEIGHBOURS and self.policy.overlaps(operations, nbytes)


def _on(callee: Callee, replacements: dict[int, int]) -> Callee:
    return callee._replace(slots=tuple([replacements.get(slot, slot) for slot in callee.slots]))


def _separate(work: Work, exchange: Exchange) -> tuple[list[Work], list[Work]]:
    """Split a step into positions that an exchange cannot affect and the rest."""
    step, call = work.step, work.call
    inside: list[Box] = list(itertools.product(*call.cover))
    outside = list(inside)
    for reference in step.references:
        busy = exchange.written.get(reference.slot, [])
        for box in busy + exchange.read.get(reference.slot, []) if reference.writes else busy:
            cover = reference.preimage(box, step.space)
            for blocked in itertools.product(*cover) if cover is not None else ():
                inside = boxes.subtract(inside, blocked)
    for box in inside:
        outside = boxes.subtract(outside, box)

    def parts(some: list[Box]) -> list[Work]:
        return [work._replace(call=call._replace(cover=[(axis,) for axis in box])) for box in some]

    return parts(inside), parts(outside)


def _tiled(builder: Builder, work: Sequence[Work], tiles: Tiling, room: dict[int, list[Box]]) -> list[Run]:
    """Tile after tile: in one run, or on threads, in a run for each phase with a task for each strand."""
    strands, columns = tiles.strands, {slot: boxes.hull(room[slot])[1:] for slot in tiles.rings}

    def rings() -> dict[int, int]:
        return {
            slot: builder.local(slot, (range(rows), *columns[slot]), ring=True)
            for slot, rows in tiles.rings.items()
        }

    callees = [part.callee for part in work]
    calls = [
        part.call._replace(callee=k, tiles=[strands.numberings[k], *along] if strands else along)
        for k, (part, along) in enumerate(zip(work, tiles.numberings, strict=True))
    ]
    if strands is None:
        own = rings()
        return [Run(tuple(_on(callee, own) for callee in callees), table.by_tiles(callees, calls)[0])]
    # Slabs have rings in the first phase. Rows that later phases need are copied out after their last tile.
    at_the_end = (-1, Numbering(np.zeros(1, np.int64), np.array([tiling.UNSET])))
    for slot in tiles.rings:
        if len(later := np.flatnonzero(strands.later[slot])):
            stretches = map(range, *(ends.tolist() for ends in boxes.runs(later)))
            builder.reserve(slot, [(rows, *columns[slot]) for rows in stretches], padded=True)
        if len(rows := later[strands.writers[slot][later] >= 0]):
            keys = [(0, Numbering(rows, numbers[slot][rows])) for numbers in (strands.writers, tiles.last)]
            cover: Cover = [(rows,), *((axis,) for axis in columns[slot])]
            calls.append(Call(len(callees), cover, tiles=[*keys, at_the_end][: len(calls[0].tiles)]))
            callees.append(Callee(Fold(None), (slot, slot), len(cover)))
    made, strand = table.by_tiles(callees, calls)
    runs = []
    for phase in np.unique(strand // strands.threads).tolist():
        chosen = strand // strands.threads == phase
        part, slab, used = made[chosen], strand[chosen] % strands.threads, callees
        if phase == 0 and tiles.rings:
            owns = [rings() for _ in range(strands.threads)]
            used = [_with_rings(callee, own) for own in owns for callee in callees]
            part[:, CALLEE] += slab * len(callees)
        homes, starts = np.unique(slab, return_index=True)
        runs.append(Run(tuple(used), part, Tasks(np.append(starts, len(part)), homes)))
    return runs


def _with_rings(callee: Callee, rings: dict[int, int]) -> Callee:
    if isinstance(callee.kernel, Fold):
        return callee._replace(slots=(callee.slots[0], rings[callee.slots[1]]))
    return _on(callee, rings)
