"""The reads of a version that is often entered, as straight-line Python.

Each read first tries a quick test for what it found when the function was written. If that fails, the general
code of `Inputs` decides, so a quick test need only be sufficient.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from hpfpy_runtime.calls import lookup
from hpfpy_runtime.calls.inputs import PAIRED, QUESTIONS, STEPS, Input, Inputs, Kind, is_either
from hpfpy_runtime.calls.lookup import OPAQUE, UNBOUND

Matcher = Callable[[Inputs, bool], bool]

_BY_TYPE = frozenset(
    {"str", "tuple", "slice", "property", "super", "none", "ellipsis", "method", "range", "walk"}
    | {"list", "dict", "generator"}
)


def unrolled(expected: tuple[Input, ...], values: Sequence[Any]) -> Matcher:
    """What `Inputs.match` does for the `expected` reads, which have just given these `values`."""
    writer = Writer(expected, values)
    lines = [
        "found.restart(lends=True)",
        "variables, parts, slots, describe = found.variables, found.parts, found.slots, found.describe",
        *(line for k in range(len(expected)) for line in writer.read(k)),
        f"found.values = [{', '.join(f'v{k}' for k in range(len(expected)))}]",
        "return True",
    ]
    exec(compile("\n    ".join(["def match(found, widens):", *lines]), "<hpfpy reads>", "exec"), writer.names)
    return writer.names["match"]  # type: ignore[no-any-return]


class Writer:
    """The value of read k is the variable `v{k}`. `names` are the constants that the text refers to."""

    def __init__(self, expected: tuple[Input, ...], values: Sequence[Any]) -> None:
        self.expected, self.values = expected, values
        self.names: dict[str, Any] = {"UNBOUND": UNBOUND, "expected": expected}

    def name(self, constant: Any) -> str:
        self.names[name := f"c{len(self.names)}"] = constant
        return name

    def read(self, k: int) -> Iterator[str]:
        how, key, of, found = self.expected[k]
        if of is None and how != "variable":
            yield f"v{k} = {self.function()}"
        elif how in QUESTIONS:
            answer = f"{self.name(QUESTIONS[how])}(v{of}, {f'v{key}' if how in PAIRED else self.name(key)})"
            yield from (f"v{k} = None", f"if {answer} != {self.name(found)}: return False")
        else:
            yield f"v{k} = {self.step(how, key, of)}"
            yield from self.test(f"v{k}", self.values[k], found)

    def function(self) -> str:
        return "found.function"

    def step(self, how: str, key: Any, of: int | None) -> str:
        name = self.name(key)
        if of is None:
            return f"variables.get({name}, UNBOUND)"
        if how == "super":
            return f"{self.name(lookup.super_of)}(v{key}, v{of})"
        general, form = f"{self.name(STEPS[how])}(v{of}, {name})", self.expected[of].found.form
        if how == "attribute" and form == "record":
            return f"{self.name(lookup.field)}(v{of}, {name})"
        if how == "attribute" and form in ("method", "slice", "range", "walk"):
            return f"getattr(v{of}, {name}, UNBOUND)"
        if how == "global":
            return f"v{of}[{name}] if {name} in v{of} else {general}"
        if how == "attribute" and form == "module":
            return f"v{of}.__dict__[{name}] if {name} in v{of}.__dict__ else {general}"
        if how == "globals":
            return f"v{of}.__globals__ if type(v{of}) is {self.name(FunctionType)} else {general}"
        return general

    def test(self, v: str, value: Any, found: Kind) -> Iterator[str]:
        differs = f"describe({v}) != {self.name(found)}"
        if found.form in ("number", "scalar"):
            fits = f" and {-(2**63)} <= {v} < {2**63}" * (type(value) is int)
            yield f"if type({v}) is {self.name(type(value))}{fits}: parts.append({v})"
            yield f"elif {differs}: return False"
        elif found.form == "either":
            yield f"if not {self.name(is_either)}(describe({v}), {self.name(found)}): return False"
        elif found.view is not None:  # It may be found once a later array has merged two mirrors.
            yield f"if {differs}: return found.match(expected, widens)"
        elif found.form == "array" and found.contiguous and found.writeable:
            takes = f"found.takes({v}, {self.name(np.dtype(found.name))}, {found.ndim}, {found.slot})"
            yield f"if not {takes} and {differs}: return False"
        elif quick := self.quick(v, value, found):
            if found.form in ("record", "fields"):
                quick += f" and found.slot_of({v}) == {found.slot}"
            elif found.slot is not None:
                quick += f" and slots.setdefault(id({identity(v, value)}), len(slots)) == {found.slot}"
            yield f"if not ({quick}) and {differs}: return False"
        else:
            yield f"if {differs}: return False"

    def quick(self, v: str, value: Any, found: Kind) -> str | None:
        """What is enough for a value to be of that kind, but for its slot."""
        form, kind = found.form, type(value)
        same_type = f"type({v}) is {self.name(kind)}"
        if form in ("library", "unbound") or value is OPAQUE or kind is ModuleType:
            return f"{v} is {self.name(value)}"
        if kind is FunctionType and form in ("function", "opaque"):
            code, home = self.name(value.__code__), self.name(value.__globals__)
            return f"{same_type} and {v}.__code__ is {code} and {v}.__globals__ is {home}"
        if form in _BY_TYPE or (form == "opaque" and not callable(value) and not hasattr(kind, "shape")):
            return same_type
        if form in ("record", "fields"):
            return f"{same_type} and type({v}).__getattribute__ is {self.name(kind.__getattribute__)}"
        return None


def identity(v: str, value: Any) -> str:
    """The object that two values have in common if they have one slot."""
    has_members = type(value) is ModuleType or (lookup.is_record(value) and hasattr(value, "__dict__"))
    return f"{v}.__dict__" if has_members else v
