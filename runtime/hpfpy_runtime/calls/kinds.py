"""What a version of a function is compiled for: the kinds of its arguments, apart from their values."""

from __future__ import annotations

from types import BuiltinFunctionType, ModuleType
from typing import Any

import numpy as np

from hpfpy_runtime.calls import scopes
from hpfpy_runtime.calls.loans import DTYPES, Loans
from hpfpy_runtime.calls.views import View
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import DistArray

Kind = tuple[Any, ...]

# Longer containers are Python objects, whose items are typed as they are looked up.
MAX_ITEMS = 32


class _Unbound:
    def __repr__(self) -> str:
        return "UNBOUND"

    def __reduce__(self) -> str:
        return "UNBOUND"


UNBOUND = _Unbound()
"""The value of a variable that has none."""

_CODE = (ModuleType, BuiltinFunctionType, np.ufunc, type)
_WEAK: dict[type, str] = {bool: "bool", int: "int64", float: "float64", complex: "complex128"}
_SCALARS: dict[type, Kind] = {kind: ("scalar", name, True) for kind, name in _WEAK.items()}
_SCALARS |= {dtype.type: ("scalar", name, False) for dtype, name in DTYPES.items()}
_TAGGED = tuple(_SCALARS)
_SCALARS |= {np.longlong: _SCALARS[np.int64], np.ulonglong: _SCALARS[np.uint64]}


def retag(value: Any, tag: int) -> Any:
    """A number whose type depended on the path taken, as the type that it has on this one."""
    kind = _TAGGED[tag]
    return kind(value if kind in (complex, np.complex64, np.complex128) else value.real)


class Description:
    """Takes values apart into kinds and `parts`, the flat list of what compiled code is passed.

    Arrays that are `shared` belong to globals or objects, where any Python code may see them.
    """

    __slots__ = ("loans", "parts", "shared", "slots")

    def __init__(self, loans: Loans, shared: bool = False) -> None:
        self.loans = loans
        self.shared = shared
        self.parts: list[Any] = []
        self.slots: dict[object, int] = {}

    def fork(self) -> Description:
        """A copy to which the globals can be added."""
        other = Description(self.loans, shared=True)
        other.parts, other.slots = self.parts.copy(), self.slots.copy()
        return other

    def describe(self, value: Any, changed: bool = False) -> Kind:
        """`changed` is for a list or dict that compiled code is filling."""
        kind = type(value)
        if found := _SCALARS.get(kind):
            self.parts.append(value)
            return found
        if kind is np.ndarray or kind is np.memmap:
            value = self.loans.adopt(value, self.shared) or value
        elif kind is DistArray:
            value = self.loans.adopt_distributed(value)
        if isinstance(value, Buffer | View):
            return self._array(value)
        if value is None or value is UNBOUND or (kind is str and len(value) < 40 and value.isidentifier()):
            return ("unbound",) if value is UNBOUND else ("constant", value)
        if kind is tuple and len(value) <= MAX_ITEMS:
            return ("tuple", tuple([self.describe(item) for item in value]))
        if kind is slice:
            return ("slice", tuple([self.describe(item) for item in (value.start, value.stop, value.step)]))
        if isinstance(value, np.dtype) and value in DTYPES:
            return ("dtype", DTYPES[value])
        self.parts.append(value)
        if (
            kind in (list, dict)
            and not changed
            and 0 < len(value) <= MAX_ITEMS
            and not _contains_itself(value)
        ):
            keys = tuple(value) if kind is dict else ()
            if all(type(key) in (str, int) for key in keys):
                items = value.values() if kind is dict else value
                return (kind.__name__, tuple([self.describe(item) for item in items]), keys)
        is_code = isinstance(value, _CODE) or scopes.is_function(value)
        if is_code and (name := scopes.fingerprint(value)) is not None:
            return ("code", name)
        return ("object", changed or kind in (list, dict))

    def _array(self, handle: Buffer | View) -> Kind:
        buffer = handle.buffer if isinstance(handle, View) else handle
        if buffer not in self.slots:
            self.slots[buffer] = len(self.slots)
            self.parts += (buffer, *buffer.shape)
        view = None
        if isinstance(handle, View):
            view = (len(handle.shape), tuple([(k, step) for k, _, step in handle.walks]))
            self.parts += (
                *handle.shape,
                *[start if 0 not in handle.shape else 0 for _, start, _ in handle.walks],
            )
        return ("array", self.slots[buffer], DTYPES[buffer.dtype], len(buffer.shape), view)


def _contains_itself(value: Any, depth: int = 0) -> bool:
    """Or nests so deeply that it might."""
    items = value.values() if type(value) is dict else value
    return depth > 3 or any(
        type(item) in (list, dict, tuple) and _contains_itself(item, depth + 1) for item in items
    )
