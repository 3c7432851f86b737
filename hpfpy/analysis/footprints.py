"""What each position of a region touches, in the terms from which the runtime derives communication."""

from dataclasses import dataclass, replace

from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.bounds import is_size
from hpfpy.analysis.dependence import Access, Dependences, accesses, allocated
from hpfpy.analysis.formulas import is_irregular, is_nonlinear, reach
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
from hpfpy.ir.polyhedra import satisfiable
from hpfpy.ir.types import INT
from hpfpy.ir.walk import (
    blocks,
    evaluated,
    loads,
    names,
    operands,
    rewrite,
    statements,
    subexpressions,
    substitute,
    trips,
)

ANY = Python("rt.ANY")
_RANGE, _STRIDED = "range(__0, __1)", "range(__0, __1, __2)"
_SPAN, _WRAPPED = "rt.span(__0, __1)", "rt.span(__0, __1, __2)"
# Trip counts taken for loops whose bounds depend on data.
GUESSED_TRIPS, GUESSED_WHILE_TRIPS = 8, 30


def position(dim: int) -> Var:
    return Var(f"@p{dim}", INT, small=True)


@dataclass(frozen=True)
class Reference:
    """`mode` is Read, Write, MayWrite, Accumulate or engine.Scatter. Subscripts use `position(dim)`.

    Those on the `irregular` axes only bound what `access` touches; `inspection` tells it exactly.
    """

    mode: str
    buffer: Buffer
    subscripts: tuple[Expr, ...]
    op: str | None = None
    overwrites: bool = False
    irregular: tuple[int, ...] = ()
    access: Access | None = None


def references(launch: Launch, aliases: Aliases) -> list[Reference]:
    test, local = Dependences(aliases, *launch.body), allocated(*launch.body)
    accumulated = frozenset().union(*(dim.accumulated for dim in launch.dims))
    found: list[Reference] = []
    every = list(accesses(launch.body))
    for place, access in enumerate(every):
        if access.buffer in local:
            continue
        subscripts, exact = _footprint(access, launch.dims, test)
        read = Reference("Read", access.buffer, subscripts)
        competes = access.writes and not access.op and access.buffer in accumulated
        if irregular := tuple(
            axis
            for axis, index in enumerate(access.element.indices if launch.dims else ())
            if is_irregular(index, access, test) and (competes or not _is_followed(subscripts[axis]))
        ):
            vague = tuple(ANY if axis in irregular else e for axis, e in enumerate(subscripts))
            read, exact = replace(read, subscripts=vague, irregular=irregular, access=access), False
        if access.op and access.buffer in accumulated:
            found.append(replace(read, mode="Accumulate", op=REDUCTIONS[access.op]))
            continue
        if not access.writes or (access.op and not isinstance(launch.body[0], Product)):
            found.append(replace(read, access=read.access and replace(access, writes=False, op=None)))
        if access.writes:
            whole = isinstance(launch.body[0], Product) or (exact and access.certain)
            first = whole and overwrites(place, every, test)
            stored = replace(read, access=read.access and replace(access, op=None), overwrites=first)
            found.append(
                replace(stored, mode="engine.Scatter" if competes else "Write" if whole else "MayWrite")
            )
    return list(dict.fromkeys(found))


def ends_of(subscript: Expr) -> tuple[Expr, Expr] | None:
    """The first and the last element that a reference's subscript may name, unless it could be any."""
    if not isinstance(subscript, Python):
        return subscript, subscript
    if subscript.text in (_RANGE, _STRIDED):
        return subscript.args[0], algebra.sub(subscript.args[1], 1)
    return (subscript.args[0], subscript.args[1]) if subscript.text == _SPAN else None


