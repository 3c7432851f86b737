"""Propagating constants, scalars and equal extents, and removing dead code."""

from collections import Counter, defaultdict
from dataclasses import replace
from functools import partial

from hpfpy.analysis.integers import is_of_extents
from hpfpy.analysis.scalars import live_after
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Bind,
    Block,
    Check,
    Const,
    Expr,
    For,
    Host,
    If,
    Jump,
    LibraryCall,
    Op,
    Place,
    Stmt,
    Store,
    Var,
    While,
)
from hpfpy.ir.speculation import may_speculate, resists_masking
from hpfpy.ir.types import INT
from hpfpy.ir.walk import (
    Name,
    blocks,
    defined,
    effects,
    evaluated,
    expressions,
    jumps,
    loads,
    map_blocks,
    may_fail,
    names,
    replacing,
    rewrite_block,
    rewrite_statement,
    statements,
    subexpressions,
    trips,
)

# How many statements back a scalar is looked for.
_REACH = 8


def clean(body: Block) -> Block:
    counts = Counter(name for s in statements(body) for name in defined(s))
    constants = {
        s.target: s.value
        for s in statements(body)
        if isinstance(s, Assign) and not s.op and isinstance(s.value, Const) and counts[s.target] == 1
    }
    body = _fold(rewrite_block(body, replacing(constants)) if constants else body)
    body = _sweep(body, _needed(body) - _overwritten(body))
    reads = Counter(e for e in subexpressions(*expressions(body)) if isinstance(e, Var))
    once = {variable for variable, count in reads.items() if count == counts[variable] == 1}
    return _forward(body, once) if once else body


def _forward(block: Block, once: set[Var], in_loop: bool = False) -> Block:
    """In loops, fold each scalar that is assigned and read `once` into a later assignment or store."""
    result: list[Stmt] = []
    for s in block:
        s = map_blocks(s, partial(_forward, once=once, in_loop=in_loop or isinstance(s, For | While)))
        for k in reversed(range(max(len(result) - _REACH, 0), len(result))) if in_loop else ():
            earlier = result[k]
            if not isinstance(s, Assign | Store) or not isinstance(earlier, Assign):
                break
            if earlier.target in once and _can_fold(earlier, result[k + 1 :], s):
                s = rewrite_statement(s, replacing({earlier.target: earlier.value}))
                del result[k]
        result.append(s)
    return tuple(result)


def _can_fold(assign: Assign, between: list[Stmt], use: Assign | Store) -> bool:
    if assign.op or assign.target not in names(use.value) or effects(*between).writes & names(assign.value):
        return False
    # The use might skip a check, or be unchecked itself, as subscripts are.
    checks = may_fail(assign.value) or (assign.target.type == INT and not isinstance(assign.value, Var))
    if isinstance(use, Store) and use.target == assign.value:  # An update, which checks the same subscripts.
        checks = False
    return not checks and assign.target not in names(*loads(use.target, use.value))


def _equate(block: Block) -> Block:
    """After a check that two extents are equal, loop over one of them, so that the loops can fuse."""
    for k, s in enumerate(block):
        match s:
            case Check(Op("equal", (a, b))) if a.type == b.type == INT:
                kept, other = sorted(
                    map(_unclamped, (a, b)), key=lambda e: (not is_of_extents(e), len(repr(e)))
                )
                rest = tuple(_with_extent(later, other, kept) for later in block[k + 1 :])
                if not names(a, b) & effects(*rest).writes:
                    return (*block[: k + 1], *_equate(rest))
    return block


def _unclamped(size: Expr) -> Expr:
    return (
        size.args[0]
        if isinstance(size, Op) and size.name == "greatest" and size.args[1] == algebra.ZERO
        else size
    )


def _with_extent(s: Stmt, old: Expr, new: Expr) -> Stmt:
    if isinstance(s, For) and (s.start, s.stop) == (algebra.ZERO, old):
        s = replace(s, stop=new)
    elif isinstance(s, Alloc):
        s = replace(s, shape=tuple(new if extent == old else extent for extent in s.shape))
    return map_blocks(s, lambda body: tuple(_with_extent(inner, old, new) for inner in body))


