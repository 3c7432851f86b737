"""Finding the BLAS that NumPy uses, for C kernels to call."""

from __future__ import annotations

import ctypes
import importlib
from functools import cache
from typing import Any

from hpfpy_runtime.job.threads import limit_blas

# The spellings of NumPy's wheels and of the usual system libraries, and whether their integers have 64 bits.
_NAMES = (("scipy_cblas_{}64_", True), ("cblas_{}64_", True), ("cblas_{}", False))
_ROUTINES = [kind + name for name in ("gemm", "syrk") for kind in "sdcz"]
_THREADS = ("scipy_openblas_{}_num_threads64_", "openblas_{}_num_threads64_", "openblas_{}_num_threads")


@cache
def _entry_points() -> tuple[int, ...] | None:
    numpy = ctypes.CDLL(importlib.import_module("numpy._core._multiarray_umath").__file__)

    def addresses(pattern: str, *kinds: str) -> list[int]:
        found = [getattr(numpy, pattern.format(kind), None) for kind in kinds]
        return [ctypes.cast(function, ctypes.c_void_p).value or 0 for function in found if function]

    for (pattern, is_wide), threads in zip(_NAMES, _THREADS, strict=True):
        if len(products := addresses(pattern, *_ROUTINES)) == len(_ROUTINES):
            return (*products, is_wide, *(addresses(threads, "get", "set") or (0, 0)))
    return None


def link(library: Any) -> bool:
    """Fill in a library's `hp_blas`, and return whether that could be done."""
    if (found := _entry_points()) is not None:
        limit_blas()
        (ctypes.c_int64 * len(found)).in_dll(library, "hp_blas")[:] = list(found)
    return found is not None
