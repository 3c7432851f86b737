"""Sets of array elements, as products of sets of coordinates.

An axis is a `range` of step 1 or, where a cyclic layout leaves gaps, a sorted int64 array without
duplicates. A box is a tuple of axes; the box `()` is the one element of a 0-d array. Functions that
return a list leave empty members out.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

Coordinates: TypeAlias = NDArray[np.int64]
Axis: TypeAlias = range | Coordinates
Box: TypeAlias = tuple[Axis, ...]
Block: TypeAlias = tuple[range, ...]
"""A box without gaps."""

NOTHING = range(0)


def coordinates(axis: Axis) -> Coordinates:
    return np.arange(axis.start, axis.stop, dtype=np.int64) if isinstance(axis, range) else axis


def compact(values: Coordinates) -> Axis:
    """Sorted distinct `values`, as a range if they have no gaps."""
    if not len(values):
        return NOTHING
    extent = bounds(values)
    return extent if len(extent) == len(values) else values


def distinct(values: Coordinates) -> Coordinates:
    """`np.unique`, which hashes, and so takes far longer on a few ascending sequences."""
    ordered = np.sort(values, axis=None, kind="stable")
    return np.concatenate([ordered[:1], ordered[1:][ordered[1:] != ordered[:-1]]])


def bounds(axis: Axis) -> range:
    """The least range that holds `axis`."""
    if isinstance(axis, range):
        return axis
    return range(int(axis[0]), int(axis[-1]) + 1) if len(axis) else NOTHING


def clip(axis: range, limits: range) -> range:
    start = axis.start if axis.start > limits.start else limits.start
    stop = axis.stop if axis.stop < limits.stop else limits.stop
    return range(start, stop) if start < stop else NOTHING


def common(a: Axis, b: Axis) -> Axis:
    """The intersection of two axes."""
    if isinstance(a, range):
        return clip(a, b) if isinstance(b, range) else common(b, a)
    if isinstance(b, range):
        return compact(a[a.searchsorted(b.start) : a.searchsorted(b.stop)])
    return compact(np.intersect1d(a, b, assume_unique=True))


def without(a: Axis, b: Axis) -> list[Axis]:
    """The difference of two axes, in disjoint pieces."""
    pieces: tuple[Axis, ...]
    if isinstance(b, range):
        extent = bounds(a)
        pieces = (
            (common(a, range(extent.start, b.start)), common(a, range(b.stop, extent.stop))) if b else (a,)
        )
    else:
        pieces = (compact(np.setdiff1d(coordinates(a), b, assume_unique=True)),)
    return [piece for piece in pieces if len(piece)]


def unite(axes: Iterable[Axis]) -> list[Axis]:
    """The union of axes, in disjoint ascending pieces."""
    pieces = [axis for axis in axes if len(axis)]
    if len(pieces) < 2:
        return pieces
    ranges = sorted((axis.start, axis.stop) for axis in pieces if isinstance(axis, range))
    if len(ranges) < len(pieces):
        return [compact(distinct(np.concatenate([coordinates(axis) for axis in pieces])))]
    united: list[Axis] = []
    start, stop = ranges[0]
    for low, high in ranges:
        if low > stop:
            united.append(range(start, stop))
            start = low
        stop = max(stop, high)
    return [*united, range(start, stop)]


def runs(axis: Axis) -> tuple[Coordinates, Coordinates]:
    """The starts and stops of the stretches of consecutive coordinates in a non-empty axis."""
    if isinstance(axis, range):
        return np.array([axis.start]), np.array([axis.stop])
    gaps = np.flatnonzero(np.diff(axis) > 1)
    return axis[np.append(0, gaps + 1)], axis[np.append(gaps, -1)] + 1


def whole(shape: Sequence[int]) -> Block:
    return tuple(map(range, shape))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(map(len, box))


def hull(boxes: Sequence[Box]) -> Block:
    """The least block that holds one or more non-empty boxes."""
    if len(boxes) == 1:
        return tuple(map(bounds, boxes[0]))
    return tuple(
        range(min([int(axis[0]) for axis in axes]), max([int(axis[-1]) for axis in axes]) + 1)
        for axes in zip(*boxes, strict=True)
    )


def intersect(a: Box, b: Box) -> Box | None:
    """The common part of two boxes, or None if they have none."""
    box = tuple(map(common, a, b))
    return box if all(map(len, box)) else None


def contains(outer: Box, inner: Box) -> bool:
    """Whether a non-empty box lies in `outer`."""
    for a, b in zip(outer, inner, strict=True):
        if isinstance(a, range):
            if b[0] < a.start or b[-1] >= a.stop:
                return False
        elif len(common(a, b)) < len(b):
            return False
    return True


def subtract(boxes: Iterable[Box], hole: Box) -> list[Box]:
    """`boxes` without the elements of `hole`. Disjoint boxes stay disjoint, and rows stay long."""
    rest = []
    for box in boxes:
        shared = intersect(box, hole)
        if shared is None:
            rest.append(box)
            continue
        for k, (axis, inside) in enumerate(zip(box, shared, strict=True)):
            if len(inside) < len(axis):
                rest += [(*shared[:k], piece, *box[k + 1 :]) for piece in without(axis, inside)]
    return rest


def include(boxes: list[Box], box: Box) -> None:
    """Add a non-empty box to a list that may overlap, keeping no box that lies within another."""
    for other in boxes:
        if contains(other, box):
            return
    boxes[:] = [*(other for other in boxes if not contains(box, other)), box]


def disjoint(boxes: Iterable[Box]) -> list[Box]:
    """The same elements, each once."""
    result: list[Box] = []
    for box in sorted(boxes, key=volume, reverse=True):
        pieces = [box]
        for earlier in result:
            pieces = subtract(pieces, earlier)
        result += pieces
    return result


def slabs(box: Box, limit: int) -> Iterator[Box]:
    """Cut a non-empty box, in C order, into boxes of at most `limit` elements."""
    if volume(box) <= limit:
        yield box
        return
    first, rest = box[0], box[1:]
    rows = max(limit // volume(rest), 1)
    for start in range(0, len(first), rows):
        for inner in slabs(rest, limit):
            yield (first[start : start + rows], *inner)


def index(box: Box, origin: Sequence[int]) -> tuple[Any, ...]:
    """The NumPy subscript of `box` in an array whose first element is at `origin`.

    It selects an array of the box's shape, which is a view unless an axis is unevenly spaced.
    """
    subscripts = [_subscript(axis, first) for axis, first in zip(box, origin, strict=True)]
    uneven = [k for k, subscript in enumerate(subscripts) if not isinstance(subscript, slice)]
    if len(uneven) > 1:
        # NumPy keeps indexed axes in place only if they are neighbours.
        start, stop = uneven[0], uneven[-1] + 1
        subscripts[start:stop] = np.ix_(*(coordinates(box[k]) - origin[k] for k in range(start, stop)))
    return (*subscripts, ...)


def is_even(box: Box) -> bool:
    """Whether `index` selects a view."""
    return all(isinstance(_subscript(axis, 0), slice) for axis in box)


def _subscript(axis: Axis, origin: int) -> Any:
    if not len(axis):
        return slice(0)
    if isinstance(axis, range):
        return slice(axis.start - origin, axis.stop - origin)
    steps = np.diff(axis)
    step = int(steps[0]) if len(steps) else 1
    if (steps == step).all():
        return slice(int(axis[0]) - origin, int(axis[-1]) + 1 - origin, step)
    return axis - origin
