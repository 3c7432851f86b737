"""A script under `hpfpy run` does what it does under `python`, once, on any number of ranks."""

import os
import re
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest
from conftest import MPIEXEC, SETTINGS

CASES = Path(__file__).parent / "cases"
SCRIPTS = sorted([*(CASES / "scripts").glob("*.hpy"), *(CASES / "corners").glob("[!_]*.py")])
QUICK = {"HPFPY_CFLAGS": "-O0", "MPLBACKEND": "Agg", "PYTHONDONTWRITEBYTECODE": "1"}


def outcome(command, folder):
    """The status, the output, and the files made in an empty folder."""
    folder.mkdir()
    environment = os.environ | SETTINGS | QUICK
    done = subprocess.run(
        list(map(str, command)),
        cwd=folder,
        env=environment,
        input="5\n",
        text=True,
        capture_output=True,
        timeout=300,
    )
    files = {str(path.relative_to(folder)): path for path in folder.rglob("*") if path.is_file()}
    return done, files


def run(ranks, *words):
    return [sys.executable, "-m", "hpfpy", "run", "-n", ranks, *words]


@pytest.mark.parametrize("case", SCRIPTS, ids=lambda path: path.stem)
def test_script_prints_and_writes_what_python_does(case, tmp_path):
    home = shutil.copytree(case.parent, tmp_path / "home")
    script = home / case.name
    script.write_text(re.sub(r"\b1[25]00\b", "41", case.read_text()))
    before = sorted(home.rglob("*"))
    expected, wanted = outcome([sys.executable, script], tmp_path / "python")
    for ranks in (1, 3) if case.suffix == ".py" else (1, 2, 3):
        actual, made = outcome(run(ranks, script), tmp_path / str(ranks))
        assert (actual.returncode, actual.stdout) == (expected.returncode, expected.stdout), actual.stderr
        assert "hpfpy has a bug" not in actual.stderr and made.keys() == wanted.keys()
        for name, path in made.items():
            if path.suffix == ".npy":
                np.testing.assert_allclose(np.load(path), np.load(wanted[name]), rtol=1e-12, atol=1e-13)
            elif path.suffix in (".txt", ".log", ".bak"):
                assert path.read_text() == wanted[name].read_text()
    assert sorted(home.rglob("*")) == before


SMALL_AND_LARGE = """
import sys
import numpy as np

def sent():
    runtime = sys.modules.get("hpfpy_runtime.job.world")
    return runtime and runtime.whole_job().counts.bytes

def smooth(u, steps):
    for _ in range(steps):
        u[1:-1] += 0.25 * (u[2:] - 2 * u[1:-1] + u[:-2])
    return u[::2], u.max()

rng = np.random.default_rng(0)
small = rng.random(20_000)
view, top = smooth(small, 200)
print(top, view[5], np.shares_memory(view, small))
print(sent(), file=sys.stderr)
for turn in range(2):
    large = np.sqrt(small[:, None] + small[:450])
    small += large.max(axis=1)
    print(turn)
    print(smooth(small[100:], 200)[1], view[60], large[7, 7], rng.random())
print(sent(), file=sys.stderr)
"""


def test_only_large_arrays_are_shared_among_the_ranks_of_one_node(tmp_path):
    (script := tmp_path / "sizes.py").write_text(SMALL_AND_LARGE)
    expected, _ = outcome([sys.executable, script], tmp_path / "python")
    actual, _ = outcome(["env", "HPFPY_FORCE_PARALLEL=0", *run(2, script)], tmp_path / "ranks")
    assert (actual.returncode, actual.stdout) == (0, expected.stdout), actual.stderr
    before, after = map(int, re.findall(r"^\d+$", actual.stderr, re.MULTILINE))
    assert before == 0 < after


