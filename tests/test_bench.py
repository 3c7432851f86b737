"""The benchmark suite and its harness. Whether hpfpy gets the kernels right is tested elsewhere."""

import importlib
import json
import pickle
import sys

import numpy as np
import pytest

from hpfpy.benchmarks import fingerprint, harness, peers, report, suite
from hpfpy.benchmarks.measure import Case, Subject
from hpfpy.benchmarks.session import Session
from hpfpy.benchmarks.suite import KERNELS


def outputs(function, kernel):
    arguments = kernel.inputs("tiny")
    return Subject(function).fingerprints(function(*arguments), arguments)


def test_every_source_is_registered():
    assert set(suite.HERE.glob("*/*.hpy")) == {kernel.path for kernel in KERNELS.values()}
    assert set(suite.QUICK) <= set(KERNELS)


@pytest.mark.parametrize("kernel", KERNELS.values(), ids=KERNELS)
def test_kernel_is_repeatable_and_does_something(kernel):
    first = outputs(kernel.function(), kernel)
    fingerprint.compare(outputs(kernel.function(), kernel), first, 0)
    with pytest.raises(fingerprint.WrongResult):
        fingerprint.compare(outputs(lambda *arguments: None, kernel), first, None)


@pytest.mark.parametrize("name", peers.IMPLEMENTED["scipy"])
def test_scipy_peers_agree_with_numpy(name):
    kernel, module = KERNELS[name], importlib.import_module("hpfpy.benchmarks.peers.with_scipy")
    fingerprint.compare(outputs(getattr(module, name), kernel), outputs(kernel.function(), kernel), None)


@pytest.mark.skipif(not harness.installed("numba"), reason="Numba is not installed")
def test_numba_peers_agree_with_numpy(start):
    script = """if True:
        from hpfpy.benchmarks import fingerprint, measure, peers, suite
        from hpfpy.benchmarks.peers import with_numba
        for name in peers.IMPLEMENTED["numba"]:
            kernel, results = suite.KERNELS[name], []
            for function in getattr(with_numba, name), kernel.function():
                arguments = kernel.inputs("tiny")
                results.append(measure.Subject(function).fingerprints(function(*arguments), arguments))
            print(name)
            fingerprint.compare(*results, None)
    """
    # Compiling them all would take half a minute, and the benchmark verifies the compiled ones anyway.
    start([sys.executable, "-c", script], env={"NUMBA_DISABLE_JIT": 1}).finish()


def test_fingerprints_notice_one_element():
    a = np.random.default_rng(0).random(300_007)
    expected = [fingerprint.take(a)]

    def agrees(b, tolerance):
        try:
            fingerprint.compare([fingerprint.take(b)], expected, tolerance)
        except fingerprint.WrongResult:
            return False
        return True

    for index in 0, 123_456, -1:
        last_bit, wrong, missing = a.copy(), a.copy(), a.copy()
        last_bit[index], wrong[index], missing[index] = np.nextafter(a[index], 2), a[index] + 1e-6, np.nan
        assert agrees(last_bit, 1e-10) and not agrees(last_bit, 0)
        assert not agrees(wrong, 1e-10) and not agrees(missing, 1e-10)
    assert not agrees(a[[1, 0, *range(2, a.size)]], 1e-10) and not agrees(a.astype(np.float32), 1e-3)


def test_weak_scaling_keeps_the_work_of_a_rank():
    options = harness.Options("full", (1, 8), ("hpfpy",), weak=True, disable=(("merge",),))
    cases = [(c.implementation, c.variant, c.size[0]) for c in harness.plan([KERNELS["heat3d"]], options)]
    variants = [("numpy", ""), ("hpfpy", ""), ("hpfpy", "no merge")]
    assert cases == [(*variant, extent) for extent in (256, 512) for variant in variants]


def test_means_leave_out_extrapolated_times_and_other_core_counts():
    def row(kernel, implementation, time, ranks=2, **more):
        return dict(
            kernel=kernel, implementation=implementation, time=time, ranks=ranks, size=[1], variant="", **more
        )

    rows = [row(name, "hpfpy", 1) for name in ("adi", "matvec", "lu")]
    rows += [
        row("adi", "numpy", 2),
        row("matvec", "numpy", 8),
        row("lu", "numpy", 999, extrapolated_from=[1]),
    ]
    rows += [row("lu", "numba", 5, ranks=1), row("lu", "numba", 3)]
    means = {line["against"]: line["geometric mean"] for line in report.summarize(rows)}
    assert means == pytest.approx({"numpy": 4, "numba": 3})


def test_a_wrong_result_or_a_time_out_gives_an_error_and_no_time(tmp_path):
    (tmp_path / "cholesky-9.pickle").write_bytes(pickle.dumps(("numpy", [fingerprint.take(np.eye(9))])))
    case = Case("cholesky", "scipy", (9,), 1, 0)
    for timeout, reason in (60, "wrong result"), (0.01, "no end after"):
        ((_, (row,)),) = harness.run(Session(tmp_path, timeout), [case])
        assert reason in row["error"] and "time" not in row


def test_bench_runs_c_peers_on_uneven_blocks_and_reuses_them(cli, tmp_path):
    command = ("bench", "heat3d", "transpose", "--preset", "tiny", "--only", "c-mpi", "--keep", "kept", "-n")
    cli(*command, "1,3", cwd=tmp_path)
    assert (tmp_path / "bench-results" / "scaling.png").exists()
    cli(*command, "3", cwd=tmp_path)
    rows = json.loads((tmp_path / "bench-results" / "results.json").read_text())["rows"]
    assert [row["verified"] for row in rows] == ["", "numpy"] * 2 and all(row["reused"] for row in rows)


def test_a_failure_does_not_stop_the_rest(cli, tmp_path):
    command = ("bench", "jacobi2d", "matvec", "--preset", "tiny", "--only", "c-mpi", "-n", 1, "-o", tmp_path)
    result = cli(*command, env={"MPICC": "false"}, check=False)
    assert result.returncode == 1 and "FAILED jacobi2d, c-mpi on 1" in result.stdout
    assert "time" in json.loads((tmp_path / "results.json").read_text())["rows"][-1]


def test_a_crash_costs_one_case_of_those_that_share_a_process(tmp_path):
    cases = [Case("matvec", "numpy", (size,), 1, 0) for size in (5, -1, 7)]
    outcomes = [rows for _, rows in harness.run(Session(tmp_path, 60), cases)]
    assert ["time" in row for (row,) in outcomes] == [True, False, True]
    assert "negative dimensions" in outcomes[1][0]["error"]


def test_a_run_with_hpfpy_writes_its_tables(cli, tmp_path):
    cli("bench", "matvec", "compiling", "--preset", "tiny", "--only", "hpfpy", "-n", 2, "-o", tmp_path)
    page = (tmp_path / "results.md").read_text()
    assert "| kernel | size | NumPy | hpfpy | on DistArrays | × NumPy |" in page and "| matvec | 23 |" in page
    assert "| no compiler |" in page and (tmp_path / "speedup.png").exists()


def test_unknown_names_and_batch_scripts(cli):
    assert "no kernel or group `jacobi`" in cli("bench", "jacobi", check=False).stderr
    script = cli("bench", "heat3d", "-n", "2,64", "--batch-script").stdout
    assert "#SBATCH --ntasks=64" in script and "bench heat3d -n 2,64 --launcher 'srun" in script
