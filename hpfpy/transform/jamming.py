"""Outer-loop vectorization: a strip of independent iterations goes through the inner loops in lanes.

That hides the latency of a recurrence, and gives unit stride to a loop that walks down columns. Where the
inner loops are best left alone, the statements between them may still run in lanes.
"""

from collections import Counter
from dataclasses import replace

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import accesses, allocated
from hpfpy.analysis.parallel import obstacle
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Assign, Block, Buffer, Expr, For, If, Jump, Load, Op, Stmt, Store, Var
from hpfpy.ir.operations import cost
from hpfpy.ir.types import BOOL, INT
from hpfpy.ir.walk import (
    blocks,
    effects,
    expressions,
    loads,
    map_blocks,
    names,
    rewrite_block,
    statements,
)
from hpfpy.transform.blocking import LANES, WIDE, strips
from hpfpy.transform.interchange import is_innermost
from hpfpy.transform.lockstep import Distribution, Lockstep, has_long_loop, is_long
from hpfpy.transform.settling import settling_mask
from hpfpy.transform.sums import parts_of

# The elements of a vector, and the trips of a loop, as far as the choice is concerned.
VECTOR, TRIPS = 8, 16
# The strip's length where the lanes read no array: enough independent vectors to fill the pipelines.
NARROW = 64
# And where a strip goes on for as long as its slowest lane.
SETTLING = 32
MIN_DISTRIBUTED_COST = 20


def jam(block: Block, aliases: Aliases, live: dict[int, scalars.Vars]) -> Block:
    """`live` has the variables that are read after each statement, by its `id`."""
    result: list[Stmt] = []
    for statement in block:
        s = map_blocks(statement, lambda body: jam(body, aliases, live))
        if isinstance(s, For) and s == statement and s.independent and is_long(s) and has_long_loop(*s.body):
            stored = frozenset(name for name in effects(s).writes if isinstance(name, Buffer))
            lockstep = Lockstep(s, aliases.close(stored))
            if lockstep.is_possible(live[id(statement)]) and (width := _width(s, aliases)):
                s = _settling(lockstep) or _jammed(lockstep, width)
            elif _is_worth_distributing(s) and (apart := Distribution(s, aliases.close(stored))).is_possible(
                live[id(statement)]
            ):
                s = _jammed(apart, NARROW)
        result.append(s)
    return tuple(result)


def _innermost(block: Block, weight: int = 1) -> list[tuple[For, int]]:
    """The innermost loops, each with about how often it runs."""
    found = []
    for s in block:
        if isinstance(s, For) and is_innermost(s):
            found.append((s, weight))
        else:
            found += [x for inner in blocks(s) for x in _innermost(inner, weight * TRIPS ** is_long(s))]
    return found


def _scattered(index: Var, body: Block, ignored: frozenset[Buffer] = frozenset()) -> int:
    """How many references a vector along `index` would make element by element. Stores count twice."""
    found = {(a.element, a.writes) for a in accesses(body) if a.buffer not in ignored}
    return sum(
        1 + writes
        for element, writes in found
        if index in names(*element.indices[:-1], *loads(*element.indices))
    )


def _width(loop: For, aliases: Aliases) -> int | None:
    """The length of a strip, or None if the inner loops are better vectorized as they are."""
    inner, local = _innermost(loop.body), allocated(loop)
    alone = jammed = 0.0
    for s, weight in inner:
        operations = cost(*expressions(s.body)) + 1
        if obstacle(s, aliases):
            alone += weight * (2 * operations + 2 * _scattered(s.index, s.body))
        else:
            # Down a column, every element is also in a cache line of its own.
            alone += weight * (operations / VECTOR + 2 * _scattered(s.index, s.body))
        jammed += weight * (operations / VECTOR + _scattered(loop.index, s.body, local))
    shapes = (s.shape for s in statements(loop.body) if isinstance(s, Alloc))
    bulky = any(sum(algebra.constant(extent) is None for extent in shape) > 1 for shape in shapes)
    if bulky or 4 * jammed >= 3 * alone:
        return None
    if any(_scattered(loop.index, s.body, local) for s, _ in inner):
        return LANES
    streams = any(loop.index in names(a.element) for s, _ in inner for a in accesses(s.body))
    return WIDE if streams else NARROW


def _is_worth_distributing(loop: For) -> bool:
    """Whether what lies between the inner loops is dear, and would vectorize in a loop of its own."""
    between = [s for s in loop.body if not has_long_loop(s)]
    return not allocated(loop) and cost(*expressions(between)) >= MIN_DISTRIBUTED_COST


