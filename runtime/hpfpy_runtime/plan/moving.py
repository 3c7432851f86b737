"""One rank program for all the launches of a region, whatever their sizes.

Such a program has no boxes. The region's `measure` gives them as it runs, and tables say who owns what. Each
position runs where one access, the *anchor*, falls; failing that, every rank runs them all. What else they
read is fetched from the owners each time.
"""

from __future__ import annotations

import ctypes
import itertools
import math
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hpfpy_runtime.data import boxes, layout, memory
from hpfpy_runtime.data.boxes import Block, Box, Coordinates
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.mapping import FAR, AxisMap, Mapping
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe.footprint import Read
from hpfpy_runtime.describe.kernel import address_of
from hpfpy_runtime.place.step import Step
from hpfpy_runtime.plan import threads
from hpfpy_runtime.plan.builder import Builder
from hpfpy_runtime.program.operations import Program, Reduce, Touch

MAX_FETCHED_BYTES = 1 << 20
"""A launch that might have to fetch more than this from afar repays a plan of its own."""

MAX_ARRAY_BYTES = 256 << 20
"""What is fetched stays where it belongs in the array, so in the end a rank may hold this much of one."""

MAX_PARTS_PER_RANK = 64

_MEASURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_void_p)


class Offset(NamedTuple):
    """An `hp_subscript` (see driver.h), at the sizes of one launch."""

    dim: int
    form: int
    first: int
    last: int

    @property
    def is_point(self) -> bool:
        return self.form >= 0 and self.first == self.last


class Use(NamedTuple):
    """An access to the buffer in `slot`, whose `offsets` are those of the measure from `first` on."""

    slot: int
    first: int
    offsets: tuple[Offset, ...]
    writes: bool


class MovingPlan(NamedTuple):
    """The program has an operand for each of the region's buffers. `after` has the facts of those written."""

    program: Program
    after: dict[int, Facts]


def alone(step: Step) -> Program:
    """For a single rank, and buffers of any shapes."""
    builder = _builder(step, 0)
    builder.add(threads.spread(step))
    return builder.program()


def shared(step: Step, rank: int) -> MovingPlan | None:
    """For buffers as the step finds them. None if each launch had better be planned."""
    uses = list(_uses(step))
    homes = {slot: facts.home for slot, facts in step.facts.items() if facts.home is not None}
    layouts = dict(homes)
    for use in uses:
        if use.writes and use.slot not in layouts and (chosen := _layout_for(step, use, uses, layouts)):
            layouts[use.slot] = chosen
    if any(where.mapping.replicated or _parts(where) is None for where in layouts.values()):
        return None
    anchor = _anchor(step, uses, layouts)
    home = _placing(anchor, layouts[anchor.slot]) if anchor else None
    reads = [u for u in uses if not u.writes and u.slot in homes and _placing(u, homes[u.slot]) != home]
    if not all(_is_cheap(step, use, layouts, anchor) for use in reads):
        return None
    builder = _builder(step, rank)
    for operand, slot in enumerate(step.slots):
        facts, where = step.facts[slot], layouts.get(slot)
        is_local = where is not None and all(_placing(u, where) == home for u in uses if u.slot == slot)
        if where is not None and not is_local and facts.nbytes > MAX_ARRAY_BYTES:
            return None
        room = where.owned(rank) if where is not None and is_local else boxes.whole(facts.shape)
        builder.reserve(operand, [boxes.hull([room])] if boxes.volume(room) else [], padded=facts.scratch)
    split = _dims(anchor, layouts[anchor.slot]) if anchor else set()

    def touch(use: Use, is_anchor: bool = False) -> Touch:
        is_uniform = not anchor or (-1 not in split and all(o.dim not in split for o in use.offsets))
        return Touch(step.slots.index(use.slot), use.first, _table(layouts[use.slot], is_anchor), is_uniform)

    spread = threads.spread(step)._replace(
        subscripts=sum(len(use.offsets) for use in uses),
        anchor=anchor and touch(anchor, is_anchor=True),
        reads=tuple(map(touch, reads)),
    )
    builder.add(spread, *([Reduce()] if anchor and step.region.reports else []))
    written = {use.slot for use in uses if use.writes}
    after = {k: _after(step.facts[s], layouts.get(s)) for k, s in enumerate(step.slots) if s in written}
    return MovingPlan(builder.program(), after)


def _after(facts: Facts, where: Layout | None) -> Facts:
    return facts._replace(layout=where or facts.layout, defined=True, replicated=where is None, copies=())


def _builder(step: Step, rank: int) -> Builder:
    return Builder(rank, step.policy.size, [step.facts[slot] for slot in step.slots], [step.region])


def _uses(step: Step) -> Iterator[Use]:
    counts = [len(access.subscripts) for access in step.accesses]
    box, sizes = np.zeros(2 * step.region.dims + 1, np.int64), np.array(step.sizes, np.int64)
    reach = np.zeros((sum(counts), len(Offset._fields)), np.int64)
    _MEASURE(address_of(step.region.measure))(box.ctypes.data, sizes.ctypes.data, reach.ctypes.data)
    offsets = list(itertools.starmap(Offset, reach.tolist()))
    for access, first, count in zip(step.accesses, itertools.accumulate([0, *counts]), counts, strict=False):
        own = tuple(offsets[first : first + count])
        if access.op:
            yield Use(step.slots[access.buffer], first, own, writes=False)
        yield Use(step.slots[access.buffer], first, own, writes=not isinstance(access, Read))


