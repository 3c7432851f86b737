"""The queue of launches of one world, and the entry points that generated code calls."""

from __future__ import annotations

import math
import struct
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from hpfpy_runtime.data import boxes, memory
from hpfpy_runtime.data.buffer import Buffer, initial_state, settle_all, stamp
from hpfpy_runtime.data.state import Facts, State, intern
from hpfpy_runtime.describe.kernel import RegionKernel
from hpfpy_runtime.execute import ghosts
from hpfpy_runtime.execute.chains import ChainRunner
from hpfpy_runtime.execute.executor import Executor
from hpfpy_runtime.execute.log import Answered, Event, Queued
from hpfpy_runtime.execute.moving import Movers
from hpfpy_runtime.execute.recycling import Recycler
from hpfpy_runtime.execute.results import Results
from hpfpy_runtime.job import threads
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.machine import cost
from hpfpy_runtime.place.decision import Choice
from hpfpy_runtime.place.policy import Policy
from hpfpy_runtime.place.step import Cuts
from hpfpy_runtime.plan.chain import Chain

MAX_WEIGHT = 8192
"""Cached chains weigh 1 each, and their plans 1 for every 4 KiB. Past this, the cache starts afresh."""

MAX_SPARE = 16
KEPT_SCRATCH_BYTES, WATCHED_SCRATCH_BYTES = 4 << 20, 16 << 20
"""Released scratch keeps up to this much storage per rank, or in a watched loop. More goes to the pool."""


class Answer(NamedTuple):
    """It has `values` only from the second launch at one stamp on. A tape may have run the first."""

    stamp: object
    values: bytes | None
    results: tuple[Any, ...]


