"""A cyclic layout is a block layout of the same array with its indices permuted.

Folding an axis puts the coordinates of place 0 first, then those of place 1, and so on. A rank's part of the
folded array has no gaps, so it takes only its own memory, and one kernel call can run over all of it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes, memory
from hpfpy_runtime.data.boxes import Axis, Block, Box
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.mapping import AxisMap, Deal

LONG_RUN_BYTES = 32 << 10
"""Stretches this long divide memory by pages and keep kernels busy as they lie."""


class Folding(NamedTuple):
    """The layout `blocks` of the folded array stands for the layout `cyclic`."""

    cyclic: Layout
    blocks: Layout

    def owned(self, rank: int) -> Block:
        """A rank's part of the folded array."""
        return tuple(map(boxes.bounds, self.blocks.owned(rank)))

    def fold(self, rank: int, box: Box) -> Box | None:
        """Where a non-empty box lies in the folded array. None unless the rank owns it all."""
        folded: list[Axis] = []
        for axis, own, deal in zip(box, self.owned(rank), self._deals(), strict=True):
            if deal is not None:
                if isinstance(axis, range) and len(axis) > deal.block:
                    return None
                rounds, within = np.divmod(boxes.coordinates(axis), deal.block * deal.grid.length)
                within -= deal.grid.place(rank) * deal.block
                if within.min() < 0 or within.max() >= deal.block:
                    return None
                axis = boxes.compact(own.start + rounds * deal.block + within)
            if not boxes.contains((own,), (axis,)):
                return None
            folded.append(axis)
        return tuple(folded)

    def unfold(self, rank: int, block: Block) -> Box:
        """The elements that a block of the rank's part of the folded array stands for."""
        box: list[Axis] = []
        for axis, own, deal in zip(block, self.owned(rank), self._deals(), strict=True):
            if deal is None:
                box.append(axis)
            else:
                rounds, within = np.divmod(boxes.coordinates(axis) - own.start, deal.block)
                box.append(
                    boxes.compact((rounds * deal.grid.length + deal.grid.place(rank)) * deal.block + within)
                )
        return tuple(box)

    def hull(self, rank: int) -> Block:
        """The least block that holds the elements of a rank that has any."""
        own = self.owned(rank)
        ends = [tuple(axis[end] for axis in own) for end in (slice(1), slice(-1, None))]
        return boxes.hull([self.unfold(rank, end) for end in ends])

    def subscripts(self, rank: int, origin: tuple[int, ...]) -> Iterator[tuple[Block, tuple[Any, ...]]]:
        """The rank's part in blocks, each with its subscript in unfolded storage that starts at `origin`."""
        own, deals = self.owned(rank), self._deals()
        if all(deal is None or deal.block == 1 for deal in deals):
            steps = [1 if deal is None else deal.grid.length for deal in deals]
            spans = zip(self.hull(rank), origin, steps, strict=True)
            yield (
                own,
                tuple(slice(axis.start - first, axis.stop - first, step) for axis, first, step in spans),
            )
            return
        for slab in boxes.slabs(own, memory.SMALL // 8):
            block = boxes.hull([slab])
            yield block, boxes.index(self.unfold(rank, block), origin)

    def _deals(self) -> list[Deal | None]:
        return [axis.deal if axis and axis.deal.cyclic else None for axis in self.cyclic.mapping.axes]


@lru_cache(maxsize=256)
def of(where: Layout) -> Folding | None:
    """None unless some axes are cyclic, and all of those are dealt as DISTRIBUTE deals them."""
    axes = list(where.mapping.axes)
    for k, axis in where.mapping.split:
        if axis.deal.cyclic:
            if axis != AxisMap(axis.deal):
                return None
            axes[k] = AxisMap(_blocks(axis.deal, where.shape[k]))
    if tuple(axes) == where.mapping.axes:
        return None
    return Folding(
        where, Layout(where.shape, where.size, where.mapping._replace(axes=tuple(axes)), where.formats)
    )


def _blocks(deal: Deal, extent: int) -> Deal:
    places = deal.grid.length
    rounds, rest = divmod(extent, deal.block * places)
    cuts = tuple(place * rounds * deal.block + min(place * deal.block, rest) for place in range(1, places))
    return Deal(deal.grid, extent, max(-(-extent // places), 1), cuts=cuts)


def pays(where: Layout, itemsize: int) -> bool:
    """Whether a large array lies in such short stretches that it is better kept folded."""
    runs = [
        axis.deal.block * math.prod(where.shape[k + 1 :])
        for k, axis in where.mapping.split
        if axis.deal.cyclic
    ]
    is_fine = bool(runs) and min(runs) * itemsize < LONG_RUN_BYTES
    return is_fine and math.prod(where.shape) * itemsize > memory.SMALL and of(where) is not None
