"""What stencils send, against counts worked out on paper. Run on four ranks."""

import numpy as np

import hpfpy
import hpfpy_runtime as rt
from hpfpy_runtime import engine
from hpfpy_runtime.execute import queue
from hpfpy_runtime.program.operations import Run, Wait

N, M, STEPS, WORD = 400, 20, 24, 8


def five_points(a, b, steps):
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.25 * (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])
        a, b = b, a


def diagonal(a, b, steps):
    for _ in range(steps):
        b[1:, 1:] = 0.5 * a[:-1, :-1]
        a, b = b, a


def constant_field(a, b, steps):
    for _ in range(steps):
        b[1:-1] = 0.5 * b[1:-1] + a[:-2] + a[2:]


def two_fields(a, b, steps):
    return (a[:-2] + a[2:] + b[:-1][1:] * b[2:] - b[:-2]).max(), (a[1:-1] - b[2:]).min()


def in_place(a, b, steps):
    for _ in range(steps):
        a[1:-1, 1:-1] = 0.25 * (a[:-2, 1:-1] + a[2:, 1:-1] + a[1:-1, :-2] + a[1:-1, 2:])


def gram(a):
    centred = a - a.mean(axis=0)
    return centred.T @ centred


def run(function, dist="BLOCK, *", disable=("time-tile",), steps=STEPS):
    """This rank's counts and launches, for a call that must give NumPy's answer."""
    expected = [np.random.default_rng(seed).random((N, M)) for seed in range(2)]
    arrays = [rt.distribute(array, dist) for array in expected]
    with rt.stats() as stats, engine.record() as events:
        result = hpfpy.jit(function, strict=True, disable=disable)(*arrays, steps)
    assert result == function(*expected, steps)
    np.testing.assert_array_equal([array.gather() for array in arrays], expected)
    assert stats.reorganizations == 0
    return stats, [event for event in events if isinstance(event, engine.Launch)]


def assert_sends(stats, messages, elements):
    assert (stats.messages, stats.bytes) == (messages, elements * WORD), (
        rt.rank(),
        stats,
        messages,
        elements,
    )


neighbours = (1, 2, 2, 1)[rt.rank()]

# Each step, each neighbour gets the interior of one row; on a 2 x 2 grid, of half a row or half a column.
assert_sends(run(five_points)[0], STEPS * neighbours, STEPS * neighbours * (M - 2))
assert_sends(run(five_points, "BLOCK, BLOCK")[0], STEPS * 2, STEPS * (N // 2 - 1 + M // 2 - 1))

# Data flows down and to the right only, and the corner goes straight to the opposite rank.
messages, elements = ((3, N // 2 + M // 2 - 1), (1, M // 2 - 1), (1, N // 2 - 1), (0, 0))[rt.rank()]
assert_sends(run(diagonal, "BLOCK, BLOCK")[0], STEPS * messages, STEPS * elements)

# What no step changes is sent once.
assert_sends(run(constant_field)[0], neighbours, neighbours * M)

# Both fields travel in one message, and both reductions in one collective.
with engine.record() as everything:
    _, launches = run(two_fields)
(halo,) = (e.traffic.loads[rt.rank()] for e in everything if getattr(e, "kind", None) == "halo")
assert (halo.sends, halo.sent) == (neighbours, neighbours * 2 * M * WORD), halo
assert sum(launch.collectives for launch in launches) == 1

# A tall table's product with itself is summed over blocks of rows, so the table stays where it is.
with rt.stats() as stats:
    product = hpfpy.jit(gram, strict=True)(table := np.random.default_rng(0).random((50 * N, M)))
np.testing.assert_allclose(product, gram(table), rtol=1e-10, atol=1e-10)
assert stats.bytes < 8 * product.nbytes, stats

# A rank that only sends computes meanwhile too, or it would wait for its neighbour's whole interior.
queue.current().close()
wide = [rt.zeros((16, 1 << 16)) for _ in range(2)]
hpfpy.jit(diagonal, disable=("time-tile",))(*wide, 1)
(runner,) = queue.current().runners.values()
kinds = [type(operation) for operation in runner.executables[0].program.operations]
assert kinds.index(Run) < kinds.index(Wait)

# With halos T deep, a T-th of the messages. A cache that holds a few rows brings on tiles as well.
queue.current().cache = 2048
for function in (five_points, in_place):
    stats, launches = run(function, disable=())
    depth = max(launch.depth for launch in launches)
    assert depth >= 4 and stats.messages == -(-STEPS // depth) * neighbours, (function, depth, stats)
    assert all(launch.tiles for launch in launches)

# The copy that an update in place needs has shrunk to a ring of rows.
assert any(launch.contracted for launch in launches)
