"""Loops whose hooks gain nothing run as plain Python, unless that takes more gathering than it saves."""

import itertools
import sys
from types import SimpleNamespace

import pytest

from hpfpy_runtime.calls import handover, mirrors, routines


@pytest.mark.parametrize(
    ("apart", "left", "rests"), [(0, 2, True), (80 << 20, 10**6, True), (80 << 20, 2, False)]
)
def test_only_a_long_loop_gathers_large_arrays_to_rest(monkeypatch, apart, left, rests):
    gathers = []
    mirror = SimpleNamespace(nbytes=apart, stale=True, in_place=False)
    monkeypatch.setattr(mirrors, "everyone", lambda: [mirror])
    monkeypatch.setattr(handover, "everything", lambda: gathers.append(apart))
    site = routines.Site(calm=100_000)
    assert (bool(site.burst(0, left)), bool(gathers)) == (rests, rests)


def test_small_gains_among_larger_losses_do_not_keep_a_loop_from_resting():
    site, balances = routines.Site(), itertools.accumulate([-300_000, -300_000, 100_000] * 5)
    assert any(map(site.burst, balances))


SCRIPT = """
import numpy as np


class Rod:
    def __init__(self, n):
        self.u = np.linspace(0, 1, n) ** 2

    def step(self):
        for _ in range(40):
            self.u[1:-1] += 0.25 * np.diff(self.u, 2)
        self.flux = np.diff(self.u)


def drive(rod, seen):
    for k in range(200):
        rod.step()
        for j in range(60):
            seen[str(j)] = f"{rod.flux[k % 3]:.9f}"


for n in (4, 2000):
    drive(Rod(n), seen := {})
    print(seen["1"])
"""

COUNTING = """
import atexit, sys
from hpfpy_runtime.calls import script, stretches

runs, run = [], stretches.run
stretches.run = lambda *args: runs.append(0) or run(*args)
atexit.register(lambda: print(len(runs)))
script.launch(sys.argv[1])
"""


ENSEMBLE = """
import numpy as np


def model(rate, days):
    level = 1.0
    for day in range(days):
        level = level + rate * np.sqrt(level) * np.cos(day) ** 2
        yield level


print(max(model(0.1, 1000)))
print(round(max(map(np.sum, model(np.linspace(0, 0.1, 1_000_000), 200))), 3))
"""


REFINED = """
import numpy as np


def relax(u, rate):
    for _ in range(12):
        u[1:-1] = np.sqrt(rate * (u[2:] + u[:-2]))
        print(end="")
    return u.mean()


for n in (40, 50, 60, 500_000):
    u = np.linspace(0, 1, n)
    for k in range(24):
        mean = relax(u, 0.02 * k)
    print(round(mean, 6))
"""


@pytest.mark.parametrize(
    ("source", "forced"),
    [(SCRIPT, 1), (ENSEMBLE, 0), (REFINED, 0)],
    ids=["helper of a resting loop", "numbers, then arrays", "coarse grids, then a fine one"],
)
def test_resting_hides_no_work_from_the_compiler(tmp_path, start, source, forced):
    (script := tmp_path / "script.py").write_text(source)
    expected = start([sys.executable, script]).finish().stdout.split()
    *actual, runs = (
        start([sys.executable, "-c", COUNTING, script], {"HPFPY_FORCE_PARALLEL": forced})
        .finish()
        .stdout.split()
    )
    assert actual == expected
    assert int(runs) > 100


STEPPING = """
import numpy as np


def swing(duration):
    print(end="")
    x, v = 1.0, 0.0
    for t in np.arange(round(duration / 1e-3)) * 1e-3:
        for _ in range(40):
            v -= 1e-5 * (np.sin(x) - np.cos(t))
            x += 1e-5 * v
    return x


print([round(swing(3.0), 9) for _ in range(60)][-1])
"""


def test_a_warm_cache_compiles_the_same_calls_as_a_cold_one(tmp_path, start):
    (script := tmp_path / "script.py").write_text(STEPPING)
    env = {"HPFPY_CACHE": tmp_path / "cache", "HPFPY_FORCE_PARALLEL": 0, "HPFPY_CFLAGS": "-O0"}
    cold, warm = (start([sys.executable, "-c", COUNTING, script], env).finish().stdout for _ in range(2))
    assert warm == cold
    assert int(cold.split()[-1]) >= 60


HELPED = """
import numpy as np


def label(k):
    words = str(k).split("0")
    return "-".join(sorted(words))


u = np.linspace(0, 1, 200_000)
for k in range(600):
    u[1:-1] = np.sqrt(0.5 * (u[2:] + u[:-2]))
    name = label(int(u.sum()))
print(name)
"""


def test_a_helper_rests_though_its_caller_gains(tmp_path, start):
    (script := tmp_path / "script.py").write_text(HELPED)
    counting = COUNTING.replace("script.launch", ENTERING + "script.launch")
    env = {"HPFPY_FORCE_PARALLEL": 0, "HPFPY_CFLAGS": "-O0"}
    _, entries, runs = start([sys.executable, "-c", counting, script], env).finish().stdout.split()
    assert int(runs) > 500 and int(entries) < 100


ENTERING = """
from hpfpy_runtime.calls.gates import Gates

entries, twin = [], Gates.twin
Gates.twin = lambda *args, **keywords: entries.append(0) or twin(*args, **keywords)
atexit.register(lambda: print(len(entries)))
"""


COLUMNS = """
import numpy as np


def spread(x):
    return np.interp([0.2, 0.8], np.linspace(0, 1, len(x)), x[np.argsort(x)])


table = np.sin(np.arange(400_000)).reshape(-1, 4).tolist()
table = np.array(table)
for name, x in [("first", table[:, 0]), ("third", table[:, 2]), ("both", table[:, 0] * table[:, 2])]:
    print(name, spread(x), x @ x > 0)
"""


def test_a_second_run_on_ranks_compiles_nothing(tmp_path, cli):
    (script := tmp_path / "script.py").write_text(COLUMNS)
    env = {"HPFPY_CACHE": tmp_path / "cache", "HPFPY_FORCE_PARALLEL": 0, "HPFPY_CFLAGS": "-O0"}
    entries = []
    for _ in range(2):
        cli("run", "-n", 2, script, env=env)
        entries.append(sorted(env["HPFPY_CACHE"].glob("functions/**/*.json")))
    assert entries[0] and entries[1] == entries[0]
