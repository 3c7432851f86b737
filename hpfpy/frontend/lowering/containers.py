"""Attributes, and the items of lists and dicts: Python's own, and those that a stretch makes."""

from dataclasses import replace
from typing import Any

from hpfpy.frontend.lowering import growing
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.lowering.memory import Location, Owner
from hpfpy.frontend.numpy import scalars
from hpfpy.frontend.symbolic.values import (
    NONE,
    Items,
    Ref,
    Retry,
    Scalar,
    Sequence,
    Static,
    Suspend,
    Unsupported,
    Unsure,
    Value,
    is_static,
    leaves,
    lift,
    number,
    pack,
    static,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Expr

MAX_LENGTH, MAX_TAIL = 256, 4

HOLDERS = ("record", "fields", "module", "class", "super")
_LASTING = ("range", "row")
_END = "the end of a list is read"
_STORED = "a list is stored into, and counted from its end"


def make(cx: Context, kind: type, items: tuple[Value, ...], keys: tuple[Any, ...] = ()) -> Ref:
    """A new list or dict, all of which is at one location."""
    require_lasting(*items)
    made = Ref(kind.__name__, Owner())
    cx.memory.bind(Location(made.identity, None), Items(kind, items, keys))
    return made


def require_lasting(*values: Value) -> None:
    """An iterator or a view of a dict is compiled only where it is used at once."""
    if any(isinstance(value, Sequence) and value.spelled[0] not in _LASTING for value in leaves(*values)):
        raise Unsupported("an iterator is kept for later")


def adopt(cx: Context, value: Value) -> Value:
    """Give an identity to the lists in a library's result."""
    if not isinstance(value, Items):
        return value
    items = tuple(adopt(cx, item) for item in value.items)
    return (
        make(cx, value.kind, items, value.keys) if value.kind in (list, dict) else replace(value, items=items)
    )


def is_container(value: Value) -> bool:
    return isinstance(value, Ref) and value.form in ("list", "dict")


def inspect(cx: Context, ref: Ref) -> int:
    if ref.identity in cx.appended:
        raise Suspend("a list is read while it grows")
    cx.inspected.add(ref.identity)
    assert ref.read is not None
    return ref.read


def _sure(value: Value | None, what: str) -> Value:
    if value is None or isinstance(value, Unsure):
        raise Suspend(f"{what} may be missing") if value else Unsupported(f"{what} is missing")
    return value


def opened(cx: Context, value: Value) -> Value:
    """What a list, dict or string holds just now. The items are as they are."""
    if not isinstance(value, Ref):
        return value
    if growing.is_grown(cx, value):
        raise Unsupported("a list that has grown in a loop is used in a way that is not compiled")
    if value.read is None:
        if (held := cx.memory.env.get(Location(value.identity, None))) is None:
            raise Suspend("a list or dict is made on some paths only")
        return held
    if value.form == "str":
        cx.reader.pin("value", value.read, "a string")
        return Static(cx.reader.object(value))
    if value.form == "fields":
        return pack(*(cx.reader.part("item", k, value) for k in range(cx.reader.length(value.read))))
    if value.form == "list":
        return Items(list, tuple(item(cx, value, k) for k in range(cx.reader.length(inspect(cx, value)))))
    if value.form == "dict":
        if (known := cx.reader.pin("keys", value.read, "the set of a dict's keys")) is None:
            raise Unsupported("a dict is large, or has keys other than strings and integers")
        keys = tuple(dict.fromkeys([*known, *(at.key for at in cx.memory.in_order(value.identity))]))
        return Items(dict, tuple(item(cx, value, key) for key in keys), keys)
    return value


def plain(cx: Context, value: Value, depth: int = 0) -> Value:
    """The value with all inside it `opened`, for code that only reads it."""
    if isinstance(value := opened(cx, value), Items) and any(isinstance(part, Ref) for part in leaves(value)):
        if depth > 8:
            raise Unsupported("lists nest too deeply")
        return replace(value, items=tuple(plain(cx, part, depth + 1) for part in value.items))
    return value


def size(cx: Context, ref: Ref) -> Value:
    """The length. That of Python's list or string is not compiled in."""
    if ref.form == "list" and ref.read is not None:
        return cx.build.settle(_sure(cx.memory.get(_end(cx, ref, 0)), "the length"))
    if growing.is_grown(cx, ref):
        return cx.build.settle(number(growing.length(cx, ref)))
    if ref.form in ("str", "tuple"):
        return cx.reader.part("size", None, ref, "length")
    if not isinstance(contents := opened(cx, ref), Items):
        raise Unsupported("the length of a Python object is asked for")
    return number(len(contents.items))


def key_of(cx: Context, key: Value) -> Any:
    """A key that must be known now."""
    if isinstance(key := opened(cx, key), Items) and key.kind is tuple:
        return tuple(key_of(cx, part) for part in key.items)
    if isinstance(key, Scalar) and key.expr.type.kind in "iu" and not key.tag:
        key = Scalar(cx.build.assumptions.canonical(key.expr))
    if not is_static(key) or not isinstance(key, Scalar | Static):
        cx.want_known(key)
        raise Unsupported("a list or dict is subscripted by what only the run tells")
    known = static(key)
    if isinstance(known, str) or (isinstance(key, Scalar) and key.expr.type.kind in "iu"):
        return known if isinstance(known, str) else int(known)
    raise Unsupported("a key is not made of strings and integers")


def new_key(cx: Context, key: Value) -> Any:
    """A key that a dict may come to hold, and so must keep its type."""
    if any(isinstance(part, Scalar) and not part.expr.type.weak for part in leaves(key)):
        raise Unsupported("a dict's key is a NumPy scalar")
    return key_of(cx, key)


def _place(cx: Context, ref: Ref, key: Any) -> Location:
    if ref.form != "list":
        return cx.memory.outside(ref, "item", key, ref.steady)
    if not isinstance(key, int):
        raise Unsupported("a list has no such item")
    # Unless it is stored into, an item may have two names, and the length need not be compiled in.
    if key < 0 and _STORED not in cx.build.hosted:
        cx.counted_back.add(ref.identity)
    if ref.identity in cx.counted_back & cx.stored:
        raise Retry(_STORED)
    if -MAX_TAIL <= key < 0 and _STORED not in cx.build.hosted:
        return _end(cx, ref, key)
    read = inspect(cx, ref)
    if key < 0 and _STORED in cx.build.hosted and (key := key + cx.reader.length(read)) < 0:
        raise Unsupported("a list has no such item")
    return cx.memory.outside(ref, "item", key, ref.steady)


def _end(cx: Context, ref: Ref, key: int) -> Location:
    """Where one of the last items of Python's list is, or for 0 its length. Appending keeps those current."""
    if (site := (_END, ref.identity, key)) not in cx.build.hosted and site not in cx.ends:
        if ref.identity in cx.appended:
            raise Retry(site)
        cx.ends.add(site)
    return _ending(cx, ref, key)


def _ending(cx: Context, ref: Ref, key: int) -> Location:
    return cx.memory.outside(ref, "last", key) if key else cx.memory.outside(ref, "size", "length")


def move_end(cx: Context, ref: Ref, value: Value) -> None:
    """The value has been appended."""
    sites = [(_END, ref.identity, key) for key in range(-MAX_TAIL, 1)]
    keys = [site[2] for site in sites if site in cx.ends or site in cx.build.hosted]
    if 0 in keys:
        length = scalars.as_integer(_sure(cx.memory.get(at := _ending(cx, ref, 0)), "the length"))
        cx.memory.bind(at, number(algebra.add(length, 1)))
    for key in range(min(keys, default=0), 0):
        later = _sure(cx.memory.get(_ending(cx, ref, key + 1)), "an item") if key < -1 else value
        if not all(isinstance(part, Scalar) for part in leaves(later)):
            raise Unsupported("a list of more than numbers grows while it is read")
        cx.memory.bind(_ending(cx, ref, key), later)


def find(cx: Context, ref: Ref, key: Any) -> Value | None:
    """The item, or None if there is none."""
    if ref.read is not None:
        found = cx.memory.get(_place(cx, ref, key))
        return found and _sure(found, "an item")
    try:
        return _contents(cx, ref)[key]  # type: ignore[no-any-return]
    except (LookupError, TypeError):
        return None


def item(cx: Context, ref: Ref, key: Any) -> Value:
    return _sure(find(cx, ref, key), "an item")


def _contents(cx: Context, made: Ref) -> Any:
    held = opened(cx, made)
    assert isinstance(held, Items)
    return dict(zip(held.keys, held.items, strict=True)) if held.kind is dict else list(held.items)


def store_item(cx: Context, ref: Ref, key: Value, value: Value) -> None:
    require_lasting(value)
    if ref.form == "dict":
        new_key(cx, key)
    if ref.read is None:
        change(cx, ref, "__setitem__", key, value)
        return
    if ref.identity in cx.copied:
        raise Unsupported("a list is changed where it is also a subscript")
    if ref.form == "list":
        inspect(cx, ref)
        cx.stored.add(ref.identity)
        item(cx, ref, key_of(cx, key))
    cx.memory.bind(_place(cx, ref, key_of(cx, key)), value)


def change(cx: Context, made: Ref, method: str, *args: Value) -> Value:
    """Apply a method to a list or dict that the stretch has made."""
    given: list[Any] = [*map(cx.build.settle, args)]
    require_lasting(*args)
    if method in ("__setitem__", "insert", "pop") and args:
        given[0] = key_of(cx, args[0])
    elif (
        method in ("extend", "update") and len(args) == 1 and isinstance(other := opened(cx, args[0]), Items)
    ):
        if (other.kind is dict) != (method == "update") or other.kind is slice:
            raise Unsupported(f"`.{method}()` is not compiled with this argument")
        given[0] = dict(zip(other.keys, other.items, strict=True)) if other.kind is dict else other.items
    elif method not in ("append", "reverse", "pop"):
        raise Unsupported(f"`.{method}()` is not compiled")
    contents = _contents(cx, made)
    try:
        result: Value | None = getattr(contents, method)(*given)
    except (LookupError, TypeError, AttributeError) as error:
        raise Unsupported(f"`.{method}()` fails") from error
    if len(contents) > MAX_LENGTH:
        raise Suspend("a list grows long")
    keys, items = (tuple(contents), contents.values()) if isinstance(contents, dict) else ((), contents)
    cx.memory.bind(Location(made.identity, None), Items(type(contents), tuple(items), keys))
    return result or NONE


def method(cx: Context, ref: Ref, name: str, args: list[Value]) -> Value:
    if ref.form == "dict" and name == "get" and 1 <= len(args) <= 2:
        return find(cx, ref, key_of(cx, args[0])) or (*args, NONE)[1]
    if not args and name in (("keys", "values", "items", "copy") if ref.form == "dict" else ("copy",)):
        held = opened(cx, ref)
        assert isinstance(held, Items)
        return make(cx, held.kind, held.items, held.keys) if name == "copy" else _view(cx, ref, held, name)
    if ref.read is not None:
        raise Unsupported(f"`.{name}()` is not compiled")
    if name == "append" and len(args) == 1 and growing.is_grown(cx, ref):
        growing.append(cx, ref, cx.build.settle(args[0]))
        return NONE
    return change(cx, ref, name, *args)


def _view(cx: Context, ref: Ref, held: Items, name: str) -> Sequence:
    def member(position: Expr) -> Value:
        if (k := algebra.constant(position)) is None or getattr(opened(cx, ref), "keys", ()) != held.keys:
            raise Unsupported("a loop over a dict cannot be unrolled")
        key, value = lift(held.keys[k]), item(cx, ref, held.keys[k])
        return {"keys": key, "values": value, "items": pack(key, value)}[name]

    return Sequence(algebra.integer(len(held.keys)), member, (name, (ref,)))


def attribute(cx: Context, ref: Ref, name: str) -> Value:
    """Of one of the `HOLDERS`. A property is given itself."""
    if name.startswith("__") and not name.endswith("__"):
        raise Unsupported("Python changes names that begin with two underscores")
    at = cx.memory.outside(ref, "attribute", name, ref.form in ("module", "class"))
    return _sure(cx.memory.get(at), f"`.{name}`")


def store_attribute(cx: Context, ref: Ref, name: str, value: Value) -> None:
    require_lasting(value)
    assert ref.read is not None
    if ref.form not in ("record", "module") or name.startswith("__"):
        raise Unsupported(f"`.{name}` of a Python object is assigned")
    if cx.reader.ask("assignable", ref.read, name):
        cx.memory.bind(cx.memory.outside(ref, "attribute", name), value)
        return
    member = cx.memory.first(cx.memory.outside(ref, "attribute", name))
    if not isinstance(member, Ref) or member.form != "property" or not cx.reader.ask("settable", ref.read):
        raise Unsupported(f"assigning `.{name}` runs Python")
    cx.apply(cx.reader.part("attribute", "fset", member), [ref, value], {})
