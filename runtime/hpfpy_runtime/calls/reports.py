"""Telling the user what was not compiled: at once if arrays had to be gathered, and at the end if it cost."""

from __future__ import annotations

import linecache
import os
import time
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.typing import NDArray

from hpfpy_runtime.calls import mirrors
from hpfpy_runtime.calls.geometry import owner_of
from hpfpy_runtime.job import units
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.place.policy import TINY_BYTES

ADVICE = (
    "write it with slices, loops and the NumPy functions that hpfpy compiles, "
    "or put `#HPF$ SERIAL` above it if that is intended"
)

MIN_SECONDS = 2.0
"""A shorter run gets no message about where its time went."""


class InterpretedWarning(UserWarning):
    """A statement runs in NumPy, on arrays gathered from all ranks."""


class Obstacle(NamedTuple):
    """A line that Python runs, and why. A SERIAL directive makes that `intended`."""

    file: str
    line: int
    reason: str
    intended: bool


warned: set[tuple[str, int]] = set()
seconds: dict[Obstacle, float] = defaultdict(float)
_excused = 0.0


def clock() -> float:
    """Seconds, less those in which Python's code has had compiled code work for it."""
    return time.perf_counter() - _excused


def excuse(start: float) -> None:
    """The time since the `clock` read that."""
    global _excused
    _excused += clock() - start


def gather_limit() -> int:
    if text := os.environ.get("HPFPY_MAX_GATHER", "").strip():
        try:
            return int(float(text))
        except ValueError:
            raise ValueError(f"HPFPY_MAX_GATHER must be a number of bytes, not {text!r}") from None
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def interpreted(obstacle: Obstacle, arrays: Sequence[NDArray[Any]], strict: bool, warn: bool) -> bool:
    """Count the statement if it is handed a whole array that compiled code would have kept distributed."""
    world = worlds.current()
    least = 0 if world.force_parallel or strict else TINY_BYTES
    whole = [a for a in arrays if a.ndim and a.nbytes > least and 2 * a.nbytes > owner_of(a).nbytes]
    if not whole:
        return False
    place, reason = f"{os.path.basename(obstacle.file)}:{obstacle.line}", obstacle.reason
    if strict and not obstacle.intended:
        raise RuntimeError(
            f"{place}: error: strict mode forbids interpreting this statement: {reason}; {ADVICE}"
        )
    apart = {m for array in whole for m in mirrors.meeting(array, owner_of(array)) if m.stale}
    if (gathered := sum(mirror.nbytes for mirror in apart)) > (limit := gather_limit()):
        raise MemoryError(
            f"{place}: error: interpreting this statement ({reason}) would gather "
            f"{gathered:,} bytes on one rank; HPFPY_MAX_GATHER or the node's memory allows {limit:,}"
        )
    world.counts.interpreted += 1
    if warn and not obstacle.intended and obstacle[:2] not in warned:
        warned.add(obstacle[:2])
        message = f"this statement is interpreted by NumPy on gathered arrays: {reason}; {ADVICE}"
        warnings.warn_explicit(message, InterpretedWarning, obstacle.file, obstacle.line)
    return True


def summary(total: float) -> str:
    """Where the time went, if most of a run of `total` seconds was spent in code that was not compiled."""
    spent = sum(taken for obstacle, taken in seconds.items() if not obstacle.intended)
    if total < MIN_SECONDS or spent < total / 2:
        return ""
    lines = [f"hpfpy: note: {min(spent / total, 1):.0%} of this run was spent in code that was not compiled:"]
    for obstacle, taken in sorted(seconds.items(), key=lambda pair: -pair[1])[:5]:
        if taken > spent / 20 and not obstacle.intended:
            text = linecache.getline(obstacle.file, obstacle.line).strip()[:80]
            place = f"{os.path.basename(obstacle.file)}:{obstacle.line}"
            lines += [f"  {place}: {units.seconds(taken)}: {obstacle.reason}", f"      {text}"]
    return "\n".join(lines) + "\n"
