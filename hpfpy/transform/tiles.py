"""From a nest to tiles: the code of any box of its band, and the elements that the box touches."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import combinations

import numpy as np

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.bounds import extremes
from hpfpy.analysis.dependence import Access, accesses
from hpfpy.analysis.parallel import mark_independent
from hpfpy.ir import algebra, polyhedra
from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Block,
    Buffer,
    Check,
    Const,
    Expr,
    For,
    If,
    Load,
    Op,
    Stmt,
    Store,
    Var,
)
from hpfpy.ir.operations import cost
from hpfpy.ir.polyhedra import NotAffine
from hpfpy.ir.walk import (
    effects,
    expressions,
    names,
    replacing,
    rewrite,
    rewrite_block,
    statements,
    substitute,
)
from hpfpy.transform.bands import Band, Unit
from hpfpy.transform.blocking import box_bounds
from hpfpy.transform.expansion import expand, has_loop
from hpfpy.transform.interchange import STRIDED
from hpfpy.transform.projections import Windows, project
from hpfpy.transform.wavefronts import interleave
from hpfpy_runtime.machine.profile import OPTIONAL_RATES

MAX_OPERATIONS = 3_000_000
# Kernels halve a box until it is this small, so as to work in cache. Sides are powers of two: of a
# cube, or by the number of dims, along the innermost loop and along the others.
CUBE = 32
LEAVES = {2: (2048, 64), 3: (512, 32), 4: (256, 8)}
# In operations of a vector loop: what a term of a matrix product costs, and an operation in a recurrence.
PRODUCT_WORK, RECURRENCE_COST = 2 / OPTIONAL_RATES["matrix_flops"][1], 2.0

Range = tuple[Expr, Expr]


@dataclass(frozen=True)
class Touch:
    """A box of elements. None stands for a whole axis."""

    buffer: Buffer
    writes: bool
    ranges: tuple[Range | None, ...]


@dataclass(frozen=True)
class Part:
    """What one statement does in a tile, if it is `present` there.

    `hull` bounds its instances along the dims and then along its other loops; each takes `work` operations.
    They lie in so many `loops`.
    `windows` are those that it uses, if the nest has any, each with whether it writes there.
    """

    present: Expr
    hull: tuple[Range, ...]
    work: float
    loops: int
    touches: tuple[Touch, ...]
    windows: dict[Buffer, bool]


@dataclass(frozen=True)
class MatrixProduct:
    """Where `applies`, a tile is `target += scale * left @ right`, along the dims `rows, columns, inner`.

    The subscripts are those at the tile's first corner.
    """

    applies: Expr
    dims: tuple[int, int, int]
    target: Load
    left: Load
    right: Load
    scale: Expr


@dataclass(frozen=True)
class Tiling:
    """A nest as boxes of `space`. Expressions about a tile are in terms of `blocking.box_bounds`.

    reason       why the nest is not just a parallel region
    optional     whether it can run as one, so that the runtime has the choice
    code         runs a box, which should be no larger than `leaf`
    axes         the dim, if any, along each axis of the arrays of the deepest statement
    parallel     the dims that no dependence crosses
    unordered    those of them that no sum crosses either
    indivisible  the dims that threads must not cut, or two might add to one element at once
    temporaries  zeroed arrays that live as long as the nest runs
    windows      if every subscript follows one dim, the names by which `code` and `products` reach arrays
    aliases      includes those names
    """

    reason: str
    optional: bool
    space: tuple[Range, ...]
    code: Block
    leaf: tuple[int, ...]
    parts: tuple[Part, ...]
    products: tuple[MatrixProduct, ...]
    axes: dict[Buffer, tuple[int | None, ...]]
    parallel: tuple[int, ...]
    unordered: tuple[int, ...]
    indivisible: tuple[int, ...]
    temporaries: tuple[Alloc, ...]
    results: tuple[tuple[Var, str], ...]
    windows: Windows | None
    aliases: Aliases


def tile(
    nest: For, live: scalars.Vars, aliases: Aliases, reason: str, optional: bool = False
) -> Tiling | None:
    """None if the dependences allow no tiles, or if isl cannot tell within its budget."""
    results = _results(nest, live)
    if results is None or not _is_plain(nest, aliases):
        return None
    try:
        expanded, temporaries = expand(nest, frozenset(results), aliases)
        with polyhedra.budget(MAX_OPERATIONS):
            tiler = _Tiler(expanded, temporaries)
            space, parts, code = tiler.space(), tuple(map(tiler.part, tiler.band.units)), tiler.code()
            axes, parallel = tiler.axes(), tiler.parallel()
            unordered, indivisible = tiler.sharing(parallel)
    except NotAffine:
        return None
    if tiler.windows:
        aliases = tiler.windows.added_to(aliases)
    code = interleave(code) if tiler.recurs else mark_independent(code, aliases)
    return Tiling(
        reason=reason,
        optional=optional,
        space=space,
        code=code,
        leaf=tiler.leaf(),
        parts=parts,
        products=tiler.products,
        axes=axes,
        parallel=parallel,
        unordered=unordered,
        indivisible=indivisible,
        temporaries=temporaries,
        results=tuple(results.items()),
        windows=tiler.windows,
        aliases=aliases,
    )


def _results(nest: For, live: scalars.Vars) -> dict[Var, str] | None:
    """How tiles combine the scalars that outlive the nest: reductions, and flags set to one constant."""
    results = scalars.reductions(nest)
    for variable in scalars.assigned(nest) & live - results.keys():
        values = [s.value for s in statements((nest,)) if isinstance(s, Assign) and s.target == variable]
        if len(set(values)) > 1 or not isinstance(values[0], Const) or variable in effects(nest).reads:
            return None
        results[variable] = "last"
    return dict(sorted(results.items(), key=lambda item: item[0].name))


def _is_plain(nest: For, aliases: Aliases) -> bool:
    """No jumps, no two names for one array, and no check that loops after it rely on."""
    for s in statements((nest,)):
        if not isinstance(s, For | If | Assign | Store | Check | Alloc):
            return False
        for block in (s.body, s.orelse) if isinstance(s, If) else (s.body,) if isinstance(s, For) else ():
            checks = (c for x in block if not has_loop(x) for c in statements((x,)) if isinstance(c, Check))
            if any(map(has_loop, block)) and not all(check.soft for check in checks):
                return False
    buffers = {access.buffer for access in accesses((nest,))}
    return not any(pair <= buffers and pair & effects(nest).writes for pair in aliases.pairs)


class _Tiler:
    def __init__(self, nest: For, temporaries: tuple[Alloc, ...]) -> None:
        self.span, self.variant = nest.span, effects(nest).writes
        self.band = band = Band(nest)
        projected = project(band, {alloc.buffer for alloc in temporaries})
        band.units = projected or band.scheduled()
        self.windows = Windows(projected) if projected else None
        self.main = main = band.units[0]
        self.dims = range(band.dims)
        self.deepest = [unit for unit in band.units if len(unit.loops) == len(main.loops)]
        #: Whether the band takes in all loops, so that they can be put in any order.
        self.complete = len(main.loops) == band.dims
        bounds = [[band.isl.value(bound) for bound in box_bounds(dim)] for dim in self.dims]
        inside = " and ".join(f"{low} <= c{dim} < {high}" for dim, (low, high) in enumerate(bounds))
        self.box = polyhedra.Set(
            band.isl.declared(f"[{', '.join(f'c{dim}' for dim in self.dims)}] : {inside}")
        )
        self.context = self.box.params()
        self.inner = min(reversed(self.dims), key=self._stride_penalty)
        alone = " and ".join(f"d{dim} {'>' if dim == self.inner else '='} 0" for dim in self.dims)
        self.products = tuple(filter(None, (self._product(self._windowed(unit)) for unit in self.deepest)))
        self.recurs = self.complete and not self.products and band.spans(band.distances(self.deepest), alone)

    def _stride_penalty(self, dim: int) -> int:
        moves = [(_moves(u, a.element)[:, dim], a.writes) for u in self.deepest for a in u.accesses]
        return sum(
            STRIDED + 2 * writes if move[:-1].any() else int(writes and not move.any())
            for move, writes in moves
        )

    def _instances(self, unit: Unit) -> polyhedra.Set:
        return self.band.mapping(unit, unit.position).intersect_range(self.box).domain()

    def space(self) -> tuple[Range, ...]:
        space = []
        for dim in self.dims:
            found = [extremes(unit.position[dim], unit.loops, self.variant) for unit in self.band.units]
            if None in found:
                raise NotAffine
            lows, highs = zip(*filter(None, found), strict=True)
            space.append((reduce(algebra.least, lows), algebra.add(reduce(algebra.greatest, highs), 1)))
        return tuple(space)

    def leaf(self) -> tuple[int, ...]:
        if self.products or not self.complete:
            return (CUBE,) * len(self.dims)
        return tuple(LEAVES[min(len(self.dims), max(LEAVES))][dim != self.inner] for dim in self.dims)

    def parallel(self) -> tuple[int, ...]:
        distances = self.band.distances(self.band.units)
        return tuple(dim for dim in self.dims if not self.band.spans(distances, f"d{dim} > 0"))

    def sharing(self, parallel: tuple[int, ...]) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The unordered and the indivisible dims. Boxes run at once if each is ahead along some dim."""
        band = self.band
        sums = band.distances(band.units, band.sums())
        unordered = tuple(dim for dim in parallel if not band.spans(sums, f"d{dim} > 0 or d{dim} < 0"))
        indivisible: list[int] = []
        for a, b in combinations(self.dims, 2):
            opposed = f"(d{a} > 0 and d{b} < 0) or (d{a} < 0 and d{b} > 0)"
            if a not in indivisible and b not in indivisible and band.spans(sums, opposed):
                indivisible.append(b)
        return unordered, tuple(indivisible)

    def _walked(self, element: Load) -> tuple[int | None, ...]:
        """In a skewed band several dims move a subscript. The last is the one that was skewed."""
        return tuple(max(np.flatnonzero(move).tolist(), default=None) for move in _moves(self.main, element))

    def _by_importance(self, unit: Unit) -> list[Access]:
        """Stores first, then the reads that go along with their rows."""
        rows = {a.element.indices[:1] for a in unit.accesses if a.writes}
        return sorted(unit.accesses, key=lambda a: (not a.writes, a.element.indices[:1] not in rows))

    def axes(self) -> dict[Buffer, tuple[int | None, ...]]:
        return {a.buffer: self._walked(a.element) for a in reversed(self._by_importance(self.main))}

    def part(self, unit: Unit) -> Part:
        band, instances = self.band, self._instances(unit)
        present = band.isl.test(instances.params(), self.context)
        points = instances.apply(band.mapping(unit, (*unit.position, *self._other_loops(unit))))
        hull = band.isl.hull(points)
        work = (cost(*expressions(unit.body)) + 1) * (RECURRENCE_COST if self.recurs else 1.0)
        if self.products and unit in self.deepest:
            work = round(PRODUCT_WORK, 2)
        used = sorted((a.writes, k, a.buffer) for k, a in enumerate(self._windowed(unit).accesses))
        windows = {window: writes for writes, _, window in used} if self.windows else {}
        return Part(present, hull, work, len(unit.loops), tuple(self._touches(unit, instances)), windows)

    def _windowed(self, unit: Unit) -> Unit:
        if self.windows is None:
            return unit
        return replace(unit, body=rewrite_block(unit.body, partial(self.windows.renamed, unit)))

    def _other_loops(self, unit: Unit) -> list[Var]:
        """The indices that the position in the band leaves open."""
        chosen: list[Var] = []
        for index in unit.indices:
            known = [_coefficients((*unit.position, *chosen, *more), unit.indices) for more in ((), (index,))]
            chosen += [index] * int(np.linalg.matrix_rank(known[1]) > np.linalg.matrix_rank(known[0]))
        return chosen

    def _touches(self, unit: Unit, instances: polyhedra.Set) -> Iterator[Touch]:
        """References that differ by constants, as those of a stencil do, share one box."""
        groups: dict[object, list[Access]] = {}
        for access in self._by_importance(unit):
            slopes = tuple(tuple(algebra.linear(index)[0].items()) for index in access.element.indices)
            groups.setdefault((access.buffer, access.writes, slopes), []).append(access)
        for first, *others in groups.values():
            ranges: list[Range | None] = []
            for axis, index in enumerate(first.element.indices):
                gaps = [algebra.linear(algebra.sub(a.element.indices[axis], index))[1] for a in others]
                try:
                    low, high = self.band.isl.extent(instances.apply(self.band.mapping(unit, (index,))), 0)
                    ranges.append((algebra.add(low, min([0, *gaps])), algebra.add(high, max([0, *gaps]))))
                except NotAffine:
                    ranges.append(None)
            yield Touch(first.buffer, first.writes, tuple(ranges))

    def code(self) -> Block:
        """In a complete band the loop of unit stride goes innermost. Otherwise the source's order stays."""
        band = self.band
        order = sorted(self.dims, key=lambda dim: dim == self.inner) if self.complete else []
        schedule = polyhedra.UnionMap("{ }")
        for unit in band.units:
            times = band.mapping(unit, (*(unit.position[dim] for dim in order), *band.original_order(unit)))
            schedule = schedule.union(times.intersect_domain(self._instances(unit)))
        vector = ", ".join(f"t{k}" for k in range(len(order) + len(band.original_order(self.main))))
        # A vector loop must be free of guards, and a recurrence must be one loop to be interleaved.
        style = f"separate[{len(order) - 1}]" if self.complete and not self.recurs else "atomic[x]"
        tree = polyhedra.loops_of(schedule, self.context, f"{{ [{vector}] -> {style} }}")
        units = {unit.name: self._windowed(unit) for unit in band.units}

        margins: dict[int, list[Expr]] = {}

        def instance(name: str, at: list[Expr]) -> Block:
            unit = units[name]
            rule = replacing(dict(zip(unit.indices, at, strict=True)))
            body = rewrite_block(unit.body, rule)
            ends: list[tuple[Expr, Expr]] = [(loop.index, loop.start) for loop in unit.loops]
            ends += [(algebra.sub(loop.stop, 1), loop.index) for loop in unit.loops]
            margins.update((id(s), [rewrite(algebra.sub(*pair), rule) for pair in ends]) for s in body)
            return body

        return _restated(band.isl.code(tree, instance, self.span), margins)[0]

    def _product(self, unit: Unit) -> MatrixProduct | None:
        """The tiles that hold all instances of one accumulation of products, and nothing else."""
        band, store = self.band, unit.body[0]
        if len(self.dims) != 3 or not self.complete or len(unit.body) > 1 or not isinstance(store, Store):
            return None
        factors = _factors(store.value)
        matrices = [store.target, *(factor for factor in factors if self._varies(factor))]
        of = store.target.type
        if store.op != "add" or of.kind != "f" or len(matrices) != 3 or (_steps(unit) % 1).any():
            return None
        elements = [
            m for m in matrices if isinstance(m, Load) and m.type.name == of.name and self._is_linear(unit, m)
        ]
        fixed = [np.flatnonzero(~_moves(unit, element).any(axis=0)).tolist() for element in elements]
        if sorted(fixed) != [[0], [1], [2]]:
            return None
        (inner,), (columns,), (rows,) = fixed
        target, left, right = (_at_corner(unit, element) for element in elements)
        if _moves(unit, store.target)[:-1, columns].any():
            rows, columns, left, right = columns, rows, right, left
        own = self._instances(unit)
        spoilers = [self.box.subtract(band.mapping(unit, unit.position).range()).params()]
        spoilers += [self._instances(other).params() for other in band.units if other.name != unit.name]
        spoilers.append(band.dependences.intersect_domain(own).intersect_range(own).wrap().params())
        applies = band.isl.test(reduce(polyhedra.Set.subtract, spoilers, self.context), self.context)
        constants = (factor for factor in factors if not self._varies(factor))
        scale = reduce(lambda a, b: Op("multiply", (a, b), of), [Const(of.python(1), of), *constants])
        return MatrixProduct(applies, (rows, columns, inner), target, left, right, scale)

    def _varies(self, factor: Expr) -> bool:
        return bool(names(factor) & {*self.variant, *(self.windows.arrays if self.windows else ())})

    def _is_linear(self, unit: Unit, element: Load) -> bool:
        atoms = (atom for index in element.indices for atom in algebra.linear(index)[0])
        return all(atom in unit.indices or self.band.isl.invariant(atom) for atom in atoms)


