"""Libraries reach arrays later, through the functions and lists that they were given."""

import numpy as np
from scipy.integrate import quad
from scipy.optimize import OptimizeResult

t = np.arange(30.0) * 2


@np.errstate(all="ignore")
def scaled(x):
    return x * t[-1]


t += 1
print(quad(scaled, 0, 1)[0])

history = []
result = OptimizeResult(history=history)
history.append(t[:4] * 2)
print(result)

u = t + 1
pick = np.frompyfunc(lambda i: u[i], 1, 1)
u += 1
print(pick([1, 2]))

v = t + 1
np.set_printoptions(formatter={"float": lambda x: f"{x / v[20]:g}"})
ones = np.ones(2)
v += 1
print(ones)
