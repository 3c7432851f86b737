"""If-conversion of stores: where a test of data fails, an element gets the value that it had.

Masked vector stores are slow on some processors, and most have none for bytes.
"""

from dataclasses import replace

from hpfpy.analysis import scalars
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Block, Expr, For, If, Op, Stmt, Store, Sum, Var
from hpfpy.ir.speculation import resists_masking
from hpfpy.ir.types import BOOL, INT
from hpfpy.ir.walk import effects, loads, may_fail, names, operands


def blend_stores(loop: For) -> Block:
    if not loop.independent:
        return (loop,)
    body: list[Stmt] = []
    data: set[Expr] = set()
    private = scalars.assigned(loop)

    def is_data(test: Expr) -> bool:
        """Whether it cannot be what keeps a subscript in range, or two iterations apart."""
        if isinstance(test, Op) and test.name in algebra.COMPARISONS:
            return test.args[0].type.kind in "fc" or loop.index in names(*loads(test))
        if isinstance(test, Op):
            return all(map(is_data, test.args))
        return test in data or loop.index in names(*loads(test))

    def is_regular(expr: Expr) -> bool:
        subscripts = [index for element in loads(expr) for index in element.indices]
        return not (may_fail(expr) or loads(*subscripts) or names(*subscripts) & private)

    for s in loop.body:
        data -= effects(s).writes
        if isinstance(s, Assign) and not s.op and s.target.type.kind == "b" and is_data(s.value):
            data.add(s.target)
        stores = [x for x in getattr(s, "body", ()) if isinstance(x, Store) and is_regular(x.target)]
        if not isinstance(s, If) or (s.body, s.orelse) != (tuple(stores), ()) or not is_data(s.condition):
            body.append(s)
        else:
            body.append(
                Assign(
                    holds := Var(f"{loop.index.name}.holds", BOOL), algebra.cast(s.condition, BOOL), s.span
                )
            )
            for store in stores:
                old = store.target
                new = Op(store.op, (old, store.value), old.type) if store.op else store.value
                if resists_masking(new) and is_regular(new) and not _may_overflow(new):
                    value, new = new, Var(f"{old.buffer.name}.blended", old.type)
                    body.append(Assign(new, value, store.span))
                body.append(Store(old, algebra.select(holds, new, old), store.span))
    return (replace(loop, body=tuple(body)),)


def _may_overflow(value: Expr) -> bool:
    """Whether it works out a Python int, other than a subscript."""
    if isinstance(value, Op | Sum):
        return value.type == INT or any(map(_may_overflow, operands(value)))
    return False
