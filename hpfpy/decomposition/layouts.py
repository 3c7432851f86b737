"""Choosing which dim of each region the ranks split, and telling the runtime what that choice rests on.

The layouts in which arguments arrive, and all sizes, are known only to the runtime. So a launch keeps all
its dims, in order of merit, and learns which of its arrays each dim would force to move afterwards.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from hpfpy.analysis.aliases import Aliases
from hpfpy.decomposition import dynamic, linear
from hpfpy.decomposition.merging import bring_together
from hpfpy.decomposition.phases import Flow, Loops, Phase, Use, common, find_flows, frequency, without
from hpfpy.ir.nodes import (
    Bind,
    Block,
    Buffer,
    Decision,
    Expr,
    For,
    Host,
    Launch,
    Place,
    Python,
    Stmt,
    Var,
    While,
)
from hpfpy.ir.walk import Name, defined, effects, loads, map_blocks, names, statements, trips


def choose_layouts(
    body: Block, parameters: Sequence[Var | Buffer], aliases: Aliases, disable: frozenset[str]
) -> Block:
    """Without "merge", each region is decided on its own and stays where it is."""
    merge = "merge" not in disable
    phases, flows = find_flows(body, aliases)
    return _Chooser(phases, flows if merge else [], aliases, merge).block(body, set(parameters), ())


class _Chooser:
    def __init__(self, phases: list[Phase], flows: list[Flow], aliases: Aliases, merge: bool) -> None:
        self.aliases, self.merge = aliases, merge
        self.phases = {id(phase.statement): phase for phase in phases}
        self.plan = dynamic.plan(phases, flows)
        self.moves = set(self.plan.moves)
        self.leaving: dict[Phase, list[Flow]] = defaultdict(list)
        self.entering: dict[Phase, list[Flow]] = defaultdict(list)
        for flow in flows:
            self.leaving[flow[0][0]].append(flow)
            self.entering[flow[1][0]].append(flow)
        #: The outermost loops in which some array changes its axis in every iteration.
        self.restless = {
            id(shared[0])
            for (writer, _), (reader, use) in self.plan.moves
            if self.axis(reader, use) is not None and (shared := common(writer.loops, reader.loops))
        }
        self.written: dict[int, frozenset[Name]] = {}

    def axis(self, phase: Phase, use: Use) -> int | None:
        return use.axes[self.plan.choices[phase]]

    def block(self, block: Block, bound: set[Name], loops: Loops) -> Block:
        result: list[Stmt] = []
        for s in bring_together(block, self.decomposition, self.aliases) if self.merge else block:
            if isinstance(s, Launch):
                result.append(self.launch(s, loops))
                continue
            inside = loops
            if isinstance(s, For | While):
                result += self.orient(s, bound) if self.merge and not loops else ()
                inside = (*loops, s)
                self.written[id(s)] = self.aliases.close(effects(s).writes)
            result.append(map_blocks(s, partial(self.block, bound=bound, loops=inside)))
            bound = bound.union(defined(s))
        return tuple(result)

    def decomposition(self, launch: Launch) -> Hashable:
        """The axis along which the launch splits its largest array."""
        if (phase := self.phases.get(id(launch))) is None:
            return None
        largest = max(phase.uses, key=lambda use: (use.volume, use.writes))
        return largest.buffer.ndim, self.axis(phase, largest)

    def launch(self, launch: Launch, loops: Loops) -> Launch:
        if (phase := self.phases.get(id(launch))) is None:
            return launch
        chosen, regrets = self.plan.choices[phase], self.plan.regrets[phase]
        order = tuple(sorted(launch.order, key=lambda d: (d != chosen, regrets[d])))
        steady = {use.buffer for use in phase.uses if loops and use.buffer not in self.written[id(loops[-1])]}
        cyclic = _is_triangular(launch, order[0], loops)
        decision = Decision(
            later=tuple(self.later(phase, d) for d in range(phase.options)),
            repeated=tuple(round(share, 2) for share in dynamic.repeated(launch)),
            invariant=frozenset(steady),
            cyclic=cyclic,
            reasons=tuple(dict.fromkeys(self.reasons(phase, cyclic))),
        )
        return replace(launch, order=order, decision=decision)

    def acceptable(self, phase: Phase) -> list[int]:
        """The options that are about as good as the best. Where arrays move in a loop, ties do not mix."""
        if isinstance(phase.statement, Launch) and phase.loops and id(phase.loops[0]) in self.restless:
            return [self.plan.choices[phase]]
        slack = frequency(phase.loops) * dynamic.move_time(max(use.nbytes for use in phase.uses)) // 2
        return [k for k, regret in enumerate(self.plan.regrets[phase]) if regret <= slack]

    def later(self, phase: Phase, dim: int) -> frozenset[Buffer]:
        """What readers would move of a phase's results, each time that it runs, if `dim` were split."""
        return frozenset(
            written.buffer
            for (_, written), (reader, read) in self.leaving[phase]
            if len(common(phase.loops, reader.loops)) == len(phase.loops)
            and any(axis is not None for axis in read.axes)
            and not any(dynamic.serves(written.axes[dim], read.axes[k]) for k in self.acceptable(reader))
        )

    def reasons(self, phase: Phase, cyclic: bool) -> Iterator[str]:
        chosen, times = self.plan.choices[phase], dynamic.own_times(phase)
        largest = max(phase.uses, key=lambda use: (use.writes, use.volume))
        names = [_dim_name(phase, largest, d) for d in range(phase.options)]
        if phase.options == 1 and largest.rank > 1:
            yield f"only {names[0]} can be split"
        own = "".join(names[chosen].partition(" of ")[1:])
        for d in (d for d in range(phase.options) if d != chosen):
            summed = [use.buffer.name for use in phase.uses if d in use.accumulates]
            shared = [
                use.buffer.name for use in phase.uses if use.axes[d] is None and use.axes[chosen] is not None
            ]
            moved = sorted(buffer.name for buffer in self.later(phase, d) - self.later(phase, chosen))
            if moved:
                why = f"`{moved[0]}` would have to be reorganized afterwards"
            elif summed:
                why = f"every rank would add up a copy of `{summed[0]}`"
            elif times[d] > 1.5 * times[chosen]:
                why = "the work would not divide as well"
            elif shared:
                why = f"every rank would need all of `{shared[0]}`"
            elif d not in self.acceptable(phase):
                why = "more would have to be reorganized around it"
            else:
                why = "either would do, so the arrays' layout decides"
            other = "an inner loop" if names[d] == names[chosen] else names[d].removesuffix(own)
            yield f"splits {names[chosen]} rather than {other}: {why}"
        for flow in filter(self.moves.__contains__, self.entering[phase]):
            (writer, _), (_, use) = flow
            if writer.statement is not None:
                how = "is needed whole" if self.axis(phase, use) is None else "changes its axis"
                cause = "the directive on line" if isinstance(writer.statement, Place) else "line"
                yield f"`{use.buffer.name}` {how} after {cause} {writer.statement.span.line}"
        if cyclic:
            yield "the work is triangular, so new arrays are dealt cyclically"
        if not self.plan.exact and phase.options > 1:
            yield "the function is too entangled for an exact choice, so this one is greedy"

    def orient(self, loop: For | While, bound: set[Name]) -> Iterator[Stmt]:
        """Have the runtime lay out together the arrays that some fixed layout serves throughout a loop."""
        inside = [self.phases[id(s)] for s in statements(loop.body) if id(s) in self.phases]
        inside.sort(key=lambda phase: -frequency(phase.loops))
        changing = effects(loop).writes
        swaps = [nest for s in statements(loop.body) if isinstance(s, Bind) for nest in _swaps(s)]
        # If the arrays that are only read stand in the way, ranks can keep copies of them.
        directions = _directions(inside, swaps, None) or _directions(inside, swaps, changing)
        groups: dict[tuple[Buffer, ...], list[linear.Direction]] = defaultdict(list)
        for direction in sorted(directions, key=lambda direction: not self.is_planned(direction)):
            arrays = (owner for owner in direction.scales if isinstance(owner, Buffer) and owner in bound)
            groups[tuple(sorted(arrays, key=lambda buffer: buffer.name))].append(direction)
        for buffers, found in groups.items():
            if len(found) * len(buffers) > 1 and changing.intersection(buffers):
                yield Host((), _orientation(buffers, found, bound - changing), loop.span, pure=True)

    def is_planned(self, direction: linear.Direction) -> bool:
        return all(self.plan.choices[p] in row for p, row in direction.scales.items() if isinstance(p, Phase))


