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

built, folder, *sources = map(Path, sys.argv[1:])
allowed = {"aliased_arguments": None, "fem_cg": None}  # Irregular overlap, and making the sparse matrix.
usual = None if folder.name == "semantics" else False
run_all(
    (name, partial(check_case, folder / f"{name}.hpy", built / f"{name}.py", 1e-11, allowed.get(name, usual)))
    for name in (path.stem for path in sources)
)
"""


@pytest.mark.parametrize("group", FOLDERS)
def test_cases_match_numpy(group, mpi, tmp_path):
    from hpfpy.build import build

    sources = sorted(FOLDERS[group].glob("*.hpy"))
    assert len(sources) >= 8
    for source in sources:
        build(source, tmp_path)
    env = {"PYTHONPATH": TESTS, "HPFPY_DEBUG": 1, "HPFPY_CFLAGS": "-O0" if group == "semantics" else None}
    # As (ranks, forced). Every case gets the first launches, and one of the others in turn.
    everywhere, in_turn = [(1, 1), (3, 1), (1, 0), (3, 0)], [(2, 1), (4, 1)]
    if group == "programs":
        everywhere, in_turn = [(1, 0), (3, 1)], [(1, 1), (2, 1), (4, 1), (3, 0)]
    launches = [(launch, sources) for launch in everywhere]
    launches += [(launch, sources[k :: len(in_turn)]) for k, launch in enumerate(in_turn)]
    for (ranks, forced), chosen in launches:
        settings = env | {"HPFPY_FORCE_PARALLEL": forced}
        mpi(ranks, CHECK, tmp_path, FOLDERS[group], *chosen, env=settings, timeout=600)
