"""Sharing a box of a nest among threads, as a grid of smaller boxes.

No dependence points backwards along any dim, so it is enough that each box waits for the one before it along
each dim. The kernel returns at once from a box in which nothing runs.
"""

from __future__ import annotations

import math

import numpy as np

from hpfpy_runtime.data.boxes import Block
from hpfpy_runtime.describe.nest import Nest, Tile
from hpfpy_runtime.place.policy import Policy
from hpfpy_runtime.plan import table
from hpfpy_runtime.plan.table import Call
from hpfpy_runtime.program.operations import BOX, Callee, Run, Tasks

MAX_BOXES = 1 << 15
BOX_OPERATIONS = 50_000
"""The least work that repays a box."""

WIDTH, BOXES = 4, 64
"""For T threads, a grid should be `WIDTH * T` boxes wide on average, and have `BOXES * T * T` a plane."""


def run(policy: Policy, nest: Nest, callee: Callee, tile: Tile) -> Run:
    threads = policy.threads_for(tile.operations / WIDTH)
    sides = _sides(policy, nest, tile, threads) if threads > 1 else None
    if sides is None:
        return table.in_order([callee], [Call(0, [(axis,) for axis in tile.box])])
    cuts = [_cuts(axis, side) for axis, side in zip(tile.box, sides, strict=True)]
    shape = [len(ends) - 1 for ends in cuts]
    places = np.indices(shape).reshape(len(shape), -1)
    ordered = [dim for dim in range(len(shape)) if dim not in nest.unordered]
    # Front by front, so that the boxes on the longest path come early.
    order = np.argsort(places[ordered].sum(axis=0), kind="stable")
    numbers = np.argsort(order).reshape(shape)
    calls = np.zeros((len(order), BOX + 2 * len(shape)), np.int64)
    for dim, ends in enumerate(cuts):
        calls[:, BOX + 2 * dim] = ends[places[dim, order]]
        calls[:, BOX + 2 * dim + 1] = ends[places[dim, order] + 1]
    edges = [np.empty((0, 2), np.int64)]
    for dim in ordered:
        along = np.moveaxis(numbers, dim, 0)
        edges.append(np.stack((along[:-1].ravel(), along[1:].ravel()), axis=1))
    rows = next((dim for axes in nest.axes for dim in axes if dim is not None and shape[dim] > 1), 0)
    homes = places[rows, order] % threads if shape[rows] >= threads else np.arange(len(order)) % threads
    return Run((callee,), calls, Tasks(np.arange(len(order) + 1), homes, np.concatenate(edges)))


def _cuts(axis: range, side: int) -> np.ndarray[tuple[int], np.dtype[np.int64]]:
    """Cuts fall on multiples of the side, so that those of different dims meet on a diagonal."""
    if side >= len(axis):
        return np.array([axis.start, axis.stop])
    return np.array([axis.start, *range((axis.start // side + 1) * side, axis.stop, side), axis.stop])


def _sides(policy: Policy, nest: Nest, tile: Tile, threads: int) -> list[int] | None:
    """Halve the sides that are longest beside the kernel's leaves. None if threads would only take turns."""
    dims = [dim for dim in range(len(tile.box)) if dim not in nest.indivisible]
    sides = [1 << (len(axis) - 1).bit_length() for axis in tile.box]
    reaches = [min(len(axis), nest.reach(dim)) for dim, axis in enumerate(tile.hull)]
    while cuttable := [dim for dim in dims if sides[dim] > (2 if policy.force_parallel else 8)]:
        longest = max(sides[dim] / nest.leaf[dim] for dim in cuttable)
        halved = [
            side // 2 if dim in cuttable and side / nest.leaf[dim] == longest else side
            for dim, side in enumerate(sides)
        ]
        busy = math.prod(-(-reach // side) for reach, side in zip(reaches, halved, strict=True))
        too_fine = tile.operations < BOX_OPERATIONS * busy and not policy.force_parallel
        if too_fine or _count(tile.box, halved) > MAX_BOXES:
            break
        sides = halved
        planes = max(len(sides) - 1, 1)
        if _width(nest, reaches, sides) >= WIDTH * threads and busy >= BOXES * threads**2 * planes:
            break
    return sides if _width(nest, reaches, sides) > 1.25 else None


def _count(box: Block, sides: list[int]) -> int:
    return math.prod(-(-len(axis) // side) for axis, side in zip(box, sides, strict=True))


def _width(nest: Nest, reaches: list[int], sides: list[int]) -> float:
    """How many boxes can run at once, on average."""
    counts = [-(-reach // side) for reach, side in zip(reaches, sides, strict=True)]
    return math.prod(counts) / (1 + sum(n - 1 for dim, n in enumerate(counts) if dim not in nest.unordered))
