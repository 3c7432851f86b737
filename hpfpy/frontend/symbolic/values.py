"""What the front end knows about a Python value while it evaluates a function symbolically."""

import ast
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from hpfpy.ir import algebra
from hpfpy.ir.nodes import Buffer, Const, Expr, Op, Var
from hpfpy.ir.types import INT, TYPES, Type, type_of
from hpfpy.ir.walk import substitute


class Unsupported(Exception):
    """This cannot be compiled, so Python will run it. The argument is the reason."""


class Suspend(Unsupported):
    """Something is needed that only the run will tell, so a stretch that starts here may fare better."""

    def __init__(self, reason: str = "a type depends on the path taken") -> None:
        super().__init__(reason)


class Divergence(Suspend):
    """The arms of a branch leave values that no one variable can hold."""


class Sliced(Suspend):
    """A loop gives a variable a row or a column, which Python would hand back as an array of its own."""


class TooLarge(Exception):
    """The function is past the limits of compilation."""


class Unreachable(Exception):
    """Control never gets past the last statement emitted."""


class Failure(Unreachable):
    """That statement raises an error, whatever the values."""


class Retry(Exception):
    """What was decided at `site` turns out not to do: start again, knowing that."""

    def __init__(self, site: Hashable, reason: str = "") -> None:
        self.site, self.reason = site, reason


@dataclass(frozen=True)
class Scalar:
    """A number. If its type depends on the path taken, `expr` has a type that holds all the
    `alternatives`, and `tag` gives the position in `TYPES` of the actual one.

    One that `is_narrowed` reads such a variable where fewer types are possible, and converts nothing.
    """

    expr: Expr
    alternatives: tuple[Type, ...] = ()
    tag: Expr | None = None
    is_narrowed: bool = field(default=False, compare=False, repr=False)

    @property
    def types(self) -> tuple[Type, ...]:
        return self.alternatives or (self.expr.type,)

    @property
    def tagged(self) -> Expr:
        return self.tag or Const(TYPES.index(self.expr.type), INT)


def holding(types: tuple[Type, ...]) -> Type:
    """A type that can store a value of any of `types`."""
    if len(types) == 1:
        return types[0]
    name = np.result_type(*(t.dtype for t in types)).name
    if name == "float64" and all(t.kind in "biu" for t in types):  # A float would round a uint64.
        if any(t.kind == "i" and not t.weak for t in types):
            raise Unsupported("a number is signed or uint64, depending on the path taken")
        return Type("uint64")
    return Type(name, weak=all(t.weak for t in types))


def union(expr: Expr, types: tuple[Type, ...], tag: Expr) -> Scalar:
    types = tuple(sorted(set(types)))
    stored = algebra.cast(expr, holding(types))
    return Scalar(stored, types, tag) if len(types) > 1 else Scalar(stored)


def either(expr: Expr, is_strong: Expr) -> Scalar:
    """NumPy's scalar or Python's number, as the run will tell."""
    kinds = expr.type.strong, expr.type._replace(weak=True)
    return union(expr, kinds, algebra.select(is_strong, *(algebra.integer(TYPES.index(k)) for k in kinds)))


@dataclass(frozen=True, eq=False)
class Static:
    """A known object other than a number. If it came from Python, `read` says how."""

    value: Any
    read: int | None = None

    def __eq__(self, other: object) -> bool:
        # By type first, since a dtype equals None, a string and a class.
        return (
            isinstance(other, Static) and type(self.value) is type(other.value) and self.value == other.value
        )


NONE = Static(None)


@dataclass(frozen=True)
class Items:
    """A tuple or slice, or what a list or dict holds at one moment.

    A tuple that `is_listed` stands for an item of a long list, and a new one would not be that object.
    """

    kind: type
    items: tuple["Value", ...]
    keys: tuple[Any, ...] = ()
    is_listed: bool = field(default=False, compare=False)


@dataclass(frozen=True)
class Ref:
    """An object that is looked into only as far as needed: of a `form` in `inputs.Kind`.

    Python's own is what `read` gave, and may be `steady` (see `Reader`). Any other is a new list or dict.
    """

    form: str
    identity: Hashable
    read: int | None = field(default=None, compare=False)
    steady: bool = field(default=False, compare=False)


@dataclass(frozen=True, kw_only=True)
class Member(Ref):
    """The record or dict at a `position` `of` one of Python's lists."""

    of: Ref
    position: Expr


@dataclass(frozen=True, kw_only=True)
class Word(Ref):
    """A string of a known length, whose characters' `codes` only the run tells."""

    codes: tuple[Expr, ...]


@cache
def axis(number: int) -> Var:
    """Stands for a view's own subscript in `Array.index`."""
    return Var(f"@{number}", INT, small=True, nonnegative=True)


