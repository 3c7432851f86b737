"""Random draws that NumPy makes itself, on rank 0, which scatters them. See also streams.py."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from hpfpy_runtime.data import boxes, layout, parts
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.execute import queue
from hpfpy_runtime.job import agreement
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.library import blocks


def draw(result: Buffer, source: Any, method: str, /, **options: Any) -> Buffer:
    """Fill an undefined buffer by a method of `source`, which only rank 0 need have. Collective."""
    queue.interrupt()
    if worlds.current().comm is None:
        blocks.new_rows(result) if result.ndim else result.replicate()
    else:
        _draw_on_first_rank(result, source, lambda: getattr(source, method)(size=result.shape, **options))
    return result


def _draw_on_first_rank(result: Buffer, source: Any, make: Callable[[], Any]) -> None:
    world = worlds.current()
    with agreement.shared_errors(world):
        values = make() if world.rank == 0 else None
    if world.size == 1:
        blocks.fill(result, values)
        return
    if result.ndim and 0 not in result.shape:
        lengths = ", ".join(map(str, [result.shape[0]] + [0] * (world.size - 1)))
        result.place(
            layout.parse(f"GEN_BLOCK({lengths})" + ", *" * (result.ndim - 1), result.shape, world.size)
        )
        result.replicated = False
        result.touch()
        if world.rank == 0:
            parts.store(result, boxes.whole(result.shape), values)
        result.place(parts.layout_for(None, result.shape, world.size))
    else:
        blocks.fill(result, world.comm.bcast(values))
    _follow_first_rank(source)


def _follow_first_rank(source: Any) -> None:
    """In a program that runs on every rank, each has a generator of its own to keep in step."""
    world = worlds.current()
    is_legacy = not isinstance(source, np.random.Generator)
    own = None if world.rank else source.get_state(legacy=False) if is_legacy else source.bit_generator.state
    state = world.comm.bcast(own)
    if world.rank and source is not None:
        source.set_state(state) if is_legacy else setattr(source.bit_generator, "state", state)
