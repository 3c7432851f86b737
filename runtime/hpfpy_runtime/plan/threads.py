"""Sharing one step among the threads of a rank.

Its positions are cut along one dim into tasks. The cuts depend only on the sizes and the number of threads,
and sums are combined in the order of the tasks, so results repeat.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from hpfpy_runtime.data import boxes
from hpfpy_runtime.data.boxes import Axis, Block
from hpfpy_runtime.describe.footprint import Scatter
from hpfpy_runtime.describe.references import Cover, Reference
from hpfpy_runtime.place.policy import THREAD_WORK, Policy
from hpfpy_runtime.place.step import Step
from hpfpy_runtime.plan import table
from hpfpy_runtime.plan.builder import Builder
from hpfpy_runtime.plan.table import Call
from hpfpy_runtime.program.operations import Callee, Fill, Fold, Run, Spread
from hpfpy_runtime.program.reductions import neutral

MAX_TASKS_PER_THREAD = 8
"""More tasks than threads even out rows of unequal length, and cores of unequal speed."""

TASK_OPERATIONS = 500_000
ROW_START = 24
"""Starting a row, and sharing the cache lines at its ends, costs about as much as this many elements."""

MAX_ELEMENT_WORK = 500
"""An element that takes more operations has loops of its own, which dwarf the start of its row."""

PRIVATE_OPERATIONS = 8
"""What it takes to clear an element of a private copy, and to fold it in."""

ALIGNMENT = 8

MAX_OWNERS = 8
"""Every thread of a scatter reads all of its subscripts, so more would gain little."""

SCATTERED_CACHES = 8
"""Stores mostly wait for memory if they land in this many times a core's cache."""


class Cut(NamedTuple):
    """A way to share a step, and the operations that it leaves to the busiest thread."""

    operations: float
    dim: int
    threads: int
    tasks: int


def meets(step: Step, dim: int) -> set[int]:
    """The slots in which positions along a dim accumulate or scatter into the same elements."""
    region = step.region
    return region.slots_of(region.shared[dim], step.slots) & step.by_slot.keys() if region.shared else set()


def share(builder: Builder, policy: Policy, step: Step, callee: Callee, call: Call) -> list[Run]:
    """The runs that make one call."""
    cut = _best_cut(policy, step, call.cover)
    if cut is None and (owners := _owners(policy, step, call.cover)):
        owning = callee._replace(dims=callee.dims + 1, by_owner=True)
        tasks = [[Call(0, [*call.cover, (rows,)])] for rows in owners]
        return [table.side_by_side([owning], tasks, len(tasks))]
    if cut is None:
        return [table.in_order([callee], [call])]
    covers = _parts(call.cover, cut.dim, cut.tasks)
    callees = [callee]
    clearing: list[list[Call]] = [[] for _ in covers]
    copies: list[tuple[int, int, str, Block]] = []
    private = sorted(meets(step, cut.dim))
    # The first task accumulates into the arrays themselves.
    working = [[call._replace(callee=0, cover=covers[0])]]
    for task, cover in enumerate(covers[1:], 1):
        slots = list(callee.slots)
        for slot in private:
            found = step.by_slot[slot]
            touched = [box for reference in found for box in reference.image(cover)]
            if not touched:
                continue
            target, op, block = callee.slots[step.slots.index(slot)], found[0].op, boxes.hull(touched)
            assert op is not None
            copy = builder.local(target, block)
            copies.append((target, copy, op, block))
            builder.reserve(target, [block])
            slots = [copy if other == target else other for other in slots]
            callees.append(Callee(Fill(neutral(op, step.facts[slot].dtype)), (copy,), len(block)))
            clearing[task].append(Call(len(callees) - 1, [(axis,) for axis in block]))
        if private:
            callees.append(callee._replace(slots=tuple(slots)))
        working.append([*clearing[task], call._replace(callee=len(callees) - 1, cover=cover)])
    runs = [table.side_by_side(callees, working, cut.threads)]
    return [*runs, _folding(policy, copies)] if copies else runs


def is_shared(policy: Policy, step: Step, cover: Cover) -> bool:
    return _best_cut(policy, step, cover) is not None or bool(_owners(policy, step, cover))


def spread(step: Step) -> Spread:
    """How to share the step's region at any sizes. It has an operand for each of the region's buffers."""
    policy = step.policy
    extents, threads = list(map(len, step.space)), policy.threads
    operations = (step.work or 1) * step.positions
    # These sizes may be far from later ones, so every dim is taken to be long enough.
    cuts = [
        _cut(policy, step, dim, max(extent, 2 * threads), max(operations, 1), threads)
        for dim, extent in enumerate(extents)
        if not (step.region.shared and step.region.shared[dim])
    ]
    dim = best.dim if (best := min(filter(None, cuts), default=None)) else -1
    each = MAX_TASKS_PER_THREAD if best and _may_be_fine(step, dim) else 1
    callee = Callee(step.region, tuple(range(len(step.slots))), len(extents))
    return Spread(callee, dim, threads, 1 if policy.force_parallel else THREAD_WORK, each, TASK_OPERATIONS)


