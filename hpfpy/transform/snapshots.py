"""Updates in place that read a slice of their own target, as `a -= a[0]` and pivot steps do.

They must read before they store. Copying the slice is enough for that, and lets fusion remove the
temporary that would hold the whole result.
"""

from collections.abc import Iterator
from dataclasses import replace

from hpfpy.analysis.dependence import accesses
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Block, Buffer, Expr, For, Load, Stmt, Store, Var
from hpfpy.ir.walk import enclose, loads, map_blocks, may_fail, names, perfect_nest, rewrite, substitute


def snapshot_slices(block: Block) -> Block:
    result: list[Stmt] = []
    for s, following in zip(block, (*block[1:], None), strict=False):
        result += (following and list(_snapshots(s, following))) or [map_blocks(s, snapshot_slices)]
    return tuple(result)


def _store(nest: Stmt) -> tuple[list[For], Store] | None:
    loops, body = perfect_nest(nest)
    plain = all(loop.start == algebra.ZERO and loop.independent for loop in loops)
    return (loops, body[0]) if loops and plain and len(body) == 1 and isinstance(body[0], Store) else None


def _is_slice(element: Load, indices: set[Var]) -> bool:
    """Whether some of the loops walk it, but not all."""
    return 0 < len(names(*element.indices) & indices) < len(indices) and not loads(*element.indices)


def _snapshots(first: Stmt, second: Stmt) -> Iterator[Stmt]:
    """What replaces `first`, if it fills a temporary that `second` copies into an array that it reads."""
    if not (filling := _store(first)) or not (copying := _store(second)):
        return
    (loops, fill), (_, copy) = filling, copying
    indices = {loop.index for loop in loops}
    taken = [e for e in loads(copy.value) if e.buffer == fill.target.buffer]
    if len(taken) != 1 or may_fail(fill.value) or any(names(loop.stop) & indices for loop in loops):
        return
    pairs = zip(taken[0].indices, fill.target.indices, strict=True)
    target = substitute(copy.target, {index: own for index, own in pairs if isinstance(index, Var)})
    slices = [e for e in dict.fromkeys(loads(fill.value)) if e.buffer == copy.target.buffer and e != target]
    conditional = not all(access.certain for access in accesses((first,)))  # Might skip what does not exist.
    if not slices or conditional or any(not _is_slice(e, indices) for e in slices):
        return
    # The copy that the outermost loop walks comes last, where fusion finds it.
    slices.sort(key=lambda e: loops[0].index in names(*e.indices))
    copies: dict[Expr, Expr] = {}
    for number, element in enumerate(slices):
        own = [
            replace(loop, index=replace(loop.index, name=f"{loop.index.name}_slice{number}"))
            for loop in loops
            if loop.index in names(*element.indices)
        ]
        walked = [loop.index for loop in loops if loop.index in names(*element.indices)]
        buffer = Buffer(f"{fill.target.buffer.name}_slice{number}", element.type, len(own))
        renamed = {old: loop.index for old, loop in zip(walked, own, strict=True)}
        store = Store(Load(buffer, tuple(renamed.values())), substitute(element, renamed), fill.span)
        copies[element] = Load(buffer, tuple(walked))
        yield Alloc(buffer, tuple(loop.stop for loop in own), fill.span)
        yield from enclose(own, (store,))
    yield from enclose(loops, (replace(fill, value=rewrite(fill.value, copies.get)),))
