"""Coordinates to ranks: array or loop index -> template position -> place on the processor grid.

Everything is a formula in the rank, so the cost of a question does not grow with the number of ranks.
"""

from __future__ import annotations

import itertools
import math
from bisect import bisect_right
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Axis, Box

FAR = 1 << 62
"""Beyond every coordinate."""

FEW_PLACES = 8
"""So many are sooner tried one by one than searched for."""


def solve(scale: int, offset: int, low: int, high: int) -> range:
    """The integers x with `low <= scale * x + offset < high`."""
    if scale > 0:
        return range(-((offset - low) // scale), -((offset - high) // scale))
    if scale < 0:
        return range((offset - high) // -scale + 1, (offset - low) // -scale + 1)
    return range(-FAR, FAR) if low <= offset < high else boxes.NOTHING


class GridAxis(NamedTuple):
    """One axis of a processor grid: `length` places, whose ranks are `stride` apart."""

    stride: int
    length: int

    def place(self, rank: int) -> int:
        return rank // self.stride % self.length


def ranks_at(places: Iterable[tuple[GridAxis, Collection[int]]], size: int) -> Iterator[int]:
    """The ranks at one of the given places along each of some axes, which may be of different grids."""
    spans = [range(size)]
    for (stride, length), wanted in sorted(places, key=lambda entry: entry[0], reverse=True):
        if len(wanted) < length:
            period = stride * length
            cut = (
                boxes.clip(span, range(first + place * stride, first + (place + 1) * stride))
                for span in spans
                for first in range(span.start - span.start % period, span.stop, period)
                for place in wanted
            )
            spans = list(filter(None, cut))
    return itertools.chain(*spans)


class Deal(NamedTuple):
    """How the `extent` positions of a template axis are dealt to the places of a grid axis.

    Blocks are `block` long, or else begin at `cuts` (after the first, which begins at 0). Unless the
    deal is cyclic, positions outside the template go to the first or the last place.
    """

    grid: GridAxis
    extent: int
    block: int
    cyclic: bool = False
    cuts: tuple[int, ...] = ()

    def place(self, position: int) -> int:
        if self.cuts:
            return bisect_right(self.cuts, position)
        if self.cyclic:
            return position // self.block % self.grid.length
        return min(max(position // self.block, 0), self.grid.length - 1)

    def start(self, place: int) -> int:
        """The first position of a place, if the deal is not cyclic."""
        if 0 < place < self.grid.length:
            return self.cuts[place - 1] if self.cuts else place * self.block
        return FAR if place else -FAR


class AxisMap(NamedTuple):
    """Coordinate x lies at template position `(scale * x + offset) // divisor`; `scale` is not 0."""

    deal: Deal
    scale: int = 1
    offset: int = 0
    divisor: int = 1

    def position(self, x: int) -> int:
        return (self.scale * x + self.offset) // self.divisor

    def through(self, scale: int, offset: int) -> AxisMap:
        """The map that puts i where this one puts `scale * i + offset`."""
        return self._reduced(self.scale * scale, self.scale * offset + self.offset, self.divisor)

    def onto(self, scale: int, offset: int) -> AxisMap:
        """The map that puts `scale * i + offset` where this one puts i."""
        sign = 1 if scale > 0 else -1
        return self._reduced(
            sign * self.scale, sign * (self.offset * scale - self.scale * offset), self.divisor * abs(scale)
        )

    def _reduced(self, scale: int, offset: int, divisor: int) -> AxisMap:
        factor = math.gcd(scale, divisor)
        return AxisMap(self.deal, scale // factor, offset // factor, divisor // factor)

    def held(self, place: int, within: Axis) -> Axis:
        """The coordinates of `within` that go to `place`."""
        deal = self.deal
        if deal.cyclic:
            return boxes.common(self._dealt(place, boxes.bounds(within)), within)
        low, high = deal.start(place) * self.divisor, deal.start(place + 1) * self.divisor
        return boxes.common(solve(self.scale, self.offset, low, high), within)

    def _dealt(self, place: int, within: range) -> Axis:
        block, period = self.deal.block, self.deal.block * self.deal.grid.length
        if self.scale == self.divisor == 1 and period <= len(within):
            first = place * block - self.offset
            starts = np.arange(first + (within.start - first) // period * period, within.stop, period)
            return np.add.outer(starts, np.arange(block)).ravel()
        x = boxes.coordinates(within)
        return np.extract((self.scale * x + self.offset) // self.divisor % period // block == place, x)

    def places(self, axis: Axis) -> Sequence[int]:
        """The places, ascending, between which a non-empty axis is shared. Some may get nothing."""
        deal = self.deal
        low, high = sorted((self.position(int(axis[0])), self.position(int(axis[-1]))))
        if not deal.cyclic:
            between = range(deal.place(low), deal.place(high) + 1)
            if isinstance(axis, range) or len(between) <= FEW_PLACES or self.scale < 0:
                return between
            starts = np.array(deal.cuts or np.arange(1, deal.grid.length) * deal.block)[
                between.start : between[-1]
            ]
            ends = axis.searchsorted(-((self.offset - starts * self.divisor) // self.scale))
            return list(map(int, np.flatnonzero(np.diff(ends, prepend=0, append=len(axis))) + between.start))
        if not isinstance(axis, range):
            positions = (self.scale * axis + self.offset) // self.divisor
            return list(map(int, np.unique(positions // deal.block % deal.grid.length)))
        blocks = range(low // deal.block, high // deal.block + 1)[: deal.grid.length]
        return sorted(block % deal.grid.length for block in blocks)


class Mapping(NamedTuple):
    """Which ranks hold each point of an index space.

    Each grid axis longer than 1 appears once: an index is dealt along it, or everything sits at one
    `fixed` place of it, or everything is `replicated` along it.
    """

    axes: tuple[AxisMap | None, ...]
    fixed: tuple[tuple[GridAxis, int], ...] = ()
    replicated: tuple[GridAxis, ...] = ()

    @property
    def split(self) -> list[tuple[int, AxisMap]]:
        """The indices that are dealt, each with its map."""
        return [(k, axis) for k, axis in enumerate(self.axes) if axis is not None]

    @property
    def grid(self) -> frozenset[GridAxis]:
        dealt = [axis.deal.grid for _, axis in self.split]
        return frozenset([*dealt, *(grid for grid, _ in self.fixed), *self.replicated])

    def share(self, rank: int, within: Box) -> Box | None:
        """The part of `within` that `rank` holds, or None if there is none."""
        for grid, place in self.fixed:
            if grid.place(rank) != place:
                return None
        box = tuple(
            [
                extent if axis is None else axis.held(axis.deal.grid.place(rank), extent)
                for axis, extent in zip(self.axes, within, strict=True)
            ]
        )
        return box if all(map(len, box)) else None

    def replica(self, rank: int) -> int:
        """Which of the complete copies `rank` has a part in: 0 for the primary one."""
        return sum(grid.stride * grid.place(rank) for grid in self.replicated)

    def holders(self, box: Box, replica: int | None = None) -> list[int]:
        """The ranks, ascending, of one replica or of all, that may hold part of a non-empty box."""
        terms = [[axis.deal.grid.stride * place for place in axis.places(box[k])] for k, axis in self.split]
        terms += [[grid.stride * place] for grid, place in self.fixed]
        if replica is None:
            terms += [[grid.stride * place for place in range(grid.length)] for grid in self.replicated]
        return sorted(sum(term, replica or 0) for term in itertools.product(*terms))
