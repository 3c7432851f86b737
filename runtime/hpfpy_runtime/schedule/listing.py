"""List scheduling, which chooses where and when together, one task at a time."""

import math
import random
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from itertools import islice

from hpfpy_runtime.schedule.graph import Graph, Plan, Processors
from hpfpy_runtime.schedule.ordering import run_in_order

# These two keep the cost of placing a task bounded.
_GAPS_KEPT = 16
_SCANNED_PROCESSORS = 32

# One unlucky choice can cost a small graph a tenth of its time, and there more attempts are cheap.
_MAX_ATTEMPTS = 8
_TASKS_FOR_ATTEMPTS = 2000


def list_schedule(graph: Graph, machine: Processors) -> Plan:
    """Take tasks by decreasing bottom level, and put each where it finishes first."""
    attempts = min(_MAX_ATTEMPTS, 1 + _TASKS_FOR_ATTEMPTS // (len(graph.weight) + 1))
    return min(islice(_attempts(graph, machine), attempts), key=Plan.makespan)


def _attempts(graph: Graph, machine: Processors) -> Iterator[Plan]:
    level = graph.bottom_levels()
    yield _place(graph, machine, level, thrifty=True)
    yield _place(graph, machine, level, thrifty=False)
    yield _place(graph, machine, graph.bottom_levels([0] * len(level)), thrifty=False)
    # Which delays will be paid is not known beforehand, so guess. The seed makes all ranks guess alike.
    guess = random.Random(0).random
    while True:
        successors = [[(after, 2 * guess() * delay) for after, delay in edges] for edges in graph.successors]
        yield _place(graph, machine, graph._replace(successors=successors).bottom_levels(), thrifty=True)


def _place(graph: Graph, machine: Processors, level: list[float], thrifty: bool) -> Plan:
    """Place tasks by decreasing `level`. If `thrifty`, fill idle time, and on a tie stay with the data."""
    count = len(machine.speeds)
    plan = Plan.untimed([0] * len(level))
    free = [0.0] * count
    gaps: list[list[tuple[float, float]]] = [[] for _ in range(count)]
    uniform = machine.distances is None
    scan = count <= _SCANNED_PROCESSORS or not uniform or len(set(machine.speeds)) > 1
    idlest = [(0.0, here) for here in range(count)]
    # The sort is stable, so the order is topological even where tasks take no time.
    for task in sorted(range(len(level)), key=level.__getitem__, reverse=True):
        edges, weight = graph.predecessors[task], graph.weight[task]
        # At equal distances, only the sender of the last message gets the data sooner than the others.
        latest, sender = max(
            ((plan.finish[t] + delay, plan.processor[t]) for t, delay in edges), default=(0.0, 0)
        )
        candidates: Iterable[int] = range(count)
        if not scan:
            while idlest[0][0] != free[idlest[0][1]]:
                heappop(idlest)
            candidates = (sender, idlest[0][1])
        best, choice = math.inf, (0, 0.0, -1)
        for here in candidates:
            ready = latest if uniform and here != sender else machine.arrival(edges, plan, here)
            time = weight / machine.speeds[here]
            if ready + time > best:
                continue
            start, gap = (ready, -1) if ready >= free[here] else _fit(gaps[here], ready, time, free[here])
            if start + time < best or (thrifty and start + time == best and here == sender):
                best, choice = start + time, (here, start, gap)
        here, start, gap = choice
        plan.processor[task], plan.start[task], plan.finish[task] = here, start, best
        if gap >= 0:
            opens, closes = gaps[here][gap]
            gaps[here][gap : gap + 1] = [(a, b) for a, b in ((opens, start), (best, closes)) if a < b]
        else:
            if thrifty and start > free[here]:
                gaps[here].append((free[here], start))
            free[here] = best
            if not scan:
                heappush(idlest, (best, here))
        del gaps[here][:-_GAPS_KEPT]
    return plan


def backward_list_schedule(graph: Graph, machine: Processors) -> Plan:
    """List-schedule from the end, which suits graphs that converge."""
    mirror = list_schedule(graph.mirrored(), machine)
    last = len(graph.weight) - 1
    sequence = [last - task for task in reversed(mirror.sequence())]
    return run_in_order(graph, mirror.processor[::-1], machine, sequence)


def _fit(gaps: list[tuple[float, float]], ready: float, time: float, free: float) -> tuple[float, int]:
    """Return the earliest start on a processor that is busy until `free`, and the gap that it uses, or -1."""
    found = free, -1
    for position in range(len(gaps) - 1, -1, -1):
        opens, closes = gaps[position]
        if closes < ready + time:
            break
        if opens + time <= closes:
            found = max(opens, ready), position
    return found
