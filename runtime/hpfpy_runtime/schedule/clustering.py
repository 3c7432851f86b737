"""Dominant sequence clustering (Yang and Gerasoulis, 1994): a schedule for unboundedly many processors."""

from bisect import bisect_left
from heapq import heapify, heappop, heappush

from hpfpy_runtime.schedule.graph import Graph, Plan


def cluster(graph: Graph) -> Plan:
    """Group tasks so as to shorten the longest path. This is optimal for forks and for joins.

    Clusters are numbered from 0 in the order of their first tasks, and stand in the plan as processors.
    """
    plan = _Clustering(graph).run()
    numbers: dict[int, int] = {}
    return plan._replace(processor=[numbers.setdefault(home, len(numbers)) for home in plan.processor])


class _Clustering:
    """A task is free once all its predecessors are examined, and partly free while only some are."""

    def __init__(self, graph: Graph) -> None:
        count = len(graph.weight)
        self.graph = graph
        self.bottom = graph.bottom_levels()
        # Each task begins alone, in the cluster of its own number. Until it is examined, its start is its
        # top level: the latest arrival so far, which comes from its `leader`.
        self.plan = Plan.untimed(list(range(count)))
        self.leader = [-1] * count
        self.size = [1] * count
        self.end = [0.0] * count
        self.waiting = [len(edges) for edges in graph.predecessors]
        self.partly_free: list[tuple[float, int]] = []

    def run(self) -> Plan:
        _, start, finish = self.plan
        free = [(-self.bottom[task], task) for task, count in enumerate(self.waiting) if count == 0]
        heapify(free)
        while free:
            rank, task = heappop(free)
            self.examine(task, rank)
            for after, delay in self.graph.successors[task]:
                self.waiting[after] -= 1
                later = finish[task] + delay > start[after] or self.leader[after] < 0
                if later:
                    start[after], self.leader[after] = finish[task] + delay, task
                if later or not self.waiting[after]:
                    queue = self.partly_free if self.waiting[after] else free
                    heappush(queue, (-start[after] - self.bottom[after], after))
        return self.plan

    def examine(self, task: int, rank: float) -> None:
        """Append `task` to its leader's cluster if it then starts sooner; otherwise leave it alone."""
        home, start, _ = self.plan
        if self.leader[task] >= 0:
            target = home[self.leader[task]]
            if self.end[target] < start[task] and not self.reserved(target, rank):
                time, pulled = self.earliest_in(target, task)
                if time < start[task]:
                    for other in pulled:
                        self.append(other, target, max(self.end[target], start[other]))
                    self.append(task, target, time)
                    return
        self.append(task, task, start[task])

    def append(self, task: int, target: int, time: float) -> None:
        home, start, finish = self.plan
        self.size[home[task]] -= 1
        self.size[target] += 1
        home[task], start[task] = target, time
        self.end[target] = finish[task] = time + self.graph.weight[task]

    def reserved(self, target: int, rank: float) -> bool:
        """Tell whether a partly free task of higher priority than `rank` stands to gain from this cluster."""
        while self.partly_free and not self.waiting[self.partly_free[0][1]]:
            heappop(self.partly_free)
        if not self.partly_free or self.partly_free[0][0] >= rank:
            return False
        rival = self.partly_free[0][1]
        return self.plan.processor[self.leader[rival]] == target and self.end[target] < self.plan.start[rival]

    def earliest_in(self, target: int, task: int) -> tuple[float, list[int]]:
        """Return the earliest start of `task` in a cluster, and the predecessors to pull in first for it."""
        home, start, finish = self.plan
        edges = self.graph.predecessors[task]
        remote = sorted(((finish[t] + delay, t) for t, delay in edges if home[t] != target), reverse=True)
        arrivals = [*(time for time, _ in remote), 0.0]
        movable = []
        for _, other in remote:
            if len(self.graph.successors[other]) > 1 or self.size[home[other]] > 1:
                break
            movable.append(other)
        if not movable:
            return max(self.end[target], arrivals[0]), []

        def pulled(count: int) -> list[int]:
            return sorted(movable[:count], key=start.__getitem__)

        def busy_until(count: int) -> float:
            time = self.end[target]
            for other in pulled(count):
                time = max(time, start[other]) + self.graph.weight[other]
            return time

        # Each predecessor pulled in keeps the cluster busy for longer and removes the latest arrival.
        crossing = bisect_left(range(len(movable)), True, key=lambda k: busy_until(k) >= arrivals[k])
        time, count = min((max(busy_until(k), arrivals[k]), k) for k in (max(crossing - 1, 0), crossing))
        return time, pulled(count)
