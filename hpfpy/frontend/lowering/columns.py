"""The items that a loop picks from Python's long lists, strings and dicts, which are read as arrays."""

from typing import TypeGuard

from hpfpy.frontend.lowering import containers, copies
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.lowering.reading import MAX_ITEMS
from hpfpy.frontend.numpy import arrays, indexing, scalars
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Items,
    Member,
    Ref,
    Scalar,
    Sequence,
    Static,
    Suspend,
    Unsupported,
    Value,
    Word,
    axis,
    either,
    number,
    pack,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Const, Expr
from hpfpy.ir.types import INT
from hpfpy_runtime.calls import columns
from hpfpy_runtime.calls.lookup import OPAQUE

MAX_CHOICES = 16
"""Among so few items, a chain of tests picks one."""

MAX_LETTERS = 8
"""A slice of a long string that is no longer than this can be compared and looked up."""

_ODD_KEYS = "a dict is subscripted by what only the run tells, and not by small integers or letters"
_MEMBERS = {"record": "member", "entry": "entry"}
_PINNED = {"list": "length", "tuple": "length", "dict": "keys", "str": "value"}
"""What code for a short one rests on."""


def is_long(cx: Context, value: Value) -> bool:
    """Whether it is one of Python's containers, and cannot be read item by item."""
    if not isinstance(value, Ref) or value.read is None or value.form not in _PINNED:
        return False
    is_changing = cx.reader.keeps_changing(_PINNED[value.form], value.read)
    return len(cx.reader.object(value)) > MAX_ITEMS or is_changing


def is_picked_from(cx: Context, value: Ref, key: Value) -> bool:
    """Whether a list had better be read as arrays, for a subscript that is not a constant."""
    if not isinstance(key, Scalar):
        return is_long(cx, value) and isinstance(key, Items) and key.kind is slice
    if not cx.loops or value.read is None or value.form not in ("list", "tuple", "str"):
        return False
    if is_long(cx, value):
        return True
    sort = columns.sort(items := cx.reader.object(value))
    if sort is None or isinstance(key.expr, Const) or copies.site_of(cx, value.read) in cx.build.hosted:
        return False
    if sort[0] not in ("number", "scalar", "either"):
        cx.want_known(key)
    return sort[0] in ("row", "record", "entry", "letter") or len(items) > MAX_CHOICES


def is_looked_up(cx: Context, ref: Ref, key: Value) -> bool:
    """Whether a loop asks one of Python's dicts for a key that only the run tells."""
    if ref.form != "dict" or not cx.loops:
        return False
    try:
        containers.key_of(cx, key)
    except Unsupported as problem:
        if ref.read is None:  # Once Python has it, a stretch that starts at the loop can copy it.
            raise Suspend(str(problem)) from None
        return True
    return False


def is_row(value: Value) -> TypeGuard[Sequence]:
    return isinstance(value, Sequence) and value.spelled[0] == "row"


def is_walked_by(cx: Context, value: Value) -> bool:
    """Whether it is an iterator over a long list or dict."""
    parts = value.spelled[1] if isinstance(value, Sequence) and not is_row(value) else ()
    return any(is_row(part) or is_long(cx, part) or is_walked_by(cx, part) for part in parts)


def item(cx: Context, ref: Ref, position: Expr) -> Value:
    """At a position that is in range."""
    copies.require_allowed(cx, ref)
    if (found := cx.reader.ask("sort", ref.read or 0)) is None:
        raise Unsupported("the items of a long list differ in kind, or are not made of numbers")
    sort, *width = found
    copies.charge(cx, ref, sort)
    position = cx.build.let(position)
    match sort:
        case "number" | "scalar" | "either":
            return _number(cx, ref, sort, position)
        case "tuple":
            parts = (item(cx, copies.part(cx, ref, "column", k), position) for k in range(*width))
            return Items(tuple, tuple(parts), is_listed=True)
        case "slice":
            bounds = (copies.part(cx, ref, "bounds", name) for name in ("start", "stop", "step"))
            return Items(slice, tuple(item(cx, part, position) for part in bounds), is_listed=True)
        case "none":
            return NONE
        case "array":
            stack = copies.array(cx, ref, "stacked")
            return stack.view(stack.shape[1:], (position, *map(axis, range(stack.ndim - 1))))
        case "letter":
            code = cx.build.let(algebra.cast(copies.array(cx, ref, "codes").at((position,)), INT), "letter")
            return word(ref, (code,))
        case "record" | "entry":
            return Member(_MEMBERS[sort], (ref.identity, position), ref.read, of=ref, position=position)
    offsets = copies.array(cx, ref, "offsets")
    start, stop = (cx.build.let(algebra.cast(offsets.at((algebra.add(position, k),)), INT)) for k in (0, 1))
    if sort == "row":
        return _row(cx, copies.part(cx, ref, "joined"), start, algebra.sub(stop, start))
    whole = copies.array(cx, ref, "concatenated")
    index = (algebra.add(start, axis(0)), *map(axis, range(1, whole.ndim)))
    return whole.view((algebra.sub(stop, start), *whole.shape[1:]), index)


def word(source: Ref, codes: tuple[Expr, ...]) -> Word:
    return Word("letter", ("letter", codes), source.read, codes=codes)


def _number(cx: Context, ref: Ref, sort: str, position: Expr) -> Scalar:
    value = copies.array(cx, ref, "numbers").at((position,))
    if sort == "either":
        return either(value, scalars.truth(copies.array(cx, ref, "strengths").at((position,))))
    return Scalar(algebra.cast(value, value.type._replace(weak=True)) if sort == "number" else value)


