"""Carrying out one rank's actions."""

from __future__ import annotations

import mmap
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes, memory
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.job.world import World, flag
from hpfpy_runtime.plan.tasks.program import Action, Forward, Free, Message, Post, Run, Send, Unpack

FIRST_TAG = 1024
"""A rank gets at most one message from a tile, so the tile's number makes a unique tag."""

Packed = NDArray[np.uint8]


def execute(
    actions: Sequence[Action], world: World, buffers: Sequence[Buffer], kernel: Callable[[bytes], int]
) -> tuple[int, float]:
    """Return the first status that is not 0, and the seconds spent in the kernel. Collective.

    After a failure no more tiles run, but messages still flow, so that no other rank is left waiting.
    """
    comm = world.comm
    start_sending = comm.Issend if flag("HPFPY_SYNCHRONOUS_SENDS") else comm.Isend
    sending: list[tuple[Any, Packed]] = []
    receiving: dict[int, tuple[Any, Packed]] = {}
    status, computing = 0, 0.0
    for action in actions:
        match action:
            case Run(_, box):
                started = time.perf_counter()
                status = status or kernel(box)
                computing += time.perf_counter() - started
                # MPI moves data only while it is called.
                sending = [pending for pending in sending if not pending[0].Test()]
                any(not request.Test() for request, _ in receiving.values())
            case Send(message, peers) | Forward(message, peers):
                if isinstance(action, Send):
                    packed = memory.staging(message.nbytes)
                    for stored, copy in _blocks(message, buffers, packed):
                        copy[...] = stored
                else:
                    request, packed = receiving[message.tile]
                    request.Wait()
                sending += [(start_sending(packed, peer, FIRST_TAG + message.tile), packed) for peer in peers]
            case Post(message, peer):
                packed = memory.staging(message.nbytes)
                receiving[message.tile] = comm.Irecv(packed, peer, FIRST_TAG + message.tile), packed
            case Unpack(message):
                request, packed = receiving.pop(message.tile)
                request.Wait()
                for stored, copy in _blocks(message, buffers, packed):
                    stored[...] = copy
            case Free(slot, rows):
                _free(buffers[slot], rows)
    for request, _ in sending:
        request.Wait()
    return status, computing


def _blocks(
    message: Message, buffers: Sequence[Buffer], packed: Packed
) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
    """Each block of a message, in its buffer and in the message."""
    offset = 0
    for slot, block in message.parcel:
        storage = buffers[slot].storage
        assert storage is not None
        copy: NDArray[Any] = np.ndarray(boxes.shape_of(block), buffers[slot].dtype, packed, offset)
        yield storage.view(block), copy
        offset += copy.nbytes


def _free(buffer: Buffer, rows: range) -> None:
    """Give the system back the pages that hold nothing but these rows."""
    storage = buffer.storage
    if storage is not None and storage.pages is not None:
        start, stop = (
            storage.pages.offset + (row - storage.origin[0]) * storage.array.strides[0]
            for row in (rows.start, rows.stop)
        )
        start, stop = start + -start % mmap.PAGESIZE, stop - stop % mmap.PAGESIZE
        if start < stop:
            storage.pages.map.madvise(mmap.MADV_DONTNEED, start, stop - start)
