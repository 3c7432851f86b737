import numpy as np


def make(reads, length, states, iterations, seed):
    rng = np.random.default_rng(seed)
    bases = rng.integers(4, size=(reads, length), dtype=np.uint8)
    start, transition = rng.dirichlet(np.ones(states)), rng.dirichlet(np.ones(states), states)
    return bases, start, transition, rng.dirichlet(np.ones(4), states), iterations


def inputs():
    return [make(23, 9, 3, 2, 1)]


def large():
    return make(10_007, 100, 8, 3, 3)
