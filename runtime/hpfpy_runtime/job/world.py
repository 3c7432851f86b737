"""The ranks that compiled code runs on, and what they count."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from hpfpy_runtime.job import agreement, launch, node, startup

if TYPE_CHECKING:
    from mpi4py import MPI


def flag(name: str) -> bool:
    """Whether the environment variable `name` is switched on."""
    return os.environ.get(name, "").strip().lower() not in ("", "0", "false", "no", "off")


@dataclass(slots=True)
class Counts:
    """Running totals of one rank."""

    messages: int = 0
    bytes: int = 0
    reorganizations: int = 0
    interpreted: int = 0


class World:
    """A group of ranks, with a private communicator and the state that other layers keep for it.

    `comm` is None in a dry run (see `pretend`). A collective operation that users call should begin with
    `agreement.require_same`, which also notices ranks that have left the program.
    """

    def __init__(self, comm: MPI.Intracomm | None, rank: int, size: int, counts: Counts) -> None:
        self.comm: Any = comm
        self.rank = rank
        self.size = size
        self.counts = counts
        self.force_parallel = flag("HPFPY_FORCE_PARALLEL")
        self.caches: dict[Any, Any] = {}

    def close(self) -> None:
        """Close the cached values that can be closed, newest first, and free the communicator."""
        while self.caches:
            _, value = self.caches.popitem()
            if hasattr(value, "close"):
                value.close()
        if self in live:
            live.remove(self)
            self.comm.Free()

    def __repr__(self) -> str:
        return f"<World: rank {self.rank} of {self.size}>"


class _Unstarted:
    """The communicator of a process that is alone. MPI, which is slow to start, waits for its first use."""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._comm, name)

    @cached_property
    def _comm(self) -> MPI.Intracomm:
        return adopt(startup.start().Dup()).comm  # type: ignore[no-any-return]


live: list[World] = []
"""Every World that holds a communicator, oldest first."""

_entered: list[World] = []
# Shared by all real Worlds, so that `stats` sees through `use`.
_counts = Counts()


def current() -> World:
    """The World of the innermost `use`, else of the whole job. Collective the first time."""
    return _entered[-1] if _entered else whole_job()


@cache
def whole_job() -> World:
    """The World of all ranks. Starts MPI if need be; collective the first time."""
    if "mpi4py.MPI" not in sys.modules and launch.is_alone():
        return World(_Unstarted(), 0, 1, _counts)  # type: ignore[arg-type]
    # Nonblocking, to match the attempt of a rank that is already leaving (see `faults`).
    comm, request = startup.start().Idup()
    request.Wait()
    everyone = adopt(comm)
    _survey(everyone)
    return everyone


def _survey(everyone: World) -> None:
    if everyone.size > 1:
        agreement.call_roll(everyone, b"start")  # A rank that is leaving answers this, and nothing else.
        node.survey(everyone.comm)


def adopt(comm: MPI.Intracomm) -> World:
    """The World of a communicator that nobody else uses, and that it will free."""
    world = World(comm, comm.Get_rank(), comm.Get_size(), _counts)
    live.append(world)
    return world


@cache
def _world_key() -> int:
    """The MPI attribute that ties a World to a user's communicator, so that both are freed together."""
    from mpi4py import MPI

    return MPI.Comm.Create_keyval(delete_fn=lambda comm, key, world: world.close())


def _world_of(comm: MPI.Intracomm) -> World:
    everyone = startup.start()
    from mpi4py import MPI

    if isinstance(comm, MPI.Comm) and comm == MPI.COMM_NULL:
        raise ValueError("rt.use() got MPI.COMM_NULL: only the members of a communicator can use it")
    if not isinstance(comm, MPI.Intracomm):
        raise TypeError(f"rt.use() takes an mpi4py intracommunicator, not {type(comm).__name__}")
    if comm == everyone:
        return whole_job()
    world = comm.Get_attr(_world_key())
    if not isinstance(world, World):
        world = adopt(comm.Dup())
        comm.Set_attr(_world_key(), world)
        if world.size == everyone.Get_size():
            _survey(world)
    return world


@contextmanager
def enter(world: World) -> Iterator[World]:
    """Make `world` the current one inside the block."""
    _entered.append(world)
    try:
        yield world
    finally:
        _entered.pop()


@contextmanager
def use(comm: MPI.Intracomm) -> Iterator[None]:
    """Run compiled calls and make DistArrays on the ranks of `comm`. Collective over `comm`.

    Messages travel on a duplicate, so they never meet the caller's own. The duplicate, its cached plans
    and its DistArrays serve every later `use(comm)`, until `comm` is freed.
    """
    with enter(_world_of(comm)):
        yield


@contextmanager
def pretend(size: int, rank: int = 0) -> Iterator[World]:
    """Act as one of `size` ranks without MPI, to plan a run that does not take place."""
    world = World(None, rank, size, Counts())
    try:
        with enter(world):
            yield world
    finally:
        world.close()


@contextmanager
def alone() -> Iterator[World]:
    """Act as the only rank, unknown to the others."""
    with enter(World(_Unstarted(), 0, 1, _counts)) as world:  # type: ignore[arg-type]
        yield world


def _position() -> tuple[int, int]:
    if not _entered and "mpi4py.MPI" in sys.modules:
        # A program that started MPI itself may ask on some ranks only, so nothing collective happens here.
        everyone = startup.start()
        return everyone.Get_rank(), everyone.Get_size()
    world = current()
    return world.rank, world.size


def rank() -> int:
    """This process's number, from 0, among the ranks in use."""
    return _position()[0]


def size() -> int:
    """The number of ranks in use."""
    return _position()[1]


class Stats:
    """What this rank did inside a `with rt.stats()` block: live within it, frozen after it."""

    def __init__(self, counts: Counts) -> None:
        self._start = replace(counts)
        self._end = counts

    def __enter__(self) -> Stats:
        self._start = replace(self._end)
        return self

    def __exit__(self, *exception: object) -> None:
        self._end = replace(self._end)

    @property
    def messages(self) -> int:
        """Messages of array data sent to other ranks."""
        return self._end.messages - self._start.messages

    @property
    def bytes(self) -> int:
        """Bytes of array data sent to other ranks, in collectives too."""
        return self._end.bytes - self._start.bytes

    @property
    def reorganizations(self) -> int:
        """Changes of an array's layout."""
        return self._end.reorganizations - self._start.reorganizations

    @property
    def interpreted(self) -> int:
        """Statements that NumPy ran on gathered data."""
        return self._end.interpreted - self._start.interpreted

    def __repr__(self) -> str:
        return (
            f"Stats(messages={self.messages}, bytes={self.bytes}, "
            f"reorganizations={self.reorganizations}, interpreted={self.interpreted})"
        )


def stats() -> Stats:
    """Count this rank's traffic inside a `with` block. Blocks nest. Not collective."""
    return Stats(_entered[-1].counts if _entered else _counts)
