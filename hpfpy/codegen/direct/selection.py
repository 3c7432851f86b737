"""Which host code may be direct."""

from collections.abc import Iterator
from itertools import groupby, takewhile

from hpfpy.analysis.integers import grows, may_overflow
from hpfpy.codegen.notes import is_noted
from hpfpy.ir.nodes import (
    BEYOND,
    Append,
    Block,
    Buffer,
    Check,
    Decide,
    Expr,
    For,
    Host,
    If,
    IsSmall,
    Launch,
    LibraryCall,
    Place,
    Python,
    Return,
    Stmt,
    Tasks,
    While,
)
from hpfpy.ir.types import OBJECT
from hpfpy.ir.walk import (
    blocks,
    defined,
    effects,
    evaluated,
    jumps,
    map_blocks,
    names,
    statements,
    subexpressions,
)
from hpfpy_runtime.execute.direct import MAX_AXES

MIN_LAUNCHES = 3
"""Outside loops, fewer than this would not repay the way into C and back."""


def simplified(block: Block) -> Block:
    """Where the runtime chooses among ways to the same values, with only the plain one."""
    result: list[Stmt] = []
    for s in block:
        if isinstance(s, If) and _has(Python, s.condition):
            is_graph = any(isinstance(other, Tasks) and not other.graph.optional for other in s.orelse)
            result += simplified(s.body if is_graph else s.orelse)
        elif isinstance(s, Tasks):
            result += s.body if s.graph.optional else (s,)
        elif not isinstance(s, Decide):
            result.append(map_blocks(s, simplified))
    return tuple(result)


def without_serial_copies(block: Block) -> Block:
    """Direct code serves for small sizes as well, and takes far less compiling."""
    result: list[Stmt] = []
    for s in block:
        if isinstance(s, If) and _has(IsSmall, s.condition) and any(map(may_be_direct, s.orelse)):
            result += without_serial_copies(s.orelse)
        else:
            result.append(map_blocks(s, without_serial_copies))
    return tuple(result)


def nested(block: Block, loops: tuple[For, ...] = ()) -> Iterator[tuple[Stmt, tuple[For, ...]]]:
    """The statements, but for those inside launches, each with the loops around it."""
    for s in block:
        yield s, loops
        for inner in () if isinstance(s, Launch) else blocks(s):
            yield from nested(inner, (*loops, s) if isinstance(s, For) else loops)


def hosted(block: Block) -> list[Stmt]:
    return [s for s, _ in nested(block)]


def may_be_direct(loop: Stmt) -> bool:
    if not isinstance(loop, For | While):
        return False
    own = hosted(simplified((loop,)))
    # A loop of numbers would be one kernel, if it did not append to a list.
    notes = any(isinstance(s, Append) and is_noted(s) for s in own)
    return all(map(_fits, own)) and not grows(own) and _spare_launches(own) + notes >= 1


def straight_runs(block: Block) -> list[tuple[bool, Block]]:
    """The block in parts, each with whether it may be direct.

    A decision of layouts starts a new part, unless all that it is for would be too short by itself.
    """
    groups = [(is_straight, tuple(group)) for is_straight, group in groupby(block, _is_straight)]
    runs: list[tuple[bool, Block]] = []
    for k, (is_straight, run) in enumerate(groups):
        count = _spare_launches(hosted(simplified(run))) if is_straight else 0
        if 0 < count < MIN_LAUNCHES and len(runs) > 1 and runs[-2][0] and _is_decided_alone(groups[k - 1 :]):
            runs[-2:] = [(True, runs[-2][1] + runs[-1][1] + run)]
        else:
            runs.append((count >= MIN_LAUNCHES, run))
    return runs


def _is_decided_alone(groups: list[tuple[bool, Block]]) -> bool:
    """Whether the first group is a decision, which is for no launch after the second."""
    later = takewhile(lambda s: not isinstance(s, Decide), (s for _, run in groups[2:] for s in run))
    is_last = not any(isinstance(s, Launch | Tasks) for s in statements(later))
    return is_last and all(isinstance(s, Decide) for s in groups[0][1])


def may_be_whole(block: Block, is_repeatable: bool) -> bool:
    """If a number outgrows C, Python can make the call again, as long as that `is_repeatable`."""
    own = [s for s in hosted(block) if not isinstance(s, Return)]
    loops = (s for s in own if isinstance(s, For | While))
    if any(grows(hosted((loop,))) for loop in loops) or not all(map(_fits, own)):
        return False
    return is_repeatable or not any(map(_may_pass_c, statements(block)))


def _may_pass_c(s: Stmt) -> bool:
    return (isinstance(s, Check) and s.error == BEYOND) or (not isinstance(s, Host) and may_overflow(s))


def _is_straight(statement: Stmt) -> bool:
    """Outside loops, no Python int may be cut to 64 bits."""
    if isinstance(statement, Decide) or jumps((statement,)):
        return False
    own = hosted(simplified((statement,)))
    return all(_fits(s) and not (isinstance(s, For | While) or may_overflow(s)) for s in own)


def _spare_launches(own: list[Stmt]) -> int:
    """A call of a library takes longer from direct code, by about what a launch saves."""
    return sum(isinstance(s, Launch) - isinstance(s, LibraryCall) for s in own)


def _has(kind: type, *exprs: Expr) -> bool:
    return any(isinstance(e, kind) for e in subexpressions(*exprs))


def _fits(s: Stmt) -> bool:
    if isinstance(s, Host):
        is_plain = isinstance(s, LibraryCall) or not (s.targets or isinstance(s, Return))
    else:
        is_plain = not isinstance(s, Tasks | Place) and not _has(Python, *evaluated(s))
    named = effects(s).touched if isinstance(s, Launch) else {*names(*evaluated(s)), *defined(s)}
    return is_plain and all(n.ndim <= MAX_AXES if isinstance(n, Buffer) else n.type != OBJECT for n in named)
