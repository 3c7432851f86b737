"""Timing real kernels on made-up values, where the processor of a prediction is the one at hand."""

import math
import statistics
import time
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes, memory
from hpfpy_runtime.data.boxes import Block, Box
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.execute.executor import Executable, Executor
from hpfpy_runtime.execute.stepping import Stepper
from hpfpy_runtime.job import world
from hpfpy_runtime.library.team import serial_blas
from hpfpy_runtime.machine import hardware
from hpfpy_runtime.machine.cost import Machine
from hpfpy_runtime.place.step import Step
from hpfpy_runtime.plan import table
from hpfpy_runtime.plan.chains import ChainPlan
from hpfpy_runtime.program.operations import Callee, Program, Run

MAX_BYTES, MAX_SECONDS = 512 << 20, 2.0
"""The most that a sample may hold, and take by the model."""

MIN_RUNS, MAX_RUNS, ENOUGH_SECONDS = 3, 15, 0.05

BRIEF_SECONDS, BRIEF_ROUNDS = 200e-6, 8
"""A program as short as this is run several times in a row, as in a loop, since starting cold would count."""


class Sample(NamedTuple):
    """A program that does a `share` of a rank's work, on `nbytes`. It is `tiled` as the work is."""

    program: Program
    share: float
    nbytes: int
    tiled: bool


def is_at_hand(machine: Machine) -> bool:
    """Whether the profile names this processor, as one that was calibrated here does."""
    return {group.processor.name for group in machine.groups} == {hardware.cpu_name()}


def can_time(step: Step) -> bool:
    """Not if the data decide the work or the elements, nor a library's call, which needs its arguments."""
    is_library = step.region.interpreted and not step.region.is_product
    return step.work is not None and not (is_library or step.scheduled or step.region.inspector)


def whole(plan: ChainPlan, rank: int, nbytes: int) -> Sample:
    (program,) = plan.of(rank).programs
    return Sample(program, 1.0, nbytes, True)


def cut(plan: ChainPlan, rank: int, share: float, most_bytes: int) -> Sample | None:
    """Each launch on a box of at most a `share` of the rank's positions, if those fit in `most_bytes`."""
    covers = plan.demands.of(rank).covers
    work = [(k, step, covers[k]) for k, step in enumerate(plan.steps)]
    positions = sum(math.prod(sum(map(len, axis)) for axis in cover) for *_, cover in work if cover)
    while positions:
        builder, done = plan.builder(rank), 0
        room: dict[int, list[Box]] = {}
        for launch, step, cover in work:
            if cover is not None:
                box = _shrunk(tuple(boxes.bounds(axis[0]) for axis in cover), share, step.region.is_product)
                part, done = [(axis,) for axis in box], done + boxes.volume(box)
                for reference in step.references:
                    room.setdefault(reference.slot, []).extend(reference.image(part))
                callee = Callee(step.region, step.slots, len(box), launch)
                builder.add(table.in_order([callee], [table.Call(0, part)]))
        hulls = {slot: boxes.hull(found) for slot, found in room.items() if found}
        nbytes = sum(boxes.volume(box) * plan.initial[slot].dtype.itemsize for slot, box in hulls.items())
        if nbytes <= most_bytes:
            for slot, box in hulls.items():
                builder.reserve(slot, [box], padded=True)
            return Sample(builder.program(), done / positions, nbytes, False)
        if share * positions < 1:
            break
        share *= min(most_bytes / nbytes, 0.5)
    return None


def _shrunk(box: Block, share: float, evenly: bool) -> Block:
    """Halve the longest side, but keep rows long unless all dims have data to use again."""
    sides, wanted = list(map(len, box)), max(share * boxes.volume(box), 1)
    weights = [1.0] * (len(box) - 1) + [1.0 if evenly else 1 / 64]
    while math.prod(sides) > wanted:
        dim = max((d for d, side in enumerate(sides) if side > 1), key=lambda d: sides[d] * weights[d])
        sides[dim] = -(-sides[dim] // 2)
    return tuple(axis[:side] for axis, side in zip(box, sides, strict=True))


def seconds(program: Program, values: Sequence[bytes], new: Sequence[int] = ()) -> float | None:
    """The time of a program's `Run`s alone; None if they fail. The arrays in `new` get fresh memory."""
    runs = tuple(operation for operation in program.operations if isinstance(operation, Run))
    executable, times = Executable(program._replace(operations=runs, stagings=())), list[float]()
    with world.alone() as alone, serial_blas(), np.errstate(all="ignore"):
        executor, buffers = Executor(alone), [Buffer(*operand) for operand in program.operands]
        while len(times) < (MIN_RUNS if sum(times[1:]) > ENOUGH_SECONDS else MAX_RUNS):
            for slot in new:
                buffers[slot].storage = None
            memory.trim()
            for slot, wanted, padded in program.room:
                if slot not in new:
                    _fill(buffers[slot], wanted, padded)
            rounds = BRIEF_ROUNDS if times and times[-1] < BRIEF_SECONDS and not new else 1
            started = time.perf_counter()
            for _ in range(rounds):
                if not executable.is_compiled:  # A product's C kernel is only for whole arrays.
                    Stepper(executable.program, alone, buffers, values).run()
                elif executor.run(executable, buffers, values):
                    return None
            times.append((time.perf_counter() - started) / rounds)
    return statistics.median(times[1:])


def _fill(buffer: Buffer, wanted: list[Box], padded: bool) -> None:
    """With ordinary numbers, which neither cancel nor overflow at once."""
    storage = buffer.reserve(wanted, padded)
    for box in wanted:
        part = storage.view(boxes.hull([box]))
        is_real = buffer.dtype.kind in "fc"
        part[...] = np.random.default_rng(0).uniform(0.25, 0.75, part.shape[-1:]) if is_real else 1
