import numpy as np


def make(n, views, iterations):
    """The exact projections of a disc that lies off the centre."""
    angles = np.linspace(0, np.pi, views, endpoint=False)
    bins = 3 * n // 2 + 2
    s = np.arange(bins) - (bins - 1) / 2 - 0.1 * n * np.cos(angles)[:, None]
    return 2 * np.sqrt(np.maximum((0.3 * n) ** 2 - s**2, 0)), angles, n, iterations, 0.01


def inputs():
    return [make(17, 5, 2)]


def large():
    return make(701, 24, 3)
