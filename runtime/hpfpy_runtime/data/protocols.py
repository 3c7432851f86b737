"""The operators, methods and dispatch protocols by which NumPy's vocabulary reaches a DistArray."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Collection, Mapping
from functools import partial
from types import ModuleType
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

ADVICE = "use d.gather() for the whole array as NumPy, d[...] for some of it, or d.local for this rank's part"

# Those of ndarray's methods and attributes that compute on its values, and do not depend on its memory.
METHODS = frozenset((
    "all", "any", "argmax", "argmin", "argpartition", "argsort", "astype", "choose", "clip", "compress",
    "conj", "conjugate", "cumprod", "cumsum", "diagonal", "dot", "fill", "flatten", "max", "mean", "min",
    "nonzero", "partition", "prod", "put", "ravel", "repeat", "reshape", "round", "searchsorted", "sort",
    "squeeze", "std", "sum", "swapaxes", "take", "trace", "transpose", "var",
))  # fmt: skip
ATTRIBUTES = frozenset(("T", "mT", "real", "imag"))


def operations() -> ModuleType:
    """The layer that carries them out. It makes compiled calls, which are built on this one."""
    return importlib.import_module("hpfpy_runtime.operations")


def is_operand(value: object) -> bool:
    """Whether `value` can take part in arithmetic. Other array types get their own turn."""
    plain = (int, float, complex, np.generic, list, tuple, range, ArrayProtocols)
    return isinstance(value, plain) or type(value) in (np.ndarray, np.memmap)


class ArrayProtocols(NDArrayOperatorsMixin):
    """All of these are collective, give DistArrays or scalars, and gather nothing."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        if not all(map(is_operand, inputs)):
            return NotImplemented
        return operations().apply_ufunc(ufunc, method, inputs, options)

    def __array_function__(
        self, function: Callable[..., Any], types: Collection[type], args: Any, keywords: Mapping[str, Any]
    ) -> Any:
        if not all(issubclass(kind, ArrayProtocols) or kind in (np.ndarray, np.memmap) for kind in types):
            return NotImplemented
        return operations().call_function(function, args, keywords)

    def __getattr__(self, name: str) -> Any:
        if name in METHODS:
            return partial(operations().call_method, name, self)
        if name in ATTRIBUTES:
            return operations().read_attribute(name, self)
        advice = f": {ADVICE}" if not name.startswith("_") and hasattr(np.ndarray, name) else ""
        raise AttributeError(f"a DistArray has no attribute {name!r}{advice}")

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *METHODS, *ATTRIBUTES})

    def __eq__(self, other: Any) -> Any:
        return super().__eq__(other) if is_operand(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return super().__ne__(other) if is_operand(other) else NotImplemented

    __hash__ = object.__hash__

    # Gathering behind the user's back would hang if only one rank asked, or run out of memory if all did.

    def __array__(self, *arguments: object, **options: object) -> NoReturn:
        raise TypeError(f"a DistArray is spread over the ranks, and is never gathered unasked: {ADVICE}")

    __iter__ = __array__
