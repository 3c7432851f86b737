"""Adaptive steps of an embedded Runge-Kutta pair (Hairer, Nørsett and Wanner, Solving ODEs I, II.4 to II.6).

This module is compiled as if it were the user's, with the right side inlined: see calls/integration.py.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Tableau(NamedTuple):
    """A row of `weights` and a node for each stage. The step's last stage is at its end, and any others serve
    only to interpolate.

    `fine` weighs the stages for the error, which `coarse` may temper. A column of `blends` weighs them for a
    term of the interpolant. Each term has one more factor than the last: x, or with `coarse` x and 1 - x by
    turns. The step's size goes with the error to the power `exponent`.
    """

    weights: Array
    nodes: Array
    fine: Array
    coarse: Array | None
    blends: Array
    exponent: float


def blend(weights: Array, stages: Array, count: int) -> Array:
    total = weights[0] * stages[0]
    for j in range(1, count):
        total += weights[j] * stages[j]
    return total  # type: ignore[no-any-return]


def squared(x: Array) -> Any:
    return np.sum(x.real**2 + x.imag**2) if x.dtype == np.complex128 else np.sum(x * x)


def error_of(tableau: Tableau, stages: Array, scale: Array) -> Any:
    """For a step of unit length."""
    fine = squared(blend(tableau.fine, stages, len(tableau.fine)) / scale)
    if tableau.coarse is None or fine == 0:
        return np.sqrt(fine / len(scale))
    coarse = squared(blend(tableau.coarse, stages, len(tableau.fine)) / scale)
    return fine / np.sqrt((fine + 0.01 * coarse) * len(scale))


def interpolate(tableau: Tableau, stages: Array, x: Any) -> Array:
    """The change after the share `x` of a step of unit length."""
    shares = np.empty(len(stages))
    for j in range(len(stages)):
        share, term = np.float64(0), np.float64(1)
        for p in range(tableau.blends.shape[1]):
            term *= x if tableau.coarse is None or p % 2 == 0 else 1 - x
            share += term * tableau.blends[j, p]
        shares[j] = share
    return blend(shares, stages, len(stages))


def advance(
    slope: Callable[..., Any],
    events: tuple[Callable[..., Any], ...],
    args: tuple[Any, ...],
    tableau: Tableau,
    limits: tuple[Any, Any, Any, Any],
    start: tuple[Any, Array, Array, Any],
    grid: Array | None,
    room: int,
) -> Any:
    """Take steps until the end, or one that may hold an event or does not fit in the `room` for results.

    The results are the states at the points of the `grid`, or else at the steps' ends. Those of the last
    step are left out: its stages and its two ends are given instead. None if the steps get too small.
    """
    t, y, first, size = start
    end, longest, rtol, atol = limits
    last, way = len(tableau.fine) - 1, np.sign(end - t)
    stages = np.empty((len(tableau.nodes), len(y)), y.dtype)
    times, states = np.empty(room + 1), np.empty((room + 1, len(y)), y.dtype)
    stages[0], count, calls, most, growth = first, 0, 0, 0, np.float64(10)
    signs = [np.sign(event(t, y, *args)) for event in events]
    while True:
        least = 10 * abs(np.nextafter(t, way * np.inf) - t)
        if growth > 1:
            size = longest if size > longest else max(size, least)
        if size < least:
            return None
        later = end if way * (t + size * way - end) > 0 else t + size * way
        h, point = later - t, y
        for s in range(1, last + 1):
            point = y + h * blend(tableau.weights[s], stages, s)
            stages[s] = np.asarray(slope(t + tableau.nodes[s] * h, point, *args), y.dtype)
        calls += last
        error = abs(h) * error_of(tableau, stages, atol + np.maximum(np.abs(y), np.abs(point)) * rtol)
        factor = 0.9 * error**tableau.exponent
        if not error < 1:
            size, growth = abs(h) * max(np.float64(0.2), factor), np.float64(1)
            continue
        size, growth = abs(h) * min(growth, factor), np.float64(10)
        reached = count + (grid is None)
        while grid is not None and reached < len(grid) and way * (grid[reached] - later) <= 0:
            reached += 1
        is_calm = True
        for event, sign in zip(events, signs):  # noqa: B905
            is_calm &= bool(event(later, point, *args) * sign > 0)
        if later == end or reached > room or not is_calm:
            return times[:count], states[:count], most, calls, stages, t, y, later, point, size
        if grid is None:
            times[count], states[count] = later, point
        elif reached > count:
            if tableau.coarse is not None:
                for s in range(last + 1, len(stages)):
                    extra = y + h * blend(tableau.weights[s], stages, s)
                    stages[s] = np.asarray(slope(t + tableau.nodes[s] * h, extra, *args), y.dtype)
                    calls += 1
            for k in range(count, reached):
                states[k] = y + h * interpolate(tableau, stages, (grid[k] - t) / h)
        t, y, count, most = later, point, reached, max(most, reached - count)
        stages[0] = stages[last]