def _is_followed(subscript: Expr) -> bool:
    """Whether it moves with the position, in a way that the runtime's own arithmetic can express."""
    parts = subscript.args if isinstance(subscript, Python) else (subscript,)
    products = (e for e in subexpressions(*parts) if isinstance(e, Op) and e.name == "multiply")
    positions = {name for name in names(*parts) if _has_position(name)}
    linear = len(positions) == 1 or (bool(positions) and not any(map(_is_divided, parts)))
    return linear and not any(all(map(_has_position, e.args)) for e in products)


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
    if ends := reach(subscript, inner, test.variant):
        ends = _unclamped(ends[0], "greatest"), _unclamped(ends[1], "least")
        if not _has_position(*ends):
            terms, _ = algebra.linear(subscript)
            step = abs(terms.get(moving[0].index, 0)) if len(moving) == 1 else 0
            tight = bool(step) and not names(moving[0].start, moving[0].stop) & test.variant
            tight &= sum(bool(names(atom) & test.variant) for atom in terms) == 1
            stride = (algebra.integer(step),) if tight and step > 1 else ()
            return Python(_STRIDED if stride else _RANGE, (ends[0], algebra.add(ends[1], 1), *stride)), tight
        if all(_runtime_can_follow(end) and not _is_divided(end) for end in ends):
            return Python(_SPAN, ends), False
    if isinstance(subscript, Op) and subscript.name == "remainder" and not is_nonlinear(index):
        inside, _ = _subscript(subscript.args[0], {}, inner, access, test)
        modulus = subscript.args[1]
        if (
            isinstance(inside, Python)
            and inside.text == _SPAN
            and is_size(modulus)
            and not (names(modulus) & test.variant or _has_position(modulus))
        ):
            return Python(_WRAPPED, (*operands(inside), modulus)), False
    return _band(index, placed, access, test) or ANY, False


def _unclamped(end: Expr, clamp: str) -> Expr:
    """Widen an end such as `min(w * i + w, n)` to the part that moves with the position."""
    terms, constant = algebra.linear(end)
    parts: list[tuple[Expr | int, int]] = [(constant, 1)]
    for atom, weight in terms.items():
        clamped = isinstance(atom, Op) and atom.name == clamp and weight > 0
        moving = [arg for arg in operands(atom) if clamped and _has_position(arg)]
        parts.append((_unclamped(moving[0], clamp) if moving else atom, weight))
    return algebra.weighted(parts)


def _band(index: Expr, placed: dict[Var, Expr], access: Access, test: Dependences) -> Expr | None:
    """A clamped subscript, such as `min(i + 1, n - 1)`, stays within a few elements of its loop's index."""
    for variable in placed.keys() & names(index):
        for width in (1, 2, 4, 16) if not loads(index) else ():
            gap = algebra.sub(index, variable)
            if not satisfiable(
                [*test.domain(access), algebra.either(algebra.lt(gap, -width), algebra.lt(width, gap))]
            ):
                return Python(_SPAN, tuple(algebra.add(placed[variable], d) for d in (-width, width)))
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
            positive = algebra.constant(e.args[1]) or getattr(e.args[1], "name", "") == "greatest"
            if _has_position(e.args[1]) or not positive:
                return False
    return True


def _undivided(expr: Expr) -> Expr | None:
    """A count such as `n // 2**k` is at most its dividend."""
    return expr.args[0] if isinstance(expr, Op) and expr.name == "floor_divide" else None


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
        # A loop that lies apart from those of a dim runs once for all the positions along it.
        walked = (
            {loop.index for loop in (*loops, *statements((s,))) if isinstance(loop, For)} if dims else set()
        )
        within = tuple(dim for dim in dims if not walked.isdisjoint(dict(dim.shifts)))
        sharing = algebra.product(
            algebra.greatest(algebra.sub(d.stop, d.start), 1) for d in dims if d not in within
        )
        for inner in blocks(s):
            each = work(inner, within, variant, (*loops, s) if isinstance(s, For) else loops)
            count: Expr | int = GUESSED_WHILE_TRIPS if isinstance(s, While) else 1
            if isinstance(s, For) and s.index not in split:
                ends = reach(trips(s), loops, variant) or reach(rewrite(trips(s), _undivided), loops, variant)
                count = algebra.size(ends[1]) if ends and _runtime_can_follow(ends[1]) else GUESSED_TRIPS
            total.append(algebra.floordiv(algebra.mul(each, count), sharing))
    return algebra.add(*total)
