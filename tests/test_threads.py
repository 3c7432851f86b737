"""Threads within a rank. Other tests run on 1 rank of 3 threads and 2 ranks of 2 (see conftest.py)."""

import sys
import textwrap
from pathlib import Path

import pytest

from hpfpy.codegen import toolchain
from hpfpy_runtime.job import node, threads

KERNELS = """
import numpy as np
import hpfpy

@hpfpy.jit
def smooth(u, steps):
    for _ in range(steps):
        u[1:-1, 1:-1] = 0.25 * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:])
    return u.sum()

@hpfpy.jit
def products(a, b, c, d):
    return a @ b, c.T @ d.T[1:]

@hpfpy.jit
def recur(x):
    for i in range(1, len(x)):
        x[i] = np.sqrt(x[i - 1] + i)

def agrees(seed):
    u = np.random.default_rng(seed).random((300, 200))
    v = u.copy()
    return bool(np.isclose(smooth(u, 20), smooth.__wrapped__(v, 20)) and (u == v).all())
"""


@pytest.fixture
def python(start, tmp_path_factory):
    folder = tmp_path_factory.getbasetemp()
    (folder / "smoothing.py").write_text(KERNELS)

    def run(program):
        command = [
            sys.executable,
            "-W",
            "error",
            "-c",
            "from smoothing import *\n" + textwrap.dedent(program),
        ]
        return start(command, {"HPFPY_THREADS": 3}, folder).finish().stdout.split()

    return run


def test_a_lone_process_has_threads_and_starts_no_mpi(python):
    program = """
        import os, sys
        before = len(os.listdir("/proc/self/task"))
        print(agrees(0), len(os.listdir("/proc/self/task")) >= before + 2, "mpi4py.MPI" in sys.modules)
        print(len({smooth(np.random.default_rng(1).random((301, 77)), 3) for _ in range(50)}))
    """
    assert python(program) == ["True", "True", "False", "1"]


def test_threads_survive_fork_and_calls_from_python_threads(python):
    program = """
        import multiprocessing
        from concurrent.futures import ThreadPoolExecutor
        agrees(0)
        with multiprocessing.get_context("fork").Pool(2) as processes:
            print(all(processes.map(agrees, range(4))))
        with ThreadPoolExecutor(4) as callers:
            print(all(callers.map(agrees, range(24))))
    """
    assert python(program) == ["True", "True"]


def test_a_trace_calls_parallel_what_threads_share(python):
    program = """
        from hpfpy_runtime.data import trace
        u = np.ones((500, 500))
        for call in (lambda: smooth(u, 1), lambda: recur(u[0])):
            with trace.record() as events:
                call()
            print(*{event.form for event in events if isinstance(event, trace.Launch)})
    """
    assert python(program) == ["parallel", "serial"]


def test_blas_gets_the_whole_node_while_other_ranks_wait(start):
    program = """
from unittest import mock
from hpfpy_runtime.job import launch, node, threads
launch.cores, node.current = lambda: 12, lambda: node.Node(ranks=3, cores=4)
with mock.patch("threadpoolctl.ThreadpoolController") as controller:
    for change in (threads.limit_blas, threads.limit_blas, threads.widen_blas, threads.limit_blas):
        change()
print(*(call.kwargs["limits"] for call in controller().select().limit.call_args_list))
"""
    unset = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "BLIS_NUM_THREADS"])
    assert start([sys.executable, "-c", program], unset | {"HPFPY_THREADS": 4}).finish().stdout == "4 12 4\n"


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "50000 100000"}, 0.5),
        (
            "3:cpu,cpuacct:/x",
            {"cpu,cpuacct/cpu.cfs_quota_us": "300", "cpu,cpuacct/cpu.cfs_period_us": "100"},
            3,
        ),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, float("inf")),
    ],
)
def test_quotas_are_read_from_control_groups(tmp_path, groups, files, cores):
    contents = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert threads.quota(tmp_path) == cores


@pytest.mark.parametrize(
    ("setting", "quota", "count"), [("", float("inf"), 8), ("", 6.0, 3), ("", 0.5, 1), ("20", 1.0, 20)]
)
def test_a_rank_gets_its_share_of_the_cores(monkeypatch, setting, quota, count):
    monkeypatch.setenv("HPFPY_THREADS", setting)
    monkeypatch.setattr(node, "current", lambda: node.Node(ranks=2, cores=8))
    monkeypatch.setattr(threads, "quota", lambda: quota)
    assert threads.count() == count


@pytest.mark.parametrize("setting", ["0", "many", "-2", "1.5"])
def test_a_wrong_number_of_threads_is_named(monkeypatch, setting):
    monkeypatch.setenv("HPFPY_THREADS", setting)
    with pytest.raises(ValueError, match=f"HPFPY_THREADS must be a whole number .* not '{setting}'"):
        threads.count()


def test_a_traced_launch_may_be_empty(cli, tmp_path):
    (source := tmp_path / "gathers.py").write_text(
        "import numpy as np\ndef step(x, i):\n    for t in range(3):\n        d = x[i]\n        x += 1\n"
        "    return d\nfor n, m in (50, 200), (30, 100), (7, 30), (5, 0):\n"
        "    print(step(np.arange(float(n)), np.arange(m) % n).size)\n"
    )
    env = {"HPFPY_FORCE_PARALLEL": 1, "HPFPY_THREADS": 2}
    assert cli("run", "--profile", source, env=env, cwd=tmp_path).stdout.split() == ["200", "100", "30", "0"]


def test_products_are_shared_along_any_axis_and_leave_blas_as_it_was(python):
    program = """
        import threadpoolctl

        before = [blas["num_threads"] for blas in threadpoolctl.threadpool_info()]
        for dtype in np.float32, np.float64:
            for m, k, n in (2001, 40, 50), (50, 40, 2001), (50, 2001, 40), (5, 259, 1101):
                rng = np.random.default_rng(0)
                arrays = [rng.integers(9, size=s).astype(dtype) for s in [(m, k), (k, n), (k, m), (n, k + 1)]]
                print(all(map(np.array_equal, products(*arrays), products.__wrapped__(*arrays))))
        print(before == [blas["num_threads"] for blas in threadpoolctl.threadpool_info()])
    """
    assert python(program) == ["True"] * 9


def test_every_form_has_threads_and_strided_arguments_stay_in_place(start):
    script = Path(__file__).with_name("thread_checks.py")
    assert start([sys.executable, script], {"HPFPY_THREADS": 3, "HPFPY_CFLAGS": "-O0"}).finish().stdout == ""


def test_a_compiler_without_threads_gives_one_and_doctor_says_so(start, tmp_path):
    (tmp_path / "pthread.h").write_text("#error there are no threads here\n")
    (tmp_path / "smoothing.py").write_text(KERNELS)
    program = """
import os
from smoothing import *
from hpfpy.cli import doctor
before = len(os.listdir("/proc/self/task"))
print(agrees(0), len(os.listdir("/proc/self/task")) <= before, doctor._threads())
"""
    env = {"CC": f"{toolchain.find_compiler()[0]} -I{tmp_path}", "HPFPY_THREADS": 3, "HPFPY_CFLAGS": "-O0"}
    said = start([sys.executable, "-c", program], env | {"HPFPY_CACHE": tmp_path}, tmp_path).finish().stdout
    assert said.startswith("True True 1, since the C compiler cannot build POSIX threads")
