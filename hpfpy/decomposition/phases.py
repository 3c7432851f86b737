"""A function as the choice of layouts sees it: phases that use arrays, and the values that flow between them.

Sizes are not known when compiling, so every extent that is not a constant counts as `EXTENT`.
"""

import math
from collections.abc import Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from fractions import Fraction

from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.bounds import is_size
from hpfpy.analysis.dependence import Access, Dependences, accesses, allocated
from hpfpy.analysis.overwrites import overwrites
from hpfpy.decomposition.linear import Reference
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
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
    Product,
    Stmt,
    Store,
    Var,
    While,
)
from hpfpy.ir.operations import cost
from hpfpy.ir.walk import Name, blocks, defined, evaluated, loads, names, statements, subexpressions, trips

EXTENT, TRIPS = 1000, 100

Loops = tuple[For | While, ...]


@dataclass(frozen=True)
class Use:
    """`axes` has, for each option of a phase, the axis that it splits, or None if all ranks touch it all.

    The use `needs` the earlier values unless it overwrites them. It reaches `volume` elements, along
    `rank` axes, and each of the host's loops in `sweeps` takes it along one more. A dim among `accumulates`
    makes several ranks add to one element.
    """

    buffer: Buffer
    axes: tuple[int | None, ...]
    volume: int
    rank: int
    needs: bool
    writes: bool
    accumulates: frozenset[int] = frozenset()
    reference: Reference | None = field(default=None, compare=False)
    sweeps: tuple[Var, ...] = ()

    @property
    def nbytes(self) -> int:
        return self.volume * self.buffer.element.dtype.itemsize

    @property
    def spread(self) -> int:
        return min(self.rank + len(self.sweeps), self.buffer.ndim)


@dataclass(frozen=True, eq=False)
class Phase:
    """A launch or a library's call, whose options are its dims; a directive; or else an array's arrival."""

    statement: Launch | LibraryCall | Place | None
    loops: Loops
    uses: tuple[Use, ...]

    @property
    def options(self) -> int:
        return len(self.uses[0].axes)


End = tuple[Phase, Use]
Flow = tuple[End, End]
"""The use that last placed an array, and one that needs its values."""


def frequency(loops: Iterable[For | While]) -> int:
    return math.prod(count(trips(loop), TRIPS) if isinstance(loop, For) else TRIPS for loop in loops)


def count(extent: Expr, guess: int = EXTENT) -> int:
    known = algebra.constant(extent)
    return guess if known is None else max(known, 1)


def common(a: Loops, b: Loops) -> Loops:
    return tuple(x for x, y in zip(a, b, strict=False) if x is y)


def flow_bytes(flow: Flow) -> int:
    """What passes in one iteration of the loops around both ends."""
    shared = {loop.index for loop in common(*(phase.loops for phase, _ in flow)) if isinstance(loop, For)}
    return min(int(use.nbytes * EXTENT ** len(set(use.sweeps) - shared)) for _, use in flow)


def work(block: Block, skipped: Iterable[Hashable] = ()) -> int:
    """Operations in all, leaving out the loops whose indices are `skipped`."""
    total = 0
    for s in block:
        if not (isinstance(s, For) and s.index in skipped):
            times = 1
            if isinstance(s, For | While):
                times = count(trips(s)) if isinstance(s, For) else TRIPS
            total += cost(*evaluated(s)) + isinstance(s, Store)
            total += times * sum(work(inner, skipped) for inner in blocks(s))
    return total


def launches(block: Block, loops: Loops = ()) -> Iterator[tuple[Launch | LibraryCall, Loops]]:
    """Each launch and each call of a library, with the host's loops around it."""
    for s in block:
        if isinstance(s, Launch | LibraryCall):
            yield s, loops
        else:
            for inner in blocks(s):
                yield from launches(inner, (*loops, s) if isinstance(s, For | While) else loops)


