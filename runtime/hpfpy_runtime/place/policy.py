"""The thresholds behind the engine's choices. They depend only on values that all ranks share."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hpfpy_runtime.machine.cost import Machine

TINY_BYTES = 16 << 10
"""Gathering an array up to this size costs about as much as the shortest message."""

CHEAP_WORK = 32
"""Up to this many operations per position, moving a position's data costs more than computing it."""

DIRECT_SUMS = 8
"""Up to so many private copies go straight to those who combine them, and more through a tree."""

ALLGATHER_BYTES = 1 << 20
"""Private copies are combined on every rank if it gets no more than this, and else by the owners."""

DENSE, DENSE_SHORT = 64, 16
"""The positions per rank for each element of an array, long or short, that are taken to touch all of it."""

MIN_FETCHES, FETCH_SECONDS = 64, 60e-6
MAX_GATHERED = 1 << 30
"""No array larger than this is made whole on every rank for the sake of speed."""

PANEL_BYTES = 64 << 20
"""A product never fetches its factors a panel at a time if that would save a rank less than this."""

THREAD_WORK = 20_000
"""The fewest operations that are worth a thread."""

MAX_DEPTH = 32
MAX_DEPTH_3D = 16
TILE_WIDTH = 2048
"""Elements along the unit-stride axis that make the start of a vector loop negligible."""

NARROWEST_TILE = 128


def crowds(nbytes: float, operands: int, size: int) -> bool:
    """Whether a rank that has its share of so many bytes of `operands` should not hold `nbytes` more."""
    return nbytes > max(PANEL_BYTES, 2 * operands / size)


@dataclass(frozen=True, slots=True)
class Policy:
    """`cache` is the bytes of cache that a core has to itself.

    `threads` may differ between ranks, so it bears only on how a rank runs its own part.
    """

    size: int
    machine: Machine
    cache: int
    force_parallel: bool = False
    disabled: frozenset[str] = frozenset()
    threads: int = 1

    def threads_for(self, operations: float) -> int:
        """How many threads this much work keeps busy for longer than it takes to start them."""
        return (
            self.threads if self.force_parallel else int(max(min(self.threads, operations / THREAD_WORK), 1))
        )

    @property
    def workers(self) -> int:
        """Among how many work is shared, as far as all ranks know."""
        return self.size if self.size > 1 else self.threads

    def is_small(self, operations: float | None, nbytes: float, exchanges: int = 1) -> bool:
        """Whether sharing this much work would save less time than its exchanges take."""
        if operations is None or self.force_parallel:
            return False
        saved = self.machine.compute_time(operations, nbytes, working_set=nbytes) * (1 - 1 / self.workers)
        return saved <= exchanges * self.machine.exchange_time(2, 0)

    def is_tiny(self, nbytes: int) -> bool:
        """Whether an array may as well be whole on every rank."""
        return nbytes <= TINY_BYTES and not self.force_parallel

    def is_dense(self, positions: int, elements: int, nbytes: int) -> bool:
        """Whether moving all of an array costs less than finding what irregular subscripts touch of it."""
        short = nbytes <= ALLGATHER_BYTES // self.size and not self.force_parallel
        return self.is_tiny(nbytes) or positions >= (DENSE_SHORT if short else DENSE) * elements * self.size

    def streams(self, fetched: int, operands: int) -> bool:
        """Whether a product takes its factors a panel at a time."""
        return crowds(fetched, operands, self.size)

    def gathers(self, nbytes: int, fetches: int) -> bool:
        """Whether single elements of an array have cost as much as all of it would, as in a traceback."""
        whole = self.machine.exchange_time(1, 2 * nbytes)
        return fetches >= MIN_FETCHES and nbytes <= MAX_GATHERED and fetches * FETCH_SECONDS >= whole

    def exceeds_cache(self, nbytes: float) -> bool:
        """Whether sweeps over this much data per rank gain from running tile by tile."""
        return nbytes > 2 * self.cache and "time-tile" not in self.disabled

    def depth(self, nbytes: int, ndim: int, block: float, operations: float, surface: float = 0) -> int:
        """How many layers a chain of sweeps should reach, over arrays of `nbytes` in all.

        Each rank has `block` layers (infinity if the sweeps are serial) and does `operations` per sweep.
        Each further layer of depth adds the share `surface` to its work.
        """
        deepest = MAX_DEPTH if ndim < 3 else MAX_DEPTH_3D
        if block == math.inf:
            return deepest
        if self.exceeds_cache(nbytes / self.size):
            # Per sweep, depth h costs 1 / h of a pass over memory, which takes about half a sweep.
            balanced = math.sqrt(0.5 / surface) if surface and ndim > 2 else deepest
            return int(min(deepest, max(min(block / 10, balanced), 2)))
        # Per sweep, depth h costs 1 / h of an exchange and about h redundant layers.
        layer = self.machine.compute_time(max(operations, 1) / block)
        return max(int(min(deepest, block / 2, math.sqrt(self.machine.exchange_time(2, 0) / layer))), 1)

    def tile(self, extents: list[int], nbytes: int, unit_stride: bool) -> list[int]:
        """Tile sizes for one or two axes of `extents`, the last perhaps of unit stride, over `nbytes`."""
        cells = max(self.cache // 2 * math.prod(extents) // nbytes, 1)
        least = 1 if self.force_parallel or not unit_stride else NARROWEST_TILE
        if len(extents) == 1:
            return [max(cells, least)]
        width = min(TILE_WIDTH, max(cells // 4, math.isqrt(cells))) if unit_stride else math.isqrt(2 * cells)
        width = max(width, least)
        width = -(-extents[1] // -(-extents[1] // width))
        return [max(cells // width, 1), width]

    def overlaps(self, operations: float, nbytes: int) -> bool:
        """Whether computing an interior hides enough of a halo's travel to be worth a second pass."""
        hidden = min(self.machine.message_time(nbytes), self.machine.compute_time(operations))
        return "overlap" not in self.disabled and hidden > self.machine.exchange_overhead
