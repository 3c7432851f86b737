"""Region merging: uniting the phases that one linear decomposition serves, and running them side by side."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from fractions import Fraction

from hpfpy.analysis.aliases import Aliases
from hpfpy.decomposition import linear
from hpfpy.decomposition.phases import Flow, Phase, Use
from hpfpy.ir.nodes import Alloc, Assign, Block, Check, Launch, Place, Stmt
from hpfpy.ir.walk import effects, expressions, may_fail, statements

MAX_DISTANCE = 32
"""How many statements a region may overtake."""


Merged = dict[Phase, tuple[tuple[int, Fraction], ...]]
"""For each dim of each phase of a region, the direction of the grid that it lies along, and its c there."""


def merge(phases: Sequence[Phase], flows: Iterable[Flow]) -> list[Merged]:
    """Unite regions between which arrays flow, wherever that leaves them every direction that they had.

    Any other union would trade parallelism for locality, and only the real sizes can tell if that pays.
    """
    home: dict[Phase, Merged] = {p: {p: tuple((d, Fraction(1)) for d in range(p.dims))} for p in phases}
    ties: dict[Phase, list[tuple[Phase, Use, Phase, Use]]] = defaultdict(list)
    for tie in (found := list(ties_of(flows))):
        ties[tie[0]].append(tie)
        ties[tie[2]].append((*tie[2:], *tie[:2]))
    for writer, _, reader, _ in found:
        small, large = sorted((home[writer], home[reader]), key=len)
        if small is large or writer.dims != reader.dims:
            continue
        between = [tie for phase in small for tie in ties[phase] if tie[2] in large]
        first = [_by_direction(k, use, small[phase]) for k, (phase, use, _, _) in enumerate(between)]
        second = [_by_direction(k, use, large[phase]) for k, (_, _, phase, use) in enumerate(between)]
        if (turned := _common_directions(writer.dims, first, second)) is not None:
            for phase, dims in small.items():
                large[phase] = tuple((turned[g][0], c * turned[g][1]) for g, c in dims)
                home[phase] = large
    return list({id(region): region for region in home.values()}.values())


def ties_of(flows: Iterable[Flow]) -> Iterator[tuple[Phase, Use, Phase, Use]]:
    """Pairs of references to one value. Arrays of lower rank than a nest's largest can be replicated."""
    for (writer, written), reader, read in flows:
        if writer and not any(p.pipelined or isinstance(p.statement, Place) for p in (writer, reader)):
            yield from (
                (writer, store, reader, use)
                for store in _alike(writer.uses)
                if store.buffer == written and store.writes and store.rank == writer.rank
                for use in _alike(reader.uses)
                if use.buffer == read and use.rank == reader.rank
            )


def _alike(uses: Iterable[Use]) -> list[Use]:
    """One of each set of references that differ only in their offsets."""
    return list(
        {(u.buffer, u.writes, *(tuple(row.items()) for row in u.reference.rows)): u for u in uses}.values()
    )


def _by_direction(array: int, use: Use, dims: Sequence[tuple[int, Fraction]]) -> linear.Reference:
    """The reference as if the region's directions were its loops."""

    def row(slopes: Mapping[Hashable, Fraction | int]) -> dict[Hashable, Fraction | int]:
        return dict(
            (dims[loop][0], slope / dims[loop][1]) if isinstance(loop, int) else (loop, slope)
            for loop, slope in slopes.items()
        )

    return linear.Reference(array, tuple(map(row, use.reference.rows)), (0,) * use.buffer.ndim)


def _common_directions(
    count: int, first: list[linear.Reference], second: list[linear.Reference]
) -> dict[Hashable, tuple[int, Fraction]] | None:
    """For each direction of one region, that of another and the ratio of their scales, if all are paired."""
    nests = [
        linear.Nest(name, tuple(range(count)), tuple(side))
        for name, side in zip("ab", (first, second), strict=True)
    ]
    paired: dict[Hashable, tuple[int, Fraction]] = {}
    for direction in linear.decompose(nests):
        if not direction.skewed and "a" in direction.scales and "b" in direction.scales:
            ((own, scale),), ((other, unit),) = (direction.scales[name].items() for name in "ab")
            assert isinstance(other, int)
            paired[own] = other, Fraction(scale, unit)
    return paired if len(paired) == len({other for other, _ in paired.values()}) == count else None


def bring_together(block: Block, decomposition: Callable[[Launch], Hashable], aliases: Aliases) -> Block:
    """Move each launch up behind the last one of its `decomposition`, if it is independent of all between.

    Launches whose decomposition is None go with any. A launch takes the allocations just before it along.
    """
    groups: list[tuple[Hashable, list[Stmt]]] = []
    pending: list[Stmt] = []
    for s in block:
        pending.append(s)
        if isinstance(s, Alloc):
            continue
        kind = decomposition(s) if isinstance(s, Launch) else None
        recent = range(len(groups) - 1, max(len(groups) - MAX_DISTANCE, 0) - 1, -1)
        place = next((k + 1 for k in recent if groups[k][0] == kind is not None), len(groups))
        between = groups[place:]
        pays = any(other is not None for other, _ in between)
        if not pays or not _commute(pending, [t for _, group in between for t in group], aliases):
            place = len(groups)
        groups.insert(place, (kind, pending))
        pending = []
    return (*(s for _, group in groups for s in group), *pending)


def _commute(first: list[Stmt], second: list[Stmt], aliases: Aliases) -> bool:
    # Of two errors, the earlier must be the one raised; and host code may guard what follows it.
    if not all(isinstance(s, Launch | Alloc | Assign) for s in second) or _may_raise(first):
        return False
    a, b = effects(*first), effects(*second)
    return not (
        aliases.close(a.writes) & b.touched or aliases.close(b.writes) & a.touched or _may_raise(second)
    )


def _may_raise(block: list[Stmt]) -> bool:
    return may_fail(*expressions(block)) or any(isinstance(s, Check) for s in statements(block))
