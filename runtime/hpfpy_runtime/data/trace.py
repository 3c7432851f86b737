"""Events for `explain`, `predict` and `--profile`. Nothing here runs unless someone is recording."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, NamedTuple, Protocol

from hpfpy_runtime.data.exchange import Exchange
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.job.world import World
from hpfpy_runtime.machine import cost

ALL_RANKS = 64
"""Dry runs on more ranks than this look at a sample of them."""


@dataclass(frozen=True, slots=True)
class Operand:
    """A buffer as a region finds it. `layout` is None if every rank holds all of it."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    layout: Layout | None
    written: bool


@dataclass(frozen=True, slots=True)
class Launch:
    """One launch of a region. The dicts have an entry for each rank looked at (see `ranks`).

    `positions` include those computed redundantly; `work` is per position; `touched` is the bytes
    read or written, `stored` those written, and `memory` the bytes held of the operands of the whole
    chain. `grid` has the ranks along each dim, unless all run everything.
    The launch is number `member` of a chain of `chain`, whose halos are `depth` deep. In a real
    run the chain's time is shared between its launches in proportion to their work; `start` is a
    `perf_counter`. A dry run gives the chain's `plan`, and the packed `values` of its first run.
    """

    source: str
    line: int
    region: Any
    form: str
    operands: tuple[Operand, ...]
    space: tuple[range, ...]
    work: float | None
    positions: dict[int, int]
    touched: dict[int, int]
    stored: dict[int, int]
    memory: dict[int, int]
    collectives: int
    member: int
    chain: int
    depth: int
    tiles: tuple[int, ...]
    contracted: tuple[str, ...]
    grid: tuple[int, ...] = ()
    plan: Any = None
    values: Sequence[bytes] = ()
    start: float = 0.0
    compute: float = 0.0
    wait: float = 0.0


class Load(NamedTuple):
    """What one rank sends and receives in an exchange, in messages and in bytes."""

    sends: int
    sent: int
    receives: int
    received: int


@dataclass(frozen=True, slots=True)
class Traffic:
    """The `loads` of the ranks looked at, and unless they are a sample, the bytes by sender and receiver.

    A dry run also gives the `part` of any rank.
    """

    loads: dict[int, Load] = field(default_factory=dict)
    pairs: dict[tuple[int, int], int] = field(default_factory=dict)
    part: Callable[[int], Exchange] | None = field(default=None, compare=False)

    def totals(self, size: int) -> tuple[int, int]:
        """Messages and bytes among `size` ranks. In a sample, a rank stands for all up to the next.

        Senders are often few, as in a broadcast, so it is the receivers that are counted.
        """
        ranks = sorted(self.loads)
        stops = [*ranks[1:], size] if size > ALL_RANKS else [rank + 1 for rank in ranks]
        shares = [(stop - rank, self.loads[rank]) for rank, stop in zip(ranks, stops, strict=False)]
        return sum(n * load.receives for n, load in shares), sum(n * load.received for n, load in shares)


@dataclass(frozen=True, slots=True)
class Transfer:
    """One exchange. `kind` is "halo", "gather", "reorganize", "write-back" or "accumulate".

    One that no region asked for has no `region` and no `source`, and line 0 outside generated code.
    """

    kind: str
    traffic: Traffic
    reorganizations: int = 0
    source: str = ""
    line: int = 0
    region: object = None
    names: tuple[str, ...] = ()
    start: float = 0.0
    wait: float = 0.0


class Task(NamedTuple):
    """A tile in a static schedule, in predicted seconds. A `critical` one is on the longest path."""

    rank: int
    start: float
    end: float
    critical: bool = False


@dataclass(frozen=True, slots=True)
class Schedule:
    """One run of a graph of tile tasks, with all that it sends. `method` says how it was scheduled.

    `seconds` is the predicted time, if that is more than the tasks take. `borrowed` is the most bytes of
    others' tiles that a rank holds, and would hold if it freed none.
    `estimates` has the seconds of each method that was weighed. A dry run gives the `way` that was chosen,
    and the packed `values`.
    """

    source: str
    line: int
    operands: tuple[Operand, ...]
    tasks: tuple[Task, ...]
    traffic: Traffic
    method: str = ""
    seconds: float = 0.0
    notes: tuple[str, ...] = ()
    memory: dict[int, int] = field(default_factory=dict)
    borrowed: tuple[int, int] = (0, 0)
    estimates: dict[str, float] = field(default_factory=dict)
    way: Any = None
    values: Sequence[bytes] = ()
    start: float = 0.0
    compute: float = 0.0
    wait: float = 0.0


