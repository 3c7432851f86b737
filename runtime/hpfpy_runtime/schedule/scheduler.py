"""Try each way of scheduling a graph, and keep the shortest result."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Generic

from hpfpy_runtime.schedule.clustering import cluster
from hpfpy_runtime.schedule.graph import Edges, Graph, Plan, Processors, Task, describe, number
from hpfpy_runtime.schedule.listing import backward_list_schedule, list_schedule
from hpfpy_runtime.schedule.mapping import map_physically, merge_by_load, merge_near_owners
from hpfpy_runtime.schedule.ordering import critical_path, ready_critical_path, run_in_order

# Of equally short schedules the earlier wins: the caller's placement first, since it moves no data.
METHODS = ("owner-computes", "serial", "clustering", "list", "backward-list")


@dataclass(frozen=True)
class Schedule(Generic[Task]):
    """Where and when each task runs.

    `sequence` is one topological order of all tasks, by start time. Processors that follow it, each running
    its own tasks and sending without blocking, cannot deadlock. Along `critical_path` each task waits for the
    one before it, for its data or for its processor. `makespans` has the result of every method tried.
    """

    processor: dict[Task, int]
    start: dict[Task, float]
    finish: dict[Task, float]
    makespan: float
    method: str
    makespans: dict[str, float]
    sequence: tuple[Task, ...]
    critical_path: tuple[Task, ...]

    def order(self, processor: int) -> tuple[Task, ...]:
        """Return one processor's tasks, in the order in which it runs them."""
        return tuple(task for task in self.sequence if self.processor[task] == processor)


def schedule(
    tasks: Mapping[Task, float],
    edges: Mapping[tuple[Task, Task], float],
    processors: int,
    *,
    placement: Mapping[Task, int] | None = None,
    speeds: Sequence[float] | None = None,
    distances: Sequence[Sequence[float]] | None = None,
    methods: Collection[str] = METHODS,
) -> Schedule[Task]:
    """Schedule `{task: time}` with `{(before, after): delay}` on processors 0 to `processors - 1`.

    `placement` gives each task's owner, for the owner-computes candidate; clusters stay near their owners.
    On processor `p` a task takes `time / speeds[p]`, and an edge from there to `q` takes
    `delay * distances[p][q]`. `methods` narrows the candidates. The result depends only on the arguments, in
    their order, so all ranks compute the same one.

    Raise `ValueError` for a cycle, an unknown task, or a number that makes no sense.
    """
    names, graph = number(tasks, edges)
    machine = describe(processors, len(names) if placement is None else processors, speeds, distances)
    owners = None if placement is None else [_owner(placement, name, processors) for name in names]
    if unknown := sorted(set(methods) - set(METHODS)):
        raise ValueError(f"unknown scheduling method {unknown[0]!r}; the methods are {', '.join(METHODS)}")
    tried = [name for name in METHODS if name in methods and (name != "owner-computes" or owners is not None)]
    if not tried:
        raise ValueError("no scheduling method applies; owner-computes needs a placement")
    if len(machine.speeds) == 1:
        tried = tried[:1]  # on one processor all take the same time
    plans = {method: _plan(method, graph, machine, owners or []) for method in tried}
    makespans = {method: plan.makespan() for method, plan in plans.items()}
    method = min(tried, key=makespans.__getitem__)
    best = plans[method]
    sequence = best.sequence()
    return Schedule(
        processor=dict(zip(names, best.processor, strict=True)),
        start=dict(zip(names, best.start, strict=True)),
        finish=dict(zip(names, best.finish, strict=True)),
        makespan=makespans[method],
        method=method,
        makespans=makespans,
        sequence=tuple(names[task] for task in sequence),
        critical_path=tuple(names[task] for task in critical_path(graph, best, machine, sequence)),
    )


def _owner(placement: Mapping[Task, int], task: Task, count: int) -> int:
    owner = placement.get(task)
    if owner is None or not isinstance(owner, (int, Integral)) or not 0 <= owner < count:
        raise ValueError(
            f"the placement of task {task!r} must be a processor from 0 to {count - 1}, not {owner!r}"
        )
    return int(owner)


def _plan(method: str, graph: Graph, machine: Processors, owners: list[int]) -> Plan:
    match method:
        case "owner-computes":
            return ready_critical_path(graph, owners, machine)
        case "serial":
            count, fastest = len(graph.weight), machine.speeds.index(max(machine.speeds))
            return run_in_order(graph, [fastest] * count, machine, range(count))
        case "clustering":
            return _pyrros(graph, machine, owners)
        case "list":
            return list_schedule(graph, machine)
        case _:
            return backward_list_schedule(graph, machine)


def _pyrros(graph: Graph, machine: Processors, owners: list[int]) -> Plan:
    clusters = cluster(_bound(graph, owners) if owners and len(owners) > len(machine.speeds) else graph)
    if owners and max(clusters.processor) >= len(machine.speeds):
        return ready_critical_path(
            graph, merge_near_owners(graph, clusters.processor, machine, owners), machine
        )
    processor = map_physically(graph, merge_by_load(graph, clusters.processor, machine), machine)
    plan = ready_critical_path(graph, processor, machine)
    if max(clusters.processor, default=0) < len(machine.speeds):
        # Where no clusters had to merge, their own order keeps the guarantees of clustering.
        return min(plan, run_in_order(graph, processor, machine, clusters.sequence()), key=Plan.makespan)
    return plan


def _bound(graph: Graph, owners: list[int]) -> Graph:
    """The graph in which only tasks of one owner gain from a cluster: any other would take data away."""

    def own(edges: Edges) -> Edges:
        return [
            [(other, delay * (owners[other] == owner)) for other, delay in neighbours]
            for neighbours, owner in zip(edges, owners, strict=True)
        ]

    return Graph(graph.weight, own(graph.predecessors), own(graph.successors))
