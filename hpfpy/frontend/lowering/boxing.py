"""Crossing between compile-time values and run-time objects, in both directions."""

import builtins
from collections.abc import Hashable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hpfpy.frontend.numpy import arrays
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Home,
    Items,
    Object,
    Retry,
    Scalar,
    Selection,
    Sequence,
    Static,
    Unsupported,
    Unsure,
    Value,
    axis,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Buffer, Expr, Python, Var
from hpfpy.ir.types import OBJECT, Type
from hpfpy_runtime.calls import scopes
from hpfpy_runtime.calls.kinds import Kind
from hpfpy_runtime.calls.loans import Loans

UNBOUND = Python("rt.UNBOUND")


def slots(count: int, first: int = 0) -> list[str]:
    return [f"__{k}" for k in range(first, first + count)]


def tuple_of(*items: Expr) -> Python:
    return Python(f"({''.join(f'{slot}, ' for slot in slots(len(items)))})", items)


def literal(value: object) -> Python:
    # Quoted as ASCII, so that no text of the user's can be taken for code.
    return Python(ascii(value))


def invoke(function: str, /, *args: Expr, **keywords: Expr) -> Python:
    named = [f"{key}={slot}" for key, slot in zip(keywords, slots(len(keywords), len(args)), strict=True)]
    return Python(f"{function}({', '.join(slots(len(args)) + named)})", (*args, *keywords.values()))


def spell(kind: type, items: tuple[Expr, ...], keys: tuple[Any, ...] = ()) -> Python:
    """The display of a container."""
    if kind is dict:
        pairs = (f"{ascii(key)}: {slot}" for key, slot in zip(keys, slots(len(items)), strict=True))
        return Python(f"{{{', '.join(pairs)}}}", items)
    if kind is list:
        return Python(f"[{', '.join(slots(len(items)))}]", items)
    return tuple_of(*items) if kind is tuple else invoke("slice", *items)


def box(build: Builder, value: Value, read_only: bool = False) -> Expr:
    """The run-time object. If Python will only read it, and not keep it, a copy will do."""
    match value := current(build, value):
        case Scalar():
            return invoke("rt.retag", value.expr, value.tag) if value.tag else value.expr
        case Object():
            return value.expr
        case Static():
            return _box_static(value)
        case Array():
            return _box_array(build, value, read_only)
        case Selection():
            return _box_array(build, arrays.compact(build, value), read_only)
        case Items() if value.site is not None and not read_only:
            return escape(build, value, changed=False)
        case Items():
            return value.twin or spell(
                value.kind, tuple(box(build, v, read_only) for v in value.items), value.keys
            )
        case Sequence():
            return invoke(value.spelled[0], *(box(build, part, read_only) for part in value.spelled[1]))
        case Unsure():
            with build.nested() as statements:
                boxed = box(build, value.value, read_only)
            if statements:
                raise Unsupported("a selection that may be unbound is handed to Python")
            return Python("__0 if __1 else rt.UNBOUND", (boxed, value.defined))
    raise Unsupported("a local function is handed to Python")


def _box_static(value: Static) -> Python:
    known = value.value
    if known is None or known is ... or isinstance(known, str | bytes):
        return Python("...") if known is ... else literal(known)
    if isinstance(known, np.dtype) and known.isbuiltin:
        return Python(f"np.dtype({known.name!r})")
    if isinstance(known, type) and known.__module__ == "numpy":
        return Python(f"np.{known.__name__}")
    if value.path is not None:
        return invoke("call.lookup", *map(literal, value.path))
    if getattr(builtins, name := getattr(known, "__name__", ""), None) is known:
        return invoke("call.lookup", literal("import builtins"), literal(name))
    raise Unsupported(f"a value of type `{type(known).__name__}` is handed to Python")


def _box_array(build: Builder, array: Array, read_only: bool) -> Expr:
    build.require_decided(array)
    if array.buffer in build.constants:
        if not read_only:
            raise Retry(build.constants[array.buffer])
        array = arrays.copy(build, array)
    if array.is_whole:
        return array.buffer
    strides = arrays.strides(array)
    if strides is None:
        if array.site is not None and not read_only and not array.fresh:
            raise Retry(array.site)
        return _box_array(build, arrays.copy(build, array, range(array.ndim)), read_only)
    walks = (tuple_of(literal(k), start, algebra.integer(step)) for k, start, step in strides)
    return invoke("rt.View", array.buffer, tuple_of(*map(algebra.size, array.shape)), tuple_of(*walks))


def container(
    build: Builder, kind: type, items: tuple[Value, ...], keys: tuple[Any, ...], site: Hashable
) -> Value:
    """A new list or dict. An empty one that Python gets hold of is there to be filled."""
    made = Items(kind, items, keys, None, site, build.depth)
    if not is_hosted(build, site):
        return replace(made, home=Home(build.block))
    code = spell(kind, tuple(box(build, item) for item in items), keys)
    twin = build.host(code, build.target, pure=True)
    return (
        _unless_hosted(build, replace(made, twin=twin)) if items else Object(twin, known=True, container=True)
    )


