"""Steady loops: those whose rounds come to repeat exactly, after which C runs them with no Python.

The compiler writes such a loop twice, as host code and as C. While the host code runs, the runtime logs what
it does. Once two periods in a row have had the same log and left the same state, that log is a tape. The C
loop computes the scalars, and in place of each launch follows the tape, which runs the same programs again.

When the C loop ends, or does anything that is not on the tape, it hands back the variables as they were at
the start of the period. The host code goes through that period again, and the executor passes over the
programs that have already run. So all ranks run the same programs, whichever of them follow a tape.
"""

from __future__ import annotations

import ctypes
import itertools
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.data import trace
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.describe.kernel import RegionKernel, address_of, codes_of
from hpfpy_runtime.execute import notes, queue
from hpfpy_runtime.execute.log import Entry, Round, Unrepeatable
from hpfpy_runtime.execute.recycling import Recycler
from hpfpy_runtime.execute.results import RESULT_BYTES
from hpfpy_runtime.execute.tape import Tape

MIN_ROUNDS = 12
"""A loop with fewer rounds left would not repay a tape."""

PATIENCE, MAX_SETBACKS = 400, 16
"""Watching ends after this many rounds that no tape has made up for, or this many that took Python."""

_LOOP = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_char_p, ctypes.c_char_p, ctypes.c_void_p)
_ENDLESS = 1 << 62


@dataclass(eq=False, repr=False)
class Loop:
    """`function` is the loop in C, as a kernel. Its box is the values of the `index` that are left.

    It takes the address of a tape and then the `scalars`, given with their classes, and its results are the
    index and the `carried` scalars. It launches the `regions` on `buffers`, and on others that are
    `renewed` in each round, and so are dead at its top. Last come the words of the `tables`, arrays that the
    loop does not write and whose elements it reads itself, and room for notes if it has `appends` to lists,
    whose items are made of the `noted` scalars. How many notes it has made is then a further result.
    """

    function: Any
    _: KW_ONLY
    regions: Sequence[RegionKernel]
    buffers: Sequence[str]
    renewed: Sequence[str]
    scalars: Mapping[str, type[Any]]
    carried: Sequence[str]
    tables: Sequence[str] = ()
    appends: Sequence[notes.Note] = ()
    noted: Mapping[str, type[Any]] = field(default_factory=dict)
    index: str = ""

    def watch(self) -> Watch:
        return Watch(self)

    @cached_property
    def sites(self) -> dict[object, int]:
        return {region: site for site, region in enumerate(self.regions)}

    @cached_property
    def _arguments(self) -> struct.Struct:
        return struct.Struct("Q" + "".join(map(codes_of, self.scalars.values())))

    @cached_property
    def _call(self) -> Any:
        return _LOOP(address_of(self.function))

    def run(self, tape: int, rounds: range, variables: Mapping[str, Any]) -> tuple[int, dict[str, Any]]:
        """Follow a tape. Returns the index and the carried scalars at the start of the last period."""
        values = [int(v) if isinstance(v := variables[name], np.bool_) else v for name in self.scalars]
        results = ctypes.create_string_buffer(RESULT_BYTES * (len(self.carried) + 3))
        start = -ctypes.addressof(results) % RESULT_BYTES
        box = struct.pack("qq", rounds.start, rounds.stop)
        words = b"".join([variables[name].storage.words for name in self.tables])
        room = np.empty((notes.MAX_NOTES * bool(self.appends), notes.NOTE_WORDS), np.int64)
        words += struct.pack("Q", room.ctypes.data)
        self._call(box, self._arguments.pack(tape, *values) + words, ctypes.addressof(results) + start)
        index, *carried, noted = (
            kind(np.frombuffer(results.raw, kind, 1, start + RESULT_BYTES * k)[0])
            for k, kind in enumerate([int, *(self.scalars[name] for name in self.carried), int])
        )
        notes.carry_out(room[:noted], self.appends, self.noted, variables["call"])
        return index, dict(zip(self.carried, carried, strict=True))

    def accepts(self, variables: Mapping[str, Any]) -> bool:
        """Whether all scalars have values that C can hold, and this rank has all of each table."""
        if not all(_is_at_hand(variables.get(name)) for name in self.tables):
            return False
        values = [variables.get(name) for name in self.scalars]
        return all(value is not None and (type(value) is not int or abs(value) < 1 << 63) for value in values)


def _is_at_hand(buffer: Buffer | None) -> bool:
    if buffer is None or buffer.storage is None or not buffer.storage.complete or not all(buffer.shape):
        return False
    return buffer.replicated and not queue.current().will_write(buffer)


class _Mark(NamedTuple):
    """The top of a round: its number, the length of the log, and the world's counts."""

    round: int
    logged: int
    counts: tuple[int, int, int]


