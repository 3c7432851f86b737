"""Steady loops run from C, and give what the host code would."""

import signal
import sys
import time
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.fixture(scope="module")
def module(tmp_path_factory):
    from hpfpy.build import build

    directory = tmp_path_factory.mktemp("steady")
    build(TESTS / "kernels" / "steady.hpy", directory)
    return directory / "steady.py"


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_steady_loops_match_numpy(module, mpi, ranks):
    mpi(ranks, TESTS / "steady_checks.py", module, env={"HPFPY_CFLAGS": "-O0"})


@pytest.mark.parametrize("forced", [1, 0])  # On a tape, and as direct code.
def test_ctrl_c_ends_a_loop_that_never_would(module, start, forced):
    program = """
import numpy as np, steady
steady.converging(np.ones((9, 9)), np.ones((9, 9)), 1.0)
print(flush=True)
steady.converging(np.ones((9, 9)), np.ones((9, 9)), -1.0)
"""
    job = start(
        [sys.executable, "-c", program],
        {"HPFPY_CFLAGS": "-O0", "HPFPY_FORCE_PARALLEL": forced},
        module.parent,
    )
    job.stdout.readline()
    time.sleep(0.3)
    job.send_signal(signal.SIGINT)
    assert "interrupt" in job.finish(20, check=False).stderr.lower()
