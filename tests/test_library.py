"""The table of libraries, random draws and sparse matrices, on threads and on ranks."""

from pathlib import Path

TESTS = Path(__file__).parent


def test_calls_match_numpy_and_scipy(mpi):
    for ranks, threads in ((1, 3), (2, 2), (3, 1), (4, 1)):  # The first launch fills the cache.
        env = {"HPFPY_CFLAGS": "-O0", "HPFPY_DEBUG": 1, "HPFPY_THREADS": threads}
        mpi(ranks, TESTS / "library_checks.py", env=env, timeout=400)
