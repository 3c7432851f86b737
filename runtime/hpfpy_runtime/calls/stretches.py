"""The edge of a stretch: choosing a version, running it on all ranks, and handing back what it changed."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence
from dataclasses import replace
from types import CellType
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime import engine
from hpfpy_runtime.calls import controller, mirrors, versions, views
from hpfpy_runtime.calls.exports import Export, Given, Holders, buffers_in
from hpfpy_runtime.calls.geometry import Geometry, owner_of
from hpfpy_runtime.calls.inputs import Inputs
from hpfpy_runtime.calls.lookup import UNBOUND
from hpfpy_runtime.calls.mirrors import Mirror, Overlap
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.versions import Exit, Request, Version
from hpfpy_runtime.calls.views import View
from hpfpy_runtime.data import layout, trace
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.job import floating
from hpfpy_runtime.job import world as worlds

MIN_WORK = 100_000
"""With fewer operations than this, NumPy is done before a stretch has crossed its edges."""

HOOKED_WORK = 6000
"""The same for the twin, whose hooks take many times as long as NumPy does on small arrays."""

HOOK_WORK, GATE_WORK, READ_WORK = 4000, 8000, 700
"""NumPy does so many operations in the time of a hook, a gate, and one of its reads."""

CROSSING_WORK = 10_000
"""The same for each array that a stretch takes, and for each value that it gives."""

ARRAY_WORK, PUBLISH_WORK = 3000, 15_000
"""The same for taking an array, if its version does not suit, and finding what unknown code can reach."""

COMPILING_WORK = 30_000_000
"""What a step of a script must have had to do, in all its runs, to make up for compiling it."""

UNKNOWN_TRIPS = 50
"""The turns that an estimate of work assumes for a loop whose length only the run tells."""

SPREADING_WORK = 1_000_000
"""The same on several ranks, where large arrays had better not be made on one."""

MAX_BRIEF, RETRY_BRIEF = 8, 64
"""A loop that has come back to Python too soon this many times in a row is left to Python, for a while."""

RESIDENT_BYTES = 128 << 10
"""Any work on an array of this size is compiled, if Python would first have to wait for its values.

On one rank, where nothing has to be gathered, a script's step must first have waited a few times."""

FREE_SIZE, SIZE_WORK = 800, 20_000_000
"""A step of a script gets versions of so many array operations in all, and one more for that much work."""

CAUTIOUS_VERSIONS, MAX_VERSIONS = 12, 24


class Call:
    """`call` in generated code. The `values` of the reads are None on the ranks that run no Python."""

    __slots__ = ("values",)

    def __init__(self, values: Sequence[Any] | None) -> None:
        self.values = values

    input = Given

    def held(self, read: int) -> Any:
        """What a read gave, on the ranks that have it."""
        return None if self.values is None else self.values[read]

    def append(self, read: int, item: Any) -> None:
        if self.values is not None:
            self.values[read].append(item)

    def copy(self, array: Buffer | NDArray[Any], axes: tuple[int, ...]) -> NDArray[Any]:
        """A new array for Python, with those of the buffer's axes. Collective."""
        if isinstance(array, Buffer):
            engine.flush()
            array = array.replicate()
        return array.transpose(axes).copy("K")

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


def work_of(version: Version, inputs: Inputs) -> float:
    return version.work(*inputs.parts) * inputs.longer if version.work else 0


def gain(version: Version, work: float) -> float:
    """What it saves on that much of NumPy's work, if it runs twice as fast, once its edges are paid for."""
    return min(work - MIN_WORK, 1e12) / 2 - CROSSING_WORK * version.values


def is_worthwhile(version: Version, inputs: Inputs, work: float, threshold: float) -> bool:
    if version.work is None:
        return False
    if not threshold or (work >= threshold and gain(version, work) > 0):
        return True
    return threshold <= SPREADING_WORK and is_resident(version, inputs)


def outruns_hooks(version: Version, inputs: Inputs, work: float) -> bool:
    """Whether code that has run before beats the twin on little work, without sending arrays out."""
    if version.arrays is None or work < HOOKED_WORK + READ_WORK * version.values:
        return False
    return worlds.current().size == 1 or any(type(part) is Mirror and part.stale for part in inputs.parts)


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
        try:
            fits = version.suits(inputs)
        except Overlap:
            continue
        if not fits or version.run is not None:
            return fits
        return not is_worthwhile(version, inputs, work_of(version, inputs), threshold)


def find(known: list[Version], inputs: Inputs, threshold: int) -> Version | None:
    for version in known:
        if suits(version, inputs, threshold):
            return version
        session.balance -= READ_WORK * len(inputs.values) + ARRAY_WORK * len(inputs.arrays)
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
    version.widens |= version in known
    if version.run is not None:  # A run from the cache would never have met its estimate.
        known[:] = [other for other in known if other.run or not other.is_like(version)]
    known.append(version)
    return version


class _Shared(NamedTuple):
    number: Hashable


