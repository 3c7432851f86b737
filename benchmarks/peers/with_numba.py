"""The kernels as a practised Numba user writes them.

That is: explicit loops with `prange` outermost and unit stride innermost, statements fused, no
temporaries, and `fastmath`, which hpfpy does not allow itself. Nothing is tiled in time.
"""

from typing import Any

import numpy as np
from numba import njit, prange

parallel = njit(parallel=True, fastmath=True, error_model="numpy")
serial = njit(fastmath=True, error_model="numpy")


@parallel
def _relax(old: Any, new: Any) -> None:
    n, m = old.shape
    for i in prange(1, n - 1):
        above, row, below, out = old[i - 1], old[i], old[i + 1], new[i]
        # Counting from 0 lets the compiler drop the test for negative indices, and so vectorize.
        for j in range(m - 2):
            out[j + 1] = 0.25 * (above[j + 1] + below[j + 1] + row[j] + row[j + 2])


def jacobi2d(a: Any, b: Any, steps: int) -> None:
    for _ in range(steps):
        _relax(a, b)
        _relax(b, a)


def jacobi2d_inplace(u: Any, steps: int) -> None:
    old, new = u, u.copy()
    for _ in range(steps):
        _relax(old, new)
        old, new = new, old
    if old is not u:
        u[:] = old


@parallel
def _conduct(old: Any, new: Any, r: float) -> None:
    n, m, p = old.shape
    for i in prange(1, n - 1):
        for j in range(1, m - 1):
            row, out = old[i, j], new[i, j]
            down, up, south, north = old[i - 1, j], old[i + 1, j], old[i, j - 1], old[i, j + 1]
            for k in range(p - 2):
                around = down[k + 1] + up[k + 1] + south[k + 1] + north[k + 1] + row[k] + row[k + 2]
                out[k + 1] = row[k + 1] + r * (around - 6 * row[k + 1])


def heat3d(a: Any, b: Any, r: float, steps: int) -> None:
    for _ in range(steps):
        _conduct(a, b, r)
        _conduct(b, a, r)


@parallel
def fdtd2d(ex: Any, ey: Any, hz: Any, drive: Any, courant: float) -> None:
    n, m = hz.shape
    for t in range(len(drive)):
        for i in prange(n):
            if i == 0:
                ey[0, :] = drive[t]
            else:
                for j in range(m):
                    ey[i, j] -= courant * (hz[i, j] - hz[i - 1, j])
            for j in range(m - 1):
                ex[i, j + 1] -= courant * (hz[i, j + 1] - hz[i, j])
        for i in prange(n - 1):
            for j in range(m - 1):
                hz[i, j] -= courant * (ex[i, j + 1] - ex[i, j] + ey[i + 1, j] - ey[i, j])


@njit(fastmath=True, inline="always")
def _laplacian(f: Any, i: Any, j: int, k: int) -> Any:
    return 4 * f[i, j, k] - (f[i + 1, j, k] + f[i - 1, j, k] + f[i, j + 1, k] + f[i, j - 1, k])


@njit(fastmath=True, inline="always")
def _limited(flux: float, slope: float) -> float:
    return 0.0 if flux * slope > 0 else flux


@parallel
def horizontal_diffusion(f: Any, coefficient: Any, out: Any) -> None:
    n, m, levels = out.shape
    for a in prange(n):
        for b in range(m):
            i, j = np.int64(a) + 2, b + 2
            for k in range(levels):
                lap, here = _laplacian(f, i, j, k), f[i, j, k]
                east = _limited(_laplacian(f, i + 1, j, k) - lap, f[i + 1, j, k] - here)
                west = _limited(lap - _laplacian(f, i - 1, j, k), here - f[i - 1, j, k])
                north = _limited(_laplacian(f, i, j + 1, k) - lap, f[i, j + 1, k] - here)
                south = _limited(lap - _laplacian(f, i, j - 1, k), here - f[i, j - 1, k])
                out[a, b, k] = here - coefficient[a, b, k] * (east - west + north - south)


@parallel
def elementwise(temperature: Any, salinity: Any, pressure: Any, density: Any) -> None:
    for i in prange(len(density)):
        t, s, p = temperature[i], max(salinity[i], 0.0), pressure[i]
        fresh = 999.84 + t * (6.8e-2 + t * (-9.1e-3 + 1.0e-4 * t))
        surface = fresh + s * (0.824 - 4.1e-3 * t) - 5.7e-3 * s * np.sqrt(s)
        modulus = 19652 + 148.4 * t - 2.33 * t * t + 54.7 * s + 3.24 * p
        density[i] = surface / (1 - p / modulus)


