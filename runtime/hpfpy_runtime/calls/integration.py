"""SciPy's `solve_ivp` with an explicit method, whose steps a shortcut takes many at a time.

SciPy still checks the arguments, takes the first steps, finds events and builds the result. After each batch,
its solver is left as if it had taken the last step itself. So it can take over at any time, as it does for a
right side that is not compiled, has effects or fails.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.calls import callbacks, reports
from hpfpy_runtime.calls.lookup import exported
from hpfpy_runtime.calls.routines import Routine, routine_of
from hpfpy_runtime.calls.shortcuts import MAX_ATTEMPTS, MAX_BYTES, MISSED, Shortcut
from hpfpy_runtime.calls.versions import Options, Version
from hpfpy_runtime.library.runge_kutta import Tableau, advance

STEP_WORK = 30_000
"""What each of SciPy's steps counts towards compiling, besides its right sides."""

MAX_ROOM = 2048
"""The most results of a batch."""

_METHODS = ("RK23", "RK45", "DOP853")
_LISTS = (type(None), tuple, list)
_PARAMETERS = ("fun", "t_span", "y0", "method", "t_eval", "dense_output", "events", "vectorized", "args")


def solve(options: Options, solve_ivp: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    given = dict(zip(_PARAMETERS, args, strict=False)) | keywords
    slope, method = _unwrapped(given.get("fun")), given.get("method", "RK45")
    routine = (function := callbacks.function_in(slope)) and routine_of(function)
    is_plain = (
        len(given) == len(args) + len(keywords)
        and type(method) is str
        and method in _METHODS
        and given.get("vectorized", False) is given.get("dense_output", False) is False
        and type(given.get("args")) in _LISTS
    )
    if not (routine and is_plain) or routine.gains or _is_patched(method) or not _is_scipys(method):
        return solve_ivp(*args, **keywords)
    start, course = reports.clock(), _Course(method, slope, given, _shortcut(routine, method, options))
    result = course.solve(solve_ivp)
    if course.is_batched:
        reports.excuse(start)
    return result


def _is_patched(method: str) -> bool:
    """A program may hook into each step, as for a progress bar."""
    kind = exported("scipy.integrate", method)
    parts = (getattr(kind, name, None) for name in ("__init__", "step", "_step_impl", "dense_output"))
    return not all(
        getattr(part, "__globals__", {}).get("__package__") == "scipy.integrate._ivp" for part in parts
    )


def _unwrapped(callback: Any) -> Any:
    return callback.__wrapped__ if type(callback) is callbacks.StandIn else callback


class _Steps(Shortcut):
    """That of `advance`, for the right side of this `routine`, which a step calls so many `times`."""

    most = sys.float_info.max

    def __init__(self, routine: Routine, times: int, options: Options) -> None:
        own = routine_of(advance)  # type: ignore[arg-type]
        assert own is not None
        super().__init__(own.unit, own.node, own.returns, options, (), STEP_WORK)  # type: ignore[arg-type]
        self.routine, self.times = routine, times
        self.subject = f"{routine.unit.digest} {routine.address} {times}"

    def admits(self, version: Version) -> bool:
        """It must change nothing: SciPy keeps the right side's result, and calls events again."""
        outputs = (output for taken in version.exits for output in taken.outputs)
        return version.is_repeatable and all(output.how == "variable" for output in outputs)

    def __call__(self, *args: Any) -> Any:
        """As `advance`, or MISSED. None too if later steps would fare no better."""
        self.work = STEP_WORK + (self.times * self.routine.shortcut.work if self.routine.shortcut else 0)
        found = self.call(advance, args, {})  # type: ignore[arg-type]
        is_refused = self.attempts >= MAX_ATTEMPTS or (bool(self.known) and not self.is_ready)
        return None if found is MISSED and (self.has_failed or is_refused) else found


@cache
def _shortcut(routine: Routine, method: str, options: Options) -> _Steps:
    return _Steps(routine, len(_tableau(method).fine) - 1, options)


class _Course:
    """One integration. `passed` has the times and states inside each of the solver's steps so far.

    It `is_crowded` once a step has held several points of the grid, which decides the memory order that
    DOP853 gives.
    """

    def __init__(self, method: str, slope: Any, given: dict[str, Any], stepper: Callable[..., Any]) -> None:
        self.method, self.slope, self.given, self.stepper = method, slope, given, stepper
        self.has_grid = given.get("t_eval") is not None
        self.passed: list[tuple[NDArray[Any], NDArray[Any]] | None] = []
        self.grid: NDArray[Any] | None = None
        self.fixed: tuple[Any, ...] = ()
        self.room, self.is_open, self.is_batched, self.is_crowded = 0, False, False, False

    def solve(self, solve_ivp: Callable[..., Any]) -> Any:
        # A class of its own has the course: an `__init__` would move the place that SciPy's warnings name.
        kind: Any = type(self.method, (_solver(self.method),), {"course": self})
        try:
            result = solve_ivp(**self.given | {"method": kind})
        finally:
            del kind.course
        batches = {k: batch for k, batch in enumerate(self.passed, 1) if batch}
        if self.has_grid:
            result.y = np.asfortranarray(result.y) if self.is_crowded else result.y
        elif batches:
            times, states = (np.concatenate(parts) for parts in zip(*batches.values(), strict=True))
            places = np.repeat(list(batches), [len(batch[0]) for batch in batches.values()])
            result.t = np.insert(result.t, places, times)
            result.y = np.insert(result.y.T, places, states, axis=0).T
        return result

    def _prepare(self, solver: Any) -> None:
        """Once SciPy has checked the arguments."""
        y, grid = solver.y, np.array(self.given["t_eval"] if self.has_grid else ())
        self.is_open = grid.dtype in (np.float64, np.int64) and not np.ndim(solver.max_step)
        self.is_open &= callable(events := self.given.get("events")) or type(events) in _LISTS
        self.is_open &= solver.f.shape in ((), y.shape) and np.shape(solver.rtol) in ((), y.shape)
        if self.is_open:
            self.grid = grid.astype(float) if self.has_grid else None
            self.room = min(MAX_ROOM, MAX_BYTES // 4 // y.nbytes)
            tolerances = (np.full(len(y), tolerance, float) for tolerance in (solver.rtol, solver.atol))
            limits = np.float64(solver.t_bound), np.float64(solver.max_step), *tolerances
            events = tuple(map(_unwrapped, [events] if callable(events) else events or ()))
            self.fixed = (
                self.slope,
                events,
                tuple(self.given.get("args") or ()),
                _tableau(self.method),
                limits,
            )

    def take_steps(self, solver: Any) -> Any:
        """The start of the last of them, or None if SciPy must take one."""
        if not self.passed:
            self._prepare(solver)
        self.passed.append(None)
        if not self.is_open:
            return None
        grid = None if self.grid is None else self.grid[: self.room + 1]
        room = self.room if grid is None else min(self.room, len(grid))
        start = np.float64(solver.t), solver.y.copy(), solver.f.flatten(), np.float64(solver.h_abs)
        found = self.stepper(*self.fixed, start, grid, room)
        if found is None or found is MISSED:
            self.is_open = found is MISSED
            return None
        times, states, most, calls, stages, before, solver.y_old, solver.t, solver.y, solver.h_abs = found
        self.passed[-1], self.is_batched = (times, states) if len(times) else None, True
        self.is_crowded |= self.method == "DOP853" and most > 1
        solver.K[...] = stages[: len(solver.K)]
        solver.f, solver.h_previous, solver.nfev = (
            stages[len(solver.K) - 1],
            solver.t - before,
            solver.nfev + calls,
        )
        return before

    def sample(self, last_step: Callable[[], Any], points: NDArray[Any]) -> NDArray[Any]:
        """The states at the grid's next points, one in each column, or that at an event."""
        if self.grid is None or not np.ndim(points):
            return last_step()(points)  # type: ignore[no-any-return]
        self.grid, pieces = self.grid[len(points) :], [batch[1].T for batch in self.passed[-1:] if batch]
        if len(rest := points[sum(piece.shape[1] for piece in pieces) :]):
            pieces.append(last_step()(rest))
            self.is_crowded |= not pieces[-1].flags.c_contiguous
        return np.ascontiguousarray(np.hstack(pieces))


@cache
def _solver(method: str) -> type:
    class Solver(exported("scipy.integrate", method)):  # type: ignore[misc]
        course: _Course
        before = None

        def step(self) -> Any:
            message = super().step()
            if self.before is not None:
                self.t_old = self.before
            return message

        def _step_impl(self) -> Any:
            self.before = self.course.take_steps(self)
            return super()._step_impl() if self.before is None else (True, None)

        def dense_output(self) -> Any:
            return partial(self.course.sample, cache(super().dense_output))

    return Solver


@cache
def _tableau(method: str) -> Tableau:
    kind = exported("scipy.integrate", method)
    rows = [*kind.A, kind.B, *getattr(kind, "A_EXTRA", ())]
    weights = np.array([np.pad(row, (0, len(rows) - len(row))) for row in rows])
    nodes = np.array([*kind.C, 1, *getattr(kind, "C_EXTRA", ())], float)
    exponent = -1 / (kind.error_estimator_order + 1)
    if method != "DOP853":
        return Tableau(weights, nodes, kind.E.copy(), None, kind.P.copy(), exponent)
    change, (first, last) = weights[len(kind.B)], np.eye(len(rows))[[0, len(kind.B)]]
    blends = np.column_stack([change, first - change, 2 * change - first - last, *kind.D])
    return Tableau(weights, nodes, kind.E5.copy(), kind.E3.copy(), blends, exponent)


@cache
def _is_scipys(method: str) -> bool:
    """Whether batches give what SciPy's own steps do. Its solvers may change."""
    solve_ivp = exported("scipy.integrate", "solve_ivp")

    def slope(t: float, y: NDArray[Any]) -> Any:
        return [y[1], -y[0] + 9.0 * (t > 0.5)]

    given = {"fun": slope, "t_span": (0, 1), "y0": [1, 0], "t_eval": np.linspace(0, 1, 9), "method": method}
    try:
        with np.errstate(all="ignore"):
            ours, theirs = _Course(method, slope, given, advance).solve(solve_ivp), solve_ivp(**given)
    except (AttributeError, TypeError, ValueError):
        return False
    return bool(ours.nfev == theirs.nfev and np.allclose(ours.y, theirs.y, 1e-9, 1e-9))
