"""Corners of the edge between Python and compiled code that searches have shown."""

from pathlib import Path

import pytest


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("checks", ["edge_checks.py", "lifetime_checks.py", "list_checks.py"])
def test_corners_match_cpython(mpi, ranks, checks):
    mpi(ranks, Path(__file__).with_name(checks), env={"HPFPY_CFLAGS": "-O0", "HPFPY_DEBUG": 1}, timeout=240)
