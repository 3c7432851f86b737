"""Constant propagation and the removal of dead code."""

from collections import Counter, defaultdict

from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Bind,
    Block,
    Check,
    Const,
    For,
    Host,
    If,
    Jump,
    Place,
    Stmt,
    Store,
    While,
)
from hpfpy.ir.walk import (
    Name,
    blocks,
    defined,
    evaluated,
    jumps,
    map_blocks,
    may_fail,
    names,
    replacing,
    rewrite_block,
    statements,
    trips,
)


def clean(body: Block) -> Block:
    counts = Counter(name for s in statements(body) for name in defined(s))
    constants = {
        s.target: s.value
        for s in statements(body)
        if isinstance(s, Assign) and not s.op and isinstance(s.value, Const) and counts[s.target] == 1
    }
    body = _fold(rewrite_block(body, replacing(constants)) if constants else body)
    return _sweep(body, _needed(body))


def _fold(block: Block) -> Block:
    result: list[Stmt] = []
    for statement in block:
        s = map_blocks(statement, _fold)
        if isinstance(s, If) and isinstance(s.condition, Const):
            result += s.body if s.condition.value else s.orelse
        elif (
            isinstance(s, For)
            and (count := algebra.constant(trips(s))) is not None
            and count <= 1
            and not jumps(s.body)
        ):
            result += rewrite_block(s.body, replacing({s.index: s.start})) if count == 1 else ()
        elif not (isinstance(s, Check) and s.condition == algebra.TRUE or _copies_itself(s)):
            result.append(s)
    return tuple(result)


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
        effect = isinstance(s, Check | Jump | While) or (isinstance(s, Host) and not s.pure)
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


def _sweep(block: Block, needed: set[int]) -> Block:
    return tuple(map_blocks(s, lambda body: _sweep(body, needed)) for s in block if id(s) in needed)
