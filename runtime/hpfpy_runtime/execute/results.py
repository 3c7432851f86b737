"""Scalar results: where kernels put them, and how Python reads them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hpfpy_runtime.program.reductions import identity

RESULT_BYTES = 32
STAMP_OFFSET = 16
NEVER = np.iinfo(np.int64).min


class Results:
    """`memory` for a kernel's `hp_result`s and one more for its status, and their `initial` values."""

    def __init__(self, results: Sequence[tuple[str, Any]]) -> None:
        self.kinds = [(op, np.dtype(dtype)) for op, dtype in results]
        self.memory = np.zeros((len(self.kinds) + 1, RESULT_BYTES), np.uint8)
        self._fields = []
        for (op, dtype), row in zip(self.kinds, self.memory, strict=False):
            value, stamp = row[: dtype.itemsize].view(dtype), row[STAMP_OFFSET:].view(np.int64)
            value[0], stamp[0] = identity(op, dtype), NEVER
            self._fields.append((value, stamp if op == "last" else None))
        self.initial = self.memory.copy()

    def read(self) -> tuple[Any, ...]:
        """A last value that no position assigned is None."""
        return tuple(
            [None if stamp is not None and stamp[0] == NEVER else value[0] for value, stamp in self._fields]
        )

    def packed(self, values: Sequence[Any]) -> bytes:
        """The memory from which `read` gives these values."""
        for (field, stamp), value in zip(self._fields, values, strict=True):
            if value is not None:
                field[0] = value
            if stamp is not None:
                stamp[0] = NEVER if value is None else 0
        return self.memory.tobytes()

    def stand_ins(self) -> tuple[Any, ...]:
        return tuple(dtype.type(1) for _, dtype in self.kinds)
