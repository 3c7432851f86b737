"""Compiled programs over a working day: stopped, resumed, and run on nodes that have no compiler."""

import os
import re
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[1] / "examples" / "checkpoint.hpy"
NO_COMPILER = {"CC": "no-such-compiler"}

KERNELS = """
def typed(u: "float64[:]"):
    return (2 * u).sum()

def untyped(u):
    return (3 * u).sum()
"""
DRIVER = "import numpy as np, kernels; print(kernels.typed(np.ones(9)), kernels.untyped(np.ones(9)))"


def relaxed(size, steps):
    u = np.zeros((size, size))
    u[0] = 100.0
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u


def test_checkpoint_resumes_on_another_number_of_ranks(start, cli, tmp_path):
    program = shutil.copy(EXAMPLE, tmp_path)
    job = start([sys.executable, "-m", "hpfpy", "run", "-n", 2, program, 101, 10**9], cwd=tmp_path)
    assert job.stdout.readline() == "starting at step 0 on 2 ranks\n", job.finish().stdout
    job.send_signal(signal.SIGUSR1)
    step = int(re.search(r"stopped at step (\d+)", job.finish().stdout)[1])

    for ranks in (3, 1):
        output = cli("run", "-n", ranks, program, 101, step + 30, cwd=tmp_path).stdout
        assert output.startswith(f"starting at step {step} on {ranks} ranks\n")
        step += 30
    (checkpoint,) = tmp_path.glob("*.npy")
    np.testing.assert_array_equal(np.load(checkpoint), relaxed(101, step))


@pytest.mark.skipif("HPFPY_TEST_OPENMPI" not in os.environ, reason="see tests/test_cluster.py")
def test_compiled_stencil_on_open_mpi(cli, tmp_path):
    library = next(Path(os.environ["HPFPY_TEST_OPENMPI"]).glob("lib*/libmpi.so.*"))
    cli("run", "-n", 3, shutil.copy(EXAMPLE, tmp_path), 31, 50, cwd=tmp_path, env={"MPI4PY_LIBMPI": library})
    np.testing.assert_array_equal(np.load(next(tmp_path.glob("*.npy"))), relaxed(31, 50))


def test_node_without_a_compiler_runs_what_is_built_or_cached(cli, mpi, tmp_path):
    (tmp_path / "kernels.hpy").write_text(KERNELS)
    driver = tmp_path / "driver.py"
    driver.write_text(DRIVER)
    cli("build", tmp_path / "kernels.hpy")

    failed = mpi(2, driver, env=NO_COMPILER, check=False, timeout=60)
    assert failed.returncode != 0 and failed.stderr.count("no C compiler found") == 1, failed.stderr

    assert cli("run", "-n", 2, driver).stdout == "18.0 27.0\n"
    assert cli("run", "-n", 3, driver, env=NO_COMPILER).stdout == "18.0 27.0\n"


def test_module_for_another_runtime_or_cpu(cli, mpi, tmp_path):
    (tmp_path / "kernels.hpy").write_text(KERNELS)
    (driver := tmp_path / "driver.py").write_text(DRIVER.replace(", kernels.untyped(np.ones(9))", ""))
    cli("build", tmp_path / "kernels.hpy")
    module = tmp_path / "kernels.py"
    built = module.read_text()

    module.write_text(re.sub(r"format=\d+", "format=999", built))
    failed = mpi(2, driver, check=False, timeout=60)
    assert failed.returncode != 0 and failed.stderr.count("built for version 999") == 1, failed.stderr

    # Loading the library would show, since it is gone.
    module.write_text(built.replace("    features=[", "    features=['avx9000', "))
    next(tmp_path.glob("*.so")).unlink()
    failed = mpi(2, driver, env=NO_COMPILER | {"HPFPY_CACHE": tmp_path / "empty"}, check=False, timeout=60)
    assert failed.returncode != 0 and failed.stderr.count("avx9000") == 1, failed.stderr
    assert mpi(2, driver).stdout.count("18.0") == 2
