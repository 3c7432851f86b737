"""Array dependences: whether two references can touch one element, asked of isl.

The test is exact for quasi-affine subscripts, bounds and conditions, and cautious for the rest.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from hpfpy.analysis.aliases import Aliases
from hpfpy.diagnostics import Span
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Block, Buffer, Const, Expr, For, If, Load, Op, Stmt, Store, Var, While
from hpfpy.ir.operations import LAZY
from hpfpy.ir.polyhedra import satisfiable
from hpfpy.ir.types import BOOL
from hpfpy.ir.walk import (
    Name,
    blocks,
    effects,
    evaluated,
    jumps,
    loads,
    names,
    rewrite,
    statements,
    subexpressions,
)


@dataclass(frozen=True)
class Access:
    """A reference, inside `loops` and under `conditions`. It is `certain` if every iteration makes it.

    An update with `op` is one access, which both reads and writes.
    """

    element: Load
    writes: bool
    op: str | None
    loops: tuple[For, ...]
    conditions: tuple[Expr, ...]
    certain: bool
    span: Span

    @property
    def buffer(self) -> Buffer:
        return self.element.buffer

    def loop_of(self, indices: "frozenset[Var] | dict[Var, Expr]") -> For | None:
        return next((loop for loop in self.loops if loop.index in indices), None)


def accesses(
    block: Block, loops: tuple[For, ...] = (), conditions: tuple[Expr, ...] = (), certain: bool = True
) -> Iterator[Access]:
    for s in block:
        read = (*s.target.indices, s.value) if isinstance(s, Store) else evaluated(s)
        lazy = any(isinstance(e, Op) and e.name in LAZY for e in subexpressions(*read))
        for element in dict.fromkeys(loads(*read)):
            yield Access(element, False, None, loops, conditions, certain and not lazy, s.span)
        match s:
            case Store():
                yield Access(s.target, True, s.op, loops, conditions, certain, s.span)
            case For():
                yield from accesses(s.body, (*loops, s), conditions, certain and not jumps(s.body))
            case If():
                yield from accesses(s.body, loops, (*conditions, s.condition), False)
                yield from accesses(s.orelse, loops, (*conditions, algebra.negate(s.condition)), False)
            case _:
                for inner in blocks(s):
                    yield from accesses(inner, loops, conditions, certain and not isinstance(s, While))


def allocated(*block: Stmt) -> frozenset[Buffer]:
    return frozenset(s.buffer for s in statements(block) if isinstance(s, Alloc))


Position = Callable[[Access], Expr]


class Dependences:
    """Tests between the references of some statements, during one execution of them."""

    def __init__(self, aliases: Aliases, *block: Stmt) -> None:
        self.aliases = aliases
        self.variant = aliases.close(effects(*block).writes)
        self.unsteady = self.variant - {s.index for s in statements(block) if isinstance(s, For)}

    def pairs(self, first: list[Access], second: list[Access]) -> Iterator[tuple[Access, Access]]:
        """The pairs on one array of which at least one writes."""
        written = [[a for a in side if a.writes] for side in (first, second)]
        yield from ((a, b) for a in written[0] for b in second if self.aliases.overlap(a.buffer, b.buffer))
        if first is not second:
            reads = (a for a in first if not a.writes)
            yield from ((a, b) for a in reads for b in written[1] if self.aliases.overlap(a.buffer, b.buffer))

    def crosses(self, a: Access, b: Access, here: Expr, there: Expr) -> bool:
        """Whether `a` at position `here` and `b` at a different position `there` may touch one element."""
        for x, y in zip(a.element.indices, b.element.indices, strict=True):
            if self._ties(x, y, here, there):
                return False
        return self.meets(a, b, algebra.compare("not_equal", here, self.other(there)))

    def meets(self, a: Access, b: Access, *relation: Expr) -> bool:
        """Whether some instances that satisfy `relation` may touch one element; see `other`."""
        return satisfiable(self.system(a, b, *relation))

    def system(self, a: Access, b: Access, *relation: Expr) -> list[Expr]:
        same = (
            algebra.eq(x, self.other(y)) for x, y in zip(a.element.indices, b.element.indices, strict=True)
        )
        return [*self.domain(a), *map(self.other, self.domain(b)), *same, *relation]

    def _ties(self, x: Expr, y: Expr, here: Expr, there: Expr) -> bool:
        """Whether the subscripts are one and the same injective function of the two positions."""
        index = next(iter(algebra.linear(here)[0].keys() & self.variant), None)
        scale = algebra.linear(x)[0].get(index, 0) if index else 0
        rest = algebra.sub(x, algebra.mul(here, scale))
        return (
            bool(scale)
            and not names(rest) & self.variant
            and rest == algebra.sub(y, algebra.mul(there, scale))
        )

    def domain(self, access: Access) -> list[Expr]:
        bounds = [
            c
            for loop in access.loops
            for c in (_le(loop.start, loop.index), _le(algebra.add(loop.index, 1), loop.stop))
        ]
        return [c for c in (*bounds, *access.conditions) if not names(c) & self.unsteady]

    def other(self, expr: Expr) -> Expr:
        """The expression as the second of two instances sees it."""
        return rewrite(expr, self._primed)

    def _primed(self, expr: Expr) -> Expr | None:
        if isinstance(expr, Var) and expr in self.variant:
            return replace(expr, name=f"{expr.name}'")
        if isinstance(expr, Load) and expr.buffer in self.variant:
            return replace(expr, buffer=replace(expr.buffer, name=f"{expr.buffer.name}'"))
        return None

    def is_affine(self, access: Access) -> bool:
        atoms = (atom for index in access.element.indices for atom in algebra.linear(index)[0])
        return all(isinstance(atom, Var | Const) and atom not in self.unsteady for atom in atoms)


def _le(a: Expr, b: Expr) -> Expr:
    return Op("less_equal", (a, b), BOOL)


def carried(loop: For, aliases: Aliases, updates: bool = True) -> tuple[Access, Access] | None:
    """A write and another reference that may meet in different iterations. Without `updates`, arrays that
    are only accumulated into do not count."""
    test, local = Dependences(aliases, loop), allocated(loop)
    found = [access for access in accesses((loop,)) if access.buffer not in local]
    spared = frozenset() if updates else accumulators(found, aliases)
    for a, b in test.pairs(found, found):
        if a.buffer not in spared and test.crosses(a, b, loop.index, loop.index):
            return a, b
    return None


def accumulators(found: list[Access], aliases: Aliases) -> frozenset[Name]:
    """The buffers that are touched only by updates, all with one operation."""
    ops = {access.buffer: access.op for access in found if access.op}
    return frozenset(
        buffer
        for buffer, op in ops.items()
        if all(a.op == op and a.buffer == buffer for a in found if aliases.overlap(a.buffer, buffer))
    )
