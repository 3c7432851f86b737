"""The two ways to run a tiled nest, and what each does to the buffers."""

from __future__ import annotations

import struct
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.exchange import Exchange, Parcels
from hpfpy_runtime.data.state import intern
from hpfpy_runtime.describe.nest import Nest, Tile
from hpfpy_runtime.execute.tiles import execute
from hpfpy_runtime.job.world import World
from hpfpy_runtime.machine import cost
from hpfpy_runtime.plan.tasks import planning
from hpfpy_runtime.plan.tasks.planning import Plan, Planner
from hpfpy_runtime.plan.tasks.program import Action, Forward, Programs, Send

PLANNING_SECONDS = 1e-3
"""A nest that takes less than this is not worth scheduling."""

Binder = Callable[[], Callable[[bytes], int]]


def choose(nest: Nest, world: World) -> Everywhere | Scheduled:
    machine = cost.current(world.size)
    whole = nest.tile(nest.space) if all(nest.space) else None
    serial = Everywhere(nest, whole, machine)
    if whole is None or world.size == 1 or not whole.touches:
        return serial
    if any(nest.facts[slot].serial for slot in serial.written):
        return serial  # Python holds these arrays, on every rank.
    if serial.estimates["serial"] < PLANNING_SECONDS and not world.force_parallel:
        return serial
    planner = Planner(nest, whole, machine, world.force_parallel)
    plans = list(planner.plans())
    serial.estimates |= {plan.method: plan.seconds for plan in plans}
    # The work of a triangle is known better tile by tile than from the box around it.
    work = sum(planning.seconds(nest, tile, machine) - planning.TASK_SECONDS for tile in plans[-1].tiles)
    serial.estimates["serial"] += min(work - planner.seconds, 0)
    best = min(plans, key=lambda plan: plan.seconds)
    if serial.estimates["serial"] <= best.seconds and not world.force_parallel:
        return serial
    return Scheduled(planner, best, serial.estimates, world)


class Everywhere:
    """Every rank runs the `whole` nest, on whole arrays."""

    def __init__(self, nest: Nest, whole: Tile | None, machine: cost.Machine) -> None:
        self.nest, self.whole = nest, whole
        self.slots = sorted({touch.slot for touch in whole.touches}) if whole else []
        self.written = {touch.slot for touch in whole.touches if touch.writes} if whole else set()
        self.seconds = planning.seconds(nest, whole, machine) if whole else 0.0
        gathered = [
            nest.facts[slot].nbytes for slot in self.slots if nest.facts[slot].home and machine.size > 1
        ]
        gathering = sum(machine.collective_time("allgather", 2 * nbytes) for nbytes in gathered)
        self.estimates = {"serial": self.seconds + gathering}

    def run(self, world: World, buffers: Sequence[Buffer], bind: Binder) -> tuple[int, float]:
        """Return the kernel's status, and the seconds that it took. Collective."""
        for slot in self.slots:
            buffer = buffers[slot]
            buffer.fetch(boxes.whole(buffer.shape))
            if world.comm is not None:
                buffer.reserve([boxes.whole(buffer.shape)], padded=True)
            if slot in self.written:
                buffer.replicated = True
        if self.whole is None or world.comm is None:
            return 0, 0.0
        bounds = [bound for axis in self.whole.box for bound in (axis.start, axis.stop)]
        started = time.perf_counter()
        return bind()(struct.pack(f"{len(bounds)}q", *bounds)), time.perf_counter() - started


class Scheduled:
    """Ranks fetch what their tiles start from, follow the schedule, and return results to the owners."""

    def __init__(self, planner: Planner, plan: Plan, estimates: dict[str, float], world: World) -> None:
        self.planner, self.plan, self.estimates, self.world = planner, plan, estimates, world
        self.nest, self.written = planner.nest, plan.flow.written

    @cached_property
    def programs(self) -> Programs:
        return Programs(self.plan, self.nest.facts, self.planner.layouts, self.world.size)

    def exchanges(self, rank: int) -> tuple[Exchange, Exchange]:
        """A rank's part in fetching and in returning."""
        return self._exchange(self.programs.fetches, rank), self._exchange(self.programs.returns, rank)

    def _exchange(self, by_sender: list[Parcels], rank: int) -> Exchange:
        receives = {sender: parcels[rank] for sender, parcels in enumerate(by_sender) if rank in parcels}
        dtypes = [facts.dtype for facts in self.nest.facts]
        return Exchange(rank, self.world.size, dtypes, by_sender[rank], receives)

    @cached_property
    def _own(self) -> tuple[Exchange, list[Action], Exchange, dict[int, list[Box]]]:
        rank, programs = self.world.rank, self.programs
        fetching, returning = self.exchanges(rank)
        room: dict[int, list[Box]] = defaultdict(list)
        for slot, block in programs.touched(rank):
            room[slot].append(block)
        for slot, facts in enumerate(self.nest.facts):
            if slot not in self.plan.flow.arrays and facts.volume:
                room[slot].append(boxes.whole(facts.shape))
            elif slot in self.planner.layouts and boxes.volume(
                owned := self.planner.layouts[slot].owned(rank)
            ):
                room[slot].append(owned)
        return fetching, programs.actions(rank), returning, room

    def run(self, world: World, buffers: Sequence[Buffer], bind: Binder) -> tuple[int, float]:
        """Return this rank's status, and the seconds that it spent in the kernel. Collective."""
        fetching, actions, returning, room = self._own
        real = world.comm is not None
        for slot, wanted in room.items() if real else ():
            buffers[slot].reserve(wanted, padded=True)
        fetching.run(world, buffers)
        outcome = execute(actions, world, buffers, bind()) if real else (0, 0.0)
        returning.run(world, buffers)
        for action in actions:
            if isinstance(action, Send | Forward):
                world.counts.messages += len(action.peers)
                world.counts.bytes += len(action.peers) * action.message.nbytes
        for slot, layout in self.planner.layouts.items():
            buffer = buffers[slot]
            # Copies of what was only read may have been freed, so they lapse as well.
            buffer.assume(intern(buffer.state.facts._replace(layout=layout, replicated=False, copies=())))
            if slot in self.written:
                buffer.touch()
        return outcome
