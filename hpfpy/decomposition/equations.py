"""The linear decomposition of merged regions, written out for users."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import NamedTuple

from hpfpy.decomposition import linear
from hpfpy.decomposition.layouts import Segment
from hpfpy.decomposition.merging import Merged, ties_of
from hpfpy.decomposition.phases import Phase, Use
from hpfpy.diagnostics import Span
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Buffer, Place
from hpfpy.ir.printing import Printer

NOTATION = (
    "Iteration i of a nest runs on the virtual processor c.i + gamma, and element a of an array lives on "
    "d.a + delta. A reference F i + f needs at most a halo if d F = c, where c is 0 along sequential loops."
)


class System(NamedTuple):
    """The `equations` of a region's `nests`. Each of the `solutions` may become an axis of the grid."""

    nests: list[Span]
    equations: list[str]
    solutions: list[str]


def systems(segment: Segment) -> Iterator[System]:
    for region in segment.regions:
        phases = [
            phase for phase in segment.phases if phase in region and not isinstance(phase.statement, Place)
        ]
        if phases:
            yield _system(phases, _arrays(region, segment))


def _arrays(region: Merged, segment: Segment) -> dict[Buffer, Buffer]:
    """Names that pass an array on stand for one, which has the first of them."""
    first: dict[Buffer, Buffer] = {}
    for writer, store, reader, use in ties_of(segment.flows):
        if writer in region and reader in region:
            kept, dropped = sorted(
                (first.get(u.buffer, u.buffer) for u in (store, use)), key=lambda b: b.name
            )
            first = {name: kept if other == dropped else other for name, other in first.items()} | {
                dropped: kept
            }
    return first


def _system(phases: list[Phase], arrays: dict[Buffer, Buffer]) -> System:
    nests, equations = [], dict[str, None]()
    lines = [phase.statement.span.line for phase in phases]
    for number, (phase, line) in enumerate(zip(phases, lines, strict=True)):
        name = f"line {line}{chr(39) * lines[:number].count(line)}"
        references = []
        for use in (use for use in phase.uses if use.rank == phase.rank):
            array = arrays.get(use.buffer, use.buffer).name
            references.append(linear.Reference(array, use.reference.rows, use.reference.offsets))
            equations[f"d({array}) {_matrix(use, phase.dims)} = c({name})"] = None
        nests.append(linear.Nest(name, tuple(range(phase.dims)), tuple(references)))
    lengths = {r.array: len(r.rows) for nest in nests for r in nest.references}
    solutions = [_solution(found, lengths, phases[0].dims) for found in linear.decompose(nests)]
    if not solutions:
        written = {arrays.get(u.buffer, u.buffer).name for phase in phases for u in phase.uses if u.writes}
        nests = [replace(n, references=tuple(r for r in n.references if r.array in written)) for n in nests]
        copied = f", with copies of {', '.join(str(array) for array in lengths if array not in written)}"
        solutions = [_solution(found, lengths, phases[0].dims) + copied for found in linear.decompose(nests)]
    return System([phase.statement.span for phase in phases], list(equations), solutions)


def _matrix(use: Use, dims: int) -> str:
    """F, with a column for each dim, and after a bar for each sequential loop that it involves."""
    sequential = dict.fromkeys(
        loop for row in use.reference.rows for loop in row if not isinstance(loop, int)
    )
    groups: list[list[Hashable]] = [list(range(dims)), list(sequential)]
    rows = (
        " | ".join(" ".join(str(row.get(loop, 0)) for loop in loops) for loops in groups if loops)
        for row in use.reference.rows
    )
    return f"[{'; '.join(rows)}]"


def _solution(direction: linear.Direction, lengths: dict[Hashable, int], dims: int) -> str:
    """Owners of equal vectors are named together, and offsets only where they are not 0."""
    vectors: dict[tuple[int, ...], list[str]] = {}
    offsets = []
    for owner, scales in direction.scales.items():
        vector, offset = ("d", "delta") if owner in lengths else ("c", "gamma")
        vectors.setdefault(tuple(scales.get(k, 0) for k in range(lengths.get(owner, dims))), []).append(
            f"{vector}({owner})"
        )
        if (value := direction.offsets.get(owner, algebra.ZERO)) != algebra.ZERO:
            offsets.append(f"{offset}({owner}) = {Printer().text(value)}")
    equal = [f"{' = '.join(names)} = ({' '.join(map(str, vector))})" for vector, names in vectors.items()]
    return "; ".join([*equal, *offsets]) + (
        ", which is skewed, as no layout can be" if direction.skewed else ""
    )
