"""Program slices: the part of a region that some added statements depend on."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import accesses, allocated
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
    for buffer in sorted(_stored(block) - wanted, key=lambda buffer: buffer.name):
        if aliases.close(frozenset({buffer})) == {buffer}:
            block = _in_register(block, buffer)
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


def _in_register(block: Block, buffer: Buffer) -> Block:
    """Hold in a variable the element of an array that is an iteration's own, so that it is not stored."""
    found = [access for access in accesses(block) if access.buffer == buffer]
    element, loops = found[0].element, found[0].loops
    variant = effects(*block).writes
    walks = [index for index in element.indices if names(index) & variant]
    own = len(walks) == len(loops) > 0 and all(
        any(not names(algebra.sub(index, loop.index)) & variant for index in walks) for loop in loops
    )
    if not own or any(a.element != element or a.loops != loops for a in found):
        return block
    register, loop = Var(f"{buffer.name}.element", buffer.element), loops[-1]
    overwritten = found[0].writes and found[0].certain and not found[0].op
    before = () if overwritten else (Assign(register, element, loop.span),)

    def visit(body: Block) -> Iterator[Stmt]:
        for s in body:
            if s is loop:
                inner = rewrite_block(loop.body, dict[Expr, Expr]({element: register}).get)
                dead = isinstance(inner[-1], Assign) and inner[-1].target == register
                yield replace(loop, body=before + inner[: len(inner) - dead])
            else:
                yield map_blocks(s, lambda body: tuple(visit(body)))

    return tuple(visit(block))
