"""The global clock on simulated ranks, whose own clocks have offsets and drift, and then under MPI."""

import queue
import random
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from hpfpy_runtime.machine import clock, native
from hpfpy_runtime.machine.clock import Clock, Timer

LATENCY = 5e-6


class Rank:
    """A rank that keeps its own true time, so that a simulation does not depend on the host's."""

    def __init__(self, rank, size, channels, drift=None, offset=None):
        self.rank, self.size, self.channels = rank, size, channels
        self.random = random.Random(rank)
        self.drift = self.random.uniform(-100e-6, 100e-6) if drift is None else drift
        self.offset = self.random.uniform(0, 1000) if offset is None else offset
        self.true = 0.0

    def now(self):
        self.true += 20e-9
        return (1 + self.drift) * self.true + self.offset

    def wait_until(self, instant):
        early = self.now() <= instant
        self.true = max(self.true, (instant - self.offset) / (1 + self.drift))
        return early

    def Send(self, buffer, peer, tag):
        delay = (
            LATENCY + self.random.expovariate(1 / 0.3e-6) + 1e-3 * (self.random.random() < 0.01 and tag > 0)
        )
        self.channels[self.rank, peer].put((self.true + delay, buffer.copy()))

    def Recv(self, buffer, peer, tag):
        arrival, buffer[:] = self.channels[peer, self.rank].get(timeout=30)
        self.true = max(self.true, arrival)

    def Allreduce(self, mine, result, operation):
        peers = [peer for peer in range(self.size) if peer != self.rank]
        result[:], theirs = mine, np.empty_like(mine)
        for peer in peers:
            self.Send(mine, peer, 0)
        for peer in peers:
            self.Recv(theirs, peer, 0)
            operation(result, theirs, out=result)


def simulate(size, program, **timers):
    channels = defaultdict(
        queue.SimpleQueue, {(a, b): queue.SimpleQueue() for a in range(size) for b in range(size)}
    )
    ranks = [
        Rank(k, size, channels, **{name: values[k] for name, values in timers.items()}) for k in range(size)
    ]

    def run(rank):
        return program(rank, Clock(rank, np.maximum, Timer(rank.now, rank.wait_until)))

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(run, ranks))


def leave_together(rank, global_clock, times, pause):
    """The true times of arrival and exit, and whether the instant was met."""
    events = []
    for _ in range(times):
        rank.true += pause * rank.random.random()
        arrival = rank.true
        on_time = global_clock.synchronize()
        events.append((arrival, rank.true, on_time))
    return events


def test_offset_and_drift_are_recovered():
    def program(rank, global_clock):
        leave_together(rank, global_clock, 10, 1.0)
        return global_clock.rate, global_clock.offset

    reference, (rate, offset) = simulate(2, program, drift=[0, 100e-6], offset=[0, 0.25])
    assert reference == (1, 0)
    assert rate - 1 == pytest.approx(-99.990e-6, abs=0.1e-6)
    assert offset == pytest.approx(-0.249975, abs=0.5e-6)


@pytest.mark.parametrize("size", [1, 2, 3, 6, 8])
def test_ranks_leave_together_and_after_the_last_arrival(size):
    events = np.array(simulate(size, lambda rank, c: leave_together(rank, c, 40, 0.2)))
    arrivals, exits = events[..., 0], events[..., 1]
    assert (exits.min(axis=0) >= arrivals.max(axis=0)).all()
    # Uncorrected drift would be some tens of microseconds between alignments.
    assert np.ptp(exits, axis=0).max() < 1e-6


def test_ranks_that_share_a_counter_agree_exactly():
    assert simulate(4, lambda rank, c: (c.rate, c.offset), drift=[0] * 4, offset=[7] * 4) == [(1, 0)] * 4


def test_alignment_takes_logarithmic_time():
    def program(rank, global_clock):
        rank.random.random = lambda: 0.5  # No rare long delays.
        global_clock.synchronize()
        start = rank.true
        global_clock.align()
        return rank.true - start

    assert max(simulate(16, program)) == pytest.approx(4 * max(simulate(2, program)), rel=0.1)


def test_a_missed_instant_widens_the_slack():
    def program(rank, global_clock):
        allreduce, slack = rank.Allreduce, global_clock.slack

        def delayed(*arguments):
            allreduce(*arguments)
            rank.true += 3 * slack * (rank.rank == 1)

        rank.Allreduce = delayed
        return leave_together(rank, global_clock, 8, 0)

    events = np.array(simulate(3, program))
    assert events[:, 0, 2].tolist() == [True, False, True]
    assert events[:, -1, 2].all() and np.ptp(events[:, -1, 1]) < 1e-6


def test_a_stepped_clock_delays_nobody_and_is_realigned():
    def program(rank, global_clock):
        rank.offset += 3600 * (rank.rank == 1)
        return leave_together(rank, global_clock, 4, 0)

    exits = np.array(simulate(3, program))[..., 1]
    assert exits.max() < 0.1 and np.ptp(exits[:, -1]) < 2e-6


@pytest.mark.parametrize("compiler", ["cc", "no-such-compiler"])
def test_waiting_works_with_and_without_a_c_compiler(compiler, tmp_path, monkeypatch):
    monkeypatch.setenv("HPFPY_CACHE", str(tmp_path))
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(native, "library", native.library.__wrapped__)
    assert (native.library() is None) == (compiler != "cc")
    timer = clock.system_timer()
    instant = timer.now() + 0.01
    timer.wait_until(instant)
    assert timer.now() >= instant and not timer.wait_until(instant)


@pytest.mark.parametrize("ranks", [1, 3, 4])
def test_clock_and_patterns_under_mpi(mpi, ranks):
    mpi(
        ranks,
        """
        import time
        import numpy as np
        import hpfpy_runtime as rt
        from hpfpy_runtime.job.world import current
        from hpfpy_runtime.machine import patterns

        world = current()
        me, size = world.rank, world.size
        if me == 0:
            rt.clock()  # Not collective.
        rt.synchronize()
        time.sleep(0.01 * me)
        arrival = rt.clock()
        rt.synchronize()
        assert rt.clock() >= max(world.comm.allgather(arrival)) - 1e-3

        for n in 1, 50_000:
            blocks = np.arange(size * size * n).reshape(size, size, n)
            for distance in range(size):
                received = np.empty_like(blocks[me])
                to, source = (me + distance) % size, (me - distance) % size
                patterns.shift(world, {to: blocks[me]}, {source: received})
                assert (received == np.roll(blocks, distance, axis=0)[me]).all()

            patterns.exchange(world, dict(enumerate(blocks[me])), dict(enumerate(received)))
            assert (received == blocks[:, me]).all()
            received[:] = -1
            upwards = {peer: blocks[me, peer] for peer in range(me + 1, size)}
            patterns.exchange(world, upwards, dict(enumerate(received[:me])))
            assert (received[:me] == blocks[:me, me]).all() and (received[me:] == -1).all()

            for root in range(size):
                buffer = blocks[me].copy()
                patterns.broadcast(world, buffer, root)
                assert (buffer == blocks[root]).all()
        """,
    )
