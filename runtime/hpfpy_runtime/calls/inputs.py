"""What a stretch reads from Python: each read is one step from an earlier one, and is guarded by its kind."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.calls import columns, lookup, mirrors
from hpfpy_runtime.calls.geometry import is_plainly_stored, is_writeable, owner_of
from hpfpy_runtime.calls.lookup import (
    OPAQUE,
    UNBOUND,
    exported,
    is_named_tuple,
    is_record,
    members,
    original,
    super_of,
)
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.walks import Walk
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.rewriting import sources

DTYPES = {
    np.dtype(name): np.dtype(name).name
    for name in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16"]
}

STEPS, QUESTIONS = lookup.STEPS | columns.STEPS, lookup.QUESTIONS | columns.QUESTIONS
PAIRED = ("shares", "is")
"""The key of this question is the number of another read."""

MAX_MERGES = 16
"""Two views that no one mirror serves could otherwise displace each other for ever."""


class Kind(NamedTuple):
    """All that compiled code takes for granted about a value.

    Values with one `slot` are one object, or for arrays one mirror. The `view` of an array is its number of
    axes and, for each axis of the mirror, the view's axis along it and the step.
    """

    form: str
    name: str = ""
    slot: int | None = None
    ndim: int = 0
    view: tuple[int, tuple[tuple[int | None, int], ...]] | None = None
    contiguous: bool = True
    writeable: bool = True


class Input(NamedTuple):
    """A read of the value that read number `of` gave, or of the frame, and what it must find."""

    how: str
    key: Any = None
    of: int | None = None
    found: Any = None


_WEAK: dict[type, str] = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_NUMBERS = {kind: Kind("number", name) for kind, name in _WEAK.items()}
_NUMBERS |= {dtype.type: Kind("scalar", name) for dtype, name in DTYPES.items()}
_TAGGED = tuple(_NUMBERS)
_NUMBERS |= {np.longlong: _NUMBERS[np.int64], np.ulonglong: _NUMBERS[np.uint64]}
_FORMS = {
    **{kind: Kind(kind.__name__) for kind in (str, tuple, slice, property, super)},
    **{type(None): Kind("none"), type(...): Kind("ellipsis"), MethodType: Kind("method"), Walk: Kind("walk")},
}
_OPAQUE, _UNBOUND, _RUNNING = Kind("opaque"), Kind("unbound"), Kind("function")
_WIDE = Kind("wide", "int64")
"""An int past 64 bits, which compiled code can have only as a constant."""

_ARRAYS = {"array", "transposed"}
_SUBSCRIPTED = {type(getattr(np, name)): name for name in ("mgrid", "ogrid", "r_", "c_", "s_")}
_SPARSE = {f"{form}_{sort}" for form in ("csr", "csc", "coo") for sort in ("array", "matrix")}
_LIBRARY_CODE = (BuiltinFunctionType, FunctionType, np.ufunc, type(np.sum), type)
_library_kinds: dict[int, tuple[Any, Kind]] = {}


def retag(value: Any, tag: int) -> Any:
    """A number whose type depended on the path taken, as the type that it has on this one."""
    if type(value) is (kind := _TAGGED[tag]):
        return value
    return kind(value if kind in (complex, np.complex64, np.complex128) else value.real)


class Inputs:
    """The reads made so far of one frame of `function`. `cells` names that frame's own cells, by their ids.

    `values` has what each read gave, and `parts` the flat list of what compiled code is passed. An array is
    there as its mirror, or as itself if it is a DistArray or is `lent`, by the id of its owner.
    `checksums` has those of the variables' arrays, by id, once ranks have compared them. A `while` loop that
    starts here is expected to run so many times `longer` than estimates of work assume.
    """

    __slots__ = (
        "arrays",
        "cells",
        "checksums",
        "function",
        "lent",
        "longer",
        "may_lend",
        "merges",
        "parts",
        "slots",
        "values",
        "variables",
    )

    def __init__(
        self, function: FunctionType, variables: Mapping[str, Any], cells: Mapping[int, str] | None = None
    ) -> None:
        self.function, self.variables, self.cells = function, variables, cells
        self.may_lend = session.observer is None and session.rehearsal is None
        self.merges, self.longer = 0, 1.0
        self.checksums: dict[int, str] = {}
        self.restart()

    def restart(self, lends: bool = False) -> None:
        self.values: list[Any] = []
        self.parts: list[Any] = []
        self.arrays: list[Any] = []
        self.slots: dict[Any, int] = {}
        self.lent: dict[int, list[Any]] | None = {} if lends and self.may_lend else None

    def match(self, expected: tuple[Input, ...], widens: bool = False) -> bool:
        """Make the reads afresh, for as long as they find what is expected. May raise `Overlap`."""
        self.restart(lends=True)
        read = self.read
        for how, key, of, found in expected:
            if (kind := read(how, key, of)) != found and not is_either(kind, found):
                if _is_alike(kind, found) and kind.form in _ARRAYS and found.view is not None:
                    self._read_on(expected, self.values[-1] if widens and kind.view is None else None)
                return False
        return True

    def _read_on(self, expected: tuple[Input, ...], part: Any) -> None:
        """A view is expected in a larger mirror, which it gets once a later array overlaps it.

        If none does, and all else is as expected, the owner of that `part` gets one anyway.
        """
        for how, key, of, found in expected[len(self.values) :]:
            if not _is_alike(self.read(how, key, of), found):
                return
        if type(part) is np.ndarray and self.merges < MAX_MERGES and mirrors.widen(part):
            self.merges += 1
            raise mirrors.Overlap

    def read(self, how: str, key: Any, of: int | None) -> Any:
        if of is None:
            if how != "variable":
                self.values.append(self.function)
                return _RUNNING
            value = self.variables.get(key, UNBOUND)
        elif how == "super":
            value = super_of(self.values[key], self.values[of])
        elif how in QUESTIONS:
            self.values.append(None)
            return QUESTIONS[how](self.values[of], self.values[key] if how in PAIRED else key)
        else:
            value = STEPS[how](self.values[of], key)
        self.values.append(value)
        return self.describe(value)

    def _slot(self, identity: Any) -> int:
        return self.slots.setdefault(identity, len(self.slots))

    def slot_of(self, record: Any) -> int | None:
        """That of its attributes, which it keeps though a read may since have made its `__dict__`.

        None if some of them are its own, and others in a dict that it may share.
        """
        holder = record if id(record) in self.slots else members(record)
        if holder is not record and any(vars(base).get("__slots__") for base in type(record).__mro__):
            return None
        return self._slot(id(holder))

    def describe(self, value: Any) -> Kind:
        """What a read has found, which joins the `parts` if it is a number or an array."""
        kind = type(value)
        if found := _NUMBERS.get(kind):
            self.parts.append(value)
            return _WIDE if kind is int and not -(2**63) <= value < 2**63 else found
        if kind is np.ndarray or kind is np.memmap or kind is DistArray:
            return self._array(value)
        if kind is MethodType and getattr(value, "__module__", None) == "numpy.random":
            return _library_kind(value)  # Its functions are the methods of one RandomState.
        if found := _FORMS.get(kind):
            return found
        if (known := _library_kinds.get(id(value))) is not None:
            return known[1]
        if kind is list or kind is dict:
            return Kind(kind.__name__, slot=self._slot(id(value)))
        if kind is ModuleType:
            return Kind("module", value.__name__, self._slot(id(vars(value))))
        if kind is range:
            return Kind("range")
        if kind is CellType:
            return Kind("cell", (self.cells or {}).get(id(value), ""), self._slot(id(value)))
        if value is UNBOUND or value is OPAQUE:
            return _UNBOUND if value is UNBOUND else _OPAQUE
        function = original(value)
        if type(function) is FunctionType and (function is not value or sources.is_users(function)):
            source = sources.identify(function)
            return (
                Kind("function", f"{'compiled ' if function is not value else ''}{source}")
                if source
                else _OPAQUE
            )
        if isinstance(value, type) and sources.is_users(value):
            return Kind("class", value.__qualname__, self._slot(id(value)))
        if is_record(value):
            form = "fields" if is_named_tuple(kind) else "record"
            slot = self.slot_of(value)
            return _OPAQUE if slot is None else Kind(form, f"{kind.__module__}.{kind.__qualname__}", slot)
        if sort := _library_object(value):
            return Kind(sort, kind.__name__, self._slot(id(value)))
        return _library_kind(value)

    def takes(self, array: Any, dtype: np.dtype[Any], ndim: int, slot: int) -> bool:
        """Take a dense array that is found as expected, if it needs no mirror. Otherwise do nothing."""
        kind, slots = type(array), self.slots
        if kind is DistArray:
            whole = identity = array.buffer
        elif kind is np.ndarray and self.lent is not None:
            whole, identity = array, id(array)
        else:
            return False
        shape = whole.shape
        if whole.dtype != dtype or len(shape) != ndim or slots.get(identity, len(slots)) != slot:
            return False
        if identity not in slots:
            if kind is np.ndarray and not self._lend(array):
                return False
            slots[identity] = slot
            self.parts += (array, *shape)
        self.arrays.append(array)
        return True

    def _lend(self, array: Any) -> bool:
        """Whether kernels can simply work in the array, since nothing else that they touch lies in it."""
        owner, lent = array.base, self.lent
        if owner is None:
            owner = array
        elif type(owner) is not np.ndarray or owner.base is not None:
            return False
        if lent is None or (key := id(owner)) in session.mirrors or not is_plainly_stored(array):
            return False
        if session.is_tangled and next(mirrors.meeting(array, owner), None):
            return False
        if key not in lent:
            lent[key] = [array]
        elif any(np.may_share_memory(array, other) for other in lent[key]):
            return False
        else:
            lent[key].append(array)
        return True

    def _locate(self, array: Any) -> Any:
        if self.lent and ((owner := owner_of(array)).base is not None or id(owner) in self.lent):
            self.may_lend = False
            raise mirrors.Overlap
        try:
            return mirrors.locate(array, self.slots, self.merges < MAX_MERGES)
        except mirrors.Overlap:
            self.merges += 1
            raise

    def _array(self, array: Any) -> Kind:
        dtype = DTYPES.get(array.dtype)
        if dtype is None or array.dtype.metadata:
            return _OPAQUE
        slot = self.slots.get(array.buffer if type(array) is DistArray else id(array), len(self.slots))
        if self.takes(array, array.dtype, array.ndim, slot):
            return Kind("array", dtype, slot, array.ndim)
        if (found := self._locate(array)) is None:
            return _OPAQUE
        (mirror, walks), writeable = found, is_writeable(array)
        shape, contiguous = mirror.where.shape, mirror.where.is_contiguous
        self.arrays.append(array)
        if mirror not in self.slots:
            self.parts += (mirror, *shape)
        view = None
        if walks is not None:
            view = (array.ndim, tuple([(k, step) for k, _, step in walks]))
            lengths = (array.shape[k] for k, _, _ in walks)
            if is_permutation(view, len(shape)) and tuple(lengths) == shape:
                slot = self._slot(mirror)
                return Kind("transposed", dtype, slot, len(shape), view, contiguous, writeable)
            self.parts += (*array.shape, *[start for _, start, _ in walks])
        return Kind("array", dtype, self._slot(mirror), len(shape), view, contiguous, writeable)


def is_either(kind: Any, expected: Any) -> bool:
    """Whether it is a number where Python's and NumPy's will both do."""
    is_loose = type(expected) is Kind and expected.form == "either"
    return is_loose and kind.form in ("number", "scalar") and kind.name == expected.name


def _is_alike(a: Any, b: Any) -> bool:
    """Whether two findings are equal but for the mirrors that arrays lie in."""
    if type(a) is not Kind or type(b) is not Kind:
        return bool(a == b)
    return (a.form == b.form or {a.form, b.form} <= _ARRAYS or is_either(a, b)) and a.name == b.name


def is_permutation(view: tuple[int, tuple[tuple[int | None, int], ...]], ndim: int) -> bool:
    return view[0] == ndim and all(k is not None and step == 1 for k, step in view[1])


def _library_object(value: Any) -> str | None:
    """The form of a random generator or a sparse matrix, if it is of the library's own class."""
    home, name = type(value).__module__, type(value).__name__
    if home.startswith("numpy.random.") and name in ("Generator", "RandomState"):
        return "generator"
    return "sparse" if home.startswith("scipy.sparse.") and name in _SPARSE and value.ndim == 2 else None


def is_normal_distribution(value: Any) -> bool:
    return value is not None and value is exported("scipy.stats", "norm")


def _library_kind(value: Any) -> Kind:
    """A function or class of a library is known by the name under which the library has it."""
    if isinstance(value, np.dtype):
        return Kind("library", f"dtype {value}") if value in DTYPES and not value.metadata else _OPAQUE
    if type(value) in (np.finfo, np.iinfo):
        return Kind("library", f"{type(value).__name__} {value.dtype}")
    if type(value) in _SUBSCRIPTED:
        name = _SUBSCRIPTED[type(value)]
        return Kind("library", f"numpy.{name}") if value is getattr(np, name) else _OPAQUE
    if is_normal_distribution(value):
        return Kind("library", "scipy.stats.norm")
    if not isinstance(value, _LIBRARY_CODE) and not inspect.isroutine(value):
        return _OPAQUE
    name = str(getattr(value, "__name__", ""))
    homes = (str(getattr(value, "__module__", "")), "numpy", "numpy.random", "scipy.special")
    home = next((home for home in homes if exported(home, name) is value), None)
    if home is None:
        return _OPAQUE
    _library_kinds[id(value)] = (value, kind := Kind("library", f"{home}.{name}"))
    return kind
