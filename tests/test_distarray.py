"""DistArray's constructors and accessors against NumPy, in every kind of layout."""

import pytest

AGAINST_NUMPY = """
import copy, pytest, numpy as np, hpfpy_runtime as rt
from mpi4py import MPI
from hpfpy_runtime.data import layout, parts

P, me = rt.size(), rt.rank()
UNEVEN = "GEN_BLOCK(" + ",".join(["0"] * (P - 1) + ["7"]) + "), *"
CASES = [
    ((7, 5), None), ((7, 5), "*, BLOCK"), ((7, 5), "BLOCK, BLOCK"), ((7, 5), "*, *"), ((7, 5), UNEVEN),
    ((11, 9), "CYCLIC, *"), ((11, 9), "CYCLIC(2), CYCLIC(3)"), ((9, 2, 10), "CYCLIC(2), *, CYCLIC(2)"),
    ((2,), "BLOCK"), ((13,), "cyclic(3)"), ((0, 3), None), ((3, 0), None), ((), None),
    ((5, 30011), "*, BLOCK"), ((150001,), "CYCLIC(7)"),
]

def same(got, expected):
    assert type(got) is type(expected), (type(got), type(expected))
    np.testing.assert_array_equal(got, expected, strict=True)

def keys(shape, rng):
    yield from ((), ..., None)
    for _ in range(5):
        key = []
        for n in shape[: rng.integers(len(shape) + 1)]:
            ends = [None if rng.random() < 0.5 else int(rng.integers(-n - 2, n + 2)) for _ in "ab"]
            sliced = slice(*ends, int(rng.choice([1, 2, 4, -1, -3])))
            key.append(int(rng.integers(-n, n)) if n and rng.random() < 0.3 else sliced)
        yield (*key, None, ...) if rng.random() < 0.3 else tuple(key)
    if shape and min(shape):
        yield from ((..., -1), (0,) * len(shape))

for shape, dist in CASES:
    a = np.asarray(np.random.default_rng(5).random(shape))
    d = rt.random(5, shape, dist)
    assert (d.shape, d.dtype, d.ndim, d.size) == (a.shape, a.dtype, a.ndim, a.size)
    same(d.gather(), a)
    np.testing.assert_array_equal(d.local, a[d.local_slices])
    whole = d.gather(root=P - 1)
    same(whole, a) if me == P - 1 else same(whole, None)
    same(rt.from_local(a[d.local_slices], shape, dist).gather(), a)
    same(rt.distribute(np.asfortranarray(a).reshape(shape).astype(">f4"), dist).gather(), a.astype("f4"))
    same(rt.distribute(d).gather(), a)
    same(rt.zeros(shape, "int8", dist).gather(), np.zeros(shape, "int8"))
    f = lambda *i, scale: scale * sum(k * x for k, x in enumerate(i, 1))
    expected = np.asarray(np.fromfunction(f, shape, dtype=int, scale=1j))
    same(rt.fromfunction(f, shape, dist=dist, dtype=int, scale=1j).gather(), expected)

    twin, held = copy.deepcopy(d), d.local
    for _ in range(2):  # one view serves until the next compiled call
        held += 1
        a += 1
        same(d.gather(), a)
    rng = np.random.default_rng(1)
    for key in keys(shape, rng):
        same(d[key], a[key])
        d[key] = a[key] = rng.random(np.shape(a[key]))
    np.testing.assert_array_equal(held, a[d.local_slices])
    d.local *= 2
    d.sync()
    same(d.buffer.replicate(), np.asarray(2 * a))
    same(twin.gather(), np.asarray(np.random.default_rng(5).random(shape)))

# Aligned arrays: reversed and strided, on one column of the grid, and replicated along it.
template = layout.parse("BLOCK, BLOCK", (20, 4), P)
for subscripts in ([(0, -2, 19), 3], [(0, 1, 2), None]):
    a = np.arange(9.0)
    d = rt.distribute(a)
    d.buffer.place(layout.align(template, a.shape, subscripts))
    same(d[::-2], a[::-2])
    for root in range(P):
        same(d.gather(root), a if root == me else None)

d = rt.zeros((4000, 50))
with rt.stats() as s:
    d[::4, 10]
assert MPI.COMM_WORLD.allreduce(s.bytes) == 1000 * 8 * (P - 1)
"""

