"""What generated code calls to have the layouts of a stretch decided."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe.decomposition import Graph
from hpfpy_runtime.execute import queue
from hpfpy_runtime.machine.cost import Machine
from hpfpy_runtime.place.decision import Decision, decide

MAX_KNOWN = 256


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
        facts = tuple([_plain(pending.facts(buffer)) for buffer in buffers])
        known: dict[Hashable, History] = pending.world.caches.setdefault(Decomposition, {})
        if (history := known.get(key := (self.name, facts, repr(scalars)))) is None:
            if len(known) >= MAX_KNOWN:
                known.clear()
            history = known[key] = History()
        # As in renting or buying: arguments move once that would have paid over the calls so far.
        history.calls += 1
        calls = 1 << (history.calls.bit_length() - 1 & -2)
        if calls not in history.decisions:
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


def _plain(facts: Facts) -> Facts:
    return facts._replace(copies=()) if facts.copies else facts


def _splits(decision: Decision) -> list[object]:
    return [choice.split for choice in decision.choices.values()]
