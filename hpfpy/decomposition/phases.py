"""A function as the choice of layouts sees it: phases that use arrays, and the flows between them."""

from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from fractions import Fraction
from typing import NamedTuple

from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.bounds import is_size
from hpfpy.analysis.dependence import Access, Dependences, accesses, allocated
from hpfpy.decomposition.linear import Reference
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Bind,
    Block,
    Buffer,
    Expr,
    For,
    If,
    Launch,
    LibraryCall,
    Op,
    Place,
    Stmt,
    Store,
    Tasks,
    Var,
    While,
)
from hpfpy.ir.operations import cost
from hpfpy.ir.walk import Name, blocks, defined, evaluated, names, statements, subexpressions, trips

EXTENT, TRIPS = 1000, 100
"""What is assumed of a kernel's loop whose length is not a constant, and of one that only the data end."""

Loops = tuple[For | While, ...]


@dataclass(frozen=True)
class Use:
    """A reference that walks `rank` axes of a buffer, or `spread` with the host's loops around it."""

    buffer: Buffer
    rank: int
    spread: int
    writes: bool
    reference: Reference = field(compare=False)


@dataclass(frozen=True, eq=False)
class Phase:
    """A launch or a library's call, with `dims` that ranks may split, or a directive.

    A `pipelined` one may run as a graph of tiles instead.
    """

    statement: Launch | LibraryCall | Place
    dims: int
    uses: tuple[Use, ...]
    pipelined: bool = False

    @property
    def rank(self) -> int:
        return max(use.rank for use in self.uses)


class End(NamedTuple):
    """The phase that last placed a buffer, or None if that was before the statements in question."""

    phase: Phase | None
    buffer: Buffer


class Flow(NamedTuple):
    source: End
    reader: Phase
    read: Buffer


def work(block: Block, skipped: Iterable[Hashable] = ()) -> int:
    """Operations in all, leaving out the loops whose indices are `skipped`."""
    total = 0
    for s in block:
        if not (isinstance(s, For) and s.index in skipped):
            times = 1
            if isinstance(s, For | While):
                times = algebra.constant(trips(s)) or EXTENT if isinstance(s, For) else TRIPS
            total += cost(*evaluated(s)) + isinstance(s, Store)
            total += max(times, 1) * sum(work(inner, skipped) for inner in blocks(s))
    return total


def launches(
    block: Block, loops: Loops = (), pipelined: bool = False
) -> Iterator[tuple[Launch | LibraryCall, Loops, bool]]:
    """Each launch and call of a library, the host's loops around it, and whether tiles may replace it."""
    for s in block:
        if isinstance(s, Launch | LibraryCall):
            yield s, loops, pipelined
        elif not isinstance(s, Tasks) or s.graph.optional:
            for inner in blocks(s):
                around = (*loops, s) if isinstance(s, For | While) else loops
                yield from launches(inner, around, isinstance(s, Tasks))


def find_phases(body: Block, aliases: Aliases) -> dict[int, Phase]:
    """By the identity of their statements. References to boundaries are left out, and work on them."""
    found = [
        (s, _uses(s, loops, aliases) if isinstance(s, Launch) else _batch_uses(s), pipelined)
        for s, loops, pipelined in launches(body)
        if s.dims
    ]
    ranks: dict[Buffer, int] = {}
    for use in (use for _, uses, _ in found for use in uses):
        ranks[use.buffer] = max(ranks.get(use.buffer, 0), use.spread)
    phases = {}
    for s, uses, pipelined in found:
        whole = tuple(use for use in uses if use.rank and use.spread == ranks[use.buffer])
        if whole and max(use.spread for use in whole) == max(ranks[use.buffer] for use in uses if use.rank):
            dims = len(s.dims) if isinstance(s, Launch) else sum(dim is not None for dim in s.dims[0])
            phases[id(s)] = Phase(s, dims, whole, pipelined)
    for place in statements(body):
        if isinstance(place, Place) and (ndim := place.buffer.ndim):
            phases[id(place)] = Phase(place, ndim, (_along(place.buffer, range(ndim), writes=True),))
    return phases


def _uses(launch: Launch, around: Loops, aliases: Aliases) -> list[Use]:
    variant, local = Dependences(aliases, *launch.body).variant, allocated(*launch.body)
    return [_use(a, launch, around, variant) for a in accesses(launch.body) if a.buffer not in local]


def batch_buffers(call: LibraryCall) -> list[Buffer]:
    """The results, and then the operands that are shared out."""
    return [operand for operand in call.code.args if isinstance(operand, Buffer)][: len(call.dims)]


def _batch_uses(call: LibraryCall) -> list[Use]:
    """The axes that a library needs whole are like sequential loops."""
    if all(dim is None for dim in call.dims[0]):
        return []
    return [
        _along(
            buffer,
            [f"whole {axis}" if d is None else d for axis, d in enumerate(dims)],
            k < len(call.targets),
        )
        for k, (buffer, dims) in enumerate(zip(batch_buffers(call), call.dims, strict=True))
    ]


def _along(buffer: Buffer, loops: Iterable[Hashable], writes: bool) -> Use:
    reference = Reference(buffer, tuple({loop: 1} for loop in loops), (0,) * buffer.ndim)
    return Use(buffer, buffer.ndim, buffer.ndim, writes, reference)


