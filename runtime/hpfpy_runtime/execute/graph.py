"""A compiled nest that runs as tile tasks: what generated code calls."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from hpfpy_runtime.data import boxes, memory, trace
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.state import Facts, intern
from hpfpy_runtime.describe.kernel import Kernel
from hpfpy_runtime.describe.nest import Nest, Parts, Statement
from hpfpy_runtime.execute import graph_events, queue
from hpfpy_runtime.execute.executor import Executable
from hpfpy_runtime.job.world import World
from hpfpy_runtime.place.policy import MAX_GATHERED
from hpfpy_runtime.plan import moving
from hpfpy_runtime.plan.tasks.dealing import Dealt
from hpfpy_runtime.plan.tasks.runs import Everywhere, Scheduled, Way, choose
from hpfpy_runtime.program import verify

MAX_CACHED = 16
STEP_SECONDS = 500e-6
"""What the engine takes to plan a launch with sizes that it has not seen."""

MOVING_SECONDS = 8e-6
"""What such a launch takes on a single rank, which does not plan it."""

_describe = lru_cache(maxsize=MAX_CACHED)(graph_events.describe)


@dataclass
class _Planned:
    """A way to run a nest, whose program is made only if it is taken. A dry run repeats its `event`."""

    way: Way
    world: World
    event: trace.Schedule | None = None

    @cached_property
    def executable(self) -> Executable:
        if verify.is_due(self.world):
            with verify.fatal(self.world):
                verify.check([[self.way.program(rank)] for rank in range(self.world.size)])
        with memory.without_collection():  # It would add a third to the time.
            executable = Executable(self.way.program(self.world.rank))
            if self.world.comm is not None:
                executable.code  # noqa: B018
        return executable


@dataclass(eq=False, repr=False, kw_only=True)
class TaskGraph(Kernel):
    """A kernel for any box of a space in which no dependence points backwards.

    `space` and `temporaries` take the sizes; the latter gives the shapes and dtypes of the last buffers,
    which start as zeros and are not passed. `tile` takes the bounds of a box, then the sizes. No dependence
    crosses the `parallel` dims, though the terms of a sum may. The kernel takes the buffers numbered in
    `windows` again, after the others. For the rest, see `Nest`.
    """

    tile: Callable[..., Parts]
    space: Callable[..., Sequence[range]]
    axes: tuple[tuple[int | None, ...], ...]
    leaf: tuple[int, ...]
    parallel: tuple[int, ...] = ()
    unordered: tuple[int, ...] = ()
    indivisible: tuple[int, ...] = ()
    windows: tuple[int, ...] = ()
    statements: Callable[..., Sequence[Statement]] = lambda *bounds: ()
    temporaries: Callable[..., Sequence[tuple[Sequence[int], str]]] | None = None

    def __call__(self, *arguments: Any) -> tuple[Any, ...] | None:
        """Run on buffers, then sizes, then scalars. Collective. Returns the results, if there are any."""
        pending, given = queue.current(), len(arguments) - self.values.size // 8
        values, executor = self.pack(arguments[given:]), pending.executor
        pending.flush()
        started, sizes = executor.start_timing(), arguments[given : given + len(self.sizes)]
        planned = self.plan(tuple(buffer.state.facts for buffer in arguments[:given]), sizes)
        way, buffers = planned.way, [*arguments[:given], *self._temporaries(sizes)]
        if isinstance(way, Everywhere):
            _make_whole(way, buffers)
        status = executor.run(planned.executable, buffers, [values])
        if not isinstance(way, Everywhere):
            _leave_with_owners(way, buffers)
        if trace.recordings:
            about = way, pending.world, self.source, self.line, self.buffers
            if executor.dry:
                planned.event = planned.event or replace(_describe(*about), way=way, values=[values])
                trace.emit(planned.event)
            else:
                computing = executor.job.computing
                waiting = time.perf_counter() - started - computing
                trace.emit(replace(_describe(*about), start=started, compute=computing, wait=waiting))
        if status:
            raise self.failure(status)
        return executor.outcome(planned.executable)

    def pays(self, *arguments: Any) -> bool:
        """Whether a pipeline over the buffers as they lie beats reorganizing them for a parallel region."""
        pending, given = queue.current(), len(arguments) - len(self.sizes)
        if pending.world.size == 1:
            return False
        # Asking must not cut the chain of launches short, so it is the chain that tells the layouts.
        facts = tuple(map(pending.facts, arguments[:given]))
        crossed = sum(
            each.nbytes
            for each, dims in zip(facts, self.axes, strict=False)
            if each.home
            and any(dims[axis] not in (None, *self.parallel) for axis, _ in each.home.mapping.split)
        )
        if not crossed or isinstance(run := self.plan(facts, arguments[given:]).way, Everywhere):
            return False
        size = pending.world.size
        # Each rank packs, sends and unpacks its share, and later the arrays must come back.
        moving = 2 * pending.machine.collective_time("alltoall", 2 * crossed / size * (1 - 1 / size))
        return run.seconds < run.planner.seconds / size + moving

    def _temporaries(self, sizes: Sequence[int]) -> list[Buffer]:
        return [Buffer.zeros(*each) for each in self.temporaries(*sizes)] if self.temporaries else []

    def plan(self, facts: tuple[Facts, ...], sizes: tuple[int, ...]) -> _Planned:
        """The way to run at these sizes and layouts, which is found once."""
        pending = queue.current()
        cache, policy = pending.graphs, pending.root().policy
        facts = tuple(each._replace(copies=()) if each.copies else each for each in facts)
        key = self, facts, sizes, policy
        planned: _Planned | None = cache.pop(key, None)
        if planned is None:
            sizes = tuple(map(int, sizes))
            own = [buffer.state.facts for buffer in self._temporaries(sizes)]
            nest = Nest(
                self,
                tuple(self.space(*sizes)),
                lambda *bounds: self.tile(*bounds, *sizes),
                (*facts, *own),
                len(own),
                self.axes,
                self.leaf,
                self.unordered,
                self.indivisible,
                (*range(len(self.buffers)), *self.windows),
                lambda *bounds: self.statements(*bounds, *sizes),
            )
            planned = _Planned(choose(nest, policy), pending.world)
            if len(cache) >= MAX_CACHED:
                del cache[next(iter(cache))]
        cache[key] = planned
        return planned


def _make_whole(way: Everywhere, buffers: Sequence[Buffer]) -> None:
    for slot in way.slots:
        buffers[slot].fetch(boxes.whole(buffers[slot].shape))
        if slot in way.written:
            buffers[slot].replicated = True


def _leave_with_owners(way: Scheduled | Dealt, buffers: Sequence[Buffer]) -> None:
    for slot, layout in way.planner.layouts.items():
        buffer = buffers[slot]
        # Copies and ghosts of what was only read may have been freed, so they lapse as well.
        buffer.assume(intern(buffer.state.facts._replace(layout=layout, replicated=False, copies=())))
        if slot in way.written:
            buffer.touch()
        else:
            buffer.renew()


def is_brief(launches: int, work_per_step: float, *buffers: Buffer, planned: int = 0) -> bool:
    """Whether steps whose `launches` change size each time take longer to start than sharing them saves.

    So many of them must be `planned` each time on several ranks.
    """
    pending = queue.current()
    size, nbytes = pending.world.size, sum(buffer.state.facts.nbytes for buffer in set(buffers))
    if pending.world.force_parallel or (size > 1 and nbytes > MAX_GATHERED):
        return False
    # A step is too short to use its data again, but it goes over them only about once.
    saved = pending.machine.compute_time(work_per_step, min(4 * work_per_step, 2 * nbytes)) * (
        1 - 1 / pending.root().policy.workers
    )
    if size == 1:
        return saved <= launches * MOVING_SECONDS
    planned = planned if nbytes <= moving.MAX_ARRAY_BYTES else launches
    return saved <= launches * MOVING_SECONDS + pending.machine.exchange_time(2, 0) + planned * STEP_SECONDS
