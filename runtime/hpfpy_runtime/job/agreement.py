"""Making ranks agree: on the operation they are in, and on its errors.

Every collective operation that users call opens with a roll call, one small reduction of a fixed shape.
A rank that leaves the program answers one more roll call, with a flag set. Ranks that wait for it in an
operation therefore learn that it will never come, instead of hanging.
"""

from __future__ import annotations

import pickle
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hpfpy_runtime.job.world import World

_ABSENT = -(2**62)


class RankLeft(RuntimeError):
    """A collective operation cannot finish, because one of its ranks has left the program."""


class RollCall:
    """One nonblocking reduction, after which all ranks know whether they gave the same `topic`."""

    def __init__(self, world: World, topic: bytes, leaving: bool = False, raised: bool = False) -> None:
        from mpi4py import MPI

        digest = int.from_bytes(blake2b(topic, digest_size=7).digest())
        # Under MAX, a value beside its negation yields both extremes, and a negated rank the lowest one.
        me = -world.rank
        self._votes = array(
            "q", (digest, -digest, me if leaving else _ABSENT, me if raised else _ABSENT, not leaving)
        )
        self.request = world.comm.Iallreduce(MPI.IN_PLACE, (self._votes, MPI.INT64_T), MPI.MAX)

    @property
    def unanimous(self) -> bool:
        return self._votes[0] == -self._votes[1]

    @property
    def first_leaving(self) -> int | None:
        """The lowest rank that is leaving the program."""
        return None if self._votes[2] == _ABSENT else -self._votes[2]

    @property
    def first_raised(self) -> int | None:
        """The lowest rank that raised its hand."""
        return None if self._votes[3] == _ABSENT else -self._votes[3]

    @property
    def anyone_staying(self) -> bool:
        return bool(self._votes[4])


def call_roll(world: World, topic: bytes, raised: bool = False) -> RollCall:
    """Wait for all ranks of a World with a communicator. Collective."""
    roll = RollCall(world, topic, raised=raised)
    roll.request.Wait()
    if roll.first_leaving is not None:
        raise RankLeft(f"rank {roll.first_leaving} left the program while others still need it")
    return roll


def same(world: World, topic: bytes) -> bool:
    """Whether all ranks passed the same bytes. Collective: one small reduction, none on a single rank."""
    return world.size == 1 or world.comm is None or call_roll(world, topic).unanimous


def require_same(world: World, operation: str) -> None:
    """Raise ValueError on every rank unless all describe their `operation` alike. Collective."""
    if same(world, operation.encode(errors="replace")):
        return
    operations = world.comm.allgather(operation)
    other = next(rank for rank, theirs in enumerate(operations) if theirs != operations[0])
    raise ValueError(
        "a collective call must be the same on every rank, but they differ: "
        f"rank 0 called {operations[0]}, rank {other} called {operations[other]}"
    )


@contextmanager
def shared_errors(world: World) -> Iterator[None]:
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


def _portable(error: Exception) -> Exception:
    """`error` if it survives pickling, else a RuntimeError with its text."""
    try:
        pickle.loads(pickle.dumps(error))
    except Exception:
        return RuntimeError(f"{type(error).__name__}: {error}")
    return error