FAILING = """
import sys
import numpy as np

def pick(u, k):
    total = 0.0
    for i in range(len(k)):
        total += u[k[i]]
    return total

def check(u):
    if u.max() > 3:
        raise FloatingPointError(f"blew up at {u.max()}")

u = np.ones(50)
print(sys.argv[1:])
if sys.argv[1] == "index":
    print(pick(u, np.arange(51)))
for step in range(9):
    u += 1
    if sys.argv[1] == "raise":
        check(u)
sys.exit(3)
"""


@pytest.mark.parametrize("ranks", [1, 2])
def test_tracebacks_and_exit_status(tmp_path, ranks):
    (script := tmp_path / "FAILING.HPY").write_text(FAILING)
    for how, error in [
        ("index", "IndexError"),
        ("raise", "FloatingPointError: blew up at 4.0"),
        ("exit", ""),
    ]:
        expected, _ = outcome([sys.executable, script, how, "-n"], tmp_path / f"python-{how}")
        actual, _ = outcome(run(ranks, script, how, "-n"), tmp_path / how)
        assert (actual.returncode, actual.stdout) == (expected.returncode, expected.stdout)
        ours, theirs = (
            re.findall(r'File "(.*)", line (\d+), in (\S+)', done.stderr) for done in (actual, expected)
        )
        assert error in actual.stderr and actual.stderr.count("Traceback") == bool(error)
        # A kernel knows only the first line of its loop.
        assert (
            ours == theirs
            if how != "index"
            else [(f, n) for f, _, n in ours] == [(f, n) for f, _, n in theirs]
        )


def test_a_built_script_runs_once_under_mpiexec(cli, tmp_path):
    script = shutil.copy(CASES / "scripts" / "keeps_a_backup.hpy", tmp_path)
    cli("build", script)
    expected, wanted = outcome([sys.executable, script], tmp_path / "python")
    actual, made = outcome(
        [MPIEXEC, "-n", 3, sys.executable, Path(script).with_suffix(".py")], tmp_path / "built"
    )
    assert actual.returncode == 0, actual.stderr
    assert {name: path.read_text() for name, path in made.items()} == {
        n: p.read_text() for n, p in wanted.items()
    }


def test_a_serial_script_that_comes_to_use_mpi_is_stopped(cli, tmp_path):
    (script := tmp_path / "sly.py").write_text(
        "import importlib\nprint(importlib.import_module('mpi4py.MPI').COMM_WORLD.allreduce(1))"
    )
    stopped = cli("run", "-n", 2, script, check=False, timeout=60)
    assert stopped.returncode == 1 and stopped.stderr.count("--spmd") == 1
    assert cli("run", "-n", 2, "--spmd", script, timeout=60).stdout == "2\n"


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("handler", ["KeyboardInterrupt", "ZeroDivisionError"])
def test_ctrl_c_is_caught_or_ends_the_job(start, tmp_path, ranks, handler):
    text = f"""
        import numpy as np
        u, steps = np.zeros(40), 0
        try:
            for steps in range(1, 10**13):
                u += 1
                if steps == 3:
                    print("ready", flush=True)
        except {handler}:
            print(abs(u.max() - steps) <= 1)
    """
    (script := tmp_path / "endless.py").write_text(textwrap.dedent(text))
    job = start(run(ranks, script), QUICK)
    assert job.stdout.readline() == "ready\n", job.finish().stdout
    time.sleep(0.3)
    os.killpg(job.pid, signal.SIGINT)
    done = job.finish(60, check=False)
    assert "True" in done.stdout if handler == "KeyboardInterrupt" else done.returncode != 0


