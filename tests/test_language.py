"""The tables in tests/language: NumPy's functions, ordinary Python and short programs, against CPython."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.mark.parametrize("table", sorted(path.name for path in (TESTS / "language").glob("*.*")))
def test_table_matches_cpython(table, mpi, tmp_path):
    # These test the front end, so the C compiler is spared its optimizations.
    env = {"HPFPY_CFLAGS": "-O0", "HPFPY_DEBUG": 1}
    for ranks in (1, 3):  # The first launch fills the cache.
        mpi(ranks, TESTS / "tables.py", tmp_path, TESTS / "language" / table, env=env, timeout=600)
