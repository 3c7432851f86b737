"""Sparing the divisions in subscripts of arrays that were given another shape."""

from collections.abc import Set
from functools import partial

from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import accesses, allocated
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Block, Expr, For, Load, Op
from hpfpy.ir.types import BOOL, INT
from hpfpy.ir.walk import (
    Name,
    effects,
    expressions,
    loads,
    map_blocks,
    may_fail,
    names,
    rewrite_block,
    subexpressions,
)
from hpfpy.transform.interchange import MAX_SHORT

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


def join_axes(body: Block, aliases: Aliases) -> tuple[Expr, Block] | None:
    """A kernel's code for the case that the rows of its arrays adjoin, and the test of that.

    Then `a[q // m, q % m]` is `a[0, q]`. None unless that spares divisions in the midst of short rows.
    """
    variant, found = effects(*body).writes, list(accesses(body))
    local, tests, joined = {b for s in body for b in allocated(s)}, list[Expr](), dict[Expr, Expr]()
    pays = False
    for element in dict.fromkeys(access.element for access in found):
        flat, links = _joined(element, variant)
        rivals = [a for a in found if aliases.overlap(a.buffer, element.buffer)] if links else []
        # Two spellings of one element would hide a dependence.
        is_alone = all(a.element == element for a in rivals) or not any(a.writes for a in rivals)
        if links and is_alone and element.buffer not in local and element.buffer.values is None:
            joined[element] = flat
            tests += [Op("adjoin", (element.buffer, algebra.integer(k), m), BOOL) for k, m in links.items()]
            if width := links.get(element.buffer.ndim - 2):
                pays |= len(links) > 1 or (algebra.constant(width) or MAX_SHORT + 1) <= MAX_SHORT
    return (algebra.both(*dict.fromkeys(tests)), rewrite_block(body, joined.get)) if pays else None


def _joined(element: Load, variant: Set[Name]) -> tuple[Load, dict[int, Expr]]:
    """The element, and for each axis that has been joined to the next, the extent of that one."""
    indices, links = list(element.indices), {}
    for k in range(len(indices) - 1):
        match indices[k + 1]:
            case Op("remainder", (q, m)) if not (names(m) & variant or loads(q, m) or may_fail(q, m)):
                quotient = algebra.floordiv(q, m)
                rest = algebra.sub(indices[k], quotient)
                if algebra.linear(quotient)[0].keys().isdisjoint(algebra.linear(rest)[0]):
                    indices[k : k + 2], links[k] = (rest, q), m
    return Load(element.buffer, tuple(indices)), links
