import numpy as np
import functools
from scipy.optimize import brentq
from scipy.sparse.linalg import LinearOperator, cg
x = np.linspace(0, 1, 3000); scratch = np.empty_like(x); calls = []
def f(c):
    scratch[:] = x
    for _ in range(10):
        scratch[:] = np.tanh(scratch + c)
    calls.append(c)
    return scratch.mean() - 0.6
print(round(brentq(f, 0, 1), 8), round(scratch[0], 8), calls[:2])
def mv(v):
    out = 4 * v
    out[1:] -= v[:-1]; out[:-1] -= v[1:]
    return out
seen = []
sol, info = cg(LinearOperator((3000, 3000), mv, dtype=float), x, callback=lambda v: seen.append(v.sum()))
print(info, len(seen), round(seen[1], 8), round(sol.sum(), 8))
def key(k):
    x[:] = np.roll(x, k)
    return x[0]
print(sorted(range(100, 2000, 200), key=key))
print(round(functools.reduce(lambda s, k: np.add(s, x * k, out=s), range(30), scratch).sum(), 5))
