"""The one way that array elements travel: lists of boxes between ranks, one message per peer.

Both ends work out the same lists from what all ranks know, so nothing is negotiated. Arrays are
named by slot: their position in the list that an exchange is run on.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes, memory
from hpfpy_runtime.data.boxes import Box
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.data.storage import Storage
from hpfpy_runtime.job.world import World
from hpfpy_runtime.machine import cost, patterns

MESSAGE_BYTES = 64 << 20
"""More than this goes in several messages, which keeps MPI's counts small and staging bounded."""

BATCH_BYTES = 128 << 20
"""About this much is in flight at a time."""

ALL_TO_ALL_PEERS, ALL_TO_ALL_BYTES = 8, 4 << 20
"""A reorganization among so many peers goes by MPI's all-to-all, in turns of about so much for each rank."""

MAX_TURNS = 8

TAG, LETTER_TAG = 7, 11
"""The executor has those between."""

Parcels: TypeAlias = dict[int, list[tuple[int, Box]]]
"""For each peer, the slots and non-empty boxes that travel, in order."""


class Stored(Protocol):
    """An array as an exchange needs it."""

    storage: Storage | None

    def reserve(self, wanted: Sequence[Box], padded: bool = False, request: object = None) -> Storage: ...


class Piece:
    """One box of one array, at `offset` bytes into a message."""

    __slots__ = ("box", "dtype", "index", "offset", "origin", "shape", "slot")

    def __init__(self, slot: int, box: Box, dtype: np.dtype[Any], offset: int) -> None:
        self.slot, self.box, self.dtype, self.offset = slot, box, dtype, offset
        self.shape = boxes.shape_of(box)
        self.origin: tuple[int, ...] | None = None
        self.index: tuple[Any, ...] = ()

    def locate(self, buffers: Sequence[Stored]) -> NDArray[Any]:
        """The storage that `index` subscripts."""
        storage = buffers[self.slot].storage
        assert storage is not None
        if storage.origin != self.origin:
            self.origin, self.index = storage.origin, boxes.index(self.box, storage.origin)
        return storage.array

    def within(self, packed: NDArray[np.uint8]) -> NDArray[Any]:
        return np.ndarray(self.shape, self.dtype, packed, self.offset)


class Message(NamedTuple):
    peer: int
    pieces: list[Piece]
    length: int

    def in_place(self, buffers: Sequence[Stored]) -> NDArray[Any] | None:
        """The stretch of storage that is this message, if there is one."""
        piece = self.pieces[0]
        if len(self.pieces) == 1 and all(isinstance(axis, range) for axis in piece.box):
            view: NDArray[Any] = piece.locate(buffers)[piece.index]
            if view.flags.c_contiguous:
                return view.reshape(-1).view(np.uint8)
        return None

    def pack(self, buffers: Sequence[Stored]) -> NDArray[np.uint8]:
        packed = memory.staging(self.length)
        for piece in self.pieces:
            array = piece.locate(buffers)
            if array.ndim == 1 and isinstance(piece.index[0], np.ndarray):
                array.take(piece.index[0], out=piece.within(packed), mode="clip")
            else:
                piece.within(packed)[...] = array[piece.index]
        return packed

    def unpack(
        self, buffers: Sequence[Stored], packed: NDArray[np.uint8], combine: np.ufunc | None = None
    ) -> None:
        for piece in self.pieces:
            array, values = piece.locate(buffers), piece.within(packed)
            if combine is None:
                array[piece.index] = values
                continue
            with np.errstate(all="ignore"):
                if array.ndim == 1 and isinstance(piece.index[0], np.ndarray):
                    combine.at(array, piece.index[0], values)
                else:
                    array[piece.index] = combine(array[piece.index], values)


