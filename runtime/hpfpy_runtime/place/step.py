"""One launch of a region, as planned for all ranks, and the questions that planning asks of it."""

from __future__ import annotations

import math
from typing import NamedTuple

from hpfpy_runtime.data import boxes, layout
from hpfpy_runtime.data.boxes import Block, Box
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.mapping import Mapping
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe import references
from hpfpy_runtime.describe.footprint import Overwrite, Scatter
from hpfpy_runtime.describe.irregular import Found, Solved
from hpfpy_runtime.describe.kernel import RegionKernel
from hpfpy_runtime.describe.references import Reference
from hpfpy_runtime.place import alignment
from hpfpy_runtime.place.decision import Choice
from hpfpy_runtime.place.policy import ALLGATHER_BYTES, DIRECT_SUMS, Policy

Cuts = tuple[int, ...] | None
"""The positions along a region's preferred dim at which the shares of all ranks but the first begin."""


class Move(NamedTuple):
    """The elements `within` a buffer go to their owners under `layout`."""

    slot: int
    layout: Layout
    within: Block


class Private(NamedTuple):
    """Ranks accumulate into copies of `extent`, combined by the owners under `layout`, or else by all."""

    slot: int
    op: str
    extent: Block
    layout: Layout | None


class Step:
    """A launch, planned for all ranks at once. Buffers are named by their slots in the chain.

    partition  who runs which positions; None if every rank runs them all
    layouts    who owns each distributed buffer during the step
    live       the distributed buffers whose earlier values matter
    gathered   what every rank needs beforehand
    reads      the other references that read live buffers
    writes     the references that write, but for those to `private` copies
    scheduled  the buffers with irregular subscripts, whose remote elements are left to `Ghosts`
    streamed   the factors of a large matrix product, which are left to `Panels`
    moves      reorganizations beforehand; `returns` take written elements back to a layout that stays
    reach      for each buffer that is not aligned with the partition, by about how many layers
    after      the facts that change
    """

    def __init__(
        self,
        policy: Policy,
        region: RegionKernel,
        sizes: tuple[int, ...],
        slots: tuple[int, ...],
        facts: dict[int, Facts],
        cuts: Cuts,
        choice: Choice | None,
    ) -> None:
        self.policy, self.region, self.sizes, self.slots, self.facts = policy, region, sizes, slots, facts
        footprint = region.footprint_at(sizes)
        self.space: Block = tuple(footprint.space)
        self.positions = boxes.volume(self.space)
        self.work, self.accesses, self.cuts, self.choice = footprint.work, footprint.accesses, cuts, choice
        #: Whether positions may store to one element, so that each rank must run its own in order.
        self.scatters = any([isinstance(access, Scatter) for access in self.accesses])
        self.references = (
            references.normalize(footprint.accesses, self.space, slots, facts) if self.positions else []
        )
        self.by_slot: dict[int, list[Reference]] = {}
        for reference in self.references:
            self.by_slot.setdefault(reference.slot, []).append(reference)
        self.written = list(dict.fromkeys(r.slot for r in self.references if r.writes))
        self.partition: Mapping | None = None
        self.layouts: dict[int, Layout] = {}
        self.live: set[int] = set()
        self.gathered: dict[int, list[Box]] = {}
        self.reads: list[Reference] = []
        self.writes: list[Reference] = []
        self.private: list[Private] = []
        self.scheduled: list[int] = []
        self.streamed: list[int] = []
        self.moves: list[Move] = []
        self.returns: list[Move] = []
        self.reach: dict[int, float] = {}
        self.after: dict[int, Facts] = {}

    @property
    def required(self) -> bool:
        """Whether every position must run, whoever needs what it writes."""
        return bool(self.partition is None or self.region.reports or self.private or self.scheduled)

    @property
    def stands_alone(self) -> bool:
        return bool(self.private or self.scheduled or self.scatters or self.region.interpreted)

    def irregular(self, reference: Reference) -> dict[int, Found | Solved]:
        """The solved and inspected subscripts of a reference, by axis."""
        given = self.accesses[reference.access].subscripts if reference.access >= 0 else ()
        return {k: subscript for k, subscript in enumerate(given) if isinstance(subscript, (Found, Solved))}

    @property
    def key(self) -> object:
        """Equal for steps that make equal demands."""
        layouts = tuple(sorted(self.layouts.items()))
        return (
            self.region,
            self.sizes,
            self.slots,
            self.partition,
            layouts,
            tuple(self.references),
            *self.live,
        )

    @property
    def operations(self) -> float | None:
        return None if self.work is None else self.work * self.positions

    @property
    def block(self) -> float:
        """The positions of a rank along the split dim of which it has fewest."""
        split = self.partition.split if self.partition else []
        return min((len(self.space[d]) / axis.deal.grid.length for d, axis in split), default=math.inf)

    @property
    def surface(self) -> float:
        """The share of a rank's positions that half a layer on each side with a neighbour would add."""
        grids = (
            [(len(self.space[d]), axis.deal.grid.length) for d, axis in self.partition.split]
            if self.partition
            else []
        )
        return sum(min(places - 1, 2) / 2 * places / extent for extent, places in grids)

    def extent(self, slot: int, writes_only: bool = False) -> Block:
        return boxes.hull([r.extent for r in self.by_slot[slot] if r.writes or not writes_only])

    def fills(self, slot: int, block: Block) -> bool:
        """Whether the step certainly writes all of `block` and reads nothing of that buffer."""
        found = self.by_slot[slot]
        everything = [(axis,) for axis in self.space]
        return all(r.writes and not r.op for r in found) and any(
            r.certain and r.image(everything) == [block] for r in found
        )

    def home_of(self, slot: int) -> Layout | None:
        """The layout of a buffer whose values are distributed, and still needed."""
        facts = self.facts[slot]
        return None if facts.home is None or self.fills(slot, boxes.whole(facts.shape)) else facts.home

    def overwrites(self) -> list[Reference]:
        """The writes that come before any read of their elements."""
        first = [access for access in self.accesses if isinstance(access, Overwrite)]
        return references.normalize(first, self.space, self.slots, self.facts)

    def surviving(self, slot: int, within: Block) -> list[Block]:
        """The parts of `within` whose earlier values matter: the step reads them, or leaves them."""
        writes = self.by_slot[slot]
        if not all(reference.writes and not reference.op for reference in writes):
            writes = self.overwrites()
        left: list[Box] = [within]
        for write in writes:
            if write.certain and write.slot == slot:
                for box in write.image([(axis,) for axis in self.space]):
                    left = boxes.subtract(left, box)
        return [boxes.hull([box]) for box in left]

    def is_major(self, slot: int, block: Block) -> bool:
        return 2 * boxes.volume(block) >= self.facts[slot].volume

    def is_private(self, partition: Mapping, slot: int) -> bool:
        """Whether several ranks accumulate into the same elements."""
        found = self.by_slot[slot]
        ops = {reference.op for reference in found}
        shared = len(ops) == 1 and None not in ops and not self.is_owned(partition, slot)
        return shared and not self.is_scheduled(partition, slot)

    def is_scheduled(self, partition: Mapping, slot: int) -> bool:
        """Whether it is possible, and pays, to move just the elements that irregular subscripts touch."""
        facts, found = self.facts[slot], self.by_slot[slot]
        writes = [reference for reference in found if reference.writes]
        axes = {k for reference in writes or found for k in self.irregular(reference)}
        if not axes:
            return False
        dense = self.policy.is_dense(self.positions, facts.volume, facts.nbytes)
        if not writes:
            return (
                facts.home is not None and not dense and any(k in axes for k, _ in facts.home.mapping.split)
            )
        if self.is_owned(partition, slot) or partition.replicated or self.owners(slot).mapping.replicated:
            return False
        if writes[0].op:
            return not dense and all(reference.op == writes[0].op for reference in found)
        if not all(not r.op and (r.certain or len(self.irregular(r)) == 1) for r in writes):
            return False
        if not any(isinstance(given, Found) for r in writes for given in self.irregular(r).values()):
            return True
        # Inspecting costs as much as storing, so it pays only if it saves gathering.
        spread = self.policy.force_parallel or any(self.home_of(other) for other in self.by_slot)
        split = [axis for _, axis in partition.split]
        return spread and len(split) == 1 and split[0].scale > 0 and not split[0].deal.cyclic

    def owners(self, slot: int) -> Layout:
        """The layout of a buffer whose subscripts suggest none: the one it has, or else blocks."""
        facts = self.facts[slot]
        formats = [layout.Format("*")] * len(facts.shape)
        axes = [k for r in self.by_slot[slot] for k in self.irregular(r)] + list(range(len(facts.shape)))
        formats[next((k for k in axes if facts.shape[k] >= self.policy.size), 0)] = layout.Format("BLOCK")
        kept = facts.layout if facts.pinned else facts.home
        return kept or layout.distribute(formats, facts.shape, self.policy.size)

    def is_owned(self, partition: Mapping, slot: int) -> bool:
        """Whether a buffer can be laid out so that each rank's positions write about its own part."""
        carriers = {alignment.carriers(partition, r) for r in self.by_slot[slot] if r.writes}
        return len(carriers) == 1 and None not in carriers

    def is_large(self, slot: int) -> bool:
        nbytes = boxes.volume(self.extent(slot)) * self.facts[slot].dtype.itemsize
        return nbytes * min(self.policy.size, DIRECT_SUMS) > ALLGATHER_BYTES

    def layout_under(self, partition: Mapping, anchor: int | None, slot: int) -> Layout:
        """The layout that a written buffer has during the step."""
        facts = self.facts[slot]
        writes = [reference for reference in self.by_slot[slot] if reference.writes]
        options = [facts.layout] if facts.pinned or self.home_of(slot) or slot == anchor else []
        if anchor is not None and self.facts[anchor].shape == facts.shape and partition.fixed:
            options.append(self.facts[anchor].layout)
        for option in options:
            if (
                option is not None
                and all(
                    alignment.reach(partition, option.mapping, r, self.space) < alignment.CONFLICT
                    for r in writes
                )
                and (facts.pinned or not all(alignment.opposes(partition, option.mapping, r) for r in writes))
            ):
                return option
        mapping = alignment.adopt(partition, writes[0], facts, self.policy.size)
        for model in (facts, self.facts.get(anchor, facts) if anchor is not None else facts):
            if model.layout and model.layout.mapping == mapping and model.shape == facts.shape:
                return model.layout
        return layout.from_mapping(mapping, facts.shape, self.policy.size)

    def is_uniform(self, partition: Mapping, reference: Reference) -> bool:
        """Whether all ranks read the same elements."""
        split = [d for d, _ in partition.split]
        return not any(subscript.dim in split for subscript in reference.subscripts) and not any(
            alignment.is_narrow(partition, grid, self.space) for grid in partition.grid
        )


def as_replicated(facts: Facts) -> Facts:
    return facts if facts.replicated else facts._replace(defined=True, replicated=True)
