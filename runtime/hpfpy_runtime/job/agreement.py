"""Making ranks agree: on the operation they are in, and on its errors.

Every collective operation that users call opens with a roll call, one small reduction of a fixed shape.
A rank that leaves the program answers one more roll call, with a flag set. Ranks that wait for it in an
operation therefore learn that it will never come, instead of hanging.
"""

from __future__ import annotations

import pickle
import time
from array import array
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from hashlib import blake2b
from typing import Any, Protocol, TypeVar

T = TypeVar("T")

_ABSENT = -(2**62)

# How long a rank waits for the one that should report a fault and end the job.
PATIENCE = 10.0

SPIN_SECONDS = 0.002
"""After this wait an idle rank sleeps, and so leaves its core to rank 0's libraries and C compiler."""


class Ranks(Protocol):
    """What these functions need of a World."""

    comm: Any
    rank: int
    size: int


@cache
def _mpi() -> Any:
    from mpi4py import MPI

    return MPI


class RollCall:
    """One nonblocking reduction, after which all ranks know whether they gave the same `topic`.

    A rank may also raise its hand. From a rank that is `leaving` the program, that means it has failed.
    """

    __slots__ = ("_votes", "request", "world")

    def __init__(self, world: Ranks, topic: bytes, leaving: bool = False, raised: bool = False) -> None:
        mpi = _mpi()
        self.world = world
        digest = int.from_bytes(blake2b(topic, digest_size=7).digest())
        # Under MAX, a value beside its negation yields both extremes, and a negated rank the lowest one.
        hand = -world.rank if raised else _ABSENT
        farewell = -world.rank - (0 if raised else world.size) if leaving else _ABSENT
        self._votes = array("q", (digest, -digest, hand, farewell, not leaving))
        self.request = world.comm.Iallreduce(mpi.IN_PLACE, (self._votes, mpi.INT64_T), mpi.MAX)

    @property
    def unanimous(self) -> bool:
        return self._votes[0] == -self._votes[1]

    @property
    def first_raised(self) -> int | None:
        """The lowest rank that raised its hand."""
        return None if self._votes[2] == _ABSENT else -self._votes[2]

    @property
    def speaker(self) -> int | None:
        """Of the ranks that are leaving, the lowest that failed, else the lowest."""
        return None if self._votes[3] == _ABSENT else -self._votes[3] % self.world.size

    @property
    def anyone_staying(self) -> bool:
        return bool(self._votes[4])


def wait_idly(request: Any) -> None:
    start = time.perf_counter()
    while not request.Test():
        if (waited := time.perf_counter() - start) > SPIN_SECONDS:
            time.sleep(min(waited / 20, 0.005))


def call_roll(world: Ranks, topic: bytes, raised: bool = False) -> RollCall:
    """Wait for all ranks of a World with a communicator. Collective."""
    roll = RollCall(world, topic, raised=raised)
    roll.request.Wait()
    if roll.speaker is not None:
        # That rank knows why it left, and is about to say so and end the job.
        time.sleep(PATIENCE)
        world.comm.Abort(1)
    return roll


def same(world: Ranks, topic: bytes) -> bool:
    """Whether all ranks passed the same bytes. Collective: one small reduction, none on a single rank."""
    return world.size == 1 or world.comm is None or call_roll(world, topic).unanimous


def require_same(world: Ranks, operation: str) -> None:
    """Raise ValueError on every rank unless all describe their `operation` alike. Collective."""
    any_rank(world, operation, False)


def any_rank(world: Ranks, operation: str, condition: bool) -> bool:
    """`require_same`, which also tells whether `condition` holds on any rank. Collective."""
    if world.size == 1 or world.comm is None:
        return condition
    roll = call_roll(world, operation.encode(errors="replace"), condition)
    if roll.unanimous:
        return roll.first_raised is not None
    operations = world.comm.allgather(operation)
    other = next(rank for rank, theirs in enumerate(operations) if theirs != operations[0])
    raise ValueError(
        "a collective call must be the same on every rank, but they differ: "
        f"rank 0 called {operations[0]}, rank {other} called {operations[other]}"
    )


@contextmanager
def shared_errors(world: Ranks) -> Iterator[None]:
    """Raise on every rank the exception of the lowest rank whose block raised one. Collective.

    The block itself must not communicate.
    """
    if world.size == 1 or world.comm is None:
        yield
        return
    failure: Exception | None = None
    try:
        yield
    except Exception as error:
        failure = error
    culprit = call_roll(world, b"shared errors", raised=failure is not None).first_raised
    if culprit is None:
        return
    if failure is not None and culprit == world.rank:
        world.comm.bcast(_portable(failure), root=culprit)
        raise failure
    raise world.comm.bcast(None, root=culprit)


def on_first_rank(world: Ranks, action: Callable[[], T]) -> T:
    """Run `action` once, and give every rank its result or its exception. Collective."""
    if world.size == 1 or world.comm is None:
        return action()
    with shared_errors(world):
        result = action() if world.rank == 0 else None
    shared: T = broadcast(world, result)
    return shared


def broadcast(world: Ranks, value: Any, root: int = 0) -> Any:
    """`root`'s value on every rank; on `root` the very object. Collective.

    Unlike `comm.bcast`, this passes 2 GiB on an MPI with 32-bit counts, and sends arrays without a copy.
    """
    from mpi4py.util import pkl5

    received = pkl5.Intracomm(world.comm).bcast(value, root)
    return value if world.rank == root else received


def _portable(error: Exception) -> Exception:
    """`error` if it survives pickling, else a RuntimeError with its text."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