def _restated(block: Block, margins: dict[int, list[Expr]]) -> tuple[Block, list[Expr]]:
    """Put back the source's bounds where outer loops imply them, for analyses that see one loop at a time.

    `margins` are not negative wherever the statement of that `id` runs. Also returns those of the block.
    """
    result: list[Stmt] = []
    found: list[list[Expr]] = []
    for s in block:
        known = margins.get(id(s), [])
        if id(s) not in margins and isinstance(s, If):
            (body, known), (orelse, other) = _restated(s.body, margins), _restated(s.orelse, margins)
            s, known = replace(s, body=body, orelse=orelse), [m for m in known if m in other or not orelse]
        elif id(s) not in margins and isinstance(s, For):
            body, inside = _restated(s.body, margins)
            start, stop = s.start, s.stop
            for margin in inside:
                if s.index not in names(below := algebra.sub(s.index, margin)):
                    start = start if below in _operands(start, "greatest") else algebra.greatest(start, below)
                if s.index not in names(above := algebra.add(s.index, margin, 1)):
                    stop = stop if above in _operands(stop, "least") else algebra.least(stop, above)
            s = replace(s, start=start, stop=stop, body=body)
            known = [margin for margin in inside if s.index not in names(margin)]
        result.append(s)
        found.append(known)
    return tuple(result), [
        margin for known in found[:1] for margin in known if all(margin in k for k in found)
    ]


