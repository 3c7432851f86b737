"""Loop interchange, for unit stride in the loop that is vectorized."""

from dataclasses import replace
from statistics import fmean

import numpy as np

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import Dependences, accesses, allocated
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Block, Buffer, Check, Expr, For, If, Op, Stmt, Store, While
from hpfpy.ir.operations import cost
from hpfpy.ir.speculation import is_call
from hpfpy.ir.walk import (
    effects,
    enclose,
    expressions,
    map_blocks,
    may_fail,
    names,
    perfect_nest,
    statements,
    subexpressions,
    trips,
)

# A loop of at most this many iterations is unrolled, so the next one out is vectorized.
MAX_SHORT, MAX_COMPONENTS, MAX_UNROLLED_COST = 27, 9, 2500
# The penalty of one reference that is not of unit stride.
STRIDED = 4
# `exp` and `log` are inline, so copies may serve an outer vector loop. So many fill a vector themselves.
MIN_SERIES_LANES = 8


def is_short(loop: For) -> bool:
    return has_few_trips(loop) and not loop.rolled


def has_few_trips(loop: For) -> bool:
    count = algebra.constant(trips(loop))
    return count is not None and count <= MAX_SHORT


def roll_batches(body: Block) -> Block:
    """Keep loops over more than a few components as loops, unless a constant table has just as many.

    Such an axis is a batch or a small grid, rather than a lattice's velocities or a stencil's terms.
    """
    tables = [name.values for name in effects(*body).reads if isinstance(name, Buffer) and name.values]
    extents = {extent for values in tables for extent in np.shape(values)}

    def visit(s: Stmt) -> Stmt:
        s = map_blocks(s, lambda inner: tuple(map(visit, inner)))
        count = algebra.constant(trips(s)) or 0 if isinstance(s, For) and s.independent else 0
        is_batch = MAX_COMPONENTS < count <= MAX_SHORT and count not in extents
        return replace(s, rolled=True) if is_batch and isinstance(s, For) else s

    return tuple(map(visit, body))


def roll_dear(block: Block) -> Block:
    """Keep a short loop as one if its copies would be so dear that the C compiler takes minutes over them, or
    if it calls a function for each element, which it can do in vectors."""

    def visit(s: Stmt) -> Stmt:
        s = map_blocks(s, roll_dear)
        if isinstance(s, For) and is_short(s) and (count := algebra.constant(trips(s)) or 0) > 3:
            values, is_inner = expressions(s.body), not any(isinstance(x, For) for x in statements(s.body))
            moving = (e for e in subexpressions(*values) if s.index in names(e))
            calls = any(is_call(e) or (count >= MIN_SERIES_LANES and _is_series(e)) for e in moving)
            is_vector = calls and is_inner and s.independent and stride_penalty(s, s.body) < STRIDED
            return replace(s, rolled=is_vector or count * cost(*values) > MAX_UNROLLED_COST)
        return s

    return tuple(map(visit, block))


