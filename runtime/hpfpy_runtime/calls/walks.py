"""What is left of a loop over arrays, in a form that both Python and a stretch can take up."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np


class Walk:
    """The items at the `positions` of `parts`: an array, a range, or a tuple of such that are zipped."""

    __slots__ = ("parts", "positions")

    def __init__(self, positions: range, parts: Any) -> None:
        self.positions, self.parts = positions, parts

    def first(self) -> Any:
        return _item(self.parts, self.positions.start)

    def cut(self, key: slice) -> Walk:
        return Walk(self.positions[key], self.parts)

    def __iter__(self) -> Iterator[Any]:
        return _items(self.parts, slice(self.positions.start, self.positions.stop))

    def vectors(self) -> list[Any]:
        """The arrays whose items are elements, rather than views."""
        pending = [self.parts]
        for part in pending:  # grows while it is read
            pending += part if type(part) is tuple else ()
        return [part for part in pending if type(part) is np.ndarray and part.ndim == 1]


def _item(parts: Any, position: int) -> Any:
    return tuple([_item(part, position) for part in parts]) if type(parts) is tuple else parts[position]


def _items(parts: Any, key: slice) -> Iterator[Any]:
    if type(parts) is tuple:
        return zip(*[_items(part, key) for part in parts], strict=False)
    items: Iterator[Any] = iter(parts[key])
    return items


def over(value: Any) -> Walk | None:
    if type(value) is np.ndarray and value.ndim and value.dtype.kind in "biufc":
        return Walk(range(len(value)), value)
    if type(value) is range and max(abs(value.start), abs(value.stop)) < 1 << 62:
        return Walk(range(len(value)), value)
    return value if type(value) is Walk else None


def made_by(callee: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Walk | None:
    """What stands for a call of `enumerate` or `zip`, if only a loop is going to see the result."""
    if callee is enumerate and args and keywords.keys() <= {"start"}:
        starts = [*args[1:], *keywords.values()] or [0]
        if (inner := over(args[0])) is None or list(map(type, starts)) != [int]:
            return None
        return Walk(inner.positions, (range(starts[0], starts[0] + len(inner.positions)), inner.parts))
    inners = [inner for inner in map(over, args) if inner is not None]
    if callee is not zip or keywords or not args or len(inners) < len(args):
        return None
    return Walk(min((inner.positions for inner in inners), key=len), tuple([inner.parts for inner in inners]))
