"""Loops over Python's long lists, strings and dicts, against CPython, on any number of ranks."""

import collections
import itertools
import math
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple
from unittest import mock

import numpy as np
import oracle
import pytest

import hpfpy
import hpfpy_runtime as rt
from hpfpy_runtime.calls import stretches

N = 90
CASES = []


def case(*makers, copies=True):
    """The function takes a vector and what a maker makes of it. If it `copies`, it must be compiled."""

    def register(function):
        CASES.extend((function, maker, copies) for maker in makers)
        return function

    return register


def stretches_run(function, make, tolerance=0.0):
    """Those that a call runs, which must give CPython's results."""
    with mock.patch.object(stretches, "run", wraps=stretches.run) as run:
        oracle.check(hpfpy.jit(function), function, make, tolerance, interpreted=None)
    return [call.args[0] for call in run.call_args_list]


def check(function, maker, copies):
    def make():
        return [u := np.linspace(1, 2, N), maker(u)]

    steps = {read.how for run in stretches_run(function, make, 1e-13) for read in run.inputs}
    assert not copies or rt.rank() or steps & {"sort", "places"}, "the container was left to Python"


class Bond(NamedTuple):
    i: int
    j: int
    stiffness: float


@dataclass
class Spring:
    ends: tuple
    axis: np.ndarray
    rest: float = 0.5

    @property
    def span(self):
        return self.ends[1] - self.ends[0]

    def force(self, u, scale=2):
        return scale * (u[self.ends[1]] - u[self.ends[0]] - self.rest) * self.axis


def floats(u):
    return u.tolist()


def pairs(u):
    return [(k, 7 * k % N) for k in range(N)]


def neighbours(u):
    return [[(k + 3 * j) % N for j in range(k % 5)] for k in range(N)]


def blocks(u):
    return [np.full((2, 3), x) + np.arange(3) for x in u]


def springs(u):
    return [Spring(ends, np.array([x, 1.0])) for ends, x in zip(pairs(u), u, strict=True)]


def halves(u):
    return list(u.reshape(-1, 2)) * 2


@case(floats, list, lambda u: list(u.astype("f4")), lambda u: list(range(N)))
@case(lambda u: [0.5, *u[1:]], lambda u: [x > 1.5 for x in floats(u)], lambda u: [1j * x for x in floats(u)])
@case(lambda u: [1, *floats(u)[1:]], lambda u: [2**70] * N, lambda u: [*floats(u), None], copies=False)
def numbers_keep_their_types(u, values):
    last = 0
    for k, x in enumerate(values):
        last = x * x + x
        u[k] = abs(last) + math.sqrt(k + 1) * u[k - 1]
    return repr(last)[:10], type(last)


@case(pairs, lambda u: [Bond(i, j, 2.0)[:2] for i, j in pairs(u)], lambda u: list(map(list, pairs(u))))
@case(lambda u: [*pairs(u), (1, 2, 3)], lambda u: [*pairs(u), (0, N)], copies=False)
def edges(u, links):
    flow = np.zeros(N)
    for i, j in links:
        flow[i] += u[j] - u[i]
        flow[j] -= u[j] - u[i]
    return flow


@case(
    neighbours,
    lambda u: [np.array(row, int) for row in neighbours(u)],
    lambda u: dict(enumerate(neighbours(u))),
)
@case(lambda u: list(map(tuple, neighbours(u))), lambda u: [[] for _ in u], copies=False)
def adjacency(u, rows):
    for i in range(N):
        row = rows[i]
        u[i] += u[rows[i]].sum() / (len(row) + 1)
        for j in row[1:]:
            u[j] *= 0.5
        if len(row) > 1:
            u[i] -= u[row[-1]] + sum(u[j] ** 2 for j in rows[N - 1 - i])


@case(lambda u: [[float(i * j % 7) for j in range(N)] for i in range(9)])
def table_of_rows(u, cost):
    for i in range(N):
        for j in range(N):
            u[i] = min(u[i], cost[j % 9][i] + 0.5 * u[j])


