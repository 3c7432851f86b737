"""The operations by which partial results combine."""

from __future__ import annotations

from typing import Any

import numpy as np

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def identity(op: str, dtype: np.dtype[Any]) -> Any:
    """The value that `op` leaves others unchanged with."""
    if op in ("min", "max"):
        if dtype.kind == "b":
            return op == "min"
        if dtype.kind in "iu":
            return np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min
        bound = np.inf if op == "min" else -np.inf
        return complex(bound, bound) if dtype.kind == "c" else bound
    return ~dtype.type(0) if op == "and" else int(op == "prod")


def neutral(op: str, dtype: np.dtype[Any]) -> Any:
    """Like `identity`, for a partial result that may stay unused: adding +0.0 would change a -0.0."""
    return -dtype.type(0) if op == "sum" and dtype.kind in "fc" else identity(op, dtype)
