"""The operations that Python carries out.

The executor leaves it synchronized patterns, all-to-alls and the freeing of pages. A program whose kernel is
a library call, such as BLAS, has no C and so no executor: Python steps through all of it.
"""

from __future__ import annotations

import mmap
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes, exchange, memory
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.describe.kernel import Kernel
from hpfpy_runtime.job.world import World
from hpfpy_runtime.machine import patterns
from hpfpy_runtime.program import operations as ops
from hpfpy_runtime.program.operations import Program
from hpfpy_runtime.program.reductions import UFUNCS

Packed = NDArray[np.uint8]


def together(
    world: World, operation: ops.Synchronized | ops.AllToAll, staging: Callable[[int], Packed]
) -> None:
    if isinstance(operation, ops.AllToAll):
        outgoing, incoming = staging(operation.outgoing), staging(operation.incoming)
        exchange.all_to_all(world, outgoing, operation.sends, incoming, operation.receives)
        return
    sends, receives = (
        {peer: staging(k) for peer, k in side} for side in (operation.sends, operation.receives)
    )
    if operation.pattern == "broadcast":
        (root, packed), *_ = receives.items() or [(world.rank, packed) for packed in sends.values()]
        patterns.broadcast(world, packed, root)
    else:
        (patterns.shift if operation.pattern == "shift" else patterns.exchange)(world, sends, receives)


def free(buffer: Buffer, rows: range) -> None:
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


def _slots(operation: ops.Operation) -> list[int]:
    match operation:
        case ops.Run(callees):
            return [slot for callee in callees for slot in callee.slots]
        case ops.Pack(message) | ops.Receive(message) | ops.Unpack(message):
            return [piece.slot for piece in message.pieces]
    return []


class Stepper:
    """One run of a program of library calls. It spent `computing` seconds in them, until `computed_until`."""

    def __init__(
        self, program: Program, world: World, buffers: Sequence[Buffer], values: Sequence[bytes]
    ) -> None:
        self.program, self.world, self.values = program, world, values
        self.buffers = [*buffers, *(Buffer(*program.operands[local.like]) for local in program.locals)]
        self.blocks = {slot: local.block for slot, local in enumerate(program.locals, len(buffers))}
        self.stagings: dict[int, Packed] = {}
        self.in_place: set[int] = set()
        self.requests: dict[int, list[Any]] = {}
        self.computing, self.computed_until = 0.0, time.perf_counter()

    def run(self) -> None:
        operations = self.program.operations
        last = {
            staging: k for k, operation in enumerate(operations) for staging in ops.stagings_of(operation)
        }
        final = {slot: k for k, operation in enumerate(operations) for slot in _slots(operation)}
        for number, operation in enumerate(operations):
            # The program's own arrays have memory only from their first use to their last.
            own = self.blocks.keys() & _slots(operation)
            for slot in own:
                if self.buffers[slot].storage is None and boxes.volume(self.blocks[slot]):
                    self.buffers[slot].reserve([self.blocks[slot]])
            self._step(operation)
            for slot in own:
                if final[slot] == number:
                    self.buffers[slot].storage = None
            for staging in ops.stagings_of(operation):
                if last[staging] == number:
                    self.stagings.pop(staging, None)

    def _staging(self, number: int) -> Packed:
        if number not in self.stagings:
            self.stagings[number] = memory.staging(self.program.stagings[number])
        return self.stagings[number]

    def _step(self, operation: ops.Operation) -> None:
        comm, buffers = self.world.comm, self.buffers
        match operation:
            case ops.Run():
                started = time.perf_counter()
                for callee, box in operation.boxes():
                    self._call(callee, box)
                self.computed_until = time.perf_counter()
                self.computing += self.computed_until - started
            case ops.Pack(message, staging, direct):
                source = message.in_place(buffers) if direct else None
                self.stagings[staging] = message.pack(buffers) if source is None else source
            case ops.Send(staging, peer, tag):
                self.requests.setdefault(staging, []).append(comm.Isend(self.stagings[staging], peer, tag))
            case ops.Receive(message, staging, tag, direct):
                if direct and (target := message.in_place(buffers)) is not None:
                    self.stagings[staging] = target
                    self.in_place.add(staging)
                self.requests[staging] = [comm.Irecv(self._staging(staging), message.peer, tag)]
            case ops.Wait(stagings):
                for request in [request for k in stagings for request in self.requests.pop(k, ())]:
                    request.Wait()
            case ops.Unpack(message, staging, op, offset):
                if staging not in self.in_place:
                    message.unpack(buffers, self.stagings[staging][offset:], UFUNCS.get(op or ""))
            case ops.Broadcast(staging, root):
                comm.Bcast(self._staging(staging), root)
            case ops.Gather(part, staging, lengths):
                comm.Allgatherv(self._staging(part), [self._staging(staging), list(lengths)])
            case ops.Synchronized() | ops.AllToAll():
                together(self.world, operation, self._staging)
            case _:
                raise AssertionError(f"{operation} is for compiled kernels")

    def _call(self, callee: ops.Callee, box: boxes.Block) -> None:
        kernel, operands = callee.kernel, tuple([self.buffers[slot] for slot in callee.slots])
        match kernel:
            case ops.Fill(value):
                operands[0].view(box)[...] = value
            case ops.Fold(None):
                operands[0].view(box)[...] = operands[1].view(box)
            case ops.Fold(str(op)):
                with np.errstate(all="ignore"):
                    UFUNCS[op](target := operands[0].view(box), operands[1].view(box), out=target)
            case Kernel():
                kernel.function(box, operands, kernel.values.unpack(self.values[callee.launch]))
