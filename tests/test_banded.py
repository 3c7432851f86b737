"""`spsolve` by band routines gives SciPy's solutions, and leaves it the systems that are its own."""

import warnings

import numpy as np
import pytest
import scipy.sparse as sparse
from scipy.sparse.linalg import spsolve

from hpfpy_runtime.library import banded

RIGHT = np.random.default_rng(0).normal(size=1200)
SHUFFLED = np.random.default_rng(1).permutation(1200)


def mesh(wind=0.0, shift=0.0):
    lines = [sparse.diags([-1 - wind, 2 + wind + shift, -1], [-1, 0, 1], (n, n)) for n in (20, 60)]
    return sparse.kronsum(*lines).tocsr()


def with_entry(matrix, row, column, value):
    changed = matrix.tolil()
    changed[row, column] = value
    return changed.tocsr()


NARROW = {
    "definite": mesh(),
    "negative": -mesh().tocsc(),
    "indefinite": mesh(shift=-0.3),
    "by rows": mesh(wind=0.5),
    "by columns": sparse.csc_array(mesh(wind=0.5)),
    "shuffled": mesh(wind=0.5)[SHUFFLED][:, SHUFFLED],
    "with a penalty": (sparse.diags(np.arange(1200) < 1199, dtype=float) @ mesh()).tocsr()
    + sparse.csr_matrix(([1e30], ([1199], [1199]))),
    "huge": mesh(wind=0.5) * 1e160,
    "one more entry below": with_entry(mesh(), 9, 2, 0.5),
    "one more entry above": with_entry(mesh(), 2, 9, 0.5),
}
OTHERS = {
    "floating": (mesh() - sparse.diags(mesh() @ np.ones(1200))).tocsr(),
    "singular": (sparse.diags(np.arange(1200.0)) @ mesh()).tocsr(),
    "not finite": with_entry(mesh(), 5, 5, np.nan),
    "wide": (mesh() + sparse.random(1200, 1200, 0.002, random_state=0)).tocsr(),
    "complex": mesh() * 1j,
}


@pytest.fixture(autouse=True)
def forget_patterns():
    banded._latest.clear()


@pytest.mark.parametrize("name", NARROW)
def test_narrow_systems_are_solved_without_superlu(name):
    expected = spsolve(NARROW[name], RIGHT)
    actual = banded.solve(NARROW[name], RIGHT)
    np.testing.assert_allclose(actual, expected, atol=1e-11 * abs(expected).max())


@pytest.mark.parametrize("name", OTHERS)
def test_the_rest_is_left_to_scipy(name):
    with warnings.catch_warnings(action="error"):
        assert banded.solve(OTHERS[name], RIGHT) is None


def test_a_script_solves_so_in_its_loops(cli, tmp_path):
    (script := tmp_path / "march.py").write_text(
        "import sys\nimport numpy as np, scipy.sparse as sp\nfrom scipy.sparse.linalg import spsolve\n"
        "A, u = sp.diags([-1., 3., -1.], [-1, 0, 1], (1000, 1000), format='csc'), np.ones(1000)\n"
        "for step in range(40):\n    u = spsolve(A, u)\n"
        "print(round(u[500], 9), 'hpfpy_runtime.library.banded' in sys.modules)\n"
        "spsolve(A.tocoo(), u)\n"
    )
    result = cli("run", script, env={"HPFPY_FORCE_PARALLEL": None})
    assert result.stdout == "1.0 True\n"
    assert "march.py:8: SparseEfficiencyWarning" in result.stderr
