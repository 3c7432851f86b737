"""kernels/grids.hpy against NumPy, on a number of ranks that has three factors, or on one."""

import runpy
from pathlib import Path

import numpy as np

import hpfpy
import hpfpy_runtime as rt
from hpfpy_runtime.data import exchange, memory
from hpfpy_runtime.place import decision, policy, step
from hpfpy_runtime.plan import accumulation

# Few ranks and small arrays take the ways of large ones: new storage, trees, MPI's all-to-all, and panels.
memory.SMALL = 64
step.ALLGATHER_BYTES = 4096
decision.PLANNING = 0
accumulation.DIRECT_SUMS = exchange.ALL_TO_ALL_PEERS = 2
policy.Policy.streams = lambda self, fetched, operands: fetched > 0

PYTHON = runpy.run_path(str(Path(__file__).parent / "kernels" / "grids.hpy"))
COMPILED = {
    name: hpfpy.jit(PYTHON[name], strict=True)
    for name in ("relax", "spectrum", "product", "square", "sums", "turned")
}
rng = np.random.default_rng(0)


def check(name, *arguments, dists=(None, None), tolerance=0, axes=1):
    """The first result, or else argument, must end up split along at least so many `axes`."""
    given = [
        rt.distribute(a, d) if isinstance(a, np.ndarray) else a
        for a, d in zip(arguments, dists, strict=False)
    ]
    ours, theirs = COMPILED[name](*given), PYTHON[name](*arguments)
    if ours is None:
        ours, theirs = given[0], arguments[0]
    pairs = list(zip(ours, theirs, strict=True)) if isinstance(ours, tuple) else [(ours, theirs)]
    for found, expected in pairs:
        np.testing.assert_allclose(found.gather(), expected, rtol=0, atol=tolerance, err_msg=name)
    assert rt.size() == 1 or len(pairs[0][0].layout.mapping.split) >= axes, (name, pairs[0][0].layout)


def whole_numbers(*shape):
    return rng.integers(9, size=shape).astype(float)


check("relax", rng.random((7, 70, 210)), 20)
check("relax", rng.random((40, 43, 46)), 150, axes=2)
check("relax", rng.random((31, 32, 33)), 3, dists=("BLOCK, BLOCK, BLOCK", None), axes=3)
check("spectrum", rng.random((36, 40, 30)) + 0j, tolerance=1e-9)
check("spectrum", rng.random((6, 6, 6000)) + 0j, dists=["BLOCK, BLOCK, *"], tolerance=1e-8)
check("product", whole_numbers(701, 699), whole_numbers(699, 710), axes=2)
check("square", whole_numbers(701, 699), axes=2)
check("sums", whole_numbers(9001, 7), whole_numbers(500, 50, 19), axes=0)
check("sums", whole_numbers(900, 700), whole_numbers(500, 3, 900), dists=("CYCLIC, *", "BLOCK, *, BLOCK"))
check("turned", rng.random((50, 61)), axes=2)
