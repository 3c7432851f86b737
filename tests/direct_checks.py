"""Checks kernels/direct.hpy against CPython, and who made its launches: `python direct_checks.py MODULE`."""

import runpy
import sys
import traceback
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import oracle

import hpfpy
import hpfpy_runtime as rt
from hpfpy_runtime.calls import stretches
from hpfpy_runtime.execute import queue

SOURCE = Path(__file__).parent / "kernels" / "direct.hpy"


def uniform(*shape):
    return np.random.default_rng(shape).random(shape)


# Arguments, the tolerance, and the most launches that Python may make on one rank and on several.
CASES = [
    ("filtered", lambda: [uniform(50, 30, 20), uniform(20, 20)], 1e-12, 2, 2),
    ("sifted", lambda: [uniform(40) / 99, []], 1e-12, 0, 0),
    ("sifted", lambda: [np.minimum(np.arange(50_000), 5) / 99, []], 1e-12, 0, 0),
    ("ragged", lambda: [uniform(100_000, 8), np.arange(30) ** 2], 1e-10, 1, 1),
    ("leapfrog", lambda: [uniform(9, 7), 0], 0, 1, 1),
    ("leapfrog", lambda: [uniform(9, 7), 1], 0, 1, 1),
    ("leapfrog", lambda: [uniform(9, 0), 40], 0, 1, 1),
    ("leapfrog", lambda: [uniform(250, 200), 5], 0, 1, None),  # It has threads, and NumPy's memory.
    ("noisy", lambda: [uniform(4, 12) + 0j, np.random.default_rng(1), 6], 1e-9, 0, 0),
    ("noisy", lambda: [uniform(2, 131) + 0j, np.random.default_rng(1), 3], 1e-9, 0, 0),  # A prime.
    ("straight", lambda: [uniform(30, 12).astype("f4"), np.array([3, -1])], 1e-6, 0, 0),
    ("swapped", lambda: [uniform(100), uniform(1500, 1500), 4], 0, None, None),
    ("seeded", lambda: [uniform(300), 2**62, 2**62], 1e-12, None, None),
    ("binned", lambda: [uniform(30_000), np.arange(30_000) % 9, 3], 1e-12, 1, None),  # Threads sum apart.
    ("series", lambda: [uniform(30), 30], 0, None, None),
]


def walk(steps, rng, path, survivors):
    """More numbers than can be noted at once, and draws whose shapes change."""
    x, t, alive = 0, np.float32(0), np.arange(50.0)
    for k in range(steps):
        x += rng.choice([-1, 1]) * rng.integers(1, 4)
        t += np.float32(rng.exponential())
        path.append((t, x > 0, k))
        if k % 3:
            path.append(rng.normal(x, 2))
    for _ in range(40):
        alive = alive[rng.random(len(alive)) < 0.8]
        survivors.append(alive * 2)
    return x, rng.random(3)


def check_last_item():
    def relax(x, errors, others):
        for step in range(500):
            x *= 0.9
            errors.append(error := np.abs(x).max())
            others.append(step)
            error = error * 2
            if errors[-1] < 1e-9:
                break
        if step % 2:
            others.append(error)
        return errors[-1], others[-1]

    for size in (1.0, 1.1):
        theirs, ours = ([np.full(9, size), [], []] for _ in range(2))
        with mock.patch.object(stretches, "run", wraps=stretches.run) as runs:
            oracle.assert_same([hpfpy.jit(relax)(*ours), ours], [relax(*theirs), theirs])
        assert runs.call_count <= 3, runs.call_count


def check_single_draws():
    def make():
        return [3000, np.random.default_rng(3), [], []]

    theirs, ours = make(), make()
    with mock.patch.object(stretches, "run", wraps=stretches.run) as runs:
        oracle.assert_same([hpfpy.jit(walk)(*ours), ours[2:]], [walk(*theirs), theirs[2:]])
    assert rt.size() > 1 or runs.call_count == 1, runs.call_count


def check(compiled, reference, make, tolerance, most):
    with (
        mock.patch.object(queue.Queue, "launch", autospec=True, side_effect=queue.Queue.launch) as launch,
        mock.patch.object(stretches, "run", wraps=stretches.run) as runs,
    ):
        oracle.check(compiled, reference, make, tolerance)
    if most is not None:
        assert launch.call_count <= most, launch.call_count
        assert runs.call_count == 1 or rt.rank(), runs.call_count  # Rank 0 may run it alone.


def fails_at(compiled, text, *args):
    _, error = oracle.outcome(compiled, args)
    assert type(error) is IndexError, error
    lines = SOURCE.read_text().splitlines()
    assert text in lines[traceback.extract_tb(error.__traceback__)[-1].lineno - 1]


def checks(module_path):
    module, source = oracle.load(module_path), runpy.run_path(str(SOURCE))
    for name, make, tolerance, *most in CASES:
        yield name, partial(check, getattr(module, name), source[name], make, tolerance, most[rt.size() > 1])
    yield "single draws", check_single_draws
    yield "last item", check_last_item
    yield (
        "in a kernel",
        partial(fails_at, module.failing, "picks + step", uniform(12), np.arange(5), uniform(20)),
    )
    yield (
        "on the host",
        partial(fails_at, module.failing, "weights[step]", uniform(40), np.arange(5), uniform(9)),
    )


if __name__ == "__main__":
    oracle.run_all(checks(sys.argv[1]))
