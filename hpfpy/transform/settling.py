"""Masked iteration: loops that change nothing once a mask is false, so that lanes can stop when all are."""

from hpfpy.analysis import scalars
from hpfpy.ir.nodes import Assign, Expr, For, If, Op, Stmt, Store, Var
from hpfpy.ir.walk import Name, effects, may_fail, names

_AND = ("and", "logical_and", "bitwise_and")


def settling_mask(loop: For, live: scalars.Vars) -> Var | None:
    """A variable that, if false at the end of an iteration, makes all later ones idle."""
    kept = scalars.exposed(loop.body) | live
    timed: set[Name] = {loop.index}
    for s in loop.body:
        if effects(s).reads & timed:
            timed |= effects(s).writes - kept
        if not isinstance(s, Assign) or s.target.type.kind != "b":
            continue
        # It stays false by its form, or because it is computed afresh from what no longer changes.
        clears = s.op in _AND or (not s.op and _implies(s.value, s.target))
        if clears or not (names(s.value) & timed or s.target in scalars.exposed(loop.body)):
            others = [other for other in loop.body if other is not s]
            if not may_fail(s.value) and all(_is_idle(other, s.target, kept) for other in others):
                return s.target if s.target not in scalars.assigned(*others) else None
    return None


def _implies(test: Expr, mask: Var) -> bool:
    if isinstance(test, Op) and test.name in (*_AND, "cast", "promote"):
        return any(_implies(operand, mask) for operand in test.args)
    return test == mask


def _is_idle(s: Stmt, mask: Var, kept: scalars.Vars) -> bool:
    match s:
        case If(test, _, ()):
            return _implies(test, mask)
        case Assign(target, value) if target not in kept:
            return not may_fail(value)
        case Assign(target, Op("select", (test, _, old))) | Store(target, Op("select", (test, _, old))):
            return _implies(test, mask) and old == target and not s.op
        case Assign(target, value, op="add") | Store(target, value, op="add"):
            return target.type.kind in "iu" and _implies(value, mask)
    return False
