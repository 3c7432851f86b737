"""Putting a rank program together, and turning exchanges into its operations."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import accumulate

from hpfpy_runtime.data.boxes import Block, Box
from hpfpy_runtime.data.exchange import TAG, Collective, Exchange, Message, Rounds, batches
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.describe.kernel import Kernel
from hpfpy_runtime.program import operations as ops
from hpfpy_runtime.program.operations import Array, Local, Operation, Program


class Builder:
    def __init__(
        self, rank: int, size: int, operands: Iterable[Facts | Array], launches: Sequence[Kernel]
    ) -> None:
        self.rank, self.size, self.launches = rank, size, tuple(launches)
        self.operands = tuple([Array(operand.shape, operand.dtype) for operand in operands])
        self.locals: list[Local] = []
        self.stagings: list[int] = []
        self.room: list[tuple[int, list[Box], bool]] = []
        self.operations: list[Operation] = []

    def program(self) -> Program:
        return Program(
            self.rank,
            self.size,
            self.operands,
            tuple(self.locals),
            self.launches,
            tuple(self.stagings),
            tuple(self.room),
            tuple(self.operations),
        )

    def add(self, *operations: Operation) -> None:
        self.operations += operations

    def local(self, like: int, block: Block, ring: bool = False, over: int | None = None) -> int:
        """The slot of a new `Local`."""
        count = len(self.operands)
        self.locals.append(Local(like if like < count else self.locals[like - count].like, block, ring, over))
        return count + len(self.locals) - 1

    def staging(self, nbytes: int) -> int:
        assert nbytes < 1 << 31, "MPI's counts have 32 bits, so planners must split long messages"
        self.stagings.append(nbytes)
        return len(self.stagings) - 1

    def reserve(self, slot: int, wanted: list[Box], padded: bool = False) -> None:
        if wanted and slot < len(self.operands):
            self.room.append((slot, wanted, padded))

    def exchange(
        self,
        exchange: Exchange,
        meanwhile: Sequence[Operation] = (),
        op: str | None = None,
        pattern: str = "",
    ) -> None:
        """What arrives is stored, or combined by `op` in an order that depends only on the rank and sizes.

        `meanwhile` must leave alone what is received, and not write what is sent. A synchronized `pattern`,
        which all ranks must then use, takes the first message to and from each peer.
        """
        if isinstance(exchange, Rounds):
            self.add(*meanwhile)
            for part in exchange.parts:
                self.exchange(part, op=op)
            return
        for slot, wanted in (*exchange.read.items(), *exchange.written.items()):
            self.reserve(slot, wanted)
        if isinstance(exchange, Collective):
            self.add(*meanwhile)
            self._collective(exchange, pattern)
            return
        if exchange.turns and not pattern:
            self.add(*meanwhile)
            for sent, received in exchange.bundles():
                packed, staging = self.pack(sent.message), self.staging(received.message.length)
                self.add(ops.AllToAll(packed, sent.places, staging, received.places))
                self.add(ops.Unpack(received.message, staging, op))
            return
        rounds = exchange.batches
        if pattern:
            (sends, later_sends), (receives, later) = map(
                _first_and_rest, (exchange.sends, exchange.receives)
            )
            self._synchronized(pattern, sends, receives)
            rounds = batches(self.rank, self.size, later_sends, later)
        for sends, receives in rounds:
            incoming = [self.staging(message.length) for message in receives]
            outgoing = [self.staging(message.length) for message in sends]
            for message, staging in zip(receives, incoming, strict=True):
                self.add(ops.Receive(message, staging, TAG, direct=op is None))
            for message, staging in zip(sends, outgoing, strict=True):
                self.add(ops.Pack(message, staging, direct=True), ops.Send(staging, message.peer, TAG))
            self.add(*meanwhile, ops.Wait((*incoming, *outgoing)))
            self.add(*(ops.Unpack(*pair, op) for pair in zip(receives, incoming, strict=True)))
            meanwhile = ()
        self.add(*meanwhile)

    def pack(self, message: Message) -> int:
        """The staging that now has the message."""
        staging = self.staging(message.length)
        self.add(ops.Pack(message, staging))
        return staging

    def gather(self, own: Message | None, lengths: Sequence[int]) -> int:
        """The staging that now has the messages of all ranks."""
        part, whole = self.pack(own) if own else self.staging(0), self.staging(sum(lengths))
        self.add(ops.Gather(part, whole, tuple(lengths)))
        return whole

    def _synchronized(self, pattern: str, sends: list[Message], receives: list[Message]) -> None:
        outgoing = tuple((message.peer, self.pack(message)) for message in sends)
        incoming = tuple((message.peer, self.staging(message.length)) for message in receives)
        self.add(ops.Synchronized(pattern, outgoing, incoming))
        self.add(*(ops.Unpack(m, staging) for m, (_, staging) in zip(receives, incoming, strict=True)))

    def _collective(self, exchange: Collective, pattern: str) -> None:
        if len(exchange.roots) > 1:
            whole, starts = self.gather(exchange.own, exchange.lengths), [0, *accumulate(exchange.lengths)]
            self.add(*(ops.Unpack(m, whole, offset=starts[m.peer]) for m in exchange.receives))
        elif exchange.roots:
            (root,) = exchange.roots
            staging = self.pack(exchange.own) if exchange.own else self.staging(exchange.lengths[root])
            if pattern:
                sends = tuple((message.peer, staging) for message in exchange.sends)
                self.add(ops.Synchronized(pattern, sends, () if sends else ((root, staging),)))
            else:
                self.add(ops.Broadcast(staging, root))
            self.add(*(ops.Unpack(message, staging) for message in exchange.receives))


def _first_and_rest(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    first = {message.peer: message for message in reversed(messages)}
    return list(first.values()), [message for message in messages if message is not first[message.peer]]
