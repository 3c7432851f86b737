"""The predicted time of each event of a dry run.

The model prices every kernel. Where kernels can be timed, a typical chain of each kind is, and all chains of
that kind are scaled as it was.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate
from typing import NamedTuple

from hpfpy.analysis.aliases import Aliases, find_aliases
from hpfpy.analysis.dependence import accesses, allocated
from hpfpy.codegen.steady import may_be_steady
from hpfpy.ir import nodes
from hpfpy.ir.walk import loads, names, statements
from hpfpy.report import sampling, timing
from hpfpy_runtime.data import trace
from hpfpy_runtime.machine.cost import Machine

WATCHED_RUNS = 4
"""About how many chains Python runs before a steady loop takes over."""

SLIGHT = 0.01
"""Chains that together take less than this share of the time are not worth timing."""


class _Site(NamedTuple):
    launch: nodes.Launch
    aliases: Aliases
    is_steady: bool


class _Chain(NamedTuple):
    """It runs so many `times`. `seconds` are the model's for each launch, on the `rank` that is slowest."""

    launches: list[trace.Launch]
    times: float
    rank: int
    seconds: list[float]

    @property
    def total(self) -> float:
        return self.times * sum(self.seconds)


class Durations:
    """`timed` has the ids of the events whose kernels were run, which they can be if they are `built`."""

    def __init__(
        self,
        machine: Machine,
        functions: Sequence[nodes.Function],
        totals: Sequence[tuple[trace.Event, float]],
        built: bool,
        threads: int = 1,
    ) -> None:
        self.machine, self.built = machine, built and sampling.is_at_hand(machine)
        self.threads = threads
        self.timed: set[int] = set()
        self._sites = _sites(functions)
        program = (s for function in functions for s in statements(function.body))
        self._steered = {s.span.line for s in program if isinstance(s, nodes.Tasks) and _follows_data(s.body)}
        self._mixes: dict[object, timing.Mix | None] = {}
        self._kernels: dict[int, float] = {}
        launches = [(event, times) for event, times in totals if isinstance(event, trace.Launch)]
        self._resident = max((max(launch.memory.values()) for launch, _ in launches), default=0)
        self._runs: dict[object, float] = defaultdict(float)
        for launch, times in launches:
            self._runs[launch.region] += times
        kinds: dict[object, list[_Chain]] = defaultdict(list)
        for first, (launch, times) in enumerate(launches):
            if launch.member == 0:
                chain = self._chain([each for each, _ in launches[first : first + launch.chain]], times)
                kinds[frozenset(each.region for each in chain.launches), bool(launch.tiles)].append(chain)
        least = SLIGHT * sum(chain.total for chains in kinds.values() for chain in chains)
        for chains in kinds.values():
            is_weighty = sum(chain.total for chain in chains) > least
            factor = self._factor(_typical(chains), len(chains)) if self.built and is_weighty else None
            for chain in chains:
                for launch, seconds in zip(chain.launches, chain.seconds, strict=True):
                    self._kernels[id(launch)] = (
                        seconds * (factor or 1) * (1 if _is_shared(launch) else threads)
                    )
                self.timed.update(map(id, chain.launches) if factor else ())

    def total(self, event: trace.Event, times: float) -> float:
        """The seconds of an event that happens so many `times`."""
        match event:
            case trace.Launch():
                site = self._site(event)
                by_python = times
                if site and site.is_steady:
                    by_python *= min(WATCHED_RUNS * event.chain / self._runs[event.region], 1)
                combining = timing.combining_time(self.machine) if event.collectives else 0
                python = by_python * timing.launch_time(self.machine, event)
                return python + times * (self._kernels[id(event)] + combining)
            case trace.Schedule():
                return times * self._graph(event)
            case trace.Transfer():
                return times * timing.traffic_time(self.machine, event.traffic)
            case trace.Interval():
                return times * event.compute

    def _site(self, event: trace.Launch) -> _Site | None:
        return self._sites.get((event.line, len(event.space), frozenset(event.region.buffers)))

    def _modelled(self, launches: Sequence[trace.Launch], resident: float, rank: int) -> list[float]:
        for launch in launches:
            if launch.region not in self._mixes:
                site = self._site(launch)
                self._mixes[launch.region] = site and timing.instruction_mix(site.launch, site.aliases)
        mixes = [self._mixes[launch.region] for launch in launches]
        return timing.chain_times(self.machine, launches, mixes, resident, rank)

    def _chain(self, launches: list[trace.Launch], times: float) -> _Chain:
        by_rank = {rank: self._modelled(launches, self._resident, rank) for rank in launches[0].positions}
        rank = max(by_rank, key=lambda rank: sum(by_rank[rank]))
        return _Chain(launches, times, rank, by_rank[rank])

    def _factor(self, chain: _Chain, variants: int) -> float | None:
        """How much longer than the model says a chain takes: all of a rank's part, or a box of it.

        Launches whose sizes take many `variants` are not planned in a real run, and so are not tiled.
        """
        first, rank, modelled = chain.launches[0], chain.rank, sum(chain.seconds)
        plan, processor = first.plan, self.machine.processor(rank)
        sites = list(map(self._site, chain.launches))
        if not all(map(sampling.can_time, plan.steps)) or any(
            not s or _follows_data(s.launch.body) for s in sites
        ):
            return None
        sample: sampling.Sample | None
        is_moving = variants > WATCHED_RUNS and any(launch.region.measure for launch in chain.launches)
        is_tiled = bool(first.tiles) and not is_moving
        if not is_moving and first.memory[rank] <= sampling.MAX_BYTES and modelled <= sampling.MAX_SECONDS:
            sample = sampling.whole(plan, rank, first.memory[rank])
        else:
            most = processor.caches[:2][-1] if is_tiled else sampling.MAX_BYTES
            sample = sampling.cut(plan, rank, min(sampling.MAX_SECONDS / 4 / modelled, 1), most)
        if sample is None:
            return None
        if not sample.tiled:
            untiled = [replace(launch, tiles=()) if is_tiled else launch for launch in chain.launches]
            modelled = sample.share * sum(self._modelled(untiled, sample.nbytes, rank))
        # Loops use their temporaries again, but what is made once has its pages to fault in.
        is_once = sample.tiled and self._runs[first.region] < WATCHED_RUNS
        new = [slot for slot, facts in enumerate(plan.initial) if is_once and not facts.defined]
        seconds = sampling.seconds(sample.program, first.values, new)
        return seconds and seconds / modelled / self._pace(rank)

    def _pace(self, rank: int) -> float:
        """How fast a rank is beside the core at hand, which is taken to be of the profile's fastest kind."""
        fastest = max(group.processor.flops for group in self.machine.groups)
        return self.threads * self.machine.processor(rank).flops / fastest

    def _graph(self, event: trace.Schedule) -> float:
        """The tiles of the busiest rank are timed, and its waiting is taken to shrink or grow with them."""
        busy: dict[int, float] = defaultdict(float)
        for task in event.tasks:
            busy[task.rank] += task.end - task.start
        end = max([0.0, *(task.end for task in event.tasks)])
        seconds, rank = max(event.seconds, end), max(busy, key=busy.__getitem__, default=0)
        if not self.built or not 0 < busy[rank] <= 4 * sampling.MAX_SECONDS:
            return seconds
        if event.memory[rank] > sampling.MAX_BYTES or event.line in self._steered:
            return seconds
        if (measured := sampling.seconds(event.way.program(rank), event.values)) is None:
            return seconds
        self.timed.add(id(event))
        return seconds + end * (measured / busy[rank] / self._pace(rank) - 1)


