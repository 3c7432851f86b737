"""A compiled nest that runs as tile tasks: what generated code calls."""

from __future__ import annotations

import ctypes
import struct
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, lru_cache
from typing import Any

from hpfpy_runtime.data import trace
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe.nest import Nest, Parts
from hpfpy_runtime.execute import graph_events as events
from hpfpy_runtime.execute import queue
from hpfpy_runtime.execute.results import Results
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.place.policy import MAX_GATHERED
from hpfpy_runtime.plan.tasks.runs import Everywhere, Scheduled, choose

MAX_CACHED = 16
STEP_SECONDS = 500e-6
"""What the engine takes to plan a launch with sizes that it has not seen."""

_describe = lru_cache(maxsize=MAX_CACHED)(events.describe)
_KERNEL = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)


class TaskGraph:
    """A kernel (see `driver.h`) for any box of a space in which no dependence points backwards.

    `space` and `temporaries` take the sizes; the latter gives the shapes and dtypes of zeroed buffers that
    follow the caller's. `tile` takes the bounds of a box, then the sizes. No dependence crosses the
    `parallel` dims. For `axes` and `leaf` see `Nest`, and for the rest `Region`.
    """

    def __init__(
        self,
        kernel: Any,
        *,
        tile: Callable[..., Parts],
        space: Callable[..., Sequence[range]],
        axes: tuple[tuple[int | None, ...], ...],
        leaf: tuple[int, ...],
        buffers: Sequence[str],
        sizes: Sequence[str],
        parallel: Sequence[int] = (),
        temporaries: Callable[..., Sequence[tuple[Sequence[int], str]]] = lambda *sizes: (),
        scalars: str = "",
        results: Sequence[tuple[str, Any]] = (),
        errors: Sequence[tuple[type[BaseException], str]] = (),
        source: str = "",
        line: int = 0,
    ) -> None:
        self.kernel, self.tile, self.space, self.temporaries = kernel, tile, space, temporaries
        self.axes, self.leaf, self.parallel = axes, leaf, parallel
        self.buffers, self.sizes, self.scalars = tuple(buffers), sizes, scalars
        self.results, self.errors = results, errors
        self.source, self.line = source, line
        self.values = struct.Struct("q" * len(sizes) + scalars)

    def __call__(self, *arguments: Any) -> tuple[Any, ...] | None:
        """Run on buffers, then sizes, then scalars. Collective. Returns the results, if there are any."""
        world, given = worlds.current(), len(arguments) - len(self.sizes) - len(self.scalars)
        try:
            values = self.values.pack(*arguments[given:])
        except struct.error as error:
            raise OverflowError("Python int too large for the 64 bits of compiled code") from error
        queue.flush()
        started, sizes = time.perf_counter(), arguments[given : given + len(self.sizes)]
        run = self._run(tuple(buffer.state.facts for buffer in arguments[:given]), sizes)
        buffers = [*arguments[:given], *(Buffer.zeros(*each) for each in self.temporaries(*sizes))]
        results = world.caches.get(self) or world.caches.setdefault(self, Results(self.results, world.size))
        results.reset()
        status, computing = run.run(world, buffers, lambda: self._bound(buffers, values, results))
        if world.comm is None:
            outcome = results.stand_ins()
        elif isinstance(run, Scheduled) and (self.results or self.errors):
            status, outcome = results.combine(world.comm, status)
        else:
            outcome = results.local()
        if trace.recordings:
            event = _describe(run, world, self.source, self.line, self.buffers)
            waiting = time.perf_counter() - started - computing
            trace.emit(
                replace(event, start=started, compute=computing, wait=waiting) if world.comm else event
            )
        if status:
            kind, message = self.errors[status - 1]
            raise kind(message)
        return outcome or None

    def pays(self, *arguments: Any) -> bool:
        """Whether a pipeline over the buffers as they lie beats reorganizing them for a parallel region."""
        pending, given = queue.current(), len(arguments) - len(self.sizes)
        if pending.world.size == 1:
            return False
        # Asking must not cut the chain of launches short, so it is the chain that tells the layouts.
        facts = tuple(
            pending.chain.facts[pending.slots[buffer]]
            if pending.chain and buffer in pending.slots
            else buffer.state.facts
            for buffer in arguments[:given]
        )
        crossed = sum(
            each.nbytes
            for each, dims in zip(facts, self.axes, strict=False)
            if each.home
            and any(dims[axis] not in (None, *self.parallel) for axis, _ in each.home.mapping.split)
        )
        if not crossed or not isinstance(run := self._run(facts, arguments[given:]), Scheduled):
            return False
        size = pending.world.size
        # Each rank packs, sends and unpacks its share, and later the arrays must come back.
        moving = 2 * pending.machine.collective_time("alltoall", 2 * crossed / size * (1 - 1 / size))
        return run.plan.seconds < run.planner.seconds / size + moving

    def _run(self, facts: tuple[Facts, ...], sizes: tuple[int, ...]) -> Everywhere | Scheduled:
        """The way to run at these sizes and layouts, which is found once."""
        world = worlds.current()
        cache = world.caches.setdefault(TaskGraph, OrderedDict())
        facts = tuple(each._replace(copies=()) if each.copies else each for each in facts)
        key = self, facts, sizes, world.force_parallel
        if key not in cache:
            sizes = tuple(map(int, sizes))
            own = [Buffer.zeros(*each).state.facts for each in self.temporaries(*sizes)]
            nest = Nest(
                tuple(self.space(*sizes)),
                lambda *bounds: self.tile(*bounds, *sizes),
                (*facts, *own),
                len(own),
                self.axes,
                self.leaf,
            )
            cache[key] = choose(nest, world)
            if len(cache) > MAX_CACHED:
                cache.popitem(last=False)
        cache.move_to_end(key)
        run: Everywhere | Scheduled = cache[key]
        return run

    @cached_property
    def _function(self) -> Callable[[bytes, bytes, int], int]:
        return _KERNEL(ctypes.cast(self.kernel, ctypes.c_void_p).value or 0)

    def _bound(self, buffers: Sequence[Buffer], values: bytes, results: Results) -> Callable[[bytes], int]:
        """The kernel as a function of the box, for buffers whose storage will not move."""
        words = [
            buffer.storage.words if buffer.storage else bytes(8 * (buffer.ndim + 1 if buffer.ndim > 1 else 1))
            for buffer in buffers
        ]
        function, arguments, address = self._function, b"".join([*words, values]), results.address
        return lambda box: function(box, arguments, address)

    def __repr__(self) -> str:
        return f"<TaskGraph at {self.source}:{self.line}>"


def is_brief(launches: int, work_per_step: float, *buffers: Buffer) -> bool:
    """Whether steps whose `launches` change size each time take longer to plan than sharing them saves."""
    pending = queue.current()
    size, nbytes = pending.world.size, sum(buffer.state.facts.nbytes for buffer in set(buffers))
    if pending.world.force_parallel or (size > 1 and nbytes > MAX_GATHERED):
        return False
    # A step is too short to use its data again, but it goes over them only about once.
    saved = pending.machine.compute_time(work_per_step, min(4 * work_per_step, 2 * nbytes)) * (1 - 1 / size)
    return saved <= launches * STEP_SECONDS
