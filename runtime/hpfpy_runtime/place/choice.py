"""Choosing between the partitions of a step: by what each moves now, and by what the compiler foresees."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Block
from hpfpy_runtime.data.mapping import Mapping
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe.kernel import RegionKernel
from hpfpy_runtime.place import alignment
from hpfpy_runtime.place.policy import Policy
from hpfpy_runtime.place.step import Candidate, Cuts, Step

NEGLIGIBLE = 0.05
"""Overhead below this share of a step's time is not worth the look at other partitions."""

MARGIN = 0.7
"""A partition displaces the preferred one if it has less than this share of its overhead."""

AMORTIZED = 0.1
"""The share of a transfer that one launch bears, if the copy serves a whole loop."""

SHORT = 8
"""Starting a row costs about as much as this many elements of it."""


@lru_cache(maxsize=512)
def plan_step(
    policy: Policy,
    region: RegionKernel,
    sizes: tuple[int, ...],
    slots: tuple[int, ...],
    facts: tuple[Facts, ...],
    cuts: Cuts,
) -> Step:
    """The step for buffers in `slots`, whose `facts` list no copies."""
    return Step(
        policy, region, tuple(map(int, sizes)), slots, dict(zip(slots, facts, strict=True)), cuts, cheapest
    )


def cheapest(step: Step, candidates: Iterator[Candidate]) -> Candidate | None:
    """The first candidate, unless another has clearly less overhead."""
    first = next(candidates, None)
    if first is None or len(step.region.order) < 2 or first[0].fixed:
        return first
    if first[1] in step.written and step.facts[first[1]].pinned:
        return first
    machine = step.policy.machine
    nbytes = sum(_bytes(step, slot, step.extent(slot)) for slot in step.by_slot)
    serial = machine.compute_time(step.operations or step.positions, nbytes)
    preferred = overhead(step, *first, serial)
    # BLAS is so much faster than the model's loops that no overhead is negligible beside it.
    if preferred <= NEGLIGIBLE * serial / step.policy.size * (not step.region.interpreted):
        return first
    others = [(overhead(step, *other, serial), other) for other in candidates if not other[0].fixed]
    least, best = min(others, key=lambda pair: pair[0], default=(math.inf, first))
    return best if least < MARGIN * preferred else first


def overhead(step: Step, partition: Mapping, anchor: int | None, serial: float) -> float:
    """The seconds by which a partition falls short of dividing the `serial` time by the number of ranks."""
    hints, size = step.region.hints, step.policy.size
    split = [d for d, _ in partition.split]
    share = math.prod(
        math.ceil(len(step.space[d]) / axis.deal.grid.length) / len(step.space[d])
        for d, axis in partition.split
    )
    repeated = max((hints.repeated[d] for d in split if hints.repeated), default=0)
    seconds = serial * (repeated + (1 - repeated) * share - 1 / size)
    inner = {r.subscripts[-1].dim for r in step.references if r.writes and len(r.shape) > 1}
    rows = [len(step.space[d]) / axis.deal.grid.length for d, axis in partition.split if d in inner]
    seconds += sum(serial / size * SHORT / row for row in rows if row < SHORT * SHORT)
    # The compiler takes all extents to be long, so where its choice proves short, its foresight is void.
    planned = len(step.space[step.region.order[0]])
    trusted = hints.later and (planned >= SHORT * size or planned * SHORT >= max(map(len, step.space)))
    later = step.region.slots_of([name for d in split if trusted for name in hints.later[d]], step.slots)
    invariant = step.region.slots_of(hints.invariant, step.slots)
    for slot in step.by_slot:
        received = _received(step, partition, anchor, slot)
        if slot in later:
            received += _bytes(step, slot, step.extent(slot)) / size
        if received:
            time = step.policy.machine.exchange_time(1, received)
            seconds += AMORTIZED * time if slot in invariant else time
    return seconds


def _received(step: Step, partition: Mapping, anchor: int | None, slot: int) -> float:
    """About how many bytes of a buffer a rank gets, leaving out halos."""
    home, size = step.home_of(slot), step.policy.size
    if step.is_scheduled(partition, slot):
        return 0
    if slot in step.written:
        if step.is_private(partition, slot):
            return 2 * _bytes(step, slot, step.extent(slot))
        if home is None or step.layout_under(partition, anchor, slot).mapping == home.mapping:
            return 0
        moved = sum(_bytes(step, slot, block) for block in step.surviving(slot, step.extent(slot)))
        return (moved + step.facts[slot].pinned * _bytes(step, slot, step.extent(slot))) / size
    most = 0.0
    for reference in step.by_slot[slot] if home is not None else ():
        assert home is not None
        if step.is_uniform(partition, reference):
            most = max(most, _bytes(step, slot, reference.extent))
        elif alignment.reach(partition, home.mapping, reference, step.space) >= alignment.DISTANT:
            most = max(most, _bytes(step, slot, reference.extent) / size)
    return most


def _bytes(step: Step, slot: int, block: Block) -> int:
    return boxes.volume(block) * step.facts[slot].dtype.itemsize
