"""Reading variables, attributes and items."""

from collections import defaultdict
from dataclasses import replace
from types import ModuleType

import numpy as np

from hpfpy.frontend.lowering import columns, containers, control, growing, objects, operators, sequences
from hpfpy.frontend.lowering.context import Context, Frame
from hpfpy.frontend.lowering.definitions import prelude
from hpfpy.frontend.lowering.memory import Location
from hpfpy.frontend.numpy import arrays, indexing
from hpfpy.frontend.numpy.intrinsics import PRELUDE_NAMES
from hpfpy.frontend.symbolic.values import (
    Array,
    Items,
    Member,
    Ref,
    Scalar,
    Selection,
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
from hpfpy.ir.nodes import Expr, Op
from hpfpy.ir.types import Type
from hpfpy_runtime.calls.inputs import is_normal_distribution
from hpfpy_runtime.rewriting.control import is_hidden

MAX_LISTED = 4
_BOUNDS = ("start", "stop", "step")


def variable(cx: Context, name: str) -> Value:
    if cx.frame.function is None and not is_hidden(name) and not _is_visible(cx.frame, name):
        return Static(definition) if (definition := prelude(name)) else PRELUDE_NAMES[name]
    at = cx.locate(name)
    value = cx.memory.get(at)
    error, message = "NameError", f"name {name!r} is not defined"
    if isinstance(at.owner, Frame) and at.owner.definition is not cx.frame.definition:
        message = f"cannot access free variable {name!r} where it is not associated with a value"
        message += " in enclosing scope"
    elif isinstance(at.owner, Frame):
        error = "UnboundLocalError"
        message = f"cannot access local variable {name!r} where it is not associated with a value"
    if value is None:
        raise cx.build.fail(error, message)
    if isinstance(value, Unsure):
        cx.build.require(value.defined, error, message)
        value = value.value
    return value if _is_private(at) else taken(cx, value)


def _is_visible(frame: Frame | None, name: str) -> bool:
    return frame is not None and (name in frame.locals or _is_visible(frame.parent, name))


def _is_private(at: Location) -> bool:
    return isinstance(at.owner, Frame) and at.key not in at.owner.definition.volatile


def taken(cx: Context, value: Value) -> Value:
    """A number as it is now, if the rest of the statement might change where it came from."""
    return cx.build.settle(value) if cx.eagerly and isinstance(value, Scalar) else value


def iterable(cx: Context, value: Value) -> Value:
    """The value in a form that `sequences` knows. A list's items are read as a loop comes to them."""
    if isinstance(value, Ref) and value.form == "range":
        assert value.read is not None
        cx.reader.pin("value", cx.reader.number("attribute", "step", value, "step"), "the step of a range")
        start, stop = (cx.reader.part("attribute", name, value, name) for name in _BOUNDS[:2])
        return sequences.make_range(cx.build, start, stop, lift(cx.reader.object(value).step))
    if isinstance(value, Ref) and value.form == "walk":
        positions, parts = (
            _ranges(cx, cx.reader.part("attribute", name, value)) for name in ("positions", "parts")
        )
        assert isinstance(positions, Sequence)
        return sequences.make_walk(cx.build, positions, parts)
    if isinstance(value, Ref) and growing.is_grown(cx, value):
        return growing.sequence(cx, value)
    if isinstance(value, Member) and value.form == "member":
        return columns.fields(cx, value)
    if isinstance(value, Ref) and columns.is_long(cx, value):
        return columns.sequence(cx, value)
    if isinstance(value, Ref) and value.form == "dict":
        return containers.method(cx, value, "keys", [])
    if not isinstance(held := containers.opened(cx, value), Items) or held is value or held.kind is not list:
        return held

    def item(position: Expr) -> Value:
        now = containers.opened(cx, value)
        assert isinstance(now, Items)
        if len(now.items) != len(held.items):
            raise Unsupported("a list changes its length while a loop walks it")
        is_counted = algebra.constant(position) is None and any(isinstance(part, Ref) for part in leaves(now))
        if is_counted and isinstance(value, Ref) and columns.is_picked_from(cx, value, number(position)):
            return columns.sequence(cx, value).item(position)
        return _chosen(cx, now.items, position)

    return Sequence(algebra.integer(len(held.items)), item, ("iter", (value,)))


def _ranges(cx: Context, parts: Value) -> Value:
    if isinstance(parts, Items):
        return pack(*(_ranges(cx, part) for part in parts.items))
    return iterable(cx, parts)


def _chosen(cx: Context, items: tuple[Value, ...], index: Expr) -> Value:
    if (
        algebra.constant(index) is not None
        or not all(isinstance(item, Array) for item in items)
        or not items[1:]
    ):
        return sequences.pick(cx.build, items, index)
    arms = (lambda: items[0], lambda: _chosen(cx, items[1:], algebra.sub(index, 1)))
    return control.branch(cx, algebra.eq(index, 0), arms)


def subscript(cx: Context, base: Value, key: Value) -> Value:
    if isinstance(base, Array | Selection):
        return indexing.get(cx.build, base, subscripts(cx, listed(cx, key)))
    if isinstance(base, Ref) and growing.is_grown(cx, base) and isinstance(key, Scalar):
        items = growing.sequence(cx, base)
        return taken(cx, items.item(sequences.subscript(cx.build, items, key)))
    if isinstance(base, Member) and base.form == "entry":
        return columns.entry(cx, base, key)
    if (view := field(cx, base, key)) is not None:
        return view
    if (listed_there := _list_in_table(cx, base, key)) is not None:
        return listed_there
    if isinstance(base, Ref) and columns.is_looked_up(cx, base, key):
        return columns.look_up(cx, base, key)
    if isinstance(base, Ref) and (base.form == "dict" or base.form == "list" and _is_known(cx, key)):
        return taken(cx, containers.item(cx, base, containers.key_of(cx, key)))
    if isinstance(base, Static) and base.value is np.s_:
        return key
    for name in ("mgrid", "ogrid", "r_", "c_"):
        if isinstance(base, Static) and base.value is getattr(np, name):
            return cx.library(f"subscript_{name}", subscripts(cx, key))
    if isinstance(base, Ref) and columns.is_picked_from(cx, base, key):
        base = columns.sequence(cx, base)
    if columns.is_row(base) and isinstance(key, Items) and key.kind is slice:
        return columns.sliced(cx, base, key)
    is_counted = isinstance(base, Ref) and base.form in ("range", "member")
    held = iterable(cx, base) if is_counted else containers.opened(cx, base)
    cx.build.check(held)
    if isinstance(held, Static) and isinstance(held.value, str):
        return operators.fold(cx, str.__getitem__, held, key)
    if isinstance(held, Items) and held.kind is dict:
        return held.items[held.keys.index(containers.key_of(cx, key))]
    if isinstance(held, Items) and held.kind is not slice and isinstance(key, Items) and key.kind is slice:
        return operators.sequence_like(cx, held, held.items[static(key)])
    sequence = sequences.as_sequence(cx.build, held)
    if sequence is None or sequence.spelled[0] not in ("iter", "range", "row") or not isinstance(key, Scalar):
        raise Unsupported("a Python object is subscripted")
    if isinstance(held, Items) and not all(isinstance(item, Scalar) for item in held.items):
        cx.want_known(key)
    position = sequences.subscript(cx.build, sequence, key)
    return _chosen(cx, held.items, position) if isinstance(held, Items) else sequence.item(position)


def field(cx: Context, base: Value, key: Value) -> Array | None:
    """The view, if that is the field of a structured array."""
    if not isinstance(base, Ref) or base.form != "opaque" or type(cx.reader.object(base)) is not np.ndarray:
        return None
    if not isinstance(name := containers.opened(cx, key), Static) or type(name.value) is not str:
        return None
    view = cx.reader.part("field", name.value, replace(base, steady=False), name.value)
    return view if isinstance(view, Array) else None


def _list_in_table(cx: Context, base: Value, key: Value) -> Ref | None:
    """The list that a `defaultdict` has under a name. Only Python can give it one, or another."""
    if not isinstance(base, Ref) or base.form != "opaque" or type(cx.reader.object(base)) is not defaultdict:
        return None
    found = cx.reader.part("present", containers.key_of(cx, key), replace(base, steady=False))
    return found if isinstance(found, Ref) and found.form == "list" else None


def subscripts(cx: Context, key: Value) -> Value:
    return containers.plain(cx, iterable(cx, key) if isinstance(key, Ref) and key.form == "range" else key)


def listed(cx: Context, key: Value) -> Value:
    """With Python's own longer lists of integers as arrays, so that their lengths are not compiled in."""
    if isinstance(key, Items) and key.kind is tuple:
        return replace(key, items=tuple(listed(cx, part) for part in key.items))
    if columns.is_row(key):
        return columns.indices(cx, key)
    if isinstance(key, Ref) and growing.is_grown(cx, key):
        return growing.as_array(cx, key, is_subscript=True)
    if not isinstance(key, Ref) or key.form != "list" or key.read is None or key.identity in cx.appended:
        return key
    if len(cx.reader.object(key)) <= MAX_LISTED or any(at.owner == key.identity for at in cx.memory.env):
        return key
    cx.inspected.add(key.identity)
    cx.copied.add(key.identity)
    indices = cx.reader.part("indices", None, key, "indices")
    return indices if isinstance(indices, Array) else key


def _is_known(cx: Context, key: Value) -> bool:
    return isinstance(key, Scalar) and is_static(replace(key, expr=cx.build.assumptions.canonical(key.expr)))


def attribute(cx: Context, base: Value, name: str) -> Value:
    match base:
        case Array() | Selection() | Scalar():
            if (value := _numeric_attribute(cx, base, name)) is not None:
                if is_static(value):
                    cx.build.check(base)
                return value
        case Static(ModuleType() | np.dtype() | np.finfo() | np.iinfo() | np.ufunc()) if hasattr(
            base.value, name
        ):
            return lift(getattr(base.value, name))
        case Static(owner) if is_normal_distribution(owner) and prelude(f"normal_{name}"):
            return Static(getattr(owner, name))
        case Items() if base.kind is slice and name in _BOUNDS:
            return base.items[_BOUNDS.index(name)]
        case Items() if issubclass(base.kind, tuple) and name in base.keys:
            return base.items[base.keys.index(name)]
        case Member("member"):
            return columns.attribute(cx, base, name)
        case Ref() if objects.is_sparse(base):
            return objects.attribute(cx, base, name)
        case Ref() if base.form in containers.HOLDERS:
            value = containers.attribute(cx, base, name)
            if isinstance(value, Ref) and value.form == "property" and base.form in ("record", "fields"):
                return cx.apply(cx.reader.part("attribute", "fget", value), [base], {})
            if (
                isinstance(value, Ref)
                and value.form == "opaque"
                and not cx.reader.ask("stored", base.read or 0, name)
            ):
                raise Unsupported(f"reading `.{name}` runs Python")
            return taken(cx, value)
    raise Unsupported(f"`.{name}` is not compiled")


def _numeric_attribute(cx: Context, base: Array | Selection | Scalar, name: str) -> Value | None:
    types = arrays.types_of(base)
    if len({t.name for t in types}) > 1:
        raise Suspend
    element = types[0]
    if name in ("real", "imag"):
        if element.kind != "c":
            if name == "imag" and isinstance(base, Selection):
                base = arrays.as_array(cx.build, base)  # Only an array can be read-only.
            return base if name == "real" else cx.library("zero_like", base)
        if isinstance(base, Scalar):
            return Scalar(Op(name, (base.expr,), Type(np.finfo(element.dtype).dtype.name, element.weak)))
        array = base.array if isinstance(base, Selection) else base
        half = replace(array, part=name, reshaped=None, derived=True)
        return replace(base, array=half) if isinstance(base, Selection) else half
    if any(t.weak for t in types):
        return None
    is_sized = not isinstance(base, Scalar) and name in ("shape", "size", "nbytes")
    shape = arrays.shape_of(cx.build, base) if is_sized and not isinstance(base, Scalar) else ()
    match name:
        case "shape":
            return pack(*map(number, shape))
        case "size" | "nbytes":
            return number(algebra.product((*shape, 1 if name == "size" else element.dtype.itemsize)))
        case "ndim":
            return number(0 if isinstance(base, Scalar) else base.ndim)
        case "dtype":
            return Static(element.dtype)
        case "itemsize":
            return number(element.dtype.itemsize)
        case "T":
            return base if isinstance(base, Scalar) else cx.library("np_transpose", base)
        case "mT":
            return cx.library("attribute_mT", base)
    return None
