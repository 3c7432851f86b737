"""Arrays that both Python and compiled code can reach during a call, and keeping the two views alike."""

from __future__ import annotations

import operator
import sys
from collections.abc import Collection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime import engine
from hpfpy_runtime.calls.views import HANDLES, Handle, View, Walk, copy
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.job import world as worlds

SWEEP_INTERVAL = 8

DTYPES = {
    np.dtype(name): np.dtype(name).name
    for name in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16"]
}


class _Memory:
    """An array's memory under another owner, so that references to each are counted apart."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.owner = array.base if isinstance(array.base, np.ndarray) else array
        self.__array_interface__ = array.__array_interface__


class Loan:
    """`array` is Python's, and `buffer` stands for it. If it is `shared`, any Python code may look at it."""

    __slots__ = ("array", "buffer", "memory", "shared", "written")

    def __init__(self, array: NDArray[Any], buffer: Buffer, memory: _Memory | None = None) -> None:
        self.array, self.buffer, self.memory = array, buffer, memory
        self.shared = memory is not None
        self.written = False

    def publish(self) -> None:
        """Bring the array up to date. Collective."""
        if self.written:
            values = self.buffer.replicate()
            if not np.may_share_memory(values, self.array):
                self.array[...] = values

    def refresh(self) -> None:
        """Bring the buffer up to date, after Python has run on every rank alike."""
        values = self.buffer.replicate()
        if not np.may_share_memory(values, self.array):
            values[...] = self.array
        self.buffer.touch()

    def is_abandoned(self) -> bool:
        # The owner is held by `memory`, by the count's argument, and by `array` or as its base.
        if self.memory is None or sys.getrefcount(self.memory.owner) > 3:
            return False
        return self.array is self.memory.owner or sys.getrefcount(self.array) <= 2

    def references(self) -> int:
        """A count that rises when Python keeps the array, or a view of it."""
        return sys.getrefcount(self.array) + (
            0 if self.array.base is None else sys.getrefcount(self.array.base)
        )


def _usable(array: NDArray[Any]) -> bool:
    """Whether kernels can work in place."""
    if array.flags.c_contiguous:
        return array.flags.aligned
    strided = array.strides[-1] == array.itemsize and all(
        stride % array.itemsize == 0 and stride > 0 for stride in array.strides
    )
    return array.flags.aligned and strided