@dataclass(frozen=True, slots=True)
class Interval:
    """Time outside kernels: `kind` is "compile" or "interpreted"."""

    kind: str
    source: str
    line: int
    start: float = 0.0
    compute: float = 0.0


Event = Launch | Transfer | Schedule | Interval


class Listener(Protocol):
    def append(self, event: Event, /) -> None: ...


recordings: list[Listener] = []


@contextmanager
def listen(listener: Listener) -> Iterator[None]:
    """Pass on, in order, an event for each region that runs and each exchange. Blocks nest."""
    recordings.append(listener)
    try:
        yield
    finally:
        recordings.pop()


@contextmanager
def record() -> Iterator[list[Event]]:
    """`listen` with a list."""
    events: list[Event] = []
    with listen(events):
        yield events


def emit(event: Event) -> None:
    for events in recordings:
        events.append(event)


@contextmanager
def interval(kind: str, source: str = "", line: int = 0) -> Iterator[None]:
    start = time.perf_counter()
    yield
    emit(Interval(kind, source, line, start, time.perf_counter() - start))


def ranks(world: World) -> Sequence[int]:
    """The ranks that events describe: this one in a real run; all, or a sample, in a dry run."""
    if world.comm is not None:
        return (world.rank,)
    if world.size <= ALL_RANKS:
        return range(world.size)
    size = world.size
    kinds = [min(group.first_rank + 1, size - 1) for group in cost.current(size).groups[:8]]
    return sorted({0, *kinds, size // 32, size // 6, size // 2, size - 1, world.rank})


def traffic(world: World, plan: Callable[[int], Exchange]) -> Traffic:
    """The traffic of an exchange in which `plan(rank)` is a rank's part."""
    loads: dict[int, Load] = {}
    pairs: dict[tuple[int, int], int] = {}
    parts = {rank: plan(rank) for rank in ranks(world)}
    for rank, part in parts.items():
        received = sum([message.length for message in part.receives])
        loads[rank] = Load(len(part.sends), part.bytes, len(part.receives), received)
        for message in part.sends if world.size <= ALL_RANKS else ():
            pairs[rank, message.peer] = pairs.get((rank, message.peer), 0) + message.length
    if world.comm is not None:
        return Traffic(loads, pairs)
    return Traffic(loads, pairs, lambda rank: parts[rank] if rank in parts else plan(rank))


def generated_frame() -> FrameType | None:
    """The innermost frame of generated code, whose first parameter is always `call`."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and (frame.f_code.co_varnames[:1] != ("call",) or "rt" not in frame.f_globals):
        frame = frame.f_back
    return frame


def current_line() -> int:
    """The source line that generated code is running, or 0."""
    frame = generated_frame()
    return cited(frame.f_code, frame.f_lineno).line if frame else 0


class Citations(NamedTuple):
    """What a generated function takes from one source, of which `digest` tells the text.

    `lines` has the source's line for the code from each offset after the `def` up to the next.
    """

    source: str
    digest: str
    lines: Mapping[int, int]


class Cited(NamedTuple):
    line: int = 0
    digest: str = ""


citations: dict[tuple[str, str], Sequence[Citations]] = {}
"""Those of each generated function, by its file and name."""


@lru_cache(maxsize=1024)
def _cited(file: str, function: str, offset: int) -> Cited:
    return cited_at(citations.get((file, function), ()), offset)


CITED = "_hpfpy_cited"
"""Where an error keeps its `Cited` on the way out, if no line of generated Python stands for it."""


def cited_at(cites: Sequence[Citations], offset: int) -> Cited:
    passed = [
        (start, Cited(line, each.digest))
        for each in cites
        for start, line in each.lines.items()
        if start <= offset
    ]
    return max(passed)[1] if passed else Cited()


def cited(code: CodeType, number: int) -> Cited:
    """Where a line of generated code comes from."""
    return _cited(code.co_filename, code.co_name, number - code.co_firstlineno)
