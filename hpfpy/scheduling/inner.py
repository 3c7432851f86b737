"""Preparing a kernel's innermost loops for the C compiler's vectorizer."""

from dataclasses import replace

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import Dependences, accesses, allocated, carried
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Block, Expr, For, If, Launch, Load, Op, Stmt, Store, Var, While
from hpfpy.ir.operations import identity
from hpfpy.ir.types import INT
from hpfpy.ir.walk import (
    effects,
    expressions,
    jumps,
    map_blocks,
    may_fail,
    names,
    rewrite_block,
    statements,
    subexpressions,
)
from hpfpy.scheduling.interchange import is_short


def box_bounds(dim: int) -> tuple[Var, Var]:
    return Var(f".lo{dim}", INT, small=True), Var(f".hi{dim}", INT, small=True)


def is_innermost(loop: For) -> bool:
    """Short loops are unrolled, and do not count."""
    inner = (s for s in statements(loop.body) if isinstance(s, For | While))
    return not is_short(loop) and all(isinstance(s, For) and is_short(s) for s in inner)


def prepare(launch: Launch, aliases: Aliases) -> Block:
    """The kernel's code: its split loops confined to the box, and its inner loops made plain."""
    shifts = {index: (k, shift) for k, dim in enumerate(launch.dims) for index, shift in dim.shifts}

    def visit(block: Block) -> Block:
        result: list[Stmt] = []
        for statement in block:
            s = map_blocks(statement, visit)
            if isinstance(s, For) and s.index in shifts:
                k, shift = shifts[s.index]
                low, high = (algebra.sub(bound, shift) for bound in box_bounds(k))
                dim = launch.dims[k]
                start = low if algebra.add(s.start, shift) == dim.start else algebra.greatest(s.start, low)
                stop = high if algebra.add(s.stop, shift) == dim.stop else algebra.least(s.stop, high)
                s = replace(s, start=start, stop=stop)
            if isinstance(s, For) and is_innermost(s) and not jumps(s.body):
                result += _with_registers(s, aliases)
            else:
                result.append(s)
        return tuple(result)

    return visit(launch.body)


def _with_registers(loop: For, aliases: Aliases) -> Block:
    """Keep in variables the elements that the whole loop reads, or accumulates into."""
    test, found = Dependences(aliases, loop), list(accesses((loop,)))
    local = allocated(loop)
    registers: dict[Expr, Var] = {}
    before: list[Stmt] = []
    after: list[Stmt] = []
    for access in found:
        element = access.element
        if (
            element in registers
            or access.buffer in local
            or names(*element.indices) & test.variant
            or may_fail(element)
        ):
            continue
        others = [
            a for a in found if aliases.overlap(a.buffer, access.buffer) and (a.writes or access.writes)
        ]
        others = [a for a in others if not (access.op and a.op == access.op and a.element == element)]
        if not (access.certain or access.op and access.buffer in aliases.private) or (
            access.writes and not access.op
        ):
            continue
        if any(test.meets(access, other) for other in others):
            continue
        registers[element] = register = Var(
            f"{access.buffer.name}.{loop.index.name}.{len(registers)}", element.type
        )
        before.append(
            Assign(register, identity(access.op, element.type) if access.op else element, loop.span)
        )
        after += [Store(element, register, loop.span, access.op)] if access.op else []
    loop = replace(
        loop, body=rewrite_block(loop.body, lambda e: registers.get(e) if isinstance(e, Load) else None)
    )
    if after and not loop.independent:
        loop = replace(loop, independent=carried(loop, aliases) is None)
    body = (*before, *_interior_first(loop), *after)
    return (If(algebra.lt(loop.start, loop.stop), body, (), loop.span),) if registers else body


def _interior_first(loop: For) -> Block:
    """Split off the stretch in which no subscript wraps or clamps, so that it runs at unit stride."""
    variant = effects(loop).writes
    plain: dict[Expr, Expr] = {}
    first, end = loop.start, loop.stop
    for e in subexpressions(
        *expressions(loop.body), *(s.target for s in statements(loop.body) if isinstance(s, Store))
    ):
        if (
            not isinstance(e, Op)
            or e.type != INT
            or e.name not in ("index", "remainder", "greatest", "least")
        ):
            continue
        moving, limit = (
            e.args if e.name in ("index", "remainder") or loop.index in names(e.args[0]) else e.args[::-1]
        )
        offset = algebra.sub(moving, loop.index)
        if (
            e not in plain
            and not names(offset, limit) & variant
            and not may_fail(offset, limit)
            and loop.index in names(moving)
        ):
            if (
                e.name == "remainder"
                and algebra.constant(limit) is not None
                and (algebra.constant(limit) or 0) < 32
            ):
                continue
            plain[e] = moving
            if e.name != "least":
                first = algebra.greatest(first, algebra.sub(limit if e.name == "greatest" else 0, offset))
            if e.name != "greatest":
                end = algebra.least(end, algebra.sub(algebra.add(limit, int(e.name == "least")), offset))
    if not plain or not loop.independent or scalars.assigned(*(s for s in loop.body if isinstance(s, If))):
        return (loop,)
    low, high = (Var(f"{loop.index.name}.{name}", INT, small=True) for name in ("first", "end"))
    return (
        Assign(low, algebra.least(first, algebra.greatest(loop.stop, loop.start)), loop.span),
        Assign(high, algebra.greatest(end, low), loop.span),
        replace(loop, stop=low, independent=False),
        replace(loop, start=low, stop=high, body=rewrite_block(loop.body, plain.get)),
        replace(loop, start=high, independent=False),
    )
