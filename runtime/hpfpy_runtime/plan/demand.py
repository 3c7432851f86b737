"""Which positions each rank runs in a chain, and what it needs beforehand.

Demand flows backwards from what a rank owns when the chain ends. Each step runs the positions that
write demanded elements, which then demand what they read. What is left at the start is a deep halo.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import NamedTuple

from hpfpy_runtime.data import boxes, memory
from hpfpy_runtime.data.boxes import Axis, Box
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.mapping import GridAxis, Mapping, ranks_at
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe.references import NARROW, Cover, Reference
from hpfpy_runtime.place.step import Step

Places = dict[GridAxis, set[int]]
"""The ranks that lie at any of these places of any of these axes."""

ANYWHERE = GridAxis(1, 1)


class Work(NamedTuple):
    """A rank's positions in each step (None if it has none), and the elements that it starts from."""

    covers: list[Cover | None]
    needs: dict[int, list[Box]]


class Demands:
    """The demands of all ranks on one chain, each worked out when first asked for."""

    def __init__(self, links: Sequence[Step | int], size: int) -> None:
        self.size = size
        self.steps = [link for link in links if isinstance(link, Step)]
        #: The layouts of the distributed buffers that the chain leaves written.
        self.outputs: dict[int, Layout] = {}
        #: The buffers of which some rank may need elements that it does not own.
        self.remote: list[int] = []
        self._links = links
        self._work: dict[int, Work] = {}
        changed: set[int] = set()
        inputs: dict[int, None] = {}
        redundant = False
        for link in links:
            if isinstance(link, int):
                self.outputs.pop(link, None)
                continue
            for slot in link.by_slot:
                if slot in link.live:
                    inputs.setdefault(slot)
            redundant |= any(slot in changed for slot in link.reach) or any(
                reference.slot in link.reach for reference in link.writes
            )
            self.remote += [slot for slot in link.reach if slot in link.live and slot not in self.remote]
            changed.update(link.written)
            for slot in link.written:
                self.outputs.pop(slot, None)
                if slot in link.layouts:
                    self.outputs[slot] = link.layouts[slot]
        if redundant:
            self.remote = list(inputs)

    @cached_property
    def key(self) -> object:
        return tuple(link if isinstance(link, int) else link.key for link in self._links)

    def of(self, rank: int) -> Work:
        if rank not in self._work:
            self._work[rank] = self._propagate(rank)
        return self._work[rank]

    def _propagate(self, rank: int) -> Work:
        needs: dict[int, list[Box]] = {}
        for slot, layout in self.outputs.items():
            owned = layout.owned(rank)
            needs[slot] = [owned] if boxes.volume(owned) else []
        covers = []
        for step in reversed(self.steps):
            cover = _positions(step, rank, needs)
            covers.append(cover)
            if cover is not None:
                for write in step.writes:
                    for box in write.image(cover) if write.certain and needs.get(write.slot) else ():
                        needs[write.slot] = boxes.subtract(needs[write.slot], box)
                for read in step.reads:
                    for box in read.image(cover):
                        boxes.include(needs.setdefault(read.slot, []), box)
            for slot in step.written:
                if slot not in step.live:
                    needs.pop(slot, None)
        return Work(covers[::-1], needs)

    def room(self, rank: int, facts: Sequence[Facts]) -> dict[int, list[Box]]:
        """For each slot, boxes that hold what `rank` will own and, but for ghosts, what it touches."""
        room: dict[int, list[Box]] = {}
        done = set()
        for step, cover in zip(self.steps, self.of(rank).covers, strict=True):
            apart = [*(entry.slot for entry in step.private), *step.scheduled, *step.streamed]
            for reference in step.references if cover is not None else ():
                slot = reference.slot
                if slot in done or slot in apart:
                    continue
                if self.size == 1 or facts[slot].nbytes <= memory.SMALL:
                    room[slot] = [boxes.whole(reference.shape)]
                    done.add(slot)
                    continue
                assert cover is not None
                for box in reference.image(cover):
                    boxes.include(room.setdefault(slot, []), boxes.hull([box]))
        for slot, layout in self.outputs.items():
            if slot not in done and boxes.volume(owned := layout.owned(rank)):
                boxes.include(room.setdefault(slot, []), boxes.hull([owned]))
        return room

    @cached_property
    def _is_traceable(self) -> bool:
        """Images of positions with gaps are exact only through narrow windows that move one by one."""
        mappings = [step.partition for step in self.steps if step.partition]
        mappings += [used.mapping for step in self.steps for used in step.layouts.values()]
        if not any(axis.deal.cyclic for mapping in mappings for _, axis in mapping.split):
            return True
        subscripts = [s for step in self.steps for r in (*step.reads, *step.writes) for s in r.subscripts]
        return all(
            s.dim < 0 or (s.sliding and abs(s.scale) == s.divisor == 1 and s.width <= NARROW)
            for s in subscripts
        )

    def readers(self, slot: int, layout: Layout, rank: int) -> Iterable[int]:
        """Every rank that may need what `rank` owns of a buffer, and few others if dependences are near."""
        if self.size == 2 or not self._is_traceable:
            return range(self.size)
        found = [self._places(slot, layout, rank, grid) for grid in layout.mapping.grid]
        ways = itertools.product(*(places.items() for places in found))
        return sorted({reader for way in ways for reader in ranks_at(way, self.size)})

    def _places(self, slot: int, layout: Layout, rank: int, grid: GridAxis) -> Places:
        """Follow the influence of a rank's elements forwards, along the axis that is dealt along `grid`.

        Demands are products over axes, so that they can be traced axis by axis. `reached` has, for
        each buffer, the influenced coordinates along some of its axes, where an axis of -1 stands for all.
        """
        if grid in layout.mapping.replicated:
            return {grid: {grid.place(rank)}}
        k = _dealt(layout.mapping, grid)
        reached: dict[int, dict[int, list[Axis]]] = {slot: {k: [layout.owned(rank)[k]] if k >= 0 else []}}
        places: Places = defaultdict(set)
        for step in self.steps:
            hits = [
                hit
                for read in step.reads
                for axis, pieces in reached.get(read.slot, {}).items()
                for hit in _hits(read, axis, pieces, step)
            ]
            for written in step.written:
                if written not in step.live:
                    reached.pop(written, None)
            for dim, positions in hits:
                assert step.partition is not None
                if step.required:
                    d = _dealt(step.partition, grid) if dim is None else dim
                    _add_owners(
                        places, step.partition, grid, d, step.space[d : d + 1] if dim is None else positions
                    )
                for write in step.writes:
                    walked = (k for k, subscript in enumerate(write.subscripts) if subscript.dim == dim)
                    k = next(walked, _dealt(step.layouts[write.slot].mapping, grid))
                    axes = reached.setdefault(write.slot, {})
                    axes[k] = (
                        boxes.unite([*axes.get(k, ()), *_written(write, k, dim, positions)]) if k >= 0 else []
                    )
        for output, final in self.outputs.items():
            for k, pieces in reached.get(output, {}).items():
                _add_owners(places, final.mapping, grid, k, pieces)
        return {ANYWHERE: {0}} if ANYWHERE in places else places


