"""A nest at given sizes, and cutting its space into tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise, product, starmap
from typing import NamedTuple

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Block
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe.footprint import Access, Read
from hpfpy_runtime.describe.kernel import Kernel

MAX_TILES = 4096


class Part(NamedTuple):
    """A statement that runs in a tile: a box around its instances, the work of one, and its accesses.

    It may lie in fewer `loops` than the box has dims.
    """

    hull: Sequence[range]
    work: float
    accesses: Sequence[Access]
    loops: int = 0

    @property
    def operations(self) -> float:
        return self.work * math.prod(sorted(map(len, self.hull))[-self.loops :])


Parts = Iterable[Part]


class Use(NamedTuple):
    """A kernel's array argument, and its subscripts at a tile's first corner, or None for a whole axis."""

    window: int
    corner: Sequence[int | None]
    writes: bool


class Statement(NamedTuple):
    """A statement in so many `loops`, which runs in a tile unless one of the `margins` is negative.

    Margins and corners are affine in the tile's bounds.
    """

    margins: Sequence[int]
    work: float
    loops: int
    uses: Sequence[Use]


class Touch(NamedTuple):
    slot: int
    writes: bool
    block: Block


class Tile(NamedTuple):
    """`box` is a cell of the grid, and `hull` the part of it in which anything runs."""

    box: Block
    hull: Block
    operations: float
    touches: list[Touch]


class Nest(NamedTuple):
    """`describe` takes the bounds of a box. The last `temporaries` of the buffers die with the nest.

    `axes` has the dim along each axis of each buffer, if any. Kernels work on boxes of the size `leaf`.
    Boxes that differ along an `unordered` dim share nothing that is written. Threads must not cut the
    `indivisible` dims, across which sums meet in no fixed order.

    `slots` has the buffer behind each of the kernel's array arguments. If every subscript follows one dim,
    `statements` takes the bounds of a box too, and lists them all; otherwise it lists none.
    """

    kernel: Kernel
    space: Block
    describe: Callable[..., Parts]
    facts: tuple[Facts, ...]
    temporaries: int
    axes: tuple[tuple[int | None, ...], ...]
    leaf: tuple[int, ...]
    unordered: tuple[int, ...]
    indivisible: tuple[int, ...]
    slots: tuple[int, ...]
    statements: Callable[..., Sequence[Statement]]

    def reach(self, dim: int) -> int:
        """The extent of a dim, without most of what a long time loop adds to it by skewing."""
        walked = [
            extent + extent // 4 + 1
            for axes, facts in zip(self.axes, self.facts, strict=True)
            for along, extent in zip(axes, facts.shape, strict=True)
            if along == dim
        ]
        return min(len(self.space[dim]), max(walked, default=len(self.space[dim])))

    def tile(self, box: Block) -> Tile | None:
        """None if nothing runs in the box."""
        hulls, operations, touches = [], 0.0, []
        for part in self._parts(box):
            hulls.append(tuple(part.hull[: len(box)]))
            operations += part.operations
            touches += [t for t in map(self._touch, self.kernel.numbered(part.accesses)) if all(t.block)]
        return Tile(box, boxes.hull(hulls), operations, touches) if hulls else None

    def _parts(self, box: Block) -> Parts:
        parts = self.describe(*[bound for axis in box for bound in (axis.start, axis.stop)])
        return (part for part in parts if all(part.hull))

    def _touch(self, access: Access) -> Touch:
        block = [
            boxes.clip(subscript, range(extent)) if isinstance(subscript, range) else range(extent)
            for subscript, extent in zip(access.subscripts, self.facts[access.buffer].shape, strict=True)
        ]
        return Touch(access.buffer, not isinstance(access, Read), tuple(block))

    def operations(self) -> float:
        """The work of the whole nest, of which the box around a triangle or a skewed band says too much.

        What boxes add is about a quadratic in their side, so three cuttings give the limit.
        """
        totals = []
        for count in (1, 2, 4):
            cuts = [[a.start + len(a) * k // count for k in range(count + 1)] for a in self.space]
            cells = product(*(starmap(range, pairwise(ends)) for ends in cuts))
            totals.append(sum(part.operations for cell in cells if all(cell) for part in self._parts(cell)))
        return min(max((totals[0] - 6 * totals[1] + 8 * totals[2]) / 3, totals[2] / 64), totals[2])

    def cut(self, sides: Sequence[int]) -> list[Tile]:
        """The tiles in lexicographic order, which is a legal one. Sides double until there are few enough."""
        tiles = list(islice(self._tiles(self.space, sides, 0), MAX_TILES + 1))
        return tiles if len(tiles) <= MAX_TILES else self.cut([2 * side for side in sides])

    def _tiles(self, box: Block, sides: Sequence[int], dim: int) -> Iterator[Tile]:
        tile = self.tile(box)
        if tile is None:
            return
        if dim == len(box):
            yield tile
            return
        side, occupied = sides[dim], tile.hull[dim]
        if side >= len(box[dim]):
            yield from self._tiles(box, sides, dim + 1)
            return
        for start in range(occupied.start // side * side, occupied.stop, side):
            slab = boxes.clip(range(start, start + side), box[dim])
            yield from self._tiles((*box[:dim], slab, *box[dim + 1 :]), sides, dim + 1) if slab else ()
