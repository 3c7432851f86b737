"""Hiding the latency of a recurrence, by running several rows of a permutable pair of loops at once."""

from dataclasses import replace
from functools import reduce

from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Block, Expr, For, Stmt, Var
from hpfpy.ir.types import INT
from hpfpy.ir.walk import map_blocks, replacing, rewrite_block, substitute
from hpfpy.transform.expansion import has_loop

# Rows in flight: enough independent operations to fill the time that one takes.
LANES = 8


def interleave(block: Block) -> Block:
    """Apply to each innermost pair of loops. No dependence may point backwards along either loop."""
    result: list[Stmt] = []
    for s in block:
        match s:
            case For(body=(For() as inner,)) if has_loop(inner) and not any(map(has_loop, inner.body)):
                result += _staggered(s, inner)
            case _:
                result.append(map_blocks(s, interleave))
    return tuple(result)


def _staggered(rows: For, columns: For) -> Block:
    """Each row of a strip runs one column behind the one before it, between two plain ramps."""
    strip, top, first, end, front = (
        Var(f"{rows.index.name}.{part}", INT, small=True)
        for part in ("strip", "top", "first", "end", "front")
    )
    span, lane = rows.span, algebra.sub(rows.index, top)

    def fronts(bound: Expr) -> list[Expr]:
        return [algebra.add(substitute(bound, {rows.index: algebra.add(top, k)}), k) for k in range(LANES)]

    def ramp(start: Expr, stop: Expr) -> For:
        part = replace(columns, start=start, stop=stop)
        return replace(rows, start=top, stop=algebra.add(top, LANES), body=(part,))

    steady = tuple(
        s
        for k in range(LANES)
        for s in rewrite_block(
            columns.body, replacing({rows.index: algebra.add(top, k), columns.index: algebra.sub(front, k)})
        )
    )
    body = (
        Assign(top, algebra.add(rows.start, algebra.mul(strip, LANES)), span),
        Assign(first, reduce(algebra.greatest, fronts(columns.start)), span),
        Assign(end, algebra.greatest(first, reduce(algebra.least, fronts(columns.stop))), span),
        ramp(columns.start, algebra.least(columns.stop, algebra.sub(first, lane))),
        For(front, first, end, steady, span),
        ramp(algebra.sub(end, lane), columns.stop),
    )
    strips = algebra.floordiv(algebra.size(algebra.sub(rows.stop, rows.start)), LANES)
    rest = replace(rows, start=algebra.add(rows.start, algebra.mul(strips, LANES)))
    return For(strip, algebra.ZERO, strips, body, span), rest
