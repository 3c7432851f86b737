"""The task scheduler, against exhaustive search and a textbook list scheduler."""

import itertools
import math
import random
import statistics

import pytest

from hpfpy.scheduling import schedule
from hpfpy_runtime.schedule import METHODS


def check(result, tasks, edges, count, speeds=None, distances=None):
    """Assert everything that a `Schedule` promises."""
    where, start, finish = result.processor, result.start, result.finish

    def arrival(a, b):
        distance = distances[where[a]][where[b]] if distances else 1
        return finish[a] + (edges[a, b] * distance if where[a] != where[b] else 0)

    assert len(result.sequence) == len(tasks) and set(result.sequence) == set(tasks)
    position = {task: index for index, task in enumerate(result.sequence)}
    for task, time in tasks.items():
        assert 0 <= where[task] < count and start[task] >= 0
        assert finish[task] == start[task] + time / (speeds[where[task]] if speeds else 1)
    for a, b in edges:
        assert start[b] >= arrival(a, b) and position[a] < position[b]
    for processor in set(where.values()):
        assert all(finish[a] <= start[b] for a, b in itertools.pairwise(result.order(processor)))
    path = result.critical_path
    assert start[path[0]] == 0
    assert finish[path[-1]] == max(finish.values()) == result.makespan == min(result.makespans.values())
    for a, b in itertools.pairwise(path):
        assert start[b] == (finish[a] if where[a] == where[b] else arrival(a, b))


def random_graph(rng, size, grain, least=1):
    """Tasks are numbered topologically. `grain` is the ratio of times to delays."""
    tasks = {task: rng.randint(least, 20) for task in range(size)}
    reach = rng.choice([5, 20, size])
    edges = {
        (rng.randrange(max(0, task - reach), task), task): rng.randint(least, 20) / grain
        for task in range(1, size)
        for _ in range(rng.randint(0, 4))
    }
    return tasks, edges


def list_makespan(tasks, edges, count):
    level, where, finish, free = {}, {}, {}, [0] * count
    for task in reversed(tasks):
        level[task] = tasks[task] + max((c + level[b] for (a, b), c in edges.items() if a == task), default=0)
    for task in sorted(tasks, key=level.get, reverse=True):
        inputs = [(a, c) for (a, b), c in edges.items() if b == task]
        start, where[task] = min(
            (max([free[p], *(finish[a] + c * (where[a] != p) for a, c in inputs)]), p) for p in range(count)
        )
        free[where[task]] = finish[task] = start + tasks[task]
    return max(free)


def optimum_of_star(root, leaves):
    """Try every set of leaves beside the root. The others lose nothing by having a processor each."""
    return root + min(
        max(
            [
                sum(time for (time, _), near in zip(leaves, choice, strict=True) if near),
                *(time + delay for (time, delay), near in zip(leaves, choice, strict=True) if not near),
            ]
        )
        for choice in itertools.product([False, True], repeat=len(leaves))
    )


@pytest.mark.parametrize("shape", ["fork", "join"])
def test_clustering_is_optimal_on_forks_and_joins(shape):
    rng = random.Random(0)
    for _ in range(300):
        leaves = [(rng.randint(0, 12), rng.randint(0, 30)) for _ in range(rng.randint(1, 7))]
        tasks = {"root": rng.randint(1, 9), **{leaf: time for leaf, (time, _) in enumerate(leaves)}}
        edges = {("root", leaf)[:: 1 if shape == "fork" else -1]: c for leaf, (_, c) in enumerate(leaves)}
        result = schedule(tasks, edges, len(tasks), methods=["clustering"])
        check(result, tasks, edges, len(tasks))
        assert result.makespan == optimum_of_star(tasks["root"], leaves)


def test_clusters_of_a_graph_worked_out_on_paper():
    tasks = dict(zip("abcdef", [2, 4, 3, 3, 2, 1], strict=True))
    edges = {tuple(edge[:2]): int(edge[2]) for edge in ["ab5", "ac1", "ad2", "bf3", "ce4", "de1", "ef1"]}
    result = schedule(tasks, edges, 3, methods=["clustering"])
    assert {"".join(result.order(p)) for p in range(3)} == {"ab", "cef", "d"}
    assert result.start == dict(zip("abcdef", [0, 2, 3, 4, 8, 10], strict=True))
    assert schedule(tasks, edges, 2, methods=["clustering"]).makespan in (12, 13)


