"""Stencils in Devito, at its best settings: OpenMP, its "advanced" optimizations, and autotuned blocks.

Devito keeps arrays of its own, so each peer returns the seconds that its operator took, without the copies.
"""

from collections.abc import Callable
from functools import cache
from typing import Any

import devito
import numpy as np

devito.configuration.update("log-level", "ERROR")
devito.configuration.update("language", "openmp")

Near = Callable[..., Any]
"""The value at the time `t` (0 or 1), moved by `distance` along an `axis`."""


def _ring(near: Near, axes: int, distance: int) -> Any:
    return sum(near(0, axis, sign * distance) for axis in range(axes) for sign in (-1, 1))


def _relax(near: Near, factor: Any) -> Any:
    return 0.25 * _ring(near, 2, 1)


def _conduct(near: Near, r: float) -> Any:
    return near(0) + r * (_ring(near, 3, 1) - 6 * near(0))


def _propagate(near: Near, speed: Any) -> Any:
    weights = (-205 / 72, 8 / 5, -1 / 5, 8 / 315, -1 / 560)
    total = 3 * weights[0] * near(0) + sum(weights[k] * _ring(near, 3, k) for k in range(1, 5))
    return 2 * near(0) - near(1) + speed * total


@cache
def _operator(formula: Callable[..., Any], shape: tuple[int, ...], halo: int, scalar: float | None) -> Any:
    """The operator, its field, its coefficient and its best blocks. The boundary is the field's halo."""
    grid = devito.Grid(tuple(n - 2 * halo for n in shape), dtype=np.float64)
    field = devito.TimeFunction(
        name="u", grid=grid, space_order=(2 * halo, halo, halo), save=devito.Buffer(2)
    )
    factor = devito.Function(name="c", grid=grid, space_order=0) if scalar is None else scalar

    def near(t: int, axis: int = 0, distance: int = 0) -> Any:
        along = grid.dimensions[axis]
        return (field.forward if t else field).subs(along, along + distance * along.spacing)

    operator = devito.Operator(devito.Eq(field.forward, formula(near, factor)), opt="advanced")
    tuned = operator.arguments(time_M=63, autotune=("aggressive", "preemptive"))
    return operator, field, factor, {name: value for name, value in tuned.items() if "_blk" in name}


def _run(formula: Callable[..., Any], a: Any, b: Any, factor: Any, steps: int, halo: int = 1) -> float:
    operator, field, own, blocks = _operator(
        formula, a.shape, halo, factor if type(factor) is float else None
    )
    field.data_with_halo[0], field.data_with_halo[1] = a, b
    if type(factor) is not float:
        own.data[:] = factor[(slice(halo, -halo),) * a.ndim]
    summary = operator.apply(time_m=0, time_M=2 * steps - 1, **blocks)
    a[:], b[:] = np.asarray(field.data_with_halo)
    return float(sum(section.time for section in summary.values()))


def jacobi2d(a: Any, b: Any, steps: int) -> float:
    return _run(_relax, a, b, 0.0, steps)


def heat3d(a: Any, b: Any, r: float, steps: int) -> float:
    return _run(_conduct, a, b, r, steps)


def wave3d(a: Any, b: Any, speed: Any, steps: int) -> float:
    return _run(_propagate, a, b, speed, steps, halo=4)
