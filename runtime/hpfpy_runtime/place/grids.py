"""The grids that a nest might be split over: the best shapes for itself, and those that suit an array."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache

from hpfpy_runtime.data.mapping import GridAxis
from hpfpy_runtime.place.costs import Along, Nest, Split, Use


@lru_cache(maxsize=256)
def factorizations(size: int, count: int) -> list[tuple[int, ...]]:
    """The shapes of grids with `size` ranks and `count` axes, none of length 1, the squarest first."""
    if count == 1:
        return [(size,)] if size > 1 else []
    low = [k for k in range(2, math.isqrt(size) + 1) if size % k == 0]
    firsts = sorted({*low, *(size // k for k in low)}, reverse=True)
    return sorted(((k, *rest) for k in firsts for rest in factorizations(size // k, count - 1)), key=sum)


def own(nest: Nest, size: int, most_axes: int, seconds: Callable[[Split], float]) -> Iterator[Split]:
    """For each set of dims, the grid that takes fewest `seconds`. Arrays ascend along it."""
    largest = max(nest.uses, key=lambda use: (use.writes, use.nbytes))
    backwards = {dim for dim, turned in zip(largest.dims, largest.backwards, strict=True) if turned}

    def over(dims: Sequence[int], shape: Sequence[int]) -> Split:
        axes = {
            dim: Along(GridAxis(math.prod(shape[k + 1 :]), shape[k]), backwards=dim in backwards)
            for k, dim in enumerate(dims)
        }
        return tuple(map(axes.get, range(len(nest.extents))))

    alone = _summed(nest) | ({len(nest.extents) - 1} if nest.pipelined else set())
    for count in range(1, most_axes + 1):
        for dims in itertools.combinations(range(len(nest.extents)), count):
            if (count == 1 or alone.isdisjoint(dims)) and (shapes := factorizations(size, count)):
                yield min((over(dims, shape) for shape in shapes), key=seconds)


def following(nest: Nest, use: Use, layout: Split, others: Sequence[GridAxis] = ()) -> Split | None:
    """The split that uses an array where it lies, as far as the nest's dims allow.

    Dims that are left take over the grid's other axes, as from one step of a Fourier transform to the next.
    """
    split: list[Along | None] = [None] * len(nest.extents)
    left = list(others)
    for along, dim, backwards in zip(layout, use.dims, use.backwards, strict=True):
        if along and dim >= 0 and split[dim] is None:
            split[dim] = along.turned(backwards)
        elif along:
            left.append(along.grid)
    free = [dim for dim, along in enumerate(split) if along is None and dim not in _summed(nest)]
    if len(left) > len(free):
        return None
    for dim, grid in zip(free, left, strict=False):
        split[dim] = Along(grid)
    return tuple(split) if any(split) else None


def _summed(nest: Nest) -> set[int]:
    """The dims along which positions add to the same elements."""
    sums = [use for use in nest.uses if use.accumulates and not use.irregular]
    return {dim for dim in range(len(nest.extents)) for use in sums if dim not in use.dims}