def _owners(policy: Policy, step: Step, cover: Cover) -> list[range]:
    """The rows that each thread of a scatter stores into, if waiting for memory is most of its time."""
    written = [reference for reference in step.references if reference.writes]
    if step.region.by_owner is None or not written:
        return []
    nbytes = sum(boxes.volume(r.extent) * step.facts[r.slot].dtype.itemsize for r in written)
    operations = (step.work or 1) * math.prod(sum(map(len, pieces)) for pieces in cover)
    (rows,) = boxes.hull([reference.extent[:1] for reference in written])
    threads = min(policy.threads_for(operations), MAX_OWNERS, len(rows))
    if threads == 1 or not (nbytes > SCATTERED_CACHES * policy.cache or policy.force_parallel):
        return []
    cuts = [-(1 << 60), *(rows[len(rows) * k // threads] for k in range(1, threads)), 1 << 60]
    return list(itertools.starmap(range, itertools.pairwise(cuts)))


def _folding(policy: Policy, copies: list[tuple[int, int, str, Block]]) -> Run:
    """Each thread folds its own rows of all the copies."""
    callees = [Callee(Fold(op), (target, copy), len(block)) for target, copy, op, block in copies]
    threads = policy.threads_for(PRIVATE_OPERATIONS * sum(boxes.volume(block) for *_, block in copies))
    tasks: list[list[Call]] = [[] for _ in range(threads)]
    for number, (target, _, _, block) in enumerate(copies):
        if not block:
            tasks[0].append(Call(number, []))
            continue
        (rows,) = boxes.hull([other[:1] for slot, _, _, other in copies if slot == target])
        for task, calls in enumerate(tasks):
            own = rows[len(rows) * task // threads : len(rows) * (task + 1) // threads]
            if own := boxes.clip(block[0], own):
                calls.append(Call(number, [(axis,) for axis in (own, *block[1:])]))
    return table.side_by_side(callees, [calls for calls in tasks if calls], threads)


def _best_cut(policy: Policy, step: Step, cover: Cover) -> Cut | None:
    extents = [sum(map(len, pieces)) for pieces in cover]
    operations = (step.work or 1) * math.prod(extents)
    threads = policy.threads_for(operations)
    if threads == 1 or step.region.interpreted:
        return None
    cuts = [_cut(policy, step, dim, extents[dim], operations, threads) for dim in range(len(cover))]
    best = min(filter(None, cuts), default=None)
    return best if best and (best.operations < 0.9 * operations or policy.force_parallel) else None


def _cut(policy: Policy, step: Step, dim: int, extent: int, operations: float, threads: int) -> Cut | None:
    private, threads = meets(step, dim), min(threads, extent)
    scattered = {step.slots[access.buffer] for access in step.accesses if isinstance(access, Scatter)}
    if threads <= 1 or private & scattered or private.intersection(step.scheduled):
        return None
    if any(len({reference.op for reference in step.by_slot[slot]}) > 1 for slot in private):
        return None
    repeated = step.region.repeated[dim] if step.region.repeated else 0
    busiest = operations * (repeated + (1 - repeated) * math.ceil(extent / threads) / extent)
    if _is_along_rows(step, dim):
        elements = max(boxes.volume(reference.extent) for reference in _largest(step))
        busiest += ROW_START * min(operations, MAX_ELEMENT_WORK * elements) / extent
    busiest += PRIVATE_OPERATIONS * sum(boxes.volume(step.extent(slot)) for slot in private)
    each = int(operations / threads / TASK_OPERATIONS) if _may_be_fine(step, dim) else 1
    tasks = min(threads * max(min(each, MAX_TASKS_PER_THREAD), 1), extent)
    # Outer loops win a near tie.
    return Cut(busiest * (1 + dim / 50), dim, threads, tasks)


def _may_be_fine(step: Step, dim: int) -> bool:
    """Whether more cuts along a dim cost next to nothing."""
    repeated = step.region.repeated
    return not (meets(step, dim) or (repeated and repeated[dim]) or _is_along_rows(step, dim))


def _is_along_rows(step: Step, dim: int) -> bool:
    return any(len(r.shape) > 1 and r.subscripts[-1].dim == dim for r in _largest(step))


def _largest(step: Step) -> list[Reference]:
    """The references that decide which way is along the rows: the largest, and of those the writes."""
    sizes = [boxes.volume(reference.extent) * (1 + reference.writes) for reference in step.references]
    return [r for r, size in zip(step.references, sizes, strict=True) if 3 * size > 2 * max(sizes)]


def _parts(cover: Cover, dim: int, count: int) -> list[Cover]:
    pieces = cover[dim]
    firsts = [0, *itertools.accumulate(map(len, pieces))]
    unit = ALIGNMENT if firsts[-1] >= 8 * ALIGNMENT * count else 1
    ends = [firsts[-1] * k // count // unit * unit for k in range(count)] + [firsts[-1]]

    def between(low: int, high: int) -> Sequence[Axis]:
        cut = (piece[max(low - at, 0) : max(high - at, 0)] for piece, at in zip(pieces, firsts, strict=False))
        return [piece for piece in cut if len(piece)]

    return [[*cover[:dim], between(*pair), *cover[dim + 1 :]] for pair in itertools.pairwise(ends)]
