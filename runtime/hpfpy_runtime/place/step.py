"""Where one launch of a region runs, and what that does to the layouts of its buffers.

Owners compute: a rank runs the positions that write what it owns, or will need, so writes never have
to be sent home. The partition carries out the decomposition's choice. It gives the layouts that buffers
take, and shares out the positions whose results must be counted once.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

from hpfpy_runtime.data import boxes, layout
from hpfpy_runtime.data.boxes import Block, Box
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.mapping import AxisMap, Deal, GridAxis, Mapping
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe import references
from hpfpy_runtime.describe.footprint import Overwrite, Scatter
from hpfpy_runtime.describe.irregular import Found, Solved
from hpfpy_runtime.describe.kernel import RegionKernel
from hpfpy_runtime.describe.references import Reference
from hpfpy_runtime.place import alignment, costs, decision
from hpfpy_runtime.place.costs import Along, Split
from hpfpy_runtime.place.decision import Choice
from hpfpy_runtime.place.policy import ALLGATHER_BYTES, CHEAP_WORK, DIRECT_SUMS, Policy

MISJUDGED = 1.5
"""A split no longer holds if the busiest rank would get this many times its expected share."""

Cuts = tuple[int, ...] | None
"""The positions along a region's preferred dim at which the shares of all ranks but the first begin."""


