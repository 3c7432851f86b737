"""Updating in place: `p = r + beta * p` in a loop needs no new array if nothing else can see the old one.

That spares a stream of memory, and makes every round like the last, so that a steady loop is found at once.
"""

from collections import Counter
from collections.abc import Iterator

from hpfpy.analysis.dependence import accesses
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Bind,
    Block,
    Buffer,
    Expr,
    For,
    Host,
    If,
    Jump,
    Load,
    Place,
    Stmt,
    Store,
    While,
)
from hpfpy.ir.walk import blocks, defined, effects, map_blocks, names, perfect_nest, rewrite_block, statements


def update_in_place(body: Block) -> Block:
    while found := next(_candidates(body), None):
        body = _merged(body, *found)
    return body


def _candidates(body: Block) -> Iterator[tuple[Buffer, Buffer]]:
    """A variable that a loop carries, and a new array that may as well be its own."""
    for place, top in enumerate(body):
        for loop in (s for s in statements((top,)) if isinstance(s, For | While) and s.body):
            for old, new in _pairs(loop.body[-1]):
                if new and _is_last_use(loop.body, old, new) and _is_only_holder(body, place, old):
                    yield old, new


def _pairs(s: Stmt) -> list[tuple[Buffer, Buffer | None]]:
    return list(zip(s.targets, s.sources, strict=True)) if isinstance(s, Bind) else []


def _is_last_use(block: Block, old: Buffer, new: Buffer) -> bool:
    """Whether each element of `old` is dead once that of `new` is stored, on every path through a round."""
    users = [k for k, s in enumerate(block) if new in effects(s).touched]
    if len(users) < 3 or not isinstance(alloc := block[users[0]], Alloc) or alloc.zeroed:
        return False
    earlier, nest, rest = block[users[0] : users[1]], block[users[1]], block[users[1] + 1 :]
    if any(old in s.targets for s in statements(earlier) if isinstance(s, Bind)):
        return False
    return _is_elementwise(nest, old, new) and _only_rebinds(rest, old, new)


def _is_elementwise(nest: Stmt, old: Buffer, new: Buffer) -> bool:
    loops, inner = perfect_nest(nest)
    stores = [k for k, s in enumerate(inner) if new in effects(s).touched]
    if (
        not loops
        or not stores
        or not isinstance(store := inner[stores[0]], Store)
        or store.target.buffer != new
    ):
        return False
    at, variant = store.target.indices, effects(nest).writes
    own = [[k for k, e in enumerate(at) if not names(algebra.sub(e, loop.index)) & variant] for loop in loops]
    found = [access for access in accesses((nest,)) if access.buffer in (old, new)]
    return (
        sorted(own) == [[k] for k in range(len(at))]
        and all(access.element.indices == at for access in found)
        and any(access.buffer == old and not access.conditions for access in found)  # So it is bound.
        and not any(isinstance(s, Bind | Host) for s in statements(inner))
        and old not in effects(nest).writes | effects(*inner[stores[0] + 1 :]).touched
    )


def _only_rebinds(block: Block, old: Buffer, new: Buffer) -> bool:
    """Whether nothing looks at `old`, and control leaves the round only just after it has become `new`."""
    for before, s in zip((None, *block), block, strict=False):
        if isinstance(s, Jump):
            is_fine = before is not None and (old, new) in _pairs(before)
        elif isinstance(s, Bind):
            is_fine = old not in s.sources and (old not in s.targets or (old, new) in _pairs(s))
        elif isinstance(s, If):
            is_fine = old not in names(s.condition) and all(_only_rebinds(b, old, new) for b in blocks(s))
        else:
            is_fine = old not in effects(s).touched
        if not is_fine:
            return False
    return True


def _is_only_holder(body: Block, place: int, old: Buffer) -> bool:
    """Whether, until the statement at `place` ends, `old` names only unshared arrays of one shape."""
    inside = list(statements(body[: place + 1]))
    pairs = [pair for s in inside for pair in _pairs(s)]
    sources = {source for target, source in pairs if target == old and source}
    if any(source in (old, *sources) and target != old for target, source in pairs):
        return False
    if any(isinstance(s, Host | Place) and effects(s).touched & {old, *sources} for s in inside):
        return False
    if any(isinstance(s, For) and s.home for s in inside):
        return False
    allocations = [s for s in inside if isinstance(s, Alloc) and s.buffer in (old, *sources)]
    if Counter(s.buffer for s in allocations) != Counter(sources) or any(t in sources for t, _ in pairs):
        return False
    changing = {name for s in inside if blocks(s) for name in effects(s).writes}
    assigned = Counter(name for s in inside for name in defined(s))
    sizes = names(*allocations[0].shape)
    return (
        len({(s.shape, s.buffer.element) for s in allocations}) == 1
        and not any(name in changing or assigned[name] > 1 for name in sizes)
        and _is_bound_first(body, old)
        and all(_is_handed_on(body, old, source) for source in sources)
    )


def _is_bound_first(body: Block, old: Buffer) -> bool:
    """As a parameter is not."""
    first = next(s for s in statements(body) if not blocks(s) and old in effects(s).touched)
    return isinstance(first, Bind)


def _is_handed_on(body: Block, old: Buffer, source: Buffer) -> bool:
    """Whether `source` is used only from its allocation until, in that block, it becomes `old`."""
    home = next(b for b in _all_blocks(body) if any(isinstance(s, Alloc) and s.buffer == source for s in b))
    users = [s for s in home if source in effects(s).touched]
    own = sum(source in effects(s).touched for s in statements(home) if not blocks(s))
    everywhere = sum(source in effects(s).touched for s in statements(body) if not blocks(s))
    return (
        isinstance(users[0], Alloc)
        and (old, source) in _pairs(users[-1])
        and own == everywhere
        and not _binds_and_stays(tuple(s for s in home if s is not users[-1]), source)
    )


def _binds_and_stays(block: Block, source: Buffer, in_loop: bool = False) -> bool:
    """Whether the array gets a second name, other than on the way out of the block."""
    return any(
        (isinstance(s, Bind) and source in s.sources and (in_loop or not isinstance(then, Jump)))
        or any(_binds_and_stays(inner, source, in_loop or not isinstance(s, If)) for inner in blocks(s))
        for s, then in zip(block, (*block[1:], None), strict=False)
    )


def _all_blocks(block: Block) -> list[Block]:
    return [block, *(inner for s in statements(block) for inner in blocks(s))]


def _merged(body: Block, old: Buffer, new: Buffer) -> Block:
    def without_new(block: Block) -> Block:
        result: list[Stmt] = []
        for s in block:
            if kept := [pair for pair in _pairs(s) if pair != (old, new)]:
                result.append(Bind(tuple(t for t, _ in kept), tuple(b for _, b in kept), s.span))
            elif not isinstance(s, Bind) and not (isinstance(s, Alloc) and s.buffer == new):
                result.append(map_blocks(s, without_new))
        return tuple(result)

    def renamed(e: Expr) -> Expr | None:
        return Load(old, e.indices) if isinstance(e, Load) and e.buffer == new else None

    return rewrite_block(without_new(body), renamed)
