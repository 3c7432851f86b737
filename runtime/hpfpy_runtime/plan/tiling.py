"""Cache and time tiling of a chain, and contraction of its temporaries.

This is sparse tiling (Strout, Carter and Ferrante), done one axis at a time. Going backwards
through the steps, a position gets the tile of its own coordinate, or an earlier one if some later
access to the same coordinate of a buffer, one of the two a write, has that. No dependence then
leads to an earlier tile on any axis, so the product of the axes' tilings may run in lexicographic
order, with the steps in their original order within a tile.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Axis, Coordinates
from hpfpy_runtime.describe.references import NARROW, Cover, Reference, Subscript
from hpfpy_runtime.place.policy import Policy
from hpfpy_runtime.place.step import Step

MAX_CELLS = 1 << 16
"""Longer axes are numbered in cells of several coordinates."""

SHORTEST = 4
"""An axis with fewer positions, such as one of components, is not worth cutting."""

UNSET = np.iinfo(np.int32).max


class Numbering(NamedTuple):
    """The tile of each position along one dim, as stretches that begin at ascending `starts`."""

    starts: Coordinates
    tiles: Coordinates

    def at(self, positions: Coordinates) -> Coordinates:
        return self.tiles[self.starts.searchsorted(positions, "right") - 1]


class Tiling(NamedTuple):
    """`numberings[step][axis]` is a dim and its tiles. `rings` has the rows kept of each contracted slot."""

    sizes: tuple[int, ...]
    numberings: list[list[tuple[int, Numbering]]]
    rings: dict[int, int]


def tile(
    policy: Policy, work: Sequence[tuple[Step, Cover]], nbytes: int, temporaries: set[int]
) -> Tiling | None:
    """Tile steps that touch `nbytes`, or return None if nothing would be gained.

    `temporaries` are the scratch buffers that have no values before or after the steps.
    """
    if len(work) < 2 or not policy.exceeds_cache(nbytes):
        return None
    slots = [slot for step, _ in work for slot in step.by_slot]
    gaps = any(not isinstance(axis, range) for _, cover in work for pieces in cover for axis in pieces)
    if gaps or len(set(slots)) == len(slots):
        return None
    model, cover = max(reversed(work), key=lambda pair: pair[0].positions)
    extents = [sum(map(len, pieces)) for pieces in cover]
    dims, unit_stride = _outer_dims(model, extents)
    if not dims:
        return None
    sizes = policy.tile([extents[d] for d in dims], nbytes, unit_stride)
    axes = [
        _TiledAxis(work, model, dim, size, temporaries if dim == dims[0] else set())
        for dim, size in zip(dims, sizes, strict=True)
        if dim == dims[0] or size < extents[dim]
    ]
    rings = axes[0].rings()
    # Whole planes outgrow the cache, so tiles stream through them, unless rings need each finished in turn.
    nesting = axes if unit_stride or rings else axes[::-1]
    numberings = [[axis.numberings[number] for axis in nesting] for number in range(len(work))]
    return Tiling(tuple(sizes[: len(axes)]), numberings, rings)


def _outer_dims(step: Step, extents: list[int]) -> tuple[list[int], bool]:
    """Up to two dims, outermost in memory first, and whether the last of them has unit stride."""
    if not step.references:
        return [], False
    main = max(
        step.references,
        key=lambda r: (sum(s.sliding for s in r.subscripts), r.writes, boxes.volume(r.extent)),
    )
    dims = [s.dim for s in main.subscripts if s.sliding and extents[s.dim] >= SHORTEST]
    dims = list(dict.fromkeys(dims))[:2]
    return dims, bool(dims) and main.subscripts[-1].dim == dims[-1]


class _TiledAxis:
    """The tile numbers along the axis that `dim` of the step `model` runs along."""

    def __init__(
        self, work: Sequence[tuple[Step, Cover]], model: Step, dim: int, size: int, temporaries: set[int]
    ) -> None:
        self.size, self.extent = size, len(model.space[dim])
        self.dims, self.axes = _correspond([step for step, _ in work], model, dim)
        lengths = {
            r.slot: r.shape[self.axes[r.slot]] if r.slot in self.axes else 1
            for step, _ in work
            for r in step.references
        }
        longest = max(*lengths.values(), *(len(step.space[d]) for step, d in self.dims.items()))
        self.shift = ((longest - 1) // MAX_CELLS).bit_length()
        #: For each cell of each buffer, the first tile to touch it, to write it, and the last to touch it.
        self.touched = {slot: np.full(((n - 1) >> self.shift) + 1, UNSET) for slot, n in lengths.items()}
        self.written = {slot: first.copy() for slot, first in self.touched.items()}
        self.last = {
            slot: np.full(lengths[slot], -1)
            for slot in temporaries
            if self.axes.get(slot) == 0 and not self.shift
        }
        self.numberings = [self._number(step, cover) for step, cover in reversed(work)][::-1]

    def _number(self, step: Step, cover: Cover) -> tuple[int, Numbering]:
        dim = self.dims.get(step, -1)
        if dim < 0:
            starts = stops = np.zeros(1, np.int64)
            tiles = np.array([(self.extent - 1) // self.size])
        else:
            starts, stops = self._cells(cover[dim])
            tiles = self._seed(starts, step.space[dim])
        accesses: dict[tuple[int, Subscript | None, bool], list[Any]] = {}
        for r in step.references:
            key = r.slot, r.subscripts[self.axes[r.slot]] if r.slot in self.axes else None, r.writes
            if key not in accesses:
                accesses[key] = list(self._indices(r, cover, dim, starts, stops))
        for (slot, _, writes), indices in accesses.items():
            later = (self.touched if writes else self.written)[slot]
            for index, shared in indices:
                np.minimum(tiles, later[index].min() if shared else later[index], out=tiles)
        for (slot, _, writes), indices in accesses.items():
            for index, shared in indices:
                _fold(np.minimum, self.touched[slot], index, tiles.min() if shared else tiles)
                if writes:
                    _fold(np.minimum, self.written[slot], index, tiles.min() if shared else tiles)
                if slot in self.last:
                    _fold(np.maximum, self.last[slot], index, tiles.max() if shared else tiles)
        changes = np.append(0, np.flatnonzero(tiles[1:] != tiles[:-1]) + 1)
        return dim, Numbering(starts[changes], tiles[changes])

    def _cells(self, pieces: Sequence[Axis]) -> tuple[Coordinates, Coordinates]:
        length = 1 << self.shift
        starts = [np.arange(piece[0], piece[-1] + 1, length) for piece in pieces]
        stops = [
            np.minimum(first + length, piece[-1] + 1) for first, piece in zip(starts, pieces, strict=True)
        ]
        return np.concatenate(starts), np.concatenate(stops)

    def _seed(self, positions: Coordinates, space: range) -> Coordinates:
        """Tiles by coordinate, in proportion if the step runs over a coarser or finer grid."""
        ratio = self.extent / len(space)
        scaled = (positions - space.start) * (1.0 if 2 / 3 < ratio < 3 / 2 else ratio)
        return np.asarray(scaled / self.size).astype(np.int64)

    def _indices(
        self, reference: Reference, cover: Cover, dim: int, starts: Coordinates, stops: Coordinates
    ) -> Iterator[tuple[Any, bool]]:
        """Subscripts of a buffer's cells that together cover what each cell of positions touches.

        Each has one entry per cell of positions, or else is shared: all of them may touch all of it.
        """
        k = self.axes.get(reference.slot)
        if k is None:
            yield slice(1), True
            return
        subscript, length, count = reference.subscripts[k], reference.shape[k], len(starts)
        if subscript.dim == dim and subscript.sliding and subscript.width + abs(subscript.scale) <= NARROW:
            first = int(starts[0]) + subscript.offset
            plain = subscript.affine and subscript.scale == 1 and not self.shift and len(cover[dim]) == 1
            if plain and first >= 0 and first + count + subscript.width - 1 <= length:
                yield from ((slice(first + j, first + j + count), False) for j in range(subscript.width))
                return
            ends = subscript.scale * starts, subscript.scale * (stops - 1)
            low = (np.minimum(*ends) + subscript.offset) // subscript.divisor
            high = (np.maximum(*ends) + subscript.last_offset) // subscript.divisor
            for a, b in _wrapped(low, high, subscript):
                a, b = a.clip(0, length - 1) >> self.shift, b.clip(0, length - 1) >> self.shift
                yield from ((np.minimum(a + j, b), False) for j in range(int((b - a).max()) + 1))
            return
        extent = reference.extent[k]
        yield slice(extent.start >> self.shift, (extent[-1] >> self.shift) + 1), True

    def rings(self) -> dict[int, int]:
        """For each temporary, the least power of two of rows with which no two live rows collide."""
        rings = {}
        for slot, last in self.last.items():
            rows = np.flatnonzero(last >= 0)
            begin, end = self.touched[slot][rows], last[rows]
            for power in range((len(rows) // 2).bit_length()):
                places = rows & ((1 << power) - 1)
                order = np.lexsort((begin, places))
                a, b = order[:-1], order[1:]
                if not ((places[a] == places[b]) & (begin[b] <= end[a])).any():
                    rings[slot] = 1 << power
                    break
        return rings


def _wrapped(
    low: Coordinates, high: Coordinates, subscript: Subscript
) -> list[tuple[Coordinates, Coordinates]]:
    """Inclusive intervals of elements for intervals of values: up to the modulus, and on from 0."""
    if not subscript.modulus:
        return [(low, high)]
    modulus, shift = subscript.modulus, subscript.shift
    start = low % modulus
    last = start + np.minimum(high - low, modulus - 1)
    over = last >= modulus
    return [
        (start + shift, np.minimum(last, modulus - 1) + shift),
        (np.where(over, 0, start) + shift, np.where(over, last - modulus, start) + shift),
    ]


def _fold(ufunc: np.ufunc, cells: Coordinates, index: Any, tiles: Any) -> None:
    if isinstance(index, slice):
        ufunc(cells[index], tiles, out=cells[index])
    else:
        ufunc.at(cells, index, tiles)


def _correspond(steps: list[Step], model: Step, dim: int) -> tuple[dict[Step, int], dict[int, int]]:
    """The dim of each step and the axis of each buffer that run along one dim of `model`.

    Any choice is legal, and a consistent one gives tiles their locality.
    """
    dims, axes = {model: dim}, dict[int, int]()
    distinct = list(dict.fromkeys([model, *steps]))
    known = 0
    while known < (known := len(dims) + len(axes)):
        for step in distinct:
            for reference in step.references:
                for k, subscript in enumerate(reference.subscripts):
                    if subscript.sliding and dims.get(step) == subscript.dim:
                        axes.setdefault(reference.slot, k)
                    elif subscript.sliding and axes.get(reference.slot) == k:
                        dims.setdefault(step, subscript.dim)
    return dims, axes
