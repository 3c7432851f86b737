"""Checks kernels/steady.hpy against CPython, and that C ran its loops: `python steady_checks.py MODULE`."""

import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import oracle

import hpfpy_runtime as rt
from hpfpy_runtime.execute import queue, steady

SOURCE = Path(__file__).parent / "kernels" / "steady.hpy"


def uniform(*shape):
    return np.random.default_rng(shape).random(shape)


def framed(n):
    return np.pad(uniform(n, n + 2), 1)


# Arguments, the tolerance, and the most launches that Python may make.
CASES = {
    "converging": (lambda: [framed(13), 0 * framed(13), 1e-5], 0, 16),
    "gradients": (lambda: [framed(15), 0 * framed(15), 1e-7], 1e-9, 110),
    "logged": (lambda: [uniform(21), 100, [], [0]], 0, 60),
    "driven": (lambda: [uniform(40, 5), 1000], 0, 400),
    "interrupted": (lambda: [uniform(21), 200], 0, 250),
    "sparse": (lambda: [uniform(30), (30 * uniform(30, 2)).astype(int), 200], 0, 40),
    "recorded": (lambda: [uniform(12, 9), uniform(200), np.zeros(200)], 0, 60),
    "paths": (lambda: [uniform(60, 60)], 0, 60),
    "shrinking": (lambda: [uniform(50, 50), np.zeros(50, int)], 0, 60),
    "narrowing": (lambda: [uniform(200), uniform(201)], 0, 60),
    "resting": (lambda: [uniform(40), 100], 0, 90),
    "drifting": (lambda: [uniform(60), uniform(60), 90], 0, 60),
    "dealt": (lambda: [uniform(61, 61), 1 - uniform(61, 61)], 0, 120),
}


def check(compiled, reference, make, tolerance, most):
    with mock.patch.object(queue.Queue, "launch", autospec=True, side_effect=queue.Queue.launch) as launch:
        oracle.check(compiled, reference, make, tolerance)
    assert most is None or 0 < launch.call_count <= most, launch.call_count


def some_ranks_follow_no_tape(compiled, make):
    """Nothing that can be seen depends on who follows a tape."""
    outcomes = []
    for patience in (steady.PATIENCE, 0, steady.PATIENCE * (rt.rank() % 2)):
        with mock.patch.object(steady, "PATIENCE", patience), rt.stats() as stats:
            arguments = make()
            outcomes.append((compiled(*arguments), *arguments))
        outcomes[-1] += (stats.messages, stats.bytes)
    for outcome in outcomes[1:]:
        oracle.assert_same(outcome, outcomes[0], 0)


def checks(module_path):
    module, source = oracle.load(module_path), runpy.run_path(str(SOURCE))
    for name, (make, tolerance, most) in CASES.items():
        compiled = getattr(module, name)
        yield name, partial(check, compiled, source[name], make, tolerance, most)
        yield f"{name}, with and without a tape", partial(some_ranks_follow_no_tape, compiled, make)
    for size in 23, 17:  # It breaks off, or fills the notes.
        make = partial(lambda size: [uniform(size), 6000, [], []], size)
        yield f"logged, {size}", partial(check, module.logged, source["logged"], make, 0, 150)
    for limit in (500.0, 5000.0):  # A raise on the host, and an IndexError in a kernel.
        make = partial(lambda limit: [np.arange(70.0), np.arange(10), limit], limit)
        most = 30 if rt.size() == 1 else None  # Ranks inspect the changing indices in every round.
        yield f"failing, {limit}", partial(check, module.failing, source["failing"], make, 0, most)


if __name__ == "__main__":
    oracle.run_all(checks(sys.argv[1]))