def _within(part: NDArray[Any], whole: NDArray[Any]) -> tuple[Walk, ...] | None:
    """How `part` is made of `whole` by slicing and transposing, if it is."""
    if part.dtype != whole.dtype or any(stride <= 0 for stride in whole.strides):
        return None
    order = sorted((a for a in range(whole.ndim) if whole.shape[a] > 1), key=lambda a: -whole.strides[a])
    offset = part.ctypes.data - whole.ctypes.data
    walks: list[Walk] = [(None, 0, 0)] * whole.ndim
    for a in order:
        start, offset = divmod(offset, whole.strides[a])
        walks[a] = (None, start, 0)
    for k, (length, stride) in enumerate(zip(part.shape, part.strides, strict=True)):
        if length > 1:
            a = next((a for a in order if stride and stride % whole.strides[a] == 0), -1)
            if a < 0 or walks[a][0] is not None:
                return None
            walks[a] = (k, walks[a][1], stride // whole.strides[a])
    ends = ((start, start + step * (0 if k is None else part.shape[k] - 1)) for k, start, step in walks)
    inside = all(min(end) >= 0 and max(end) < extent for end, extent in zip(ends, whole.shape, strict=True))
    return tuple(walks) if inside and offset == 0 else None


class Loans:
    """The state of one call from Python, which all the compiled functions that it reaches share."""

    def __init__(self) -> None:
        self.loans: list[Loan] = []
        self.handles: dict[Buffer, DistArray] = {}
        self.containers: dict[int, Any] = {}
        self.exchanged = False

    def adopt(self, array: NDArray[Any], shared: bool) -> Handle | None:
        """Let compiled code use a NumPy array. None if only Python can: it overlaps another irregularly."""
        if array.dtype not in DTYPES:
            return None
        for loan in self.loans:
            if np.may_share_memory(array, loan.array) and np.shares_memory(array, loan.array):
                loan.shared |= shared
                if array.ctypes.data == loan.array.ctypes.data and (
                    array.shape,
                    array.strides,
                    array.dtype,
                ) == (loan.array.shape, loan.array.strides, loan.array.dtype):
                    return loan.buffer
                walks = _within(array, loan.array)
                loan.shared |= walks is None
                return None if walks is None else View(loan.buffer, array.shape, walks)
        memory = _Memory(array) if shared else None
        inner = np.asarray(memory if shared else array)
        self.loans.append(
            Loan(array, Buffer.wrap(inner if _usable(array) else np.array(inner, order="C")), memory)
        )
        return self.loans[-1].buffer

    def adopt_distributed(self, array: DistArray) -> Buffer:
        if array.buffer not in self.handles:
            array.sync()
            self.handles[array.buffer] = array
        return array.buffer

    def take(self, value: Any) -> Any:
        """What a Python call returned, with arrays as handles. Collective."""
        if type(value) is tuple:
            return tuple(map(self.take, value))
        if type(value) is not np.ndarray or value.dtype not in DTYPES:
            return value
        self.exchanged = True
        if len(self.loans) % SWEEP_INTERVAL == SWEEP_INTERVAL - 1:
            self.sweep()
        return self.adopt(value, shared=True) or value

    def sweep(self, spared: Collection[Buffer] = ()) -> None:
        """End the loans of arrays that Python no longer holds on any rank. Collective."""
        if any(loan.memory is not None for loan in self.loans):
            held = sum(
                (loan.buffer in spared or not loan.is_abandoned()) << k for k, loan in enumerate(self.loans)
            )
            world = worlds.current()
            if world.size > 1 and world.comm is not None:
                held = world.comm.allreduce(held, op=operator.or_)
            self.loans = [loan for k, loan in enumerate(self.loans) if held >> k & 1]

    def loan_of(self, buffer: Buffer) -> Loan | None:
        return next((loan for loan in self.loans if loan.buffer is buffer), None)

    def will_write(self, buffer: Buffer) -> None:
        for loan in self.loans:
            if loan.buffer is buffer:
                if not loan.array.flags.writeable:
                    raise ValueError("assignment destination is read-only")
                loan.written = True

    def is_contiguous(self, buffer: Buffer) -> bool:
        return (loan := self.loan_of(buffer)) is None or loan.array.flags.c_contiguous

    def lend(self, handle: Handle) -> NDArray[Any]:
        """The array as NumPy, on every rank, kept up to date for as long as Python holds it. Collective."""
        buffer = handle.buffer if isinstance(handle, View) else handle
        if (loan := self.loan_of(buffer)) is None:
            array = np.asarray(_Memory(buffer.replicate()))
            self.loans.append(loan := Loan(array, buffer, _Memory(array)))
            loan.written = self.exchanged = True
        loan.publish()
        return handle.of(loan.array) if isinstance(handle, View) else loan.array

    def visible(self, buffers: set[Buffer]) -> list[Loan]:
        """The loans that Python can see when it is given `buffers`. Collective."""
        self.sweep(buffers)
        return [loan for loan in self.loans if loan.shared or loan.buffer in buffers]

    def settle(self, result: Any, distributed: bool) -> Any:
        """End the call: update what Python lent, and return `result` as Python's own objects. Collective."""
        if self.exchanged:
            self.sweep()
        seen: dict[int, Any] = {}
        exported = self._export(result, distributed, seen) if result is not None else None
        for container in self.containers.values():
            if sys.getrefcount(container) > 3:
                self._export(container, distributed, seen)
        engine.flush()
        for loan in self.loans:
            loan.publish()
        return exported

    def _export(self, value: Any, distributed: bool, seen: dict[int, Any]) -> Any:
        kind = type(value)
        if kind is tuple:
            return tuple([self._export(item, distributed, seen) for item in value])
        if id(value) in seen:
            return seen[id(value)][1]
        if kind in (list, dict):
            seen[id(value)] = (value, value)
            for key, item in list(value.items() if kind is dict else enumerate(value)):
                if type(item) in (*HANDLES, tuple, list, dict):
                    value[key] = self._export(item, distributed, seen)
        elif kind in HANDLES:
            seen[id(value)] = (value, self._array(value, distributed))
            return seen[id(value)][1]
        return value

    def _array(self, handle: Handle, distributed: bool) -> Any:
        buffer = handle.buffer if isinstance(handle, View) else handle
        if handle is buffer and buffer in self.handles:
            return self.handles[buffer]
        if (loan := self.loan_of(buffer)) is not None:
            whole = loan.array
        elif distributed and handle.shape:
            if isinstance(handle, View):
                buffer = Buffer(handle.shape, handle.dtype)
                copy(View(buffer, handle.shape, tuple((k, 0, 1) for k in range(buffer.ndim))), handle)
            engine.flush()
            return DistArray(buffer)
        else:
            engine.flush()
            whole = buffer.replicate()
        return handle.of(whole) if isinstance(handle, View) else whole
