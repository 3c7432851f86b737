"""Factorizations, relaxations and dynamic programming as graphs of tiles, against CPython."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    from hpfpy.build import build

    directory = tmp_path_factory.mktemp("wavefronts")
    build(TESTS / "kernels" / "wavefronts.hpy", directory)
    return directory / "wavefronts.py"


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_task_graphs_match_numpy(module, mpi, ranks):
    # Where a send returns only once it is received, an order that relied on MPI's buffers would hang.
    env = {"HPFPY_SYNCHRONOUS_SENDS": int(ranks > 2)}
    mpi(ranks, TESTS / "wavefront_checks.py", module, env=env, timeout=600)


def test_factorizations_dealt_round_a_grid_match_numpy(module, mpi):
    mpi(
        8,
        TESTS / "wavefront_checks.py",
        module,
        "--lattices",
        env={"HPFPY_SYNCHRONOUS_SENDS": 1},
        timeout=600,
    )


FREEING = """
import numpy as np, hpfpy, hpfpy_runtime as rt
from hpfpy_runtime.plan.tasks import actions

actions.FREE_ABOVE = 0


def gather_and_sweep(w, a, rows):
    n, out = len(w), np.zeros(len(rows))
    for _ in range(2):
        out += w[rows, n // 2]
        for i in range(1, n):
            for j in range(1, n):
                a[i, j] = 0.5 * (a[i - 1, j] + a[i, j - 1]) + w[n - 1 - i, j]
    return out


w, a = (rt.distribute(np.ones((1500, 1500)), "BLOCK, *") for _ in range(2))
out = hpfpy.jit(gather_and_sweep)(w, a, np.random.default_rng(0).integers(0, 1500, 5000))
assert (out.gather() == 2).all()
"""


def test_ghosts_are_fetched_again_once_a_graph_has_freed_them(mpi):
    mpi(2, FREEING, env={"HPFPY_CFLAGS": "-O0"})
