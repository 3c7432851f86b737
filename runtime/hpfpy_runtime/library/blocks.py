"""Arrays that a library fills without the engine: in blocks of rows, or whole on rank 0 or on all."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes, layout, parts, staging, storage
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


def _on_first_rank(buffer: Buffer) -> layout.Layout:
    size = worlds.current().size
    lengths = ", ".join(map(str, [buffer.shape[0]] + [0] * (size - 1)))
    return layout.parse(f"GEN_BLOCK({lengths})" + ", *" * (buffer.ndim - 1), buffer.shape, size)


def collect(buffer: Buffer) -> NDArray[Any] | None:
    """`whole`, for rank 0 alone. Collective."""
    world, got = worlds.current(), list[NDArray[Any]]()
    if world.size == 1 or world.comm is None or buffer.replicated or buffer.state.facts.volume < 2:
        return whole(buffer)
    staging.drain(world, buffer, [{0: boxes.whole(buffer.shape)}], lambda _, values: got.append(values))
    return got[0] if got else None


def deal(buffer: Buffer, values: Any) -> None:
    """Give an undefined buffer the values that rank 0 has. Collective."""
    world = worlds.current()
    if world.comm is None and (world.size == 1 or buffer.state.facts.volume < 2):
        buffer.replicate()
    elif world.size == 1 or buffer.state.facts.volume < 2:
        fill(buffer, values if world.size == 1 else world.comm.bcast(values))
    else:
        buffer.place(_on_first_rank(buffer))
        buffer.replicated = False
        buffer.touch()
        if world.rank == 0 and world.comm is not None:
            parts.store(buffer, boxes.whole(buffer.shape), values)
        buffer.place(parts.layout_for(None, buffer.shape, world.size))
