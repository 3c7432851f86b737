"""One rank's program for a lattice of tiles, made from its own tiles and the cells that they touch.

Each cell lives in a block of its own, from its first use to its last. All that ranks wait for comes earlier
in the one order of turns, so the earliest operation not yet done can always go ahead, whatever MPI buffers.
"""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Block
from hpfpy_runtime.data.exchange import Exchange, Message, Parcels, Piece
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.describe.nest import Tile
from hpfpy_runtime.place.policy import Policy
from hpfpy_runtime.plan import table
from hpfpy_runtime.plan.builder import Builder
from hpfpy_runtime.plan.tasks import wavefront
from hpfpy_runtime.plan.tasks.actions import FIRST_TAG, relatives
from hpfpy_runtime.plan.tasks.histories import INITIAL, Version, history
from hpfpy_runtime.plan.tasks.lattice import Cell, Lattice
from hpfpy_runtime.program import operations as ops
from hpfpy_runtime.program.operations import BOX, CALLEE, Callee, Program

ROUNDS = 4
"""Arrays come from and go back to their owners in this many parts, which bounds the memory for messages."""

MAX_SENDING = 4
"""With more cells than this under way, a rank waits for the oldest that are due."""

When = tuple[int, int]
"""A turn, and one of these."""
BEFORE, AT, AFTER, LAST = range(4)


class _Task(NamedTuple):
    """`cells` are by window. An array that every rank has, or that the tile leaves alone, has none."""

    when: When
    cells: dict[int, Cell]


class _Delivery(NamedTuple):
    """This rank's part in a tree, whose root has no `parent`. The others receive when it is `due`."""

    when: When
    due: When
    cell: Cell
    parent: int | None
    children: list[int]