class Queue:
    """The launches that have not run yet: their `chain`, buffers by `slots`, and packed `values`.

    For the length of a call, `answers` has the last results of each region that writes nothing, and `cuts`
    the balanced split of each region whose work is uneven, both after what they were found from.
    `fetches` counts the single elements asked of each version of a buffer. Regions whose sizes keep
    changing are left to `movers`. There is a `recycler` while a loop is watched.
    `choices` has how the decomposition splits the region at each site.
    """

    def __init__(self, world: worlds.World) -> None:
        self.world = world
        self.machine = cost.current(world.size)
        self.cache = int(self.machine.caches[:2][-1])
        self.executor = Executor(world)
        self.threads = 1 if self.executor.dry else threads.count()
        self.disabled: frozenset[str] = frozenset()
        self.roots: dict[tuple[bool, frozenset[str], int, int], Chain] = {}
        self.runners: dict[Chain, ChainRunner] = {}
        self.graphs: dict[object, Any] = {}
        self.weight = 0
        self.chain: Chain | None = None
        self.slots: dict[Buffer, int] = {}
        self.values: list[bytes] = []
        self.spare: list[Buffer] = []
        self.answers: dict[RegionKernel, Answer] = {}
        self.cuts: dict[RegionKernel, tuple[object, Cuts]] = {}
        self.choices: dict[object, Choice] = {}
        self.fetches: dict[int, int] = {}
        self.movers = Movers(self.executor, self.cache, self.root, self._state)
        self.recycler: Recycler | None = None

    def root(self) -> Chain:
        """The empty chain, which carries the policy now in force."""
        key = self.world.force_parallel, self.disabled, self.threads, self.cache
        if key not in self.roots:
            self.roots[key] = Chain(Policy(self.world.size, self.machine, self.cache, *key[:3]))
        return self.roots[key]

    def facts(self, buffer: Buffer) -> Facts:
        """What will be known of a buffer once the queue has run."""
        return (
            self.chain.facts[self.slots[buffer]]
            if self.chain and buffer in self.slots
            else buffer.state.facts
        )

    def launch(
        self, region: RegionKernel, buffers: Sequence[Buffer], values: bytes
    ) -> tuple[Any, ...] | None:
        """`values` are the packed sizes and scalars."""
        log, sizes = self.executor.log, values[: 8 * len(region.sizes)]
        may_move = region.measure and not self.executor.dry
        if may_move and (mover := self.movers.find(region, buffers, sizes)):
            if log is not None:
                log.append(Event(region, b""))
            self.flush()
            if self.recycler is not None:
                self.recycler.prepare(region, buffers, None)
            if log is not None:
                log.append(Queued(0, len(values)))
            return mover.run(buffers, values)
        if region in self.answers and self.answers[region].stamp == self.stamp(buffers):
            answer = self.answers[region]
            if answer.values == values:
                if log is not None:
                    log += Event(region, values), Answered(Results(region.results).packed(answer.results))
                return answer.results
            self.executor.unrepeatable()  # Its results are kept, which a tape would not do.
        if log is not None:
            log.append(Event(region, values[: region.planned_bytes] if self.world.size > 1 else sizes))
        if self.recycler is not None:
            self.recycler.prepare(region, buffers, sizes)
        return self._enqueue(region, buffers, values, sizes)

    def _state(self, buffer: Buffer) -> State:
        return buffer.state if buffer not in self.slots else intern(self.facts(buffer))

    def _enqueue(
        self, region: RegionKernel, buffers: Sequence[Buffer], values: bytes, sizes: bytes
    ) -> tuple[Any, ...] | None:
        chain, slots = self.chain or self.root(), self.slots
        cuts = self.cuts[region][1] if region in self.cuts else None
        key: list[Any] = [region, sizes, (cuts, self.choices.get(region.site))]
        for buffer in buffers:
            slot = slots.get(buffer)
            if slot is None:
                slots[buffer] = len(slots)
                key.append(buffer.state)
            else:
                key.append(slot)
        edge = tuple(key)
        try:
            longer = chain.next[edge]
        except KeyError:
            longer = self._extend(chain, edge, buffers)
        if longer is None:
            self.flush()
            return self._enqueue(region, buffers, values, sizes)
        if self.executor.log is not None:
            self.executor.log.append(Queued(sum(map(len, self.values)), len(values)))
        self.chain = longer
        self.values.append(values)
        if not longer.closed:
            return None
        results = self.flush()
        if results and not longer.last_writes:
            earlier, now = self.answers.get(region), stamp(buffers)
            self.answers[region] = Answer(now, values if earlier and earlier.stamp == now else None, results)
        return results

    def will_write(self, buffer: Buffer) -> bool:
        return self.chain is not None and self.slots.get(buffer) in self.chain.lags

    def stamp(self, buffers: Sequence[Buffer]) -> object:
        """Equal to an earlier stamp only if the buffers have not been written since, nor wait to be."""
        return object() if any(map(self.will_write, buffers)) else stamp(buffers)

    def _extend(self, chain: Chain, edge: tuple[Any, ...], buffers: Sequence[Buffer]) -> Chain | None:
        new = [entry for entry in edge[3:] if not isinstance(entry, int)]
        try:
            slots = tuple([self.slots[buffer] for buffer in buffers])
            sizes = tuple(memoryview(edge[1]).cast("q"))
            longer = chain.launch(edge[0], sizes, slots, new, *edge[2])
        except BaseException:
            self.slots = dict(list(self.slots.items())[: len(chain.facts)])
            raise
        chain.next[edge] = longer
        self.weight += 1
        return longer

    def flush(self) -> tuple[Any, ...] | None:
        """Run the queue, and return the results of its last launch. Collective."""
        chain, values = self.chain, self.values
        if chain is None:
            return None
        buffers = list(self.slots)[: len(chain.facts)]
        self.drop()
        runner = self.runners.get(chain)
        if runner is None:
            runner = self.runners[chain] = ChainRunner(chain, self.executor)
            self.weight += min(runner.nbytes >> 12, MAX_WEIGHT // 3)  # A huge plan is the dearest to remake.
            if self.weight > MAX_WEIGHT:
                self.close()
        results = runner.run(buffers, values)
        for slot in runner.plan.released:
            self._shed(buffers[slot])
        return results

    def allocating(self, shape: Sequence[int]) -> Recycler | None:
        """Note an allocation, and return what should make it if a loop is being watched."""
        if self.executor.log is not None:
            self.executor.log.append(Event(None, struct.pack(f"{len(shape)}q", *shape)))
        return self.recycler

    def drop(self) -> None:
        self.chain, self.slots, self.values = None, {}, []

    def release(self, buffer: Buffer) -> None:
        slot = self.slots.get(buffer)
        if slot is None or self.chain is None:
            buffer.state = initial_state(buffer.shape, buffer.dtype, False, True)
            self._shed(buffer)
        else:
            if slot not in self.chain.next:
                self.chain.next[slot] = self.chain.release(slot)
                self.weight += 1
            self.chain = self.chain.next[slot]
        if buffer not in self.spare:
            self.spare.append(buffer)
            del self.spare[:-MAX_SPARE]

    def _shed(self, buffer: Buffer) -> None:
        buffer.folded = None
        limit = KEPT_SCRATCH_BYTES if self.recycler is None else WATCHED_SCRATCH_BYTES
        if buffer.storage is not None and buffer.state.facts.nbytes > limit * self.world.size:
            buffer.storage = None
            self.executor.unrepeatable()

    def close(self) -> None:
        """Forget all plans. They are functions of what ranks share, so each rank may do this at any time."""
        chains = list(self.roots.values())
        while chains:  # One by one, since a long chain would be freed by deep recursion.
            chain = chains.pop()
            chains += filter(None, chain.next.values())
            chain.next = {}
        self.runners.clear()
        self.weight = 0


def current() -> Queue:
    """The queue of the world in use. A single rank has one for each Python thread, so calls may overlap."""
    try:
        return worlds.current().caches[threading.get_ident()]  # type: ignore[no-any-return]
    except KeyError:
        world = worlds.current()
        if world.size > 1 and Queue not in world.caches:
            world.caches[Queue] = Queue(world)
        queue: Queue = world.caches.get(Queue) or Queue(world)
        world.caches[threading.get_ident()] = queue
        return queue


def flush() -> None:
    """Run the queued launches. Collective."""
    current().flush()


def interrupt() -> None:
    """Make all buffers current for work that Python does on them, and that no tape can repeat. Collective."""
    queue = current()
    queue.flush()
    queue.executor.unrepeatable()
    if queue.recycler is not None:
        queue.recycler.finish()


def is_queued(buffer: Buffer | None = None) -> bool:
    """Whether any launch, or one that touches `buffer`, has yet to run."""
    queue = current()
    return queue.chain is not None and (buffer is None or buffer in queue.slots)


def is_light() -> bool:
    """Whether what is queued fits in a core's cache, and so gains nothing by waiting for more."""
    queue = current()
    return not queue.world.force_parallel and (queue.chain is None or queue.chain.nbytes <= queue.cache)


def empty(shape: Sequence[int], dtype: DTypeLike) -> Buffer:
    recycler = current().allocating(shape)
    return recycler.take(shape, dtype, zeroed=False) if recycler else Buffer(shape, dtype)


def cleared(shape: Sequence[int], dtype: DTypeLike) -> Buffer:
    recycler = current().allocating(shape)
    return recycler.take(shape, dtype, zeroed=True) if recycler else Buffer.zeros(shape, dtype)


def returned(buffer: Buffer) -> None:
    """Note that Python is to get a new array."""
    buffer.is_result = current().world.size == 1


def scratch(shape: Sequence[int], dtype: DTypeLike) -> Buffer:
    """An undefined temporary that never escapes: a released one if possible, so that loops repeat exactly."""
    state = initial_state(tuple(shape), np.dtype(dtype), False, True)
    queue = current()
    queue.allocating(shape)
    facts, spare = state.facts, queue.spare
    for buffer in reversed(spare):
        if buffer.shape == facts.shape and buffer.dtype == facts.dtype:
            spare.remove(buffer)
            return buffer
    queue.executor.unrepeatable()
    buffer = Buffer(facts.shape, facts.dtype)
    buffer.state = state
    return buffer


class Room:
    """Scratch of one shape for a temporary whose own changes from round to round, so that plans repeat."""

    def __init__(self) -> None:
        self._shape: Sequence[int] | None = None
        self._most = 0

    def scratch(self, shape: Sequence[int], dtype: DTypeLike) -> Buffer:
        """At least as long as `shape` along each axis."""
        pairs = zip(shape, self._shape or shape, strict=True)
        grown = [had if wanted <= had else max(wanted, 2 * had) for wanted, had in pairs]
        # Where one axis grows as another shrinks, room for all the shapes is the square of what any needs.
        self._most = max(self._most, math.prod(shape))
        self._shape = grown if math.prod(grown) <= self._most << len(shape) else shape
        return scratch(self._shape, dtype)


def release(*buffers: Buffer) -> None:
    """Declare that the values of scratch buffers are dead."""
    queue = current()
    for buffer in buffers:
        if buffer.state.facts.scratch and not buffer.state.facts.serial:
            queue.release(buffer)


def item(buffer: Buffer, *indices: int) -> Any:
    """One element, on every rank. The indices must be in range. Collective."""
    queue = current()
    if queue.will_write(buffer):
        queue.flush()
    facts, held = buffer.state.facts, buffer.storage
    if facts.replicated and held is not None and held.complete and not queue.executor.dry:
        return held.array[indices]
    box = tuple(range(i % n, i % n + 1) for i, n in zip(indices, facts.shape, strict=True))
    if len(queue.fetches) >= MAX_WEIGHT:
        queue.fetches.clear()
    count = queue.fetches[buffer.version] = queue.fetches.get(buffer.version, 0) + 1
    policy = queue.root().policy
    if facts.home is not None and not queue.executor.dry and policy.gathers(facts.nbytes, count):
        queue.flush()
        return buffer.replicate()[indices]
    buffer.fetch(boxes.whole(facts.shape) if policy.is_tiny(facts.nbytes) else box)
    return buffer.dtype.type(1) if queue.executor.dry else buffer.view(box).flat[0]


def end_call(failed: bool = False) -> None:
    """Run the queue, or drop it after an exception, and forget what holds only during a call. Collective."""
    queue = current()
    try:
        if not failed:
            queue.flush()
    finally:
        queue.drop()
        queue.spare.clear()
        queue.answers.clear()
        queue.cuts.clear()
        queue.choices.clear()
        queue.fetches.clear()
        queue.movers.end_call()
        ghosts.forget(queue.world)
        settle_all()
        memory.trim()


class options:
    """Switch optimizations off inside a `with` block. The engine's are "merge", "overlap", "time-tile"."""

    def __init__(self, disable: frozenset[str] = frozenset()) -> None:
        self._disabled = frozenset(disable)

    def __enter__(self) -> None:
        self._disabled |= current().disabled
        self._swap(failed=False)

    def __exit__(self, kind: type[BaseException] | None, *exception: object) -> None:
        self._swap(failed=kind is not None)

    def _swap(self, failed: bool) -> None:
        queue = current()
        if queue.disabled != self._disabled:
            queue.disabled, self._disabled = self._disabled, queue.disabled
            # A chain keeps the policy that it began under, so after an exception it can wait for its fate.
            if not failed:
                queue.flush()