def _orientation(buffers: tuple[Buffer, ...], directions: list[linear.Direction], known: set[Name]) -> Python:
    """The call of the runtime's `orient`. Displacements keep only the terms that are `known` by then."""
    operands: list[Expr] = [*buffers]
    arguments = ["".join(f"__{k}, " for k in range(len(buffers)))]
    for direction in directions:
        arguments.append("")
        for buffer in buffers:
            ((axis, scale),) = direction.scales[buffer].items()
            offset = direction.offsets[buffer]
            arguments[-1] += f"({axis}, {scale}, __{len(operands)}), "
            operands.append(without(offset, names(offset) - known))
    return Python(f"rt.engine.orient({', '.join(f'({text})' for text in arguments)})", tuple(operands))


def _directions(
    phases: list[Phase], swaps: list[linear.Nest], among: frozenset[Name] | None
) -> list[linear.Direction]:
    """Arrays of lower rank than a nest's largest are small enough to replicate, and so constrain nothing."""
    nests = []
    for phase in phases:
        rank = max(use.rank for use in phase.uses)
        whole = (use for use in phase.uses if use.rank == rank and (among is None or use.buffer in among))
        if references := tuple(use.reference for use in whole if use.reference):
            nests.append(linear.Nest(phase, tuple(range(phase.options)), references))
    return [direction for direction in linear.decompose(nests + swaps) if not direction.skewed]


def _swaps(bind: Bind) -> Iterator[linear.Nest]:
    """Names that pass an array on share its layout, as if one were copied to the other."""
    for target, source in zip(bind.targets, bind.sources, strict=True):
        if source is not None:
            axes = tuple(range(target.ndim))
            rows = tuple({axis: 1} for axis in axes)
            references = tuple(linear.Reference(b, rows, (0,) * len(axes)) for b in (target, source))  # type: ignore[arg-type]
            yield linear.Nest((id(bind), target.name), axes, references)


def _dim_name(phase: Phase, largest: Use, dim: int) -> str:
    use = next((use for use in (largest, *phase.uses) if use.axes[dim] is not None), None)
    return f"axis {use.axes[dim]} of `{use.buffer.name}`" if use else f"loop {dim}"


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
