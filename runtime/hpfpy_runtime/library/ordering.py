"""Sorting and order statistics: of many lines, and of one line that threads or ranks share.

Ranks sort their blocks, and search all of them at once for the values at given places of the whole order.
With those at the blocks' ends, one exchange takes every element to its final owner.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import exchange, parts
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.library import blocks
from hpfpy_runtime.library.team import Team

Array = NDArray[Any]

SAMPLES = 64
"""A round of the search narrows each window by about this factor."""

THREAD_ELEMENTS = 1 << 14
FEW_RUNS = 8
FEW_PLACES, LONG_LINE = 8, 2000
"""For so few places in lines so long, partitions are quicker than a sort."""


def sort_lines(function: Callable[..., Any], a: Array, out: tuple[Array], axis: int, **options: Any) -> None:
    """Lines that lie across memory are first copied together, which uses every element of a cache line."""
    lines = np.moveaxis(out[0], axis, -1)
    scratch = lines if lines.strides[-1] == a.itemsize else np.empty(lines.shape, a.dtype)
    scratch[...] = np.moveaxis(a, axis, -1)
    scratch.sort(**options)
    if scratch is not lines:
        lines[...] = scratch


def ranked(a: Array, places: Array) -> Array:
    """The elements at `places` of the sorted lines of `a`. For empty lines, anything."""
    shape = np.broadcast_shapes(a.shape[:-1], places.shape[:-1]) + places.shape[-1:]
    if not a.size:
        return np.zeros(shape, a.dtype)
    lines, places = np.array(a, order="C"), np.clip(places, 0, a.shape[-1] - 1)
    if a.shape[-1] >= LONG_LINE and len(wanted := np.unique(places)) <= FEW_PLACES:
        _settle(lines, wanted.tolist())
    else:
        lines.sort()
    return np.take_along_axis(lines, np.broadcast_to(places, shape), -1)


def _settle(lines: Array, places: list[int]) -> None:
    """Put the right values at the ascending `places`, and perhaps spoil others. NaN counts as greatest.

    NumPy has vector code to partition at one place, but not at several.
    """
    if places == [0]:
        lines[..., 0] = np.fmin.reduce(lines, -1)
    elif places == [lines.shape[-1] - 1]:
        lines[..., -1] = lines.max(-1)
    elif places:
        middle = places[(len(places) - 1) // 2]
        lines.partition(middle)
        _settle(lines[..., :middle], [place for place in places if place < middle])
        _settle(lines[..., middle + 1 :], [place - middle - 1 for place in places if place > middle])


def _is_shared(buffer: Buffer) -> bool:
    world = worlds.current()
    return world.size > 1 and (world.force_parallel or buffer.shape[0] >= THREAD_ELEMENTS)


def _cuts(count: int, pieces: int) -> list[tuple[int, int]]:
    return list(itertools.pairwise(count * k // pieces for k in range(pieces + 1)))


def _sort_in_place(team: Team, line: Array, stable: bool) -> None:
    """Partitions leave each thread a piece to sort. Equal elements differ only as zeros or NaNs may."""
    threads = 1 if stable and line.dtype.kind in "fc" else team.size_for(len(line), THREAD_ELEMENTS)
    pieces = [line]
    while len(pieces) < threads and len(pieces[0]) > 1:
        team.map(lambda piece: piece.partition(len(piece) // 2), pieces, threads)
        pieces = [half for piece in pieces for half in np.split(piece, [len(piece) // 2])]
    kind = "stable" if stable and (threads == 1 or line.itemsize <= 2) else None
    team.map(lambda piece: piece.sort(kind=kind), pieces, threads)


def _as_unsigned(line: Array) -> Array:
    """Integers from 0 up, in the order of the line's real numbers."""
    if line.dtype.kind == "f":
        bits = np.where(line == line, line + np.float64(0), np.nan).view(np.int64)  # One zero, and one NaN.
        line = bits ^ ((bits >> 63) & np.iinfo(np.int64).max)
    keys = line.astype(np.uint64)
    keys -= keys[line.argmin()]
    return keys


