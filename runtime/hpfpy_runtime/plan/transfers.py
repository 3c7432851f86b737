"""The exchanges before and after a chain, each as a function of the rank."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from hpfpy_runtime.data import boxes, exchange, storage
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.exchange import Exchange
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.state import Everywhere, Facts
from hpfpy_runtime.place import alignment
from hpfpy_runtime.place.step import Move, Step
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
    """The stages `before` a chain (its halo exchange last) and `after` it, and the `facts` they leave.

    The buffers in `vacated`, whose facts were these, move to new storage. Their old storage is in the slots
    that follow the chain's.
    """

    def __init__(self, chain: Chain, demands: Demands) -> None:
        self.size = chain.policy.size
        self.dtypes = [facts.dtype for facts in chain.initial]
        self.before: list[Stage] = []
        self.after: list[Stage] = []
        self.facts = list(chain.facts)
        self.vacated: dict[int, Facts] = {}
        self.moves = [move for step in demands.steps for move in step.moves]
        if self.size == 1:
            return
        first, last = demands.steps[0], demands.steps[-1]
        known = list(chain.initial)
        self._renew(last, known)
        self._move(self.before, "reorganize", first, self.moves, known)
        self._gather(self.before, [(step, step.gathered) for step in demands.steps], known)
        self._fetch(demands, known)
        for slot, facts in enumerate(known):
            if slot not in chain.lags and not self.facts[slot].replicated:
                self.facts[slot] = facts
        written = {slot: self.facts[slot]._replace(layout=last.layouts[slot]) for slot, _, _ in last.returns}
        sources = [written.get(slot, facts) for slot, facts in enumerate(self.facts)]
        self._move(self.after, "write-back", last, last.returns, sources)

    def _renew(self, last: Step, known: list[Facts]) -> None:
        for slot, layout, _ in self.moves:
            is_lasting = all(slot != back.slot for back in last.returns)
            is_dealt = any(
                axis.deal.cyclic
                for each in (layout, known[slot].home)
                if each
                for _, axis in each.mapping.split
            )
            if is_lasting and not is_dealt and storage.is_renewed(known[slot].nbytes, self.size):
                self.vacated[slot] = known[slot]
        self.dtypes += [facts.dtype for facts in self.vacated.values()]

    def former(self, slot: int) -> int:
        """Where a buffer's elements are sent from, when it moves."""
        return len(self.facts) + list(self.vacated).index(slot) if slot in self.vacated else slot

    def _move(
        self, stages: list[Stage], kind: str, step: Step, moves: list[Move], known: list[Facts]
    ) -> None:
        if not moves:
            return
        wanted = [exchange.move(slot, known[slot], layout, within) for slot, layout, within in moves]
        if stages is self.before:
            wanted = [demand._replace(source=self.former(demand.slot)) for demand in wanted]
        major = sum(2 * boxes.volume(within) >= known[slot].volume for slot, _, within in moves)
        part = self._satisfying(wanted, [move.layout for move in moves], major)
        stages.append(Stage(kind, step, tuple(move.slot for move in moves), part, major))
        for slot, layout, _ in moves:
            known[slot] = known[slot]._replace(layout=layout, copies=())

    def _satisfying(
        self, wanted: list[exchange.Demand], layouts: list[Layout], reorganizations: int
    ) -> Callable[[int], Exchange]:
        part = partial(exchange.satisfy, wanted, size=self.size, dtypes=self.dtypes)
        homes = filter(None, (demand.facts.home for demand in wanted))
        return exchange.transposing(part, [*layouts, *homes], self.size) if reorganizations else part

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
            layouts = [layout for step in causes for layout in step.layouts.values()]
            part = self._satisfying(wanted, layouts, reorganizations)
            self.before.append(Stage("halo", (causes or demands.steps)[0], slots, part, reorganizations))
