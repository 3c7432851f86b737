"""Cyclic arrays kept without gaps, and arrays under a limit on addresses."""

import numpy as np
import pytest

from hpfpy_runtime.data import boxes, folding, layout


@pytest.mark.parametrize("dist", ["CYCLIC, *", "BLOCK, CYCLIC(3)", "CYCLIC(2), CYCLIC", "CYCLIC(40), *"])
@pytest.mark.parametrize("ranks", [4, 6])
def test_closed_forms_agree_with_enumeration(dist, ranks):
    where, numbers = layout.parse(dist, (23, 17), ranks), np.arange(23 * 17).reshape(23, 17)
    how, seen = folding.of(where), np.zeros((23, 17), int)
    for rank in range(ranks):
        own, block = where.owned(rank), how.owned(rank)
        assert boxes.shape_of(own) == boxes.shape_of(block)
        seen[boxes.index(block, (0, 0))] += 1
        if boxes.volume(own):
            assert [list(axis) for axis in how.unfold(rank, block)] == [list(axis) for axis in own]
            assert (how.fold(rank, own), how.hull(rank)) == (block, boxes.hull([own]))
            assert how.fold((rank + 1) % ranks, own) is None
            ((_, subscript),) = how.subscripts(rank, (0, 0))
            np.testing.assert_array_equal(numbers[subscript], numbers[boxes.index(own, (0, 0))])
    assert (seen == 1).all()


KERNELS = """
import numpy as np, hpfpy, hpfpy_runtime as rt

def blind(x, y, w):
    x += y * w
    z = np.sqrt(x) + 1
    return z, (z * y).sum(), x.max()

def both_ways(x, y):
    for _ in range(4):
        x *= y
        y[1:] += 0.25 * x[:-1]
    return x.argmax(), x[5].sum()

def directed(x):
    #HPF$ DISTRIBUTE x(CYCLIC(3))
    x *= 2
    total = 0.0
    for i in range(len(x)):
        total += x[i]
    for i in range(len(x)):
        last = x[i]
    return total, last, (x * np.arange(len(x))).sum()

def check(function, plain, spread):
    expected, got = function(*plain), hpfpy.jit(function, strict=True)(*spread)
    flat = lambda result: result if isinstance(result, tuple) else (result,)
    for a, b in zip((*flat(got), *spread), (*flat(expected), *plain), strict=True):
        a = a.gather(root=0) if isinstance(a, rt.DistArray) else a
        if a is not None:
            np.testing.assert_allclose(a, b, 1e-12)

rng = np.random.default_rng(0)
for dist in ("CYCLIC", "CYCLIC(5)", "CYCLIC(2), CYCLIC", "*, CYCLIC"):
    x, y = rng.random((2, 211, 190) if "," in dist else (2, 50_003))
    w = rng.random(x.shape[-1])
    d, e = rt.distribute(x, dist), rt.distribute(y, dist)
    held = d.local
    with rt.stats() as s:
        z, *_ = hpfpy.jit(blind)(d.copy(), e, w)
    assert s.bytes == 0 and z.dist == dist and z.buffer.folded and e.buffer.folded
    for _ in range(2):
        check(blind, (x, y, w), (d, e, w))
        check(both_ways, (x, y), (d, e))
        np.testing.assert_array_equal(held, x[d.local_slices])
        held += 1
        x += 1
    check(blind, (x, y, w), (d, rt.distribute(y), w))
    rt.save("x.npy", d * 1)
    np.testing.assert_array_equal(np.load("x.npy"), x)
    back = rt.load("x.npy", dist)
    back[3::7] = x[3::7] = -1
    np.testing.assert_array_equal(back[2::3], x[2::3])
    assert back.buffer.folded
x = rng.random(50_003)
check(directed, (x.copy(),), (x,))
"""

LIMITED = """
import re, resource, numpy as np, hpfpy, hpfpy_runtime as rt

@hpfpy.jit
def smooth(u):
    u[1:-1] = 0.5 * (u[:-2] + u[2:])

@hpfpy.jit
def total(u):
    return u.sum()

def work(n):
    arrays = [rt.fromfunction(lambda i: i % 2, n, dist) for dist in ("BLOCK", "BLOCK", "CYCLIC", "CYCLIC(3)")]
    smooth(arrays[0])
    rt.save("u.npy", arrays[2])
    return [total(u) for u in arrays]

work(1 << 16)
used = 1024 * int(re.search(r"VmSize:\\s*(\\d+)", open("/proc/self/status").read())[1])
n = 1 << 23
# Four arrays and a temporary, where two whole ones would not fit.
resource.setrlimit(resource.RLIMIT_AS, (used + int(7.5 * 8 * n / rt.size()), resource.RLIM_INFINITY))
assert work(n) == [n / 2] * 4
"""


def test_kernels_on_folded_arrays_agree_with_numpy(mpi, tmp_path):
    mpi(4, KERNELS, cwd=tmp_path, env={"HPFPY_CFLAGS": "-O0"})


@pytest.mark.skipif("sys.platform != 'linux'", reason="reads /proc")
def test_a_rank_takes_addresses_only_for_its_share(mpi, tmp_path):
    mpi(4, LIMITED, cwd=tmp_path, env={"HPFPY_THREADS": 1})
    (tmp_path / "u.npy").unlink()
