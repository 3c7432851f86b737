"""Arrays as compiled code hands them on: a whole Buffer, or a View of one."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.engine import Footprint, Read, Region, Write
from hpfpy_runtime.job.threads import limit_blas

Walk = tuple[Any, int, int]
"""One axis of a buffer as a view sees it: the view's axis along it (or None), its start and step."""


class View:
    """Slices and a transposition of a buffer. Axes of `shape` that walk nothing have length one."""

    __slots__ = ("buffer", "shape", "walks")

    def __init__(self, buffer: Buffer, shape: tuple[int, ...], walks: tuple[Walk, ...]) -> None:
        self.buffer, self.shape, self.walks = buffer, shape, walks

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype

    def of(self, whole: NDArray[Any]) -> NDArray[Any]:
        """The same view of an ndarray that holds the buffer."""
        if 0 in self.shape:
            return np.empty(self.shape, whole.dtype)
        key: Any = (*(_slice(start, step, self.shape, k) for k, start, step in self.walks), ...)
        return _arranged(whole[key], self.walks, len(self.shape))


Handle = Buffer | View
HANDLES = (Buffer, View)


def as_view(handle: Handle) -> View:
    if isinstance(handle, View):
        return handle
    return View(handle, handle.shape, tuple((k, 0, 1) for k in range(handle.ndim)))


def _slice(start: int, step: int, shape: Sequence[int], k: int | None) -> slice:
    stop = start + (1 if k is None else step * shape[k])
    return slice(start, stop if stop >= 0 else None, step or 1)


def _arranged(sliced: NDArray[Any], walks: Sequence[Walk], ndim: int) -> NDArray[Any]:
    moving = [k for k, _, _ in walks if k is not None]
    squeezed = sliced[(*(0 if k is None else slice(None) for k, _, _ in walks), ...)]
    return squeezed.transpose(np.argsort(moving))[
        (*(slice(None) if k in moving else None for k in range(ndim)), ...)
    ]


def local(buffer: Buffer, walks: Sequence[Walk], box: Sequence[range]) -> NDArray[Any]:
    """The local storage of the part `box` of a view."""
    spans = [
        range(start, start + 1)
        if k is None
        else range(start + step * box[k].start, start + step * box[k].stop, step)
        for k, start, step in walks
    ]
    hull = buffer.view(tuple(range(min(s[0], s[-1]), max(s[0], s[-1]) + 1) for s in spans))
    key: Any = (*(slice(None, None, span.step) for span in spans), ...)
    return _arranged(hull[key], walks, len(box))


def copy(target: View, source: View) -> None:
    """Queue `target[...] = source`, each rank copying the part that it has. Collective."""
    starts = [start for view in (target, source) for _, start, _ in view.walks]
    forms = [tuple((k, step) for k, _, step in view.walks) for view in (target, source)]
    _copier(len(target.shape), *forms)(target.buffer, source.buffer, *target.shape, *starts)


@lru_cache(maxsize=256)
def _copier(ndim: int, *forms: tuple[tuple[Any, int], ...]) -> Region:
    def walks(sizes: Sequence[int]) -> list[list[Walk]]:
        starts = iter(sizes[ndim:])
        return [[(k, next(starts), step) for k, step in form] for form in forms]

    def kernel(box: Sequence[range], buffers: Sequence[Buffer], sizes: Sequence[int]) -> None:
        into, origin = (local(buffer, walk, box) for buffer, walk in zip(buffers, walks(sizes), strict=True))
        into[...] = origin

    def footprint(*values: Any) -> Footprint:
        at, sizes = values[:ndim], values[ndim:]
        into, origin = (
            [start if k is None else at[k] * step + start for k, start, step in walk] for walk in walks(sizes)
        )
        return Footprint(tuple(map(range, sizes[:ndim])), 1, (Write(0, *into), Read(1, *origin)))

    sizes = [f"n{k}" for k in range(ndim + sum(map(len, forms)))]
    return Region(kernel, footprint=footprint, buffers=("copy", "original"), sizes=sizes, dims=ndim)


class Matrix(NamedTuple):
    """Which of a region's buffers holds an operand, and how "rows", "columns" and "inner" walk it."""

    buffer: int
    walks: tuple[Walk, ...]


def matrix_product(describe: Callable[..., tuple[Any, ...]]) -> Callable[..., None]:
    """A kernel for BLAS. `describe(*sizes)` gives the inner extent, the result and both factors."""

    def kernel(box: Sequence[range], buffers: Sequence[Buffer], sizes: Sequence[int]) -> None:
        limit_blas()
        inner, *matrices = describe(*sizes)
        spans = {"rows": box[0], "columns": box[1], "inner": box[2] if len(box) > 2 else range(inner)}

        def part(matrix: Matrix, *axes: str) -> NDArray[Any]:
            walks = [(axes.index(name) if name else None, start, step) for name, start, step in matrix[1]]
            return local(buffers[matrix[0]], walks, [spans[name] for name in axes])

        if inner <= 0:
            part(matrices[0], "rows", "columns")[...] = 0
            return
        left, right = part(matrices[1], "rows", "inner"), part(matrices[2], "inner", "columns")
        with np.errstate(all="ignore"):
            result = part(matrices[0], "rows", "columns")
            if len(spans["inner"]) < inner:  # One rank's part of the sum, into its private copy.
                result += left @ right
            else:
                np.matmul(left, right, out=result)

    return kernel


def join(function: Any, parts: Sequence[Handle], option: Any = None) -> Buffer | None:
    """`np.stack`, `np.array` or a concatenation of arrays that stay distributed; None if NumPy must do it."""
    views = [as_view(part) for part in parts]
    axis = (
        0
        if function in (np.array, np.vstack)
        else min(len(views[0].shape) - 1, 1)
        if function is np.hstack
        else option
    )
    if axis is None or len({len(view.shape) for view in views}) > 1 or not views[0].shape:
        return None
    # NumPy checks the shapes and picks the dtype, on arrays that take no memory.
    stacks = function in (np.stack, np.array) or (function is np.vstack and len(views[0].shape) == 1)
    samples = [np.empty((*view.shape, 0), view.dtype) for view in views]
    axis = np.lib.array_utils.normalize_axis_index(axis, len(views[0].shape) + stacks)
    sample = (np.stack if stacks else np.concatenate)(samples, axis)
    result = Buffer(
        sample.shape[:-1], option if function is np.array and option is not None else sample.dtype
    )
    start = 0
    for view in views:
        walks: list[Walk] = [(k, 0, 1) for k in range(len(view.shape))]
        walks[axis : axis + (not stacks)] = [(None, start, 0) if stacks else (axis, start, 1)]
        copy(View(result, view.shape, tuple(walks)), view)
        start += 1 if stacks else view.shape[axis]
    return result
