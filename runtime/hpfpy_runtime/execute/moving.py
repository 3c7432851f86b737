"""Launches whose sizes change from round to round. They share one plan, whose boxes the executor measures."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from hpfpy_runtime.data import boxes, trace
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.state import State, intern
from hpfpy_runtime.describe.footprint import Read
from hpfpy_runtime.describe.kernel import RegionKernel
from hpfpy_runtime.execute.executor import Executable, Executor
from hpfpy_runtime.execute.recording import Report
from hpfpy_runtime.plan import moving
from hpfpy_runtime.plan.chain import Chain
from hpfpy_runtime.plan.chains import ChainPlan
from hpfpy_runtime.program.operations import Program

CHANGES = 3
"""A region's launches are planned until they have had more than this many sizes on like arrays in a call."""

LEVELS = 16
"""On a single rank, the arrays may be of any shapes. So many that exceed the cache still gain from tiles."""

MAX_OPERATIONS = 30_000_000
"""A launch with more work than this for each rank repays a plan."""

MAX_KEPT = 1024


class Mover:
    """Runs a region at any sizes, sharing it among threads as suits the one launch in `chain`.

    On several ranks, it is for buffers in certain states, and leaves those that it writes in others, `after`.
    """

    def __init__(
        self, chain: Chain, executor: Executor, program: Program, after: dict[int, State] | None = None
    ) -> None:
        self._chain, self._executor, self._after = chain, executor, after
        assert chain.largest is not None
        self._step = step = chain.largest
        self._written = sorted({access.buffer for access in step.accesses if not isinstance(access, Read)})
        self._executable = Executable(program)

    @cached_property
    def _report(self) -> Report:
        return Report(ChainPlan(self._chain), None, self._executor.world)

    def run(self, buffers: Sequence[Buffer], values: bytes) -> tuple[Any, ...] | None:
        executor, after = self._executor, self._after
        started = executor.start_timing() if trace.recordings else 0.0
        if after is None:
            for buffer in buffers:
                if (buffer.storage is None or not buffer.storage.complete) and all(buffer.shape):
                    buffer.reserve([boxes.whole(buffer.shape)], padded=buffer.state.facts.scratch)
        status = executor.run(self._executable, buffers, (values,))
        for number in self._written:
            buffer = buffers[number]
            if after is not None:
                buffer.assume(after[number])
            elif not buffer.state.facts.replicated:
                buffer.assume(_written(buffer.state))
            buffer.renew()
        if after is not None and executor.log is None:
            executor.count_moved()
        if trace.recordings:
            self._report.emit(
                started, executor.job.computing, executor.job.computed_until, time.perf_counter()
            )
        if status:
            raise self._step.region.failure(status)
        return executor.outcome(self._executable)


class Movers:
    """Which regions of a queue have come to move, and their movers. All ranks decide alike.

    For the length of a call, `_seen` has the first few sizes of each region, `_planned` its latest if it had
    no mover, and `_found` its movers, which on several ranks are for buffers in particular states. `_known`
    keeps movers for later calls. `root` gives the empty chain, and `state_of` a buffer's coming state.
    """

    def __init__(
        self, executor: Executor, cache: int, root: Callable[[], Chain], state_of: Callable[[Buffer], State]
    ) -> None:
        self._executor, self._cache, self._root, self._state_of = executor, cache, root, state_of
        self._planned: dict[RegionKernel, bytes | None] = {}
        self._seen: dict[object, set[bytes]] = {}
        self._found: dict[object, Mover | None] = {}
        self._known: dict[object, Mover | None] = {}

    def end_call(self) -> None:
        self._planned.clear()
        self._seen.clear()
        self._found.clear()

    def find(self, region: RegionKernel, buffers: Sequence[Buffer], sizes: bytes) -> Mover | None:
        """Note the sizes of a launch, and give the mover that should run it, if there is one."""
        if self._planned.get(region) == sizes:
            return None
        mover = self._mover(region, buffers, sizes) if self._moves(region, buffers, sizes) else None
        self._planned[region] = None if mover else sizes
        return mover

    def _moves(self, region: RegionKernel, buffers: Sequence[Buffer], sizes: bytes) -> bool:
        if self._executor.world.size == 1:
            is_large = sum([buffer.state.nbytes for buffer in buffers]) > self._cache
            if self._has_changed(region, sizes, LEVELS if is_large else CHANGES):
                return True
        return self._has_changed((region, *[buffer.shape for buffer in buffers]), sizes, CHANGES)

    def _has_changed(self, key: object, sizes: bytes, most: int) -> bool:
        if len(self._seen) > MAX_KEPT:
            self.end_call()
        seen = self._seen.setdefault(key, set())
        if len(seen) <= most:
            seen.add(sizes)
        return len(seen) > most

    def _mover(self, region: RegionKernel, buffers: Sequence[Buffer], sizes: bytes) -> Mover | None:
        is_alone = self._executor.world.size == 1
        if is_alone and region in self._found:
            return self._found[region]
        distinct = list(dict.fromkeys(buffers))
        slots, states = (
            tuple(map(distinct.index, buffers)),
            [_plain(self._state_of(each)) for each in distinct],
        )
        key = region if is_alone else (region, slots, *[state.facts for state in states])
        if key in self._found:
            return self._found[key]
        if (exact := (self._root(), region, sizes, slots, *states)) not in self._known:
            chain = self._root().launch(region, tuple(memoryview(sizes).cast("q")), slots, states, None)
            assert chain is not None and chain.largest is not None
            if (chain.largest.operations or 0) > MAX_OPERATIONS * chain.policy.size:
                return None
            if len(self._known) >= MAX_KEPT:
                self._known.clear()
            self._known[exact] = self._plan(chain)
        self._found[key] = self._known[exact]
        return self._found[key]

    def _plan(self, chain: Chain) -> Mover | None:
        assert chain.largest is not None
        if chain.policy.size == 1:
            return Mover(chain, self._executor, moving.alone(chain.largest))
        if (plan := moving.shared(chain.largest, self._executor.world.rank)) is None:
            return None
        return Mover(chain, self._executor, plan.program, {k: intern(f) for k, f in plan.after.items()})


@lru_cache(maxsize=256)
def _written(state: State) -> State:
    return intern(state.facts._replace(defined=True, replicated=True))


@lru_cache(maxsize=256)
def _plain(state: State) -> State:
    return intern(state.facts._replace(copies=()))
