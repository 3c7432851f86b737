"""Reductions by group: where an equation ties each element to one turn of a loop, one pass serves all turns.

The equation, such as `labels[i] == j + 1`, is solved for the loop's index. It may stand in a mask, an `if`,
a `where` or a count, and beside other tests.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import count, filterfalse, product, takewhile
from typing import NamedTuple

import numpy as np

from hpfpy.analysis.aliases import Aliases
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Assign, Block, Buffer, Check, Const, Expr, For, If, Load, Op, Stmt, Store
from hpfpy.ir.operations import identity
from hpfpy.ir.types import INT
from hpfpy.ir.walk import (
    effects,
    enclose,
    expressions,
    loads,
    map_blocks,
    may_fail,
    names,
    perfect_nest,
    replacing,
    rewrite_block,
    rewrite_statement,
    statements,
    subexpressions,
    substitute,
    trips,
)
from hpfpy.transform.temporaries import definition_of

Update = Assign | Store


class _Guarded(NamedTuple):
    """An update inside `loops` that happens only if all the `tests` hold, in their order."""

    loops: tuple[For, ...]
    tests: tuple[Expr, ...]
    update: Update


MAX_SEEN_THROUGH = 32
"""Values are written out in each other, so those of a long computation would grow exponentially."""


def reduce_by_group(body: Block, aliases: Aliases) -> Block:
    """Before each loop over groups, total all of them in a table, in which the loop then looks them up."""
    equations = (e for e in subexpressions(*expressions(body)) if isinstance(e, Op) and e.name == "equal")
    if all(any(isinstance(side, Const) for side in e.args) for e in equations):
        return body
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
        self.groups, self.fresh, self.aliases = groups, fresh, aliases
        self.variant = aliases.close(effects(groups).writes)
        self.before: list[Stmt] = []
        self.rules: list[Callable[[Expr], Expr | None]] = []
        self.allocs = {s.buffer: s for s in statements(groups.body) if isinstance(s, Alloc)}
        self.writes = Counter(_changed(s) for s in statements(groups.body) if isinstance(s, Update))

    def block(self, block: Block) -> Block:
        result: list[Stmt] = []
        for k, s in enumerate(block):
            known = s
            for rule in self.rules:
                known = rewrite_statement(known, rule)
            if isinstance(known, For) and (looked_up := self._nest(known)):
                result += looked_up
                continue
            self._learn(known)
            inside = list(statements((s,)))
            if any(isinstance(inner, Check) for inner in inside) and any(map(self._may_guard, inside)):
                return (*result, *block[k:])
            rules = self.rules[:]
            result.append(map_blocks(s, self.block) if isinstance(s, If) and not self._may_guard(s) else s)
            self.rules = rules
        return tuple(result)

    def _learn(self, s: Stmt) -> None:
        """See through a number or a mask that depends on the group alone, and is written just once."""
        loops, body = perfect_nest(s)
        if (
            len(body) != 1
            or not isinstance(last := body[0], Update)
            or last.op
            or self.writes[_changed(last)] > 1
        ):
            return
        if names(last.value) & self.variant - {loop.index for loop in (self.groups, *loops)}:
            return
        if len(list(subexpressions(last.value))) > MAX_SEEN_THROUGH:
            return
        if isinstance(s, Assign):
            self.rules.append(replacing({s.target: s.value}))
        elif isinstance(last, Store) and last.target.buffer in self.aliases.private:
            alloc = self.allocs.get(last.target.buffer)
            if alloc and last.value.type.kind == "b" and (definition := definition_of(alloc, s)):
                self.rules.append(definition.at)

    def _may_guard(self, s: Stmt) -> bool:
        """Whether later subscripts might be in range only because of this test."""
        return isinstance(s, If | Check) and not names(s.condition) <= self.variant - {self.groups.index}

    def _group(self, test: Expr) -> Expr | None:
        """The only group for which an equation can hold, in terms of the data."""
        if not isinstance(test := _uncast(test), Op) or test.name != "equal":
            return None
        for data, number in (test.args, test.args[::-1]):
            terms, offset = algebra.linear(_uncast(number))
            scale = terms.pop(self.groups.index, 0)
            # A float beyond 2**53 equals several groups.
            ends = (scale, offset, algebra.constant(self.groups.start))
            is_small = not terms and all(end is not None and abs(end) < 2**20 for end in ends)
            is_exact = data.type.name == "int64" or (data.type.name == "float64" and is_small)
            if scale and is_exact and self.groups.index not in names(data, *terms):
                group, rest = algebra.cast(data, INT.strong), algebra.from_linear(terms, offset)
                if rest != algebra.ZERO:
                    group = Op("subtract", (group, algebra.cast(rest, INT.strong)), INT.strong)
                if scale != 1:
                    group = Op("floor_divide", (group, Const(np.int64(scale), INT.strong)), INT.strong)
                return algebra.cast(group, INT) if loads(data) else None
        return None

    def _key(self, tests: tuple[Expr, ...]) -> Expr | None:
        """The group, by the first test that mentions it. Those before may keep its subscripts in range."""
        return next((self._group(test) for test in tests if self.groups.index in names(test)), None)

    def _nest(self, nest: For) -> Block | None:
        """What stands for a nest of nothing but updates by the members of the group."""
        updates = list(_updates((nest,), (), ()))
        if any(found is None or not self._is_movable(found) for found in updates):
            return None
        found = [one for one in updates if one]
        if not all(self._commute(a.update, b.update) for a, b in product(found, repeat=2)):
            return None
        return tuple(s for one in found for s in self._tabulated(one))

    def _commute(self, first: Update, second: Update) -> bool:
        written = self.aliases.close(effects(first).writes)
        subscripts = second.target.indices if isinstance(second, Store) else ()
        return not written & names(*subscripts) and (first.op == second.op or _changed(second) not in written)

    def _is_movable(self, found: _Guarded) -> bool:
        (loops, tests, update), groups = found, self.groups
        if (key := self._key(tests)) is None:
            return False
        read, indices = (update.value, *tests), {loop.index for loop in loops}
        bounds = [e for loop in (groups, *loops) for e in (loop.start, loop.stop)]
        moving = names(*read) - indices - {groups.index} | names(*bounds)
        if (
            moving & self.variant
            or may_fail(*read, *bounds, update.target)
            or names(update.target) & names(key) & indices
        ):
            return False
        # Only a Python int is checked for overflow.
        is_safe = update.target.type != INT or isinstance(update.value, Const)
        return is_safe and not indices <= names(update.target)

    def _tabulated(self, found: _Guarded) -> Block:
        (loops, tests, update), groups = found, self.groups
        key = self._key(tests)
        assert key is not None and update.op is not None
        term = substitute(update.value, {groups.index: key})
        kept = [loop for loop in loops if loop.index in names(update.target)]
        table, span = Buffer(next(self.fresh), update.target.type.strong, 1 + len(kept)), update.span

        def cell(group: Expr) -> Load:
            return Load(
                table, (algebra.sub(group, groups.start), *(algebra.sub(k.index, k.start) for k in kept))
            )

        start = Store(cell(groups.index), identity(update.op, table.element), span)
        member = algebra.both(algebra.le(groups.start, key), algebra.lt(key, groups.stop))
        adding: Stmt = Store(cell(key), algebra.cast(term, table.element), span, update.op)
        before = list(takewhile(lambda test: groups.index not in names(test), tests))
        after = (substitute(test, {groups.index: key}) for test in tests[len(before) :])
        for test in reversed([*before, member, *filterfalse(_is_trivial, after)]):
            adding = If(test, (adding,), (), span)
        clearing = [replace(loop, independent=True, asserted=False, home=None) for loop in (groups, *kept)]
        passing = [replace(loop, independent=False) for loop in loops]
        self.before += (
            Alloc(table, tuple(trips(loop) for loop in clearing), span),
            *_renamed(clearing, (start,), f"{table.name}_clear"),
            If(algebra.lt(groups.start, groups.stop), _renamed(passing, (adding,), table.name), (), span),
        )
        return enclose(kept, (replace(update, value=algebra.cast(cell(groups.index), update.target.type)),))


def _updates(block: Block, loops: tuple[For, ...], tests: tuple[Expr, ...]) -> Iterator[_Guarded | None]:
    """None stands for a statement of any other sort."""
    for s in block:
        if isinstance(s, For):
            yield from _updates(s.body, (*loops, s), tests)
        elif isinstance(s, If) and not s.orelse:
            yield from _updates(s.body, loops, (*tests, *_conjuncts(s.condition)))
        elif isinstance(s, Update) and s.op:
            more, value = _selected(s.value, s.op)
            yield _Guarded(loops, (*tests, *more), replace(s, value=value))
        else:
            yield None


def _selected(term: Expr, op: str) -> tuple[tuple[Expr, ...], Expr]:
    """The tests without which the term is the identity, and what it is with them."""
    match term:
        case Op("select", (test, value, Const() as other)) if other.value == identity(op, other.type).value:
            return _conjuncts(test), value
        case Op("cast" | "promote", (inner,)) if op == "add":
            is_flag = inner.type.kind == "b"
            tests, value = (_conjuncts(inner), algebra.ONE) if is_flag else _selected(inner, op)
            return tests, algebra.cast(value, term.type)
    return (), term


def _conjuncts(test: Expr) -> tuple[Expr, ...]:
    match _uncast(test):
        case Op("and" | "logical_and" | "bitwise_and", parts) if all(p.type.kind == "b" for p in parts):
            return tuple(inner for part in parts for inner in _conjuncts(part))
    return (test,)


def _uncast(expr: Expr) -> Expr:
    """Less the conversions that change no truth value and no index."""
    while isinstance(expr, Op) and expr.name in ("cast", "promote"):
        (inner,) = expr.args
        if inner.type.name != expr.type.name and (inner.type.name, expr.type.name) != ("int64", "float64"):
            break
        expr = inner
    return expr


def _is_trivial(test: Expr) -> bool:
    """Whether it compares an integer with itself."""
    match _uncast(test):
        case Op("equal", (a, b)):
            return a.type.kind == "i" and _uncast(a) == _uncast(b)
    return False


def _changed(update: Update) -> Expr:
    return update.target.buffer if isinstance(update, Store) else update.target


def _renamed(loops: list[For], body: Block, prefix: str) -> Block:
    """The loops around the body, with indices of their own."""
    own = {loop.index: replace(loop.index, name=f"{prefix}_{loop.index.name}") for loop in loops}
    return enclose(
        [replace(loop, index=own[loop.index]) for loop in loops], rewrite_block(body, replacing(own))
    )
