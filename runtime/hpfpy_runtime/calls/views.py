"""Arrays as compiled code hands them on: a whole Buffer, or a View of one."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.engine import Footprint, Read, Region, Write

Walk = tuple[Any, int, int]
"""One axis of a buffer as a view sees it: the view's axis along it (or None), its start and step."""


class View:
    """Slices and a transposition of a buffer. Axes of `shape` that walk nothing have length one.

    If it is `new`, the program made it as a view, so it is no array that Python already has.
    """

    __slots__ = ("buffer", "new", "shape", "walks")

    def __init__(
        self, buffer: Buffer, shape: tuple[int, ...], walks: tuple[Walk, ...], new: bool = False
    ) -> None:
        self.buffer, self.shape, self.walks, self.new = buffer, shape, walks, new

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype


class Reshaped:
    """Any other view: its first element lies at `origin` in the buffer, and its neighbours at `steps`.

    There is one step for each axis of `shape`. `part` is "real" or "imag" for half of a complex buffer.
    """

    __slots__ = ("buffer", "origin", "part", "shape", "steps", "writeable")

    def __init__(
        self,
        buffer: Buffer,
        shape: tuple[int, ...],
        origin: tuple[int, ...],
        steps: tuple[tuple[int, ...], ...],
        part: str | None = None,
        writeable: bool = True,
    ) -> None:
        self.buffer, self.shape, self.origin, self.steps = buffer, shape, origin, steps
        self.part, self.writeable = part, writeable


Handle = Buffer | View


def as_view(handle: Handle) -> View:
    if isinstance(handle, View):
        return handle
    return View(handle, handle.shape, tuple((k, 0, 1) for k in range(handle.ndim)))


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


def position(index: int, extent: int) -> int:
    """Where a subscript lands."""
    if not -extent <= index < extent:
        raise IndexError(f"index {index} is out of bounds for an axis of size {extent}")
    return index % extent
