"""Private copies of the arrays that several ranks accumulate into."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.execute.results import UFUNCS, neutral
from hpfpy_runtime.job.world import World
from hpfpy_runtime.place.step import Private, Step
from hpfpy_runtime.plan.transfers import Transfers, private_block


class Accumulation:
    """One rank's part in accumulating into one array. The order of combination is fixed."""

    def __init__(self, transfers: Transfers, step: Step, private: Private, rank: int) -> None:
        self.private = private
        self.slot = private.slot
        self.block = private_block(step, private, rank)
        #: What is cleared first, since a matrix product sums from zero and not from the array's values.
        self.cleared = None
        if step.region.interpreted:
            owners = private.layout
            self.cleared = private.extent if owners is None else owners.mapping.share(rank, private.extent)
        self.stage = transfers.accumulation(step, private)
        self.exchange = self.stage.part(rank)

    def begin(self, target: Buffer) -> Buffer:
        """A copy that holds the identity."""
        if self.cleared is not None:
            held = target.reserve([self.cleared])
            held.array[boxes.index(self.cleared, held.origin)] = 0
        copy = Buffer(target.shape, target.dtype)
        if self.block is not None:
            copy.view(self.block)[...] = neutral(self.private.op, target.dtype)
        return copy

    def end(self, world: World, copies: Sequence[Buffer], targets: Sequence[Buffer]) -> None:
        """Fold the copies of all ranks into the target. Collective."""
        combine, layout = UFUNCS[self.private.op], self.private.layout
        copy, target = copies[self.slot], targets[self.slot]
        if world.comm is None:
            self.exchange.run(world, copies)
            return
        with np.errstate(all="ignore"):
            if layout is None:
                assert self.block is not None
                world.counts.messages += len(self.exchange.sends)
                world.counts.bytes += self.exchange.bytes
                own = np.ascontiguousarray(copy.view(self.block))
                parts = np.empty((world.size, *boxes.shape_of(self.block)), target.dtype)
                world.comm.Allgather(own.reshape(-1).view(np.uint8), parts.reshape(-1).view(np.uint8))
                total = target.view(self.block)
                combine(total, combine.reduce(parts, dtype=target.dtype.type), out=total)
                return
            kept = None if self.block is None else layout.mapping.share(world.rank, self.block)
            if kept is not None:
                held = target.reserve([kept])
                held.array[boxes.index(kept, held.origin)] = combine(held.view(kept), copy.view(kept))
            self.exchange.run(world, copies, into=targets, combine=combine)
