"""One pointer for each row that a stencil's vector loop walks.

GCC would give each reference a pointer of its own, and spill some inside the loop.
"""

from dataclasses import replace

from hpfpy.ir import algebra
from hpfpy.ir.nodes import Buffer, Expr, For, Load, Store, Var
from hpfpy.ir.types import INT
from hpfpy.ir.walk import effects, loads, may_fail, names, replacing, rewrite_block, statements


def by_rows(loop: For) -> tuple[dict[Buffer, Load], For]:
    """The pointers, each with the element that it starts at, and the loop that counts from there.

    The C compiler no longer knows that rows are apart. So a loop with several stores keeps its subscripts,
    and with them the loads that its statements share.
    """
    if sum(isinstance(s, Store) for s in statements(loop.body)) != 1:
        return {}, loop
    variant, count = effects(loop).writes, Var(f"{loop.index.name}.on", INT, small=True)
    rows: dict[Load, Buffer] = {}

    def from_row(e: Expr) -> Expr | None:
        if not isinstance(e, Load) or not e.indices or e.buffer.values is not None:
            return None
        *outer, last = e.indices
        terms, constant = algebra.linear(algebra.sub(last, loop.index))
        offset = algebra.from_linear(terms, 0)
        if names(*outer, offset) & variant or loads(*e.indices) or may_fail(e):
            return None
        first = Load(e.buffer, (*outer, algebra.add(offset, loop.start)))
        row = rows.setdefault(first, Buffer(f"{e.buffer.name}.{loop.index.name}{len(rows)}", e.type, 1))
        return Load(row, (algebra.add(count, constant),))

    body = rewrite_block(
        rewrite_block(loop.body, from_row), replacing({loop.index: algebra.add(loop.start, count)})
    )
    counted = replace(
        loop, index=count, start=algebra.ZERO, stop=algebra.sub(loop.stop, loop.start), body=body
    )
    return {row: first for first, row in rows.items()}, counted
