"""Which rank runs each position of a step.

Owners compute: a rank runs the positions that write what it owns, or will need, so writes never have
to be sent home. The partition carries out the decomposition's choice, and shares out the positions whose
results must be counted once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from itertools import pairwise

from hpfpy_runtime.data import boxes, layout
from hpfpy_runtime.data.mapping import AxisMap, Deal, GridAxis, Mapping
from hpfpy_runtime.describe.irregular import Solved
from hpfpy_runtime.place import alignment, costs, decision
from hpfpy_runtime.place.costs import Along, Split
from hpfpy_runtime.place.policy import CHEAP_WORK
from hpfpy_runtime.place.step import Step

MISJUDGED = 1.5
"""A split no longer holds if the busiest rank would get this many times its expected share."""


Candidate = tuple[Mapping, int | None]
"""A partition, with the slot of the buffer whose layout it follows."""


def choose(step: Step) -> Candidate | None:
    """None if the step should run on every rank."""
    region = step.region
    if region.results and (not region.dims or any(op == "same" for op, _ in region.results)):
        return None
    if any(step.facts[slot].serial for slot in step.written):
        return None
    nbytes = sum(boxes.volume(step.extent(slot)) * step.facts[slot].dtype.itemsize for slot in step.by_slot)
    small = step.policy.is_small(step.operations, nbytes)
    best = next((pair for pair in _candidates(step, small) if _suits(step, *pair)), None)
    if best is None:
        return None
    if _streams(step, *best):
        step.streamed = [slot for slot in step.by_slot if slot not in step.written and step.home_of(slot)]
    return best if step.streamed else (_settled(step, *best), best[1])


def _streams(step: Step, partition: Mapping, anchor: int | None) -> bool:
    """Whether this is a matrix product that would fetch too much of its factors at once."""
    if not step.region.is_product or partition.axes[2] or partition.fixed or len(step.space[2]) < 2:
        return False
    sample, result = partition.share(0, step.space) or (), step.written[0]
    fetched = sum(
        boxes.volume(box) * step.facts[r.slot].dtype.itemsize
        for r in step.references
        if sample and not r.writes
        for box in step.facts[r.slot].missing(0, r.image([(axis,) for axis in sample]))
    )
    return (
        step.policy.streams(fetched, sum(step.facts[slot].nbytes for slot in step.by_slot))
        and not any(axis.deal.cyclic for _, axis in partition.split)
        and len(step.references) == 3
        and len(step.by_slot[result]) == 1
        and not step.facts[result].pinned
        and step.extent(result) == boxes.whole(step.facts[result].shape)
        and _runs_once(step, partition, anchor)
    )


def _candidates(step: Step, small: bool) -> Iterator[Candidate]:
    """Best first: what the decomposition has chosen, unless a directive or a boundary binds it."""
    order, size = step.region.order, step.policy.size
    cheap = small or not order or (step.work is not None and step.work <= CHEAP_WORK)
    if not small and (balanced := _balanced(step)) is not None:
        yield balanced, None
    followed, is_thin = _followed(step, small, cheap), small or (cheap and _is_boundary(step))
    first, anchor = next((pair for pair in followed if _suits(step, *pair)), (None, None))
    is_bound = first and (first.fixed or (anchor in step.written and step.facts[anchor].pinned))
    if not is_thin and not is_bound and (split := _chosen(step)):
        yield from (pair for pair in followed if is_split(step, pair[0], split))
        if math.prod(along.grid.length for along in split if along) == size:
            yield _split(step, split), None
    yield from followed
    if _probes_spread(step) or not is_thin:
        # A dim too short to give every rank something comes after the others.
        for dim in sorted(order, key=lambda d: -min(len(step.space[d]), size)):
            if len(step.space[dim]) > 1 or step.policy.force_parallel:
                alone = (Along(GridAxis(1, size)) if d == dim else None for d in range(step.region.dims))
                yield _split(step, tuple(alone)), None


def _chosen(step: Step) -> Split | None:
    """The decomposition's split, decided afresh if it misjudged the sizes or a large operand's layout."""
    if not step.references or (step.choice is None and len(step.region.order) < 2):
        return None
    uses, machine = costs.uses_of(step.references, step.facts), step.policy.machine
    homes = {slot: step.facts[slot] for slot in step.by_slot if step.home_of(slot)}
    if step.choice is not None:
        split, largest = step.choice.split, max(use.nbytes for use in uses)
        foreseen = {step.slots[k] for k in step.choice.foreseen}
        if costs.share(boxes.shape_of(step.space), split) <= MISJUDGED * step.choice.share and all(
            is_split(step, home.mapping, use.under(split))
            for use in uses
            if use.slot in homes and (home := homes[use.slot].home) and use.slot not in foreseen
            if use.carries(split) and not use.irregular and 4 * use.needed >= largest
        ):
            return split
        step.choice = None
    nest = decision.nest_of(step.region, step.space, step.work, uses, machine)
    return decision.decide_alone(step.region, nest, homes, machine)


def is_split(step: Step, mapping: Mapping, split: Split) -> bool:
    found = costs.outline(mapping)
    if step.region.cyclic:  # It takes blocks where it finds them, and else deals cyclically.
        found, split = (tuple(a and a._replace(cyclic=False) for a in each) for each in (found, split))
    return found == split


def _followed(step: Step, small: bool, cheap: bool) -> list[Candidate]:
    """The partitions that run each position where one of its elements lies, the weightiest first."""
    order = step.region.order
    followed = []
    for number, reference in enumerate(step.references):
        slot = reference.slot
        facts = step.facts[slot]
        if facts.layout is None or facts.layout.size != step.policy.size or not facts.layout.mapping.grid:
            continue
        resident = facts.pinned or step.home_of(slot) is not None
        if small and not resident:
            continue
        partition = alignment.follow(facts.layout.mapping, reference, step.region.dims, order)
        stores = reference.writes and (not reference.op or not order)
        if partition is None or not (partition.split or partition.fixed):
            continue
        if small and step.policy.is_tiny(facts.nbytes) and not _is_local(step, partition):
            continue
        if partition.fixed and not (cheap and (stores or _is_temporary(step))):
            continue
        if not resident and not partition.split:
            continue
        weight = boxes.volume(reference.extent) * resident * (8 if stores else 1) * (4 if facts.pinned else 1)
        rank = (
            facts.pinned and stores,
            weight,
            -len(partition.replicated),
            -len(partition.fixed),
            -number,
        )
        followed.append((rank, partition, slot))
    return [(partition, slot) for _, partition, slot in sorted(followed, reverse=True)]


def _is_local(step: Step, partition: Mapping) -> bool:
    """Whether nothing need move, and no array that every rank holds would become distributed."""
    return all(
        alignment.is_aligned(partition, home.mapping, r)
        if (home := step.facts[r.slot].home)
        else not (r.writes and step.facts[r.slot].defined)
        for r in step.references
    )


def _probes_spread(step: Step) -> bool:
    """Whether running everywhere would gather a distributed array for the sake of irregular reads."""
    probed = [step.facts[r.slot] for r in step.references if r.access >= 0]
    return any(facts.home is not None and not step.policy.is_tiny(facts.nbytes) for facts in probed)


def _balanced(step: Step) -> Mapping | None:
    """Rows of unequal length, shared out by their work or where a formula says that they lie."""
    order, size = step.region.order, step.policy.size
    dim, cuts = order[0] if order else -1, step.cuts
    for reference in sorted(step.references, key=lambda r: not r.writes):
        for k, given in step.irregular(reference).items():
            if cuts or not isinstance(given, Solved) or len(given.loops) < 2 or given.loops[0][0] != dim:
                continue
            owners = step.owners(reference.slot)
            starts = [boxes.bounds(owners.owned(rank)[k]).start for rank in range(1, size)]
            cuts = tuple([given.touching(start, start + 1)[0] for start in starts])
    if not cuts or not all(a < b for a, b in pairwise((step.space[dim].start, *cuts, step.space[dim].stop))):
        return None
    extent = step.space[dim].stop
    axis = AxisMap(Deal(GridAxis(1, size), extent, max(-(-extent // size), 1), cuts=cuts))
    partition = Mapping(tuple(axis if d == dim else None for d in range(step.region.dims)))
    return partition if _runs_once(step, partition, None) else None


def _is_temporary(step: Step) -> bool:
    """Whether the step only fills scratch buffers, which may then live wherever its operands do."""
    fresh = [step.facts[slot].scratch and not step.facts[slot].defined for slot in step.written]
    return bool(fresh) and all(fresh) and not step.region.results


def _is_boundary(step: Step) -> bool:
    """Whether the step only writes thin slices across long axes, which must not dictate a layout."""
    return bool(step.written) and all(
        any(
            length >= min(32, max(max(r.shape) // 2, 3)) and len(axis) == 1
            for length, axis in zip(r.shape, r.extent, strict=True)
        )
        for r in step.references
        if r.writes
    )


def _split(step: Step, split: Split) -> Mapping:
    return Mapping(tuple(along and _deal(step, dim, along) for dim, along in enumerate(split)))


def _deal(step: Step, dim: int, along: Along) -> AxisMap:
    """Blocks of one dim, laid over the whole axis of an array so that neighbouring regions agree."""
    size, space = step.policy.size, step.space[dim]
    extent, scale, offset = len(space), 1, -space.start
    for reference in sorted(step.references, key=lambda r: (r.writes, step.facts[r.slot].volume)):
        for subscript, length, named in zip(
            reference.subscripts, reference.shape, reference.extent, strict=True
        ):
            if subscript.dim == dim and subscript.affine and (2 * len(named) >= length or reference.writes):
                extent, scale, offset = length, subscript.scale, subscript.centre
                break
    is_triangular = step.region.cyclic and not any(r.writes and r.access >= 0 for r in step.references)
    if along.cyclic or is_triangular:
        block = min(max(extent // (16 * along.grid.length), 1), 16)
        deal = Deal(along.grid, extent, block, cyclic=True)
    else:
        deal = layout.block_deal(extent, along.grid, size)
    template = AxisMap(deal) if (scale < 0) == along.backwards else AxisMap(deal, -1, extent - 1)
    return template.through(scale, offset)


def _runs_once(step: Step, partition: Mapping, anchor: int | None) -> bool:
    """Whether owners computing what they own leaves each position to one rank."""
    return all(
        alignment.is_aligned(partition, step.layout_under(partition, anchor, r.slot).mapping, r)
        for r in step.references
        if r.writes and step.is_owned(partition, r.slot)
    )


def _suits(step: Step, partition: Mapping, anchor: int | None) -> bool:
    private = [slot for slot in step.written if step.is_private(partition, slot)]
    scheduled = [slot for slot in step.written if step.is_scheduled(partition, slot)]
    if (private or scheduled) and (partition.replicated or not _runs_once(step, partition, anchor)):
        return False  # Positions that ran on two ranks would be accumulated twice.
    for slot in step.written:
        facts = step.facts[slot]
        if slot in scheduled:
            continue
        if slot in private:
            if facts.layout is not None and facts.layout.mapping.replicated and step.is_large(slot):
                return False
            continue
        if not step.is_owned(partition, slot):
            return False
        chosen = step.layout_under(partition, anchor, slot)
        crowded = chosen.mapping.fixed and not facts.pinned and step.home_of(slot) is None
        if crowded and not step.is_major(slot, step.extent(slot)):
            return False
    return True


def _settled(step: Step, partition: Mapping, anchor: int | None) -> Mapping:
    """Let a partition that follows a read give way to the layout that the first written buffer takes."""
    if not step.written or anchor in step.written or any(r.op for r in step.references):
        return partition
    if not all(step.is_owned(partition, slot) for slot in step.written):
        return partition
    first = next(reference for reference in step.references if reference.writes)
    chosen = step.layout_under(partition, anchor, first.slot).mapping
    better = alignment.follow(chosen, first, step.region.dims, step.region.order)
    return better if better and better.split and _suits(step, better, anchor) else partition
