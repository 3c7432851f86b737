"""The arguments of each kernel in kernels/, by a function of its name. They are the same on every call.

The first parameter is always the extent that weak scaling stretches.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Arguments = tuple[Any, ...]


def _random(seed: int, *shape: int) -> NDArray[np.float64]:
    return np.random.default_rng(seed).random(shape)


def _dominant(n: int) -> NDArray[np.float64]:
    """A symmetric matrix whose diagonal dominates, so that elimination needs no pivoting."""
    a = _random(0, n, n)
    a += a.T.copy()
    a[np.diag_indices(n)] += 2 * n
    return a


def _neighbours(rows: NDArray[np.int64], n: int) -> NDArray[np.int64]:
    """A partner for each row as in a well-numbered mesh: mostly near, one in a hundred anywhere."""
    rng = np.random.default_rng(1)
    reach = int(n**0.5) + 1
    partners = (rows + rng.integers(-reach, reach + 1, rows.size)) % n
    partners[::100] = rng.integers(n, size=partners[::100].size)
    return partners


def jacobi2d(n: int, steps: int) -> Arguments:
    a = _random(0, n, n)
    return a, a.copy(), steps


def jacobi2d_inplace(n: int, steps: int) -> Arguments:
    return _random(0, n, n), steps


def heat3d(n: int, steps: int) -> Arguments:
    a = _random(0, n, n, n)
    return a, a.copy(), 0.125, steps


def wave3d(n: int, steps: int) -> Arguments:
    a = _random(0, n, n, n)
    return a, a.copy(), 0.1 * _random(1, n, n, n), steps


def jacobi_converging(n: int, steps: int) -> Arguments:
    """The tolerance is never met, so that every implementation takes all the steps."""
    return np.pad(_random(0, n - 2, n - 2), 1), np.zeros((n, n)), 0.0, steps


cg_stencil = jacobi_converging


def fdtd2d(n: int, steps: int) -> Arguments:
    return (
        _random(0, n, n + 3),
        _random(1, n, n + 3),
        _random(2, n, n + 3),
        np.sin(0.3 * np.arange(steps)),
        0.5,
    )


def shallow_water(n: int, steps: int) -> Arguments:
    return 100 + _random(0, n, n + 3), _random(1, n, n + 3), _random(2, n, n + 3), 1e-4, 1000.0, 5.0, steps


def cavity_flow(n: int, steps: int) -> Arguments:
    h = 1 / (n - 1)
    return 0.01 * _random(0, n, n), 0.01 * _random(1, n, n), np.zeros((n, n)), 0.1, h, h * h, steps, 0.005


def horizontal_diffusion(n: int, levels: int) -> Arguments:
    return _random(0, n + 4, n + 4, levels), 0.02 * _random(1, n, n, levels), np.ones((n, n, levels))


def vertical_mixing(n: int, levels: int, steps: int) -> Arguments:
    diffusivity = 10 * _random(0, n, n, levels + 1)
    diffusivity[:, :, [0, -1]] = 0
    return 280 + 20 * _random(1, n, n, levels), diffusivity, 50.0, 60.0, steps


def adi(n: int, steps: int) -> Arguments:
    return _random(0, n, n + 3), 0.4, steps


def recursive_filter(n: int) -> Arguments:
    return _random(0, n, n + 3), 0.6


def transpose(n: int) -> Arguments:
    return _random(0, n, n), np.ones((n, n))


def elementwise(n: int) -> Arguments:
    return 30 * _random(0, n), 40 * _random(1, n), 500 * _random(2, n), np.ones(n)


def matvec(n: int) -> Arguments:
    return _random(0, n, n + 3), _random(1, n + 3), _random(2, n), 1.5


def least_squares(n: int, steps: int) -> Arguments:
    return _random(0, n, n // 2), _random(1, n), 4 / n**2, steps


def softmax(rows: int, columns: int) -> Arguments:
    return (10 * np.random.default_rng(0).random((rows, columns), dtype=np.float32),)


def matmul_chain(n: int) -> Arguments:
    return _random(0, n, n + 1), _random(1, n + 1, n + 2), _random(2, n + 2, n + 3), _random(3, n + 3, n)


def covariance(samples: int, variables: int) -> Arguments:
    return (_random(0, samples, variables),)


def triangular_update(n: int, rank: int) -> Arguments:
    return _random(0, n, n), _random(1, n, rank), 1.5, 0.5


def lu(n: int) -> Arguments:
    return (_dominant(n),)


lu_loops = cholesky = lu


def triangular_solve(n: int) -> Arguments:
    lower = np.tril(_random(0, n, n))
    lower[np.diag_indices(n)] += n
    return lower, _random(1, n)


gauss_seidel = jacobi2d_inplace


def shortest_paths(n: int) -> Arguments:
    distance = np.random.default_rng(0).integers(1, 10 * n, (n, n), dtype=np.int32)
    np.fill_diagonal(distance, 0)
    return (distance,)


def edit_distance(n: int) -> Arguments:
    rng = np.random.default_rng(0)
    return rng.integers(4, size=n, dtype=np.uint8), rng.integers(4, size=n + 3, dtype=np.uint8)


def knapsack(capacity: int, items: int) -> Arguments:
    rng = np.random.default_rng(0)
    return rng.integers(1, 4 * capacity // items, items), rng.integers(1, 1000, items), capacity


def nbody(n: int, steps: int) -> Arguments:
    return _random(0, n, 3), _random(1, n, 3) - 0.5, _random(2, n) / n, 0.05, 0.01, steps


def mandelbrot(n: int, iterations: int) -> Arguments:
    return n + n // 6, n, iterations


def convolution(n: int, width: int) -> Arguments:
    return _random(0, n, n + 3).astype(np.float32), _random(1, width, width).astype(np.float32) - 0.45


def csr_matvec(n: int, steps: int) -> Arguments:
    counts = np.random.default_rng(0).integers(4, 17, n)
    indptr = np.concatenate([[0], np.cumsum(counts)])
    indices = _neighbours(np.repeat(np.arange(n), counts), n)
    return (
        0.2 * _random(2, indices.size),
        indices.astype(np.int32),
        indptr.astype(np.int32),
        _random(3, n),
        steps,
    )


def edge_flux(n: int, steps: int) -> Arguments:
    left = np.repeat(np.arange(n), 3)
    return _random(0, n), left, _neighbours(left, n), _random(2, left.size), 0.05, steps


def particle_in_cell(n: int, cells: int, steps: int) -> Arguments:
    return cells * _random(0, n), _random(1, n) - 0.5, cells, 0.1, steps


def packed_triangle(n: int, steps: int) -> Arguments:
    return _random(0, n * (n + 1) // 2), n, steps


def butterfly(n: int) -> Arguments:
    stages = round(float(np.log2(n)))
    return _random(0, 2**stages), stages


def polynomial_map(n: int, steps: int) -> Arguments:
    return _random(0, n), 3.7, steps
