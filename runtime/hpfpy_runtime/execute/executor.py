"""Binding rank programs to arrays and to MPI, and handing them to the executor in C."""

from __future__ import annotations

import ctypes
import threading
import time
from collections import deque
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.data import memory, trace
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.describe.kernel import address_of
from hpfpy_runtime.execute import stepping
from hpfpy_runtime.execute.encoding import LINE, Encoded, words_of
from hpfpy_runtime.execute.log import Bound, Entry, Unrepeatable
from hpfpy_runtime.execute.results import Results
from hpfpy_runtime.job.world import World, flag
from hpfpy_runtime.program import cost
from hpfpy_runtime.program.operations import AllToAll, Free, Program, Synchronized

KEPT_ARENA_BYTES = 8 << 20
"""A program that needs more working memory than this has it only while it runs."""

_MPI_FUNCTIONS = ("isend", "irecv", "wait", "iprobe", "bcast", "allgatherv")
_INTEGERS: tuple[str, ...] = ("handle_bytes", "comm", "byte", "rank", "size", "timed", "status", "mpi_error")
_INTEGERS += ("moved_messages", "moved_bytes")
_EXECUTE = ctypes.CFUNCTYPE(
    ctypes.c_int64,
    ctypes.c_void_p,
    ctypes.c_char_p,
    ctypes.c_char_p,
    ctypes.c_void_p,
    ctypes.c_void_p,
    ctypes.c_int64,
)


class Job(ctypes.Structure):
    """`hp_job` of executor.h."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in (*_MPI_FUNCTIONS, "pool")),
        *((name, ctypes.c_int64) for name in _INTEGERS),
        ("computing", ctypes.c_double),
        ("computed_until", ctypes.c_double),
    )


def share_products(library: Any) -> None:
    """Give the pool's threads to a library's matrix products, if it has any."""
    if hasattr(library, "hp_blas_pool"):
        ctypes.c_void_p.in_dll(library, "hp_blas_pool").value = pool(library)


class Arena(NamedTuple):
    memory: NDArray[np.uint8]
    address: int

    @classmethod
    def of(cls, nbytes: int) -> Arena:
        raw = memory.staging(nbytes + LINE)
        aligned = raw[-raw.ctypes.data % LINE :]
        return cls(aligned, aligned.ctypes.data)


class Executable:
    """A rank program, with what the executor needs of it."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.results = Results(program.launches[-1].results)
        sent = cost.sent(program)
        self.messages, self.bytes = len(sent), sum([nbytes for _, nbytes in sent])
        self.room = [(*entry, object()) for entry in program.room]
        self.absent = [bytes(8 * words_of(len(operand.shape))) for operand in program.operands]
        self.is_compiled = program.is_compiled

    @cached_property
    def is_native(self) -> bool:
        if not all(kernel.is_native for kernel in self.program.launches):
            return False
        for kernel in self.program.launches:
            share_products(kernel.library)
        return True

    @cached_property
    def code(self) -> Encoded:
        return Encoded(self.program, self.results)

    @cached_property
    def function(self) -> Any:
        return _EXECUTE(address_of(self.program.launches[-1].library.hp_execute))


