"""Tables of lists, such as the spike times of each neuron, which compiled loops add to by subscript."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable
from typing import Any


class Bins:
    """Stands for one list of `(*subscripts, item)`, and hands each item to its list, `depth` levels down.

    `shape` has the lengths of the levels, or None for a `defaultdict`. It is empty unless no append can fail.
    `lists` has all that lies below the table, by id.
    """

    def __init__(self, table: Any, depth: int) -> None:
        self.table, self.lists, self.shape = table, dict[int, Any](), tuple[int | None, ...]()
        if type(table) is defaultdict:
            self.lists = {id(own): own for own in table.values()}
            if depth == 1 and table.default_factory is list and set(map(type, table.values())) <= {list}:
                self.shape = (None,)
            return
        level, shape = [table], list[int]()
        while set(map(type, level)) == {list} and len(shape) < depth:
            if len(lengths := set(map(len, level))) > 1:
                return
            shape += lengths
            level = list(itertools.chain.from_iterable(level))
            if not self.lists.keys().isdisjoint(map(id, level)):
                return
            self.lists.update(zip(map(id, level), level, strict=True))
        if set(map(type, level)) == {list}:
            self.shape = tuple(shape)

    def __len__(self) -> int:
        return len(self.lists)

    def append(self, entry: tuple[Any, ...]) -> None:
        chosen = self.table
        for key in entry[:-1]:
            chosen = chosen[key]
        chosen.append(entry[-1])

    def extend(self, entries: Iterable[tuple[Any, ...]]) -> None:
        for entry in entries:
            self.append(entry)

    def meets(self, other: Any) -> bool:
        """Whether it may add to a list, to one of other bins, or to one with an id in a set."""
        if type(other) is Bins:
            return other.table is self.table or not self.lists.keys().isdisjoint(other.lists)
        return not self.lists.keys().isdisjoint(other if type(other) is frozenset else [id(other)])
