"""Corners of the edge between Python and compiled code that searches have shown."""

from pathlib import Path

import pytest


@pytest.mark.parametrize("ranks", [1, 3])
def test_corners_match_cpython(mpi, ranks):
    mpi(ranks, Path(__file__).with_name("edge_checks.py"), env={"HPFPY_CFLAGS": "-O0", "HPFPY_DEBUG": 1})
