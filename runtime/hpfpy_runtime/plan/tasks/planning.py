"""Choosing the tiles and who runs them. All ranks make the same choice, from values that they share."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes, layout
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.describe.nest import MAX_TILES, Nest, Tile
from hpfpy_runtime.job.world import flag
from hpfpy_runtime.machine.cost import Machine
from hpfpy_runtime.plan.tasks.dataflow import INITIAL, Dataflow
from hpfpy_runtime.schedule import METHODS, Schedule, schedule

TASK_SECONDS = 3e-6
"""What the executor spends on a task."""

SHORTEST_TASK, PLANNING_PER_TILE = 50e-6, 250e-6
TILES_PER_RANK = 3
"""Along each dim of a square grid."""

STRIPS_PER_RANK = 12
NARROWEST_STRIP = 128
GOOD_ENOUGH = 0.8
"""With ranks busy for this much of a schedule, looking for a better one costs more than it can save."""

MOST_DISTINGUISHED = 128
"""Among more ranks than this, schedules take all links to be the slowest."""

NOBODY = -1


class Plan(NamedTuple):
    """A schedule and the traffic that it implies, as sets of cells.

    `versions[tile][rank]` goes from a tile to a rank, and `initial[rank]` is read before it is written.
    `seconds` counts moving data from and to its owners, which the schedule leaves out. `work` is the time of
    all tiles on the fastest rank.
    """

    method: str
    seconds: float
    work: float
    tiles: list[Tile]
    flow: Dataflow
    schedule: Schedule[int]
    versions: dict[int, dict[int, set[int]]]
    initial: dict[int, set[int]]


class Planner:
    """`layouts` are those that the distributed and written buffers have afterwards; others keep theirs.

    If `forced`, tiles are cut however little work they hold.
    """

    def __init__(self, nest: Nest, whole: Tile, machine: Machine, forced: bool) -> None:
        self.nest, self.whole, self.machine, self.forced = nest, whole, machine, forced
        self.size = machine.size
        self.speeds = machine.weights()
        self.seconds = seconds(nest, whole, machine)
        self.lasting = len(nest.facts) - nest.temporaries
        written = dict.fromkeys(touch.slot for touch in whole.touches if touch.writes)
        # Tiles follow the array that is dearest to move, and a pipeline runs along its distributed axis.
        self.anchor = max(
            dict.fromkeys(touch.slot for touch in whole.touches),
            key=lambda s: (
                s < self.lasting,
                self._split_dim(s) is not None,
                nest.facts[s].nbytes,
                s in written,
            ),
        )
        walked = [dim for dim in (self._split_dim(self.anchor), *nest.axes[self.anchor]) if dim is not None]
        self.along = walked[0] if walked else 0
        self.layouts = {
            slot: self._layout(slot)
            for slot, facts in enumerate(nest.facts[: self.lasting])
            if slot in written or facts.home is not None
        }

    def _split_dim(self, slot: int) -> int | None:
        home = self.nest.facts[slot].home
        dims = [self.nest.axes[slot][axis] for axis, _ in home.mapping.split] if home else []
        return next((dim for dim in dims if dim is not None), None)

    def _layout(self, slot: int) -> Layout:
        facts, axes = self.nest.facts[slot], self.nest.axes[slot]
        for given in (facts.layout, self.nest.facts[self.anchor].home):
            if given is not None and (given.shape, given.size) == (facts.shape, self.size):
                return given
        dealt = axes.index(self.along) if self.along in axes else 0
        formats = [layout.Format("BLOCK" if axis == dealt else "*") for axis in range(len(axes))]
        return layout.distribute(formats, facts.shape, self.size)

    @property
    def listing_seconds(self) -> float:
        """About what it takes to list and schedule square tiles."""
        count = math.prod(-(-self._reach(dim) // side) for dim, side in enumerate(self._squares()))
        return PLANNING_PER_TILE * min(count, MAX_TILES)

    def plans(self) -> Iterator[Plan]:
        """Candidates, those that are cheapest to find first, until one is good enough."""
        for plan in self.candidates():
            yield plan
            busy = plan.work / sum(self.speeds)
            evenly = plan.method != "owner-computes" or busy >= GOOD_ENOUGH * plan.seconds
            if busy >= GOOD_ENOUGH * plan.schedule.makespan and evenly:
                return

    def candidates(self) -> Iterator[Plan]:
        # Equal leaves mean that every dim has data to use again, which thin strips would not.
        if len(set(self.nest.leaf)) > 1:
            graph = _Graph(self, self.nest.cut(self._strips()))
            yield graph.plan("pipeline", graph.by_owner)
        graph = _Graph(self, self.nest.cut(self._squares()))
        yield graph.plan("owner-computes", graph.by_owner)
        if not flag("HPFPY_OWNER_COMPUTES"):
            yield graph.plan("cyclic", graph.by_rows())
            yield graph.plan("clustering", graph.by_owner)
            yield graph.plan("list")

    def _reach(self, dim: int) -> int:
        """The extent of a dim, without most of what a long time loop adds to it by skewing."""
        extents = zip(self.nest.axes[self.anchor], self.nest.facts[self.anchor].shape, strict=True)
        return min([len(self.whole.hull[dim]), *(n + n // 4 + 1 for walked, n in extents if walked == dim)])

    def _strips(self) -> list[int]:
        """A block of rows for each rank, cut into as many strips as minimize start-up plus overhead."""
        others = [dim for dim in range(len(self.nest.space)) if dim != self.along]
        across = max(others, key=lambda dim: (dim in self.nest.axes[self.anchor], self._reach(dim)))
        step = TASK_SECONDS + 2 * self.machine.exchange_time(1, 0)
        count = min(
            math.isqrt(int(self.seconds * (self.size - 1) / self.size / step)),
            STRIPS_PER_RANK * self.size,
            self._reach(across) // NARROWEST_STRIP,
            MAX_TILES // self.size,
        )
        rows = -(-(self._reach(self.along) + 1) // self.size)
        if not self.machine.uniform:
            rows = -(-rows // 4)  # Unequal blocks need a finer grain.
        # A dim that walks no array is time. Along it tiles slide over the data, so they are kept short.
        grain = max(rows // 4, 1)
        sides = [grain] * len(self.nest.space)
        sides[self.along], sides[across] = rows, -(-self._reach(across) // max(count, 3))
        if any(len(self.nest.space[dim]) > grain for dim in others if dim != across):
            sides = [max(side // grain, 1) * grain for side in sides]  # Boxes then share their edges.
        return sides

    def _squares(self) -> list[int]:
        dims = len(self.nest.space)
        worthwhile = math.inf if self.forced else max(self.seconds / SHORTEST_TASK, 2**dims)
        # Every rank plans all the tiles, which must not take longer than running its own.
        affordable = math.inf if self.forced else self.seconds / self.size / (2 * PLANNING_PER_TILE)
        most = min(worthwhile, max(affordable, (2 * self.size) ** dims), MAX_TILES * (dims - 1))
        count = min(TILES_PER_RANK * self.size, most ** (1 / dims))
        side, unit = math.ceil(max(map(self._reach, range(dims))) / count), min(self.nest.leaf)
        return [-(-side // unit) * unit if side > unit // 2 else max(side, 2)] * dims


def seconds(nest: Nest, tile: Tile, machine: Machine) -> float:
    """The time of a tile on the fastest rank."""
    largest: dict[int, int] = {}
    for slot, _, block in tile.touches:
        largest[slot] = max(largest.get(slot, 0), boxes.volume(block) * nest.facts[slot].dtype.itemsize)
    nbytes = sum(largest.values())
    return TASK_SECONDS + min(
        max(tile.operations / group.processor.sustained_flops, nbytes / group.processor.bandwidth)
        for group in machine.groups
    )


def _distances(machine: Machine, nbytes: float) -> list[list[float]] | None:
    """The time of a typical message between each two ranks, as a share of that on the slowest link."""
    if machine.size > MOST_DISTINGUISHED or machine.node_of(machine.size - 1) == 0:
        return None
    slowest, ranks = machine.message_time(nbytes) or 1, range(machine.size)
    return [[machine.message_time(nbytes, a, b) / slowest for b in ranks] for a in ranks]


def _seats(shared: Counter[tuple[int, int]], speeds: Sequence[float]) -> dict[int, int]:
    """For each rank, an equally fast one to do its work: best that with which it has most `shared`."""
    seats: dict[int, int] = {}
    free = set(range(len(speeds)))
    for (rank, owner), _ in shared.most_common():
        if rank not in seats and owner in free and speeds[rank] == speeds[owner]:
            seats[rank] = owner
            free.remove(owner)
    left = sorted(set(range(len(speeds))) - seats.keys(), key=speeds.__getitem__)
    return seats | dict(zip(left, sorted(sorted(free), key=speeds.__getitem__), strict=True))


class _Graph:
    """One cutting of the nest, with its times and delays."""

    def __init__(self, planner: Planner, tiles: list[Tile]) -> None:
        self.planner, self.tiles, self.machine = planner, tiles, planner.machine
        self.flow = flow = Dataflow(tiles, planner.nest.facts)
        self.times = {k: seconds(planner.nest, tile, self.machine) for k, tile in enumerate(tiles)}
        delays = {n: self.machine.exchange_time(1, 2 * n) if n else 0.0 for n in set(flow.edges.values())}
        self.delays = {edge: delays[nbytes] for edge, nbytes in flow.edges.items()}
        self.distances = _distances(self.machine, sum(flow.edges.values()) / (len(flow.edges) or 1))
        #: Who has each cell beforehand, if not everyone does, and who must have it afterwards.
        self.before: list[int] = []
        self.after: list[int] = []
        for slot, cells in flow.arrays.items():
            kept = planner.layouts.get(slot)
            owners = (cells.owners(kept) if kept else np.full(cells.numbers.shape, NOBODY)).ravel().tolist()
            self.before += owners if planner.nest.facts[slot].home else [NOBODY] * len(owners)
            self.after += owners

    @cached_property
    def by_owner(self) -> dict[int, int]:
        """Each tile goes to the owner of the middle of what it touches, in the anchor if it can."""
        planner, placement = self.planner, {}
        for number, tile in enumerate(self.tiles):
            mapped = [touch for touch in tile.touches if touch.slot in planner.layouts]
            placement[number] = 0
            for slot, _, block in sorted(mapped, key=lambda t: (t.slot != planner.anchor, not t.writes))[:1]:
                middle = tuple(axis[len(axis) // 2 :][:1] for axis in block)
                placement[number] = planner.layouts[slot].mapping.holders(middle, replica=0)[0]
        return placement

    def by_rows(self) -> dict[int, int]:
        """Deal out rows of tiles, the last first, each to the rank that would be done with it soonest.

        Ranks then have about equal shares of whatever rows are left, as a factorization needs. Equal ranks
        then trade hands, so that most rows stay with their owners, as do those too light to repay moving.
        """
        rows: dict[int, list[int]] = defaultdict(list)
        for number, tile in enumerate(self.tiles):
            rows[tile.box[self.planner.along].start].append(number)
        speeds, owners = self.planner.speeds, self.by_owner
        times = {start: sum(self.times[number] for number in row) for start, row in rows.items()}
        loads, dealt = [0.0] * len(speeds), {}
        for start in sorted(rows, reverse=True):
            owner = owners[rows[start][0]]
            rank = min(range(len(speeds)), key=lambda r: ((loads[r] + times[start]) / speeds[r], r != owner))
            loads[rank] += times[start]
            dealt[start] = rank
        seats = _seats(Counter((rank, owners[rows[start][0]]) for start, rank in dealt.items()), speeds)
        moving = self.machine.exchange_time(
            2, 4 * self.planner.nest.facts[self.planner.anchor].nbytes / len(rows)
        )
        return {
            number: seats[dealt[start]] if times[start] > moving or self.planner.forced else owners[number]
            for start, row in rows.items()
            for number in row
        }

    def plan(self, method: str, placement: dict[int, int] | None = None) -> Plan:
        found = schedule(
            self.times,
            self.delays,
            self.planner.size,
            placement=placement,
            speeds=self.planner.speeds,
            distances=self.distances,
            methods=[method if method in METHODS else "owner-computes"],
        )
        ranks = found.processor
        versions: dict[int, dict[int, set[int]]] = {}
        initial: dict[int, set[int]] = defaultdict(set)
        for tile, needs in enumerate(self.flow.needs):
            for writer, cells in needs.items():
                if writer == INITIAL:
                    initial[ranks[tile]].update(cells)
                elif ranks[writer] != ranks[tile]:
                    versions.setdefault(writer, {}).setdefault(ranks[tile], set()).update(cells)
        total = found.makespan + self._handling(ranks, versions, initial)
        return Plan(method, total, sum(self.times.values()), self.tiles, self.flow, found, versions, initial)

    def _handling(
        self, ranks: dict[int, int], versions: dict[int, dict[int, set[int]]], initial: dict[int, set[int]]
    ) -> float:
        """The time that the busiest rank spends on copying data into and out of messages."""
        nbytes, messages = Counter[tuple[int, int]](), Counter[tuple[int, int]]()

        def move(source: int, destination: int, cells: Collection[int], count: int) -> None:
            if NOBODY not in (source, destination) and source != destination:
                nbytes[source, destination] += self.flow.size(cells)
                messages[source, destination] += count

        for writer, wanted in versions.items():
            for rank, cells in wanted.items():
                move(ranks[writer], rank, cells, 1)
        for rank, cells in initial.items():
            for cell in cells:
                move(self.before[cell], rank, (cell,), 0)
        for cell, writer in enumerate(self.flow.last):
            if writer != INITIAL:
                move(ranks[writer], self.after[cell], (cell,), 0)
        busy, machine = [0.0] * self.planner.size, self.machine
        for pair, size in nbytes.items():
            for rank in pair:
                busy[rank] += (
                    messages[pair] * machine.exchange_overhead + 2 * size / machine.link(*pair).bandwidth
                )
        return max(busy)
