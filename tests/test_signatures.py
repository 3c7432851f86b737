"""A sample of the forms in tests/signatures. `python tests/forms.py` runs them all."""

import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent


@pytest.mark.parametrize("table", ["forms.txt", "libraries.txt"])
def test_sample_of_forms_matches_numpy(table, start):
    options = ["--table", TESTS / "signatures" / table, "--share", "0.012"]
    start([sys.executable, TESTS / "forms.py", *options]).finish(timeout=400)
