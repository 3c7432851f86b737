import numpy as np


def make(paths, steps, seed):
    return np.random.default_rng(seed).standard_normal((steps, 2, paths)), 100.0, 105.0, 0.05, 1.0


def inputs():
    return [make(211, 7, 1)]


def large():
    return make(400_009, 25, 3)