@case(blocks, lambda u: [block.astype(int) for block in blocks(u)])
@case(lambda u: [np.asfortranarray(block) for block in blocks(u)], copies=False)
def small_arrays(u, items):
    total = np.zeros((3, 3))
    for x, block in zip(u, items, strict=True):
        total += x * block.T @ block + block.ravel("K")[1]
    return total


@case(floats, lambda u: tuple(floats(u)))
def neighbours_in_a_list(u, xs):
    area = 0.0
    for a, b in zip(xs, xs[1:], strict=False):
        area += math.hypot(a, b) * math.sin(b - a) / (a + b)
    for k, x in enumerate(reversed(xs[-70:-2])):
        u[k] = x * math.exp(-x * u[k - 1]) + area


@case(lambda u: [Bond(i, j, x) for (i, j), x in zip(pairs(u), floats(u), strict=True)])
def named_tuples(u, bonds):
    for _ in range(20):
        for bond in bonds:
            i, j, _ = bond
            u[i] += 1e-3 * bond.stiffness * (u[bond[1]] - u[bond.i]) + 1e-6 * j


def with_one_patched(u):
    found = springs(u)
    found[70].force = lambda u: np.ones(2)
    return found


@case(with_one_patched, copies=False)
def one_record_has_its_own_method(u, items):
    for k, spring in enumerate(items):
        u[k] += spring.force(u).sum()


@case(springs)
def records(u, items):
    total = np.zeros(2)
    for spring in items:
        total += spring.force(u) * spring.span
    return total


@case(lambda u: {(i, j): x for (i, j), x in zip(pairs(u), floats(u), strict=True)})
@case(lambda u: {(i - 3, j): 1.0 for i, j in pairs(u)}, copies=False)
def keys_that_are_pairs(u, weights):
    for i, j in itertools.product(range(-2, N), range(N + 2)):
        if (i, j) in weights:
            u[i] += weights[i, j] * u[j]
    for (i, j), weight in weights.items():
        u[j] -= weight * u[i] * math.exp(-abs(u[j]))


@case(lambda u: {0: 1.0, 1: 12.0, 2: 16.0}, lambda u: {0: 1.0, 2: 16.0})
def missing_key(u, mass):
    for i in range(N):
        u[i] *= mass[int(u[i] * 30) % 3]


@case(floats)
def past_the_end(u, xs):
    for i in range(N):
        u[i] = math.sin(xs[i + 1] * u[i - 1]) * u[i] + 1


