"""A rank program as the words that the executor reads (see executor.h and executor.c)."""

from __future__ import annotations

import bisect
import enum
import itertools
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import boxes, storage
from hpfpy_runtime.data.exchange import Message
from hpfpy_runtime.describe.kernel import Kernel, RegionKernel, address_of
from hpfpy_runtime.execute.results import RESULT_BYTES, Results
from hpfpy_runtime.program import operations as ops
from hpfpy_runtime.program.operations import Callee, Local, Operation, Program, Run
from hpfpy_runtime.program.reductions import neutral

Code = enum.IntEnum(
    "Code",
    "END RUN SPREAD PACK UNPACK RESET RECEIVE SEND WAIT PROGRESS BROADCAST GATHER REDUCE YIELD",
    start=0,
)
FROM_OPERANDS, FROM_VALUES, FROM_ARENA, CONSTANT = range(4)
FILL, FOLD = range(2)
OPS = (None, "sum", "prod", "min", "max", "and", "or", "xor", "last")
_ON_TRUTH_VALUES: dict[str | None, str] = {"sum": "or", "max": "or", "prod": "and", "min": "and"}
_KINDS = {"i": 0, "u": 1, "f": 2, "c": 3}

LINE = 64
MAX_PROBES = 8

Word = tuple[int, int]
"""An argument of a kernel: where it comes from, and its number there, its offset or its value."""


def words_of(ndim: int) -> int:
    """How many arguments describe an array."""
    return 1 if ndim < 2 else ndim + 1


def combiner(op: str | None, dtype: np.dtype[Any]) -> tuple[int, int, int]:
    op = _ON_TRUTH_VALUES.get(op, op) if dtype.kind == "b" else op
    return OPS.index("last" if op == "same" else op), _KINDS.get(dtype.kind, _KINDS["u"]), dtype.itemsize


def _value(value: Any, dtype: np.dtype[Any]) -> tuple[int, ...]:
    return struct.unpack("2q", np.array(value, dtype).tobytes().ljust(16, b"\0"))


def _numbered(source: int, counts: Sequence[int]) -> list[list[Word]]:
    ends = itertools.pairwise([0, *itertools.accumulate(counts)])
    return [[(source, k) for k in range(*pair)] for pair in ends]


class _Arena:
    """Offsets into a block of memory of `size` bytes, each the lowest that is free."""

    def __init__(self) -> None:
        self.size = 0
        self._taken: list[tuple[int, int]] = []

    def take(self, nbytes: int) -> int:
        start, length = 0, nbytes + -nbytes % LINE or LINE
        for first, stop in self._taken:
            if first - start >= length:
                break
            start = stop
        bisect.insort(self._taken, (start, start + length))
        self.size = max(self.size, start + length)
        return start

    def give_back(self, offset: int) -> None:
        del self._taken[bisect.bisect_left(self._taken, (offset, 0))]