def _fold(block: Block, trusted: bool = False) -> Block:
    """In a loop that is `trusted` to be independent, a test may be what keeps two stores apart."""
    result: list[Stmt] = []
    for statement in block:
        inside = trusted or (isinstance(statement, For) and statement.asserted)
        s = map_blocks(statement, partial(_fold, trusted=inside))
        if isinstance(s, If) and isinstance(s.condition, Const):
            result += s.body if s.condition.value else s.orelse
        elif isinstance(s, If) and (check := _raising(s)):
            holds = algebra.negate(s.condition)
            parts = algebra.conjuncts(holds)
            result += [*(replace(check, condition=part) for part in parts), *s.orelse]
        elif (
            isinstance(s, For)
            and (count := algebra.constant(trips(s))) is not None
            and count <= 1
            and not jumps(s.body)
        ):
            result += rewrite_block(s.body, replacing({s.index: s.start})) if count == 1 else ()
        elif isinstance(s, For) and s.independent and not inside:
            result.append(replace(s, body=tuple(_predicated(inner, s.index) for inner in s.body)))
        elif not (isinstance(s, Check) and s.condition == algebra.TRUE or _copies_itself(s)):
            result.append(s)
    return _equate(tuple(result))


def _predicated(s: Stmt, index: Var) -> Stmt:
    """Where stores under a condition would not vectorize, choose between values instead."""
    match s:
        case If(condition, (Store(target, a, op=None),), (Store(other, b, op=None),)) if target == other:
            if resists_masking(a, b) and may_speculate(condition, a, b):
                return Store(target, algebra.select(condition, a, b), s.span)
        case If(condition, (Store(target, value) as store,), ()) if resists_masking(value):
            if index in names(*target.indices) and may_speculate(condition, target, value):
                value = Op(store.op, (target, value), target.type) if store.op else value
                return Store(target, algebra.select(condition, value, target), store.span)
    return s


def _raising(branch: If) -> Check | None:
    match branch.body:
        case (Check(algebra.FALSE) as check,):
            return check
    return None


def _copies_itself(s: Stmt) -> bool:
    return isinstance(s, Assign | Store) and not s.op and s.target == s.value and not may_fail(s.value)


def _needed(body: Block) -> set[int]:
    """The ids of the statements that have an effect, or that those depend on."""
    local = {s.buffer for s in statements(body) if isinstance(s, Alloc)} - {
        source for s in statements(body) if isinstance(s, Bind) for source in s.sources
    }
    definers: dict[Name, list[Stmt]] = defaultdict(list)
    parents: dict[int, Stmt] = {}
    work: list[Stmt] = []
    for s in statements(body):
        parents |= {id(child): s for inner in blocks(s) for child in inner}
        for name in (s.buffer,) if isinstance(s, Place) else defined(s):
            definers[name].append(s)
        stored = s.target.buffer if isinstance(s, Store) else s.buffer if isinstance(s, Place) else None
        effect = isinstance(s, Check | Jump | While | LibraryCall) or (isinstance(s, Host) and not s.pure)
        if effect or (stored and stored not in local) or may_fail(*evaluated(s)):
            work.append(s)
    needed: set[int] = set()
    while work:
        if id(s := work.pop()) not in needed:
            needed.add(id(s))
            work += [parents[id(s)]] if id(s) in parents else []
            for name in names(*evaluated(s), *([s.target] if isinstance(s, Store) else [])):
                work += definers.pop(name, [])
    return needed


def _overwritten(body: Block) -> set[int]:
    """The ids of the assignments of constants that nothing reads."""
    live = live_after(body)
    constants = (s for s in statements(body) if isinstance(s, Assign) and isinstance(s.value, Const))
    # A serial kernel takes in what it hands out.
    handed = effects(*(s for s in statements(body) if isinstance(s, While))).writes
    return {id(s) for s in constants if s.target not in live[id(s)] and s.target not in handed}


def _sweep(block: Block, needed: set[int]) -> Block:
    return tuple(map_blocks(s, lambda body: _sweep(body, needed)) for s in block if id(s) in needed)
