"""Python's long lists and dicts, whose items a loop picks as it runs.

They are copied at each entry, with an array for each part of the items that is used. So a stretch only reads
them, hands back none of their arrays or objects, and changes nothing that they hold.
"""

from collections.abc import Hashable
from dataclasses import replace
from typing import TypeGuard

from hpfpy.frontend.lowering import containers
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.lowering.reading import MAX_ITEMS
from hpfpy.frontend.numpy import arrays, indexing, scalars
from hpfpy.frontend.symbolic.values import (
    Array,
    Items,
    Member,
    Ref,
    Retry,
    Scalar,
    Sequence,
    Suspend,
    Unsupported,
    Value,
    axis,
    number,
    pack,
    union,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Bind, Block, Expr, Store
from hpfpy.ir.types import INT, TYPES
from hpfpy.ir.walk import effects, statements
from hpfpy_runtime.calls import columns
from hpfpy_runtime.calls.lookup import OPAQUE

MAX_CHOICES = 16
"""Among so few items, a chain of tests picks one."""

_CHANGED = "a loop changes a long list that it reads, or what that holds"
_COPYING = {"number": 40, "scalar": 60, "either": 150, "tuple": 60, "row": 60, "record": 400, "key": 300}
_COPYING |= {"array": 700, "ragged": 700, "entry": 20}
"""What an item of each sort costs at an entry, in element operations."""


def is_long(cx: Context, value: Value) -> bool:
    """Whether it is one of Python's containers, and cannot be read item by item."""
    if not isinstance(value, Ref) or value.read is None or value.form not in ("list", "tuple", "dict"):
        return False
    question = "keys" if value.form == "dict" else "length"
    return len(cx.reader.object(value)) > MAX_ITEMS or cx.reader.keeps_changing(question, value.read)


def is_picked_from(cx: Context, value: Ref, key: Value) -> bool:
    """Whether a list had better be read as arrays, for a subscript that is not a constant."""
    if not isinstance(key, Scalar):
        return is_long(cx, value) and isinstance(key, Items) and key.kind is slice
    if not cx.loops or value.read is None or value.form not in ("list", "tuple"):
        return False
    if is_long(cx, value):
        return True
    sort = columns.sort(items := cx.reader.object(value))
    if sort is None or _site(cx, value.read) in cx.build.hosted:
        return False
    if sort[0] not in ("number", "scalar", "either"):
        cx.want_known(key)
    return sort[0] in ("row", "record") or len(items) > MAX_CHOICES


def is_looked_up(cx: Context, ref: Ref, key: Value) -> bool:
    """Whether a loop asks one of Python's dicts for a key that only the run tells."""
    if ref.form != "dict" or ref.read is None or not cx.loops:
        return False
    try:
        containers.key_of(cx, key)
    except Unsupported:
        return True
    return False


def is_row(value: Value) -> TypeGuard[Sequence]:
    return isinstance(value, Sequence) and value.spelled[0] == "row"


def is_walked_by(cx: Context, value: Value) -> bool:
    """Whether it is an iterator over a long list or dict."""
    parts = value.spelled[1] if isinstance(value, Sequence) and not is_row(value) else ()
    return any(is_row(part) or is_long(cx, part) or is_walked_by(cx, part) for part in parts)


def _require_allowed(cx: Context, ref: Ref) -> None:
    if (site := _site(cx, ref.read or 0)) in cx.build.hosted:
        reason = cx.build.hosted[site]  # The change may come before the loop, or after it.
        raise (Suspend if reason == _CHANGED else Unsupported)(reason)


def _charge(cx: Context, ref: Ref, sort: str) -> None:
    _require_allowed(cx, ref)
    cx.columns[ref.read or 0, sort] = algebra.mul(_length(cx, ref), _COPYING[sort])


def _site(cx: Context, read: int) -> Hashable:
    """One for all the copies that come of a container."""
    while cx.reader.log[read].how in columns.STEPS:
        read = cx.reader.log[read].of or 0
    return "columns", cx.reader.routes[read]


def _length(cx: Context, ref: Ref) -> Expr:
    return scalars.as_integer(cx.reader.part("size", None, replace(ref, steady=False), "length"))


def _part(cx: Context, ref: Ref, step: str, key: object = None) -> Ref:
    part = cx.reader.part(step, key, replace(ref, steady=False))
    assert isinstance(part, Ref)
    return part


def _array(cx: Context, ref: Ref, step: str, key: object = None) -> Array:
    if not isinstance(array := cx.reader.part(step, key, replace(ref, steady=False), step), Array):
        raise Unsupported("a list holds numbers that are not compiled")
    cx.build.constants[array.buffer] = cx.build.copies[array.buffer] = _site(cx, ref.read or 0)
    return array


def item(cx: Context, ref: Ref, position: Expr) -> Value:
    """At a position that is in range."""
    _require_allowed(cx, ref)
    if (found := cx.reader.ask("sort", ref.read or 0)) is None:
        raise Unsupported("the items of a long list differ in kind, or are not made of numbers")
    sort, *width = found
    _charge(cx, ref, sort)
    position = cx.build.let(position)
    match sort:
        case "number" | "scalar" | "either":
            return _number(cx, ref, sort, position)
        case "tuple":
            return pack(*(item(cx, _part(cx, ref, "column", k), position) for k in range(*width)))
        case "array":
            stack = _array(cx, ref, "stacked")
            return stack.view(stack.shape[1:], (position, *map(axis, range(stack.ndim - 1))))
        case "record":
            return Member("member", (ref.identity, position), ref.read, of=ref, position=position)
    offsets = _array(cx, ref, "offsets")
    start, stop = (cx.build.let(algebra.cast(offsets.at((algebra.add(position, k),)), INT)) for k in (0, 1))
    if sort == "row":
        return _row(cx, _part(cx, ref, "joined"), start, algebra.sub(stop, start))
    whole = _array(cx, ref, "concatenated")
    index = (algebra.add(start, axis(0)), *map(axis, range(1, whole.ndim)))
    return whole.view((algebra.sub(stop, start), *whole.shape[1:]), index)


def _number(cx: Context, ref: Ref, sort: str, position: Expr) -> Scalar:
    value = _array(cx, ref, "numbers").at((position,))
    weak = value.type._replace(weak=True)
    if sort != "either":
        return Scalar(algebra.cast(value, weak) if sort == "number" else value)
    is_strong = scalars.truth(_array(cx, ref, "strengths").at((position,)))
    tags = (algebra.integer(TYPES.index(kind)) for kind in (value.type, weak))
    return union(value, (weak, value.type), algebra.select(is_strong, *tags))


def _row(cx: Context, ref: Ref, start: Expr, length: Expr) -> Sequence:
    spelled = ("row", (ref, number(start), number(length)))
    return Sequence(length, lambda k: item(cx, ref, algebra.add(start, k)), spelled)


def sequence(cx: Context, ref: Ref, view: str = "keys") -> Sequence:
    """All of a list or tuple, or a view of a dict."""
    containers.inspect(cx, ref)
    if ref.form != "dict":
        return _row(cx, ref, algebra.ZERO, _length(cx, ref))

    def entry(position: Expr) -> Value:
        _charge(cx, ref, "entry")
        parts = ("keys", "values") if view == "items" else (view,)
        found = [item(cx, _part(cx, ref, "listed", part), position) for part in parts]
        return pack(*found) if view == "items" else found[0]

    return Sequence(_length(cx, ref), entry, (view, (ref,)))


def sliced(cx: Context, row: Sequence, key: Items) -> Sequence:
    start, length, step = indexing.resolve_slice(cx.build, key, row.length)
    if algebra.constant(step) != 1:
        raise Unsupported("a long list is sliced with a step")
    ref, first, _ = row.spelled[1]
    assert isinstance(ref, Ref)
    return _row(cx, ref, algebra.add(scalars.as_integer(first), start), algebra.size(length))


def indices(cx: Context, row: Sequence) -> Array:
    """A row of integers as a subscript. A tuple there would stand for several."""
    ref = row.spelled[1][0]
    assert isinstance(ref, Ref) and ref.read is not None
    how, _, of, _ = cx.reader.log[ref.read]
    is_listed = cx.reader.ask("sort", of or 0)[1] if how == "joined" else ref.form == "list"

    def index(at: tuple[Expr, ...]) -> Expr:
        found = scalars.as_scalar(row.item(at[0]))
        if not is_listed or found.expr.type.kind != "i":
            raise Unsupported("a subscript is not a list of integers")
        return found.expr

    return arrays.tabulate(
        cx.build, (row.length,), INT.strong, lambda at: algebra.cast(index(at), INT.strong)
    )


def _place(cx: Context, ref: Ref, key: Value) -> Expr:
    """The key's position in the dict, or -1."""
    is_tuple = isinstance(key, Items) and key.kind is tuple
    parts = key.items if is_tuple and isinstance(key, Items) else (key,)
    width = len(parts) if is_tuple else None
    is_whole = all(isinstance(p, Scalar) and all(t.kind == "i" for t in p.types) for p in parts)
    if not parts or not is_whole or columns.places(cx.reader.object(ref), width) is OPAQUE:
        raise Unsupported("a dict is subscripted by what only the run tells, and not by small integers")
    _charge(cx, ref, "key")
    table, at = _array(cx, ref, "places", width), [cx.build.let(scalars.as_integer(p)) for p in parts]
    limits = (algebra.both(algebra.le(0, k), algebra.lt(k, n)) for k, n in zip(at, table.shape, strict=True))
    cx.build.assign(place := cx.build.variable("place", INT), algebra.integer(-1))
    with cx.build.when(algebra.both(*limits)):
        cx.build.assign(place, algebra.cast(table.at(tuple(at)), INT))
    return place


def has_key(cx: Context, ref: Ref, key: Value) -> Expr:
    return algebra.le(0, _place(cx, ref, key))


def look_up(cx: Context, ref: Ref, key: Value) -> Value:
    cx.build.require(algebra.le(0, place := _place(cx, ref, key)), "KeyError", "the dict has no such key")
    return item(cx, _part(cx, ref, "listed", "values"), place)


def fields(cx: Context, member: Member) -> Value:
    """The items of a named tuple."""
    _, width = cx.reader.ask("sort", member.read or 0)
    if width is None:
        raise Unsupported("a Python object is iterated over")
    return pack(*(item(cx, _part(cx, member.of, "column", k), member.position) for k in range(width)))


def attribute(cx: Context, member: Member, name: str) -> Value:
    if isinstance(code := _code(cx, member, name), Ref) and code.form == "property":
        return cx.apply(cx.reader.part("attribute", "fget", code), [member], {})
    return item(cx, _part(cx, member.of, "fields", name), member.position)


def method(cx: Context, member: Member, name: str) -> Ref:
    if not isinstance(code := _code(cx, member, name), Ref) or code.form != "function":
        raise Unsupported(f"`.{name}()` is not compiled")
    return code


def _code(cx: Context, member: Member, name: str) -> Value:
    if name.startswith("__"):
        raise Unsupported("Python changes names that begin with two underscores")
    return cx.reader.part("code", name, member.of)


def net_work(cx: Context, body: Block, work: Expr | None) -> Expr | None:
    """The work, less that of the copies. Lowering starts again without those that are wrong or in vain."""
    costs: dict[Hashable, Expr] = {}
    for (read, _), cost in cx.columns.items():
        site = _site(cx, read)
        costs[site] = algebra.add(costs.get(site, 0), cost)
    used = {site for buffer, site in cx.build.copies.items() if buffer in effects(*body).reads}
    for site, cost in costs.items():
        if site not in used:
            reasons = (taken.reason for taken in cx.exits if taken.reason)
            raise Retry(site, next(reasons, "a loop walks a long list"))
        if work is None or cx.build.assumptions.on_entry(algebra.lt(work, algebra.mul(cost, 2))):
            raise Retry(site, "a loop does too little to make up for copying a list")
    for read, sort in cx.columns:
        _require_unchanged(cx, read, sort, _changed(cx, body))
    return work and algebra.sub(work, algebra.add(0, *costs.values()))


def _changed(cx: Context, body: Block) -> list[int]:
    """A read for each array, container and object of Python's that the stretch may change."""
    stored: set[object] = {s.target.buffer for s in statements(body) if isinstance(s, Store)}
    stored |= {source for s in statements(body) if isinstance(s, Bind) for source in s.sources}
    slots = {at.owner for at in cx.memory.written} | cx.appended
    holders = (k for k, read in enumerate(cx.reader.log) if getattr(read.found, "slot", None) in slots)
    return [*holders, *(read for read, array in cx.reader.origins.values() if array.buffer in stored)]


def _require_unchanged(cx: Context, read: int, sort: str, changed: list[int]) -> None:
    reader = cx.reader
    for other in changed:
        is_same = reader.inputs.values[other] is reader.inputs.values[read]
        is_array = reader.log[other].found.form in ("array", "transposed")
        if not is_same and sort in (("array", "ragged") if is_array else ("row", "record")):
            memories = _part(cx, Ref("list", None, read), "memories")
            is_same = reader.ask("shares", memories.read or 0, other)
        if is_same:
            raise Retry(_site(cx, read), _CHANGED)
