"""When tasks run, once it is known where."""

from collections.abc import Iterable
from heapq import heappop, heappush

from hpfpy_runtime.schedule.graph import Graph, Plan, Processors


def run_in_order(graph: Graph, processor: list[int], machine: Processors, sequence: Iterable[int]) -> Plan:
    """Start each task as early as it can, with every processor following the topological `sequence`."""
    plan = Plan.untimed(processor)
    free = [0.0] * len(machine.speeds)
    for task in sequence:
        here = processor[task]
        start = plan.start[task] = max(free[here], machine.arrival(graph.predecessors[task], plan, here))
        free[here] = plan.finish[task] = start + graph.weight[task] / machine.speeds[here]
    return plan


def ready_critical_path(graph: Graph, processor: list[int], machine: Processors) -> Plan:
    """Simulate RCP*: of the tasks whose data has arrived, an idle processor takes the most critical."""
    plan = Plan.untimed(processor)
    times = [weight / machine.speeds[here] for weight, here in zip(graph.weight, processor, strict=True)]
    level = graph._replace(weight=times).bottom_levels(processor)
    waiting = [len(edges) for edges in graph.predecessors]
    ready: list[list[tuple[float, int]]] = [[] for _ in machine.speeds]
    busy = [False] * len(machine.speeds)
    # An event is a task's data arriving, or processor `~number` falling idle. This list is already a heap.
    events = [(0.0, task) for task, count in enumerate(waiting) if count == 0]
    while events:
        now, woken = events[0][0], []
        while events and events[0][0] == now:
            _, task = heappop(events)
            if task < 0:
                busy[~task] = False
            else:
                heappush(ready[processor[task]], (times[task] - level[task], task))
            woken.append(~task if task < 0 else processor[task])
        for here in woken:
            if busy[here] or not ready[here]:
                continue
            _, task = heappop(ready[here])
            busy[here], plan.start[task], plan.finish[task] = True, now, now + times[task]
            heappush(events, (plan.finish[task], ~here))
            for after, _ in graph.successors[task]:
                waiting[after] -= 1
                if not waiting[after]:
                    heappush(
                        events, (machine.arrival(graph.predecessors[after], plan, processor[after]), after)
                    )
    return plan


def critical_path(graph: Graph, plan: Plan, machine: Processors, sequence: list[int]) -> list[int]:
    """Return a chain of tasks up to the last to finish, each held up by the one before it."""
    previous, last = [-1] * len(sequence), dict[int, int]()
    for task in sequence:
        previous[task] = last.get(plan.processor[task], -1)
        last[plan.processor[task]] = task
    path = [max(reversed(sequence), key=plan.finish.__getitem__)] if sequence else []
    while path and plan.start[task := path[-1]] > 0:
        # Waiting for the processor is like waiting for an edge without delay.
        holds = [*graph.predecessors[task], *[(previous[task], 0.0)] * (previous[task] >= 0)]
        path.append(max(holds, key=lambda edge: machine.arrival([edge], plan, plan.processor[task]))[0])
    return path[::-1]