SOLVER = """
import dataclasses, logging, sys
import numpy as np, pytest, hpfpy, hpfpy_runtime as rt

LIMITS = np.ones(500)

@dataclasses.dataclass
class Grid:
    u: np.ndarray
    time: float = 0.0

    @property
    def peak(self):
        return np.abs(self.u).max()

class Heat(Grid):
    @staticmethod
    def laplacian(u):
        return u[:-2] - 2 * u[1:-1] + u[2:]

    def step(self, dt):
        self.u[1:-1] += dt * self.laplacian(self.u)
        self.time += dt

def advance(solver, steps, on_step):
    peaks = []
    for k, dt in enumerate([0.1] * steps):
        solver.step(dt * LIMITS[0])
        on_step(solver, peaks)
        if k % 50 == 0:
            logging.info("step %d", k)
    return peaks

def note(solver, peaks):
    peaks.append(solver.peak)

def fresh():
    return Heat(np.sin(np.arange(60_000.0)))

compiled, ours, theirs = hpfpy.jit(advance), fresh(), fresh()
with rt.stats() as few:
    compiled(fresh(), 70, note)
with rt.stats() as many:
    assert compiled(ours, 170, note) == advance(theirs, 170, note)
assert np.array_equal(ours.u, theirs.u) and ours.time == theirs.time
assert many.interpreted == 0 and 0 < many.bytes - few.bytes < 100 * 100, (few, many)

for name, spoil in [("solver.u", ours.u), ("LIMITS", LIMITS)]:
    spoil[317] += rt.rank()
    with pytest.raises(ValueError, match=f"`{name}` differs"):
        compiled(ours, 1, note)
    spoil[317] = 0
"""


def test_a_class_keeps_its_state_distributed_and_its_inputs_are_compared(mpi):
    mpi(2, SOLVER, env=QUICK | {"HPFPY_DEBUG": 1})


COMPONENTS = """
import numpy as np
import hpfpy, hpfpy_runtime as rt

def advect(u, steps):
    for _ in range(steps):
        for axis in (1, 2):
            flux = u * (u[axis] / u[0])
            flux[axis] += u[0]
            u = u - 0.01 * (flux - np.roll(flux, 1, axis))
    return u

u = 2 + np.sin(np.arange(3 * 120 * 100.0)).reshape(3, 120, 100)
compiled = hpfpy.jit(advect)
with rt.stats() as few:
    compiled(u, 2)
with rt.stats() as many:
    np.testing.assert_allclose(compiled(u, 12), advect(u, 12), rtol=1e-12)
assert many.reorganizations == few.reorganizations and many.bytes - few.bytes < u.nbytes, (few, many)
"""


def test_a_field_is_split_along_its_grid_and_not_its_components(mpi):
    mpi(2, COMPONENTS, env=QUICK)


def test_a_while_loop_is_compiled_once_it_has_run_for_long(cli, tmp_path):
    script = tmp_path / "decay.py"
    script.write_text(
        "import numpy as np\nu, t = np.ones(3000), 0.0\n"
        "while t < 2000:\n    u = u - 1e-3 * u * u\n    t += 1\nprint(round(u.sum(), 6))\n"
    )
    env = QUICK | {"HPFPY_CACHE": tmp_path / "cache", "HPFPY_FORCE_PARALLEL": None}
    expected = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=60)
    assert cli("run", script, env=env).stdout == expected.stdout != ""
    assert any("while" in path.read_text() for path in (tmp_path / "cache").rglob("*-code-*.json"))


def test_a_while_loop_on_numbers_is_compiled_after_bursts_of_python(tmp_path):
    script = tmp_path / "long.py"
    script.write_text("t, k = 0.0, 0\nwhile t < 1e6:\n    t += 0.5 + k % 2\n    k += 1\nprint(t, k)\n")
    settings = {"HPFPY_CACHE": str(tmp_path / "cache"), "HPFPY_FORCE_PARALLEL": "0"}
    command = list(map(str, run(1, script)))
    done = subprocess.run(
        command, env=os.environ | QUICK | settings, text=True, capture_output=True, timeout=300
    )
    assert done.stdout == "1000000.0 1000000\n", done.stderr
    assert list(tmp_path.glob("cache/functions/*/*/*-code-*.json"))
