"""What running a task graph adds to a recording."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hpfpy_runtime.data import boxes, trace
from hpfpy_runtime.job import units
from hpfpy_runtime.job.world import World
from hpfpy_runtime.plan.tasks.dealing import Dealt
from hpfpy_runtime.plan.tasks.lattice import STEP
from hpfpy_runtime.plan.tasks.runs import Everywhere, Scheduled, Way
from hpfpy_runtime.program import cost
from hpfpy_runtime.program.operations import Program, Receive


def describe(way: Way, world: World, source: str, line: int, names: Sequence[str]) -> trace.Schedule:
    """The event, but for the measured times."""
    nest, ranks = way.nest, trace.ranks(world)
    layouts = {} if isinstance(way, Everywhere) else way.planner.layouts
    operands = tuple(
        trace.Operand(names[slot], facts.shape, facts.dtype.name, layouts.get(slot), slot in way.written)
        for slot, facts in enumerate(nest.facts[: len(nest.facts) - nest.temporaries])
    )
    event = trace.Schedule(source, line, operands, (), trace.Traffic())
    if isinstance(way, Everywhere):
        event = _everywhere(event, way, ranks)
    elif isinstance(way, Scheduled):
        event = _scheduled(event, way, ranks)
    else:
        event = _dealt(event, way, ranks)
    tried = ", ".join(f"{method} {units.seconds(seconds)}" for method, seconds in way.estimates.items())
    notes = (f"predicted: {tried}", *event.notes) if len(way.estimates) > 1 else event.notes
    return replace(event, notes=notes, estimates=dict(way.estimates))


def _everywhere(event: trace.Schedule, way: Everywhere, ranks: Sequence[int]) -> trace.Schedule:
    seconds = way.refined()
    return replace(
        event,
        tasks=tuple(trace.Task(rank, 0.0, seconds, critical=True) for rank in ranks),
        method="every rank runs all tiles" if way.policy.size > 1 else "one rank runs all tiles",
        seconds=seconds,
        memory=dict.fromkeys(ranks, sum(facts.nbytes for facts in way.nest.facts)),
    )


def _scheduled(event: trace.Schedule, way: Scheduled, ranks: Sequence[int]) -> trace.Schedule:
    plan, schedule = way.plan, way.plan.schedule
    held = {rank: way.timetable.peak(rank, freeing=True) for rank in ranks}
    most, unfreed = max(held.values()), max(way.timetable.peak(rank, freeing=False) for rank in ranks)
    sides = (max(len(tile.box[dim]) for tile in plan.tiles) for dim in range(len(way.nest.space)))
    critical = set(schedule.critical_path)
    return replace(
        event,
        tasks=tuple(
            trace.Task(
                schedule.processor[tile], schedule.start[tile], schedule.finish[tile], tile in critical
            )
            for tile in schedule.sequence
        ),
        traffic=_traffic(map(way.program, ranks)),
        method=f"{len(plan.tiles)} tiles of {' x '.join(map(str, sides))}, scheduled as {plan.method}",
        seconds=plan.seconds,
        notes=(f"a rank borrows at most {units.size(most)}, or {units.size(unfreed)} unfreed",),
        memory={rank: _owned(way, rank) + held[rank] for rank in ranks},
        borrowed=(most, unfreed),
    )


def _dealt(event: trace.Schedule, way: Dealt, ranks: Sequence[int]) -> trace.Schedule:
    """If all ranks are looked at, their programs are followed together, which gives the waiting exactly."""
    lattice, machine, programs = way.lattice, way.policy.machine, [way.program(rank) for rank in ranks]
    if len(ranks) == machine.size:
        courses = cost.replay(programs, machine, way.running)
        seconds = max(course.seconds for course in courses)
    else:
        courses = [cost.replay([program], machine, way.running)[0] for program in programs]
        seconds = way.seconds
    held = {program.rank: cost.working_bytes(program) for program in (*programs, way.busiest)}
    most, (rows, columns) = max(held.values()), lattice.grid
    return replace(
        event,
        tasks=tuple(
            trace.Task(rank, start, end)
            for rank, course in zip(ranks, courses, strict=True)
            for run, start, end in course.runs
            if way.has_tiles(run)
        ),
        traffic=_traffic(programs),
        method=f"{len(lattice.spans[STEP])} steps of tiles of side {lattice.side}, "
        f"scheduled as {way.method} on {rows} x {columns} ranks",
        seconds=seconds,
        notes=(f"a rank plans only its own tiles, and borrows at most {units.size(most)}",),
        memory={rank: _owned(way, rank) + nbytes for rank, nbytes in held.items()},
        borrowed=(most, most),
    )


def _owned(way: Scheduled | Dealt, rank: int) -> int:
    layouts = way.planner.layouts
    return sum(
        boxes.volume(layouts[slot].owned(rank)) * facts.dtype.itemsize if slot in layouts else facts.nbytes
        for slot, facts in enumerate(way.nest.facts[: way.planner.lasting])
    )


def _traffic(programs: Iterable[Program]) -> trace.Traffic:
    loads: dict[int, trace.Load] = {}
    pairs = Counter[tuple[int, int]]()
    for program in programs:
        sent = cost.sent(program)
        received = [op.message.length for op in program.operations if isinstance(op, Receive)]
        loads[program.rank] = trace.Load(len(sent), sum(n for _, n in sent), len(received), sum(received))
        for peer, nbytes in sent if program.size <= trace.ALL_RANKS else ():
            pairs[program.rank, peer] += nbytes
    return trace.Traffic(loads, dict(pairs))
