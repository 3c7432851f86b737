"""Running the host's loops in a dry run without paying for their length.

A loop that returns to an earlier state repeats itself, so whole periods are counted and not run, which is
exact. Any other is run until the budget is spent, and from there on sampled.
"""

from collections.abc import Iterable, Iterator
from itertools import count
from numbers import Number
from types import FrameType
from typing import Any

import numpy as np

from hpfpy_runtime.data import trace
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.execute import queue

BUDGET = 300_000
"""In units of effort, each about the cost of one launch that has been planned before."""

PLANNING_EFFORT = 25
BURSTS = 8
ASSUMED_ROUNDS = 100
"""Of a `while` loop that only the data can end."""


class Timeline:
    """The `events` of a dry run, with the number of times that each stands for.

    `guesses` says, by source line, where the count is not exact.
    """

    def __init__(self, budget: float = BUDGET) -> None:
        self.events: list[trace.Event] = []
        self.weights: list[float] = []
        self.guesses: dict[int, str] = {}
        self._budget, self._effort, self._sampling = budget, 0, 0
        self._seen: set[int] = set()

    def append(self, event: trace.Event) -> None:
        self.events.append(event)
        self.weights.append(1)
        self._effort += 1
        if id(event) not in self._seen:
            self._seen.add(id(event))
            if isinstance(event, trace.Launch):
                self._effort += PLANNING_EFFORT * len(event.positions)
            elif isinstance(event, trace.Transfer | trace.Schedule):
                loads = event.traffic.loads.values()
                self._effort += sum(PLANNING_EFFORT + load.sends + 4 * load.receives for load in loads)

    def totals(self) -> list[tuple[trace.Event, float]]:
        """Each distinct event, in order of first appearance, and how often it happens."""
        events = {id(event): event for event in self.events}
        counts = dict.fromkeys(events, 0.0)
        for event, weight in zip(self.events, self.weights, strict=True):
            counts[id(event)] += weight
        return [(events[key], weight) for key, weight in counts.items()]

    def loop(
        self, values: range | None, line: int, frame: FrameType, steering: tuple[str, ...]
    ) -> Iterable[int]:
        """What the generated code in `frame` iterates over in place of `values`, or of `while True`."""
        if values is None:
            return self._rounds(frame, steering, line)
        return values if len(values) < 4 else self._counted(values, frame, steering, line)

    def _state(self, frame: FrameType, steering: tuple[str, ...]) -> object:
        """All that decides what the host does next."""
        self._effort += 2
        waiting, variables = queue.current(), frame.f_locals
        buffers = [value for value in variables.values() if type(value) is Buffer]
        return (
            waiting.chain,
            *[(waiting.slots.get(buffer), buffer.state) for buffer in (*buffers, *waiting.spare)],
            *[_identity(variables.get(name)) for name in steering],
        )

    def _repeat(self, first: int, factor: float) -> None:
        self.weights[first:] = [weight * factor for weight in self.weights[first:]]

    def _counted(
        self, values: range, frame: FrameType, steering: tuple[str, ...], line: int
    ) -> Iterator[int]:
        met: dict[object, tuple[int, int]] = {}
        done, effort = 0, self._effort
        while done < len(values):
            then, first = met.setdefault(self._state(frame, steering), (done, len(self.events)))
            if then < done:
                # The last round is always run, which leaves the index at its last value.
                periods = (len(values) - 1 - done) // (done - then)
                self._repeat(first, 1 + periods)
                yield from values[done + periods * (done - then) :]
                return
            if done > 1 and self._effort > self._budget:
                yield from self._sampled(values[done:], (self._effort - effort) / done, line)
                return
            yield values[done]
            done += 1

    def _sampled(self, values: range, effort: float, line: int) -> Iterator[int]:
        samples = int(min(max(self._budget / 4 / 30**self._sampling / effort, 4), 2000))
        if samples >= len(values):
            yield from values
            return
        self.guesses[line] = "estimated from a sample of this loop's rounds"
        # Consecutive rounds meet a branch that is taken every so many rounds as often as they should.
        bursts = min(samples, BURSTS)
        length = samples // bursts
        starts = [int((k + 0.5) * len(values) / bursts - length / 2) for k in range(bursts)]
        queue.flush()
        first = len(self.events)
        self._sampling += 1
        try:
            for start in starts:
                yield from values[start : start + length]
        finally:
            self._sampling -= 1
        queue.flush()
        self._repeat(first, len(values) / (bursts * length))

    def _rounds(self, frame: FrameType, steering: tuple[str, ...], line: int) -> Iterator[int]:
        met: set[object] = set()
        for done in count():
            state = self._state(frame, steering)
            if done >= ASSUMED_ROUNDS and (state in met or self._effort > min(self._budget, 10 * BUDGET)):
                self.guesses[line] = f"the end of this loop cannot be foreseen: {done:,} rounds are counted"
                return
            met.add(state)
            yield done


def _identity(value: Any) -> object:
    if isinstance(value, Number | np.generic):
        return repr(value)
    return None if type(value) is Buffer else id(value)
