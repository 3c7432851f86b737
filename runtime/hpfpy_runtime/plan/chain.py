"""Chains of launches that share one exchange, and where to cut them.

Chains form a trie: a launch that has been seen before in the same circumstances costs one look-up.
"""

from __future__ import annotations

import math
from typing import Any

from hpfpy_runtime.data import memory
from hpfpy_runtime.data.state import Facts, State
from hpfpy_runtime.describe.kernel import RegionKernel
from hpfpy_runtime.place.arrangement import plan_step
from hpfpy_runtime.place.decision import Choice
from hpfpy_runtime.place.policy import MAX_DEPTH, Policy
from hpfpy_runtime.place.step import Cuts, Step

MAX_LINKS = 512
MAX_NEW_ARRAYS = 6
"""The queue keeps its buffers alive, so it must not collect many large ones."""


class Chain:
    """A sequence of links: steps, and the slots of scratch buffers that are released.

    initial  the facts of each slot's buffer before the chain, and `facts` after it
    lags     for each slot that has changed, the layers that its readers would have recomputed
    depths   likewise, the layers of the initial data that its elements depend on
    head     the first region to recur, and so the top of a loop, which has begun `rounds` times
    closed   whether the chain must run now
    """

    def __init__(self, policy: Policy) -> None:
        self.policy = policy
        self.links: tuple[Step | int, ...] = ()
        self.initial: tuple[Facts, ...] = ()
        self.facts: tuple[Facts, ...] = ()
        self.lags: dict[int, float] = {}
        self.depths: dict[int, float] = {}
        self.sizes: dict[RegionKernel, tuple[int, ...]] = {}
        self.largest: Step | None = None
        self.head: RegionKernel | None = None
        self.rounds = 1
        self.nbytes = 0
        self.closed = self.last_writes = self.moves = False
        self.next: dict[Any, Chain | None] = {}

    @property
    def depth(self) -> float:
        return max(self.depths.values(), default=0)

    def launch(
        self,
        region: RegionKernel,
        sizes: tuple[int, ...],
        slots: tuple[int, ...],
        new: list[State],
        cuts: Cuts,
        choice: Choice | None = None,
    ) -> Chain | None:
        """This chain and one more launch, which brings `new` buffers; None if this one must run first."""
        added = tuple([state.facts for state in new])
        if self.sizes.get(region, sizes) != sizes:
            return None  # Such a chain would never be met again.
        facts = [*self.facts, *added]
        plain = tuple(
            [facts[slot]._replace(copies=()) if facts[slot].copies else facts[slot] for slot in slots]
        )
        step = plan_step(self.policy, region, sizes, slots, plain, cuts, choice)
        lag = max(
            [self.lags[r.slot] + step.reach.get(r.slot, 0) for r in step.reads if r.slot in self.lags],
            default=0,
        )
        if self.largest is not None and self._ends_before(step, lag, added):
            return None
        for slot, after in step.after.items():
            facts[slot] = after
        chain = self._longer(step, facts)
        chain.initial += added
        depth = max(
            [self.depths.get(r.slot, 0) + self._radius(step, r.slot) for r in step.references], default=0
        )
        for slot in step.written:
            # Positions are also repeated for a write that is out of line with the others.
            skew = step.reach.get(slot, 0) if len(step.written) > 1 and slot in step.layouts else 0
            chain.lags[slot] = max(
                lag + min(skew, MAX_DEPTH), self.lags.get(slot, 0) if slot in step.live else 0
            )
            chain.depths[slot] = depth
        if region in self.sizes and self.head in (None, region):
            chain.head, chain.rounds = region, self.rounds + 1
        chain.sizes = self.sizes | {region: sizes}
        if self.largest is None or step.positions > self.largest.positions:
            chain.largest = step
        chain.last_writes, chain.moves = bool(step.written), self.moves or bool(step.moves)
        chain.closed = bool(
            region.reports
            or step.returns
            or self._stands_alone(step)
            or any([facts[slot].serial for slot in slots])
        )
        return chain

    def release(self, slot: int) -> Chain:
        facts = list(self.facts)
        facts[slot] = Facts(facts[slot].shape, facts[slot].dtype, scratch=True)
        chain = self._longer(slot, facts)
        chain.lags[slot] = 0
        chain.depths.pop(slot, None)
        return chain

    def _longer(self, link: Step | int, facts: list[Facts]) -> Chain:
        chain = Chain.__new__(Chain)
        vars(chain).update(vars(self))
        chain.links, chain.facts = (*self.links, link), tuple(facts)
        chain.lags, chain.depths = dict(self.lags), dict(self.depths)
        chain.nbytes = sum([each.nbytes for each in facts])
        chain.next = {}
        return chain

    def _stands_alone(self, step: Step) -> bool:
        return step.stands_alone or "merge" in self.policy.disabled

    @staticmethod
    def _radius(step: Step, slot: int) -> float:
        """How far a step looks into a buffer on either side of a position."""
        widths = [
            s.width for r in step.by_slot[slot] for s in r.subscripts if s.sliding and abs(s.scale) == 1
        ]
        return max(widths, default=0) // 2

    def _ends_before(self, step: Step, lag: float, added: tuple[Facts, ...]) -> bool:
        if self._stands_alone(step) or len(self.links) >= MAX_LINKS:
            return True
        # Buffers move before the chain. Those that it has not met may join an exchange that is due anyway.
        if any(not self.moves or move.slot < len(self.facts) for move in step.moves):
            return True
        # A buffer has one layout throughout a chain, so one that is written back must be up to date first.
        if any(slot in self.lags for slot in (*step.gathered, *(move.slot for move in step.returns))):
            return True
        recurs = step.region in self.sizes
        if any(_is_new(facts) for facts in added) and (
            recurs or sum(map(_is_new, self.initial)) >= MAX_NEW_ARRAYS
        ):
            return True
        if not lag and not recurs:
            return False
        if lag and "time-tile" in self.policy.disabled:
            return True
        assert self.largest is not None
        largest = max(self.largest, step, key=lambda candidate: candidate.positions)
        limit = self.policy.depth(
            self.nbytes,
            max((len(reference.shape) for reference in largest.references), default=0),
            largest.block or math.inf,
            (largest.operations or largest.positions) / self.policy.size,
            largest.surface,
        )
        if lag > min(2 * limit + 4, max(largest.block, 1)):
            return True
        # Cutting at the top of a loop makes the next chain the same as this one.
        if recurs and self.head in (None, step.region):
            if any(region.batched for region in self.sizes):  # It has no tiles, so more rounds gain nothing.
                return True
            depth = max(self.depth, *self.lags.values(), lag) if self.lags else 0
            return self.rounds >= MAX_DEPTH or depth * (self.rounds + 1) > limit * self.rounds
        return False


def _is_new(facts: Facts) -> bool:
    return facts.home is None and facts.nbytes > memory.SMALL
