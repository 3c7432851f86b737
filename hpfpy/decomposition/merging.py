"""Bringing together the regions that share a decomposition, so that they run as one."""

from collections.abc import Callable, Hashable

from hpfpy.analysis.aliases import Aliases
from hpfpy.ir.nodes import Alloc, Assign, Block, Check, Launch, Stmt
from hpfpy.ir.walk import effects, expressions, may_fail, statements

MAX_DISTANCE = 32
"""How many statements a region may overtake."""


def bring_together(block: Block, decomposition: Callable[[Launch], Hashable], aliases: Aliases) -> Block:
    """Move each launch up behind the last one of its `decomposition`, if it is independent of all between.

    Launches whose decomposition is None go with any. A launch takes the allocations just before it along.
    """
    groups: list[tuple[Hashable, list[Stmt]]] = []
    pending: list[Stmt] = []
    for s in block:
        pending.append(s)
        if isinstance(s, Alloc):
            continue
        kind = decomposition(s) if isinstance(s, Launch) else None
        recent = range(len(groups) - 1, max(len(groups) - MAX_DISTANCE, 0) - 1, -1)
        place = next((k + 1 for k in recent if groups[k][0] == kind is not None), len(groups))
        between = groups[place:]
        pays = any(other is not None for other, _ in between)
        if not pays or not _commute(pending, [t for _, group in between for t in group], aliases):
            place = len(groups)
        groups.insert(place, (kind, pending))
        pending = []
    return (*(s for _, group in groups for s in group), *pending)


def _commute(first: list[Stmt], second: list[Stmt], aliases: Aliases) -> bool:
    # Of two errors, the earlier must be the one raised; and host code may guard what follows it.
    if not all(isinstance(s, Launch | Alloc | Assign) for s in second) or _may_raise(first):
        return False
    a, b = effects(*first), effects(*second)
    return not (
        aliases.close(a.writes) & b.touched or aliases.close(b.writes) & a.touched or _may_raise(second)
    )


def _may_raise(block: list[Stmt]) -> bool:
    return may_fail(*expressions(block)) or any(isinstance(s, Check) for s in statements(block))
