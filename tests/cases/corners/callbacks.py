import numpy as np
import functools, pickle
from scipy.optimize import basinhopping, brentq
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
print((pickle.loads(pickle.dumps(LinearOperator((3, 3), mv, dtype=float))) @ np.ones(3)).tolist())
def hop(v):
    return v + hop.stepsize * np.sin(9 * v)
hop.stepsize = 0.5
basinhopping(lambda v: ((v - 1) ** 2).sum(), [3.0], niter=4, take_step=hop, interval=2, seed=1)
print(hop.stepsize, round(brentq(lambda c, g: c - (g is f), 0, 2, args=f), 8))
