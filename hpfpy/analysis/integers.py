"""Which Python ints might outgrow the 64 bits of C. On the host they have no limit."""

from collections.abc import Sequence

from hpfpy.ir.nodes import Assign, Const, Expr, Host, Op, Stmt, Sum, Var
from hpfpy.ir.types import INT
from hpfpy.ir.walk import defined, derived, evaluated, names, subexpressions


def grows(own: Sequence[Stmt]) -> bool:
    """Whether repeating the statements may multiply a variable again and again, as for a factorial."""
    integers = [s for s in own if isinstance(s, Assign) and s.target.type == INT and not _is_bounded(s)]
    return any(names(*evaluated(s)) & derived(set(defined(s)), integers) for s in integers if multiplies(s))


def _is_bounded(s: Assign) -> bool:
    return not s.op and isinstance(s.value, Op) and s.value.name in ("remainder", "bitwise_and")


def multiplies(s: Stmt) -> bool:
    """Whether it could make a Python int that is far larger than its operands."""
    for e in () if isinstance(s, Host) else subexpressions(*evaluated(s)):
        match e:
            case Const() if e.type == INT and abs(e.value) >> 62:
                return True
            case Sum() if any(abs(factor) > 1 and not is_of_extents(atom) for atom, factor in e.terms):
                return True
            case Op("multiply" | "power" | "left_shift") if e.type == INT and not is_of_extents(e):
                return True
    return isinstance(s, Assign) and (s.op, s.target.type) == ("multiply", INT)


def is_of_extents(expr: Expr) -> bool:
    """Whether it is made of extents and indices."""
    raises = any(isinstance(e, Op) and e.name in ("power", "left_shift") for e in subexpressions(expr))
    return not raises and all(isinstance(name, Var) and name.small for name in names(expr))


def may_overflow(s: Stmt) -> bool:
    """Whether it could leave 64 bits when run once."""
    for e in subexpressions(*evaluated(s)):
        match e:
            case Op("cast", (inner,)) if e.type == INT and inner.type.kind in "fu":
                return True
            case Sum() if sum(factor > 0 and not is_of_extents(atom) for atom, factor in e.terms) > 1:
                return True
    return multiplies(s)
