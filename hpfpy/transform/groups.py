"""Reductions by group: a loop over `x[labels == j]` for every j becomes one pass over the data."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from hpfpy.analysis.aliases import Aliases
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Assign, Block, Buffer, Check, Expr, For, If, Load, Op, Stmt, Store
from hpfpy.ir.operations import identity
from hpfpy.ir.types import INT
from hpfpy.ir.walk import (
    effects,
    enclose,
    loads,
    map_blocks,
    may_fail,
    names,
    perfect_nest,
    replacing,
    rewrite_block,
    statements,
    substitute,
    trips,
)

Update = Assign | Store


def reduce_by_group(body: Block, aliases: Aliases) -> Block:
    """Before each loop over groups, total all of them in a table, in which the loop then looks them up."""
    taken = {name.name for name in effects(*body).touched}
    fresh = (name for name in map("by_group_{}".format, count(1)) if name not in taken)

    def visit(block: Block) -> Block:
        result: list[Stmt] = []
        for statement in block:
            s = map_blocks(statement, visit)
            if isinstance(s, For) and not effects(*s.body).opaque and not effects(*s.body).jumps:
                hoister = _Hoister(s, aliases, fresh)
                s = map_blocks(s, hoister.block)
                result += hoister.before
            result.append(s)
        return tuple(result)

    return visit(body)


class _Hoister:
    def __init__(self, groups: For, aliases: Aliases, fresh: Iterator[str]) -> None:
        self.groups, self.fresh = groups, fresh
        self.variant = aliases.close(effects(groups).writes)
        self.before: list[Stmt] = []

    def block(self, block: Block) -> Block:
        result: list[Stmt] = []
        for k, s in enumerate(block):
            if any(map(self._may_guard, statements((s,)))):
                return (*result, *block[k:])
            result += (map_blocks(s, self.block),) if isinstance(s, If) else self._nest(s) or (s,)
        return tuple(result)

    def _may_guard(self, s: Stmt) -> bool:
        """Whether later subscripts might be in range only because of this test."""
        if not isinstance(s, If | Check) or self._key(s.condition):
            return False
        return not names(s.condition) <= self.variant - {self.groups.index}

    def _key(self, condition: Expr) -> Expr | None:
        """The data that the condition compares with the group's number."""
        if isinstance(condition, Op) and condition.name == "cast":
            condition = condition.args[0]
        if isinstance(condition, Op) and condition.name == "equal":
            sides = [algebra.cast(side, INT) for side in condition.args if side.type.name == "int64"]
            if len(sides) == 2 and self.groups.index in sides:
                key = sides[sides[0] == self.groups.index]
                return key if loads(key) else None
        return None

    def _selected(self, body: Block) -> tuple[Expr, Update] | None:
        """The key and the update, if that is all that the body does to the members of the group."""
        match body:
            case (If(condition, (Assign() | Store() as update,), ()),) if update.op:
                key = self._key(condition)
            case (Assign(target, Op("cast", (condition,)), op="add") as counting,):
                key, update = (
                    self._key(condition),
                    replace(counting, value=algebra.cast(algebra.ONE, target.type)),
                )
            case _:
                return None
        return (key, update) if key else None

    def _nest(self, nest: Stmt) -> Block | None:
        loops, body = perfect_nest(nest)
        if not loops or (found := self._selected(body)) is None:
            return None
        (key, update), groups = found, self.groups
        assert update.op is not None
        term, indices = substitute(update.value, {groups.index: key}), {loop.index for loop in loops}
        bounds = [e for loop in (groups, *loops) for e in (loop.start, loop.stop)]
        kept = [loop for loop in loops if loop.index in names(update.target)]
        moving = names(key, term) - indices | names(*bounds)
        if moving & self.variant or may_fail(key, term, update.target) or len(kept) == len(loops):
            return None
        table, span = Buffer(next(self.fresh), update.target.type.strong, 1 + len(kept)), update.span

        def cell(group: Expr) -> Load:
            return Load(
                table, (algebra.sub(group, groups.start), *(algebra.sub(k.index, k.start) for k in kept))
            )

        start = Store(cell(groups.index), identity(update.op, table.element), span)
        member = algebra.both(algebra.le(groups.start, key), algebra.lt(key, groups.stop))
        adding = If(member, (Store(cell(key), algebra.cast(term, table.element), span, update.op),), (), span)
        clearing = [replace(loop, independent=True, asserted=False, home=None) for loop in (groups, *kept)]
        passing = [replace(loop, independent=False) for loop in loops]
        self.before += (
            Alloc(table, tuple(trips(loop) for loop in clearing), span),
            *_renamed(clearing, (start,), f"{table.name}_clear"),
            If(algebra.lt(groups.start, groups.stop), _renamed(passing, (adding,), table.name), (), span),
        )
        return enclose(kept, (replace(update, value=algebra.cast(cell(groups.index), update.target.type)),))


def _renamed(loops: list[For], body: Block, prefix: str) -> Block:
    """The loops around the body, with indices of their own."""
    own = {loop.index: replace(loop.index, name=f"{prefix}_{loop.index.name}") for loop in loops}
    return enclose(
        [replace(loop, index=own[loop.index]) for loop in loops], rewrite_block(body, replacing(own))
    )