def _operands(bound: Expr, name: str) -> list[Expr]:
    if isinstance(bound, Op) and bound.name == name:
        return [operand for arg in bound.args for operand in _operands(arg, name)]
    return [bound]


def _at_corner(unit: Unit, element: Load) -> Load:
    origin = dict.fromkeys(unit.indices, algebra.ZERO)
    gaps = [algebra.sub(box_bounds(dim)[0], substitute(at, origin)) for dim, at in enumerate(unit.position)]
    indices: dict[Var, Expr] = {
        index: algebra.weighted(zip(gaps, map(int, step), strict=True))
        for index, step in zip(unit.indices, _steps(unit), strict=True)
    }
    return Load(element.buffer, tuple(substitute(index, indices) for index in element.indices))


def _steps(unit: Unit) -> np.ndarray:
    """How each index changes with a step along each dim."""
    return np.linalg.pinv(_coefficients(unit.position, unit.indices)).round(6)


def _moves(unit: Unit, element: Load) -> np.ndarray:
    """Likewise for each subscript."""
    moves: np.ndarray = _coefficients(element.indices, unit.indices) @ _steps(unit)
    return moves


def _coefficients(exprs: tuple[Expr, ...], indices: tuple[Var, ...]) -> np.ndarray:
    rows = [[algebra.linear(expr)[0].get(index, 0) for index in indices] for expr in exprs]
    return np.array(rows, dtype=float).reshape(len(exprs), len(indices))


def _factors(expr: Expr) -> list[Expr]:
    match expr:
        case Op("multiply", args) if expr.type.kind == "f":
            return [factor for arg in args for factor in _factors(arg)]
        case Op("negative", (inner,)) if expr.type.kind == "f":
            return [Const(expr.type.python(-1), expr.type), *_factors(inner)]
        case Op("cast" | "promote", (inner,)) if inner.type.name == expr.type.name:
            return _factors(inner)
    return [expr]
