"""The dynamic decomposition: a grid for each phase, so that computing and reorganizing take least time.

It is solved when the sizes, the ranks, the machine and the layouts of the arguments are known. Phases that
the compiler has merged take one grid. Only if something must then move are they also tried apart.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes, layout
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe import references
from hpfpy_runtime.describe.decomposition import Batch, Directive, Flow, Graph, Phase
from hpfpy_runtime.describe.kernel import RegionKernel
from hpfpy_runtime.machine.cost import Machine
from hpfpy_runtime.place import costs, grids
from hpfpy_runtime.place.costs import Nest, Split, Use
from hpfpy_runtime.place.selection import MAX_TABLE, Factor, select

MAX_AXES = 4
MAX_OWN, MAX_OPTIONS = 5, 10
"""A region's own best grids are weighed, and those of its neighbours up to so many in all."""

SHAPING_PHASES = 4
"""The shape of a region's grid is fitted to so many of its costliest phases."""

PLANNING = 20
"""Planning a reorganization takes about as long as starting so many exchanges."""

WORTH_PARTING = 0.1
"""Merged phases take different grids only if that saves this share of the time in reorganizations."""


class Choice(NamedTuple):
    """How a phase is split. The operands numbered in `foreseen` lie otherwise, and the `moved` come along.

    At the sizes that were assumed, the busiest rank has this `share` of the positions.
    """

    split: Split
    foreseen: frozenset[int] = frozenset()
    moved: frozenset[int] = frozenset()
    share: float = 1


class Decision(NamedTuple):
    """A choice for each phase of a graph that has one, and the same by the `sites` of their kernels.

    The phases should take about so many `seconds` on one rank.
    """

    choices: dict[int, Choice]
    sites: dict[Hashable, Choice]
    seconds: float


class _Node(NamedTuple):
    """A phase, or with a `given` split the place where an array lies. `names` are those of its slots."""

    nest: Nest
    names: Sequence[str]
    phase: Phase | None = None
    given: Split | None = None

    @property
    def times(self) -> int:
        return self.phase.times if self.phase else 1

    def uses(self, name: str) -> list[Use]:
        return [use for use in self.nest.uses if self.names[use.slot] == name and not use.irregular]


class _Reading(NamedTuple):
    node: int
    use: Use
    nbytes: float
    reluctance: float


_Definition = tuple[int, Use, int]
"""A node, the use by which it places an array, and how often that reaches some readers."""

_Option = dict[int, Split]
"""A split for each node of a region."""


def decide(graph: Graph, given: Mapping[str, Facts], machine: Machine, calls: int = 1) -> Decision:
    """`given` are the buffers that exist beforehand. They are taken to serve so many `calls`."""
    facts = dict(given)
    for name, array in graph.arrays.items():
        if isinstance(array, str):
            facts[name] = Facts(given[array].shape, given[array].dtype)
        else:
            facts[name] = Facts(tuple(max(int(n), 0) for n in array[0]), np.dtype(array[1]))
    problem = _Problem(machine)
    for number, phase in enumerate(graph.phases):
        if phase.times > 0 and (node := _node(phase._replace(times=phase.times * calls), facts, machine)):
            problem.nodes[number] = node
    for flow in graph.flows:
        if flow.source is None:
            problem.arrive(flow, given[flow.written], calls)
        else:
            problem.connect(flow._replace(times=flow.times * calls))
    choices = problem.solve()
    kernels = {number: graph.phases[number].kernel for number in choices}
    sites = {k.site: choices[number] for number, k in kernels.items() if not isinstance(k, Directive)}
    return Decision(choices, sites, sum(node.times * node.nest.seconds for node in problem.nodes.values()))


def decide_alone(
    region: RegionKernel, nest: Nest, homes: Mapping[int, Facts], machine: Machine
) -> Split | None:
    """For a launch that no graph has foreseen, by where the buffers in its slots lie now."""
    problem, names = _Problem(machine), [str(slot) for slot in range(1 + max(u.slot for u in nest.uses))]
    problem.nodes[0] = _Node(nest, names, Phase(region))
    for slot, facts in homes.items():
        problem.arrive(Flow(None, names[slot], 0, names[slot]), facts, 1)
    choice = problem.solve().get(0)
    return choice.split if choice else None


