"""What the front end knows about a Python value while it evaluates a function symbolically."""

import ast
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import numpy as np

from hpfpy.ir import algebra
from hpfpy.ir.nodes import Buffer, Const, Expr, Op, Stmt, Var
from hpfpy.ir.types import INT, TYPES, Type, type_of
from hpfpy.ir.walk import substitute


class Unsupported(Exception):
    """This cannot be compiled, so NumPy will interpret it. The argument is the reason."""


class Suspend(Exception):
    """A type is needed that only the run will tell: the rest of the block is compiled then."""


class TooLarge(Exception):
    """The function is past the limits of compilation."""


class Unreachable(Exception):
    """Control never gets past the last statement emitted."""


class Retry(Exception):
    """What was made at `site` cannot be a compile-time value after all: start again, knowing that."""

    def __init__(self, site: Hashable) -> None:
        self.site = site


@dataclass(frozen=True)
class Scalar:
    """A number. If its type depends on the path taken, `expr` has a type that holds all the
    `alternatives`, and `tag` gives the position in `TYPES` of the actual one."""

    expr: Expr
    alternatives: tuple[Type, ...] = ()
    tag: Expr | None = None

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


@dataclass(frozen=True, eq=False)
class Static:
    """A known object other than a number. `path` finds it from the function being compiled."""

    value: Any
    path: tuple[str | int, ...] | None = None

    def __eq__(self, other: object) -> bool:
        # By type first, since a dtype equals None, a string and a class.
        return (
            isinstance(other, Static) and type(self.value) is type(other.value) and self.value == other.value
        )


NONE = Static(None)


@dataclass(frozen=True, eq=False)
class Home:
    """The identity of a list or dict without a twin, and the block in which it was made."""

    block: list[Stmt]


@dataclass(frozen=True)
class Items:
    """A tuple, list, dict or slice of known length. A list or dict is known only while nothing changes
    it: if Python gets hold of it, its real `twin`, made at `site` inside `depth` loops, takes over."""

    kind: type
    items: tuple["Value", ...]
    keys: tuple[Any, ...] = ()
    twin: Expr | None = None
    site: Hashable = None
    depth: int = 0
    home: Home | None = field(default=None, compare=False)


@cache
def axis(number: int) -> Var:
    """Stands for a view's own subscript in `Array.index`."""
    return Var(f"@{number}", INT, small=True, nonnegative=True)


@dataclass(frozen=True)
class Array:
    """A view of `shape` into a buffer of `extents`: `index` maps its subscripts to the buffer's.

    A negative extent means zero. A `fresh` array has no name yet, so nothing else can see it.
    `part` is "real" or "imag" for half of a complex buffer. A view made at `site` has no run-time form.
    If it is only a new shape for another view, that one is `reshaped`.
    """

    buffer: Buffer
    extents: tuple[Expr, ...]
    index: tuple[Expr, ...]
    shape: tuple[Expr, ...]
    fresh: bool = field(default=False, compare=False)
    part: str | None = None
    site: Hashable = None
    reshaped: "Array | None" = field(default=None, compare=False)
    read_only: bool = field(default=False, compare=False)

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
        values = {axis(k): subscript for k, subscript in enumerate(subscripts)}
        return tuple(substitute(index, values) for index in self.index)

    def at(self, subscripts: tuple[Expr, ...]) -> Expr:
        element = algebra.load(self.buffer, self.locate(subscripts))
        return Op(self.part, (element,), self.element) if self.part else element

    def view(self, shape: tuple[Expr, ...], subscripts: tuple[Expr, ...]) -> "Array":
        """The view whose element `[axis(0), ...]` is this one's element `subscripts`."""
        return replace(self, index=self.locate(subscripts), shape=shape, reshaped=None)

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
class Object:
    """A Python object. Unless it is `known` to be neither, it may turn out to be a number or an array.

    A `container` is a list or dict that compiled code changes. A `record` is the instance at hand of a user's
    class, which each call finds by its path, so that its attributes can be treated as globals are.
    """

    expr: Expr
    known: bool = False
    container: bool = False
    record: Static | None = field(default=None, compare=False)


@dataclass(frozen=True)
class Sequence:
    """A range, or `enumerate`, `zip` or `reversed` of what has a length. `spelled` is that call."""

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


Value = Scalar | Static | Items | Array | Selection | Object | Sequence | Closure | Unsure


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
        case Object(known=False):
            raise Suspend
    raise Unsupported("an argument that must be a constant is computed at run time")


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


def demand_types(*values: Value) -> None:
    if any(isinstance(value, Object) and not value.known for value in leaves(*values)):
        raise Suspend
