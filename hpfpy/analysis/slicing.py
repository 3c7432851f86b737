"""Program slices: the part of a region that some added statements depend on."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import Access, accesses, allocated
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Block, Buffer, Check, Expr, For, If, Stmt, Store, Var, While
from hpfpy.ir.walk import (
    Name,
    defined,
    effects,
    evaluated,
    jumps,
    loads,
    map_blocks,
    names,
    rewrite_block,
    statements,
)


def preceded(block: Block, added: Callable[[Stmt], Iterable[Stmt]]) -> Block:
    """Put `added(s)` before each statement s, at any depth."""
    return tuple(new for s in block for new in (*added(s), map_blocks(s, lambda body: preceded(body, added))))


def backward_slice(block: Block, outputs: Iterable[Name], aliases: Aliases) -> Block | None:
    """The statements that compute `outputs`. None if they read an array that the rest of the block writes."""
    wanted = set(outputs)
    block = _in_registers(block, {b for b in _stored(block) - wanted if aliases.close(frozenset({b})) == {b}})
    written = aliases.close(frozenset(_stored(block) - wanted))
    needed: set[Name] = set()
    while not wanted <= needed:
        needed |= wanted
        kept = _kept(block, needed)
        wanted = names(*(expr for s in statements(kept) for expr in evaluated(s)))
        if wanted & written:
            return None
    return _kept(block, needed)


def _stored(block: Block) -> set[Buffer]:
    return {s.target.buffer for s in statements(block) if isinstance(s, Store)} - allocated(*block)


def _kept(block: Block, needed: set[Name]) -> Block:
    """A loop that stays keeps its jumps."""
    return tuple(
        map_blocks(s, lambda body: _kept(body, needed))
        for s in block
        if _computes(s, needed) or jumps((s,)) or any(_protects(inner, needed) for inner in _unlooped(s))
    )


def _unlooped(statement: Stmt) -> Iterator[Stmt]:
    yield statement
    for s in statement.body + statement.orelse if isinstance(statement, If) else ():
        yield from _unlooped(s)


def _computes(statement: Stmt, needed: set[Name]) -> bool:
    return any(
        name in needed
        for s in statements((statement,))
        if not isinstance(s, For | While)
        for name in defined(s)
    )


def _protects(s: Stmt, needed: set[Name]) -> bool:
    """Whether it is a check on which the slice may rely for the range of its subscripts."""
    if not isinstance(s, Check) or s.soft:
        return False
    return bool(names(s.condition) & needed) and all(e.buffer in needed for e in loads(s.condition))


def _is_own(found: list[Access], variant: frozenset[Name]) -> bool:
    """Whether each iteration touches one element, which no other does."""
    element, loops = found[0].element, found[0].loops
    walks = [index for index in element.indices if names(index) & variant]
    own = len(walks) == len(loops) > 0 and all(
        any(not names(algebra.sub(index, loop.index)) & variant for index in walks) for loop in loops
    )
    return own and all(a.element == element and a.loops == loops for a in found)


def _in_registers(block: Block, buffers: set[Buffer]) -> Block:
    """Hold in variables the elements of those arrays that are an iteration's own, so that none is stored."""
    uses: dict[Buffer, list[Access]] = {}
    for access in (access for access in accesses(block) if access.buffer in buffers):
        uses.setdefault(access.buffer, []).append(access)
    variant = effects(*block).writes
    firsts = [found[0] for found in uses.values() if _is_own(found, variant)]

    def held(s: Stmt) -> Stmt:
        own = [first for first in firsts if first.loops[-1] is s]
        s = map_blocks(s, lambda body: tuple(map(held, body)))
        if not own or not isinstance(s, For):
            return s
        registers = {
            first.element: Var(f"{first.buffer.name}.element", first.buffer.element) for first in own
        }
        read = (first.element for first in own if not (first.writes and first.certain and not first.op))
        body = list(rewrite_block(s.body, dict[Expr, Expr](registers.items()).get))
        while body and isinstance(body[-1], Assign) and body[-1].target in registers.values():
            body.pop()
        return replace(s, body=(*(Assign(registers[element], element, s.span) for element in read), *body))

    return tuple(map(held, block))
