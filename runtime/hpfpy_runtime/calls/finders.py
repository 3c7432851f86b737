"""The reads and the guard of a shortcut, as one straight-line function of the call's arguments.

Unlike `matching`, it takes only dense arrays that lie apart, and so needs no `Inputs` and no mirrors.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from types import CellType, CodeType, FunctionType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.calls import matching
from hpfpy_runtime.calls.geometry import is_plainly_stored
from hpfpy_runtime.calls.inputs import Inputs, Kind
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.versions import Version
from hpfpy_runtime.data.distarray import DistArray

Finder = Callable[..., Any]
"""Takes the function and its parameters' values. Gives the values of the reads and the parts, or False."""


MAX_COPIED = 1 << 14


def parameters(code: CodeType) -> tuple[str, ...]:
    starred = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    return code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + starred]


@cache
def binder(code: CodeType) -> CodeType:
    """That of a function with the same parameters, which returns their values."""
    names = ", ".join(f"p{k}" for k in range(len(parameters(code))))
    model = eval(f"lambda {names}: [{names}]").__code__
    return model.replace(  # type: ignore[no-any-return]
        co_argcount=code.co_argcount,
        co_posonlyargcount=code.co_posonlyargcount,
        co_kwonlyargcount=code.co_kwonlyargcount,
        co_varnames=parameters(code),
        co_flags=model.co_flags | code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS),
    )


def dense(array: NDArray[Any]) -> NDArray[Any] | None:
    """A copy of a short vector, such as a column. That of a matrix could change the order of a result."""
    return array.copy() if array.ndim == 1 and array.size <= MAX_COPIED and not session.mirrors else None


class DenseInputs(Inputs):
    """Finds in place of an array the copy that a finder would make."""

    def __init__(self, function: FunctionType, args: Sequence[Any]) -> None:
        super().__init__(function, dict(zip(parameters(function.__code__), args, strict=True)))
        self.copies: dict[int, tuple[Any, Any]] = {}

    def describe(self, value: Any) -> Kind:
        if type(value) is not np.ndarray or is_plainly_stored(value):
            return super().describe(value)
        if id(value) not in self.copies:
            self.copies[id(value)] = value, dense(value)
        return super().describe(value if (copy := self.copies[id(value)][1]) is None else copy)


def is_findable(version: Version) -> bool:
    kinds = (read.found for read in version.inputs if type(read.found) is Kind)
    return all(k.view is None and k.contiguous and k.writeable and k.form != "wide" for k in kinds)


def finder(version: Version, found: Inputs, condition: str) -> Finder:
    """The version has just been `found` to suit. The `condition` has its `work` and `largest`."""
    writer = _Writer(version, found)
    lines = [line for k in range(len(version.inputs)) for line in writer.read(k)]
    lines += writer.apart()
    lines += [
        f"parts = [{', '.join(writer.parts)}]",
        "try:",
        f"    if not {writer.name(version.guard)}(*parts): return False",
        f"    work, largest = {writer.name(version.work)}(*parts), {writer.name(version.largest)}(*parts)",
        "except ArithmeticError: return False",
        f"return {condition} and ([{', '.join(f'v{k}' for k in range(len(version.inputs)))}], parts)",
    ]
    head = f"def find(function, {', '.join(f'p{k}' for k in range(len(writer.parameters)))}):"
    exec(compile("\n    ".join([head, *lines]), "<hpfpy reads>", "exec"), writer.names)
    return writer.names["find"]  # type: ignore[no-any-return]


class _Writer(matching.Writer):
    """`slots` has the object of each slot, and `parts` the variables that compiled code is passed."""

    def __init__(self, version: Version, found: Inputs) -> None:
        super().__init__(version.inputs, found.values)
        self.parameters, self.stores = parameters(found.function.__code__), version.stores
        self.consults = version.consults
        self.slots: dict[int, str] = {}
        self.parts: list[str] = []
        self.arrays: dict[int, str] = {}

    def function(self) -> str:
        return "function"

    def step(self, how: str, key: Any, of: int | None) -> str:
        if of is not None:
            return super().step(how, key, of)
        return f"p{self.parameters.index(key)}" if key in self.parameters else "UNBOUND"

    def test(self, v: str, value: Any, found: Kind) -> Iterator[str]:
        own, is_new = matching.identity(v, value), found.slot not in self.slots
        if found.form == "array" and is_new:
            dtype, extents = self.name(np.dtype(found.name)), [f"{v}_{k}" for k in range(found.ndim)]
            yield f"if type({v}) is not {self.name(np.ndarray)} or {v}.ndim != {found.ndim}: return False"
            differs = f"{v}.dtype != {dtype} or {v}.dtype.metadata"
            yield f"if {v}.dtype is not {dtype} and ({differs}): return False"
            other = (
                f"({v}_dense := {self.name(dense)}({v})) is None"
                if len(self.parts) in self.consults
                else "True"
            )
            yield f"if {v}.flags.num & 0x501 == 0x501: {v}_dense = {v}"  # As `geometry.is_plainly_stored`.
            yield f"elif {other}: return False"
            yield f"[{', '.join(extents)}] = {v}.shape"
            self.arrays[len(self.parts)] = v
            self.parts += f"{v}_dense", *extents
        elif found.form in ("number", "scalar", "either"):
            strong = np.dtype(found.name).type
            kinds = {strong, type(strong(0).item())} if found.form == "either" else {type(value)}
            yield f"if type({v}) not in {self.name(kinds)}: return False"
            if int in kinds:
                yield f"if not {-(2**63)} <= {v} < {2**63}: return False"
            self.parts.append(v)
        elif found.form != "array":
            quick = (
                f"type({v}) is {self.name(CellType)}" if found.form == "cell" else self.quick(v, value, found)
            )
            slow = f"{self.name(_kind_of)}(function, {v}) != {self.name(found._replace(slot=None))}"
            yield f"if {f'not ({quick}) and ' if quick else ''}{slow}: return False"
            own = (
                f"{self.name(getattr)}({v}, '__dict__', {v})" if own != v and found.form != "module" else own
            )
        if found.slot is not None:
            if not is_new:
                yield f"if {own} is not {self.slots[found.slot]}: return False"
            self.slots.setdefault(found.slot, own)

    def apart(self) -> Iterator[str]:
        """Different slots hold different objects, and no array overlaps one that is written."""
        if len(ids := [f"id({own})" for own in self.slots.values()]) > 1:
            yield f"if len({{{', '.join(ids)}}}) < {len(ids)}: return False"
        written = [self.arrays[k] for k in self.stores]
        for a, b in (
            (a, b) for a in written for b in self.arrays.values() if a != b and (a < b or b not in written)
        ):
            overlap = f"{self.name(np.may_share_memory)}({a}, {b})"
            yield f"if ({a}.base is not None or {b}.base is not None) and {overlap}: return False"


def _kind_of(function: FunctionType, value: Any) -> Kind | None:
    """None for an array, which would get a mirror."""
    if type(value) in (np.ndarray, np.memmap, DistArray):
        return None
    return Inputs(function, {}).describe(value)._replace(slot=None)
