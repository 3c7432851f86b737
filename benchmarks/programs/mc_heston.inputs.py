import numpy as np


def make(paths, steps):
    return np.linspace(80, 120, 5), paths, steps, 3


def inputs():
    return [(np.array([90.0, 100, 110]), 1001, 12, 1), (np.array([95.0, 105]), 377, 5, 2)]


def large():
    return make(500000, 60)
