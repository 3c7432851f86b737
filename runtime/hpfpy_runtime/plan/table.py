"""From sets of positions to the tables of kernel calls that a `Run` makes."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Axis, Box, Coordinates
from hpfpy_runtime.describe.references import Cover
from hpfpy_runtime.plan.axes import Numbering
from hpfpy_runtime.program.operations import BOX, CALLEE, DISCARDED, Callee, Fill, Fold, Run, Tasks


class Call(NamedTuple):
    """The positions `cover` of the callee with this number.

    If it `discards`, positions outside `counted` are also run by another rank, and their results are dropped.
    `tiles` has, for each tiled axis, the dim along it (-1 if none) and the tile of each position.
    """

    callee: int
    cover: Cover
    counted: Box | None = None
    discards: bool = False
    tiles: Sequence[tuple[int, Numbering]] = ()


def in_order(callees: Sequence[Callee], calls: Sequence[Call]) -> Run:
    return Run(tuple(callees), _table(calls, _width(callees)))


def sweep(kernel: Fill | Fold, slots: tuple[int, ...], box: Box) -> Run:
    return in_order([Callee(kernel, slots, len(box))], [Call(0, [(axis,) for axis in box])])


def side_by_side(callees: Sequence[Callee], tasks: Sequence[Sequence[Call]], threads: int) -> Run:
    """Independent tasks. Neighbours go to one thread."""
    tables = [_table(calls, _width(callees)) for calls in tasks]
    homes = [task * min(threads, len(tasks)) // len(tasks) for task in range(len(tasks))]
    starts = [0, *itertools.accumulate(map(len, tables))]
    return Run(tuple(callees), np.concatenate(tables), Tasks(starts, homes))


def by_tiles(callees: Sequence[Callee], calls: Sequence[Call]) -> tuple[Coordinates, Coordinates]:
    """A table in order of tile, and of `calls` within a tile; and each row's tile on the first axis."""
    parts = [_rows(call, _width(callees)) for call in calls]
    rows, tiles = (np.concatenate(part) for part in zip(*parts, strict=True))
    order = np.lexsort(tiles.T[::-1])
    return rows[order], tiles[order, 0]


def _width(callees: Sequence[Callee]) -> int:
    return BOX + 2 * max([callee.dims for callee in callees])


def _table(calls: Sequence[Call], width: int) -> Coordinates:
    if not all(_is_plain(call) for call in calls):
        return np.concatenate([_rows(call, width)[0] for call in calls])
    words: list[int] = []
    for call in calls:
        for box in itertools.product(*call.cover):
            words += (call.callee, False)
            for axis in box:
                words += (axis[0], axis[-1] + 1)
            words += [0] * (width - BOX - 2 * len(box))
    return np.array(words, np.int64).reshape(-1, width)


def _is_plain(call: Call) -> bool:
    if not all([isinstance(axis, range) for pieces in call.cover for axis in pieces]):
        return False
    return not call.discards or (
        call.counted is not None
        and all(boxes.contains(call.counted, box) for box in itertools.product(*call.cover))
    )


def _rows(call: Call, width: int) -> tuple[Coordinates, Coordinates]:
    segments = [
        _segments(
            pieces,
            call.counted[d] if call.discards and call.counted else None,
            [numbering for dim, numbering in call.tiles if dim == d],
        )
        for d, pieces in enumerate(call.cover)
    ]
    shape = [len(starts) for starts, _, _ in segments]
    count = int(np.prod(shape))
    rows = np.zeros((count, width), np.int64)
    rows[:, CALLEE] = call.callee
    counted = np.full(count, call.counted is not None)
    for d, ((starts, stops, inside), pick) in enumerate(zip(segments, np.indices(shape), strict=True)):
        rows[:, BOX + 2 * d] = starts[pick.ravel()]
        rows[:, BOX + 2 * d + 1] = stops[pick.ravel()]
        counted &= inside[pick.ravel()]
    rows[:, DISCARDED] = ~counted & call.discards
    tiles = np.empty((count, len(call.tiles)), np.int64)
    for axis, (d, numbering) in enumerate(call.tiles):
        tiles[:, axis] = numbering.numbers[0] if d < 0 else numbering.at(rows[:, BOX + 2 * d])
    return rows, tiles


def _segments(
    pieces: Sequence[Axis], counted: Axis | None, numberings: list[Numbering]
) -> tuple[Coordinates, Coordinates, Coordinates]:
    """Starts and stops of stretches that are each in one tile, and wholly in or out of `counted`."""
    starts, stops = _runs(pieces)
    cuts = [starts, stops]
    if counted is not None:
        cuts += boxes.runs(counted)
    cuts += [numbering.starts for numbering in numberings]
    edges = boxes.distinct(np.concatenate(cuts))
    wanted = _within(edges[:-1], starts, stops)
    low, high = edges[:-1][wanted], edges[1:][wanted]
    return low, high, np.ones(len(low), bool) if counted is None else _within(low, *boxes.runs(counted))


def _runs(pieces: Sequence[Axis]) -> tuple[Coordinates, Coordinates]:
    starts, stops = zip(*map(boxes.runs, pieces), strict=True)
    return np.concatenate(starts), np.concatenate(stops)


def _within(points: Coordinates, starts: Coordinates, stops: Coordinates) -> Coordinates:
    return np.asarray(starts.searchsorted(points, "right") > stops.searchsorted(points, "right"))
