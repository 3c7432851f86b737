"""What generated code calls to have the layouts of a stretch decided."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from typing import Any

from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.state import Facts, State, intern
from hpfpy_runtime.describe.decomposition import Graph
from hpfpy_runtime.execute import queue
from hpfpy_runtime.machine.cost import Machine
from hpfpy_runtime.place.decision import Decision, decide

MAX_KNOWN = 256
MAX_EXACT = 8
"""After so many decisions for the same arrays, the scalars count only by their magnitudes."""

WORTH_REVIEWING = 0.2
"""Deciding takes milliseconds, so it is done again only for calls that have taken so many seconds in all."""


@dataclass
class History:
    """The `decisions` for arguments of one kind, by the number of calls that each is best for.

    `calls` counts those that have found the arguments as they are.
    """

    decisions: dict[int, Decision] = field(default_factory=dict)
    calls: int = 0


@dataclass(eq=False)
class Decomposition:
    """`graph` is a function of some scalars, and names the `buffers` that exist beforehand.

    `name` tells it from any other, on all ranks alike.
    """

    name: str
    buffers: Sequence[str]
    graph: Callable[..., Graph]

    def __call__(self, *arguments: Any) -> None:
        """Decide for the launches to come, given the buffers and then the scalars. Collective."""
        pending = queue.current()
        if pending.world.size == 1 or "merge" in pending.disabled:
            return
        buffers, scalars = arguments[: len(self.buffers)], arguments[len(self.buffers) :]
        if None in buffers:
            return
        states = tuple([_plain(pending, buffer) for buffer in buffers])
        known: dict[Any, dict[Any, History]] = pending.world.caches.setdefault(Decomposition, {})
        if len(known) >= MAX_KNOWN:
            known.clear()
        histories = known.setdefault((self.name, states), {})
        key: object = repr(scalars)
        if key not in histories and len(histories) >= MAX_EXACT:
            key = tuple([int(n).bit_length() // 2 for n in scalars if isinstance(n, Integral)])
        history = histories.get(key) or histories.setdefault(key, History())
        # As in renting or buying: arguments move once that would have paid over the calls so far.
        history.calls += 1
        calls = 1 << (history.calls.bit_length() - 1 & -2)
        if calls > 1 and not pending.world.force_parallel:
            calls = calls if calls * history.decisions[1].seconds >= WORTH_REVIEWING else 1
        if calls not in history.decisions:
            facts = [state.facts for state in states]
            history.decisions[calls] = self.solve(facts, scalars, pending.machine, calls)
        decision = history.decisions[calls]
        if history.calls == calls and _splits(decision) != _splits(history.decisions[1]):
            history.calls = 0
        pending.choices |= decision.sites

    def solve(
        self, facts: Sequence[Facts], scalars: Sequence[Any], machine: Machine, calls: int = 1
    ) -> Decision:
        try:
            graph = self.graph(*scalars)
        except (ArithmeticError, IndexError, ValueError):  # The program raises it too, if it comes so far.
            graph = Graph(())
        return decide(graph, dict(zip(self.buffers, facts, strict=True)), machine, calls)


def _plain(pending: queue.Queue, buffer: Buffer) -> State:
    """What will be known of a buffer, but for its copies. States are quicker to look up than facts."""
    facts = pending.facts(buffer)
    return (
        buffer.state
        if facts is buffer.state.facts and not facts.copies
        else intern(facts._replace(copies=()))
    )


def _splits(decision: Decision) -> list[object]:
    return [choice.split for choice in decision.choices.values()]