def _use(access: Access, launch: Launch, around: Loops, variant: frozenset[Name]) -> Use:
    indices, loops = access.element.indices, {loop.index for loop in access.loops}
    dims: dict[Expr, int] = {
        index: d for d, dim in enumerate(launch.dims) for index, _ in dim.shifts if index in loops
    }
    across = names(*(index for index in indices if not names(index) & variant))
    sweeps: set[Var] = {loop.index for loop in around if isinstance(loop, For) and loop.index in across}
    rows = []
    for index in indices:
        row: dict[Hashable, Fraction] = {}
        for atom, weight in _slopes(index).items():
            if names(atom) & variant or atom in sweeps:
                key = dims.get(atom, atom)
                row[key] = row.get(key, 0) + weight
        rows.append(row)
    rank = sum(bool(names(index) & variant) for index in indices)
    reference = Reference(access.buffer, tuple(rows), tuple(without(index, variant) for index in indices))
    return Use(access.buffer, rank, min(rank + len(sweeps), access.buffer.ndim), access.writes, reference)


def without(index: Expr, variant: Collection[Name]) -> Expr:
    """The terms of a subscript that the host can work out before anything `variant` is set."""
    terms, constant = algebra.linear(index)
    steady = (a for a in terms if is_size(a) and names(a).isdisjoint(variant))
    return algebra.from_linear(
        {atom: terms[atom] for atom in steady if not _divides_by_variable(atom)}, constant
    )


def _divides_by_variable(atom: Expr) -> bool:
    return any(
        isinstance(e, Op) and e.name in ("floor_divide", "remainder") and not algebra.constant(e.args[1])
        for e in subexpressions(atom)
    )


def _slopes(index: Expr) -> dict[Expr, Fraction]:
    """The linear part of a subscript. Wrapping around and clamping change it only at the edges."""
    slopes: dict[Expr, Fraction] = {}
    for atom, weight in algebra.linear(index)[0].items():
        inner = {atom: Fraction(1)}
        match atom:
            case Op("index" | "remainder", (wrapped, _)):
                inner = _slopes(wrapped)
            case Op("least" | "greatest", (a, b)):
                inner = _slopes(a) | _slopes(b)
            case Op("floor_divide", (a, b)) if divisor := algebra.constant(b):
                inner = {name: slope / divisor for name, slope in _slopes(a).items()}
        for name, slope in inner.items():
            slopes[name] = slopes.get(name, 0) + weight * slope
    return slopes


def find_flows(block: Block, phases: dict[int, Phase]) -> list[Flow]:
    """What reaches each phase. A buffer that it overwrites counts too: sizes will tell how much is left."""
    reaching = _Reaching(phases)
    reaching.block(block, {})
    return list(reaching.flows)


Reach = dict[Buffer, tuple[End, ...]]


class _Reaching:
    """Reaching definitions, where to define an array is to decide its layout. No definition: it is free."""

    def __init__(self, phases: dict[int, Phase]) -> None:
        self.phases = phases
        self.flows: dict[Flow, None] = {}
        self.pins: dict[Buffer, Phase] = {}

    def block(self, block: Block, reach: Reach) -> Reach:
        for s in block:
            reach = self.statement(s, reach)
        return reach

    def statement(self, s: Stmt, reach: Reach) -> Reach:
        match s:
            case Launch() | LibraryCall() | Place() if id(s) in self.phases:
                return self.phase(self.phases[id(s)], reach)
            case Launch():
                return reach
            case Tasks() if not s.graph.optional:
                return reach | {t.target.buffer: () for t in statements(s.body) if isinstance(t, Store)}
            case Bind():
                pairs = zip(s.targets, s.sources, strict=True)
                return reach | {new: _sources(old, reach) if old else () for new, old in pairs}
            case If():
                # A loop's serial version, for when it is small, stands beside the one that matters.
                return _join([self.block(arm, reach) for arm in blocks(s) if not _is_serial(arm)] or [reach])
            case For() | While():
                top = reach
                while True:
                    end = self.block(s.body, top)
                    if (wider := _join([top, end])) == top:
                        return end
                    top = wider
        for inner in blocks(s):
            reach = self.block(inner, reach)
        return reach | {name: () for name in defined(s) if isinstance(name, Buffer)}

    def phase(self, phase: Phase, reach: Reach) -> Reach:
        for use in phase.uses:
            self.flows |= {Flow(source, phase, use.buffer): None for source in _sources(use.buffer, reach)}
        written = {use.buffer: End(phase, use.buffer) for use in phase.uses if use.writes}
        if isinstance(phase.statement, Place):
            self.pins[phase.statement.buffer] = phase
        for buffer in [buffer for buffer in written if self.pins.get(buffer, phase) is not phase]:
            # What a directive has placed goes back there.
            self.flows[Flow(written[buffer], self.pins[buffer], buffer)] = None
            written[buffer] = End(self.pins[buffer], buffer)
        return reach | {buffer: (end,) for buffer, end in written.items()}


def _sources(buffer: Buffer, reach: Reach) -> tuple[End, ...]:
    return reach.get(buffer, (End(None, buffer),))


def _join(arms: list[Reach]) -> Reach:
    buffers = dict.fromkeys(buffer for arm in arms for buffer in arm)
    return {b: tuple(dict.fromkeys(end for arm in arms for end in _sources(b, arm))) for b in buffers}


def _is_serial(arm: Block) -> bool:
    found = [s for s in statements(arm) if isinstance(s, Launch)]
    return len(found) == 1 and not found[0].dims and isinstance(found[0].body[0], For | While)
