"""Preparing a kernel's innermost loops for the C compiler's vectorizer."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import takewhile

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import Access, Dependences, accesses, allocated, carried
from hpfpy.analysis.scalars import live_after
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Block, Check, Const, Expr, For, If, Launch, Load, Op, Stmt, Store, Var
from hpfpy.ir.operations import LAZY, cost, identity
from hpfpy.ir.types import INT
from hpfpy.ir.walk import (
    effects,
    expressions,
    jumps,
    loads,
    map_blocks,
    may_fail,
    names,
    replacing,
    rewrite_block,
    statements,
    subexpressions,
)
from hpfpy.transform.blending import blend_stores
from hpfpy.transform.blocking import confine
from hpfpy.transform.flattening import join_axes
from hpfpy.transform.interchange import MAX_SHORT, is_innermost
from hpfpy.transform.jamming import jam
from hpfpy.transform.skipping import skip_unwanted
from hpfpy.transform.staging import stage
from hpfpy.transform.streams import split_streams
from hpfpy.transform.sums import block_sums, order_products, rank_extrema
from hpfpy.transform.unrolling import unroll_and_jam, unroll_short
from hpfpy.transform.widening import widen_masks

# The C compiler hoists scalars itself, but not once lanes have been put inside their loop.
MIN_HOISTED_COST = 4


def prepare(launch: Launch, aliases: Aliases) -> Block:
    """The kernel's code: confined to its box, blocked and jammed, and with plain inner loops."""
    usual = _shaped(launch, aliases)
    if joined := join_axes(launch.body, aliases):
        return (If(joined[0], _shaped(replace(launch, body=joined[1]), aliases), usual, launch.span),)
    return usual


def _shaped(launch: Launch, aliases: Aliases) -> Block:
    kept = frozenset(variable for variable, _ in launch.results)
    body = _each_innermost(unroll_short(confine(launch)), _row_by_row)
    body = _each_innermost(body, lambda loop: _unswitched(loop, aliases))
    body = _each_innermost(body, lambda loop: _with_registers(loop, aliases))
    body = jam(body, aliases, live_after(body, kept))
    body = _each_innermost(body, lambda loop: _with_registers(loop, aliases))
    body = _each_innermost(body, lambda loop: split_streams(loop, aliases))
    body = unroll_and_jam(body, aliases, live_after(body, kept))
    body = _each_innermost(block_sums(body), order_products)
    body = _each_innermost(body, lambda loop: stage(loop, aliases))
    # A directive may know that it is data which keep two iterations from storing into one element.
    if not any(getattr(s, "asserted", False) for s in statements(launch.body)):
        body = _each_innermost(body, blend_stores)
        body = _each_innermost(body, lambda loop: widen_masks(loop, aliases))
    body = _each_innermost(body, lambda loop: skip_unwanted(loop, aliases))
    for change in (rank_extrema, _unit_stride_first, _interior_first):
        body = _each_innermost(body, change)
    return body


def _each_innermost(block: Block, change: Callable[[For], Block]) -> Block:
    result: list[Stmt] = []
    for s in block:
        if isinstance(s, For) and is_innermost(s) and not (s.rare or jumps(s.body)):
            result += change(s)
        else:
            result.append(map_blocks(s, lambda body: _each_innermost(body, change)))
    return tuple(result)


def _rare(loop: For) -> For:
    return replace(loop, independent=False, rare=True)


