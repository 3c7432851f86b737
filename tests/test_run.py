"""`hpfpy run`, `hpfpy doctor`, and how the command reports mistakes."""

import ast
import gzip
import os

import pytest

from hpfpy_runtime.calls import modules

UNACTIVATED = {"PATH": os.defpath}


@pytest.mark.parametrize("ranks", [1, 3])
def test_program_sees_what_python_would_show_it(cli, tmp_path, ranks):
    (tmp_path / "app").mkdir()
    (tmp_path / "random.py").write_text("raise SystemExit('the working directory is on sys.path')")
    (tmp_path / "app" / "driver.py").write_text(
        "import os, random, sys, hpfpy_runtime as rt\n"
        "print((__name__, sys.argv, sys.path[0], rt.size(), os.getenv('HPFPY_VERIFY')))\n"
        "print('note', file=sys.stderr)\n"
    )
    arguments = ["app/driver.py", "-n", "7", "--help", "a b"]
    result = cli(
        "run", "-n", ranks, "--verify", *arguments, cwd=tmp_path, env=UNACTIVATED | {"PYTHONSAFEPATH": 1}
    )
    assert ast.literal_eval(result.stdout) == ("__main__", arguments, str(tmp_path / "app"), ranks, "1")
    assert result.stderr == "note\n"


def test_files_left_open_are_written_at_the_exit(cli, tmp_path):
    (tmp_path / "log.py").write_text(
        "import gzip, scipy.linalg\n"
        "file = gzip.open('log.gz', 'wt')\n"
        "def log(x):\n"
        "    file.write(f'{x} ')\n"
        "for i in range(3):\n"
        "    log(i)\n"
    )
    cli("run", "log.py", cwd=tmp_path)
    assert gzip.decompress((tmp_path / "log.gz").read_bytes()) == b"0 1 2 "


@pytest.mark.parametrize(("last", "asks"), [("import os", False), ("from mpi4py import MPI", True)])
def test_asking_for_ranks_is_found_through_helpers_and_packages(tmp_path, last, asks):
    files = {
        "driver.py": "import os, helper\ndef later():\n    from models.sea import step",
        "helper.py": "import heat as h, driver",
        "heat.hpy": "from flux import f",
        "heat.py": "",
        "flux.hpy": "def (",
        "models/sea.hpy": "from . import ice",
        "models/ice.hpy": last,
        "unused.hpy": "import mpi4py",
    }
    (tmp_path / "models").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert modules.asks_for_ranks(modules.read(tmp_path / "driver.py"), tmp_path) == asks


@pytest.mark.parametrize(
    ("arguments", "env", "text"),
    [
        (["run", "missing.hpy"], {}, "'missing.hpy' does not exist"),
        (["run", "-n", "0", __file__], {}, "-n"),
        (["run", "-n", "2", __file__], {"HPFPY_MPIEXEC": "no-such-launcher"}, "HPFPY_MPIEXEC"),
        (["run", "-n", "2", __file__], {"MPI4PY_LIBMPI": "/no/such/libmpi.so"}, "pip install mpich"),
        (["run", __file__], {"PMI_RANK": 0, "PMI_SIZE": 2}, "starts the ranks itself"),
        (["rn"], {}, "No such command"),
    ],
)
def test_mistake_exits_1_without_a_traceback(cli, arguments, env, text):
    result = cli(*arguments, env=env, check=False)
    assert result.returncode == 1
    assert text in result.stderr and "Traceback" not in result.stderr


def test_doctor_is_content(cli):
    report = cli("doctor", env=UNACTIVATED).stdout
    assert "MPICH" in report and "mpiexec" in report and "FAIL" not in report


def test_doctor_names_what_is_broken(cli):
    result = cli("doctor", env={"CC": "no-such-compiler", "HPFPY_MPIEXEC": "true"}, check=False)
    assert result.returncode == 1
    assert "not working: trial job, C compiler" in result.stderr
    assert "install" in result.stdout


def test_a_warm_run_loads_only_what_it_uses(cli, tmp_path):
    (tmp_path / "short.py").write_text("import sys, numpy as np\nprint(np.arange(9.0).sum(), *sys.modules)\n")
    cli("run", "short.py", cwd=tmp_path)
    total, *loaded = cli("run", "short.py", cwd=tmp_path).stdout.split()
    unused = ("mpi4py", "lark", "islpy", "sympy", "rich", "subprocess", "logging", "hpfpy.frontend")
    unused += ("hpfpy_runtime.schedule", "hpfpy_runtime.library")
    assert total == "36.0" and not [name for name in loaded if name.startswith(unused)]
