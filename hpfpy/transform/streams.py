"""Wide stencils in passes, each of which reads few rows.

A loop over more rows than a cache has ways thrashes whenever they are a power of two apart, and it runs out
of registers for their addresses. Parts of the expression go ahead through a short buffer instead, which
leaves the order of the operations as it was.
"""

from dataclasses import replace

from hpfpy.analysis.aliases import Aliases
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Block, Buffer, Expr, For, Load, Op, Stmt, Store, Var
from hpfpy.ir.operations import cost
from hpfpy.ir.walk import Name, effects, loads, may_fail, names, rewrite
from hpfpy.transform.blocking import strips

# A statement that reads more rows than the first is cut into passes that read from the second to the third.
MAX_ROWS, MIN_PASS_ROWS, MAX_PASS_ROWS = 8, 4, 6
STRIP = 512
# Up to so many rows, this many operations for each hide the misses, and passes would only share less.
MAX_BUSY_ROWS, BUSY_COST = 12, 2


def split_streams(loop: For, aliases: Aliases) -> Block:
    if not loop.independent or not all(isinstance(s, Store) for s in loop.body):
        return (loop,)
    outer, (low, high) = strips(f"{loop.index.name}.pass", (loop.start, loop.stop), STRIP, loop)
    written = aliases.close(effects(*loop.body).writes)
    passes: list[Store] = []
    rest: list[Stmt] = []
    for s in loop.body:
        assert isinstance(s, Store)
        most = MAX_ROWS + 1  # One row too many is not worth a pass.
        if cost(s.value) >= BUSY_COST * _rows(s.value, loop.index):
            most = MAX_BUSY_ROWS
        while _rows(s.value, loop.index) > most and (part := _widest_part(s.value, loop.index, written)):
            kept = Load(
                Buffer(f"{loop.index.name}.pass{len(passes)}", part.type, 1), (algebra.sub(loop.index, low),)
            )
            passes.append(Store(kept, part, s.span))
            s, most = replace(s, value=rewrite(s.value, {part: kept}.get)), MAX_ROWS
        rest.append(s)
    if not passes:
        return (loop,)
    arrays = (Alloc(s.target.buffer, (algebra.integer(STRIP),), s.span) for s in passes)
    loops = (replace(loop, start=low, stop=high, body=body) for body in (*zip(passes), tuple(rest)))
    return (replace(outer, body=(*outer.body, *arrays, *loops)),)


def _rows(expr: Expr, index: Var) -> int:
    along = (e for e in loads(expr) if index in names(*e.indices[-1:]) - names(*e.indices[:-1]))
    return len({(e.buffer, e.indices[:-1]) for e in along})


def _widest_part(expr: Expr, index: Var, written: frozenset[Name]) -> Expr | None:
    """The part that is always evaluated, and that reads the most rows that a pass may."""
    if not isinstance(expr, Op) or expr.type.kind not in "fc" or (rows := _rows(expr, index)) < MIN_PASS_ROWS:
        return None
    if rows <= MAX_PASS_ROWS and not names(expr) & written and not may_fail(expr):
        return expr
    parts = (_widest_part(operand, index, written) for operand in expr.args if expr.name != "select")
    return max(filter(None, parts), key=lambda part: _rows(part, index), default=None)
