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
