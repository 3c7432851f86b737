"""Arrays are current for the user's code, however it comes to be called, and for what libraries hold."""

import io
import sys
from dataclasses import dataclass, field
from types import ModuleType

import numpy as np
from scipy.sparse.linalg import LinearOperator

sys.modules["vendor"] = vendor = ModuleType("vendor")
vendor.__file__ = "site-packages/vendor.py"
exec("""
table = {}
def report(): return u.sum(), table["v"].sum()
class Coupler:
    def __init__(self, parts): self.parts = list(parts)
    def total(self): return sum(part.u.sum() for part in self.parts)
""", vars(vendor))


@dataclass
class Snapshot:
    values: np.ndarray = field(default_factory=lambda: a.copy())


@dataclass
class State:
    x: np.ndarray

    @property
    def x(self):
        return self._x

    @x.setter
    def x(self, value):
        self._x = value.copy()


class Diverged(Exception):
    def __init__(self):
        super().__init__(b.sum())


class Totals:
    def keys(self):
        return ["total"]

    def __getitem__(self, key):
        return c.sum()

    def __iadd__(self, buffer):
        buffer[:] = 0
        return self


def show(total):
    print(total)


x = np.arange(30.0)
a = x * 2
print(Snapshot().values.sum(), State(x * 3).x.sum())
b = x * 4
try:
    raise Diverged
except Diverged as error:
    print(error)
totals = Totals()
c = x * 5
show(**totals)
emptied = x * 6
totals += emptied
print((emptied + 1).sum())

d = e = x
some = [LinearOperator((30, 30), lambda v, s=s: (d + s) * v, dtype=float) for s in (1, 2)]
for _ in range(40):
    last = LinearOperator((30, 30), lambda v: e * v, dtype=float)
d = x * 7
e = x * 8
print(some[0].matvec(x).sum(), last.matvec(x).sum())


def in_a_frame():
    f = x
    for _ in range(40):
        own = LinearOperator((30, 30), lambda v: f * v, dtype=float)
    f = x * 9
    print(own.matvec(x).sum())


in_a_frame()

vendor.u = x * 10
vendor.table["v"] = x * 11
print(vendor.report())
coupler = vendor.Coupler([totals])
totals.u = x * 12
print(coupler.total())

state, file = np.empty(2, object), io.BytesIO()
state[0] = held = x * 13
held += 1
np.save(file, state)
file.seek(0)
print(np.load(file, allow_pickle=True)[0].sum())
