"""The contract with code that we did not rewrite: before it runs, every array that it can reach is current.

An array is *private* if it was made by a stretch, or by a library that keeps nothing, and has not been
handed over since. Only a private array stays stale while unknown code runs. That spares ranks a gather.
A single rank has nothing to gather, so there no array is private, and no record of hand-overs is needed.
"""

from __future__ import annotations

import collections
import gc
import io
import itertools
import os
import sys
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType, TracebackType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime import engine
from hpfpy_runtime.calls import controller, mirrors
from hpfpy_runtime.calls.geometry import Geometry, owner_of
from hpfpy_runtime.calls.inputs import DTYPES
from hpfpy_runtime.calls.lookup import original
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.rewriting import sources

MAX_OBJECTS, FEW_OBJECTS = 5000, 16
"""What holds more objects than this is taken to reach every array: the second, where that costs nothing."""

CHEAP_BYTES = 256 << 10
"""So much can be copied back in the time of a short search."""

UNSEARCHED = 100
"""So many times after finding that, it is taken to be so still, since the search takes milliseconds."""

ATOMS = frozenset(
    {int, float, complex, bool, str, bytes, type(None), type(...), range, np.ufunc}
    | {dtype.type for dtype in DTYPES}
)
_CONTAINERS = (tuple, list, set, frozenset, collections.deque)
_TRANSPARENT = frozenset({"builtins", "collections", "functools", "itertools", "types", "argparse"})
_QUIET = frozenset({"h5py", "zarr", "logging", "_io", "io", "pathlib", "datetime", "_csv", "re", "tempfile"})
_CALLING: tuple[type, ...] = (map, filter, itertools.starmap, itertools.accumulate, itertools.filterfalse)
_CALLING += (itertools.takewhile, itertools.dropwhile, itertools.groupby)
_REFLECTION = frozenset({"globals", "eval", "exec", "modules", "_getframe"})
_BY_ANY_NAME = frozenset({"getattr", "vars", "__dict__"})
_readers: dict[tuple[int, frozenset[str]], FunctionType] = {}
_leaves: set[type] = set()
"""Further types whose values are known to reach nothing."""


@dataclass(slots=True)
class Reach:
    """The `arrays` and the user's `objects` within some values, and whether using the values may run the
    user's or unknown code."""

    arrays: list[NDArray[Any]]
    objects: list[Any]
    users_code: bool = False
    unknown_code: bool = False
    everything: bool = False
    count: int = 0


def package(kind: Any) -> str:
    return str(getattr(kind, "__module__", "")).partition(".")[0]


def is_library_code(value: Any) -> bool:
    """Whether it is one of NumPy's functions, or one that Cython made. They hold nothing of the user's."""
    return type(value) is type(np.sum) or type(value).__name__.endswith("cython_function_or_method")


@cache
def _names(code: CodeType) -> frozenset[str]:
    return frozenset(name for part in sources.nested_code(code) for name in part.co_names)


def reach(values: Iterable[Any], is_brief: bool = False) -> Reach:
    """If it `is_brief`, the search serves only to leave other arrays where they are."""
    found, pending = Reach([], []), [*values]
    seen: set[int] = set()
    while pending and not found.everything:
        value = pending.pop()
        if (kind := type(value)) in ATOMS or kind in _leaves or id(value) in seen:
            continue
        seen.add(id(value))
        if kind is np.ndarray and not value.dtype.hasobject:
            found.arrays.append(value)
        else:
            pending += _inside(value, found)
        if len(seen) > MAX_OBJECTS or (
            is_brief and len(seen) == FEW_OBJECTS and pending and _is_all_at_hand()
        ):
            found.everything = True
    found.count = len(seen)
    return found


def _is_all_at_hand() -> bool:
    return not has_privacy() and mirrors.bytes_apart() <= CHEAP_BYTES


def _inside(value: Any, found: Reach) -> Iterable[Any]:
    value = original(value)
    kind = type(value)
    if kind in _CONTAINERS:
        return () if ATOMS.issuperset(map(type, value)) else value
    if isinstance(value, np.ndarray):
        found.arrays.append(value)
        plain = np.asarray(value)
        members: Iterable[Any] = iter(plain.reshape(-1)) if value.dtype.kind == "O" else ()
        if value.dtype.hasobject and value.dtype.names:
            members = [plain[name] for name in value.dtype.names]
        return members if kind is np.ndarray else [*members, kind, *getattr(value, "__dict__", {}).values()]
    if isinstance(value, np.void):  # A record is a view of its array.
        return [value.base]
    found.unknown_code |= isinstance(value, bytearray | io.BytesIO)  # Arrays may lie in it.
    found.unknown_code |= kind in _CALLING  # Its function may write.
    if kind is FunctionType:
        found.objects.append(value)
        return _seen_by(value, found) if sources.is_users(value) else [vars(value).get("__wrapped__")]
    if isinstance(value, type):
        return [member for base in value.__mro__ if sources.is_users(base) for member in vars(base).values()]
    if isinstance(value, ModuleType):
        return list(vars(value).values()) if sources.is_users(value) else ()
    if kind in (CodeType, FrameType, TracebackType) or is_library_code(value):
        return ()
    if sources.is_users(kind):
        found.objects += [value] * hasattr(kind, "__weakref__")
        found.unknown_code |= any(
            package(b) not in _TRANSPARENT and not sources.is_users(b) for b in kind.__mro__
        )
        return [kind, *gc.get_referents(value)]
    if (home := package(kind)) in _TRANSPARENT:
        return gc.get_referents(value)
    if home == "tqdm":
        return [getattr(value, "iterable", None)]
    is_plain = isinstance(value, np.dtype | np.generic) or kind.__module__.startswith("numpy.random")
    found.unknown_code |= home not in _QUIET and not is_plain
    if is_plain:
        _leaves.add(kind)
    return ()


