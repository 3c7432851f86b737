import numpy as np


def make(n, m, sweeps, seed):
    rng = np.random.default_rng(seed)
    spins = rng.choice(np.array([-1, 1], dtype=np.int8), (n, m))
    return spins, rng.integers(1, 2**32, (n, m), dtype=np.uint32), 0.44, sweeps, sweeps // 2


def inputs():
    return [make(14, 18, 6, 1)]


def large():
    return make(1502, 1498, 16, 3)
