"""A graph of tiles as formulas, for nests in which every subscript follows one dim.

A tile is a point (step, row, column), and touches one cell of an array through each reference. Rows and
columns are dealt round a grid of ranks. Nothing here lists the graph: it tells a rank its own tiles, and
which lines of tiles touch a given cell.
"""

from __future__ import annotations

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Block, Box, Coordinates
from hpfpy_runtime.describe.nest import Nest

STEP, ROW, COLUMN, PLANE = range(4)

STAGES = np.array([[0, 2, 2], [2, 4, 6], [2, 6, 8]])
STAGES_PER_STEP = 5
"""The stage of a tile, by how far its row and its column are ahead of its step. So the next step's diagonal
and panels are updated and factored before the bulk of this step, during which they travel."""

Cell = tuple[int, ...]
"""The slot of an array, then a number along each of its axes."""


class Misaligned(Exception):
    """References to an array cut it in different places, or the nest has no plane to deal out."""


class Walk(NamedTuple):
    """The tile with the coordinate t along `dim` touches the cell `sign * t + shift` along an axis."""

    dim: int
    sign: int
    shift: int


class Reference(NamedTuple):
    window: int
    slot: int
    writes: bool
    walks: tuple[Walk | None, ...]

    def cells(self, tiles: Coordinates) -> Iterator[Cell]:
        numbers = (
            (walk.sign * tiles[:, walk.dim] + walk.shift).tolist() if walk else [0] * len(tiles)
            for walk in self.walks
        )
        return zip([self.slot] * len(tiles), *numbers, strict=True)


class Rule(NamedTuple):
    """A statement runs in the tiles where no row of `slopes @ tile + margins` is negative."""

    slopes: Coordinates
    margins: Coordinates
    work: float
    loops: int
    references: list[Reference]

    def shares(self, reference: Reference) -> bool:
        """Whether all the tiles of a step read one cell, as they may a pivot."""
        return self.loops == 3 and not reference.writes and {w.dim for w in reference.walks if w} == {STEP}


class Line(NamedTuple):
    """`length` tiles from `start` along `dim`, which all touch a cell. The first is on `rank`.

    `first`, `second` and `last` are their turns. A PLANE stands for all tiles of its step, on all ranks.
    """

    first: int
    reads: bool
    second: int
    last: int
    rank: int
    dim: int
    length: int
    start: list[int]


def roles(nest: Nest) -> tuple[int, ...]:
    """The dims of the steps, and of the rows and columns of what the deepest statement stores."""
    unit = np.eye(3, dtype=np.int64)
    origin, *moved = (nest.statements(*_bounds(at, 1))[:1] for at in (unit[0] * 0, *unit))
    for number, use in enumerate(origin[0].uses if origin else ()):
        walked = [
            dim
            for axis, subscript in enumerate(use.corner)
            for dim in range(3)
            if moved[dim][0].uses[number].corner[axis] != subscript
        ]
        if use.writes and len(set(walked)) == len(walked) == 2:
            return (3 - sum(walked), *walked)
    raise Misaligned


def _bounds(tile: Sequence[int] | Coordinates, side: int) -> list[int]:
    return [(int(at) + end) * side for at in tile for end in (0, 1)]


