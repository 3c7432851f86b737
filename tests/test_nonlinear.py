"""Proofs about nonlinear subscripts, and their inverses, against enumeration."""

import bisect
import itertools
import math
import random
import subprocess
import sys

import pytest
import sympy

from hpfpy.analysis.nonlinear import Loop, Monotony, invert, is_injective, monotony

SYMBOLS = {name: sympy.Symbol(name, integer=True) for name in "ijknm"}
RISING, FALLING, NEVER_FALLING = Monotony(1, True), Monotony(-1, True), Monotony(1, False)


def run(text, **values):
    return eval(text, {"math": math, "bisect": bisect, **values})


def problem(subscript, loops, facts=""):
    """Build SymPy's view of `"i*n + j"` and `"i, 0, m; j, 0, n"`. Python's is the oracle."""
    nest = [Loop(*run(loop, **SYMBOLS)) for loop in loops.split(";")]
    return run(subscript, **SYMBOLS), nest, run(f"[{facts}]", **SYMBOLS)


def iterations(loops, values):
    if not loops:
        yield values
        return
    name, bounds = loops[0].strip().split(",", 1)
    for value in range(*run(bounds, **values)):
        yield from iterations(loops[1:], {**values, name: value})


def check_by_enumeration(subscript, loops, facts=""):
    """Check whatever is claimed about a nest, at several sizes, and return the claims."""
    arguments = problem(subscript, loops, facts)
    order, injective, inverse = monotony(*arguments), is_injective(*arguments), invert(*arguments)
    *outer, inner = loops.split(";")
    name, bounds = inner.strip().split(",", 1)
    solution = inverse and compile(inverse.text, "inverse", "eval")
    for sizes in ({"n": n, "m": m} for n, m in [(0, 0), (1, 3), (4, 1), (7, 2), (5, -2), (-1, 4)]):
        if min(run(f"[0, {facts}]", **sizes)) < 0:
            continue
        touched = [run(subscript, **point) for point in iterations([*outer, inner], sizes)]
        assert not injective or len(set(touched)) == len(touched), (subscript, loops, sizes)
        if order:
            steps = [order.sign * (b - a) for a, b in itertools.pairwise(touched)]
            assert min(steps, default=1) >= order.strict, (subscript, loops, sizes)
        for point in iterations(outer, sizes) if inverse else ():
            span = range(*run(bounds, **point))
            row = [run(subscript, **point, **{name: index}) for index in span]
            for v in {-1000, 0, *(element + offset for element in row for offset in (-1, 0, 1))}:
                passed = [(element >= v) == (inverse.sign > 0) for element in row]
                assert passed == sorted(passed), (subscript, loops, point)
                assert run(solution, **point, v=v) == span.start + passed.count(False), (subscript, point, v)
    return order, injective, inverse and inverse.form


