"""What tests/test_irregular.py runs on every rank: `irregular_checks.py MODULE [NAME...]`."""

import runpy
import sys
from functools import partial
from pathlib import Path

import numpy as np
import oracle
from mpi4py import MPI

import hpfpy_runtime as rt
from hpfpy_runtime.data import mapping, trace
from hpfpy_runtime.execute import ghosts, renumbering, touches

compiled = oracle.load(sys.argv[1])
source = runpy.run_path(str(Path(__file__).with_name("kernels") / "irregular.hpy"))
RANKS = rt.size()

if "scaled" in sys.argv:  # Small arrays on few ranks take the ways of large ones on many.
    sys.argv.remove("scaled")
    ghosts.SCANNED_RANKS = mapping.FEW_PLACES = renumbering.LEAST_BYTES = touches.SCANNED_BYTES = 0
    renumbering.CHUNK = 7
    renumbering.Numbering.saves_memory = lambda *arguments: rt.rank() != 1


def values(*shape):
    return np.random.default_rng(shape).random(shape)


def indices(count, extent, low=None):
    """With duplicates and, unless `low` is 0, negative ones."""
    return np.random.default_rng([count, extent]).integers(-extent if low is None else low, extent, count)


def matrix(n):
    """CSR arrays, with most of the entries in the first rows."""
    indptr = np.append(0, np.cumsum(np.where(np.arange(n) < n // 4, 12, 1 + np.arange(n) % 2)))
    return values(indptr[-1]), indices(indptr[-1], n, 0), indptr


def out_of_range(count, extent):
    return np.append(indices(count - 1, extent), extent)


CASES = {
    "gather": [
        lambda: (values(23), indices(31, 23)),
        lambda: (values(2), indices(1, 2)),
        lambda: (values(5), indices(0, 5)),
        lambda: (values(40_000), indices(300, 40_000)),
        lambda: (values(23), out_of_range(31, 23)),
    ],
    "gather_rows": [lambda: (values(17, 5), indices(29, 17))],
    "gather_twice": [lambda: (values(23), indices(23, 23))],
    "guarded_gather": [lambda: (values(23), indices(31, 40))],
    "follow_lists": [lambda: (values(23), indices(23, 23))],
    "hop": [lambda: (values(3001), indices(3001, 3001), indices(3001, 3001))],
    "scatter": [
        lambda: (values(11), indices(41, 11), values(41)),
        lambda: (values(40_000), indices(300, 40_000), values(300)),
        lambda: (values(11), out_of_range(41, 11), values(41)),
    ],
    "scatter_rows": [lambda: (values(11, 6), indices(19, 11), values(19, 6))],
    "scatter_columns": [lambda: (values(2, 23), indices(19, 23), values(2, 19))],
    "store_and_update": [lambda: (values(5, 11), indices(19, 11), values(5, 19))],
    "scatter_points": [lambda: (values(11, 6), indices(19, 11), values(19))],
    "scatter_some": [lambda: (values(11), indices(41, 11), values(41))],
    "update_independently": [lambda: (values(23), np.argsort(values(23))[:19], values(19))],
    "accumulate": [
        lambda: (values(11), indices(41, 11), values(41)),
        lambda: (values(40_000), indices(300, 40_000), values(300)),
        lambda: (values(11), -1 - out_of_range(41, 11), values(41)),
    ],
    "histogram": [lambda: (indices(41, 30, 0), values(41)), lambda: (indices(999, 3, 0), values(999))],
    "deposit": [lambda: (values(19), 19 * values(41), 3)],
    "diffuse": [
        lambda: (values(19), indices(41, 19), indices(41, 18), 3),
        lambda: (values(40_000), indices(41, 40_000), indices(41, 39_999), 3),
    ],
    "pull": [lambda: (values(23), indices(23, 23), 4, True)],
    "csr": [lambda: (*matrix(29), values(29), 3), lambda: (*matrix(2), values(2), 2)],
    "csr_slices": [lambda: (*matrix(29), values(29))],
    "csr_vectorized": [lambda: (*matrix(29), values(29))],
    "running_sum": [lambda: (values(31),), lambda: (values(2),), lambda: (values(0),)],
    "select": [lambda: (values(31),), lambda: (np.zeros(7),), lambda: (values(1),)],
    "select_rows": [lambda: (values(13, 6),)],
    "masked": [lambda: (values(31),)],
    "cluster_means": [lambda: (values(31, 3), indices(31, 5, 0), values(6, 3))],
    "squares": [lambda: (values(10), values(100)), lambda: (values(10), values(80))],
    "store_squares": [lambda: (values(10), values(100)), lambda: (values(10), values(80))],
    "powers": [lambda: (values(7), values(70))],
    "smooth_packed": [lambda: (values(92), values(91), 13), lambda: (values(4), values(3), 2)],
    "pack": [lambda: (values(93), values(13, 13))],
    "flat_transpose": [lambda: (values(78), values(77), 7, 11), lambda: (values(5), values(6), 3, -1)],
    "butterfly": [lambda: (values(64), 6)],
}
LAYOUTS = {
    "numpy": None,
    "block": lambda ndim: ", ".join(["BLOCK"] * ndim),
    "cyclic": lambda ndim: ", ".join(["CYCLIC(2)", "*"][:ndim]),
}


def sent(function, *args):
    """The bytes that all ranks send in a call on BLOCK arrays, and the kinds of this rank's transfers."""
    args = [rt.distribute(a, ", ".join(["BLOCK", "*"][: a.ndim])) if np.ndim(a) else a for a in args]
    with rt.distributed(), rt.stats() as stats, trace.record() as events:
        function(*args)
    kinds = [event.kind for event in events if isinstance(event, trace.Transfer)]
    return MPI.COMM_WORLD.allreduce(stats.bytes), kinds


def owner(elements, extent):
    return np.asarray(elements) % extent // -(-extent // RANKS)


def remote(runs_on, elements, extent):
    """The bytes of the distinct elements that ranks touch and do not own."""
    pairs = zip(runs_on, np.asarray(elements) % extent, strict=True)
    return 8 * len({(rank, element) for rank, element in pairs if rank != owner(element, extent)})


def check_a_time_loop_inspects_once_and_moves_distinct_ghosts():
    index = indices(60, 60)
    nbytes, kinds = sent(compiled.pull, values(60), index, 5, False)
    assert nbytes == 5 * remote(owner(range(60), 60), index, 60)
    assert kinds.count("inspect") == 1


def check_indices_changed_in_place_are_inspected_again():
    assert sent(compiled.pull, values(60), indices(60, 60), 5, True)[1].count("inspect") == 5


def check_indices_changed_between_calls():
    x, index = rt.distribute(values(23), "BLOCK"), rt.distribute(indices(31, 23), "BLOCK")
    for _ in range(2):
        np.testing.assert_array_equal(compiled.gather(x, index).gather(), values(23)[index.gather()])
        index.local[...] = (index.local + 9) % 23


def check_edges_move_distinct_nodes():
    left, right, edges = np.arange(90) // 3, indices(90, 30), owner(range(90), 90)
    read = remote([*edges, *edges], [*left, *right], 30)
    updated = remote(edges, left, 30) + remote(edges, right, 30)
    assert sent(compiled.diffuse, values(30), left, right, 4)[0] <= 4 * (read + updated)


def check_only_winning_stores_travel():
    index = indices(90, 20, 0)
    last = dict(zip(index, owner(range(90), 90), strict=True))
    assert sent(compiled.scatter, values(20), index, values(90))[0] == remote(last.values(), [*last], 20)


def check_a_histogram_is_private():
    kinds = sent(compiled.histogram, indices(3000, 4, 0), values(3000))[1]
    assert kinds.count("accumulate") == 2 and "inspect" not in kinds


def check_rows_are_split_by_their_entries():
    data, columns, indptr = matrix(400)
    x = rt.distribute(values(400), "BLOCK")
    compiled.csr(data, columns, indptr, x, 2)
    (rows,) = x.local_slices
    assert (
        abs(indptr[rows.stop] - indptr[rows.start] + rows.stop - rows.start - (len(data) + 400) / RANKS) < 30
    )


def check_a_matrix_moves_once():
    arguments = (*matrix(400), values(400))
    step = sent(compiled.csr, *arguments, 4)[0] - sent(compiled.csr, *arguments, 3)[0]
    assert 0 < step <= 8 * 400 * (RANKS - 1)


def check_formulas_are_not_inspected():
    nbytes, kinds = sent(compiled.squares, values(10), values(100))
    assert nbytes == remote(owner(range(10), 10), np.arange(10) ** 2, 100)
    assert kinds == ["symbolic"]
    for function, arguments in (
        (compiled.smooth_packed, (values(5050), values(5050), 100)),
        (compiled.pack, (values(5050), values(100, 100))),
        (compiled.butterfly, (values(256), 8)),
    ):
        assert {"symbolic"} <= set(sent(function, *arguments)[1]) <= {"symbolic", "halo"}
    assert sent(compiled.smooth_packed, values(5050), values(5050), 100)[0] <= 3 * 8 * 100 * (RANKS - 1)


def disabled():
    nbytes, kinds = sent(compiled.squares, values(10), values(100))
    assert nbytes == remote(owner(range(10), 10), np.arange(10) ** 2, 100)
    assert kinds == ["inspect", "inspected"]


def check_masks_and_running_sums_gather_nothing():
    assert sent(compiled.masked, values(3000))[0] == 0
    assert sent(compiled.running_sum, values(3000))[0] <= 8 * RANKS * (RANKS + 2)
    assert sent(compiled.select, values(3000))[0] < 8 * 100 * RANKS
    assert sent(compiled.cluster_means, values(3000, 3), indices(3000, 5, 0), values(5, 3))[0] < 3000


checks = [
    (
        f"{name} {number} {layout}",
        partial(oracle.check, getattr(compiled, name), source[name], make, 1e-13, False, dist),
    )
    for name, cases in CASES.items()
    for number, make in enumerate(cases)
    for layout, dist in LAYOUTS.items()
]
checks += [(name, run) for name, run in [*globals().items()] if name.startswith("check_") and RANKS > 1]
checks += [("disabled", disabled)] * ("disabled" in sys.argv)
oracle.run_all([pair for pair in checks if not sys.argv[2:] or pair[0].startswith(tuple(sys.argv[2:]))])
