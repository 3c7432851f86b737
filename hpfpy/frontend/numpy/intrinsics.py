"""The primitives in which the prelude is written, and those of NumPy's functions that it cannot express."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, TypeVar

import numpy as np

from hpfpy.frontend.lowering import sequences
from hpfpy.frontend.numpy import arrays, conformity, indexing, reshaping, scalars, warnings
from hpfpy.frontend.numpy.standins import memory_order
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Items,
    Scalar,
    Selection,
    Static,
    Suspend,
    Unsupported,
    Value,
    axis,
    is_static,
    leaves,
    lift,
    number,
    pack,
    static,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Expr
from hpfpy.ir.operations import identity
from hpfpy.ir.types import BOOL, DTYPES, Type


class Context(Protocol):
    """What an intrinsic may use."""

    build: Builder

    def apply(self, function: Value, args: list[Value], keywords: dict[str, Value]) -> Value: ...
    def library(self, name: str, *args: Value) -> Value: ...
    def truth(self, value: Value) -> Expr: ...


Intrinsic = TypeVar("Intrinsic", bound=Callable[..., Value])
INTRINSICS: dict[Any, Callable[..., Value]] = {}
_BUILTINS = (range, len, enumerate, zip, reversed, isinstance, tuple, list, slice, int, float, complex, str)
_ERRORS = (ZeroDivisionError, ValueError, IndexError, TypeError, OverflowError)
_VERSION = tuple(map(int, np.__version__.split(".")[:2]))
PRELUDE_NAMES: dict[str, Value] = {
    "np": Static(np),
    "NUMPY_VERSION": lift(_VERSION),
    "EMPTY_MEAN": lift("Mean of empty slice" if _VERSION >= (2, 4) else "Mean of empty slice."),
    "math": Static(math),
    **{f.__name__: Static(f) for f in (*_BUILTINS, *_ERRORS, all, bool, abs, min, max)},
}


def implements(*functions: Any) -> Callable[[Intrinsic], Intrinsic]:
    def register(intrinsic: Intrinsic) -> Intrinsic:
        INTRINSICS.update(dict.fromkeys(functions, intrinsic))
        return intrinsic

    return register


def primitive(intrinsic: Intrinsic) -> Intrinsic:
    PRELUDE_NAMES[intrinsic.__name__] = Static(intrinsic)
    return implements(intrinsic)(intrinsic)


def element_type(dtype: Value) -> Type:
    try:
        found = np.dtype(static(dtype))
    except (TypeError, ValueError, SyntaxError) as error:  # NumPy parses the digits in a string.
        raise Unsupported("the dtype is not understood") from error
    if found.name not in DTYPES or not found.isnative:
        raise Unsupported(f"dtype {found} is not compiled")
    return Type(found.name)


def _extents(cx: Context, shape: Value) -> tuple[Expr, ...]:
    parts = [shape] if isinstance(shape, Scalar) else sequences.unrolled(cx.build, shape)
    if any(isinstance(part, Scalar) and part.types == (BOOL,) for part in parts):
        raise Unsupported("a truth value is given as a length")
    return tuple(cx.build.let(scalars.as_integer(part), "n") for part in parts)


def _subscripts(at: tuple[Expr, ...]) -> Items:
    return pack(*map(number, at))


def _order(like: Value, ndim: int) -> list[int] | None:
    """The memory order of an array, or of a tuple of them."""
    models = [v.packed if isinstance(v, Selection) else v for v in leaves(like)]
    fitting = [model for model in models if isinstance(model, Array) and model.ndim == ndim]
    return memory_order(*fitting) if fitting else None


@primitive
def unsupported(cx: Context, reason: Value) -> Value:
    raise Unsupported(static(reason))


@primitive
def known(cx: Context, value: Value) -> Value:
    if isinstance(value, Scalar):
        value = replace(value, expr=cx.build.assumptions.canonical(value.expr))
    return lift(is_static(value))


@primitive
def pinned(cx: Context, value: Value) -> Value:
    """A constant for an integer or truth value that depends only on the arguments."""
    if isinstance(value, Scalar) and value.expr.type.kind in "biu" and not value.tag:
        return Scalar(cx.build.assumptions.pin(value.expr))
    return value


@primitive
def find_units(cx: Context, *values: Value) -> Value:
    """Know which axes have one element, for a function whose result's memory order depends on that."""
    for extent in (n for value in values if isinstance(value, Array) for n in value.shape):
        is_unit = algebra.eq(cx.build.assumptions.canonical(extent), 1)
        if is_met := cx.build.assumptions.on_entry(is_unit):
            cx.build.assumptions.pin(extent)
        elif is_met is not None:
            cx.build.holds(algebra.negate(is_unit))
    return NONE


@primitive
def read_only(cx: Context, value: Value) -> Value:
    return replace(arrays.as_array(cx.build, value), read_only=True)


