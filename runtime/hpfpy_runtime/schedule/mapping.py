"""From clusters to processors: merging by load, then physical mapping."""

from collections import defaultdict
from heapq import heapreplace

import numpy as np

from hpfpy_runtime.schedule.graph import Graph, Processors

_MAX_SWEEPS = 8
_SLACK = 1.05
"""A processor has room for so many times its fair share."""


def merge_by_load(graph: Graph, clusters: list[int], machine: Processors) -> list[int]:
    """Return a processor for each task. Clusters go, heaviest first, where they would be done soonest.

    Identical processors therefore take one cluster each, as long as there are enough of them.
    """
    loads = [0.0] * (max(clusters, default=-1) + 1)
    for home, weight in zip(clusters, graph.weight, strict=True):
        loads[home] += weight
    # For each speed, a heap of (load, clusters held, processor).
    heaps: dict[float, list[tuple[float, int, int]]] = {}
    for processor, speed in enumerate(machine.speeds):
        heaps.setdefault(speed, []).append((0.0, 0, processor))
    chosen = [0] * len(loads)
    for home in sorted(range(len(loads)), key=loads.__getitem__, reverse=True):
        _, speed = min(((heap[0][0] + loads[home]) / speed, speed) for speed, heap in heaps.items())
        load, held, chosen[home] = heaps[speed][0]
        heapreplace(heaps[speed], (load + loads[home], held + 1, chosen[home]))
    return [chosen[home] for home in clusters]


def merge_near_owners(graph: Graph, clusters: list[int], machine: Processors, owners: list[int]) -> list[int]:
    """As `merge_by_load`, but a cluster stays with the owner of most of its work while that has room for it.

    The others then go to the nearest processor that has room, or else where they would be done soonest.
    """
    shares: dict[int, dict[int, float]] = defaultdict(lambda: defaultdict(float))
    for home, owner, weight in zip(clusters, owners, graph.weight, strict=True):
        shares[home][owner] += weight
    fair = _SLACK * sum(graph.weight) / sum(machine.speeds)
    loads, chosen, left = [0.0] * len(machine.speeds), {}, []
    for load, home in sorted(((sum(owned.values()), home) for home, owned in shares.items()), reverse=True):
        owner = max(shares[home], key=shares[home].__getitem__)
        if loads[owner] + load <= fair * machine.speeds[owner]:
            chosen[home], loads[owner] = owner, loads[owner] + load
        else:
            left.append((home, load, owner))
    for home, load, owner in left:
        ends = [(done + load) / speed for done, speed in zip(loads, machine.speeds, strict=True)]
        apart = machine.distances[owner] if machine.distances else [0.0] * len(ends)
        *_, chosen[home] = min((max(end, fair), apart[k], end, k) for k, end in enumerate(ends))
        loads[chosen[home]] += load
    return [chosen[home] for home in clusters]


def map_physically(graph: Graph, processor: list[int], machine: Processors) -> list[int]:
    """Swap the work of equally fast processors while that lowers the sum of traffic times distance."""
    if machine.distances is None:
        return processor
    speeds, count = np.array(machine.speeds), len(machine.speeds)
    traffic = np.zeros((count, count))
    for task, edges in enumerate(graph.successors):
        for after, delay in edges:
            traffic[processor[task], processor[after]] += delay
    traffic += traffic.T
    distances = np.array(machine.distances)
    np.fill_diagonal(traffic, 0)
    np.fill_diagonal(distances, 0)
    seat = np.arange(count)
    for _ in range(_MAX_SWEEPS):
        before = seat.copy()
        for a in range(count):
            apart = distances[np.ix_(seat, seat)]
            # The change from swapping `a` with each other; the second term restores the pair's own traffic.
            change = ((traffic[a] - traffic) * (apart - apart[a])).sum(axis=1) + 2 * traffic[a] * apart[a]
            b = int(np.argmin(np.where(speeds == speeds[a], change, 0)))
            if change[b] < 0 and speeds[b] == speeds[a]:
                seat[[a, b]] = seat[[b, a]]
        if (seat == before).all():
            break
    return [int(seat[virtual]) for virtual in processor]
