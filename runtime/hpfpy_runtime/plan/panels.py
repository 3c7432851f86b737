"""A matrix product on a grid of ranks, which get their factors a panel at a time (SUMMA).

Ranks start at different panels, as in Cannon's method, so that the owners of all panels send at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Block, Box
from hpfpy_runtime.data.exchange import Exchange, Parcels
from hpfpy_runtime.describe.references import Reference
from hpfpy_runtime.place.step import Step
from hpfpy_runtime.plan import table
from hpfpy_runtime.plan.builder import Builder
from hpfpy_runtime.program.operations import Callee, Fill, Fold

INNER = 2
"""The dim that a product sums over."""


class Turn(NamedTuple):
    """What a rank sends and receives for one panel, by the slots of the factors."""

    sends: Parcels
    receives: Parcels


class Panels:
    """There are so many panels that each is about half of a rank's share of its factor."""

    def __init__(self, step: Step) -> None:
        assert step.partition is not None
        self.step, self.partition, self.size = step, step.partition, step.policy.size
        self.factors = [step.by_slot[slot][0] for slot in step.streamed]
        inner = step.space[INNER]
        self.width = -(-len(inner) // (2 * max(grid.length for grid in self.partition.grid)))
        self.count = -(-len(inner) // self.width)

    def _first(self, rank: int) -> int:
        return sum([grid.place(rank) for grid in self.partition.grid])

    def _positions(self, share: Box, panel: int) -> Box:
        return (*share[:INNER], self.step.space[INNER][panel * self.width :][: self.width])

    @staticmethod
    def _block(factor: Reference, positions: Box) -> Block:
        return boxes.hull(factor.image([(axis,) for axis in positions]))

    def _sequence(self, rank: int) -> Iterator[Box]:
        """The positions that a rank runs in each turn."""
        if (share := self.partition.share(rank, self.step.space)) is not None:
            first = self._first(rank)
            yield from (self._positions(share, (first + turn) % self.count) for turn in range(self.count))

    def nbytes(self, rank: int) -> int:
        """What a rank holds beside its arrays: panels, the messages that bring them, and one product."""
        for positions in self._sequence(rank):
            panels = sum(boxes.volume(self._block(factor, positions)) for factor in self.factors)
            return (3 * panels + boxes.volume(positions[:INNER])) * self.step.facts[
                self.step.written[0]
            ].dtype.itemsize
        return 0

    def turns(self, rank: int) -> list[Turn]:
        turns = [Turn({}, {}) for _ in range(self.count)]
        for factor in self.factors:
            mapping = self.step.layouts[factor.slot].mapping
            for turn, positions in zip(turns, self._sequence(rank), strict=False):
                block = self._block(factor, positions)
                for owner in mapping.holders(block, mapping.replica(rank)):
                    if owner != rank and (piece := mapping.share(owner, block)) is not None:
                        turn.receives.setdefault(owner, []).append((factor.slot, piece))
            for reader, panel, piece in self._wanted_of(rank, factor):
                turn = turns[(panel - self._first(reader)) % self.count]
                turn.sends.setdefault(reader, []).append((factor.slot, piece))
        return turns

    def _wanted_of(self, rank: int, factor: Reference) -> Iterator[tuple[int, int, Box]]:
        """Which other ranks need what of this one's elements, for which panel."""
        space, layout = self.step.space, self.step.layouts[factor.slot]
        owned, replica = layout.owned(rank), layout.mapping.replica
        if not boxes.volume(owned):
            return
        # Panels have the gaps of a stride filled, so the positions on either side of a gap want it too.
        slack = max(abs(subscript.scale) for subscript in factor.subscripts)
        near = tuple(range(axis.start - slack, axis.stop + slack) for axis in boxes.hull([owned]))
        cover = factor.preimage(near, space)
        if cover is None:
            return
        reach = tuple(range(pieces[0][0], pieces[-1][-1] + 1) for pieces in cover)
        first, last = (
            (end - space[INNER].start) // self.width for end in (reach[INNER][0], reach[INNER][-1])
        )
        for reader in self.partition.holders(reach):
            share = self.partition.share(reader, space)
            if share is None or reader == rank or replica(reader) != replica(rank):
                continue
            for panel in range(first, last + 1):
                piece = boxes.intersect(self._block(factor, self._positions(share, panel)), owned)
                if piece is not None:
                    yield reader, panel, piece

    def traffic(self, rank: int) -> Exchange:
        """All of a rank's messages, to be counted."""
        dtypes = [self.step.facts[slot].dtype for slot in range(len(self.step.facts))]
        whole = Exchange(rank, self.size, dtypes, {}, {})
        for turn in self.turns(rank):
            part = Exchange(rank, self.size, dtypes, *turn)
            whole.sends += part.sends
            whole.receives += part.receives
            whole.bytes += part.bytes
        return whole

    def add(self, builder: Builder) -> None:
        step, rank, sequence = self.step, builder.rank, list(self._sequence(builder.rank))
        (result,) = (reference for reference in step.references if reference.writes)
        if sequence:
            builder.add(table.sweep(Fill(0), (result.slot,), self._block(result, sequence[0])))
        dtypes = [operand.dtype for operand in builder.operands]
        for number, (sends, receives) in enumerate(self.turns(rank)):
            panels = {}
            for factor in self.factors if sequence else ():
                block = self._block(factor, sequence[number])
                panels[factor.slot] = builder.local(factor.slot, block)
                dtypes.append(dtypes[factor.slot])
                if (own := step.layouts[factor.slot].mapping.share(rank, block)) is not None:
                    builder.reserve(factor.slot, [own])
                    builder.add(table.sweep(Fold(None), (panels[factor.slot], factor.slot), own))
            into = {peer: [(panels[slot], box) for slot, box in parcel] for peer, parcel in receives.items()}
            builder.exchange(Exchange(rank, self.size, dtypes, sends, into))
            if sequence:
                callee = Callee(
                    step.region, tuple(panels.get(slot, slot) for slot in step.slots), len(step.space)
                )
                builder.add(table.in_order([callee], [table.Call(0, [(axis,) for axis in sequence[number]])]))
