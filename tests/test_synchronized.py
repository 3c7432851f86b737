"""Plans use the synchronized patterns where a profile says that they pay, and get the same answers."""

import json

SCRIPT = """
from unittest import mock

import numpy as np

import hpfpy
import hpfpy_runtime as rt
from hpfpy_runtime.data import exchange
from hpfpy_runtime.machine import patterns


def kernel(u, v):
    #HPF$ DISTRIBUTE (BLOCK, *) :: u, v
    u[1:-1] = u[2:] - u[:-2] + u[0]
    v += u.T
    u += v


exchange.MESSAGE_BYTES = 2048  # Only the first of several messages to a peer is synchronized.
theirs = list(np.random.default_rng(0).random((2, 61, 61)))
ours = [rt.distribute(a, "BLOCK, *") for a in theirs]
spies = {name: mock.Mock(wraps=getattr(patterns, name)) for name in ("shift", "exchange", "broadcast")}
with mock.patch.multiple(patterns, **spies):
    hpfpy.jit(kernel)(*ours)
kernel(*theirs)
assert all(np.array_equal(d.gather(), a) for d, a in zip(ours, theirs))
if rt.rank() == 0:
    print(*(name for name, spy in spies.items() if spy.called))
"""


def used(mpi, tmp_path, **thresholds):
    node = {"local_network": "shared", "processors": [{"count": 3, "flops": 1e9, "bandwidth": 1e9}]}
    networks = {"shared": {"latency": 1e-6, "bandwidth": 1e9}}
    path = tmp_path / "machine.json"
    path.write_text(
        json.dumps({"version": 1, "nodes": [node], "networks": networks, "synchronized": thresholds})
    )
    return mpi(3, SCRIPT, env={"HPFPY_MACHINE": path}).stdout.split()


def test_each_pattern_serves_from_its_threshold(mpi, tmp_path):
    assert used(mpi, tmp_path, shift=8, exchange=8, broadcast=8) == ["shift", "exchange", "broadcast"]
    assert used(mpi, tmp_path, shift=1 << 20, exchange=8) == ["exchange"]
