"""Launches whose sizes change from round to round, on a single rank, where they need no plan of their own."""

from __future__ import annotations

import time
from collections.abc import Sequence
from functools import cached_property, lru_cache
from typing import Any

from hpfpy_runtime.data import boxes, trace
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.state import State, intern
from hpfpy_runtime.describe.footprint import Read
from hpfpy_runtime.execute.executor import Executable, Executor
from hpfpy_runtime.execute.recording import Report
from hpfpy_runtime.plan import threads
from hpfpy_runtime.plan.chain import Chain
from hpfpy_runtime.plan.chains import ChainPlan

CHANGES = 3
"""A region's launches are planned until their sizes have changed this often in a call."""

MAX_OPERATIONS = 30_000_000
"""A launch with more work than this repays a plan."""


class Mover:
    """Runs a region at any sizes, sharing it among threads as suits the one launch in `chain`."""

    def __init__(self, chain: Chain, executor: Executor) -> None:
        self._chain, self._executor = chain, executor
        assert chain.largest is not None
        self._step = step = chain.largest
        self._written = sorted({access.buffer for access in step.accesses if not isinstance(access, Read)})
        self._executable = Executable(threads.spread(chain.policy, step))

    @cached_property
    def _report(self) -> Report:
        return Report(ChainPlan(self._chain), None, self._executor.world)

    def run(self, buffers: Sequence[Buffer], values: bytes) -> tuple[Any, ...] | None:
        executor = self._executor
        started = executor.start_timing() if trace.recordings else 0.0
        for buffer in buffers:
            if (buffer.storage is None or not buffer.storage.complete) and all(buffer.shape):
                buffer.reserve([boxes.whole(buffer.shape)], padded=buffer.state.facts.scratch)
        status = executor.run(self._executable, buffers, (values,))
        for number in self._written:
            buffer = buffers[number]
            if not buffer.state.facts.replicated:
                buffer.assume(_written(buffer.state))
            buffer.renew()
        if trace.recordings:
            self._report.emit(
                started, executor.job.computing, executor.job.computed_until, time.perf_counter()
            )
        if status:
            raise self._step.region.failure(status)
        return executor.outcome(self._executable)


@lru_cache(maxsize=256)
def _written(state: State) -> State:
    return intern(state.facts._replace(defined=True, replicated=True))