def stable_order(library: ctypes.CDLL, line: Array, **options: Any) -> Array | None:
    """NumPy has vector code for a sort, but not for a stable `argsort`. So each key carries its position.

    None where NumPy is quicker: for a short line, small integers, and long runs that are in order.
    """
    if line.ndim > 1 or len(line) < LONG_LINE or line.itemsize <= 2 or line.dtype.kind == "c":
        return None
    if not _is_stable(options) or np.count_nonzero(line[1:] < line[:-1]) < FEW_RUNS:
        return None
    keys, width = _as_unsigned(line), len(line).bit_length()
    dropped = max(int(keys.max()).bit_length() + width - 64, 0)
    keys >>= dropped
    keys <<= width
    keys |= np.arange(len(line), dtype=np.uint64)
    _sort_in_place(Team(library), keys, False)
    keys &= (1 << width) - 1
    order = keys.view(np.int64)
    # Keys that lost bits are nearly in order, which is quick for a merge sort to finish.
    return order[line[order].argsort(stable=True)] if dropped else order


def _order_of(team: Team, line: Array, stable: bool) -> Array:
    """Threads order pieces, which the stable sort then only has to merge."""
    threads = team.size_for(len(line), THREAD_ELEMENTS)
    if (found := stable_order(team.library, line, stable=stable)) is not None:
        return found
    if threads == 1 or line.itemsize <= 2:
        return line.argsort(stable=stable)
    order, keys = np.empty(len(line), np.intp), np.empty_like(line)

    def sort_piece(ends: tuple[int, int]) -> None:
        piece = slice(*ends)
        own = line[piece].argsort(stable=stable)
        order[piece], keys[piece] = own + piece.start, line[piece][own]

    team.map(sort_piece, _cuts(len(line), threads), threads)
    return order[keys.argsort(kind="stable")]


def _is_stable(options: dict[str, Any]) -> bool:
    return bool(options.get("stable")) or (options.get("kind") or "q")[0].lower() in "sm"


