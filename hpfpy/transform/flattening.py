"""Subscripts of arrays that were flattened, and then given their shape again."""

from functools import partial

from hpfpy.ir import algebra
from hpfpy.ir.nodes import Block, Expr, For, Op
from hpfpy.ir.types import INT
from hpfpy.ir.walk import effects, expressions, map_blocks, names, rewrite_block, subexpressions

_DIVISIONS = ("floor_divide", "remainder")


def cancel_divisions(block: Block) -> Block:
    """In a loop of `j` over `range(m)`, `(i * m + j) // m` is `i`, and the remainder is `j`."""
    if not any(isinstance(e, Op) and e.name in _DIVISIONS for e in subexpressions(*expressions(block))):
        return block
    result = []
    for s in block:
        s = map_blocks(s, cancel_divisions)
        if isinstance(s, For) and s.start == algebra.ZERO and not names(s.stop) & effects(s).writes:
            s = map_blocks(s, partial(rewrite_block, rule=partial(_cancelled, s)))
        result.append(s)
    return tuple(result)


def _cancelled(loop: For, e: Expr) -> Expr | None:
    if not (isinstance(e, Op) and e.name in _DIVISIONS and e.type == INT and e.args[1] == loop.stop):
        return None
    terms, offset = algebra.linear(e.args[0])
    if offset or terms.pop(loop.index, 0) != 1:
        return None
    rows = [_quotient(*term, loop.stop) for term in terms.items()]
    if None in rows:
        return None
    return loop.index if e.name == "remainder" else algebra.add(*filter(None, rows))


def _quotient(atom: Expr, coefficient: int, width: Expr) -> Expr | None:
    if (known := algebra.constant(width)) and coefficient % known == 0:
        return algebra.mul(atom, coefficient // known)
    if isinstance(atom, Op) and atom.name == "multiply" and width in atom.args:
        return algebra.mul(atom.args[atom.args[0] == width], coefficient)
    return algebra.integer(coefficient) if atom == width else None