def nest_of(
    kernel: RegionKernel | Batch,
    space: Sequence[range],
    work: float | None,
    uses: tuple[Use, ...],
    machine: Machine,
) -> Nest:
    positions, nbytes = math.prod(map(len, space)), sum(use.nbytes for use in uses)
    nest = Nest(tuple(map(len, space)), machine.compute_time((work or 1) * positions, nbytes), uses)
    if isinstance(kernel, Batch):
        return nest
    if kernel.is_product:
        slowest = min(group.processor.rate("matrix_flops") for group in machine.groups)
        symmetric = (
            len({(use.slot, use.dims.index(2)) for use in uses if not use.writes and 2 in use.dims}) == 1
        )
        return nest._replace(seconds=2 * positions / slowest, symmetric=symmetric)
    return nest._replace(repeated=kernel.repeated)


def _node(phase: Phase, facts: Mapping[str, Facts], machine: Machine) -> _Node | None:
    kernel = phase.kernel
    if isinstance(kernel, Directive):
        shape = facts[kernel.buffer].shape
        formats = [layout.Format("BLOCK" if k in kernel.axes else "*") for k in range(len(shape))]
        node = _lying(kernel.buffer, facts[kernel.buffer], layout.distribute(formats, shape, machine.size))
        return node._replace(phase=phase) if math.prod(shape) else None
    names = phase.buffers if isinstance(kernel, Batch) else phase.buffers or kernel.buffers
    operands = dict(enumerate(facts[name] for name in names))
    if isinstance(kernel, Batch):
        footprint = kernel.footprint([each.shape for each in operands.values()])
    else:
        footprint = kernel.footprint_at(tuple(map(int, phase.sizes)))
    space = tuple(footprint.space)
    found = (
        references.normalize(footprint.accesses, space, range(len(operands)), operands) if all(space) else []
    )
    if not found:
        return None
    uses = costs.uses_of(found, operands, len(space) if phase.pipelined else -1)
    nest = nest_of(kernel, space, footprint.work, uses, machine)
    if phase.pipelined:
        across = [
            n for use in uses for n, dim in zip(use.extents, use.dims, strict=True) if dim == len(space)
        ]
        nest = nest._replace(extents=(*nest.extents, max(across, default=1)), pipelined=True)
    return _Node(nest, names, phase)


def _lying(name: str, facts: Facts, where: layout.Layout) -> _Node:
    use = costs.whole(0, facts)._replace(writes=True)
    return _Node(Nest(facts.shape, 0, (use,)), [name], given=costs.outline(where.mapping))


