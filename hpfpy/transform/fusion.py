"""Loop fusion, which brings a temporary's uses next to its definition and makes one pass of many."""

from dataclasses import dataclass, replace
from functools import cached_property

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import Dependences, accesses, accumulators
from hpfpy.analysis.parallel import obstacle
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Bind,
    Block,
    Buffer,
    Check,
    For,
    Host,
    If,
    LibraryCall,
    Place,
    Product,
    Stmt,
    Store,
)
from hpfpy.ir.operations import cost
from hpfpy.ir.walk import (
    Effects,
    Name,
    can_raise,
    effects,
    expressions,
    loads,
    map_blocks,
    names,
    perfect_nest,
    replacing,
    rewrite_block,
    statements,
    trips,
)

# How many loops back a partner is looked for, and how many stores one loop may end up with.
WINDOW, MAX_STORES = 10, 48
# Work that is worth a pass of its own, on all threads, rather than a place in a loop that has only one.
THREADED_COST = 16


def needs_one_thread(*block: Stmt) -> bool:
    """Whether it stores through an index array, so that its stores must keep their order."""
    stores = (a for a in accesses(block) if a.writes and not a.op and a.loops)
    return any(a.loops[-1].index in names(*loads(*a.element.indices)) for a in stores)


def _scatters(loop: For) -> bool:
    return any(a.writes and loads(*a.element.indices) for a in accesses((loop,)))


def _searches(loop: For) -> bool:
    """Whether a loop inside it reads where its last step has led, which is quick only side by side."""
    inner = (s for s in statements(loop.body) if isinstance(s, For))
    return any(
        scalars.assigned(*s.body) & names(*(i for e in loads(*expressions(s.body)) for i in e.indices))
        and scalars.assigned(*s.body) & scalars.exposed(s.body) - scalars.reductions(s).keys()
        for s in inner
    )


@dataclass
class _Entry:
    statement: Stmt
    aliases: Aliases

    @cached_property
    def effects(self) -> Effects:
        done = effects(self.statement)
        placed = {self.statement.buffer} if isinstance(self.statement, Place) else set()
        return replace(
            done, reads=self.aliases.close(done.reads), writes=self.aliases.close(done.writes | placed)
        )

    @cached_property
    def stores(self) -> int:
        return sum(isinstance(s, Store) for s in statements((self.statement,)))

    @cached_property
    def fusible(self) -> bool:
        """Only parallel loops are fused, so that fusion never costs parallelism."""
        loop = self.statement
        if not isinstance(loop, For) or any(
            isinstance(s, Host | Bind | Place | Product) for s in statements(loop.body)
        ):
            return False
        return not effects(*loop.body).jumps and obstacle(loop, self.aliases) is None

    @cached_property
    def axes(self) -> dict[Buffer, set[int]]:
        """The axes of each array that the loop walks."""
        found: dict[Buffer, set[int]] = {}
        for access in accesses((self.statement,)):
            for axis, subscript in enumerate(access.element.indices):
                if access.loops[0].index in names(subscript):
                    found.setdefault(access.buffer, set()).add(axis)
        return found

    @cached_property
    def guards(self) -> bool:
        """Whether it may stop the function before a later loop runs on sizes that do not fit."""
        inside = statements((self.statement,))
        return not isinstance(self.statement, For) and any(isinstance(s, Check) for s in inside)

    @cached_property
    def fails(self) -> bool:
        return isinstance(self.statement, For) and any(map(can_raise, statements((self.statement,))))

    def blocks(self, later: "_Entry") -> bool:
        a, b = self.effects, later.effects
        return bool(a.writes & (b.reads | b.writes) or a.reads & b.writes)


def fuse(block: Block, aliases: Aliases, whole_nests: bool, given: frozenset[Name] = frozenset()) -> Block:
    """Fuse parallel loops of equal length that share an array and have no dependence between different
    iterations. With `whole_nests`, only where all levels fuse, which keeps every axis splittable.

    Outside loops, a store into one of the `given` arrays does not change places with what may fail.
    """
    done: list[_Entry] = []
    for statement in block:
        done.append(_Entry(statement, aliases))
        position: int | None = len(done) - 1
        while position is not None and done[position].fusible:
            position = _join(done, position, whole_nests, given)

    def inside(s: Stmt) -> Stmt:
        still = given if isinstance(s, If) else frozenset()
        return map_blocks(s, lambda body: fuse(body, aliases, whole_nests, still))

    return tuple(inside(entry.statement) for entry in done)