class Itinerary:
    """The arrays in `layouts` start and end with their owners. Temporaries start as zeros everywhere."""

    def __init__(self, lattice: Lattice, layouts: dict[int, Layout], policy: Policy, rank: int) -> None:
        self.lattice, self.layouts, self.policy, self.rank = lattice, layouts, policy, rank
        self.nest = nest = lattice.nest
        self.temporaries = range(len(nest.facts) - nest.temporaries, len(nest.facts))
        self.blocks: dict[Cell, Block] = {}
        self.tiles, applies = lattice.tiles(rank)
        self.bounds = lattice.bounds(self.tiles)
        self.tasks = self._tasks(applies)
        self.histories = dict(sorted(self._histories()))
        self.builder = Builder(rank, policy.size, nest.facts, [nest.kernel])
        self.held: dict[Cell, int] = {}
        self.spare: dict[object, list[int]] = defaultdict(list)
        self.queued: list[Callee] = []
        self.done = 0
        self.sending: deque[tuple[When, int]] = deque()

    def _tasks(self, applies: np.ndarray[Any, Any]) -> list[_Task]:
        lattice, tiles = self.lattice, self.tiles
        cells: list[dict[int, Cell]] = [{} for _ in tiles]
        for rule, present in zip(lattice.rules, applies.T, strict=True):
            numbers = np.flatnonzero(present)
            for reference in rule.references:
                if self._travels(reference.slot):
                    found = list(reference.cells(tiles[numbers]))
                    outside = {cell for cell in set(found) if not all(self._block(cell))}
                    for number, cell in zip(numbers.tolist(), found, strict=True):
                        if cell not in outside:
                            cells[number][reference.window] = cell
        whens = [(turn, AT) for turn in lattice.turns(tiles).tolist()]
        return list(map(_Task, whens, cells))

    def _travels(self, slot: int) -> bool:
        return slot in self.layouts or slot in self.temporaries

    def _block(self, cell: Cell) -> Block:
        if cell not in self.blocks:
            self.blocks[cell] = self.lattice.block(cell)
        return self.blocks[cell]

    def _histories(self) -> Iterator[tuple[Cell, list[Version]]]:
        """Of the cells that the rank's tiles touch, and of those in which it owns elements."""
        wanted: dict[int, set[Cell]] = defaultdict(set)
        shared = (cell for cell in self.lattice.shared(self.rank) if self._travels(cell[0]))
        for cell in {*shared, *(cell for task in self.tasks for cell in task.cells.values())}:
            wanted[cell[0]].add(cell)
        for slot in self.layouts.keys() & self.lattice.slots:
            if boxes.volume(owned := self.layouts[slot].owned(self.rank)):
                wanted[slot].update(self.lattice.cells(slot, owned))
        for slot, cells in ((slot, list(cells)) for slot, cells in wanted.items()):
            for cell, lines in zip(cells, self.lattice.lines(slot, cells), strict=True):
                if lines:
                    yield cell, history(self.lattice, cell, lines)

    def _deliveries(self) -> Iterator[_Delivery]:
        """A version leaves as soon as it is written, and is received as the stage that wants it begins."""
        for cell, versions in self.histories.items():
            for written, wanted, ranks in versions:
                is_zeros = written == INITIAL and cell[0] in self.temporaries
                if len(ranks) > 1 and self.rank in ranks and not is_zeros:
                    due = max((wanted - wanted % self.lattice.stage_length, BEFORE), (written, LAST))
                    parent, children = relatives(ranks, ranks.index(self.rank))
                    when = (written, AFTER) if parent is None and written != INITIAL else due
                    yield _Delivery(when, due, cell, parent, children)

    def program(self) -> Program:
        builder, deliveries = self.builder, list(self._deliveries())
        for slot, facts in enumerate(self.nest.facts[: self.temporaries.start]):
            room = self.layouts[slot].owned(self.rank) if slot in self.layouts else boxes.whole(facts.shape)
            builder.reserve(slot, [room] if boxes.volume(room) else [], padded=True)
        events: list[_Task | _Delivery] = [*self.tasks, *deliveries]
        events.sort(key=itemgetter(0))
        firsts = {c: versions[0].ranks[0] for c, versions in self.histories.items() if c[0] in self.layouts}
        lasts = {
            c: self.histories[c][-1].ranks[0] for c in firsts if self.histories[c][-1].written != INITIAL
        }
        self._move(firsts, returning=False)
        tags, dying = _tags(deliveries), _last_uses(events)
        for number, event in enumerate(events):
            if isinstance(event, _Task):
                self._queue(event)
            else:
                self._run()
                self._deliver(event, tags)
            for cell in dying.get(number, ()):
                if lasts.get(cell) != self.rank:
                    self.spare[self._kind(cell)].append(self.held.pop(cell))
        self._run()
        if self.sending:
            builder.add(ops.Wait(tuple(staging for _, staging in self.sending)))
        self._move(lasts, returning=True)
        if self.nest.kernel.reports:
            builder.add(ops.Reduce())
        return builder.program()

    def _kind(self, cell: Cell) -> object:
        return boxes.shape_of(self._block(cell)), self.nest.facts[cell[0]].dtype

    def _slot(self, cell: Cell) -> int:
        if cell not in self.held:
            spare = self.spare[self._kind(cell)]
            self.held[cell] = self.builder.local(
                cell[0], self._block(cell), over=spare.pop() if spare else None
            )
        return self.held[cell]

    def _queue(self, task: _Task) -> None:
        slots = list(self.nest.slots)
        for window, cell in task.cells.items():
            if cell not in self.held:
                self._run()
                self.builder.add(table.sweep(ops.Fill(0), (self._slot(cell),), self.blocks[cell]))
            slots[window] = self.held[cell]
        self.queued.append(Callee(self.nest.kernel, tuple(slots), 3))

    def _run(self) -> None:
        """Add the tiles that are queued: in one table, unless threads share each of them."""
        if not self.queued:
            return
        callees, self.queued = self.queued, []
        bounds = self.bounds[self.done : self.done + len(callees)]
        self.done += len(callees)
        if self.policy.threads == 1:
            calls = np.zeros((len(callees), BOX + 6), np.int64)
            calls[:, CALLEE], calls[:, BOX:] = range(len(callees)), bounds
            self.builder.add(ops.Run(tuple(callees), calls))
            return
        for callee, ends, work in zip(callees, bounds.tolist(), self.lattice.operations(bounds), strict=True):
            box = tuple(map(range, ends[::2], ends[1::2]))
            self.builder.add(wavefront.run(self.policy, self.nest, callee, Tile(box, box, work, [])))

    def _deliver(self, delivery: _Delivery, tags: dict[object, int]) -> None:
        (when, due, cell, parent, children), builder = delivery, self.builder
        while len(self.sending) > MAX_SENDING and self.sending[0][0] < when:
            builder.add(ops.Wait((self.sending.popleft()[1],)))
        dtype, block = self.nest.facts[cell[0]].dtype, self._block(cell)
        pieces, nbytes = [Piece(self._slot(cell), block, dtype, 0)], boxes.volume(block) * dtype.itemsize
        if parent is None:
            staging = builder.pack(Message(self.rank, pieces, nbytes))
        else:
            staging, message = builder.staging(nbytes), Message(parent, pieces, nbytes)
            builder.add(ops.Receive(message, staging, tags[due, cell, parent, False]), ops.Wait((staging,)))
        builder.add(*(ops.Send(staging, child, tags[due, cell, child, True]) for child in children))
        if children:
            self.sending.append((due, staging))
        if parent is not None:
            builder.add(ops.Unpack(message, staging))

    def _move(self, keepers: dict[Cell, int], returning: bool) -> None:
        """Bring cells from their owners to the ranks that keep them, or back."""
        rank, builder = self.rank, self.builder
        rounds: list[tuple[Parcels, Parcels]] = [({}, {}) for _ in range(ROUNDS)]
        for cell, keeper in keepers.items():
            slot, block, mapping = cell[0], self._block(cell), self.layouts[cell[0]].mapping
            kept, owned = rounds[block[-1].start * ROUNDS // self.nest.facts[slot].shape[-1] if block else 0]
            replica = None if returning else mapping.replica(keeper)
            if keeper == rank:
                local = self._slot(cell)
                for owner in mapping.holders(block, replica):
                    if (piece := mapping.share(owner, block)) is not None and owner != rank:
                        kept.setdefault(owner, []).append((local, piece))
                    elif piece is not None:
                        slots = (slot, local) if returning else (local, slot)
                        builder.add(table.sweep(ops.Fold(None), slots, piece))
            elif (
                replica in (None, mapping.replica(rank)) and (piece := mapping.share(rank, block)) is not None
            ):
                owned.setdefault(keeper, []).append((slot, piece))
        dtypes = [
            self.nest.facts[s].dtype
            for s in (*range(len(self.nest.facts)), *(x.like for x in builder.locals))
        ]
        for kept, owned in rounds:
            sends, receives = (kept, owned) if returning else (owned, kept)
            builder.exchange(Exchange(rank, self.policy.size, dtypes, sends, receives))


def _tags(deliveries: list[_Delivery]) -> dict[object, int]:
    """Both ends number the messages from one rank to another in the order in which they are due."""
    tags, counts = dict[object, int](), Counter[object]()
    for _, due, cell, parent, children in sorted(deliveries, key=itemgetter(1)):
        for peer in [*([] if parent is None else [parent]), *children]:
            counts[peer, peer != parent] += 1
            tags[due, cell, peer, peer != parent] = FIRST_TAG + counts[peer, peer != parent]
    return tags


def _last_uses(events: list[_Task | _Delivery]) -> dict[int, list[Cell]]:
    """By the number of an event, the cells that no later one touches."""
    last: dict[Cell, int] = {}
    for number, event in enumerate(events):
        for cell in event.cells.values() if isinstance(event, _Task) else (event.cell,):
            last[cell] = number
    dying = defaultdict(list)
    for cell, number in last.items():
        dying[number].append(cell)
    return dying