class Lattice:
    """Cubes of `side`, on a grid of ranks that have these `speeds`. Raises Misaligned."""

    def __init__(self, nest: Nest, side: int, speeds: np.ndarray[Any, Any]) -> None:
        self.nest, self.side, self.dims = nest, side, roles(nest)
        self.grid: tuple[int, ...] = speeds.shape
        self.spans = [range(nest.space[d].start // side, -(-nest.space[d].stop // side)) for d in self.dims]
        self.phases: dict[tuple[int, int], int | None] = {}
        self.rules = self._rules()
        self.slots = {reference.slot for rule in self.rules for reference in rule.references}
        rows = speeds.min(axis=1)
        columns = (speeds / rows[:, None]).min(axis=0)
        #: For each dim, what each of its coordinates adds to the rank of a tile.
        self.deals = [
            np.zeros(len(self.spans[STEP]), np.int64),
            _deal(len(self.spans[ROW]), rows.tolist()) * self.grid[1],
            _deal(len(self.spans[COLUMN]), columns.tolist()),
        ]
        self.stage_length = len(self.spans[STEP]) * len(self.spans[ROW]) * len(self.spans[COLUMN])
        self._passed = lru_cache(self._ranks_along)

    def _rules(self) -> list[Rule]:
        unit = np.eye(3, dtype=np.int64)
        at = (unit[0] * 0, *unit[list(self.dims)])
        rules = []
        for origin, *moved in zip(*(self.nest.statements(*_bounds(t, self.side)) for t in at), strict=True):
            references = []
            for number, (window, corner, writes) in enumerate(origin.uses):
                slot = self.nest.slots[window]
                walks = (
                    self._walk(slot, axis, subscript, [other.uses[number].corner[axis] for other in moved])
                    for axis, subscript in enumerate(corner)
                )
                references.append(Reference(window, slot, writes, tuple(walks)))
            margins = np.array(origin.margins, np.int64)
            slopes = np.array([other.margins for other in moved], np.int64).T - margins[:, None]
            rules.append(Rule(slopes, margins, origin.work, origin.loops, references))
        return rules

    def _walk(self, slot: int, axis: int, subscript: int | None, moved: list[int | None]) -> Walk | None:
        walk = phase = None
        for dim, there in enumerate(moved):
            if subscript is not None and there is not None and there != subscript:
                sign = (there - subscript) // self.side
                shift, phase = divmod(subscript if sign > 0 else subscript + 1 - self.side, self.side)
                walk = Walk(dim, sign, shift)
        if self.phases.setdefault((slot, axis), phase) != phase:
            raise Misaligned
        return walk

    def bounds(self, tiles: Coordinates) -> Coordinates:
        """The starts and stops of the tiles' parts of the nest's space, as a kernel takes them."""
        bounds = np.empty((len(tiles), 3, 2), np.int64)
        for dim, at in zip(self.dims, tiles.T, strict=True):
            space = self.nest.space[dim]
            bounds[:, dim] = (np.add.outer(at, (0, 1)) * self.side).clip(space.start, space.stop)
        return bounds.reshape(-1, 6)

    def block(self, cell: Cell) -> Block:
        slot, side, block = cell[0], self.side, []
        for axis, extent in enumerate(self.nest.facts[slot].shape):
            phase, start = self.phases[slot, axis], cell[axis + 1] * side
            whole = range(extent)
            block.append(
                whole if phase is None else boxes.clip(range(phase + start, phase + start + side), whole)
            )
        return tuple(block)

    def cell_bytes(self, slot: int) -> int:
        facts = self.nest.facts[slot]
        sides = (n if self.phases[slot, k] is None else min(n, self.side) for k, n in enumerate(facts.shape))
        return math.prod(sides) * facts.dtype.itemsize

    def cells(self, slot: int, box: Box) -> Iterator[Cell]:
        """Those that a box of an array reaches into."""
        numbers = [
            [0] if (phase := self.phases[slot, k]) is None else _distinct(axis, phase, self.side)
            for k, axis in enumerate(box)
        ]
        return itertools.product([slot], *numbers)

    def ranks(self, tiles: Coordinates) -> Coordinates:
        rows, columns = (self.deals[dim][tiles[:, dim] - self.spans[dim].start] for dim in (ROW, COLUMN))
        return np.add(rows, columns)

    def turns(self, tiles: Coordinates) -> Coordinates:
        """Places in one order of all tiles. Turns grow along every dim, so no dependence points backwards."""
        rows, columns = (
            2 if self.dims[dim] in self.nest.unordered else (tiles[:, dim] - tiles[:, STEP]).clip(0, 2)
            for dim in (ROW, COLUMN)
        )
        turns: Coordinates = (
            STAGES_PER_STEP * (tiles[:, STEP] - self.spans[STEP].start) + STAGES[rows, columns]
        )
        for dim, span in enumerate(self.spans):
            turns = turns * len(span) + tiles[:, dim] - span.start
        return turns

    def tiles(self, rank: int) -> tuple[Coordinates, np.ndarray[Any, Any]]:
        """A rank's tiles in their turn, and for each of them whether each rule applies."""
        places = 0, rank - rank % self.grid[1], rank % self.grid[1]
        own = [
            np.flatnonzero(d == p) + s.start for d, p, s in zip(self.deals, places, self.spans, strict=True)
        ]
        tiles = np.stack(np.meshgrid(*own, indexing="ij"), axis=-1).reshape(-1, 3)
        applies = self._applies(tiles)
        present = np.flatnonzero(applies.any(axis=1))
        present = present[self.turns(tiles[present]).argsort()]
        return tiles[present], applies[present]

    def _applies(self, tiles: Coordinates) -> np.ndarray[Any, Any]:
        return np.stack([(tiles @ r.slopes.T + r.margins >= 0).all(axis=1) for r in self.rules], axis=1)

    def operations(self, bounds: Coordinates) -> np.ndarray[Any, Any]:
        """Those of boxes that each lie in a tile. A tile that the diagonal cuts counts as whole.

        It has fewer points, but many of them are in slower loops.
        """
        starts, stops = bounds[:, ::2], bounds[:, 1::2]
        works = [rule.work / self.side ** (3 - rule.loops) for rule in self.rules]
        applies = self._applies(starts[:, self.dims] // self.side)
        return np.asarray((applies * works).max(axis=1) * (stops - starts).prod(axis=1))

    def lines(self, slot: int, cells: Sequence[Cell]) -> list[list[Line]]:
        """All tiles that touch each of some cells of an array, in no order."""
        found: list[list[Line]] = [[] for _ in cells]
        numbers = np.array(cells, np.int64)[:, 1:]
        for rule in self.rules:
            for reference in (reference for reference in rule.references if reference.slot == slot):
                which, starts, dim, counts = self._solve(rule, reference.walks, numbers)
                if rule.shares(reference):
                    which, lines = self._planes(which, starts, counts)
                else:
                    lines = self._lines(starts, dim, counts, reference.writes)
                for number, line in zip(which.tolist(), lines, strict=True):
                    found[number].append(line)
        return found

    def shared(self, rank: int) -> Iterator[Cell]:
        """The cells that reach a rank as part of a PLANE, whether or not it has a tile there."""
        steps = np.outer(self.spans[STEP], (1, 0, 0))
        for rule in self.rules if rank < math.prod(self.grid) else ():
            for reference in filter(rule.shares, rule.references):
                yield from (cell for cell in reference.cells(steps) if all(self.block(cell)))

    def _planes(
        self, which: Coordinates, starts: Coordinates, counts: Coordinates
    ) -> tuple[Coordinates, Iterator[Line]]:
        """Join the lines down the columns of each cell."""
        heads, turns = np.flatnonzero(np.diff(which, prepend=-1)), self.turns(starts)
        nexts, lasts = (self.turns(starts + np.outer(n, (0, 1, 0))) for n in (counts > 1, counts - 1))
        planes = []
        for head, stop in itertools.pairwise([*heads.tolist(), len(which)]):
            first, *others = head + turns[head:stop].argsort()[:2]
            second = min([*turns[others], nexts[first]])  # At worst too soon, which is safe.
            rank, last = self.ranks(starts[first : first + 1]).item(), lasts[head:stop].max()
            planes.append(
                Line(int(turns[first]), True, int(second), int(last), rank, PLANE, 2, starts[first].tolist())
            )
        return which[heads], iter(planes)

    def _solve(
        self, rule: Rule, walks: Sequence[Walk | None], cells: Coordinates
    ) -> tuple[Coordinates, Coordinates, int, Coordinates]:
        """The lines along which a reference touches cells: their cells, starts, dim and lengths."""
        which, tiles = np.arange(len(cells)), np.zeros((len(cells), 3), np.int64)
        valid, known = np.ones(len(cells), bool), set[int]()
        for axis, walk in enumerate(walks):
            if walk is not None:
                at, span = walk.sign * (cells[:, axis] - walk.shift), self.spans[walk.dim]
                valid &= (
                    at == tiles[:, walk.dim] if walk.dim in known else (span.start <= at) & (at < span.stop)
                )
                tiles[:, walk.dim] = at
                known.add(walk.dim)
        which, tiles = which[valid], tiles[valid]
        dim, *others = [dim for dim in range(3) if dim not in known] or [STEP]
        for other in others:
            span, count = self.spans[other], len(which)
            which, tiles = which.repeat(len(span)), tiles.repeat(len(span), axis=0)
            tiles[:, other] = np.tile(boxes.coordinates(span), count)
        low = tiles[:, dim].copy() if dim in known else np.full(len(which), self.spans[dim].start)
        high = low + (0 if dim in known else len(self.spans[dim]) - 1)
        tiles[:, dim] = 0
        rest, slopes = tiles @ rule.slopes.T + rule.margins, rule.slopes[:, dim]
        for slope, margin in zip(slopes.tolist(), rest.T, strict=True):
            if slope > 0:
                np.maximum(low, -(margin // slope), out=low)
            elif slope < 0:
                np.minimum(high, margin // -slope, out=high)
        tiles[:, dim], valid = low, (low <= high) & (rest[:, slopes == 0] >= 0).all(axis=1)
        return which[valid], tiles[valid], dim, (high - low + 1)[valid]

    def _lines(self, starts: Coordinates, dim: int, counts: Coordinates, writes: bool) -> Iterator[Line]:
        along = np.eye(3, dtype=np.int64)[dim]
        second, last = (self.turns(starts + np.outer(n, along)) for n in (counts > 1, counts - 1))
        columns = self.turns(starts), np.full(len(starts), not writes), second, last, self.ranks(starts)
        more = np.full(len(starts), dim), counts, starts
        return map(Line, *(column.tolist() for column in (*columns, *more)))

    def points(self, line: Line) -> Iterator[Line]:
        """Each tile of a line as a line of its own."""
        if line.dim == PLANE:
            starts = np.array(list(itertools.product(line.start[:1], *self.spans[ROW:])))
        else:
            starts = np.outer(np.arange(line.length), np.eye(3, dtype=np.int64)[line.dim]) + line.start
        return self._lines(starts, STEP, np.ones(len(starts), np.int64), not line.reads)

    def passed(self, line: Line) -> list[int]:
        """The ranks through which a line goes, in order."""
        if line.dim == STEP or line.length == 1:
            return [line.rank]
        if (
            line.dim == PLANE
        ):  # The first rank's row and column have panels to factor, so they pass nothing on.
            ranks, (row, column) = np.arange(math.prod(self.grid)), divmod(line.rank, self.grid[1])
            busy = (ranks // self.grid[1] == row) | (ranks % self.grid[1] == column)
            return [*ranks[~busy].tolist(), *ranks[busy].tolist()]
        return self._passed(line.rank, line.dim, line.start[line.dim], line.length)

    def _ranks_along(self, rank: int, dim: int, start: int, count: int) -> list[int]:
        deal = self.deals[dim][start - self.spans[dim].start :][:count]
        return list(dict.fromkeys((deal + (rank - deal[0])).tolist()))


def _distinct(axis: boxes.Axis, phase: int, side: int) -> list[int]:
    if isinstance(axis, range):
        return list(range((axis[0] - phase) // side, (axis[-1] - phase) // side + 1)) if axis else []
    found: list[int] = boxes.distinct((axis - phase) // side).tolist()
    return found


def _deal(count: int, speeds: list[float]) -> Coordinates:
    """Each next slice, from the last, goes to the place that would be done with it soonest.

    Places then have fair shares of whatever slices are left, as a factorization needs.
    """
    done = sorted((1 / speed, -place) for place, speed in enumerate(speeds))
    places = []
    for _ in range(count):
        time, place = done[0]
        heapq.heapreplace(done, (time + 1 / speeds[-place], place))
        places.append(-place)
    return np.array(places[::-1], np.int64)
