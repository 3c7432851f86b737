"""A rank's own part of a buffer: making room for it, and filling it piece by piece."""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hpfpy_runtime.data import boxes, folding, layout
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.job import world

PIECE = 1 << 17
"""How many elements are handled at a time, so that temporaries stay small beside a rank's share."""


def layout_for(dist: str | None, shape: tuple[int, ...], size: int) -> Layout:
    """The layout that `dist` names; None means BLOCK on the first axis."""
    return _by_rows(tuple(shape), size) if dist is None else layout.parse(dist, shape, size)


@lru_cache(maxsize=256)
def _by_rows(shape: tuple[int, ...], size: int) -> Layout:
    return layout.parse(", ".join("*" if axis else "BLOCK" for axis in range(len(shape))), shape, size)


def numeric(dtype: DTypeLike) -> np.dtype[Any]:
    """`dtype` in native byte order. TypeError unless it is a kind that can be distributed."""
    found = np.dtype(dtype)
    if found.kind not in "biufc":
        raise TypeError(f"a DistArray holds booleans or numbers, not {found}")
    return found.newbyteorder("=")


def owned_buffer(where: Layout, dtype: DTypeLike, rank: int, zeroed: bool = False) -> Buffer:
    """A buffer whose values are those that the owners are about to `store`. Not collective."""
    buffer = (Buffer.zeros if zeroed else Buffer)(where.shape, numeric(dtype))
    buffer.place(where)
    buffer.replicated = False
    buffer.touch()
    if buffer.state.is_fine and (how := folding.of(where)):
        buffer.keep_folded(how, buffer.twin(how))
    reserve(*own_part(buffer, where))
    return buffer


def own_part(buffer: Buffer, where: Layout) -> tuple[Buffer, Box]:
    """Where this rank's elements under a layout are kept, in their order: in the buffer, or in its twin."""
    rank = world.current().rank
    if buffer.folded is not None and buffer.folded[0].cyclic.mapping == where.mapping:
        return buffer.folded[1], buffer.folded[0].owned(rank)
    return buffer, where.owned(rank)


def own_view(buffer: Buffer, where: Layout) -> NDArray[Any]:
    """This rank's elements: a copy if they lie unevenly."""
    holder, box = own_part(buffer, where)
    return holder.view(box)


def own_pieces(where: Layout, rank: int) -> Iterator[Box]:
    """`pieces` of a rank's part, without ever listing all the coordinates of a cyclic axis."""
    if (how := folding.of(where)) is None:
        return pieces(where.owned(rank))
    return (how.unfold(rank, boxes.hull([piece])) for piece in pieces(how.owned(rank)))


def reserve(buffer: Buffer, box: Box) -> None:
    """Make room for all of `box` at once, so that using its pieces never moves the storage."""
    if boxes.volume(box):
        holder, box = buffer.locate(box)
        holder.reserve([box], padded=True)


def pieces(box: Box, limit: int = PIECE) -> Iterator[Box]:
    """`box` in C order, in non-empty boxes of at most `limit` elements."""
    if boxes.volume(box):
        yield from boxes.slabs(box, limit)


def index(box: Box) -> tuple[Any, ...]:
    """The subscript of `box` in the whole array."""
    return boxes.index(box, (0,) * len(box))


def store(buffer: Buffer, box: Box, values: Any) -> None:
    """Write `values` to a box, which may have gaps, of this rank's storage."""
    if boxes.volume(box):
        holder, box = buffer.locate(box)
        storage = holder.reserve([box])
        storage.array[boxes.index(box, storage.origin)] = values
