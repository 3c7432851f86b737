"""Turning the measurements of every rank into a short profile, in which alike things are equal."""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hpfpy_runtime.machine import profile
from hpfpy_runtime.machine.profile import Network, Node, Processor

# Ratios within which two measurements are put down to noise. Uneven blocks gain little below them.
_SAME_SPEED, _SAME_BANDWIDTH, _SAME_LINK = 1.15, 1.3, 2.0


@dataclass(frozen=True, slots=True)
class Reading:
    """What one rank measured. The links are None where it had no partner."""

    host: int
    memory: int
    processor: Processor
    local_network: Network | None = None
    network: Network | None = None


def summarize(readings: Sequence[Reading]) -> tuple[tuple[Node, ...], dict[str, Network]]:
    """The `nodes` and `networks` of a profile, from the readings in order of rank.

    A host whose ranks are not consecutive becomes several nodes, which overstates its traffic's cost.
    """
    local, networks = _link_classes("local", [(r.host, r.local_network) for r in readings])
    remote, others = _link_classes("network", [(r.host, r.network) for r in readings])
    networks |= others
    if any(reading.host not in local for reading in readings):
        networks["unmeasured"] = profile.default(1).networks["default"]

    measured = [reading.processor for reading in readings]
    processors = [
        replace(processor, flops=flops, bandwidth=bandwidth, cache_bandwidth=cached or None)
        for processor, flops, bandwidth, cached in zip(
            measured,
            _level([p.flops for p in measured], _SAME_SPEED),
            _level([p.bandwidth for p in measured], _SAME_BANDWIDTH),
            _level([p.cache_bandwidth or 0 for p in measured], _SAME_BANDWIDTH),
            strict=True,
        )
    ]
    alike: dict[tuple[float, float], list[Processor]] = {}
    for levelled in processors:
        alike.setdefault((levelled.flops, levelled.bandwidth), []).append(levelled)
    medians = {key: _median_rates(members) for key, members in alike.items()}
    processors = [replace(each, **medians[each.flops, each.bandwidth]) for each in processors]
    nodes = []
    for host, run in itertools.groupby(range(len(readings)), key=lambda rank: readings[rank].host):
        ranks = list(run)
        kinds = itertools.groupby(processors[rank] for rank in ranks)
        counted = tuple(replace(kind, count=len(list(same))) for kind, same in kinds)
        memory = int(round_figure(readings[ranks[0]].memory))
        nodes.append(Node(counted, local.get(host, "unmeasured"), remote.get(host), memory=memory))
    return tuple(replace(node, count=len(list(same))) for node, same in itertools.groupby(nodes)), networks


def _median_rates(alike: Sequence[Processor]) -> dict[str, Any]:
    """The rates that only predictions use, which must not tell ranks apart."""
    return {
        name: round_figure(statistics.median(each.rate(name) for each in alike))
        for name in profile.OPTIONAL_RATES
        if name != "cache_bandwidth" and getattr(alike[0], name)
    }


def round_figure(value: float) -> float:
    return float(f"{value:.3g}")


def _level(values: Sequence[float], ratio: float) -> list[float]:
    """Replace each value by the median of its class. A class spans at most `ratio`."""
    classes: list[list[float]] = []
    for value in sorted(values):
        if not classes or value > ratio * classes[-1][0]:
            classes.append([])
        classes[-1].append(value)
    medians = [round_figure(statistics.median(members)) for members in classes]
    level = {value: median for members, median in zip(classes, medians, strict=True) for value in members}
    return [level[value] for value in values]


def _link_classes(
    prefix: str, links: Sequence[tuple[int, Network | None]]
) -> tuple[dict[int, str], dict[str, Network]]:
    """The name of each host's class of link, and the classes by name."""
    by_host = {host: link for host, link in links if link}
    delays = _level([link.latency + 2 * link.overhead for link in by_host.values()], _SAME_LINK)
    rates = _level([link.bandwidth for link in by_host.values()], _SAME_LINK)
    names: dict[tuple[float, float], str] = {}
    classes, hosts = {}, {}
    for (host, link), delay, rate in zip(by_host.items(), delays, rates, strict=True):
        if (delay, rate) not in names:
            name = names[delay, rate] = f"{prefix}{len(names) + 1 if names else ''}"
            overhead = round_figure(min(link.overhead, delay / 2))
            latency = round_figure(max(delay - 2 * overhead, 0))
            classes[name] = Network(latency, rate, overhead, round_figure(link.gap))
        hosts[host] = names[delay, rate]
    return hosts, classes
