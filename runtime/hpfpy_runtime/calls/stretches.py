"""The edge of a stretch: choosing a version, running it on all ranks, and handing back what it changed."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Iterator
from dataclasses import replace
from types import CellType
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime import engine
from hpfpy_runtime.calls import controller, handover, mirrors, versions, views
from hpfpy_runtime.calls.geometry import Geometry, owner_of
from hpfpy_runtime.calls.inputs import UNBOUND, Inputs, is_permutation
from hpfpy_runtime.calls.mirrors import Mirror, Overlap
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.versions import Exit, Request, Version
from hpfpy_runtime.calls.views import Reshaped, View
from hpfpy_runtime.data import layout, trace
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.job import world as worlds

MIN_WORK = 100_000
"""With fewer operations than this, NumPy is done before a stretch has crossed its edges."""

COMPILING_WORK = 30_000_000
"""What a step of a script must have had to do, in all its runs, to make up for compiling it."""

UNKNOWN_TRIPS = 50
"""The turns that an estimate of work assumes for a loop whose length only the run tells."""

SPREADING_WORK = 1_000_000
"""The same on several ranks, where large arrays had better not be made on one."""

MAX_BRIEF, RETRY_BRIEF = 8, 64
"""A loop that has come back to Python too soon this many times in a row is left to Python, for a while."""

RESIDENT_BYTES = 128 << 10
"""Any work on an array of this size is compiled, if Python would first have to wait for its values."""

CAUTIOUS_VERSIONS, MAX_VERSIONS = 12, 24


class Given(NamedTuple):
    """Stands for the value that a read gave."""

    read: int


class Call:
    """`call` in generated code. `inputs` is None on the ranks that run no Python."""

    __slots__ = ("inputs",)

    def __init__(self, inputs: Inputs | None) -> None:
        self.inputs = inputs

    input = Given

    def held(self, read: int) -> Any:
        """What a read gave, on the ranks that have it."""
        return None if self.inputs is None else self.inputs.values[read]

    def append(self, read: int, item: Any) -> None:
        if self.inputs is not None:
            self.inputs.values[read].append(item)

    def place(self, buffer: Buffer, where: layout.Layout) -> None:
        """Obey a directive."""
        if not (buffer.state.facts.pinned and buffer.layout and buffer.layout.mapping == where.mapping):
            engine.flush()
            buffer.place(where, pin=True)

    def format_of(self, kind: str, argument: Any) -> layout.Format:
        if isinstance(argument, Buffer | View):
            engine.flush()
            view = views.as_view(argument)
            argument = Geometry.of(whole := view.buffer.replicate()).viewed(view).array(whole)
        return layout.Format(kind, np.asarray(argument).tolist())


def is_resident(version: Version, inputs: Inputs) -> bool:
    return any(
        type(part) is DistArray or (type(part) is Mirror and part.stale and part.nbytes >= RESIDENT_BYTES)
        for k, part in enumerate(inputs.parts)
        if k not in version.unused
    )


def is_worthwhile(version: Version, inputs: Inputs, threshold: float) -> bool:
    if version.work is None:
        return False
    return not threshold or version.work(*inputs.parts) >= threshold or is_resident(version, inputs)


def is_repeated(version: Version, inputs: Inputs, error: Exception) -> bool:
    """Whether Python should run a failed stretch again, to raise the error in its own words and with all
    variables set. That is done if the stretch is short, and nothing has happened."""
    is_cheap = version.work is None or version.work(*inputs.parts) < COMPILING_WORK
    return is_cheap and version.is_repeatable and not isinstance(error, OverflowError | AssertionError)


def is_resting(version: Version) -> bool:
    if version.brief >= MAX_BRIEF:
        version.brief = version.brief + 1 if version.brief < RETRY_BRIEF else MAX_BRIEF - 1
    return version.brief >= MAX_BRIEF


def suits(version: Version, inputs: Inputs, threshold: int) -> bool:
    """Whether the version applies, and is not a mere estimate of work that now deserves code."""
    while True:
        with contextlib.suppress(Overlap):
            fits = version.suits(inputs)
            return fits and (version.run is not None or not is_worthwhile(version, inputs, threshold))


def find(known: list[Version], inputs: Inputs, threshold: int) -> Version | None:
    for version in known:
        if suits(version, inputs, threshold):
            return version
    return None


def obtain(known: list[Version], request: Request) -> Version:
    """Come by a version for the request, whose reads `request.inputs` then holds. Not collective."""
    if len(known) >= MAX_VERSIONS:
        reason = "its types or shapes keep changing"
        request.inputs.restart()
        return Version((), (Exit(request.position, reason=reason),), lambda: True)
    request = replace(versions.with_history(request, known), cautious=len(known) >= CAUTIOUS_VERSIONS)
    with trace.interval("compile"):
        source = session.rehearsal or versions
        version: Version = source.obtain(
            request, lambda other: suits(other, request.inputs, request.threshold)
        )
    known.append(version)
    return version


class _Shared(NamedTuple):
    number: Hashable


def run(
    version: Version, inputs: Inputs, disable: frozenset[str], distributed: bool = False
) -> tuple[Exit, list[Any]]:
    """Run a version that suits. Return the exit taken, and Python's values for its outputs. Collective."""
    parts, is_leading = inputs.parts.copy(), controller.is_leading()
    holders: dict[Buffer, Mirror | DistArray] = {}
    for k, part in enumerate(parts):
        if k in version.unused:
            parts[k], distributed = None, distributed or type(part) is DistArray
        elif type(part) is Mirror:
            holders[buffer := part.upload()] = part
            part.stale |= k in version.stores
            parts[k] = _Shared(part.number) if is_leading else buffer
        elif type(part) is DistArray:
            if session.borrowed.setdefault(part.buffer, None) is None:
                part.sync()
                session.borrowed[part.buffer] = part
            parts[k], holders[part.buffer], distributed = part.buffer, part, True
    serial = next(controller.numbers)
    if is_leading:
        _spread(version)
        _in_hand.append(inputs)
        try:
            result = controller.everywhere(_execute_shared, version.name, parts, serial, disable)
        finally:
            _in_hand.pop()
    else:
        result = _execute(
            version, Call(inputs) if session.rehearsal is None else session.rehearsal, parts, disable
        )
    taken, *values = result
    if version.exits[taken].is_side:
        version.brief = version.brief + 1 if values.pop(0) < MIN_WORK else 0
    values = _Export(inputs, holders, serial, distributed).all(values)
    for holder in holders.values():
        if type(holder) is Mirror and holder.stale and type(holder.owner()) is np.memmap:
            holder.settle()  # A file can be read in other ways.
    if not is_leading and len(session.mirrors) > len(holders):
        mirrors.sweep()
    return version.exits[taken], values