def _is_series(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.name in ("exp", "log") and expr.type.kind == "f"


def is_innermost(loop: For) -> bool:
    """Short loops are unrolled, and do not count."""
    inner = (s for s in statements(loop.body) if isinstance(s, For | While))
    return not is_short(loop) and all(isinstance(s, For) and is_short(s) for s in inner)


def perfected(statement: Stmt, live: scalars.Vars, aliases: Aliases) -> Stmt:
    """The nest with the scalars that precede each inner loop moved into it, where they are the same anyway.

    `live` are the variables that are read after the nest.
    """
    if not isinstance(statement, For) or not statement.body:
        return statement
    *leading, inner = statement.body
    if not isinstance(inner, For) or not all(isinstance(s, Assign) and not s.op for s in leading):
        return statement
    own, values = scalars.assigned(*leading), expressions(leading)
    needed = live | scalars.exposed(statement.body) | names(inner.start, inner.stop)
    stays = not aliases.close(effects(inner).writes) & (own | names(*values))
    if own & needed or may_fail(*values) or not stays:
        return statement
    return replace(statement, body=(perfected(replace(inner, body=(*leading, *inner.body)), live, aliases),))


def interchange(body: Block, aliases: Aliases) -> Block:
    live = scalars.live_after(body)

    def visit(block: Block) -> Block:
        return tuple(
            result for s in block for result in _reordered(s, live[id(s)], aliases) or (map_blocks(s, visit),)
        )

    return visit(body)


def _reordered(original: Stmt, live: scalars.Vars, aliases: Aliases) -> Block | None:
    statement = perfected(original, live, aliases)
    loops, body = perfect_nest(statement)
    plain = all(isinstance(s, Store | Assign | If | Check) for s in statements(body))
    indices = {loop.index for loop in loops}
    rectangular = not any(names(loop.start, loop.stop) & indices for loop in loops)
    if len(loops) < 2 or not plain or not rectangular:
        return None
    long = [loop for loop in loops if not is_short(loop)]
    inner = min(reversed(long), key=lambda loop: stride_penalty(loop, body), default=None)
    outer = [loop for loop in long if loop is not inner]
    totals = _totals(loops, inner, body) if inner else []
    unrolled = [loop for loop in loops if is_short(loop) and loop not in totals]
    for order in (_in_memory_order(outer, body), outer):
        order = [*order, *totals, *filter(None, [inner]), *unrolled]
        if order == loops:
            return None
        if _permutable(statement, loops, order, aliases):
            return enclose(order, body)
    return None


def _totals(loops: list[For], inner: For, body: Block) -> list[For]:
    """The short loops around `inner` that pick one of its sums. Inside it, they would make running sums."""
    sums = (s.target for s in statements(body) if isinstance(s, Store) and s.op == "add")
    targets = [names(*s.indices) for s in sums if s.type.kind in "fc"]
    picking = {name for target in targets if inner.index not in target for name in target}
    return [loop for loop in loops[: loops.index(inner)] if is_short(loop) and loop.index in picking]


def _in_memory_order(loops: list[For], body: Block) -> list[For]:
    """A reduction should go through its largest operands once, and be split along their first axis."""
    found = list(accesses(body))
    rank = max((access.buffer.ndim for access in found), default=0)
    if any(access.writes and access.buffer.ndim == rank for access in found):
        return loops
    largest = [access.element.indices for access in found if access.buffer.ndim == rank]

    def depth(loop: For) -> float:
        axes = [k for indices in largest for k, index in enumerate(indices) if loop.index in names(index)]
        return fmean(axes) if axes else rank

    return sorted(loops, key=depth)


def stride_penalty(loop: For, body: Block) -> int:
    """How badly the references would stride if the loop were innermost."""
    penalty = 0
    for access in accesses(body):
        moving = [k for k, index in enumerate(access.element.indices) if loop.index in names(index)]
        short = {inner.index for inner in access.loops if is_short(inner)}
        behind = access.element.indices[moving[0] + 1 :] if moving else ()
        if behind and not all(names(index) and names(index) <= short for index in behind):
            penalty += STRIDED + 2 * access.writes
        elif access.writes and not moving:
            penalty += 1  # A reduction: vectors must be folded at the end.
    return penalty


def _permutable(nest: Stmt, loops: list[For], order: list[For], aliases: Aliases) -> bool:
    """Loops along which no dependence has a distance may go anywhere; the others must keep their order."""
    body = loops[-1].body
    if scalars.assigned(nest) - scalars.reductions(nest).keys() & (
        scalars.exposed(body) | _conditional(body)
    ):
        return False
    test, local = Dependences(aliases, nest), allocated(nest)
    found = [access for access in accesses((nest,)) if access.buffer not in local]
    pairs = list(test.pairs(found, found))
    bound = {
        loop.index for loop in loops if any(test.crosses(a, b, loop.index, loop.index) for a, b in pairs)
    }
    return [loop.index for loop in loops if loop.index in bound] == [
        loop.index for loop in order if loop.index in bound
    ]


def _conditional(body: Block) -> scalars.Vars:
    """Variables whose last value would depend on the order."""
    return scalars.assigned(*(s for s in body if isinstance(s, If)))
