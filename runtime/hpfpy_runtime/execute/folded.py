"""Launches on finely cyclic arrays, run on their folded forms (see `data/folding.py`).

As the arrays lie, each stretch would take a kernel call. But a kernel that uses a position only as a
subscript cannot tell if the indices are permuted, provided that they are so in all of its arrays.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from hpfpy_runtime.data import boxes, folding, layout
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.folding import Folding
from hpfpy_runtime.data.state import Facts, intern
from hpfpy_runtime.describe import references
from hpfpy_runtime.describe.kernel import RegionKernel
from hpfpy_runtime.describe.references import Reference, Subscript
from hpfpy_runtime.execute.queue import Queue

MAX_SWITCHES = 4
"""Folding and unfolding each copy the array, so one that is used both ways in turn soon stays unfolded."""

Plan = dict[int, tuple[Folding, bool]]
"""By the number of the operand, how it is folded and whether it is written."""


def launch(
    queue: Queue, region: RegionKernel, buffers: Sequence[Buffer], values: bytes
) -> tuple[Any, ...] | None:
    """`queue.launch`, for buffers among which one is finely cyclic. Collective."""
    sizes = tuple(memoryview(values[: 8 * len(region.sizes)]).cast("q"))
    slots = tuple([buffers.index(buffer) for buffer in buffers])
    facts = tuple([queue.facts(buffer)._replace(copies=()) for buffer in buffers])
    plan = _plan(region, sizes, slots, facts)
    if plan is None or any(buffers[slot].switches > MAX_SWITCHES for slot in plan):
        for buffer in buffers:
            buffer.switches |= buffer.state.is_fine
        return queue.launch(region, buffers, values)
    queue.flush()
    queue.executor.unrepeatable()
    if queue.recycler is not None:
        queue.recycler.finish()
    twins = {slot: _twin(buffers[slot], how, written) for slot, (how, written) in plan.items()}
    try:
        return queue.launch(region, [twins.get(slot, buffers[slot]) for slot in slots], values)
    finally:
        queue.flush()
        for slot, (how, written) in plan.items():
            twins[slot].place(how.blocks)
            if written:
                _keep(buffers[slot], how, twins[slot])


def _twin(buffer: Buffer, how: Folding, written: bool) -> Buffer:
    facts = buffer.state.facts
    buffer.switches += buffer.switches & 1
    twin = buffer.twin(how)
    twin.assume(intern(Facts(facts.shape, facts.dtype, how.blocks, defined=facts.defined, pinned=True)))
    twin.renew()
    if facts.home is not None and not buffer.wrapped:
        buffer.keep_folded(how, twin)
        buffer.touch()  # Its copies of other ranks' elements are gone.
    return twin


def _keep(buffer: Buffer, how: Folding, twin: Buffer) -> None:
    facts = buffer.state.facts
    is_same = facts.layout is not None and facts.layout.mapping == how.cyclic.mapping
    where = facts.layout if is_same else how.cyclic
    buffer.keep_folded(how, twin)
    buffer.assume(intern(facts._replace(layout=where, defined=True, replicated=False, copies=())))
    buffer.renew()


@lru_cache(maxsize=256)
def _plan(
    region: RegionKernel, sizes: tuple[int, ...], slots: tuple[int, ...], facts: tuple[Facts, ...]
) -> Plan | None:
    """None unless all operands can be folded alike with no message, and most of each is used."""
    anchors = (k for k in slots if intern(facts[k]).is_fine and (facts[k].home or facts[k].pinned))
    if (anchor := next(anchors, None)) is None or not region.permutable or region.inspector:
        return None
    footprint, model = region.footprint_at(sizes), facts[anchor].layout
    space = tuple(footprint.space)
    found = (
        references.normalize(footprint.accesses, space, slots, dict(enumerate(facts)))
        if boxes.volume(space)
        else []
    )
    leading = next((reference for reference in found if reference.slot == anchor), None)
    if model is None or leading is None or 2 * boxes.volume(leading.extent) <= facts[anchor].volume:
        return None
    dims = _dims(leading, space)
    folded = {dims[k] for k, axis in model.mapping.split if axis.deal.cyclic}
    is_diagonal = any(dim >= 0 and dims.count(dim) > 1 for dim in dims)
    if is_diagonal or not folded <= set(region.permutable):
        return None

    plan: Plan = {}
    for slot in dict.fromkeys(r.slot for r in found if any(s.dim in folded for s in r.subscripts)):
        own, known = [reference for reference in found if reference.slot == slot], facts[slot]
        ways = {_dims(reference, space) for reference in own}
        way = ways.pop()
        used = [s.dim for s in own[0].subscripts if s.dim in folded]
        if ways or sorted(used) != sorted(folded.intersection(way)) or any(r.access >= 0 for r in own):
            return None
        subscripts = [(way.index(dim), 1, 0) if dim >= 0 and dim in way else None for dim in dims]
        wanted, written = layout.align(model, known.shape, subscripts), any(r.writes for r in own)
        stays = known.layout if known.home or (known.pinned and written) else None
        if (stays and stays.mapping != wanted.mapping) or (
            written and (known.serial or wanted.mapping.replicated)
        ):
            return None
        how = folding.of(wanted)
        if how is None:
            return None
        plan[slot] = how, written
    return plan


def _dims(reference: Reference, space: boxes.Block) -> tuple[int, ...]:
    """For each axis, the dim whose positions are just the coordinates of the axis, or else -1."""
    return tuple(
        s.dim if s.dim >= 0 and s == Subscript(s.dim, 1, 0, 1, 0) and space[s.dim] == range(extent) else -1
        for s, extent in zip(reference.subscripts, reference.shape, strict=True)
    )
