"""The library call that does a kernel's job: LAPACK, or SciPy's sparse product."""

from typing import Any

import scipy.linalg
import scipy.sparse


def lu(a: Any) -> None:
    # LAPACK looks for pivots, and finds them all on the dominant diagonal.
    a[:] = scipy.linalg.lu_factor(a, check_finite=False)[0]


lu_loops = lu


def cholesky(a: Any) -> None:
    scipy.linalg.lapack.dpotrf(a.T, lower=False, clean=False, overwrite_a=True)


def triangular_solve(lower: Any, b: Any) -> Any:
    return scipy.linalg.solve_triangular(lower, b, lower=True, check_finite=False)


def csr_matvec(data: Any, indices: Any, indptr: Any, x: Any, steps: int) -> None:
    matrix = scipy.sparse.csr_array((data, indices, indptr), shape=(len(x), len(x)))
    y = x
    for _ in range(steps):
        y = matrix @ y
    x[:] = y
