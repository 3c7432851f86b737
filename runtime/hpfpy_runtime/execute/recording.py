"""The events that running a plan adds to a recording."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING

from hpfpy_runtime.data import boxes, trace
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.describe.references import Cover
from hpfpy_runtime.place.step import Step
from hpfpy_runtime.plan.transfers import Stage

if TYPE_CHECKING:
    from hpfpy_runtime.plan.chains import Plan


class Report:
    """The events of one plan, but for their times, which differ from run to run."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.ranks = trace.ranks(plan.world)
        self.names: dict[int, str] = {}
        for step in plan.steps:
            for slot, name in zip(step.slots, step.region.buffers, strict=True):
                self.names.setdefault(slot, name)
        self.memory = {rank: self._memory(rank) for rank in self.ranks}
        later = [*(accumulation.stage for accumulation in plan.accumulations), *plan.transfers.after]
        self.before, self.after = self._transfers(plan.transfers.before), self._transfers(later)
        self.launches = [self._launch(number, step) for number, step in enumerate(plan.steps)]
        self.events: list[trace.Event] = [*self.before, *self.launches, *self.after]

    def emit(self, times: list[float]) -> None:
        """`times` are the start, the starts and ends of computing, and the end.

        Waiting goes to the transfers before and after; failing any after, to the last launch's results.
        """
        if self.plan.world.comm is None:
            for event in self.events:
                trace.emit(event)
            return
        computing = sum(times[2:-1:2]) - sum(times[1:-1:2])
        start = times[-2] - computing
        for number, transfer in enumerate(self.before):
            share = (start - times[0]) / len(self.before)
            trace.emit(replace(transfer, start=times[0] + share * number, wait=share))
        rank = self.plan.world.rank
        weights = [launch.positions[rank] * (launch.work or 1) for launch in self.launches]
        waiting = times[-1] - times[-2]
        for launch, weight in zip(self.launches, weights, strict=True):
            seconds = computing * weight / (sum(weights) or 1)
            wait = waiting if launch.collectives and not self.after else 0.0
            trace.emit(replace(launch, start=start, compute=seconds, wait=wait))
            start += seconds
        for number, transfer in enumerate(self.after):
            share = waiting / len(self.after)
            trace.emit(replace(transfer, start=times[-2] + share * number, wait=share))

    def _transfers(self, stages: list[Stage]) -> list[trace.Transfer]:
        return [
            trace.Transfer(
                stage.kind,
                trace.traffic(self.plan.world, stage.part),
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
            form="serial" if step.partition is None else "parallel",
            operands=operands,
            space=step.space,
            work=step.work,
            positions={rank: _positions(cover) for rank, cover in covers.items()},
            touched={rank: _touched(step, cover, step.by_slot) for rank, cover in covers.items()},
            stored={rank: _touched(step, cover, step.written) for rank, cover in covers.items()},
            memory=self.memory,
            collectives=int(region.reports and step.partition is not None),
            member=number,
            chain=len(plan.steps),
            depth=int(plan.depth),
            tiles=plan.tiling.sizes if plan.tiling else (),
            contracted=tuple(
                name for slot, name in zip(step.slots, region.buffers, strict=True) if slot in plan.rings
            ),
        )

    def _memory(self, rank: int) -> int:
        plan, total = self.plan, 0
        room = plan.demands.room(rank, plan.initial)
        for slot, facts in enumerate(plan.initial):
            held = room.get(slot, [])
            if slot in plan.rings and held:
                held = [(range(plan.rings[slot]), *boxes.hull(held)[1:])]
            elif facts.home is not None and boxes.volume(owned := facts.home.owned(rank)):
                held = [*held, owned]
            total += _volume(held) * facts.dtype.itemsize
        return total


def _volume(overlapping: list[Box]) -> int:
    return sum(map(boxes.volume, boxes.disjoint(overlapping)))


def _positions(cover: Cover | None) -> int:
    return 0 if cover is None else math.prod(sum(map(len, pieces)) for pieces in cover)


def _touched(step: Step, cover: Cover | None, slots: Iterable[int]) -> int:
    if cover is None:
        return 0
    return sum(
        _volume([box for reference in step.by_slot[slot] for box in reference.image(cover)])
        * step.facts[slot].dtype.itemsize
        for slot in slots
    )
