"""Removing temporaries: by substituting their definitions, or by contracting them into a loop."""

from collections import defaultdict
from dataclasses import dataclass, replace

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import Access, Dependences, accesses
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Block,
    Buffer,
    Check,
    Expr,
    For,
    Host,
    If,
    LibraryCall,
    Load,
    Place,
    Product,
    Stmt,
    Store,
    Var,
    While,
)
from hpfpy.ir.operations import cost
from hpfpy.ir.walk import (
    Effects,
    Name,
    effects,
    loads,
    map_blocks,
    may_fail,
    names,
    perfect_nest,
    rewrite_block,
    rewrite_statement,
    statements,
    subexpressions,
    substitute,
    trips,
)
from hpfpy.transform.fusion import THREADED_COST, needs_one_thread
from hpfpy.transform.interchange import MAX_SHORT, is_short

# A definition this cheap is recomputed at every use. None grows past the given number of nodes.
CHEAP_COST, MAX_NODES = 4, 400
# Storing an array and reading it again costs about as much as this, for each element.
PASS_COST = 10
_SECOND = ("ValueError", "IndexError")


@dataclass(frozen=True)
class _Definition:
    """`buffer[indices] = value`, for every element."""

    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr
    loops: list[For]

    def at(self, expr: Expr) -> Expr | None:
        if not isinstance(expr, Load) or expr.buffer != self.buffer:
            return None
        return substitute(
            self.value, {v: e for v, e in zip(self.indices, expr.indices, strict=True) if isinstance(v, Var)}
        )

    @property
    def is_cheap(self) -> bool:
        """Recomputing costs less than the memory traffic that it saves."""
        if not loads(self.value) and all(is_short(loop) for loop in self.loops) and self.loops:
            return (
                not may_fail(self.value) and cost(self.value) <= 2 * MAX_SHORT
            )  # A table, which unrolling folds.
        streams = [
            e for e in set(loads(self.value)) if len(names(*e.indices) & set(self.indices)) >= len(self.loops)
        ]
        difference = cost(self.value) == 1 and len({e.buffer for e in streams}) == 1
        return (
            cost(self.value) <= CHEAP_COST and (len(streams) <= 1 or difference) and not may_fail(self.value)
        )


def definition_of(alloc: Alloc, statement: Stmt) -> _Definition | None:
    loops, body = perfect_nest(statement)
    if len(body) != 1 or not isinstance(store := body[0], Store) or store.op:
        return None
    spans: dict[Expr, Expr] = {loop.index: loop.stop for loop in loops if loop.start == algebra.ZERO}
    covered = [
        spans.pop(index, algebra.ONE if index == algebra.ZERO else None) for index in store.target.indices
    ]
    if spans or len(loops) > len(covered) or alloc.buffer in names(store.value):
        return None
    if any(
        c is None or algebra.size(c) != algebra.size(e) for c, e in zip(covered, alloc.shape, strict=True)
    ):
        return None
    return _Definition(alloc.buffer, store.target.indices, store.value, loops)


def substitute_temporaries(block: Block, aliases: Aliases, given: frozenset[Name] = frozenset()) -> Block:
    """Replace reads of a temporary by its definition, where that is legal and pays.

    Outside loops, what may fail stays before a later store into one of the `given` arrays.
    """

    def inside(s: Stmt) -> Stmt:
        still = given if isinstance(s, If) else frozenset()
        return map_blocks(s, lambda inner: substitute_temporaries(inner, aliases, still))

    block = tuple(map(inside, block))
    # Each substitution brings reads of other temporaries together, which may then go too.
    while any(isinstance(s, Alloc) for s in block):
        if len(fewer := _substituted(block, aliases, given)) == len(block):
            break
        block = fewer
    return block