@parallel
def matvec(a: Any, x: Any, y: Any, alpha: float) -> Any:
    out = np.empty_like(y)
    for i in prange(a.shape[0]):
        total = 0.0
        for j in range(a.shape[1]):
            total += a[i, j] * x[j]
        out[i] = alpha * total + y[i]
    return out


@njit(fastmath={"contract"}, inline="always")
def _exp(x: Any) -> Any:
    """For float32 x <= 0, within 2 ulp. Without SVML, `np.exp` is a call that keeps the loop scalar."""
    f = np.float32
    x = max(x, f(-87))
    n = np.floor(x * f(1.442695) + f(0.5))
    r = x - n * f(0.693359375) + n * f(2.12194440e-4)
    series = f(1 / 6) + r * (f(1 / 24) + r * (f(1 / 120) + r * (f(1 / 720) + r * f(1 / 5040))))
    return (f(1) + (r + r * r * (f(0.5) + r * series))) * np.int32((np.int32(n) + 127) << 23).view(np.float32)


@njit(fastmath={"contract"})
def _exponentials(row: Any, largest: Any, out: Any) -> None:
    for j in range(len(row)):
        out[j] = _exp(row[j] - largest)


@parallel
def _softmax(scores: Any, out: Any) -> None:
    rows, columns = scores.shape
    for i in prange(rows):
        row, weights = scores[i], out[i]
        largest, total = row[0], np.float32(0)
        for j in range(columns):
            largest = row[j] if row[j] > largest else largest
        _exponentials(row, largest, weights)
        for j in range(columns):
            total += weights[j]
        for j in range(columns):
            weights[j] /= total


def softmax(scores: Any) -> Any:
    out = np.empty_like(scores)  # NumPy's allocator asks for huge pages, and Numba's does not.
    _softmax(scores, out)
    return out