Candidate = tuple[Mapping, int | None]
"""A partition, with the slot of the buffer whose layout it follows."""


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
        if policy.size == 1:
            self.after = {slot: _replicated(facts[slot]) for slot in self.written}
        elif self.positions and not self._share():
            self._run_everywhere()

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

    def _fills(self, slot: int, block: Block) -> bool:
        """Whether the step certainly writes all of `block` and reads nothing of that buffer."""
        found = self.by_slot[slot]
        everything = [(axis,) for axis in self.space]
        return all(r.writes and not r.op for r in found) and any(
            r.certain and r.image(everything) == [block] for r in found
        )

    def home_of(self, slot: int) -> Layout | None:
        """The layout of a buffer whose values are distributed, and still needed."""
        facts = self.facts[slot]
        return None if facts.home is None or self._fills(slot, boxes.whole(facts.shape)) else facts.home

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

    def _is_major(self, slot: int, block: Block) -> bool:
        return 2 * boxes.volume(block) >= self.facts[slot].volume

    def _run_everywhere(self) -> None:
        for slot, found in self.by_slot.items():
            facts, home = self.facts[slot], self.home_of(slot)
            written = slot in self.written
            if home is not None and (
                self.policy.is_tiny(facts.nbytes) or (written and self._is_major(slot, self.extent(slot)))
            ):
                self._gather(slot, boxes.whole(facts.shape))
            elif home is not None:
                self.live.add(slot)
                self.layouts[slot] = home
                for reference in found:
                    if not reference.writes:
                        self._gather(slot, reference.extent)
            if written:
                self.after[slot] = facts if slot in self.live else _replicated(facts)
                self.writes += [reference for reference in found if reference.writes]

    def _gather(self, slot: int, block: Block) -> None:
        boxes.include(self.gathered.setdefault(slot, []), block)
        if block == boxes.whole(self.facts[slot].shape) and slot not in self.written:
            self.after[slot] = _replicated(self.facts[slot])

    def _share(self) -> bool:
        """Find a partition and arrange the buffers for it. False if the step should run on every rank."""
        region = self.region
        if region.results and (not region.dims or any(op == "same" for op, _ in region.results)):
            return False
        if any(self.facts[slot].serial for slot in self.written):
            return False
        nbytes = sum(
            boxes.volume(self.extent(slot)) * self.facts[slot].dtype.itemsize for slot in self.by_slot
        )
        small = self.policy.is_small(self.operations, nbytes)
        best = next((pair for pair in self._candidates(small) if self._suits(*pair)), None)
        if best is None:
            return False
        if self._streams(*best):
            self.streamed = [slot for slot in self.by_slot if slot not in self.written and self.home_of(slot)]
        self._arrange(best[0] if self.streamed else self._settled(*best), best[1])
        return True

    def _streams(self, partition: Mapping, anchor: int | None) -> bool:
        """Whether this is a matrix product that would fetch too much of its factors at once."""
        if not self.region.is_product or partition.axes[2] or partition.fixed or len(self.space[2]) < 2:
            return False
        sample, result = partition.share(0, self.space) or (), self.written[0]
        fetched = sum(
            boxes.volume(box) * self.facts[r.slot].dtype.itemsize
            for r in self.references
            if sample and not r.writes
            for box in self.facts[r.slot].missing(0, r.image([(axis,) for axis in sample]))
        )
        return (
            self.policy.streams(fetched, sum(self.facts[slot].nbytes for slot in self.by_slot))
            and not any(axis.deal.cyclic for _, axis in partition.split)
            and len(self.references) == 3
            and len(self.by_slot[result]) == 1
            and not self.facts[result].pinned
            and self.extent(result) == boxes.whole(self.facts[result].shape)
            and self._runs_once(partition, anchor)
        )

    def _candidates(self, small: bool) -> Iterator[Candidate]:
        """Best first: what the decomposition has chosen, unless a directive or a boundary binds it."""
        order, size = self.region.order, self.policy.size
        cheap = small or not order or (self.work is not None and self.work <= CHEAP_WORK)
        if not small and (balanced := self._balanced()) is not None:
            yield balanced, None
        followed, is_thin = self._followed(small, cheap), small or (cheap and self._is_boundary())
        first, anchor = next((pair for pair in followed if self._suits(*pair)), (None, None))
        is_bound = first and (first.fixed or (anchor in self.written and self.facts[anchor].pinned))
        if not is_thin and not is_bound and (split := self._chosen()):
            yield from (pair for pair in followed if self._is_split(pair[0], split))
            if math.prod(along.grid.length for along in split if along) == size:
                yield self._split(split), None
        yield from followed
        if self._probes_spread() or not is_thin:
            # A dim too short to give every rank something comes after the others.
            for dim in sorted(order, key=lambda d: -min(len(self.space[d]), size)):
                if len(self.space[dim]) > 1 or self.policy.force_parallel:
                    alone = (Along(GridAxis(1, size)) if d == dim else None for d in range(self.region.dims))
                    yield self._split(tuple(alone)), None

    def _chosen(self) -> Split | None:
        """The decomposition's split, decided afresh if it misjudged the sizes or a large operand's layout."""
        if not self.references or (self.choice is None and len(self.region.order) < 2):
            return None
        uses, machine = costs.uses_of(self.references, self.facts), self.policy.machine
        homes = {slot: self.facts[slot] for slot in self.by_slot if self.home_of(slot)}
        if self.choice is not None:
            split, largest = self.choice.split, max(use.nbytes for use in uses)
            foreseen = {self.slots[k] for k in self.choice.foreseen}
            if costs.share(boxes.shape_of(self.space), split) <= MISJUDGED * self.choice.share and all(
                self._is_split(home.mapping, use.under(split))
                for use in uses
                if use.slot in homes and (home := homes[use.slot].home) and use.slot not in foreseen
                if use.carries(split) and not use.irregular and 4 * use.needed >= largest
            ):
                return split
            self.choice = None
        nest = decision.nest_of(self.region, self.space, self.work, uses, machine)
        return decision.decide_alone(self.region, nest, homes, machine)

    def _is_split(self, mapping: Mapping, split: Split) -> bool:
        found = costs.outline(mapping)
        if self.region.cyclic:  # It takes blocks where it finds them, and else deals cyclically.
            found, split = (tuple(a and a._replace(cyclic=False) for a in each) for each in (found, split))
        return found == split

    def _followed(self, small: bool, cheap: bool) -> list[Candidate]:
        """The partitions that run each position where one of its elements lies, the weightiest first."""
        order = self.region.order
        followed = []
        for number, reference in enumerate(self.references):
            slot = reference.slot
            facts = self.facts[slot]
            if facts.layout is None or facts.layout.size != self.policy.size or not facts.layout.mapping.grid:
                continue
            resident = facts.pinned or self.home_of(slot) is not None
            if small and not resident:
                continue
            partition = alignment.follow(facts.layout.mapping, reference, self.region.dims, order)
            stores = reference.writes and (not reference.op or not order)
            if partition is None or not (partition.split or partition.fixed):
                continue
            if small and self.policy.is_tiny(facts.nbytes) and not self._is_local(partition):
                continue
            if partition.fixed and not (cheap and (stores or self._is_temporary())):
                continue
            if not resident and not partition.split:
                continue
            weight = (
                boxes.volume(reference.extent) * resident * (8 if stores else 1) * (4 if facts.pinned else 1)
            )
            rank = (
                facts.pinned and stores,
                weight,
                -len(partition.replicated),
                -len(partition.fixed),
                -number,
            )
            followed.append((rank, partition, slot))
        return [(partition, slot) for _, partition, slot in sorted(followed, reverse=True)]

    def _is_local(self, partition: Mapping) -> bool:
        """Whether nothing need move, and no array that every rank holds would become distributed."""
        return all(
            alignment.is_aligned(partition, home.mapping, r)
            if (home := self.facts[r.slot].home)
            else not (r.writes and self.facts[r.slot].defined)
            for r in self.references
        )

    def _probes_spread(self) -> bool:
        """Whether running everywhere would gather a distributed array for the sake of irregular reads."""
        probed = [self.facts[r.slot] for r in self.references if r.access >= 0]
        return any(facts.home is not None and not self.policy.is_tiny(facts.nbytes) for facts in probed)

    def _balanced(self) -> Mapping | None:
        """Rows of unequal length, shared out by their work or where a formula says that they lie."""
        order, size = self.region.order, self.policy.size
        dim, cuts = order[0] if order else -1, self.cuts
        for reference in sorted(self.references, key=lambda r: not r.writes):
            for k, given in self.irregular(reference).items():
                if cuts or not isinstance(given, Solved) or len(given.loops) < 2 or given.loops[0][0] != dim:
                    continue
                owners = self._owners(reference.slot)
                starts = [boxes.bounds(owners.owned(rank)[k]).start for rank in range(1, size)]
                cuts = tuple([given.touching(start, start + 1)[0] for start in starts])
        if not cuts or not all(
            a < b for a, b in pairwise((self.space[dim].start, *cuts, self.space[dim].stop))
        ):
            return None
        extent = self.space[dim].stop
        axis = AxisMap(Deal(GridAxis(1, size), extent, max(-(-extent // size), 1), cuts=cuts))
        partition = Mapping(tuple(axis if d == dim else None for d in range(self.region.dims)))
        return partition if self._runs_once(partition, None) else None

    def _is_temporary(self) -> bool:
        """Whether the step only fills scratch buffers, which may then live wherever its operands do."""
        fresh = [self.facts[slot].scratch and not self.facts[slot].defined for slot in self.written]
        return bool(fresh) and all(fresh) and not self.region.results

    def _is_boundary(self) -> bool:
        """Whether the step only writes thin slices across long axes, which must not dictate a layout."""
        return bool(self.written) and all(
            any(
                length >= min(32, max(max(r.shape) // 2, 3)) and len(axis) == 1
                for length, axis in zip(r.shape, r.extent, strict=True)
            )
            for r in self.references
            if r.writes
        )

    def _split(self, split: Split) -> Mapping:
        return Mapping(tuple(along and self._deal(dim, along) for dim, along in enumerate(split)))

    def _deal(self, dim: int, along: Along) -> AxisMap:
        """Blocks of one dim, laid over the whole axis of an array so that neighbouring regions agree."""
        size, space = self.policy.size, self.space[dim]
        extent, scale, offset = len(space), 1, -space.start
        for reference in sorted(self.references, key=lambda r: (r.writes, self.facts[r.slot].volume)):
            for subscript, length, named in zip(
                reference.subscripts, reference.shape, reference.extent, strict=True
            ):
                if (
                    subscript.dim == dim
                    and subscript.affine
                    and (2 * len(named) >= length or reference.writes)
                ):
                    extent, scale, offset = length, subscript.scale, subscript.centre
                    break
        is_triangular = self.region.cyclic and not any(r.writes and r.access >= 0 for r in self.references)
        if along.cyclic or is_triangular:
            block = min(max(extent // (16 * along.grid.length), 1), 16)
            deal = Deal(along.grid, extent, block, cyclic=True)
        else:
            deal = layout.block_deal(extent, along.grid, size)
        template = AxisMap(deal) if (scale < 0) == along.backwards else AxisMap(deal, -1, extent - 1)
        return template.through(scale, offset)

    def is_private(self, partition: Mapping, slot: int) -> bool:
        """Whether several ranks accumulate into the same elements."""
        found = self.by_slot[slot]
        ops = {reference.op for reference in found}
        shared = len(ops) == 1 and None not in ops and not self._is_owned(partition, slot)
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
        if self._is_owned(partition, slot) or partition.replicated or self._owners(slot).mapping.replicated:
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

    def _owners(self, slot: int) -> Layout:
        """The layout of a buffer whose subscripts suggest none: the one it has, or else blocks."""
        facts = self.facts[slot]
        formats = [layout.Format("*")] * len(facts.shape)
        axes = [k for r in self.by_slot[slot] for k in self.irregular(r)] + list(range(len(facts.shape)))
        formats[next((k for k in axes if facts.shape[k] >= self.policy.size), 0)] = layout.Format("BLOCK")
        kept = facts.layout if facts.pinned else facts.home
        return kept or layout.distribute(formats, facts.shape, self.policy.size)

    def _runs_once(self, partition: Mapping, anchor: int | None) -> bool:
        """Whether owners computing what they own leaves each position to one rank."""
        return all(
            alignment.is_aligned(partition, self.layout_under(partition, anchor, r.slot).mapping, r)
            for r in self.references
            if r.writes and self._is_owned(partition, r.slot)
        )

    def _is_owned(self, partition: Mapping, slot: int) -> bool:
        """Whether a buffer can be laid out so that each rank's positions write about its own part."""
        carriers = {alignment.carriers(partition, r) for r in self.by_slot[slot] if r.writes}
        return len(carriers) == 1 and None not in carriers

    def _suits(self, partition: Mapping, anchor: int | None) -> bool:
        private = [slot for slot in self.written if self.is_private(partition, slot)]
        scheduled = [slot for slot in self.written if self.is_scheduled(partition, slot)]
        if (private or scheduled) and (partition.replicated or not self._runs_once(partition, anchor)):
            return False  # Positions that ran on two ranks would be accumulated twice.
        for slot in self.written:
            facts = self.facts[slot]
            if slot in scheduled:
                continue
            if slot in private:
                if facts.layout is not None and facts.layout.mapping.replicated and self._is_large(slot):
                    return False
                continue
            if not self._is_owned(partition, slot):
                return False
            chosen = self.layout_under(partition, anchor, slot)
            crowded = chosen.mapping.fixed and not facts.pinned and self.home_of(slot) is None
            if crowded and not self._is_major(slot, self.extent(slot)):
                return False
        return True

    def _is_large(self, slot: int) -> bool:
        nbytes = boxes.volume(self.extent(slot)) * self.facts[slot].dtype.itemsize
        return nbytes * min(self.policy.size, DIRECT_SUMS) > ALLGATHER_BYTES

    def _settled(self, partition: Mapping, anchor: int | None) -> Mapping:
        """Let a partition that follows a read give way to the layout that the first written buffer takes."""
        if not self.written or anchor in self.written or any(r.op for r in self.references):
            return partition
        if not all(self._is_owned(partition, slot) for slot in self.written):
            return partition
        first = next(reference for reference in self.references if reference.writes)
        chosen = self.layout_under(partition, anchor, first.slot).mapping
        better = alignment.follow(chosen, first, self.region.dims, self.region.order)
        return better if better and better.split and self._suits(better, anchor) else partition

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

    def _arrange(self, partition: Mapping, anchor: int | None) -> None:
        self.partition = partition
        for slot, found in self.by_slot.items():
            if slot in self.streamed:
                self._bring(slot, self._under_panels(partition, slot))
                continue
            if slot in self.written and self.is_private(partition, slot):
                self._privatize(slot)
                continue
            if self.is_scheduled(partition, slot):
                self.scheduled.append(slot)
                self.layouts[slot] = owners = self._owners(slot)
                if slot in self.written:
                    self.after[slot] = self.facts[slot]._replace(
                        layout=owners, defined=True, replicated=False
                    )
                continue
            home = self.home_of(slot)
            if slot in self.written:
                self._place(slot, self.layout_under(partition, anchor, slot), home)
            elif home is None:
                continue
            else:
                self._bring(slot, self._beside(partition, slot))
                self.live.add(slot)
            mapping = self.layouts[slot].mapping
            for reference in found:
                if not reference.writes and slot not in self.live:
                    continue
                if not reference.writes and self.is_uniform(partition, reference):
                    self._gather(slot, reference.extent)
                    continue
                (self.writes if reference.writes else self.reads).append(reference)
                if not alignment.is_aligned(partition, mapping, reference):
                    layers = alignment.reach(partition, mapping, reference, self.space)
                    self.reach[slot] = max(self.reach.get(slot, 0), layers)

    def _bring(self, slot: int, wanted: Mapping | None) -> None:
        """Have a buffer that is only read lie about as `wanted`, if it may move."""
        facts = self.facts[slot]
        assert facts.home is not None
        self.layouts[slot] = facts.home
        if wanted and not facts.pinned and costs.outline(wanted) != costs.outline(facts.home.mapping):
            self.layouts[slot] = layout.from_mapping(wanted, facts.shape, self.policy.size)
            self.moves.append(Move(slot, self.layouts[slot], boxes.whole(facts.shape)))
            self.after[slot] = facts._replace(layout=self.layouts[slot])

    def _beside(self, partition: Mapping, slot: int) -> Mapping | None:
        """The mapping near the positions that read a buffer, if the decomposition moves it there."""
        if self.choice is None or not any(self.slots[k] == slot for k in self.choice.moved):
            return None
        largest = max(self.by_slot[slot], key=lambda reference: boxes.volume(reference.extent))
        if not self._is_split(partition, self.choice.split) or alignment.carriers(partition, largest) is None:
            return None
        return alignment.adopt(partition, largest, self.facts[slot], self.policy.size)

    def _under_panels(self, partition: Mapping, slot: int) -> Mapping | None:
        """A factor on the grid of the product, so that each of its panels has one owner."""
        shape, grids = self.facts[slot].shape, [axis.deal.grid for _, axis in partition.split]
        if len(shape) != 2 or len(grids) != 2:
            return None
        dims = [subscript.dim for subscript in self.by_slot[slot][0].subscripts]
        order = grids[::-1] if dims[1] == 0 or dims[0] == 1 else grids
        deals = (layout.block_deal(n, grid, self.policy.size) for n, grid in zip(shape, order, strict=True))
        return Mapping(tuple(map(AxisMap, deals))) if min(dims) >= 0 else None

    def is_uniform(self, partition: Mapping, reference: Reference) -> bool:
        """Whether all ranks read the same elements."""
        split = [d for d, _ in partition.split]
        return not any(subscript.dim in split for subscript in reference.subscripts) and not any(
            alignment.is_narrow(partition, grid, self.space) for grid in partition.grid
        )

    def _place(self, slot: int, chosen: Layout, home: Layout | None) -> None:
        facts = self.facts[slot]
        self.layouts[slot] = final = chosen
        if home is not None:
            self.live.add(slot)
        within = boxes.whole(facts.shape)
        if facts.layout is not None and facts.layout.mapping != chosen.mapping:
            written = self.extent(slot, writes_only=True)
            if facts.pinned or (home is not None and not self._is_major(slot, written)):
                final, within = facts.layout, self.extent(slot)
                self.returns.append(Move(slot, final, written))
            if home is not None and self._fills(slot, within):
                self.live.remove(slot)
            elif home is not None:
                self.moves += [Move(slot, chosen, part) for part in self.surviving(slot, within)]
        self.after[slot] = facts._replace(layout=final, defined=True, replicated=False)

    def _privatize(self, slot: int) -> None:
        facts, op = self.facts[slot], self.by_slot[slot][0].op
        assert op is not None
        owners = None
        if self._is_large(slot) and facts.shape:
            owners = self._owners(slot)
            self.after[slot] = facts._replace(layout=owners, defined=True, replicated=False)
        elif facts.home is not None and not self._is_major(slot, self.extent(slot)):
            self.after[slot] = facts
        else:
            self._gather(slot, boxes.whole(facts.shape))
            self.after[slot] = _replicated(facts)
        self.private.append(Private(slot, op, self.extent(slot), owners))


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
    return Step(policy, region, tuple(map(int, sizes)), slots, known, cuts, choice)


def _replicated(facts: Facts) -> Facts:
    return facts if facts.replicated else facts._replace(defined=True, replicated=True)
