"""A sample of NumPy's and CPython's own tests, each under `hpfpy.jit`."""

import re
import sys
from pathlib import Path

SAMPLE = [
    "numpy.lib.test_twodim_base",
    "numpy._core.test_shape_base",
    "cpython.test_scope",
    "cpython.test_raise",
]


def test_a_sample_of_the_installed_suites(start):
    command = [sys.executable, Path(__file__).with_name("suites.py"), *SAMPLE, "--share", 0.2, "--cases", 1]
    counts = start(command, {"HPFPY_CFLAGS": "-O0", "HPFPY_DEBUG": 1}).finish(timeout=300).stdout
    assert int(re.search(r"(\d+) passed", counts)[1]) >= 10
    assert int(re.search(r"(\d+) of those ran compiled code", counts)[1]) >= 5
