"""Measuring the ranks and links of the running job. Importing this module starts MPI."""

from __future__ import annotations

import datetime
import socket
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from mpi4py import MPI

from hpfpy_runtime.job.world import World
from hpfpy_runtime.machine import hardware, native, probes, survey
from hpfpy_runtime.machine.profile import PATTERNS, Network, Processor, Profile

STAGES = (
    "arithmetic",
    "memory",
    "cache",
    "links within nodes",
    "links between nodes",
    "synchronized patterns",
)

_MESSAGE_SIZES = (1 << 10, 1 << 15, 1 << 20)
_WORTHWHILE = 0.85  # A synchronized pattern must take at most this share of the plain one's time.


def calibrate(
    world: World, seconds: float = 10, begin: Callable[[str], None] = lambda stage: None
) -> Profile:
    """Measure for about `seconds`, calling `begin` before each of `STAGES`. Collective.

    Every rank gets the same profile.
    """
    comm = world.comm
    native.prepare(world)
    node = comm.Split_type(MPI.COMM_TYPE_SHARED)
    host = node.bcast(world.rank)
    leaders = sorted(set(comm.allgather(host)))
    caches = hardware.caches(node.size) or Processor(1, 1).caches
    beyond_cache = min(max(4 * caches[-1], 96 << 20), hardware.memory() // (4 * node.size))

    begin("arithmetic")
    flops = probes.flops(comm, 0.2 * seconds)
    rates = probes.special_rates(comm, 0.15 * seconds)
    begin("memory")
    bandwidth = probes.bandwidth(comm, beyond_cache, 0.2 * seconds)
    begin("cache")
    cache_bandwidth = probes.bandwidth(comm, caches[:2][-1] // 2, 0.1 * seconds)
    processor = Processor(flops, bandwidth, 1, caches, cache_bandwidth, hardware.cpu_name())
    rates["outer_bandwidth"] = probes.bandwidth(comm, processor.outer_working_set, 0.05 * seconds)
    processor = replace(processor, **cast(dict[str, Any], rates))

    begin("links within nodes")
    local = _link(comm, host if node.rank < 2 <= node.size else None, 0.1 * seconds)
    begin("links between nodes")
    remote = None
    if len(leaders) > 1:
        place = leaders.index(host)
        odd_one = len(leaders) - 1 if len(leaders) % 2 else None
        remote = _link(comm, place // 2 if node.rank == 0 and place != odd_one else None, 0.1 * seconds)
        if odd_one is not None:
            extra = _link(comm, 0 if node.rank == 0 and place in (0, odd_one) else None, 0.1 * seconds)
            remote = remote or extra
    node.Free()

    begin("synchronized patterns")
    thresholds = {
        pattern: _threshold(world, pattern, 0.05 * seconds) for pattern in PATTERNS if world.size > 1
    }
    overhead, launch = (
        survey.round_figure(probe(comm, 0.01 * seconds))
        for probe in (probes.exchange_overhead, probes.launch_overhead)
    )

    reading = survey.Reading(host, hardware.memory(), processor, local, remote)
    nodes, networks = survey.summarize(comm.allgather(reading))
    description = f"Measured on {world.size} ranks, {datetime.date.today()}."
    if not comm.allreduce(native.library() is not None, MPI.LAND):
        description += " There was no C compiler, so the rates are NumPy's and too low."
    name, description = comm.bcast((socket.gethostname(), description))
    synchronized = {pattern: size for pattern, size in thresholds.items() if size is not None}
    return Profile(nodes, networks, name, description, True, overhead, synchronized, launch)


def _link(comm: Any, colour: int | None, seconds: float) -> Network | None:
    """Measure between the two ranks of each colour at once. Ranks with none sleep, to free their cores."""
    pair = comm.Split(MPI.UNDEFINED if colour is None else colour)
    link = None
    if colour is not None:
        link = probes.link(pair, seconds)
        pair.Free()
    done = comm.Ibarrier()
    while not done.Test():
        time.sleep(0.002)
    return link


def _threshold(world: World, pattern: str, seconds: float) -> int | None:
    """The least message size from which the synchronized form of `pattern` is the faster."""
    threshold = None
    for size in reversed(_MESSAGE_SIZES):
        if pattern == "exchange" and size * world.size > 64 << 20:
            continue
        plain, synchronized = probes.pattern_times(world, pattern, size, seconds / len(_MESSAGE_SIZES))
        if synchronized > _WORTHWHILE * plain:
            break
        threshold = size
    return threshold
