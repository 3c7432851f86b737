"""The global clock, and leaving together at an instant on it.

Offsets are measured down a binomial tree, each rank against its parent's corrected clock, as in
Hunold and Carpen-Amarie's HCA3. Drift is the slope of those offsets over successive alignments.
Only the moment at which a rank leaves depends on the clock: `synchronize` is a barrier in any case.
"""

from __future__ import annotations

import functools
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hpfpy_runtime.job import agreement, world

_TAG = 32000
_ROUND_TRIPS = 24
_FIRST_BASELINE = 0.01  # Seconds between the first two alignments.
_LIFETIME = 1.0  # The longest that an alignment is trusted, in seconds.
_EPOCH_NS = 1_767_225_600 * 10**9  # 2026 in Unix time. Counted from 1970, a float resolves only 0.2 µs.


@dataclass(frozen=True, slots=True)
class Timer:
    """A rank's own clock. `wait_until` returns whether the instant was still to come."""

    now: Callable[[], float]
    wait_until: Callable[[float], int]


class Clock:
    """Rank 0's time, as `rate * local + offset`, on the ranks of a communicator. Collective to make.

    `maximum` is MPI.MAX. Rank 0 keeps the `rate` and `offset` that it is given.
    """

    def __init__(self, comm: Any, maximum: Any, timer: Timer, rate: float = 1.0, offset: float = 0.0) -> None:
        self.rate, self.offset = rate, offset
        self.misses = 0
        self._comm, self._maximum, self._timer = comm, maximum, timer
        self._samples: deque[tuple[float, float]] = deque(maxlen=8)
        self._mine, self._latest = np.zeros(3), np.zeros(3)
        self._missed = self._wrong = False
        self._born = timer.now()
        self.align()
        if comm.size > 1:
            timer.wait_until(timer.now() + _FIRST_BASELINE)
            self.align()
        delays = []
        for _ in range(9):
            latest = self._agree()[0]
            delays.append(self.now() - latest)
        self._mine[:] = np.median(delays)
        comm.Allreduce(self._mine, self._latest, maximum)
        self._least_slack = 2 * max(float(self._latest[0]), 1e-6)
        #: Seconds from the last rank's arrival to the agreed instant. The same on every rank.
        self.slack = self._least_slack

    def now(self) -> float:
        return self.rate * self._timer.now() + self.offset

    def align(self) -> None:
        """Measure the offset again and refit the drift, in ceil(log2 P) rounds. Collective."""
        rank, size = self._comm.rank, self._comm.size
        for level in reversed(range((size - 1).bit_length())):
            stride = 1 << level
            if rank % (2 * stride) == stride:
                self._follow(rank - stride)
            elif rank % (2 * stride) == 0 and rank + stride < size:
                self._lead(rank + stride)
        # Extrapolating no further than the samples reach back keeps the error near that of one sample.
        now = self._timer.now()
        self._expiry = now + min(now - self._born, _LIFETIME)
        self._wrong = False

    def synchronize(self) -> bool:
        """Leave at an agreed instant after the last rank has arrived. Collective.

        Returns False on a rank that found the instant past. The next one is then set further ahead.
        """
        latest, missed, stale = self._agree()
        if missed:
            self.slack = min(1.5 * self.slack, 50 * self._least_slack)
        else:
            self.slack = max(0.99 * self.slack, self._least_slack)
        if stale:
            self.align()
            latest = self._agree()[0]
        now = self.now()
        # An arrival in this rank's future proves a clock wrong, and must not make it wait long.
        self._wrong = latest > now + self.slack
        instant = (min(latest, now) + self.slack - self.offset) / self.rate
        self._missed = not self._timer.wait_until(instant)
        self.misses += self._missed
        return not self._missed

    def _agree(self) -> list[float]:
        """The latest arrival, whether any rank missed the last instant, and whether any wants aligning."""
        local = self._timer.now()
        self._mine[:] = self.rate * local + self.offset, self._missed, self._wrong or local > self._expiry
        self._comm.Allreduce(self._mine, self._latest, self._maximum)
        agreed: list[float] = self._latest.tolist()
        return agreed

    def _lead(self, child: int) -> None:
        stamp = np.zeros(1)
        for _ in range(_ROUND_TRIPS):
            self._comm.Recv(stamp, child, _TAG)
            stamp[0] = self._timer.now()
            self._comm.Send(stamp, child, _TAG)
        self._comm.Send(np.array([self.rate, self.offset]), child, _TAG)

    def _follow(self, parent: int) -> None:
        stamp, model = np.zeros(1), np.zeros(2)
        trips = []
        for _ in range(_ROUND_TRIPS):
            sent = self._timer.now()
            self._comm.Send(stamp, parent, _TAG)
            self._comm.Recv(stamp, parent, _TAG)
            trips.append((sent, self._timer.now(), float(stamp[0])))
        self._comm.Recv(model, parent, _TAG)

        if all(sent <= stamped <= received for sent, received, stamped in trips):
            # Ranks on one node read the same counter, and an estimate could only add noise.
            drift = shift = 0.0
        else:
            sent, received, stamped = min(trips, key=lambda trip: trip[1] - trip[0])
            middle = (sent + received) / 2
            drift = self._drift(middle, stamped - middle)
            shift = stamped - middle - drift * middle
        rate, offset = model.tolist()
        self.rate, self.offset = rate * (1 + drift), rate * shift + offset

    def _drift(self, local: float, difference: float) -> float:
        """Add a sample of the parent's lead, and return its slope: the median over the older samples."""
        slopes = [(difference - before) / (local - then) for then, before in self._samples]
        self._samples.append((local, difference))
        drift = float(np.median(slopes)) if slopes else 0.0
        # No oscillator is off by a thousandth: such a slope is a clock that was stepped, or a delayed trip.
        return drift if abs(drift) < 1e-3 else 0.0


