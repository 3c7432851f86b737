"""Sharing a tiled chain among threads, by split tiling along one axis.

Each thread takes a slab, and goes through the steps running what depends on no other slab: a trapezoid.
The next phase does likewise with slabs that straddle the seams, and so on until nothing is left. What one
thread does in one phase is a strand. Strands of a phase share no element that either writes.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data.boxes import Coordinates
from hpfpy_runtime.plan.axes import Cells, ChainAxis, Numbering, fold

MAX_PHASES = 16

NOBODY, DEFERRED = np.iinfo(np.int16).max, -1
Slabs = NDArray[np.int16]


class Strands(NamedTuple):
    """`numberings[step]` gives each position the strand `phase * threads + slab`.

    For each row of the temporaries that slabs can keep to themselves in the first phase, `writers` has the
    slab that writes it then, or -1, and `later` whether a later phase touches it.
    """

    threads: int
    numberings: list[tuple[int, Numbering]]
    writers: dict[int, Coordinates]
    later: dict[int, NDArray[np.bool_]]


class _Claims:
    """The least and the greatest slab that has accessed each cell of a buffer, in some way."""

    def __init__(self, cells: int) -> None:
        self.least = np.full(cells, NOBODY, np.int16)
        self.greatest = np.full(cells, DEFERRED, np.int16)

    def add(self, index: object, shared: bool, least: Slabs, greatest: Slabs) -> None:
        fold(np.minimum, self.least, index, least.min() if shared else least)
        fold(np.maximum, self.greatest, index, greatest.max() if shared else greatest)

    def by_others(self, index: slice | Coordinates, shared: bool, slabs: Slabs) -> NDArray[np.bool_]:
        least, greatest = self.least[index], self.greatest[index]
        return np.asarray(
            ((least.min() if shared else least) < slabs) | ((greatest.max() if shared else greatest) > slabs)
        )


def split(axis: ChainAxis, threads: int, temporaries: set[int]) -> Strands | None:
    """None if the dependences along the axis are too long for slabs to get far."""
    strands = [np.full(len(cells.starts), -1) for cells in axis.cells]
    writers: dict[int, Coordinates] = {}
    later: dict[int, NDArray[np.bool_]] = {}
    for phase in range(MAX_PHASES):
        touched, written = ({slot: _Claims(n) for slot, n in axis.lengths.items()} for _ in range(2))
        kept = {slot: _Claims(axis.lengths[slot]) for slot in temporaries if not phase}
        for cells, strand in zip(axis.cells, strands, strict=True):
            if (left := strand < 0).any():
                slabs = ((cells.fractions * threads + phase % 2 / 2) % threads).astype(np.int16)
                ready = left & ~_blocked(cells, slabs, touched, written)
                strand[ready] = slabs[ready] + phase * threads
                least = np.where(ready, slabs, np.int16(NOBODY))
                greatest = np.where(ready, slabs, np.int16(DEFERRED))
                deferring = np.where(left & ~ready, np.int16(DEFERRED), least)
                for slot, writes, index, shared in cells.accesses:
                    touched[slot].add(index, shared, deferring, greatest)
                    if writes:
                        written[slot].add(index, shared, deferring, greatest)
                    if writes and slot in kept:
                        kept[slot].add(index, shared, least, greatest)
        for slot, claims in kept.items():
            if (claims.least >= claims.greatest).all():
                writers[slot] = claims.greatest.astype(np.int64)
                later[slot] = touched[slot].least == DEFERRED
        if all(strand.min() >= 0 for strand in strands):
            numberings = [cells.numbered(strand) for cells, strand in zip(axis.cells, strands, strict=True)]
            return Strands(threads, numberings, writers, later)
    return None


def _blocked(
    cells: Cells, slabs: Slabs, touched: dict[int, _Claims], written: dict[int, _Claims]
) -> NDArray[np.bool_]:
    """The cells of positions that depend on another slab, or on what has been left to a later phase."""
    blocked = np.zeros(len(slabs), bool)
    for slot, writes, index, shared in cells.accesses:
        blocked |= (touched if writes else written)[slot].by_others(index, shared, slabs)
    return blocked
