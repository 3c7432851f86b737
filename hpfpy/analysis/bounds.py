"""The range that an integer expression covers over some loops."""

from collections.abc import Collection, Sequence

from hpfpy.ir import algebra
from hpfpy.ir.nodes import Expr, For, Op, Sum, Var
from hpfpy.ir.types import INT
from hpfpy.ir.walk import Name, loads, names, subexpressions

Interval = tuple[Expr, Expr]


def is_size(expr: Expr) -> bool:
    """Whether the host can evaluate it from integer variables alone, and without fail."""
    for e in subexpressions(expr):
        if e.type.kind not in "iub" or (
            isinstance(e, Var) and e.type.name in ("uint64", "bool") and not e.type.weak
        ):
            return False
        if isinstance(e, Op) and e.name in ("index", "power", "left_shift", "right_shift"):
            return False
    return not loads(expr)


def extremes(expr: Expr, loops: Sequence[For], variant: Collection[Name]) -> Interval | None:
    """Inclusive bounds that mention neither the loops' indices nor anything else that is `variant`."""
    ranges = {loop.index: loop for loop in loops}

    def bound(e: Expr, upper: bool) -> Expr | None:
        if not any(name in ranges or name in variant for name in names(e)) and is_size(e):
            return e
        match e:
            case Var() if e in ranges:
                return bound(algebra.sub(ranges[e].stop, 1) if upper else ranges[e].start, upper)
            case Sum():
                return _sum(e, upper)
            case Op("floor_divide", (a, divisor)) if e.type == INT and (algebra.constant(divisor) or 0) > 0:
                return (inner := bound(a, upper)) and algebra.floordiv(inner, divisor)
            case Op("greatest" | "least", args) if e.type == INT:
                found = [b for arg in args if (b := bound(arg, upper))]
                if len(found) == 2:
                    return algebra.apply(e.name, tuple(found), INT)
                return found[0] if found and upper == (e.name == "least") else None
            case Op("multiply", (a, b)) if e.type == INT and algebra.is_nonnegative(e):
                return (x := bound(a, upper)) and (y := bound(b, upper)) and algebra.mul(x, y)
        return None

    def _sum(e: Sum, upper: bool) -> Expr | None:
        # The innermost index goes first, so that `j - i` for j from i on cancels.
        terms = dict(e.terms)
        for index in reversed(ranges):
            if weight := terms.get(index):
                end = algebra.sub(ranges[index].stop, 1) if upper == (weight > 0) else ranges[index].start
                return bound(algebra.add(e, algebra.mul(algebra.sub(end, index), weight)), upper)
        parts = [(bound(atom, upper == (weight > 0)), weight) for atom, weight in e.terms]
        known = [(part, weight) for part, weight in parts if part is not None]
        return algebra.weighted([*known, (e.constant, 1)]) if len(known) == len(parts) else None

    low, high = bound(expr, False), bound(expr, True)
    return (low, high) if low and high else None
