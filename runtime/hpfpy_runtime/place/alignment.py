"""How a partition of positions and the layout of an array relate through a reference."""

from __future__ import annotations

import math

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Block
from hpfpy_runtime.data.layout import block_deal
from hpfpy_runtime.data.mapping import AxisMap, GridAxis, Mapping
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe.references import Reference, Subscript

THIN = 8
"""Up to this many layers are a boundary rather than a part of the domain."""

CONFLICT = math.inf
"""The reach of a reference whose array is split another way than its positions."""

DISTANT = 1e18
"""The reach between cyclic layouts that are out of step."""


def follow(layout: Mapping, reference: Reference, dims: int, order: tuple[int, ...]) -> Mapping | None:
    """The partition that runs each position where its element lives, if one splits only dims in `order`."""
    axes: list[AxisMap | None] = [None] * dims
    fixed = list(layout.fixed)
    for k, axis in layout.split:
        subscript = reference.subscripts[k]
        if subscript.affine and subscript.dim in order and axes[subscript.dim] is None:
            axes[subscript.dim] = axis.through(subscript.scale, subscript.centre)
        elif len(reference.extent[k]) <= THIN and len(places := axis.places(reference.extent[k])) == 1:
            fixed.append((axis.deal.grid, places[0]))
        else:
            return None
    return Mapping(tuple(axes), tuple(sorted(fixed)), layout.replicated)


def is_aligned(partition: Mapping, layout: Mapping, reference: Reference) -> bool:
    """Whether each position runs on just those ranks that own all the elements it names."""
    dims = len(partition.axes)
    return follow(layout, reference, dims, tuple(d for d, _ in partition.split)) == partition and all(
        reference.subscripts[k].width == 1 or reference.subscripts[k].dim < 0 for k, _ in layout.split
    )


def opposes(partition: Mapping, layout: Mapping, reference: Reference) -> bool:
    """Whether the elements run against the positions that name them, along some axis of the grid."""
    return any(
        subscript.sliding
        and (along := partition.axes[subscript.dim]) is not None
        and along.scale * axis.scale * subscript.scale < 0
        and len(reference.extent[k]) > THIN
        for k, axis in layout.split
        for subscript in [reference.subscripts[k]]
    )


def carriers(partition: Mapping, reference: Reference) -> tuple[int, ...] | None:
    """For each dim that `partition` splits, an axis whose subscript moves with it."""
    moving = [subscript.dim if subscript.sliding else -1 for subscript in reference.subscripts]
    if all(d in moving for d, _ in partition.split):
        return tuple(moving.index(d) for d, _ in partition.split)
    return None


def adopt(partition: Mapping, reference: Reference, facts: Facts, size: int) -> Mapping:
    """A layout that keeps the elements near the positions that name them. `reference` must have carriers."""
    axes: list[AxisMap | None] = [None] * len(facts.shape)
    for k, (_, along) in zip(carriers(partition, reference) or (), partition.split, strict=True):
        subscript, extent = reference.subscripts[k], facts.shape[k]
        axis = along.onto(subscript.scale, subscript.centre)
        if axis.scale == axis.divisor and extent == axis.deal.extent:
            # Otherwise a loop that shifts one array into the next would drift off the template.
            axis = AxisMap(axis.deal)
        elif not subscript.affine or not _balanced(axis, extent, facts.scratch):
            cyclic = axis.deal._replace(extent=extent) if axis.deal.cyclic else None
            axis = AxisMap(cyclic or block_deal(extent, axis.deal.grid, size))
        axes[k] = axis
    return Mapping(tuple(axes), partition.fixed, partition.replicated)


def _balanced(axis: AxisMap, extent: int, scratch: bool) -> bool:
    """Whether an axis stays on its template and, unless it is short-lived, spreads over much of it."""
    deal = axis.deal
    low, high = sorted((axis.position(0), axis.position(extent - 1)))
    slack = deal.block // 4 + 2
    inside = -slack <= low and high < deal.extent + slack
    return deal.cyclic or (inside and (scratch or 2 * (high - low + 1) >= deal.extent))


def is_narrow(partition: Mapping, grid: GridAxis, space: Block) -> bool:
    """Whether the positions lie at about one place of a grid axis, as those of a boundary do."""
    return any(axis == grid for axis, _ in partition.fixed) or any(
        axis.deal.grid == grid and len(space[d]) <= min(THIN, axis.deal.extent // 4)
        for d, axis in partition.split
    )


def reach(partition: Mapping, layout: Mapping, reference: Reference, space: Block) -> float:
    """About how many layers beyond their own elements the ranks touch. It guides choices, not transfers."""
    if any(not is_narrow(partition, grid, space) for grid, _ in layout.fixed):
        return CONFLICT
    if reference.writes and any(axis.deal.grid in layout.replicated for _, axis in partition.split):
        return CONFLICT
    along = {axis.deal.grid: (d, axis) for d, axis in partition.split}
    layers = 0.0
    for k, axis in layout.split:
        grid, subscript = axis.deal.grid, reference.subscripts[k]
        if len(reference.extent[k]) <= 2 * THIN and is_narrow(partition, grid, space):
            continue
        if (
            grid not in along
            or along[grid][0] != subscript.dim
            or along[grid][1].deal.cyclic != axis.deal.cyclic
        ):
            return CONFLICT
        d, dealt = along[grid]
        if not axis.deal.cyclic:
            layers = max(layers, _overhang(dealt, axis, subscript, space[d], reference.shape[k]))
        elif not (subscript.affine and subscript.width == 1 and axis.through(*subscript[1:3]) == dealt):
            layers = DISTANT
    return layers


def _overhang(dealt: AxisMap, axis: AxisMap, subscript: Subscript, space: range, extent: int) -> int:
    layers = 0
    places = axis.deal.grid.length
    for place in {0, places // 2, places - 1}:
        if len(share := boxes.bounds(dealt.held(place, space))):
            named, owned = subscript.values(share), boxes.bounds(axis.held(place, range(extent)))
            turn = 0
            if subscript.modulus:
                distance = named.start + subscript.shift - owned.start
                turn = round(distance / subscript.modulus) * subscript.modulus - subscript.shift
            if not owned:
                layers = max(layers, len(named))
            else:
                layers = max(layers, owned.start - named.start + turn, named.stop - turn - owned.stop)
    return layers
