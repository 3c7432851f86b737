"""Calling compiled code on several ranks: agreement, faults, communicators and long jobs."""

import os
import signal
import sys
import textwrap
import time

import pytest

KERNELS = """
import numpy as np

def smooth(u: "float64[:]", weight: float):
    u[1:-1] = weight * (u[:-2] + u[2:])
    return u.sum()

def pick(u: "float64[:]", k: "int64[:]"):
    return u[k].sum()

def ramp(n: int):
    return 2.0 * np.arange(n)

def spin(u: "float64[:]", rounds: int):
    for i in range(len(u)):
        for _ in range(rounds):
            u[i] = np.cos(u[i])

def total(u, extra):
    return u.sum()

def misplaced(u):
    #HPF$ DISTRIBUTE u(BLOCK, *)
    u += 1

def twice(u, undo):
    first = u[0]
    u *= 2
    print(end="")
    if undo:
        np.random.default_rng(0).shuffle(u)
        u[:] = first
    return u[-1]

def shift(u: "uint8[:]"):
    u[-3:] = u[:3] + 7
    return u[-5:].sum()
"""

PRELUDE = """
import gc, sys
import numpy as np, pytest, hpfpy_runtime as rt
from mpi4py import MPI
import kernels
me = rt.rank()
"""


@pytest.fixture(scope="module")
def driver(cli, tmp_path_factory):
    folder = tmp_path_factory.mktemp("calls")
    (folder / "kernels.hpy").write_text(KERNELS)
    cli("build", folder / "kernels.hpy")

    def write(text):
        (folder / "driver.py").write_text(PRELUDE + textwrap.dedent(text))
        return folder / "driver.py"

    return write


def test_errors_reach_every_rank_and_the_job_goes_on(mpi, driver):
    script = """
        u = np.ones(12)
        for arguments, text in [
            ((u, 0.5 + me), "`weight` differs .*0.5 against 1.5"),
            ((u, 0.0 * (-1) ** me), "`weight` differs"),
            ((np.ones(12 + me), 0.5), r"`u` differs .*float64.12. against float64.13."),
            ((u.astype("f4" if me else "f8"), 0.5), "`u` differs .*float32"),
            ((u * me, 0.5), "`u` differs .*in its values"),
        ]:
            with pytest.raises(ValueError, match=text):
                kernels.smooth(*arguments)
        with pytest.raises(ValueError, match="`extra` differs"):
            kernels.total(u, [me] * 100)
        with pytest.raises(ValueError, match="the call differs"):
            kernels.total(u, 0.5) if me else kernels.smooth(u, 0.5)
        assert kernels.smooth(u, 0.5) == 12
        with pytest.raises(TypeError, match="must be an array float64"):
            kernels.smooth(u.astype("f4"), 0.5)

        # Only the last rank meets the bad subscript.
        with pytest.raises(IndexError):
            kernels.pick(rt.distribute(u), rt.distribute(np.array([0] * 11 + [12])))
        assert kernels.pick(rt.distribute(u), np.arange(12)) == 12
    """
    mpi(2, driver(script))


def test_distributed_results_local_parts_and_communicators(mpi, driver):
    script = """
        with rt.distributed():
            d = kernels.ramp(11)
        assert isinstance(d, rt.DistArray) and isinstance(kernels.ramp(11), np.ndarray)
        for dist in ("BLOCK", "CYCLIC(2)"):
            d, expected = rt.distribute(np.arange(11.0), dist), np.arange(11.0)
            for _ in range(3):
                d.local[...] += d.local**2 % 3
                expected += expected**2 % 3
                assert kernels.smooth(d, 0.5) == kernels.smooth.python(expected, 0.5)
                assert np.array_equal(d.local, expected[d.local_slices])

        half = MPI.COMM_WORLD.Split(me // 2)
        mine = half.Irecv(mail := np.zeros(1))
        with rt.use(half):
            assert kernels.smooth(rt.distribute(np.ones(9 + me // 2)), 0.5) == 9 + me // 2
            with pytest.raises(ValueError, match="another communicator"):
                kernels.smooth(d, 0.5)
        half.Send(np.array([5.0]), half.rank)
        mine.Wait()
        assert mail == 5
        half.Free()
        assert kernels.total(d, None) == expected.sum()
    """
    mpi(3, driver(script))


def test_arguments_of_a_call_that_needs_python_stay_where_they_are(mpi, driver):
    script = """
        u, d = np.ones(9000), rt.distribute(np.ones(9000))
        for array, most in (u, u.nbytes), (d, 999):
            with rt.stats() as stats:
                assert kernels.twice(array, False) == 2
            assert stats.bytes < most and (array == 2).all(), stats
        assert kernels.twice(u, True) == 2 and (u == 2).all()
    """
    mpi(3, driver(script))


def test_many_calls_leak_nothing(mpi, driver):
    script = """
        d = rt.distribute(np.ones(40))
        def calls(count):
            for k in range(count):
                kernels.smooth(d, k / count / 2)
                kernels.ramp(8)
            gc.collect()
            sys._clear_type_cache()
            return sys.getallocatedblocks()
        before = calls(100)
        assert calls(600) - before < 200
    """
    mpi(2, driver(script), timeout=300)


def test_elements_past_2_to_the_31(mpi, driver):
    script = """
        d = rt.zeros(2**31 + 2**20, np.uint8)
        d[:3] = [1, 2, 3]
        assert kernels.shift(d) == 27 and d[-3:].tolist() == [8, 9, 10]
    """
    mpi(2, driver(script))


def test_failed_first_call_compilation_is_reported_once(mpi, driver):
    result = mpi(2, driver("kernels.misplaced(np.ones(5))"), check=False, timeout=60)
    assert result.returncode != 0 and "Traceback" not in result.stderr
    assert result.stderr.count("kernels.hpy:23:") == 1, result.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_ctrl_c_inside_c(start, driver, ranks):
    script = driver('u = np.ones(4); kernels.spin(u, 1); print("ready", flush=True); kernels.spin(u, 10**14)')
    job = start([sys.executable, "-m", "hpfpy", "run", "-n", ranks, script])
    assert job.stdout.readline() == "ready\n", job.finish().stdout
    time.sleep(0.3)
    os.killpg(job.pid, signal.SIGINT)
    assert job.finish(30, check=False).returncode != 0
