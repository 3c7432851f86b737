"""Evaluating both sides of a choice, so that its loop vectorizes."""

from hpfpy.ir.nodes import Expr, Load, Op
from hpfpy.ir.operations import LIBM, POWERS
from hpfpy.ir.types import INT, OBJECT
from hpfpy.ir.walk import loads, may_fail, operands, subexpressions

# GCC vectorizes no choice among more values than this, unless they have been worked out before it.
MAX_ARMS = 4
_CALLS = LIBM.keys() - {"exp", "log", "sqrt", "fabs", "copysign", "rint"} | {*POWERS, "logaddexp"}


def is_speculated(choice: Expr) -> bool:
    """Whether C evaluates both arms of this `select` before it chooses."""
    (condition, *arms), kind = operands(choice), choice.type.kind
    is_hard = (kind in "fc" and resists_masking(*arms)) or _arms(choice) > MAX_ARMS
    return is_hard and kind != "b" and may_speculate(condition, *arms)


def _arms(expr: Expr) -> int:
    return sum(map(_arms, expr.args[1:])) if isinstance(expr, Op) and expr.name == "select" else 1


def resists_masking(*exprs: Expr) -> bool:
    """Whether they hold what the C compiler cannot do under a vector mask: complex numbers, or calls."""
    return any(e.type.kind == "c" or is_call(e) for e in subexpressions(*exprs))


def is_call(expr: Expr) -> bool:
    return isinstance(expr, Op) and expr.name in _CALLS and expr.type.kind == "f"


def may_speculate(condition: Expr, *guarded: Expr) -> bool:
    """Whether the `guarded` expressions can be evaluated even where the condition does not hold.

    They must raise no error. If they read elements, it must test data, which says nothing of subscripts.
    """

    def is_data(expr: Expr) -> bool:
        if isinstance(expr, Load):
            return not may_fail(expr) and not loads(*expr.indices)
        return expr.type not in (INT, OBJECT) and all(map(is_data, operands(expr)))

    return bool(loads(condition) or not loads(*guarded)) and all(map(is_data, (condition, *guarded)))
