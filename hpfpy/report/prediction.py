"""Time and efficiency over numbers of ranks, and the part of a machine that runs a call best."""

import io
import math
import textwrap
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hpfpy.report import explanation, loops
from hpfpy.report.explanation import Report
from hpfpy.report.rehearsal import Rehearsal
from hpfpy_runtime.data import boxes
from hpfpy_runtime.job import units
from hpfpy_runtime.machine import cost
from hpfpy_runtime.machine.profile import OPTIONAL_RATES, Network, Node, Processor, Profile

JSON_VERSION = 1
BUDGET = loops.BUDGET / 6
WORTHWHILE = 0.97
"""More hardware is better only if it takes at most this share of the time."""

MAX_THREADS = 64
"""More cores than this seldom share a memory."""

MODELLED_ONLY = "modelled for planning only: hpfpy generates no code for accelerators"


@dataclass(frozen=True)
class Choice:
    """A call on some `hardware`, whose ranks have so many `threads`."""

    hardware: str
    report: Report
    threads: int = 1

    @property
    def ranks(self) -> int:
        return self.report.machine.size


@dataclass(frozen=True)
class Prediction:
    """`rows` are the numbers of ranks asked about; `alone` is the time on the profile's first rank.

    `threaded` is the best way to run on the cores of the `best` with fewer ranks of several threads.
    """

    rows: list[Choice]
    alone: float
    best: Choice
    threaded: Choice | None
    accelerated: Choice | None

    def efficiency(self, choice: Choice) -> float:
        """The speed-up, over what the ranks' arithmetic rates together allow."""
        groups = choice.report.machine.groups
        first = self.rows[0].report.machine.groups[0].processor
        power = sum(group.count * group.processor.flops for group in groups) / first.flops
        return self.alone / choice.report.seconds / power


