"""All that a call can reach, walked alike on every rank: to compare it, and to repeat the changes to it."""

from __future__ import annotations

import array as packed
import collections
import dis
import operator
import pickle
import random
import sys
from collections.abc import Mapping
from functools import cache, partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from hpfpy_runtime.calls import lookup
from hpfpy_runtime.calls.geometry import Geometry, is_writeable, owner_of
from hpfpy_runtime.calls.handover import ATOMS
from hpfpy_runtime.calls.lookup import UNBOUND
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.rewriting import sources

_SEQUENCES = (list, collections.deque)
_BYTES = (bytearray, packed.array)
_OF_DATA = ("numpy.ma", "numpy.polynomial", "scipy.sparse", "scipy.interpolate", "collections")
"""The packages whose objects keep the user's data in their attributes."""

_BY_ANY_NAME = frozenset({"getattr", "vars", "__dict__", "asdict", "astuple"})


def summary(value: Any) -> str:
    """Text that is equal for values that are, in every element. A container shows only its length."""
    if isinstance(value, np.ndarray):
        contents = "" if value.dtype.hasobject else _checksum(np.asarray(value))
        return f"{value.dtype}{list(value.shape)} {value.strides} {contents}"
    if type(value) is DistArray:
        return f"DistArray {value.dtype}{list(value.shape)}"
    if type(value) in ATOMS or isinstance(value, np.generic | slice):
        return repr(value) if type(value) is not int else hex(value) if abs(value) >> 64 else str(value)
    if type(value) in (set, frozenset):
        return str(sorted(map(summary, value)))
    sized = isinstance(value, tuple | dict) or type(value) in _SEQUENCES
    return f"{type(value).__name__} of {len(value)}" if sized else type(value).__name__


def _checksum(array: NDArray[Any]) -> str:
    digest = xxhash.xxh3_64()
    if array.dtype.names:  # Padding is arbitrary, between fields and in long doubles.
        return "".join(_checksum(array[name]) for name in array.dtype.names)
    if array.dtype.char in "gG":
        array = array.astype(complex)
    if array.flags.forc:
        digest.update(array.ravel("K").view(np.uint8).data)
    else:
        for part in np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], buffersize=1 << 16):
            digest.update(np.asarray(part).tobytes())
    return digest.hexdigest()


@cache
def _mentions(code: CodeType) -> tuple[tuple[str, ...], tuple[str, ...], frozenset[str]]:
    """The globals that the code reads, those that it assigns, and the attributes that it names."""
    found = [(i.opname, i.argval) for part in sources.nested_code(code) for i in dis.get_instructions(part)]
    reads = dict.fromkeys(name for op, name in found if op in ("LOAD_GLOBAL", "LOAD_NAME"))
    stores = dict.fromkeys(name for op, name in found if op in ("STORE_GLOBAL", "DELETE_GLOBAL"))
    return tuple(reads), tuple(stores), frozenset(n for op, n in found if "ATTR" in op or "METHOD" in op)


class _Globals:
    """Some of a module's variables, or of the attributes of an object or a class."""

    def __init__(self, space: Any, names: tuple[str, ...]) -> None:
        self.kind = space if isinstance(space, type) else None
        self.space, self.names = vars(space) if self.kind else space, names

    def assign(self, name: str, value: Any) -> None:
        if value is self.space.get(name, UNBOUND):
            return
        if self.kind:
            delattr(self.kind, name) if value is UNBOUND else setattr(self.kind, name, value)
        else:
            self.space.pop(name) if value is UNBOUND else self.space.update({name: value})


def _is_generator(value: Any) -> bool:
    return isinstance(value, random.Random) or (
        "numpy.random" in sys.modules and isinstance(value, np.random.Generator | np.random.RandomState)
    )


def state_of(holder: Any) -> Any:
    """What `restore` needs to put an object back. If it holds references, a dict of them."""
    kind = type(holder)
    if kind is _Globals:
        return {name: holder.space.get(name, UNBOUND) for name in holder.names}
    if kind is CellType:
        return {"cell_contents": lookup.attribute(holder, "cell_contents")}
    if isinstance(holder, dict):
        return dict(holder)
    if isinstance(holder, _SEQUENCES):
        return dict(enumerate(holder))
    if _is_of_objects(holder):
        return dict(enumerate(holder.flat))
    if isinstance(holder, set):
        return frozenset(holder)
    if kind in _BYTES:
        return holder[:]
    if holder is np.random or isinstance(holder, np.random.RandomState):
        return pickle.dumps(holder.get_state(legacy=False))
    if _is_generator(holder):
        return pickle.dumps(
            holder.getstate() if isinstance(holder, random.Random) else holder.bit_generator.state
        )
    if lookup.is_record(holder) and not isinstance(holder, tuple):
        slots = (name for base in kind.__mro__ for name in getattr(base, "__slots__", ()))
        own = {name: getattr(holder, name, UNBOUND) for name in slots if not name.startswith("__")}
        return own | getattr(holder, "__dict__", {})
    return None


