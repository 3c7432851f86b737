"""From a schedule to what each rank does: run, send, receive, pass on, and free.

Every rank's actions are a projection of one order by scheduled time, in which whatever an action waits for
comes earlier. So the earliest action not yet done can always go ahead, whatever MPI buffers.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Block, Box
from hpfpy_runtime.data.exchange import Parcels
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.plan.tasks.dataflow import INITIAL
from hpfpy_runtime.plan.tasks.planning import Plan

FREE_ABOVE = 64 << 20
"""A rank that borrows fewer bytes keeps them to the end, since fresh pages are slow to come by."""

FIRST_TAG = 1024
"""Messages between tiles have tags from here on."""


def relatives(tree: Sequence[int], node: int) -> tuple[int | None, list[int]]:
    """The parent and the children of a node of a binomial tree, which reaches earlier members sooner."""
    steps = (1 << level for level in range(node.bit_length(), (len(tree) - 1).bit_length()))
    parent = tree[node - (1 << node.bit_length() - 1)] if node else None
    return parent, [tree[node + step] for step in steps if node + step < len(tree)]


class Version(NamedTuple):
    """The version of some elements that `tile` wrote."""

    tile: int
    parcel: list[tuple[int, Block]]
    nbytes: int


class Run(NamedTuple):
    tile: int


class Send(NamedTuple):
    message: Version
    peers: list[int]


class Post(NamedTuple):
    """Start to receive."""

    message: Version
    peer: int


class Forward(NamedTuple):
    message: Version
    peers: list[int]


class Unpack(NamedTuple):
    message: Version


class Free(NamedTuple):
    """Give back the memory of `rows` of a buffer, of which `nbytes` were in use."""

    slot: int
    rows: range
    nbytes: int


Action = Run | Send | Post | Forward | Unpack | Free
# By time. At one time: posting, passing on from the root down, then tiles, each with what goes with it.
When = tuple[float, int, int, int]
POSTING, FORWARDING, RUNNING = range(3)
BEFORE, AT, AFTER, LAST = range(4)


class Timetable:
    """The work of all ranks. `fetches` and `returns` go from and to the owners, by sender."""

    def __init__(self, plan: Plan, facts: Sequence[Facts], layouts: dict[int, Layout], size: int) -> None:
        self.plan, self.facts, self.layouts = plan, facts, layouts
        self.ranks = plan.schedule.processor
        self.places = {tile: place for place, tile in enumerate(plan.schedule.sequence)}
        self.tiles: list[list[int]] = [[] for _ in range(size)]
        for tile in plan.schedule.sequence:
            self.tiles[self.ranks[tile]].append(tile)
        self.final: dict[int, set[int]] = defaultdict(set)
        for cell, writer in enumerate(plan.flow.last):
            if writer != INITIAL:
                self.final[self.ranks[writer]].add(cell)
        self.fetches: list[Parcels] = [{} for _ in range(size)]
        self.returns: list[Parcels] = [{} for _ in range(size)]
        for sender, receiver, piece in self._fetches():
            self.fetches[sender].setdefault(receiver, []).append(piece)
        for sender, receiver, piece in self._returns():
            self.returns[sender].setdefault(receiver, []).append(piece)
        self.messages: list[list[tuple[When, Action]]] = [[] for _ in range(size)]
        for rank, when, action in self._messages():
            self.messages[rank].append((when, action))

    def _fetches(self) -> Iterator[tuple[int, int, tuple[int, Box]]]:
        for rank, cells in self.plan.initial.items():
            for slot, block in self.plan.flow.parcel(cells):
                if (home := self.facts[slot].home) is not None:
                    for owner in home.mapping.holders(block, home.mapping.replica(rank)):
                        if owner != rank and (piece := home.mapping.share(owner, block)) is not None:
                            yield owner, rank, (slot, piece)

    def _returns(self) -> Iterator[tuple[int, int, tuple[int, Box]]]:
        """Final values go to their owners, but for those that they have had already as operands."""
        flow, delivered = self.plan.flow, defaultdict[int, set[int]](set)
        for writer, wanted in self.plan.versions.items():
            for rank, cells in wanted.items():
                delivered[rank].update(cell for cell in cells if flow.last[cell] == writer)
        mappings = {slot: layout.mapping for slot, layout in self.layouts.items()}
        for rank, cells in self.final.items():
            whole = [(slot, block) for slot, block in flow.parcel(cells) if slot in mappings]
            owners = {owner for slot, block in whole for owner in mappings[slot].holders(block)}
            for owner in sorted(owners - {rank}):
                for slot, block in (
                    flow.parcel(cells - delivered[owner]) if cells & delivered[owner] else whole
                ):
                    if slot in mappings and (piece := mappings[slot].share(owner, block)) is not None:
                        yield rank, owner, (slot, piece)

    def _at(self, tile: int, stage: int) -> When:
        return self.plan.schedule.start[tile], RUNNING, self.places[tile], stage

    def _messages(self) -> Iterator[tuple[int, When, Action]]:
        """Ranks that want the same part of a version get it down a binomial tree, the most urgent first."""
        flow, schedule = self.plan.flow, self.plan.schedule
        first_use: dict[tuple[int, int], int] = {}
        for tile in schedule.sequence:
            for writer in flow.needs[tile]:
                first_use.setdefault((writer, self.ranks[tile]), tile)
        for writer, wanted in self.plan.versions.items():
            groups: dict[frozenset[int], list[int]] = defaultdict(list)
            for _, rank in sorted((self.places[first_use[writer, rank]], rank) for rank in wanted):
                groups[frozenset(wanted[rank])].append(rank)
            for cells, group in groups.items():
                # Wide elements go first, so that every block is aligned without padding.
                parcel = sorted(flow.parcel(cells), key=lambda piece: -self.facts[piece[0]].dtype.itemsize)
                message, tree = Version(writer, parcel, flow.size(cells)), [self.ranks[writer], *group]
                for node, rank in enumerate(tree):
                    parent, children = relatives(tree, node)
                    if parent is None:
                        yield rank, self._at(writer, AFTER), Send(message, children)
                        continue
                    yield rank, (schedule.start[writer], POSTING, 0, 0), Post(message, parent)
                    if children:
                        yield rank, (schedule.finish[writer], FORWARDING, node, 0), Forward(message, children)
                    yield rank, self._at(first_use[writer, rank], BEFORE), Unpack(message)

    def actions(self, rank: int, freeing: bool = True) -> list[Action]:
        timed = list(self.messages[rank])
        for tile in self.tiles[rank]:
            timed.append((self._at(tile, AT), Run(tile)))
        borrowed = list(self._borrowed(rank)) if freeing else []
        if sum(free.nbytes for _, free in borrowed) > FREE_ABOVE:
            timed += [(self._at(tile, LAST), free) for tile, free in borrowed]
        return [action for _, action in sorted(timed, key=lambda pair: pair[0])]

    def _last_uses(self, rank: int) -> dict[int, int]:
        needs = self.plan.flow.needs
        return {cell: tile for tile in self.tiles[rank] for cells in needs[tile].values() for cell in cells}

    def _borrowed(self, rank: int) -> Iterator[tuple[int, Free]]:
        """Rows of which the rank owns and returns nothing, each after the last tile that touches them."""
        flow, last_uses = self.plan.flow, self._last_uses(rank)
        for slot, array in flow.arrays.items():
            owned = self.layouts[slot].owned(rank) if slot in self.layouts else None
            for place, cells in enumerate(
                array.numbers.reshape(len(array.numbers), -1).tolist() if array.cuts else ()
            ):
                rows, used = range(*array.cuts[0][place : place + 2]), last_uses.keys() & cells
                owns = owned is not None and boxes.volume(owned) and len(boxes.common(owned[0], rows))
                if used and not owns and (owned is None or self.final[rank].isdisjoint(used)):
                    last = max((last_uses[cell] for cell in used), key=self.places.__getitem__)
                    yield last, Free(slot, rows, flow.size(used))

    def touched(self, rank: int) -> list[tuple[int, Block]]:
        return self.plan.flow.parcel(self._last_uses(rank))

    def peak(self, rank: int, freeing: bool) -> int:
        """The most bytes that a rank holds at once of messages, and of cells whose middle it does not own."""
        flow, foreign, fetched = self.plan.flow, set[int](), set[int]()
        for slot, array in flow.arrays.items():
            others = array.owners(self.layouts[slot]) != rank if slot in self.layouts else ...
            cells = np.ravel(array.numbers[others]).tolist()
            foreign.update(cells)
            fetched.update(
                self.plan.initial.get(rank, set()).intersection(cells) if self.facts[slot].home else ()
            )
        held = peak = flow.size(fetched)
        foreign -= fetched
        for action in self.actions(rank, freeing):
            match action:
                case Run(tile):
                    new = {cell for cells in flow.needs[tile].values() for cell in cells} & foreign
                    foreign -= new
                    held += flow.size(new)
                case Post(message):
                    held += message.nbytes
                case Unpack(message) if freeing:
                    held -= message.nbytes
                case Free(nbytes=nbytes):
                    held -= nbytes
            peak = max(peak, held)
        return peak
