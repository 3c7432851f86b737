"""What each position of a region touches, in the terms from which the runtime derives communication."""

from dataclasses import dataclass

from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.bounds import extremes, is_size
from hpfpy.analysis.dependence import Access, Dependences, accesses, allocated
from hpfpy.analysis.overwrites import overwrites
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Assign,
    Block,
    Buffer,
    Dim,
    Expr,
    For,
    Launch,
    Op,
    Product,
    Python,
    Store,
    Var,
    While,
)
from hpfpy.ir.operations import REDUCTIONS, cost
from hpfpy.ir.sets import satisfiable
from hpfpy.ir.types import INT
from hpfpy.ir.walk import blocks, evaluated, loads, names, rewrite, subexpressions, substitute, trips

ANY = Python("rt.ANY")
# Trip counts taken for loops whose bounds depend on data.
GUESSED_TRIPS, GUESSED_WHILE_TRIPS = 8, 30


def position(dim: int) -> Var:
    return Var(f"@p{dim}", INT, small=True)


@dataclass(frozen=True)
class Reference:
    """`mode` is Read, Write, MayWrite or Accumulate. Subscripts are in terms of `position(dim)`."""

    mode: str
    buffer: Buffer
    subscripts: tuple[Expr, ...]
    op: str | None = None
    overwrites: bool = False


def references(launch: Launch, aliases: Aliases) -> list[Reference]:
    test, local = Dependences(aliases, *launch.body), allocated(*launch.body)
    accumulated = frozenset().union(*(dim.accumulated for dim in launch.dims))
    found: list[Reference] = []
    every = list(accesses(launch.body))
    for place, access in enumerate(every):
        if access.buffer in local:
            continue
        subscripts, exact = _footprint(access, launch.dims, test)
        if access.op and access.buffer in accumulated:
            found.append(Reference("Accumulate", access.buffer, subscripts, REDUCTIONS[access.op]))
            continue
        if not access.writes or (access.op and not isinstance(launch.body[0], Product)):
            found.append(Reference("Read", access.buffer, subscripts))
        if access.writes:
            whole = isinstance(launch.body[0], Product) or (exact and access.certain)
            first = whole and overwrites(place, every, test)
            found.append(
                Reference("Write" if whole else "MayWrite", access.buffer, subscripts, overwrites=first)
            )
    return list(dict.fromkeys(found))


def _footprint(access: Access, dims: tuple[Dim, ...], test: Dependences) -> tuple[tuple[Expr, ...], bool]:
    """The subscripts, and whether the positions of the space touch exactly what they name."""
    placed: dict[Var, Expr] = {}
    exact = True
    for number, dim in enumerate(dims):
        if loop := access.loop_of(shifts := dict(dim.shifts)):
            shift = shifts[loop.index]
            placed[loop.index] = algebra.sub(position(number), shift)
            exact &= (algebra.add(loop.start, shift), algebra.add(loop.stop, shift)) == (dim.start, dim.stop)
    inner = [
        For(loop.index, substitute(loop.start, placed), substitute(loop.stop, placed), (), loop.span)
        for loop in access.loops
        if loop.index not in placed
    ]
    described = [_subscript(index, placed, inner, access, test) for index in access.element.indices]
    walked = [
        name
        for index in access.element.indices
        for name in names(index) & {loop.index for loop in access.loops}
    ]
    unwalked = (loop for loop in inner if loop.index not in walked)
    exact &= len(walked) == len(set(walked)) and all(
        (algebra.constant(trips(loop)) or 0) > 0 for loop in unwalked
    )
    return tuple(subscript for subscript, _ in described), exact and all(tight for _, tight in described)


