"""How generated code describes subscripts that are not affine: by a solved formula, or by an inspector.

To whatever does not know better, both are subscripts that may name any element.
"""

from __future__ import annotations

import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Axis, Coordinates
from hpfpy_runtime.describe.footprint import Anywhere

MAX_RUNS = 4
"""Up to this many stretches of elements travel as slices, and more as a list."""

IMBALANCE = 1.15
"""Rows are split by their work if equal blocks would give a rank more than this times its share."""


class Found(Anywhere):
    """The elements that the region's inspector marks in its `probe`-th array. For a store, exactly those.

    If it is `through` an index array, whose values are checked against `extent`, they serve for nothing but
    such subscripts.
    """

    def __init__(self, probe: int, through: str = "", extent: int = 0) -> None:
        self.probe, self.through, self.extent = probe, through, extent


class Inspector(NamedTuple):
    """Kernels that evaluate a region's subscripts and nothing else.

    Each takes an array of bytes for each probe, then the region's own arguments. Kernel k sets the bytes
    of the probes whose `levels` entry is k + 1, and reads through subscripts of lower levels only.
    The outcome depends on the buffers named in `sources` and the sizes and scalars numbered in `values`.
    """

    kernels: Sequence[Any]
    levels: Sequence[int]
    sources: Sequence[str]
    values: Sequence[int]


class Solved(Anywhere):
    """`subscript(i, j, ...)` over a nest of `loops`, where a negative value counts from the end.

    Each loop is its dim, or None, and its bounds as a function of the outer indices. These functions also
    take arrays. If `unit`, the subscript grows by 1 with the innermost index. `touching(lo, hi)` gives the
    bounds of the outermost iterations that may name an element from `lo` to `hi - 1`, in Python ints.
    """

    bisect_left = staticmethod(bisect.bisect_left)

    def __init__(
        self,
        loops: Sequence[tuple[int | None, Callable[..., tuple[Any, Any]]]],
        subscript: Callable[..., Any],
        touching: Callable[[int, int], tuple[int, int]],
        unit: bool = False,
    ) -> None:
        self.loops, self.subscript, self.touching, self.unit = loops, subscript, touching, unit

    def elements(self, cover: Sequence[Sequence[Axis]], within: range, extent: int) -> list[Axis]:
        """The elements `within` an axis of `extent` that the positions in `cover` name, exactly."""
        starts, stops = [], []
        for wrap in (0, extent):
            if (runs := self._runs(cover, within.start - wrap, within.stop - wrap)) is not None:
                starts.append(runs[0] + wrap)
                stops.append(runs[1] + wrap)
        return _united(np.concatenate(starts), np.concatenate(stops)) if starts else []

    def _runs(
        self, cover: Sequence[Sequence[Axis]], low: int, high: int
    ) -> tuple[Coordinates, Coordinates] | None:
        """Stretches, perhaps empty or overlapping, of the values from `low` to `high - 1`."""
        indices: list[Coordinates] = []
        for level, (dim, bounds) in enumerate(self.loops):
            start, stop = bounds(*indices) if level else self.touching(low, high)
            if not level and start >= stop:
                return None
            rows = np.zeros(len(indices[0]) if level else 1, np.int64)
            start, stop = rows + start, rows + stop
            pieces = () if dim is None else cover[dim]
            if pieces:
                start, stop = np.maximum(start, pieces[0][0]), np.minimum(stop, pieces[-1][-1] + 1)
            gaps = len(pieces) > 1 or any(not isinstance(piece, range) for piece in pieces)
            if self.unit and not gaps and level == len(self.loops) - 1:
                origin = self.subscript(*indices, 0)
                return np.maximum(origin + start, low), np.minimum(origin + stop, high)
            counts = np.maximum(stop - start, 0)
            indices = [*(np.repeat(outer, counts) for outer in indices), _spelled_out(start, counts)]
            if gaps:
                kept = np.isin(indices[-1], np.concatenate([boxes.coordinates(piece) for piece in pieces]))
                indices = [index[kept] for index in indices]
        values = self.subscript(*indices)
        return np.maximum(values, low), np.minimum(values + 1, high)


def even_cuts(weights: Coordinates, width: int, size: int) -> tuple[int, ...] | None:
    """Where to cut rows so that `size` ranks have equal work; None if equal blocks are nearly as good.

    `weights` are the inner iterations in each chunk of `width` rows. A row itself counts as one.
    """
    done = np.append(0, np.cumsum(weights + width))
    rows, fractions = width * np.arange(len(done)), np.arange(size + 1) / size
    if np.diff(np.interp(fractions * rows[-1], rows, done)).max() * size <= IMBALANCE * done[-1]:
        return None
    return tuple(np.interp(fractions[1:-1] * done[-1], done, rows).round().astype(int).tolist())


def _spelled_out(starts: Coordinates, counts: Coordinates) -> Coordinates:
    """The members of the ranges that have these starts and lengths, one range after another."""
    return np.asarray(np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum()))


def _united(starts: Coordinates, stops: Coordinates) -> list[Axis]:
    order = np.flatnonzero(starts < stops)
    if not len(order):
        return []
    order = order[np.argsort(starts[order], kind="stable")]
    starts, stops = starts[order], np.maximum.accumulate(stops[order])
    breaks = np.flatnonzero(starts[1:] > stops[:-1])
    starts, stops = starts[np.append(0, breaks + 1)], stops[np.append(breaks, -1)]
    if len(starts) > MAX_RUNS:
        return [_spelled_out(starts, stops - starts)]
    return list(map(range, starts.tolist(), stops.tolist()))