def _dims(use: Use, where: Layout) -> set[int]:
    """The dims that the split axes follow, and -1 if all positions lie at one place of a grid axis."""
    return {use.offsets[k].dim for k, _ in where.mapping.split} | ({-1} if where.mapping.fixed else set())


def _placing(use: Use, where: Layout) -> object:
    """Equal for accesses that, at any sizes, fall on the same rank from each position."""
    split = [(axis, use.offsets[k], where.shape[k]) for k, axis in where.mapping.split]
    if not all(offset.is_point for _, offset, _ in split):
        return object()
    return frozenset(split), where.mapping.fixed


def _may_split(step: Step, dim: int) -> bool:
    region = step.region
    return dim in region.order and not (region.shared and region.shared[dim])


def _layout_for(step: Step, write: Use, uses: Sequence[Use], layouts: dict[int, Layout]) -> Layout | None:
    """Owners for a buffer that has none: beside the largest array that has, or else blocks if it is large."""
    facts, policy = step.facts[write.slot], step.policy
    if facts.serial or facts.pinned:
        return None if facts.serial else facts.layout
    carriers = {o.dim: k for k, o in enumerate(write.offsets) if o.is_point and _may_split(step, o.dim)}
    models = [u for u in uses if u.slot in layouts and _dims(u, layouts[u.slot]) <= carriers.keys()]
    for model in sorted(models, key=lambda use: -step.facts[use.slot].volume):
        axes: list[AxisMap | None] = [None] * len(facts.shape)
        for k, axis in layouts[model.slot].mapping.split:
            theirs, own = model.offsets[k], write.offsets[carriers[model.offsets[k].dim]]
            axes[carriers[own.dim]] = axis.through(
                1, theirs.first - own.first if theirs.form == own.form else 0
            )
        if (mapping := Mapping(tuple(axes))).grid == layouts[model.slot].mapping.grid and mapping.grid:
            return layout.from_mapping(mapping, facts.shape, policy.size)
    if not carriers or (facts.nbytes <= memory.SMALL and not policy.force_parallel):
        return None
    axis_number = carriers[min(carriers, key=step.region.order.index)]
    formats = [layout.Format("BLOCK" if k == axis_number else "*") for k in range(len(facts.shape))]
    return layout.distribute(formats, facts.shape, policy.size)


def _anchor(step: Step, uses: Sequence[Use], layouts: dict[int, Layout]) -> Use | None:
    """A write, if all writes fall together; if there are none, the read of the largest array."""
    region, writes = step.region, [use for use in uses if use.writes]
    if region.results and (not region.dims or any(op == "same" for op, _ in region.results)):
        return None
    if any(use.slot not in layouts for use in writes):
        return None
    if len({_placing(use, layouts[use.slot]) for use in writes}) > 1:
        return None
    for use in sorted(writes or uses, key=lambda use: -_reach(step, use)):
        if (where := layouts.get(use.slot)) is not None:
            split = [use.offsets[k] for k, _ in where.mapping.split]
            if all(o.is_point and (o.dim < 0 or _may_split(step, o.dim)) for o in split):
                return use
    return None


def _reach(step: Step, use: Use) -> int:
    """The most bytes that an access may touch."""
    facts = step.facts[use.slot]
    lengths = (
        o.last - o.first + 1 if o.dim < 0 and o.form >= 0 else n
        for o, n in zip(use.offsets, facts.shape, strict=True)
    )
    return math.prod(lengths) * facts.dtype.itemsize


def _is_cheap(step: Step, read: Use, layouts: dict[int, Layout], anchor: Use | None) -> bool:
    """Whether a read is of few elements, or always lies within a halo."""

    def course(use: Use) -> set[object]:
        split = layouts[use.slot].mapping.split
        return {(axis.deal, axis.scale, axis.divisor, *use.offsets[k][:2]) for k, axis in split}

    is_near = anchor is not None and course(read) == course(anchor)
    return is_near or _reach(step, read) <= MAX_FETCHED_BYTES


@lru_cache(maxsize=32)
def _parts(where: Layout) -> list[tuple[int, Block]] | None:
    """The blocks of each rank in turn, unless there are too many, or none."""
    parts: list[tuple[int, Block]] = []
    for rank in range(where.size):
        own: Box = where.owned(rank)
        if boxes.volume(own):
            stretches = [list(map(range, *(ends.tolist() for ends in boxes.runs(axis)))) for axis in own]
            if math.prod(map(len, stretches)) > MAX_PARTS_PER_RANK:
                return None
            parts += [(rank, block) for block in itertools.product(*stretches)]
    return parts or None


def _table(where: Layout, is_open: bool) -> Coordinates:
    """If it `is_open`, the outer parts have no end, so that every position falls in one."""
    rows = []
    for rank, block in _parts(where) or ():
        rows.append(row := [rank])
        for axis, extent in zip(block, where.shape, strict=True):
            row.append(-FAR if is_open and axis.start == 0 else axis.start)
            row.append(FAR if is_open and axis.stop == extent else axis.stop)
    return np.array(rows, np.int64).reshape(len(rows), 1 + 2 * len(where.shape))