def restore(holder: Any, state: Any) -> None:
    kind = type(holder)
    if isinstance(holder, np.ndarray):
        _restore_array(holder, state)
    elif kind in _BYTES:
        holder[:] = state
    elif isinstance(state, bytes):
        _set_generator(holder, pickle.loads(state))
    elif isinstance(holder, dict | set):
        holder.clear()
        holder.update(state)
    elif isinstance(holder, _SEQUENCES):
        holder.clear()
        holder.extend(state.values())
    elif kind is _Globals:
        for name, value in state.items():
            holder.assign(name, value)
    else:
        for name in {*state_of(holder), *state}:
            if state.get(name, UNBOUND) is not UNBOUND:
                object.__setattr__(holder, name, state[name])
            elif lookup.attribute(holder, name) is not UNBOUND:
                object.__delattr__(holder, name)


def _restore_array(holder: Any, state: Any) -> None:
    if isinstance(state, dict):
        for k, item in state.items():
            if holder[at := np.unravel_index(k, holder.shape)] is not item:
                holder[at] = item
        return
    if holder.dtype != state.dtype:
        holder.dtype = state.dtype
    if holder.size != state.size:
        holder.resize(state.shape, refcheck=False)
    elif holder.shape != state.shape:
        holder.shape = state.shape
    np.asarray(holder)[...] = state  # A masked array would lose its mask.


