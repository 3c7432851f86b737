"""Which ranks share this node, and how its cores divide among them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence, Set
from typing import TYPE_CHECKING, NamedTuple

from hpfpy_runtime.job import launch

if TYPE_CHECKING:
    from mpi4py import MPI


class Node(NamedTuple):
    ranks: int
    """How many ranks of the job run here, this one included."""
    cores: int
    """This rank's share of the cores; at least 1. Ranks may get different shares."""


_surveyed: list[Node] = []


def current() -> Node:
    """What MPI said, once a World of all ranks exists; until then, what the launcher says. Not collective."""
    if _surveyed:
        return _surveyed[-1]
    job = launch.detect()
    ranks = (job.ranks_on_node or job.size) if job else 1
    return Node(ranks, max(1, min(launch.node_cores() // ranks, launch.cores())))


def survey(everyone: MPI.Intracomm) -> None:
    """Ask MPI. Collective over a communicator that has all ranks of the job."""
    from mpi4py import MPI

    here = everyone.Split_type(MPI.COMM_TYPE_SHARED)
    assert isinstance(here, MPI.Intracomm)
    bindings = here.allgather(mine := launch.cpus())
    here.Free()
    _surveyed[:] = [Node(len(bindings), share(mine, bindings))]


def share(mine: Set[int], bindings: Sequence[Set[int]]) -> int:
    """How many CPUs fall to a rank bound to `mine`, if each is divided among the ranks that may use it."""
    from fractions import Fraction

    users = Counter(cpu for binding in bindings for cpu in binding)
    return max(1, int(sum(Fraction(1, users[cpu]) for cpu in mine)))
