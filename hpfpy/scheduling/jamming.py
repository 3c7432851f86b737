"""Unroll-and-jam: running a strip of an independent loop's iterations side by side through its inner loops.

That hides the latency of a recurrence, and gives unit stride to a loop that walks down columns.
"""

from dataclasses import replace

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import carried
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Assign, Block, Buffer, Check, Expr, For, If, Load, Stmt, Store, Var
from hpfpy.ir.walk import effects, loads, map_blocks, names, rewrite_block, statements
from hpfpy.scheduling.blocking import LANES, strips
from hpfpy.scheduling.interchange import STRIDED, is_innermost, is_short, stride_penalty

# The strip's length where its iterations touch neighbouring elements.
WIDE = 128


def jam(block: Block, aliases: Aliases, kept: scalars.Vars) -> Block:
    """`kept` are the variables whose last values the kernel returns."""
    result: list[Stmt] = []
    for statement in block:
        s = map_blocks(statement, lambda body: jam(body, aliases, kept))
        width = _width(s, aliases) if isinstance(s, For) and _can_jam(s, kept) else None
        result.append(_jammed(s, width) if isinstance(s, For) and width else s)
    return tuple(result)


def _is_long(s: Stmt) -> bool:
    return isinstance(s, For) and not is_short(s)


def _can_jam(loop: For, kept: scalars.Vars) -> bool:
    inside = list(statements(loop.body))
    inner = [s for s in inside if isinstance(s, For) and not is_short(s)]
    if not (loop.independent and _is_long(loop) and inner and all(map(is_innermost, inner))):
        return False
    if not all(
        isinstance(s, Assign | Store | For | If | Alloc) or (isinstance(s, Check) and s.soft) for s in inside
    ):
        return False
    if sum(map(_is_long, loop.body)) < len(inner):  # One of them is under a condition.
        return False
    private = scalars.assigned(loop) - scalars.reductions(loop).keys()
    extents = [e for s in inner for e in (s.start, s.stop)] + [
        e for s in loop.body if isinstance(s, Alloc) for e in s.shape
    ]
    varies = names(*extents) & effects(loop).writes or loads(*extents)
    return not varies and not private & (scalars.exposed(loop.body) | kept)


def _width(loop: For, aliases: Aliases) -> int | None:
    inner = [s for s in loop.body if isinstance(s, For) and not is_short(s)]
    contiguous = stride_penalty(loop, loop.body) < STRIDED
    if contiguous and any(stride_penalty(s, s.body) >= STRIDED for s in inner):
        return WIDE
    recurs = [s for s in inner if _is_recurrence(s, aliases)]
    # Strided lanes slow down the loops that were vectorized already, so most of the work must gain.
    weight = sum(1 for _ in statements(recurs)) * 3 >= sum(1 for _ in statements(inner)) * 2
    return (WIDE if contiguous else LANES) if recurs and weight else None


def _is_recurrence(loop: For, aliases: Aliases) -> bool:
    chained = scalars.assigned(loop) & scalars.exposed(loop.body) - scalars.reductions(loop).keys()
    return bool(chained) or not (loop.independent or carried(loop, aliases, updates=False) is None)


def _jammed(loop: For, width: int) -> For:
    outer, (low, high) = strips(f"{loop.index.name}.jam", (loop.start, loop.stop), width, loop)
    lane = algebra.sub(loop.index, low)
    segments: list[Block] = []
    for s in (s for s in loop.body if not isinstance(s, Alloc)):
        joins = bool(segments) and not _is_long(s) and not _is_long(segments[-1][0])
        segments[len(segments) - joins :] = [(*segments[-1], s) if joins else (s,)]
    # A scalar needs a value per lane if one segment, or one inner iteration, leaves it to another.
    bodies = (
        segment[0].body if isinstance(segment[0], For) and _is_long(segment[0]) else segment
        for segment in segments
    )
    passed = (
        scalars.assigned(loop)
        & frozenset().union(*map(scalars.exposed, bodies)) - scalars.reductions(loop).keys()
    )
    lanes = {v: Buffer(f"{v.name}.lanes", v.type, 1) for v in sorted(passed, key=lambda v: v.name)}
    local = {s.buffer: s for s in loop.body if isinstance(s, Alloc)}

    def expanded(e: Expr) -> Expr | None:
        if isinstance(e, Load) and e.buffer in local:
            return Load(replace(e.buffer, ndim=e.buffer.ndim + 1), (*e.indices, lane))
        return Load(lanes[e], (lane,)) if isinstance(e, Var) and e in lanes else None

    def stored(block: Block) -> Block:
        return tuple(
            Store(Load(lanes[s.target], (lane,)), s.value, s.span, s.op)
            if isinstance(s, Assign) and s.target in lanes
            else map_blocks(s, stored)
            for s in block
        )

    def across(block: Block) -> Block:
        return (replace(loop, start=low, stop=high, body=stored(rewrite_block(block, expanded))),)

    extent = algebra.integer(width)
    body: list[Stmt] = [Alloc(buffer, (extent,), loop.span) for buffer in lanes.values()]
    body += [Alloc(replace(b, ndim=b.ndim + 1), (*s.shape, extent), s.span) for b, s in local.items()]
    for first, *rest in segments:
        long = isinstance(first, For) and _is_long(first)
        body += (
            [replace(first, body=across(first.body), independent=False)]
            if long and isinstance(first, For)
            else across((first, *rest))
        )
    return replace(outer, body=(*outer.body, *body))