def _positions(step: Step, rank: int, needs: dict[int, list[Box]]) -> Cover | None:
    if step.partition is None:
        return [(axis,) for axis in step.space] if step.positions else None
    found: list[Cover] = []
    if step.required and (share := step.partition.share(rank, step.space)) is not None:
        found.append([(axis,) for axis in share])
    for write in step.writes:
        for box in needs.get(write.slot, ()):
            if (cover := write.preimage(box, step.space)) is not None:
                found.append(cover)
    if len(found) < 2:
        return found[0] if found else None
    return [boxes.unite(itertools.chain(*pieces)) for pieces in zip(*found, strict=True)]


def _dealt(mapping: Mapping, grid: GridAxis) -> int:
    return next((k for k, axis in mapping.split if axis.deal.grid == grid), -1)


def _add_owners(places: Places, mapping: Mapping, grid: GridAxis, k: int, pieces: Sequence[Axis]) -> None:
    """Those that hold `pieces` of axis k. If that is not dealt, they can only be told by a fixed place."""
    if k >= 0 and (axis := mapping.axes[k]) is not None:
        places[axis.deal.grid].update(place for piece in pieces for place in axis.places(piece))
    elif fixed := [place for axis, place in mapping.fixed if axis == grid]:
        places[grid].update(fixed)
    else:
        places[ANYWHERE].add(0)


def _hits(read: Reference, k: int, pieces: list[Axis], step: Step) -> list[tuple[int | None, list[Axis]]]:
    """The dim and positions whose image may meet `pieces` of axis k; a dim of None stands for all."""
    if k < 0:
        return [(None, [])]
    subscript = read.subscripts[k]
    if not any(len(boxes.common(piece, read.extent[k])) for piece in pieces):
        return []
    if not subscript.sliding:
        return [(None, [])]
    # Images fill the gaps of a stride, so positions on either side of a gap count as naming it.
    slack, space = abs(subscript.scale) - 1, step.space[subscript.dim]
    positions = boxes.unite(found for piece in pieces for found in subscript.preimage(piece, space, slack))
    return [(subscript.dim, positions)] if positions else []


def _written(write: Reference, k: int, dim: int | None, positions: list[Axis]) -> list[Axis]:
    subscript = write.subscripts[k]
    if subscript.dim != dim or subscript.modulus or not subscript.sliding:
        return [write.extent[k]]
    return [found for piece in positions for found in subscript.image(piece, write.shape[k])]


class Halo:
    """The copies of a buffer that a chain's exchange leaves behind.

    `turned` lists the references for which they amount to the array in another layout.
    """

    def __init__(self, demands: Demands, slot: int, turned: frozenset[object]) -> None:
        self.demands, self.slot, self.turned = demands, slot, turned
        self._hash = hash((demands.key, slot))

    def held(self, rank: int) -> list[Box]:
        return self.demands.of(rank).needs.get(self.slot, [])

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Halo)
            and (self._hash, self.slot) == (other._hash, other.slot)
            and self.demands.key == other.demands.key
        )
