"""`--verify`: making each call in plain NumPy as well, and naming the first difference."""

from __future__ import annotations

import contextlib
import copy
import io
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hpfpy_runtime.calls import fallback, scopes
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.job import agreement
from hpfpy_runtime.job import world as worlds


class VerificationError(AssertionError):
    """Compiled code and NumPy disagree."""


def _gathered(value: Any) -> Any:
    if type(value) in (tuple, list):
        return type(value)(map(_gathered, value))
    if type(value) is dict:
        return {key: _gathered(item) for key, item in value.items()}
    return value.gather() if isinstance(value, DistArray) else value


def _copied(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """A deep copy in which views of one array are views of one copy."""
    memo: dict[int, Any] = {}
    for array in fallback.contents(values):
        base = getattr(array, "base", None)
        if type(array) is np.ndarray and type(base) is np.ndarray and base.flags.c_contiguous and array.size:
            offset = array.ctypes.data - base.ctypes.data
            memo[id(array)] = np.ndarray(
                array.shape, array.dtype, copy.deepcopy(base, memo), offset, array.strides
            )

    def duplicate(value: Any) -> Any:
        try:
            return copy.deepcopy(value, memo)
        except TypeError:  # An open file, say.
            return value

    return tuple(map(duplicate, values))


def checked(function: Any, names: tuple[str, ...], values: tuple[Any, ...], run: Callable[..., Any]) -> Any:
    """Collective. Only rank 0 runs the reference, from the same state of the random generators."""
    world = worlds.current()
    reference, expected = _gathered(values), None
    with agreement.shared_errors(world):
        if world.rank == 0:
            reference, state = _copied(reference), (random.getstate(), np.random.get_state())
            with fallback.serially(), contextlib.redirect_stdout(io.StringIO()):
                expected = scopes.call_with(function, dict(zip(names, reference, strict=True)))
            random.setstate(state[0])
            np.random.set_state(state[1])
    result = run(names, values)
    found = zip(
        ("the result", *map("`{}`".format, names)),
        _gathered((result, *values)),
        (expected, *reference),
        strict=True,
    )
    with agreement.shared_errors(world):
        for name, ours, theirs in found if world.rank == 0 else ():
            for difference in _differences(name, ours, theirs):
                raise VerificationError(f"{function.__name__}() differs from NumPy in {difference}")
    return result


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
