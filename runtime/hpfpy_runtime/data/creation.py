"""Making DistArrays. No rank ever holds more of one than its share, and all functions are collective.

`dist` names a format for each axis, as in "BLOCK, *"; None means BLOCK on the first axis.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, SupportsIndex, TypeAlias

import numpy as np
import xxhash
from numpy.typing import ArrayLike, DTypeLike, NDArray

from hpfpy_runtime.data import boxes, parts
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.job import agreement, world

Shape: TypeAlias = SupportsIndex | Sequence[SupportsIndex]


def distribute(array: ArrayLike | DistArray, dist: str | None = None) -> DistArray:
    """A distributed copy of an array that is the same on every rank, or of a DistArray."""
    if isinstance(array, DistArray):
        where = _agree("distribute", array.shape, dist, "a DistArray")
        twin = array.copy()
        twin.buffer.place(where)
        return twin
    values = np.asarray(array)
    where = _agree(
        "distribute", values.shape, dist, f"{values.dtype} values with checksum {checksum(values)}"
    )
    return _filled(where, values.dtype, lambda piece: values[parts.index(piece)])


def zeros(shape: Shape, dtype: DTypeLike = float, dist: str | None = None) -> DistArray:
    """Zeros, which take no memory until they are written."""
    where = _agree("zeros", shape, dist, str(np.dtype(dtype)))
    return DistArray(parts.owned_buffer(where, dtype, world.rank(), zeroed=True))


def fromfunction(
    function: Callable[..., ArrayLike],
    shape: Shape,
    dist: str | None = None,
    *,
    dtype: DTypeLike = float,
    **options: Any,
) -> DistArray:
    """`np.fromfunction` for a `function` that works element by element: it is called on pieces.

    As in NumPy, `dtype` is that of the coordinates, and the function's result decides the array's.
    """
    where = _agree("fromfunction", shape, dist, str(np.dtype(dtype)))

    def evaluate(piece: Box) -> NDArray[Any]:
        axes = (boxes.coordinates(axis).astype(dtype) for axis in piece)
        return np.asarray(function(*np.meshgrid(*axes, indexing="ij"), **options))

    # Ranks that own nothing need the dtype too.
    with agreement.shared_errors(world.current()), np.errstate(all="ignore"):
        result = evaluate(tuple(range(min(extent, 1)) for extent in where.shape)).dtype
    agreement.require_same(world.current(), f"rt.fromfunction with a function that returns {result}")
    return _filled(where, result, lambda piece: evaluate(piece).astype(result, casting="safe", copy=False))


def from_local(block: ArrayLike, shape: Shape, dist: str | None = None) -> DistArray:
    """The array of `shape` whose part on this rank, under `dist`, is a copy of `block`."""
    ranks, values = world.current(), np.asarray(block)
    where = _agree("from_local", shape, dist, str(values.dtype))
    owned = where.owned(ranks.rank)
    with agreement.shared_errors(ranks):
        if values.shape != boxes.shape_of(owned) and (values.size or boxes.volume(owned)):
            raise ValueError(
                f"rank {ranks.rank} passed a block of shape {values.shape}, but its part of a {where.shape} "
                f"array under ({where}) has shape {boxes.shape_of(owned)}; "
                "GEN_BLOCK(sizes) describes blocks of any lengths"
            )
        buffer = parts.owned_buffer(where, values.dtype, ranks.rank)
        parts.store(buffer, owned, values)
    return DistArray(buffer)


def random(seed: int | Sequence[int], shape: Shape, dist: str | None = None) -> DistArray:
    """`np.random.default_rng(seed).random(shape)`, on any number of ranks and in any layout."""
    if seed is None:
        raise TypeError("rt.random needs a seed, so that all ranks draw from one sequence")
    bits = np.random.PCG64(seed)
    where = _agree("random", shape, dist, f"seed {np.asarray(seed).tolist()}")
    strides = [math.prod(where.shape[axis + 1 :]) for axis in range(len(where.shape))]
    generator, drawn = np.random.Generator(bits), 0

    def draw(piece: Box) -> NDArray[np.float64]:
        """Pieces come in C order. Long gaps between elements are jumped, and short ones drawn in vain."""
        nonlocal drawn
        hull = boxes.hull([piece])
        first, last = (sum(axis[end] * n for axis, n in zip(hull, strides, strict=True)) for end in (0, -1))
        if last - first > 4 * boxes.volume(piece) + 4096:
            k = next(k for k, axis in enumerate(piece) if len(axis) > 1)
            halves = piece[k][: len(piece[k]) // 2], piece[k][len(piece[k]) // 2 :]
            return np.concatenate([draw((*piece[:k], half, *piece[k + 1 :])) for half in halves], axis=k)
        bits.advance(first - drawn)
        stretch, drawn = generator.random(last + 1 - first), last + 1
        spread = np.lib.stride_tricks.as_strided(stretch, boxes.shape_of(hull), [8 * n for n in strides])
        return np.asarray(spread[boxes.index(piece, [axis.start for axis in hull])])

    return _filled(where, np.float64, draw)


def _agree(function: str, shape: Shape, dist: str | None, details: str) -> Layout:
    """The layout asked for, once all ranks are known to ask for the same."""
    extents = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
    ranks = world.current()
    agreement.require_same(ranks, f"rt.{function}(shape {extents}, dist {dist!r}, {details})")
    if min(extents, default=0) < 0:
        raise ValueError("negative dimensions are not allowed")
    return parts.layout_for(dist, extents, ranks.size)


def _filled(where: Layout, dtype: DTypeLike, values: Callable[[Box], ArrayLike]) -> DistArray:
    ranks = world.current()
    with agreement.shared_errors(ranks):
        buffer: Buffer = parts.owned_buffer(where, dtype, ranks.rank)
        for piece in parts.own_pieces(where, ranks.rank):
            parts.store(buffer, piece, values(piece))
    return DistArray(buffer)


def checksum(values: NDArray[Any]) -> str:
    """Of all elements, whatever their order in memory."""
    parts.numeric(values.dtype)
    digest = xxhash.xxh3_64()
    for piece in parts.pieces(boxes.whole(values.shape)):
        block = values[parts.index(piece)]
        with np.errstate(all="ignore"):  # The padding of a long double is arbitrary.
            digest.update(np.ascontiguousarray(block, complex if block.dtype.char in "gG" else None).data)
    return digest.hexdigest()