@case(
    lambda u: [np.s_[k // 2 : k] for k in range(N)],
    lambda u: [np.s_[-np.int64(k) :: -2] for k in range(N)],
    lambda u: [np.s_[:k, None] for k in range(N)],
)
@case(lambda u: [np.s_[: k or None] for k in range(N)], copies=False)
def windows(u, keys):
    for _ in range(20):
        for k in range(N):
            u[keys[k]] += 1 / (1 + np.count_nonzero(u[keys[k - 1]] > 1.5))
            u[k] = math.sqrt(u[k])


GENE = "GATTACAé\U0001f9ec" * 10
COSTS = {"A": 1.0, "C": 2.5, "G": -1.0, "T": 0.5, "é": 3.0}
PARTNERS = dict(zip("ACGT", "TGCA", strict=True))


STACKING = {"GA": 1.5, "AT": -0.5, "TT": 2.0, "Aé": 0.25}
CODONS = {"GAT": 1, "TAC": 2, "é\U0001f9ecG": 3}


@case(lambda u: GENE, lambda u: list(GENE), lambda u: GENE.replace("C", "N"))
def joined_letters(u, gene):
    for i in range(N):
        for j in range(i):
            pair = gene[j] + gene[i]
            if pair in STACKING:
                u[i] += STACKING[pair] * math.sin(u[j])
            u[i] += (pair == "CA") + 2 * (pair in "TAG") + 4 * (pair in ("AA", "G")) + 8 * (pair == gene[i])


@case(lambda u: GENE, lambda u: GENE[1:])
def sliced_letters(u, gene):
    for i in range(N):
        for j in range(len(gene) - 2):
            codon = gene[j : j + 3]
            if codon in CODONS:
                u[i] += CODONS[codon] * math.sin(u[j])
            u[i] += (codon == "ACA") + len(codon)


@case(lambda u: GENE, copies=False)
def slices_past_the_end(u, gene):
    for i in range(N):
        for j in range(N):
            u[i] += (gene[j : j + 2] == "\U0001f9ec") * math.sin(u[j]) + (gene[j : j + 2] in STACKING)


@case(lambda u: GENE, lambda u: list(GENE), lambda u: GENE.replace("C", "N"))
def letters(u, gene):
    steps = {("A", "T"): 2, ("T", "T"): 3}
    for i, letter in enumerate(gene):
        u[i] += (
            (COSTS[letter] if ord(letter) < 999 else 0.0) * (letter in "GC")
            + ord(letter) * (letter != "AT")
            + (letter in ("T", "é"))
        )
        for j in range(i):
            if gene[j] in PARTNERS and PARTNERS[gene[j]] == letter:
                u[i] += 0.01 * u[j]
            if (gene[j], letter) in steps:
                u[j] -= steps[gene[j], letter]


@case(lambda u: [GENE[k % 7 :][:40] for k in range(N)])
def reads_of_a_gene(u, reads):
    for k, read in enumerate(reads):
        for a, b in zip(read, reads[k - 1][2:], strict=False):
            u[k] += (a == b) * math.sin(u[k])


@case(
    lambda u: [{"at": j, "load": x, "name": f"n{j}"} for (_, j), x in zip(pairs(u), floats(u), strict=True)]
)
@case(lambda u: [{"at": k} | ({"load": 1.0} if k < 80 else {}) for k in range(N)], copies=False)
def dicts_in_a_list(u, loads):
    for entry in loads:
        u[entry["at"]] += entry["load"] * math.sin(u[entry["at"] - 1]) * math.cos(u[0])


@case(springs)
def all_pairs(u, items):
    for a, b in itertools.combinations(items, 2):
        u[a.ends[0]] += (a.axis @ b.axis) * b.span * 1e-3
    for i, j in itertools.combinations(range(3, N, 4), r=2):
        u[j] -= 1e-3 * u[i]
    for x, y in itertools.product(u, repeat=2):  # Both are taken before the first store.
        u[0] += 1e-3 * x * y


@case(floats, lambda u: [*floats(u)[:70], -1.0])
def an_item_is_refused(u, xs):
    for k, x in enumerate(xs):
        if x < 0:
            raise ValueError(f"item {k} is {x}")
        u[k] = math.sqrt(x) * math.sin(u[k - 1]) + 1


@case(floats, copies=False)
def progress_is_printed(u, xs):
    for k, x in enumerate(xs):
        u[k] = math.sqrt(x) * math.sin(u[k - 1]) + 1
        if k % 40 == 0:
            print(k, x)


@case(blocks, copies=False)
def items_are_written(u, items):
    for block in items:
        block[0] += block[1] * 2


@case(pairs, copies=False)
def the_best_tuple_is_kept(u, links):
    best, top, seen = links[0], -1.0, []
    for link in links:
        seen.append(link)
        if (score := math.sin(u[link[0]]) * math.cos(u[link[1]]) * math.exp(-u[link[0]])) > top:
            best, top = link, score
    return [(link is best, link is other) for link, other in zip(links, seen, strict=True)]


@case(blocks, springs, neighbours, copies=False)
def an_item_is_kept(u, items):
    for k, item in enumerate(items):
        u[k] = math.sin(u[k - 1]) * math.cos(u[k]) + np.sum(np.arange(k))
        last = item
    return [last is other for other in items]


@case(blocks, copies=False)
def a_view_of_an_item_is_kept(u, items):
    best = items[0][0]
    for block in items:
        if (block @ block.T).sum() > best.sum():
            best = block[1]
    best[:] = 0


@case(halves, copies=False)
def items_are_views_of_what_is_written(u, items):
    for k, item in enumerate(items):
        u[(k + 1) % N] += np.tanh(item * 2).sum()


@case(floats, copies=False)
def the_list_is_written(u, xs):
    for k in range(N):
        u[k] = math.sin(xs[N - 1 - k]) * math.cos(u[k - 1]) + 1
        xs[0] = float(u[k])


@case(lambda u: (rows := neighbours(u), rows[-1]), copies=False)
def a_row_grows(u, both):
    rows, last = both
    for i in range(N):
        for j in rows[i]:
            u[i] += 0.1 * u[j]
        if i < 3:
            last.append(i)


@case(lambda u: (items := springs(u), items[-1]), copies=False)
def a_record_is_changed(u, both):
    items, last = both
    for spring in items:
        last.rest += spring.force(u).sum() * 0.01


@case(lambda u: None)
def items_that_compiled_code_has_made(u, _):
    items = [u * k for k in range(N)]
    items[70] += 1
    for item in items:
        u += np.sin(item) * 0.01
    items[3][:] = 2
    for item in items:
        u -= np.cos(item) * 0.01


@case(lambda u: None)
def the_list_changes_between_loops(u, _):
    xs = []
    for size in range(2, 40, 5):
        xs += [float(size)] * size
        print(end="")
        for i in range(N):
            for x in xs:
                u[i] += math.sin(x + i) * 0.01


@case(lambda u: [(spring, 0.5 * k) for k, spring in enumerate(springs(u)[:40])])
def a_short_list_pairs_records_with_numbers(u, layers):
    for spring, thickness in layers:
        if thickness == 3:
            continue
        u[:] = np.sin(u) / (1 + thickness) + spring.rest + spring.span


def euler(t, x):
    while t[-1] < 30:
        x.append(x[-1] - 0.01 * math.sin(x[-1]) + t[-1] / len(t))
        t.append(t[-1] + 0.01)
    return x[-1], x[-3], len(x)


def verlet(t, x):
    for k in range(3000):
        x.append(x[-2] if k % 7 == 0 else 2 * x[-1] - x[-2] - 0.01 * math.sin(x[-1]))
        if k % 1000 == 999:
            print(len(x), t[-1])
        if x[-1] > x[-2]:
            t.append((len(t), t.append(k), len(t))[0])


def converging(t, x):
    value = np.float32(1)
    for _ in range(3000):
        value = value * 0.99
        t.append((value, len(x)))
        x.append(2.5)
        if len(t) > 3 and abs(t[-1][0] - t[-2][0]) < 1e-9:
            break
    t[-1] = x[-1]


def check_growing(function, is_aliased):
    def make():
        return [both := [0.0, 1], both] if is_aliased else [[0], [1.0, np.float64(1)]]

    runs = stretches_run(function, make)
    steps = {read.how for run in runs for read in run.inputs}
    assert is_aliased or rt.rank() or ("last" in steps and len(runs) < 20), len(runs)


def swing(y):
    return y + 0.1 * np.array([y[1], -np.sin(y[0])])


def states_are_kept(log, y):
    for k in range(12):
        y = swing(y)
        log.append(y)
        if k % 3:
            log.append({"k": k, "row": [y[0], (y > 0, np.outer(y, y).astype("f4"))]})


def larger_states_are_kept(log, y):
    y = np.tile(y, 20)
    for _ in range(12):
        y = y + 0.1 * np.roll(y, 1)
        log.append(y)


def the_last_is_returned(log, y):
    for _ in range(12):
        y = swing(y)
        log.append(y)
    return y


def the_next_turn_changes_it(log, y):
    for _ in range(12):
        y[0] += 1
        y = swing(y)
        log.append(y)


def a_view_changes_it(log, y):
    for _ in range(12):
        half = (y := swing(y))[:1]
        log.append(y)
        half *= 2


def it_is_appended_twice(log, y):
    for k in range(12):
        y = swing(y)
        log.append(y)
        if k % 2:
            log.append(y)


def one_statement_appends_it_twice(log, y):
    for k in range(12):
        step = y * k
        _ = log.append(step), log.append(step)


def it_is_renewed_now_and_then(log, y):
    for k in range(12):
        if k % 2:
            y = swing(y)
        log.append(y)


def python_changes_it(log, y):
    for k in range(12):
        y = swing(y)
        log.append(y)
        if k == 5:
            y.fill(len(repr(k)))


def a_row_is_shared(log, y):
    for _ in range(12):
        row = [y[0]]
        log.append(row)
        row.append(y[1])
        y = swing(y)


def check_appending(function, is_one_stretch):
    runs = stretches_run(function, lambda: [[], np.array([1.0, 0.5])], 1e-14)
    assert not is_one_stretch or rt.rank() or [run.appends for run in runs] == [True]


def collects_numbers(y):
    total = 0.0
    for turn in range(70):
        terms, large, path = [], [], [y[0]]
        for k in range(len(y)):
            terms.append(y[k] * turn)
            path.append(path[-1] * 0.5 + y[k])
            if y[k] * turn > 90:
                large.append(k)
        total += np.abs(terms).max() + max(terms) + sum(path) + y[large].sum() + len(large)
        total += np.sum([v for v in y if v > turn / 30]) + (path[turn % 9] if large else 0.0)
    return total


def spread_of(y):
    gaps = [float(a) - float(b) for a, b in zip(y[1:], y, strict=False)]
    return np.array(gaps), gaps[2], sum(gaps)


def a_helper_collects(y):
    return spread_of(y * y)


def hands_it_over(y):
    for turn in range(70):
        kept = [v * turn for v in y]
    return kept


def may_have_no_dtype(y):
    for turn in range(70):
        found = np.array([k for k in range(len(y)) if y[k] * 40 > turn + 20])
    return found


def mixes_numbers(y):
    for turn in range(70):
        items = [0.5]
        for v in y:
            items.append(v * turn)
        first, last = items[0], items[-1]
    return repr(first), repr(last)


def grows_as_it_is_walked(y):
    for _ in range(70):
        items = [y[0], y[1]]
        for v in items:
            if v < 9:
                items.append(v * 2)
        count = len(items)
    return count


def is_shuffled(y):
    random = np.random.default_rng(0)
    for _ in range(70):
        items = [v + 1 for v in y]
        random.shuffle(items)
        y = np.array(items)
    return y


def check_collecting(function, is_one_stretch):
    runs = stretches_run(function, lambda: [np.linspace(1, 2, N)], 1e-13)
    assert not is_one_stretch or rt.rank() or [len(run.exits) for run in runs] == [1]


def notes_first_times(y):
    arrival = half = never = None
    for step in range(900):
        y[1:-1] += 0.2 * (y[2:] - 2 * y[1:-1] + y[:-2]) + 0.01
        if arrival is None and y[30] > 4:
            arrival = step
        if y[60] > 7:
            half = y.copy() if half is None else half + y
        if y[0] < 0 and never is None:
            never = step
    return arrival, half, never


def finds_the_first(y):
    found = None
    for step in range(900):
        y += np.sin(y) ** 2 / 9 + 0.01
        if y.min() > 7:
            found = step, y[0]
            break
    return found


def changes_its_mode(y):
    mode, total, log = "heat", 0, collections.defaultdict(list)
    for step in range(900):
        if mode == "heat":
            y += 0.01
            if y.mean() > 5:
                mode = "cool"
        else:
            y *= 0.999
            total = total + y
            if y.mean() < 4:
                mode = "heat"
        log["means"].append(("mean", step, None, y[0]))
    return mode, total, dict(log)


def tells_how_it_ended(y):
    status = "running"
    for _ in range(900):
        y += 0.01
        if y[0] < 0:
            status = "vanished"
            break
        if y[0] > 9:
            status = "diverged"
            break
    return status


def check_switching(function):
    with rt.stats() as stats:
        runs = stretches_run(function, lambda: [np.linspace(1, 2, N)], 1e-12)
    assert rt.rank() or (runs and len(runs) + stats.interpreted < 40), (len(runs), stats.interpreted)


def notes_events(table, y):
    for turn in range(300):
        y += 0.01
        for (i,) in zip(*np.nonzero(y % 1 < 0.05), strict=True):
            table[i % 20].append(turn + y[i])
            table[-1 - i % 3].append((i, "seen"))
    y[0] = len(table[0])
    return table


def notes_in_a_grid(table, y):
    for turn in range(900):
        table[turn % 5][int(y[turn % N] * 3) - 7].append(y[turn % N])
    return table


def groups_by_cell(table, y):
    for turn in range(900):
        table[int(y[turn % N] * 7), turn % 2].append(turn)
    return dict(table)


def reads_what_it_notes(table, y):
    for turn in range(300):
        table[turn % 20].append(y[0])
        y[0] += len(table[(turn * 7) % 20]) + len(table[3])
    return table


def notes_through_two_names(table, y):
    first, copy = table[0], list(table)
    for turn in range(300):
        table[turn % 20].append(y[1])
        copy[turn % 19].append(turn)
        first.append(-1.0)
    return table


def replaces_a_list(table, y):
    spare = []
    for turn in range(300):
        table[turn % 20].append(y[1])
        if turn == 100:
            table[2] = spare
    return table


def rows():
    return [[] for _ in range(20)]


def check_table(function, make, is_compiled):
    runs = stretches_run(function, lambda: [make(), np.linspace(1, 2, N)])
    assert not is_compiled or rt.rank() or sum(run.appends for run in runs) == 1


def check_a_subscript_past_the_table():
    with pytest.raises(IndexError):
        hpfpy.jit(notes_events)(rows()[:19], np.linspace(1, 2, N))


TABLES = [
    (notes_events, rows, True),
    (notes_events, lambda: [[]] * 20, True),
    (notes_events, lambda: [collections.deque(maxlen=3), *rows()], False),
    (notes_in_a_grid, lambda: [rows() for _ in range(5)], True),
    (notes_in_a_grid, lambda: [rows()[k:] for k in range(5)], False),
    (groups_by_cell, lambda: collections.defaultdict(list), True),
    (groups_by_cell, lambda: collections.defaultdict(lambda: [0]), False),
    *((f, rows, False) for f in (reads_what_it_notes, notes_through_two_names, replaces_a_list)),
]


def neighbours_are_renewed(y):
    pairs = y[y > 1.5], np.arange(N)[y > 1.5]
    for turn in range(900):
        y += 0.001
        if turn % 3 == 0:
            pairs = y[y % 1 > 0.5], np.arange(N)[y % 1 > 0.5]
        y[pairs[1]] += 1e-4 * pairs[0]
    return pairs


def is_driven_later(y):
    for turn in range(900):
        drive = y[::-1] * 0.01 if turn > 50 else 0.0
        y += drive - 0.01 * y

    def total(drive):
        return drive.sum()

    return total(y)


WEIGHTS = [1.0] * (N - 1) + [float(rt.rank())]


def check_ranks_compare_the_items():
    def weigh(u):
        for k, weight in enumerate(WEIGHTS):
            u[k] = math.sin(weight * u[k - 1]) * math.cos(u[k])

    if rt.size() > 1:
        with pytest.raises(ValueError, match="`WEIGHTS` differs between ranks"):
            hpfpy.jit(weigh)(np.ones(N))


if __name__ == "__main__":
    check_ranks_compare_the_items()
    check_a_subscript_past_the_table()
    CASES.sort(key=lambda case: not case[2])  # What has once been left to Python may stay there.
    checks = [partial(check, *case) for case in CASES]
    checks += [partial(check_growing, f, both) for f in (euler, verlet, converging) for both in (False, True)]
    checks += [partial(check_appending, f, True) for f in (states_are_kept, larger_states_are_kept)]
    seen = the_last_is_returned, the_next_turn_changes_it, a_view_changes_it, it_is_appended_twice
    seen += it_is_renewed_now_and_then, python_changes_it, a_row_is_shared, one_statement_appends_it_twice
    checks += [partial(check_appending, f, False) for f in seen]
    checks += [partial(check_collecting, f, True) for f in (collects_numbers, a_helper_collects)]
    others = hands_it_over, may_have_no_dtype, mixes_numbers, grows_as_it_is_walked, is_shuffled
    checks += [partial(check_collecting, f, False) for f in others]
    switching = (
        notes_first_times,
        finds_the_first,
        changes_its_mode,
        tells_how_it_ended,
        neighbours_are_renewed,
        is_driven_later,
    )
    checks += [partial(check_switching, f) for f in switching]
    checks += [partial(check_table, *table) for table in TABLES[: None if rt.size() == 1 else 1]]
    oracle.run_all((f"{run.args[0].__name__} {k}", run) for k, run in enumerate(checks))
