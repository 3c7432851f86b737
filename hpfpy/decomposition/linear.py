"""Linear decomposition (Anderson and Lam, 1993): the layouts under which no reference leaves its processor.

Iteration i of a nest runs on the virtual processor c·i + γ, and element a of an array lives on d·a + δ.
The reference F i + f is local if d F = c and d·f + δ = γ. With c zero along sequential loops, the first
condition is a homogeneous system, and each vector of a basis of its solutions is an axis of the grid.
"""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from hpfpy.ir import algebra
from hpfpy.ir.nodes import Expr

Unknown = tuple[Hashable, Hashable]
"""(array, axis) for an entry of d, and (nest, loop) for one of c."""

Vector = dict[Unknown, Fraction]


@dataclass(frozen=True)
class Reference:
    """For each axis of `array`, a row of F by loop, and an entry of f."""

    array: Hashable
    rows: tuple[Mapping[Hashable, Fraction | int], ...]
    offsets: tuple[algebra.Integer, ...]


@dataclass(frozen=True)
class Nest:
    """Loops other than the `parallel` ones are sequential."""

    name: Hashable
    parallel: tuple[Hashable, ...]
    references: tuple[Reference, ...]


@dataclass(frozen=True)
class Direction:
    """One axis of the grid: d of each array and c of each nest, without their zeros, and δ and γ."""

    scales: dict[Hashable, dict[Hashable, int]]
    offsets: dict[Hashable, Expr]

    @property
    def skewed(self) -> bool:
        """Whether it cuts across the axes of something, which no HPF layout can."""
        return any(len(row) > 1 for row in self.scales.values())


def decompose(nests: Sequence[Nest]) -> list[Direction]:
    """Partition, orientation and displacement. The nests that run most often should come first."""
    unknowns = [(r.array, axis) for nest in nests for r in nest.references for axis in range(len(r.rows))]
    directions = []
    for vector in null_space(_equations(nests), dict.fromkeys(unknowns)):
        factor = math.lcm(*(value.denominator for value in vector.values()))
        scales: dict[Hashable, dict[Hashable, int]] = defaultdict(dict)
        for (owner, axis), value in vector.items():
            scales[owner][axis] = int(value * factor)
        if any(nest.name in scales for nest in nests):
            directions.append(Direction(dict(scales), _displace(nests, scales)))
    return directions


def _equations(nests: Sequence[Nest]) -> Iterable[Vector]:
    """d F = c, column by column."""
    for nest in nests:
        for reference in nest.references:
            for loop in dict.fromkeys([*nest.parallel, *(loop for row in reference.rows for loop in row)]):
                equation: Vector = {
                    (reference.array, axis): Fraction(row[loop])
                    for axis, row in enumerate(reference.rows)
                    if row.get(loop)
                }
                yield ({(nest.name, loop): Fraction(-1)} if loop in nest.parallel else {}) | equation


def null_space(equations: Iterable[Vector], unknowns: Iterable[Unknown]) -> list[Vector]:
    """A basis of the solutions of sparse homogeneous equations, by Gauss-Jordan elimination.

    The `unknowns` must determine all others. Each vector is 1 at one of them, where the rest are 0.
    """
    solved: dict[Unknown, Vector] = {}
    users: dict[Unknown, dict[Unknown, None]] = defaultdict(dict)
    rank = {unknown: number for number, unknown in enumerate(unknowns)}
    for equation in equations:
        row: Vector = {}
        for unknown, weight in equation.items():
            _add(row, solved.get(unknown, {unknown: Fraction(1)}), weight)
        if row:
            pivot = max(row, key=lambda unknown: rank.get(unknown, len(rank)))
            weight = row.pop(pivot)
            value = solved[pivot] = {unknown: -other / weight for unknown, other in row.items()}
            changed = users.pop(pivot, {})
            for user in changed:
                _add(solved[user], value, solved[user].pop(pivot, Fraction(0)))
            for unknown in value:
                users[unknown] |= changed | {pivot: None}
    return [
        {free: Fraction(1)} | {user: solved[user][free] for user in users[free] if free in solved[user]}
        for free in rank
        if free not in solved
    ]


def _add(total: Vector, part: Vector, weight: Fraction) -> None:
    for unknown, value in part.items():
        total[unknown] = total.get(unknown, Fraction(0)) + weight * value
        if not total[unknown]:
            del total[unknown]


def _displace(
    nests: Sequence[Nest], scales: Mapping[Hashable, Mapping[Hashable, int]]
) -> dict[Hashable, Expr]:
    """Spread γ = d·f + δ outwards from the first array. Of several references, the middle one counts."""
    links: dict[Hashable, list[tuple[Hashable, Expr]]] = defaultdict(list)
    for nest in (nest for nest in nests if nest.name in scales):
        gaps: dict[Hashable, list[Expr]] = defaultdict(list)
        for reference in nest.references:
            row = scales[reference.array]
            gaps[reference.array].append(
                algebra.weighted((f, row.get(k, 0)) for k, f in enumerate(reference.offsets))
            )
        for array, found in gaps.items():
            middle = sorted(found, key=lambda gap: algebra.linear(gap)[1])[len(found) // 2]
            links[array].append((nest.name, middle))
            links[nest.name].append((array, algebra.mul(middle, -1)))
    offsets: dict[Hashable, Expr] = {}
    for root in links:
        reached = [] if root in offsets else [root]
        offsets.setdefault(root, algebra.ZERO)
        for node in reached:
            for neighbour, gap in links[node]:
                if neighbour not in offsets:
                    offsets[neighbour] = algebra.add(offsets[node], gap)
                    reached.append(neighbour)
    return offsets
