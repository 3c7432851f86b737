"""Slices of HDF5 datasets and Zarr arrays that the controller reads or writes.

Only it has the open file, so the elements pass through it, but a few chunks at a time.
"""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime import engine
from hpfpy_runtime.calls import controller, handover, mirrors, views
from hpfpy_runtime.calls.geometry import Geometry, owner_of
from hpfpy_runtime.calls.inputs import DTYPES
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.data import datasets
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.job import world as worlds

LEAST_BYTES = 4 << 20
"""Less than this may as well be whole on the controller."""


class Spread(NamedTuple):
    """An array whose values the ranks have, as a view of a shared buffer."""

    number: Hashable
    shape: tuple[int, ...]
    walks: tuple[views.Walk, ...] | None

    def buffer(self) -> Buffer:
        """Collective."""
        buffer: Buffer = controller.shared[self.number]
        if self.walks is not None:
            source, buffer = views.View(buffer, self.shape, self.walks), Buffer(self.shape, buffer.dtype)
            views.copy(views.as_view(buffer), source)
        engine.flush()
        return buffer


def spread(array: Any) -> Spread | None:
    """None unless it is a large array that the controller would have to gather."""
    if type(array) is not np.ndarray or not _is_worthwhile(array.nbytes) or not array.ndim:
        return None
    where = Geometry.of(array)
    for mirror in session.mirrors.get(id(owner_of(array)), ()):
        if mirror.stale and where == mirror.where:
            return Spread(mirror.number, array.shape, None)
        if mirror.stale and (walks := where.within(mirror.where)) is not None:
            return Spread(mirror.number, array.shape, walks)
    return None


def _is_worthwhile(nbytes: int) -> bool:
    return controller.is_leading() and nbytes >= (1 if worlds.current().force_parallel else LEAST_BYTES)


class Streamed:
    """Stands for a dataset, or for a group of h5py, in one subscript that `action` carries out."""

    def __init__(self, action: Callable[[], Any]) -> None:
        self.action = action

    def __getitem__(self, key: Any) -> Any:
        return self.action()

    def __setitem__(self, key: Any, value: Any) -> None:
        self.action()


def reader(dataset: Any, key: Any) -> Callable[[], Any] | None:
    """What gives `dataset[key]`, with each rank holding a part. None if the library had better."""
    window = datasets.window(dataset, key) if controller.is_leading() else None
    if (
        window is None
        or not window.shape
        or not _is_worthwhile(math.prod(window.shape) * window.dtype.itemsize)
    ):
        return None
    is_plain = (
        dataset.dtype in DTYPES and not dataset.dtype.metadata and getattr(dataset, "order", "C") == "C"
    )

    def read() -> Any:
        controller.everywhere(_read, window, number := next(controller.numbers))
        handover.own(array := mirrors.adopt(controller.shared[number], number))
        return array

    return read if is_plain else None


def _read(window: datasets.Window, number: Hashable) -> None:
    engine.flush()
    controller.shared[number] = window.read()


def writer(target: Any, key: Any, value: Any) -> Callable[[], Any] | None:
    """What does `target[key] = value` without gathering the value. None if the library had better."""
    if _is_hdf5_group(target) and isinstance(key, str):
        return None if key in target else creator(target.create_dataset, (key,), {"data": value})
    window = datasets.window(target, key) if controller.is_leading() else None
    if window is None or (source := spread(value)) is None or source.shape != window.shape:
        return None
    return partial(controller.everywhere, _write, window, source)


def _write(window: datasets.Window, source: Spread) -> None:
    window.write(source.buffer())


def creator(callee: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Callable[[], Any] | None:
    """The same for h5py's `create_dataset(name, data=array)` and Zarr's `create_array(name, data=array)`."""
    owner, name, data = (
        getattr(callee, "__self__", None),
        getattr(callee, "__name__", ""),
        keywords.get("data"),
    )
    is_known = name == "create_dataset" and _is_hdf5_group(owner)
    is_known |= name == "create_array" and type(owner) is getattr(sys.modules.get("zarr"), "Group", None)
    if not is_known or len(args) > 1 or keywords.keys() & {"shape", "dtype", "write_data"}:
        return None
    if data is None or (source := spread(data)) is None:
        return None

    def create() -> Any:
        dataset = callee(*args, **keywords | {"data": None, "shape": data.shape, "dtype": data.dtype})
        controller.everywhere(_write, datasets.window(dataset, ...), source)
        return dataset

    return create


def _is_hdf5_group(value: Any) -> bool:
    return any(type(value) is getattr(sys.modules.get("h5py"), name, None) for name in ("File", "Group"))