def find_flows(body: Block, aliases: Aliases) -> tuple[list[Phase], list[Flow]]:
    """The launches that can be split, and what reaches each. References to boundaries are left out."""
    found = [
        (s, loops, _uses(s, loops, aliases) if isinstance(s, Launch) else _batch_uses(s))
        for s, loops in launches(body)
        if s.dims
    ]
    ranks: dict[Buffer, int] = {}
    for use in (use for _, _, uses in found for use in uses):
        ranks[use.buffer] = max(ranks.get(use.buffer, 0), use.spread)
    phases = {
        id(launch): Phase(launch, loops, whole)
        for launch, loops, uses in found
        if (whole := tuple(use for use in uses if use.rank and use.spread == ranks[use.buffer]))
    }
    flow = _Reaching(phases, ranks)
    flow.block(body, {}, ())
    return list(phases.values()), list(flow.flows)


def _uses(launch: Launch, around: Loops, aliases: Aliases) -> list[Use]:
    test, local = Dependences(aliases, *launch.body), allocated(*launch.body)
    found = list(accesses(launch.body))
    is_product = isinstance(launch.body[0], Product)
    fresh = {a.buffer for a in found if a.writes and is_product}
    fresh |= {
        a.buffer
        for k, a in enumerate(found)
        if a.writes and _is_deep(a, found) and overwrites(k, found, test)
    }
    # ON HOME advises to run where an element lives, as a read of it would.
    found += [
        replace(a, element=loop.home, writes=False, op=None)
        for a in found
        for loop in a.loops
        if a.writes and loop.home
    ]
    return [_use(a, launch, around, test, a.buffer not in fresh) for a in found if a.buffer not in local]


def _batch_uses(call: LibraryCall) -> list[Use]:
    """The options are the dims of the batch, so that the axes that a library needs whole are never split."""
    buffers = [operand for operand in call.code.args if isinstance(operand, Buffer)]
    options = range(sum(dim is not None for dim in call.dims[0]))
    return [
        Use(
            buffer,
            tuple(dims.index(d) if d in dims else None for d in options),
            EXTENT**buffer.ndim,
            buffer.ndim,
            needs=k >= len(call.targets),
            writes=k < len(call.targets),
        )
        for k, (buffer, dims) in enumerate(zip(buffers, call.dims, strict=False))
        if options
    ]


def _is_deep(access: Access, found: list[Access]) -> bool:
    return all(len(other.loops) <= len(access.loops) for other in found if other.buffer == access.buffer)


def _use(access: Access, launch: Launch, around: Loops, test: Dependences, needs: bool) -> Use:
    indices = access.element.indices
    loops: dict[Expr, For] = {loop.index: loop for loop in access.loops}
    dims: dict[Expr, int] = {
        index: d for d, dim in enumerate(launch.dims) for index, _ in dim.shifts if index in loops
    }
    walked = [names(index) & test.variant for index in indices]
    axes = tuple(
        next(
            (k for k, index in enumerate(indices) if d in map(dims.get, walked[k]) and not loads(index)), None
        )
        for d in range(len(launch.dims))
    )
    extents = [
        max((count(trips(loops[name])) if name in loops else EXTENT for name in moving), default=1)
        for moving in walked
    ]
    across = names(*(index for index, moving in zip(indices, walked, strict=True) if not moving))
    sweeps = tuple(loop.index for loop in around if isinstance(loop, For) and loop.index in across)
    rows, offsets = [], []
    for index in indices:
        row: dict[Hashable, Fraction] = {}
        for atom, weight in _slopes(index).items():
            if names(atom) & test.variant or atom in sweeps:
                key = dims.get(atom, atom)
                row[key] = row.get(key, 0) + weight
        rows.append(row)
        offsets.append(without(index, test.variant))
    return Use(
        access.buffer,
        axes,
        math.prod(extents),
        sum(map(bool, walked)),
        needs or bool(sweeps),
        access.writes,
        frozenset(d for d, dim in enumerate(launch.dims) if access.op and access.buffer in dim.accumulated),
        Reference(access.buffer, tuple(rows), tuple(offsets)),
        sweeps,
    )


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


