"""A rank's own part of a buffer: making room for it, and filling it piece by piece."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from hpfpy_runtime.data import boxes, layout
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.layout import Layout

PIECE = 1 << 17
"""How many elements are handled at a time, so that temporaries stay small beside a rank's share."""


def layout_for(dist: str | None, shape: tuple[int, ...], size: int) -> Layout:
    """The layout that `dist` names; None means BLOCK on the first axis."""
    if dist is None:
        dist = ", ".join("*" if axis else "BLOCK" for axis in range(len(shape)))
    return layout.parse(dist, shape, size)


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
    reserve(buffer, where.owned(rank))
    return buffer


def reserve(buffer: Buffer, box: Box) -> None:
    """Make room for all of `box` at once, so that using its pieces never moves the storage."""
    if boxes.volume(box):
        buffer.reserve([box], padded=True)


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
        storage = buffer.reserve([box])
        storage.array[boxes.index(box, storage.origin)] = values
