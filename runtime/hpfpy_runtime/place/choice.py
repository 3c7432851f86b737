"""Choosing between the partitions of a step: by what each moves now, and by what the compiler foresees."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, NamedTuple

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Block
from hpfpy_runtime.data.mapping import Mapping
from hpfpy_runtime.describe import references
from hpfpy_runtime.place import alignment

if TYPE_CHECKING:
    from hpfpy_runtime.place.step import Step

Candidate = tuple[Mapping, int | None]

NEGLIGIBLE = 0.05
"""Overhead below this share of a step's time is not worth the look at other partitions."""

MARGIN = 0.7
"""A partition displaces the preferred one if it has less than this share of its overhead."""

AMORTIZED = 0.1
"""The share of a transfer that one launch bears, if the copy serves a whole loop."""

SHORT = 8
"""Starting a row costs about as much as this many elements of it."""


class Outlook(NamedTuple):
    """What the compiler knows of a region's place in the program. Buffers are given by their numbers.

    later       for each dim, the buffers that must move afterwards if that dim is split
    repeated    for each dim, the share of the work that every rank would do again
    invariant   the buffers that keep their values throughout the loop around the region
    overwrites  the places among the footprint's accesses of the writes that no read precedes
    """

    later: tuple[tuple[int, ...], ...] = ()
    repeated: tuple[float, ...] = ()
    invariant: tuple[int, ...] = ()
    overwrites: tuple[int, ...] = ()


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
    outlook, size = step.region.outlook, step.policy.size
    split = [d for d, _ in partition.split]
    share = math.prod(
        math.ceil(len(step.space[d]) / axis.deal.grid.length) / len(step.space[d])
        for d, axis in partition.split
    )
    repeated = max((outlook.repeated[d] for d in split if outlook.repeated), default=0)
    seconds = serial * (repeated + (1 - repeated) * share - 1 / size)
    inner = {r.subscripts[-1].dim for r in step.references if r.writes and len(r.shape) > 1}
    rows = [len(step.space[d]) / axis.deal.grid.length for d, axis in partition.split if d in inner]
    seconds += sum(serial / size * SHORT / row for row in rows if row < SHORT * SHORT)
    # The compiler takes all extents to be long, so where its choice proves short, its foresight is void.
    planned = len(step.space[step.region.order[0]])
    trusted = outlook.later and (planned >= SHORT * size or planned * SHORT >= max(map(len, step.space)))
    later = {step.slots[k] for d in split if trusted for k in outlook.later[d]}
    invariant = {step.slots[k] for k in outlook.invariant}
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
        moved = sum(_bytes(step, slot, block) for block in surviving(step, slot, step.extent(slot)))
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


def surviving(step: Step, slot: int, within: Block) -> list[Block]:
    """The parts of `within` whose earlier values matter: the step reads them, or does not overwrite them."""
    writes = step.by_slot[slot]
    if not all(reference.writes and not reference.op for reference in writes):
        accesses = step.region.footprint(*step.region.indices, *step.sizes).accesses
        first = [accesses[k] for k in step.region.outlook.overwrites]
        writes = references.normalize(first, step.space, step.slots, step.facts)
    left: list[boxes.Box] = [within]
    for write in writes:
        for box in write.image([(axis,) for axis in step.space]) if write.certain else ():
            left = boxes.subtract(left, box) if write.slot == slot else left
    return [boxes.hull([box]) for box in left]