@primitive
def likely(cx: Context, condition: Value) -> Value:
    return lift(cx.build.holds(cx.truth(condition)))


@primitive
def undivided(cx: Context, array: Value) -> Value:
    return arrays.undivided(cx.build, arrays.as_array(cx.build, array))


@primitive
def in_loop(cx: Context) -> Value:
    return lift(cx.build.depth > 0 or cx.build.is_repeated)


@primitive
def is_fresh(cx: Context, value: Value) -> Value:
    """Whether it is an expression's result that has no name yet."""
    return lift(isinstance(value, Array) and cx.build.born.get(value.buffer.name, -1) >= cx.build.statement)


@primitive
def is_selection(cx: Context, value: Value) -> Value:
    return lift(isinstance(value, Selection) and isinstance(arrays.as_operand(cx.build, value), Selection))


@primitive
def operand(cx: Context, value: Value) -> Value:
    """An array, or a selection that is not yet compacted."""
    found = arrays.as_operand(cx.build, value)
    return found if isinstance(found, Selection) else arrays.as_array(cx.build, found)


@primitive
def integer(cx: Context, value: Value) -> Value:
    return number(scalars.as_integer(value))


@primitive
def converted(cx: Context, value: Value, dtype: Value) -> Value:
    """Like `cast`, but a Python number that the dtype cannot hold is an error."""
    if isinstance(value, Scalar):
        return Scalar(arrays.convert(cx.build, value, element_type(dtype)))
    if isinstance(value, Items):
        return array(cx, value, dtype)
    return cast(cx, value, dtype)


@primitive
def warn_if(cx: Context, condition: Value, message: Value, category: Value = NONE) -> Value:
    warnings.warn_if(cx.build, cx.truth(condition), static(message), static(category) or "RuntimeWarning")
    return NONE


@primitive
def scatter(cx: Context, op: Value, target: Value, key: Value, value: Value) -> Value:
    """What `ufunc.at` does, for an operation that may be reassociated and a value of the target's dtype."""
    build = cx.build
    indexing.put(build, arrays.as_array(build, target), key, arrays.as_operand(build, value), static(op))
    return NONE


@primitive
def array(cx: Context, value: Value, dtype: Value = NONE) -> Value:
    if isinstance(value, Items) and value.kind in (list, tuple):
        return arrays.from_items(cx.build, value, None if dtype == NONE else element_type(dtype))
    return arrays.as_array(cx.build, value)


@primitive
def empty(cx: Context, shape: Value, dtype: Value, like: Value = NONE) -> Value:
    extents = _extents(cx, shape)
    for extent in extents:
        cx.build.require(algebra.le(0, extent), "ValueError", "negative dimensions are not allowed")
    return cx.build.allocate(extents, element_type(dtype), _order(like, len(extents)))


@primitive
def tabulate(cx: Context, shape: Value, dtype: Value, function: Value, like: Value = NONE) -> Value:
    extents = _extents(cx, shape)

    def element(at: tuple[Expr, ...]) -> Expr:
        return scalars.as_scalar(cx.apply(function, [_subscripts(at)], {})).expr

    return arrays.tabulate(cx.build, extents, element_type(dtype), element, _order(like, len(extents)))


@primitive
def view(cx: Context, base: Value, shape: Value, function: Value) -> Value:
    """The view whose element `i` is `base[function(i)]`."""
    extents = _extents(cx, shape)
    subscripts = cx.apply(function, [_subscripts(tuple(map(axis, range(len(extents)))))], {})
    return arrays.as_array(cx.build, base).view(extents, _extents(cx, subscripts))


@primitive
def at(cx: Context, base: Value, subscripts: Value) -> Value:
    """An element whose subscripts are known to be in range."""
    return Scalar(arrays.as_array(cx.build, base).at(_extents(cx, subscripts)))


@primitive
def cast(cx: Context, value: Value, dtype: Value) -> Value:
    to, source = element_type(dtype), arrays.as_operand(cx.build, value)
    if isinstance(source, Array) and not source.ndim:
        return arrays.tabulate(cx.build, (), to, source.at)
    own = source.expr.type if isinstance(source, Scalar) else source.element
    return arrays.elementwise(cx.build, [source], [own], to, lambda args: algebra.cast(args[0], to))


@primitive
def select(cx: Context, condition: Value, a: Value, b: Value) -> Value:
    operands = [arrays.as_operand(cx.build, value) for value in (condition, a, b)]
    to = element_type(result_type(cx, *operands[1:]))
    operands[1:] = [Scalar(algebra.cast(o.expr, to)) if isinstance(o, Scalar) else o for o in operands[1:]]
    return arrays.elementwise(cx.build, operands, [BOOL, to, to], to, lambda args: algebra.select(*args))