class _Problem:
    """`nodes` have the numbers of their phases, and arrays that arrive have negative ones."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.nodes: dict[int, _Node] = {}
        self.readings: dict[_Definition, list[_Reading]] = defaultdict(list)
        self._arrivals: dict[str, int] = {}
        self._running = cache(lambda node, split: costs.running(machine, self.nodes[node].nest, split))
        self._moving = cache(partial(costs.moving, machine))

    def arrive(self, flow: Flow, facts: Facts, calls: int) -> None:
        if facts.layout is None or not (facts.home or facts.pinned) or not facts.volume:
            return
        number = self._arrivals.setdefault(flow.written, -1 - len(self._arrivals))
        self.nodes[number] = _lying(flow.written, facts, facts.layout)
        if facts.home:
            self.connect(flow._replace(source=number, times=calls if facts.pinned else 1))
        if facts.pinned and flow.reader in self.nodes:  # What a directive has placed goes back there.
            self.connect(Flow(flow.reader, flow.read, number, flow.written, self.nodes[flow.reader].times))

    def connect(self, flow: Flow) -> None:
        if flow.source not in self.nodes or flow.reader not in self.nodes or flow.times < 1:
            return
        source, reader = self.nodes[flow.source], self.nodes[flow.reader]
        writes = [use for use in source.uses(flow.written) if use.writes]
        if not writes:
            return
        written = max(writes, key=lambda use: use.nbytes)
        reluctance = PLANNING * self.machine.exchange_overhead / flow.times
        for use in reader.uses(flow.read):
            # A loop around one end alone may take it over the array a slice at a time.
            nbytes = min(
                written.nbytes * max(source.times // flow.times, 1),
                use.needed * _sweeps(reader, use, written, flow),
            )
            self.readings[flow.source, written, flow.times].append(
                _Reading(flow.reader, use, nbytes, reluctance)
            )

    def solve(self) -> dict[int, Choice]:
        merged: dict[object, list[int]] = defaultdict(list)
        for number, node in self.nodes.items():
            is_merged = node.phase is not None and node.phase.merged >= 0
            merged[("merged", node.phase.merged) if node.phase and is_merged else number].append(number)
        regions = list(merged.values())
        best = self._select(regions, [self._own(region) for region in regions])
        if len(regions) < len(self.nodes) and (moving := self._reorganizing(best)):
            parted = self._select([[number] for number in best], [[{k: split}] for k, split in best.items()])
            if self._total(parted) < self._total(best) - WORTH_PARTING * moving:
                best = parted
        return dict(self._choices(best))

    def _option(self, region: list[int], number: int, split: Split) -> _Option:
        """The splits that go with that of one node."""
        if len(region) == 1:
            return {number: split}
        along = {
            g: a and a.turned(turned) for a, (g, turned) in zip(split, self._directions(number), strict=True)
        }
        return {
            k: tuple(a.turned(turned) if (a := along[g]) else None for g, turned in self._directions(k))
            for k in region
        }

    def _directions(self, number: int) -> list[tuple[int, bool]]:
        phase, dims = self.nodes[number].phase, range(len(self.nodes[number].nest.extents))
        assert phase is not None
        return [(direction, dim in phase.reversed) for dim, direction in enumerate(phase.directions or dims)]

    def _seconds(self, option: _Option) -> float:
        return sum(
            self.nodes[k].times * self._running(k, split)
            for k, split in option.items()
            if self.nodes[k].given is None
        )

    def _own(self, region: list[int]) -> list[_Option]:
        if (given := self.nodes[region[0]].given) is not None:
            return [{region[0]: given}]
        heaviest = sorted(region, key=lambda k: -self.nodes[k].times * self.nodes[k].nest.seconds)
        leader, node = heaviest[0], self.nodes[heaviest[0]]

        def seconds(split: Split) -> float:
            """With the arrays that several ranks need, as the factors of a product, fetched from afar."""
            option = self._option(heaviest[:SHAPING_PHASES], leader, split)
            shared = [
                use for use in node.nest.uses if not (use.writes or use.irregular or use.carries(split))
            ]
            fetched = sum(use.nbytes * costs.share(use.extents, use.under(split)) for use in shared)
            return self._seconds(option) + fetched / self.machine.slowest_link.bandwidth

        # Triangular work is dealt cyclically, and rows of unequal length by their work: both along one dim.
        kernels = [phase.kernel for k in region if (phase := self.nodes[k].phase)]
        flat = any(isinstance(k, RegionKernel) and (k.cyclic or k.notes) for k in kernels)
        splits = sorted(
            grids.own(node.nest, self.machine.size, 1 if flat else MAX_AXES, seconds), key=seconds
        )
        return [self._option(region, leader, split) for split in splits[:MAX_OWN]]

    def _import(self, regions: list[list[int]], options: list[list[_Option]]) -> None:
        """Give regions the options that suit their neighbours', those of given layouts first."""
        home = {number: k for k, region in enumerate(regions) for number in region}
        links: dict[int, list[tuple[int, Use, int, Use]]] = defaultdict(list)
        for (source, written, _), readings in self.readings.items():
            for reader, use, *_ in readings:
                if home[source] != home[reader]:
                    links[home[source]].append((source, written, reader, use))
                    links[home[reader]].append((reader, use, source, written))
        waiting = [(place, k, option) for k, own in enumerate(options) for place, option in enumerate(own)]
        waiting.sort(key=lambda entry: (self.nodes[regions[entry[1]][0]].given is None, entry[0]))
        for _, start, seed in waiting:
            reached, seen = [(start, seed)], {start}
            for k, option in reached:
                for near, near_use, far, far_use in links[k]:
                    if self.nodes[far].given is not None or (k != start and home[far] in seen):
                        continue
                    others = [a.grid for dim, a in enumerate(option[near]) if a and dim not in near_use.dims]
                    split = grids.following(
                        self.nodes[far].nest, far_use, near_use.under(option[near]), others
                    )
                    if split is None:
                        continue
                    new, known = self._option(regions[home[far]], far, split), options[home[far]]
                    if new not in known and len(known) < MAX_OPTIONS:
                        known.append(new)
                    if new in known and home[far] not in seen:
                        seen.add(home[far])
                        reached.append((home[far], new))

    def _held(self, definition: _Definition, split: Split) -> Split | None:
        """Sums that ranks combine may end up anywhere."""
        return definition[1].under(split) if definition[1].carries(split) else None

    def _price(self, held: Split | None, reading: _Reading, wanted: Split) -> float:
        seconds = self._moving(held, wanted, reading.use.extents, reading.nbytes)
        return seconds and seconds + reading.reluctance

    def _select(self, regions: list[list[int]], options: list[list[_Option]]) -> _Option:
        self._import(regions, options)
        home = {number: k for k, region in enumerate(regions) for number in region}
        factors = [Factor.of((k,), list(map(self._seconds, own))) for k, own in enumerate(options)]
        for definition, readings in self.readings.items():
            group: list[_Reading] = []
            for reading in sorted(readings, key=lambda reading: home[reading.node]):
                scope = {home[definition[0]], *(home[each.node] for each in (*group, reading))}
                if group and math.prod(len(options[k]) for k in scope) > math.isqrt(MAX_TABLE):
                    factors.append(self._factor(definition, group, home, options))
                    group = []
                group.append(reading)
            factors += [self._factor(definition, group, home, options)] if group else []
        chosen = select(list(map(len, options)), factors)
        return {k: split for own, at in zip(options, chosen, strict=True) for k, split in own[at].items()}

    def _factor(
        self,
        definition: _Definition,
        readings: list[_Reading],
        home: dict[int, int],
        options: list[list[_Option]],
    ) -> Factor:
        """One copy serves all the readers that want it."""
        source, _, times = definition
        scope = tuple(dict.fromkeys([home[source], *(home[reading.node] for reading in readings)]))

        def by_option(node: int, values: list[Any]) -> Any:
            return np.reshape(values, [-1 if k == home[node] else 1 for k in scope])

        held = [self._held(definition, option[source]) for option in options[home[source]]]
        copies: dict[Split, Any] = {}
        for reading in readings:
            wants = [reading.use.under(option[reading.node]) for option in options[home[reading.node]]]
            for wanted in dict.fromkeys(wants):
                price = by_option(source, [self._price(have, reading, wanted) for have in held])
                is_wanted = by_option(reading.node, [want == wanted for want in wants])
                copies[wanted] = np.maximum(copies.get(wanted, 0), price * is_wanted)
        return Factor.of(scope, times * sum(copies.values(), np.zeros([len(options[k]) for k in scope])))

    def _transfers(self, splits: _Option) -> Iterator[tuple[_Definition, _Reading, Split, float]]:
        for definition, readings in self.readings.items():
            held = self._held(definition, splits[definition[0]])
            for reading in readings:
                wanted = reading.use.under(splits[reading.node])
                yield definition, reading, wanted, definition[2] * self._price(held, reading, wanted)

    def _reorganizing(self, splits: _Option) -> float:
        copies: dict[object, float] = defaultdict(float)
        for definition, _, wanted, seconds in self._transfers(splits):
            copies[definition, wanted] = max(copies[definition, wanted], seconds)
        return sum(copies.values())

    def _total(self, splits: _Option) -> float:
        return self._seconds(splits) + self._reorganizing(splits)

    def _choices(self, splits: _Option) -> Iterator[tuple[int, Choice]]:
        transfers = list(self._transfers(splits))
        wanted: dict[tuple[int, Use], set[Split]] = defaultdict(set)
        for definition, _, layout_wanted, _ in transfers:
            wanted[definition[:2]].add(layout_wanted)
        foreseen: dict[int, set[int]] = defaultdict(set)
        moved: dict[int, set[int]] = defaultdict(set)
        for definition, (number, use, *_), layout_wanted, _ in transfers:
            node = self.nodes[number]
            if self._held(definition, splits[definition[0]]) not in (None, layout_wanted):
                foreseen[number].add(use.slot)
                # An argument that is read once had better stay where its caller put it.
                if len(wanted[definition[:2]]) == 1 and (definition[0] >= 0 or node.times > 1):
                    moved[number].add(use.slot)
        for number, node in self.nodes.items():
            split = splits[number]
            if node.given is None and not (node.nest.pipelined and split[-1]):
                share = costs.share(node.nest.extents, split)
                split = split[:-1] if node.nest.pipelined else split
                yield number, Choice(split, frozenset(foreseen[number]), frozenset(moved[number]), share)


def _sweeps(reader: _Node, use: Use, written: Use, flow: Flow) -> int:
    """Over how many slices of what is written a loop around the reader takes it."""
    thin = [long for long, short in zip(written.extents, use.extents, strict=True) if short == 1]
    return max(min(reader.times // flow.times, boxes.volume(boxes.whole(thin))), 1)
