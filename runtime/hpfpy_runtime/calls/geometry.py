"""Where a NumPy array lies in memory, and how one array is a view of another."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.calls.views import Reshaped, View, Walk
from hpfpy_runtime.data.memory import address_of

MAX_LINKS = 8
"""The most objects of other types that are taken to lie between a view and the array that it is of."""


class Geometry(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]

    @staticmethod
    def of(array: NDArray[Any]) -> Geometry:
        return Geometry(address_of(np.asarray(array)), array.shape, array.strides, array.dtype)

    @property
    def bounds(self) -> tuple[int, int]:
        """The first byte, and the one after the last."""
        reaches = [(n - 1) * stride for n, stride in zip(self.shape, self.strides, strict=True)]
        low, high = sum([r for r in reaches if r < 0]), sum([r for r in reaches if r > 0])
        return self.address + low, self.address + high + self.dtype.itemsize

    def meets(self, other: Geometry) -> bool:
        if 0 in self.shape or 0 in other.shape:
            return False
        (low, high), (first, last) = self.bounds, other.bounds
        return low < last and first < high and np.shares_memory(self.array(None), other.array(None))

    def transposed(self, order: tuple[int, ...]) -> Geometry:
        shape, strides = (tuple([values[k] for k in order]) for values in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    @property
    def memory_order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost. Those along which nothing moves keep their places."""
        moving = [k for k, n in enumerate(self.shape) if n > 1 and self.strides[k]]
        ranked = iter(sorted(moving, key=lambda k: -abs(self.strides[k])))
        return tuple([next(ranked) if k in moving else k for k in range(len(self.shape))])

    @property
    def is_contiguous(self) -> bool:
        expected = self.dtype.itemsize
        for extent, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if extent > 1 and stride != expected:
                return 0 in self.shape
            expected *= extent
        return True

    @property
    def suits_kernels(self) -> bool:
        """Whether kernels can work in this memory."""
        size = self.dtype.itemsize
        if self.address % self.dtype.alignment or self.is_contiguous:
            return not self.address % self.dtype.alignment
        return self.strides[-1] == size and all(s > 0 and s % size == 0 for s in self.strides)

    @property
    def forwards(self) -> Geometry:
        """The same elements, with no negative stride."""
        return self._replace(address=self.bounds[0], strides=tuple(map(abs, self.strides)))

    @property
    def with_gaps(self) -> Geometry:
        """With the memory between neighbours along the last axis, which must be innermost and forwards."""
        size = self.dtype.itemsize
        length = (self.shape[-1] - 1) * self.strides[-1] // size + 1
        return self._replace(shape=(*self.shape[:-1], length), strides=(*self.strides[:-1], size))

    @property
    def repeats(self) -> bool:
        """Whether two elements may lie at one address. The axes must be in memory order."""
        span = self.dtype.itemsize
        for extent, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if extent > 1 and abs(stride) < span:
                return 0 not in self.shape
            span += (extent - 1) * abs(stride)
        return False

    def within(self, whole: Geometry) -> tuple[Walk, ...] | None:
        """How this is made of `whole` by slicing and transposing, if it is."""
        if self.dtype != whole.dtype or 0 in self.shape:
            return None
        moving = [a for a, extent in enumerate(whole.shape) if extent > 1]
        if any(whole.strides[a] <= 0 for a in moving):
            return None
        offset = self.address - whole.address
        walks: list[Walk] = [(None, 0, 0)] * len(whole.shape)
        for a in moving:
            start, offset = divmod(offset, whole.strides[a])
            walks[a] = (None, start, 0)
        for k, (length, stride) in enumerate(zip(self.shape, self.strides, strict=True)):
            if length > 1:
                a = next((a for a in moving if stride and stride % whole.strides[a] == 0), -1)
                if a < 0 or walks[a][0] is not None:
                    return None
                walks[a] = (k, walks[a][1], stride // whole.strides[a])
        ends = ((start, start + step * (0 if k is None else self.shape[k] - 1)) for k, start, step in walks)
        inside = all(min(end) >= 0 and max(end) < n for end, n in zip(ends, whole.shape, strict=True))
        return tuple(walks) if inside and offset == 0 else None

    def viewed(self, view: View | Reshaped) -> Geometry:
        """Where a view lies, if this is where its buffer does."""
        dtype, strides = self.dtype, [0] * len(view.shape)
        if isinstance(view, View):
            offset = self._offset([start for _, start, _ in view.walks])
            for (k, _, step), stride in zip(view.walks, self.strides, strict=True):
                if k is not None:
                    strides[k] = step * stride
        else:
            offset = self._offset(view.origin)
            strides = [self._offset(step) - offset for step in view.steps]
            if view.part:
                dtype = np.finfo(dtype).dtype
                offset += dtype.itemsize if view.part == "imag" else 0
        # Only an axis of one element or none can have a step that long.
        strides = [stride if abs(stride) < 2**63 else dtype.itemsize for stride in strides]
        return Geometry(self.address + (0 if 0 in view.shape else offset), view.shape, tuple(strides), dtype)

    def _offset(self, subscripts: Any) -> int:
        return sum([int(i) * stride for i, stride in zip(subscripts, self.strides, strict=True)])

    def array(self, owner: NDArray[Any] | None) -> NDArray[Any]:
        """A writable array over this memory, which keeps `owner` alive."""
        return np.asarray(_Memory(self, owner))

    def view_of(self, owner: NDArray[Any]) -> NDArray[Any]:
        """The array as NumPy would have made it, with `owner` for its base."""
        if 0 in self.shape:
            return np.ndarray(self.shape, self.dtype, owner) if owner.flags.forc else self.array(owner)
        if not owner.flags.forc:
            return self.array(owner)
        return np.ndarray(self.shape, self.dtype, owner, self.address - address_of(owner), self.strides)


class _Memory:
    def __init__(self, where: Geometry, base: NDArray[Any] | None) -> None:
        self.base = base
        self.__array_interface__ = {
            "version": 3,
            "data": (where.address, False),
            "shape": where.shape,
            "strides": where.strides,
            "typestr": where.dtype.str,
        }


def is_writeable(array: NDArray[Any]) -> bool:
    """Reading `flags.writeable` of what `np.broadcast_arrays` gives would warn the user."""
    return bool(array.flags.num & 0x400)


def is_plainly_stored(array: NDArray[Any]) -> bool:
    """`flags.carray`, which would warn likewise: in C order, aligned and writeable."""
    return array.flags.num & 0x501 == 0x501


def owner_of(array: NDArray[Any]) -> NDArray[Any]:
    """The outermost array of which this one is a view."""
    link: Any = array.base
    others = 0  # Cython's arrays are their own bases.
    while link is not None and others < MAX_LINKS:
        array, others = (link, 0) if isinstance(link, np.ndarray) else (array, others + 1)
        link = link.obj if type(link) is memoryview else getattr(link, "base", None)
    return array
