"""Small functions that are called often go straight to C, and do all that Python would have done."""

import sys
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
QUICK = {"HPFPY_CFLAGS": "-O0", "HPFPY_DEBUG": 1}


def test_calls_match_cpython(start):
    start([sys.executable, TESTS / "shortcut_checks.py"], QUICK | {"HPFPY_TEST_SHORTCUTS": 1}).finish(
        timeout=300
    )


SCRIPT = """
import numpy as np
from scipy import integrate
from scipy.optimize import brentq

RATES = np.linspace(1, 2, 80)


def slope(t, y, drive=0.5):
    u, v = y.reshape(2, -1)
    du = RATES * (np.roll(u, 1) - u) + drive * np.cos(t) - u * v**2
    return np.stack([du, 0.1 * (u - v) * np.exp(-u * u)]).ravel()


def excess(x, w):
    z = np.tanh(x * w) + np.sqrt(w) * x
    return np.sum(z * np.exp(-w) / (1 + z * z + w * w) + z * w - 0.3 * np.cos(w * x))


class Cart:
    def __init__(self):
        self.x, self.turns = np.array([1.0, 0.0, 0.3, 0.1]), 0

    def pull(self, x):
        return np.array([x[1], -np.sin(x[0]) + x[2], x[3], -x[2]]) - 0.01 * x

    def advance(self):
        half = self.x + 0.005 * self.pull(self.x)
        half = self.x + 0.005 * self.pull(half)
        self.x, self.turns = self.x + 0.01 * self.pull(half), self.turns + 1


def logged(cart, log):
    cart.advance()
    log[str(cart.turns % 7)] = f"{cart.x[0]:.8f}"


def energy(shift):
    w = np.sin(RATES + shift) ** 2
    return (np.cumsum(w) * np.diff(w, prepend=0.0) + np.sqrt(w) * np.exp(-w) / (1 + w * w)).mean()


cart, log = Cart(), {}
for k in range(6000):
    logged(cart, log)
print(log, cart.turns)
print(sum(round(energy(k / 3000), 9) for k in range(5000)))
for k in range(300):
    root = brentq(excess, -5, 5, args=(RATES + k / 300,), xtol=1e-13)
print(round(root, 9))
for k in range(30):
    end = integrate.solve_ivp(slope, (0, 3), np.linspace(0, 1, 160), args=(k / 30,), method="BDF").y[:, -1]
print(end[::40].round(3))
"""

COUNTING = f"""
import atexit, collections, sys
sys.path.append({str(TESTS)!r})
import shortened
from hpfpy_runtime.calls import integration, script

shortened.count()
often = lambda: [name for name, n in collections.Counter(shortened.taken).items() if n > 1000]
atexit.register(lambda: print(sorted(often())))
script.launch(sys.argv[1])
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_solvers_generators_and_resting_loops_take_shortcuts(tmp_path, start, mpi, ranks):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (counting := tmp_path / "counting.py").write_text(COUNTING)
    expected = start([sys.executable, script]).finish().stdout.splitlines()
    *actual, taken = mpi(ranks, counting, script, env=QUICK | {"HPFPY_FORCE_PARALLEL": 0}).stdout.splitlines()
    assert actual == expected
    assert taken == str(["advance", "energy", "excess", "slope"])


INTEGRATING = """
import warnings

import numpy as np
from scipy import integrate

calls = []


def swing(t, y, damping):
    angle, speed = y
    return [speed, -np.sin(angle) - damping * speed]


def lowest(t, y, damping):
    return y[0]


def late(t, y, damping):
    return t - 7.5 * np.sign(t)


def logged(t, y):
    calls.append(t)
    return -y


def bursting(t, y):
    if t > 5:
        raise KeyError(round(t, 6))
    return 1j * y + np.abs(y) ** 2 * y


def show(*args, **options):
    found = integrate.solve_ivp(*args, **options)
    print(found.status, found.nfev, found.y.shape, found.y.strides, found.y.dtype, found.t.dtype)
    print(np.round([found.t.sum(), *found.y.sum(1), *map(np.sum, found.t_events or ())], 5))


late.terminal = True
for end in 9, -9:
    show(swing, (0, end), [1, 0], args=(0.1,), rtol=1e-6)
    for count in 4, 3000:
        grid = np.linspace(0, end, count)
        show(swing, (0, end), [1, 0], "DOP853", grid, events=[lowest, late], args=[0.1], max_step=0.5)
show(logged, (0, 9), [1.0], "RK23")
print(len(calls))
for size in 0.5, 0.1:
    try:
        show(bursting, (0, 9), [size + 0j], t_eval=np.arange(9))
    except KeyError as error:
        print(error)
with warnings.catch_warnings(record=True) as caught:
    show(swing, (0, 0.1), [1, 0], args=(0.1,), jac=None)
print(caught[0].filename)
step, integrate.OdeSolver.step = integrate.OdeSolver.step, lambda solver: calls.append(0) or step(solver)
show(swing, (0, 9), [1, 0], args=(0.1,))
print(len(calls))
"""


def test_solve_ivp_takes_its_steps_in_batches(tmp_path, start):
    """A right side with effects, steps that get too small and an error are left to SciPy."""
    (script := tmp_path / "script.py").write_text(INTEGRATING)
    watching = COUNTING.replace("n > 1000", "n > 5").replace(
        "shortened.count()", "shortened.count()\nintegration.STEP_WORK = 10**9"
    )
    (counting := tmp_path / "counting.py").write_text(watching)
    expected = start([sys.executable, script]).finish().stdout.splitlines()
    run = start([sys.executable, counting, script], QUICK | {"HPFPY_FORCE_PARALLEL": 0})
    assert run.finish().stdout.splitlines() == [*expected, "['advance']"]
