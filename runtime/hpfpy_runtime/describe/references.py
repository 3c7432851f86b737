"""Accesses in a normal form, with their images and preimages between positions and elements."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Axis, Block, Box, Coordinates
from hpfpy_runtime.data.mapping import solve
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe.footprint import Access, Anywhere, Diagonal, Index, Read, Span, Write
from hpfpy_runtime.describe.irregular import Found, Solved

Cover: TypeAlias = Sequence[Sequence[Axis]]
"""A set of positions: the product, over the dims, of unions of disjoint pieces."""

NARROW = 64
"""Spans up to this wide are enumerated where positions have gaps; wider ones are bounded."""

MAX_PERIODS = 8


class Subscript(NamedTuple):
    """For position i along `dim`, the elements `(v // divisor) % modulus + shift`, for v from
    `scale * i + offset` to `last_scale * i + last_offset` inclusive.

    A modulus of 0 stands for none. If `dim` is -1, both scales are 0.
    """

    dim: int
    scale: int
    offset: int
    last_scale: int
    last_offset: int
    divisor: int = 1
    modulus: int = 0
    shift: int = 0

    @property
    def sliding(self) -> bool:
        """Whether it is a window of constant width that moves with the position."""
        return self.scale == self.last_scale != 0

    @property
    def affine(self) -> bool:
        return self.sliding and self.divisor == 1 and not self.modulus

    @property
    def width(self) -> int:
        return self.last_offset - self.offset + 1

    @property
    def centre(self) -> int:
        return (self.offset + self.last_offset) // 2

    def values(self, positions: range) -> range:
        """The hull of the elements for non-empty `positions`, before the modulus is taken."""
        low, high = positions.start, positions.stop - 1
        first = self.scale * (low if self.scale > 0 else high) + self.offset
        last = self.last_scale * (high if self.last_scale > 0 else low) + self.last_offset
        return range(first // self.divisor, last // self.divisor + 1)

    def image(self, positions: Axis, extent: int) -> list[Axis]:
        """The elements of an axis of `extent` that `positions` name, with any stride's gaps filled."""
        if not isinstance(positions, range) and self.sliding and self.width <= NARROW:
            named = boxes.distinct(self._enumerate(positions))
            return boxes.unite([boxes.common(named, range(extent))])
        values = self.values(boxes.bounds(positions))
        if not self.modulus:
            return [values] if (values := boxes.clip(values, range(extent))) else []
        start = values.start % self.modulus
        stop = start + min(len(values), self.modulus)
        pieces = ((start, min(stop, self.modulus)), (0, stop - self.modulus))
        return boxes.unite(
            boxes.clip(range(a + self.shift, b + self.shift), range(extent)) for a, b in pieces
        )

    def preimage(self, elements: Axis, space: range, slack: int = 0) -> list[Axis]:
        """The positions in `space` that name any of `elements`, or come within `slack` of them.

        Exact, except that a modulus that repeats often gives all of `space`.
        """
        if not isinstance(elements, range) and self.sliding and self.width <= NARROW and not slack:
            positions = boxes.coordinates(space)
            hits = np.isin(self._enumerate(positions), elements).any(axis=1)
            return boxes.unite([boxes.compact(positions[hits])])
        wanted = boxes.bounds(elements)
        if not self.modulus:
            found = self._reaching(wanted.start, wanted.stop, space, slack)
            return [found] if found else []
        values = self.values(space)
        periods = range(values.start // self.modulus, (values.stop - 1) // self.modulus + 1)
        wanted = boxes.clip(range(wanted.start - self.shift, wanted.stop - self.shift), range(self.modulus))
        if not wanted or len(periods) > MAX_PERIODS:
            return [space] if wanted else []
        starts = (period * self.modulus for period in periods)
        return boxes.unite(self._reaching(s + wanted.start, s + wanted.stop, space, slack) for s in starts)

    def _reaching(self, start: int, stop: int, space: range, slack: int) -> range:
        far = 1 << 100
        below = solve(self.scale, self.offset, -far, stop * self.divisor + slack)
        above = solve(self.last_scale, self.last_offset, start * self.divisor - slack, far)
        return boxes.clip(boxes.clip(space, below), above)

    def _enumerate(self, positions: Coordinates) -> Coordinates:
        values = np.add.outer(self.scale * positions, np.arange(self.offset, self.last_offset + 1))
        values //= self.divisor
        return np.asarray(values % self.modulus + self.shift if self.modulus else values)


class Reference(NamedTuple):
    """An access to the buffer in `slot`, whose footprint over the whole space lies in non-empty `extent`.

    A `certain` write leaves no element of its image unwritten. `op` is that of an accumulation.
    `access` numbers the footprint's entry if that has a solved or inspected subscript, else it is -1.
    """

    slot: int
    shape: tuple[int, ...]
    subscripts: tuple[Subscript, ...]
    extent: Block
    writes: bool
    certain: bool
    op: str | None
    access: int = -1

    def image(self, cover: Cover) -> list[Box]:
        """Disjoint boxes that hold the elements that the positions in `cover` touch."""
        return list(itertools.product(*self.axes(cover)))

    def axes(self, cover: Cover) -> list[Sequence[Axis]]:
        """The image as disjoint pieces of each axis."""
        axes: list[Sequence[Axis]] = []
        for subscript, length, extent in zip(self.subscripts, self.shape, self.extent, strict=True):
            if subscript.dim < 0:
                axes.append((extent,))
            elif len(pieces := cover[subscript.dim]) == 1:
                axes.append(subscript.image(pieces[0], length))
            else:
                axes.append(boxes.unite(a for piece in pieces for a in subscript.image(piece, length)))
        return axes

    def preimage(self, box: Box, space: Block) -> Cover | None:
        """The positions that may touch `box`, or None if there are none."""
        inside = boxes.intersect(box, self.extent)
        if inside is None:
            return None
        cover: list[list[Axis]] = [[axis] for axis in space]
        for subscript, elements in zip(self.subscripts, inside, strict=True):
            if subscript.dim >= 0:
                found = subscript.preimage(elements, space[subscript.dim])
                cover[subscript.dim] = boxes.unite(
                    [boxes.common(a, b) for a in found for b in cover[subscript.dim]]
                )
        return cover if all(cover) else None


def normalize(
    accesses: Sequence[Access], space: Block, slots: Sequence[int], facts: Mapping[int, Facts]
) -> list[Reference]:
    """The references of a non-empty space. Neighbouring reads are joined, and empty ones dropped."""
    found = []
    reads: dict[int, list[tuple[Subscript, ...]]] = {}
    for number, access in enumerate(accesses):
        slot = slots[access.buffer]
        shape = facts[slot].shape
        subscripts = tuple(
            [_subscript(given, space, length) for given, length in zip(access.subscripts, shape, strict=True)]
        )
        if any([isinstance(given, (Found, Solved)) for given in access.subscripts]):
            one = _reference(slot, shape, subscripts, space, not isinstance(access, Read), False, access.op)
            found.append(one and one._replace(access=number))
        elif isinstance(access, Read):
            reads.setdefault(slot, []).append(subscripts)
        else:
            certain = isinstance(access, Write) and _exact(access, subscripts)
            found.append(_reference(slot, shape, subscripts, space, True, certain, access.op))
    for slot, many in reads.items():
        found += [
            _reference(slot, facts[slot].shape, one, space, False, False, None) for one in _joined(many)
        ]
    return [reference for reference in dict.fromkeys(found) if reference is not None]


def _constant(first: int, last: int) -> Subscript:
    return Subscript(-1, 0, first, 0, last)


def _subscript(given: Any, space: Block, length: int) -> Subscript:
    if isinstance(given, Diagonal):
        given = given.window(space)
    if isinstance(given, Index):
        dim = given.dim if given.scale else -1
        one = Subscript(
            dim,
            given.scale,
            given.offset,
            given.scale,
            given.offset,
            given.divisor,
            given.modulus,
            given.shift,
        )
        if given.scale:
            return one
        given = given.offset // given.divisor
        given = given % one.modulus + one.shift if one.modulus else given
    if isinstance(given, range):
        return _constant(*sorted((given[0], given[-1]))) if given else _constant(0, -1)
    if isinstance(given, Anywhere):
        return _constant(0, length - 1)
    if not isinstance(given, Span):
        return _constant(int(given), int(given))
    if given.modulus < 0 or (given.modulus and any(isinstance(end, Anywhere) for end in given)):
        return _constant(0, length - 1)
    first, last = (_subscript(end, space, length) for end in given[:2])
    if first.dim >= 0 and (first.modulus or first.divisor > 1):
        first = _constant(first.shift if first.modulus else first.values(space[first.dim]).start, 0)
    if last.dim >= 0 and (last.modulus or last.divisor > 1 or first.dim not in (-1, last.dim)):
        stop = last.shift + last.modulus if last.modulus else last.values(space[last.dim]).stop
        last = _constant(0, stop - 1)
    if first.scale == last.scale and first.offset > last.last_offset:
        return _constant(0, -1)
    dim = max(first.dim, last.dim)
    return Subscript(dim, first.scale, first.offset, last.scale, last.last_offset, modulus=given.modulus)


def _exact(access: Access, subscripts: tuple[Subscript, ...]) -> bool:
    """Whether the image of any box of positions is just the elements that they name."""
    dims = [subscript.dim for subscript in subscripts if subscript.dim >= 0]
    return len(set(dims)) == len(dims) and not any(
        isinstance(given, (Span, Anywhere))
        or abs(subscript.scale) > 1
        or (isinstance(given, range) and abs(given.step) > 1)
        for given, subscript in zip(access.subscripts, subscripts, strict=True)
    )


def _reference(
    slot: int,
    shape: tuple[int, ...],
    subscripts: tuple[Subscript, ...],
    space: Block,
    writes: bool,
    certain: bool,
    op: str | None,
) -> Reference | None:
    extent = []
    for subscript, length in zip(subscripts, shape, strict=True):
        pieces = subscript.image(space[subscript.dim] if subscript.dim >= 0 else range(1), length)
        if not pieces:
            return None
        extent.append(range(int(pieces[0][0]), int(pieces[-1][-1]) + 1))
    return Reference(slot, shape, subscripts, tuple(extent), writes, certain, op)


def _joined(reads: list[tuple[Subscript, ...]]) -> list[tuple[Subscript, ...]]:
    """Turn the points of a stencil that lie in a line into one span, axis by axis."""
    for k in range(len(reads[0]) if len(reads) > 1 else 0):
        lines: dict[Any, list[Subscript]] = {}
        for read in reads:
            along = read[k]
            kind = (along.dim, along.scale, along.last_scale, *along[5:])
            lines.setdefault((read[:k], read[k + 1 :], kind), []).append(along)
        reads = []
        for (before, after, _), points in lines.items():
            spans: list[Subscript] = []
            for point in sorted(points):
                # A stencil that skips its centre reads it anyway, from the next position.
                gap = 2 if abs(point.scale) == 1 else 1
                if spans and point.offset <= spans[-1].last_offset + gap:
                    spans[-1] = spans[-1]._replace(last_offset=max(spans[-1].last_offset, point.last_offset))
                else:
                    spans.append(point)
            reads += [(*before, along, *after) for along in spans]
    return reads
