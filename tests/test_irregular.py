"""Irregular references: agreement with NumPy, bytes moved, and solved sets against enumeration."""

import itertools
import math
from functools import cache
from pathlib import Path

import numpy as np
import oracle
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import hpfpy_runtime as rt
from hpfpy.analysis import formulas
from hpfpy.diagnostics import Span
from hpfpy.ir import algebra
from hpfpy.ir.nodes import For, Op, Var
from hpfpy.ir.printing import Printer, describe
from hpfpy.ir.types import INT
from hpfpy_runtime.data import boxes, layout

HERE = Path(__file__).parent
SOURCE = HERE / "kernels" / "irregular.hpy"


@pytest.fixture(scope="module")
def module(cli, tmp_path_factory):
    directory = tmp_path_factory.mktemp("irregular")
    cli("build", SOURCE, "-o", directory)
    return directory / "irregular.py"


@pytest.mark.parametrize("ranks", [3, 2])
def test_results_and_traffic(mpi, module, ranks):
    mpi(ranks, HERE / "irregular_checks.py", module, timeout=400)


def test_renumbered_ghosts_and_sparse_exchanges(mpi, module):
    names = (
        "gather",
        "scatter ",
        "accumulate",
        "diffuse",
        "pull",
        "csr",
        "squares",
        "store_squares",
        "check_a_time",
    )
    mpi(3, HERE / "irregular_checks.py", module, "scaled", *names, timeout=400)


def test_without_symbolic_sets_the_inspector_finds_the_same(cli, mpi, tmp_path):
    cli("build", SOURCE, "-o", tmp_path, "--disable", "symbolic")
    names = ("squares", "store_squares", "smooth_packed", "butterfly", "disabled")
    mpi(3, HERE / "irregular_checks.py", tmp_path / "irregular.py", *names, timeout=400)


def test_one_rank_needs_no_schedule(module):
    x = np.arange(8.0)
    oracle.load(module).scatter(x, np.array([1, -7, 3]), np.array([5.0, 6.0, 7.0]))
    assert x.tolist() == [0, 6, 2, 7, 4, 5, 6, 7]


i, j, m, n = (Var(name, INT, nonnegative=True) for name in "ijmn")
add, mul, sub = algebra.add, algebra.mul, algebra.sub
TRIANGLE = algebra.floordiv(mul(i, add(i, 1)), 2)
POWER = Op("power", (algebra.integer(2), i), INT)

# Each subscript, with the stop of its inner loop if it has one. The outer loop is range(n).
SUBSCRIPTS = [
    (mul(i, i), None),
    (POWER, None),
    (add(mul(i, mul(i, i)), mul(m, i)), None),
    (sub(m, mul(i, i)), None),
    (algebra.floordiv(mul(i, i), 3), None),
    (add(TRIANGLE, j), add(i, 1)),
    (add(mul(i, m), j), m),
    (add(mul(j, n), i), m),
    (add(POWER, j), POWER),
    (sub(mul(add(i, 1), m), mul(j, 2)), m),
]


@cache
def solved(number):
    subscript, stop = SUBSCRIPTS[number]
    loops = [For(i, algebra.ZERO, n, (), Span("", 0, 0, 0, 0))]
    loops += [For(j, algebra.ZERO, stop, (), loops[0].span)] if stop else []
    solution = formulas.solve(subscript, loops, {i: 0, j: 1}, {i, j})
    return compile(Printer().text(solution.code), "solved", "eval")


def compare(number, sizes, cover, within, extent):
    """The elements `within` an axis that `cover` touches: as solved, and by running the loops."""
    subscript, stop = SUBSCRIPTS[number]
    found = eval(solved(number), {"rt": rt, "math": math, **sizes}).elements(cover, within, extent)
    expected = set()
    for outer in map(int, itertools.chain(*cover[0])):
        count = eval(describe(stop), {"i": outer, **sizes}) if stop else 1
        inner = (int(k) for k in itertools.chain(*cover[1]) if k < count) if stop else [0]
        values = (eval(describe(subscript), {"i": outer, "j": k, **sizes}) for k in inner)
        expected |= {value % extent for value in values if -extent <= value < extent}
    listed = [int(element) for piece in found for element in piece]
    assert listed == sorted(element for element in expected if element in within)
    return listed


FORMATS = st.sampled_from(["BLOCK", "CYCLIC", "CYCLIC(3)", "*"])


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(0, len(SUBSCRIPTS) - 1),
    st.fixed_dictionaries({"n": st.integers(1, 7), "m": st.integers(0, 9)}),
    st.integers(1, 150),
    st.integers(1, 6),
    st.tuples(FORMATS, FORMATS, FORMATS),
)
def test_solved_sets_equal_enumeration(number, sizes, extent, ranks, formats):
    positions = layout.parse(", ".join(formats[:2]), (sizes["n"], 64), ranks)
    owners = layout.parse(formats[2], (extent,), ranks)
    for rank, peer in itertools.product(range(ranks), repeat=2):
        share, (owned,) = positions.owned(rank), owners.owned(peer)
        if boxes.volume(share) and len(owned):
            compare(number, sizes, [(axis,) for axis in share], boxes.bounds(owned), extent)


@pytest.mark.parametrize("edge", [-1, 0, 1])
@pytest.mark.parametrize(
    ("number", "row"), [(0, 2**27 + 1), (0, 2**30 + 3), (1, 57), (2, 2**19 + 1), (5, 2**29 + 1)]
)
def test_solved_sets_are_exact_past_double_precision(number, row, edge):
    sizes = {"n": row + 3, "m": 5}
    value = eval(describe(SUBSCRIPTS[number][0]), {"i": row, "j": 0, **sizes})
    assert value > 2**53
    cover = [(range(row - 2, row + 3),), (range(2),)]
    below = compare(number, sizes, cover, range(value + edge), 2**62)
    above = compare(number, sizes, cover, range(value + edge, 2**62), 2**62)
    assert value in (below if edge > 0 else above)
