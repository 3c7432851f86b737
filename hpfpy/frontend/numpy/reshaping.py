"""Contiguity, and new shapes for arrays: views where NumPy gives views, and copies where it copies."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import pairwise, product

from hpfpy.frontend.numpy import arrays
from hpfpy.frontend.numpy.standins import memory_order
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import Array, Unsupported, axis
from hpfpy.ir import algebra
from hpfpy.ir.algebra import ONE, ZERO
from hpfpy.ir.nodes import Expr, Op, Var
from hpfpy.ir.walk import names

Canonical = Callable[[Expr], Expr]
_MISFIT = "cannot reshape array into that shape"
_UNDECIDED = "whether NumPy makes a view or a copy here depends on the run"


def _slope(index: Expr, variable: Var) -> Expr | None:
    """What a step of `variable` adds to a subscript, if that is the same everywhere."""
    total: Expr = ZERO
    for atom, coefficient in algebra.linear(index)[0].items():
        if variable not in names(atom):
            continue
        slope: Expr | None = ONE if atom == variable else None
        if isinstance(atom, Op) and atom.name == "multiply":
            moving, fixed = sorted(atom.args, key=lambda factor: variable not in names(factor))
            inner = _slope(moving, variable)
            slope = inner and algebra.mul(inner, fixed)
        if slope is None:
            return None
        total = algebra.add(total, algebra.mul(slope, coefficient))
    return total


def _steps(array: Array, canonical: Canonical) -> list[Expr] | None:
    """Each axis's stride in elements, if the buffer is contiguous."""
    address: Expr = ZERO
    for subscript, extent in zip(array.index, array.extents, strict=True):
        subscript, extent = canonical(subscript), canonical(extent)
        if isinstance(subscript, Op) and subscript.name == "remainder" and subscript.args[1] == extent:
            subscript = subscript.args[0]  # q * n + f % n is (q - f // n) * n + f
            address = algebra.sub(address, algebra.floordiv(subscript, extent))
        address = algebra.add(algebra.mul(address, extent), subscript)
    slopes = [_slope(algebra.mul(address, 2 if array.part else 1), axis(k)) for k in range(array.ndim)]
    return None if None in slopes else [slope for slope in slopes if slope is not None]


def _factors(*exprs: Expr) -> tuple[int, Counter[Expr]]:
    """A product as a constant and the other factors."""
    scale, found = 1, Counter[Expr]()
    for expr in exprs:
        terms, offset = algebra.linear(expr)
        inner: Sequence[Expr] = ()
        if not terms:
            scale *= offset
        elif isinstance(expr, Op) and expr.name == "multiply":
            inner = expr.args
        elif len(terms) == 1 and not offset and expr not in terms:
            inner = [part for atom, c in terms.items() for part in (atom, algebra.integer(c))]
        elif (common := math.gcd(offset, *terms.values())) > 1:
            inner = [algebra.floordiv(expr, common), algebra.integer(common)]
        else:
            found[expr] += 1
        if inner:
            constant, others = _factors(*inner)
            scale, found = scale * constant, found + others
    return scale, found


def _same_product(left: Sequence[Expr], right: Sequence[Expr]) -> Expr:
    return algebra.eq(*_cancelled(left, right))


