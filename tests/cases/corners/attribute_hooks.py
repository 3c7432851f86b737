import numpy as np
from collections import Counter
hits = Counter()
class Model:
    def __init__(self):
        self._u = np.ones(3000)
    @property
    def dt(self):
        hits["dt"] += 1
        return 1 / hits["dt"]
    @property
    def u(self):
        hits["get"] += 1
        return self._u
    @u.setter
    def u(self, v):
        hits["set"] += 1
        self._u = np.minimum(v, 5)
    def __getattr__(self, name):
        hits[name] += 1
        return 0.01 * len(name)
class Params(dict):
    def __missing__(self, k):
        hits[k] += 1
        return hits[k] * 0.001
m, p = Model(), Params()
for i in range(40):
    m.u += m.dt * m.u * m.growth - m.dt * p["loss"]
    if i == 25:
        Model.growth = 0.5
print(sorted(hits.items()), round(m._u.sum(), 8), list(vars(m)))
