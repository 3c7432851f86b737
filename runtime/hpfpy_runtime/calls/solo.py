"""Stretches on arrays too small to share among ranks, which the controller runs by itself, on their cores.

That is any stretch of a script. In a declared function, it is one with a loop whose arrays change size.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from hpfpy_runtime import engine
from hpfpy_runtime.calls import controller, mirrors, stretches
from hpfpy_runtime.calls.inputs import Inputs
from hpfpy_runtime.calls.mirrors import Mirror
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.versions import Exit, Version
from hpfpy_runtime.data import trace
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.job import threads
from hpfpy_runtime.job import world as worlds

MAX_BYTES = 64 << 20
"""Rank 0 hardly notices an array of this size, and threads need no messages, copies or inspectors."""

WORK_PER_BYTE = 8
"""So many operations make up for taking a byte back from the ranks, and for sending it out again."""

LEAVING_WORK = 25_000
"""NumPy does so many operations while the controller leaves its ranks and comes back."""


def is_possible() -> bool:
    return controller.is_leading() and _has_cores()


def _has_cores() -> bool:
    world = worlds.current()
    is_watched = session.stepwise or world.force_parallel or trace.recordings
    if _has_cores not in world.caches:  # Asking the system takes as long as a small stretch.
        world.caches[_has_cores] = threads.has_all_cores(world.size)
    return not is_watched and bool(world.caches[_has_cores])


def pays(version: Version, inputs: Inputs) -> bool:
    return controller.is_leading() and would_pay(version, inputs)


def would_pay(version: Version, inputs: Inputs) -> bool:
    if version.largest is None or version.work is None or not _has_cores():
        return False
    arrays = _arrays(version, inputs)
    work = version.work(*inputs.parts)
    if any(type(array) is DistArray or _is_for_ranks(array, work) for array in arrays):
        return False
    spread = sum([array.nbytes for array in arrays if type(array) is Mirror and array.buffer is not None])
    if spread and work < stretches.SPREADING_WORK + WORK_PER_BYTE * spread:
        return False
    return version.largest(*inputs.parts) <= MAX_BYTES


def run(version: Version, inputs: Inputs, disable: frozenset[str]) -> tuple[Exit, list[Any]]:
    """As `stretches.run`. Afterwards Python has all that it has touched, since the ranks know none of it."""
    for array in _arrays(version, inputs):
        if type(array) is Mirror:
            array.recall()
    spread = {mirror for mirror in mirrors.everyone() if mirror.buffer is not None}
    session.balance -= LEAVING_WORK
    with controller.alone():
        try:
            return stretches.run(version, inputs, disable)
        finally:
            mirrors.settle([mirror for mirror in mirrors.everyone() if mirror not in spread])
            engine.flush()


def _is_for_ranks(array: Any, work: float) -> bool:
    """A large array is, unless Python has it and the work is too little to touch much of it."""
    is_spread = type(array) is Mirror and array.buffer is not None
    return bool(array.nbytes > MAX_BYTES and (is_spread or 8 * work > array.nbytes))


def _arrays(version: Version, inputs: Inputs) -> list[Any]:
    return [
        part
        for k, part in enumerate(inputs.parts)
        if isinstance(part, np.ndarray | Mirror | DistArray) and k not in version.unused
    ]