def _substituted(block: Block, aliases: Aliases, given: frozenset[Name]) -> Block:
    body: list[Stmt | None] = list(block)
    summary = [effects(s) for s in body if s]
    readers, writers = defaultdict[Name, list[int]](list), defaultdict[Name, list[int]](list)
    for k, done in enumerate(summary):
        for table, touched in ((readers, done.reads), (writers, done.writes)):
            for name in touched:
                table[name].append(k)
    candidates = [
        (s, writers[s.buffer]) for s in block if isinstance(s, Alloc) and s.buffer in aliases.private
    ]
    for alloc, (born, written) in sorted(
        ((a, w) for a, w in candidates if len(w) == 2), key=lambda pair: pair[1][1]
    ):
        uses = readers[alloc.buffer]
        producer = body[written]
        definition = producer and uses and uses[0] > written and definition_of(alloc, producer)
        consumers = [s for k in uses if (s := body[k])]
        if not definition or not _pays(definition, consumers):
            continue
        inputs = aliases.close(frozenset(names(definition.value) - set(definition.indices)))
        if any(_disturbs(done, inputs, aliases) for done in summary[written + 1 : uses[-1]]):
            continue
        if may_fail(definition.value) and _shows(block[written + 1 : uses[-1]], given, aliases):
            continue
        rewritten = [rewrite_statement(s, definition.at) for s in consumers]
        if _disturbs(summary[uses[-1]], inputs, aliases) and not _reads_before_writing(
            rewritten[-1], aliases
        ):
            continue
        body[born] = body[written] = None
        for k, statement in zip(uses, rewritten, strict=True):
            body[k] = statement
    return tuple(s for s in body if s)


def _shows(block: Block, given: frozenset[Name], aliases: Aliases) -> bool:
    """Whether the program could tell that it ran before a bad subscript was noticed."""
    done, inside = effects(*block), statements(block)
    # Extents that do not agree would be a second fault, and fusion lives on passing their checks.
    acts = (isinstance(s, Host) or (isinstance(s, Check) and s.error not in _SECOND) for s in inside)
    return done.jumps or any(acts) or not given.isdisjoint(aliases.close(done.writes))


def _disturbs(done: Effects, inputs: frozenset[Name], aliases: Aliases) -> bool:
    exposed = any(isinstance(name, Buffer) and name not in aliases.private for name in inputs)
    return bool(done.writes & inputs) or (done.opaque and exposed)


def _pays(definition: _Definition, consumers: list[Stmt]) -> bool:
    if any(
        isinstance(s, Product | Place | LibraryCall) and definition.buffer in effects(s).reads
        for s in statements(consumers)
    ):
        return False
    uses = [a for a in accesses(tuple(consumers)) if a.buffer == definition.buffer]
    looked_up = cost(definition.value) > CHEAP_COST and not all(map(_is_walked, uses))
    if definition.is_cheap and not looked_up:
        return True
    if cost(definition.value) >= THREADED_COST and needs_one_thread(*consumers):
        return False
    if _is_worth_repeating(definition, uses):
        uses = uses[:1]
    if (
        len(uses) != 1
        or loads(*uses[0].element.indices)
        or any(isinstance(s, While) for s in statements(consumers))
    ):
        return False
    use = uses[0]
    repeats = sum(
        e == use.element
        for s in statements(consumers)
        if isinstance(s, Store)
        for e in subexpressions(s.value)
    )
    if max(repeats, 1) * sum(1 for _ in subexpressions(definition.value)) > MAX_NODES:
        return False
    walked = names(*use.element.indices)
    is_regrouped = _volume(use.loops) == _volume(definition.loops)
    is_deeper = len(use.loops) > len(definition.loops) and not is_regrouped
    if is_deeper or any(loop.index not in walked for loop in use.loops):
        return False
    # A bad subscript must be noticed even if the element is never used.
    return not may_fail(definition.value) or (use.certain and _counts(use.loops) == _counts(definition.loops))


def _is_walked(use: Access) -> bool:
    """Whether the loops alone tell its subscripts."""
    found = scalars.assigned(*use.loops[:1]) - {loop.index for loop in use.loops}
    return not loads(*use.element.indices) and not may_fail(use.element) and not names(use.element) & found


