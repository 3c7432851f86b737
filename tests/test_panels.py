"""Large matrix products go by panels, on a grid of ranks."""

import pytest

from hpfpy.report.explanation import machine_for, report
from hpfpy.report.subjects import Question, subjects

CHECK = """
import numpy as np
import hpfpy
import hpfpy_runtime as rt
from hpfpy_runtime.data import trace
from hpfpy_runtime.place import costs, decision, policy

costs.crowds = policy.crowds = lambda nbytes, operands, size: nbytes > 0
decision.PLANNING = 0
kinds = []

@hpfpy.jit
def products(a, b, c):
    return a @ b, c.T[1:] @ b[:, ::-2], a @ b @ b.T, a.T @ a, c[:, :3] @ c[:3]

for m, k, n in (23, 17, 29), (3, 40, 9):
    arrays = [np.random.default_rng(0).integers(9, size=shape) / 4 for shape in [(m, k), (k, n), (k, m)]]
    for dists in [
        ("BLOCK, *", "BLOCK, *", "BLOCK, *"),
        ("*, BLOCK", "BLOCK, BLOCK", "CYCLIC(2), *"),
        ("*, *", "*, CYCLIC", "BLOCK, *"),
    ]:
        given = list(map(rt.distribute, arrays, dists))
        with trace.record() as events, rt.stats() as stats:
            results = products(*given)
        transfers = [event for event in events if isinstance(event, trace.Transfer)]
        kinds += [event.kind for event in transfers]
        assert sum(event.traffic.loads[rt.rank()].sent for event in transfers) == stats.bytes
        for ours, theirs in zip(results, products.python(*arrays)):
            np.testing.assert_array_equal(ours.gather(), theirs)
assert kinds.count("panels") >= 12, kinds
"""


@pytest.mark.parametrize("ranks", [3, 4])
def test_products_by_panels_match_numpy(mpi, ranks):
    mpi(ranks, CHECK, timeout=60)


def test_no_rank_holds_a_whole_factor(tmp_path):
    (source := tmp_path / "product.hpy").write_text("def product(a, b):\n    return a @ b\n")
    n, ranks = 32768, 256
    with subjects(Question(str(source), [f"product(float64[{n}, {n}], float64[{n}, {n}])"])) as (subject,):
        found = report(subject.rehearsal, machine_for(ranks))
    matrix = 8 * n * n
    assert found.memory < 3 * (3 * matrix / ranks)
    assert found.total("bytes") < 2 * 16 * matrix  # Each element goes along a row or a column of the grid.
