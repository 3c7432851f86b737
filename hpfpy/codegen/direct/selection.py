"""Which host code may be direct."""

from collections.abc import Iterator, Set
from itertools import groupby

from hpfpy.ir.nodes import (
    Assign,
    Block,
    Buffer,
    Const,
    Decide,
    Expr,
    For,
    Host,
    If,
    IsSmall,
    Launch,
    LibraryCall,
    Op,
    Place,
    Python,
    Return,
    Stmt,
    Sum,
    Tasks,
    Var,
    While,
)
from hpfpy.ir.types import INT, OBJECT
from hpfpy.ir.walk import (
    Name,
    blocks,
    defined,
    effects,
    evaluated,
    jumps,
    map_blocks,
    names,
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
            result += simplified(s.orelse)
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


def derived(sources: Set[Name], own: list[Stmt]) -> set[Name]:
    """With the variables that are computed from them."""
    found, assignments = set(sources), [s for s in own if isinstance(s, Assign)]
    while more := {s.target for s in assignments if names(s.value) & found} - found:
        found |= more
    return found


def may_be_direct(loop: Stmt) -> bool:
    """A Python int that may grow by factors in each round stays with the host, where it has no limit."""
    if not isinstance(loop, For | While):
        return False
    own = hosted(simplified((loop,)))
    integers: list[Stmt] = [s for s in own if isinstance(s, Assign) and s.target.type == INT]
    for s in filter(_multiplies, integers):
        if names(*evaluated(s)) & derived(set(defined(s)), integers):
            return False
    return all(map(_fits, own)) and _spare_launches(own) >= 1


def straight_runs(block: Block) -> Iterator[tuple[bool, Block]]:
    """The block in parts, each with whether it may be direct."""
    for is_straight, group in groupby(block, _is_straight):
        run = tuple(group)
        yield is_straight and _spare_launches(hosted(simplified(run))) >= MIN_LAUNCHES, run


def _is_straight(statement: Stmt) -> bool:
    """Outside loops, no Python int may be cut to 64 bits."""
    if isinstance(statement, Decide) or jumps((statement,)):
        return False
    own = hosted(simplified((statement,)))
    return all(_fits(s) and not (isinstance(s, For | While) or _multiplies(s) or _truncates(s)) for s in own)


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


def _multiplies(s: Stmt) -> bool:
    """Whether it could make a Python int that is far larger than its operands."""
    for e in () if isinstance(s, Host) else subexpressions(*evaluated(s)):
        match e:
            case Const() if e.type == INT and abs(e.value) >> 62:
                return True
            case Sum() if any(abs(factor) > 1 and not _is_small(atom) for atom, factor in e.terms):
                return True
            case Op("multiply" | "power" | "left_shift") if e.type == INT and not _is_small(e):
                return True
    return isinstance(s, Assign) and (s.op, s.target.type) == ("multiply", INT)


def _is_small(expr: Expr) -> bool:
    """Whether it is made of extents and indices."""
    raises = any(isinstance(e, Op) and e.name in ("power", "left_shift") for e in subexpressions(expr))
    return not raises and all(isinstance(name, Var) and name.small for name in names(expr))


def _truncates(s: Stmt) -> bool:
    casts = (e for e in subexpressions(*evaluated(s)) if isinstance(e, Op) and e.name == "cast")
    return any(e.type == INT and e.args[0].type.kind in "fu" for e in casts)
