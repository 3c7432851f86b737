"""Closed forms for the integer variables that hide a subscript's formula."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import count

from hpfpy.analysis.formulas import NoFormula, Translator, is_nonlinear
from hpfpy.analysis.positivity import proves, without_exact_floors
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Block, Const, Expr, For, Host, Load, Op, Stmt, Store, Var, While
from hpfpy.ir.types import INT
from hpfpy.ir.walk import (
    Name,
    effects,
    evaluated,
    jumps,
    loads,
    map_blocks,
    may_fail,
    names,
    rewrite_statement,
    statements,
    subexpressions,
    substitute,
    trips,
)

MAX_NODES = 60
"""A formula that has grown past this size is left in its variable."""

Known = dict[Var, Expr]


def close_forms(body: Block) -> Block:
    """Replace induction variables by sums in closed form, and write nonlinear subscripts out in full."""
    if not any(isinstance(s, For) and not s.independent for s in statements(body)):
        return body
    taken = {name.name for name in effects(*body).touched}
    fresh = (Var(name, INT) for name in map("initial_{}".format, count(1)) if name not in taken)
    closed: set[Var] = set()
    return _propagate(_substitute_inductions(body, fresh, closed), {}, closed, in_loop=False)


def _substitute_inductions(block: Block, fresh: Iterator[Var], closed: set[Var]) -> Block:
    """Compute each induction variable at the top of an iteration and after the loop, from where it began."""
    result: list[Stmt] = []
    for s in block:
        after: list[Stmt] = []
        for variable in _candidates(s):
            assert isinstance(s, For)
            origin = next(fresh)
            if (value := _closed_form(variable, origin, s)) is not None:
                closed.add(variable)
                result.append(Assign(origin, variable, s.span))
                end = algebra.greatest(s.stop, s.start)
                after.append(Assign(variable, substitute(value, {s.index: end}), s.span))
                s = replace(s, body=(Assign(variable, value, s.span), *s.body))
        result += [map_blocks(s, lambda body: _substitute_inductions(body, fresh, closed)), *after]
    return tuple(result)


def _candidates(loop: Stmt) -> list[Var]:
    """The integers that a loop computes from themselves, and uses as subscripts."""
    if not isinstance(loop, For) or loop.independent:
        return []
    inside = list(statements(loop.body))
    if any(isinstance(s, Host) for s in inside) or not _is_formula(trips(loop)):
        return []
    elements = [
        e for s in inside for e in loads(*evaluated(s), *([s.target] if isinstance(s, Store) else []))
    ]
    used = names(*(index for element in elements for index in element.indices))
    used |= names(*(s.value for s in inside if isinstance(s, Assign) and s.target in used))
    found = (s.target for s in inside if isinstance(s, Assign) and s.target in names(*evaluated(s)) & used)
    steady = not names(loop.start, loop.stop) & effects(loop).writes and not jumps(loop.body)
    return [variable for variable in dict.fromkeys(found) if variable.type == INT and steady]


def _closed_form(variable: Var, origin: Var, loop: For) -> Expr | None:
    """The variable's value as an iteration begins, if it is stepped by a formula or scaled by a constant."""
    done = algebra.sub(loop.index, loop.start)
    match [s for s in loop.body if variable in effects(s).writes]:
        case [Assign(_, value, op=None)] if (factor := algebra.linear(value)[0].get(variable, 0)) > 1:
            geometric = algebra.mul(origin, Op("power", (algebra.integer(factor), done), INT))
            return geometric if value == algebra.mul(variable, factor) else None
    try:
        return algebra.add(
            origin, _gain(variable, (replace(loop, stop=loop.index),), (), effects(loop).writes)
        )
    except NoFormula:
        return None


def _gain(variable: Var, block: Block, outer: tuple[For, ...], variant: frozenset[Name]) -> Expr:
    """By how much a block, inside the loops `outer`, increases the variable."""
    parts: list[Expr] = []
    for s in (s for s in block if variable in effects(s).writes):
        if isinstance(s, Assign) and s.op in (None, "add"):
            parts.append(s.value if s.op else algebra.sub(s.value, variable))
        elif isinstance(s, For) and not jumps(s.body):
            parts.append(_summed(_gain(variable, s.body, (*outer, s), variant), s, outer, variant))
        else:
            raise NoFormula
    total = algebra.add(*parts)
    if not _is_formula(total) or (outer and names(total) & variant - {loop.index for loop in outer}):
        raise NoFormula
    return total


def _summed(term: Expr, loop: For, outer: tuple[For, ...], variant: frozenset[Name]) -> Expr:
    """The sum of `term` over a loop. The outermost loop ends at its own index, so it is never backwards."""
    if loop.index not in names(term) and not (outer and names(trips(loop)) & variant):
        return algebra.mul(term, algebra.size(trips(loop)) if outer else trips(loop))
    import sympy

    translate = Translator(variant)
    first, *rest = *outer, loop
    nest = translate.loops([replace(first, stop=first.start), *rest], lambda v: v.name)
    index, start, stop = nest[-1]
    facts = [i - begin for i, begin, _ in nest[:-1]] + [end - 1 - i for i, _, end in nest[1:-1]]
    if outer and not proves(stop - start, [*facts, *translate.facts]):
        raise NoFormula
    each = sympy.Dummy(integer=True)
    summand = without_exact_floors(translate(term)).xreplace({index: each})
    if not summand.is_polynomial(each):
        raise NoFormula
    return translate.back(sympy.summation(summand, (each, start, (stop if outer else index) - 1)))


def _is_formula(expr: Expr) -> bool:
    parts = list(subexpressions(expr))
    return (
        len(parts) <= MAX_NODES
        and all(e.type == INT and not isinstance(e, Load) for e in parts)
        and not (may_fail(expr))
    )


def _propagate(block: Block, known: Known, closed: set[Var], in_loop: bool) -> Block:
    """Substitute what is `known` of variables into subscripts and bounds, where that uncovers a formula."""

    def written_out(expr: Expr) -> Expr:
        full = substitute(expr, known)
        return full if names(expr) & closed or is_nonlinear(full) else expr

    def in_subscripts(e: Expr) -> Expr | None:
        return Load(e.buffer, tuple(map(written_out, e.indices))) if isinstance(e, Load) else None

    result: list[Stmt] = []
    for s in block:
        written = effects(s).writes
        kept = {v: e for v, e in known.items() if v not in written and not names(e) & written}
        if isinstance(s, Assign | Store) and in_loop and known:
            s = rewrite_statement(s, in_subscripts)
        if isinstance(s, For) and not s.independent and in_loop:
            s = replace(s, start=written_out(s.start), stop=written_out(s.stop))
        if isinstance(s, Assign) and not s.op and s.target.type == INT:
            value = substitute(s.value, known)
            wanted = in_loop or isinstance(value, Const) or s.target in closed
            if wanted and _is_formula(value) and s.target not in names(value):
                kept[s.target] = value
                closed |= {s.target} if names(s.value) & closed else set()
        loops = in_loop or isinstance(s, While) or (isinstance(s, For) and not s.independent)
        result.append(map_blocks(s, partial(_propagate, known=kept, closed=closed, in_loop=loops)))
        known = kept
    return tuple(result)