_in_hand: list[Inputs] = []


def _spread(version: Version) -> None:
    """Have the other ranks load the version, once."""
    loaded = worlds.current().caches.setdefault(_spread, set())
    if version.name not in loaded:
        assert version.artifact is not None
        controller.everywhere(_load, version.name, version.artifact)
        loaded.add(version.name)


def _load(name: str, artifact: versions.Artifact) -> None:
    with trace.interval("compile"):
        versions.named[name] = versions.spread(artifact)


def _execute_shared(name: str, parts: list[Any], serial: int, disable: frozenset[str]) -> Any:
    parts = [controller.shared[part.number] if type(part) is _Shared else part for part in parts]
    result = _execute(versions.named[name], Call(_in_hand[-1] if _in_hand else None), parts, disable)
    given = {part for part in parts if type(part) is Buffer}
    new = dict.fromkeys(buffer for buffer, _ in _handles(result, set()) if buffer not in given)
    controller.shared.update({(serial, k): buffer for k, buffer in enumerate(new)})
    return result


def _execute(version: Version, call: Call, parts: list[Any], disable: frozenset[str]) -> Any:
    assert version.run is not None
    try:
        with np.errstate(all="ignore"), engine.options(disable) if disable else contextlib.nullcontext():
            return version.run(call, *parts)
    except Exception:
        with contextlib.suppress(Exception):
            engine.flush()  # What came before the error has happened.
        raise


