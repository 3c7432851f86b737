"""Running the plan of a chain on buffers, and what that does to them."""

from __future__ import annotations

import time
from collections.abc import Sequence
from typing import Any

from hpfpy_runtime.data import trace
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.execute.executor import Executable, Executor
from hpfpy_runtime.execute.ghosts import Ghosts
from hpfpy_runtime.execute.recording import Report
from hpfpy_runtime.plan.chain import Chain
from hpfpy_runtime.plan.chains import ChainPlan
from hpfpy_runtime.program import verify
from hpfpy_runtime.program.operations import Run


class ChainRunner:
    """One rank's plan for a chain. It holds no arrays."""

    def __init__(self, chain: Chain, executor: Executor) -> None:
        self.executor, self.plan = executor, ChainPlan(chain)
        world, plan = executor.world, self.plan
        programs, self.tiling = plan.of(world.rank, calls=not executor.dry)
        if verify.is_due(world):
            with verify.fatal(world):
                others = [plan.of(rank).programs for rank in range(1, world.size)]
                verify.check([programs, *others], plan.initial, plan.steps)
        self.executables = list(map(Executable, programs))
        self.ghosts = Ghosts(plan, executor) if plan.last.scheduled else None
        operations = [operation for program in programs for operation in program.operations]
        self.nbytes = sum([2 * op.calls.nbytes if isinstance(op, Run) else 256 for op in operations])
        self.report: Report | None = None

    def run(self, buffers: Sequence[Buffer], values: Sequence[bytes]) -> tuple[Any, ...] | None:
        """Run on the buffers of the chain's slots, with each launch's packed values. Collective."""
        executor, plan = self.executor, self.plan
        started = executor.start_timing() if trace.recordings else 0.0
        if plan.transfers.vacated:
            executor.unrepeatable()
            buffers = [*buffers, *(buffers[slot].vacate() for slot in plan.transfers.vacated)]
        if self.ghosts is None:
            (main,) = self.executables
            status = executor.run(main, buffers, values)
        else:
            opening, main, closing = self.executables
            executor.run(opening, buffers, values)
            schedule = self.ghosts.fetch(buffers, values)
            status = executor.run(main, schedule.operands(buffers), values)
            self.ghosts.deliver(schedule, buffers, values)
            if closing.program.operations:
                executor.run(closing, buffers, values)
        executor.world.counts.reorganizations += plan.reorganizations
        for buffer, state in zip(buffers, plan.states, strict=False):
            if buffer.state is not state:
                buffer.assume(state)
        for slot in plan.renewed:
            buffers[slot].renew()
        if trace.recordings:
            self.report = self.report or Report(plan, self.tiling, executor.world, values)
            self.report.emit(
                started, executor.job.computing, executor.job.computed_until, time.perf_counter()
            )
        if status:
            raise plan.last.region.failure(status)
        return executor.outcome(main)
