"""Mirrors tie the NumPy arrays that Python holds to the buffers that compiled code works on.

Python always has a real array. While its mirror is `stale`, the values are in the buffer, or in launches
that are still queued, and the array's pages may never have been touched.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime import engine
from hpfpy_runtime.calls import controller, shipping
from hpfpy_runtime.calls.geometry import Geometry, is_writeable, owner_of
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.views import Walk
from hpfpy_runtime.data import memory
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.job import world as worlds

MIRROR_WORK = 15_000
"""NumPy does so many operations while a mirror is made and ended, or an array's place in one is found."""


class Overlap(Exception):
    """The mirrors have been changed to make room for an array, so what was found of them is void."""


class Mirror:
    """`where` is the memory, inside `owner`, that the buffer stands for, with its axes in memory order.

    The buffer is made when compiled code first needs it. It is `in_place` if it is that very memory, or
    `is_common` if that memory holds the controller's part, and each other rank's own copy holds theirs.
    Kernels touch only its `own` elements, which are all unless a strided array lies among others.
    """

    __slots__ = (
        "buffer",
        "held",
        "in_place",
        "is_common",
        "is_owner",
        "key",
        "number",
        "own",
        "owner",
        "registry",
        "stale",
        "where",
    )

    def __init__(self, owner: NDArray[Any], where: Geometry, own: Geometry | None = None) -> None:
        self.key, self.where, self.own = id(owner), where, own or where
        self.owner: Callable[[], Any] = weakref.ref(owner, lambda _: self.drop())
        # What is stored into a file's or a buffer's memory counts even after the array is gone.
        self.held = owner if owner.base is not None and is_writeable(owner) else None
        session.is_tangled |= owner.base is not None and type(owner) is not np.memmap
        self.is_owner = self.own[1:] == (owner.shape, owner.strides, owner.dtype)
        self.buffer: Buffer | None = None
        self.number: Hashable = next(controller.numbers)
        self.stale = self.in_place = self.is_common = False
        self.registry = session.mirrors  # The owner may die in another thread.
        self.registry.setdefault(self.key, []).append(self)
        session.balance -= MIRROR_WORK

    @property
    def nbytes(self) -> int:
        return math.prod(self.where.shape) * self.where.dtype.itemsize

    @property
    def values(self) -> NDArray[Any]:
        return self.where.array(self.owner())

    def bind(self, buffer: Buffer) -> None:
        self.buffer = buffer
        controller.share(self.number, buffer)

    def upload(self) -> Buffer:
        if self.buffer is None and controller.is_leading():
            self._ship(shipping.scatter, self.where.shape, self.where.dtype)
            self.buffer = controller.shared[self.number]
        elif self.buffer is None:
            self.in_place = self.where.suits_kernels
            self.bind(Buffer.wrap(self.values if self.in_place else np.array(self.values, order="C")))
        assert self.buffer is not None
        return self.buffer

    def fetch(self, walks: tuple[Walk, ...] | None = None, shape: tuple[int, ...] = ()) -> None:
        """Make the array current, or at least the view of `shape` that `walks` describe."""
        if not self.stale or self.buffer is None:
            return
        if controller.is_leading():
            axes = whole = tuple(map(range, self.where.shape))
            if walks is not None:
                axes = tuple(_walked(start, step, 1 if k is None else shape[k]) for k, start, step in walks)
            self._ship(shipping.gather, axes)
            self.stale = axes != whole
            return
        values, world = self.values, worlds.current()
        self.lend()
        engine.flush()
        if self.buffer.defined:
            latest = self.buffer.replicate()
            if world.comm is not None and not np.may_share_memory(latest, values):
                values[...] = latest
                self.in_place = False
        self.stale = False

    def lend(self) -> None:
        """If nothing has run yet, let kernels write into the array itself, so that no copy is needed."""
        buffer = self.buffer
        if self.stale and buffer and not buffer.storage and self.nbytes and worlds.current().size == 1:
            buffer.storage = Buffer.wrap(self.values).storage
            buffer.wrapped = self.in_place = True

    def _ship(self, order: Any, *args: Any) -> None:
        shipping.held[:] = [self.values]
        try:
            controller.everywhere(order, self.number, *args)
        finally:
            shipping.held.clear()

    def settle(self) -> None:
        """Leave the array to Python, which may change it."""
        self._bring_home()
        self.drop()

    def recall(self) -> None:
        """Take the values back from the ranks, as if they had never been uploaded."""
        if self.buffer is not None:
            self._bring_home()
            controller.forget(self.number)
            self.buffer, self.number = None, next(controller.numbers)
            self.in_place = self.is_common = False

    def _bring_home(self) -> None:
        self.fetch()
        if (self.in_place or self.is_common) and self.buffer is not None and engine.is_queued(self.buffer):
            controller.everywhere(engine.flush)

    def drop(self) -> None:
        if self in self.registry.get(self.key, ()):
            self.registry[self.key].remove(self)
            if not self.registry[self.key]:
                del self.registry[self.key]
            controller.forget(self.number)
            self.buffer, self.held, self.owner = None, None, _nothing