@pytest.mark.parametrize(
    ("subscript", "loops", "facts", "expected"),
    [
        ("i*i", "i, 0, n", "", (RISING, True, "quadratic")),
        ("i*i", "i, -n, n", "", (None, False, None)),
        ("i*i", "i, -n, 1", "", (FALLING, True, "quadratic")),
        ("i*(2*n - i + 1)//2", "i, 0, n", "", (RISING, True, "quadratic")),
        ("(3*i*i + m*i)//7", "i, 0, n", "m", (NEVER_FALLING, False, "quadratic")),
        ("3*(i//4)", "i, m, n", "", (NEVER_FALLING, False, "linear")),
        ("m*i", "i, 0, n", "", (None, False, None)),
        ("m*i", "i, 0, n", "m - 1", (RISING, True, "linear")),
        ("i % 3", "i, 0, n", "", (None, False, None)),
        ("i**3 + i", "i, m, n", "m", (RISING, True, "bisect")),
        ("2**k", "k, 0, n", "", (RISING, True, "exponential")),
        ("2**(n - 1 - k) + m", "k, 0, n", "", (FALLING, True, "exponential")),
        ("(3**k - 1)//2", "k, 0, n", "", (RISING, True, "exponential")),
        ("2**k + k", "k, 0, n", "", (RISING, True, "bisect")),
        ("i*(i + 1)//2 + j", "i, 0, n; j, 0, i + 1", "", (RISING, True, "linear")),
        ("i*(i - 1)//2 + j", "i, 0, n; j, 0, i", "", (RISING, True, "linear")),
        ("i*(i - 1)//2 + j", "i, 0, n; j, 0, i + 1", "", (NEVER_FALLING, False, "linear")),
        ("i*n - i*(i + 1)//2 + j", "i, 0, n; j, i, n", "", (RISING, True, "linear")),
        ("i*n + j", "i, 0, m; j, 0, n", "", (RISING, True, "linear")),
        ("i*n + j", "i, 0, m; j, 0, n + 2", "", (None, False, "linear")),
        ("i + j*m", "i, 0, m; j, 0, n", "", (None, True, "linear")),
        ("i*n - j", "i, 0, m; j, 0, n", "", (None, True, "linear")),
        ("(i*m + j)*n + k", "i, 0, 3; j, 0, m; k, 0, n", "", (RISING, True, "linear")),
        ("j + 2**k", "k, 0, n; j, 0, 2**k", "", (RISING, True, "linear")),
        ("i*2**(m + 1) + j + 2**m", "i, 0, n; j, 0, 2**m", "m", (RISING, True, "linear")),
        # Only every other row has an iteration, so no two neighbouring rows contradict anything.
        ("j", "i, 0, n; j, 0, i % 2", "", (NEVER_FALLING, False, "linear")),
    ],
)
def test_what_is_proved(subscript, loops, facts, expected):
    assert check_by_enumeration(subscript, loops, facts) == expected


@pytest.mark.parametrize("subscript", ["i // n", "i // 2**n", "2**(i - 1)", "n**i"])
def test_subscripts_outside_the_theory_get_no_answer(subscript):
    arguments = problem(subscript, "i, 0, n")
    assert (monotony(*arguments), is_injective(*arguments), invert(*arguments)) == (None, False, None)


def random_nest(rng):
    a, b, c = (rng.choice([1, 1, 2, 3, 5, -1, -2, "n"]) for _ in range(3))
    core = rng.choice(["i", "i*i", f"i*(i + {b})", f"{rng.choice([2, 3, 4])}**i", "i**3", "i*(2*n - i)"])
    subscript = f"{a}*(({core} + {b})//{rng.choice([1, 1, 2, 3])}) + {rng.choice([c, c, 'm', 'i'])}"
    loops = f"i, {rng.choice([0, 0, 1, 2] if '**i' in core else [0, 0, 1, -2, 'm'])}, n"
    if rng.random() < 0.3:
        subscript += f" + {c}*j"
        loops += f"; j, {rng.choice([0, 0, 'i'])}, {rng.choice([2, 'i', 'i + 1', 'n', 'i//2'])}"
    return subscript, loops


def test_random_subscripts():
    rng = random.Random(0)
    forms = {check_by_enumeration(*random_nest(rng))[2] for _ in range(25)}
    assert forms == {"linear", "quadratic", "exponential", "bisect", None}


@pytest.mark.parametrize(
    ("subscript", "size"),
    [("i*i", 2**40), ("i*(i + 1)//2", 2**40), ("i*(2*n - i)//3", 2**40), ("7*i + 1", 2**62), ("i**3", 2**30)]
    + [("2**i", 200), ("5*3**i - 2", 200)],
)
def test_inverses_are_exact_beyond_double_precision(subscript, size):
    text, rng = invert(*problem(subscript, "i, 0, n")).text, random.Random(0)
    for index in [(2**27 + 1) % size, *(rng.randrange(size // 2, size) for _ in range(50))]:
        element = run(subscript, i=index, n=size)
        assert [run(text, v=element + offset, n=size) for offset in (-1, 0, 1)] == [index, index, index + 1]


def test_importing_the_solver_does_not_load_sympy():
    code = "import sys, hpfpy.analysis.nonlinear; sys.exit('sympy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True, timeout=60)