def _cancelled(left: Sequence[Expr], right: Sequence[Expr]) -> tuple[Expr, Expr]:
    """The two products, without the factors that both have."""
    (a, mine), (b, theirs) = _factors(*left), _factors(*right)
    common = math.gcd(a, b) or 1
    kept = [a // common, *(mine - theirs).elements()], [b // common, *(theirs - mine).elements()]
    return algebra.product(kept[0]), algebra.product(kept[1])


def _decide(build: Builder, condition: Expr) -> bool:
    if build.holds(condition):
        return True
    if build.holds(algebra.negate(condition)):
        return False
    raise Unsupported(_UNDECIDED)


def _adjacency(shape: Sequence[Expr], steps: Sequence[Expr], axes: Sequence[int]) -> list[Expr]:
    """The conditions under which `axes` walk through memory without a gap."""
    links = [_same_product([steps[j]], [shape[k], steps[k]]) for j, k in pairwise(axes)]
    return links + [algebra.eq(steps[k], 1) for k in axes[-1:]]


def is_dense(array: Array, order: Sequence[int] | None = None) -> bool:
    """Whether its form alone shows that the view has no gaps, in `order` or else in its own."""
    steps = _steps(array, lambda expr: expr)
    axes = [k for k in (memory_order(array) if order is None else order) if array.shape[k] != ONE]
    return steps is not None and set(_adjacency(array.shape, steps, axes)) <= {algebra.TRUE}


def is_contiguous(build: Builder, array: Array) -> bool:
    """Whether NumPy finds the view C-contiguous."""
    if array.reshaped and not array.part:
        return is_contiguous(build, array.reshaped)
    canonical = build.assumptions.canonical
    shape, steps = list(map(canonical, array.shape)), _steps(array, canonical)
    if all(extent == ONE for extent in shape):
        return True
    if not build.assumptions.is_contiguous(array.buffer):
        if array.is_whole:
            return False
        raise Unsupported(_UNDECIDED)
    if steps is None:
        raise Unsupported(_UNDECIDED)
    axes = [k for k in range(array.ndim) if shape[k] != ONE]
    if set(_adjacency(shape, steps, axes)) <= {algebra.TRUE}:
        return True
    if array.fresh:  # Nothing can tell a view of it from a copy.
        return False
    axes = [k for k in axes if _decide(build, algebra.lt(1, shape[k]))]
    return _decide(build, algebra.both(*_adjacency(shape, steps, axes)))


def _can_view(build: Builder, array: Array, new: Sequence[Expr]) -> bool:
    """Whether every two neighbouring axes either adjoin in memory or stay apart in the new shape."""
    canonical = build.assumptions.canonical
    shape, steps = list(map(canonical, arrays.shape_of(build, array))), _steps(array, canonical)
    new = list(map(canonical, new))

    def conditions(axes: Sequence[int]) -> list[Expr]:
        found: list[Expr] = []
        for j, k in pairwise(axes):
            cuts = range(1, len(new))
            apart = algebra.either(
                *(_same_product(shape[: j + 1], new[:cut]) for cut in cuts),
                *(_same_product(shape[k:], new[cut:]) for cut in cuts),
            )
            if apart == algebra.TRUE:
                continue
            if steps is None or not build.assumptions.is_contiguous(array.buffer):
                found.append(algebra.FALSE)
                if not array.fresh:
                    raise Unsupported(_UNDECIDED)
            else:
                found.append(algebra.either(apart, _same_product([steps[j]], [shape[k], steps[k]])))
        return found

    axes = [k for k in range(array.ndim) if shape[k] != ONE]
    if set(conditions(axes)) <= {algebra.TRUE}:
        return True
    if array.fresh:
        return False
    axes = [k for k in axes if _decide(build, algebra.lt(1, shape[k]))]
    return _decide(build, algebra.both(*conditions(axes)))


def kept_or_copied(build: Builder, source: Array, suits: Callable[[Array], bool]) -> Array:
    """The array if it `suits`, else a copy in C order. A copy also serves if only the run would tell."""
    try:
        return source if suits(source) else arrays.copy(build, source, range(source.ndim))
    except Unsupported:
        copy = arrays.copy(build, source, range(source.ndim))
        build.undecided.add(copy.buffer)
        return copy


def reshape(build: Builder, source: Array, shape: Sequence[Expr], always_view: bool) -> Array:
    """With `always_view`, even where no strides could describe it: for code that only looks at it."""
    extents, old = list(shape), arrays.shape_of(build, source)
    _infer_extent(build, extents, old)
    canonical = build.assumptions.canonical
    sizes = _cancelled([*map(canonical, extents)], [*map(canonical, old)])
    if not build.assumptions.unify(*sizes) and not _is_evident(build, algebra.eq(*sizes)):
        arrays.match_extents(build, algebra.product(extents), algebra.product(old), _MISFIT)
    if [canonical(e) for e in old if e != ONE] == [canonical(e) for e in extents if e != ONE]:
        moving = iter(k for k, extent in enumerate(extents) if extent != ONE)
        return source.view(tuple(extents), tuple(ZERO if e == ONE else axis(next(moving)) for e in old))
    if source.reshaped:  # Starting over spares dividing what was just multiplied.
        source = replace(source.reshaped, fresh=source.fresh, read_only=source.read_only)
        old = arrays.shape_of(build, source)
    if not always_view:
        source = kept_or_copied(build, source, lambda array: _can_view(build, array, extents))
    return replace(source.view(tuple(extents), _regroup(build, old, tuple(extents))), reshaped=source)


def _infer_extent(build: Builder, extents: list[Expr], old: tuple[Expr, ...]) -> None:
    canonical = build.assumptions.canonical
    for k, extent in enumerate(extents):
        if extent == algebra.integer(-1):
            rest = algebra.product(others := extents[:k] + extents[k + 1 :])
            build.require(algebra.lt(0, rest), "ValueError", _MISFIT)
            above, below = _cancelled([*map(canonical, old)], [*map(canonical, others)])
            run = None if below == ONE else _spanned(build, old, extents[:k], extents[k + 1 :])
            extents[k] = build.let(run or algebra.floordiv(above, below), "n")
        elif not build.holds(algebra.le(0, extent)):
            others = extents[:k] + extents[k + 1 :]
            is_alone = algebra.both(*(algebra.lt(0, other) for other in others))
            build.require(algebra.either(algebra.le(0, extent), is_alone), "ValueError", _MISFIT)
            inferred = algebra.floordiv(algebra.product(old), algebra.greatest(algebra.product(others), 1))
            extents[k] = length = build.counter("n")
            build.assign(length, algebra.select(algebra.lt(extent, 0), inferred, extent))


def _spanned(build: Builder, old: tuple[Expr, ...], before: list[Expr], after: list[Expr]) -> Expr | None:
    """The product of the old extents between those that make up the new ones `before` and `after`."""
    canonical = build.assumptions.canonical

    def fits(some: Sequence[Expr], new: Sequence[Expr]) -> bool:
        return _is_evident(build, _same_product([*map(canonical, some)], [*map(canonical, new)]))

    first = next((k for k in range(len(old)) if fits(old[:k], before)), len(old))
    end = next((k for k in range(len(old), first, -1) if fits(old[k:], after)), None)
    return None if end is None else algebra.product(old[first:end])


def _regroup(build: Builder, old: tuple[Expr, ...], new: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """The old subscripts of each new element. Groups of axes that hold equally many are kept apart."""
    old, new = (tuple(map(build.assumptions.canonical, shape)) for shape in (old, new))
    back = 0
    while back < min(len(old), len(new)) - 1 and old[-1 - back] == new[-1 - back]:
        back += 1
    ends, (i, j), subscripts = (len(old) - back, len(new) - back), (0, 0), list[Expr]()
    while i < ends[0]:
        cuts = product(range(i + 1, ends[0]), range(j + 1, ends[1]))
        a, b = next(((a, b) for a, b in cuts if _is_evident(build, _same_product(old[i:a], new[j:b]))), ends)
        flat: Expr = ZERO
        for k in range(j, b):
            flat = algebra.add(algebra.mul(flat, new[k]), axis(k))
        for k in reversed(range(i, a)):
            subscripts.insert(i, flat if k == i else algebra.mod(flat, old[k]))
            flat = algebra.floordiv(flat, old[k])
        i, j = a, b
    return (*subscripts, *map(axis, range(ends[1], len(new))))


def _is_evident(build: Builder, condition: Expr) -> bool:
    return condition == algebra.TRUE or bool(build.assumptions.on_entry(condition) and build.holds(condition))
