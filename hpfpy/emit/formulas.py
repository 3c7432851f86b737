"""What differs from rank to rank, as formulas where there are simple ones, and else as tables."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise

from hpfpy.codegen.listing import Listing, tuple_of

Slices = tuple[tuple[int, int, int], ...]
"""A box, as the start, stop and step of each axis."""


class Constants:
    """The `lines` of a module that define its neighbours and tables, for `size` ranks."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._names: dict[str, str] = {}
        self.lines: list[str] = []
        self.helpers: set[str] = set()

    def helper(self, name: str) -> str:
        """Note that the module needs this definition of support.py."""
        self.helpers.add(name)
        return name

    def define(self, stem: str, value: str | Listing) -> str:
        """The name of a value, which is `stem` unless another has that."""
        if str(value) not in self._names:
            numbered = (stem if k == 1 else f"{stem}_{k}" for k in range(1, len(self._names) + 2))
            name = self._names[str(value)] = next(n for n in numbered if n not in self._names.values())
            if isinstance(value, str):
                self.lines.append(f"{name} = {value}")
            else:
                self.lines += Listing(
                    f"{name} = {value.opening}", value.items, value.closing, value.lone
                ).lines(0)
        return self._names[str(value)]

    def formula(self, values: Mapping[int, int], rank: str = "rank") -> str:
        """An expression in `rank` that has these values. For other ranks it has any."""
        if len(set(values.values())) == 1:
            return str(next(iter(values.values())))
        for clamped in (False, True):
            for text, coordinate in self._coordinates(rank):
                points = {(coordinate[r], value) for r, value in values.items()}
                if len(dict(points)) == len(points) and (line := _line(text, sorted(points), clamped)):
                    if rank == "rank" and text != rank:
                        stem = "ROW" if "%" not in text else "PLACE" if "//" in text else "COLUMN"
                        return _line(self.define(stem, text), sorted(points), clamped) or line
                    return line
        table = tuple_of([str(values.get(r, 0)) for r in range(self.size)])
        return f"{self.define('BOUNDS', table)}[{rank}]"

    def subscript(self, boxes: Mapping[int, Slices], rank: str = "rank") -> str:
        """What goes between brackets to give each rank its box."""
        axes = []
        for axis in range(len(next(iter(boxes.values())))):
            ends = [self.formula({r: box[axis][k] for r, box in boxes.items()}, rank) for k in range(2)]
            steps = {r: box[axis][2] for r, box in boxes.items()}
            if set(steps.values()) != {1}:
                ends.append(self.formula(steps, rank))
            axes.append(slice_of(ends))
        return ", ".join(axes) or "..."

    def condition(self, ranks: Collection[int], rank: str = "rank") -> str:
        """An expression that is true on just these ranks, or nothing if they are all."""
        if len(ranks) == self.size:
            return ""
        for text, coordinate in self._coordinates(rank):
            low, high = min(coordinate[r] for r in ranks), max(coordinate[r] for r in ranks)
            if sum(low <= place <= high for place in coordinate) == len(ranks):
                if low == high:
                    return f"{text} == {low}"
                if high == max(coordinate):
                    return f"{text} > {low - 1}"
                return f"{low} <= {text} <= {high}" if low else f"{text} < {high + 1}"
        return f"{rank} in {self.define('SOME_RANKS', tuple_of(list(map(str, sorted(ranks)))))}"

    def _coordinates(self, rank: str) -> Iterator[tuple[str, list[int]]]:
        """The rank itself, and then its place along the axes of any grid."""
        divisors = [d for d in range(1, self.size + 1) if self.size % d == 0]
        for stride in divisors[:-1] or [1]:
            for length in reversed([d for d in divisors[1:] if self.size % (stride * d) == 0]):
                text = rank if stride == 1 else f"{rank} // {stride}"
                text += f" % {length}" if stride * length < self.size else ""
                yield text, [r // stride % length for r in range(self.size)]


def slice_of(ends: Sequence[str]) -> str:
    return (" : " if any(" " in end for end in ends) else ":").join(ends)


def _line(variable: str, points: list[tuple[int, int]], clamped: bool) -> str | None:
    """`slope * variable + offset` through the points, perhaps `clamped` to the least and greatest value."""
    values = [y for _, y in points]
    low, high = min(values), max(values)
    lines = Counter(
        (slope, y - slope * x)
        for (x, y), (next_x, next_y) in pairwise(points)
        if (slope := (next_y - y) // (next_x - x))
    )
    for (slope, offset), _ in sorted(lines.most_common(3), key=lambda line: -abs(line[0][0])):
        exact = [slope * x + offset for x, _ in points]
        if values == ([min(max(y, low), high) for y in exact] if clamped else exact):
            term = (
                variable
                if abs(slope) == 1
                else f"{abs(slope)} * {f'({variable})' if ' ' in variable else variable}"
            )
            if slope < 0:
                text = f"{offset} - {term}"
            else:
                text = f"{term} {'-' if offset < 0 else '+'} {abs(offset)}" if offset else term
            text = f"max({text}, {low})" if min(exact) < low else text
            return f"min({text}, {high})" if max(exact) > high else text
    return None
