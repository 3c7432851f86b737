"""Choosing the grid and the tiles of a lattice, and what its run should take."""

from __future__ import annotations

import math
from functools import cached_property

import numpy as np

from hpfpy_runtime.place.policy import Policy
from hpfpy_runtime.plan.tasks.actions import FIRST_TAG
from hpfpy_runtime.plan.tasks.itinerary import Itinerary
from hpfpy_runtime.plan.tasks.lattice import COLUMN, ROW, STEP, Lattice, Misaligned, roles
from hpfpy_runtime.plan.tasks.planning import TASK_SECONDS, Planner
from hpfpy_runtime.program import cost
from hpfpy_runtime.program.operations import BOX, Program, Receive, Run

TILE_SECONDS, CELL_SECONDS = 25e-6, 130e-6
"""What a rank takes to plan one of its tiles, and a cell that they touch."""

PLANNING_SECONDS, PLANNING_SHARE = 0.52, 0.1
"""The most that it may spend so: in all, and beside its part of the work."""

ROUNDS = range(2, 11)
"""How often the tiles may go round the grid. The balance gains little from more."""

MAX_CELL_BYTES = 1 << 30
"""A cell is one message."""

SKEW = 0.1
"""The share of the time that is taken to grow with the perimeter of a rank's part."""


class Dealt:
    """Tiles go round a grid of ranks, each of which plans only its own. Raises Misaligned."""

    method = "block-cyclic"

    def __init__(self, planner: Planner, estimates: dict[str, float], policy: Policy) -> None:
        self.planner, self.estimates, self.policy = planner, estimates, policy
        self.nest = nest = planner.nest
        self.written = {touch.slot for touch in planner.whole.touches if touch.writes}
        extents = [len(nest.space[dim]) for dim in roles(nest)]
        grid = _grid(extents, policy.size)
        speeds = np.reshape(planner.speeds[: math.prod(grid)], grid)
        self.lattice = Lattice(nest, _side(planner, extents, grid), speeds)
        if any(self.lattice.cell_bytes(slot) > MAX_CELL_BYTES for slot in self.lattice.slots):
            raise Misaligned

    def program(self, rank: int) -> Program:
        return Itinerary(self.lattice, self.planner.layouts, self.policy, rank).program()

    def has_tiles(self, run: Run) -> bool:
        return run.callees[0].kernel is self.nest.kernel

    def running(self, program: Program, run: Run) -> float:
        operations = self.lattice.operations(run.calls[:, BOX:]).sum() if self.has_tiles(run) else 0
        return TASK_SECONDS + self.policy.machine.compute_time(float(operations), rank=program.rank)

    @cached_property
    def busiest(self) -> Program:
        """That of the rank with most to do. The last rows and columns are in every step, but may be thin."""
        lattice = self.lattice
        ranks = {a + b for a in lattice.deals[ROW][-2:].tolist() for b in lattice.deals[COLUMN][-2:].tolist()}

        def load(rank: int) -> float:
            operations = lattice.operations(lattice.bounds(lattice.tiles(rank)[0]))
            return float(operations.sum()) / self.planner.speeds[rank]

        return self.program(max(sorted(ranks), key=load))

    @cached_property
    def seconds(self) -> float:
        """The busiest rank's program, in which no step is shorter than the path through its diagonal."""
        lattice, machine, program = self.lattice, self.policy.machine, self.busiest
        (alone,) = cost.replay([program], machine, self.running)
        bounds = np.concatenate([run.calls[:, BOX:] for run, _, _ in alone.runs if self.has_tiles(run)])
        numbers = bounds[:, 2 * lattice.dims[STEP]] // lattice.side - lattice.spans[STEP].start
        operations = np.bincount(numbers, lattice.operations(bounds), len(lattice.spans[STEP]))
        steps = operations * machine.compute_time(1, rank=program.rank)
        tile = TASK_SECONDS + machine.compute_time(lattice.rules[0].work * lattice.side**3)
        nbytes = max(map(lattice.cell_bytes, lattice.slots))
        hop = machine.message_time(nbytes)
        depth = (max(lattice.grid) - 1).bit_length()
        ordered = [dim for dim in (ROW, COLUMN) if lattice.dims[dim] not in self.nest.unordered]
        path = tile + len(ordered) * (tile + depth * hop)
        # The root of a tree sends ahead of time. Its first child passes each cell on while all others wait.
        cells = sum(isinstance(op, Receive) and op.tag >= FIRST_TAG for op in program.operations)
        return alone.seconds + float(np.maximum(path - steps, 0).sum()) + cells * max(depth - 2, 0) * hop


def _grid(extents: list[int], size: int) -> tuple[int, int]:
    """A few ranks may be left out, where the others then make a squarer grid."""
    _, height, width = extents
    least = 2 * math.sqrt(height * width / size)
    sides = range(1, math.isqrt(size) + 1)
    grids = [grid for side in sides for grid in ((side, size // side), (size // side, side))]
    return min(grids, key=lambda g: (1 + SKEW * (height / g[0] + width / g[1]) / least) / (g[0] * g[1]))


def _side(planner: Planner, extents: list[int], grid: tuple[int, int]) -> int:
    """Small tiles balance the load, so they are as small as a rank can afford to plan."""
    nest, size, (depth, height, width) = planner.nest, math.prod(grid), extents
    shares = height / grid[0], width / grid[1]
    filled = nest.operations() / (nest.statements(*[0] * 6)[0].work * math.prod(extents))
    affordable = min(PLANNING_SECONDS, PLANNING_SHARE * planner.seconds / size / 3)
    longest = math.isqrt(MAX_CELL_BYTES // 16)
    # Where the grid is twice as long one way, whole rounds along that way are whole along both.
    share = min(shares) if max(shares) < 3 * min(shares) else max(shares)
    for rounds in reversed(ROUNDS):
        side = share / rounds
        # Panels are on average half as long as the first.
        tiles, cells = filled * math.prod(extents) / size / side**3, depth * sum(shares) / 2 / side**2
        if TILE_SECONDS * tiles + CELL_SECONDS * cells <= affordable:
            break
    whole = max(min(math.ceil(side), longest), 2)
    return whole + -whole % min(*nest.leaf, 1 << max(whole.bit_length() - 5, 0))
