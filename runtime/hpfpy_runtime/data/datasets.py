"""Slices of h5py's datasets and Zarr's arrays, streamed to and from their owners a few chunks at a time."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes, parts, staging
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import select
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.job import agreement, world


def is_dataset(value: object) -> bool:
    """Imports neither package."""
    kinds = (("h5py", "Dataset"), ("zarr", "Array"))
    return any(type(value) is getattr(sys.modules.get(module), name, None) for module, name in kinds)


def window(dataset: Any, key: Any) -> Window | None:
    """`dataset[key]`, not yet read. None unless those are numbers, chosen by integers and rising slices."""
    if not is_dataset(dataset) or dataset.shape is None or dataset.dtype.kind not in "biufc":
        return None
    try:
        axes, arrange = select(key, dataset.shape)
    except (IndexError, TypeError, ValueError):
        return None  # The library knows more kinds of index, and has its own errors.
    if any(step is None or step == slice(None, None, -1) for step in arrange):
        return None
    picks = list(arrange)
    if ... in picks:
        picks[picks.index(...) : picks.index(...) + 1] = [slice(None)] * (len(axes) - len(picks) + 1)
    chosen = [axis[0] if pick == 0 else axis for axis, pick in itertools.zip_longest(axes, picks)]
    dtype = np.dtype(dataset.dtype.str).newbyteorder("=")  # Without h5py's metadata.
    return Window(dataset, tuple(chosen), dataset.chunks or (1,) * len(axes), dtype)


@dataclass(frozen=True, eq=False)
class Window:
    """The `chosen` coordinates along each axis of a dataset. An integer drops its axis.

    A pickled copy lacks the dataset, and serves the ranks that do not touch it.
    """

    dataset: Any
    chosen: tuple[int | range, ...]
    chunks: tuple[int, ...]
    dtype: np.dtype[Any]

    def __reduce__(self) -> tuple[Any, ...]:
        return Window, (None, self.chosen, self.chunks, self.dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(len(axis) for axis in self.chosen if isinstance(axis, range))

    def read(self, dist: str | None = None, readers: int = 1) -> Buffer:
        """The elements, spread over the ranks. Collective; the first `readers` ranks have the dataset."""
        ranks = world.current()
        where = parts.layout_for(dist, self.shape, ranks.size)
        with agreement.shared_errors(ranks):
            buffer = parts.owned_buffer(where, self.dtype, ranks.rank)
        if ranks.comm is None:
            return buffer
        if readers < ranks.size or not self._suits(where):
            tiles = list(self._tiles(boxes.whole(self.shape), self.dtype))
            staging.fill(ranks, buffer, staging.turns(tiles, readers), self._get)
            return buffer
        with agreement.shared_errors(ranks):
            for tile in self._tiles(where.owned(ranks.rank), self.dtype):
                parts.store(buffer, tile, self._get(tile))
        return buffer

    def write(self, buffer: Buffer) -> None:
        """Store a buffer of this shape, with no work queued on it. Collective; rank 0 has the dataset."""
        ranks = world.current()
        if ranks.comm is not None:
            tiles = list(self._tiles(boxes.whole(self.shape), buffer.dtype))
            staging.drain(ranks, buffer, staging.turns(tiles, 1), self._set)

    def _suits(self, where: Layout) -> bool:
        """Whether ranks can read their own parts, with few chunks read twice."""
        return all(
            k == 0 and not axis.deal.cyclic and axis.deal.block >= self.chunks[0]
            for k, axis in where.mapping.split
        )

    def _tiles(self, within: Box, dtype: np.dtype[Any]) -> Iterator[Box]:
        """Cut a box without gaps along the edges of chunks. A tile has one, or as many as suit memory."""
        if not boxes.volume(within):
            return
        room = staging.box_bytes(math.prod(self.shape) * dtype.itemsize, world.current()) // dtype.itemsize
        axes = [(a, chunk) for a, chunk in zip(self.chosen, self.chunks, strict=True) if isinstance(a, range)]
        room //= math.prod(min(-(-chunk // axis.step), len(axis)) for axis, chunk in axes)
        cuts = []
        for (axis, chunk), part in reversed(list(zip(axes, boxes.hull([within]), strict=True))):
            chunk = max(chunk, axis.step)
            count = min(max(room, 1), axis[-1] // chunk + 1)
            cuts.append(_cut(axis, part, count * chunk))
            room //= min(count, axis[part[-1]] // chunk - axis[part[0]] // chunk + 1)
        yield from itertools.product(*reversed(cuts))

    def _subscript(self, box: Box) -> tuple[Any, ...]:
        spans = iter(boxes.hull([box]))
        return tuple(_slice(axis, next(spans)) if isinstance(axis, range) else axis for axis in self.chosen)

    def _get(self, box: Box) -> Any:
        return self.dataset[self._subscript(box)]

    def _set(self, box: Box, values: NDArray[Any]) -> None:
        self.dataset[self._subscript(box)] = values


def _cut(axis: range, part: range, length: int) -> list[range]:
    """The positions `part` of `axis`, cut wherever the coordinate passes a multiple of `length`."""
    edges = range((axis[part[0]] // length + 1) * length, axis[part[-1]] + 1, length)
    starts = [part.start, *(len(range(axis.start, edge, axis.step)) for edge in edges), part.stop]
    return [range(start, stop) for start, stop in itertools.pairwise(starts)]


def _slice(axis: range, part: range) -> slice:
    return slice(axis[part[0]], axis[part[-1]] + 1, axis.step)
