"""`--verify`: running each stretch in plain Python as well, and naming the first difference.

A stretch changes only arrays, variables, attributes and items. So the plain run can be undone, and nothing
else that the program does is repeated.
"""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import CellType, FunctionType
from typing import Any

import numpy as np

from hpfpy_runtime.calls import handover, lookup, stretches
from hpfpy_runtime.calls.bins import Bins
from hpfpy_runtime.calls.gates import assign
from hpfpy_runtime.calls.geometry import is_writeable
from hpfpy_runtime.calls.hooks import Hooks
from hpfpy_runtime.calls.inputs import Inputs
from hpfpy_runtime.calls.lookup import UNBOUND
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.survey import restore, state_of
from hpfpy_runtime.calls.versions import Exit, Output, Version
from hpfpy_runtime.rewriting.control import is_hidden
from hpfpy_runtime.rewriting.twins import AT, CELLS, HOOKS, UNTIL


class VerificationError(AssertionError):
    """Compiled code and NumPy disagree."""


class _Stop(BaseException):
    def __init__(self, position: int, variables: dict[str, Any]) -> None:
        self.position, self.variables = position, variables


class _Reference(Hooks):
    """Enters a twin at `start` with given variables, and leaves it at the first of `stops`."""

    start: int | None
    stops: frozenset[int]
    variables: dict[str, Any]

    def rests(self, routine: Any) -> bool:
        return True

    def burst(self, position: int, cursor: Any) -> tuple[Any, Any]:
        return None, cursor

    def left(self, position: int, cursor: Any) -> None:
        """The real run goes on with that cursor."""

    def hand(self, *args: Any) -> None:
        pass

    def visit(self, position: int) -> int:
        frame = sys._getframe(1)
        if self.start is not None:
            assign(frame, self.variables)
            start, self.start = self.start, None
            self.begun = start == position
            return start
        if self.begun and position in self.stops:
            raise _Stop(position, dict(frame.f_locals))
        self.begun = True
        return position


def checked(hooks: Hooks, version: Version, found: Inputs, position: int) -> tuple[Exit, list[Any]]:
    """Run a stretch both ways. The plain run comes first, on the real objects, and is undone."""
    for array in found.arrays:
        handover.show(array)
    arrays = [array for array in found.arrays if is_writeable(array)]
    holders = [value for value in found.values if isinstance(state_of(_holder(value)), dict | bytes)]
    holders += [own for value in found.values if type(value) is Bins for own in value.lists.values()]
    if version.appends:  # It may draw from the functions of `np.random`.
        holders.append(np.random)
    before = [array.copy() for array in arrays], [state_of(_holder(holder)) for holder in holders]
    stop = _run_plainly(hooks, version, found, position)
    taken = next((e for e in version.exits if stop and e.position == stop.position), None)
    expected = (
        [_copy(_value(output, stop.variables, found)) for output in taken.outputs] if stop and taken else []
    )
    after = [array.copy() for array in arrays]
    for array, values in zip(arrays, before[0], strict=True):
        array[...] = values
    for holder, state in zip(holders, before[1], strict=True):
        restore(_holder(holder), state)
    actual, values = stretches.run(version, found, hooks.options.disable)
    handover.lend(handover.reach([values, arrays]), only_read=True)
    name = hooks.routine.code.co_name
    where = f"{name}()" if name != "<module>" else "the script"
    if taken is None or taken.position != actual.position:
        line = hooks.routine.steps.nodes[position].lineno
        raise VerificationError(f"{where} takes another path than NumPy does after line {line}")
    labels = {id(v): read.key for read, v in zip(version.inputs, found.values, strict=True)}
    compared = [(labels[id(a)], a, b) for a, b in zip(arrays, after, strict=True)]
    compared += [
        (o.key, a, b)
        for o, a, b in zip(actual.outputs, values, expected, strict=True)
        if a is not UNBOUND and a is not None
    ]
    for key, ours, theirs in compared:
        label = "the result" if is_hidden(str(key)) else f"`{key}`"
        for difference in _differences(label, ours, theirs):
            raise VerificationError(f"{where} differs from NumPy in {difference}")
    return actual, values


def _holder(value: Any) -> Any:
    return vars(value) if type(value) is type(sys) and value is not np.random else value


def _run_plainly(hooks: Hooks, version: Version, found: Inputs, position: int) -> _Stop | None:
    reference = _Reference(hooks.routine, hooks.function, hooks.options, hooks.declared)
    reference.start, reference.stops = position, frozenset(taken.position for taken in version.exits)
    reference.variables = {k: v for k, v in found.variables.items() if k not in (HOOKS, CELLS, AT, UNTIL)}
    code, function = hooks.routine.traced_twin, hooks.function
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    closure = tuple([cells.get(name) or CellType(reference) for name in code.co_freevars])
    twin = FunctionType(code, function.__globals__, None, (None,) * code.co_argcount, closure)
    twin.__kwdefaults__ = dict.fromkeys(code.co_varnames)
    session.plain = True
    try:
        with np.errstate(all="ignore"), contextlib.suppress(Exception):
            list(twin() or ())
    except _Stop as stop:
        return stop
    finally:
        session.plain = False
    return None


def _value(output: Output, variables: dict[str, Any], found: Inputs) -> Any:
    if output.of is None:
        return variables.get(output.key)
    holder = found.values[output.of]
    if output.how == "attribute":
        return lookup.attribute(holder, output.key)
    return holder.get(output.key) if isinstance(holder, dict) else holder[output.key]


def _copy(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_copy, value))
    if type(value) is dict:
        return {key: _copy(item) for key, item in value.items()}
    return value.copy() if isinstance(value, np.ndarray) else value


def _differences(name: str, ours: Any, theirs: Any) -> Iterator[str]:
    if isinstance(theirs, tuple | list | dict) and type(ours) is type(theirs) and len(ours) == len(theirs):
        for key in theirs if isinstance(theirs, dict) else range(len(theirs)):
            yield from _differences(f"{name}[{key!r}]", ours[key], theirs[key])
    elif isinstance(theirs, np.ndarray | np.number | np.bool_ | int | float | complex):
        a, b = np.asarray(ours), np.asarray(theirs)
        if (a.dtype, a.shape) != (b.dtype, b.shape):
            yield f"{name}: it is {a.dtype}{list(a.shape)}, and NumPy gives {b.dtype}{list(b.shape)}"
        elif (wrong := ~_close(a, b)).any():
            at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
            yield f"{name}{f' at index {list(at)}' if at else ''}: it is {a[at]}, and NumPy gives {b[at]}"
    elif type(ours) is not type(theirs) or (
        isinstance(theirs, str | tuple | list | dict) and repr(ours) != repr(theirs)
    ):
        yield f"{name}: it is {ours!r:.80}, and NumPy gives {theirs!r:.80}"


def _close(a: np.ndarray[Any, Any], b: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Sums may be reordered and their errors grow, so floating point must agree to half its digits."""
    if b.dtype.kind not in "fc":
        return np.asarray(a == b)
    tolerance = float(np.finfo(b.dtype).eps) ** 0.5
    scale = float(np.abs(b[np.isfinite(b)]).max(initial=0))
    return np.asarray(np.isclose(a, b, rtol=tolerance, atol=tolerance * scale, equal_nan=True))
