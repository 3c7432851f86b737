"""Small NumPy arrays that lie in memory as the symbolic ones do, so that NumPy can be asked about order."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy.frontend.symbolic.values import Array, Unsupported, axis
from hpfpy.ir import algebra
from hpfpy.ir.algebra import ONE, ZERO
from hpfpy.ir.nodes import Const, Expr, Op, Var
from hpfpy.ir.types import INT
from hpfpy.ir.walk import names, rewrite, substitute

_TYPICAL = 101
_ROW = 1 << 64
_LARGEST = 1 << 22


@lru_cache(maxsize=4096)
def _distances(index: tuple[Expr, ...], ndim: int) -> tuple[int, ...]:
    """How far a step along each axis goes in memory, at typical sizes. Only their order means anything."""
    own = set(map(axis, range(ndim)))

    def sized(e: Expr) -> Expr | None:  # A difference or a quotient of typical sizes would be no size.
        if not (isinstance(e, Op) and e.name in ("multiply", "floor_divide", "remainder") and names(e) & own):
            return None
        args = (a if isinstance(a, Const) or names(a) & own else algebra.integer(_TYPICAL) for a in e.args)
        return algebra.apply(e.name, tuple(args), e.type) if e.type == INT else None

    index = tuple(rewrite(subscript, sized) for subscript in index)
    typical: dict[Any, Expr] = {
        name: Const(name.type.python(_TYPICAL), name.type) for name in names(*index) if isinstance(name, Var)
    }
    origin = typical | {axis(k): ZERO for k in range(ndim)}
    found = [0] * ndim
    for subscript in index:
        start = substitute(subscript, origin)
        for k in range(ndim):
            step = 0
            if axis(k) in names(subscript):
                moved = algebra.constant(algebra.sub(substitute(subscript, origin | {axis(k): ONE}), start))
                step = 1 if moved is None else moved
            found[k] = found[k] * _ROW + step
    return tuple(found)


def stand_in(array: Array, length: int = 2, value: int = 1, gaps: bool = False) -> NDArray[Any]:
    """An array full of `value`, whose axes have `length` unless they are known to have one element."""
    distances = _distances(array.index, array.ndim)
    shape = [1 if extent == ONE else length for extent in array.shape]
    order = _sorted_axes(distances, [extent > 1 for extent in shape])
    stored = [shape[k] + gaps if distances[k] else 1 for k in order]
    if max(math.prod(stored), math.prod(shape)) > _LARGEST:
        raise Unsupported("an array has too many axes")
    whole = np.full(stored, value, array.element.dtype).transpose(np.argsort(order))
    key: Any = (*map(slice, shape), ...)
    part: NDArray[Any] = whole[key]
    return part if list(part.shape) == shape else np.broadcast_to(part, shape)


def _sorted_axes(strides: Sequence[int], moving: Sequence[bool]) -> list[int]:
    """The axes by falling stride. Those that do not move keep their places."""
    places = [k for k in range(len(strides)) if moving[k]]
    ranked = dict(zip(places, sorted(places, key=lambda k: -abs(strides[k])), strict=True))
    return [ranked.get(k, k) for k in range(len(strides))]


def order_of(array: NDArray[Any]) -> list[int]:
    """The axes from outermost to innermost in memory."""
    return _sorted_axes(array.strides, [extent > 1 for extent in array.shape])


def memory_order(*arrays: Array) -> list[int]:
    """The axes, from outermost to innermost, of what a ufunc makes of these operands."""
    ndim = max((array.ndim for array in arrays), default=0)
    distances = (_distances(array.index, array.ndim) for array in arrays)
    moving = ([abs(distance) for distance in steps if distance] for steps in distances)
    if all(steps == sorted(steps, reverse=True) for steps in moving):
        return list(range(ndim))
    operands: list[Any] = [*map(stand_in, arrays), None]
    return order_of(np.nditer(operands, op_dtypes=[None] * len(arrays) + [bool]).operands[-1])
