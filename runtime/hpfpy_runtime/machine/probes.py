"""The measurements behind calibration. All are collective, and each is bounded in time."""

from __future__ import annotations

import statistics
import struct
import time
from collections.abc import Callable
from typing import Any

import numpy as np
from mpi4py import MPI
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits

from hpfpy_runtime.job.world import World
from hpfpy_runtime.machine import native, patterns
from hpfpy_runtime.machine.profile import Network


def _calls_per_second(comm: Any, action: Callable[[], object], seconds: float) -> float:
    """A mean by the wall clock while all ranks run, so that a shared core or memory bus shows."""
    action()
    comm.Barrier()
    start, calls = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - start) < seconds:
        action()
        calls += 1
    return calls / elapsed


def _aligned_ones(length: int) -> NDArray[np.float64]:
    """An array that begins on a cache line, as those of kernels do."""
    room = np.ones(length + 8)
    return room[-room.ctypes.data % 64 // 8 :][:length]


def flops(comm: Any, seconds: float) -> float:
    """This rank's additions and multiplications per second, not fused, as in compiled kernels."""
    x = _aligned_ones(1984)  # Its eighths fall in different cache sets.
    if library := native.library():
        address = x.ctypes.data
        return (
            16e3
            * x.size
            * _calls_per_second(comm, lambda: library.hp_arithmetic(address, x.size, 1000), seconds)
        )
    return x.size * _calls_per_second(comm, lambda: np.multiply(x, x, out=x), seconds)


def bandwidth(comm: Any, working_set: int, seconds: float) -> float:
    """This rank's bytes per second in a triad over `working_set` bytes, counted as STREAM does."""
    a, b, c = (_aligned_ones(working_set // 24) for _ in range(3))
    if library := native.library():
        repeats = max(1, (16 << 20) // working_set)
        arguments = (a.ctypes.data, b.ctypes.data, c.ctypes.data, a.size, repeats)
        return 3 * a.nbytes * repeats * _calls_per_second(comm, lambda: library.hp_triad(*arguments), seconds)
    return 3 * a.nbytes * _calls_per_second(comm, lambda: np.add(b, c, out=a), seconds)


def special_rates(comm: Any, seconds: float) -> dict[str, float]:
    """This rank's rates for the operations that are not vector additions, by their names in a profile."""
    x, y = np.full((2, 16384), 1.5)
    a, b = np.ones((2, 768, 768))
    probes: dict[str, tuple[int, Callable[[], object]]] = {
        "serial_flops": (x.size, lambda: np.cumsum(x, out=y)),
        "matrix_flops": (2 * len(a) ** 3, lambda: np.matmul(a, a, out=b)),
        "divisions": (x.size, lambda: np.divide(x, x, out=y)),
        "transcendentals": (x.size, lambda: np.exp(x, out=y)),
    }
    if library := native.library():  # NumPy's loops for these are slower than a kernel's.
        address = x.ctypes.data
        probes["serial_flops"] = (x.size, lambda: library.hp_recurrence(address, x.size))
        probes["divisions"] = (2048 * 100, lambda: library.hp_division(address, 2048, 100))
    with threadpool_limits(1):
        return {
            name: operations * _calls_per_second(comm, action, seconds / len(probes))
            for name, (operations, action) in probes.items()
        }


def launch_overhead(comm: Any, seconds: float) -> float:
    """The time of about as much Python as queueing a kernel takes."""
    layout, slots, chains = struct.Struct("qqqq"), dict[object, int](), dict[object, list[bytes]]()

    def launch(*arguments: Any) -> None:
        key = [slots.setdefault(argument, len(slots)) for argument in arguments[:4]]
        chains.setdefault((*key, arguments[4:]), []).append(layout.pack(*arguments[4:]))

    def many() -> None:
        chains.clear()
        for _ in range(100):
            launch("a", "b", "c", "d", 1, 2, 3, 4)

    return median_time(comm, many, seconds) / 100


def median_time(comm: Any, action: Callable[[], object], seconds: float) -> float:
    """The median time of a collective `action` on the slowest rank, over about `seconds`.

    An action that returns a float has timed the part of itself that counts.
    """

    def once() -> float:
        start = time.perf_counter()
        part = action()
        return part if isinstance(part, float) else time.perf_counter() - start

    once()
    start = time.perf_counter()
    times = [once()]
    whole = comm.allreduce(time.perf_counter() - start, MPI.MAX)
    times += [once() for _ in range(min(int(seconds / whole), 2000))]
    return float(comm.allreduce(statistics.median(times), MPI.MAX))


def link(pair: Any, seconds: float) -> Network:
    """The LogGP parameters between the two ranks of `pair`, as Python sees them."""
    peer, leads = 1 - pair.rank, pair.rank == 0
    seconds /= 5
    word = np.ones(1)

    def one_way(size: int) -> float:
        message = np.ones(size, np.uint8)
        first, second = (pair.Send, pair.Recv) if leads else (pair.Recv, pair.Send)
        return median_time(pair, lambda: (first(message, peer), second(message, peer)), seconds) / 2

    def send_and_receive() -> float:
        start = time.perf_counter()
        request = pair.Isend(word, peer)
        sending = time.perf_counter() - start
        pair.Probe(peer)
        start = time.perf_counter()
        pair.Recv(answer, peer)
        receiving = time.perf_counter() - start
        request.Wait()
        return (sending + receiving) / 2

    def burst() -> None:
        for _ in range(64):
            (pair.Send if leads else pair.Recv)(word, peer)
        (pair.Recv if leads else pair.Send)(word, peer)

    answer = np.ones(1)
    large = 4 << 20
    short, long = one_way(8), one_way(large)
    overhead = min(median_time(pair, send_and_receive, seconds), short / 2)
    gap = max(median_time(pair, burst, seconds) - 2 * short, 0) / 63
    return Network(short - 2 * overhead, large / max(long - short, long / 2), overhead, gap)


def exchange_overhead(comm: Any, seconds: float) -> float:
    """The time that Python takes to pack, post, await and unpack two messages that go nowhere."""
    grid, (outgoing, incoming) = np.ones((4, 16)), np.ones((2, 2, 16))

    def exchange() -> None:
        requests = []
        for side in range(2):
            outgoing[side] = grid[1 + side]
            requests += [comm.Irecv(incoming[side], MPI.PROC_NULL), comm.Isend(outgoing[side], MPI.PROC_NULL)]
        MPI.Request.Waitall(requests)
        for side in range(2):
            grid[3 * side] = incoming[side]

    return median_time(comm, exchange, seconds)


def pattern_times(world: World, pattern: str, size: int, seconds: float) -> tuple[float, float]:
    """Seconds for a pattern with messages of `size` bytes: by MPI's own call, and synchronized."""
    comm = world.comm
    outgoing, incoming = np.ones((2, world.size if pattern == "exchange" else 1, size), np.uint8)
    right, left = (world.rank + 1) % world.size, (world.rank - 1) % world.size
    sends, receives = ({p: m for p, m in enumerate(side) if p != world.rank} for side in (outgoing, incoming))

    def exchange() -> None:
        incoming[world.rank] = outgoing[world.rank]
        patterns.exchange(world, sends, receives)

    forms: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
        "shift": (
            lambda: comm.Sendrecv(outgoing, right, 0, incoming, left),
            lambda: patterns.shift(world, {right: outgoing}, {left: incoming}),
        ),
        "exchange": (
            lambda: comm.Alltoall(outgoing, incoming),
            exchange,
        ),
        "broadcast": (lambda: comm.Bcast(outgoing, 0), lambda: patterns.broadcast(world, outgoing, 0)),
    }

    def timed(form: Callable[[], object]) -> float:
        def alone() -> float:
            comm.Barrier()  # Otherwise one repetition overlaps the next.
            start = time.perf_counter()
            form()
            return time.perf_counter() - start

        return median_time(comm, alone, seconds / 2)

    plain, synchronized = forms[pattern]
    return timed(plain), timed(synchronized)
