"""A rank program: all that one rank does for a chain of launches or a graph of tiles, as a value.

It names arrays by slot, and holds no addresses, scalars or MPI objects. The slots after those of the
operands are the program's own `locals`. Messages pass through numbered stagings, which last from the first
operation that names them to the last.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.data.boxes import Block, Box, Coordinates
from hpfpy_runtime.data.exchange import Message, Places
from hpfpy_runtime.describe.kernel import Kernel

CALLEE, DISCARDED, BOX = range(3)
"""The columns of a table of calls. The box takes two for each dim, its start and its stop."""


class Fill(NamedTuple):
    """A kernel that sets its one operand to a value."""

    value: Any


class Fold(NamedTuple):
    """A kernel that combines its second operand into its first by `op`, or copies it if there is none."""

    op: str | None


class Callee(NamedTuple):
    """A kernel on the arrays in `slots`, with the sizes and scalars of a `launch`, for boxes of `dims` dims.

    With a `level`, it is that kernel of the region's inspector.
    `by_owner` picks the region's kernel of that name.
    """

    kernel: Kernel | Fill | Fold
    slots: tuple[int, ...]
    dims: int
    launch: int = 0
    level: int = 0
    by_owner: bool = False


class Tasks(NamedTuple):
    """Task t makes the calls from `starts[t]` to `starts[t + 1]`, by preference on the thread `homes[t]`.

    Each row of `edges` is a task, and a later one that waits for it. No other order may be relied on.
    """

    starts: Sequence[int] | Coordinates
    homes: Sequence[int] | Coordinates
    edges: Coordinates | None = None


class Run(NamedTuple):
    """Make the kernel calls that are the rows of a table: in order, or in `tasks` that threads share.

    The results of a DISCARDED call are not counted, since another rank runs its positions too.
    """

    callees: tuple[Callee, ...]
    calls: Coordinates
    tasks: Tasks | None = None

    def boxes(self, rows: slice = slice(None)) -> Iterator[tuple[Callee, Block]]:
        for row in self.calls[rows].tolist():
            callee = self.callees[row[CALLEE]]
            yield callee, tuple(map(range, row[BOX::2], row[BOX + 1 :: 2]))[: callee.dims]


class Touch(NamedTuple):
    """An access to the distributed array in `slot`, whose subscripts are those of a measure from `first` on.

    Each row of `parts` is a rank, ascending, then the start and stop of each axis of a block that it owns.
    If the access `is_uniform`, every rank that has positions reads the same elements.
    """

    slot: int
    first: int
    parts: Coordinates
    is_uniform: bool


class Spread(NamedTuple):
    """Call a region's kernel on its space, which is measured from the sizes as the program runs.

    It is cut along `dim`, unless that is -1, for up to so many `threads` of `least` operations or more.
    Each gets up to `each` tasks of at least `grain` operations. With an `anchor`, a rank runs only the
    positions at which that falls in its own parts. The elements of the `reads` first come from their owners.
    The measure gives so many `subscripts`.
    """

    callee: Callee
    dim: int
    threads: int
    least: int
    each: int
    grain: int
    subscripts: int = 0
    anchor: Touch | None = None
    reads: tuple[Touch, ...] = ()


class Pack(NamedTuple):
    """If `direct`, the elements are not written before the next `Wait`, so they may be sent as they lie."""

    message: Message
    staging: int
    direct: bool = False


class Send(NamedTuple):
    staging: int
    peer: int
    tag: int


class Receive(NamedTuple):
    """Start to receive from the message's peer. If `direct`, the elements may arrive in their array."""

    message: Message
    staging: int
    tag: int
    direct: bool = False


class Wait(NamedTuple):
    """Until all that has been started on some stagings is done."""

    stagings: tuple[int, ...]


class Unpack(NamedTuple):
    """Store a message that lies at `offset` bytes, or combine it with the elements by `op`."""

    message: Message
    staging: int
    op: str | None = None
    offset: int = 0


class Reset(NamedTuple):
    """Set the elements of a message to the value that `op` leaves others unchanged with."""

    message: Message
    op: str


class Broadcast(NamedTuple):
    staging: int
    root: int


class Gather(NamedTuple):
    """Every rank gets the `part` of every rank, one after another."""

    part: int
    staging: int
    lengths: tuple[int, ...]


class AllToAll(NamedTuple):
    """MPI's all-to-all, from and to places in two stagings. All ranks take part."""

    outgoing: int
    sends: Places
    incoming: int
    receives: Places


class Synchronized(NamedTuple):
    """Messages, as (peer, staging), that go by one of the synchronized patterns. All ranks take part."""

    pattern: str
    sends: tuple[tuple[int, int], ...]
    receives: tuple[tuple[int, int], ...]


class Reduce(NamedTuple):
    """Combine the results and the statuses of all ranks, in the order of the ranks."""


class Free(NamedTuple):
    """Give back the memory of some rows of an array."""

    slot: int
    rows: range


Operation = (
    Run
    | Spread
    | Pack
    | Send
    | Receive
    | Wait
    | Unpack
    | Reset
    | Broadcast
    | Gather
    | AllToAll
    | Synchronized
    | Reduce
    | Free
)


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype[Any]


class Local(NamedTuple):
    """Undefined room for a `block` of an array like that in the slot `like`.

    If it is a `ring`, it has a power of two of rows, from 0, and row i is kept at i modulo their number.
    It may lie `over` the slot of an earlier local of the same size, which is not used any more.
    """

    like: int
    block: Block
    ring: bool = False
    over: int | None = None


class Program(NamedTuple):
    """`launches` supply sizes and scalars, and the last has the results. `stagings` are lengths in bytes.

    `room` lists, by slot, boxes that must have storage beforehand, and whether its rows are best padded.
    """

    rank: int
    size: int
    operands: tuple[Array, ...]
    locals: tuple[Local, ...]
    launches: tuple[Kernel, ...]
    stagings: tuple[int, ...]
    room: tuple[tuple[int, list[Box], bool], ...]
    operations: tuple[Operation, ...]

    def array(self, slot: int) -> Array:
        count = len(self.operands)
        return self.operands[slot if slot < count else self.locals[slot - count].like]

    @property
    def is_compiled(self) -> bool:
        """Whether its kernels are C, and so come with the executor."""
        return bool(self.launches) and not self.launches[-1].interpreted


def stagings_of(operation: Operation) -> Sequence[int]:
    match operation:
        case Wait():
            return operation.stagings
        case Gather():
            return operation.part, operation.staging
        case AllToAll():
            return operation.outgoing, operation.incoming
        case Synchronized():
            return [staging for _, staging in operation.sends + operation.receives]
        case Pack() | Send() | Receive() | Unpack() | Broadcast():
            return (operation.staging,)
    return ()
