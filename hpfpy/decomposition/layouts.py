"""The compiler's part in choosing layouts: the phases of a function, merged into regions, with their sizes.

Sizes, ranks and the layouts of arguments are known only to the runtime, which picks each region's grid. It
is asked once for each *segment*: as many statements as have sizes that can be told at the first of them.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from hpfpy.analysis.aliases import Aliases
from hpfpy.decomposition.estimates import Estimates, Sized
from hpfpy.decomposition.merging import Merged, bring_together, merge
from hpfpy.decomposition.phases import Flow, Loops, Phase, find_flows, find_phases, work
from hpfpy.ir.nodes import Block, Buffer, Decide, Expr, For, If, Launch, Place, Python, Stmt, Var, While
from hpfpy.ir.walk import Name, blocks, defined, loads, map_blocks, names, statements, trips


@dataclass(frozen=True)
class Segment:
    phases: dict[Phase, Sized]
    flows: list[Flow]
    regions: list[Merged]


def choose_layouts(
    body: Block, parameters: Sequence[Var | Buffer], aliases: Aliases, disable: frozenset[str]
) -> Block:
    """Without "merge", each launch stays where it is, and the runtime decides for it alone."""
    body = _weighed(body, ())
    if "merge" in disable:
        return body
    phases = find_phases(body, aliases)
    return _with_decisions(_together(body, phases, aliases), set(parameters), phases)


def _weighed(block: Block, loops: Loops) -> Block:
    """Note in each launch how its work divides."""
    result: list[Stmt] = []
    for s in block:
        if isinstance(s, Launch) and s.dims:
            total = max(work(s.body), 1)
            repeated = tuple(round(work(s.body, dict(dim.shifts)) / total, 2) for dim in s.dims)
            order = tuple(sorted(s.order, key=lambda d: (bool(s.dims[d].accumulated), repeated[d] > 0.1)))
            result.append(
                replace(s, order=order, repeated=repeated, cyclic=_is_triangular(s, order[0], loops))
            )
        elif isinstance(s, Launch):
            result.append(s)
        else:
            inside = (*loops, s) if isinstance(s, For | While) else loops
            result.append(map_blocks(s, partial(_weighed, loops=inside)))
    return tuple(result)


def _is_triangular(launch: Launch, preferred: int, loops: Loops) -> bool:
    """Whether work varies along a dim, or it and another loop shrink as a loop around them goes on."""
    own = {index for index, _ in launch.dims[preferred].shifts}
    counts = [
        (s.index, names(trips(s)))
        for s in statements(launch.body)
        if isinstance(s, For) and not loads(trips(s))
    ]
    around = {loop.index for loop in loops if isinstance(loop, For)}
    shrinking = {index for index, count in counts if count & around}
    return any(count & own for _, count in counts) or bool(shrinking & own and shrinking - own)


def _together(block: Block, phases: dict[int, Phase], aliases: Aliases) -> Block:
    def decomposition(launch: Launch) -> Hashable:
        """The axes of its largest array that a launch can split, unless it can split any."""
        if (phase := phases.get(id(launch))) is None:
            return None
        largest = max(phase.uses, key=lambda use: (use.rank, use.writes))
        free = tuple(any(isinstance(loop, int) for loop in row) for row in largest.reference.rows)
        return None if all(free) else free

    return tuple(
        s
        if isinstance(s, Launch) or not blocks(s)
        else map_blocks(s, lambda inner: _together(inner, phases, aliases))
        for s in bring_together(block, decomposition, aliases)
    )


def _with_decisions(block: Block, known: set[Name], phases: dict[int, Phase]) -> Block:
    """`known` names are bound beforehand."""
    result: list[Stmt] = []
    pending: list[Stmt] = []
    estimates = Estimates(known, phases)
    for s in block:
        own = {phases[id(t)] for t in statements((s,)) if id(t) in phases}
        later = estimates.after(s)
        if own - later.sized.keys() or (own and not estimates.sized):
            afresh = Estimates(known, phases).after(s)
            is_nested = isinstance(s, If) and bool(own - afresh.sized.keys())
            if is_nested or not estimates.sized or len(afresh.sized) > len(own & later.sized.keys()):
                result += _decided(pending, estimates)
                pending, later = [], afresh
            if is_nested:
                result.append(map_blocks(s, partial(_with_decisions, known=known, phases=phases)))
                known = known | _bound(s)
                estimates = Estimates(known, phases)
                continue
        pending.append(s)
        estimates, known = later, known | _bound(s)
    return (*result, *_decided(pending, estimates))


def _bound(s: Stmt) -> set[Name]:
    """The names that certainly have values afterwards."""
    if isinstance(s, If):
        return set.intersection(*({name for t in arm for name in _bound(t)} for arm in (s.body, s.orelse)))
    if isinstance(s, Launch):
        return {variable for variable, op in s.results if op != "last"}
    return set() if isinstance(s, For) else set(defined(s))


def _decided(block: list[Stmt], estimates: Estimates) -> list[Stmt]:
    """The statements of a segment, after the decision for them if there is anything to decide."""
    sized = estimates.sized
    if not any(not isinstance(p.statement, Place) and (p.rank > 1 or sized[p].rounds) for p in sized):
        return block
    given = {shape for each in sized.values() for shape in each.shapes.values() if isinstance(shape, Buffer)}
    flows = [
        flow
        for flow in find_flows(tuple(block), estimates.phases)
        if flow.reader in sized
        and (flow.source.phase in sized or (not flow.source.phase and flow.source.buffer in given))
    ]
    formulas: list[Expr] = []
    for values, shapes, rounds in sized.values():
        formulas += values.values()
        formulas += [extent for shape in shapes.values() if isinstance(shape, tuple) for extent in shape]
        formulas += [length for _, length in rounds]
    operands = [name for group in (given, names(*formulas)) for name in sorted(group, key=lambda n: n.name)]
    segment = Segment(sized, flows, merge(list(sized), flows))
    return [Decide((), Python("", tuple(operands)), block[0].span, segment=segment), *block]
