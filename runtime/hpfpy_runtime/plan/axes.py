"""A chain seen along one axis: which coordinates of its buffers each position of each step touches."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data.boxes import Axis, Coordinates
from hpfpy_runtime.describe.references import NARROW, Cover, Reference, Subscript
from hpfpy_runtime.place.step import Step

MAX_CELLS = 1 << 16
"""Longer axes are numbered in cells of several coordinates."""


class Numbering(NamedTuple):
    """A number for each position along one dim, as stretches that begin at ascending `starts`."""

    starts: Coordinates
    numbers: Coordinates

    def at(self, positions: Coordinates) -> Coordinates:
        return self.numbers[self.starts.searchsorted(positions, "right") - 1]


class Cells(NamedTuple):
    """The positions of a step along `dim`, in cells that begin at `starts`. With a dim of -1, it is one cell.

    `coordinates` say where each cell lies among the positions of the largest step, and `fractions` how far
    that is through the rank's part of them. Each of `accesses` is a slot, whether it is written, a subscript
    of its cells, and whether all cells of positions share that subscript or each has one entry of it.
    """

    dim: int
    starts: Coordinates
    coordinates: NDArray[np.float64]
    fractions: NDArray[np.float64]
    accesses: list[tuple[int, bool, Any, bool]]

    def numbered(self, numbers: Coordinates) -> tuple[int, Numbering]:
        changes = np.append(0, np.flatnonzero(numbers[1:] != numbers[:-1]) + 1)
        return self.dim, Numbering(self.starts[changes], numbers[changes])


class ChainAxis:
    """The axis that `dim` of the step `model` runs along. `lengths` counts the cells of each buffer."""

    def __init__(self, work: Sequence[tuple[Step, Cover]], model: Step, cover: Cover, dim: int) -> None:
        self.extent = len(model.space[dim])
        own = max(cover[dim], key=len)
        self.first, self.count = own[0] - model.space[dim].start, len(own)
        self.dims, self.axes = _correspond([step for step, _ in work], model, dim)
        lengths = {
            r.slot: r.shape[self.axes[r.slot]] if r.slot in self.axes else 1
            for step, _ in work
            for r in step.references
        }
        longest = max(*lengths.values(), *(len(step.space[d]) for step, d in self.dims.items()))
        self.shift = ((longest - 1) // MAX_CELLS).bit_length()
        self.lengths = {slot: ((length - 1) >> self.shift) + 1 for slot, length in lengths.items()}
        known: dict[object, Cells] = {}
        self.cells: list[Cells] = []
        for step, positions in work:
            key = step, *map(tuple, positions)
            if key not in known:
                known[key] = self._cells(step, positions)
            self.cells.append(known[key])

    def _cells(self, step: Step, cover: Cover) -> Cells:
        dim = self.dims.get(step, -1)
        if dim < 0:
            starts = stops = np.zeros(1, np.int64)
            written = (r for r in step.references if r.writes and r.slot in self.axes)
            coordinates = np.array([next((float(r.extent[self.axes[r.slot]].start) for r in written), 0.0)])
        else:
            starts, stops = self._bounds(cover[dim])
            # A step over a coarser or a finer grid is stretched to fit.
            ratio = self.extent / len(step.space[dim])
            coordinates = (starts - step.space[dim].start) * (1.0 if 2 / 3 < ratio < 3 / 2 else ratio)
        distinct = {
            (r.slot, r.subscripts[self.axes[r.slot]] if r.slot in self.axes else None, r.writes): r
            for r in step.references
        }
        accesses = [
            (r.slot, r.writes, index, shared)
            for r in distinct.values()
            for index, shared in self._indices(r, cover, dim, starts, stops)
        ]
        fractions = (coordinates - self.first).clip(0, self.count - 1) / self.count
        return Cells(dim, starts, coordinates, fractions, accesses)

    def _bounds(self, pieces: Sequence[Axis]) -> tuple[Coordinates, Coordinates]:
        length = 1 << self.shift
        starts = [np.arange(piece[0], piece[-1] + 1, length) for piece in pieces]
        stops = [
            np.minimum(first + length, piece[-1] + 1) for first, piece in zip(starts, pieces, strict=True)
        ]
        return np.concatenate(starts), np.concatenate(stops)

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


def fold(ufunc: np.ufunc, cells: NDArray[Any], index: Any, numbers: Any) -> None:
    if isinstance(index, slice):
        ufunc(cells[index], numbers, out=cells[index])
    else:
        ufunc.at(cells, index, numbers)


def _correspond(steps: list[Step], model: Step, dim: int) -> tuple[dict[Step, int], dict[int, int]]:
    """The dim of each step and the axis of each buffer that run along one dim of `model`.

    Any choice is legal, and a consistent one gives tiles their locality.
    """
    dims, axes = {model: dim}, dict[int, int]()
    distinct = list(dict.fromkeys([model, *steps]))
    while _spread(distinct, dims, axes):
        pass
    return dims, axes


def _spread(steps: list[Step], dims: dict[Step, int], axes: dict[int, int]) -> bool:
    """Follow each reference from a known dim to its axis, or back. True if anything was added."""
    known = len(dims) + len(axes)
    for step in steps:
        for reference in step.references:
            for k, subscript in enumerate(reference.subscripts):
                if subscript.sliding and dims.get(step) == subscript.dim:
                    axes.setdefault(reference.slot, k)
                elif subscript.sliding and axes.get(reference.slot) == k:
                    dims.setdefault(step, subscript.dim)
    return len(dims) + len(axes) > known