class Watch:
    """One run of a loop. Once `repeat` has been true, host code takes the values in `resumed`."""

    def __init__(self, loop: Loop) -> None:
        self._loop, self._queue = loop, queue.current()
        self.watching = not self._queue.executor.dry and not trace.recordings
        self.resumed: tuple[Any, ...] = ()
        self._rounds, self._index = range(_ENDLESS), 0
        self._round = self._saved = self._checked = self._setbacks = 0
        self._log: list[Entry] = []
        self._marks: dict[object, list[_Mark]] = {}
        self._recycler: Recycler | None = None

    def __enter__(self) -> Watch:
        return self

    def __exit__(self, *exception: object) -> None:
        self._queue.executor.performed.clear()
        self._stop()
        self._queue.executor.count_moved()

    @property
    def has_begun(self) -> bool:
        return self._round > 0

    @property
    def left(self) -> int:
        return self._rounds.stop - self._index

    def over(self, rounds: range) -> Iterable[int]:
        """The values of a `for` loop's index, without those that C runs."""
        self.watching &= -_ENDLESS < rounds.start < rounds.stop - MIN_ROUNDS and rounds.stop < _ENDLESS
        self._rounds, self._index = rounds, rounds.start
        return self._indices() if self.watching else rounds

    def _indices(self) -> Iterator[int]:
        while self.watching and self._index < self._rounds.stop:
            yield self._index
            self._index += 1
        yield from range(self._index, self._rounds.stop)

    def repeat(self, variables: dict[str, Any]) -> bool:
        """At the top of a round, with the host's local variables: run in C as many rounds as may be."""
        try:
            entries, earlier, now = self._period(variables)
            if not entries or not self._loop.accepts(variables):
                return False
            self._follow(entries, earlier, now, variables)
            return True
        finally:
            variables.clear()  # This snapshot would keep arrays alive.

    def _period(self, variables: dict[str, Any]) -> tuple[list[Entry], _Mark, _Mark]:
        """The log of the last period if it was just like the one before, with the marks at its ends."""
        pending, counts = self._queue, self._queue.world.counts
        self._round += 1
        for name in self._loop.renewed:
            variables.pop(name, None)
        if self._recycler is not None:
            self._recycler.collect(variables.values(), pending.slots)
        if any(type(entry) is Unrepeatable for entry in self._log[self._checked :]):
            self._setbacks += 1
            self._forget()
        self._log.append(Round())
        self._checked = len(self._log)
        now = _Mark(self._round, len(self._log), (counts.messages, counts.bytes, counts.reorganizations))
        if not pending.executor.performed and self._is_hopeless():
            self._stop()
            return [], now, now
        if self._recycler is None:
            self._recycler = pending.recycler = Recycler(pending.executor, self._loop.regions[0])
            pending.executor.log = self._log
        named = [variables.get(name) for name in self._loop.buffers]
        buffers: list[Buffer | None] = [*named, *pending.slots, *pending.spare, *self._recycler.free]
        state = [(buffer, buffer.state, buffer.storage) if buffer else None for buffer in buffers]
        marks = self._marks.setdefault((pending.chain, len(pending.spare), *state), [])
        marks.append(now)
        if len(marks) < 3 or pending.executor.performed:
            return [], now, now
        earlier, later = (self._log[a.logged : b.logged] for a, b in itertools.pairwise(marks[-3:]))
        return later if earlier == later else [], marks[-2], now

    def _is_hopeless(self) -> bool:
        bulky = self._setbacks > MAX_SETBACKS or (self._recycler is not None and self._recycler.overwhelmed)
        return bulky or self._round > PATIENCE + self._saved or self.left < MIN_ROUNDS

    def _follow(self, entries: list[Entry], earlier: _Mark, now: _Mark, variables: dict[str, Any]) -> None:
        loop, pending, executor = self._loop, self._queue, self._queue.executor
        tape, counts = Tape(entries, loop.sites, pending.values, executor), pending.world.counts
        messages, nbytes, reorganizations = (b - a for a, b in zip(earlier.counts, now.counts, strict=True))
        paused = True
        while paused:
            rounds = range(self._index, self._rounds.stop)
            self._index, carried = loop.run(tape.rewind(), rounds, variables)
            variables |= carried
            pending.values, whole, paused = tape.waiting(), tape.state.periods - 1, tape.state.paused
            self._saved += whole * (now.round - earlier.round)
            counts.messages += whole * messages
            counts.bytes += whole * nbytes
            counts.reorganizations += whole * reorganizations
        if executor.job.mpi_error:
            executor.raise_mpi_error()
        executor.performed.extend(tape.outcomes())
        self._forget()
        self.resumed = (self._index, *carried.values()) if loop.index else tuple(carried.values())

    def _forget(self) -> None:
        self._marks.clear()
        self._log.clear()
        self._checked = 0

    def _stop(self) -> None:
        self.watching = False
        if self._recycler is not None:
            self._recycler.finish()
        self._queue.recycler = self._recycler = self._queue.executor.log = None
        self._forget()