MISTAKES = """
import pickle, pytest, numpy as np, hpfpy_runtime as rt
from mpi4py import MPI

me = rt.rank()
d = rt.zeros((5, 3))
if me == 1:
    assert repr(d) == 'DistArray(shape=(5, 3), dtype=float64, dist="BLOCK, *"; rank 1 of 2 holds [3:5, 0:3])'
    assert (len(d), d.dist, d.local_slices) == (5, "BLOCK, *", (slice(3, 5), slice(0, 3)))

for kind, text, code in [
    (TypeError, "rt.save", "pickle.dumps(d)"),
    (IndexError, "out of bounds", "d[5]"),
    (IndexError, "not list", "d[[0, 1]]"),
    (ValueError, "root", "d.gather(root=2)"),
    (ValueError, "differ", "d[me]"),
    (ValueError, "differ", "rt.distribute(np.full(4, me))"),
    (ValueError, "differ", "rt.random(me, 4)"),
    (ValueError, "differ", "rt.zeros(3) if me else d.gather()"),
    (ValueError, "negative", "rt.zeros(-1)"),
    (ValueError, "BLOK", "rt.zeros(3, dist='BLOK')"),
    (ValueError, "2 axes", "rt.zeros(3, dist='BLOCK, *')"),
    (TypeError, "numbers", "rt.distribute(['a'])"),
    (ValueError, "rank 1 passed a block of shape", "rt.from_local(np.ones(3), 5)"),
    (ZeroDivisionError, "zero", "rt.fromfunction(lambda i: i * (1 // int(i[0] == 0)), 4)"),
]:
    with pytest.raises(kind, match=text):
        eval(code)

with rt.use(MPI.COMM_SELF):
    alone = rt.random(me, 4)
    with pytest.raises(ValueError, match="another communicator"):
        d.gather()
with rt.use(MPI.COMM_SELF):
    assert alone[0] == np.random.default_rng(me).random()
"""

PEAK = """
import re, sys, numpy as np, hpfpy_runtime as rt
from hpfpy_runtime.data import memory

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

path, shape = sys.argv[1], (4096, 4096)
share = 8 * 4096 * 4096 // rt.size()
rt.save(path, rt.random(0, (8, 8)))
idle = peak()
for dist in ("BLOCK, *", "BLOCK, BLOCK"):
    for make in (
        lambda: rt.random(0, shape, dist),
        lambda: rt.fromfunction(lambda i, j: np.sin(i) * j, shape, dist),
        lambda: rt.distribute(np.broadcast_to(1.0, shape), dist),
        lambda: rt.save(path, rt.random(0, shape, dist)),
        lambda: rt.load(path, dist),
    ):
        make()
        memory.trim(0)  # the pool keeps a fixed amount, which is large beside this small array
        assert 0.9 * share < peak() - idle < 1.5 * share, (dist, make.__code__, (peak() - idle) / share)
"""

LEAKS = """
import gc, os, sys, numpy as np, hpfpy_runtime as rt
from mpi4py import MPI
from hpfpy_runtime.job import world

def resident():
    return int(open("/proc/self/statm").read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

def cycles(count):
    for _ in range(count):
        comm = MPI.COMM_WORLD.Dup()
        with rt.use(comm):
            d = rt.zeros((64, 64))
            d.gather(), d.gather(0), rt.should_stop()
        comm.Free()
    gc.collect()
    return resident(), sys.getallocatedblocks()

memory, objects = cycles(300)
memory_after, objects_after = cycles(2100)  # MPICH has 2048 communicators to give
assert memory_after - memory < 1 << 20, memory_after - memory
assert objects_after - objects < 500, objects_after - objects
assert not world.live[1:]
"""


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_agrees_with_numpy(mpi, ranks):
    assert mpi(ranks, AGAINST_NUMPY).stderr == ""


@pytest.mark.parametrize("ranks", [1, 3])
def test_an_old_local_stays_a_view(mpi, ranks):
    script = """
        import numpy as np, hpfpy, hpfpy_runtime as rt
        from mpi4py import MPI

        @hpfpy.jit
        def by_columns(u):
            #HPF$ DISTRIBUTE u(*, BLOCK)
            u[1:] += u[:-1]

        for dist in ("BLOCK, *", "*, BLOCK", "CYCLIC(2), *"):
            a = np.arange(300.0 * 200).reshape(300, 200)
            d = rt.distribute(a, dist)
            mine = MPI.COMM_WORLD.bcast(np.arange(a.size).reshape(a.shape)[d.local_slices][1:])
            held = d.local[1:] if rt.rank() == 0 else None
            for value in (0, 0, 7):
                by_columns(d)
                a[1:] += a[:-1]
                if held is not None:
                    np.testing.assert_array_equal(held, a.flat[mine])
                    held[...] = value
                a.flat[mine] = value
                np.testing.assert_array_equal(d.gather(), a)
            del held
            by_columns(d)
            assert d.dist == "*, BLOCK" or rt.size() == 1
    """
    mpi(ranks, script, env={"HPFPY_CFLAGS": "-O0"})


def test_mistakes_are_raised_on_every_rank(mpi):
    mpi(2, MISTAKES)


@pytest.mark.skipif("sys.platform != 'linux'", reason="reads /proc")
def test_memory_divides_by_the_ranks(mpi, tmp_path):
    mpi(4, PEAK, tmp_path / "big.npy")
    (tmp_path / "big.npy").unlink()


@pytest.mark.skipif("sys.platform != 'linux'", reason="reads /proc")
def test_communicators_and_exchanges_leak_nothing(mpi):
    assert mpi(2, LEAKS).stderr == ""
