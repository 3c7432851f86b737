"""Ranks, sub-communicators, counters and threads."""

import sys

import pytest

import hpfpy_runtime as rt
from hpfpy_runtime.job import launch, node, world


def test_importing_the_runtime_loads_neither_mpi_nor_the_compiler(start):
    program = "import sys, hpfpy_runtime; print(*sys.modules)"
    modules = set(start([sys.executable, "-c", program]).finish().stdout.split())
    assert not modules & {"mpi4py.MPI", "hpfpy", "lark", "islpy", "sympy"}


def test_stats_are_live_inside_frozen_after_and_nest():
    with world.pretend(8, rank=3) as ranks:
        assert (rt.rank(), rt.size()) == (3, 8)
        ranks.counts.bytes += 1
        with rt.stats() as outer:
            ranks.counts.bytes += 10
            with rt.stats() as inner:
                ranks.counts.bytes += 100
                assert (outer.bytes, inner.bytes) == (110, 100)
            ranks.counts.bytes += 1000
        ranks.counts.bytes += 10000
    assert (outer.bytes, inner.bytes, outer.messages) == (1110, 100, 0)


def test_sub_communicators_and_shared_errors(mpi):
    script = """
        import pytest, hpfpy_runtime as rt
        from mpi4py import MPI
        from hpfpy_runtime.job import agreement, world

        me = MPI.COMM_WORLD.rank
        if me == 0:
            assert rt.size() == 3  # asking is not collective
        half = MPI.COMM_WORLD.Split(me % 2)
        closed = []
        with rt.stats() as s, rt.use(half):
            assert (rt.rank(), rt.size()) == (half.rank, half.size)
            first = world.current()
            assert first.comm.Compare(half) == MPI.CONGRUENT
            first.counts.messages += 1
            first.caches["plans"] = type("Plans", (), {"close": lambda self: closed.append(1)})()
            with rt.use(MPI.COMM_SELF):
                assert rt.size() == 1
        assert s.messages == 1 and rt.size() == 3
        with rt.use(half):
            assert world.current() is first and not closed
        half.Free()
        assert closed and first not in world.live
        with pytest.raises(ValueError, match="COMM_NULL"), rt.use(half):
            pass

        with pytest.raises(KeyError, match="1"), agreement.shared_errors(world.current()):
            if me:
                raise KeyError(me)
    """
    assert mpi(3, script).stderr == ""


@pytest.mark.parametrize("crowded", [False, True])
def test_threads_and_yielding_follow_the_cores(start, crowded):
    program = """
import os, hpfpy_runtime, threadpoolctl
from hpfpy_runtime.job.threads import limit_blas
limit_blas()
print({pool["num_threads"] for pool in threadpoolctl.threadpool_info()})
print("MPIR_CVAR_ENABLE_HEAVY_YIELD" in os.environ)
"""
    variables = {"PMI_RANK": 0, "PMI_SIZE": 1000, "MPI_LOCALNRANKS": launch.cores() + crowded}
    unset = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MPIR_CVAR_ENABLE_HEAVY_YIELD"])
    result = start([sys.executable, "-c", program], variables | unset).finish()
    assert result.stdout.split() == ["{1}", str(crowded)]


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({"SLURM_STEP_TASKS_PER_NODE": "1,32", "SLURM_NODEID": "1"}, 32),
        ({"SLURM_STEP_TASKS_PER_NODE": "1,32", "SLURM_NODEID": "0"}, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": "8(x3),5,4", "SLURM_NODEID": "3"}, 5),
        ({"PMI_RANK": "7", "PMI_SIZE": "33", "PALS_LOCAL_SIZE": "4"}, 4),
    ],
)
def test_before_mpi_starts_the_launcher_tells_who_shares_the_node(monkeypatch, variables, ranks):
    for name, value in ({"SLURM_PROCID": "7", "SLURM_STEP_NUM_TASKS": "33"} | variables).items():
        monkeypatch.setenv(name, value)
    assert node.current().ranks == ranks


@pytest.mark.parametrize(("apart", "ranks"), [("0", 3), ("1", 1)])
def test_then_mpi_does_whatever_the_variables_say(mpi, apart, ranks):
    script = """
        import os
        os.environ["MPI_LOCALNRANKS"] = "2"
        import hpfpy_runtime as rt
        from hpfpy_runtime.job import node
        rt.size()
        print(node.current().ranks)
    """
    assert mpi(3, script, env={"MPIR_CVAR_NOLOCAL": apart}).stdout.count(str(ranks)) == 3


def test_cores_divide_by_who_may_use_them():
    socket, other = set(range(8)), set(range(8, 16))
    assert node.share(socket, [socket, socket, socket, other]) == 2
    assert node.share(other, [socket, socket, socket, other]) == 8
    assert node.share({0}, [{0}, {0}]) == 1


@pytest.mark.parametrize(
    ("setting", "variables", "level"),
    [
        ("thread_level='funneled'", {}, "FUNNELED"),
        ("threads=False", {}, "SINGLE"),
        ("", {"MPI4PY_RC_THREAD_LEVEL": "serialized"}, "SERIALIZED"),
    ],
)
def test_the_thread_level_is_mpi4pys(start, setting, variables, level):
    program = f"""
import mpi4py
mpi4py.rc({setting})
from hpfpy_runtime.job import startup
startup.start()
from mpi4py import MPI
assert MPI.Query_thread() == MPI.THREAD_{level}
"""
    start([sys.executable, "-c", program], variables).finish()
