import numpy as np


def make(n, steps, seed):
    rng = np.random.default_rng(seed)
    excitatory = rng.random(n) < 0.8
    weights = rng.random((n, n)) * np.where(excitatory, 0.5, -1.0) * min(1, 1000 / n)
    return weights, excitatory, 6 + 5 * rng.standard_normal((steps, n)), 1.0, 0.002


def inputs():
    return [make(37, 25, 1)]


def large():
    return make(2003, 40, 3)
