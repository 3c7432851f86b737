"""What the partition of a step does to the layouts of its buffers, and what must move for it."""

from __future__ import annotations

from functools import lru_cache

from hpfpy_runtime.data import boxes, layout
from hpfpy_runtime.data.boxes import Block
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.mapping import AxisMap, Mapping
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe.kernel import RegionKernel
from hpfpy_runtime.place import alignment, costs, partitions
from hpfpy_runtime.place.decision import Choice
from hpfpy_runtime.place.policy import Policy
from hpfpy_runtime.place.step import Cuts, Move, Private, Step, as_replicated


@lru_cache(maxsize=512)
def plan_step(
    policy: Policy,
    region: RegionKernel,
    sizes: tuple[int, ...],
    slots: tuple[int, ...],
    facts: tuple[Facts, ...],
    cuts: Cuts,
    choice: Choice | None,
) -> Step:
    """The step for buffers in `slots`, whose `facts` list no copies."""
    known = dict(zip(slots, facts, strict=True))
    step = Step(policy, region, tuple(map(int, sizes)), slots, known, cuts, choice)
    if policy.size == 1:
        step.after = {slot: as_replicated(known[slot]) for slot in step.written}
    elif step.positions and (chosen := partitions.choose(step)):
        _arrange(step, *chosen)
    elif step.positions:
        _run_everywhere(step)
    return step


def _run_everywhere(step: Step) -> None:
    for slot, found in step.by_slot.items():
        facts, home = step.facts[slot], step.home_of(slot)
        written = slot in step.written
        if home is not None and (
            step.policy.is_tiny(facts.nbytes) or (written and step.is_major(slot, step.extent(slot)))
        ):
            _gather(step, slot, boxes.whole(facts.shape))
        elif home is not None:
            step.live.add(slot)
            step.layouts[slot] = home
            for reference in found:
                if not reference.writes:
                    _gather(step, slot, reference.extent)
        if written:
            step.after[slot] = facts if slot in step.live else as_replicated(facts)
            step.writes += [reference for reference in found if reference.writes]


def _gather(step: Step, slot: int, block: Block) -> None:
    boxes.include(step.gathered.setdefault(slot, []), block)
    if block == boxes.whole(step.facts[slot].shape) and slot not in step.written:
        step.after[slot] = as_replicated(step.facts[slot])


def _arrange(step: Step, partition: Mapping, anchor: int | None) -> None:
    step.partition = partition
    for slot, found in step.by_slot.items():
        if slot in step.streamed:
            _bring(step, slot, _under_panels(step, partition, slot))
            continue
        if slot in step.written and step.is_private(partition, slot):
            _privatize(step, slot)
            continue
        if step.is_scheduled(partition, slot):
            step.scheduled.append(slot)
            step.layouts[slot] = owners = step.owners(slot)
            if slot in step.written:
                step.after[slot] = step.facts[slot]._replace(layout=owners, defined=True, replicated=False)
            continue
        home = step.home_of(slot)
        if slot in step.written:
            _place(step, slot, step.layout_under(partition, anchor, slot), home)
        elif home is None:
            continue
        else:
            _bring(step, slot, _beside(step, partition, slot))
            step.live.add(slot)
        mapping = step.layouts[slot].mapping
        for reference in found:
            if not reference.writes and slot not in step.live:
                continue
            if not reference.writes and step.is_uniform(partition, reference):
                _gather(step, slot, reference.extent)
                continue
            (step.writes if reference.writes else step.reads).append(reference)
            if not alignment.is_aligned(partition, mapping, reference):
                layers = alignment.reach(partition, mapping, reference, step.space)
                step.reach[slot] = max(step.reach.get(slot, 0), layers)


def _bring(step: Step, slot: int, wanted: Mapping | None) -> None:
    """Have a buffer that is only read lie about as `wanted`, if it may move."""
    facts = step.facts[slot]
    assert facts.home is not None
    step.layouts[slot] = facts.home
    if wanted and not facts.pinned and costs.outline(wanted) != costs.outline(facts.home.mapping):
        step.layouts[slot] = layout.from_mapping(wanted, facts.shape, step.policy.size)
        step.moves.append(Move(slot, step.layouts[slot], boxes.whole(facts.shape)))
        step.after[slot] = facts._replace(layout=step.layouts[slot])


def _beside(step: Step, partition: Mapping, slot: int) -> Mapping | None:
    """The mapping near the positions that read a buffer, if the decomposition moves it there."""
    if step.choice is None or not any(step.slots[k] == slot for k in step.choice.moved):
        return None
    largest = max(step.by_slot[slot], key=lambda reference: boxes.volume(reference.extent))
    if (
        not partitions.is_split(step, partition, step.choice.split)
        or alignment.carriers(partition, largest) is None
    ):
        return None
    return alignment.adopt(partition, largest, step.facts[slot], step.policy.size)


def _under_panels(step: Step, partition: Mapping, slot: int) -> Mapping | None:
    """A factor on the grid of the product, so that each of its panels has one owner."""
    shape, grids = step.facts[slot].shape, [axis.deal.grid for _, axis in partition.split]
    if len(shape) != 2 or len(grids) != 2:
        return None
    dims = [subscript.dim for subscript in step.by_slot[slot][0].subscripts]
    order = grids[::-1] if dims[1] == 0 or dims[0] == 1 else grids
    deals = (layout.block_deal(n, grid, step.policy.size) for n, grid in zip(shape, order, strict=True))
    return Mapping(tuple(map(AxisMap, deals))) if min(dims) >= 0 else None


def _place(step: Step, slot: int, chosen: Layout, home: Layout | None) -> None:
    facts = step.facts[slot]
    step.layouts[slot] = final = chosen
    if home is not None:
        step.live.add(slot)
    within = boxes.whole(facts.shape)
    if facts.layout is not None and facts.layout.mapping != chosen.mapping:
        written = step.extent(slot, writes_only=True)
        if facts.pinned or (home is not None and not step.is_major(slot, written)):
            final, within = facts.layout, step.extent(slot)
            step.returns.append(Move(slot, final, written))
        if home is not None and step.fills(slot, within):
            step.live.remove(slot)
        elif home is not None:
            step.moves += [Move(slot, chosen, part) for part in step.surviving(slot, within)]
    step.after[slot] = facts._replace(layout=final, defined=True, replicated=False)


def _privatize(step: Step, slot: int) -> None:
    facts, op = step.facts[slot], step.by_slot[slot][0].op
    assert op is not None
    owners = None
    if step.is_large(slot) and facts.shape:
        owners = step.owners(slot)
        step.after[slot] = facts._replace(layout=owners, defined=True, replicated=False)
    elif facts.home is not None and not step.is_major(slot, step.extent(slot)):
        step.after[slot] = facts
    else:
        _gather(step, slot, boxes.whole(facts.shape))
        step.after[slot] = as_replicated(facts)
    step.private.append(Private(slot, op, step.extent(slot), owners))
