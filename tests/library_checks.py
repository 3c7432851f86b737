"""Libraries' calls at awkward sizes against NumPy and SciPy, and what they send. Runs on every rank.

Arguments choose checks by name.
"""

import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import oracle
import scipy.fft
import scipy.sparse

import hpfpy
import hpfpy_runtime as rt
from hpfpy_runtime.data import exchange
from hpfpy_runtime.execute import queue
from hpfpy_runtime.job import threads
from hpfpy_runtime.library import draws

SOURCE = runpy.run_path(str(Path(__file__).parent / "kernels" / "libraries.hpy"))
COMPILED = {name: hpfpy.jit(value) for name, value in SOURCE.items() if type(value) is type(oracle.load)}


def normal(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def matches(name, make, dist=None):
    return oracle.check(COMPILED[name], SOURCE[name], make, 1e-11, dist=dist)


def lines(n):
    """With ties, infinities and NaNs."""
    v = np.round(normal(n), 1)
    v[3::17], v[5::29] = np.nan, -np.inf
    return v, (normal(n) * 9).astype(np.int16)


def singular(n):
    m = normal(9, n, n)
    m[7] = 0
    return (m,)


def transform_takes_one_transposition():
    shape, steps = (24, 24, 24), 3
    stats = matches("round_trip", lambda: (normal(*shape), steps), lambda ndim: "BLOCK, *, *")
    share = 24 * 24 * 13 * 16 / rt.size()
    assert stats.bytes <= 2 * steps * share * (1 - 1 / rt.size()) + 1000, stats


def transforms_reuse_dead_operands():
    """The first spectrum is dead once it is inverted, but the second is returned."""
    with mock.patch.object(
        rt.Transform, "__call__", autospec=True, side_effect=rt.Transform.__call__
    ) as call:
        matches("there_and_back", lambda: (normal(6, 10),))
    assert len({each.args[1] for each in call.call_args_list}) == 3


def transpositions_are_batched():
    """Three inverse transforms take one message to each peer."""
    with rt.engine.record() as events:
        matches("gradient", lambda: (normal(48, 48), normal(48, 1)), lambda ndim: "BLOCK, *")
    moved = [event.reorganizations for event in events if isinstance(event, rt.engine.Transfer)]
    assert rt.size() == 1 or [count for count in moved if count] == [1, 3], moved


def one_matrix(n, shift):
    return (np.tril(normal(n, n)) + shift * np.eye(n),)


def pythons_transforms_have_the_cores():
    """SciPy asks for its default number of workers whenever it transforms."""
    seen, transform = [], scipy.fft.fft

    def fft(*args, **keywords):
        seen.append(scipy.fft.get_workers())
        return transform(*args, **keywords)

    with mock.patch.object(scipy.fft, "fft", fft), mock.patch.object(threads, "_own_share", lambda: 2):
        for n in 256, 8:
            oracle.outcome(COMPILED["analytic_signal"], [normal(n, n)])
    assert seen == [2, 1], seen


def transform_by_pencils():
    """No rank gets more than about its share of any stage."""
    with rt.engine.record() as events:
        matches("round_trip", lambda: (normal(24, 24, 24), 1), lambda ndim: "BLOCK, BLOCK, *")
    stages = [
        e for e in events if isinstance(getattr(e, "region", None), rt.Transform) and hasattr(e, "space")
    ]
    assert len(stages) == 6
    assert all(e.positions[rt.rank()] <= len(e.space[0]) * len(e.space[1]) / 3 for e in stages)


@mock.patch("hpfpy_runtime.data.memory.SMALL", 1 << 20)
def runs_without_python(name, make):
    """Further rounds of the loop add no launches, unless large arrays get new storage in each."""
    counts = []
    for steps in (40, 80):
        with mock.patch.object(
            queue.Queue, "launch", autospec=True, side_effect=queue.Queue.launch
        ) as launch:
            actual = COMPILED[name](*make(), steps)
        oracle.assert_same(actual, SOURCE[name](*make(), steps), 1e-11)
        counts.append(launch.call_count)
    assert counts[1] < 1.5 * counts[0], counts


def lines_of_every_length():
    """Each radix, a prime too large for any, and lines that are cut short or padded."""
    for n in (1, 2, 3, 8, 12, 20, 45, 98, 131, 1024, 1031):
        for shape in ((n,), (n // 2 + 3,), (n + 2, 2), (19, max(n - 1, 2)))[: 4 if n < 200 else 3]:
            matches(
                "every_form", lambda n=n, shape=shape: (normal(*shape), normal(*shape) * (1 + 2j) + 1j, n)
            )


def filter_sends_only_its_halo():
    stats = matches("smooth", lambda: (normal(200, 50),), lambda ndim: "BLOCK, *")
    assert stats.bytes <= 2 * 5 * 50 * 8 + 1000, stats


def draws_are_numpys(name, make, shape):
    ours, theirs = make(5), make(5)
    for generator in (ours, theirs):  # This leaves half a word over, or a normal draw.
        generator.random(1, np.float32) if name == "draws" else generator.randn()
    with rt.stats() as stats:
        oracle.assert_same(COMPILED[name](ours, shape), SOURCE[name](theirs, shape))
    assert not stats.interpreted
    states = [g.bit_generator.state if name == "draws" else g.get_state(legacy=False) for g in (ours, theirs)]
    assert repr(states[0]) == repr(states[1])


def common_draws_are_not_left_to_numpy():
    with mock.patch.object(draws, "draw", side_effect=AssertionError):
        draws_are_numpys("draws", np.random.default_rng, 50)
        draws_are_numpys("legacy_draws", np.random.RandomState, 50)


def permutations_are_made_in_c(make):
    with mock.patch.object(draws, "draw", side_effect=AssertionError if rt.size() == 1 else draws.draw):
        matches("shuffles", lambda: (make(3), np.arange(2600)))


def draws_in_a_loop():
    def make():
        np.random.seed(3)
        return np.random.default_rng(4), 5000, 40

    with mock.patch.object(rt.Draw, "draw", autospec=True, side_effect=rt.Draw.draw) as draw:
        oracle.assert_same(COMPILED["walk"](*make()), SOURCE["walk"](*make()))
    assert {call.args[0].key[0] for call in draw.call_args_list} == {False, True}, "both are compiled"
    after = np.random.random()
    COMPILED["walk"](*make())
    assert np.random.random() == after


def draws_beside_a_failure():
    good, bad = np.arange(4), np.array([0, 1, 9, 3])
    for name, *args in [
        ("gathers_and_draws", good, bad),
        ("gathers_and_draws", bad, good),
        ("draws_and_divides", 0.0),
    ]:
        ours, theirs = np.random.default_rng(1), np.random.default_rng(1)
        for module, rng in (COMPILED, ours), (SOURCE, theirs):
            _, error = oracle.outcome(module[name], (rng, np.ones(4), *args))
            assert isinstance(error, IndexError | ZeroDivisionError), error
        assert ours.random() == theirs.random()


def sparse(kind, rows=23, columns=17):
    """With empty rows, and elements that are given twice."""
    i, j = np.random.default_rng(0).integers((rows - 3, columns), size=(60, 2)).T
    return kind((normal(60), (i, j)), (rows, columns)), normal(17, 3), normal(rows, 3).astype(np.float32)


def sparse_product_sends_only_ghosts():
    n = 6000
    matrix = scipy.sparse.diags_array([1.0, 4.0, 1.0], offsets=[-1, 0, 1], shape=(n, n), format="csr")
    few, many = (matches("iterate", lambda steps=steps: (matrix, normal(n), steps)) for steps in (2, 12))
    assert many.bytes - few.bytes <= 10 * 4 * 8, (few, many)
    with rt.engine.record() as events:
        matches("iterate", lambda: (matrix, normal(n), 5))
    kinds = [event.kind for event in events if isinstance(event, rt.engine.Transfer)]
    assert kinds.count("inspect") == (rt.size() > 1), kinds
    matches("solve", lambda: (matrix, normal(n)))
    runs_without_python("iterate", lambda: (matrix / 2, normal(n)))


def checks():
    for shape in (1, 2, 100_003, (3, 7), (5, 256)):
        yield "PCG64", partial(draws_are_numpys, "draws", np.random.default_rng, shape)
        yield "MT19937", partial(draws_are_numpys, "legacy_draws", np.random.RandomState, shape)
    for name, kind in (("draws", np.random.Generator), ("legacy_draws", np.random.RandomState)):
        yield (
            "Philox",
            partial(draws_are_numpys, name, lambda k, kind=kind: kind(np.random.Philox(k)), (3, 7)),
        )
    yield "NumPy's draws", partial(matches, "numpys_draws", lambda: (np.random.default_rng(2), (9, 5)))
    yield "own draws", common_draws_are_not_left_to_numpy
    if rt.size() == 1:
        yield (
            "steady draws",
            partial(runs_without_python, "wander", lambda: (np.random.default_rng(1), (3, 256))),
        )
    for make in np.random.default_rng, np.random.RandomState:
        yield "permutations", partial(permutations_are_made_in_c, make)
    yield "draws in a loop", draws_in_a_loop
    yield "draws beside a failure", draws_beside_a_failure
    yield (
        "growing",
        partial(matches, "growing", lambda: (np.random.default_rng(0), normal(30, 30), np.zeros((24, 4)))),
    )
    for kind in (scipy.sparse.csr_array, scipy.sparse.csc_matrix, scipy.sparse.coo_array):
        yield kind.__name__, partial(matches, "products", partial(sparse, kind))
    yield "sparse mismatch", partial(matches, "products", partial(sparse, scipy.sparse.csr_array, 23, 18))
    yield "ghosts", sparse_product_sends_only_ghosts
    for m, n in ((2, 3), (13, 7), (67, 130)):
        yield "transforms", partial(matches, "transforms", lambda m=m, n=n: (normal(m, n), normal(3, m, n)))
        yield "along axes", partial(matches, "along_axes", lambda m=m, n=n: (normal(m, n), normal(m, 3, n)))
        yield "stacks", partial(matches, "stacks", lambda m=m: (normal(m, 4, 4),))
        yield "statistics", partial(matches, "statistics", lambda m=m, n=n: (normal(m, n),))
        yield "special", partial(matches, "special", lambda m=m, n=n: (normal(m, n),))
        yield "filters", partial(matches, "filters", lambda m=m, n=n: (normal(m, n), 3))
    for n in (2, 41, 5003):
        yield "orders", partial(matches, "orders", partial(lines, n))
    # A sample of a line that repeats with its stride misses the value.
    for v in lines(5003)[0], lines(5003)[1], np.arange(5004.0) % 2 + normal(5004) / 9, np.sort(normal(41)):
        for k in 1, len(v) * 2 // 3, len(v) * 19 // 20, -1:
            yield "partitions", partial(matches, "partitions", lambda v=v, k=k: (v.copy(), k))
    with mock.patch.object(exchange, "MESSAGE_BYTES", 64):  # It stands for the 32 bits of MPI's counts.
        yield "orders in short messages", partial(matches, "orders", partial(lines, 203))
    yield "long line", partial(matches, "long_line", lambda: (normal(256 * 257),))
    yield "small products", partial(matches, "small_products", lambda: (normal(9, 3, 3), np.arange(9)[::-1]))
    yield "cyclic", partial(matches, "orders", partial(lines, 41), lambda ndim: "CYCLIC")
    yield (
        "cyclic filters",
        partial(matches, "filters", lambda: (normal(13, 7), 4), lambda ndim: "CYCLIC(2), *"),
    )
    for n in 4, 5:  # Tiny matrices are solved inline.
        yield "one rank's error", partial(matches, "stacks", partial(singular, n))
    for make in lambda: (normal(9, 2, 2),), partial(singular, 2):
        yield "inverses in a loop", partial(matches, "inverses_in_a_loop", make)
    for shift in 99, -99:  # The larger matrix is factored by tiles.
        n = 1003 if rt.size() == 2 else 261
        yield "one matrix", partial(matches, "one_matrix", partial(one_matrix, n, shift))
    yield "images", partial(matches, "images", lambda: (normal(23, 19), normal(4, 5)))
    yield "reuse", transforms_reuse_dead_operands
    yield "batches", transpositions_are_batched
    if rt.size() == 1:
        yield "workers", pythons_transforms_have_the_cores
    yield "transposition", transform_takes_one_transposition
    yield "steady transforms", partial(runs_without_python, "round_trip", lambda: (normal(6, 8, 10),))
    yield "lengths", lines_of_every_length
    if rt.size() == 4:
        yield "pencils", transform_by_pencils
    yield "halo", filter_sends_only_its_halo


if __name__ == "__main__":
    oracle.run_all(check for check in checks() if not sys.argv[1:] or check[0] in sys.argv[1:])