def _values_at(own: Array, places: Array) -> Array:
    """The values at `places` of the order of all the ranks' sorted blocks. Collective."""
    comm = worlds.current().comm
    values, open_ = np.zeros(len(places), own.dtype), np.arange(len(places))
    low, high = np.zeros(len(places), int), np.full(len(places), len(own))
    while len(open_):
        windows = {(int(low[k]), int(high[k])) for k in open_}
        picks = [own[start : stop : (stop - start) // SAMPLES + 1] for start, stop in windows]
        samples = np.sort(np.concatenate(comm.allgather(np.concatenate(picks))))
        ends = np.array([own.searchsorted(samples, "left"), own.searchsorted(samples, "right")])
        comm.Allreduce(ends, totals := np.empty_like(ends))
        after = totals[1].searchsorted(places[open_], "right")
        found = np.append(totals[0], np.iinfo(int).max)[after] <= places[open_]
        values[open_[found]] = samples[after[found]]
        low[open_] = np.maximum(low[open_], np.append(0, ends[1])[after])
        high[open_] = np.minimum(high[open_], np.append(ends[0], len(own))[after])
        open_ = open_[~found]
    return values


def _parcels(counts: list[int]) -> exchange.Parcels:
    ends = itertools.accumulate(counts)
    return {peer: [(0, (range(end - counts[peer], end),))] for peer, end in enumerate(ends) if counts[peer]}


def _deal(array: Array, sent: list[int], arrival: Array, received: list[int]) -> None:
    """As MPI's Alltoallv, whose counts may have only 32 bits. Collective."""
    world = worlds.current()
    sends, receives = _parcels(sent), _parcels(received)
    if world.rank in sends:
        source, target = (parts.index(side.pop(world.rank)[0][1]) for side in (sends, receives))
        arrival[target] = array[source]
    moving = exchange.Exchange(world.rank, world.size, [array.dtype], sends, receives)
    moving.run(world, [Buffer.wrap(array)], into=[Buffer.wrap(arrival)])


def _to_owners(result: Buffer, keys: Array, *others: Array) -> list[Array]:
    """Send sorted `keys`, and `others` with them, to their owners in `result`. Ties keep the ranks' order."""
    world = worlds.current()
    sizes = [len(blocks.rows_of(result, rank)[0]) for rank in range(world.size)]
    ends = np.cumsum(sizes)
    splitters = _values_at(keys, np.minimum(ends, result.shape[0] - 1))
    below = keys.searchsorted(splitters, "left")
    equal = keys.searchsorted(splitters, "right") - below
    world.comm.Allreduce(below, all_below := np.empty_like(below))
    world.comm.Scan(equal, so_far := np.empty_like(equal))
    sent = np.diff(below + np.clip(ends - all_below - (so_far - equal), 0, equal), prepend=0)
    world.comm.Alltoall(sent, received := np.empty_like(sent))
    arrivals = [np.empty(sizes[world.rank], array.dtype) for array in (keys, *others)]
    for array, arrival in zip((keys, *others), arrivals, strict=True):
        _deal(array, sent.tolist(), arrival, received.tolist())
    return arrivals


def sort(team: Team, result: Buffer, a: Buffer, **options: Any) -> None:
    stable, shared = _is_stable(options), _is_shared(a)
    line = np.array(blocks.own_rows(a) if shared else blocks.whole(a))
    _sort_in_place(team, line, stable)
    if shared:
        (line,) = _to_owners(result, line)
        line.sort(kind="stable")
        blocks.new_rows(result)[...] = line
    else:
        blocks.fill(result, line)


def argsort(team: Team, result: Buffer, a: Buffer, **options: Any) -> None:
    if not _is_shared(a):
        blocks.fill(result, _order_of(team, blocks.whole(a), _is_stable(options)))
        return
    line = blocks.own_rows(a)
    order = _order_of(team, line, _is_stable(options))
    keys, order = _to_owners(result, line[order], order + blocks.rows_of(a, worlds.current().rank)[0].start)
    blocks.new_rows(result)[...] = order[keys.argsort(kind="stable")]


def _is_in_range(kth: Any, a: Buffer) -> bool:
    return bool(np.all((-a.shape[0] <= np.asarray(kth)) & (np.asarray(kth) < a.shape[0])))


def _around(own: Array, total: int, place: int) -> tuple[Array, int, int]:
    """An order of this rank's elements, and the span in it that equals the value at `place`. Collective.

    Only those between two samples near the value are sorted (Floyd and Rivest, 1975), or all if it is not.
    """
    comm = worlds.current().comm
    samples = np.sort(np.concatenate(comm.allgather(own[:: total // SAMPLES**2 + 1])))
    near = place * len(samples) // total
    low, high = samples.take([near - 2 * SAMPLES, near + 2 * SAMPLES], mode="clip")
    neither = np.zeros(len(own), bool)
    is_below = own < low if near >= 2 * SAMPLES else neither
    is_above = ~(own <= high) if near + 2 * SAMPLES < len(samples) and high == high else neither
    below, above = comm.allreduce(np.array([np.count_nonzero(is_below), np.count_nonzero(is_above)]))
    if own.dtype.kind == "c" or not below <= place < total - above:
        is_below, is_above, below = neither, neither, 0
    first, between, last = map(np.flatnonzero, (is_below, ~(is_below | is_above), is_above))
    between = between[own[between].argsort()]
    (value,) = _values_at(keys := own[between], np.array([place - below]))
    start, stop = (len(first) + int(keys.searchsorted(value, side)) for side in ("left", "right"))
    return np.concatenate([first, between, last]), start, stop


def _partition_on_ranks(result: Buffer, a: Buffer, kth: int, gives_indices: bool) -> None:
    """The smaller, the equal and the greater elements each keep the order of the ranks."""
    world, own, total = worlds.current(), blocks.own_rows(a), a.shape[0]
    order, start, stop = _around(own, total, kth % total)
    values = order + blocks.rows_of(a, world.rank)[0].start if gives_indices else own[order]
    bounds = np.cumsum([0, *(len(blocks.rows_of(result, rank)[0]) for rank in range(world.size))])
    room, done = blocks.new_rows(result), 0
    for part in np.split(values, [start, stop]):
        end = done + world.comm.scan(len(part))
        sent = np.diff(np.clip(bounds, end - len(part), end))
        world.comm.Alltoall(sent, received := np.empty_like(sent))
        _deal(part, sent.tolist(), room[: received.sum()], received.tolist())
        room, done = room[received.sum() :], done + world.comm.allreduce(len(part))


def _partitioned(
    team: Team, result: Buffer, a: Buffer, kth: Any, gives_indices: bool, **options: Any
) -> None:
    if not (_is_shared(a) and _is_in_range(kth, a)):
        function = np.argpartition if gives_indices else np.partition
        blocks.fill(result, function(blocks.whole(a), kth, **options))
    elif np.size(kth) == 1:
        _partition_on_ranks(result, a, np.asarray(kth).item(), gives_indices)
    else:
        (argsort if gives_indices else sort)(team, result, a)


partition = partial(_partitioned, gives_indices=False)
argpartition = partial(_partitioned, gives_indices=True)


def select(team: Team, result: Buffer, a: Buffer, places: Buffer) -> None:
    """`ranked` of a single line."""
    wanted = np.clip(blocks.whole(places), 0, a.shape[0] - 1)
    if _is_shared(a):
        line = np.array(blocks.own_rows(a))
        _sort_in_place(team, line, False)
        blocks.fill(result, _values_at(line, wanted))
    else:
        blocks.fill(result, ranked(blocks.whole(a), wanted))
