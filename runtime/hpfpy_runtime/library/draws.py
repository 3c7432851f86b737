"""Random draws that NumPy makes itself, on rank 0, which scatters them. See also streams.py."""

from __future__ import annotations

from typing import Any

import numpy as np

from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.execute import queue
from hpfpy_runtime.job import agreement
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.library import blocks


def draw(result: Buffer, source: Any, method: str, /, **options: Any) -> Buffer:
    """Fill an undefined buffer by a method of `source`, which only rank 0 need have. Collective."""
    queue.interrupt()
    world, values = worlds.current(), None
    given = {name: blocks.collect(x) if isinstance(x, Buffer) else x for name, x in options.items()}
    with agreement.shared_errors(world):
        if world.rank == 0 and world.comm is not None:
            function = getattr(source, method)
            values = function(given["x"]) if method == "permutation" else function(size=result.shape, **given)
    blocks.deal(result, values)
    if world.size > 1 and world.comm is not None:
        _follow_first_rank(source)
    return result


def _follow_first_rank(source: Any) -> None:
    """In a program that runs on every rank, each has a generator of its own to keep in step."""
    world = worlds.current()
    is_legacy = not isinstance(source, np.random.Generator)
    own = None if world.rank else source.get_state(legacy=False) if is_legacy else source.bit_generator.state
    state = world.comm.bcast(own)
    if world.rank and source is not None:
        source.set_state(state) if is_legacy else setattr(source.bit_generator, "state", state)