def _handles(value: Any, seen: set[int]) -> Iterator[tuple[Buffer, Any]]:
    kind = type(value)
    if kind is Buffer:
        yield value, value
    elif kind is View or kind is Reshaped:
        yield value.buffer, value
    elif kind in (tuple, list, dict) and id(value) not in seen:
        seen.add(id(value))
        for item in value.values() if kind is dict else value:
            yield from _handles(item, seen)


class _Export:
    """Turns what generated code returns into Python's own objects: DistArrays if `distributed`."""

    def __init__(
        self, inputs: Inputs, holders: dict[Buffer, Mirror | DistArray], serial: int, distributed: bool
    ) -> None:
        self.inputs, self.holders, self.serial, self.distributed = inputs, holders, serial, distributed
        self.arrays = inputs.arrays
        self.done: dict[int, Any] = {}

    def all(self, values: list[Any]) -> list[Any]:
        new: dict[Buffer, tuple[int, ...] | None] = {}
        for buffer, handle in _handles(values, set()):
            if buffer not in self.holders:
                new[buffer] = new.get(buffer) or _order(handle)
        for k, (buffer, order) in enumerate(new.items()):
            if self.distributed and buffer.ndim:
                engine.flush()
                self.holders[buffer] = DistArray(buffer)
            else:
                array = mirrors.adopt(buffer, (self.serial, k), order)
                handover.own(array)
                self.holders[buffer] = session.mirrors[id(owner_of(array))][0]
                self.arrays = [array, *self.arrays]
        return [self.one(value) for value in values]

    def one(self, value: Any) -> Any:
        kind = type(value)
        if kind is Given:
            return self.inputs.values[value.read]
        if kind not in (tuple, list, dict, Buffer, View, Reshaped):
            return value
        if id(value) not in self.done:
            self.done[id(value)] = value
            if kind is tuple:
                self.done[id(value)] = tuple([self.one(item) for item in value])
            elif kind is list or kind is dict:
                for key in list(value) if kind is dict else range(len(value)):
                    value[key] = self.one(value[key])
            else:
                self.done[id(value)] = self.array(value)
        return self.done[id(value)]

    def array(self, handle: Buffer | View | Reshaped) -> Any:
        holder = self.holders[handle if isinstance(handle, Buffer) else handle.buffer]
        if isinstance(holder, DistArray):
            return holder if isinstance(handle, Buffer) else _copied(holder, handle)
        owner = holder.owner()
        assert owner is not None
        if isinstance(handle, Buffer) and holder.is_owner:
            return owner
        where = holder.where if isinstance(handle, Buffer) else holder.where.viewed(handle)
        if isinstance(handle, Buffer) or (isinstance(handle, View) and not handle.new):
            for array in self.arrays:
                if type(array) is not DistArray and array.shape == where.shape and _is_at(array, where):
                    return array
        view = where.view_of(owner)
        given = (a for a in self.inputs.arrays if type(a) is not DistArray and owner_of(a) is owner)
        if not getattr(handle, "writeable", True) or not next(given, owner).flags.writeable:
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


def store(taken: Exit, values: list[Any], inputs: Inputs, assign: Callable[[dict[str, Any]], None]) -> None:
    """Write back the outputs. `assign` sets variables of the frame."""
    outputs = [pair for pair in zip(taken.outputs, values, strict=True) if pair[1] is not UNBOUND]
    if variables := {output.key: value for output, value in outputs if output.of is None}:
        assign(variables)
    for (how, key, of), value in outputs:
        if of is not None:
            holder = inputs.values[of]
            if session.rehearsal is not None:
                session.rehearsal.remember(holder)
            if how == "item":
                holder[key] = value
            else:
                setattr(holder, "cell_contents" if type(holder) is CellType else key, value)


def finish() -> None:
    """Leave all arrays to Python, at the end of the outermost call. Collective."""
    try:
        session.private.clear()
        session.kept.clear()
        mirrors.settle_all()
    finally:
        for mirror in mirrors.everyone():
            mirror.drop()
        controller.everywhere(engine.end_call)
        while session.borrowed:
            if (array := session.borrowed.popitem()[1]) is not None:
                array.restore()