def _row(cx: Context, ref: Ref, start: Expr, length: Expr) -> Sequence:
    spelled = ("row", (ref, number(start), number(length)))
    return Sequence(length, lambda k: item(cx, ref, algebra.add(start, k)), spelled)


def sequence(cx: Context, ref: Ref, view: str = "keys") -> Sequence:
    """All of a list or tuple, or a view of a dict."""
    containers.inspect(cx, ref)
    if ref.form != "dict":
        return _row(cx, ref, algebra.ZERO, copies.length(cx, ref))

    def viewed(position: Expr) -> Value:
        copies.charge(cx, ref, "view")
        parts = ("keys", "values") if view == "items" else (view,)
        found = [item(cx, copies.part(cx, ref, "listed", part), position) for part in parts]
        return pack(*found) if view == "items" else found[0]

    return Sequence(copies.length(cx, ref), viewed, (view, (ref,)))


def sliced(cx: Context, row: Sequence, key: Items) -> Sequence:
    start, length, step = indexing.resolve_slice(cx.build, key, row.length)
    if algebra.constant(step) != 1:
        raise Unsupported("a long list is sliced with a step")
    ref, first, _ = row.spelled[1]
    assert isinstance(ref, Ref)
    return _row(cx, ref, algebra.add(scalars.as_integer(first), start), algebra.size(length))


def as_word(value: Value) -> Value:
    """A short slice of a long string as a word. Any other value stays as it is."""
    if not is_row(value) or not isinstance(ref := value.spelled[1][0], Ref) or ref.form != "str":
        return value
    if not 0 < (count := algebra.constant(value.length) or 0) <= MAX_LETTERS:
        return value
    letters = (value.item(algebra.integer(k)) for k in range(count))
    return word(ref, tuple(letter.codes[0] for letter in letters if isinstance(letter, Word)))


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


def _integer(cx: Context, key: Value) -> Expr:
    if not isinstance(key, Scalar) or any(kind.kind != "i" for kind in key.types):
        raise Unsupported(_ODD_KEYS)
    return cx.build.let(scalars.as_integer(key))


def _place(cx: Context, ref: Ref, key: Value) -> Expr:
    """The key's position in the dict, or -1."""
    parts = tuple(map(as_word, key.items if isinstance(key, Items) and key.kind is tuple else (key,)))
    widths = tuple(len(part.codes) if isinstance(part, Word) else 0 for part in parts)
    letters = widths if isinstance(key, Items) else widths[0]
    if not parts or columns.places(cx.reader.object(ref), letters) is OPAQUE:
        raise Unsupported(_ODD_KEYS)
    copies.charge(cx, ref, "key")
    at = [k for part in parts for k in _subscripts(cx, ref, part)]
    return _entry_of(cx, copies.array(cx, ref, "places", letters), at)


def _subscripts(cx: Context, ref: Ref, part: Value) -> list[Expr]:
    if not isinstance(part, Word):
        return [_integer(cx, part)]
    return [_entry_of(cx, copies.array(cx, ref, "alphabet"), [code]) for code in part.codes]


def _entry_of(cx: Context, table: Array, at: list[Expr]) -> Expr:
    """Outside the table, -1."""
    limits = (algebra.both(algebra.le(0, k), algebra.lt(k, n)) for k, n in zip(at, table.shape, strict=True))
    cx.build.assign(place := cx.build.variable("place", INT), algebra.integer(-1))
    with cx.build.when(algebra.both(*limits)):
        cx.build.assign(place, algebra.cast(table.at(tuple(at)), INT))
    return place


def has_key(cx: Context, ref: Ref, key: Value) -> Expr:
    return algebra.le(0, _place(cx, ref, key))


def look_up(cx: Context, ref: Ref, key: Value) -> Value:
    cx.build.require(algebra.le(0, place := _place(cx, ref, key)), "KeyError", "the dict has no such key")
    return item(cx, copies.part(cx, ref, "listed", "values"), place)


def entry(cx: Context, member: Member, key: Value) -> Value:
    """An item of a dict in a list."""
    return item(cx, copies.part(cx, member.of, "entries", containers.key_of(cx, key)), member.position)


def equals(cx: Context, own: Word, other: Value) -> Expr:
    if isinstance(other, Word):
        codes = other.codes
    elif isinstance(text := containers.opened(cx, other), Static) and type(text.value) is str:
        codes = tuple(algebra.integer(ord(letter)) for letter in text.value)
    else:
        raise Unsupported("a letter is compared with what is no string")
    return algebra.both(*map(algebra.eq, own.codes, codes)) if len(codes) == len(own.codes) else algebra.FALSE


def fields(cx: Context, member: Member) -> Value:
    """The items of a named tuple."""
    _, width = cx.reader.ask("sort", member.read or 0)
    if width is None:
        raise Unsupported("a Python object is iterated over")
    return pack(*(item(cx, copies.part(cx, member.of, "column", k), member.position) for k in range(width)))


def attribute(cx: Context, member: Member, name: str) -> Value:
    if isinstance(code := _code(cx, member, name), Ref) and code.form == "property":
        return cx.apply(cx.reader.part("attribute", "fget", code), [member], {})
    return item(cx, copies.part(cx, member.of, "fields", name), member.position)


def method(cx: Context, member: Member, name: str) -> Ref:
    if not isinstance(code := _code(cx, member, name), Ref) or code.form != "function":
        raise Unsupported(f"`.{name}()` is not compiled")
    return code


def _code(cx: Context, member: Member, name: str) -> Value:
    if name.startswith("__"):
        raise Unsupported("Python changes names that begin with two underscores")
    return cx.reader.part("method", name, member.of)
