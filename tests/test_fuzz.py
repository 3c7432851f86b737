"""Generated programs, under random directives, agree with CPython on one to four ranks.

For a long search, set HPFPY_FUZZ_PROGRAMS to a count, and HPFPY_FUZZ_SEED to any other integer.
If the job ends in a crash or a hang, the case is in `latest.txt` in the test's temporary directory.
"""

import os
import sys
from pathlib import Path

FUZZ = Path(__file__).with_name("fuzz")
PROGRAMS = int(os.environ.get("HPFPY_FUZZ_PROGRAMS", "24"))


def test_generated_programs_match_cpython(mpi, tmp_path):
    seed = os.environ.get("HPFPY_FUZZ_SEED", "0")
    mpi(4, FUZZ / "search.py", tmp_path, PROGRAMS, seed, timeout=400 + 5 * PROGRAMS)


def test_programs_that_once_failed(mpi, tmp_path):
    mpi(4, FUZZ / "regressions.py", tmp_path)


def test_programs_that_mix_python_and_arrays(mpi, tmp_path):
    env = {"HPFPY_CFLAGS": "-O0", "HPFPY_DEBUG": 1}
    run = mpi(3, FUZZ / "mixed.py", "--programs", 8, "--folder", tmp_path, env=env, timeout=300)
    assert "8 programs, of which 0 failed" in run.stdout


def test_programs_whose_numbers_change_type(start):
    run = start([sys.executable, FUZZ / "scalars.py", "--programs", "20"]).finish(timeout=200)
    assert "20 programs, of which 0 failed" in run.stdout


def test_neighbouring_lanes_in_optimized_code(start):
    run = start([sys.executable, FUZZ / "lanes.py", "--programs", "19"]).finish(timeout=200)
    assert "30 programs, of which 0 failed" in run.stdout
