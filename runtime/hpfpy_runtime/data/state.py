"""What every rank knows about a buffer: its layout, and which copies of its elements are valid."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

import numpy as np

from hpfpy_runtime.data import boxes, folding
from hpfpy_runtime.data.boxes import Block, Box
from hpfpy_runtime.data.layout import Layout

MAX_COPIES = 4


class Copy(Hashable, Protocol):
    """Elements that ranks hold beside their own, as a function of the rank, so that senders know them too.

    Copies compare by value.
    """

    def held(self, rank: int) -> Iterable[Box]: ...


@dataclass(frozen=True, slots=True)
class Everywhere:
    """A block that is valid on every rank."""

    block: Block

    def held(self, rank: int) -> Iterable[Box]:
        return (self.block,)


class Facts(NamedTuple):
    """The state of a buffer, equal on all ranks."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    layout: Layout | None = None
    defined: bool = False
    replicated: bool = False
    pinned: bool = False
    serial: bool = False
    scratch: bool = False
    copies: tuple[Copy, ...] = ()

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def home(self) -> Layout | None:
        """The layout, if its owners may have values that other ranks lack."""
        return self.layout if self.defined and not self.replicated else None

    def with_copy(self, copy: Copy) -> Facts:
        if self.home is None or copy in self.copies:
            return self
        if copy == Everywhere(boxes.whole(self.shape)):
            return self._replace(replicated=True, copies=())
        return self._replace(copies=(*self.copies, copy)[-MAX_COPIES:])

    def missing(self, rank: int, wanted: list[Box]) -> list[Box]:
        """The elements of `wanted` that are not valid on `rank`, each once."""
        if self.home is None:
            return []
        wanted = boxes.subtract(wanted, self.home.owned(rank))
        for copy in self.copies:
            for box in copy.held(rank) if wanted else ():
                wanted = boxes.subtract(wanted, box)
        return boxes.disjoint(wanted)

    def missing_somewhere(self, wanted: list[Box]) -> list[Box]:
        """The elements of `wanted` that are not known to be valid on all ranks, each once."""
        if self.home is None or not (self.home.mapping.split or self.home.mapping.fixed):
            return []
        for copy in self.copies:
            if isinstance(copy, Everywhere):
                wanted = boxes.subtract(wanted, copy.block)
        return boxes.disjoint(wanted)


class State:
    """Facts under a name that is cheap to hash.

    Equal facts usually share a State. Caches may rely on that for their hits, never for their results.
    """

    __slots__ = ("facts", "is_fine", "nbytes", "transient")

    def __init__(self, facts: Facts) -> None:
        self.facts, self.nbytes = facts, facts.nbytes
        #: Whether anything here lapses at the end of a call.
        self.transient = facts.layout is not None and bool(facts.pinned or facts.copies or facts.replicated)
        #: Whether the layout is so finely cyclic that the array is better folded.
        self.is_fine = facts.layout is not None and folding.pays(facts.layout, facts.dtype.itemsize)


@lru_cache(maxsize=4096)
def intern(facts: Facts) -> State:
    return State(facts)
