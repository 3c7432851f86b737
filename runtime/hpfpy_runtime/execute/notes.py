"""The numbers that a loop in C has noted down, to be added to Python's lists many at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

MAX_NOTES, NOTE_WORDS = 4096, 16
"""As in direct.c. A note has the number of its step, and then the values of that function's parameters."""

_SLOTS = {"b": np.int64, "i": np.int64, "u": np.uint64, "f": np.float64}


class Note(NamedTuple):
    """Appends to the list of that `read` an `item`, a function of the scalars that its parameters name."""

    read: int
    item: Callable[..., object]


def carry_out(
    notes: NDArray[np.int64], steps: Sequence[Any], scalars: Mapping[str, type[Any]], call: Any
) -> None:
    """Add to the lists, on the ranks that have them, what each note's `Note` among the `steps` makes."""

    def items(k: int) -> Iterator[object]:
        own, code = notes[numbers == k], steps[k].item.__code__
        names = code.co_varnames[: code.co_argcount]
        columns = [_values(own[:, place], scalars[name]) for place, name in enumerate(names, 1)]
        return map(steps[k].item, *columns) if columns else (steps[k].item() for _ in own)

    numbers = notes[:, 0]
    lists = {k: held for k in set(numbers.tolist()) if (held := call.held(steps[k].read)) is not None}
    pending = {k: items(k) for k in lists}
    if len(set(map(id, lists.values()))) == len(lists):
        for k, held in lists.items():
            held.extend(pending[k])
    else:  # Two steps take turns at one list.
        for k in numbers.tolist():
            lists[k].append(next(pending[k]))


def _values(words: NDArray[np.int64], kind: type[Any]) -> list[Any]:
    typed = words.view(_SLOTS[np.dtype(kind).kind]).astype(kind)
    return list(typed) if issubclass(kind, np.generic) else typed.tolist()