def _is_worth_repeating(definition: _Definition, uses: list[Access]) -> bool:
    """Whether one nest reads it at fixed distances, where the operands are in cache, and so few times that
    computing it for each costs less than a pass over memory."""
    if not uses or any(use.loops != uses[0].loops for use in uses) or may_fail(definition.value):
        return False
    places = {use.element.indices for use in uses}
    gaps = (algebra.sub(a, b) for at in places for a, b in zip(at, uses[0].element.indices, strict=True))
    extra = (len(uses) - 1) * cost(definition.value)
    return extra <= PASS_COST and all(algebra.constant(gap) is not None for gap in gaps)


def _volume(loops: "tuple[For, ...] | list[For]") -> Expr:
    return algebra.product(map(trips, loops))


def _counts(loops: "tuple[For, ...] | list[For]") -> list[str]:
    return sorted(repr(algebra.size(trips(loop))) for loop in loops)


def _reads_before_writing(statement: Stmt, aliases: Aliases) -> bool:
    """Whether the statement is one store, and no iteration reads what another writes."""
    loops, body = perfect_nest(statement)
    if len(body) == 1 and isinstance(body[0], If) and not body[0].orelse:
        body = body[0].body
    if len(body) != 1 or not isinstance(body[0], Store) or not all(loop.independent for loop in loops):
        return False
    test, found = Dependences(aliases, statement), list(accesses((statement,)))
    pairs = [(a, b) for a, b in test.pairs(found, found) if not b.writes and a.element != b.element]
    return not any(test.crosses(a, b, loop.index, loop.index) for a, b in pairs for loop in loops)


def contract_temporaries(block: Block, aliases: Aliases) -> Block:
    """Move each temporary that one loop uses slice by slice into that loop, less the axis that it walks."""
    body = list(block)
    users = defaultdict[Name, list[int]](list)
    for k, statement in enumerate(body):
        done = effects(statement)
        for name in done.touched:
            users[name].append(k)
    dropped: set[int] = set()
    for k, alloc in enumerate(block):
        if not isinstance(alloc, Alloc) or alloc.buffer not in aliases.private:
            continue
        others = [n for n in users[alloc.buffer] if n != k]
        if not alloc.shape and not any(
            isinstance(inner, Place | LibraryCall) for n in others for inner in statements([body[n]])
        ):
            scalar = Var(alloc.buffer.name, alloc.buffer.element)
            for n in others:
                body[n] = rewrite_statement(body[n], {Load(alloc.buffer, ()): scalar}.get)  # type: ignore[arg-type]
            body[k] = Assign(scalar, algebra.cast(algebra.ZERO, scalar.type), alloc.span)
        elif (
            len(others) == 1
            and isinstance(loop := body[others[0]], For)
            and (moved := _contract(alloc, loop))
        ):
            body[others[0]] = moved
            dropped.add(k)
    return tuple(
        map_blocks(s, lambda inner: contract_temporaries(inner, aliases))
        for k, s in enumerate(body)
        if k not in dropped
    )


def _contract(alloc: Alloc, loop: For) -> For | None:
    if any(isinstance(s, Product | Place | LibraryCall) for s in statements(loop.body)):
        return None
    uses: list[Access] = [a for a in accesses((loop,)) if a.buffer == alloc.buffer]
    variant = effects(loop).writes
    for axis, subscripts in enumerate(zip(*(a.element.indices for a in uses), strict=True)):
        walks = abs(algebra.linear(subscripts[0])[0].get(loop.index, 0)) == 1
        if len(set(subscripts)) == 1 and walks and names(subscripts[0]) & variant == {loop.index}:
            smaller = replace(alloc.buffer, ndim=alloc.buffer.ndim - 1)

            def drop(e: Expr, axis: int = axis, smaller: Buffer = smaller) -> Expr | None:
                if isinstance(e, Load) and e.buffer == alloc.buffer:
                    return Load(smaller, e.indices[:axis] + e.indices[axis + 1 :])
                return None

            inner = Alloc(smaller, alloc.shape[:axis] + alloc.shape[axis + 1 :], alloc.span)
            return replace(loop, body=(inner, *rewrite_block(loop.body, drop)))
    return None
