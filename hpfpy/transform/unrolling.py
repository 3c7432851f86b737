"""Unrolling: of short loops, and of the loops around a contraction, whose operands then stay in registers."""

from collections.abc import Iterable
from dataclasses import replace

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import Dependences, accesses, allocated
from hpfpy.analysis.parallel import obstacle
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Assign, Block, Buffer, Expr, For, If, Load, Op, Stmt, Store, Var
from hpfpy.ir.operations import cost
from hpfpy.ir.types import INT
from hpfpy.ir.walk import (
    effects,
    expressions,
    loads,
    map_blocks,
    names,
    replace_statements,
    replacing,
    rewrite_block,
    statements,
    substitute,
    trips,
)
from hpfpy.transform.interchange import is_innermost, is_short
from hpfpy.transform.lockstep import Lockstep, is_long

MAX_UNROLLED = 120
# Copies of a body that are jammed, and the operations past which its loads and stores no longer matter.
COPIES, MAX_COST = 4, 8
# Likewise for the planes of a stencil in three dimensions.
PLANES, MAX_STENCIL_COST = 2, 48
# The share of its loads that a plane must have in common with the next, to repay the extra streams.
MIN_SHARED = 0.5


def unroll_short(block: Block) -> Block:
    """Write out short loops of plain statements, which folds the constants that they select."""
    result: list[Stmt] = []
    for statement in block:
        s = map_blocks(statement, unroll_short)
        if isinstance(s, For) and is_short(s):
            count, inside = algebra.constant(trips(s)) or 0, list(statements(s.body))
            if count * len(inside) <= MAX_UNROLLED and all(
                isinstance(x, Assign | Store | If) for x in inside
            ):
                for k in range(count):
                    result += rewrite_block(s.body, replacing({s.index: algebra.add(s.start, k)}))
                continue
        result.append(s)
    return tuple(result)


def unroll_and_jam(block: Block, aliases: Aliases, live: dict[int, scalars.Vars]) -> Block:
    """Jam copies of each loop whose iterations stream through the same vector: at most one loop that
    stores it, and one that loads it. `live` has the variables read after each statement, by its `id`."""
    return _Jammer(aliases, live).block(block)[0]


class _Jammer:
    def __init__(self, aliases: Aliases, live: dict[int, scalars.Vars]) -> None:
        self.aliases, self.live = aliases, live

    def block(self, block: Block) -> tuple[Block, set[bool]]:
        """Also tell whether a loop was jammed for its stores (True), and one for its loads (False)."""
        result: list[Stmt] = []
        everywhere: set[bool] = set()
        for statement in block:
            done: set[bool] = set()

            def visit(body: Block, done: set[bool] = done) -> Block:
                body, inside = self.block(body)
                done.update(inside)
                return body

            s = map_blocks(statement, visit)
            saved = _reuses(statement) if isinstance(statement, For) and is_long(statement) else set()
            if saved and not saved & done and (steps := self._lockstep(s, statement)):
                result += _jammed(steps, COPIES)
                done |= saved
            elif s == statement and _shares_planes(s) and (steps := self._lockstep(s, statement)):
                result += _jammed(steps, PLANES)
            else:
                result.append(s)
            everywhere |= done
        return tuple(result), everywhere

    def _lockstep(self, loop: Stmt, original: Stmt) -> Lockstep | None:
        assert isinstance(loop, For) and isinstance(original, For)
        if loop.rare:
            return None
        if obstacle(original, self.aliases, may_scatter=False) and not _is_columnwise(original, self.aliases):
            return None
        stored = frozenset(name for name in effects(loop).writes if isinstance(name, Buffer))
        lockstep = Lockstep(loop, self.aliases.close(stored))
        return lockstep if lockstep.is_possible(self.live[id(original)]) else None


def _vector_loops(loop: For) -> list[For]:
    return [s for s in statements(loop.body) if isinstance(s, For) and is_innermost(s)]


