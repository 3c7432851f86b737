"""Keeping libraries' threads from fighting the ranks for cores."""

import os
from functools import cache

from hpfpy_runtime.job import node

_SETTINGS = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS", "OMP_NUM_THREADS")


@cache
def limit_blas() -> None:
    """Give BLAS this rank's share of the node's cores, unless the user chose a number. Not collective."""
    if node.current().ranks == 1 or any(os.environ.get(name) for name in _SETTINGS):
        return
    import numpy  # noqa: F401  (threadpoolctl sees only libraries that are loaded)
    from threadpoolctl import threadpool_limits

    threads = node.current().cores
    threadpool_limits(threads, user_api="blas")
    # For a BLAS that is loaded later, such as SciPy's own.
    os.environ["OMP_NUM_THREADS"] = str(threads)
