"""SciPy's `spsolve` by LAPACK's band routines, for matrices whose band is narrow, as those of meshes are.

SuperLU does less arithmetic, but at a small part of the speed. It still gets whatever is nearly singular, so
errors and warnings are its own.
"""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

Array = NDArray[Any]

MIN_ORDER, MAX_BYTES = 1000, 256 << 20

ENTRY_WORK = 6000
"""The band routines do so many operations while SuperLU deals with one entry of a mesh's matrix."""

LEAST_PIVOT = 1e-10
"""A pivot that is smaller than this, beside the entries that it came from, may be zero but for rounding."""

MAX_RESIDUAL = 1e-12
"""That of any equation, beside its terms."""


def solve(matrix: Any, right: Any) -> Array | None:
    """None if SciPy should do it."""
    if not _is_plain(matrix, right):
        return None
    matrix.sum_duplicates()  # SciPy does so too, in place.
    with np.errstate(all="ignore"):
        return _band_of(matrix).solve(matrix.data, right)


def _is_plain(matrix: Any, right: Any) -> bool:
    is_compressed = type(matrix).__module__ in ("scipy.sparse._csr", "scipy.sparse._csc")
    if not is_compressed or type(right) is not np.ndarray:
        return False
    fits = right.ndim == 1 and matrix.shape == 2 * right.shape and MIN_ORDER <= len(right) <= matrix.nnz
    return bool(fits and matrix.dtype == right.dtype == np.float64 and len(matrix.data) == matrix.nnz)


class Band:
    """A matrix's pattern, with its unknowns in an `order` that makes it narrow.

    Its entries are then at `rows` and `columns`, no further than `width` from the diagonal. A method that has
    failed rests for some solves, twice as many each time.
    """

    def __init__(self, matrix: Any) -> None:
        n, lines = matrix.shape[0], np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
        rows, columns = (lines, matrix.indices) if matrix.format == "csr" else (matrix.indices, lines)
        self.order: Array = np.arange(n)
        self.rows, self.columns = rows.astype(np.intp), columns.astype(np.intp)
        self.width = int(abs(rows - columns).max())
        if self.width**2 > ENTRY_WORK:
            pattern = type(matrix)((np.ones(matrix.nnz), matrix.indices, matrix.indptr), matrix.shape)
            order = importlib.import_module("scipy.sparse.csgraph").reverse_cuthill_mckee(pattern)
            places = np.argsort(order)
            if (width := int(abs(places[rows] - places[columns]).max())) < self.width:
                self.order, self.rows, self.columns, self.width = order, places[rows], places[columns], width
        self.solves = 0
        self.methods = {
            method: (0, 0)  # The solve at which it is next tried, and its failures.
            for method, work, bands in ((self._by_cholesky, 1, 1), (self._by_elimination, 4, 3))
            if work * n * self.width**2 <= ENTRY_WORK * matrix.nnz and 8 * n * bands * self.width <= MAX_BYTES
        }

    def solve(self, entries: Array, right: Array) -> Array | None:
        self.solves += 1
        ready = [method for method, (turn, _) in self.methods.items() if turn <= self.solves]
        if not (ready and np.isfinite(entries).all() and np.isfinite(right).all()):
            return None
        for method in ready:
            found = method(entries, ordered := right[self.order])
            if found is not None and self._satisfies(found, entries, ordered):
                solution = np.empty(len(right))
                solution[self.order] = found
                return solution
            failures = self.methods[method][1] + 1
            self.methods[method] = (self.solves + 2 * 2**failures, failures)
        return None

    def _satisfies(self, solution: Array, entries: Array, right: Array) -> bool:
        terms = entries * solution[self.columns]
        total, size = (np.bincount(self.rows, weights, len(right)) for weights in (terms, abs(terms)))
        allowed = MAX_RESIDUAL * (size + abs(right)) + np.finfo(float).tiny
        return bool((np.isfinite(allowed) & (abs(total - right) <= allowed)).all())

    def _stored(self, entries: Array, rows: Array, columns: Array, diagonal: int, height: int) -> Array:
        """As LAPACK has a band: in columns of that `height`, with the diagonal in the given row."""
        band = np.zeros(len(self.order) * height)
        band[columns * height + diagonal + rows - columns] = entries
        return band.reshape(-1, height).T

    def _by_cholesky(self, entries: Array, right: Array) -> Array | None:
        rows, columns, lapack = self.rows, self.columns, importlib.import_module("scipy.linalg.lapack")
        below, above = rows >= columns, rows < columns
        sign = np.sign(entries[rows == columns].sum())  # A Laplacian is negative.
        band = self._stored(sign * entries[below], rows[below], columns[below], 0, self.width + 1)
        diagonal, i, j = band[0].copy(), rows[above], columns[above]
        # Sums of elements' matrices are symmetric only to rounding.
        mirrored, slack = band[j - i, i], 4 * np.finfo(float).eps * np.minimum(diagonal[i], diagonal[j])
        is_whole = np.count_nonzero(mirrored) + len(diagonal) == np.count_nonzero(entries[below])
        if not (is_whole and (abs(sign * entries[above] - mirrored) <= slack).all()):
            return None
        factor, solution, info = lapack.dpbsv(band, sign * right, lower=True, overwrite_ab=True)
        return solution if not info and (factor[0] ** 2 > LEAST_PIVOT * diagonal).all() else None

    def _by_elimination(self, entries: Array, right: Array) -> Array | None:
        width, lapack = self.width, importlib.import_module("scipy.linalg.lapack")
        band = self._stored(entries, self.rows, self.columns, 2 * width, 3 * width + 1)
        largest = np.zeros(len(right))
        np.maximum.at(largest, self.columns, abs(entries))
        factors, _, solution, info = lapack.dgbsv(width, width, band, right, overwrite_ab=True)
        return solution if not info and (abs(factors[2 * width]) > LEAST_PIVOT * largest).all() else None


_latest: dict[tuple[str, bytes, bytes], Band] = {}


def _band_of(matrix: Any) -> Band:
    """A loop's matrices have one pattern, or two or three by turns."""
    pointers, indices = (xxhash.xxh3_128_digest(part.tobytes()) for part in (matrix.indptr, matrix.indices))
    band = _latest.pop(key := (matrix.format, pointers, indices), None) or Band(matrix)
    _latest[key] = band
    for old in list(_latest)[:-3]:
        _latest.pop(old, None)
    return band
