"""What running a task graph adds to a recording."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from hpfpy_runtime.data import boxes, trace
from hpfpy_runtime.job.world import World
from hpfpy_runtime.plan.tasks.actions import Forward, Post, Send
from hpfpy_runtime.plan.tasks.runs import Everywhere, Scheduled


def describe(
    run: Everywhere | Scheduled, world: World, source: str, line: int, names: Sequence[str]
) -> trace.Schedule:
    """The event, but for the measured times."""
    nest, ranks = run.nest, trace.ranks(world)
    lasting = nest.facts[: len(nest.facts) - nest.temporaries]
    layouts = run.planner.layouts if isinstance(run, Scheduled) else {}
    operands = tuple(
        trace.Operand(names[slot], facts.shape, facts.dtype.name, layouts.get(slot), slot in run.written)
        for slot, facts in enumerate(lasting)
    )
    tried = ", ".join(f"{method} {seconds * 1e3:.3g} ms" for method, seconds in run.estimates.items())
    if isinstance(run, Everywhere):
        return trace.Schedule(
            source,
            line,
            operands,
            tasks=tuple(trace.Task(rank, 0.0, run.seconds, critical=True) for rank in ranks),
            traffic=trace.Traffic(),
            method="every rank runs all tiles" if world.size > 1 else "one rank runs all tiles",
            seconds=run.seconds,
            notes=(f"predicted: {tried}",) * (len(run.estimates) > 1),
            memory=dict.fromkeys(ranks, sum(facts.nbytes for facts in nest.facts)),
        )
    plan, schedule = run.plan, run.plan.schedule
    held = {rank: run.timetable.peak(rank, freeing=True) for rank in ranks}
    unfreed = max(run.timetable.peak(rank, freeing=False) for rank in ranks)
    sides = (max(len(tile.box[dim]) for tile in plan.tiles) for dim in range(len(nest.space)))
    critical = set(schedule.critical_path)

    def owned(rank: int) -> int:
        return sum(
            boxes.volume(layouts[slot].owned(rank)) * facts.dtype.itemsize
            if slot in layouts
            else facts.nbytes
            for slot, facts in enumerate(lasting)
        )

    return trace.Schedule(
        source,
        line,
        operands,
        tasks=tuple(
            trace.Task(
                schedule.processor[tile], schedule.start[tile], schedule.finish[tile], tile in critical
            )
            for tile in schedule.sequence
        ),
        traffic=_traffic(run, world),
        method=f"{len(plan.tiles)} tiles of {' x '.join(map(str, sides))}, scheduled as {plan.method}",
        seconds=plan.seconds,
        notes=(
            f"predicted: {tried}",
            f"a rank borrows at most {max(held.values()) / 1e6:.3g} MB, or {unfreed / 1e6:.3g} MB unfreed",
        ),
        memory={rank: owned(rank) + held[rank] for rank in ranks},
        borrowed=(max(held.values()), unfreed),
    )


def _traffic(run: Scheduled, world: World) -> trace.Traffic:
    loads: dict[int, trace.Load] = {}
    pairs = Counter[tuple[int, int]]()
    for rank in trace.ranks(world):
        exchanges = run.exchanges(rank)
        sent = [(message.peer, message.length) for exchange in exchanges for message in exchange.sends]
        received = [message.length for exchange in exchanges for message in exchange.receives]
        for _, action in run.timetable.messages[rank]:
            if isinstance(action, Send | Forward):
                sent += [(peer, action.message.nbytes) for peer in action.peers]
            elif isinstance(action, Post):
                received.append(action.message.nbytes)
        loads[rank] = trace.Load(len(sent), sum(nbytes for _, nbytes in sent), len(received), sum(received))
        for peer, nbytes in sent if world.size <= trace.ALL_RANKS else ():
            pairs[rank, peer] += nbytes
    return trace.Traffic(loads, dict(pairs))
