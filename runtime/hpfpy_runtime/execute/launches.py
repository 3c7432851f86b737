"""What generated code calls to launch regions, and to ask how it should."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.describe.irregular import even_cuts
from hpfpy_runtime.describe.kernel import RegionKernel
from hpfpy_runtime.execute import folded, queue

SPREAD_BYTES = 1 << 20
"""A running sum over more shared data than this takes two parallel passes."""

SWEEP_EXCHANGES = 4


class Region(RegionKernel):
    """A loop nest, ready to be launched on distributed buffers."""

    def __call__(self, *arguments: Any) -> tuple[Any, ...] | None:
        """Launch on buffers, then sizes, then scalars. Collective. Returns the results, if there are any."""
        buffers, values = arguments[: self.first_size], self.pack(arguments[self.first_size :])
        for buffer in buffers:
            if buffer.state.is_fine:
                return folded.launch(queue.current(), self, buffers, values)
        return queue.current().launch(self, buffers, values)

    def needs_weights(self, buffers: Sequence[Buffer], values: tuple[Any, ...]) -> bool:
        """Whether ranks share the region, and what its inner trip counts come from may have changed."""
        pending = queue.current()
        if pending.world.size == 1 or pending.executor.dry:
            return False
        if self in pending.cuts and pending.cuts[self][0] == (pending.stamp(buffers), values):
            return False
        queue.interrupt()
        pending.cuts[self] = (pending.stamp(buffers), values), None
        return True

    def balance(self, weights: Buffer, width: int) -> None:
        """Split by work, given the inner iterations in each chunk of `width` positions. Collective."""
        pending = queue.current()
        pending.flush()
        pending.cuts[self] = pending.cuts[self][0], even_cuts(weights.replicate(), width, pending.world.size)


def workers() -> int:
    """Among how many a loop is shared: the ranks, or the threads of a single one."""
    return queue.current().root().policy.workers


def is_small(work_per_step: float | None, *buffers: Buffer, sweeps: int = 0) -> bool:
    """Whether a whole loop should run as one serial call, rather than step by step through the queue.

    Each of a step's `sweeps` must be pipelined or reorganized, which takes several exchanges.
    """
    policy = queue.current().root().policy
    nbytes = sum([buffer.state.facts.nbytes for buffer in set(buffers)])
    small = policy.is_small(work_per_step, 0, 1 + SWEEP_EXCHANGES * sweeps)
    return small and not policy.exceeds_cache(nbytes)


def is_spread(*buffers: Buffer) -> bool:
    """Whether a second pass over the buffers costs less than gathering them, or leaving threads idle."""
    pending = queue.current()
    policy = pending.root().policy
    if policy.workers == 1 or policy.force_parallel:
        return policy.workers > 1
    shared = [facts for facts in map(pending.facts, buffers) if facts.home is not None or policy.size == 1]
    return sum([facts.nbytes for facts in shared]) > SPREAD_BYTES
