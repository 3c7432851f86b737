"""Which elements a rank's irregular subscripts touch, and whose they are, without going over all ranks."""

from __future__ import annotations

import contextlib
import errno
import itertools
import mmap
import os
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Axis, Box
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.describe.irregular import Found, Solved
from hpfpy_runtime.describe.references import Cover, Reference
from hpfpy_runtime.place.step import Step

Marks = dict[int, Sequence[Axis]]
"""The values of each probe, in ascending pieces."""

SCANNED_BYTES = 16 << 20
"""A longer table is read only where it has been written."""

SURFACE = 3
"""A cube of n nodes of a mesh has `SURFACE * n ** (2 / 3)` neighbours before it, and as many after."""


class Table:
    """A byte for each element of an axis, which an inspector sets. Only pages with a mark take memory.

    A long one is a file in memory, since the system can tell where such a file has data.
    """

    def __init__(self, length: int) -> None:
        self.file: int | None = None
        if length > SCANNED_BYTES:
            with contextlib.suppress(AttributeError, OSError), open(os.memfd_create("marks"), "r+b") as file:
                file.truncate(length)
                self.array = np.frombuffer(mmap.mmap(file.fileno(), length), bool)
                self.file = os.dup(file.fileno())
        if self.file is None:
            self.array = np.zeros(length or 1, bool)

    def marked(self) -> list[Axis]:
        """What has been set. It closes the table."""
        pieces: list[Axis] = []
        for start, stop in self._written():
            part = self.array[start:stop]
            first, count = int(part.argmax()), int(np.count_nonzero(part))
            is_solid = part[first : first + count].all()
            pieces.append(
                range(start + first, start + first + count) if is_solid else np.flatnonzero(part) + start
            )
        return boxes.unite(pieces)

    def _written(self) -> list[tuple[int, int]]:
        if self.file is None:
            return [(0, len(self.array))]
        stretches, stop = [], 0
        try:
            while True:
                start = os.lseek(self.file, stop, os.SEEK_DATA)
                stretches.append((start, stop := os.lseek(self.file, start, os.SEEK_HOLE)))
        except OSError as error:
            return stretches if error.errno == errno.ENXIO else [(0, len(self.array))]
        finally:
            os.close(self.file)


def assumed(step: Step, rank: int, widths: int = 1) -> Marks:
    """What a dry run takes the marks to be: a rank's own part and its surface, as in a partitioned mesh."""
    marks: Marks = {}
    for reference in (reference for slot in step.scheduled for reference in step.by_slot[slot]):
        layout = step.layouts[reference.slot]
        for k, given in step.irregular(reference).items():
            axis = layout.mapping.axes[k]
            if isinstance(given, Found) and axis and not axis.deal.cyclic:
                length = reference.shape[k]
                own, reach = (
                    layout.owned(rank)[k],
                    widths * int(SURFACE * (length / axis.deal.grid.length) ** (2 / 3)),
                )
                start, stop = (own[0] - reach, own[-1] + 1 + reach) if len(own) else (0, 0)
                marks[given.probe] = boxes.unite([boxes.clip(range(start, stop), range(length))])
    return marks


def touched(
    step: Step, found: Iterable[Reference], cover: Cover | None, owner: int, marks: Marks
) -> list[Box]:
    """The elements of `owner` that some positions touch, each once. An axis without marks counts whole."""
    if cover is None:
        return []
    parts = list[Box]()
    for reference in found:
        owned = step.layouts[reference.slot].owned(owner)
        if not boxes.volume(owned):
            break
        axes = _axes(step, reference, cover, marks)
        for k, given in step.irregular(reference).items():
            if isinstance(given, Solved):
                axes[k] = given.elements(cover, boxes.bounds(owned[k]), reference.shape[k])
        parts += filter(None, (boxes.intersect(box, owned) for box in itertools.product(*axes)))
    return boxes.disjoint(parts)


def owners(step: Step, found: Iterable[Reference], cover: Cover | None, rank: int, marks: Marks) -> list[int]:
    """Every rank of this one's replica that may own what some positions touch, and few others."""
    if cover is None:
        return []
    ranks: set[int] = set()
    for reference in found:
        layout, axes = step.layouts[reference.slot], _axes(step, reference, cover, marks)
        for k, given in step.irregular(reference).items():
            if isinstance(given, Solved):
                axes[k] = list(_reached(given, cover, layout, k, range(reference.shape[k])))
        for box in filter(boxes.volume, itertools.product(*axes)):
            ranks.update(layout.mapping.holders(box, layout.mapping.replica(rank)))
    return sorted(ranks)


def _axes(step: Step, reference: Reference, cover: Cover, marks: Marks) -> list[Sequence[Axis]]:
    axes = reference.axes(cover)
    for k, given in step.irregular(reference).items():
        if isinstance(given, Found) and given.probe in marks:
            axes[k] = marks[given.probe]
    return axes


def _reached(given: Solved, cover: Cover, layout: Layout, k: int, within: range) -> Iterator[range]:
    """The stretches of an axis that a formula may name, found by halving down to about an owner's block."""
    dim, axis, extent = given.loops[0][0], layout.mapping.axes[k], layout.shape[k]
    if dim is None or axis is None or axis.deal.cyclic:
        yield within
        return
    naming = (range(*given.touching(within.start - wrap, within.stop - wrap)) for wrap in (0, extent))
    if not within or not any(len(boxes.common(piece, some)) for some in naming for piece in cover[dim]):
        return
    if len(axis.places(within)) <= 2:
        yield within
        return
    for half in within[: len(within) // 2], within[len(within) // 2 :]:
        yield from _reached(given, cover, layout, k, half)
