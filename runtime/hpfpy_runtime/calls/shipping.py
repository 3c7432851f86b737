"""Moving an array between the controller and the ranks that own its parts. All is collective."""

from __future__ import annotations

import time
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime import engine
from hpfpy_runtime.calls.controller import shared
from hpfpy_runtime.data import boxes, parts, trace
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import Selection
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.job import world as worlds

BROADCAST_BYTES = 64 << 10
"""Up to this size every rank gets all of an array, which spares a gather if it turns out to need that."""

ROWS_PER_RANK = 8

held: list[NDArray[Any]] = []
"""The controller's array, for the length of an order. The other ranks have none."""


def scatter(number: Hashable, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
    """Make the controller's array the shared buffer `number`."""
    world, start = worlds.current(), time.perf_counter()
    values = held[0] if world.rank == 0 else None
    if np.prod(shape, dtype=int) * dtype.itemsize <= (0 if world.force_parallel else BROADCAST_BYTES):
        copy = np.empty(shape, dtype) if values is None else np.array(values, order="C")
        world.comm.Bcast(_bytes(copy))
        shared[number] = Buffer.wrap(copy)
        count("scatter", start, [copy.nbytes] * (world.size - 1) if world.rank == 0 else [])
        return
    where = _layout(shape, world.size)
    buffer = shared[number] = parts.owned_buffer(where, dtype, world.rank)
    sent = []
    for rank, piece in _pieces(where, world, every_holder=True):
        if values is None:
            part = np.empty(boxes.shape_of(piece), dtype)
            world.comm.Recv(_bytes(part), 0)
        else:
            part = np.array(values[parts.index(piece)], order="C", copy=None)
        if rank == world.rank:
            parts.store(buffer, piece, part)
        else:
            world.comm.Send(_bytes(part), rank)
            sent.append(part.nbytes)
    count("scatter", start, sent)


def _layout(shape: tuple[int, ...], size: int) -> Layout:
    """Blocks along the first axis that is long enough to share."""
    axes = range(len(shape))
    split = next(
        (k for k in axes if shape[k] >= ROWS_PER_RANK * size), max(axes, key=shape.__getitem__, default=0)
    )
    return parts.layout_for(", ".join("BLOCK" if k == split else "*" for k in axes), shape, size)


def gather(number: Hashable, axes: tuple[range, ...]) -> None:
    """Bring the elements that `axes` select into the controller's array."""
    engine.flush()
    world, buffer, start = worlds.current(), shared[number], time.perf_counter()
    key: Any = (*(slice(axis.start, axis.stop, axis.step) for axis in axes), ...)
    values = held[0][key] if world.rank == 0 else None
    if not buffer.defined or not all(axes):
        return
    home = buffer.state.facts.home
    if home is None:
        if values is not None:
            hull = tuple(range(axis[0], axis[-1] + 1) for axis in axes)
            values[...] = buffer.view(hull)[(*(slice(None, None, axis.step) for axis in axes), ...)]
        return
    selection, sent = Selection(axes, ()), []
    for rank, piece in _pieces(selection.layout_within(home), world, every_holder=False):
        if rank == world.rank:
            part = np.array(buffer.view(selection.source_of(piece)), order="C", copy=None)
        else:
            part = np.empty(boxes.shape_of(piece), buffer.dtype)
            world.comm.Recv(_bytes(part), rank)
        if values is None:
            world.comm.Send(_bytes(part), 0)
            sent.append(part.nbytes)
        else:
            values[parts.index(piece)] = part
    count("gather", start, sent)


def _pieces(where: Layout, world: worlds.World, every_holder: bool) -> Iterator[tuple[int, Box]]:
    """Those that this rank deals with, small enough that their copies add little to its memory."""
    for rank in range(world.size) if world.rank == 0 else (world.rank,):
        if every_holder or where.is_primary(rank):
            yield from ((rank, piece) for piece in parts.pieces(where.owned(rank)))


def _bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return array.reshape(-1).view(np.uint8)


def count(kind: str, start: float, sent: list[int]) -> None:
    """Add messages of these lengths to `stats` and the profile."""
    world = worlds.current()
    world.counts.messages += len(sent)
    world.counts.bytes += sum(sent)
    if trace.recordings:
        traffic = trace.Traffic({world.rank: trace.Load(len(sent), sum(sent), 0, 0)})
        trace.emit(trace.Transfer(kind, traffic, start=start, wait=time.perf_counter() - start))