class Executor:
    """Runs programs for one queue. In a dry run it only counts what they would send.

    While there is a `log`, each run is added to it. `performed` has the statuses and results of the runs that
    are due next, if a steady loop has made them already.
    """

    def __init__(self, world: World) -> None:
        self.world, self.dry = world, world.comm is None
        self.job = Job(rank=world.rank, size=world.size)
        self.address = ctypes.addressof(self.job)
        self.arena = Arena.of(0)
        self.has_pool = False
        self.log: list[Entry] | None = None
        self.performed: deque[tuple[int, bytes]] = deque()
        if world.size > 1 and not self.dry:
            self._join_mpi()

    def _join_mpi(self) -> None:
        from mpi4py import MPI

        job, names = self.job, {name: f"MPI_{name.title()}" for name in _MPI_FUNCTIONS}
        if flag("HPFPY_SYNCHRONOUS_SENDS"):
            names["isend"] = "MPI_Issend"
        for field, name in names.items():
            setattr(job, field, address_of(_mpi_library(MPI.__file__)[name]))
        job.handle_bytes, job.comm, job.byte = MPI._sizeof(MPI.Comm), self.world.comm.handle, MPI.BYTE.handle

    def start_timing(self) -> float:
        """Count the time in kernels anew, as is done while anyone is recording, and return the time."""
        self.job.computing, self.job.computed_until = 0.0, time.perf_counter()
        started: float = self.job.computed_until
        return started

    def run(self, executable: Executable, buffers: Sequence[Buffer], values: Sequence[bytes]) -> int:
        """Return the status of the kernels. Collective over the ranks that the program talks to."""
        if executable.messages:
            self.world.counts.messages += executable.messages
            self.world.counts.bytes += executable.bytes
        if self.dry:
            return 0
        for slot, wanted, padded, request in executable.room:
            held = buffers[slot].storage
            if held is None or not held.complete:
                buffers[slot].reserve(wanted, padded, request)
        if not executable.is_compiled and not (self.world.size == 1 and executable.is_native):
            self._step(executable.program, buffers, values)
            return 0
        code, arena, job = executable.code, self.arena, self.job
        if code.arena_bytes > len(arena.memory):
            arena = Arena.of(code.arena_bytes)
            if code.arena_bytes <= KEPT_ARENA_BYTES:
                self.arena = arena
        words = b"".join(
            [
                absent if buffer.storage is None else buffer.storage.words
                for buffer, absent in zip(buffers, executable.absent, strict=True)
            ]
        )
        if self.log is not None:
            repeatable = arena is self.arena and not code.yields
            self.log.append(Bound(executable, words, arena.address) if repeatable else Unrepeatable())
        if self.performed:
            status, results = self.performed.popleft()
            executable.results.memory.data.cast("B")[:] = results
            return status
        if not self.has_pool:
            job.pool, self.has_pool = pool(executable.program.launches[-1].library), True
        job.timed = bool(trace.recordings)
        given, place = b"".join(values), 0
        while place := executable.function(code.address, words, given, arena.address, self.address, place):
            self._assist(executable, code.yields[place], buffers, arena)
        if job.mpi_error:
            self.raise_mpi_error()
        return int(job.status)

    def count_moved(self) -> None:
        """Take over the executor's own counts, of messages that it has worked out as it ran."""
        job, counts = self.job, self.world.counts
        counts.messages += job.moved_messages
        counts.bytes += job.moved_bytes
        job.moved_messages = job.moved_bytes = 0

    def unrepeatable(self) -> None:
        """Note that Python is doing something that a tape could not."""
        if self.log is not None:
            self.log.append(Unrepeatable())

    def outcome(self, executable: Executable) -> tuple[Any, ...] | None:
        """The results of the run that has just ended, if there are any."""
        results = executable.results
        return (results.stand_ins() if self.dry else results.read()) if results.kinds else None

    def raise_mpi_error(self) -> None:
        from mpi4py import MPI

        code, self.job.mpi_error = self.job.mpi_error, 0
        raise MPI.Exception(code)

    def _step(self, program: Program, buffers: Sequence[Buffer], values: Sequence[bytes]) -> None:
        self.unrepeatable()
        stepper = stepping.Stepper(program, self.world, buffers, values)
        stepper.run()
        self.job.computing += stepper.computing
        self.job.computed_until = stepper.computed_until

    def _assist(
        self, executable: Executable, operation: object, buffers: Sequence[Buffer], arena: Arena
    ) -> None:
        def staging(number: int) -> NDArray[np.uint8]:
            start = executable.code.base + executable.code.offsets[number]
            return arena.memory[start : start + executable.program.stagings[number]]

        if isinstance(operation, Synchronized | AllToAll):
            stepping.together(self.world, operation, staging)
        elif isinstance(operation, Free):
            stepping.free(buffers[operation.slot], operation.rows)


_pools: list[int | None] = []
_making_pool = threading.Lock()


def pool(library: ctypes.CDLL) -> int | None:
    """The process's one pool of helper threads, which the first library to run makes."""
    if not _pools:
        if not (maker := address_of(library.hp_new_pool)):  # That of a dry run has no code.
            return None
        with _making_pool:
            if not _pools:
                _pools.append(ctypes.CFUNCTYPE(ctypes.c_void_p)(maker)())
    return _pools[0]


@cache
def _mpi_library(extension: str) -> ctypes.CDLL:
    """mpi4py's extension module, through which the names of the MPI that it loaded resolve."""
    return ctypes.CDLL(extension)
