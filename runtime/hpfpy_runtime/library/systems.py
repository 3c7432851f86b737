"""Stacks of small systems, for which LAPACK's overhead would be most of the time. See execute/systems.c.

Rounding decides if LAPACK finds a matrix singular, so it still gets any stack with a doubtful one.
"""

from __future__ import annotations

import ctypes
import math
import struct
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.describe.kernel import address_of

MAX_ORDER, MIN_COUNT = 16, 16


@cache
def _solver(library: ctypes.CDLL) -> Any:
    kind = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 4, ctypes.c_char_p)
    return kind(address_of(library.hp_solve_stack))


def solve(library: ctypes.CDLL, a: NDArray[Any], b: NDArray[Any] | None = None) -> NDArray[Any] | None:
    """As `np.linalg.solve`, or without `b` as `inv`. None if it is for LAPACK."""
    batch, n = a.shape[:-2], a.shape[-1]
    if (count := math.prod(batch)) < MIN_COUNT or not 0 < n == a.shape[-2] <= MAX_ORDER:
        return None
    sides = np.eye(n) if b is None else b[:, None] if b.ndim == 1 else b
    fits = sides.shape[:-1] in ((n,), a.shape[:-1]) and 0 < sides.shape[-1] <= MAX_ORDER
    if not fits or a.dtype != np.float64 or sides.dtype != np.float64:
        return None
    x = np.empty((*batch, n, sides.shape[-1]))
    stacks = [part.reshape(count, n, -1) for part in (a, np.broadcast_to(sides, x.shape), x)]
    words = [word for part in stacks for word in (part.ctypes.data, *(step // 8 for step in part.strides))]
    if not _solver(library)(count, n, x.shape[-1], struct.pack("12q", *words)):
        return None
    return x[..., 0] if b is not None and b.ndim == 1 else x