@dataclass(frozen=True)
class Array:
    """A view of `shape` into a buffer of `extents`: `index` maps its subscripts to the buffer's.

    A negative extent means zero. A `fresh` array has no name yet, so nothing else can see it.
    `part` is "real" or "imag" for half of a complex buffer. A `derived` view is a new object to Python;
    where paths meet, it may be `renewed` on some of them.
    If it is only a new shape for another view, that one is `reshaped`.
    """

    buffer: Buffer
    extents: tuple[Expr, ...]
    index: tuple[Expr, ...]
    shape: tuple[Expr, ...]
    fresh: bool = field(default=False, compare=False)
    part: str | None = None
    derived: bool = field(default=False, compare=False)
    reshaped: "Array | None" = field(default=None, compare=False)
    read_only: bool = field(default=False, compare=False)
    renewed: Expr | None = field(default=None, compare=False)

    @property
    def is_new(self) -> Expr:
        return algebra.TRUE if self.derived else self.renewed or algebra.FALSE

    @staticmethod
    def whole(buffer: Buffer, extents: tuple[Expr, ...], fresh: bool = False) -> "Array":
        return Array(buffer, extents, tuple(map(axis, range(len(extents)))), extents, fresh)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def element(self) -> Type:
        stored = self.buffer.element
        return Type(np.finfo(stored.dtype).dtype.name) if self.part else stored

    @property
    def is_whole(self) -> bool:
        return self == Array.whole(self.buffer, self.extents)

    def may_overlap(self, other: "Array") -> bool:
        gaps = (
            algebra.sub(a, b) for a, b in zip(self.index, other.index, strict=True) if isinstance(a, Const)
        )
        return self.buffer == other.buffer and not any(map(algebra.constant, gaps))

    def locate(self, subscripts: tuple[Expr, ...]) -> tuple[Expr, ...]:
        values: dict[Any, Expr] = {axis(k): subscript for k, subscript in enumerate(subscripts)}
        return tuple([values.get(index) or substitute(index, values) for index in self.index])

    def at(self, subscripts: tuple[Expr, ...]) -> Expr:
        element = algebra.load(self.buffer, self.locate(subscripts))
        return Op(self.part, (element,), self.element) if self.part else element

    def view(self, shape: tuple[Expr, ...], subscripts: tuple[Expr, ...]) -> "Array":
        """The view whose element `[axis(0), ...]` is this one's element `subscripts`."""
        return replace(self, index=self.locate(subscripts), shape=shape, reshaped=None, derived=True)

    def transposed(self, order: tuple[int, ...]) -> "Array":
        shape = tuple(self.shape[k] for k in order)
        return self.view(shape, tuple(axis(order.index(k)) for k in range(self.ndim)))


@dataclass(frozen=True)
class Masked:
    """The elements of `array[..., mask]`, where they lie: the axes from `first` on that the mask spans count
    as one."""

    array: Array
    mask: Array
    first: int

    @property
    def ndim(self) -> int:
        return self.array.ndim - self.mask.ndim + 1

    @property
    def element(self) -> Type:
        return self.array.element

    def keeps(self, subscripts: tuple[Expr, ...]) -> Expr:
        return self.mask.at(subscripts[self.first : self.first + self.mask.ndim])


@dataclass(frozen=True)
class Selection(Masked):
    """The new array that a mask selects. It is `packed`, but operations that can, use the masked form."""

    packed: Array


@dataclass(frozen=True)
class Sequence:
    """A range, or `enumerate`, `zip` or `reversed` of what has a length. `spelled` is that call.

    A "row" is a part of one of Python's lists, and is spelled with the list, its start and its length.
    """

    length: Expr
    item: Callable[[Expr], "Value"]
    spelled: tuple[str, tuple["Value", ...]]


@dataclass(frozen=True)
class Closure:
    """A lambda or local function, with the frame that it sees."""

    node: ast.Lambda | ast.FunctionDef
    frame: Any
    defaults: tuple[tuple[str, "Value"], ...]


@dataclass(frozen=True)
class Unsure:
    """A variable that holds `value` if `defined`, and is unbound otherwise."""

    value: "Value"
    defined: Expr


Value = Scalar | Static | Items | Array | Selection | Ref | Sequence | Closure | Unsure


def number(expr: Expr | int) -> Scalar:
    return Scalar(algebra.integer(expr))


def pack(*items: Value) -> Items:
    return Items(tuple, items)


def lift(value: Any) -> Value:
    """The compile-time form of an immutable Python value."""
    if (scalar := type_of(value)) is not None:
        return Scalar(Const(value, scalar))
    if type(value) is tuple:
        return pack(*map(lift, value))
    if type(value) is slice:
        return Items(slice, (lift(value.start), lift(value.stop), lift(value.step)))
    return Static(value)


def is_static(value: Value) -> bool:
    if isinstance(value, Scalar):
        return isinstance(value.expr, Const) and not value.alternatives
    return isinstance(value, Static) or (isinstance(value, Items) and all(map(is_static, value.items)))


def static(value: Value) -> Any:
    """The Python value itself, which must be known."""
    match value:
        case Scalar(Const(known), ()):
            return known
        case Static():
            return value.value
        case Items() if value.kind is dict:
            return dict(zip(value.keys, map(static, value.items), strict=True))
        case Items():
            items = [static(item) for item in value.items]
            return slice(*items) if value.kind is slice else value.kind(items)
    raise Suspend("an argument that must be a constant is computed at run time")


def leaves(*values: Value) -> list[Value]:
    """The values inside any nesting of containers."""
    found: list[Value] = []
    for value in values:
        if isinstance(value, Items):
            found += leaves(*value.items)
        else:
            found += leaves(value.value) if isinstance(value, Unsure) else [value]
    return found


def has_arrays(*values: Value) -> bool:
    return any(isinstance(value, Array | Selection) for value in leaves(*values))
