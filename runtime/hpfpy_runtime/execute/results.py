"""Scalar results and error statuses: where kernels put them, and how ranks combine them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

UFUNCS: dict[str, np.ufunc] = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}

RESULT_BYTES = 32
STAMP_OFFSET = 16
NEVER = np.iinfo(np.int64).min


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


class Results:
    """Memory for a region's `hp_result`s: those that count, a status, then a set for repeated positions."""

    def __init__(self, results: Sequence[tuple[str, Any]], size: int) -> None:
        self.kinds = [(op, np.dtype(dtype)) for op, dtype in results]
        count = len(self.kinds)
        self.memory = np.zeros((2 * count + 1, RESULT_BYTES), np.uint8)
        self.address = self.memory.ctypes.data
        self.own = self.memory[: count + 1]
        self.status = _field(self.own[count:], np.dtype(np.int64))
        for k, (op, dtype) in enumerate(self.kinds):
            _field(self.memory[k :: count + 1], dtype)[:] = identity(op, dtype)
            _field(self.memory[k :: count + 1], np.dtype(np.int64), STAMP_OFFSET)[:] = NEVER
        self.initial = self.memory.copy()
        self.all = np.zeros((size, count + 1, RESULT_BYTES), np.uint8)
        self.statuses = _field(self.all[:, count], np.dtype(np.int64))
        self.fields, self.own_fields = self._fields(self.all), self._fields(self.own[None])

    def _fields(self, rows: NDArray[np.uint8]) -> list[tuple[str, NDArray[Any], NDArray[Any]]]:
        return [
            (op, _field(rows[:, k], dtype), _field(rows[:, k], np.dtype(np.int64), STAMP_OFFSET))
            for k, (op, dtype) in enumerate(self.kinds)
        ]

    def reset(self) -> None:
        self.memory[...] = self.initial

    def local(self) -> tuple[Any, ...]:
        """The results of a region that this rank ran whole."""
        return tuple(
            [
                None if op == "last" and stamps[0] == NEVER else values[0]
                for op, values, stamps in self.own_fields
            ]
        )

    def combine(self, comm: Any, status: int) -> tuple[int, tuple[Any, ...]]:
        """The first status that is not 0, and the results over all ranks. Collective.

        Every rank folds the same values in the same order, so all get the same bits.
        """
        self.status[0] = status
        comm.Allgather(self.own, self.all)
        with np.errstate(all="ignore"):
            folded = tuple([_fold(*field) for field in self.fields])
        return next(filter(None, self.statuses.tolist()), 0), folded

    def stand_ins(self) -> tuple[Any, ...]:
        return tuple(dtype.type(1) for _, dtype in self.kinds)


def _field(rows: NDArray[np.uint8], dtype: np.dtype[Any], offset: int = 0) -> NDArray[Any]:
    return rows[:, offset : offset + dtype.itemsize].view(dtype)[:, 0]


def _fold(op: str, values: NDArray[Any], stamps: NDArray[Any]) -> Any:
    if op != "last":
        return UFUNCS[op].reduce(values, dtype=values.dtype.type)
    winner = len(stamps) - 1 - int(stamps[::-1].argmax())
    return None if stamps[winner] == NEVER else values[winner]
