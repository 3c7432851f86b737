"""Laying out the arrays of a loop together, before it begins, so that its steps exchange only halos."""

from __future__ import annotations

from functools import lru_cache

from hpfpy_runtime.data import layout
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.mapping import AxisMap, Mapping
from hpfpy_runtime.data.state import Facts

Tie = tuple[int, int, int]
"""(axis, scale, offset): index x along that axis of an array lies at `scale * x + offset` on a template."""

Direction = tuple[Tie, ...]
"""A way to split all of some arrays that keeps every reference local, with a tie for each."""

MIN_LAYERS = 32
MIN_GRID = 8
"""From `MIN_GRID` ranks on, slabs of up to `MIN_LAYERS` give way to a grid with one more axis."""

SLIVER = 16
"""Slabs thinner than this send so much of themselves in each step that even moving them to a grid pays."""


@lru_cache(maxsize=256)
def changes(
    facts: tuple[Facts, ...], directions: tuple[Direction, ...], size: int
) -> list[tuple[int, Layout]]:
    """The new layouts: those that go with the array which leaves the fewest bytes to move."""
    if any(one.serial or not one.volume for one in facts):
        return []
    leaders = [(k, one.layout) for k, one in enumerate(facts) if one.layout and (one.home or one.pinned)]
    leaders = [(k, placed) for k, placed in leaders if facts[k].pinned] or leaders
    thin = all(not facts[k].pinned and _is_sliver(placed, size) for k, placed in leaders)
    if thin and (grid := _grid(facts[0].shape, directions, size)):
        leaders = [(0, grid)]
    options = []
    for leader, placed in leaders:
        if (mappings := _followers(facts, directions, leader, placed.mapping)) is not None:
            options.append(
                [
                    (k, layout.from_mapping(mapping, one.shape, size))
                    for k, (one, mapping) in enumerate(zip(facts, mappings, strict=True))
                    if not one.pinned and not _agrees(one, mapping, directions[0][k][0])
                ]
            )
    return min(options, key=lambda new: sum(facts[k].nbytes for k, _ in new if facts[k].home), default=[])


def _is_sliver(placed: Layout, size: int) -> bool:
    split = placed.mapping.split
    return len(split) == 1 and not split[0][1].deal.cyclic and placed.shape[split[0][0]] < SLIVER * size


def _grid(shape: tuple[int, ...], directions: tuple[Direction, ...], size: int) -> Layout | None:
    """A layout of several axes for the first array, if slabs would be too thin."""
    axes = [direction[0][0] for direction in directions]
    axes = [axis for axis in axes if shape[axis] >= MIN_LAYERS]
    count = 1
    while count < len(axes) and size >= MIN_GRID and shape[axes[0]] <= MIN_LAYERS * size ** (1 / count):
        count += 1
    formats = [layout.Format("BLOCK" if axis in axes[:count] else "*") for axis in range(len(shape))]
    return layout.distribute(formats, shape, size) if count > 1 else None


def _followers(
    facts: tuple[Facts, ...], directions: tuple[Direction, ...], leader: int, mapping: Mapping
) -> list[Mapping] | None:
    """The mapping of each array that goes with the leader's, unless that splits an axis in no direction."""
    axes: list[list[AxisMap | None]] = [[None] * len(one.shape) for one in facts]
    by_axis = {direction[leader][0]: direction for direction in directions}
    if mapping.fixed or not mapping.split or any(k not in by_axis for k, _ in mapping.split):
        return None
    for k, dealt in mapping.split:
        template = dealt.onto(*map(int, by_axis[k][leader][1:]))
        for follower, (axis, scale, offset) in zip(axes, by_axis[k], strict=True):
            follower[axis] = template.through(scale, int(offset))
    return [Mapping(tuple(follower), (), mapping.replicated) for follower in axes]


def _agrees(facts: Facts, wanted: Mapping, usual: int) -> bool:
    """Whether an array is within a halo of `wanted`, or has no owners yet and would get such by itself."""
    if facts.home is None:
        return [k for k, _ in wanted.split] == [usual]
    present = facts.home.mapping
    return present == wanted or _outline(present) == _outline(wanted)


def _outline(mapping: Mapping) -> list[object]:
    """What two mappings share if their blocks lie in the same order on the same grid."""
    return [(k, axis if axis.deal.cyclic else (axis.deal.grid, axis.scale > 0)) for k, axis in mapping.split]
