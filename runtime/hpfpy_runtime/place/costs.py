"""What it costs to split a nest over a grid of ranks, and to take an array from one layout to another."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Block
from hpfpy_runtime.data.mapping import GridAxis
from hpfpy_runtime.data.mapping import Mapping as Dealing
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe.references import Reference, Subscript
from hpfpy_runtime.machine.cost import Machine
from hpfpy_runtime.place.alignment import THIN
from hpfpy_runtime.place.policy import crowds

INNER_AXIS, MIDDLE_AXIS = 0.02, 0.005
"""What splitting an array's last axis, or one between, adds to a pass over it, however long the rows stay."""

ROW_START = 8
"""Starting a row costs about as much as this many elements of it."""

DEPTH = 8
"""Halos are typically so many sweeps deep, and ranks do their neighbours' work in them."""

COPIES = 4
"""A byte that is sent is also read and written to pack it, and again to unpack it."""


class Along(NamedTuple):
    """An index is dealt along an axis of the grid: in blocks or `cyclic`, ascending or `backwards`."""

    grid: GridAxis
    cyclic: bool = False
    backwards: bool = False

    def turned(self, backwards: bool) -> Along:
        return self._replace(backwards=not self.backwards) if backwards else self


Split = tuple[Along | None, ...]
"""How each dim of a nest, or each axis of an array, is dealt."""


def outline(mapping: Dealing) -> Split:
    """What two mappings share if their blocks lie in the same order on the same grid."""
    return tuple(axis and Along(axis.deal.grid, axis.deal.cyclic, axis.scale < 0) for axis in mapping.axes)


class Use(NamedTuple):
    """The references to one array that walk it alike: each axis with one of `dims`, or -1, or `backwards`.

    They reach `extents` and `nbytes`, of which the earlier values of `needed` bytes matter, and `halos`
    layers beyond a block. The elements of an `irregular` use are found and moved as the program runs.
    """

    slot: int
    dims: tuple[int, ...]
    backwards: tuple[bool, ...]
    extents: tuple[int, ...]
    halos: tuple[float, ...]
    nbytes: int
    needed: int
    writes: bool = False
    accumulates: bool = False
    irregular: bool = False

    def under(self, split: Split) -> Split:
        """The layout in which each rank has what it uses."""
        return tuple(
            along.turned(backwards) if dim >= 0 and (along := split[dim]) else None
            for dim, backwards in zip(self.dims, self.backwards, strict=True)
        )

    def carries(self, split: Split) -> bool:
        """Whether ranks use different elements, halos apart."""
        return all(dim in self.dims for dim, along in enumerate(split) if along)


class Nest(NamedTuple):
    """Positions in a box of `extents`, which take one rank `seconds`.

    `repeated` is for each dim the share of the work that every part would do again. The last dim of a
    `pipelined` nest is its sequential loop. A `symmetric` one is the product of a matrix and its transpose.
    """

    extents: tuple[int, ...]
    seconds: float
    uses: tuple[Use, ...]
    repeated: tuple[float, ...] = ()
    pipelined: bool = False
    symmetric: bool = False


def whole(slot: int, facts: Facts) -> Use:
    count, nbytes = len(facts.shape), facts.nbytes
    return Use(slot, tuple(range(count)), (False,) * count, facts.shape, (0,) * count, nbytes, nbytes)


def uses_of(references: Iterable[Reference], facts: Mapping[int, Facts], across: int = -1) -> tuple[Use, ...]:
    """The first long axis that no dim walks counts as walked by the dim `across`."""
    groups: dict[tuple[int, tuple[int, ...], tuple[bool, ...]], list[Reference]] = {}
    for reference in references:
        dims = [subscript.dim if subscript.sliding else -1 for subscript in reference.subscripts]
        long = [k for k, dim in enumerate(dims) if dim < 0 and len(reference.extent[k]) > THIN]
        if long:
            dims[long[0]] = across
        backwards = tuple(subscript.sliding and subscript.scale < 0 for subscript in reference.subscripts)
        groups.setdefault((reference.slot, tuple(dims), backwards), []).append(reference)
    uses = []
    for (slot, walked, backwards), found in groups.items():
        extents: list[Block] = [reference.extent for reference in found]
        volume = min(sum(map(boxes.volume, extents)), boxes.volume(boxes.hull(extents)))
        nbytes = volume * facts[slot].dtype.itemsize
        overwrites = all(reference.certain for reference in found)
        uses.append(
            Use(
                slot,
                walked,
                backwards,
                tuple(max(map(len, axes)) for axes in zip(*extents, strict=True)),
                tuple(map(_halo, zip(*(reference.subscripts for reference in found), strict=True))),
                nbytes,
                min(nbytes, facts[slot].nbytes - nbytes) if overwrites else nbytes,
                any(reference.writes for reference in found),
                any(reference.op for reference in found),
                any(reference.access >= 0 for reference in found),
            )
        )
    return tuple(uses)


