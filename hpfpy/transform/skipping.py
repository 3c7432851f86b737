"""Calls of mathematical functions whose values a mask throws away.

Vector code makes them in every lane. Masks tend to be coherent in space, so a strip where none is wanted
takes a loop without them. In the other strips, unwanted lanes get an argument that is quick to work on:
outside its domain, or for a NaN, the vector form of a function goes lane by lane.
"""

from dataclasses import replace
from functools import partial

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Block, Const, Expr, For, If, Op, Stmt, Store, Var
from hpfpy.ir.operations import POWERS, cost
from hpfpy.ir.speculation import is_call, may_speculate, resists_masking
from hpfpy.ir.types import BOOL, INT
from hpfpy.ir.walk import effects, expressions, names, rewrite, substitute
from hpfpy.transform.blocking import strips

STRIP = 64

# What a strip must be able to save, in all and for each operation of the test that it repeats.
MIN_SAVING, SAVING_PER_TEST = 20, 4

# Each of so many masks gets a copy of the loop.
MAX_MASKS = 3


def skip_unwanted(loop: For, aliases: Aliases) -> Block:
    if not loop.independent or not all(isinstance(s, Assign | Store) for s in loop.body):
        return (loop,)
    tests = dict.fromkeys(choice.args[0] for s in loop.body if (choice := _dear_choice(s)))
    if not tests:
        return (loop,)
    careful = replace(loop, body=tuple(_with_safe_arguments(s) for s in loop.body))
    ahead = {test: found for test in tests if (found := _ahead(loop, test, aliases)) is not None}
    if not ahead:
        return (careful,)
    name, span = loop.index.name, loop.span
    outer, (low, high) = strips(f"{name}.masked", (loop.start, loop.stop), STRIP, loop)
    strip = partial(replace, loop, start=low, stop=high)
    body: Block = (strip(body=careful.body),)
    for k, test in enumerate(list(ahead)[:MAX_MASKS]):
        wanted = Var(f"{name}.wanted{k}", INT.strong)
        counted = Assign(wanted, algebra.cast(algebra.cast(ahead[test], BOOL), wanted.type), span, "add")
        is_wanted = Op("not_equal", (wanted, nothing := algebra.cast(algebra.ZERO, wanted.type)), BOOL)
        spared = tuple(_with_safe_arguments(_without(s, test)) for s in loop.body)
        either = If(is_wanted, body, (strip(body=spared),), span)
        body = (Assign(wanted, nothing, span), strip(body=(counted,)), either)
    return (replace(outer, body=(*outer.body, *body)),)


def _ahead(loop: For, test: Expr, aliases: Aliases) -> Expr | None:
    """The test in terms of what is known before the loop, if a strip repays making it."""
    uses = [k for k, s in enumerate(loop.body) if (choice := _dear_choice(s)) and choice.args[0] == test]
    if effects(*loop.body[uses[0] : uses[-1]]).writes & names(test):
        return None
    saving = cost(*expressions(loop.body)) - cost(*expressions(_without(s, test) for s in loop.body))
    for s in reversed(loop.body[: uses[0]]):
        if isinstance(s, Assign) and not s.op:
            test = substitute(test, {s.target: s.value})
        elif aliases.close(effects(s).writes) & names(test):
            return None
    stale = scalars.assigned(loop) & names(test)
    is_known = loop.index in names(test) and not stale and may_speculate(test)
    return test if is_known and saving >= max(MIN_SAVING, SAVING_PER_TEST * cost(test)) else None


def _dear_choice(s: Stmt) -> Op | None:
    value = getattr(s, "value", None)
    is_choice = isinstance(value, Op) and value.name == "select" and resists_masking(value.args[1])
    return value if is_choice else None


def _without(s: Stmt, test: Expr) -> Stmt:
    """The statement where the test fails."""
    if isinstance(s, Assign | Store) and (choice := _dear_choice(s)) and choice.args[0] == test:
        return replace(s, value=choice.args[2])
    return s


def _with_safe_arguments(s: Stmt) -> Stmt:
    if not isinstance(s, Assign | Store) or not (choice := _dear_choice(s)):
        return s
    test, dear, other = choice.args

    def safe(e: Expr) -> Expr | None:
        if not (isinstance(e, Op) and is_call(e) and e.args[0].type.kind == "f"):
            return None
        first, *rest = e.args
        if e.name in POWERS and any(
            isinstance(exponent, Const) and exponent.value % 0.5 == 0 for exponent in rest
        ):
            return None  # Such a power needs no call.
        half = Const(first.type.python(0.5), first.type)
        return replace(e, args=(Op("select", (test, first, half), first.type), *rest))

    return replace(s, value=replace(choice, args=(test, rewrite(dear, safe), other)))
