"""Compact storage for scattered ghosts, by renumbering the index arrays that name them (Saltz and others).

Where its element would lie, each scattered ghost takes a page. So the ghosts are pushed up against both ends
of the rank's own block, in their order, and the kernel gets copies of the index arrays that say so.
"""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes, memory
from hpfpy_runtime.data.boxes import Box, Coordinates
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.describe.irregular import Found
from hpfpy_runtime.describe.references import Reference
from hpfpy_runtime.place.step import Step

LEAST_BYTES = 4 << 20
"""A shorter array takes little memory wherever its ghosts lie."""

CHUNK = 1 << 15
"""Index arrays are gone over in parts of so many elements, which keeps the temporaries small."""


class Group(NamedTuple):
    """The arrays in `targets`, which lie alike, are subscripted by the `indices`, and no others are."""

    targets: frozenset[int]
    indices: frozenset[int]
    probes: frozenset[int]


def groups(step: Step) -> list[Group]:
    """Those that a step allows. Between two ranks, renumbering takes as much memory as it saves."""
    found: list[Group] = []
    for reference in step.references if step.policy.size > 2 else ():
        if (given := _through(step, reference)) is not None:
            index = frozenset(step.region.slots_of([given.through], step.slots))
            new = Group(frozenset([reference.slot]), index, frozenset([given.probe]))
            joined = [group for group in found if group.targets & new.targets or group.indices & new.indices]
            found = [group for group in found if group not in joined]
            found.append(Group(*(frozenset().union(*sets) for sets in zip(new, *joined, strict=True))))
    return [group for group in found if _is_allowed(step, group)]


def _through(step: Step, reference: Reference) -> Found | None:
    given = step.irregular(reference).get(0)
    return given if isinstance(given, Found) and given.through else None


def _is_allowed(step: Step, group: Group) -> bool:
    assert step.region.inspector is not None
    sources = step.region.slots_of(step.region.inspector.sources, step.slots)
    if not group.targets <= set(step.scheduled) - sources:
        return False
    layouts = [step.layouts[slot] for slot in group.targets]
    axis, extent = layouts[0].mapping.axes[0], layouts[0].shape[0]
    irregular = [r for slot in group.targets for r in step.by_slot[slot] if r.access >= 0]
    return (
        max(step.facts[slot].nbytes for slot in group.targets) >= LEAST_BYTES
        and axis is not None
        and not axis.deal.cyclic
        and all(each.mapping.split == [(0, axis)] and each.shape[0] == extent for each in layouts)
        and all((given := _through(step, r)) and given.extent == extent for r in irregular)
        and all((r.op or not r.writes) and len(step.irregular(r)) == 1 for r in irregular)
        and all(
            step.slots.count(slot) == 1
            and np.iinfo(step.facts[slot].dtype).max >= extent
            and (slot in step.scheduled or all(r.access < 0 for r in step.by_slot[slot]))
            for slot in group.indices
        )
    )


class Numbering:
    """The `ghosts` of a group on one rank, which owns the rows `own` of `extent`.

    `used` has the boxes that it reads of each index array. If a value there is out of range, it `may_fail`.
    """

    def __init__(
        self, buffers: Sequence[Buffer], used: dict[int, list[Box]], own: range, extent: int
    ) -> None:
        self.used, self.own, self.extent, self.may_fail = used, own, extent, False
        room, count = _pages(sum(boxes.volume(box) for some in used.values() for box in some)), 0
        for slot, some in used.items():
            for _, values in _chunks(buffers[slot], some):
                rows, is_ghost = self._rows(values)
                found = rows[is_ghost]
                room[count : count + len(found)] = found
                count += len(found)
        self.ghosts = _distinct(room[:count])
        self.below = int(self.ghosts.searchsorted(own.start))

    def _rows(self, values: NDArray[Any]) -> tuple[Coordinates, NDArray[np.bool_]]:
        """The rows that some subscripts name, as a new array, and which of them are ghosts."""
        rows = values.astype(np.int64)
        if rows.min() >= 0 and rows.max() < self.extent:
            return rows, (rows < self.own.start) | (rows >= self.own.stop)
        is_valid = (rows >= -self.extent) & (rows < self.extent)
        self.may_fail |= not is_valid.all()
        rows[is_valid & (rows < 0)] += self.extent
        return rows, is_valid & ((rows < self.own.start) | (rows >= self.own.stop))

    def saves_memory(self, buffers: Sequence[Buffer], targets: frozenset[int]) -> bool:
        """Whether the ghosts' own places would take more than compact ones and the copies of the indices."""
        if not len(self.ghosts):
            return False
        saved = 0
        for slot in targets:
            width = math.prod(buffers[slot].shape[1:]) * buffers[slot].dtype.itemsize
            if memory.is_rationed():
                saved += width * (
                    len(boxes.hull([(self.ghosts,), (self.own or self.ghosts,)])[0]) - len(self.own)
                )
            else:
                parts = (self.ghosts[k : k + CHUNK + 1] for k in range(0, len(self.ghosts), CHUNK))
                saved += sum(
                    int(np.minimum(np.diff(part) * width, mmap.PAGESIZE + width).sum()) for part in parts
                )
            saved -= width * len(self.ghosts)
        copies = (
            boxes.volume(box) * buffers[slot].dtype.itemsize
            for slot, some in self.used.items()
            for box in some
        )
        return saved > sum(copies)

    def place(self, box: Box) -> Box:
        """Where the ghosts of one owner are kept."""
        first = int(self.ghosts.searchsorted(box[0][0])) - self.below
        first += self.own.stop if first >= 0 else self.own.start
        return (range(first, first + len(box[0])), *box[1:])

    def renumbered(self, buffers: Sequence[Buffer], slot: int, also: Sequence[Box]) -> Buffer:
        """A copy of an index array that names the places, with zeros in the boxes `also`.

        Values that are out of range stay so.
        """
        original = buffers[slot]
        copy = Buffer.zeros(original.shape, original.dtype)
        storage = copy.reserve([*self.used[slot], *also])
        for box, values in _chunks(original, self.used[slot]):
            rows, is_ghost = self._rows(values)
            wanted = rows[is_ghost]
            order = wanted.argsort()  # Searches for ascending values find most of their way in the cache.
            wanted[order] = self.ghosts.searchsorted(wanted[order]) - self.below
            rows[is_ghost] = wanted + np.where(wanted >= 0, self.own.stop, self.own.start)
            storage.array[boxes.index(box, storage.origin)] = rows
        return copy


def _chunks(buffer: Buffer, some: list[Box]) -> Iterator[tuple[Box, NDArray[Any]]]:
    for box in some:
        storage = buffer.reserve([box])
        yield from ((slab, storage.view(slab)) for slab in boxes.slabs(box, CHUNK))


def _pages(count: int) -> Coordinates:
    """Room that goes back to the system afterwards, as memory from `malloc` or the pool would not."""
    return np.frombuffer(memory.Pages(8 * count + 8).map, np.int64, count)


def _distinct(values: Coordinates) -> Coordinates:
    """`np.unique`, in place."""
    values.sort()
    count = min(len(values), 1)
    for start in range(1, len(values), CHUNK):
        part = values[start : start + CHUNK]
        new = part[np.diff(part, prepend=values[count - 1]) > 0]
        values[count : count + len(new)] = new
        count += len(new)
    return values[:count]
