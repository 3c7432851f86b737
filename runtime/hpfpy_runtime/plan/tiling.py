"""Cache and time tiling of a chain, and contraction of its temporaries.

This is sparse tiling (Strout, Carter and Ferrante), done one axis at a time. Going backwards
through the steps, a position gets the tile of its own coordinate, or an earlier one if some later
access to the same coordinate of a buffer, one of the two a write, has that. No dependence then
leads to an earlier tile on any axis, so the product of the axes' tilings may run in lexicographic
order, with the steps in their original order within a tile.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Coordinates
from hpfpy_runtime.describe.references import Cover
from hpfpy_runtime.place.policy import Policy
from hpfpy_runtime.place.step import Step
from hpfpy_runtime.plan import strands, threads
from hpfpy_runtime.plan.axes import Cells, ChainAxis, Numbering, fold
from hpfpy_runtime.plan.strands import Strands

SHORTEST = 4
"""An axis with fewer positions, such as one of components, is not worth cutting."""

UNSET = np.iinfo(np.int32).max

MAX_UNSPLIT = 0.05
"""The share of a chain's work that may lie in steps that threads cannot split."""


class Tiling(NamedTuple):
    """`numberings[step][axis]` is a dim and its tiles. `strands` share them among threads.

    `rings` has the rows kept of each contracted slot, and `last` the last tile to touch each of its rows.
    """

    sizes: tuple[int, ...]
    numberings: list[list[tuple[int, Numbering]]]
    rings: dict[int, int]
    last: dict[int, Coordinates]
    strands: Strands | None


def tile(
    policy: Policy, work: Sequence[tuple[Step, Cover]], nbytes: int, temporaries: set[int]
) -> Tiling | None:
    """Tile steps that touch `nbytes`, or return None if nothing would be gained.

    `temporaries` are the scratch buffers that have no values before or after the steps.
    """
    team = policy.threads_for(sum((step.work or 1) * step.positions for step, _ in work) / policy.size)
    if len(work) < 2 or not policy.exceeds_cache(nbytes / team):
        return None
    if any(step.region.batched for step, _ in work):
        return None
    slots = [slot for step, _ in work for slot in step.by_slot]
    gaps = any(not isinstance(axis, range) for _, cover in work for pieces in cover for axis in pieces)
    if gaps or len(set(slots)) == len(slots):
        return None
    model, cover = max(reversed(work), key=lambda pair: pair[0].positions)
    extents = [sum(map(len, pieces)) for pieces in cover]
    dims, unit_stride = _outer_dims(model, extents)
    if not dims:
        return None
    sizes = policy.tile([extents[d] for d in dims], nbytes, unit_stride)
    axes = [
        _TiledAxis(ChainAxis(work, model, cover, dim), size, temporaries if dim == dims[0] else set())
        for dim, size in zip(dims, sizes, strict=True)
        if dim == dims[0] or size < extents[dim]
    ]
    rings, shared = axes[0].rings(), None
    if team > 1:
        thinnest = 1 if policy.force_parallel else SHORTEST
        fit = [tiled.axis for tiled in axes if _can_split(work, tiled.axis, team * thinnest)]
        shared = strands.split(fit[0], team, set(rings) if fit[0] is axes[0].axis else set()) if fit else None
        if shared is None:
            return None  # All threads on each step in turn beat one thread on tiles.
        rings = {slot: rows for slot, rows in rings.items() if slot in shared.writers}
    # Whole planes outgrow the cache, so tiles stream through them, unless rings need each finished in turn.
    nesting = axes if unit_stride or rings else axes[::-1]
    numberings = [[axis.numberings[number] for axis in nesting] for number in range(len(work))]
    return Tiling(tuple(sizes[: len(axes)]), numberings, rings, axes[0].last, shared)


def _can_split(work: Sequence[tuple[Step, Cover]], axis: ChainAxis, least: int) -> bool:
    operations = [((step.work or 1) * step.positions, step in axis.dims) for step, _ in work]
    unsplit = sum(count for count, follows in operations if not follows)
    independent = not any(threads.meets(step, dim) for step, dim in axis.dims.items())
    return axis.count >= least and independent and unsplit <= MAX_UNSPLIT * sum(n for n, _ in operations)


def _outer_dims(step: Step, extents: list[int]) -> tuple[list[int], bool]:
    """Up to two dims, outermost in memory first, and whether the last of them has unit stride."""
    if not step.references:
        return [], False
    main = max(
        step.references,
        key=lambda r: (sum(s.sliding for s in r.subscripts), r.writes, boxes.volume(r.extent)),
    )
    dims = [s.dim for s in main.subscripts if s.sliding and extents[s.dim] >= SHORTEST]
    dims = list(dict.fromkeys(dims))[:2]
    return dims, bool(dims) and main.subscripts[-1].dim == dims[-1]


class _TiledAxis:
    """The tile numbers along one axis."""

    def __init__(self, axis: ChainAxis, size: int, temporaries: set[int]) -> None:
        self.axis, self.size = axis, size
        #: For each cell of each buffer, the first tile to touch it, to write it, and the last to touch it.
        self.touched = {slot: np.full(length, UNSET) for slot, length in axis.lengths.items()}
        self.written = {slot: first.copy() for slot, first in self.touched.items()}
        self.last = {
            slot: np.full(axis.lengths[slot], -1)
            for slot in temporaries
            if axis.axes.get(slot) == 0 and not axis.shift
        }
        self.numberings = [self._number(cells) for cells in reversed(axis.cells)][::-1]

    def _number(self, cells: Cells) -> tuple[int, Numbering]:
        coordinates = np.array([self.axis.extent - 1]) if cells.dim < 0 else cells.coordinates
        tiles = (coordinates / self.size).astype(np.int64)
        for slot, writes, index, shared in cells.accesses:
            later = (self.touched if writes else self.written)[slot]
            np.minimum(tiles, later[index].min() if shared else later[index], out=tiles)
        for slot, writes, index, shared in cells.accesses:
            fold(np.minimum, self.touched[slot], index, tiles.min() if shared else tiles)
            if writes:
                fold(np.minimum, self.written[slot], index, tiles.min() if shared else tiles)
            if slot in self.last:
                fold(np.maximum, self.last[slot], index, tiles.max() if shared else tiles)
        return cells.numbered(tiles)

    def rings(self) -> dict[int, int]:
        """For each temporary, the least power of two of rows with which no two live rows collide."""
        rings = {}
        for slot, last in self.last.items():
            rows = np.flatnonzero(last >= 0)
            begin, end = self.touched[slot][rows], last[rows]
            for power in range((len(rows) // 2).bit_length()):
                places = rows & ((1 << power) - 1)
                order = np.lexsort((begin, places))
                a, b = order[:-1], order[1:]
                if not ((places[a] == places[b]) & (begin[b] <= end[a])).any():
                    rings[slot] = 1 << power
                    break
        return rings