def _reuses(loop: For) -> set[bool]:
    """Whether jamming would save stores (True) and loads (False) in a light loop that accumulates."""
    inner, local = _vector_loops(loop), allocated(loop)
    summing = [s for s in inner if any(getattr(x, "op", None) for x in statements(s.body))]
    if not all(s.independent and cost(*expressions(s.body)) <= MAX_COST for s in inner):
        return set()
    varying = effects(*loop.body).writes - {s.index for s in statements(loop.body) if isinstance(s, For)}
    steps = {name for name in varying if isinstance(name, Var) and not name.small} | {loop.index}
    found = [(s, a) for s in summing for a in accesses(s.body) if a.buffer not in local]
    if any(s.index in names(*a.element.indices[:-1]) or loads(*a.element.indices) for s, a in found):
        return set()
    if any(names(*a.element.indices) & scalars.assigned(s) for s, a in found):
        return set()
    stored = {a.element for _, a in found if a.writes}
    reused = {a.element for s, a in found if s.index in names(a.element) and not names(a.element) & steps}
    contracts = reused & stored or any(scalars.reductions(s) or s not in loop.body for s in summing)
    return {element in stored for element in reused} if contracts else set()


def _shares_planes(loop: Stmt) -> bool:
    """Whether neighbouring iterations read so many of the same elements that registers should keep them."""
    if not (isinstance(loop, For) and loop.independent and is_long(loop)) or allocated(loop):
        return False
    reads = {a.element for a in accesses(loop.body) if not a.writes and sum(map(is_long, a.loops)) == 2}
    moving = [e for e in reads if loop.index in names(e)]
    shared = sum(substitute(e, {loop.index: algebra.add(loop.index, 1)}) in reads for e in moving)
    return shared > MIN_SHARED * len(moving) and cost(*expressions(loop.body)) <= MAX_STENCIL_COST


def _is_columnwise(loop: For, aliases: Aliases) -> bool:
    """Whether all its dependences stay at one position of its only vector loop, which is directly inside."""
    inner = [s for s in statements(loop.body) if is_long(s)]
    if len(inner) != 1 or not isinstance(vector := inner[0], For):
        return False
    test, found = Dependences(aliases, loop), list(accesses((loop,)))
    return all(
        vector in a.loops and vector in b.loops and not test.crosses(a, b, vector.index, vector.index)
        for a, b in test.pairs(found, found)
    )


def _jammed(lockstep: Lockstep, count: int) -> Block:
    loop = lockstep.loop
    group = Var(f"{loop.index.name}.group", INT, small=True)
    groups = algebra.floordiv(algebra.size(trips(loop)), count)
    own = {variable.name for variable in lockstep.private} | {buffer.name for buffer in allocated(loop)}

    def copies(stretch: Block) -> Block:
        first = algebra.add(loop.start, algebra.mul(group, count))
        return _added_first(
            s
            for k in range(count)
            for s in _renamed(
                rewrite_block(stretch, replacing({loop.index: algebra.add(first, k)})),
                own,
                f".{loop.index.name}{k}",
            )
        )

    whole = For(group, algebra.ZERO, groups, lockstep.expand(loop.body, copies), loop.span)
    return whole, replace(loop, start=algebra.add(loop.start, algebra.mul(groups, count)))


def _added_first(block: Iterable[Stmt]) -> Block:
    """Add up in single precision the terms that go to one element, and widen only their sum."""
    result: list[Stmt] = []
    sums: dict[Load, tuple[int, Expr]] = {}
    for s in block:
        match s:
            case Store(total, Op("widen", (term,)), span, "add") if total in sums:
                place, earlier = sums[total]
                sums[total] = place, Op("add", (earlier, term), term.type)
                result[place] = Store(total, Op("widen", (sums[total][1],), total.type), span, "add")
                continue
            case Store(total, Op("widen", (term,)), _, "add"):
                sums[total] = len(result), term
            case _:
                sums.clear()
        result.append(s)
    return tuple(result)


def _renamed(block: Block, own: set[str], suffix: str) -> Block:
    def rule(e: Expr) -> Expr | None:
        if isinstance(e, Var) and e.name in own:
            return replace(e, name=e.name + suffix)
        if isinstance(e, Load) and e.buffer.name in own:
            return Load(replace(e.buffer, name=e.buffer.name + suffix), e.indices)
        return None

    def definition(s: Stmt) -> Stmt | None:
        if isinstance(s, Assign) and s.target.name in own:
            return replace(s, target=replace(s.target, name=s.target.name + suffix))
        if isinstance(s, Alloc):
            return replace(s, buffer=replace(s.buffer, name=s.buffer.name + suffix))
        return None

    return replace_statements(rewrite_block(block, rule), definition)
