"""Nothing that is compiled, cached or built outlives what it was made from, and looking at a file loses
none."""

import re
import runpy
import shutil
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import hpfpy
from hpfpy import specialize

KERNELS = """
import numpy as np

def double(u: "float64[:]"):
    for step in range(3):
        u *= 2
        if step == 0:
            print("begun")
    return u.sum()

if __name__ == "__main__":
    print(double(np.ones(9)))
"""
NO_COMPILER = {"CC": "no-such-compiler"}


@pytest.fixture
def define(tmp_path, monkeypatch):
    monkeypatch.setenv("HPFPY_CFLAGS", "-O0")
    monkeypatch.setenv("HPFPY_DEBUG", "1")

    def run(text):
        (path := tmp_path / "defined.py").write_text("import numpy as np\n" + textwrap.dedent(text))
        return runpy.run_path(str(path))

    return run


@pytest.fixture
def compilations(monkeypatch):
    """The steps for which code with kernels is made."""
    made, original = [], specialize._with_code

    def counted(stretch, request, entry):
        made.append(request.position)
        return original(stretch, request, entry)

    monkeypatch.setattr(specialize, "_with_code", counted)
    return made


def test_what_is_patched_is_seen(define, monkeypatch):
    names = define("""
        class Model:
            def rate(self, u):
                return 2 * u
        def shift(u, by=1):
            return u + by
        def kernel(model, u):
            return np.sin(shift(model.rate(u))) * np.pi
    """)
    kernel, model, u = names["kernel"], names["Model"](), np.arange(5.0)
    compiled = hpfpy.jit(kernel)
    for change in (
        lambda: None,
        lambda: setattr(model, "rate", names["shift"]),
        lambda: setattr(names["shift"], "__defaults__", (7,)),
        lambda: monkeypatch.setattr(np, "sin", np.cos),
        lambda: monkeypatch.setattr(np, "pi", 3.0),
    ):
        change()
        np.testing.assert_allclose(compiled(model, u), kernel(model, u), rtol=1e-14)


def test_changing_values_do_not_each_make_a_version(define, compilations):
    names = define("""
        OFFSETS = (0, 1)
        def kernel(u, label, history):
            history.append((label, len(history)))
            return (u * OFFSETS[1] + len(history)).sum(), label
    """)
    kernel, u, ours, theirs = names["kernel"], np.arange(5.0), [], []
    compiled = hpfpy.jit(kernel)
    for k in range(30):
        kernel.__globals__["OFFSETS"] = (k, k + 1)
        assert compiled(u, f"run {k}", ours) == kernel(u, f"run {k}", theirs)
    assert ours == theirs and len(compilations) <= 2


def test_the_cache_is_for_one_numpy(monkeypatch):
    before = specialize.compiler_identity.__wrapped__()
    monkeypatch.setattr(np, "__version__", "2.0.0")
    assert specialize.compiler_identity.__wrapped__() != before


def test_damaged_files_are_made_again(cli, tmp_path):
    (source := tmp_path / "kernels.hpy").write_text(KERNELS)
    env = {"HPFPY_CACHE": tmp_path / "cache", "HPFPY_CFLAGS": "-O0"}
    cli("build", source, env=env)
    assert cli("run", source, env=env | NO_COMPILER).stdout == "begun\n72.0\n"
    for pattern in ("*.so", "kernels.py", "cache/functions/**/*.so", "cache/functions/**/*.json"):
        damaged = list(tmp_path.glob(pattern))
        assert damaged, pattern
        for path in damaged:
            path.write_bytes(path.read_bytes()[: path.stat().st_size // 3])
        assert cli("run", source, env=env).stdout == "begun\n72.0\n"


def test_a_module_of_format_1_is_compiled_from_its_source(cli, start, tmp_path):
    shutil.copy(Path(__file__).parent / "stored" / "format1.py.txt", tmp_path / "heat.py")
    use = "import numpy, heat, hpfpy_runtime as rt; s = rt.stats(); print(heat.relax(numpy.eye(4), 1), s)"
    command = [sys.executable, "-c", use]
    failed = start(command, NO_COMPILER | {"HPFPY_CACHE": tmp_path / "empty"}, tmp_path).finish(check=False)
    assert failed.returncode == 1 and "run `hpfpy build` again" in failed.stderr
    assert re.match(r"0.1875 .*interpreted=0", start(command, cwd=tmp_path).finish().stdout)
    assert cli("run", "-n", 2, "heat.py", cwd=tmp_path).stdout == "28.125\n"


@pytest.mark.parametrize("command", ["build", "explain"])
def test_looking_at_a_file_runs_nothing_that_writes(cli, tmp_path, command):
    (tmp_path / "kernels.hpy").write_text(
        textwrap.dedent("""
            import os, pathlib
            import h5py, numpy as np
            SCALE = int(open("scale.txt").read())
            out = open("results.txt", "w")
            store = h5py.File("results.h5", "w")
            moved = os.rename("scale.txt", "moved.txt")
            pathlib.Path("results.txt").unlink()

            def kernel(u: "float64[:]"):
                u *= SCALE
                print(u.sum(), moved, store, file=out)
                np.save("results.npy", u)
                with open("results.txt", "a") as log:
                    log.write("done")
        """)
    )
    files = dict.fromkeys(("scale.txt", "results.txt", "results.h5", "results.npy"), "3")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    cli(command, "kernels.hpy", cwd=tmp_path)
    assert {name: (tmp_path / name).read_text() for name in files} == files


TRYING = """
import numpy as np

x = np.arange(8.0)
for k in range(3):
    try:
        for step in range(40):
            x += 1
            if step == 30 + k:
                raise ValueError
    except ValueError:
        x *= 2
    finally:
        x -= 1
for digit in map(int, "00"):
    x += digit
    print(end="")
print(x[0])
"""


def test_verify_follows_stretches_inside_try(cli, tmp_path):
    (source := tmp_path / "trying.py").write_text(TRYING)
    env = {"HPFPY_CFLAGS": "-O0", "HPFPY_FORCE_PARALLEL": 1}
    assert cli("run", "--verify", source, env=env).stdout == "435.0\n"


@pytest.mark.parametrize("says", ['if step == 0:\n            print("begun")', "announce(step)"])
def test_verify_repeats_no_side_effect(cli, tmp_path, says):
    helper = 'def announce(step):\n    if step == 0:\n        print("begun")\n'
    (source := tmp_path / "kernels.hpy").write_text(helper + re.sub(r"if step.*\n.*", says, KERNELS))
    assert cli("run", "-n", 2, "--verify", source, env={"HPFPY_CFLAGS": "-O0"}).stdout == "begun\n72.0\n"
