"""Layouts: the DISTRIBUTE and ALIGN directives of HPF 2.0, for any number of ranks."""

from __future__ import annotations

import itertools
import math
import operator
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.mapping import AxisMap, Deal, GridAxis, Mapping
from hpfpy_runtime.machine import cost

KINDS = ("BLOCK", "CYCLIC", "GEN_BLOCK", "*")


@dataclass(frozen=True, slots=True)
class Format:
    """The distribution of one axis. `argument` is a block length or, for GEN_BLOCK, a sequence of them."""

    kind: str
    argument: Any = None

    def __str__(self) -> str:
        if self.argument is None:
            return self.kind
        lengths = self.argument if self.kind == "GEN_BLOCK" else [self.argument]
        return f"{self.kind}({','.join(map(str, lengths))})"


@dataclass(frozen=True, slots=True)
class Layout:
    """Who owns which elements of an array of `shape`, among `size` ranks. `formats` only names it."""

    shape: tuple[int, ...]
    size: int
    mapping: Mapping
    formats: tuple[str, ...]

    def owned(self, rank: int) -> Box:
        """The elements of `rank`. If it has none, the distributed axes are empty, or else the first.

        A 0-d array is owned by every rank.
        """
        everything = boxes.whole(self.shape)
        if any(grid.place(rank) != place for grid, place in self.mapping.fixed):
            return tuple(boxes.NOTHING for _ in everything[:1]) + everything[1:]
        return tuple(
            extent if axis is None else axis.held(axis.deal.grid.place(rank), extent)
            for axis, extent in zip(self.mapping.axes, everything, strict=True)
        )

    def is_primary(self, rank: int) -> bool:
        """Whether `rank` belongs to the first replica. The primary ranks own each element once."""
        return self.mapping.replica(rank) == 0

    def __str__(self) -> str:
        return ", ".join(self.formats)


def from_mapping(mapping: Mapping, shape: tuple[int, ...], size: int) -> Layout:
    """The layout with a given mapping, named after its deals."""
    if not shape:
        return distribute((), (), size)
    return Layout(shape, size, mapping, tuple(_name(axis) for axis in mapping.axes))


def _name(axis: AxisMap | None) -> str:
    if axis is None:
        return "*"
    if not axis.deal.cyclic:
        return "BLOCK"
    return "CYCLIC" if axis.deal.block == 1 else f"CYCLIC({axis.deal.block})"


def parse(dist: str, shape: Sequence[int], size: int, grid: Sequence[int | None] | None = None) -> Layout:
    """The layout that a string such as "BLOCK, *" or "(cyclic(2), GEN_BLOCK(3,5,2))" describes.

    Unlike `distribute`, this refuses block lengths that do not suit the number of ranks.
    """
    if not isinstance(dist, str):
        raise TypeError(f'a distribution is a string such as "BLOCK, *", not {type(dist).__name__}')
    text = dist.strip()
    if text.startswith("(") and text.endswith(")"):
        text = text[1:-1].strip()
    formats = [_parse_format(word, dist) for word in re.split(r",(?![^(]*\))", text)] if text else []
    layout = distribute(formats, shape, size, grid)
    for given, axis, extent in zip(formats, layout.mapping.axes, layout.shape, strict=True):
        ranks = 1 if axis is None else axis.deal.grid.length
        if given.kind == "GEN_BLOCK" and len(given.argument) != ranks:
            raise ValueError(f"{given} needs one length for each of the {ranks} ranks along its axis")
        if given.kind == "BLOCK" and given.argument and given.argument * ranks < extent:
            raise ValueError(f"{given} on {ranks} ranks cannot hold an axis of {extent} elements")
    return layout


def _parse_format(word: str, dist: str) -> Format:
    match = re.fullmatch(r"\s*(\*|\w+)\s*(?:\(\s*(-?\d+(?:\s*,\s*-?\d+)*)\s*,?\s*\))?\s*", word)
    if match and (kind := match[1].upper()) in KINDS:
        lengths = tuple(map(int, match[2].split(","))) if match[2] else ()
        if kind == "GEN_BLOCK" and lengths:
            return Format(kind, lengths)
        if kind != "GEN_BLOCK" and len(lengths) <= (kind != "*"):
            return Format(kind, *lengths)
    raise ValueError(
        f"cannot read {word.strip()!r} in the distribution {dist!r}: "
        "write BLOCK, BLOCK(m), CYCLIC, CYCLIC(k), GEN_BLOCK(sizes) or * for each axis"
    )


def distribute(
    formats: Sequence[Format], shape: Sequence[int], size: int, grid: Sequence[int | None] | None = None
) -> Layout:
    """Deal the axes that are not `*`, left to right, to the axes of a row-major grid of `size` ranks.

    Grid extents that are None are filled in. A grid or block lengths meant for another number of
    ranks are adapted. If no axis is distributed, every rank owns the whole array.
    """
    shape = tuple(map(operator.index, shape))
    formats = [_checked(given) for given in formats]
    names = tuple(map(str, formats))
    if len(formats) != len(shape):
        raise ValueError(
            f"the distribution ({', '.join(names)}) has {len(formats)} axes, but the array has {len(shape)}"
        )
    dealt = [k for k, given in enumerate(formats) if given.kind != "*"]
    if not dealt:
        everywhere = (GridAxis(1, size),) if size > 1 else ()
        return Layout(shape, size, Mapping((None,) * len(shape), (), everywhere), names)
    if grid is None:
        grid = [len(formats[k].argument) if formats[k].kind == "GEN_BLOCK" else None for k in dealt]
    if len(grid) != len(dealt):
        raise ValueError(
            f"the distribution ({', '.join(names)}) splits {len(dealt)} axes, "
            f"but the processor grid has {len(grid)}"
        )
    axes: list[AxisMap | None] = [None] * len(shape)
    stride = size
    for k, length in zip(dealt, _fit(grid, size), strict=True):
        stride //= length
        deal = _deal(formats[k], shape[k], GridAxis(stride, length), size)
        axes[k] = AxisMap(deal) if length > 1 else None
    return Layout(shape, size, Mapping(tuple(axes)), names)


