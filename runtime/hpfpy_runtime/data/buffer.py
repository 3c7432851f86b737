"""A global array as one rank sees it: shared facts about it, and local storage for part of it."""

from __future__ import annotations

import itertools
import operator
import time
import weakref
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from hpfpy_runtime.data import boxes, exchange, storage, trace
from hpfpy_runtime.data.boxes import Block, Box
from hpfpy_runtime.data.folding import Folding
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.state import Everywhere, Facts, State, intern
from hpfpy_runtime.job import world as worlds

transient: dict[int, weakref.ref[Buffer]] = {}
"""The buffers with pins or copies that lapse when the call ends."""

_versions = itertools.count()


class Buffer:
    """Owners always hold current values; other copies count only while the facts say so.

    Methods do not run the engine's queue: code outside the engine flushes it first. Attributes are
    facts that all ranks share, so all ranks must set them alike. `version` is renewed whenever the
    values may have changed during a call: by the engine, by `touch`, and by the setters.

    A cyclic array may be `folded`: it then has no storage, and a twin holds this rank's part without gaps.
    Reserving any room unfolds it. `switches` counts how often launches wanted it the other way.
    If it `is_result`, its memory is NumPy's where that costs nothing, so that Python needs no copy.
    """

    __slots__ = (
        "__weakref__",
        "dtype",
        "folded",
        "is_result",
        "shape",
        "state",
        "storage",
        "switches",
        "version",
        "wrapped",
        "zeroed",
    )

    def __init__(self, shape: Sequence[int], dtype: DTypeLike, replicated: bool = False) -> None:
        self.state = initial_state(tuple(shape), np.dtype(dtype), replicated)
        facts = self.state.facts
        self.shape, self.dtype = facts.shape, facts.dtype
        self.storage: storage.Storage | None = None
        self.folded: tuple[Folding, Buffer] | None = None
        self.switches = 0
        self.wrapped = self.is_result = False
        self.zeroed = False
        self.version = next(_versions)

    @classmethod
    def zeros(cls, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        """All zero, and so replicated without taking any memory."""
        buffer = cls(shape, dtype, True)
        buffer.zeroed = True
        return buffer

    @classmethod
    def wrap(cls, array: NDArray[Any]) -> Buffer:
        """A replicated buffer whose storage is `array`: aligned, native, of unit stride in its last axis."""
        buffer = cls(array.shape, array.dtype, True)
        buffer.storage = storage.Storage(array)
        buffer.wrapped = True
        return buffer

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def layout(self) -> Layout | None:
        """Who owns what; None until first placed."""
        return self.state.facts.layout

    @property
    def defined(self) -> bool:
        return self.state.facts.defined

    @defined.setter
    def defined(self, value: bool) -> None:
        self._change(defined=value, replicated=value and (self.replicated or self.layout is None), copies=())

    @property
    def replicated(self) -> bool:
        """Whether every rank holds every value. Clear it before owners write their parts."""
        return self.state.facts.replicated

    @replicated.setter
    def replicated(self, value: bool) -> None:
        assert value or self.layout is not None, "an array needs owners before its copies are forgotten"
        self._change(replicated=value, defined=self.defined or value, copies=())

    @property
    def serial(self) -> bool:
        """Whether Python code holds an alias of the storage. Setting it replicates, which is collective."""
        return self.state.facts.serial

    @serial.setter
    def serial(self, value: bool) -> None:
        if value:
            self.replicate()
        self._change(serial=value)

    def view(self, box: Box) -> NDArray[Any]:
        """The local storage for a box of ranges. Views taken earlier go stale if the storage must grow."""
        if not boxes.volume(box):
            return np.empty(boxes.shape_of(box), self.dtype)
        if not self.wrapped and worlds.current().comm is None:
            return _stand_in(boxes.shape_of(box), self.dtype)
        holder, box = self.locate(box)
        return holder.reserve([box], padded=self.layout is not None).view(box)

    def locate(self, box: Box) -> tuple[Buffer, Box]:
        """Where a non-empty box is kept: in the twin if that has it all, or else here."""
        if self.folded is not None:
            how, twin = self.folded
            if (folded := how.fold(worlds.current().rank, box)) is not None:
                return twin, folded
        return self, box

    def twin(self, how: Folding) -> Buffer:
        """The folded array, of which this rank has its part: the one that is kept, or else a copy."""
        if self.folded is not None and self.folded[0].cyclic.mapping == how.cyclic.mapping:
            return self.folded[1]
        self._unfold()
        twin, world = Buffer(self.shape, self.dtype), worlds.current()
        twin.zeroed, own = self.zeroed, how.owned(world.rank)
        if boxes.volume(own) and world.comm is not None:
            target = twin.reserve([own], padded=True)
            if self.defined and self.storage is not None:
                source = self.reserve([how.hull(world.rank)])
                for block, subscript in how.subscripts(world.rank, source.origin):
                    target.view(block)[...] = source.array[subscript]
        return twin

    def keep_folded(self, how: Folding, twin: Buffer) -> None:
        """Have the values of the twin, and no copies of other ranks' elements."""
        self.folded = how, twin
        if self.wrapped:
            self._unfold()
        else:
            self.storage = None

    def _unfold(self) -> None:
        if self.folded is None:
            return
        (how, twin), self.folded, world = self.folded, None, worlds.current()
        if boxes.volume(how.owned(world.rank)) and world.comm is not None:
            target = self.reserve([how.hull(world.rank)], padded=True)
            for block, subscript in how.subscripts(world.rank, target.origin):
                target.array[subscript] = twin.view(block)

    def place(self, layout: Layout, pin: bool = False) -> None:
        """Change the layout; the engine keeps a pinned one until the call ends. Collective."""
        if layout.shape != self.shape:
            raise ValueError(f"a layout for shape {layout.shape} does not fit an array of shape {self.shape}")
        home = self.state.facts.home
        if home is not None and home.mapping != layout.mapping:
            if self.state.facts.volume:
                self._transfer(layout)
            self._change(copies=())
        self._change(layout=layout, pinned=pin)

    def vacate(self) -> Buffer:
        """A buffer that takes over the storage, so that this one can have new storage for another layout."""
        self._unfold()
        if self.wrapped or self.serial:
            return self
        former = Buffer(self.shape, self.dtype)
        former.storage, former.zeroed, self.storage = self.storage, self.zeroed, None
        return former

    def fetch(self, box: Box) -> None:
        """Make a box valid on every rank. Collective."""
        if self.state.facts.home is not None and boxes.volume(box):
            block = boxes.hull([box])
            self._transfer(block)
            self.assume(intern(self.state.facts.with_copy(Everywhere(block))))

    def replicate(self) -> NDArray[Any]:
        """The whole array on every rank, as its storage: C-contiguous unless wrapped. Collective."""
        self._unfold()
        held = self.storage
        if held is None or not held.complete or not (self.wrapped or held.array.flags.c_contiguous):
            held = None if worlds.current().comm is None else self._dense()
        if not self.replicated:
            self.fetch(boxes.whole(self.shape))
            self._change(defined=True, replicated=True, copies=())
        return _stand_in(self.shape, self.dtype) if held is None else held.array

    def touch(self) -> None:
        """Forget copies, after owners changed their values, or all ranks alike if replicated."""
        self.defined = True

    def written_everywhere(self) -> None:
        """Note that all ranks, which have all of it, have changed it alike."""
        if self.replicated:
            self.renew()
        else:
            self._change(defined=True, replicated=True, copies=())

    def renew(self) -> None:
        self.version = next(_versions)

    def settle(self) -> None:
        """Forget what holds only during a call: the pin, and copies that users could outdate."""
        facts = self.state.facts
        self.state = _settled(self.state, self.wrapped or facts.serial or facts.layout is None)

    def assume(self, state: State) -> None:
        self.state = state
        if state.transient and id(self) not in transient:
            key = id(self)
            transient[key] = weakref.ref(self, lambda _: transient.pop(key, None))

    def reserve(self, wanted: Sequence[Box], padded: bool = False, request: object = None) -> storage.Storage:
        """Make room for non-empty boxes. Repeating a `request`, which stands for them, is free."""
        held = self.storage
        if held is not None and (held.complete or request in held.served):
            return held
        if self.folded is not None:
            self._unfold()
            held = self.storage
        if held is None and self.is_result and not padded:
            make = np.zeros if self.zeroed else np.empty
            held = self.storage = storage.Storage(make(self.shape, self.dtype))
        elif held is None:
            held = self.storage = storage.allocate(self.shape, self.dtype, wanted, self.zeroed, padded)
        elif not all(boxes.contains(held.block, box) for box in wanted):
            held = self._regrow([*wanted, *held.used], padded)
        if not held.complete:
            for box in wanted:
                held.use(boxes.hull([box]))
            held.complete = held.used == [boxes.whole(self.shape)]
            if request is not None:
                held.serve(request)
        return held

    def _regrow(self, wanted: Sequence[Box], padded: bool) -> storage.Storage:
        old, new = self.storage, storage.allocate(self.shape, self.dtype, wanted, self.zeroed, padded)
        for box in old.used if old is not None else ():
            assert old is not None
            new.use(boxes.hull([box]))
            new.view(box)[...] = old.view(box)
        self.storage = new
        return new

    def _dense(self) -> storage.Storage:
        everything = boxes.whole(self.shape)
        held = self.storage
        if held is None or held.block != everything or not held.array.flags.c_contiguous:
            self._regrow([everything], padded=False)
        return self.reserve([everything])

    def _change(self, **changes: Any) -> None:
        self.assume(intern(self.state.facts._replace(**changes)))
        self.renew()

    def _transfer(self, goal: Layout | Block) -> None:
        world, state, started = worlds.current(), self.state, time.perf_counter()
        if world.size == 1:
            return
        moved, source = isinstance(goal, Layout), self
        if (
            isinstance(goal, Layout)
            and world.comm is not None
            and storage.is_renewed(state.facts.nbytes, world.size)
        ):
            source = self.vacate()
            for box in exchange.staying(state.facts, goal, boxes.whole(self.shape), world.rank):
                target, origin = self.reserve([goal.owned(world.rank)], padded=True), source.reserve([box])
                target.array[boxes.index(box, target.origin)] = origin.view(box)
        _plan(state, goal, world.rank, world.size).run(world, [source], [self])
        world.counts.reorganizations += moved
        if trace.recordings:
            wait = time.perf_counter() - started
            traffic = trace.traffic(world, lambda rank: _plan(state, goal, rank, world.size))
            kind, line = "reorganize" if moved else "gather", trace.current_line()
            trace.emit(trace.Transfer(kind, traffic, moved, line=line, start=started, wait=wait))

    def __repr__(self) -> str:
        where = "replicated" if self.replicated else f"({self.layout})" if self.defined else "undefined"
        return f"<Buffer {self.dtype}{list(self.shape)} {where}>"


def stamp(buffers: Sequence[Buffer]) -> object:
    """Equal to an earlier stamp only if the values are the same, and then on every rank."""
    return [object() if buffer.state.facts.serial else buffer.version for buffer in buffers]


@lru_cache(maxsize=1024)
def initial_state(
    shape: tuple[int, ...], dtype: np.dtype[Any], replicated: bool = False, scratch: bool = False
) -> State:
    shape = tuple(map(operator.index, shape))
    if min(shape, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    return intern(Facts(shape, dtype, defined=replicated, replicated=replicated, scratch=scratch))


@lru_cache(maxsize=1024)
def _settled(state: State, stays_replicated: bool) -> State:
    replicated = state.facts.replicated and stays_replicated
    return intern(state.facts._replace(pinned=False, copies=(), replicated=replicated))


@lru_cache(maxsize=128)
def _plan(state: State, goal: Layout | Block, rank: int, size: int) -> exchange.Exchange:
    facts = state.facts
    if isinstance(goal, Layout):
        demand = exchange.move(0, facts, goal, boxes.whole(facts.shape))
        part = partial(exchange.satisfy, [demand], size=size, dtypes=[facts.dtype])
        return exchange.transposing(part, filter(None, (facts.home, goal)), size)(rank)
    return exchange.gather([(0, facts, [goal])], rank, size, [facts.dtype])


def _stand_in(shape: tuple[int, ...], dtype: np.dtype[Any]) -> NDArray[Any]:
    """Ones that take no memory, for dry runs."""
    return np.ndarray(shape, dtype, np.ones(1, dtype), 0, (0,) * len(shape))


def settle_all() -> None:
    """End the call for every buffer that has something to forget."""
    while transient:
        if (buffer := transient.popitem()[1]()) is not None:
            buffer.settle()
