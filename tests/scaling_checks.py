"""The programs of the scaling study against NumPy, on any number of ranks: `mpiexec -n 32 python THIS`."""

import runpy

import numpy as np

import hpfpy
import hpfpy_runtime as rt
from hpfpy.benchmarks import scaling

PYTHON = runpy.run_path(str(scaling.SOURCE))
rng = np.random.default_rng(0)
NODES = 1_100_000
ARGUMENTS = {
    "stencil": lambda: (rng.random((60, 62, 66)), 40),
    "product": lambda: (rng.random((500, 490)), rng.random((490, 510))),
    "fft": lambda: (rng.random((24, 80, 90)) + 0j,),
    "lu": lambda: (rng.random((600, 600)) + 600 * np.eye(600),),
    "mesh": lambda: (
        rng.random(NODES),
        rng.integers(NODES, size=NODES),
        np.arange(NODES + 1),
        rng.random(NODES),
        2,
    ),
}


def mesh(data, indices, indptr, x, steps):
    """For one entry in each row, without a million turns of a loop in Python."""
    for _ in range(steps):
        x[:] = data * x[indices]


for name, make in ARGUMENTS.items():
    theirs = make()
    ours = [rt.distribute(a) if np.ndim(a) else a for a in theirs]
    with rt.stats() as stats:
        result = hpfpy.jit(PYTHON[name], strict=True)(*ours)
    changed = 3 if name == "mesh" else 0
    found = (ours[changed] if result is None else result).gather(root=0)
    if rt.rank() == 0:
        expected = (mesh if name == "mesh" else PYTHON[name])(*theirs)
        np.testing.assert_allclose(found, theirs[changed] if expected is None else expected, 1e-11, 1e-9)
        print(f"{name} matches on {rt.size()} ranks, of which the first sent {stats.messages} messages")
