"""A tape: the log of one period of a loop, as the steps that C follows to repeat it (see replay.c)."""

from __future__ import annotations

import ctypes
import enum
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from hpfpy_runtime.execute.executor import Executor
from hpfpy_runtime.execute.log import Answered, Bound, Entry, Event, Queued, Round

Kind = enum.IntEnum("Kind", "ROUND EVENT STORE EXECUTE ANSWER", start=0)
STEP_WORDS = 8
ALLOCATION = -1
"""The site of an event that is not a launch."""


class _State(ctypes.Structure):
    """`hp_tape` of replay.c."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("first", "last", "next", "job", "queue", "waiting")),
        *((name, ctypes.c_int64) for name in ("waiting_bytes", "periods", "executed", "paused")),
        ("since", ctypes.c_double),
    )


class Tape:
    """`entries` end with a `Round`. `sites` numbers the regions, and `waiting` has the values now queued."""

    def __init__(
        self,
        entries: Sequence[Entry],
        sites: Mapping[object, int],
        waiting: Sequence[bytes],
        executor: Executor,
    ) -> None:
        self._entries, self._sites, self._executor = entries, sites, executor
        self._lengths = list(map(len, waiting))
        self._kept: list[Any] = []
        self._outcomes: list[ctypes.Array[ctypes.c_char]] = []
        steps = self._keep(np.array(list(map(self._step, entries)), np.int64).tobytes())
        values = b"".join(waiting)
        room = max([entry.offset + entry.nbytes for entry in entries if isinstance(entry, Queued)], default=0)
        self.state = _State(
            first=steps,
            last=steps + 8 * STEP_WORDS * (len(entries) - 1),
            job=executor.address,
            queue=self._keep(values.ljust(room, b"\0")),
            waiting=self._keep(values),
            waiting_bytes=len(values),
        )

    def _keep(self, content: bytes) -> int:
        self._kept.append(memory := ctypes.create_string_buffer(content, len(content) + 16))
        return ctypes.addressof(memory)

    def _step(self, entry: Entry) -> list[int]:
        words: list[int]
        match entry:
            case Round():
                words = [Kind.ROUND]
            case Event(region, fixed):
                words = [Kind.EVENT, self._sites.get(region, ALLOCATION), len(fixed), self._keep(fixed)]
            case Queued(offset, nbytes):
                words = [Kind.STORE, offset, nbytes]
            case Answered(results):
                words = [Kind.ANSWER, 0, 0, 0, 0, 0, self._keep(results)]
            case Bound(executable, operands, arena):
                results_memory = executable.results.memory
                self._outcomes.append(outcome := ctypes.create_string_buffer(results_memory.nbytes))
                words = [Kind.EXECUTE, 0, len(outcome), self._keep(operands), executable.code.address, arena]
                words += [results_memory.ctypes.data, ctypes.addressof(outcome)]
            case _:
                raise AssertionError(f"{entry} cannot be repeated")
        return words + [0] * (STEP_WORDS - len(words))

    def rewind(self) -> int:
        """Get ready to start a period, and return the address of the tape."""
        state = self.state
        state.next, state.periods, state.paused = state.last, 0, 0
        self._executor.job.status = self._executor.job.timed = 0
        return ctypes.addressof(state)

    def waiting(self) -> list[bytes]:
        """The values that were queued at the start of the last period."""
        values, start = [], self.state.waiting
        for length in self._lengths:
            values.append(ctypes.string_at(start, length))
            start += length
        return values

    def outcomes(self) -> list[tuple[int, bytes]]:
        """The status and the results of each program that has run since."""
        done = self._outcomes[: self.state.executed]
        return [(self._executor.job.status if each is done[-1] else 0, each.raw) for each in done]