def _nothing() -> None:
    """In place of a weak reference, which would keep NumPy from resizing the array."""


def _walked(start: int, step: int, length: int) -> range:
    last = start + step * (length - 1)
    return range(min(start, last), max(start, last) + 1, abs(step) if length > 1 else 1)


def everyone() -> list[Mirror]:
    return [mirror for group in list(session.mirrors.values()) for mirror in group]


def meeting(array: NDArray[Any], owner: NDArray[Any]) -> Iterator[Mirror]:
    """The mirrors that may share memory with the array."""
    if not array.size and array is not owner:
        return
    if owner.base is None and not (session.is_tangled and array.size):
        found = session.mirrors.get(id(owner), ())
        if array is owner or (len(found) == 1 and found[0].is_owner):
            yield from list(found)
            return
    else:  # Memory that NumPy does not own may be seen through other owners too.
        found = everyone()
    where = Geometry.of(array)
    yield from [mirror for mirror in found if mirror.own.meets(where)]


def fetch(*arrays: NDArray[Any]) -> None:
    """Make Python's arrays current."""
    for array in arrays if session.mirrors else ():
        for mirror in meeting(array, owner_of(array)):
            mirror.fetch()


def locate(
    array: NDArray[Any], used: dict[Any, int], may_merge: bool = True
) -> tuple[Mirror, tuple[Walk, ...] | None] | None:
    """The array's mirror, and how it is a view of that unless it is all of it.

    None if it overlaps, in a way that slices cannot express, itself or one of the mirrors in `used`.
    If those `may_merge` into one that covers the array too, they do, and `Overlap` is raised.
    """
    owner = owner_of(array)
    if type(owner) is np.memmap and any(_maps_too(mirror, owner) for mirror in used):
        return None
    known = session.mirrors.get(id(owner), ())
    if (
        array is owner
        and known
        and known[0].is_owner
        and known[0].where[1:] == (array.shape, array.strides, array.dtype)
    ):
        return known[0], None
    where = Geometry.of(array)
    session.balance -= MIRROR_WORK
    for mirror in known:
        if mirror.own != mirror.where and where.within(mirror.own) is None:
            continue
        if where == mirror.where:
            return mirror, None
        if (walks := where.within(mirror.where)) is not None:
            return mirror, walks
    order = where.memory_order
    dense = where.transposed(order)
    if dense.repeats and is_writeable(array):
        return None
    others = list(meeting(array, owner)) if known or owner.base is not None or session.is_tangled else []
    whole = Geometry.of(owner)
    whole = whole.transposed(whole.memory_order)
    inside = where.within(whole) if others or not dense.suits_kernels else None
    if any(mirror in used for mirror in others):
        if not may_merge or inside is None or any(mirror.own.within(whole) is None for mirror in others):
            return None
        _clear_and_mirror(owner, whole)
        raise Overlap
    for mirror in others:
        mirror.settle()
    alone = worlds.current().size == 1 and not session.mirrors.get(id(owner))
    if inside is not None and alone and whole.suits_kernels and owner.base is None:
        return Mirror(owner, whole), None if where == whole else inside
    if not dense.suits_kernels and array.ndim and worlds.current().size == 1:
        around = dense.forwards.with_gaps
        if around.suits_kernels and not around.repeats and (walks := where.within(around)) is not None:
            return Mirror(owner, around, dense.forwards), walks
    if order == tuple(range(array.ndim)):
        return Mirror(owner, where), None
    return Mirror(owner, dense), tuple([(k, 0, 1) for k in order])