def _settling(lockstep: Lockstep) -> For | None:
    """In short strips, if some inner loop can end as soon as all their lanes have settled."""
    loop, live = lockstep.loop, scalars.live_after(lockstep.loop.body)
    inner = (s for s in statements(loop.body) if isinstance(s, For) and is_innermost(s))
    masks = {s.index: mask for s in inner if (mask := settling_mask(s, live[id(s)]))}
    active = Var(f"{loop.index.name}.active", INT.strong)

    def watched(s: Stmt, jammed: bool) -> Stmt:
        if not isinstance(s, For) or s.index not in masks:
            return map_blocks(s, lambda body: tuple(watched(x, jammed) for x in body))
        if not jammed:
            note = Assign(active, algebra.cast(masks[s.index], active.type), s.span, "bitwise_or")
            return replace(s, body=(*s.body, note))
        none = algebra.cast(algebra.ZERO, active.type)
        leave = If(Op("equal", (active, none), BOOL), (Jump(True, s.span),), (), s.span)
        return replace(s, body=(Assign(active, none, s.span), *s.body, leave))

    if not masks:
        return None
    lockstep.loop = replace(loop, body=tuple(watched(s, False) for s in loop.body))
    lockstep.varying.add(active)
    outer = _jammed(lockstep, SETTLING)
    return replace(outer, body=tuple(watched(s, True) for s in outer.body))


def _jammed(lockstep: Lockstep, width: int) -> For:
    loop = lockstep.loop
    outer, (low, high) = strips(f"{loop.index.name}.jam", (loop.start, loop.stop), width, loop)
    lane, extent = algebra.sub(loop.index, low), algebra.integer(width)
    stretches = list(lockstep.stretches(loop.body))
    # A scalar needs a value per lane if a stretch leaves it to another, or to its own next run. So do arrays.
    passed = lockstep.private & frozenset().union(*map(scalars.exposed, stretches))
    lanes = {v: _lanes(v) for v in sorted(passed, key=lambda v: v.name)}
    uses = Counter(name for stretch in stretches for name in effects(*stretch).touched)
    local = {buffer for buffer in allocated(loop) if uses[buffer] > 1}

    def widened(e: Expr) -> Expr | None:
        if isinstance(e, Load) and e.buffer in local:
            return Load(replace(e.buffer, ndim=e.buffer.ndim + 1), (*e.indices, lane))
        return None

    def across(stretch: Block) -> Block:
        allocs = [s for s in stretch if isinstance(s, Alloc) and s.buffer in local]
        rest = tuple(s for s in stretch if s not in allocs)
        assigned = scalars.assigned(*rest)
        wanted = scalars.exposed(rest) | assigned - {s.target for s in rest if isinstance(s, Assign)}
        body = (
            *(Assign(v, _joined(v, parts, lane), loop.span) for v, parts in lanes.items() if v in wanted),
            *rewrite_block(rest, widened),
            *(
                Store(Load(part, (lane,)), value, loop.span)
                for v, parts in lanes.items()
                if v in assigned
                for part, value in parts.items()
            ),
        )
        return (
            *(Alloc(replace(s.buffer, ndim=s.buffer.ndim + 1), (*s.shape, extent), s.span) for s in allocs),
            *([replace(loop, start=low, stop=high, body=body)] if body else []),
        )

    arrays = [Alloc(part, (extent,), loop.span) for parts in lanes.values() for part in parts]
    return replace(outer, body=(*outer.body, *arrays, *_ordered(lockstep.expand(loop.body, across), loop)))


def _lanes(variable: Var) -> dict[Buffer, Expr]:
    """The arrays that hold a variable, with what each holds. Complex parts are apart, to save shuffles."""
    return {Buffer(part.name, part.type, 1): value for part, value in parts_of(variable, "lanes").items()}


def _joined(variable: Var, parts: dict[Buffer, Expr], lane: Expr) -> Expr:
    values = tuple(Load(part, (lane,)) for part in parts)
    return Op("complex", values, variable.type) if values[1:] else values[0]


def _ordered(block: Block, lanes: For) -> Block:
    """The loops around lanes may now carry values through the lanes' arrays."""

    def visit(s: Stmt) -> Stmt:
        inside = statements(s.body) if isinstance(s, For) else ()
        around = any(isinstance(inner, For) and inner.index == lanes.index for inner in inside)
        s = map_blocks(s, lambda body: _ordered(body, lanes))
        return replace(s, independent=False) if around and isinstance(s, For) else s

    return tuple(map(visit, block))
