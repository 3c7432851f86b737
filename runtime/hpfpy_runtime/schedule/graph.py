"""Task graphs and the processors that they run on, checked and numbered."""

import math
from collections.abc import Hashable, Mapping, Sequence
from numbers import Integral, Real
from typing import NamedTuple, TypeVar

Task = TypeVar("Task", bound=Hashable)
Edges = list[list[tuple[int, float]]]  # for each task, its neighbours and the delays to them


class Graph(NamedTuple):
    """Tasks are numbered from 0 in a topological order."""

    weight: list[float]
    predecessors: Edges
    successors: Edges

    def bottom_levels(self, processor: Sequence[int] | None = None) -> list[float]:
        """Return the longest path from each task's start to the end. Edges within a `processor` are free."""
        level = list(self.weight)
        for task in reversed(range(len(level))):
            longest = 0.0
            for after, delay in self.successors[task]:
                local = processor is not None and processor[after] == processor[task]
                path = level[after] if local else level[after] + delay
                if path > longest:
                    longest = path
            level[task] += longest
        return level

    def mirrored(self) -> "Graph":
        """Return the graph with time running backwards: task `t` of `n` becomes task `n - 1 - t`."""
        last = len(self.weight) - 1

        def mirror(edges: Edges) -> Edges:
            return [[(last - other, delay) for other, delay in neighbours] for neighbours in reversed(edges)]

        return Graph(self.weight[::-1], mirror(self.successors), mirror(self.predecessors))


class Processors(NamedTuple):
    """Speeds divide a task's time. Distances multiply an edge's delay; None stands for all ones."""

    speeds: list[float]
    distances: list[list[float]] | None

    def arrival(self, edges: list[tuple[int, float]], plan: "Plan", here: int) -> float:
        """Return when the data of the placed tasks in `edges` has all reached processor `here`."""
        processor, _, finish = plan
        distance = self.distances[here] if self.distances else None
        latest = 0.0
        for task, delay in edges:
            time, there = finish[task], processor[task]
            if there != here:
                time += delay * distance[there] if distance else delay
            if time > latest:
                latest = time
        return latest


class Plan(NamedTuple):
    """Where and when each task runs."""

    processor: list[int]
    start: list[float]
    finish: list[float]

    @staticmethod
    def untimed(processor: list[int]) -> "Plan":
        return Plan(processor, [0.0] * len(processor), [0.0] * len(processor))

    def makespan(self) -> float:
        return max(self.finish, default=0.0)

    def sequence(self) -> list[int]:
        """Return the tasks by start time. Ties are broken so that the order is topological."""
        return [
            task for _, _, task in sorted(zip(self.start, self.finish, range(len(self.start)), strict=True))
        ]


def number(tasks: Mapping[Task, float], edges: Mapping[tuple[Task, Task], float]) -> tuple[list[Task], Graph]:
    """Return the tasks in topological order, and their graph. Raise `ValueError` unless it is acyclic."""
    if not isinstance(tasks, Mapping) or not isinstance(edges, Mapping):
        raise TypeError("give the tasks as {task: time}, and the edges as {(before, after): delay}")
    names = list(tasks)
    index = {name: position for position, name in enumerate(names)}
    following: Edges = [[] for _ in names]
    waiting = [0] * len(names)
    for edge, delay in edges.items():
        if not isinstance(edge, tuple) or len(edge) != 2:
            raise ValueError(f"an edge must be a pair of tasks, not {edge!r}")
        try:
            before, after = index[edge[0]], index[edge[1]]
        except KeyError as error:
            raise ValueError(f"edge {edge!r} names the unknown task {error.args[0]!r}") from None
        following[before].append((after, _quantity(delay, "the delay of edge", edge)))
        waiting[after] += 1
    order = [task for task, count in enumerate(waiting) if count == 0]
    for task in order:
        for after, _ in following[task]:
            waiting[after] -= 1
            if waiting[after] == 0:
                order.append(after)
    if len(order) < len(names):
        cycle = [repr(names[task]) for task in _find_cycle(following, waiting)]
        shown = cycle if len(cycle) <= 12 else [*cycle[:10], "...", cycle[-1]]
        raise ValueError(f"the task graph has a cycle: {' -> '.join(shown)}")
    position = [0] * len(order)
    for new, old in enumerate(order):
        position[old] = new
    successors = [[(position[after], delay) for after, delay in following[task]] for task in order]
    predecessors: Edges = [[] for _ in order]
    for task, outgoing in enumerate(successors):
        for after, delay in outgoing:
            predecessors[after].append((task, delay))
    names = [names[task] for task in order]
    weight = [_quantity(tasks[name], "the time of task", name) for name in names]
    return names, Graph(weight, predecessors, successors)


def describe(
    count: int, needed: int, speeds: Sequence[float] | None, distances: Sequence[Sequence[float]] | None
) -> Processors:
    """Check a description of `count` processors. Of identical ones, keep no more than are `needed`."""
    if isinstance(count, bool) or not isinstance(count, Integral) or count < 1:
        raise ValueError(f"the number of processors must be a positive integer, not {count!r}")
    if speeds is None:
        rates = [1.0] * (count if distances is not None else max(1, min(count, needed)))
    else:
        rates = [_quantity(speed, "the speed of processor", p) for p, speed in enumerate(speeds)]
        if len(rates) != count or 0 in rates:
            raise ValueError(f"give one positive speed for each of the {count} processors")
    if distances is None:
        return Processors(rates, None)
    table = [
        [_quantity(entry, "a distance from processor", p) for entry in row] for p, row in enumerate(distances)
    ]
    if [len(row) for row in table] != [count] * count or table != list(map(list, zip(*table, strict=True))):
        raise ValueError(f"the distances must be a symmetric table of {count} by {count}")
    return Processors(rates, table)


def _quantity(value: float, what: str, owner: object) -> float:
    if not (isinstance(value, (float, int, Real)) and 0 <= value < math.inf):
        raise ValueError(f"{what} {owner!r} must be a finite number that is not negative, not {value!r}")
    return float(value)


def _find_cycle(following: Edges, waiting: list[int]) -> list[int]:
    """Walk back from a task that never became ready, until one repeats. That one is listed twice."""
    blocker = {after: task for task, edges in enumerate(following) if waiting[task] for after, _ in edges}
    task, seen = next(iter(blocker)), dict[int, int]()
    while task not in seen:
        seen[task] = len(seen)
        task = blocker[task]
    return [task, *reversed(list(seen)[seen[task] :])]