def run(
    version: Version, inputs: Inputs, disable: frozenset[str], distributed: bool = False
) -> tuple[Exit, list[Any]]:
    """Run a version that suits. Return the exit taken, and Python's values for its outputs. Collective.

    On a single rank, kernels work in the lent arrays, which get mirrors only if launches stay queued.
    """
    parts, holders, lent = inputs.parts.copy(), Holders(), list[tuple[int, Buffer, Any]]()
    is_alone, is_leading = worlds.current().size == 1, controller.is_leading()
    if version.arrays is None:
        version.arrays = [k for k, part in enumerate(parts) if isinstance(part, _ARRAYS)]
    for k in version.arrays:
        kind = type(part := parts[k])
        if k in version.unused:
            parts[k], distributed = None, distributed or kind is DistArray
        elif kind is DistArray:
            if session.borrowed.setdefault(part.buffer, None) is None:
                part.sync()
                session.borrowed[part.buffer] = part
            parts[k], holders[part.buffer], distributed = part.buffer, part, True
        elif kind is np.ndarray and is_alone:
            buffer = parts[k] = Buffer.wrap(part)
            holders[buffer] = part
            lent.append((k, buffer, buffer.storage))
        else:
            mirror = part if kind is Mirror else Mirror(owner_of(part), Geometry.of(part))
            holders[buffer := mirror.upload()] = mirror
            mirror.stale |= k in version.stores
            parts[k] = _Shared(mirror.number) if is_leading else buffer
    serial = next(controller.numbers)
    try:
        if is_leading:
            taken, *values = _lead(version, inputs, parts, serial, disable)
        else:
            taken, *values = _execute(version, session.rehearsal or Call(inputs.values), parts, disable)
        if version.exits[taken].is_side:
            version.spent = values.pop(0)
            version.brief = version.brief + 1 if version.spent < MIN_WORK else 0
        finishes = is_alone and inputs.may_lend and engine.is_light()
        values = Export(inputs, holders, serial, distributed).all(values, finishes)
    finally:
        if lent:
            _take_back(lent, holders, version.stores)
    if session.mirrors:
        _tidy([holder for holder in holders.values() if type(holder) is Mirror], is_alone)
    return version.exits[taken], values


_ARRAYS = (np.ndarray, Mirror, DistArray)


def _take_back(lent: list[tuple[int, Buffer, Any]], holders: Holders, stores: tuple[int, ...]) -> None:
    """Give a mirror to each array that launches have yet to touch, or whose values have moved elsewhere."""
    is_pending = engine.is_queued()
    for k, buffer, storage in lent:
        if buffer.storage is not storage or (is_pending and engine.is_queued(buffer)):
            mirror = holders[buffer] = Mirror(owner_of(storage.array), Geometry.of(storage.array))
            mirror.bind(buffer)
            mirror.in_place, mirror.stale = True, k in stores


def _tidy(used: list[Mirror], is_alone: bool) -> None:
    for mirror in used:
        if mirror.stale and type(mirror.owner()) is np.memmap:
            mirror.settle()  # A file can be read in other ways.
    if is_alone and len(session.mirrors) > len(used):
        mirrors.sweep()


def _lead(version: Version, inputs: Inputs, parts: list[Any], serial: int, disable: frozenset[str]) -> Any:
    _spread(version)
    _in_hand.append(inputs)
    try:
        return controller.everywhere(_execute_shared, version.name, parts, serial, disable)
    finally:
        _in_hand.pop()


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
    result = _execute(versions.named[name], Call(_in_hand[-1].values if _in_hand else None), parts, disable)
    given = {part for part in parts if type(part) is Buffer}
    new = [buffer for buffer in buffers_in(result, {}, set()) if buffer not in given]
    controller.shared.update({(serial, k): buffer for k, buffer in enumerate(new)})
    return result


def _execute(version: Version, call: Call, parts: list[Any], disable: frozenset[str]) -> Any:
    assert version.run is not None
    handling = floating.HANDLING.set(floating.IGNORING)
    try:
        if not disable:
            return version.run(call, *parts)
        with engine.options(disable):
            return version.run(call, *parts)
    except Exception:
        with contextlib.suppress(Exception):
            engine.flush()  # What came before the error has happened.
        raise
    finally:
        floating.HANDLING.reset(handling)


def store(taken: Exit, values: list[Any], reads: Sequence[Any]) -> dict[str, Any]:
    """Write back the attributes and items among the outputs, and return the variables."""
    variables = {}
    for (how, key, of), value in zip(taken.outputs, values, strict=True):
        if value is UNBOUND:
            continue
        if of is None:
            variables[key] = value
            continue
        holder = reads[of]
        if session.rehearsal is not None:
            session.rehearsal.remember(holder)
        if how == "item":
            holder[key] = value
        else:
            setattr(holder, "cell_contents" if type(holder) is CellType else key, value)
    return variables


def finish() -> None:
    """Leave all arrays to Python, at the end of the outermost call. Collective."""
    try:
        session.private.clear()
        session.kept.clear()
        session.unsearched = 0
        if session.mirrors:
            mirrors.settle(mirrors.everyone())
    finally:
        if session.mirrors:
            for mirror in mirrors.everyone():
                mirror.drop()
        controller.everywhere(engine.end_call)
        while session.borrowed:
            if (array := session.borrowed.popitem()[1]) is not None:
                array.restore()