def _seen_by(function: FunctionType, found: Reach) -> list[Any]:
    """What a function can get at without being given it."""
    found.users_code = True
    names = _names(function.__code__)
    found.everything |= not names.isdisjoint(_REFLECTION)
    inside = [function.__closure__, function.__defaults__, function.__kwdefaults__, function.__dict__]
    spaces = [function.__globals__]
    for k, space in enumerate(spaces):  # grows while it is read
        is_open = k and not names.isdisjoint(_BY_ANY_NAME)
        for value in list(space.values()) if is_open else [space[name] for name in names if name in space]:
            if not isinstance(value, ModuleType):
                inside.append(value)
            elif sources.is_users(value) and not any(vars(value) is other for other in spaces):
                spaces.append(vars(value))
    return inside


def has_privacy() -> bool:
    return (world := worlds.current()).size > 1 or world.force_parallel


def own(array: NDArray[Any]) -> None:
    """Note that nothing but rewritten code can reach a new array."""
    if has_privacy():
        key, private = id(owner := owner_of(array)), session.private
        private[key] = weakref.ref(owner, lambda _: private.pop(key, None))


def is_idle() -> bool:
    """Whether there is nothing to make current, nor any privacy to lose."""
    return not session.mirrors and not session.private


def show(array: NDArray[Any]) -> None:
    """Make current the elements of an array that will only be read."""
    for mirror in mirrors.meeting(array, owner_of(array)):
        if mirror.stale:
            mirror.fetch(Geometry.of(array).within(mirror.where), array.shape)


def lend(found: Reach, only_read: bool = False) -> None:
    """Prepare for code that keeps nothing."""
    if found.everything:
        everything()
    if not session.mirrors:
        return
    for array in found.arrays:
        if array.base is None and not session.is_tangled and id(array) not in session.mirrors:
            continue
        if only_read:
            show(array)
        else:
            for mirror in mirrors.meeting(array, owner_of(array)):
                mirror.settle()


def keep(values: Iterable[Any]) -> None:
    """Note that unknown code may hold on to the values, and look into them whenever it runs."""
    for value in values if has_privacy() else ():
        kind = type(value)
        if kind in ATOMS or isinstance(value, ModuleType):
            continue
        if kind is tuple:
            keep(value)
        elif kind is MethodType:
            keep((value.__self__, value.__func__))
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            session.private.pop(id(owner_of(value)), None)
        elif (
            kind in (list, dict) or package(kind) in _TRANSPARENT or sources.is_users(kind) or callable(value)
        ):
            _remember(value)


def keep_globals(space: dict[str, Any], names: frozenset[str]) -> None:
    """Unknown code may have a function that reads these globals."""
    if (key := (id(space), names)) not in _readers:
        _readers[key] = FunctionType((lambda: None).__code__.replace(co_names=tuple(names)), space)
    keep([_readers[key]])


def forget(array: NDArray[Any]) -> None:
    """Let go of an array that has no mirror."""
    session.kept.pop(id(array), None)
    session.private.pop(id(array), None)


def _remember(value: Any) -> None:
    key, kept = id(value), session.kept
    if key not in kept:
        try:
            kept[key] = weakref.ref(value, lambda _: kept.pop(key, None))
        except TypeError:
            prune()
            kept[key] = [value]


def prune() -> None:
    """Containers take no weak references, so we let go of those that only we still hold."""
    # The later may hold the earlier. The collector may drop some at any allocation, even inside `list`.
    for key, held in reversed(session.kept.copy().items()):
        if type(held) is list and held and sys.getrefcount(held[0]) <= 2:
            session.kept.pop(key, None)
            held.clear()


def publish() -> None:
    """Prepare for unknown code, which may read and write whatever it has ever been given."""
    prune()
    if is_idle():
        return
    if session.unsearched:
        session.unsearched -= 1
        drain()
        everything()
    if session.private and session.kept:
        found = reach([held[0] if type(held) is list else held() for held in list(session.kept.values())])
        if found.everything:
            session.unsearched = UNSEARCHED * (found.count > MAX_OBJECTS)
            everything()
        if found.users_code:
            drain()  # It may read a clock.
        for array in found.arrays:
            session.private.pop(id(owner_of(array)), None)
    for mirror in mirrors.everyone():
        if mirror.key not in session.private:
            mirror.settle()


def drain() -> None:
    """Wait for the work that is queued."""
    if engine.is_queued():
        controller.everywhere(engine.flush)


def everything() -> None:
    """Prepare for code that can reach all, and of whose doings we hear nothing."""
    session.private.clear()
    mirrors.settle(mirrors.everyone())


def _before_fork() -> None:
    if session.depth and not session.busy:
        everything()


def _in_child() -> None:
    session.plain |= controller.is_in_charge()
    controller.abdicate()


os.register_at_fork(before=_before_fork, after_in_child=_in_child)