@primitive
def reduce(cx: Context, op: Value, value: Value, axes: Value, dtype: Value, may_be_empty: Value) -> Value:
    source, to = arrays.as_operand(cx.build, value), element_type(dtype)
    assert not isinstance(source, Scalar)
    name = static(op)
    if to.kind == "b":
        name = {"add": "logical_or", "multiply": "logical_and"}.get(name, name)
    if to.kind == "c" and name not in ("add", "multiply"):
        raise Unsupported("complex numbers are compared")
    return arrays.reduce(cx.build, name, source, static(axes), to, static(may_be_empty))


@primitive
def outcome(cx: Context, function: Value, value: Value) -> Value:
    """The dtype of what NumPy's `function` makes of such an array."""
    try:
        return Static(static(function)(np.ones(1, static(result_type(cx, value)))).dtype)
    except TypeError as error:
        raise Unsupported("NumPy has no such operation for this dtype") from error


@primitive
def neutral(cx: Context, op: Value, dtype: Value) -> Value:
    """The value that a reduction ignores."""
    return Scalar(identity(static(op), element_type(dtype)))


@primitive
def agree(cx: Context, a: Value, b: Value, message: Value) -> Value:
    arrays.match_extents(cx.build, scalars.as_integer(a), scalars.as_integer(b), static(message))
    return NONE


@primitive
def matrix_product(cx: Context, a: Value, b: Value) -> Value:
    return arrays.matrix_product(cx.build, arrays.as_array(cx.build, a), arrays.as_array(cx.build, b))


@implements(np.result_type)
def result_type(cx: Context, *values: Value) -> Value:
    def sample(value: Value, pick: int) -> Any:
        if isinstance(value, Static):
            return element_type(value).dtype
        types = arrays.types_of(arrays.as_operand(cx.build, value))
        chosen = types[pick % len(types)]
        return chosen.python(0) if chosen.weak else chosen.dtype

    if not values:
        raise Unsupported("there is nothing to take a dtype from")
    found = {np.result_type(*(sample(value, pick) for value in values)) for pick in range(4)}
    if len(found) > 1:
        raise Suspend
    return Static(found.pop())


@implements(np.promote_types)
def promote_types(cx: Context, a: Value, b: Value, /) -> Value:
    return Static(np.promote_types(element_type(a).dtype, element_type(b).dtype))


@implements(np.nonzero)
def nonzero(cx: Context, a: Value) -> Value:
    source = arrays.as_array(cx.build, a)
    mask = source if source.element.kind == "b" else cast(cx, source, Static(bool))
    places = pack(*indexing.nonzero(cx.build, arrays.as_array(cx.build, mask)))
    return conformed(cx, places, Static(np.nonzero), a)


@implements(np.broadcast_arrays)
def broadcast_arrays(cx: Context, *args: Value) -> Value:
    return pack(*arrays.broadcast(cx.build, [arrays.as_array(cx.build, arg) for arg in args]))


@implements(np.broadcast_to)
def broadcast_to(cx: Context, array: Value, shape: Value) -> Value:
    source, extents = arrays.as_array(cx.build, array), _extents(cx, shape)
    if source.ndim > len(extents):
        raise Unsupported("the array has more axes than the shape")
    for extent in extents:
        cx.build.require(algebra.le(0, extent), "ValueError", "negative dimensions are not allowed")
    return read_only(cx, arrays.stretch(cx.build, source, extents))


@primitive
def reshape(cx: Context, value: Value, shape: Value, always_view: Value = NONE) -> Value:
    """A view where NumPy would give one, and a copy where it would not."""
    return reshaping.reshape(
        cx.build, arrays.as_array(cx.build, value), _extents(cx, shape), always_view != NONE
    )


@primitive
def is_contiguous(cx: Context, value: Value) -> Value:
    return lift(reshaping.is_contiguous(cx.build, arrays.as_array(cx.build, value)))


@primitive
def ravel(cx: Context, value: Value, order: Value, always_view: Value = NONE) -> Value:
    """The elements in `order`: a view if they are contiguous in it."""
    source = arrays.as_array(cx.build, value)
    axes = {"C": range(source.ndim), "F": range(source.ndim)[::-1], "K": memory_order(source)}
    if static(order) not in axes:
        raise Unsupported("this order of elements is not compiled")
    if (chosen := tuple(axes[static(order)])) != tuple(range(source.ndim)):
        source = source.transposed(chosen)
    given = source
    if always_view == NONE:
        source = reshaping.kept_or_copied(cx.build, source, partial(reshaping.is_contiguous, cx.build))
    flat = reshape(cx, source, number(algebra.product(arrays.shape_of(cx.build, source))), lift(True))
    is_copy = source is not given and source.buffer not in cx.build.undecided
    return arrays.copy(cx.build, arrays.as_array(cx.build, flat)) if is_copy else flat  # It owns its data.


@primitive
def conformed(cx: Context, result: Value, function: Value, *args: Value) -> Value:
    """`result` in the form that NumPy's `function` gives it, for what is not reached by a call."""
    return conformity.conform(cx.build, conformity.Call(static(function), args), result)
