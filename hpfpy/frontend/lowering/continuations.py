"""Carrying values across a suspension, with what the run-time objects alone would lose.

A value travels as a template, which is a literal in the generated code, and a tuple of its run-time parts.
Templates hold integer constants, local functions, and views that no slices describe.
"""

import builtins
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from hpfpy.frontend.lowering import boxing
from hpfpy.frontend.lowering.calls import Calls
from hpfpy.frontend.lowering.definitions import Frame, definition_of
from hpfpy.frontend.lowering.liveness import Names, free
from hpfpy.frontend.numpy import arrays
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    Array,
    Closure,
    Items,
    Object,
    Scalar,
    Static,
    Unsupported,
    Value,
    is_static,
    leaves,
    lift,
    number,
    pack,
    static,
)
from hpfpy.ir.types import BOOL, INT
from hpfpy_runtime.calls.kinds import MAX_ITEMS

Template = tuple[Any, ...] | None
"""None stands for the next run-time part."""


def has_unknown(*values: Value) -> bool:
    """Whether the run will tell more about the type of any."""
    return any(
        (isinstance(value, Object) and not value.known) or (isinstance(value, Scalar) and value.tag)
        for value in leaves(*values)
    )


def captured(frame: Frame, *values: Value) -> Names:
    """The variables of `frame` that local functions among the values read."""
    closures = (value for value in leaves(*values) if isinstance(value, Closure) and value.frame is frame)
    return frozenset().union(*(free(closure.node) for closure in closures))


def pack_up(build: Builder, frame: Frame, value: Value) -> tuple[Template, Value]:
    """The template, and what to pass at run time."""
    parts: list[Value] = []

    def template(value: Value) -> Template:
        match value := boxing.current(build, value):
            case Scalar() if is_static(value) and value.expr.type in (INT, BOOL):
                return ("constant", value.expr.type.kind, int(static(value)))
            case Items(site=None) if len(parts) + len(value.items) <= MAX_ITEMS:
                return (value.kind.__name__, value.keys, *map(template, value.items))
            case Array(reshaped=Array() as source) if arrays.strides(value) is None:
                return (
                    "reshape",
                    template(source),
                    template(pack(*map(number, arrays.shape_of(build, value)))),
                )
            case Array(part=str(part)):
                return (part, template(replace(value, part=None, site=None)))
            case Closure():
                return local_function(value)
        parts.append(value)
        return None

    def local_function(closure: Closure) -> Template:
        """One of another frame takes along the variables that it reads: they cannot change meanwhile."""
        home = closure.frame
        seen = {} if home is frame else home.visible(free(closure.node))
        if any(item is closure for item in seen.values()):
            raise Unsupported("a local function is recursive")
        tables = [
            Items(dict, tuple(table.values()), tuple(table)) for table in (dict(closure.defaults), seen)
        ]
        position = (closure.node.lineno, closure.node.col_offset)
        return ("function", position, home is frame, *map(template, (home.function, *tables)))

    described = template(value)
    if len(parts) > MAX_ITEMS:
        raise Unsupported("too many values wait for a type that only the run tells")
    return described, parts[0] if described is None else pack(*parts)


def unpack(lowering: Calls, template: Template, passed: Value | None) -> Value | None:
    if template is None:
        return passed
    assert isinstance(passed, Items)
    return _rebuild(lowering, template, iter(passed.items))


def _rebuild(lowering: Calls, template: Template, parts: Iterator[Value]) -> Value:
    def rebuilt(*templates: Template) -> list[Value]:
        return [_rebuild(lowering, inner, parts) for inner in templates]

    match template:
        case None:
            return next(parts)
        case ("constant", kind, value):
            return lift(bool(value) if kind == "b" else value)
        case ("reshape", *inner):
            source, shape = rebuilt(*inner)
            lowering.origin = ("resumed", id(template))
            return lowering.build.settle(lowering.method(source, "reshape", [shape], {}))
        case ("real" | "imag" as part, inner):
            return lowering.attribute(rebuilt(inner)[0], part, id(template))
        case ("function", position, is_local, *inner):
            owner, defaults, seen = rebuilt(*inner)
            assert isinstance(owner, Static) and isinstance(defaults, Items) and isinstance(seen, Items)
            definition = definition_of(owner.value).unit.at(position)
            home = Frame(definition, owner, dict(zip(seen.keys, seen.items, strict=True)))
            named = tuple(zip(defaults.keys, defaults.items, strict=True))
            return Closure(definition.node, lowering.frame if is_local else home, named)
    kind, keys, *inner = template
    return Items(getattr(builtins, kind), tuple(rebuilt(*inner)), keys)
