"""The kernel of a matrix product, which NumPy runs on views of a rank's storage."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.calls.views import local
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.job.threads import limit_blas


class Along(NamedTuple):
    """A subscript: `start`, plus `step` times the position along an `axis`, if there is one.

    That is a view's, by number, or a product's "rows", "columns" or "inner".
    """

    axis: Any
    start: int = 0
    step: int = 1


class Matrix(NamedTuple):
    buffer: str
    subscripts: tuple[Along, ...]


class Product(NamedTuple):
    """`result = left @ right`, with sums of `inner` terms."""

    inner: int
    result: Matrix
    left: Matrix
    right: Matrix


def matrix_product(names: Sequence[str], describe: Callable[..., Product]) -> Callable[..., None]:
    """A kernel on the named buffers. Two more than those are panels, which stand for the factors."""

    def kernel(box: Sequence[range], buffers: Sequence[Buffer], sizes: Sequence[int]) -> None:
        limit_blas()
        inner, *matrices = describe(*sizes)
        operands = [buffers[names.index(matrix.buffer)] for matrix in matrices]
        operands[1:] = buffers[len(names) :] or operands[1:]
        spans = {"rows": box[0], "columns": box[1], "inner": box[2] if len(box) > 2 else range(inner)}

        def part(number: int, *loops: str) -> NDArray[Any]:
            walks = [
                (loop and loops.index(loop), start, step) for loop, start, step in matrices[number].subscripts
            ]
            return local(operands[number], walks, [spans[loop] for loop in loops])

        result = part(0, "rows", "columns")
        if inner <= 0:
            result[...] = 0
            return
        left, right = part(1, "rows", "inner"), part(2, "inner", "columns")
        with np.errstate(all="ignore"):
            if len(spans["inner"]) < inner:  # One rank's part of the sum, into its private copy.
                result += left @ right
            else:
                np.matmul(left, right, out=result)

    return kernel
