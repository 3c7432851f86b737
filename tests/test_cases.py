"""The pitfalls, the corners of semantics and the whole programs, against NumPy."""

from pathlib import Path

import pytest

TESTS = Path(__file__).parent
FOLDERS = {
    "pitfalls": TESTS / "cases" / "pitfalls",
    "semantics": TESTS / "cases" / "semantics",
    "programs": TESTS.parent / "benchmarks" / "programs",
}

CHECK = """
import sys
from functools import partial
from pathlib import Path

from oracle import check_case, run_all

built, folder = map(Path, sys.argv[1:])
allowed = {"aliased_arguments": None, "fem_cg": None}  # Irregular overlap, and making the sparse matrix.
usual = None if folder.name == "semantics" else False
run_all(
    (name, partial(check_case, folder / f"{name}.hpy", built / f"{name}.py", 1e-11, allowed.get(name, usual)))
    for name in sorted(path.stem for path in folder.glob("*.hpy"))
)
"""


@pytest.mark.parametrize("group", FOLDERS)
def test_cases_match_numpy(group, mpi, tmp_path):
    from hpfpy.build import build

    sources = list(FOLDERS[group].glob("*.hpy"))
    assert len(sources) >= 8
    for source in sources:
        build(source, tmp_path)
    env = {"PYTHONPATH": TESTS, "HPFPY_DEBUG": 1, "HPFPY_CFLAGS": "-O0" if group == "semantics" else None}
    # The first launch fills the cache. The last two have the policy that users get.
    for ranks, forced in [(1, 1), (2, 1), (3, 1), (4, 1), (1, 0), (3, 0)]:
        mpi(ranks, CHECK, tmp_path, FOLDERS[group], env=env | {"HPFPY_FORCE_PARALLEL": forced}, timeout=600)
