"""The pitfalls and the whole programs, against NumPy on one to four ranks."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent
FOLDERS = {"pitfalls": TESTS / "cases" / "pitfalls", "programs": TESTS.parent / "benchmarks" / "programs"}

CHECK = """
import sys
from functools import partial
from pathlib import Path

from oracle import check_case, run_all

built, folder = map(Path, sys.argv[1:])
allowed = {"aliased_arguments": None}  # Irregular overlap.
run_all(
    (name, partial(check_case, folder / f"{name}.hpy", built / f"{name}.py", 1e-11, allowed.get(name, False)))
    for name in sorted(path.stem for path in folder.glob("*.hpy"))
)
"""


@pytest.mark.parametrize("group", FOLDERS)
def test_cases_match_numpy_with_nothing_interpreted(group, mpi, tmp_path):
    from hpfpy.build import build

    sources = list(FOLDERS[group].glob("*.hpy"))
    assert len(sources) >= 8
    for source in sources:
        build(source, tmp_path)
    for ranks in (1, 2, 3, 4):  # The first launch fills the cache.
        mpi(ranks, CHECK, tmp_path, FOLDERS[group], env={"PYTHONPATH": TESTS}, timeout=600)
