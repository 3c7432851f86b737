"""Jobs under a real Slurm with two nodes of two CPUs, which `.ci/slurm` starts."""

import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from test_restart import EXAMPLE, relaxed

pytestmark = pytest.mark.skipif("HPFPY_TEST_SLURM" not in os.environ, reason="run .ci/slurm")

NEIGHBOURS = """
import numpy as np, hpfpy, hpfpy_runtime as rt
from hpfpy_runtime.job import launch, node

@hpfpy.jit
def total(u):
    return (u[1:] - u[:-1]).sum()

assert total(rt.distribute(np.arange(100.0))) == 99
print(f"{rt.rank()}/{rt.size()}:{launch.detect().ranks_on_node},{node.current().ranks}")
"""


@pytest.fixture
def open_mpi():
    return {
        "OMPI_MCA_btl_tcp_if_include": "lo",
        "MPI4PY_LIBMPI": next(Path(os.environ["HPFPY_TEST_OPENMPI"]).glob("lib*/libmpi.so.*")),
    }


@pytest.mark.parametrize("interface", ["pmi2", "pmix"])
def test_srun_on_nodes_with_unequal_numbers_of_ranks(start, open_mpi, tmp_path, interface):
    (tmp_path / "job.py").write_text(NEIGHBOURS)
    command = ["srun", f"--mpi={interface}", "-N2", "-n3", sys.executable, "job.py"]
    output = start(command, open_mpi if interface == "pmix" else {}, tmp_path).finish(40).stdout
    # Open MPI learns no locality from this PMIx, and takes each rank to be alone.
    together = 2 if interface == "pmi2" else "[12]"
    assert re.fullmatch(f"0/3:2,{together} 1/3:2,{together} 2/3:1,1", " ".join(sorted(output.split())))


def test_srun_without_a_process_manager_is_refused(start, tmp_path):
    command = ["srun", "--mpi=none", "-n2", sys.executable, "-c", "import hpfpy_runtime as rt; rt.zeros(3)"]
    result = start(command, {}, tmp_path).finish(60, check=False)
    assert result.returncode != 0 and result.stderr.count("srun --mpi=list") == 1, result.stderr


def test_a_failed_rank_ends_the_step(start, tmp_path):
    program = "import hpfpy_runtime as rt; 1 / (rt.rank() - 2); rt.zeros(3)"
    result = start(["srun", "-n3", sys.executable, "-c", program], {}, tmp_path).finish(60, check=False)
    assert result.returncode != 0 and result.stderr.count("ZeroDivisionError") == 1, result.stderr


@pytest.mark.parametrize("launcher", [None, "srun"])
def test_hpfpy_run_takes_the_tasks_of_its_allocation(start, tmp_path, launcher):
    (tmp_path / "job.py").write_text(NEIGHBOURS)
    command = [
        "sbatch",
        "--wait",
        "-N2",
        "-n4",
        "-o",
        "out",
        "--wrap",
        f"{sys.executable} -m hpfpy run job.py",
    ]
    start(command, {"HPFPY_MPIEXEC": launcher}, tmp_path).finish(40, check=False)
    assert re.fullmatch(r"0/4:2,\d\n", (tmp_path / "out").read_text())


def test_the_example_job_stops_at_the_signal_and_resumes(start, cli, open_mpi, tmp_path):
    cli("build", shutil.copy(EXAMPLE, tmp_path))
    # What the script expects of a site: an environment in the home directory, and `module`.
    (tmp_path / "hpfpy-env").symlink_to(sys.prefix)
    site = open_mpi | {"HOME": tmp_path, "BASH_FUNC_module%%": "() { :; }"}

    def submit(steps, *options):
        command = ["sbatch", "--wait", "--parsable", *options, EXAMPLE.with_suffix(".slurm"), 41, steps]
        job = start(command, site, tmp_path).finish(150).stdout.strip()
        return (tmp_path / f"heat-{job}-0.out").read_text()

    # Slurm looks at the clock twice a minute, and signals up to that much early.
    first = submit(10**12, "--nodes=2", "--ntasks-per-node=2", "--time=2", "--signal=USR1@75")
    assert first.startswith("starting at step 0 on 4 ranks\n")
    step = int(re.search(r"stopped at step (\d+)", first)[1])
    second = submit(step + 30, "--nodes=1", "--ntasks-per-node=2")
    assert second.startswith(f"starting at step {step} on 2 ranks\nfinished")
    (checkpoint,) = tmp_path.glob("*.npy")
    np.testing.assert_array_equal(np.load(checkpoint), relaxed(41, step + 30))


def test_the_benchmarks_batch_script_runs(start, cli, tmp_path):
    script = cli("bench", "jacobi2d", "-n", "1,3", "--only", "hpfpy", "--seconds", 0, "--batch-script").stdout
    (tmp_path / "bench.sh").write_text(script)
    job = start(["sbatch", "--wait", "-o", "out", "bench.sh"], {}, tmp_path).finish(check=False)
    assert job.returncode == 0, (tmp_path / "out").read_text()
    rows = json.loads((tmp_path / "bench-results" / "results.json").read_text())["rows"]
    assert {row["ranks"] for row in rows if row["implementation"] == "hpfpy" and "time" in row} == {1, 3}
