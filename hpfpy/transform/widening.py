"""Masks in dear loops pass through short buffers of wide integers.

The C compiler fills a vector with a loop's narrowest type. One byte among doubles makes it write the body out
eight times, which takes ten times as long to compile, and leaves short rows without any vectors.
"""

from dataclasses import replace
from itertools import combinations

from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import accesses
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Assign, Block, Buffer, Expr, For, Load, Op, Stmt, Store
from hpfpy.ir.operations import LAZY, cost
from hpfpy.ir.types import Type
from hpfpy.ir.walk import effects, expressions, loads, may_fail, names, operands, rewrite, subexpressions
from hpfpy.transform.blocking import strips

STRIP, MIN_COST, MAX_MASKS = 256, 150, 12


def widen_masks(loop: For, aliases: Aliases) -> Block:
    if not loop.independent or not all(isinstance(s, Assign | Store) for s in loop.body):
        return (loop,)
    found = [access for access in accesses((loop,)) if access.buffer.element.kind == "b"]
    elements = list(dict.fromkeys(access.element for access in found if loop.index in names(access.element)))
    if not 0 < len(elements) <= MAX_MASKS or cost(*expressions(loop.body)) < MIN_COST:
        return (loop,)
    if not _may_move(loop, elements, aliases):
        return (loop,)
    sizes = (e.type.dtype.itemsize for e in subexpressions(*expressions(loop.body)) if e.type.kind in "fc")
    wide, span = Type("int32" if max(sizes, default=8) == 4 else "int64"), loop.span
    outer, (low, high) = strips(f"{loop.index.name}.wide", (loop.start, loop.stop), STRIP, loop)
    lane = (algebra.sub(loop.index, low),)
    kept = {e: Load(Buffer(f"{loop.index.name}.wide{k}", wide, 1), lane) for k, e in enumerate(elements)}
    narrow: dict[Expr, Expr] = {e: algebra.cast(copy, e.type) for e, copy in kept.items()}
    body, read, written = list[Stmt](), dict[Load, None](), dict[Load, None]()
    for s in loop.body:
        assert isinstance(s, Assign | Store)
        read |= dict.fromkeys(e for e in loads(*expressions((s,))) if e in kept and e not in written)
        value = rewrite(s.value, narrow.get)
        if isinstance(s, Store) and s.target in kept:
            value = Op(s.op, (narrow[s.target], value), s.target.type) if s.op else value
            written[s.target] = None
            body.append(Store(kept[s.target], algebra.cast(algebra.cast(value, s.target.type), wide), s.span))
        else:
            body.append(replace(s, value=value))
    before = tuple(Store(kept[e], algebra.cast(e, wide), span) for e in read)
    after = tuple(Store(e, narrow[e], span) for e in written)
    arrays = (Alloc(copy.buffer, (algebra.integer(STRIP),), span) for copy in kept.values())
    loops = (replace(loop, start=low, stop=high, body=part) for part in (before, tuple(body), after) if part)
    return (replace(outer, body=(*outer.body, *arrays, *loops)),)


def _may_move(loop: For, elements: list[Load], aliases: Aliases) -> bool:
    """Whether every iteration touches the elements, where the loop alone tells, and by one name."""
    variant, targets = effects(*loop.body).writes, [s.target for s in loop.body if isinstance(s, Store)]
    certain = {*targets, *(e for value in expressions(loop.body) for e in _always_read(value))}
    subscripts = [index for element in elements for index in element.indices]
    if not certain.issuperset(elements) or may_fail(*elements) or loads(*subscripts):
        return False
    terms = (term for index in subscripts for term in algebra.linear(index)[0] if term != loop.index)
    if names(*terms) & {loop.index, *variant}:
        return False
    if not set(loads(*(index for target in targets for index in target.indices))).isdisjoint(elements):
        return False
    touched = dict.fromkeys(access.element for access in accesses((loop,)))
    rivals = (pair for pair in combinations(touched, 2) if {*pair} & {*elements} and {*pair} & {*targets})
    return all(_are_apart(a, b) for a, b in rivals if aliases.overlap(a.buffer, b.buffer))


def _are_apart(a: Load, b: Load) -> bool:
    gaps = (algebra.sub(i, j) for i, j in zip(a.indices, b.indices, strict=True))
    return a.buffer == b.buffer and any(map(algebra.constant, gaps))


def _always_read(expr: Expr) -> list[Expr]:
    is_lazy = isinstance(expr, Op) and expr.name in LAZY
    parts = operands(expr)[: 1 if is_lazy else None]
    return [expr] if isinstance(expr, Load) else [e for part in parts for e in _always_read(part)]
