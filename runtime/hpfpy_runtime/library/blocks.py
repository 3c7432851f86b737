"""Arrays that a library fills without the engine: in blocks of rows, or whole on every rank."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes, parts, storage
from hpfpy_runtime.data.boxes import Block
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.job import world as worlds


def rows_of(buffer: Buffer, rank: int) -> Block:
    """What a rank owns under BLOCK on the first axis."""
    own = parts.layout_for(None, buffer.shape, worlds.current().size).owned(rank)
    return boxes.hull([own]) if boxes.volume(own) else (range(0), *boxes.whole(buffer.shape)[1:])


def own_rows(buffer: Buffer) -> NDArray[Any]:
    """This rank's block of rows of a buffer with no work queued on it, for reading. Collective."""
    world, before = worlds.current(), buffer.state.facts
    if buffer.replicated:
        return buffer.view(rows_of(buffer, world.rank))
    buffer.place(parts.layout_for(None, buffer.shape, world.size))
    rows = buffer.view(rows_of(buffer, world.rank))
    if before.pinned and before.layout is not None:
        rows = rows.copy()
        buffer.place(before.layout, pin=True)
    return rows


def new_rows(buffer: Buffer) -> NDArray[Any]:
    """Contiguous room for this rank's block of rows of an undefined buffer, which the caller must fill."""
    world = worlds.current()
    own = rows_of(buffer, world.rank)
    buffer.place(parts.layout_for(None, buffer.shape, world.size))
    buffer.replicated = False
    buffer.touch()
    if world.comm is None or not boxes.volume(own):
        return buffer.view(own)
    if not buffer.reserve([own]).view(own).flags.c_contiguous:
        buffer.storage = None
    return buffer.reserve([own]).view(own)


def new_whole(buffer: Buffer) -> storage.Storage:
    """Room for all of a buffer, which every rank must fill alike. Python can keep it with no copy."""
    if buffer.storage is None and buffer.folded is None and not buffer.state.facts.scratch:
        buffer.storage = storage.Storage(np.empty(buffer.shape, buffer.dtype))
    held = buffer.storage
    if held is None or not held.complete:
        held = buffer.reserve([boxes.whole(buffer.shape)], padded=True)
    buffer.replicated = True
    return held


def whole(buffer: Buffer) -> NDArray[Any]:
    """All of a buffer with no work queued on it. Collective."""
    held = buffer.storage
    if held is not None and held.complete and (buffer.replicated or worlds.current().size == 1):
        return held.array
    return buffer.view(boxes.whole(buffer.shape)) if worlds.current().size == 1 else buffer.replicate()


def fill(buffer: Buffer, values: Any) -> None:
    """Give a buffer the values that every rank has. It takes over a new array of its own form."""
    array = np.asarray(values)
    assert array.shape == buffer.shape, "the table of libraries gives another shape"
    if array.dtype == buffer.dtype and array.flags.c_contiguous and array.flags.owndata and array.size:
        buffer.storage = storage.Storage(array)
        buffer.replicate()
    else:
        buffer.replicate()[...] = array
    buffer.renew()