def _join(done: list[_Entry], position: int, whole_nests: bool, given: frozenset[Name]) -> int | None:
    """Move a loop up into a partner, with the allocations, scalars and checks that it needs.

    Returns where the fused loop stands, or None if there is no partner.
    """
    loop = done[position]
    dragged: list[int] = []
    passed = 0
    for k in reversed(range(position)):
        entry = done[k]
        needed = any(entry.blocks(done[n]) for n in dragged)
        if entry.effects.opaque or entry.effects.jumps or passed > WINDOW:
            return None
        if entry.effects.writes & given and any(done[n].guards for n in dragged):
            return None
        calls = [s for s in statements((entry.statement,)) if isinstance(s, LibraryCall)]
        moving = statements(done[n].statement for n in (position, *dragged))
        if calls and any(map(can_raise, moving)):  # A draw moves its generator on.
            return None
        if loop.effects.writes & given and any(call.raises for call in calls):
            return None
        if entry.fusible and not needed and (fused := _fused(entry, loop, whole_nests)):
            rest = [done[n] for n in range(k + 1, position) if n not in dragged]
            joined = _Entry(fused, loop.aliases)
            joined.fusible = True
            done[k : position + 1] = [*(done[n] for n in reversed(dragged)), joined, *rest]
            return k + len(dragged)
        if any(a.effects.writes & given and b.fails for a, b in ((entry, loop), (loop, entry))):
            return None
        if needed or entry.guards or entry.blocks(loop):
            if not (isinstance(entry.statement, Alloc | Assign | Check | Place) or _fills(entry.statement)):
                return None
            dragged.append(k)
        passed += isinstance(entry.statement, For)
    return None


def _fills(statement: Stmt) -> bool:
    """Whether it only sets an array to a constant, as before an accumulation."""
    _, body = perfect_nest(statement)
    return (
        len(body) == 1
        and isinstance(body[0], Store)
        and not any(isinstance(n, Buffer) for n in effects(statement).reads)
    )


def _fused(first: _Entry, second: _Entry, whole_nests: bool) -> For | None:
    a, b = first.statement, second.statement
    assert isinstance(a, For) and isinstance(b, For)
    shared = first.effects.touched & second.effects.touched
    # Two reductions in one loop share a collective, even if they share no array.
    pays = any(isinstance(name, Buffer) for name in shared) or (
        scalars.reductions(a) and scalars.reductions(b)
    )
    if (
        algebra.size(trips(a)) != algebra.size(trips(b))
        or not pays
        or first.stores + second.stores > MAX_STORES
    ):
        return None
    if (scalars.assigned(a) | scalars.assigned(b)) & shared - scalars.reductions(a, b).keys():
        return None
    serial = [needs_one_thread(loop) for loop in (a, b)]
    if any(serial) and not all(serial) and cost(*expressions((b if serial[0] else a).body)) >= THREADED_COST:
        return None
    if _scatters(b) and _searches(a) and not _scatters(a):
        return None
    # One loop cannot be split along two axes of an array.
    if any(not axes & second.axes.get(buffer, axes) for buffer, axes in first.axes.items()):
        return None
    test = Dependences(first.aliases, a, b)
    here, there = algebra.sub(a.index, a.start), algebra.sub(b.index, b.start)
    ours, theirs = list(accesses((a,))), list(accesses((b,)))
    # Updates through index arrays commute, and each loop has to combine the ranks' parts anyway.
    scattered = accumulators(ours + theirs, first.aliases) - {
        access.buffer for access in ours + theirs if not loads(*access.element.indices)
    }
    if any(
        x.buffer not in scattered and test.crosses(x, y, here, there) for x, y in test.pairs(ours, theirs)
    ):
        return None
    moved = rewrite_block(b.body, replacing({b.index: algebra.add(here, b.start)}))
    loop = replace(
        a, body=a.body + moved, independent=a.independent and b.independent, asserted=a.asserted or b.asserted
    )
    if whole_nests and sum(isinstance(s, For) for s in fuse(loop.body, first.aliases, True)) > 1:
        return None
    return loop
