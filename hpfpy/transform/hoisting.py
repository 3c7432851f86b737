"""Loop-invariant code motion, for the arrays and sums that a time loop computes anew from the same values."""

from collections import Counter
from dataclasses import replace

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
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
    Var,
    While,
)
from hpfpy.ir.operations import cost
from hpfpy.ir.walk import (
    Name,
    can_raise,
    defined,
    effects,
    evaluated,
    expressions,
    jumps,
    map_blocks,
    names,
    statements,
    trips,
)

MIN_COST = 16
"""An element that takes fewer operations is better computed where it is used than kept in memory."""


def hoist_invariants(body: Block, aliases: Aliases) -> Block:
    return _hoisted(body, scalars.live_after(body), aliases)


def _hoisted(block: Block, live: dict[int, scalars.Vars], aliases: Aliases) -> Block:
    result: list[Stmt] = []
    for statement in block:
        s = map_blocks(statement, lambda body: _hoisted(body, live, aliases))
        if (
            not isinstance(s, For | While)
            or getattr(s, "independent", False)
            or not (moved := _worthwhile(s, _invariant(s, live[id(statement)], aliases)))
        ):
            result.append(s)
        else:
            rest = replace(s, body=tuple(inner for k, inner in enumerate(s.body) if k not in moved))
            ahead = (*(s.body[k] for k in sorted(moved)), rest)
            # What is in the loop may rely on its having a first round.
            entered = algebra.lt(0, trips(s)) if isinstance(s, For) else algebra.TRUE
            result += ahead if entered == algebra.TRUE else [If(entered, ahead, (), s.span)]
    return tuple(result)


def _invariant(loop: For | While, live: scalars.Vars, aliases: Aliases) -> set[int]:
    """The statements of its body that do the same in every round, and that nothing else interferes with."""
    body = loop.body
    if not any(isinstance(s, Alloc) for s in body) or any(isinstance(s, Place) for s in statements(body)):
        return set()
    handing = (s for s in statements(body) if isinstance(s, Bind | Host) and not isinstance(s, LibraryCall))
    # A variable that may be read before it is assigned must not be assigned sooner.
    barred = (
        {name for name in effects(*handing).reads if isinstance(name, Buffer)} | scalars.exposed(body) | live
    )
    chosen, tested = set[int](), set[Name]()
    for k, s in enumerate(body):
        own = effects(s)
        is_plain = all(
            isinstance(x, Alloc | Assign | Store | For | If) and not can_raise(x) for x in statements((s,))
        )
        if is_plain and not own.writes & barred and not own.reads & tested:
            chosen.add(k)
        for x in statements((s,)):
            # A later statement may rely on such a test for its subscripts.
            if isinstance(x, Check) or (
                isinstance(x, If) and (jumps((x,)) or any(map(can_raise, x.body + x.orelse)))
            ):
                tested |= {name for name in names(*evaluated(x)) if isinstance(name, Var)}
    while (fewer := _closed(loop, chosen, aliases)) != chosen:
        chosen = fewer
    return chosen


def _closed(loop: For | While, chosen: set[int], aliases: Aliases) -> set[int]:
    """Less those that touch what the others change, or that change what another has already read."""
    body = loop.body
    others = effects(*(s for k, s in enumerate(body) if k not in chosen))
    variant = aliases.close(others.writes) | set(defined(loop))
    made = {s.buffer for k, s in enumerate(body) if k in chosen and isinstance(s, Alloc)} & aliases.private
    kept, read = set[int](), set[Name]()
    for k, s in enumerate(body):
        own = effects(s)
        is_own = all(name in made for name in own.writes if isinstance(name, Buffer))
        if k in chosen and is_own and not own.touched & variant and not own.writes & read:
            kept.add(k)
        else:
            read |= own.reads
    return kept


def _worthwhile(loop: For | While, invariant: set[int]) -> set[int]:
    """Those that lead to a dear array, a sum, or an operand that a library needs in memory anyway."""
    body, costs = loop.body, Counter[Name]()
    passed = names(*(e for s in statements(body) if isinstance(s, LibraryCall) for e in evaluated(s)))
    passed |= effects(*(s for s in statements(body) if isinstance(s, Product))).reads
    for s in (body[k] for k in sorted(invariant) if isinstance(body[k], For)):
        own, is_sum = effects(s), any(getattr(x, "op", None) for x in statements((s,)))
        total = cost(*expressions((s,))) + sum(costs[name] for name in own.reads - own.writes)
        for name in own.writes - {x.index for x in statements((s,)) if isinstance(x, For)}:
            costs[name] += total + MIN_COST * (is_sum or name in passed)
    used = effects(*(s for k, s in enumerate(body) if k not in invariant)).reads
    wanted, moved = {name for name in used if costs[name] >= MIN_COST}, set[int]()

    def must_move(k: int) -> bool:
        own, passing = effects(body[k]), effects(*(body[later] for later in moved if later > k))
        return bool(own.writes & wanted or own.reads & passing.writes)

    while more := set(filter(must_move, invariant - moved)):
        moved |= more
        wanted |= effects(*(body[k] for k in more)).touched
    return moved
