"""Sweeps written as dict and nested comprehensions, with their order of evaluation and their scopes."""

import numpy as np


def run(rate, steps=3):
    print("run", rate, steps)
    u = np.arange(40.0)
    for _ in range(steps):
        u[1:] += rate * u[:-1]
    return u


def named(rate):
    print("name", rate)
    return f"r{rate}"


def sweep(k):
    grid = [[run(k, j).sum() for k in range(k)] for k in range(3) for j in (1, k)]
    merged = [{**{j: k for j in range(k)}, "k": k} for k in range(3)]
    return k, grid, merged, {k % 2: [last := k * j for j in range(2)] for k in range(4)}, last


rate = "outside"
results = {named(rate): run(rate) for rate in (1, 2, 0) if rate}
print(rate, {name: u.sum() for name, u in results.items()}, sweep(7))
lazy = (f"{v:.3g}" for v in run(0.5)[:3])
print("made", {int(v) for v in run(1)[:2]}, *lazy)