def _row_by_row(loop: For) -> Block:
    """Turn a loop over flattened or tiled arrays into two, which spares a division for each element."""
    variant, parts = effects(loop).writes, set(subexpressions(*expressions(loop.body)))
    splits = []
    remainders = (e for e in parts if isinstance(e, Op) and (e.name, e.type) == ("remainder", INT))
    for remainder in sorted(remainders, key=repr):
        flat, width = remainder.args
        offset, quotient = algebra.sub(flat, loop.index), Op("floor_divide", remainder.args, INT)
        steady = not (names(offset, width) & variant or loads(offset, width) or may_fail(offset, width))
        has_rows = quotient in parts or (
            flat == loop.index and remainder in _subscript_parts(accesses((loop,)))
        )
        if steady and has_rows and (not isinstance(width, Const) or width.value > MAX_SHORT):
            splits.append(remainder.args)
    if not splits:
        return (loop,)
    flat, width = splits[0]
    offset = algebra.sub(flat, loop.index)
    # Arrays that are flattened side by side nearly always have one shape, whatever its extents are called.
    widths = [other for position, other in splits if position == flat]
    row, column = (Var(f"{loop.index.name}.{part}", INT, small=True) for part in ("row", "column"))
    first, end, origin = (
        algebra.add(loop.start, offset),
        algebra.add(loop.stop, offset),
        algebra.mul(row, width),
    )
    places: dict[Expr, Expr] = {Op("floor_divide", (flat, other), INT): row for other in widths}
    places |= {Op("remainder", (flat, other), INT): column for other in widths}
    body = rewrite_block(loop.body, places.get)
    body = rewrite_block(body, replacing({loop.index: algebra.sub(algebra.add(origin, column), offset)}))
    start, stop = (
        algebra.greatest(algebra.sub(first, origin), 0),
        algebra.least(algebra.sub(end, origin), width),
    )
    columns = replace(loop, index=column, start=start, stop=stop, body=body)
    last = algebra.floordiv(algebra.sub(end, 1), width)
    rows = For(row, algebra.floordiv(first, width), algebra.add(last, 1), (columns,), loop.span)
    usual = If(algebra.lt(loop.start, loop.stop), (rows,), (), loop.span)
    # It is not zero if the loop is certain to divide by it, and has no check of that.
    choices = (e for e in parts if isinstance(e, Op) and e.name in LAZY)
    tested = [s.condition for s in statements(loop.body) if isinstance(s, Check)]
    may_be_zero = not isinstance(width, Const) and (
        any(isinstance(s, If) for s in statements(loop.body))
        or not places.keys().isdisjoint(subexpressions(*choices))
        or not names(width).isdisjoint(names(*tested))
    )
    tests = [algebra.lt(0, width)] * (may_be_zero or not algebra.is_nonnegative(width))
    tests += [algebra.eq(width, other) for other in widths[1:]]
    return (If(algebra.both(*tests), (usual,), (_rare(loop),), loop.span),) if tests else (usual,)


def _unswitched(loop: For, aliases: Aliases) -> Block:
    """Test once what guards the parts of every iteration alike, as a mask of rows does."""
    variant, loops = aliases.close(effects(loop).writes), list[Stmt]()
    if loop.body[1:] and (
        not loop.independent or any(isinstance(n, Var) for n in effects(*loop.body).writes)
    ):
        return (loop,)
    for s in loop.body:
        if not isinstance(s, If) or s.orelse or may_fail(s.condition) or names(s.condition) & variant:
            return (loop,)
        entered = algebra.both(algebra.lt(loop.start, loop.stop), s.condition)
        loops.append(If(entered, (replace(loop, body=s.body),), (), s.span))
    return tuple(loops)


def _with_registers(loop: For, aliases: Aliases) -> Block:
    """Keep in variables what the whole loop reads, accumulates into, or uses as a subscript."""
    before: list[Stmt] = []
    after: list[Stmt] = []
    while invariants := _invariant_subscripts(loop) or _invariant_elements(loop, aliases):
        registers: dict[Expr, Expr] = {}
        for expr, op in invariants.items():
            stem = expr.buffer.name if isinstance(expr, Load) else "at"
            registers[expr] = register = Var(f"{stem}.{loop.index.name}.{len(before)}", expr.type)
            before.append(Assign(register, identity(op, expr.type) if op else expr, loop.span))
            if op and isinstance(expr, Load):
                after.append(Store(expr, register, loop.span, op))
        loop = replace(loop, body=rewrite_block(loop.body, registers.get))
    while (s := _invariant_scalar(loop)) is not None:
        before.append(s)
        loop = replace(loop, body=tuple(other for other in loop.body if other is not s))
    if not loop.independent:  # What it accumulated into may have become a variable since it was asked.
        loop = replace(loop, independent=carried(loop, aliases) is None)
    body = (*before, loop, *after)
    return (If(algebra.lt(loop.start, loop.stop), body, (), loop.span),) if before else body


