"""Private copies of the arrays that several ranks accumulate into. The order of combination is fixed.

A few copies go straight to those who combine them. Many copies of the same elements are first added up by
recursive halving, which leaves each rank a piece of the total after log2 P rounds (Rabenseifner, 2004).
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Block, Box
from hpfpy_runtime.data.exchange import Exchange, Message, Parcels, Piece, Rounds
from hpfpy_runtime.data.mapping import GridAxis, Mapping
from hpfpy_runtime.place.policy import DIRECT_SUMS
from hpfpy_runtime.place.step import Private, Step
from hpfpy_runtime.plan import table
from hpfpy_runtime.plan.builder import Builder
from hpfpy_runtime.program.operations import Fill, Fold, Unpack
from hpfpy_runtime.program.reductions import neutral

Swap = tuple[int, Block | None, Block | None]
"""A peer, and what is sent to it and received from it."""


class Accumulation:
    """The ranks along the grid's `summing` axes form a team, whose copies are of the same elements.

    Its first members pair up, until a power of two of `seats` is left. Teams that need no tree are of one.
    """

    def __init__(self, step: Step, private: Private) -> None:
        assert step.partition is not None
        self.step, self.private, self.size = step, private, step.policy.size
        self.dtype, self.references = step.facts[private.slot].dtype, step.by_slot[private.slot]
        walked = {subscript.dim for reference in self.references for subscript in reference.subscripts}
        unwalked = {dim: axis.deal.grid for dim, axis in step.partition.split if dim not in walked}
        self.summing = [GridAxis(1, self.size)] if private.layout is None else sorted(unwalked.values())
        if math.prod(grid.length for grid in self.summing) <= DIRECT_SUMS:
            self.summing, unwalked = [], {}
        self.members = math.prod(grid.length for grid in self.summing)
        self.seats = 1 << self.members.bit_length() - 1
        self.pairs = self.members - self.seats
        #: The positions of the teams, each under the rank of its first member.
        axes = tuple(None if dim in unwalked else axis for dim, axis in enumerate(step.partition.axes))
        self.teams = Mapping(axes, step.partition.fixed)

    def block(self, rank: int) -> Block | None:
        """The elements that a rank keeps a private copy of."""
        if self.private.layout is None:
            return self.private.extent
        share = self.teams.share(rank, self.step.space)
        touched = [box for r in self.references if share for box in r.image([(axis,) for axis in share])]
        return boxes.hull(touched) if touched else None

    def _number(self, rank: int) -> int:
        """A rank's number in its team."""
        number = 0
        for grid in reversed(self.summing):
            number = number * grid.length + grid.place(rank)
        return number

    def _member(self, rank: int, number: int) -> int:
        for grid in self.summing:
            number, place = divmod(number, grid.length)
            rank += (place - grid.place(rank)) * grid.stride
        return rank

    def _seat(self, rank: int) -> int | None:
        number = self._number(rank)
        return number - self.pairs if number >= 2 * self.pairs else None if number % 2 else number // 2

    def _seated(self, rank: int, seat: int) -> int:
        return self._member(rank, 2 * seat if seat < self.pairs else seat + self.pairs)

    def _cut(self, block: Block) -> tuple[int, int]:
        """The axis along which the seats share a block, and the length of a piece."""
        axis = max(range(len(block)), key=lambda k: min(len(block[k]), self.seats), default=0)
        return axis, -(-len(block[axis]) // self.seats) if block else 1

    def _pieces(self, block: Block, first: int, count: int) -> Block | None:
        if not block:
            return None if first else block
        axis, length = self._cut(block)
        part = block[axis][first * length : (first + count) * length]
        return (*block[:axis], part, *block[axis + 1 :]) if part else None

    def _halving(self, rank: int) -> Iterator[Swap]:
        if (block := self.block(rank)) is None:
            return
        number, seat = self._number(rank), self._seat(rank)
        if number < 2 * self.pairs:
            yield (
                self._member(rank, number ^ 1),
                block if seat is None else None,
                None if seat is None else block,
            )
        half = self.seats // 2
        while seat is not None and half:
            own = seat - seat % half
            yield (
                self._seated(rank, seat ^ half),
                self._pieces(block, own ^ half, half),
                self._pieces(block, own, half),
            )
            half //= 2

    def _total(self, rank: int) -> Block | None:
        """The elements of which a rank has its team's total in the end."""
        block, seat = self.block(rank), self._seat(rank)
        return None if block is None or seat is None else self._pieces(block, seat, 1)

    def _contributors(self, owned: Box) -> Iterator[int]:
        """The ranks whose totals may meet a box."""
        reach, hull = list(self.step.space), boxes.hull([owned])
        for subscripts, wanted in zip(
            zip(*(r.subscripts for r in self.references), strict=True), hull, strict=True
        ):
            first = subscripts[0]
            if all(s.affine and (s.dim, s.scale) == (first.dim, first.scale) for s in subscripts):
                low, high = min(s.offset for s in subscripts), max(s.last_offset for s in subscripts)
                window = first._replace(offset=low, last_offset=high)
                (reach[first.dim],) = map(
                    boxes.bounds,
                    window.preimage(wanted, reach[first.dim], abs(first.scale)) or [boxes.NOTHING],
                )
        for team in self.teams.holders(tuple(reach)) if all(reach) else ():
            if (block := self.block(team)) is not None and (
                common := boxes.intersect(block, hull)
            ) is not None:
                axis, length = self._cut(block)
                first_seat, last_seat = (
                    (int(common[axis][end]) - block[axis].start) // length for end in (0, -1)
                )
                yield from (self._seated(team, seat) for seat in range(first_seat, last_seat + 1))

    def _exchange(self, rank: int, copy: int, sends: Parcels, receives: Parcels) -> Exchange:
        return Exchange(rank, self.size, [self.dtype] * (max(copy, self.private.slot) + 1), sends, receives)

    def _swaps(self, rank: int, copy: int, swaps: Iterator[Swap]) -> Rounds:
        def parcels(peer: int, block: Block | None) -> Parcels:
            return {} if block is None else {peer: [(copy, block)]}

        parts = [
            self._exchange(rank, copy, parcels(peer, sent), parcels(peer, got)) for peer, sent, got in swaps
        ]
        return Rounds(rank, self.size, parts)

    def _spreading(self, rank: int, copy: int) -> Rounds:
        """The halving in reverse, which gives every member the whole total."""
        swaps = reversed(list(self._halving(rank)))
        return self._swaps(rank, copy, ((peer, got, sent) for peer, sent, got in swaps))

    def _delivery(self, rank: int, copy: int) -> Exchange:
        """Totals go to their owners, or to all."""
        slot, _, extent, owners = self.private
        sends: Parcels = {}
        receives: Parcels = {}
        if owners is None:
            for peer in set(range(self.size)) - {rank}:
                sends[peer], receives[peer] = [(copy, extent)], [(slot, extent)]
            return self._exchange(rank, copy, sends, receives)
        if (total := self._total(rank)) is not None:
            for peer in owners.mapping.holders(total):
                if peer != rank and (box := owners.mapping.share(peer, total)) is not None:
                    sends[peer] = [(copy, box)]
        if (owned := owners.mapping.share(rank, extent)) is not None:
            for peer in sorted(self._contributors(owned)):
                theirs = self._total(peer)
                if peer != rank and theirs and (box := owners.mapping.share(rank, theirs)) is not None:
                    receives[peer] = [(slot, box)]
        return self._exchange(rank, copy, sends, receives)

    def traffic(self, rank: int) -> Exchange:
        """All of a rank's messages, to be counted."""
        slot = self.private.slot
        last = self._spreading if self.private.layout is None and self.summing else self._delivery
        return Rounds(rank, self.size, [self._swaps(rank, slot, self._halving(rank)), last(rank, slot)])

    def begin(self, builder: Builder) -> int:
        """Make a copy that holds the identity, and return its slot."""
        slot, op, extent, owners = self.private
        if self.step.region.interpreted:  # A matrix product sums from zero, and not from the array's values.
            cleared = extent if owners is None else owners.mapping.share(builder.rank, extent)
            if cleared is not None:
                builder.reserve(slot, [cleared])
                builder.add(table.sweep(Fill(0), (slot,), cleared))
        block = self.block(builder.rank)
        copy = builder.local(slot, (boxes.NOTHING,) * len(extent) if block is None else block)
        if block is not None:
            builder.add(table.sweep(Fill(neutral(op, self.dtype)), (copy,), block))
        return copy

    def end(self, builder: Builder, copy: int) -> None:
        """Fold the copies of all ranks into the array."""
        (slot, op, extent, owners), rank = self.private, builder.rank
        if owners is None and not self.summing:
            length = boxes.volume(extent) * self.dtype.itemsize
            whole = builder.gather(
                Message(rank, [Piece(copy, extent, self.dtype, 0)], length), [length] * self.size
            )
            pieces = [Piece(slot, extent, self.dtype, 0)]
            builder.reserve(slot, [extent])
            builder.add(
                *(Unpack(Message(r, pieces, length), whole, op, r * length) for r in range(self.size))
            )
            return
        builder.exchange(self._swaps(rank, copy, self._halving(rank)), op=op)
        kept: Box | None = extent
        if owners is None:
            builder.exchange(self._spreading(rank, copy))
        else:
            kept = None if (total := self._total(rank)) is None else owners.mapping.share(rank, total)
        if kept is not None:
            builder.reserve(slot, [kept])
            builder.add(table.sweep(Fold(op), (slot, copy), kept))
        if owners is not None:
            builder.exchange(self._delivery(rank, copy), op=op)
