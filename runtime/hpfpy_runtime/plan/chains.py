"""What one rank does to run a chain: exchanges, a table of kernel calls, and the combining of results."""

from __future__ import annotations

import itertools
import time
from collections.abc import Sequence
from typing import Any

from hpfpy_runtime.data import boxes, trace
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.exchange import Exchange
from hpfpy_runtime.data.state import intern
from hpfpy_runtime.execute.ghosts import Ghosts
from hpfpy_runtime.execute.recording import Report
from hpfpy_runtime.job.world import World
from hpfpy_runtime.machine import patterns
from hpfpy_runtime.place.step import Step
from hpfpy_runtime.plan import table, tiling
from hpfpy_runtime.plan.accumulation import Accumulation
from hpfpy_runtime.plan.chain import Chain
from hpfpy_runtime.plan.demand import Demands
from hpfpy_runtime.plan.transfers import Stage, Transfers

NO_TABLE = table.Table(b"", 0, table.HEADER)
MAX_NEIGHBOURS = 26
"""An exchange with more peers than a block in three dimensions has leaves little interior."""


class Plan:
    """Everything about a chain that does not depend on addresses or scalars. It holds no arrays."""

    def __init__(self, chain: Chain, world: World) -> None:
        self.world, self.policy = world, chain.policy
        self.initial, self.depth = chain.initial, chain.depth
        rank = world.rank
        self.demands = Demands(chain.links, world.size)
        self.steps = self.demands.steps
        self.last = self.steps[-1]
        self.transfers = Transfers(chain, self.demands)
        self.before = list(map(self._exchange, self.transfers.before))
        self.after = list(map(self._exchange, self.transfers.after))
        self.reorganizations = sum(
            [stage.reorganizations for stage in self.transfers.before + self.transfers.after]
        )
        self.accumulations = [Accumulation(self.transfers, self.last, p, rank) for p in self.last.private]
        self.ghosts = Ghosts(self.demands, world) if self.last.scheduled else None
        self.written = {slot for step in self.steps for slot in step.written}
        self.states = [intern(facts) for facts in self.transfers.facts]
        self.released = [
            slot for slot, facts in enumerate(chain.facts) if facts.scratch and not facts.defined
        ]
        self.results = self.last.region.results_among(world.size) if self.last.region.reports else None
        self.room = self.demands.room(rank, self.initial)
        self.tiling = self._tile()
        self.rings = self.tiling.rings if self.tiling else {}
        self.reservations = [
            (slot, wanted, self.tiling is not None or self.initial[slot].scratch)
            for slot, wanted in self.room.items()
            if slot not in self.rings
        ]
        #: Which of the buffers' words and the launches' values make up the arguments, in order.
        self.recipe = [k for n, step in enumerate(self.steps) for k in (*step.slots, len(self.initial) + n)]
        self.absent = [bytes(8 * _words(len(facts.shape))) for facts in self.initial]
        self.early, self.table = self._tables() if world.comm is not None else (NO_TABLE, NO_TABLE)
        self.nbytes = 2 * len(self.table.rows) + 256 * sum(
            [len(e.sends) + len(e.receives) for e in self.before]
        )
        self.request = object()
        self.report: Report | None = None

    def _exchange(self, stage: Stage) -> Exchange:
        """This rank's part in a stage, synchronized where calibration found that faster."""
        world, machine = self.world, self.policy.machine
        exchange = stage.part(world.rank)
        if machine.profile.synchronized and stage.kind != "gather":
            # All ranks must choose alike, so they judge by the messages of the same one.
            longest = max((message.length for message in stage.part(world.size // 2).receives), default=0)
            shifts = stage.kind == "halo" and not stage.reorganizations
            if longest and machine.synchronized("shift" if shifts else "exchange", longest):
                exchange.synchronize(patterns.shift if shifts else patterns.exchange, world.rank, world.size)
        return exchange

    def _tile(self) -> tiling.Tiling | None:
        if len(self.steps) < 2:
            return None
        covers = self.demands.of(self.world.rank).covers
        work = [(step, cover) for step, cover in zip(self.steps, covers, strict=True) if cover is not None]
        nbytes = sum(
            max(map(boxes.volume, wanted)) * self.initial[slot].dtype.itemsize
            for slot, wanted in self.room.items()
        )
        temporaries = {
            slot
            for slot in self.released
            if not self.initial[slot].defined and len(self.initial[slot].shape) > 1
        }
        return tiling.tile(self.policy, work, nbytes, temporaries)

    def _tables(self) -> tuple[table.Table, table.Table]:
        """The calls that can be made while the halos travel, and the rest."""
        rank = self.world.rank
        calls: list[table.Call] = []
        offset = 0
        covers = self.demands.of(rank).covers
        for step, cover in zip(self.steps, covers, strict=True):
            if cover is not None:
                call = table.Call(step.region.address, offset, cover)
                if step.region.results and step.partition is not None:
                    share = None if step.partition.replica(rank) else step.partition.share(rank, step.space)
                    call = call._replace(counted=share, discard=len(step.region.results) + 1)
                calls.append(call._replace(tiles=self.tiling.numberings[len(calls)]) if self.tiling else call)
            offset += sum([len(self.absent[slot]) for slot in step.slots]) // 8 + step.region.values.size // 8
        if self.before and self.before[-1] and covers[0] is not None and self._overlaps():
            interior, boundary = self._separate(self.steps[0], calls[0], self.before[-1])
            return table.build(interior), table.build(boundary + calls[1:])
        return NO_TABLE, table.build(calls)

    def _overlaps(self) -> bool:
        """Whether to compute during the last exchange. All ranks judge by the messages of the same one.

        A long message moves only while both ends are in MPI, so a rank that waited for a neighbour that
        computes would start when that one ends.
        """
        step, middle = self.steps[0], self.world.size // 2
        if self.tiling or step.region.interpreted or step.scheduled or step.scatters:
            return False
        typical = self.before[-1] if self.world.rank == middle else self.transfers.before[-1].part(middle)
        nbytes = max(typical.bytes, sum(message.length for message in typical.receives))
        operations = (step.work or 1) * step.positions / self.world.size
        return len(typical.receives) <= MAX_NEIGHBOURS and self.policy.overlaps(operations, nbytes)

    def _separate(
        self, step: Step, call: table.Call, exchange: Exchange
    ) -> tuple[list[table.Call], list[table.Call]]:
        """Split the first step into positions that an exchange cannot affect and the rest."""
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
        interior, boundary = (
            [call._replace(cover=[(axis,) for axis in box]) for box in part] for part in (inside, outside)
        )
        return interior, boundary

    def run(self, buffers: list[Buffer], values: list[bytes]) -> tuple[Any, ...] | None:
        """Run the chain on the buffers of its slots, with each launch's packed values. Collective."""
        world, results = self.world, self.results
        times = [time.perf_counter()] if trace.recordings else None
        real = world.comm is not None
        operands = self._operands(buffers) if real else buffers
        if results is not None:
            results.reset()
        statuses = [0]

        def compute(calls: table.Table) -> None:
            if calls.length and not statuses[0]:
                statuses[0] = self._call(calls, operands, values)

        for exchange in self.before:
            early = self.early.length and exchange is self.before[-1]
            exchange.run(world, buffers, (lambda: _timed(compute, self.early, times)) if early else None)
        ghosts = self.ghosts
        schedule = ghosts and ghosts.fetch(buffers, values[0], lambda: self._arguments(operands, values))
        _timed(compute, self.table, times)
        if ghosts and schedule:
            ghosts.deliver(schedule, buffers)
        for accumulation in self.accumulations:
            accumulation.end(world, operands, buffers)
        for exchange in self.after:
            exchange.run(world, buffers)
        world.counts.reorganizations += self.reorganizations
        for buffer, state in zip(buffers, self.states, strict=True):
            if buffer.state is not state:
                buffer.assume(state)
        for slot in self.written:
            buffers[slot].renew()
        status, outcome = statuses[0], None
        if results is not None:
            if not real:
                outcome = results.stand_ins()
            elif self.last.partition is None:
                outcome = results.local()
            else:
                status, outcome = results.combine(world.comm, status)
        if times is not None:
            self.report = self.report or Report(self)
            self.report.emit([*times, time.perf_counter()])
        if status:
            kind, message = self.last.region.errors[status - 1]
            raise kind(message)
        return outcome or None

    def _operands(self, buffers: list[Buffer]) -> list[Buffer]:
        """Make room in the buffers, and put rings and private copies in the place of some."""
        for slot, wanted, padded in self.reservations:
            held = buffers[slot].storage
            if held is None or not held.complete:
                buffers[slot].reserve(wanted, padded, self.request)
        if not self.rings and not self.accumulations:
            return buffers
        operands = list(buffers)
        for slot, rows in self.rings.items():
            ring = operands[slot] = Buffer((rows, *buffers[slot].shape[1:]), buffers[slot].dtype)
            held = ring.reserve([(range(rows), *boxes.hull(self.room[slot])[1:])], padded=True)
            held.words = held.describe(mask=rows - 1)
        for accumulation in self.accumulations:
            operands[accumulation.slot] = accumulation.begin(buffers[accumulation.slot])
        return operands

    def _call(self, calls: table.Table, operands: Sequence[Buffer], values: list[bytes]) -> int:
        region = self.last.region
        if region.interpreted:
            for box in calls.boxes():
                region.kernel(
                    box, tuple(operands[slot] for slot in self.last.slots), region.values.unpack(values[0])
                )
            return 0
        arguments = self._arguments(operands, values)
        return region.run_table(*calls, arguments, self.results.address if self.results else 0)

    def _arguments(self, operands: Sequence[Buffer], values: list[bytes]) -> bytes:
        parts = [
            absent if buffer.storage is None else buffer.storage.words
            for buffer, absent in zip(operands, self.absent, strict=True)
        ]
        parts += values
        return b"".join([parts[k] for k in self.recipe])


def _words(ndim: int) -> int:
    return 1 if ndim < 2 else ndim + 1


def _timed(compute: Any, calls: table.Table, times: list[float] | None) -> None:
    if times is None:
        compute(calls)
    else:
        times.append(time.perf_counter())
        compute(calls)
        times.append(time.perf_counter())
