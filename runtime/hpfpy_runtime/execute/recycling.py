"""Using a watched loop's dead arrays for its new ones, so that its rounds come to repeat exactly."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import DTypeLike

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Block, Box
from hpfpy_runtime.data.buffer import Buffer, initial_state
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe import references
from hpfpy_runtime.describe.kernel import Kernel, RegionKernel
from hpfpy_runtime.execute.executor import Executable, Executor
from hpfpy_runtime.plan import table
from hpfpy_runtime.plan.builder import Builder
from hpfpy_runtime.program.operations import Fill

MAX_BYTES, MAX_BUFFERS = 64 << 20, 128
"""A loop that makes more than this on a rank is not worth keeping dead arrays for."""


class Recycler:
    """Such a loop hands its arrays to nothing but kernels, so those in no variable or launch are dead.

    `kernel` is any whose library has the executor. The `dirty` buffers stand for zeros, and are cleared
    just before their first launch, but for what that overwrites.
    """

    def __init__(self, executor: Executor, kernel: Kernel) -> None:
        self._executor, self._kernel = executor, kernel
        self._made: list[Buffer] = []
        self._nbytes = 0
        self.free: list[Buffer] = []
        self.dirty: list[Buffer] = []

    @property
    def overwhelmed(self) -> bool:
        return len(self._made) > MAX_BUFFERS or self._nbytes > MAX_BYTES * self._executor.world.size

    def collect(self, variables: Iterable[object], queued: Container[Buffer]) -> None:
        self.finish()
        if self._made:
            named = set(map(id, variables))
            self.free = [buffer for buffer in self._made if id(buffer) not in named and buffer not in queued]

    def take(self, shape: Sequence[int], dtype: DTypeLike, zeroed: bool) -> Buffer:
        """A buffer that behaves as a new one would."""
        state = initial_state(tuple(shape), np.dtype(dtype), zeroed)
        for buffer in self.free:
            if (buffer.shape, buffer.dtype, buffer.zeroed) == (state.facts.shape, state.facts.dtype, zeroed):
                self.free.remove(buffer)
                buffer.state, buffer.folded, buffer.switches = state, None, 0
                buffer.renew()
                if zeroed:
                    self.dirty.append(buffer)
                return buffer
        buffer = Buffer.zeros(shape, dtype) if zeroed else Buffer(shape, dtype)
        self._nbytes += state.facts.nbytes
        if not self.overwhelmed:
            self._made.append(buffer)
        return buffer

    def prepare(self, region: RegionKernel, buffers: Sequence[Buffer], sizes: bytes | None) -> None:
        """Get ready for a launch. Its `sizes` are None if they keep changing."""
        for buffer in [buffer for buffer in self.dirty if buffer in buffers]:
            self.dirty.remove(buffer)
            slots, facts = tuple(map(buffers.index, buffers)), tuple(each.state.facts for each in buffers)
            filled = () if sizes is None else _overwritten(region, sizes, slots, facts, buffers.index(buffer))
            self._clear(buffer, filled)

    def finish(self) -> None:
        while self.dirty:
            self._executor.unrepeatable()
            self._clear(self.dirty.pop(), ())

    def _clear(self, buffer: Buffer, filled: tuple[Block, ...]) -> None:
        if buffer.storage is None or not buffer.state.facts.volume:
            return
        used = tuple(map(boxes.hull, zip(buffer.storage.used)))
        program = _clearing(self._executor, self._kernel, buffer.state.facts, used, filled)
        self._executor.run(program, [buffer], [bytes(self._kernel.values.size)])


@lru_cache(maxsize=256)
def _clearing(
    executor: Executor, kernel: Kernel, facts: Facts, used: tuple[Block, ...], filled: tuple[Block, ...]
) -> Executable:
    left: list[Box] = list(used)
    for block in filled:
        left = boxes.subtract(left, block)
    builder = Builder(executor.world.rank, executor.world.size, [facts], [kernel])
    builder.add(*(table.sweep(Fill(0), (0,), box) for box in left))
    return Executable(builder.program())


@lru_cache(maxsize=64)
def _overwritten(
    region: RegionKernel, sizes: bytes, slots: tuple[int, ...], facts: tuple[Facts, ...], slot: int
) -> tuple[Block, ...]:
    """The blocks of the buffer in a slot that a launch certainly writes, if it reads none of that buffer."""
    space, _, accesses = region.footprint_at(memoryview(sizes).cast("q"))
    found = references.normalize(accesses, tuple(space), slots, dict(enumerate(facts))) if all(space) else []
    own = [reference for reference in found if reference.slot == slot]
    if not all(reference.writes and not reference.op for reference in own):
        return ()
    everything = [(axis,) for axis in space]
    return tuple(boxes.hull([box]) for write in own if write.certain for box in write.image(everything))
