"""The elements that a loop reaches through index arrays, which the hardware cannot see coming."""

from hpfpy.analysis.dependence import accesses, allocated
from hpfpy.ir.nodes import Assign, Const, Expr, For, Load, Op, Sum, Var
from hpfpy.ir.walk import effects, loads, names, operands, substitute

# How many iterations early an element is asked for, and the extent below which the cache holds it anyway.
DISTANCE, MIN_EXTENT = 96, 1 << 17
MAX_ELEMENTS = 8


def scattered(loop: For) -> dict[Load, Expr]:
    """Such elements as unchecked functions of the loop's index, each with the extent of the scattered axis.

    Their subscripts read only what every iteration reads, so they are safe to evaluate for a later one.
    The loop must not end early.
    """
    if allocated(loop):
        return {}
    variant = effects(*loop.body).writes
    certain = {a.element for a in accesses(loop.body) if a.certain and not a.loops}

    def is_foreseeable(expr: Expr) -> bool:
        match expr:
            case Const() | Var():
                return expr not in variant
            case Load():
                plain = expr in certain and not loads(*expr.indices)
            case _:
                plain = isinstance(expr, Sum) or (isinstance(expr, Op) and expr.name in ("cast", "promote"))
        return plain and expr.type.kind in "iu" and all(map(is_foreseeable, operands(expr)))

    found: dict[Load, Expr] = {}
    values: dict[Var, Expr] = {}
    for s in loop.body:
        for access in accesses((s,)):
            indices = [substitute(index, values) for index in access.element.indices]
            checks: dict[Expr, tuple[Expr, ...]] = {
                e: e.args for e in indices if isinstance(e, Op) and e.name == "index"
            }
            unchecked = tuple(checks.get(index, (index,))[0] for index in indices)
            extents = [n for i, n in checks.values() if loop.index in names(*loads(i)) - names(n)]
            if extents and all(map(is_foreseeable, (*unchecked, extents[0]))):
                found[Load(access.buffer, unchecked)] = extents[0]
        new = {s.target: substitute(s.value, values)} if isinstance(s, Assign) and not s.op else {}
        values = {v: value for v, value in values.items() if v not in effects(s).writes} | new
    return found if len(found) <= MAX_ELEMENTS else {}