def predict(rehearsal: Rehearsal, described: Profile, counts: Sequence[int]) -> Prediction:
    def attempt(hardware: str, profile: Profile, ranks: int) -> Choice:
        return Choice(
            hardware, explanation.report(rehearsal, explanation.machine_for(ranks, profile), BUDGET)
        )

    def first(ranks: int) -> Choice:
        return attempt(f"the first {units.count(ranks, 'rank')}", described, ranks)

    tried = {ranks: first(ranks) for ranks in sorted({1, *counts})}
    rows, most = [tried[ranks] for ranks in sorted(set(counts))], max(counts)
    # The best count may lie below the best one that was asked about.
    best = _best(list(tried.values()))
    while best.ranks > 1 and best.ranks // 2 not in tried:
        tried[best.ranks // 2] = first(best.ranks // 2)
        best = _best(list(tried.values()))
    whole = rows[-1].report.machine.profile
    parts = [attempt(name, part, min(most, part.ranks)) for name, part in _subsets(whole)]
    devices = _accelerators(described)
    accelerated = devices and attempt(units.count(devices.ranks, "accelerator"), devices, devices.ranks)
    best = _best([best, *parts])
    teams = [
        Choice(
            f"{units.count(machine.size, 'rank')} of {threads} threads",
            explanation.report(rehearsal, machine, BUDGET, threads=threads),
            threads,
        )
        for threads, machine in _teams(best.report.machine)
    ]
    return Prediction(
        rows, tried[1].report.seconds, best, _best(teams) if teams else None, accelerated or None
    )


def _teams(machine: cost.Machine) -> Iterator[tuple[int, cost.Machine]]:
    """The same cores with several to a rank: all equal ones of a node, and a quarter of them.

    A rank then has the rates of its cores together, and their shares of the links.
    """
    most = math.gcd(*(group.processor.count for group in machine.groups))
    nodes = [node for node in machine.profile.nodes if any(group.node is node for group in machine.groups)]
    if machine.node_of(machine.size - 1) > 0:
        most = math.gcd(most, *(processor.count for node in nodes for processor in node.processors))
    for threads in sorted({most, most // math.gcd(most, 4)} - {1}):
        if threads > MAX_THREADS:
            continue

        def joined(each: Processor, threads: int = threads) -> Processor:
            rates: dict[str, Any] = {
                name: threads * each.rate(name) for name in ("flops", "bandwidth", *OPTIONAL_RATES)
            }
            caches = tuple(threads * size for size in each.caches)
            return replace(each, count=max(each.count // threads, 1), caches=caches, **rates)

        teams = tuple(replace(node, processors=tuple(map(joined, node.processors))) for node in nodes)
        links = {
            name: replace(link, bandwidth=threads * link.bandwidth)
            for name, link in machine.profile.networks.items()
        }
        yield (
            threads,
            cost.Machine(replace(machine.profile, nodes=teams, networks=links), machine.size // threads),
        )


def _best(choices: list[Choice]) -> Choice:
    least = min(choice.report.seconds for choice in choices)
    return min((c for c in choices if WORTHWHILE * c.report.seconds <= least), key=lambda c: c.ranks)


def _subsets(profile: Profile) -> Iterator[tuple[str, Profile]]:
    """Parts of a machine of unequal nodes: each type alone, and the types on the faster networks."""

    def delay(node: Node) -> float:
        return cost.transfer_time(profile.networks[node.network or node.local_network], 1 << 16)

    subsets: list[tuple[Node, ...]] = [(node,) for node in profile.nodes]
    subsets += [tuple(n for n in profile.nodes if delay(n) <= delay(node)) for node in profile.nodes]
    for nodes in dict.fromkeys(subsets):
        if len(nodes) < len(profile.nodes):
            yield "only the nodes " + ", ".join(f"`{n.name}`" for n in nodes), replace(profile, nodes=nodes)


def _accelerators(profile: Profile) -> Profile | None:
    """The machine that has a rank on each accelerator. Messages cross its host link at both ends."""
    nodes, networks = [], {}
    for number, node in enumerate(node for node in profile.nodes if node.accelerators):
        host = profile.networks[node.accelerators[0].link]
        for name in {node.local_network, node.network or node.local_network}:
            link = profile.networks[name]
            delay, rate = link.latency + 2 * host.latency, min(link.bandwidth, host.bandwidth)
            networks[f"{number} {name}"] = Network(delay, rate, link.overhead + host.overhead, link.gap)
        devices = tuple(
            Processor(
                a.flops, a.bandwidth, a.count, name=a.name, serial_flops=a.flops / 12, matrix_flops=a.flops
            )
            for a in node.accelerators
        )
        local, remote = (f"{number} {name or node.local_network}" for name in (None, node.network))
        nodes.append(Node(devices, local, remote, node.count, name=node.name))
    return replace(profile, nodes=tuple(nodes), networks=networks) if nodes else None


def split(report: Report) -> list[dict[str, Any]]:
    """For each group of equal ranks, how many hold part of the largest distributed array, and how much."""
    operands = [o for _, e, _ in report.steps for o in getattr(e, "operands", ()) if o.layout and o.shape]
    if not operands:
        return []
    largest = max(operands, key=lambda operand: (math.prod(operand.shape), operand.name.isalpha()))
    found = []
    for group in report.machine.groups:
        ranks = group.ranks()
        # Blocks shrink along a group, so its idle ranks come last.
        busy = bisect_left(ranks, True, key=lambda rank: not boxes.volume(largest.layout.owned(int(rank))))
        block = boxes.shape_of(largest.layout.owned(int(ranks[0])))
        node, processor = group.node.name, group.processor.name
        found.append(
            {"node": node, "processor": processor, "ranks": group.count, "busy": busy}
            | {"array": largest.name, "block": list(block)}
        )
    return found


def _row(prediction: Prediction, choice: Choice) -> dict[str, Any]:
    report = choice.report
    return {
        "ranks": choice.ranks,
        "seconds": report.seconds,
        "speedup": prediction.alone / report.seconds,
        "efficiency": prediction.efficiency(choice),
        "bytes": report.total("bytes"),
        "memory": report.memory,
        "fits": all(
            report.memory * _ranks_on(g, report) <= (g.node.memory or math.inf) for g in report.machine.groups
        ),
    }


def _ranks_on(group: cost.Group, report: Report) -> int:
    return min(group.node.ranks, report.machine.size)


def _notes(prediction: Prediction) -> list[str]:
    report = prediction.rows[-1].report
    return [*report.notes, *(f"Line {line}: {doubt}." for line, doubt in report.doubts.items())]


def document(predictions: Sequence[Prediction]) -> dict[str, Any]:
    calls = []
    for each in predictions:
        best = _row(each, each.best) | {"hardware": each.best.hardware, "split": split(each.best.report)}
        devices = each.accelerated and {
            "count": each.accelerated.ranks,
            "seconds": each.accelerated.report.seconds,
            "note": MODELLED_ONLY,
        }
        threaded = each.threaded and {
            "ranks": each.threaded.ranks,
            "threads": each.threaded.threads,
            "seconds": each.threaded.report.seconds,
            "split": split(each.threaded.report),
        }
        report = each.rows[-1].report
        calls.append(
            {"call": report.call, "machine": report.machine.profile.name, "notes": _notes(each)}
            | {"rows": [_row(each, choice) for choice in each.rows], "best": best, "accelerators": devices}
            | {"threaded": threaded}
        )
    return {"version": JSON_VERSION, "calls": calls}


def _shares(choice: Choice) -> Iterator[str]:
    for part in split(choice.report):
        share = f"each with up to {part['block']} of {part['array']}" if part["busy"] else "which get nothing"
        count = units.count(part["ranks"], "rank")
        if 0 < part["busy"] < part["ranks"]:
            count = f"{part['busy']:,} of {count}"
        yield f"  {part['node']} ({part['processor']}): {count}, {share}"


def table(prediction: Prediction) -> str:
    rows = [("ranks", "time", "speed-up", "efficiency", "sent", "memory per rank", "")]
    for row in (_row(prediction, choice) for choice in prediction.rows):
        rows.append(
            (
                f"{row['ranks']:,}",
                units.seconds(row["seconds"]),
                f"{row['speedup']:,.1f}",
                f"{row['efficiency']:.0%}",
                units.size(row["bytes"]),
                units.size(row["memory"]),
                "more than a node has" * (not row["fits"]),
            )
        )
    best, last = prediction.best, prediction.rows[-1].report
    profile = last.machine.profile
    lines = [f"{last.call} on `{profile.name}`, predicted", "", *units.columns(rows, ">>>>>><"), ""]
    lines.append(f"Best: {best.hardware}, in {units.seconds(best.report.seconds)}.")
    lines += _shares(best)
    if team := prediction.threaded:
        lines += [f"With threads: {team.hardware}, in {units.seconds(team.report.seconds)}.", *_shares(team)]
    if devices := prediction.accelerated:
        lines.append(f"On {devices.hardware}: {units.seconds(devices.report.seconds)} ({MODELLED_ONLY}).")
    notes = filter(None, [*_notes(prediction), profile.description])
    return "\n".join([*lines, "", *(textwrap.fill(note, 110) for note in notes)]) + "\n"


def plot(predictions: Sequence[Prediction], kind: str) -> bytes:
    """Time and efficiency against ranks, in a file format that Matplotlib knows."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4), layout="constrained")
    time, efficiency = figure.subplots(1, 2)
    for each in predictions:
        ranks, label = [choice.ranks for choice in each.rows], each.best.report.call.replace("$", r"\$")
        (curve,) = time.loglog(ranks, [choice.report.seconds for choice in each.rows], "o-", label=label)
        time.plot(ranks, [each.alone / count for count in ranks], ":", color=curve.get_color(), label="ideal")
        time.plot(each.best.ranks, each.best.report.seconds, "k*", markersize=12, label="best")
        efficiency.semilogx(ranks, [100 * each.efficiency(choice) for choice in each.rows], "o-")
    time.set(xlabel="ranks", ylabel="predicted time, s")
    efficiency.set(xlabel="ranks", ylabel="predicted efficiency, %", ylim=(0, None))
    time.legend(fontsize="small")
    figure.savefig(stream := io.BytesIO(), format=kind)
    return stream.getvalue()
