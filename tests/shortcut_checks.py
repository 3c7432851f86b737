"""Calls by shortcut against CPython. Each function meets one set of arguments after another."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import oracle
import shortened

import hpfpy

SCALE, CASES = 2.0, []


def grid():
    return np.arange(24.0).reshape(4, 6) / 7


def case(*calls):
    """Each call is a function that makes arguments, and whether a shortcut takes them, or None."""
    return lambda function: CASES.append((function, calls))


def twice(a):
    return [a, a]


def halves(a):
    return [a[0], a[1]]


def shifted(a):
    return [a[0, 1:], a[0, :-1]]


@case(
    (lambda: halves(grid()), True),
    (lambda: twice(grid()[0]), True),
    (lambda: [grid()[:, 0], grid()[::-1, 1]], True),
    (lambda: [np.broadcast_to(1.0, 6), grid()[0]], True),
    (lambda: [np.ma.masked_less(grid()[0], 0.2), grid()[1]], False),
)
def only_reads(a, b):
    return a * SCALE + b[::-1]


@case(
    (lambda: halves(grid()), True),
    (lambda: shifted(grid()), False),
    (lambda: [grid()[:, 0], grid()[0, :4]], False),
    (lambda: [np.broadcast_to(1.0, 6), grid()[0]], False),
    (lambda: [(a := grid())[0, :4], a[:, 0]], False),
)
def writes(a, b):
    a += 1
    return a + b


@case((lambda: [grid()], True), (lambda: [grid()[:, ::2]], False), (lambda: [grid().T], False))
def gives_views(a):
    new = a * 2
    return a, a[1], a.T, a.ravel(), new, new[::-1, 1:], new.reshape(-1), [new, new[:0]]


@case((lambda: [grid()], True))
def gives_fortran_order(a):
    return a.T * 2, np.asarray(a), np.zeros((0, 3)) + a[0, 0]


@case((lambda: [grid()[0], 2], True), (lambda: [grid()[0], 6], False), (lambda: [grid()[0], -7], False))
def fails_unless_valid(a, k):
    if k < -6:
        raise ValueError(f"{k} is too low")
    return a * a[k] / (k - 1)


@case(
    (lambda: [grid()[0], 3], True),
    (lambda: [grid()[0], 1 << 40], False),
    (lambda: [grid()[0], 1 << 70], False),
)
def outgrows_c(a, n):
    return a + n * n, n * n


@case((lambda: [grid()[0], 2], True), (lambda: [grid()[0], 1], False))
def fails_after_a_store(a, k):
    a *= 2
    a += 1 / (k - 1)


@case((lambda: [grid()[0], np.float32(0.1), 2 + 1j, np.True_, np.int8(3), np.complex64(1j), 0.5], True))
def takes_every_number(a, f, z, flag, small, w, x):
    return a * f + z * w + small + flag, f * small, z * x, not flag


@case((lambda: [SimpleNamespace(u=grid()[0], n=0, log=[]), 0.5], True))
def changes_an_object(state, dt):
    state.u, state.n = state.u + dt * np.roll(state.u, 1), state.n + 1
    state.log.append(state.u.sum())


@case((lambda: [grid(), 1.0], True), (lambda: [grid(), 9.0], True), (lambda: [grid(), 1.0, 2, 3], True))
def picks_a_result(a, limit, *more, scale=3):
    if limit > 5:
        return None
    kept = a[a > limit] * scale
    for _ in more:
        kept = kept + 1
    return kept


@case((lambda: [grid(), np.random.default_rng(1)], True))
def calls_libraries(a, random):
    spectrum = np.fft.rfft(a + random.normal(size=a.shape))
    return np.sort(abs(spectrum)), np.linalg.eigvalsh(a @ a.T + np.eye(4))


@case((lambda: [grid()[0], 0.2], True), (lambda: [grid()[0], -1.0], True))
def returns_from_a_loop(a, enough):
    for turn in range(30):
        a *= 0.8
        if a.max() < enough:
            return turn, a * 2
    return -1, a


@case((lambda: [grid(), 0], None), (lambda: [grid(), 1], None))
def may_give_one_array_twice(a, passes):
    first = last = np.sin(a.T)
    for _ in range(passes):
        last = 0.5 * last
    return first, last


@case((lambda: [grid(), 2.0], False))
def stores_what_may_be_complex(a, p):
    a *= abs(p**1.5)


def check(function, calls):
    compiled = hpfpy.jit(function)
    for number, (make, is_taken) in enumerate(calls):
        shortened.taken.clear()
        for _ in range(2):  # The second call gets the memory of the first.
            oracle.check(compiled, function, make, 1e-12, interpreted=None)
        assert is_taken in (None, bool(shortened.taken)), f"call {number}"


def check_results_outlast_later_calls():
    @hpfpy.jit
    def scaled(a, by=2.0):
        return a * by * SCALE

    global SCALE
    shortened.taken.clear()
    first, second = scaled(grid()), scaled(by=3.0, a=grid())
    SCALE, scaled.__defaults__ = 5.0, (7.0,)
    oracle.assert_same([first, second, scaled(grid())], [grid() * 2 * 2, grid() * 3 * 2, grid() * 7 * 5])
    assert len(shortened.taken) == 3


if __name__ == "__main__":
    checks = [(function.__name__, partial(check, function, calls)) for function, calls in CASES]
    oracle.run_all([*checks, ("later calls", check_results_outlast_later_calls)])
