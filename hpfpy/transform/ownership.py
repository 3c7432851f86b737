"""Scatters on threads, by the owner-computes rule.

Where two positions store into one element the later must win, so positions cannot simply be shared out.
Instead each thread goes through all of them in order, and makes only the stores that land in its own rows.
"""

from collections.abc import Set
from dataclasses import replace

from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import accesses, allocated
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Block, Buffer, Dim, Expr, For, If, Launch, Stmt, Store
from hpfpy.ir.walk import effects, map_blocks, names
from hpfpy.transform.blocking import Bounds, box_bounds


def by_owner(launch: Launch, aliases: Aliases) -> Launch | None:
    """The launch with one more dim: the rows that it may store into. None if it does more than store."""
    found, local = list(accesses(launch.body)), allocated(*launch.body)
    stored = {access.buffer for access in found if access.writes and access.buffer not in local}
    read = {access.buffer for access in found if not access.writes}
    if launch.results or not aliases.close(frozenset(stored)).isdisjoint(read):
        return None
    if not all(buffer.ndim for buffer in stored):
        return None
    rows = box_bounds(len(launch.dims))
    dims = (*launch.dims, Dim((), *rows, frozenset()))
    return replace(launch, body=_filtered(launch.body, stored, rows), dims=dims)


def _filtered(block: Block, stored: Set[Buffer], rows: Bounds) -> Block:
    result: list[Stmt] = []
    for statement in block:
        s = map_blocks(statement, lambda body: _filtered(body, stored, rows))
        if isinstance(s, Store) and s.target.buffer in stored:
            row = s.target.indices[0]
            s = If(algebra.both(algebra.le(rows[0], row), algebra.lt(row, rows[1])), (s,), (), s.span)
        elif isinstance(s, For):
            s = _hoisted(s, rows[0])
        match result[-1:], s:
            case [If(test, body, ())], If(same, more, ()) if test == same and rows[0] in names(test):
                result[-1] = If(test, body + more, (), s.span)  # Stores change nothing that is read.
            case _:
                result.append(s)
    return tuple(result)


def _hoisted(loop: For, first_row: Expr) -> Stmt:
    """Test once for a loop that stays in one row."""
    match loop.body:
        case [If(test, body, ())] if first_row in names(test) and not names(test) & effects(loop).writes:
            entered = algebra.both(algebra.lt(loop.start, loop.stop), test)
            return If(entered, (replace(loop, body=body),), (), loop.span)
    return loop
