"""Which buffer variables may hold the same array, and which arrays nothing else can reach."""

from collections.abc import Set
from dataclasses import dataclass

from hpfpy.ir.nodes import (
    Alloc,
    Bind,
    Block,
    Buffer,
    For,
    If,
    Jump,
    LibraryCall,
    Place,
    Product,
    Store,
    While,
)
from hpfpy.ir.walk import Name, blocks, evaluated, loads, statements, subexpressions

Pairs = frozenset[frozenset[Buffer]]
_NONE: Pairs = frozenset()


@dataclass(frozen=True)
class Aliases:
    """`private` buffers are allocated here, and only ever loaded from and stored to under that one name."""

    pairs: Pairs
    private: frozenset[Buffer]

    def overlap(self, a: Buffer, b: Buffer) -> bool:
        return a == b or frozenset((a, b)) in self.pairs

    def close(self, names: frozenset[Name]) -> frozenset[Name]:
        """The names, and every other name for their arrays."""
        return names.union(*(pair for pair in self.pairs if pair & names))


def find_aliases(body: Block) -> Aliases:
    everything = list(statements(body))
    handled = {
        e
        for s in everything
        if not isinstance(s, Place | LibraryCall)
        for e in subexpressions(*evaluated(s))
        if isinstance(e, Buffer)
    }
    allocated = {s.buffer for s in everything if isinstance(s, Alloc)}
    found: set[frozenset[Buffer]] = set()
    if any(isinstance(s, Bind) for s in everything):
        _flow(body, _NONE, found, {})
    return Aliases(frozenset(found), frozenset(allocated - handled))


def origins(names: Set[Name], body: Block) -> set[Name]:
    """The names, and those that their arrays may have had before. Swapped buffers are no aliases."""
    binds = [s for s in statements(body) if isinstance(s, Bind)]
    moves = [move for bind in binds for move in zip(bind.targets, bind.sources, strict=True)]
    found = set(names)
    while more := {source for target, source in moves if source and target in found} - found:
        found |= more
    return found


def stored_buffers(body: Block) -> set[Name]:
    """The buffers that are stored into, under their own name or another."""
    return origins({s.target.buffer for s in statements(body) if isinstance(s, Store)}, body)


def _flow(block: Block, pairs: Pairs, found: set[frozenset[Buffer]], jumped: dict[bool, Pairs]) -> Pairs:
    """Follow the pairs through the block, flow-sensitively: swapped buffers never meet.

    `found` collects those that hold where an element is touched, and `jumped` those at a `Jump`, by `leaves`.
    """
    for statement in block:
        if isinstance(statement, Store) or loads(*evaluated(statement)):
            found |= pairs
        match statement:
            case Bind():
                pairs = _rebound(pairs, statement)
            case Alloc():
                pairs = _without(pairs, {statement.buffer})
            case Jump():
                jumped[statement.leaves] |= pairs
                return _NONE
            case If():
                pairs = _NONE.union(*(_flow(arm, pairs, found, jumped) for arm in blocks(statement)))
            case For() | While():
                pairs = _around(statement.body, pairs, found)
            case Product():
                found |= pairs
    return pairs


def _around(body: Block, pairs: Pairs, found: set[frozenset[Buffer]]) -> Pairs:
    local = {s.buffer for s in statements(body) if isinstance(s, Alloc)}
    while True:
        jumped = {True: _NONE, False: _NONE}
        widened = pairs | _without(_flow(body, pairs, found, jumped) | jumped[False], local)
        if widened == pairs:
            return pairs | _without(jumped[True], local)
        pairs = widened


def _without(pairs: Pairs, buffers: set[Buffer]) -> Pairs:
    return frozenset(pair for pair in pairs if not pair & buffers)


def _rebound(pairs: Pairs, bind: Bind) -> Pairs:
    sources = dict(zip(bind.targets, bind.sources, strict=True))
    everyone = {buffer for pair in pairs for buffer in pair} | {s for s in bind.sources if s} | set(sources)
    origin = {buffer: sources.get(buffer, buffer) for buffer in everyone}
    return frozenset(
        frozenset((a, b))
        for a, x in origin.items()
        for b, y in origin.items()
        if a != b and x and y and (x == y or frozenset((x, y)) in pairs)
    )
