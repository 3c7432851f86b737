"""Private copies of the arrays that several ranks accumulate into. The order of combination is fixed."""

from __future__ import annotations

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.exchange import Message, Piece
from hpfpy_runtime.place.step import Private, Step
from hpfpy_runtime.plan import table
from hpfpy_runtime.plan.builder import Builder
from hpfpy_runtime.plan.transfers import Transfers, private_block
from hpfpy_runtime.program.operations import Fill, Fold, Unpack
from hpfpy_runtime.program.reductions import neutral


def begin(builder: Builder, step: Step, private: Private) -> int:
    """Make a copy that holds the identity, and return its slot."""
    slot, owners = private.slot, private.layout
    if step.region.interpreted:  # A matrix product sums from zero, and not from the array's values.
        cleared = private.extent if owners is None else owners.mapping.share(builder.rank, private.extent)
        if cleared is not None:
            builder.reserve(slot, [cleared])
            builder.add(table.sweep(Fill(0), (slot,), cleared))
    block = private_block(step, private, builder.rank)
    copy = builder.local(slot, (boxes.NOTHING,) * len(private.extent) if block is None else block)
    if block is not None:
        builder.add(table.sweep(Fill(neutral(private.op, step.facts[slot].dtype)), (copy,), block))
    return copy


def end(builder: Builder, transfers: Transfers, step: Step, private: Private, copy: int) -> None:
    """Fold the copies of all ranks into the array."""
    slot, op, owners = private.slot, private.op, private.layout
    block, dtype = private_block(step, private, builder.rank), step.facts[slot].dtype
    if owners is None:
        length = boxes.volume(private.extent) * dtype.itemsize
        own = Message(builder.rank, [Piece(copy, private.extent, dtype, 0)], length)
        whole = builder.gather(own, [length] * builder.size)
        pieces = [Piece(slot, private.extent, dtype, 0)]
        builder.reserve(slot, [private.extent])
        builder.add(*(Unpack(Message(r, pieces, length), whole, op, r * length) for r in range(builder.size)))
        return
    kept = None if block is None else owners.mapping.share(builder.rank, block)
    if kept is not None:
        builder.reserve(slot, [kept])
        builder.add(table.sweep(Fold(op), (slot, copy), kept))
    builder.exchange(transfers.accumulation(step, private, copy).part(builder.rank), op=op)