_monotonic = functools.partial(time.clock_gettime, time.CLOCK_MONOTONIC)
_last_used: Clock | None = None


def _wait_in_python(instant: float) -> bool:
    early = _monotonic() <= instant
    while _monotonic() < instant:
        pass
    return early


def system_timer() -> Timer:
    """CLOCK_MONOTONIC, waited on in C where there is a C compiler."""
    from hpfpy_runtime.machine import native

    library = native.library()
    return Timer(_monotonic, library.hp_wait_until if library else _wait_in_python)


@functools.cache
def _calendar_offset() -> float:
    """What turns CLOCK_MONOTONIC into calendar time. The reading that was least delayed is the largest."""
    return max((time.time_ns() - _EPOCH_NS) / 1e9 - _monotonic() for _ in range(5))


def of(ranks: world.World) -> Clock:
    """The clock of a World, which `clock` reads from now on. Collective the first time."""
    global _last_used
    if Clock not in ranks.caches:
        from mpi4py import MPI

        from hpfpy_runtime.machine import native

        native.prepare(ranks)
        model = (_last_used.rate, _last_used.offset) if _last_used else (1.0, _calendar_offset())
        ranks.caches[Clock] = Clock(ranks.comm, MPI.MAX, system_timer(), *model)
    found: Clock = ranks.caches[Clock]
    _last_used = found
    return found


def synchronize() -> bool:
    """Leave together with the other ranks, at an agreed instant. Collective.

    No rank leaves before all have arrived. Returns False on a rank that was too late for the instant.
    """
    ranks = world.current()
    agreement.require_same(ranks, "rt.synchronize()")
    return of(ranks).synchronize()


def clock() -> float:
    """Seconds on the global clock. Not collective.

    Each `synchronize` keeps the ranks' readings aligned. Before the first, different nodes agree only
    as well as their calendar clocks do.
    """
    return _last_used.now() if _last_used else _monotonic() + _calendar_offset()
