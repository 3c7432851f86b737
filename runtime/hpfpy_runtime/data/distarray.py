"""DistArray: the handle through which a program holds an array that is spread over the ranks."""

from __future__ import annotations

import math
import operator
import weakref
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpfpy_runtime.data import boxes, layout, parts
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.exchange import Exchange, Parcels
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.protocols import ArrayProtocols, operations
from hpfpy_runtime.job import agreement, world


class Selection(NamedTuple):
    """A basic index, taken apart: ascending coordinates per axis, then a subscript that arranges them."""

    axes: tuple[range, ...]
    arrange: tuple[Any, ...]

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(len, self.axes))

    def layout_within(self, source: Layout) -> Layout:
        """The layout that leaves each selected element where `source` has it."""
        maps = zip(source.mapping.axes, self.axes, strict=True)
        axes = tuple(axis and axis.through(chosen.step, chosen.start) for axis, chosen in maps)
        return layout.from_mapping(source.mapping._replace(axes=axes), self.shape, source.size)

    def source_of(self, box: Box) -> Box:
        """Where a box of the selection lies in the array."""
        return tuple(
            chosen[axis.start : axis.stop]
            if isinstance(axis, range) and chosen.step == 1
            else chosen.start + chosen.step * boxes.coordinates(axis)
            for chosen, axis in zip(self.axes, box, strict=True)
        )


