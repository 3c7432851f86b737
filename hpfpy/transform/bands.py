"""Placing every instance of a nest's statements in one space, so that no dependence points backwards.

Such a space is a permutable band: it can be cut into boxes along all its dims, and the boxes run in any
order that respects the dependences between them. isl's scheduler finds it, skewing where it must.
"""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

from hpfpy.analysis.bounds import is_size
from hpfpy.analysis.dependence import Access, accesses, allocated
from hpfpy.ir import algebra, polyhedra
from hpfpy.ir.nodes import Block, Expr, For, If, Var
from hpfpy.ir.polyhedra import NotAffine, Translator
from hpfpy.ir.walk import effects, names
from hpfpy.transform.expansion import has_loop, segments

# The scheduler's time grows steeply with the number of statements.
MAX_UNITS = 8
MAX_COEFFICIENT = 4


@dataclass(frozen=True)
class Unit:
    """A run of plain statements, which moves as one. `order` is its place in each block around it.

    `domain` is isl's text for its instances, and `position` gives their coordinates in the band.
    """

    name: str
    body: Block
    loops: tuple[For, ...]
    order: tuple[int, ...]
    domain: str
    position: tuple[Expr, ...] = ()

    @property
    def indices(self) -> tuple[Var, ...]:
        return tuple(loop.index for loop in self.loops)

    @property
    def accesses(self) -> list[Access]:
        return [access for access in accesses(self.body) if access.buffer not in allocated(*self.body)]

    @property
    def instance(self) -> str:
        return f"{self.name}[{', '.join(f'i{k}' for k in range(len(self.loops)))}]"


class Band:
    """The `units` of a nest, deepest first, and their `dependences`: instance -> later instance.

    They have no positions until they are placed.
    """

    def __init__(self, nest: For) -> None:
        self.variant = variant = effects(nest).writes
        self.isl = Translator(lambda expr: is_size(expr) and not names(expr) & variant)
        self.units = sorted(self._units((nest,), (), ()), key=lambda unit: -len(unit.loops))
        if not 0 < len(self.units) <= MAX_UNITS or len(self.units[0].loops) < 2:
            raise NotAffine
        self.dependences = self._meetings(commuting=False)

    @property
    def dims(self) -> int:
        return len(self.units[0].position)

    def is_affine(self, value: Expr, unit: Unit) -> bool:
        try:
            self.isl.value(value, unit.indices)
        except NotAffine:
            return False
        return True

    def _units(self, block: Block, loops: tuple[For, ...], order: tuple[int, ...]) -> Iterator[Unit]:
        indices = [loop.index for loop in loops]
        for number, body in enumerate(segments(block)):
            if isinstance(body[0], For) and has_loop(body[0]):
                yield from self._units(body[0].body, (*loops, body[0]), (*order, number))
                continue
            bounds = [algebra.le(loop.start, loop.index) for loop in loops]
            bounds += [algebra.lt(loop.index, loop.stop) for loop in loops]
            domain = self.isl.condition(algebra.both(*bounds), indices)
            with suppress(NotAffine):
                while len(body) == 1 and isinstance(guard := body[0], If) and not guard.orelse:
                    domain, body = f"{domain} and {self.isl.condition(guard.condition, indices)}", guard.body
            yield Unit(f"S{'_'.join(map(str, (*order, number)))}", body, loops, (*order, number), domain)

    def mapping(self, unit: Unit, values: tuple[Expr, ...]) -> polyhedra.Map:
        """Instance -> values, exactly."""
        listed = ", ".join(self.isl.value(value, unit.indices) for value in values)
        return polyhedra.Map(self.isl.declared(f"{unit.instance} -> [{listed}] : {unit.domain}"))

    def original_order(self, unit: Unit) -> tuple[Expr, ...]:
        """A vector that grows lexicographically as the source runs."""
        places = map(algebra.integer, unit.order[1:])
        vector = [part for pair in zip(unit.indices, places, strict=True) for part in pair]
        return (*vector, *[algebra.ZERO] * (2 * len(self.units[0].loops) - len(vector)))

    def elements(self, unit: Unit, access: Access) -> polyhedra.Map:
        """Instance -> element. A superset: a subscript or a condition that is not affine says nothing."""
        known = [unit.domain]
        for axis, index in enumerate(access.element.indices):
            with suppress(NotAffine):
                known.append(f"a{axis} = {self.isl.value(index, unit.indices)}")
        for condition in access.conditions:
            with suppress(NotAffine):
                known.append(self.isl.condition(condition, unit.indices))
        element = ", ".join(f"a{axis}" for axis in range(access.buffer.ndim))
        return polyhedra.Map(self.isl.declared(f"{unit.instance} -> [{element}] : {' and '.join(known)}"))

    def sums(self) -> polyhedra.UnionMap:
        """Instance -> later instance, where both accumulate into one element and either may go first."""
        return self._meetings(commuting=True)

    def _meetings(self, commuting: bool) -> polyhedra.UnionMap:
        written = {a.buffer for unit in self.units for a in unit.accesses if a.writes}
        touched = {
            unit.name: [(a, self.elements(unit, a)) for a in unit.accesses if a.buffer in written]
            for unit in self.units
        }
        times = {unit.name: self.mapping(unit, self.original_order(unit)) for unit in self.units}
        found = polyhedra.UnionMap("{ }")
        for early, late in product(times, repeat=2):
            meetings = [
                here.apply_range(there.reverse())
                for (a, here), (b, there) in product(touched[early], touched[late])
                if a.buffer == b.buffer and (a.writes or b.writes) and _commute(a, b) == commuting
            ]
            if meetings:
                before = times[early].lex_lt_map(times[late])
                found = found.union(reduce(polyhedra.Map.union, meetings).intersect(before).coalesce())
        return found

    def scheduled(self) -> list[Unit]:
        """The units as isl places them. Raises NotAffine unless there is a band of two dims or more."""
        domain = polyhedra.UnionSet(
            self.isl.declared("; ".join(f"{u.instance} : {u.domain}" for u in self.units))
        )
        functions = polyhedra.outer_band(domain, self.dependences, MAX_COEFFICIENT)
        return [
            replace(unit, position=tuple(self.isl.affine(f, unit.indices) for f in functions[unit.name]))
            for unit in self.units
            if unit.name in functions  # The others never run.
        ]

    def distances(self, among: list[Unit], pairs: polyhedra.UnionMap | None = None) -> polyhedra.UnionSet:
        """How far apart in the band the dependent instances of some units are, or those in `pairs`."""
        place = reduce(
            polyhedra.UnionMap.union, (self.mapping(u, u.position) for u in among), polyhedra.UnionMap("{ }")
        )
        pairs = self.dependences if pairs is None else pairs
        return pairs.apply_domain(place).apply_range(place).deltas()

    def spans(self, distances: polyhedra.UnionSet, condition: str) -> bool:
        """Whether one of the distances (d0, d1, ...) satisfies the condition."""
        vector = ", ".join(f"d{k}" for k in range(self.dims))
        return not distances.intersect(polyhedra.UnionSet(f"{{ [{vector}] : {condition} }}")).is_empty()


def _commute(a: Access, b: Access) -> bool:
    """The terms of one accumulation may be reordered, and those of several where nothing is rounded."""
    return a.op is not None and a.op == b.op and (a is b or a.buffer.element.kind in "biu")
