"""Bands in which every subscript follows one dim, as those of factorizations and substitutions can.

A tile of such a band touches one tile of an array through each reference. So arrays can be kept as separate
tiles, and a rank can tell who else uses one without looking at the whole graph.
"""

from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache
from itertools import combinations, islice, product

from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.bounds import extremes
from hpfpy.ir import algebra, polyhedra
from hpfpy.ir.nodes import Buffer, Expr, Load, Var
from hpfpy.ir.walk import loads, names
from hpfpy.transform.bands import Band, Unit
from hpfpy.transform.blocking import box_bounds

DIMS = 3
MAX_FOUND, MAX_COMBINED = 64, 6


def project(band: Band, temporaries: Collection[Buffer]) -> list[Unit] | None:
    """The units, each placed by its own subscripts. None if that would make a dependence point backwards."""
    main, search = band.units[0], _Search(band, temporaries)
    if len(main.loops) != DIMS or not all(_is_projective(unit) for unit in band.units):
        return None
    choices = [search.best(index) for index in main.indices]
    for dims in product(*choices):
        units = [replace(unit, position=tuple(dim[k] for dim in dims)) for k, unit in enumerate(band.units)]
        if all(names(*unit.position) >= set(unit.indices) for unit in units):
            return units
    return None


def _index(unit: Unit, subscript: Expr) -> Var | None:
    """The one index that a subscript follows, forwards or backwards."""
    for index in unit.indices:
        slope = algebra.linear(subscript)[0].get(index, 0)
        if abs(slope) == 1 and not names(algebra.sub(subscript, algebra.mul(index, slope))) & {*unit.indices}:
            return index
    return None


def _is_projective(unit: Unit) -> bool:
    """Unlike a stencil, whose references to an axis differ by constants."""
    seen: dict[object, Expr] = {}
    for access in unit.accesses:
        for axis, subscript in enumerate(access.element.indices):
            index = _index(unit, subscript)
            if loads(subscript) or (index is None and names(subscript) & {*unit.indices}):
                return False
            if index and seen.setdefault((access.buffer, axis, index), subscript) != subscript:
                return False
    return True


class _Search:
    """A dim gives each unit a coordinate. Dims are legal or not regardless of each other."""

    def __init__(self, band: Band, temporaries: Collection[Buffer]) -> None:
        self.band, self.units, self.temporaries = band, band.units, temporaries
        self.line = cache(lambda unit, value: band.mapping(self.units[unit], (value,)))
        self.is_forward = cache(self._is_forward)
        self.backwards = polyhedra.UnionMap("{ [from] -> [to] : to < from }")

    def best(self, index: Var) -> list[tuple[Expr, ...]]:
        """Dims along a loop of the deepest unit, first those that keep references to one axis together."""
        main = self.units[0]
        axes = {
            (access.buffer, axis)
            for access in main.accesses
            for axis, subscript in enumerate(access.element.indices)
            if _index(main, subscript) == index
        }

        def agreement(dim: tuple[Expr, ...]) -> int:
            rising = sum(_rises(*pair) for pair in zip(self.units, dim, strict=True))
            return rising + sum(
                1 + 3 * access.writes
                for unit, value in zip(self.units, dim, strict=True)
                for access in unit.accesses
                for axis, subscript in enumerate(access.element.indices)
                if (access.buffer, axis) in axes and value in (subscript, _mirrored(subscript))
            )

        for own in (value for value in self._values(main) if index in names(value)):
            ends = extremes(own, main.loops, self.band.variant)
            constants = [algebra.sub(ends[0], 1), algebra.add(ends[1], 1)] if ends else []
            if self.is_forward(0, own, 0, own) and (
                found := list(islice(self._completed((own,), constants), MAX_FOUND))
            ):
                return sorted(found, key=agreement, reverse=True)[:MAX_COMBINED]
        return []

    def _values(self, unit: Unit) -> list[Expr]:
        """Those that grow with the loops come first. Temporaries can be cut to suit other arrays."""
        found = sorted(unit.accesses, key=lambda access: access.buffer in self.temporaries)
        subscripts = [e for a in found for e in a.element.indices if _index(unit, e)]
        values = [v for e in subscripts for v in (e, _mirrored(e)) if self.band.is_affine(v, unit)]
        rising = [value for value in values if _rises(unit, value)]
        return list(dict.fromkeys([*rising, *values, *unit.indices]))

    def _completed(self, chosen: tuple[Expr, ...], constants: list[Expr]) -> Iterator[tuple[Expr, ...]]:
        unit = len(chosen)
        if unit == len(self.units):
            yield chosen
            return
        for value in self._values(self.units[unit]) + constants * (len(self.units[unit].loops) < DIMS):
            if all(
                self.is_forward(other, theirs, unit, value) and self.is_forward(unit, value, other, theirs)
                for other, theirs in enumerate((*chosen, value))
            ):
                yield from self._completed((*chosen, value), constants)

    def _is_forward(self, early: int, here: Expr, late: int, there: Expr) -> bool:
        pairs = self.band.dependences.apply_domain(self.line(early, here)).apply_range(self.line(late, there))
        return bool(pairs.intersect(self.backwards).is_empty())


def _rises(unit: Unit, value: Expr) -> bool:
    return any(algebra.linear(value)[0].get(index, 0) > 0 for index in unit.indices)


def _mirrored(subscript: Expr) -> Expr:
    """Cuts at multiples of a side then fall between the same elements as for the subscript itself."""
    return algebra.sub(-1, subscript)


class Windows:
    """A name for each way in which tiles reach into an array. A kernel gets an address for each.

    `arrays` has the array behind each further name. `corners` has each window's subscripts at the first
    corner of a tile, with None for an axis that no dim walks.
    """

    def __init__(self, units: list[Unit]) -> None:
        self.arrays: dict[Buffer, Buffer] = {}
        self.corners: dict[Buffer, tuple[Expr | None, ...]] = {}
        self._renamed: dict[str, dict[Expr, Expr]] = {unit.name: {} for unit in units}
        for unit in units:
            for access in sorted(unit.accesses, key=lambda access: not access.writes):
                window = self._window(unit, access.element)
                self._renamed[unit.name][access.element] = Load(window, access.element.indices)

    def _window(self, unit: Unit, element: Load) -> Buffer:
        array, possible = element.buffer, list(product(*(_corners(unit, e) for e in element.indices)))
        known = [window for window in self.corners if self.arrays.get(window, window) == array]
        for window in known:
            if self.corners[window] in possible:
                return window
        window = replace(array, name=f"{array.name}.window{len(known)}") if known else array
        self.corners[window] = possible[0]
        if known:
            self.arrays[window] = array
        return window

    def added_to(self, aliases: Aliases) -> Aliases:
        same = combinations([(window, self.arrays.get(window, window)) for window in self.corners], 2)
        pairs = {frozenset((a, b)) for (a, of_a), (b, of_b) in same if aliases.overlap(of_a, of_b)}
        return Aliases(aliases.pairs | pairs, aliases.private - {*self.arrays.values()})

    def renamed(self, unit: Unit, expr: Expr) -> Expr | None:
        """A rule for `rewrite`."""
        return self._renamed[unit.name].get(expr)


def _corners(unit: Unit, subscript: Expr) -> list[Expr | None]:
    if (index := _index(unit, subscript)) is None:
        return [None]
    return [
        algebra.add(subscript, algebra.mul(algebra.sub(box_bounds(dim)[0], value), slope))
        for dim, value in enumerate(unit.position)
        if (slope := algebra.linear(subscript)[0][index] * algebra.linear(value)[0].get(index, 0))
    ]
