"""Dynamic decomposition: a dim for each phase, so that computing and reorganizing take least time."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache

from hpfpy.decomposition.phases import End, Flow, Phase, Use, common, count, flow_bytes, frequency, work
from hpfpy.decomposition.selection import Factor, select
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Launch, Product
from hpfpy_runtime.machine import profile
from hpfpy_runtime.machine.cost import Machine

RANKS = 8
"""The number of ranks is not known when compiling. Costs are picoseconds on this many typical ones."""

INNER_AXIS = 0.02
"""What shorter rows add to the time of a pass over an array, for each axis before the one that is split."""


@dataclass(frozen=True)
class Plan:
    """The best option of each phase, and the flows that then need a transfer.

    `regrets` are what each option adds to the least total time. They leave out the preference for outer
    axes, which is too weak to justify moving anything. Large programs may get a plan that is not `exact`.
    """

    choices: dict[Phase, int]
    regrets: dict[Phase, list[int]]
    moves: list[Flow]
    exact: bool


@cache
def _machine() -> Machine:
    return Machine(profile.default(RANKS))


def move_time(nbytes: int, everywhere: bool = False) -> int:
    """To split an array along another axis, or to give every rank all of it."""
    return round(1e12 * _machine().exchange_time(RANKS - 1, nbytes if everywhere else nbytes / RANKS))


def serves(held: int | None, wanted: int | None) -> bool:
    return held is None or held == wanted


def repeated(launch: Launch) -> list[float]:
    """For each dim, the share of the work that lies outside its loops."""
    return [work(launch.body, dict(dim.shifts)) / max(work(launch.body), 1) for dim in launch.dims]


def own_times(phase: Phase) -> list[int]:
    """One run of a phase, by option: its work as far as it divides, and the combining of private sums."""
    launch = phase.statement
    if not isinstance(launch, Launch):
        return [0] * phase.options
    serial = 1e12 * _machine().compute_time(work(launch.body), sum(use.nbytes for use in set(phase.uses)))
    times = []
    for d, (dim, again) in enumerate(zip(launch.dims, repeated(launch), strict=True)):
        positions = count(algebra.sub(dim.stop, dim.start))
        share = max(1 / positions, 1 / RANKS) / (2 if _stays_symmetric(phase, d) else 1)
        combining = sum(2 * move_time(use.nbytes, True) for use in set(phase.uses) if d in use.accumulates)
        times.append(round(serial * (again + (1 - again) * share)) + combining)
    return times


def _stays_symmetric(phase: Phase, dim: int) -> bool:
    """Whether each rank is left a product of a block and its own transpose, of which BLAS computes half."""
    factors = {(use.buffer, use.axes[dim]) for use in phase.uses if not use.writes}
    return (
        isinstance(phase.statement, Launch)
        and isinstance(phase.statement.body[0], Product)
        and len(factors) == 1
    )


def _row_times(phase: Phase) -> list[int]:
    """Writes count double, so that what is written decides between otherwise equal dims."""
    passes = [
        (use, (1 + use.writes) * _machine().compute_time(0, use.nbytes / RANKS)) for use in set(phase.uses)
    ]
    return [
        sum(round(1e12 * INNER_AXIS * time * (use.axes[k] or 0)) for use, time in passes)
        for k in range(phase.options)
    ]


def plan(phases: Sequence[Phase], flows: Sequence[Flow]) -> Plan:
    everyone = list(dict.fromkeys([*phases, *(phase for flow in flows for phase, _ in flow)]))
    sizes, factors = model(everyone, flows)
    preferences = [
        Factor.of((k,), [frequency(phase.loops) * time for time in _row_times(phase)])
        for k, phase in enumerate(phases)
    ]
    best, plain = select(sizes, factors + preferences), select(sizes, factors)
    choices = dict(zip(everyone, best.choices, strict=False))
    moves = [flow for flow in flows if not serves(*(use.axes[choices[phase]] for phase, use in flow))]
    return Plan(choices, dict(zip(everyone, plain.regrets, strict=False)), moves, best.exact)


def model(phases: Sequence[Phase], flows: Sequence[Flow]) -> tuple[list[int], list[Factor]]:
    """Variables and costs for `select`. The first variables are the phases."""
    numbers = {phase: number for number, phase in enumerate(phases)}
    sizes = [phase.options for phase in phases]
    factors = [
        Factor.of((numbers[phase],), [frequency(phase.loops) * time for time in own_times(phase)])
        for phase in phases
    ]
    for (writer, written), times, readers in _values(flows):
        # One copy serves all the readers that want it, so a further variable says which copies are made.
        prices = [
            {
                axis: times * move_time(flow_bytes(((writer, written), end)), axis is None)
                for axis in end[1].axes
            }
            for end in readers
        ]
        wanted = list(dict.fromkeys(axis for own in prices for axis in own))
        shared = {axis: max(own.get(axis, 0) for own in prices) for axis in wanted}
        copies = [chosen for n in range(len(wanted) + 1) for chosen in itertools.combinations(wanted, n)]
        making = [
            [sum(shared[axis] for axis in made if not serves(held, axis)) for made in copies]
            for held in written.axes
        ]
        factors.append(Factor.of((numbers[writer], len(sizes)), making))
        for (reader, use), own in zip(readers, prices, strict=True):
            lacking = [
                [0 if any(serves(held, axis) for held in made) else own[axis] for made in copies]
                for axis in use.axes
            ]
            factors.append(Factor.of((numbers[reader], len(sizes)), lacking))
        sizes.append(len(copies))
    return sizes, factors


def _values(flows: Sequence[Flow]) -> Iterator[tuple[End, int, list[End]]]:
    """Each definition with how often it reaches some readers: once per iteration of the loops around both."""
    readers: dict[tuple[End, int], list[tuple[Phase, Use]]] = defaultdict(list)
    for source, reader in flows:
        readers[source, frequency(common(source[0].loops, reader[0].loops))].append(reader)
    return ((source, times, found) for (source, times), found in readers.items())