def _checked(given: Format) -> Format:
    if given.kind not in KINDS:
        raise ValueError(f"{given.kind!r} is not one of {', '.join(KINDS)}")
    if given.kind == "GEN_BLOCK":
        given = Format(given.kind, tuple(map(operator.index, given.argument)))
        if min(given.argument, default=-1) < 0:
            raise ValueError(f"{given} needs block lengths that are not negative")
    elif given.argument is not None:
        given = Format(given.kind, operator.index(given.argument))
        if given.argument < 1:
            raise ValueError(f"{given} needs a block length of at least 1")
    return given


def _fit(grid: Sequence[int | None], size: int) -> list[int]:
    """Extents whose product is `size`: those given as far as they divide it, the others even."""
    extents = []
    for wanted in grid:
        if wanted is not None and wanted < 1:
            raise ValueError(f"a processor grid cannot have an extent of {wanted}")
        extents.append(math.gcd(wanted or 1, size))
        size //= extents[-1]
    free = [k for k, wanted in enumerate(grid) if wanted is None] or [0]
    shares = [1] * len(free)
    for factor in reversed(_prime_factors(size)):
        shares[shares.index(min(shares))] *= factor
    for k, share in zip(free, sorted(shares, reverse=True), strict=True):
        extents[k] *= share
    return extents


def _prime_factors(number: int) -> list[int]:
    factors = []
    for factor in range(2, math.isqrt(number) + 1):
        while number % factor == 0:
            factors.append(factor)
            number //= factor
    return [*factors, number]


def _deal(given: Format, extent: int, grid: GridAxis, size: int) -> Deal:
    if given.kind == "CYCLIC":
        return Deal(grid, extent, given.argument or 1, cyclic=True)
    if given.kind == "BLOCK":
        return block_deal(extent, grid, size, given.argument)
    if sum(given.argument) < extent:
        raise ValueError(f"{given} cannot hold an axis of {extent} elements")
    starts = [0, *itertools.accumulate(given.argument)]
    cuts = tuple(starts[-(-place * len(given.argument) // grid.length)] for place in range(1, grid.length))
    return Deal(grid, extent, max(-(-extent // grid.length), 1), cuts=cuts)


def block_deal(extent: int, grid: GridAxis, size: int, at_least: int | None = None) -> Deal:
    """BLOCK or BLOCK(at_least). Plain BLOCK over all of `size` unequal ranks follows their speeds."""
    block = max(-(-extent // grid.length), at_least or 1)
    if at_least is None and grid.length == size > 1 and not (machine := cost.current(size)).uniform:
        return Deal(grid, extent, block, cuts=machine.cuts(extent))
    return Deal(grid, extent, block)


def align(
    target: Layout, shape: Sequence[int], subscripts: Sequence[tuple[int, int, int] | int | None]
) -> Layout:
    """Put each element of an array of `shape` with the elements of `target` that `subscripts` name.

    For each axis of the target, (k, a, b) stands for `a * i + b` with i the array's index on axis k,
    an int for itself, and None for every index. Elements beyond the target go with its edge.
    """
    shape = tuple(map(operator.index, shape))
    if len(subscripts) != len(target.shape):
        raise ValueError(
            f"the alignment has {len(subscripts)} subscripts for a target of {len(target.shape)} axes"
        )
    if not shape:
        return distribute((), (), target.size)
    axes: list[AxisMap | None] = [None] * len(shape)
    names = ["*"] * len(shape)
    fixed, replicated = list(target.mapping.fixed), list(target.mapping.replicated)
    used = [subscript[0] for subscript in subscripts if isinstance(subscript, tuple)]
    if len(set(used)) < len(used) or not all(0 <= k < len(shape) for k in used):
        raise ValueError("an alignment may use each axis of the array at most once")
    for subscript, axis, name in zip(subscripts, target.mapping.axes, target.formats, strict=True):
        if isinstance(subscript, tuple) and subscript[1]:
            k, scale, offset = map(operator.index, subscript)
            axes[k], names[k] = axis and axis.through(scale, offset), name
        elif axis is not None and subscript is None:
            replicated.append(axis.deal.grid)
        elif axis is not None and subscript is not None:
            constant = operator.index(subscript[2] if isinstance(subscript, tuple) else subscript)
            fixed.append((axis.deal.grid, axis.deal.place(axis.position(constant))))
    mapping = Mapping(tuple(axes), tuple(sorted(fixed)), tuple(sorted(replicated)))
    return Layout(shape, target.size, mapping, tuple(names))