def _maps_too(mirror: Any, owner: np.memmap[Any, Any]) -> bool:
    """Whether it is of another mapping of the same file, which no address gives away."""
    other = mirror.owner() if type(mirror) is Mirror else None
    return type(other) is np.memmap and other is not owner and other.filename == owner.filename


def widen(array: NDArray[Any]) -> bool:
    """Mirror all of the owner of which the array is a part, unless that is done or cannot be."""
    owner = owner_of(array)
    whole = Geometry.of(owner).transposed(Geometry.of(owner).memory_order)
    if whole == (where := Geometry.of(array)) or where.within(whole) is None or not whole.suits_kernels:
        return False
    if any(mirror.where == whole or mirror.own.within(whole) is None for mirror in meeting(owner, owner)):
        return False
    _clear_and_mirror(owner, whole)
    return True


def _clear_and_mirror(owner: NDArray[Any], whole: Geometry) -> None:
    for mirror in list(meeting(owner, owner)):
        mirror.settle()
    Mirror(owner, whole)


def untouched(buffer: Buffer, order: tuple[int, ...]) -> NDArray[Any]:
    """An array like the buffer, with its axes in memory in `order`, that takes no memory until it is
    written."""
    shape, dtype = tuple([buffer.shape[order.index(k)] for k in range(buffer.ndim)]), buffer.dtype
    try:
        if order == tuple(range(len(shape))):
            return np.zeros(shape, dtype) if buffer.zeroed else np.empty(shape, dtype)
        strides = [0] * len(shape)
        for rank, k in enumerate(reversed(order)):
            strides[k] = rank + 1
        model = Geometry(1, shape, tuple(strides), np.dtype("b")).array(None)
        return np.zeros_like(model, dtype) if buffer.zeroed else np.empty_like(model, dtype)
    except MemoryError:  # The system may refuse to promise more than the node has.
        pages = memory.Pages(math.prod(shape) * dtype.itemsize)
        dense = np.ndarray([shape[k] for k in order], dtype, pages.map)
        return dense.transpose(np.argsort(order))


def adopt(buffer: Buffer, number: Hashable = None, order: tuple[int, ...] | None = None) -> NDArray[Any]:
    """A new array that stands for the buffer, whose axis `k` is the array's axis `order[k]`."""
    order = order or tuple(range(buffer.ndim))
    array = untouched(buffer, order)
    mirror = Mirror(owner_of(array), Geometry.of(array).transposed(order))
    mirror.number = mirror.number if number is None else number
    mirror.bind(buffer)
    mirror.stale, mirror.held = True, None
    return array


def sweep() -> None:
    """End the mirrors that only keep their arrays alive."""
    for mirror in everyone():
        if mirror.buffer is None or (mirror.in_place and not engine.is_queued(mirror.buffer)):
            mirror.settle()


def settle(some: list[Mirror]) -> None:
    for mirror in some:
        mirror.lend()
    for mirror in some:
        mirror.settle()


def bytes_apart() -> int:
    """What would have to be copied or gathered to make all arrays current."""
    return sum([mirror.nbytes for mirror in everyone() if mirror.stale and not mirror.in_place])
