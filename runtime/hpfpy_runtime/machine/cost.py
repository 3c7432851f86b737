"""The one cost model: heterogeneous LogGP with a roofline per rank.

Everything here is a pure function of the profile and the number of ranks, so all ranks reach the
same decisions. Only the methods that return one value per rank take time in proportion to the ranks.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.job import startup
from hpfpy_runtime.machine import profile as profiles
from hpfpy_runtime.machine.profile import Accelerator, Network, Node, Processor, Profile, ProfileError

Collective = Literal["barrier", "broadcast", "allreduce", "allgather", "alltoall"]

TYPICAL_ELEMENTS, TYPICAL_OPERATIONS = 1 << 22, 16


@dataclass(frozen=True, slots=True)
class Step:
    """One step of a computation split by rows.

    `operations` and `bytes` are per row. Each rank that has rows also exchanges `messages` messages
    of `message_bytes` each, and takes part in `reductions` small reductions.
    """

    operations: float = 1.0
    bytes: float = 0.0
    messages: float = 0.0
    message_bytes: float = 0.0
    reductions: float = 0.0


def typical_step(extent: int) -> Step:
    """A sweep over a plane of `extent` rows, large enough to be worth sharing.

    Blocks may depend on nothing but the extent, so that arrays of equal extent stay aligned.
    """
    columns = max(extent, TYPICAL_ELEMENTS // max(extent, 1))
    return Step(TYPICAL_OPERATIONS * columns, messages=2, message_bytes=8 * extent)


@dataclass(frozen=True, slots=True)
class Group:
    """Equal ranks: `processor.count` in a row on each of `nodes` consecutive nodes."""

    node: Node
    processor: Processor
    nodes: int
    first_node: int
    first_rank: int

    @property
    def count(self) -> int:
        return self.nodes * self.processor.count

    def ranks(self) -> NDArray[np.int64]:
        starts = self.first_rank + self.node.ranks * np.arange(self.nodes, dtype=np.int64)
        return np.add.outer(starts, np.arange(self.processor.count)).ravel()


@dataclass(frozen=True, slots=True)
class Share:
    """Each rank of `group` gets `rows` rows, and its first `extra` ranks one more."""

    group: Group
    rows: int
    extra: int

    @property
    def active(self) -> int:
        return self.group.count if self.rows else self.extra


def roofline(device: Processor | Accelerator, operations: float, bytes: float) -> float:
    """Seconds for work whose data stream from memory."""
    return max(operations / device.flops, bytes / device.bandwidth)


def transfer_time(link: Network, bytes: float, messages: float = 1) -> float:
    """Seconds from the first send to the last receipt of `messages` messages, `bytes` in all."""
    spacing = max(messages - 1, 0) * max(link.gap, link.overhead)
    return min(messages, 1) * (link.latency + 2 * link.overhead) + spacing + bytes / link.bandwidth


def _slower(links: Sequence[Network]) -> Network:
    """The link that a message sees when it has to cross all of `links`' classes."""
    return Network(
        latency=max(link.latency for link in links),
        bandwidth=min(link.bandwidth for link in links),
        overhead=max(link.overhead for link in links),
        gap=max(link.gap for link in links),
    )


