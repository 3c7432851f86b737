"""Which buffer variables may hold the same array, and which arrays nothing else can reach."""

from dataclasses import dataclass

from hpfpy.ir.nodes import Alloc, Bind, Block, Buffer, For, If, Jump, Place, While
from hpfpy.ir.walk import Name, evaluated, statements, subexpressions

Pairs = frozenset[frozenset[Buffer]]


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
        if not isinstance(s, Place)
        for e in subexpressions(*evaluated(s))
        if isinstance(e, Buffer)
    }
    allocated = {s.buffer for s in everything if isinstance(s, Alloc)}
    found: set[frozenset[Buffer]] = set()
    if any(isinstance(s, Bind) for s in everything):
        _flow(body, frozenset(), found, [])
    return Aliases(frozenset(found), frozenset(allocated - handled))


def _flow(block: Block, pairs: Pairs, found: set[frozenset[Buffer]], jumped: list[Pairs]) -> Pairs:
    """Follow the pairs through the block, flow-sensitively: swapped buffers never meet."""
    for statement in block:
        match statement:
            case Bind():
                pairs = _rebound(pairs, statement)
            case Alloc():
                pairs = _without(pairs, {statement.buffer})
            case Jump():
                jumped.append(pairs)
            case If():
                pairs = _flow(statement.body, pairs, found, jumped) | _flow(
                    statement.orelse, pairs, found, jumped
                )
            case For() | While():
                local = {s.buffer for s in statements(statement.body) if isinstance(s, Alloc)}
                while True:
                    ends: list[Pairs] = []
                    ends.append(_flow(statement.body, pairs, found, ends))
                    widened = pairs | _without(frozenset().union(*ends), local)
                    if widened == pairs:
                        break
                    pairs = widened
            case _:
                found |= pairs
    return pairs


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
