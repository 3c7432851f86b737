"""Changing a list or dict at compile time, which is possible in the very block that made it."""

from dataclasses import replace
from typing import Any

from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import NONE, Items, Value, is_static, static

MAX_LENGTH = 256


def change(build: Builder, container: Value, method: str, *args: Value) -> Value | None:
    """The result of a method that changes the container, or None if Python has to run it."""
    if not isinstance(container, Items) or not container.home or container.home.block is not build.block:
        return None
    keyed = method in ("__setitem__", "insert", "pop") and bool(args)
    if keyed and not (is_static(args[0]) and type(static(args[0])) in (int, str)):
        return None
    given: list[Any] = [*map(build.settle, args)]
    if keyed:
        given[0] = static(args[0])
    elif method in ("extend", "update") and len(args) == 1 and isinstance(other := given[0], Items):
        if (other.kind is dict) != (method == "update"):
            return None
        given[0] = _contents(other)
    elif method not in ("append", "reverse", "pop"):
        return None
    contents = _contents(container)
    try:
        result: Value | None = getattr(contents, method)(*given)
    except (LookupError, TypeError, AttributeError):
        return None
    if len(contents) > MAX_LENGTH:
        return None
    keys, items = (tuple(contents), contents.values()) if isinstance(contents, dict) else ((), contents)
    build.contents[container.home] = replace(container, items=tuple(items), keys=keys)
    return result or NONE


def _contents(container: Items) -> list[Value] | dict[Any, Value]:
    if container.kind is dict:
        return dict(zip(container.keys, container.items, strict=True))
    return list(container.items)
