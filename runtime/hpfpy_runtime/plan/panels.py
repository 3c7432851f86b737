"""A matrix product on a grid of ranks, which get their factors a panel at a time (SUMMA).

Ranks start at different panels, as in Cannon's method, so that the owners of all panels send at once.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Block, Box
from hpfpy_runtime.data.exchange import Exchange, Parcels, Rounds
from hpfpy_runtime.describe.references import Reference
from hpfpy_runtime.place.step import Step
from hpfpy_runtime.plan import table
from hpfpy_runtime.plan.builder import Builder
from hpfpy_runtime.program.operations import Callee, Fill, Fold

INNER = 2
"""The dim that a product sums over."""


class Turn(NamedTuple):
    """What a rank sends for one panel, by the slots of the factors, and receives, by their numbers."""

    sends: Parcels
    receives: Parcels

    def exchange(self, rank: int, size: int, dtypes: list[np.dtype[Any]], slots: list[int]) -> Exchange:
        """With the panels in `slots`."""
        into = {peer: [(slots[k], box) for k, box in parcel] for peer, parcel in self.receives.items()}
        return Exchange(rank, size, dtypes, self.sends, into)


class Panels:
    """There are so many panels that each is about half of a rank's share of its factor."""

    def __init__(self, step: Step) -> None:
        assert step.partition is not None
        self.step, self.partition, self.size = step, step.partition, step.policy.size
        self.factors = [reference for reference in step.references if reference.slot in step.streamed]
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
        for number, factor in enumerate(self.factors):
            mapping = self.step.layouts[factor.slot].mapping
            for turn, positions in zip(turns, self._sequence(rank), strict=False):
                block = self._block(factor, positions)
                for owner in mapping.holders(block, mapping.replica(rank)):
                    if owner != rank and (piece := mapping.share(owner, block)) is not None:
                        turn.receives.setdefault(owner, []).append((number, piece))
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
        slots = [factor.slot for factor in self.factors]
        parts = [turn.exchange(rank, self.size, dtypes, slots) for turn in self.turns(rank)]
        return Rounds(rank, self.size, parts)

    def add(self, builder: Builder) -> None:
        step, rank, sequence = self.step, builder.rank, list(self._sequence(builder.rank))
        (result,) = (reference for reference in step.references if reference.writes)
        if sequence:
            builder.add(table.sweep(Fill(0), (result.slot,), self._block(result, sequence[0])))
        dtypes = [operand.dtype for operand in builder.operands]
        factors = [reference for reference in step.references if not reference.writes]
        factors.sort(key=lambda factor: all(subscript.dim != 0 for subscript in factor.subscripts))
        for number, turn in enumerate(self.turns(rank)):
            panels = {}
            for factor in self.factors if sequence else ():
                block = self._block(factor, sequence[number])
                panels[factor] = builder.local(factor.slot, block)
                dtypes.append(dtypes[factor.slot])
                if (own := step.layouts[factor.slot].mapping.share(rank, block)) is not None:
                    builder.reserve(factor.slot, [own])
                    builder.add(table.sweep(Fold(None), (panels[factor], factor.slot), own))
            builder.exchange(turn.exchange(rank, self.size, dtypes, list(panels.values())))
            if sequence:
                # The kernel takes the left and the right panel after its own operands.
                slots = (*step.slots, *(panels.get(factor, factor.slot) for factor in factors))
                callee = Callee(step.region, slots, len(step.space))
                builder.add(table.in_order([callee], [table.Call(0, [(axis,) for axis in sequence[number]])]))
