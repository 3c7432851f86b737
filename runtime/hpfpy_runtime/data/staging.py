"""Two-phase I/O: ranks take turns with the boxes that suit a file, and exchange them with their owners.

A turn names at most one box for each rank. All functions are collective, and raise on every rank.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from hpfpy_runtime.data import boxes, parts
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.exchange import Exchange, Parcels
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.storage import Storage
from hpfpy_runtime.job import agreement
from hpfpy_runtime.job.world import World

Turn: TypeAlias = dict[int, Box]

# A box is a sixteenth of a rank's share, within these bounds.
LEAST_BYTES = 1 << 20
MOST_BYTES = 16 << 20


def box_bytes(total: int, ranks: World) -> int:
    """How much of an array of `total` bytes a rank should handle at a time."""
    return min(max(total // ranks.size // 16, LEAST_BYTES), MOST_BYTES)


def turns(pieces: Sequence[Box], ranks: int) -> Iterator[Turn]:
    """Deal `pieces` to the first `ranks` ranks. Those of a turn lie far apart, to keep all owners busy."""
    rounds = -(-len(pieces) // ranks)
    for first in range(rounds):
        yield dict(enumerate(pieces[first::rounds]))


def owners_of(buffer: Buffer, ranks: World) -> Layout:
    """A layout whose owners hold the buffer's values, with room made for this rank's part."""
    where = buffer.state.facts.home or parts.layout_for(None, buffer.shape, ranks.size)
    parts.reserve(*parts.own_part(buffer, where))
    return where


def drain(
    ranks: World, buffer: Buffer, schedule: Iterable[Turn], write: Callable[[Box, NDArray[Any]], object]
) -> None:
    """Call `write` with each box and its values, on the rank whose turn it is."""
    where = owners_of(buffer, ranks)
    for turn in schedule:
        with agreement.shared_errors(ranks):
            staged = _staged(buffer, turn.get(ranks.rank))
        _shuffle(ranks, where, turn, buffer, staged, to_file=True)
        with agreement.shared_errors(ranks):
            if ranks.rank in turn:
                write(turn[ranks.rank], staged.view(turn[ranks.rank]))


def fill(ranks: World, buffer: Buffer, schedule: Iterable[Turn], read: Callable[[Box], ArrayLike]) -> None:
    """Give the owners of `buffer` what `read` returns for each box, on the rank whose turn it is."""
    where = owners_of(buffer, ranks)
    for turn in schedule:
        with agreement.shared_errors(ranks):
            staged = _staged(buffer, turn.get(ranks.rank))
            if ranks.rank in turn:
                parts.store(staged, turn[ranks.rank], read(turn[ranks.rank]))
        _shuffle(ranks, where, turn, staged, buffer, to_file=False)


def _staged(like: Buffer, box: Box | None) -> Buffer:
    """A buffer with room for exactly one box. Ordinary storage would keep every page it ever used."""
    staged = Buffer(like.shape, like.dtype)
    if box is not None:
        staged.storage = Storage(np.empty(boxes.shape_of(box), like.dtype), boxes.hull([box]))
    return staged


def _shuffle(ranks: World, where: Layout, turn: Turn, source: Buffer, target: Buffer, to_file: bool) -> None:
    """Move one turn's elements between their owners and the ranks that write or read them."""
    mapping, me = where.mapping, ranks.rank
    as_owner: Parcels = {}
    as_clerk: Parcels = {}
    # Of several replicas all are filled, but only the first is written.
    if where.is_primary(me) or not to_file:
        shares = {clerk: mapping.share(me, box) for clerk, box in turn.items()}
        as_owner = {clerk: [(0, box)] for clerk, box in shares.items() if box is not None}
    if me in turn:
        shares = {
            peer: mapping.share(peer, turn[me]) for peer in mapping.holders(turn[me], 0 if to_file else None)
        }
        as_clerk = {peer: [(0, box)] for peer, box in shares.items() if box is not None}
    as_clerk.pop(me, None)
    for _, box in as_owner.pop(me, []):
        parts.store(target, box, source.view(box))
    if (kept := parts.own_part(owner := source if to_file else target, where)[0]) is not owner:
        as_owner = {clerk: [(0, owner.locate(parcel[0][1])[1])] for clerk, parcel in as_owner.items()}
        source, target = (kept, target) if to_file else (source, kept)
    sends, receives = (as_owner, as_clerk) if to_file else (as_clerk, as_owner)
    Exchange(me, ranks.size, [source.dtype], sends, receives).run(ranks, [source], into=[target])
