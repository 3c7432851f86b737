"""Communication patterns that synchronize first, after Seidel and Davis.

Data are sent only once their receive is posted, so they never wait in MPI's buffers, and the ranks
do not compete for links out of step. `Machine.synchronized` says where calibration found that this
pays. All are collective, take contiguous arrays, and leave the counting of traffic to the caller.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.job.world import World
from hpfpy_runtime.machine import clock

_READY, _DATA = 32001, 32002
_NOTHING = np.zeros(0, np.uint8)

Messages = Mapping[int, NDArray[Any]]


def shift(world: World, sends: Messages, receives: Messages) -> None:
    """Post the receives, then send at one instant on all ranks. Both map a peer to its message.

    Every rank must call this, also one with nothing to move.
    """
    instant = clock.of(world)
    requests = [world.comm.Irecv(buffer, peer, _DATA) for peer, buffer in receives.items()]
    instant.synchronize()
    requests += [world.comm.Isend(buffer, peer, _DATA) for peer, buffer in sends.items()]
    _wait(requests)


def partners(rank: int, size: int, step: int) -> tuple[int, int]:
    """The destination and the source of a rank in `step` of a complete exchange, from 0 to `size` - 1."""
    if size & (size - 1) == 0:
        return rank ^ step, rank ^ step
    return (rank + step) % size, (rank - step) % size


def exchange(world: World, sends: Messages, receives: Messages) -> None:
    """A complete exchange, one partner at a time. Peers that are left out exchange nothing."""
    comm = world.comm
    for step in range(world.size):
        destination, source = partners(world.rank, world.size, step)
        requests = []
        if source in receives:
            requests = [comm.Irecv(receives[source], source, _DATA), comm.Isend(_NOTHING, source, _READY)]
        if destination in sends:
            comm.Recv(_NOTHING, destination, _READY)
            requests.append(comm.Isend(sends[destination], destination, _DATA))
        _wait(requests)


def broadcast(world: World, buffer: NDArray[Any], root: int) -> None:
    """Broadcast in place down a binomial tree, each rank telling its parent when it is ready."""
    comm, size = world.comm, world.size
    place = (world.rank - root) % size
    if place:
        parent = (world.rank - (1 << place.bit_length() - 1)) % size
        _wait([comm.Irecv(buffer, parent, _DATA), comm.Isend(_NOTHING, parent, _READY)])
    for level in range(place.bit_length(), (size - 1).bit_length()):
        if place + (1 << level) < size:
            child = (world.rank + (1 << level)) % size
            comm.Recv(_NOTHING, child, _READY)
            comm.Send(buffer, child, _DATA)


def _wait(requests: list[Any]) -> None:
    for request in requests:
        request.Wait()
