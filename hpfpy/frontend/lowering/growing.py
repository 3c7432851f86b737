"""Lists of numbers that a stretch makes, fills in a loop and uses up. Python never sees them.

Each is an array with room for all that its loop may append, and a count. `containers.opened` refuses it.
"""

from collections import Counter
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.lowering.memory import Location, Owner
from hpfpy.frontend.numpy import arrays, scalars
from hpfpy.frontend.symbolic.values import (
    Array,
    Items,
    Ref,
    Retry,
    Scalar,
    Sequence,
    Unsupported,
    Value,
    axis,
    number,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Expr
from hpfpy.ir.types import Type
from hpfpy_runtime.calls.callees import WRITING

MAX_TURNS = 1 << 27


class Grown:
    """The kind of the `Items` that hold the array and the count. Their one key is the `Room`."""


@dataclass(eq=False)
class Room:
    """A turn of the loop at `depth` may append so many `times`, and its `latest` lowering has `taken` some.

    The items are of these `types`, which are fixed once one `is_read`. A Retry at `site` gives their dtype.
    """

    site: Hashable
    times: int
    depth: int | None
    types: set[Type]
    is_read: bool = False
    latest: object = None
    taken: int = 0


def _held(cx: Context, value: Value) -> Items | None:
    is_made = isinstance(value, Ref) and value.form == "list" and value.read is None
    held = cx.memory.env.get(Location(value.identity, None)) if isinstance(value, Ref) and is_made else None
    return held if isinstance(held, Items) else None


def is_grown(cx: Context, value: Value) -> bool:
    return (held := _held(cx, value)) is not None and held.kind is Grown


def _parts(cx: Context, ref: Value) -> tuple[Array, Expr, Room]:
    held = _held(cx, ref)
    assert held and isinstance(held.items[0], Array)
    return held.items[0], scalars.as_integer(held.items[1]), held.keys[0]


def _bind(cx: Context, ref: Ref, array: Array, count: Expr, room: Room) -> None:
    cx.memory.bind(Location(ref.identity, None), Items(Grown, (array, number(count)), (room,)))


def may_grow(cx: Context, value: Value | None) -> bool:
    """Whether it is a list of numbers of one dtype, made since the innermost loop's turn began."""
    if not isinstance(value, Ref) or (held := _held(cx, value)) is None or held.kind is not list:
        return False
    assert isinstance(value.identity, Owner)
    if cx.loops and value.identity.born < cx.loops[-1].time:
        return False
    return all(isinstance(item, Scalar) for item in held.items) and len({t.name for t in _types(held)}) < 2


def _types(held: Items) -> set[Type]:
    return {kind for item in held.items if isinstance(item, Scalar) for kind in item.types}


def _is_modest(cx: Context, turns: Expr) -> bool:
    """A loop that ends by `break` may have any range."""
    limit = algebra.le(turns, MAX_TURNS)
    return cx.build.assumptions.on_entry(limit) is None or cx.build.holds(limit)


@contextmanager
def reserved(cx: Context, lists: Counter[Ref], turns: Expr, site: Hashable) -> Iterator[None]:
    """For a loop of so many turns, each of which appends to the lists at most so many times."""
    rooms = []
    for k, (ref, times) in enumerate(lists.items()):
        held = _held(cx, ref)
        assert held
        rooms.append(room := Room((site, k), times, len(cx.loops) + 1, _types(held)))
        dtype = next((kind.name for kind in room.types), cx.build.hosted.get(room.site, "float64"))
        if not _is_modest(cx, turns):
            raise Unsupported("a list that compiled code has made may grow very long")
        length = cx.build.let(algebra.add(algebra.mul(algebra.size(turns), times), len(held.items)), "room")
        array = cx.build.allocate((length,), Type(dtype))
        for position, item in enumerate(held.items):
            cx.build.store(array, (algebra.integer(position),), scalars.as_scalar(item).expr)
        _bind(cx, ref, array, algebra.integer(len(held.items)), room)
    yield
    for room in rooms:
        room.depth = None


def append(cx: Context, ref: Ref, value: Value) -> None:
    array, count, room = _parts(cx, ref)
    if room.depth != len(cx.loops) or not isinstance(value, Scalar):
        raise Unsupported("a list that compiled code has made grows by more than the numbers of one loop")
    room.taken, room.latest = 1 + room.taken * (room.latest is cx.loops[-1]), cx.loops[-1]
    names = {kind.name for kind in value.types}
    if (
        len(names) == 1
        and array.element.name not in names
        and not room.types
        and room.site not in cx.build.hosted
    ):
        raise Retry(room.site, *names)
    is_other = names != {array.element.name} or (room.is_read and not room.types.issuperset(value.types))
    if is_other or room.taken > room.times:
        raise Unsupported("a list that compiled code has made grows too often, or by unlike numbers")
    room.types.update(value.types)
    cx.build.store(array, (count,), value.expr)
    _bind(cx, ref, array, algebra.add(count, 1), room)


def length(cx: Context, ref: Value) -> Expr:
    return _parts(cx, ref)[1]


def sequence(cx: Context, ref: Ref) -> Sequence:
    array, count, room = _parts(cx, ref)

    def item(position: Expr) -> Value:
        if len(room.types) != 1 or length(cx, ref) != count:
            raise Unsupported("a list's items differ in type, or it grows while a loop walks it")
        room.is_read = True
        return Scalar(algebra.cast(array.at((position,)), min(room.types)))

    return Sequence(cx.build.let(count, "length"), item, ("iter", (ref,)))


def as_array(cx: Context, ref: Ref, is_subscript: bool = False) -> Array:
    """What NumPy makes of it. That is an array of doubles if it is empty, unless it is a subscript."""
    array, count, _ = _parts(cx, ref)
    usual = "int64" if is_subscript else "float64"
    if array.element.name != usual and not cx.build.holds(algebra.lt(0, count)):
        raise Unsupported("a list may be empty, and then has no dtype")
    return arrays.copy(cx.build, array.view((cx.build.let(count, "length"),), (axis(0),)))


def given_to(cx: Context, callee: object, ref: Ref) -> Value:
    """What stands for it as the first argument of a library's function."""
    name, room = getattr(callee, "__name__", ""), _parts(cx, ref)[2]
    if callee in (min, max) and not any(kind.weak for kind in room.types):
        room.is_read = True
        return as_array(cx, ref)
    is_numpys = callee is getattr(np, name, None) or callee is getattr(np.linalg, name, None)
    return as_array(cx, ref) if is_numpys and name not in WRITING else ref
