"""What the runtime notes of its own work while it watches a loop. Equal entries stand for equal work."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any


@dataclass(slots=True)
class Round:
    """The top of the loop."""


@dataclass(slots=True)
class Event:
    """A launch of a `region`, or else an allocation. What follows holds only for the `fixed` values."""

    region: object
    fixed: bytes


@dataclass(slots=True)
class Queued:
    """The launch's values have joined those in the queue."""

    offset: int
    nbytes: int


@dataclass(slots=True)
class Answered:
    """The launch was not made, since nothing that it reads has changed since it gave these `results`."""

    results: bytes


@dataclass(slots=True)
class Bound:
    """A program has run on the queue's values and the words of its `operands`, at the address `arena`."""

    executable: Any
    operands: bytes
    arena: int


@dataclass(eq=False, slots=True)
class Unrepeatable:
    """Work that takes Python. It equals no other."""


Entry = Round | Event | Queued | Answered | Bound | Unrepeatable
