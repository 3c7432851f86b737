"""One controller: rank 0 runs the Python, and the other ranks do what it tells them."""

from __future__ import annotations

import itertools
import pickle
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from hpfpy_runtime.job import agreement, threads
from hpfpy_runtime.job import world as worlds

T = TypeVar("T")

MESSAGE_BYTES = 1024
"""An order up to this long takes one broadcast."""

shared: dict[Hashable, Any] = {}
"""What every rank has a part or a copy of, by the numbers that orders use."""

numbers = itertools.count()
_forgotten: list[Hashable] = []


@dataclass(slots=True)
class _Lead:
    """The ranks of `world` are `waiting` for an order, or carrying one out, unless this one `is_alone`."""

    world: worlds.World
    waiting: bool = True
    is_alone: bool = False


_led: list[_Lead] = []


def is_leading() -> bool:
    """Whether other ranks are waiting for this one's orders."""
    return bool(_led) and _led[-1].waiting


def is_in_charge() -> bool:
    return bool(_led)


def share(number: Hashable, value: Any) -> None:
    if not (_led and _led[-1].is_alone):
        shared[number] = value


def forget(number: Hashable) -> None:
    """Drop an entry of `shared`. The other ranks hear of it with the next order."""
    if shared.pop(number, None) is not None and _led:
        _forgotten.append(number)


def everywhere(action: Callable[..., T], *args: Any) -> T:
    """Call a function of a module on all ranks. Unless this one leads, all of them are calling this."""
    if not is_leading():
        return action(*args)
    lead = _led[-1]
    lead.waiting = False
    _send(lead.world, action, args)
    try:
        return action(*args)
    finally:
        lead.waiting = True


def _send(world: worlds.World, action: Callable[..., Any] | None, args: tuple[Any, ...]) -> None:
    dropped = [_forgotten.pop() for _ in range(len(_forgotten))]
    order = pickle.dumps((action, args, dropped), pickle.HIGHEST_PROTOCOL)
    message = len(order).to_bytes(8) + order
    world.comm.Ibcast(bytearray(message[:MESSAGE_BYTES].ljust(MESSAGE_BYTES))).Wait()
    _broadcast(world, bytearray(memoryview(message)[MESSAGE_BYTES:]))


def _broadcast(world: worlds.World, rest: bytearray) -> None:
    """In pieces, since MPI's counts may have only 32 bits."""
    for start in range(0, len(rest), 1 << 30):
        world.comm.Bcast(memoryview(rest)[start : start + (1 << 30)])


@contextmanager
def leading(world: worlds.World) -> Iterator[None]:
    """On rank 0, while the others `follow`."""
    _led.append(_Lead(world))
    try:
        yield
    finally:
        if _led:
            _send(world, None, ())
            _led.pop()


@contextmanager
def alone() -> Iterator[None]:
    """Act as the only rank, with the cores of those that wait."""
    lead = _led[-1]
    if alone not in lead.world.caches:
        with worlds.alone() as own:
            lead.world.caches[alone] = own
    lead.waiting, lead.is_alone = False, True
    try:
        with worlds.enter(lead.world.caches[alone]), threads.borrowed():
            yield
    finally:
        lead.waiting, lead.is_alone = True, False


@contextmanager
def aside() -> Iterator[None]:
    """For a dry run, of which the other ranks hear nothing."""
    led, known = _led[:], dict(shared)
    _led.clear()
    try:
        yield
    finally:
        shared.clear()
        shared.update(known)
        _led[:] = led


def abdicate() -> None:
    """In a forked process, which has no ranks."""
    _led.clear()


def follow(world: worlds.World) -> None:
    """Carry out orders until the controller has no more."""
    first = bytearray(MESSAGE_BYTES)
    while True:
        agreement.wait_idly(world.comm.Ibcast(first))
        length = int.from_bytes(first[:8])
        rest = bytearray(max(8 + length - MESSAGE_BYTES, 0))
        _broadcast(world, rest)
        action, args, dropped = pickle.loads((first + rest)[8 : 8 + length])
        for number in dropped:
            shared.pop(number, None)
        if action is None:
            return
        try:
            action(*args)
        except MemoryError:
            raise  # Only this rank knows of it, so it must end the job.
        except Exception:
            continue  # The controller has met the same error, and the program may handle it.
