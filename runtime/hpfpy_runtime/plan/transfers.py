"""The exchanges before and after a chain, each as a function of the rank."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from hpfpy_runtime.data import boxes, exchange
from hpfpy_runtime.data.boxes import Block, Box
from hpfpy_runtime.data.exchange import Exchange, Parcels
from hpfpy_runtime.data.state import Everywhere, Facts
from hpfpy_runtime.place import alignment
from hpfpy_runtime.place.step import Move, Private, Step
from hpfpy_runtime.plan.chain import Chain
from hpfpy_runtime.plan.demand import Demands, Halo


class Stage(NamedTuple):
    """An exchange of the buffers in `slots`, on behalf of `step`. `part(rank)` is a rank's part in it."""

    kind: str
    step: Step
    slots: tuple[int, ...]
    part: Callable[[int], Exchange]
    reorganizations: int = 0


class Transfers:
    """The stages `before` a chain (its halo exchange last) and `after` it, and the `facts` they leave."""

    def __init__(self, chain: Chain, demands: Demands) -> None:
        self.size = chain.policy.size
        self.dtypes = [facts.dtype for facts in chain.initial]
        self.before: list[Stage] = []
        self.after: list[Stage] = []
        self.facts = list(chain.facts)
        if self.size == 1:
            return
        first, last = demands.steps[0], demands.steps[-1]
        known = list(chain.initial)
        self._move(self.before, "reorganize", first, first.moves, known)
        self._gather(self.before, [(step, step.gathered) for step in demands.steps], known)
        self._fetch(demands, known)
        for slot, facts in enumerate(known):
            if slot not in chain.lags and not self.facts[slot].replicated:
                self.facts[slot] = facts
        written = {slot: self.facts[slot]._replace(layout=last.layouts[slot]) for slot, _, _ in last.returns}
        sources = [written.get(slot, facts) for slot, facts in enumerate(self.facts)]
        self._move(self.after, "write-back", last, last.returns, sources)

    def _move(
        self, stages: list[Stage], kind: str, step: Step, moves: list[Move], known: list[Facts]
    ) -> None:
        if not moves:
            return
        wanted = [exchange.move(slot, known[slot], layout, within) for slot, layout, within in moves]
        part = partial(exchange.satisfy, wanted, size=self.size, dtypes=self.dtypes)
        major = sum(2 * boxes.volume(within) >= known[slot].volume for slot, _, within in moves)
        stages.append(Stage(kind, step, tuple(move.slot for move in moves), part, major))
        for slot, layout, _ in moves:
            known[slot] = known[slot]._replace(layout=layout, copies=())

    def _gather(
        self, stages: list[Stage], asked: list[tuple[Step, dict[int, list[Box]]]], known: list[Facts]
    ) -> None:
        merged: dict[int, list[Box]] = {}
        cause = None
        for step, gathered in asked:
            for slot, blocks in gathered.items():
                for block in blocks:
                    if known[slot].missing_somewhere([block]):
                        boxes.include(merged.setdefault(slot, []), block)
                        cause = cause or step
        if cause is None:
            return
        wanted = [(slot, known[slot], blocks) for slot, blocks in merged.items()]
        part = partial(exchange.gather, wanted, size=self.size, dtypes=self.dtypes)
        stages.append(Stage("gather", cause, tuple(merged), part))
        for slot, blocks in merged.items():
            for block in blocks:
                known[slot] = known[slot].with_copy(Everywhere(boxes.hull([block])))

    def _fetch(self, demands: Demands, known: list[Facts]) -> None:
        wanted = []
        reorganizations = 0
        for slot in demands.remote:
            facts = known[slot]
            if facts.home is None:
                continue
            turned = frozenset(
                (step.partition, read.subscripts)
                for step in demands.steps
                for read in step.reads
                if read.slot == slot
                and step.reach.get(slot) == alignment.CONFLICT
                and 2 * boxes.volume(read.extent) >= facts.volume
            )
            halo = Halo(demands, slot, turned)
            if halo not in facts.copies:
                wanted.append(
                    exchange.Demand(slot, facts, halo.held, partial(demands.readers, slot, facts.home))
                )
                reorganizations += bool(
                    turned.difference(*(c.turned for c in facts.copies if isinstance(c, Halo)))
                )
                known[slot] = facts.with_copy(halo)
        if wanted:
            slots = tuple(demand.slot for demand in wanted)
            causes = [step for step in demands.steps if any(slot in step.reach for slot in slots)]
            part = partial(exchange.satisfy, wanted, size=self.size, dtypes=self.dtypes)
            self.before.append(Stage("halo", (causes or demands.steps)[0], slots, part, reorganizations))

    def accumulation(self, step: Step, private: Private, copy: int) -> Stage:
        """The stage that takes private copies, in the slot `copy`, to the ranks that combine them."""

        def part(rank: int) -> Exchange:
            sends: Parcels = {}
            receives: Parcels = {}
            own = private_block(step, private, rank)
            for peer in range(self.size):
                if peer != rank:
                    if (box := _combined_by(private, own, peer)) is not None:
                        sends[peer] = [(copy, box)]
                    if (box := _combined_by(private, private_block(step, private, peer), rank)) is not None:
                        receives[peer] = [(private.slot, box)]
            dtypes = self.dtypes + [self.dtypes[private.slot]] * (copy + 1 - len(self.dtypes))
            return Exchange(rank, self.size, dtypes, sends, receives)

        return Stage("accumulate", step, (private.slot,), part)


def private_block(step: Step, private: Private, rank: int) -> Block | None:
    """The elements that a rank keeps a private copy of."""
    if private.layout is None:
        return private.extent
    assert step.partition is not None
    share = step.partition.share(rank, step.space)
    if share is None:
        return None
    touched = [box for r in step.by_slot[private.slot] for box in r.image([(axis,) for axis in share])]
    return boxes.hull(touched) if touched else None


def _combined_by(private: Private, block: Block | None, rank: int) -> Box | None:
    return block if block is None or private.layout is None else private.layout.mapping.share(rank, block)
