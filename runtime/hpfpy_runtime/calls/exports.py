"""Turning what generated code returns into Python's own objects."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime import engine
from hpfpy_runtime.calls import handover, mirrors, views
from hpfpy_runtime.calls.geometry import Geometry, is_writeable, owner_of
from hpfpy_runtime.calls.inputs import Inputs, is_permutation
from hpfpy_runtime.calls.mirrors import Mirror
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.views import Reshaped, View
from hpfpy_runtime.calls.walks import Walk
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.data.storage import Storage

Holders = dict[Buffer, Mirror | DistArray | NDArray[Any]]
"""What stands for each buffer in Python. A NumPy array does so only if it is the buffer's very memory."""


class Given(NamedTuple):
    """Stands for the value that a read gave."""

    read: int


_OURS = frozenset({Given, tuple, list, dict, Buffer, View, Reshaped, Walk})


def buffers_in(values: Iterable[Any], found: dict[Buffer, Any], seen: set[int]) -> dict[Buffer, Any]:
    """Add the buffers that the values refer to, each with the memory order that a view of it asks for."""
    for value in values:
        kind = type(value)
        if kind is Buffer:
            found.setdefault(value)
        elif kind is View or kind is Reshaped:
            found[value.buffer] = found.get(value.buffer) or _order(value)
        elif kind in _OURS and kind is not Given and id(value) not in seen:
            seen.add(id(value))
            inner = value.values() if kind is dict else [value.parts] if kind is Walk else value
            buffers_in(inner, found, seen)
    return found


class Export:
    """New arrays become DistArrays if `distributed`. Other ranks know them by `serial` and their turn."""

    __slots__ = ("distributed", "done", "holders", "inputs", "made", "serial")

    def __init__(self, inputs: Inputs, holders: Holders, serial: int, distributed: bool) -> None:
        self.inputs, self.holders, self.serial, self.distributed = inputs, holders, serial, distributed
        self.made: list[Any] = []
        self.done: dict[int, Any] = {}

    def all(self, values: list[Any], finishes: bool) -> list[Any]:
        """If it `finishes`, the queue runs now, so that new arrays can do without mirrors."""
        found = buffers_in(values, {}, set())
        new = [buffer for buffer in found if buffer not in self.holders]
        if finishes:
            for buffer in new:
                if buffer.storage is None and not self.distributed:
                    make = np.zeros if buffer.zeroed else np.empty
                    buffer.storage = Storage(make(buffer.shape, buffer.dtype))
            engine.flush()
        for k, buffer in enumerate(new):
            is_ready = buffer.is_result and self.inputs.may_lend and not engine.is_queued(buffer)
            self._hold(buffer, (self.serial, k), found[buffer], finishes or is_ready)
        return list(map(self._one, values))

    def _hold(self, buffer: Buffer, number: Any, order: tuple[int, ...] | None, is_final: bool) -> None:
        if self.distributed and buffer.shape:
            engine.flush()
            self.holders[buffer] = DistArray(buffer)
            return
        held = buffer.storage
        if is_final and order is None and held and held.array.base is None and not buffer.wrapped:
            array = self.holders[buffer] = held.array
        else:
            array = mirrors.adopt(buffer, number, order)
            self.holders[buffer] = session.mirrors[id(owner_of(array))][0]
        handover.own(array)
        self.made.append(array)

    def _one(self, value: Any) -> Any:
        kind = type(value)
        if kind not in _OURS:
            return value
        if kind is Buffer and type(holder := self.holders[value]) is not Mirror:
            return holder
        if kind is Given:
            return self.inputs.values[value.read]
        if id(value) not in self.done:
            self.done[id(value)] = value
            if kind is tuple:
                self.done[id(value)] = tuple(map(self._one, value))
            elif kind is Walk:
                value.parts = self._one(value.parts)
            elif kind is list or kind is dict:
                for key in list(value) if kind is dict else range(len(value)):
                    value[key] = self._one(value[key])
            else:
                self.done[id(value)] = self._array(value)
        return self.done[id(value)]

    def _array(self, handle: Buffer | View | Reshaped) -> Any:
        holder = self.holders[handle if isinstance(handle, Buffer) else handle.buffer]
        if isinstance(holder, DistArray):
            return holder if isinstance(handle, Buffer) else _copied(holder, handle)
        if isinstance(holder, Mirror):
            owner, where = holder.owner(), holder.where
            if isinstance(handle, Buffer) and holder.is_owner:
                return owner
        else:
            owner, where = owner_of(holder), Geometry.of(holder)
        where = where if isinstance(handle, Buffer) else where.viewed(handle)
        if isinstance(handle, Buffer) or (isinstance(handle, View) and not handle.new):
            for array in (*self.made, *self.inputs.arrays):
                if type(array) is not DistArray and array.shape == where.shape and _is_at(array, where):
                    return array
        view = where.view_of(owner)
        given = [a for a in self.inputs.arrays if type(a) is not DistArray and owner_of(a) is owner]
        if (mapped := next((a for a in given if type(a) is np.memmap), None)) is not None:
            view = view.view(np.memmap)
            view.__array_finalize__(mapped)  # It learns of the file, as a slice would.
        if not getattr(handle, "writeable", True) or not any(is_writeable(a) for a in given or [owner]):
            view.flags.writeable = False
        return view


def _is_at(array: Any, where: Geometry) -> bool:
    found = Geometry.of(array)
    steps = zip(where.shape, where.strides, found.strides, strict=True)
    return (found.address, found.dtype) == (where.address, where.dtype) and all(
        n < 2 or a == b for n, a, b in steps
    )


def _order(handle: Any) -> tuple[int, ...] | None:
    """The memory order of an array that was made with its axes in another order than its buffer's."""
    if type(handle) is View and not handle.new:
        order = tuple([k for k, _, _ in handle.walks])
        if is_permutation((len(handle.shape), tuple([(k, step) for k, _, step in handle.walks])), len(order)):
            return order if tuple([handle.shape[k] for k in order]) == handle.buffer.shape else None
    return None


def _copied(whole: DistArray, view: View | Reshaped) -> Any:
    """A DistArray has no views, so it gives a copy."""
    if isinstance(view, Reshaped) or not view.shape:
        engine.flush()
        values = whole.buffer.replicate()
        copy = np.array(Geometry.of(values).viewed(view).array(values), order="C")
        return DistArray(Buffer.wrap(copy)) if copy.ndim else copy
    buffer = Buffer(view.shape, view.dtype)
    views.copy(views.as_view(buffer), view)
    engine.flush()
    return DistArray(buffer)
