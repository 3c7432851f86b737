"""Random draws that NumPy makes itself, on rank 0, which scatters them. See also streams.py."""

from __future__ import annotations

from typing import Any

import numpy as np

from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.execute import queue
from hpfpy_runtime.job import agreement
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.library import blocks


def draw(result: Any, source: Any, method: str, /, **options: Any) -> Any:
    """Fill an undefined buffer, or a small array of direct code, by a method of `source`. Collective.

    Only rank 0 need have the source.
    """
    world, values = worlds.current(), None
    if type(result) is np.ndarray and world.size == 1:
        result[...] = drawn(source, method, result.shape, options)
        return result
    queue.interrupt()
    given = {name: blocks.collect(x) if isinstance(x, Buffer) else x for name, x in options.items()}
    with agreement.shared_errors(world):
        if world.rank == 0 and world.comm is not None:
            values = drawn(source, method, result.shape, given)
    if type(result) is np.ndarray:
        result[...] = world.comm.bcast(values)
    else:
        blocks.deal(result, values)
    if world.size > 1 and world.comm is not None:
        _follow_first_rank(source)
    return result


def drawn(source: Any, method: str, shape: tuple[int, ...], options: dict[str, Any]) -> Any:
    function = getattr(source, method)
    return (
        function(options.get("x", shape[0])) if method == "permutation" else function(size=shape, **options)
    )


def _follow_first_rank(source: Any) -> None:
    """In a program that runs on every rank, each has a generator of its own to keep in step."""
    world = worlds.current()
    is_legacy = not isinstance(source, np.random.Generator)
    own = None if world.rank else source.get_state(legacy=False) if is_legacy else source.bit_generator.state
    state = world.comm.bcast(own)
    if world.rank and source is not None:
        source.set_state(state) if is_legacy else setattr(source.bit_generator, "state", state)
