"""Scalar types: NumPy's dtypes, and Python's own numbers, which are weak (NEP 50)."""

from functools import cache
from typing import Any, NamedTuple

import numpy as np

_dtype = cache(np.dtype)


class Type(NamedTuple):
    name: str
    weak: bool = False

    @property
    def dtype(self) -> np.dtype[Any]:
        return _dtype(self.name)

    @property
    def kind(self) -> str:
        return _dtype(self.name).kind

    @property
    def strong(self) -> "Type":
        return Type(self.name)

    @property
    def python(self) -> Any:
        """The class whose instances have this type."""
        return _WEAK_CLASSES[self.name] if self.weak else self.dtype.type


_WEAK_CLASSES = {"bool": bool, "int64": int, "float64": float, "complex128": complex}

BOOL, INT, FLOAT, COMPLEX = (Type(name, weak=True) for name in _WEAK_CLASSES)
OBJECT = Type("object")

DTYPES = (
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("float32", "float64", "complex64", "complex128"),
)

# A scalar whose type depends on the path taken carries its position here as a tag.
TYPES = (BOOL, INT, FLOAT, COMPLEX, *map(Type, DTYPES))
_BY_CLASS = {t.python: t for t in TYPES}


def type_of(value: object) -> Type | None:
    """The type of a Python or NumPy number, or None for anything that is not compiled."""
    if isinstance(value, np.generic):
        return Type(value.dtype.name) if value.dtype.name in DTYPES else None
    return _BY_CLASS.get(type(value))