def _sites(functions: Sequence[nodes.Function]) -> dict[object, _Site]:
    """The launches of the program, by what their events say of them."""
    sites: dict[object, _Site] = {}
    for function in functions:
        aliases, program = find_aliases(function.body), list(statements(function.body))
        loops = (s for s in program if isinstance(s, nodes.For | nodes.While) and may_be_steady(s, aliases))
        steady = {id(s) for loop in loops for s in statements(loop.body)}
        for s in (s for s in program if isinstance(s, nodes.Launch)):
            buffers = {access.buffer for access in accesses(s.body)} - allocated(s)
            key = s.span.line, len(s.dims), frozenset(buffer.name for buffer in buffers)
            sites.setdefault(key, _Site(s, aliases, id(s) in steady))
    return sites


def _follows_data(block: nodes.Block) -> bool:
    """Whether the data may decide how long a loop runs. On made-up ones, it might never end."""
    read = {s.target for s in statements(block) if isinstance(s, nodes.Assign) and loads(s.value)}
    return any(
        isinstance(s, nodes.While)
        or (isinstance(s, nodes.For) and (loads(s.start, s.stop) or names(s.start, s.stop) & read))
        for s in statements(block)
    )


def _is_shared(launch: trace.Launch) -> bool:
    """Whether threads can share a launch."""
    return bool(launch.region.order) and not launch.plan.steps[launch.member].scatters


def _typical(chains: list[_Chain]) -> _Chain:
    """Half of the time goes to chains that are no longer than this one."""
    chains = sorted(chains, key=lambda chain: sum(chain.seconds))
    sums = list(accumulate(chain.total for chain in chains))
    return next(chain for chain, done in zip(chains, sums, strict=True) if 2 * done >= sums[-1])