@parallel
def _adi_step(u: Any, v: Any, c: Any, d: Any, r: float) -> None:
    n, m = u.shape
    width = 256
    for strip in prange((m - 2 + width - 1) // width):
        first = np.int64(strip) * width
        count = min(width, m - 2 - first)
        for j in range(count):
            c[0, first + 1 + j], d[0, first + 1 + j] = 0.0, u[0, first + 1 + j]
        for i in range(1, n - 1):
            row, c0, d0 = u[i, first:], c[i - 1, first + 1 :], d[i - 1, first + 1 :]
            c1, d1 = c[i, first + 1 :], d[i, first + 1 :]
            for j in range(count):
                inverse = 1 / (1 + 2 * r - r * c0[j])
                c1[j] = r * inverse
                d1[j] = (r * (row[j] + row[j + 2]) + (1 - 2 * r) * row[j + 1] + r * d0[j]) * inverse
        for i in range(n - 2, 0, -1):
            out, below, c1, d1 = (
                v[i, first + 1 :],
                v[i + 1, first + 1 :],
                c[i, first + 1 :],
                d[i, first + 1 :],
            )
            for j in range(count):
                out[j] = d1[j] + c1[j] * below[j]
    for i in prange(1, n - 1):
        upper, rhs = 0.0, v[i, 0]
        for j in range(1, m - 1):
            inverse = 1 / (1 + 2 * r - r * upper)
            upper = r * inverse
            rhs = (r * (v[i - 1, j] + v[i + 1, j]) + (1 - 2 * r) * v[i, j] + r * rhs) * inverse
            c[i, j], d[i, j] = upper, rhs
        value = u[i, m - 1]
        for j in range(m - 2, 0, -1):
            value = d[i, j] + c[i, j] * value
            u[i, j] = value


def adi(u: Any, r: float, steps: int) -> None:
    v, c, d = u.copy(), np.empty_like(u), np.empty_like(u)
    for _ in range(steps):
        _adi_step(u, v, c, d, r)


@parallel
def lu(a: Any) -> None:
    n = a.shape[0]
    for k in range(n - 1):
        pivot_row = a[k, k + 1 :]
        for i in prange(k + 1, n):
            factor = a[i, k] / a[k, k]
            a[i, k] = factor
            row = a[i, k + 1 :]
            for j in range(len(row)):
                row[j] -= factor * pivot_row[j]


lu_loops = lu


@serial
def gauss_seidel(u: Any, steps: int) -> None:
    """Serial: no loop is parallel as it stands."""
    n, m = u.shape
    for _ in range(steps):
        for i in range(1, n - 1):
            above, row, below = u[i - 1], u[i], u[i + 1]
            left = row[0]
            for j in range(m - 2):
                left = 0.25 * (above[j + 1] + below[j + 1] + row[j + 2] + left)
                row[j + 1] = left


@parallel
def shortest_paths(distance: Any) -> None:
    n = len(distance)
    for k in range(n):
        onward = distance[k].copy()
        for i in prange(n):
            row, first_leg = distance[i], distance[i, k]
            for j in range(n):
                row[j] = min(row[j], np.int32(first_leg + onward[j]))


@serial
def _fill_table(table: Any, a: Any, b: Any) -> None:
    for i in range(len(a)):
        above, row = table[i], table[i + 1]
        left = row[0]
        for j in range(len(b)):
            left = min(min(above[j + 1] + 1, above[j] + (a[i] != b[j])), left + 1)
            row[j + 1] = left


def edit_distance(a: Any, b: Any) -> Any:
    """Serial: no loop is parallel as it stands."""
    table = np.zeros((len(a) + 1, len(b) + 1), dtype=np.int32)
    table[:, 0], table[0] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    _fill_table(table, a, b)
    return table[-1, -1]


@parallel
def _kick(x: Any, y: Any, z: Any, velocity: Any, mass: Any, softening: float, dt: float) -> None:
    for i in prange(len(x)):
        ax = ay = az = 0.0
        for j in range(len(x)):
            dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
            r2 = dx * dx + dy * dy + dz * dz + softening * softening
            pull = mass[j] / (r2 * np.sqrt(r2))
            ax += pull * dx
            ay += pull * dy
            az += pull * dz
        velocity[i, 0] += dt * ax
        velocity[i, 1] += dt * ay
        velocity[i, 2] += dt * az


def nbody(position: Any, velocity: Any, mass: Any, softening: float, dt: float, steps: int) -> Any:
    for _ in range(steps):
        position += 0.5 * dt * velocity
        x, y, z = position.T.copy()
        _kick(x, y, z, velocity, mass, softening, dt)
        position += 0.5 * dt * velocity
    return 0.5 * np.sum(mass[:, None] * velocity**2)


@parallel
def _escape_times(xs: Any, ys: Any, iterations: int, escape: Any) -> None:
    for i in prange(len(ys)):
        for j in range(len(xs)):
            x = y = 0.0
            n = 0
            while n < iterations and x * x + y * y < 4:
                x, y = x * x - y * y + xs[j], 2 * x * y + ys[i]
                n += 1
            escape[i, j] = n - 1


def mandelbrot(width: int, height: int, iterations: int) -> Any:
    escape = np.empty((height, width), dtype=np.int32)
    _escape_times(np.linspace(-2.1, 0.7, width), np.linspace(-1.2, 1.2, height), iterations, escape)
    return escape


@njit(parallel=True)  # Rows this short gain nothing from `fastmath`.
def _sparse_product(data: Any, indices: Any, indptr: Any, x: Any, y: Any) -> None:
    for i in prange(len(x)):
        total = 0.0
        for k in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
            total += data[k] * x[np.uint64(indices[k])]
        y[i] = total


def csr_matvec(data: Any, indices: Any, indptr: Any, x: Any, steps: int) -> None:
    old, new = x, np.empty_like(x)
    for _ in range(steps):
        _sparse_product(data, indices, indptr, old, new)
        old, new = new, old
    if old is not x:
        x[:] = old


@parallel
def _smooth_rows(old: Any, new: Any, n: int) -> None:
    for k in prange(n):
        # Long and short rows alternate, because `prange` deals out equal counts.
        i = np.int64(k) // 2 if k % 2 else n - 1 - np.int64(k) // 2
        row, above, out = old[i * (i + 1) // 2 :], old[i * (i - 1) // 2 :], new[i * (i + 1) // 2 :]
        for j in range(i):
            out[j] = 0.5 * (row[j] + above[j])


def packed_triangle(packed: Any, n: int, steps: int) -> None:
    old, new = packed, packed.copy()
    for _ in range(steps):
        _smooth_rows(old, new, n)
        old, new = new, old
    if old is not packed:
        packed[:] = old