def _halo(subscripts: Sequence[Subscript]) -> float:
    first = subscripts[0]
    if not first.sliding:
        return 0
    ends = [end for subscript in subscripts for end in (subscript.offset, subscript.last_offset)]
    if first.modulus:
        ends = [(end + first.modulus // 2) % first.modulus for end in ends]
    return max(max(ends) - min(ends) + 1 - abs(first.scale), 0) / first.divisor


def share(extents: Sequence[int], split: Split) -> float:
    """The busiest rank's part of a box."""
    return math.prod(
        [-(-n // along.grid.length) / n for n, along in zip(extents, split, strict=True) if along]
    )


def _sending(machine: Machine, messages: float, nbytes: float) -> float:
    return machine.exchange_time(messages, nbytes) + machine.compute_time(0, COPIES * nbytes)


def running(machine: Machine, nest: Nest, split: Split) -> float:
    """Seconds for one run, with its halos and the combining of private sums."""
    dims = [dim for dim, along in enumerate(split) if along]
    again = max([nest.repeated[dim] for dim in dims if dim < len(nest.repeated)], default=0)
    seconds = nest.seconds * (again + (1 - again) * share(nest.extents, split))
    seconds *= 1 + sum(_redundancy(nest, dim, along) for dim, along in enumerate(split) if along)
    if len(dims) == 1 and not machine.uniform:  # Slabs can be cut to each rank's speed.
        speeds = machine.weights()
        seconds *= min(speeds) * len(speeds) / sum(speeds)
    if nest.symmetric and dims == [len(split) - 1]:
        seconds /= 2
    if nest.pipelined and (across := split[-1]):  # It must fill and drain, with tiles of the best length.
        filling = across.grid.length * machine.exchange_time(1, 0)
        seconds += filling + 2 * math.sqrt(filling * seconds)
    for use in nest.uses:
        if not use.irregular:
            seconds += _overhead(machine, nest, use, split)
    if any(halo and dim in dims for use in nest.uses for halo, dim in zip(use.halos, use.dims, strict=True)):
        seconds += machine.exchange_time(1, 0)
    return seconds


def _redundancy(nest: Nest, dim: int, along: Along) -> float:
    """The share of work that deep halos add along a dim. Thin blocks have shallow ones."""
    halo = max((use.halos[use.dims.index(dim)] for use in nest.uses if dim in use.dims), default=0)
    block = nest.extents[dim] / along.grid.length
    return min(DEPTH * halo / 2 / block, 0.1) * min(along.grid.length - 1, 2) / 2


def _overhead(machine: Machine, nest: Nest, use: Use, split: Split) -> float:
    layout = use.under(split)
    nbytes, seconds = use.nbytes * share(use.extents, layout), 0.0
    if use.writes and not use.carries(split):
        # Ranks that would store to the same elements must all run everything.
        seconds += (
            _sending(machine, machine.size.bit_length(), 2 * nbytes) if use.accumulates else nest.seconds
        )
        if crowds(nbytes, sum(each.nbytes for each in nest.uses), machine.size):
            seconds += nest.seconds + machine.exchange_time(machine.size, nbytes)
    # Writes count double, so that what is written decides between otherwise equal dims.
    passing = (1 + use.writes) * machine.compute_time(0, nbytes)
    for axis, (along, extent, halo) in enumerate(zip(layout, use.extents, use.halos, strict=True)):
        if along is None:
            continue
        block, neighbours = (
            1 if along.cyclic else -(-extent // along.grid.length),
            min(along.grid.length - 1, 2),
        )
        if axis:
            seconds += passing * (INNER_AXIS + ROW_START / block if axis == len(layout) - 1 else MIDDLE_AXIS)
        if halo:
            # The halos of a nest share one exchange, whose start is counted once.
            sent = nbytes * min(halo / block * neighbours / 2, neighbours)
            seconds += _sending(machine, neighbours, sent) - machine.exchange_time(1, 0)
    return seconds


def moving(
    machine: Machine, held: Split | None, wanted: Split, extents: Sequence[int], nbytes: float
) -> float:
    """Seconds to bring ranks what they want of a box that is `held` so, or else by all."""
    if held is None or not nbytes:
        return 0
    differing = [(have, want) for have, want in zip(held, wanted, strict=True) if have and have != want]
    if not differing:
        return 0
    lengths = [(have.grid.length, want.grid.length if want else 1) for have, want in differing]
    kept = 0 if any(have.backwards != want.backwards for have, want in differing if want) else 1
    lacking = 1 - kept / math.prod(have for have, _ in lengths)
    most = nbytes * max(share(extents, wanted), share(extents, held))
    if not any(wanted):
        return machine.collective_time("allgather", nbytes) + machine.compute_time(0, COPIES * nbytes)
    return _sending(machine, math.prod(max(have / want, 1) for have, want in lengths), most * lacking)
