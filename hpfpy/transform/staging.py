"""Partial vectorization: what does not depend on a loop's recurrences and scatters runs ahead of them.

The loop goes strip by strip. An early stage, in vector lanes, leaves its values in small arrays for the late
one. If all of the late stage is under one condition, it visits only the iterations where that holds, which
spares a branch that the processor could not predict.
"""

from dataclasses import replace

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import Dependences, accesses, allocated
from hpfpy.ir import algebra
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
from hpfpy.ir.operations import LAZY, cost
from hpfpy.ir.types import BOOL, INT, Type
from hpfpy.ir.walk import (
    Name,
    effects,
    evaluated,
    expressions,
    loads,
    names,
    operands,
    replacing,
    rewrite_block,
    rewrite_statement,
    statements,
)
from hpfpy.transform.blocking import strips

STRIP = 256
"""A place in a strip fits in a byte."""

# The operations that repay a stage of their own, and a value's trip through memory.
MIN_STAGE_COST, MIN_VALUE_COST = 16, 4


def stage(loop: For, aliases: Aliases) -> Block:
    """An innermost loop in two stages, if it cannot be vectorized whole and that pays."""
    carried = scalars.assigned(loop) & scalars.exposed(loop.body) - scalars.reductions(loop).keys()
    stops = any(isinstance(s, Check) and not s.soft for s in statements(loop.body))
    promising = cost(*expressions(loop.body)) >= MIN_STAGE_COST or any(isinstance(s, If) for s in loop.body)
    if (loop.independent and not carried) or stops or allocated(loop) or not promising:
        return (loop,)
    early, late = _partition(loop.body, carried | _conflicting(loop, aliases), aliases)
    pending = aliases.close(effects(*late).writes)
    match late:
        case [If(test, body, ())] if not names(test) & pending and _tests_data(test, early):
            return _staged(loop, early, body, test)
    for k, s in enumerate(late):
        values: dict[Expr, Expr] = {}
        for value in dict.fromkeys(part for e in evaluated(s) for part in _ready(e, pending)):
            values[value] = variable = Var(f"{loop.index.name}.ahead{len(early)}", value.type)
            early.append(Assign(variable, value, s.span))
        late[k] = _with_values(s, values)
    pays = late and cost(*expressions(early)) >= MIN_STAGE_COST
    return _staged(loop, early, tuple(late), None) if pays else (loop,)


def _conflicting(loop: For, aliases: Aliases) -> set[Name]:
    """The arrays in which iterations meet."""
    test, found = Dependences(aliases, loop), [] if loop.independent else list(accesses((loop,)))
    return {a.buffer for a, b in test.pairs(found, found) if test.crosses(a, b, loop.index, loop.index)}


def _partition(body: Block, serial: frozenset[Name], aliases: Aliases) -> tuple[list[Stmt], list[Stmt]]:
    """The statements that may run ahead of those that touch the `serial` names, and the rest."""
    late: list[int] = []
    while True:
        pending = aliases.close(serial | effects(*(body[k] for k in late)).writes)
        found: list[int] = []
        for k, s in enumerate(body):
            awaited = aliases.close(effects(*(body[n] for n in found)).reads)
            if effects(s).touched & pending or effects(s).writes & awaited:
                found.append(k)
        if found == late:
            return [s for k, s in enumerate(body) if k not in late], [body[k] for k in late]
        late = found


def _tests_data(test: Expr, early: list[Stmt]) -> bool:
    return bool(loads(test) or names(test) & scalars.assigned(*early))


def _ready(expr: Expr, pending: frozenset[Name]) -> list[Expr]:
    """The largest dear parts of an expression that are always evaluated, and wait for nothing."""
    # Sums of Python ints stay, since they are checked for overflow everywhere but in subscripts.
    if not names(expr) & pending and (expr.type != INT or getattr(expr, "name", "") == "cast"):
        return [expr] if cost(expr) >= MIN_VALUE_COST else []
    lazy = isinstance(expr, Op) and expr.name in LAZY
    return [part for operand in operands(expr)[: 1 if lazy else None] for part in _ready(operand, pending)]


def _with_values(s: Stmt, values: dict[Expr, Expr]) -> Stmt:
    # Rewriting goes bottom-up, so a value that holds another would no longer be recognized.
    for value in sorted(values, key=cost, reverse=True):
        s = rewrite_statement(s, {value: values[value]}.get)
    return s


def _staged(loop: For, early: list[Stmt], late: Block, test: Expr | None) -> Block:
    name, span = loop.index.name, loop.span
    outer, (low, high) = strips(f"{name}.stage", (loop.start, loop.stop), STRIP, loop)
    lane = algebra.sub(loop.index, low)
    passed = sorted(scalars.assigned(*early) & scalars.exposed(late), key=lambda variable: variable.name)
    kept = {v: Load(Buffer(f"{v.name}.staged", v.type, 1), (lane,)) for v in passed}
    arrays = [element.buffer for element in kept.values()]
    ahead = (*early, *(Store(element, v, span) for v, element in kept.items()))
    # The variables themselves must be left with the values of the last iteration.
    copies = {v: replace(v, name=f"{v.name}.late") for v in passed}
    behind = (*(Assign(copies[v], kept[v], span) for v in passed), *rewrite_block(late, replacing(copies)))
    second: Block = (replace(loop, start=low, stop=high, body=behind, independent=False),)
    if test is not None:
        # The truths are replaced by the places of the true ones, so these are bytes.
        arrays.append(chosen := Buffer(f"{name}.chosen", Type("uint8"), 1))
        truth = Op("not_equal", (test, Const(False, test.type)), BOOL.strong)
        ahead += (Store(Load(chosen, (lane,)), algebra.cast(truth, chosen.element), span),)
        count, turn = (Var(f"{name}.{part}", INT, small=True) for part in ("count", "turn"))
        place = algebra.add(low, algebra.cast(Load(chosen, (turn,)), INT))
        some: Stmt = For(turn, algebra.ZERO, count, (Assign(loop.index, place, span), *behind), span)
        if cost(*expressions(late)) < MIN_VALUE_COST:  # Where all are chosen, a mere copy can be in vectors.
            some = If(algebra.eq(count, algebra.sub(high, low)), second, (some,), span)
        second = (Assign(count, Op("list_true", (chosen, algebra.sub(high, low)), INT), span), some)
    first = replace(loop, start=low, stop=high, body=ahead, independent=True)
    allocations = (Alloc(array, (algebra.integer(STRIP),), span) for array in arrays)
    return (replace(outer, body=(*outer.body, *allocations, first, *second)),)
