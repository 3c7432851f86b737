"""The tables of kernel calls that `hp_run` works through (see `driver.h`)."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Axis, Box, Coordinates
from hpfpy_runtime.describe.references import Cover
from hpfpy_runtime.plan.tiling import Numbering

HEADER = 3


class Call(NamedTuple):
    """The positions `cover` of a kernel, whose arguments start at slot `arguments`.

    Positions outside `counted` are also run by another rank, so their results go to `discard`.
    `tiles` has, for each tiled axis, the dim along it (-1 if none) and the tile of each position.
    """

    kernel: int
    arguments: int
    cover: Cover
    counted: Box | None = None
    discard: int = 0
    tiles: Sequence[tuple[int, Numbering]] = ()


class Table(NamedTuple):
    rows: bytes
    length: int
    width: int

    def boxes(self) -> list[tuple[range, ...]]:
        """The box of each row, if all its kernels have the same number of dims."""
        rows = struct.iter_unpack(f"{self.width}q", self.rows)
        return [tuple(map(range, row[HEADER::2], row[HEADER + 1 :: 2])) for row in rows]


def build(calls: Sequence[Call]) -> Table:
    """A row for each block of each call: in order of tile, and of `calls` within a tile."""
    width = HEADER + 2 * max([len(call.cover) for call in calls], default=0)
    if all(_is_plain(call) for call in calls):
        words: list[int] = []
        for call in calls:
            for box in itertools.product(*call.cover):
                words += (call.kernel, call.arguments, 0)
                for axis in box:
                    words += (axis[0], axis[-1] + 1)
                words += [0] * (width - HEADER - 2 * len(box))
        return Table(struct.pack(f"{len(words)}q", *words), len(words) // width, width)
    parts = [_rows(call, width) for call in calls]
    rows, tiles = (np.concatenate(part) for part in zip(*parts, strict=True))
    if tiles.shape[1]:
        rows = rows[np.lexsort(tiles.T[::-1])]
    return Table(rows.tobytes(), len(rows), width)


def _is_plain(call: Call) -> bool:
    if call.tiles or not all([isinstance(axis, range) for pieces in call.cover for axis in pieces]):
        return False
    return not call.discard or (
        call.counted is not None
        and all(boxes.contains(call.counted, box) for box in itertools.product(*call.cover))
    )


def _rows(call: Call, width: int) -> tuple[Coordinates, Coordinates]:
    segments = [
        _segments(
            pieces,
            call.counted[d] if call.discard and call.counted else None,
            [numbering for dim, numbering in call.tiles if dim == d],
        )
        for d, pieces in enumerate(call.cover)
    ]
    shape = [len(starts) for starts, _, _ in segments]
    count = int(np.prod(shape))
    rows = np.zeros((count, width), np.int64)
    rows[:, :2] = call.kernel, call.arguments
    counted = np.full(count, call.counted is not None)
    for d, ((starts, stops, inside), pick) in enumerate(zip(segments, np.indices(shape), strict=True)):
        rows[:, HEADER + 2 * d] = starts[pick.ravel()]
        rows[:, HEADER + 2 * d + 1] = stops[pick.ravel()]
        counted &= inside[pick.ravel()]
    rows[:, 2] = np.where(counted, 0, call.discard)
    tiles = np.empty((count, len(call.tiles)), np.int64)
    for axis, (d, numbering) in enumerate(call.tiles):
        tiles[:, axis] = numbering.tiles[0] if d < 0 else numbering.at(rows[:, HEADER + 2 * d])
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
    edges = np.unique(np.concatenate(cuts))
    wanted = _within(edges[:-1], starts, stops)
    low, high = edges[:-1][wanted], edges[1:][wanted]
    return low, high, np.ones(len(low), bool) if counted is None else _within(low, *boxes.runs(counted))


def _runs(pieces: Sequence[Axis]) -> tuple[Coordinates, Coordinates]:
    starts, stops = zip(*map(boxes.runs, pieces), strict=True)
    return np.concatenate(starts), np.concatenate(stops)


def _within(points: Coordinates, starts: Coordinates, stops: Coordinates) -> Coordinates:
    return np.asarray(starts.searchsorted(points, "right") > stops.searchsorted(points, "right"))
