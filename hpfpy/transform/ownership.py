"""Scatters on threads, by the owner-computes rule.

Where two positions store into one element the later must win, so positions cannot simply be shared out.
Instead each thread goes through all of them in order, a strip at a time. It lists those that store into its
own rows, with no branch, and then runs them.
"""

from dataclasses import replace

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import accesses, allocated
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Block,
    Buffer,
    Check,
    Const,
    Dim,
    Expr,
    For,
    If,
    Jump,
    Launch,
    Load,
    Op,
    Stmt,
    Store,
    Sum,
    Var,
)
from hpfpy.ir.types import BOOL, INT
from hpfpy.ir.walk import effects, enclose, map_blocks, names, perfect_nest, statements, substitute
from hpfpy.transform.blocking import Bounds, box_bounds, clip_to_box, strips

STRIP = 1024


def by_owner(launch: Launch, aliases: Aliases) -> Launch | None:
    """The launch with one more dim: the rows that it may store into. None if it does more than store."""
    done = effects(*launch.body)
    stored = frozenset(name for name in done.writes if isinstance(name, Buffer))
    read = {access.buffer for access in accesses(launch.body) if not access.writes}
    if launch.results or allocated(*launch.body) or not aliases.close(stored).isdisjoint(read):
        return None
    if launch.body[1:] or not all(buffer.ndim for buffer in stored):
        return None
    own, body = box_bounds(len(launch.dims)), clip_to_box(launch)
    loops, _ = perfect_nest(body[0])
    for depth, loop in enumerate(loops):
        if rows := _rows(loop):
            dims = (*(replace(dim, shifts=()) for dim in launch.dims), Dim((), *own, frozenset()))
            return replace(launch, body=enclose(loops[:depth], _listed(loop, rows, own)), dims=dims)
    return None


def _rows(loop: For) -> list[tuple[Expr, Expr]]:
    """For each store, whether it is made and in which row, if an iteration can tell that at its start."""
    values: dict[Var, Expr] = {}
    found = []
    for s in loop.body:
        for access in (access for access in accesses((s,)) if access.writes):
            entered = (algebra.lt(inner.start, inner.stop) for inner in access.loops)
            made = algebra.both(*access.conditions, *entered)
            if access.conditions and access.loops:  # Each may guard the other.
                return []
            found.append((substitute(made, values), substitute(access.element.indices[0], values)))
        new = {s.target: substitute(s.value, values)} if isinstance(s, Assign) and not s.op else {}
        values = {v: value for v, value in values.items() if v not in effects(s).writes} | new
    inside = list(statements(loop.body))
    # An iteration that stores nothing is run by nobody, so it must have nothing that could raise.
    may_raise = any(isinstance(s, Assign | Check) for s in inside) and all(
        m != algebra.TRUE for m, _ in found
    )
    is_known = names(*(e for pair in found for e in pair)).isdisjoint(effects(*loop.body).writes)
    is_plain = not any(isinstance(s, Jump) for s in inside) and not scalars.exposed(
        loop.body
    ) & scalars.assigned(loop)
    return list(dict.fromkeys(found)) if is_known and is_plain and not may_raise else []


def _wrapping(value: Expr) -> Expr:
    """In 64 bits with no check for overflow, as a subscript is computed."""
    wide = INT.strong
    match value:
        case Sum(terms, constant):
            total: Expr = Const(constant, wide)
            for atom, weight in terms:
                total = Op("add", (total, Op("multiply", (Const(weight, wide), _wrapping(atom)), wide)), wide)
            return total
        case Op("multiply", factors) if value.type == INT:
            return Op("multiply", tuple(map(_wrapping, factors)), wide)
    return algebra.cast(value, wide)


def _unchecked(row: Expr) -> Expr:
    """A subscript that is out of range falls to the first thread, since its check turns it into row 0."""
    if not isinstance(row, Op) or row.name != "index":
        return _wrapping(row)
    at, extent = map(_wrapping, row.args)

    def if_negative(test: Expr, value: Expr) -> Op:
        return Op("bitwise_and", (Op("right_shift", (test, Const(63, at.type)), at.type), value), at.type)

    wrapped = Op("add", (at, if_negative(at, extent)), at.type)
    below = if_negative(Op("subtract", (wrapped, extent), at.type), wrapped)
    return if_negative(Op("invert", (wrapped,), at.type), below)


def _is_own(row: Expr, own: Bounds) -> Expr:
    at, (first, stop) = _unchecked(row), (algebra.cast(bound, INT.strong) for bound in own)
    tests = Op("less_equal", (first, at), BOOL.strong), Op("less", (at, stop), BOOL.strong)
    return Op("bitwise_and", tests, BOOL.strong)


def _listed(loop: For, rows: list[tuple[Expr, Expr]], own: Bounds) -> Block:
    name, span = f"{loop.index.name}.own", loop.span
    outer, (low, high) = strips(name, (loop.start, loop.stop), STRIP, loop)
    count, turn = (Var(f"{name}.{part}", INT, small=True) for part in ("count", "turn"))
    places, targets = (Buffer(f"{name}.{part}", INT.strong, 1) for part in ("places", "rows"))
    wanted = algebra.either(*(algebra.both(made, _is_own(row, own)) for made, row in rows))
    listing: list[Stmt] = [Store(Load(places, (count,)), algebra.cast(loop.index, INT.strong), span)]
    (made, row), *others = rows

    def own_stores(block: Block) -> Block:
        return tuple(map(own_store, block))

    def own_store(s: Stmt) -> Stmt:
        if not isinstance(s, Store):
            return map_blocks(s, own_stores)
        if others:
            return If(_is_own(s.target.indices[0], own), (s,), (), s.span)
        if listing[1:] and isinstance(row, Op):
            at = replace(row, args=(algebra.cast(Load(targets, (turn,)), INT), row.args[1]))
            return replace(s, target=Load(s.target.buffer, (at, *s.target.indices[1:])))
        return s

    # A row that is read from a list can be prefetched.
    if not others and made == algebra.TRUE and isinstance(row, Op) and row.name == "index":
        listing.append(Store(Load(targets, (count,)), _wrapping(row.args[0]), span))
    running: Block = (
        Assign(loop.index, algebra.cast(Load(places, (turn,)), INT), span),
        *own_stores(loop.body),
    )
    listing.append(Assign(count, algebra.add(count, algebra.cast(wanted, INT)), span))
    body: Block = (
        *(Alloc(array, (algebra.integer(STRIP),), span) for array in (places, targets)),
        Assign(count, algebra.ZERO, span),
        For(loop.index, low, high, tuple(listing), span, rare=True),
        For(turn, algebra.ZERO, count, running, span),
    )
    return (replace(outer, body=(*outer.body, *body)),)
