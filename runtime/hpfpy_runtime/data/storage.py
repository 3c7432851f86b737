"""The part of a global array that a rank has room for, addressed in global coordinates."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes, memory
from hpfpy_runtime.data.boxes import Block, Box

ADDRESS_SPACE = 1 << 38
"""The most that one array may take of addresses that it does not use."""

MAX_USED = 24
MAX_SERVED = 32

_WORD = struct.Struct("q")


class Storage:
    """`array` holds the elements of `block`, of which those in `used` have been asked for.

    `words` are the kernel arguments that describe it (see `driver.h`). It is `complete` if nothing
    need ever be reserved in it. `served` names requests that it is known to satisfy. If it is
    `dirty`, it stands for zeros but has been used before, so elements are cleared when first asked for.
    """

    __slots__ = ("array", "block", "complete", "dirty", "origin", "pages", "served", "used", "words")

    def __init__(
        self, array: NDArray[Any], block: Block | None = None, pages: memory.Pages | None = None
    ) -> None:
        """With no `block`, it holds the whole array."""
        self.array, self.pages = array, pages
        self.block, self.origin, offset, strides = _form(block, array.shape, array.strides, array.itemsize)
        self.complete, self.dirty = block is None, False
        self.used: list[Box] = [self.block] if block is None else []
        self.served: set[object] = set()
        self.words: bytes = _WORD.pack(memory.address_of(array) - offset) + strides

    def view(self, box: Box) -> NDArray[Any]:
        """The elements of a box inside `block`: a copy if an axis is unevenly spaced."""
        return np.asarray(self.array[boxes.index(box, self.origin)])

    def use(self, block: Block) -> None:
        """Note that a non-empty block inside this one is about to be touched."""
        if any(boxes.contains(other, block) for other in self.used):
            return
        fresh: list[Box] = [boxes.hull([*self.used, block]) if len(self.used) >= MAX_USED else block]
        earlier = list(self.used)
        boxes.include(self.used, fresh[0])
        if self.pages is not None:
            corners = [
                sum((axis[end] - first) * stride for axis, first, stride in self._axes(block))
                for end in (0, -1)
            ]
            self.pages.expect(corners[0], corners[1], boxes.volume(block) * self.array.itemsize)
        if self.dirty:
            for other in earlier:
                fresh = boxes.subtract(fresh, other)
            for box in fresh:
                part = self.view(box)
                # As bytes, it is cleared by memset.
                (part.view(np.uint8) if part.strides[-1] == part.itemsize else part).fill(0)

    def _axes(self, block: Block) -> zip[tuple[range, int, int]]:
        return zip(block, self.origin, self.array.strides, strict=True)

    def serve(self, request: object) -> None:
        if len(self.served) >= MAX_SERVED:
            self.served.clear()
        self.served.add(request)


@lru_cache(maxsize=1024)
def _form(
    block: Block | None, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int
) -> tuple[Block, tuple[int, ...], int, bytes]:
    """The block, its first element, the bytes from element zero to that, and the words after the address."""
    block = boxes.whole(shape) if block is None else block
    origin = tuple([axis.start for axis in block])
    words = [-1, *[stride // itemsize for stride in strides[:-1]]] if len(shape) > 1 else []
    return block, origin, sum(map(operator.mul, origin, strides)), b"".join(map(_WORD.pack, words))


def is_renewed(nbytes: int, size: int) -> bool:
    """Whether an array gets new storage when it changes its layout.

    Storage for both layouts would keep the old pages, and spread short rows over many more. Between two
    ranks, that comes to less than the old and the new storage together.
    """
    return size > 2 and nbytes > size * memory.SMALL


def allocate(
    shape: tuple[int, ...], dtype: np.dtype[Any], wanted: Sequence[Box], zeroed: bool, padded: bool
) -> Storage:
    """Room for the non-empty boxes `wanted` of an array of `shape`, and slack that saves growing later.

    Long rows of `padded` storage start on cache lines, and are not a large power of two apart.
    """
    if math.prod(shape) * dtype.itemsize <= memory.SMALL:
        return Storage(np.zeros(shape, dtype) if zeroed else np.empty(shape, dtype))
    first, *inner = boxes.hull(wanted)
    inner = [_widened(axis, min(len(axis) // 16, 32), n) for axis, n in zip(inner, shape[1:], strict=True)]
    strides = strides_of(boxes.shape_of((first, *inner)), dtype, padded)
    # Untouched rows cost only addresses, so storage spans the first axis and never grows along it.
    # Where they are rationed, that would starve later arrays.
    snug = _widened(first, len(first) // 16, shape[0])
    rows = snug if memory.is_rationed() else _widened(first, ADDRESS_SPACE // 2 // strides[0], shape[0])
    try:
        raw, pages = memory.lease(len(rows) * strides[0])
    except MemoryError:
        rows = snug
        raw, pages = memory.lease(len(rows) * strides[0])
    block = (rows, *inner)
    storage = Storage(np.ndarray(boxes.shape_of(block), dtype, raw, 0, strides), block, pages)
    storage.dirty = zeroed and bool(pages.resident)
    pages.resident = max(pages.resident, 1)
    return storage


def strides_of(shape: tuple[int, ...], dtype: np.dtype[Any], padded: bool) -> list[int]:
    strides = [dtype.itemsize]
    for extent in reversed(shape[1:]):
        stride = strides[0] * extent
        strides.insert(0, _padded(stride) if padded and 64 % dtype.itemsize == 0 else stride)
    return strides


def _widened(axis: range, slack: int, extent: int) -> range:
    return range(max(axis.start - slack, 0), min(axis.stop + slack, extent))


def _padded(stride: int) -> int:
    if stride < 1024:
        return stride
    stride = -(-stride // 64) * 64
    return stride if stride % 512 else stride + 64