Reach = dict[Buffer, tuple[End, ...]]


class _Reaching:
    """Reaching definitions, where to define an array is to decide its layout. No definition: it is free."""

    def __init__(self, phases: dict[int, Phase], ranks: dict[Buffer, int]) -> None:
        self.phases, self.ranks = phases, ranks
        self.flows: dict[Flow, None] = {}
        self.pins: dict[Buffer, Place] = {}
        self.fixed: dict[tuple[int, Buffer], End] = {}

    def block(self, block: Block, reach: Reach, loops: Loops) -> Reach:
        for s in block:
            reach = self.statement(s, reach, loops)
        return reach

    def statement(self, s: Stmt, reach: Reach, loops: Loops) -> Reach:
        match s:
            case Launch():
                return self.launch(self.phases[id(s)], reach) if id(s) in self.phases else reach
            case LibraryCall() if id(s) in self.phases:
                return self.launch(self.phases[id(s)], reach)
            case Place():
                self.pins[s.buffer] = s
                return self.pin(s, s, reach, loops)
            case Bind():
                pairs = zip(s.targets, s.sources, strict=True)
                return reach | {new: self.sources(old, reach) if old else () for new, old in pairs}
            case Alloc():
                return reach | {s.buffer: ()}
            case If():
                # A loop's serial version, for when it is small, stands beside the one that matters.
                arms = [arm for arm in blocks(s) if not _is_serial(arm)] or [()]
                return self.join([self.block(arm, reach, loops) for arm in arms])
            case For() | While():
                top = reach
                while True:
                    end = self.block(s.body, top, (*loops, s))
                    if (wider := self.join([top, end])) == top:
                        return end
                    top = wider
        for inner in blocks(s):
            reach = self.block(inner, reach, loops)
        return reach | {name: () for name in defined(s) if isinstance(name, Buffer)}

    def join(self, arms: list[Reach]) -> Reach:
        buffers = dict.fromkeys(buffer for arm in arms for buffer in arm)
        return {b: tuple(dict.fromkeys(end for arm in arms for end in arm.get(b, ()))) for b in buffers}

    def sources(self, buffer: Buffer, reach: Reach) -> tuple[End, ...]:
        """An argument may arrive split along any axis."""
        if buffer in reach or not buffer.ndim:
            return reach.get(buffer, ())
        return (self.end(None, None, buffer, tuple(range(buffer.ndim)), ()),)

    def end(
        self, at: Stmt | None, place: Place | None, buffer: Buffer, axes: tuple[int, ...], loops: Loops
    ) -> End:
        if (id(at), buffer) not in self.fixed:
            rank = self.ranks.get(buffer, 0)
            use = Use(buffer, axes or (None,), EXTENT**rank, rank, needs=True, writes=True)
            self.fixed[id(at), buffer] = Phase(place, loops, (use,)), use
        return self.fixed[id(at), buffer]

    def pin(self, at: Stmt, place: Place, reach: Reach, loops: Loops) -> Reach:
        end = self.end(at, place, place.buffer, place.axes, loops)
        self.flows |= {(source, end): None for source in reach.get(place.buffer, ())}
        return reach | {place.buffer: (end,)}

    def launch(self, phase: Phase, reach: Reach) -> Reach:
        for use in phase.uses:
            for source in self.sources(use.buffer, reach) if use.needs else ():
                self.flows[source, (phase, use)] = None
        written = {use.buffer: ((phase, use),) for use in phase.uses if use.writes}
        reach = reach | written
        for buffer in written:
            if buffer in self.pins:  # What a directive has placed goes back there.
                assert phase.statement is not None
                reach = self.pin(phase.statement, self.pins[buffer], reach, phase.loops)
        return reach


def _is_serial(arm: Block) -> bool:
    found = [s for s in statements(arm) if isinstance(s, Launch)]
    return len(found) == 1 and not found[0].dims and isinstance(found[0].body[0], For | While)
