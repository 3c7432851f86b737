"""The events that running a plan adds to a recording."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hpfpy_runtime.data import boxes, trace
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.describe.references import Cover
from hpfpy_runtime.job.world import World
from hpfpy_runtime.place.step import Step
from hpfpy_runtime.plan import threads
from hpfpy_runtime.plan.chains import ChainPlan
from hpfpy_runtime.plan.tiling import Tiling
from hpfpy_runtime.plan.transfers import Stage


class Report:
    """The events of one plan, but for their times, which differ from run to run."""

    def __init__(
        self, plan: ChainPlan, tiling: Tiling | None, world: World, values: Sequence[bytes] = ()
    ) -> None:
        self.plan, self.tiling, self.world, self.values = plan, tiling, world, values
        self.rings = tiling.rings if tiling else {}
        self.ranks = trace.ranks(world)
        self.names: dict[int, str] = {}
        for step in plan.steps:
            for slot, name in zip(step.slots, step.region.buffers, strict=True):
                self.names.setdefault(slot, name)
        self.memory = {rank: self._memory(rank) for rank in self.ranks}
        later = [Stage("accumulate", plan.last, (each.private.slot,), each.traffic) for each in plan.sums]
        later += plan.transfers.after
        panels = (
            [Stage("panels", plan.last, tuple(plan.last.streamed), plan.panels.traffic)]
            if plan.panels
            else []
        )
        self.before, self.after = self._transfers(plan.transfers.before + panels), self._transfers(later)
        self.launches = [self._launch(number, step) for number, step in enumerate(plan.steps)]
        self.events: list[trace.Event] = [*self.before, *self.launches, *self.after]

    def emit(self, started: float, computing: float, computed_until: float, ended: float) -> None:
        """The run spent `computing` seconds in kernels.

        Waiting goes to the transfers before and after; failing any after, to the last launch's results.
        """
        if self.world.comm is None:
            for event in self.events:
                trace.emit(event)
            return
        start = computed_until - computing
        for number, transfer in enumerate(self.before):
            share = (start - started) / len(self.before)
            trace.emit(replace(transfer, start=started + share * number, wait=share))
        rank = self.world.rank
        weights = [launch.positions[rank] * (launch.work or 1) for launch in self.launches]
        waiting = ended - computed_until
        for launch, weight in zip(self.launches, weights, strict=True):
            seconds = computing * weight / (sum(weights) or 1)
            wait = waiting if launch.collectives and not self.after else 0.0
            trace.emit(replace(launch, start=start, compute=seconds, wait=wait))
            start += seconds
        for number, transfer in enumerate(self.after):
            share = waiting / len(self.after)
            trace.emit(replace(transfer, start=computed_until + share * number, wait=share))

    def _transfers(self, stages: list[Stage]) -> list[trace.Transfer]:
        return [
            trace.Transfer(
                stage.kind,
                trace.traffic(self.world, stage.part),
                stage.reorganizations,
                stage.step.region.source,
                stage.step.region.line,
                stage.step.region,
                tuple(self.names[slot] for slot in stage.slots),
            )
            for stage in stages
        ]

    def _launch(self, number: int, step: Step) -> trace.Launch:
        plan, region = self.plan, step.region
        covers = {rank: plan.demands.of(rank).covers[number] for rank in self.ranks}
        operands = tuple(
            trace.Operand(
                name,
                step.facts[slot].shape,
                step.facts[slot].dtype.name,
                step.layouts.get(slot),
                slot in step.written,
            )
            for slot, name in zip(step.slots, region.buffers, strict=True)
        )
        return trace.Launch(
            source=region.source,
            line=region.line,
            region=region,
            form="parallel" if step.partition is not None or self._is_threaded(step) else "serial",
            operands=operands,
            space=step.space,
            work=step.work,
            positions={rank: _positions(cover) for rank, cover in covers.items()},
            touched={rank: _touched(step, rank, cover, step.by_slot) for rank, cover in covers.items()},
            stored={rank: _touched(step, rank, cover, step.written) for rank, cover in covers.items()},
            memory=self.memory,
            collectives=int(region.reports and step.partition is not None),
            grid=tuple(a.deal.grid.length if a else 1 for a in step.partition.axes) if step.partition else (),
            plan=plan if self.world.comm is None else None,
            values=self.values,
            member=number,
            chain=len(plan.steps),
            depth=int(plan.depth),
            tiles=self.tiling.sizes if self.tiling else (),
            contracted=tuple(
                name for slot, name in zip(step.slots, region.buffers, strict=True) if slot in self.rings
            ),
        )

    def _is_threaded(self, step: Step) -> bool:
        """Whether a single rank shares the step among its threads."""
        if self.world.size > 1:
            return False
        whole = [(axis,) for axis in step.space]
        return bool(self.tiling and self.tiling.strands) or threads.is_shared(self.plan.policy, step, whole)

    def _memory(self, rank: int) -> int:
        plan = self.plan
        total = plan.panels.nbytes(rank) if plan.panels else 0
        room = plan.demands.room(rank, plan.initial)
        for slot, facts in enumerate(plan.initial):
            held = room.get(slot, [])
            if slot in self.rings and held:
                held = [(range(self.rings[slot]), *boxes.hull(held)[1:])]
            elif facts.home is not None and boxes.volume(owned := facts.home.owned(rank)):
                held = [*held, owned]
            total += _volume(held) * facts.dtype.itemsize
        return total


def _volume(overlapping: list[Box]) -> int:
    return sum(map(boxes.volume, boxes.disjoint(overlapping)))


def _positions(cover: Cover | None) -> int:
    return 0 if cover is None else math.prod(sum(map(len, pieces)) for pieces in cover)


def _touched(step: Step, rank: int, cover: Cover | None, slots: Iterable[int]) -> int:
    """Irregular subscripts are taken to touch as much as the rank owns."""
    if cover is None:
        return 0
    return sum(
        step.facts[slot].dtype.itemsize
        * (
            boxes.volume(step.layouts[slot].owned(rank))
            if slot in step.scheduled
            else _volume([box for reference in step.by_slot[slot] for box in reference.image(cover)])
        )
        for slot in slots
    )