def _items(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _has_distarray(key: Any) -> bool:
    return any(isinstance(item, DistArray) for item in _items(key))


def select(key: Any, shape: tuple[int, ...]) -> Selection:
    items = _items(key)
    for item in items:
        integer = isinstance(item, int | np.integer) and not isinstance(item, bool)
        if not (integer or item is None or item is ... or isinstance(item, slice)):
            raise IndexError(
                f"a DistArray takes integers, slices, `...` and None as indices, not {type(item).__name__}: "
                "make that index a DistArray with rt.distribute, or index the result of d.gather()"
            )
    np.broadcast_to(False, shape)[items]  # NumPy's own errors for indices that do not fit
    axes: list[range] = []
    arrange: list[Any] = []
    for item in items:
        if item is None:
            arrange.append(None)
        elif item is ...:
            skipped = len(shape) - sum(other is not None and other is not ... for other in items)
            axes += map(range, shape[len(axes) : len(axes) + skipped])
            arrange.append(...)
        elif isinstance(item, slice):
            chosen = range(shape[len(axes)])[item]
            direction = 1 if chosen.step > 0 else -1
            axes.append(
                chosen[::direction] if len(chosen) > 1 else range(chosen.start, chosen.start + len(chosen))
            )
            arrange.append(slice(None, None, direction))
        else:
            position = range(shape[len(axes)])[item]
            axes.append(range(position, position + 1))
            arrange.append(0)
    return Selection((*axes, *map(range, shape[len(axes) :])), tuple(arrange))


class _Exposed(NamedTuple):
    """The memory behind `d.local`. `view` lives for as long as the program can reach that memory."""

    values: NDArray[Any]
    view: weakref.ref[NDArray[Any]]


class DistArray(ArrayProtocols):
    """An array of which each rank holds a part. Compiled functions take it in place of a NumPy array.

    `rt.distribute`, `rt.zeros`, `rt.fromfunction`, `rt.from_local`, `rt.random` and `rt.load` make one.
    Methods that say so are collective: every rank must call them, with the same arguments.
    """

    __slots__ = ("__weakref__", "_exposed", "_former", "buffer", "world")

    def __init__(self, buffer: Buffer) -> None:
        """Hand a buffer, with no work queued on it, to the program. All ranks do so alike."""
        self.buffer = buffer
        self.world = world.current()
        self._exposed: _Exposed | None = None
        self._former: Layout | None = None
        if buffer.layout is None:
            buffer.place(parts.layout_for(None, buffer.shape, self.world.size))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.buffer.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        """The bytes of the whole array."""
        return self.size * self.dtype.itemsize

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    @property
    def layout(self) -> Layout:
        assert self.buffer.layout is not None
        return self.buffer.layout

    @property
    def dist(self) -> str:
        """The distribution, such as "BLOCK, *". A compiled call may change it."""
        return str(self.layout)

    @property
    def local_slices(self) -> tuple[Any, ...]:
        """The subscript at which `local` lies in the whole array: slices, or index arrays for CYCLIC(k)."""
        subscripts = parts.index(self._owned)[:-1]
        return tuple(slice(0, 0) if isinstance(s, slice) and s.start is None else s for s in subscripts)

    @property
    def local(self) -> NDArray[Any]:
        """This rank's elements, without halo. While any rank holds them, calls leave the layout alone."""
        if self._former is not None:  # Compiled code has the buffer, and would not notice a write.
            return np.lib.stride_tricks.as_strided(self._own_view(), writeable=False)
        if self._exposed is not None and (view := self._exposed.view()) is not None:
            return view
        values = self._own_view() if self._exposed is None else self._exposed.values
        # Views of this array have it as their base, rather than the storage, and so keep it alive.
        view = np.lib.stride_tricks.as_strided(values)
        self._exposed = _Exposed(values, weakref.ref(view))
        return view

    @local.setter
    def local(self, values: ArrayLike) -> None:
        self.local[...] = values

    @property
    def _owned(self) -> Box:
        return self.layout.owned(self.world.rank)

    def _own_view(self) -> NDArray[Any]:
        return parts.own_view(self.buffer, self.layout)

    def sync(self) -> None:
        """Take in what was written through `local`, before compiled code uses the buffer. Collective."""
        self.commit()
        if self._exposed is not None and self._exposed.view() is None:
            self._exposed = None
        facts = self.buffer.state.facts
        self._former, self.buffer.switches = self._former or facts.layout, 0
        if facts.serial:
            self.buffer.replicate()

    def restore(self) -> None:
        """Bring an old `local` up to date, once the work that followed `sync` has run. Collective."""
        former, self._former = self._former, None
        if former is None or (self._exposed is None and former is self.buffer.state.facts.layout):
            return
        if self._exposed is not None and self._exposed.view() is None:
            self._exposed = None
        moved = self.layout.mapping != former.mapping
        if moved and agreement.any_rank(self.world, "the end of a call", self._exposed is not None):
            self.buffer.place(former)
        self._refresh_local()

    def _detached_local(self) -> NDArray[Any] | None:
        """`local` if it is a copy: the storage has moved since, or has gaps that no view can skip."""
        storage = (self.buffer.folded[1] if self.buffer.folded else self.buffer).storage
        if self._exposed is None or storage is None:
            return None
        values = self._exposed.values
        return None if np.may_share_memory(values, storage.array) else values

    def _refresh_local(self) -> None:
        if (copy := self._detached_local()) is not None:
            copy[...] = self._own_view()

    def commit(self) -> Buffer:
        """The buffer, with the owners' writes in it and no other copy trusted. `local` stays valid."""
        if self.world is not world.current():
            raise ValueError(
                f"this DistArray lives on another communicator ({self.world.size} ranks) than the one in use "
                f"({world.current().size} ranks): use it under the same rt.use(comm) as made it"
            )
        buffer = self.buffer
        if self._exposed and self._former is None and (copy := self._detached_local()) is not None:
            parts.store(*parts.own_part(buffer, self.layout), copy)
        facts = buffer.state.facts
        if facts.replicated:
            buffer.replicated = False
        elif facts.copies or not facts.defined:
            buffer.touch()
        return buffer

    def _begin(self, operation: str) -> Buffer:
        buffer = self.commit()
        agreement.require_same(self.world, f"{operation} on {self.dtype}{list(self.shape)} ({self.dist})")
        parts.reserve(*parts.own_part(buffer, self.layout))
        return buffer

    def gather(self, root: int | None = None) -> Any:
        """A NumPy copy of the whole array: on every rank, or on `root` and None elsewhere. Collective."""
        if root is None:
            return self._collect(Selection(boxes.whole(self.shape), ()), "gather()")
        root, rank, size = operator.index(root), self.world.rank, self.world.size
        buffer = self._begin(f"gather(root={root})")
        if not 0 <= root < size:
            raise ValueError(f"root must be a rank from 0 to {size - 1}, not {root}")
        with agreement.shared_errors(self.world):
            result = np.empty(self.shape, self.dtype) if rank == root else None

        mapping, everything = self.layout.mapping, boxes.whole(self.shape)
        senders = mapping.holders(everything, mapping.replica(root)) if self.size else []
        shares = {peer: mapping.share(peer, everything) for peer in senders if rank in (peer, root)}
        parcels: Parcels = {
            peer: [(0, box)] for peer, box in shares.items() if box is not None and peer != root
        }
        if result is None:
            holder, own = parts.own_part(buffer, self.layout)
            Exchange(rank, size, [self.dtype], {root: [(0, own)]} if parcels else {}, {}).run(
                self.world, [holder]
            )
            return None
        Exchange(rank, size, [self.dtype], {}, parcels).run(self.world, [Buffer.wrap(result)])
        for piece in parts.own_pieces(self.layout, self.world.rank):
            result[parts.index(piece)] = buffer.view(piece)
        return result

    def __getitem__(self, key: Any) -> Any:
        """A NumPy copy, on every rank, of a basic index. Only those elements travel. Collective.

        With a DistArray among the indices, the result is one too.
        """
        if _has_distarray(key):
            return operations().read_items(self, _items(key))
        selection = select(key, self.shape)
        return self._collect(selection, f"indexing with {selection.axes}")[selection.arrange]

    def _collect(self, selection: Selection, operation: str) -> NDArray[Any]:
        buffer = self._begin(operation)
        result = np.empty(selection.shape, self.dtype)
        if result.size:
            where = selection.layout_within(self.layout)
            for piece in parts.pieces(where.owned(self.world.rank)):
                result[parts.index(piece)] = buffer.view(selection.source_of(piece))
            gathered = Buffer.wrap(result)
            gathered.place(where)
            gathered.replicated = False
            gathered.replicate()
        return result

    def __setitem__(self, key: Any, values: ArrayLike | DistArray) -> None:
        """Store values that are the same on every rank, or a DistArray. Collective."""
        if _has_distarray(key) or isinstance(values, DistArray):
            operations().store_items(self, _items(key), values)
            return
        selection = select(key, self.shape)
        buffer = self._begin(f"storing at {selection.axes}")
        arranged = np.broadcast_to(False, selection.shape)[selection.arrange]
        spread = np.broadcast_to(np.asarray(values, self.dtype), arranged.shape).reshape(selection.shape)
        turned = [slice(None) if step == 0 else step for step in selection.arrange if step is not None]
        spread = spread[tuple(turned)]
        if spread.size:
            for piece in parts.pieces(selection.layout_within(self.layout).owned(self.world.rank)):
                parts.store(buffer, selection.source_of(piece), spread[parts.index(piece)])
        if self._former is None:
            self._refresh_local()

    def take_values(self, source: Buffer) -> None:
        """Have the values that owners stored in `source`: this buffer, or one to be discarded. Collective."""
        if source is not self.buffer:
            source.place(self.layout)
            for piece in parts.own_pieces(self.layout, self.world.rank):
                parts.store(self.buffer, piece, source.view(piece))
        self.buffer.touch()
        self._refresh_local()

    def copy(self) -> DistArray:
        """A new DistArray with the same values and layout. Collective."""
        buffer = self._begin("copy()")
        twin = parts.owned_buffer(self.layout, self.dtype, self.world.rank)
        for piece in parts.own_pieces(self.layout, self.world.rank):
            parts.store(twin, piece, buffer.view(piece))
        return DistArray(twin)

    __copy__ = copy

    def __deepcopy__(self, memo: object) -> DistArray:
        return self.copy()

    def __repr__(self) -> str:
        held = ", ".join(_describe(axis) for axis in self._owned)
        return (
            f'DistArray(shape={self.shape}, dtype={self.dtype}, dist="{self.dist}"; '
            f"rank {self.world.rank} of {self.world.size} holds "
            f"{f'[{held}]' if boxes.volume(self._owned) else 'nothing'})"
        )

    def _scalar(self) -> Any:
        """Something that converts to a Python number as the whole array would, or fails to."""
        return self.gather() if self.size == 1 else np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def item(self, *index: Any) -> Any:
        """One element as a Python number, on every rank. Collective."""
        if not index:
            return self._scalar().item()
        key = _items(index[0]) if len(index) == 1 else index
        if len(key) == 1:
            key = np.unravel_index(range(self.size)[key[0]], self.shape)
        return self[key].item()

    def __bool__(self) -> bool:
        return bool(self._scalar())

    def __int__(self) -> int:
        return int(self._scalar())

    def __float__(self) -> float:
        return float(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __contains__(self, value: object) -> bool:
        return bool(np.any(self == value))

    def __reduce__(self) -> NoReturn:
        raise TypeError("a DistArray cannot be pickled: write it with rt.save, or pickle d.gather()")


def _describe(axis: boxes.Axis) -> str:
    if isinstance(axis, range):
        return f"{axis.start}:{axis.stop}"
    return f"{len(axis)} of {axis[0]}:{axis[-1] + 1}" if len(axis) else "0:0"
