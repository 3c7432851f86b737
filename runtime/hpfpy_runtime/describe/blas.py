"""Finding the BLAS that NumPy uses, for C kernels to call."""

from __future__ import annotations

import ctypes
import importlib
from functools import cache
from typing import Any

from hpfpy_runtime.job.threads import limit_blas

# The spellings of NumPy's wheels and of the usual system libraries, and whether their integers have 64 bits.
_NAMES = (("scipy_cblas_{}gemm64_", True), ("cblas_{}gemm64_", True), ("cblas_{}gemm", False))


@cache
def _entry_points() -> tuple[int, int, int] | None:
    numpy = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)
    for pattern, is_wide in _NAMES:
        if all(hasattr(numpy, pattern.format(kind)) for kind in "sd"):
            single, double = (
                ctypes.cast(numpy[pattern.format(kind)], ctypes.c_void_p).value for kind in "sd"
            )
            return single or 0, double or 0, is_wide
    return None


def link(library: Any) -> bool:
    """Fill in a library's `hp_blas`, and return whether that could be done."""
    if (found := _entry_points()) is not None:
        limit_blas()
        (ctypes.c_int64 * 3).in_dll(library, "hp_blas")[:] = found
    return found is not None