class Encoded:
    """The code at `address` takes the words of all operands, and the values of all launches.

    It works in an arena of `arena_bytes`, where `offsets` locate the stagings. `yields` has the operations
    that Python must carry out, each under the place at which the executor then resumes.
    """

    def __init__(self, program: Program, results: Results) -> None:
        self._program, self._arena = program, _Arena()
        self._kept: list[NDArray[Any]] = []
        self._frames: list[Word] = []
        self._known: dict[object, int] = {}
        self._words: list[int] = []
        self._requests: dict[int, list[int]] = {}
        self._started = self._tasks = 0
        self._direct: set[int] = set()
        self._arrays, self._values = self._inputs()
        self.offsets: dict[int, int] = {}
        yields = self._operations()
        # The frames come first in the arena, and only now is their length known.
        front = _Arena()
        front.take(8 * len(self._frames))
        places, requests = front.take(8 * len(program.stagings)), front.take(8 * self._started)
        workspace = front.take(self._tasks * (LINE + RESULT_BYTES * len(results.kinds)))
        self.base = front.size
        self.arena_bytes = front.size + self._arena.size
        combiners = self._keep([word for kind in results.kinds for word in combiner(*kind)])
        header = [len(results.kinds), combiners, results.initial.ctypes.data, results.memory.ctypes.data]
        header += [places, requests, workspace, self.base, len(self._frames)]
        header += [word for frame in self._frames for word in frame]
        self.yields = {len(header) + place: operation for place, operation in yields.items()}
        self.address = self._keep(header + self._words)
        self.nbytes = sum([array.nbytes for array in self._kept])
        del self._frames, self._words, self._known, self._arrays, self._values

    def _keep(self, values: Any, dtype: Any = np.int64) -> int:
        """The address of an array that lives as long as the code."""
        self._kept.append(array := np.ascontiguousarray(values, dtype))
        return array.ctypes.data

    def _inputs(self) -> tuple[list[list[Word]], list[list[Word]]]:
        program = self._program
        operands = _numbered(FROM_OPERANDS, [words_of(len(array.shape)) for array in program.operands])
        values = _numbered(FROM_VALUES, [kernel.values.size // 8 for kernel in program.launches])
        starts: dict[int | None, int] = {}
        own = [self._local(local, slot, starts) for slot, local in enumerate(program.locals, len(operands))]
        return operands + own, values

    def _local(self, local: Local, slot: int, starts: dict[int | None, int]) -> list[Word]:
        dtype, shape = self._program.operands[local.like].dtype, boxes.shape_of(local.block)
        strides = storage.strides_of(shape, dtype, padded=local.ring)
        nbytes = strides[0] * (shape[0] if shape else 1)
        starts[slot] = self._arena.take(nbytes) if local.over is None else starts[local.over]
        if not shape:
            return [(FROM_ARENA, starts[slot])]
        origin = sum(axis.start * stride for axis, stride in zip(local.block, strides, strict=True))
        address = FROM_ARENA, starts[slot] - origin
        constants = [shape[0] - 1 if local.ring else -1, *(s // dtype.itemsize for s in strides[:-1])]
        return [address, *[(CONSTANT, value) for value in constants if len(shape) > 1]]

    def _frame(self, words: Sequence[Word]) -> int:
        key = tuple(words)
        if key not in self._known:
            self._known[key] = len(self._frames)
            self._frames += words
        return self._known[key]

    def _operations(self) -> dict[int, Operation]:
        program, yields = self._program, dict[int, Operation]()
        last = {staging: k for k, op in enumerate(program.operations) for staging in ops.stagings_of(op)}
        for number, operation in enumerate(program.operations):
            for staging in ops.stagings_of(operation):
                if staging not in self.offsets:
                    self.offsets[staging] = self._arena.take(program.stagings[staging])
            self._operation(operation)
            if isinstance(operation, ops.Synchronized | ops.AllToAll | ops.Free):
                yields[len(self._words)] = operation
            for staging in set(ops.stagings_of(operation)):
                if last[staging] == number:
                    self._arena.give_back(self.offsets[staging])
        self._emit(Code.END)
        return yields

    def _emit(self, code: Code, *fields: int, place: int = 0) -> None:
        self._words += (code, 3 + len(fields), place, *fields)

    def _operation(self, operation: Operation) -> None:
        lengths, offsets = self._program.stagings, self.offsets
        match operation:
            case Run():
                self._run(operation)
                if self._requests:
                    self._emit(Code.PROGRESS, min(len(self._requests), MAX_PROBES))
            case ops.Spread():
                self._spread(operation)
            case ops.Pack(message, staging, direct):
                direct = direct and len(message.pieces) == 1
                self._emit(Code.PACK, offsets[staging], direct, *self._pieces(message), place=staging)
            case ops.Unpack(message, staging, op, offset):
                direct, pieces = staging in self._direct, self._pieces(message, op)
                self._emit(Code.UNPACK, offsets[staging] + offset, direct, *pieces, place=staging)
            case ops.Reset(message, op):
                for piece in message.pieces:
                    value = _value(neutral(op, piece.dtype), piece.dtype)
                    self._emit(Code.RESET, *value, *self._piece(piece.slot, piece.box, 0, None))
            case ops.Receive(message, staging, tag, direct):
                pieces = self._pieces(message) if direct and len(message.pieces) == 1 else []
                self._direct.update([staging] if pieces else [])
                fields = offsets[staging], bool(pieces), message.length, message.peer, tag
                self._emit(Code.RECEIVE, *fields, self._request(staging), *pieces, place=staging)
            case ops.Send(staging, peer, tag):
                self._emit(Code.SEND, lengths[staging], peer, tag, self._request(staging), place=staging)
            case ops.Wait(stagings):
                self._emit(Code.WAIT, *[k for staging in stagings for k in self._requests.pop(staging, ())])
            case ops.Broadcast(staging, root):
                self._emit(Code.BROADCAST, offsets[staging], lengths[staging], root)
            case ops.Gather(part, staging, counts):
                tables = self._keep(counts, np.intc), self._keep(np.cumsum((0, *counts)), np.intc)
                self._emit(Code.GATHER, offsets[part], offsets[staging], lengths[part], *tables)
            case ops.Reduce():
                self._emit(Code.REDUCE)
            case _:
                self._emit(Code.YIELD)

    def _spread(self, spread: ops.Spread) -> None:
        callee = spread.callee
        assert isinstance(callee.kernel, RegionKernel)
        self._tasks = max(self._tasks, spread.threads * spread.each)
        sharing = spread.dim, spread.threads, spread.least, spread.each, spread.grain
        measure = address_of(callee.kernel.measure), self._frame(self._values[callee.launch])
        anchor = self._keep(self._touch(spread.anchor)) if spread.anchor else 0
        reads = self._keep(list(map(self._touch, spread.reads))), len(spread.reads)
        self._emit(
            Code.SPREAD,
            *self._callee(callee),
            callee.dims,
            *sharing,
            *measure,
            spread.subscripts,
            anchor,
            *reads,
        )

    def _touch(self, touch: ops.Touch) -> list[int]:
        array, rank = self._program.array(touch.slot), self._program.rank
        own = touch.parts[:, 0].searchsorted((rank, rank + 1)).tolist()
        words = [self._frame(self._arrays[touch.slot]), len(array.shape), array.dtype.itemsize, touch.first]
        return [*words, touch.is_uniform, self._keep(touch.parts), len(touch.parts), *own]

    def _request(self, staging: int) -> int:
        self._requests.setdefault(staging, []).append(self._started)
        self._started += 1
        return self._started - 1

    def _pieces(self, message: Message, op: str | None = None) -> list[int]:
        return [word for p in message.pieces for word in self._piece(p.slot, p.box, p.offset, op)]

    def _piece(self, slot: int, box: boxes.Box, offset: int, op: str | None) -> list[int]:
        words = [self._frame(self._arrays[slot]), offset, len(box)]
        words += combiner(op, self._program.array(slot).dtype)
        for axis in box:
            words += (
                (len(axis), axis.start, 0) if isinstance(axis, range) else (len(axis), 0, self._keep(axis))
            )
        return words

    def _callee(self, callee: Callee) -> tuple[int, int]:
        """The kernel, and where its arguments start."""
        kernel, arrays = callee.kernel, [word for slot in callee.slots for word in self._arrays[slot]]
        if isinstance(kernel, Kernel):
            address = kernel.address
            if callee.level:
                assert isinstance(kernel, RegionKernel) and kernel.inspector is not None
                address = address_of(kernel.inspector.kernels[callee.level - 1])
            elif callee.by_owner:
                assert isinstance(kernel, RegionKernel)
                address = address_of(kernel.by_owner)
            return address, self._frame(arrays + self._values[callee.launch])
        dtype, fills = self._program.array(callee.slots[0]).dtype, isinstance(kernel, ops.Fill)
        before = (*combiner(kernel.op if isinstance(kernel, ops.Fold) else None, dtype), callee.dims)
        after = _value(kernel.value, dtype) if isinstance(kernel, ops.Fill) else ()
        words = [(CONSTANT, word) for word in before] + arrays + [(CONSTANT, word) for word in after]
        return FILL if fills else FOLD, self._frame(words)

    def _run(self, run: Run) -> None:
        callees = np.array([self._callee(callee) for callee in run.callees], np.int64)
        calls = np.concatenate((callees[run.calls[:, ops.CALLEE]], run.calls[:, ops.DISCARDED :]), axis=1)
        if run.tasks is None or len(run.tasks.homes) == 1:
            tables = self._keep(calls), self._keep((0, len(calls)))
            self._emit(Code.RUN, calls.shape[1], 1, 1, *tables, 0, 0, 0, 0)
            return
        starts, homes, edges = run.tasks
        self._tasks = max(self._tasks, len(homes))
        lists = np.bincount(homes)
        order = self._keep(np.argsort(homes, kind="stable")), self._keep(np.append(0, np.cumsum(lists)))
        after = 0, 0
        if edges is not None and len(edges):
            earlier, later = edges[np.argsort(edges[:, 1], kind="stable")].T
            after = self._keep(earlier), self._keep(later.searchsorted(np.arange(len(homes) + 1)))
        tables = self._keep(calls), self._keep(starts)
        self._emit(Code.RUN, calls.shape[1], len(homes), len(lists), *tables, *after, *order)