def _is_of_objects(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind == "O"


def _set_generator(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    else:
        (generator.setstate if isinstance(generator, random.Random) else generator.set_state)(state)


class Survey:
    """`objects` are those that can change or must keep their identity, in the same order on every rank.

    If the survey `compares`, `facts` has what must be equal, by the name under which the user knows it.
    Attributes count only if code that the call can reach names them, and with no `attributes` only
    containers are looked into. Random generators may differ.
    """

    def __init__(
        self,
        function: FunctionType | None,
        variables: Mapping[str, Any],
        compares: bool,
        attributes: bool = True,
        checksums: dict[int, str] | None = None,
    ) -> None:
        self.compares, self.attributes = compares, attributes
        self.checksums = {} if checksums is None else checksums
        self.names: set[str] = set()
        #: By number, the arrays of which it is known whether the other ranks need them.
        self.outdated: dict[int, bool] = {}
        known = -1
        while known < len(self.names):
            known = len(self.names)
            self._walk([("", function), *variables.items()])
        if function is not None and compares:
            self.add_generators()
        self.states = [_first_state(item) for item in self.objects] if compares and function else []

    def add_generators(self) -> None:
        self._add(random._inst)
        self._add(np.random)

    def _add(self, value: Any) -> None:
        self.positions.setdefault(id(value), len(self.objects))
        if self.positions[id(value)] == len(self.objects):
            self.objects.append(value)

    def _walk(self, roots: list[tuple[str, Any]]) -> None:
        self.objects: list[Any] = []
        self.positions: dict[int, int] = {}
        self.facts: list[tuple[str, str]] = []
        pending = roots[::-1]
        while pending:
            label, value = pending.pop()
            is_new = id(value) not in self.positions
            if self.compares and label:
                self.facts.append(
                    (label, self._summary(value) if is_new else f"#{self.positions[id(value)]}")
                )
            if is_new and type(value) not in ATOMS:
                pending += reversed(self._inside(label, value))

    def _summary(self, value: Any) -> str:
        if not isinstance(value, np.ndarray):
            return summary(value)
        if id(value) not in self.checksums:
            self.checksums[id(value)] = summary(value)
        return self.checksums[id(value)]

    def _inside(self, label: str, value: Any) -> list[tuple[str, Any]]:
        kind = type(value)
        if kind is MethodType:
            return [(label, value.__self__), ("", value.__func__)]
        if kind is tuple and ATOMS.issuperset(map(type, value)):
            return [(label, repr(value))]
        if kind is tuple:
            return [(label, item) for item in value]
        if not self.attributes and kind not in (list, dict):
            self._add(value)
            return []
        function = lookup.original(value)
        if type(function) is FunctionType and (function is not value or sources.is_users(function)):
            self._add(value)
            return self._seen_by(function)
        if isinstance(value, ModuleType | type) and sources.is_users(value):
            self._add(value)
            members = vars(value)
            used = [
                name for name in sorted(members) if name in self.names or _is_implicit(name, members[name])
            ]
            assignable = sorted(name for name in self.names if not name.startswith("__"))
            self._add(
                _Globals(value, tuple(assignable))
                if isinstance(value, type)
                else _Globals(members, tuple(used))
            )
            bases = [("", base) for base in getattr(value, "__bases__", ())]
            return [*((f"{value.__name__}.{name}", members[name]) for name in used), *bases]
        if (
            callable(value)
            and not sources.is_users(kind)
            and (wrapped := getattr(value, "__dict__", {}).get("__wrapped__"))
        ):
            self._add(value)
            return [("", wrapped)]
        if kind in (property, staticmethod, classmethod):
            return [("", getattr(value, name, None)) for name in ("fget", "fset", "__func__")]
        self._add(value)
        if kind in (np.void, np.flatiter, memoryview):
            return [(label, value.obj if kind is memoryview else value.base)]
        if kind is partial:
            return [("", value.func), (label, value.args), (label, value.keywords)]
        if _is_of_objects(value):
            return [(label, item) for item in value.flat]
        if (kind.__module__.startswith(_OF_DATA) or kind is np.poly1d) and (data := self._data_of(value)):
            return [(label, part) for part in data]
        if isinstance(value, (np.ndarray, tuple, dict, set, *_SEQUENCES)) and sources.is_users(kind):
            items = (
                ()
                if isinstance(value, np.ndarray | set)
                else value.items()
                if isinstance(value, dict)
                else value
            )
            return [*((label, item) for item in items), ("", kind), *self._attributes(label, value)]
        if isinstance(value, np.ndarray | DistArray | set) or _is_generator(value):
            return []
        if kind in _SEQUENCES and ATOMS.issuperset(map(type, value)):
            return [(label, repr(value))] if self.compares else []
        if isinstance(value, tuple | dict) or kind in _SEQUENCES:
            return [(label, item) for item in (value.items() if isinstance(value, dict) else value)]
        state = state_of(value)
        if not isinstance(state, dict):
            return []
        is_open = not self.names.isdisjoint(_BY_ANY_NAME)
        named = [
            (f"{label}.{name}", item)
            for name, item in state.items()
            if name in self.names or (is_open and isinstance(item, np.ndarray))
        ]
        return [(label, state["cell_contents"])] if kind is CellType else [("", kind), *named]

    def _attributes(self, label: str, holder: Any) -> list[tuple[str, Any]]:
        """Of a function, or of what is also a container or an array."""
        if (space := getattr(holder, "__dict__", None)) is None:
            return []
        self._add(_Globals(space, names := tuple(sorted(self.names))))
        return [(f"{label}.{name}", space[name]) for name in names if name in space]

    def _data_of(self, value: Any) -> list[Any]:
        """The arrays and containers in a library's object. What it merely caches may differ between ranks."""
        space = getattr(value, "__dict__", {})
        if isinstance(value, np.ndarray):
            space, data = (space, ["_mask"]) if "_mask" in space else ({}, [])
        else:
            data = [name for name, part in space.items() if type(part) in (np.ndarray, tuple, list, dict)]
        if data:
            flags = [name for name, part in space.items() if type(part) is bool]
            self._add(_Globals(space, (*data, *flags)))
        return [space[name] for name in data]

    def _seen_by(self, function: FunctionType) -> list[tuple[str, Any]]:
        reads, stores, attributes = _mentions(function.__code__)
        self.names |= attributes | _BY_ANY_NAME.intersection(reads)
        space = function.__globals__
        self._add(_Globals(space, (*reads, *stores)))
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        defaults = [
            (f"a default of {function.__name__}", d) for d in (function.__defaults__, function.__kwdefaults__)
        ]
        own = self._attributes(function.__name__, function)
        return [*((name, space[name]) for name in reads if name in space), *cells, *defaults, *own]

    def home_of(self, function: FunctionType) -> _Globals | None:
        """The surveyed object that stands for the function's module."""
        homes = (item for item in self.objects if type(item) is _Globals)
        return next((home for home in homes if home.space is function.__globals__), None)

    def array_around(self, array: NDArray[Any]) -> int | None:
        """The surveyed array of which this one is a view."""
        owner, (low, high) = owner_of(array), Geometry.of(array).bounds
        for k, other in enumerate(self.objects):
            if isinstance(other, np.ndarray) and owner_of(other) is owner:
                first, last = Geometry.of(other).bounds
                if first <= low and high <= last:
                    return k
        return None

    def changes(self) -> dict[int, Any]:
        """The present states of the objects that have changed."""
        changed: dict[int, Any] = {}
        for k, (item, old) in enumerate(zip(self.objects, self.states, strict=True)):
            if type(old) is bool:
                if (is_outdated := self.outdated.get(k)) is None:
                    is_outdated = old and summary(item) != self.checksums.get(id(item))
                if is_outdated:
                    changed[k] = np.array(item)
            elif not _is_same(old, new := state_of(item)):
                changed[k] = new
        return changed


def _is_implicit(name: str, member: Any) -> bool:
    """Whether it is a method that Python calls unasked."""
    return name.startswith("__") and type(lookup.original(member)) is FunctionType


def _first_state(item: Any) -> Any:
    """An array of numbers has a checksum instead. All that is noted of it is whether it can be written."""
    state = state_of(item)
    return is_writeable(item) if state is None and isinstance(item, np.ndarray) else state


def _is_same(old: Any, new: Any) -> bool:
    if isinstance(old, dict):
        return list(old) == list(new) and all(map(operator.is_, old.values(), new.values()))
    return bool(old == new)
