"""Events for `explain`, `predict` and `--profile`. Nothing here runs unless someone is recording."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from hpfpy_runtime.data.exchange import Exchange
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.job.world import World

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
    read or written and `memory` the bytes held of the operands of the whole chain. The launch is
    number `member` of a chain of `chain`, whose halos are `depth` deep. In a real run the chain's
    time is shared between its launches in proportion to their work; `start` is a `perf_counter`.
    """

    source: str
    line: int
    region: object
    form: str
    operands: tuple[Operand, ...]
    space: tuple[range, ...]
    work: float | None
    positions: dict[int, int]
    touched: dict[int, int]
    memory: dict[int, int]
    collectives: int
    member: int
    chain: int
    depth: int
    tiles: tuple[int, ...]
    contracted: tuple[str, ...]
    start: float = 0.0
    compute: float = 0.0
    wait: float = 0.0


@dataclass(frozen=True, slots=True)
class Transfer:
    """One exchange: `traffic[sender, receiver]` is (messages, bytes), for the senders looked at.

    `kind` is "halo", "gather", "reorganize", "write-back" or "accumulate". A transfer that no region
    asked for has no `region`, no `names` and line 0.
    """

    kind: str
    traffic: dict[tuple[int, int], tuple[int, int]] = field(default_factory=dict)
    reorganizations: int = 0
    source: str = ""
    line: int = 0
    region: object = None
    names: tuple[str, ...] = ()
    start: float = 0.0
    wait: float = 0.0


Event = Launch | Transfer

recordings: list[list[Event]] = []


@contextmanager
def record() -> Iterator[list[Event]]:
    """Collect, in order, an event for each region that runs and each exchange. Blocks nest."""
    events: list[Event] = []
    recordings.append(events)
    try:
        yield events
    finally:
        recordings.pop()


def emit(event: Event) -> None:
    for events in recordings:
        events.append(event)


def ranks(world: World) -> Sequence[int]:
    """The ranks that events describe: this one in a real run; all, or a sample, in a dry run."""
    if world.comm is not None:
        return (world.rank,)
    if world.size <= ALL_RANKS:
        return range(world.size)
    size = world.size
    return sorted({0, 1, size // 3, size // 2, size // 2 + 1, size - 2, size - 1, world.rank})


def traffic(world: World, plan: Callable[[int], Exchange]) -> dict[tuple[int, int], tuple[int, int]]:
    """Messages and bytes by sender and receiver, where `plan(rank)` is a rank's part in an exchange."""
    totals: dict[tuple[int, int], tuple[int, int]] = {}
    for rank in ranks(world):
        for message in plan(rank).sends:
            messages, length = totals.get((rank, message.peer), (0, 0))
            totals[rank, message.peer] = messages + 1, length + message.length
    return totals
