"""The linear and the dynamic decomposition on paper examples, and against exhaustive search."""

import itertools
import random

import numpy as np
import pytest

from hpfpy.decomposition import linear
from hpfpy.ir import algebra
from hpfpy_runtime.place import selection
from hpfpy_runtime.place.selection import Factor, select


def nest(name, parallel, *references):
    """References are written as "A i j+1": an array and a subscript per axis, such as 2j-1."""
    parsed = []
    for array, *subscripts in map(str.split, references):
        parts = [subscript.partition(next(filter(str.isalpha, subscript))) for subscript in subscripts]
        rows = tuple({loop: int(scale or 1)} for scale, loop, _ in parts)
        parsed.append(linear.Reference(array, rows, tuple(int(offset or 0) for _, _, offset in parts)))
    return linear.Nest(name, tuple(parallel), tuple(parsed))


def solutions(*nests):
    return [direction.scales for direction in linear.decompose(nests)]


ROW_SWEEP = nest("rows", "i", "A i j", "A i j-1")
COLUMN_SWEEP = nest("columns", "j", "A i j", "A i-1 j")


def test_jacobi_splits_either_axis_and_its_offsets_become_halos():
    jacobi = nest("n", "ij", "B i j", "A i-1 j", "A i+1 j", "A i j-1", "A i j+1")
    rows, columns = linear.decompose([jacobi])
    assert rows.scales == {"B": {0: 1}, "A": {0: 1}, "n": {"i": 1}}
    assert columns.scales == {"B": {1: 1}, "A": {1: 1}, "n": {"j": 1}}
    assert rows.offsets == columns.offsets == dict.fromkeys("ABn", algebra.ZERO)


def test_each_sweep_has_a_layout_but_both_together_have_none():
    assert [found["A"] for found in solutions(ROW_SWEEP)] == [{0: 1}]
    assert [found["A"] for found in solutions(COLUMN_SWEEP)] == [{1: 1}]
    assert solutions(ROW_SWEEP, COLUMN_SWEEP) == []


def test_a_transposed_operand_is_laid_out_transposed():
    found = solutions(nest("n", "ij", "A i j", "B j i", "C i j"))
    assert [(one["A"], one["B"], one["C"]) for one in found] == [
        ({0: 1}, {1: 1}, {0: 1}),
        ({1: 1}, {0: 1}, {1: 1}),
    ]


def test_an_array_beside_its_own_transpose_needs_a_skewed_layout():
    (direction,) = linear.decompose([nest("n", "ij", "A i j", "B j i", "B i j")])
    assert direction.scales["B"] == {0: 1, 1: 1} and direction.skewed


def test_two_products_are_parallel_only_with_their_right_factors_replicated():
    first, second = ("T i j", "A i k"), ("E i j", "T i k")
    assert solutions(nest(1, "ij", *first, "B k j"), nest(2, "ij", *second, "C k j")) == []
    (found,) = solutions(nest(1, "ij", *first), nest(2, "ij", *second))
    assert found["A"] == found["T"] == found["E"] == {0: 1}


def test_strides_and_shifts_give_exact_scales_and_displacements():
    (direction,) = linear.decompose(
        [nest(1, "i", "fine 2i+1", "coarse i"), nest(2, "i", "coarse 3i", "top i-4")]
    )
    scale = {array: direction.scales[array][0] for array in ("fine", "coarse", "top")}
    assert scale == {"fine": 1, "coarse": 2, "top": 6}

    def home(array, index):
        return scale[array] * index + direction.offsets[array].value

    assert home("fine", 2 * 5 + 1) == home("coarse", 5) and home("coarse", 3 * 7) == home("top", 7 - 4)


def test_unrelated_arrays_are_solved_apart():
    found = solutions(ROW_SWEEP, nest("other", "j", "B i j", "B i-1 j"))
    assert [set(one) for one in found] == [{"A", "rows"}, {"B", "other"}]


@pytest.mark.parametrize("seed", range(20))
def test_null_space_agrees_with_numpy(seed):
    matrix = np.random.default_rng(seed).choice([0, 0, 0, 1, -1, 2], size=(seed % 7 + 1, 7))
    unknowns = [("x", k) for k in range(7)]
    equations = [
        {x: linear.Fraction(int(a)) for x, a in zip(unknowns, row, strict=True) if a} for row in matrix
    ]
    basis = np.array(
        [[vector.get(x, 0) for x in unknowns] for vector in linear.null_space(equations, unknowns)]
    )
    assert len(basis) == 7 - np.linalg.matrix_rank(matrix)
    if len(basis):
        assert not (matrix @ basis.T).any() and np.linalg.matrix_rank(basis.astype(float)) == len(basis)


def total(factors, choices):
    return sum(factor.table[tuple(choices[v] for v in factor.variables)] for factor in factors)


def remap(a, b, price):
    return Factor.of((a, b), [[0, price], [price, 0]])


def test_three_phases_stay_by_rows_where_greedy_joining_would_reorganize_twice():
    runs = [Factor.of((k,), costs) for k, costs in enumerate([(10, 40), (16, 10), (10, 40)])]
    factors = [*runs, remap(0, 1, 5), remap(1, 2, 4)]
    assert select([2, 2, 2], factors) == [0, 0, 0]


def test_the_back_edge_of_a_loop_changes_the_choice():
    chain = [Factor.of((0,), (10, 40)), Factor.of((1,), (16, 10)), remap(0, 1, 5)]
    assert select([2, 2], chain) == [0, 1]
    assert select([2, 2], [*chain, remap(1, 0, 5)]) == [0, 0]


@pytest.mark.parametrize("seed", range(40))
def test_selection_equals_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    sizes = rng.integers(1, 4, 6).tolist()
    scopes = [tuple(rng.choice(6, rng.integers(1, 4), replace=False).tolist()) for _ in range(seed % 10)]
    factors = [
        Factor.of(scope, rng.integers(50, size=[sizes[v] for v in scope]).tolist()) for scope in scopes
    ]
    costs = {choices: total(factors, choices) for choices in itertools.product(*map(range, sizes))}
    assert costs[tuple(select(sizes, factors))] == min(costs.values())


def test_long_loops_are_exact_and_dense_graphs_keep_their_heaviest_edges():
    ring = [Factor.of((0,), (1, 0)), *(remap(k, (k + 1) % 500, 1) for k in range(500))]
    assert select([2] * 500, ring) == [1] * 500

    count, rng = 2 * selection.MAX_TABLE.bit_length(), random.Random(0)
    noise = [
        Factor.of(pair, [[rng.randrange(3), 0], [0, 1]]) for pair in itertools.combinations(range(count), 2)
    ]
    heavy = [Factor.of((0,), (10**6, 0)), *(remap(k, k + 1, 10**6) for k in range(count - 1))]
    assert select([2] * count, noise + heavy) == [1] * count