def _invariant_scalar(loop: For) -> Assign | None:
    """An assignment that gives every iteration the same value, and that needs no check before it."""
    variant, exposed = effects(loop).writes, scalars.exposed(loop.body)
    targets = Counter(s.target for s in statements(loop.body) if isinstance(s, Assign))
    for s in takewhile(lambda s: not any(isinstance(x, Check) for x in statements((s,))), loop.body):
        if not isinstance(s, Assign) or targets[s.target] > 1 or s.target in exposed:
            continue
        if not names(s.value) & variant and not loads(s.value) and cost(s.value) >= MIN_HOISTED_COST:
            return s
    return None


def _subscript_parts(found: Iterable[Access]) -> list[Op]:
    parts = subexpressions(*(index for access in found for index in access.element.indices))
    return [e for e in dict.fromkeys(parts) if isinstance(e, Op) and e.type == INT]


def _invariant_subscripts(loop: For) -> dict[Expr, str | None]:
    """Wrapping and checking take branches, which would keep the loop from being vectorized."""
    variant, found = effects(loop).writes, list(accesses((loop,)))
    checked = _subscript_parts(access for access in found if access.certain)
    return {
        e: None
        for e in _subscript_parts(found)
        if e.name in ("index", "remainder", "floor_divide") and not names(e) & variant and not loads(e)
        if e in checked or not may_fail(e)
    }


def _invariant_elements(loop: For, aliases: Aliases) -> dict[Expr, str | None]:
    """The elements that are only read, or only updated with one operation, by every iteration alike."""
    test, found, local = Dependences(aliases, loop), list(accesses((loop,))), allocated(loop)
    chosen: dict[Expr, str | None] = {}
    for access in found:
        element, op = access.element, access.op
        fixed = not names(*element.indices) & test.variant and not may_fail(element)
        exists = access.certain or (op and access.buffer in aliases.private)
        if fixed and exists and access.buffer not in local and (op or not access.writes):
            rivals = (a for a in found if aliases.overlap(a.buffer, access.buffer) and (a.writes or op))
            others = (a for a in rivals if not op or (a.op, a.element) != (op, element))
            # One in the other arm of a branch never meets it, but would get the register too.
            if not any(a.element == element or test.meets(access, a) for a in others):
                chosen[element] = op
    return chosen


def _unit_stride_first(loop: For) -> Block:
    """Add a version for the usual case, in which no extent turns out to be 1 and is broadcast."""
    variant = effects(loop).writes
    strides = [
        e
        for e in _subscript_parts(accesses((loop,)))
        if e.name == "select" and e.args[1:] == (algebra.ONE, algebra.ZERO)
        if not (names(e) & variant or loads(e) or may_fail(e))
    ]
    if not strides:
        return (loop,)
    usual = replace(loop, body=rewrite_block(loop.body, lambda e: algebra.ONE if e in strides else None))
    moving = Var(f"{loop.index.name}.moving", INT, small=True)
    return (
        Assign(moving, algebra.add(*strides), loop.span),
        If(algebra.eq(moving, len(strides)), (usual,), (_rare(loop),), loop.span),
    )


def _interior_first(loop: For) -> Block:
    """Split off the stretch in which no subscript wraps or clamps, so that it runs at unit stride."""
    variant = effects(loop).writes
    plain: dict[Expr, Expr] = {}
    first, end = loop.start, loop.stop
    for e in _subscript_parts(accesses((loop,))):
        wraps = e.name in ("index", "remainder")
        if not wraps and e.name not in ("greatest", "least"):
            continue
        moving, limit = e.args if wraps or loop.index in names(e.args[0]) else e.args[::-1]
        offset = algebra.sub(moving, loop.index)
        if names(offset, limit) & variant or loads(offset, limit) or may_fail(offset, limit):
            continue
        plain[e] = moving
        if e.name != "least":
            first = algebra.greatest(first, algebra.sub(0 if wraps else limit, offset))
        if e.name != "greatest":
            end = algebra.least(end, algebra.sub(algebra.add(limit, int(not wraps)), offset))
    if not plain or not loop.independent:
        return (loop,)
    low, high = (Var(f"{loop.index.name}.{name}", INT, small=True) for name in ("first", "end"))
    return (
        Assign(low, algebra.least(first, algebra.greatest(loop.stop, loop.start)), loop.span),
        Assign(high, algebra.greatest(end, low), loop.span),
        _rare(replace(loop, stop=low)),
        replace(loop, start=low, stop=high, body=rewrite_block(loop.body, plain.get)),
        _rare(replace(loop, start=high)),
    )