def messages_of(peer: int, parcel: list[tuple[int, Box]], dtypes: Sequence[np.dtype[Any]]) -> list[Message]:
    messages: list[Message] = []
    pieces: list[Piece] = []
    length = 0
    # Wide elements go first, so that every piece is aligned without padding.
    for slot, box in sorted(parcel, key=lambda item: -dtypes[item[0]].itemsize):
        dtype = dtypes[slot]
        for slab in boxes.slabs(box, max(MESSAGE_BYTES // dtype.itemsize, 1)):
            more = boxes.volume(slab) * dtype.itemsize
            if pieces and length + more > MESSAGE_BYTES:
                messages.append(Message(peer, pieces, length))
                pieces, length = [], 0
            pieces.append(Piece(slot, slab, dtype, length))
            length += more
    return [*messages, Message(peer, pieces, length)] if pieces else messages


Places = tuple[tuple[int, int, int], ...]
"""For each peer, where its bytes start and how many they are."""


class Bundle(NamedTuple):
    """The messages of several peers as one."""

    message: Message
    places: Places

    @staticmethod
    def of(messages: list[Message]) -> Bundle:
        pieces: list[Piece] = []
        places, length = [], 0
        for peer, own in itertools.groupby(messages, key=lambda message: message.peer):
            start = stop = length
            for message in own:
                pieces += [Piece(p.slot, p.box, p.dtype, length + p.offset) for p in message.pieces]
                stop = length + message.length
                length = stop + -stop % 16
            places.append((peer, start, stop - start))
        return Bundle(Message(-1, pieces, length), tuple(places))


def all_to_all(
    world: World, outgoing: NDArray[np.uint8], sends: Places, incoming: NDArray[np.uint8], receives: Places
) -> None:
    """Collective."""

    def spelled_out(places: Places) -> tuple[NDArray[np.intc], NDArray[np.intc]]:
        table = np.zeros((2, world.size), np.intc)
        peers, starts, lengths = np.array(places, np.intc).reshape(-1, 3).T
        table[:, peers] = lengths, starts
        return table[0], table[1]

    world.comm.Alltoallv([outgoing, spelled_out(sends)], [incoming, spelled_out(receives)])


def sparse_exchange(world: World, letters: dict[int, Any]) -> dict[int, Any]:
    """Deliver objects to ranks that do not know who will write, and return theirs by sender. Collective."""
    from mpi4py import MPI
    from mpi4py.util import pkl5  # Its messages may pass 2 GiB on any MPI.

    written, count = np.zeros(world.size, np.intc), np.zeros(1, np.intc)
    written[list(letters)] = 1
    world.comm.Reduce_scatter_block(written, count)
    comm, status, received = pkl5.Intracomm(world.comm), MPI.Status(), {}
    requests = [comm.isend(letter, peer, LETTER_TAG) for peer, letter in letters.items()]
    for _ in range(count[0]):
        letter = comm.recv(tag=LETTER_TAG, status=status)
        received[status.source] = letter
    pkl5.Request.waitall(requests)
    return dict(sorted(received.items()))


class Exchange:
    """One rank's part in a transfer. It holds no arrays and no MPI objects, so it can be cached.

    Its messages go in `batches`, unless all ranks agree on a number of `turns` of MPI's all-to-all.
    """

    def __init__(
        self, rank: int, size: int, dtypes: Sequence[np.dtype[Any]], sends: Parcels, receives: Parcels
    ) -> None:
        self.sends = [m for peer, parcel in sends.items() for m in messages_of(peer, parcel, dtypes)]
        self.receives = [m for peer, parcel in receives.items() for m in messages_of(peer, parcel, dtypes)]
        self.bytes = sum(message.length for message in self.sends)
        self.batches = batches(rank, size, self.sends, self.receives)
        self.read, self.written = _by_slot(sends), _by_slot(receives)
        self.rank, self.size, self.turns = rank, size, 0
        self._requests = object(), object()

    def __bool__(self) -> bool:
        return bool(self.batches or self.turns)

    def bundles(self) -> Iterator[tuple[Bundle, Bundle]]:
        """What is sent and received in each turn. Two ranks meet in the turn that their sum gives."""
        for turn in range(self.turns):
            sends, receives = (
                [message for message in side if (self.rank + message.peer) % self.turns == turn]
                for side in (self.sends, self.receives)
            )
            yield Bundle.of(sends), Bundle.of(receives)

    def run(self, world: World, buffers: Sequence[Stored], into: Sequence[Stored] = ()) -> None:
        """Move the elements outside any rank program, as gathering does. Collective over those involved.

        What arrives goes `into` other buffers, if they are given.
        """
        into = into or buffers
        if not self._prepare(world, buffers, into):
            return
        for outgoing, incoming in self.bundles():
            packed = memory.staging(incoming.message.length)
            all_to_all(world, outgoing.message.pack(buffers), outgoing.places, packed, incoming.places)
            incoming.message.unpack(into, packed)
        for sends, receives in [] if self.turns else self.batches:
            requests, unpacked = [], []
            for message in receives:
                target = message.in_place(into)
                if target is None:
                    target = memory.staging(message.length)
                    unpacked.append((message, target))
                requests.append(world.comm.Irecv(target, message.peer, TAG))
            for message in sends:
                source = message.in_place(buffers)
                requests.append(
                    world.comm.Isend(message.pack(buffers) if source is None else source, message.peer, TAG)
                )
            type(requests[0]).Waitall(requests)
            for message, packed in unpacked:
                message.unpack(into, packed)

    def _prepare(self, world: World, buffers: Sequence[Stored], into: Sequence[Stored]) -> bool:
        """Count the traffic and make room for it. False in a dry run."""
        world.counts.messages += len(self.sends)
        world.counts.bytes += self.bytes
        if world.comm is None:
            return False
        for side, arrays, request in zip(
            (self.read, self.written), (buffers, into), self._requests, strict=True
        ):
            for slot, wanted in side.items():
                arrays[slot].reserve(wanted, request=request)
        return True


def _by_slot(parcels: Parcels) -> dict[int, list[Box]]:
    found: dict[int, list[Box]] = {}
    for parcel in parcels.values():
        for slot, box in parcel:
            found.setdefault(slot, []).append(box)
    # Pieces from many peers are the parts of one block, which is quicker to reserve.
    return {slot: [boxes.hull(many)] if len(many) > 16 else many for slot, many in found.items()}


def batches(
    rank: int, size: int, sends: list[Message], receives: list[Message]
) -> list[tuple[list[Message], list[Message]]]:
    """Group messages into batches that are each posted and waited for.

    Sender and receiver give a message the same turn: how far it goes round the ring of ranks, then
    its number. Batches are stretches of turns, so the earliest unfinished message is always posted
    at both ends, wherever each rank ends its batches.
    """
    turns: dict[tuple[int, int], tuple[list[Message], list[Message]]] = {}
    for side, (messages, sign) in enumerate(((sends, 1), (receives, -1))):
        numbers: dict[int, int] = {}
        for message in messages:
            numbers[message.peer] = number = numbers.get(message.peer, 0) + 1
            turns.setdefault((sign * (message.peer - rank) % size, number), ([], []))[side].append(message)
    batches: list[tuple[list[Message], list[Message]]] = []
    load = math.inf
    for _, (outgoing, incoming) in sorted(turns.items()):
        if load >= BATCH_BYTES:
            batches.append(([], []))
            load = 0
        batches[-1][0].extend(outgoing)
        batches[-1][1].extend(incoming)
        load += sum(message.length for message in outgoing + incoming)
    return batches


class Rounds(Exchange):
    """Exchanges that are made one after another."""

    def __init__(self, rank: int, size: int, parts: Sequence[Exchange]) -> None:
        super().__init__(rank, size, (), {}, {})
        self.parts = parts
        for part in parts:
            self.sends += part.sends
            self.receives += part.receives
            self.bytes += part.bytes
            for own, theirs in ((self.read, part.read), (self.written, part.written)):
                for slot, found in theirs.items():
                    own.setdefault(slot, []).extend(found)

    def __bool__(self) -> bool:
        return any(self.parts)

    def run(self, world: World, buffers: Sequence[Stored], into: Sequence[Stored] = ()) -> None:
        for part in self.parts:
            part.run(world, buffers, into)


class Collective(Exchange):
    """An exchange in which each rank sends the same message to all others: a broadcast or an all-gather."""

    def __init__(self, rank: int, size: int, dtypes: Sequence[np.dtype[Any]], parcels: Parcels) -> None:
        super().__init__(rank, size, dtypes, {}, {peer: parcels[peer] for peer in parcels if peer != rank})
        self.own = next(iter(messages_of(rank, parcels.get(rank, []), dtypes)), None)
        self.lengths = [0] * size
        for message in self.receives:
            self.lengths[message.peer] = message.length
        if self.own is not None:
            self.lengths[rank] = self.own.length
            self.sends = [self.own._replace(peer=peer) for peer in range(size) if peer != rank]
            self.bytes = self.own.length * (size - 1)
            self.read = _by_slot({rank: parcels[rank]})
        self.starts = [0, *np.cumsum(self.lengths).tolist()]
        self.roots = list(parcels)

    def __bool__(self) -> bool:
        return bool(self.roots)

    def run(self, world: World, buffers: Sequence[Stored], into: Sequence[Stored] = ()) -> None:
        into = into or buffers
        if not self._prepare(world, buffers, into) or not self.roots:
            return
        own = np.empty(0, np.uint8) if self.own is None else self.own.pack(buffers)
        if len(self.roots) == 1:
            packed = memory.staging(self.starts[-1]) if self.own is None else own
            if cost.current(world.size).synchronized("broadcast", len(packed)):
                patterns.broadcast(world, packed, self.roots[0])
            else:
                world.comm.Bcast(packed, self.roots[0])
        else:
            packed = memory.staging(self.starts[-1])
            world.comm.Allgatherv(own, [packed, (self.lengths, self.starts[:-1])])
        for message in self.receives:
            message.unpack(into, packed[self.starts[message.peer] :])


class Demand(NamedTuple):
    """What the ranks want of one distributed array.

    `wanted(rank)` lists non-empty boxes, which may overlap. `readers(rank)` includes every rank
    that wants something that `rank` owns. Owners send from the slot `source`, if it is another.
    """

    slot: int
    facts: Facts
    wanted: Callable[[int], list[Box]]
    readers: Callable[[int], Iterable[int]]
    source: int | None = None


def satisfy(demands: Sequence[Demand], rank: int, size: int, dtypes: Sequence[np.dtype[Any]]) -> Exchange:
    """The exchange that brings each rank, from the owners, what it wants and does not have."""
    sends: Parcels = {}
    receives: Parcels = {}
    for slot, facts, wanted, readers, source in demands:
        if facts.home is None:
            continue
        mapping = facts.home.mapping
        replica = mapping.replica(rank)
        for box in facts.missing(rank, wanted(rank)):
            for owner in mapping.holders(box, replica):
                if (piece := mapping.share(owner, box)) is not None:
                    receives.setdefault(owner, []).append((slot, piece))
        owned = facts.home.owned(rank)
        for reader in readers(rank) if boxes.volume(owned) else ():
            if reader != rank and mapping.replica(reader) == replica:
                for box in facts.missing(reader, wanted(reader)):
                    if (piece := boxes.intersect(box, owned)) is not None:
                        sends.setdefault(reader, []).append((slot if source is None else source, piece))
    return Exchange(rank, size, dtypes, sends, receives)


def transposing(
    part: Callable[[int], Exchange], layouts: Iterable[Layout], size: int
) -> Callable[[int], Exchange]:
    """The parts of a reorganization between `layouts`, by MPI's all-to-all if the ranks have many peers.

    All ranks must choose alike, so they judge by rank 0, whose block is the largest unless blocks are cut.
    """
    mappings = [layout.mapping for layout in layouts]
    if size <= ALL_TO_ALL_PEERS or any(m.fixed or any(a.deal.cuts for _, a in m.split) for m in mappings):
        return part
    first, turns = part(0), 0
    nbytes = max(first.bytes, sum(message.length for message in first.receives))
    peers = min(len({message.peer for message in side}) for side in (first.sends, first.receives))
    if peers >= ALL_TO_ALL_PEERS and nbytes <= MAX_TURNS * BATCH_BYTES:
        # Peers lie at strides that divide the number of ranks, and must not all meet in one turn.
        least = min(-(-nbytes // ALL_TO_ALL_BYTES), MAX_TURNS)
        turns = next(count for count in itertools.count(least) if math.gcd(count, size) == 1)

    def collective(rank: int) -> Exchange:
        exchange = part(rank) if rank else first
        exchange.turns = turns
        return exchange

    return collective


def move(slot: int, facts: Facts, layout: Layout, within: Box) -> Demand:
    """The demand of the owners under a new layout for their parts of `within`."""

    def wanted(rank: int) -> list[Box]:
        share = layout.mapping.share(rank, within)
        return [] if share is None else [share]

    def readers(rank: int) -> list[int]:
        share = facts.home.mapping.share(rank, within) if facts.home else None
        return [] if share is None else layout.mapping.holders(share)

    return Demand(slot, facts, wanted, readers)


def staying(facts: Facts, layout: Layout, within: Box, rank: int) -> list[Box]:
    """What a rank need not be sent of its part of `within`, under a new layout."""
    kept = [share] if (share := layout.mapping.share(rank, within)) is not None else []
    assert facts.home is not None
    held = [facts.home.owned(rank), *(box for copy in facts.copies for box in copy.held(rank))]
    return [common for box in kept for other in held if (common := boxes.intersect(box, other)) is not None]


def gather(
    wanted: Sequence[tuple[int, Facts, list[Box]]], rank: int, size: int, dtypes: Sequence[np.dtype[Any]]
) -> Exchange:
    """The exchange that makes the same boxes of each (slot, facts, boxes) valid on every rank."""
    rounds: list[Parcels] = [{}]
    length = 0
    for slot, facts, asked in wanted:
        for box in facts.missing_somewhere(asked):
            assert facts.home is not None
            limit = MESSAGE_BYTES // facts.dtype.itemsize if size > 2 else facts.volume
            for slab in boxes.slabs(box, max(limit, 1)):
                length += (nbytes := boxes.volume(slab) * facts.dtype.itemsize)
                if size > 2 and length > MESSAGE_BYTES:
                    rounds.append({})
                    length = nbytes
                for owner in facts.home.mapping.holders(slab, replica=0):
                    if (piece := facts.home.mapping.share(owner, slab)) is not None:
                        rounds[-1].setdefault(owner, []).append((slot, piece))
    if size > 2:
        parts = [Collective(rank, size, dtypes, parcels) for parcels in rounds]
        return parts[0] if len(parts) == 1 else Rounds(rank, size, parts)
    own = rounds[0].pop(rank, None)
    return Exchange(rank, size, dtypes, {1 - rank: own} if own else {}, rounds[0])
