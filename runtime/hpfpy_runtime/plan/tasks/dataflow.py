"""The edges between tiles, from the elements that each touches.

Arrays are cut, wherever some tile's box begins or ends, into cells. A tile that may write a cell makes a
new version of it from the old one. Following the versions in a legal order of the tiles gives the graph.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from functools import reduce
from itertools import groupby, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data.boxes import Block
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe.nest import Tile

INITIAL = -1
"""Stands for the writer of the values that a cell had before."""


class Cells:
    """The cells of one array. `numbers` has an axis for each of the array's."""

    def __init__(self, facts: Facts, blocks: Collection[Block], first: int) -> None:
        self.cuts = [
            sorted(
                {0, extent, *(block[axis].start for block in blocks), *(block[axis].stop for block in blocks)}
            )
            for axis, extent in enumerate(facts.shape)
        ]
        self._places = [{cut: place for place, cut in enumerate(cuts)} for cuts in self.cuts]
        self.nbytes: NDArray[np.int64] = reduce(
            np.multiply.outer, map(np.diff, self.cuts), np.array(facts.dtype.itemsize)
        )
        self.first = first
        self.numbers = np.arange(first, first + self.nbytes.size).reshape(self.nbytes.shape)

    def within(self, block: Block) -> list[int]:
        index = [slice(at[axis.start], at[axis.stop]) for at, axis in zip(self._places, block, strict=True)]
        found: list[int] = np.ravel(self.numbers[tuple(index)]).tolist()
        return found

    def blocks(self, cells: Collection[int]) -> list[Block]:
        """The elements of some cells, as few disjoint blocks."""
        if len(cells) == 1:
            places = np.unravel_index(min(cells) - self.first, self.numbers.shape)
            return [tuple([range(cuts[k], cuts[k + 1]) for cuts, k in zip(self.cuts, places, strict=True)])]
        mask = np.zeros(self.numbers.size, bool)
        mask[np.fromiter(cells, np.int64) - self.first] = True
        return list(_merged(mask.reshape(self.numbers.shape), self.cuts))

    def owners(self, layout: Layout) -> NDArray[np.int64]:
        """The first owner of the middle of each cell."""
        terms = [
            [
                0 if axis is None else axis.deal.grid.stride * axis.deal.place(axis.position((a + b) // 2))
                for a, b in pairwise(cuts)
            ]
            for axis, cuts in zip(layout.mapping.axes, self.cuts, strict=True)
        ]
        fixed = sum(grid.stride * place for grid, place in layout.mapping.fixed)
        return reduce(np.add.outer, [np.array(term, np.int64) for term in terms], np.array(fixed))


def _merged(mask: NDArray[Any], cuts: Sequence[list[int]]) -> Iterator[Block]:
    if not cuts:
        yield ()
        return
    occupied = np.flatnonzero(mask.reshape(len(mask), -1).any(axis=1)).tolist()
    for _, run in groupby(enumerate(occupied), lambda item: (item[1] - item[0], mask[item[1]].tobytes())):
        places = [place for _, place in run]
        for rest in _merged(mask[places[0]], cuts[1:]):
            yield (range(cuts[0][places[0]], cuts[0][places[-1] + 1]), *rest)


class Dataflow:
    """What the tiles need of the buffers that are written or distributed.

    needs   for each tile, the cells that it touches, by the tile that wrote them last
    last    for each cell, the tile that writes its final value
    edges   the bytes that go from one tile to another; none where a writer only waits for a reader
    """

    def __init__(self, tiles: Sequence[Tile], facts: Sequence[Facts]) -> None:
        touched: dict[int, set[Block]] = defaultdict(set)
        self.written = {touch.slot for tile in tiles for touch in tile.touches if touch.writes}
        for tile in tiles:
            for slot, _, block in tile.touches:
                if slot in self.written or facts[slot].home is not None:
                    touched[slot].add(block)
        self.arrays: dict[int, Cells] = {}
        self.nbytes: list[int] = []
        for slot in sorted(touched):
            self.arrays[slot] = Cells(facts[slot], touched[slot], len(self.nbytes))
            self.nbytes += self.arrays[slot].nbytes.ravel().tolist()
        self.last = [INITIAL] * len(self.nbytes)
        self.needs: list[dict[int, list[int]]] = []
        self.edges: dict[tuple[int, int], int] = {}
        cells = {
            (slot, block): self.arrays[slot].within(block) for slot in touched for block in touched[slot]
        }
        readers: dict[int, list[int]] = defaultdict(list)
        for number, tile in enumerate(tiles):
            used: set[int] = set()
            stored: set[int] = set()
            for slot, writes, block in tile.touches:
                (stored if writes else used).update(cells.get((slot, block), ()))
            self._add(number, used - stored, stored, readers)

    def _add(self, tile: int, read: set[int], stored: set[int], readers: dict[int, list[int]]) -> None:
        needs: dict[int, list[int]] = defaultdict(list)
        for cell in read:
            needs[self.last[cell]].append(cell)
            readers[cell].append(tile)
        for cell in stored:
            needs[self.last[cell]].append(cell)
            self.last[cell] = tile
        for reader in sorted({reader for cell in stored for reader in readers.pop(cell, ())}):
            self.edges[reader, tile] = 0
        for writer in sorted(needs.keys() - {INITIAL}):
            self.edges[writer, tile] = self.size(needs[writer])
        self.needs.append(needs)

    def size(self, cells: Collection[int]) -> int:
        return sum(map(self.nbytes.__getitem__, cells))

    def parcel(self, cells: Collection[int]) -> list[tuple[int, Block]]:
        """The slots and blocks that some cells make up."""
        slots, firsts = list(self.arrays), [array.first for array in self.arrays.values()]
        by_slot = groupby(sorted(cells), lambda cell: slots[bisect_right(firsts, cell) - 1])
        return [(slot, block) for slot, own in by_slot for block in self.arrays[slot].blocks(list(own))]
