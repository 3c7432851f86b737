"""From compile-time values to the host code that gives them to Python."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from hpfpy.frontend.lowering import containers, objects
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.numpy import arrays
from hpfpy.frontend.symbolic.values import (
    Array,
    Items,
    Member,
    Ref,
    Retry,
    Scalar,
    Selection,
    Sequence,
    Static,
    Unsupported,
    Unsure,
    Value,
    Word,
    axis,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Expr, Host, Python, slots
from hpfpy.ir.types import OBJECT, TYPES
from hpfpy.ir.walk import names, substitute


def tuple_of(*items: Expr) -> Python:
    return Python(f"({''.join(f'{slot}, ' for slot in slots(len(items)))})", items)


def literal(value: object) -> Python:
    # Quoted as ASCII, so that no text of the user's can be taken for code.
    return Python(ascii(value))


def input_of(read: int) -> Python:
    return Python(f"call.input({read})")


def invoke(function: str, /, *args: Expr, **keywords: Expr) -> Python:
    named = [f"{key}={slot}" for key, slot in zip(keywords, slots(len(keywords), len(args)), strict=True)]
    return Python(f"{function}({', '.join(slots(len(args)) + named)})", (*args, *keywords.values()))


def typed(number: Scalar) -> Expr:
    """With the type that it has on the path taken."""
    return invoke("rt.retag", number.expr, number.tag) if number.tag else number.expr


def display(kind: type, items: tuple[Expr, ...], keys: tuple[Any, ...]) -> Python:
    if kind is dict:
        pairs = (f"{ascii(key)}: {slot}" for key, slot in zip(keys, slots(len(items)), strict=True))
        return Python(f"{{{', '.join(pairs)}}}", items)
    if kind is list:
        return Python(f"[{', '.join(slots(len(items)))}]", items)
    if kind not in (tuple, slice):
        raise Unsupported(f"a `{kind.__name__}` is handed to Python")
    return tuple_of(*items) if kind is tuple else invoke("slice", *items)


class Boxer:
    """If it `shares`, a list or view that is met twice is one object, made by the statements in
    `prologue`."""

    def __init__(self, cx: Context, shares: bool = True) -> None:
        self.cx, self.shares = cx, shares
        self.prologue: list[Host] = []
        self._made: dict[Hashable, Expr | None] = {}
        self._optional = False
        self.arrays = 0

    def box(self, value: Value) -> Expr:
        """Raises `Unsupported` for what only the compiler can hold."""
        match value:
            case Scalar():
                return typed(value)
            case Ref(objects.TRANSPOSED):
                raise Unsupported("the transpose of a sparse matrix is handed to Python")
            case Member() | Word() | Items(is_listed=True) | Sequence(spelled=("row", _)):
                raise Unsupported("a part of a long list is handed to Python")
            case Array() if self.shares and value.buffer in self.cx.build.copies:
                raise Retry(self.cx.build.copies[value.buffer], "a part of a long list is handed to Python")
            case Static(read=int(read)) | Ref(read=int(read)) if self.shares:
                return input_of(read)
            case Static():
                return _constant(value.value)
            case Array() if self.shares and id(value) in self.cx.reader.origins:
                return input_of(self.cx.reader.origins[id(value)][0])
            case Array() | Selection() | Ref(read=None):
                return self._shared(value)
            case Items():
                return display(value.kind, tuple(map(self.box, value.items)), value.keys)
            case Sequence(spelled=("range", bounds)):
                return invoke("range", *map(self.box, bounds))
            case Sequence(spelled=("walk", (positions, parts))):
                return invoke("rt.Walk", self.box(positions), self.box(parts))
            case Unsure():
                outer, self._optional = self._optional, True
                boxed, self._optional = self.box(value.value), outer
                return Python("__0 if __1 else rt.UNBOUND", (boxed, value.defined))
        raise Unsupported("an iterator or a local function is handed to Python")

    def _shared(self, value: Array | Selection | Ref) -> Expr:
        key = value.identity if isinstance(value, Ref) else id(value)
        if key in self._made:
            if (made := self._made[key]) is None:
                raise Unsupported("a list holds itself")
            return made
        self._made[key] = None
        if isinstance(value, Ref):
            code = self.box(containers.opened(self.cx, value))
        else:
            code = self._array(arrays.as_array(self.cx.build, value))
        if isinstance(code, Python) and self.shares and not self._optional:
            variable = self.cx.build.variable(value.form if isinstance(value, Ref) else "view", OBJECT)
            self.prologue.append(Host((variable,), code, self.cx.build.span, pure=True))
            code = variable
        self._made[key] = code
        return code

    def _array(self, array: Array) -> Expr:
        self.cx.build.require_decided(array)
        self.arrays += 1
        shape = tuple_of(*map(algebra.size, array.shape))
        if array.is_whole and not array.derived and not array.read_only:
            return array.buffer
        still = (extent for k, extent in enumerate(array.shape) if axis(k) not in names(*array.index))
        if not array.read_only and not all(self.cx.build.holds(algebra.le(extent, 1)) for extent in still):
            raise Unsupported("a broadcast array, which warns when it is written, is handed to Python")
        if not array.read_only and (strides := arrays.strides(array)) is not None:
            walks = (
                invoke("rt.Along", axis=literal(k), start=start, step=algebra.integer(step))
                for k, start, step in strides
            )
            return invoke("rt.View", array.buffer, shape=shape, walks=tuple_of(*walks), new=array.is_new)
        if not self.cx.build.holds(algebra.both(*(algebra.lt(0, extent) for extent in array.shape))):
            raise Unsupported("a reshaped view that may be empty is handed to Python")

        def element(along: int | None) -> Python:
            at: dict[Any, Expr] = {axis(k): algebra.integer(int(k == along)) for k in range(array.ndim)}
            return tuple_of(*(substitute(index, at) for index in array.index))

        steps = tuple_of(*map(element, range(array.ndim)))
        options = {"part": literal(array.part), "writeable": literal(not array.read_only)}
        return invoke("rt.Reshaped", array.buffer, shape=shape, origin=element(None), steps=steps, **options)


def _constant(known: Any) -> Python:
    if known is None or known is ... or isinstance(known, str | bytes):
        return Python("...") if known is ... else literal(known)
    if isinstance(known, np.dtype) and known.isbuiltin:
        return Python(f"np.dtype({known.name!r})")
    if any(known is t.python for t in TYPES if not t.weak):
        return Python(f"np.{np.dtype(known).type.__name__}")
    raise Unsupported(f"a value of type `{type(known).__name__}` is handed to Python")
