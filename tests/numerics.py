"""`numerics.py FOLDER GROUP` compares operations with NumPy, at edge values and at random ones."""

import itertools
import runpy
import sys
import warnings
from pathlib import Path

import numpy as np

import hpfpy
from hpfpy.ir.operations import LIBM, UFUNCS
from hpfpy.ir.types import DTYPES

EXACT = {"sqrt", "fabs", "copysign", "rint", "nextafter"}
ROUNDED = LIBM.keys() - EXACT | {"power", "float_power", "logaddexp"}
ROUNDED_IF_COMPLEX = {"multiply", "divide", "absolute", "square", "reciprocal", "sqrt"}
BLIND_TO_ZEROS = ("maximum", "minimum", "fmax", "fmin", "max()", "min()")
SUM_ERROR = 1000
"""In units of eps. A running sum of so many terms is off by about a million."""
POWERS = (0.5, -0.5, 1.5, -1.5, 2.5, -2.5, 1, -1, -2, 3, -3, 4, -4, 6, 7, -12, 31, 0, 1 / 3)


def edges(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        numbers = [0, 1, 2, 3, 7, 12, info.bits - 1, info.bits, info.bits + 1, info.max - 1, info.max]
        return np.array(numbers + [-k for k in numbers if info.min] + [info.min], dtype)
    if dtype.kind == "c":
        parts = [0.0, 1.0, -2.5, 0.3, 1e-3, -7.0]
        return np.array([complex(x, y) for x in parts for y in parts], dtype)
    info = np.finfo(dtype)
    numbers = [0.0, 0.1, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 10.0, 1e-5, 1e9, 2.0**info.nmant + 1]
    numbers += [info.smallest_subnormal, info.tiny, info.max, np.inf]
    return np.array(numbers + [-x for x in numbers] + [np.nan], dtype)


def operands(first, second, count=1500):
    """Every pair of edge values, and then random pairs."""
    random = np.random.default_rng(0)

    def drawn(dtype):
        if dtype.kind in "biu":
            return random.integers(-100, 100, count).astype(dtype)
        real, imag = random.normal(size=(2, count)) * 2.0 ** random.integers(-3, 3, count)
        return (real + 1j * imag if dtype.kind == "c" else real).astype(dtype)

    dtypes = np.dtype(first), np.dtype(second)
    pairs = np.meshgrid(*map(edges, dtypes))
    return [np.concatenate([x.ravel(), drawn(dtype)]) for x, dtype in zip(pairs, dtypes, strict=True)]


def differences(actual, expected, ulps, signed_zeros):
    """Where two results are further apart than `ulps`, or in any bit but those of a NaN."""
    same = (actual == expected) | (actual != actual) & (expected != expected)
    if expected.dtype.kind == "f" and signed_zeros:
        same &= (np.signbit(actual) == np.signbit(expected)) | (expected != 0)
    if ulps and expected.dtype.kind in "fc":
        close = abs(actual - expected) <= ulps * np.spacing(abs(expected))
        same |= close & ((actual != 0) | (expected != 0))
    return np.flatnonzero(~same)


def define(title, expressions):
    """A function of `x` and `y` that returns a list, in a file where the compiler can read it."""
    path = Path(sys.argv[1]) / f"{title}.py"
    path.write_text(f"import numpy as np\ndef kernel(x, y=None):\n    return [{', '.join(expressions)}]\n")
    return runpy.run_path(str(path))["kernel"]


def check(title, expressions, x, y, whole=False, fused=False):
    """`expressions` maps text in `x` and `y` to the ulps that it may be off. Yields the failures."""
    reference = define(title, expressions)
    # Apart, each operation gets a loop that vectorizes; that matters for floating point alone.
    compiled = hpfpy.jit(reference, strict=True, disable=["fuse"] * (x.dtype.kind == "f" and not fused))
    results = reference(x, y)
    if whole:  # NumPy's own results are whole on some processors only.
        precise = reference(x.astype(float), y.astype(float))
        results = [np.rint(p).astype(result.dtype) for p, result in zip(precise, results, strict=True)]
    for (text, ulps), actual, expected in zip(expressions.items(), compiled(x, y), results, strict=True):
        if actual.dtype != expected.dtype:
            yield f"{title}: {text} is {actual.dtype}, not {expected.dtype}"
        elif len(wrong := differences(actual, expected, ulps, not any(b in text for b in BLIND_TO_ZEROS))):
            shown = [f"({x[k]!s}, {y[k]!s}): {actual.flat[k]!s} for {expected.flat[k]!s}" for k in wrong[:3]]
            yield f"{title}: {text} differs {len(wrong)} times, at {'; '.join(shown)}"


def ufuncs(name):
    """Every compiled ufunc that has a loop for the dtype."""
    dtype, found = np.dtype(name), {}
    for function, kinds in UFUNCS.items():
        ufunc = getattr(np, function, None)
        if dtype.kind in kinds and ufunc and any(t.startswith(dtype.char * ufunc.nin) for t in ufunc.types):
            rounded = function in ROUNDED or dtype.kind == "c" and function in ROUNDED_IF_COMPLEX
            second = "y & 63" if function == "power" and dtype.kind == "i" else "y"
            found[f"np.{function}({', '.join(['x', second][: ufunc.nin])})"] = 4 * rounded
    return check(name, found, *operands(name, name))


def powers(name):
    return check(
        f"powers_{name}", {"x**2": 0} | {f"x**{n}": 4 for n in POWERS}, *operands(name, "bool", 20000)
    )


def uniform_powers(name):
    """The exponent is a number that only the run tells."""
    x, power = operands(name, "bool", 20000)[0], define(f"uniform_{name}", ["x**y"])
    compiled = hpfpy.jit(power, strict=True)
    for n in 1.0, 2.0, 3.0, -1.0, -2.0, 0.5, 1.7:
        if len(wrong := differences(compiled(x, n)[0], power(x, n)[0], 4 * (n != 2), True)):
            yield f"{name}: x**{n} differs at {x[wrong[:3]]}"


def exponentials(name):
    """Over the whole range of results, subnormal ones included."""
    info = np.finfo(name)
    x = np.linspace(np.log(info.smallest_subnormal) - 2, np.log(info.max) + 2, 100_001).astype(name)
    return check(f"exponentials_{name}", {"np.exp(x)": 4, "np.log(y)": 4, "np.log10(y)": 4}, x, np.exp(x))


def weak_scalars(name):
    texts = [
        "x + 1",
        "3 - x",
        "x * 0.1",
        "x / 3",
        "x // 3",
        "x % 4",
        "x**2",
        "x**3",
        "x > 0.1",
        "x == 300",
        "x < -1",
    ]
    texts += ["np.where(y, x, 2)", "np.maximum(x, 1)", "x * True", "x * np.float64(0.1)", "x + np.int8(-3)"]
    if np.dtype(name).kind == "i":
        texts += [f"(x + {np.iinfo(name).min}) // 2", "x // -1", "x % -3", "x << 40", "x >> 70"]
    return check(f"weak_{name}", {text: 4 * (text == "x**3") for text in texts}, *operands(name, "bool"))


def mixed(first, second):
    texts = ["x + y", "x * y", "x / y", "x // y", "x % y", "x < y", "x == y", "x >= y", "np.minimum(x, y)"]
    return check(f"mixed_{first}_{second}", dict.fromkeys(texts, 0), *operands(first, second))


def casts(name):
    x, y = operands(name, "bool")
    if x.dtype.kind == "f":  # Beyond 32 bits, NumPy's own result depends on the platform.
        x, y = x[abs(x) < 2**31], y[abs(x) < 2**31]
    # So it does from negative numbers to the wider unsigned types: x86 wraps them, and Arm mostly gives 0.
    wraps = x.dtype.kind not in "fc" or np.array([-1.0]).astype(np.uint64)[0]
    sources = {to: "x" if wraps or to not in ("uint32", "uint64") else "abs(x.real)" for to in DTYPES}
    return check(f"casts_{name}", {f"{source}.astype(np.{to})": 0 for to, source in sources.items()}, x, y)


def extreme_complex(name):
    parts = edges(np.zeros(0, name).real.dtype)
    x = np.zeros(len(parts) ** 2, name)
    x.real, x.imag = (part.ravel() for part in np.meshgrid(parts, parts))
    texts = {"abs(x)": 4, "np.isnan(x)": 0, "np.isfinite(x)": 0, "(x / y).real": 4, "(y / x).imag": 4}
    texts |= {"np.sqrt(x)": 4, "np.reciprocal(x).real": 4, "np.reciprocal(x).imag": 4}
    texts |= dict.fromkeys(["abs(x) < 2.2", "abs(x) >= 2.2", "abs(x) > 1e-7", "abs(x) <= 1e30"], 0)
    return check(f"extreme_{name}", texts, x, np.roll(x, 1))


def turns(name):
    real, imag, scale = np.random.default_rng(0).normal(size=(3, 400_000))
    x = (real + 1j * imag) * 3.0**scale
    x = x[abs(x) < 50]
    return check(f"turns_{name}", {"np.exp(x)": 4}, x.astype(name), x)


def circles(name):
    """A comparison that skips the root decides as the root would, within an ulp of the circle too."""
    for number, radius in enumerate((2.0, 0.3, 1e5)):
        texts = [f"abs(x) {relation} {radius}" for relation in ("<", "<=", ">", ">=")]
        x = (radius * np.exp(1j * np.linspace(0, 6, 5000))).astype(name)
        compiled = hpfpy.jit(define(f"circles_{name}_{number}", texts), strict=True)
        (r,) = hpfpy.jit(define(f"moduli_{name}", ["abs(x)"]), strict=True)(x)
        if not np.array_equal(compiled(x), [r < radius, r <= radius, r > radius, r >= radius]):
            yield f"{name}: comparisons of abs(x) with {radius} disagree with its value"


def listed():
    """The C compiler gets the numbers as a chain of choices, inside the loop of their sum."""
    function = define("listed", ["(a := np.array([1, 1j, -1, -1j]))", "np.var(a)"])
    if (variance := hpfpy.jit(function)(0)[1]) != 1:
        yield f"the variance of the fourth roots of one is {variance}"


def wide_integers():
    """Every magnitude, so that the conversion has to round in every place."""
    random = np.random.default_rng(0)
    x = random.integers(-(2**63), 2**63, 20000) >> random.integers(0, 64, 20000)
    yield from check("wide", {"x.astype(np.float64)": 0, "x * 1.0": 0, "x.astype(np.float32)": 0}, x, x)


def whole_results(name):
    """Programs truncate these, so an error of one ulp would be an error of one."""
    x, y = (part.ravel().astype(name) for part in np.meshgrid(np.arange(1, 11), np.arange(8)))
    texts = ["x**y", "np.exp2(x + y)", "np.log2(np.exp2(x + y))", "np.log10(10**y)", "np.hypot(3 * x, 4 * x)"]
    texts += ["np.exp(0 * x)", "np.cos(0 * x)", "np.log(x / x)"]
    yield from check(f"whole_{name}", dict.fromkeys(texts, 0), x, y, whole=True)
    # NumPy's own cube roots are whole on some processors only.
    roots = np.arange(-250, 251).astype(name)
    exponents = np.arange(-np.finfo(name).maxexp // 4, np.finfo(name).maxexp // 4)
    tens = np.array([f"1e{n}" for n in exponents]).astype(name)
    compiled = hpfpy.jit(define(f"roots_{name}", ["np.cbrt(x * x * x)", "np.log10(y)"]), strict=True)
    for actual, expected in zip(compiled(roots, tens), (roots, exponents), strict=True):
        if not np.array_equal(actual, expected):
            yield f"{name}: {actual[actual != expected][:3]} should be whole"


def positions(name):
    """An element gives the same bits in a whole vector, in a remainder and alone, hence on any rank."""
    compiled = hpfpy.jit(define(f"positions_{name}", ["np.exp(x) + np.sin(x) * np.log(x) + x**1.7"]))
    x = (np.random.default_rng(0).random(31 * 15) * 3).astype(name)
    for length in (3, 15, 31):
        if not np.array_equal(np.concatenate([*map(compiled, x.reshape(-1, length))], 1), compiled(x)):
            yield f"{name}: results in pieces of {length} differ from those of the whole"


def periods(name):
    """A costly loop that gathers divides in vectors, and needs no division within one period."""
    x, y = operands(name, name)
    ends = ((-7, 14), *((-(2**bits), 2**bits) for bits in (12, 22, 26, 51, 54)))
    more = np.concatenate([np.random.default_rng(0).uniform(*pair, 1500) for pair in ends]).astype(name)
    multiples = np.arange(-800, 800).astype(name) * (step := np.dtype(name).type(0.1) or 3)
    x = np.concatenate([x, more, multiples])
    y = np.concatenate([y, np.full_like(more, 7), np.full_like(multiples, step)])
    never = "np.exp(np.sin(y[(x > 0) * 1])) + np.cos(np.tanh(x[(y > 0) * 1])) > 9"
    return check(f"periods_{name}", {f"x {op} y * ~({never})": 0 for op in ("%", "//")}, x, y, fused=True)


def sums(name):
    """Ten million equal terms, with which a running sum drifts furthest."""
    texts = ["x.sum()", "x.mean() * x.size", "(x * y).sum()", "x.sum(axis=1).sum()", "(x @ y[0]).sum()"]
    texts += ["np.linalg.norm(x) ** 2 * 10", "np.einsum('ij,ij', x, y)", "x[y > 0].sum()"]
    if name == "float32":  # These are running sums, but in double precision.
        texts += ["x.sum(axis=0).sum()", "(x[:, 0] @ y).sum()", "x.ravel() @ y.ravel()"]
    compiled = hpfpy.jit(define(f"sums_{name}", texts), strict=True)
    for shape in ((1_250_000, 8), (8, 1_250_000)):
        x = np.full(shape, 0.1, name)
        exact = x.size * float(x[0, 0])
        for text, total in zip(texts, compiled(x, np.ones_like(x)), strict=True):
            if (error := abs(total - exact) / exact / np.finfo(name).eps) > SUM_ERROR:
                yield f"{name}{shape}: {text} is off by {error:.0f} eps"


def products(name):
    """Of whole numbers, and so exact. The shapes end inside a tile's rows, its vectors and its terms."""
    compiled, random = hpfpy.jit(define(f"products_{name}", ["x @ y"]), strict=True), np.random.default_rng(0)
    shapes = [
        (5, 7, 9),
        (6, 70, 130),
        (25, 257, 5),
        (77, 300, 33),
        (80, 9, 410),
        (150, 65, 17),
        (31, 2000, 8),
    ]
    for (m, k, n), orders in itertools.product(shapes, itertools.product("CF", repeat=2)):
        x, y = (random.integers(-4, 5, (*shape, 2)) @ [1, 1j] for shape in ((m, k), (k, n)))
        x, y = (
            (a if "complex" in name else a.real).astype(name, order)
            for a, order in zip((x, y), orders, strict=True)
        )
        if "complex" not in name:  # Neither may reach another row or column by way of the padding.
            x[-1, 0], y[-1, -1] = np.inf, np.nan
        if not np.array_equal(compiled(x, y)[0], x @ y, equal_nan=True):
            yield f"{name}: the product of {m} x {k} and {k} x {n}, in orders {orders}, is wrong"
    grams = hpfpy.jit(define(f"grams_{name}", ["x @ x.T", "x.T @ x"]), strict=True)
    for shape in (25, 257), (77, 300), (410, 35), (13, 2000):
        x = random.integers(-4, 5, shape).astype(name)
        if not all(map(np.array_equal, grams(x), (x @ x.T, x.T @ x))):
            yield f"{name}: a product of {shape} with its transpose is wrong"


REAL, COMPLEX = ("float32", "float64"), ("complex64", "complex128")
PAIRS = [("uint64", "int64"), ("int8", "uint8"), ("uint32", "int32"), ("int64", "float32"), ("bool", "int16")]
GROUPS = {
    "integers": map(ufuncs, DTYPES[:9]),
    "reals": (
        test(name)
        for test in (ufuncs, powers, uniform_powers, exponentials, whole_results, positions)
        for name in REAL
    ),
    "complex": (test(name) for test in (ufuncs, extreme_complex, turns, circles) for name in COMPLEX),
    "sums": map(sums, REAL),
    "products": map(products, REAL + COMPLEX),
    "periods": map(periods, ("int64", *REAL)),
    "conversions": itertools.chain(
        itertools.starmap(mixed, PAIRS),
        map(weak_scalars, ("int8", "int32", "float32")),
        map(casts, ("int64", "uint64", "float32", "float64", "complex128")),
        [wide_integers(), listed()],
    ),
}

if __name__ == "__main__":
    with warnings.catch_warnings(action="ignore"):
        sys.exit("\n".join(itertools.chain.from_iterable(GROUPS[sys.argv[2]])) or None)