def _subscript(
    index: Expr, placed: dict[Var, Expr], inner: list[For], access: Access, test: Dependences
) -> tuple[Expr, bool]:
    subscript = rewrite(substitute(index, placed), _as_remainder)
    moving = [loop for loop in inner if loop.index in names(subscript)]
    if not names(subscript) & test.variant and is_size(subscript) and _runtime_can_follow(subscript):
        return subscript, all(
            isinstance(atom, Var) or not _has_position(atom) for atom in algebra.linear(subscript)[0]
        )
    if ends := extremes(subscript, inner, test.variant):
        if not _has_position(*ends):
            terms, _ = algebra.linear(subscript)
            step = abs(terms.get(moving[0].index, 0)) if len(moving) == 1 else 0
            tight = bool(step) and not names(moving[0].start, moving[0].stop) & test.variant
            tight &= sum(bool(names(atom) & test.variant) for atom in terms) == 1
            stride = (algebra.integer(step),) if tight and step > 1 else ()
            return Python(
                f"range(__0, __1{', __2' * len(stride)})", (ends[0], algebra.add(ends[1], 1), *stride)
            ), tight
        if all(_runtime_can_follow(end) and not _is_divided(end) for end in ends):
            return Python("rt.span(__0, __1)", ends), False
    return _band(index, placed, access, test) or ANY, False


def _band(index: Expr, placed: dict[Var, Expr], access: Access, test: Dependences) -> Expr | None:
    """A clamped subscript, such as `min(i + 1, n - 1)`, stays within a few elements of its loop's index."""
    for variable in placed.keys() & names(index):
        for reach in (1, 2, 4, 16) if not loads(index) else ():
            gap = algebra.sub(index, variable)
            if not satisfiable(
                [*test.domain(access), algebra.either(algebra.lt(gap, -reach), algebra.lt(reach, gap))]
            ):
                return Python(
                    "rt.span(__0, __1)", tuple(algebra.add(placed[variable], d) for d in (-reach, reach))
                )
    return None


def _as_remainder(expr: Expr) -> Expr | None:
    """Where a checked subscript does not fail, it wraps."""
    if isinstance(expr, Op) and expr.name in ("index", "remainder", "floor_divide") and expr.type == INT:
        if algebra.constant(expr.args[1]) is None and (
            expr.name == "index" or algebra.is_nonnegative(expr.args[1])
        ):
            name = "remainder" if expr.name == "index" else expr.name
            return Op(name, (expr.args[0], algebra.greatest(expr.args[1], 1)), INT)
        return algebra.mod(*expr.args) if expr.name == "index" else None
    return None


def _has_position(*exprs: Expr) -> bool:
    return any(name.name.startswith("@p") for name in names(*exprs))


def _is_divided(expr: Expr) -> bool:
    return any(isinstance(e, Op) and e.name != "multiply" and _has_position(e) for e in subexpressions(expr))


def _runtime_can_follow(expr: Expr) -> bool:
    """The runtime's indices know arithmetic, and no division by what might be zero is attempted."""
    for e in subexpressions(expr):
        if isinstance(e, Op) and _has_position(e) and e.name not in ("multiply", "floor_divide", "remainder"):
            return False
        if isinstance(e, Op) and e.name in ("floor_divide", "remainder"):
            if _has_position(e.args[1]) or not (
                algebra.constant(e.args[1]) or getattr(e.args[1], "name", "") == "greatest"
            ):
                return False
    return True


def work(
    block: Block, dims: tuple[Dim, ...], variant: frozenset[Var | Buffer], loops: tuple[For, ...] = ()
) -> Expr:
    """Roughly how many operations one position takes."""
    split = {index for dim in dims for index, _ in dim.shifts}
    total: list[Expr | int] = []
    for s in block:
        total.append(
            cost(*evaluated(s)) + isinstance(s, Store) + (isinstance(s, Assign | Store) and bool(s.op))
        )
        for inner in blocks(s):
            each = work(inner, dims, variant, (*loops, s) if isinstance(s, For) else loops)
            count: Expr | int = GUESSED_WHILE_TRIPS if isinstance(s, While) else 1
            if isinstance(s, For) and s.index not in split:
                ends = extremes(trips(s), loops, variant)
                count = algebra.size(ends[1]) if ends and _runtime_can_follow(ends[1]) else GUESSED_TRIPS
            total.append(algebra.mul(each, count))
    return algebra.add(*total)
