"""A nest at given sizes, and cutting its space into tiles."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Block
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe.footprint import Access, Read
from hpfpy_runtime.describe.kernel import Kernel

MAX_TILES = 4096


class Part(NamedTuple):
    """A statement that runs in a tile: a box around its instances, the work of one, and its accesses."""

    hull: Sequence[range]
    work: float
    accesses: Sequence[Access]


Parts = Iterable[Part]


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
        for hull, work, accesses in self.describe(*[bound for r in box for bound in (r.start, r.stop)]):
            if all(hull):
                hulls.append(tuple(hull[: len(box)]))
                operations += work * math.prod(map(len, hull))
                touches += [
                    touch for touch in map(self._touch, self.kernel.numbered(accesses)) if all(touch.block)
                ]
        return Tile(box, boxes.hull(hulls), operations, touches) if hulls else None

    def _touch(self, access: Access) -> Touch:
        block = [
            boxes.clip(subscript, range(extent)) if isinstance(subscript, range) else range(extent)
            for subscript, extent in zip(access.subscripts, self.facts[access.buffer].shape, strict=True)
        ]
        return Touch(access.buffer, not isinstance(access, Read), tuple(block))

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
