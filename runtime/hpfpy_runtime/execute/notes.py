"""The numbers that a loop in C has noted down, to be added to Python's lists many at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_NOTES, NOTE_WORDS = 4096, 8
"""As in direct.c. A note has the number of its step, and then the values of that function's parameters."""

_SLOTS = {"b": np.int64, "i": np.int64, "u": np.uint64, "f": np.float64}


def carry_out(
    notes: NDArray[np.int64],
    steps: Sequence[Any],
    scalars: Mapping[str, type[Any]],
    call: object,
) -> None:
    """Call each note's function among the `steps`, in their order."""

    def calls(function: Callable[..., object], own: NDArray[np.int64]) -> Iterator[object]:
        names = function.__code__.co_varnames[1 : function.__code__.co_argcount]
        columns = (_values(own[:, k], scalars[name]) for k, name in enumerate(names, 1))
        return map(function, itertools.repeat(call), *columns)

    numbers = notes[:, 0].tolist()
    pending = {k: calls(steps[k], notes[notes[:, 0] == k]) for k in set(numbers)}
    for k in numbers:
        next(pending[k])


def _values(words: NDArray[np.int64], kind: type[Any]) -> list[Any]:
    typed = words.view(_SLOTS[np.dtype(kind).kind]).astype(kind)
    return list(typed) if issubclass(kind, np.generic) else typed.tolist()