class Machine:
    """The first `size` ranks of a profile. Where a rank may be left out, the slowest is meant."""

    def __init__(self, profile: Profile, size: int | None = None) -> None:
        self.profile = profile
        self.size = profile.ranks if size is None else size
        if not 1 <= self.size <= profile.ranks:
            raise ProfileError(
                f"the profile `{profile.name}` describes {profile.ranks} ranks, which does not fit a job of "
                f"{self.size}; change `count` in its `nodes`, or run `hpfpy calibrate -n {self.size}`"
            )
        self.groups = tuple(_groups(profile, self.size))
        self.exchange_overhead = profile.exchange_overhead
        self.slowest_link = self._slowest_link(self.groups)
        kinds = {(g.processor.flops, g.processor.bandwidth, self._link(g, self.groups)) for g in self.groups}
        #: All ranks are alike, so that equal blocks are the best.
        self.uniform = len(kinds) == 1
        #: One rank's share of each level of cache, innermost first: the smallest over the ranks.
        self.caches = tuple(map(min, zip(*(g.processor.caches for g in self.groups), strict=False)))
        self._cuts: dict[int, tuple[int, ...]] = {}

    def group(self, rank: int) -> Group:
        return self._locate(rank)[0]

    def processor(self, rank: int) -> Processor:
        return self.group(rank).processor

    def node_of(self, rank: int) -> int:
        return self._locate(rank)[1]

    def link(self, source: int, destination: int) -> Network:
        (a, a_node), (b, b_node) = self._locate(source), self._locate(destination)
        if a_node == b_node:
            return self.profile.networks[a.node.local_network]
        return _slower([self.profile.networks[g.node.network or g.node.local_network] for g in (a, b)])

    def compute_time(
        self, operations: float, bytes: float = 0, rank: int | None = None, working_set: float | None = None
    ) -> float:
        """Seconds for one rank to do `operations` on `bytes` of traffic.

        The traffic comes from memory, unless the `working_set` that it goes over fits in the cache.
        """

        def seconds(processor: Processor) -> float:
            cached = working_set is not None and working_set <= processor.caches[:2][-1]
            bandwidth = processor.rate("cache_bandwidth") if cached else processor.bandwidth
            return max(operations / processor.sustained_flops, bytes / bandwidth)

        if rank is not None:
            return seconds(self.processor(rank))
        return max(seconds(group.processor) for group in self.groups)

    def message_time(self, bytes: float, source: int | None = None, destination: int | None = None) -> float:
        """Seconds for one message: L + 2o + G * bytes."""
        if source is None or destination is None:
            return transfer_time(self.slowest_link, bytes)
        return 0.0 if source == destination else transfer_time(self.link(source, destination), bytes)

    def exchange_time(self, messages: float, bytes: float) -> float:
        """Seconds for a rank to exchange `messages` messages, `bytes` in all, Python included."""
        return self.exchange_overhead + transfer_time(self.slowest_link, bytes, messages) if messages else 0.0

    def collective_time(self, kind: Collective, bytes: float = 0) -> float:
        """Seconds for a collective, Python included.

        `bytes` is the whole array for a broadcast, an all-reduce and an all-gather, and what one rank
        sends in all for an all-to-all.
        """
        return self._collective_time(kind, bytes, self.slowest_link, self.size)

    def synchronized(self, pattern: str, bytes: int) -> bool:
        """Did calibration find the synchronized "shift", "exchange" or "broadcast" faster at this size?"""
        return pattern in self.profile.synchronized and bytes >= self.profile.synchronized[pattern]

    def weights(self, operations: float = 1, bytes: float = 0) -> tuple[float, ...]:
        """Each rank's speed on work of this mix, the fastest being 1."""
        speeds = np.empty(self.size)
        for group in self.groups:
            speeds[group.ranks()] = 1 / _row_time(group, Step(operations, bytes))
        return tuple((speeds / speeds.max()).tolist())

    def split(self, extent: int, step: Step = Step()) -> tuple[int, ...]:  # noqa: B008
        """The rows of each rank that end `step` soonest: GEN_BLOCK sizes, with 0 for a rank best left out."""
        sizes = np.zeros(self.size, dtype=np.int64)
        for share in self.balance(extent, step)[1]:
            ranks = share.group.ranks()
            sizes[ranks] = share.rows
            sizes[ranks[: share.extra]] += 1
        return tuple(sizes.tolist())

    def cuts(self, extent: int) -> tuple[int, ...]:
        """Where BLOCK cuts an axis among unequal ranks. One that would only slow the job gets nothing."""
        if extent not in self._cuts:
            if len(self._cuts) > 256:
                self._cuts.clear()
            self._cuts[extent] = tuple(itertools.accumulate(self.split(extent, typical_step(extent))[:-1]))
        return self._cuts[extent]

    def balance(self, extent: int, step: Step) -> tuple[float, tuple[Share, ...]]:
        """The time of the best split, and that split by groups of equal ranks.

        The choice is optimal if the step has no reductions. With them, fewer ranks of the chosen
        kinds might save a round of the reduction tree.
        """
        if extent == 0:
            return 0.0, ()
        splits = [self._fill(groups, extent, step) for groups in self._subsets(step)]
        return min(((self.step_time(shares, step), shares) for shares in splits), key=lambda pair: pair[0])

    def step_time(self, shares: Sequence[Share], step: Step) -> float:
        """Seconds until the last rank ends `step`."""
        active = [_first(share.group, share.active) for share in shares if share.active]
        ranks = sum(share.active for share in shares)
        return max(
            self._communication(share.group, active, ranks, step)
            + (share.rows + bool(share.extra)) * _row_time(share.group, step)
            for share in shares
            if share.active
        )

    def _subsets(self, step: Step) -> Iterator[list[Group]]:
        """Sets of ranks that differ in what communication costs: all, those on fast links, a node, a rank."""
        costs = [transfer_time(self._link(group, self.groups), 8) for group in self.groups]
        for limit in sorted(set(costs), reverse=True):
            yield [group for group, cost in zip(self.groups, costs, strict=True) if cost <= limit]
        nodes: dict[int, list[Group]] = {}
        for group in self.groups:
            nodes.setdefault(group.first_node, []).append(replace(group, nodes=1))
        yield from nodes.values()
        yield [_first(min(self.groups, key=lambda group: _row_time(group, step)), 1)]

    def _fill(self, groups: list[Group], extent: int, step: Step) -> tuple[Share, ...]:
        """Give each next row to the rank that would end it first, by bisecting on the finishing time."""
        counts = np.array([group.count for group in groups])
        ranks = int(counts.sum())
        start = np.array([self._communication(group, groups, ranks, step) for group in groups])
        start -= start.min()
        row = np.array([_row_time(group, step) for group in groups])

        def rows_by(time: float) -> NDArray[np.float64]:
            return np.asarray(np.floor((time - start) / row).clip(0))

        early, late = 0.0, float((start + (extent + 1) * row).min())
        while early < (middle := (early + late) / 2) < late:
            early, late = (middle, late) if counts @ rows_by(middle) < extent else (early, middle)
        shares = []
        left = extent - int(counts @ rows_by(early))
        for group, sure, possible in zip(groups, rows_by(early), rows_by(late), strict=True):
            more = min(left, int(possible - sure) * group.count)
            left -= more
            shares.append(Share(group, int(sure) + more // group.count, more % group.count))
        return tuple(shares)

    def _communication(self, group: Group, active: Sequence[Group], ranks: int, step: Step) -> float:
        if ranks == 1:
            return 0.0
        time = 0.0
        if step.messages:
            link = self._link(group, active)
            time += self.exchange_overhead
            time += transfer_time(link, step.messages * step.message_bytes, step.messages)
        if step.reductions:
            time += step.reductions * self._collective_time("allreduce", 8, self._slowest_link(active), ranks)
        return time

    def _collective_time(self, kind: Collective, bytes: float, link: Network, ranks: int) -> float:
        if ranks == 1:
            return 0.0
        rounds = (ranks - 1).bit_length()
        # MPI libraries use a tree for short vectors, and scatter then gather for long ones.
        gather = rounds * transfer_time(link, 0) + bytes * (ranks - 1) / ranks / link.bandwidth
        match kind:
            case "barrier" | "broadcast" | "allreduce":
                time = min(rounds * transfer_time(link, bytes), 2 * gather)
            case "allgather":
                time = gather
            case "alltoall":
                time = transfer_time(link, bytes, ranks - 1)
        return self.exchange_overhead + time

    def _link(self, group: Group, active: Sequence[Group]) -> Network:
        """The link that paces `group`: its node's own if all of `active` are on one node."""
        one_node = active[0].first_node == active[-1].first_node and all(g.nodes == 1 for g in active)
        name = group.node.local_network if one_node else group.node.network
        return self.profile.networks[name or group.node.local_network]

    def _slowest_link(self, active: Sequence[Group]) -> Network:
        return _slower([self._link(group, active) for group in active])

    def _locate(self, rank: int) -> tuple[Group, int]:
        """The group of a rank and the number of its node."""
        for group in self.groups:
            node, place = divmod(rank - group.first_rank, group.node.ranks)
            if 0 <= node < group.nodes and place < group.processor.count:
                return group, group.first_node + node
        raise IndexError(f"there is no rank {rank} among {self.size}")


def _row_time(group: Group, step: Step) -> float:
    return roofline(group.processor, step.operations, step.bytes) or 1 / group.processor.flops


def _first(group: Group, ranks: int) -> Group:
    """The least part of `group` that holds its first `ranks` ranks."""
    processor = replace(group.processor, count=min(ranks, group.processor.count))
    return replace(group, processor=processor, nodes=-(-ranks // group.processor.count))


def _groups(profile: Profile, size: int) -> Iterator[Group]:
    first_rank = first_node = 0
    for node in profile.nodes:
        full, rest = divmod(min(size - first_rank, node.count * node.ranks), node.ranks)
        for nodes, ranks in ((full, node.ranks), (int(rest > 0), rest)):
            place = 0
            for processor in node.processors:
                if nodes and (count := min(processor.count, ranks - place)):
                    yield Group(node, replace(processor, count=count), nodes, first_node, first_rank + place)
                    place += count
            first_rank += nodes * ranks
            first_node += nodes


_assumed: list[Machine] = []


@contextlib.contextmanager
def assume(machine: Machine) -> Iterator[None]:
    """Plan for `machine` inside the block."""
    _assumed.append(machine)
    try:
        yield
    finally:
        _assumed.pop()


def current(size: int) -> Machine:
    """The machine under `size` ranks: the profile that HPFPY_MACHINE names, or else a uniform default.

    Raises `ProfileError` if the profile is wrong or does not fit the job. The ranks of a
    sub-communicator are taken to be alike, since the profile does not say which ones they are.
    """
    if _assumed and _assumed[-1].size == size:
        return _assumed[-1]
    everyone = startup.running()
    job = everyone.size if everyone else size
    return _machine(os.environ.get("HPFPY_MACHINE"), size, max(job, size))


@functools.lru_cache(maxsize=32)
def _machine(path: str | None, size: int, job: int) -> Machine:
    if not path:
        return Machine(profiles.default(size))
    profile = profiles.load(path)
    if job > profile.ranks or (profile.measured and job not in (1, profile.ranks)):
        raise ProfileError(
            f"{path}: the profile describes {profile.ranks} ranks, which does not fit this job of {job}; "
            f"run `hpfpy calibrate -n {job}`, change `count` in its `nodes`, or unset HPFPY_MACHINE"
        )
    machine = Machine(profile, job)
    if size == job:
        return machine
    slowest = min((group.processor for group in machine.groups), key=lambda processor: processor.flops)
    node = Node((replace(slowest, count=size),), local_network="link")
    return Machine(replace(profile, nodes=(node,), networks={"link": machine.slowest_link}))