@pytest.mark.parametrize("grain", [0.2, 1, 10], ids=["fine", "medium", "coarse"])
def test_random_graphs_beat_list_scheduling(grain):
    rng, ratios = random.Random(1), []
    for count in [2, 3, 4, 8, 16] * 10:
        tasks, edges = random_graph(rng, rng.randint(20, 120), grain)
        result = schedule(tasks, edges, count)
        check(result, tasks, edges, count)
        ratios.append(result.makespan / list_makespan(tasks, edges, count))
    assert statistics.mean(ratios) < 1
    assert max(ratios) <= 1.1


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_valid_with_zero_times_and_on_uneven_machines(method):
    rng = random.Random(2)
    for count in [1, 2, 3, 6, 40] * 12:
        tasks, edges = random_graph(rng, rng.randint(1, 60), rng.choice([0.3, 3]), least=0)
        tasks = {
            task: time * (rng.random() < 0.8) for task, time in rng.sample(list(tasks.items()), len(tasks))
        }
        machine = {
            "speeds": rng.choice([None, [rng.choice([0.5, 1, 3]) for _ in range(count)]]),
            "distances": rng.choice([None, [[abs(p - q) for q in range(count)] for p in range(count)]]),
        }
        placement = {task: rng.randrange(count) for task in tasks}
        result = schedule(tasks, edges, count, placement=placement, methods=[method], **machine)
        check(result, tasks, edges, count, **machine)
        assert result.method == method
        assert method != "owner-computes" or result.processor == placement


def test_the_callers_placement_wins_ties_and_loses_when_it_is_bad():
    tasks = dict.fromkeys(range(6), 1)
    good = {task: 1 - task % 2 for task in tasks}
    assert schedule(tasks, {}, 2, placement=good).processor == good
    result = schedule(tasks, {}, 2, placement=dict.fromkeys(tasks, 0))
    assert (result.makespan, result.makespans["owner-computes"]) == (3, 6)


@pytest.mark.parametrize("method", ["clustering", "list"])
def test_work_follows_speed(method):
    result = schedule(dict.fromkeys(range(70), 1), {}, 3, speeds=[1, 4, 2], methods=[method])
    assert [len(result.order(p)) for p in range(3)] == [10, 40, 20]


def test_physical_mapping_puts_partners_on_the_same_node():
    # Four chains of equal load; a feeds b, and c feeds d. Processors 0 and 2 share a node, as do 1 and 3.
    tasks = {(chain, step): 10 for chain in "abcd" for step in range(2)}
    edges = {((chain, 0), (chain, 1)): 9 for chain in "abcd"}
    edges |= {(("a", 0), ("b", 1)): 1, (("c", 0), ("d", 1)): 1}
    distances = [[1 if p % 2 == q % 2 else 50 for q in range(4)] for p in range(4)]
    assert schedule(tasks, edges, 4, distances=distances, methods=["clustering"]).makespan == 21


def test_no_tasks_and_more_processors_than_memory():
    assert schedule({}, {}, 2).makespan == 0
    assert schedule(dict.fromkeys(range(100), 2), {}, 10**12).makespan == 2


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"edges": {("a", "b"): 0, ("b", "c"): 0, ("c", "b"): 0}},
            "cycle: ('b' -> 'c' -> 'b'|'c' -> 'b' -> 'c')",
        ),
        ({"edges": {("a", "a"): 0}}, "cycle: 'a' -> 'a'"),
        ({"edges": {("a", "z"): 0}}, "unknown task 'z'"),
        ({"edges": {"ab": 0}}, "pair of tasks"),
        ({"edges": {("a", "b"): math.nan}}, "delay of edge"),
        ({"tasks": {"a": -1}}, "time of task 'a'"),
        ({"tasks": {"a": "1"}}, "time of task 'a'"),
        ({"processors": 0}, "positive integer"),
        ({"processors": 2.5}, "positive integer"),
        ({"speeds": [1]}, "speed for each"),
        ({"speeds": [1, 0]}, "positive speed"),
        ({"distances": [[0, 1], [2, 0]]}, "symmetric"),
        ({"placement": {"a": 0, "b": 2, "c": 0}}, "placement of task 'b'"),
        ({"methods": ["best"]}, "unknown scheduling method"),
        ({"methods": ["owner-computes"]}, "needs a placement"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        schedule(**{"tasks": dict.fromkeys("abc", 1), "edges": {}, "processors": 2, **change})


def test_clusters_stay_with_their_owners_as_far_as_the_load_allows():
    tasks = {(chain, link): 1.0 for chain in range(8) for link in range(3)}
    edges = {((chain, link), (chain, link + 1)): 1.0 for chain in range(8) for link in range(2)}
    owners = {task: int(task[0] < 6) for task in tasks}
    found = schedule(tasks, edges, 2, placement=owners, methods=["clustering"])
    assert found.makespan == 12
    assert sum(found.processor[task] != owners[task] for task in tasks) == 2 * 3
