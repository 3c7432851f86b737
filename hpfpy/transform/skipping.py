"""Calls of mathematical functions whose values a mask throws away.

Vector code makes them in every lane. Masks tend to be coherent in space, so a strip where none is wanted
takes a loop without them. In the other strips, unwanted lanes get an argument that is quick to work on.
"""

from dataclasses import replace

from hpfpy.analysis.aliases import Aliases
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Block, Const, Expr, For, If, Op, Stmt, Store, Var
from hpfpy.ir.operations import cost
from hpfpy.ir.speculation import may_speculate, resists_masking
from hpfpy.ir.types import BOOL, INT
from hpfpy.ir.walk import effects, expressions, names, rewrite
from hpfpy.transform.blocking import strips

STRIP = 64

# What a strip must be able to save, in all and for each operation of the test that it repeats.
MIN_SAVING, SAVING_PER_TEST = 20, 4

# Outside their domains, the vector forms of these go lane by lane.
_PARTIAL = ("power", "float_power", "log2", "log10", "log1p", "arcsin", "arccos", "arctanh")


def skip_unwanted(loop: For, aliases: Aliases) -> Block:
    if not loop.independent or not all(isinstance(s, Assign | Store) for s in loop.body):
        return (loop,)
    written = aliases.close(effects(*loop.body).writes)
    tests = [choice.args[0] for s in loop.body if (choice := _dear_choice(s))]
    if not tests:
        return (loop,)
    test = tests[0]
    careful = replace(loop, body=tuple(_with_safe_arguments(s) for s in loop.body))
    spared = tuple(_without(s, test) for s in loop.body)
    saving = cost(*expressions(loop.body)) - cost(*expressions(spared))
    is_known_ahead = loop.index in names(test) and not names(test) & written and may_speculate(test)
    if not is_known_ahead or saving < max(MIN_SAVING, SAVING_PER_TEST * cost(test)):
        return (careful,)
    name, span = loop.index.name, loop.span
    outer, (low, high) = strips(f"{name}.masked", (loop.start, loop.stop), STRIP, loop)
    wanted = Var(f"{name}.wanted", INT.strong)
    counting = (Assign(wanted, algebra.cast(algebra.cast(test, BOOL), wanted.type), span, "add"),)
    counted, some, none = (
        replace(loop, start=low, stop=high, body=body) for body in (counting, careful.body, spared)
    )
    is_wanted = Op("not_equal", (wanted, nothing := algebra.cast(algebra.ZERO, wanted.type)), BOOL)
    body = (*outer.body, Assign(wanted, nothing, span), counted, If(is_wanted, (some,), (none,), span))
    return (replace(outer, body=body),)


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
        if not (isinstance(e, Op) and e.name in _PARTIAL and e.args[0].type.kind == "f"):
            return None
        first, *rest = e.args
        if any(isinstance(exponent, Const) and exponent.value % 0.5 == 0 for exponent in rest):
            return None  # Such a power needs no call.
        half = Const(first.type.python(0.5), first.type)
        return replace(e, args=(Op("select", (test, first, half), first.type), *rest))

    return replace(s, value=replace(choice, args=(test, rewrite(dear, safe), other)))
