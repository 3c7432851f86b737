"""Which loops are parallel, and the ways in which a nest can be split with no communication inside it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from hpfpy.analysis import formulas, scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import Access, Dependences, accesses, accumulators, allocated
from hpfpy.analysis.scalars import Vars
from hpfpy.diagnostics import CompileError, Diagnostic
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Bind, Block, Buffer, Check, Const, Dim, Expr, For, Host, Op, Stmt, Var
from hpfpy.ir.printing import describe
from hpfpy.ir.walk import (
    Name,
    blocks,
    evaluated,
    expressions,
    jumps,
    loads,
    map_blocks,
    may_fail,
    names,
    statements,
    subexpressions,
    substitute,
    trips,
)

Shifts = dict[Var, Expr]


def mark_independent(block: Block, aliases: Aliases, outer: tuple[For, ...] = ()) -> Block:
    """Flag the loops whose iterations share no array element. A false INDEPENDENT is a CompileError."""

    def mark(s: Stmt) -> Stmt:
        around = (*outer, s) if isinstance(s, For) else outer
        s = map_blocks(s, lambda body: mark_independent(body, aliases, around))
        if (
            not isinstance(s, For)
            or s.independent
            or any(isinstance(inner, Host) for inner in statements(s.body))
        ):
            return s
        if s.asserted:
            _refute(s, aliases)
        if any(isinstance(inner, Bind) for inner in statements(s.body)):
            return s  # A variable may carry a new array to the next iteration, which no subscript shows.
        return replace(s, independent=s.asserted or _carried(s, aliases, frozenset(), outer) is None)

    return tuple(map(mark, block))


def _carried(
    loop: For, aliases: Aliases, spared: frozenset[Name], outer: tuple[For, ...] = ()
) -> tuple[Access, Access] | None:
    """A write and another reference that neither isl nor SymPy can keep apart in different iterations."""
    test, local = Dependences(aliases, loop), allocated(loop)
    found = [access for access in accesses((loop,)) if access.buffer not in local | spared]
    nonlinear = []
    for pair in test.pairs(found, found):
        if test.crosses(*pair, loop.index, loop.index):
            bounds = (e for access in pair for around in access.loops for e in (around.start, around.stop))
            if not formulas.is_nonlinear(*pair[0].element.indices, *pair[1].element.indices, *bounds):
                return pair  # Proofs are slow, and this one is beyond them.
            nonlinear.append(pair)
    return next((p for p in nonlinear if not formulas.are_apart(*p, loop.index, test.variant, outer)), None)


def _scattered(found: list[Access], test: Dependences) -> frozenset[Name]:
    """The buffers that are only stored to, through irregular subscripts, so that the last store wins."""

    def scatters(a: Access) -> bool:
        return a.writes and not a.op and any(formulas.is_irregular(e, a, test) for e in a.element.indices)

    return frozenset(
        buffer
        for buffer in {access.buffer for access in found if scatters(access)}
        if all(a.buffer == buffer and scatters(a) for a in found if test.aliases.overlap(a.buffer, buffer))
    )


def _refute(loop: For, aliases: Aliases) -> None:
    """A directive is trusted unless two iterations certainly meet once the loop is long enough."""
    test, local = Dependences(aliases, loop), allocated(loop)
    found = [a for a in accesses((loop,)) if a.buffer not in local and a.certain and test.is_affine(a)]
    spared = accumulators(list(accesses((loop,))), aliases)
    for a, b in test.pairs(found, found):
        offsets = (algebra.sub(x, y) for x, y in zip(a.element.indices, b.element.indices, strict=True))
        plain = all(names(offset) <= test.variant for offset in offsets)
        if (
            plain
            and a.buffer == b.buffer
            and a.buffer not in spared
            and test.crosses(a, b, loop.index, loop.index)
        ):
            message = f"INDEPENDENT loop carries a dependence: {_conflict(a, b)}"
            line = loop.span.line
            hint = f"remove INDEPENDENT from the loop on line {line}, or list a scratch array in NEW(...)"
            raise CompileError(Diagnostic(message, b.span, hint))


def _conflict(a: Access, b: Access) -> str:
    verb = "writes" if b.writes else "reads"
    return f"one iteration writes {_cited(a)} and another {verb} {_cited(b)}"


def _cited(access: Access) -> str:
    """The element with its loop indices as users know them, where their stems tell them apart."""
    stems = {loop.index: re.sub(r"_\d+$", "", loop.index.name) for loop in access.loops}
    plain = {v: Var(stem, v.type) for v, stem in stems.items() if list(stems.values()).count(stem) == 1}
    return f"{describe(substitute(access.element, plain))} (line {access.span.line})"


def obstacle(loop: For, aliases: Aliases, may_scatter: bool = True) -> str | None:
    """Why the iterations must run in order, or None if they need not.

    If the loop `may_scatter`, the caller sees to it that the last store into an element wins.
    """
    if any(jump.leaves for jump in jumps(loop.body)):
        return "the loop can end early"
    recurrent = scalars.assigned(loop) & scalars.exposed(loop.body) - scalars.reductions(loop).keys()
    if recurrent:
        name = min(variable.name for variable in recurrent)
        return f"a loop-carried dependence: `{name}` is carried from one iteration to the next"
    if loop.independent:
        return None
    found = list(accesses((loop,)))
    scattered = _scattered(found, Dependences(aliases, loop)) if may_scatter else frozenset()
    pair = _carried(loop, aliases, accumulators(found, aliases) | scattered)
    return pair and f"a loop-carried dependence: {_conflict(*pair)}"


def _sinks(block: Block, results: Vars, loops: tuple[For, ...] = ()) -> Iterator[tuple[For, ...]]:
    """The loops around each assignment to one of `results`."""
    for s in block:
        if isinstance(s, Assign) and s.target in results:
            yield loops
        for inner in blocks(s):
            yield from _sinks(inner, results, (*loops, s) if isinstance(s, For) else loops)


class Splitter:
    """Finds the dims of a nest: each a choice of one loop around every store, such that whatever touches an
    element that is written does so from one position. The loops outside run on all ranks alike."""

    def __init__(self, root: For, live: Vars, aliases: Aliases) -> None:
        self.root = root
        self.results = scalars.assigned(root) & live
        self.reductions = scalars.reductions(root)
        self.after = scalars.live_after((root,))
        self.test = Dependences(aliases, root)
        self.accesses = list(accesses((root,)))
        self.accumulators = accumulators(self.accesses, aliases) - allocated(root)
        self.scattered = _scattered(self.accesses, self.test) - allocated(root)

    def dims(self) -> list[Dim]:
        if self._groups():
            return []
        local = allocated(self.root)
        writes = sorted((a for a in self.accesses if a.writes), key=lambda a: a.buffer in local)
        sinks = [a.loops for a in writes if a.buffer not in local] + list(_sinks((self.root,), self.results))
        seeds = max(sinks, key=len, default=(self.root,))
        sinks += [a.loops for a in writes if a.buffer in local]
        families = (self._family(seed, sinks) for seed in seeds)
        return [dim for family in families if family and (dim := self._dim(family))]

    def _groups(self) -> bool:
        """Whether each iteration picks its own members out of all the data, as `x[labels == j]` does.

        Splitting that loop would give all the data to every rank, so the loops inside are split instead.
        """
        index, reads = self.root.index, [a for a in self.accesses if not a.writes and a.loops[1:]]
        tests = (e for e in subexpressions(*expressions(self.root.body)) if isinstance(e, Op))
        outside = [a for a in reads if a.buffer not in allocated(self.root)]
        steady = (a for a in outside if not names(*map(trips, a.loops)) & self.test.variant)
        shared = [a.element for a in steady if index not in names(a.element)]
        deepest = max((len(a.loops) for a in outside), default=0)
        return all(a.element in shared for a in outside if len(a.loops) == deepest) and any(
            e.name == "equal" and index in names(e) and any(load in shared for load in loads(e))
            for e in tests
        )

    def _family(self, seed: For, sinks: list[tuple[For, ...]]) -> Shifts | None:
        shifts: Shifts = {seed.index: algebra.ZERO}
        for loops in sinks:
            if not any(loop.index in shifts for loop in loops):
                apart = [
                    loop
                    for loop in loops
                    if not any(getattr(s, "index", None) in shifts for s in statements(loop.body))
                ]
                lined_up = ((loop, shift) for loop in apart if (shift := self._shift(loop, shifts)))
                # Loops that share no array may still run side by side.
                alike = ((loop, algebra.ZERO) for loop in apart if _same_range(loop, seed))
                joined = next(chain(lined_up, alike), None)
                if joined is None:
                    return None
                shifts[joined[0].index] = joined[1]
        return shifts

    def _shift(self, loop: For, shifts: Shifts) -> Expr | None:
        """The shift that lines a loop up with the family on an axis of some array that both walk."""
        for a in (a for a in self.accesses if a.loop_of({loop.index: loop.index})):
            for b in self.accesses:
                if a.buffer != b.buffer or (member := b.loop_of(shifts)) is None:
                    continue
                for x, y in zip(a.element.indices, b.element.indices, strict=True):
                    scale = algebra.linear(x)[0].get(loop.index, 0)
                    if abs(scale) == 1 and algebra.linear(y)[0].get(member.index) == scale:
                        gap = algebra.mul(algebra.sub(x, y), scale)
                        shift = algebra.add(algebra.sub(gap, loop.index), member.index, shifts[member.index])
                        if not names(shift) & self.test.variant and (a.writes or b.writes):
                            return shift
        return None

    def _dim(self, shifts: Shifts) -> Dim | None:
        members = {path[-1].index: path for path in _paths((self.root,)) if path[-1].index in shifts}
        if not all(self._scalars_allow(path[-1]) for path in members.values()):
            return None
        private = allocated(*(path[-1] for path in members.values()))
        shared = [a for a in self.accesses if a.buffer not in private]
        accumulated: set[Buffer] = set()
        for a, b in self.test.pairs(shared, shared):
            here, there = a.loop_of(shifts), b.loop_of(shifts)
            if here is None or there is None:
                if self.test.meets(a, b):
                    return None
            elif not (here is there is self.root and self.root.independent) or a.buffer in self.accumulators:
                positions = (algebra.add(loop.index, shifts[loop.index]) for loop in (here, there))
                if a.buffer in accumulated or not self.test.crosses(a, b, *positions):
                    continue
                if a.buffer in self.accumulators or (here is self.root and a.buffer in self.scattered):
                    accumulated.add(a.buffer)
                elif here is not there or not formulas.are_apart(a, b, here.index, self.test.variant):
                    return None
        starts, stops = [], []
        for index, (*outer, loop) in members.items():
            first, last = (
                formulas.reach(algebra.add(e, shifts[index]), outer, self.test.variant)
                for e in (loop.start, loop.stop)
            )
            if first is None or last is None:
                return None
            starts.append(first[0])
            stops.append(last[1])
        start, stop = starts[0], stops[0]
        for other_start, other_stop in zip(starts, stops, strict=True):
            start, stop = algebra.least(start, other_start), algebra.greatest(stop, other_stop)
        if _fails_apart((self.root,), shifts):  # Some position must make that check, even if there are none.
            stop = algebra.greatest(stop, algebra.add(start, 1))
        return Dim(tuple(shifts.items()), start, stop, frozenset(accumulated))

    def _scalars_allow(self, loop: For) -> bool:
        """Each scalar that the loop assigns must be a reduction, or private but for its last value."""
        if any(jump.leaves for jump in jumps(loop.body)):
            return False
        private = scalars.assigned(loop) - self.reductions.keys()
        if private & (scalars.exposed(loop.body) | self.after[id(loop)]):
            return False
        return loop is self.root or all(self._is_flag(variable) for variable in private & self.results)

    def _is_flag(self, variable: Var) -> bool:
        values = {s.value for s in statements((self.root,)) if isinstance(s, Assign) and s.target == variable}
        return len(values) == 1 and isinstance(values.pop(), Const)


def _fails_apart(block: Block, shifts: Shifts) -> bool:
    """Whether something outside the loops of a dim may raise an error."""
    return any(
        isinstance(s, Check) or may_fail(*evaluated(s)) or any(_fails_apart(b, shifts) for b in blocks(s))
        for s in block
        if not (isinstance(s, For) and s.index in shifts)
    )


def _same_range(a: For, b: For) -> bool:
    return (a.start, a.stop) == (b.start, b.stop)


def _paths(block: Block, loops: tuple[For, ...] = ()) -> Iterator[tuple[For, ...]]:
    """Each loop, after those around it."""
    for s in block:
        inside = (*loops, s) if isinstance(s, For) else loops
        if isinstance(s, For):
            yield inside
        for inner in blocks(s):
            yield from _paths(inner, inside)
