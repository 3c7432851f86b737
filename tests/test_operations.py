"""NumPy's operators, methods and functions on DistArrays, outside compiled code."""

import pytest

PREAMBLE = """
import pytest, numpy as np, hpfpy_runtime as rt, scipy.special

def arrays(dist, other):
    rng = np.random.default_rng(0)
    plain = dict(
        d=rng.random((7, 5)), e=rng.random((7, 5)), n=rng.integers(1, 9, (7, 5), "int8"),
        row=rng.random(5).astype("f4"), column=rng.random((7, 1)), point=np.array(2.0), none=np.ones((0, 5)),
        order=rng.permutation(7),
    )
    dists = dict(d=dist, e=other, n=dist)
    spread = {name: rt.distribute(value, dists.get(name)) for name, value in plain.items()}
    common = dict(np=np, scipy=scipy, a=rng.random((7, 5)))
    return plain | common, spread | common

def same(got, expected, close):
    if isinstance(expected, tuple):
        return [same(*pair, close) for pair in zip(got, expected, strict=True)]
    assert type(got) is (rt.DistArray if type(expected) is np.ndarray else type(expected)), type(got)
    got = got.gather() if type(got) is rt.DistArray else got
    if close:
        np.testing.assert_allclose(got, expected, rtol=1e-12, strict=True)
    else:
        np.testing.assert_array_equal(got, expected, strict=True)

def check(lines, dist, other, close=False):
    plain, spread = arrays(dist, other)
    for line in lines.strip().splitlines():
        try:
            with rt.stats() as s:
                exec(line, plain), exec(line, spread)
            assert s.interpreted == 0
            for name in ("r", "d", "e", "n"):
                same(spread[name], plain[name], close)
        except Exception as error:
            error.add_note(f"{line} with {dist} and {other}")
            raise
"""

ELEMENTWISE = """
LINES = '''
r = d + 1, 2 - d, d * e, d / a, a / d, -d, abs(d), d ** 2, d // e, d % 0.3
r = d == d, d != e, d < 0.5, a >= d, (d > 0.2) & ~(e > 0.7), d == [1, 2, 3, 4, 5]
r = n + 100, n * 0.5, n << 1, n + np.int64(1), row * 2.0, row * np.float64(2), np.add(n, 1, dtype="f2")
r = d - row, column * d, row + column, point * d, point + 1, none + row, np.ones((2, 7, 5)) * e
r = np.sqrt(d), np.maximum(d, e), divmod(n, 3), np.frexp(d), scipy.special.ndtr(d)
r = d; d += e
d *= row; n += n
r = np.add(d, 1, out=e, where=n > 4) is e
r = np.modf(d, out=(d, e))
r = np.shape(d), np.ndim(d), np.size(d, 1), np.iscomplexobj(d), bool(point), float(point), d.item(-2)
r = d.item(1, 2), d.itemsize
'''
for dist, other in [
    ("BLOCK, *", "BLOCK, *"), ("*, BLOCK", "BLOCK, BLOCK"),
    ("CYCLIC(2), CYCLIC", "*, *"), ("*, *", "CYCLIC, *"),
]:
    check(LINES, dist, other)
    d = rt.random(0, (9, 4), dist)
    held = d.local
    with rt.stats() as s:
        d += d * np.arange(4)
        assert (d + 1).dist == dist
    assert s.bytes == 0
    np.testing.assert_array_equal(held, d.gather()[d.local_slices])

d, n = rt.random(0, 6), rt.distribute(np.arange(5, -1, -1) - 1)
assert d != None and not d == "text" and {d: 1}[d]
for kind, text, code in [
    (ValueError, "broadcast", "d + np.ones(5)"),
    (ValueError, "broadcast shape", "np.add(d, np.ones((2, 6)), out=d)"),
    (ValueError, "ambiguous", "bool(d == d)"),
    (ValueError, "negative", "n ** n"),
    (TypeError, "cast", "n += 0.5"),
    (TypeError, "NotImplemented", "d + None"),
    (TypeError, "gather", "a = np.ones(6); a += d"),
    (TypeError, "gather", "np.asarray(d)"),
    (TypeError, "gather", "list(d)"),
    (AttributeError, "gather", "d.tolist()"),
    (FloatingPointError, "divide", "with np.errstate(all='raise'): 1 / n"),
    *[(ValueError, "differ", "d + rt.rank()")] * (rt.size() > 1),
    *[(ValueError, "differ", "rt.zeros(9999) + (np.arange(9999) == 5 + rt.rank())")] * (rt.size() > 1),
]:
    with pytest.raises(kind, match=text):
        exec(code)
"""

COMPILED = """
check('''
r = d.max(), d.sum(axis=0), np.mean(e, axis=1, keepdims=True), np.add.reduce(n, 1)
r = d.T, n.astype(np.float32), d.reshape(5, 7)
r = d @ row, np.linalg.norm(d), np.where(d > 0.5, d, 0), np.concatenate([d, e])
r = d[order], 3 in n
d[d < 0.5] = 0
d[:, 0] = order
''', "BLOCK, *", "*, CYCLIC", close=True)

d = rt.random(0, (6, 6))
with pytest.raises(TypeError, match="np.array2string is not compiled.*gather"):
    np.array2string(d)
np.save("d", d)
np.testing.assert_array_equal(np.load("d.npy"), d.gather())
"""


@pytest.mark.parametrize("ranks", [1, 4])
def test_ufuncs_need_no_compiler(mpi, ranks):
    mpi(ranks, PREAMBLE + ELEMENTWISE, env={"CC": "no-such-compiler"})


def test_the_rest_is_compiled_on_demand(mpi, tmp_path):
    assert mpi(2, PREAMBLE + COMPILED, env={"HPFPY_CFLAGS": "-O0"}, cwd=tmp_path).stderr == ""