def is_hosted(build: Builder, site: Hashable) -> bool:
    """Whether the list or dict made at `site` needs a run-time form."""
    return not build.hosted.isdisjoint({("twin", site), ("object", site, True), ("object", site, False)})


def _unless_hosted(build: Builder, value: Items) -> Value:
    assert value.twin is not None
    for changed in (True, False):
        if ("object", value.site, changed) in build.hosted:
            return Object(value.twin, known=True, container=changed)
    return value


def escape(build: Builder, value: Items, changed: bool) -> Expr:
    """Hand a list or dict to Python, and forget what it holds."""
    if build.depth > value.depth:  # Code that is already lowered runs again after this.
        raise Retry(("object", value.site, changed))
    if value.twin is None:
        raise Retry(("twin", value.site))
    build.escaped[value.site] = changed or build.escaped.get(value.site, False)
    for item in value.items:
        if isinstance(item, Items) and item.site is not None:
            escape(build, item, changed=False)
    return value.twin


def current(build: Builder, value: Value) -> Value:
    """The value after whatever has been done to the lists and dicts in it."""
    if not isinstance(value, Items) or not (build.escaped or build.contents):
        return value
    if value.twin is not None and value.site in build.escaped:
        return Object(value.twin, known=True, container=build.escaped[value.site])
    value = build.contents.get(value.home, value) if value.home else value
    return replace(value, items=tuple(current(build, item) for item in value.items))


class Parameters:
    """Gives arguments their compile-time form, and each of their run-time parts a parameter.

    It mirrors `kinds.Description`, which flattens the arguments of a call in the same order.
    """

    def __init__(self, build: Builder, loans: Loans) -> None:
        self.build = build
        self.loans = loans
        self.variables: list[Var | Buffer] = []
        self.buffers: dict[int, Array] = {}

    def receive(
        self, kind: Kind, name: str, parts: Iterator[Any], extents: tuple[Any, ...] = ()
    ) -> Value | None:
        """`parts` yields the values at hand, or None for each. `extents` are those of an annotation."""
        build = self.build
        match kind:
            case ("scalar", dtype, weak):
                variable = self._add(build.variable(name, Type(dtype, weak)))
                value = next(parts)
                if variable.type.kind in "iub":
                    build.assumptions.declare(variable, value)
                return Scalar(variable)
            case ("array", slot, dtype, ndim, view):
                if slot not in self.buffers:
                    buffer = Buffer(build.name(name), Type(dtype), ndim)
                    self.variables.append(buffer)
                    build.assumptions.contiguous[buffer] = self.loans.is_contiguous(next(parts))
                    hints = [
                        e if isinstance(e, str) else f"{name}_n{k}"
                        for k, e in enumerate(extents or [0] * ndim)
                    ]
                    self.buffers[slot] = Array.whole(
                        buffer, tuple(self._extent(hint, parts) for hint in hints)
                    )
                return self._view(self.buffers[slot], view, name, parts) if view else self.buffers[slot]
            case ("tuple" | "slice" as form, kinds):
                return Items(getattr(builtins, form), self._items(kinds, name, parts))
            case ("list" | "dict" as form, kinds, keys):
                twin = self._add(build.variable(name, OBJECT))
                next(parts)
                items = self._items(kinds, name, parts)
                return _unless_hosted(build, Items(getattr(builtins, form), items, keys, twin, twin.name))
            case ("constant", value):
                return Static(value)
            case ("dtype", dtype):
                return Static(np.dtype(dtype))
            case ("code", _):
                self._add(build.variable(name, OBJECT))
                return Static(next(parts), (len(self.variables) - 1,))
            case ("object", changed):
                value, variable = next(parts), self._add(build.variable(name, OBJECT))
                record = Static(value, (len(self.variables) - 1,)) if scopes.is_record(value) else None
                return Object(variable, known=True, container=changed, record=record)
        return None

    def _add(self, variable: Var) -> Var:
        self.variables.append(variable)
        return variable

    def _items(self, kinds: tuple[Kind, ...], name: str, parts: Iterator[Any]) -> tuple[Value, ...]:
        items = (self.receive(kind, f"{name}_{k}", parts) for k, kind in enumerate(kinds))
        return tuple(item or Unsure(NONE, algebra.FALSE) for item in items)

    def _extent(self, hint: str, parts: Iterator[Any]) -> Var:
        extent = self._add(self.build.counter(hint))
        self.build.assumptions.declare(extent, next(parts))
        return extent

    def _view(self, whole: Array, view: Any, name: str, parts: Iterator[Any]) -> Array:
        ndim, walks = view
        shape = tuple(self._extent(f"{name}_n{k}", parts) for k in range(ndim))
        walked = {k for k, _ in walks}
        index = tuple(
            algebra.add(self._extent(f"{name}_start", parts), 0 if k is None else algebra.mul(axis(k), step))
            for k, step in walks
        )
        return whole.view(tuple(e if k in walked else algebra.ONE for k, e in enumerate(shape)), index)
