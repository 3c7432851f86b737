"""The primitives in which the prelude is written, and those of NumPy's functions that it cannot express."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, Protocol, TypeVar

import numpy as np

from hpfpy.frontend.lowering import sequences
from hpfpy.frontend.lowering.definitions import Frame
from hpfpy.frontend.lowering.interpreter import Interpreter
from hpfpy.frontend.numpy import arrays, indexing, scalars
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Items,
    Object,
    Scalar,
    Selection,
    Static,
    Suspend,
    Unsupported,
    Value,
    axis,
    demand_types,
    is_static,
    lift,
    number,
    pack,
    static,
)
from hpfpy.ir import algebra
from hpfpy.ir.algebra import ONE, ZERO
from hpfpy.ir.nodes import Expr
from hpfpy.ir.operations import identity
from hpfpy.ir.types import BOOL, DTYPES, Type


class Context(Protocol):
    """What an intrinsic may use. `origin` identifies the call that the user wrote."""

    build: Builder
    frame: Frame
    python: Interpreter
    origin: Hashable

    def apply(self, function: Value, args: list[Value], keywords: dict[str, Value]) -> Value: ...
    def library(self, name: str, *args: Value) -> Value: ...
    def truth(self, value: Value) -> Expr: ...


Intrinsic = TypeVar("Intrinsic", bound=Callable[..., Value])
INTRINSICS: dict[Any, Callable[..., Value]] = {}
_BUILTINS = (range, len, enumerate, zip, reversed, isinstance, tuple, list, slice, int, float, complex, str)
PRELUDE_NAMES: dict[str, Value] = {
    "np": Static(np, ("import numpy",)),
    "math": Static(math, ("import math",)),
    **{
        function.__name__: Static(function)
        for function in (*_BUILTINS, all, bool, ZeroDivisionError, abs, min, max, ValueError, IndexError)
    },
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
    except TypeError as error:
        raise Unsupported("the dtype is not understood") from error
    if found.name not in DTYPES or not found.isnative:
        raise Unsupported(f"dtype {found} is not compiled")
    return Type(found.name)


def _extents(cx: Context, shape: Value) -> tuple[Expr, ...]:
    parts = [shape] if isinstance(shape, Scalar) else sequences.unrolled(cx.build, shape)
    return tuple(cx.build.let(scalars.as_integer(part), "n") for part in parts)


def _subscripts(at: tuple[Expr, ...]) -> Items:
    return pack(*map(number, at))


def _order(like: Value, ndim: int) -> list[int] | None:
    return arrays.memory_order(like) if isinstance(like, Array) and like.ndim == ndim else None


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
    demand_types(value)
    if isinstance(value, Scalar) and value.expr.type.kind in "biu" and not value.tag:
        return Scalar(cx.build.assumptions.pin(value.expr))
    return value


@primitive
def read_only(cx: Context, value: Value) -> Value:
    return replace(arrays.as_array(cx.build, value), read_only=True)


@primitive
def likely(cx: Context, condition: Value) -> Value:
    return lift(cx.build.holds(cx.truth(condition)))


@primitive
def is_selection(cx: Context, value: Value) -> Value:
    return lift(isinstance(value, Selection))


@primitive
def operand(cx: Context, value: Value) -> Value:
    """An array, or a selection that is not yet compacted."""
    return value if isinstance(value, Selection) else arrays.as_array(cx.build, value)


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
    return Static(static(function)(np.ones(1, static(result_type(cx, value)))).dtype)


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


@primitive
def is_python_list(cx: Context, value: Value) -> Value:
    demand_types(*[value] * isinstance(value, Object))
    return lift(isinstance(value, Object))


@primitive
def join(cx: Context, function: Value, parts: Value, *options: Value) -> Value:
    """`np.stack` and its kin, of a list whose length only the run tells."""
    return Object(
        cx.python.helper(
            "join", cx.python.site_value("the list holds more than arrays"), function, parts, *options
        )
    )


@implements(np.result_type, np.promote_types)
def result_type(cx: Context, *values: Value) -> Value:
    def sample(value: Value, pick: int) -> Any:
        if isinstance(value, Static):
            return element_type(value).dtype
        types = arrays.types_of(arrays.as_operand(cx.build, value))
        chosen = types[pick % len(types)]
        return chosen.python(0) if chosen.weak else chosen.dtype

    found = {np.result_type(*(sample(value, pick) for value in values)) for pick in range(4)}
    if len(found) > 1:
        raise Suspend
    return Static(found.pop())


@implements(np.nonzero)
def nonzero(cx: Context, a: Value) -> Value:
    return pack(*indexing.nonzero(cx.build, arrays.as_array(cx.build, a)))


@implements(np.broadcast_arrays)
def broadcast_arrays(cx: Context, *args: Value) -> Value:
    return pack(*arrays.broadcast(cx.build, [arrays.as_array(cx.build, arg) for arg in args]))


@implements(np.broadcast_to)
def broadcast_to(cx: Context, array: Value, shape: Value) -> Value:
    return read_only(cx, arrays.stretch(cx.build, arrays.as_array(cx.build, array), _extents(cx, shape)))


@primitive
def reshape(cx: Context, value: Value, shape: Value, always_view: Value = NONE) -> Value:
    """A view where NumPy would give one, and a copy where it would not."""
    build = cx.build
    source, extents = arrays.as_array(build, value), list(_extents(cx, shape))
    old = arrays.shape_of(build, source)
    _infer_extent(build, extents, old)
    arrays.match_extents(
        build, algebra.product(extents), algebra.product(old), "cannot reshape array into that shape"
    )
    canonical = build.assumptions.canonical
    if [canonical(e) for e in old if e != ONE] == [canonical(e) for e in extents if e != ONE]:
        moving = iter(k for k, extent in enumerate(extents) if extent != ONE)
        return source.view(tuple(extents), tuple(ZERO if e == ONE else axis(next(moving)) for e in old))
    if source.reshaped:  # Starting over spares dividing what was just multiplied.
        source = replace(source.reshaped, fresh=source.fresh, read_only=source.read_only)
        old = arrays.shape_of(build, source)
    subscripts = _regroup(old, tuple(extents), canonical)
    splits = not any(arrays.is_divided(subscript) for subscript in subscripts)
    if not (splits or always_view != NONE or arrays.is_contiguous(build, source)):
        source = arrays.copy(build, source, range(source.ndim))
    result = replace(source.view(tuple(extents), subscripts), site=cx.origin, reshaped=source)
    if cx.origin not in build.hosted or arrays.strides(result):
        return result
    if not source.fresh:
        raise Unsupported("a reshaped view is handed to Python or rebound in a loop: add `.copy()`")
    return arrays.copy(build, result, range(result.ndim))


def _infer_extent(build: Builder, extents: list[Expr], old: tuple[Expr, ...]) -> None:
    for k, extent in enumerate(extents):
        if extent == algebra.integer(-1):
            others, factors = extents[:k] + extents[k + 1 :], list(old)
            for other in list(others):
                if other in factors:
                    others.remove(other)
                    factors.remove(other)
            rest = algebra.product(extents[:k] + extents[k + 1 :])
            build.require(algebra.lt(0, rest), "ValueError", "cannot reshape array into that shape")
            extents[k] = build.let(algebra.floordiv(algebra.product(factors), algebra.product(others)), "n")
        elif not build.holds(algebra.le(0, extent)):
            rest = algebra.greatest(algebra.product(extents[:k] + extents[k + 1 :]), 1)
            inferred = algebra.floordiv(algebra.product(old), rest)
            extents[k] = length = build.counter("n")
            build.assign(length, algebra.select(algebra.lt(extent, 0), inferred, extent))


def _regroup(
    old: tuple[Expr, ...], new: tuple[Expr, ...], canonical: Callable[[Expr], Expr]
) -> tuple[Expr, ...]:
    """The old subscripts of each new element. Axes that match at either end keep their own."""
    front = back = 0
    spare = min(len(old), len(new)) - 1
    while front < spare and canonical(old[front]) == canonical(new[front]):
        front += 1
    while front + back < spare and canonical(old[-1 - back]) == canonical(new[-1 - back]):
        back += 1
    flat: Expr = ZERO
    for k in range(front, len(new) - back):
        flat = algebra.add(algebra.mul(flat, new[k]), axis(k))
    middle: list[Expr] = []
    for k in reversed(range(front, len(old) - back)):
        middle.insert(0, flat if k == front else algebra.mod(flat, old[k]))
        flat = algebra.floordiv(flat, old[k])
    return (*map(axis, range(front)), *middle, *map(axis, range(len(new) - back, len(new))))


@implements(np.einsum)
def einsum(
    cx: Context, subscripts: Value, *operands: Value, optimize: Value = NONE, out: Value = NONE
) -> Value:
    factors = [arrays.as_array(cx.build, value) for value in operands]
    inputs, output = _einsum_labels(static(subscripts), [factor.ndim for factor in factors])
    dtype = result_type(cx, *factors)
    if len(factors) == 1 and sorted(inputs[0]) == sorted(output) and out == NONE:
        return factors[0].transposed(tuple(map(inputs[0].index, output)))
    while len(factors) > 2:  # Pair by pair, which spares a loop for each label that a pair uses up.
        kept = "".join(dict.fromkeys(c for c in inputs[0] + inputs[1] if c in output + "".join(inputs[2:])))
        paired = _contract(cx, factors[:2], inputs[:2], kept, dtype)
        factors, inputs = [arrays.as_array(cx.build, paired), *factors[2:]], [kept, *inputs[2:]]
    return cx.library("deliver", _contract(cx, factors, inputs, output, dtype), out)


def _einsum_labels(text: object, ndims: list[int]) -> tuple[list[str], str]:
    if not isinstance(text, str):
        raise Unsupported("`einsum` is compiled only with a string of subscripts")
    left, arrow, right = text.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != len(ndims):
        raise Unsupported("the subscripts of `einsum` do not fit its operands")
    hidden = [ndim - len(term) + 3 if "..." in term else 0 for term, ndim in zip(terms, ndims, strict=True)]
    dots = "0123456789"[: max(hidden)]
    inputs = [
        term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, hidden, strict=True)
    ]
    labels = "".join(inputs)
    implicit = dots + "".join(sorted(c for c in labels if labels.count(c) == 1 and c not in dots))
    output = right.replace("...", dots) if arrow else implicit
    if (
        list(map(len, inputs)) != ndims
        or len(set(output)) < len(output)
        or not set(dots) <= set(output) <= set(labels)
    ):
        raise Unsupported("the subscripts of `einsum` do not fit its operands")
    return inputs, output


def _contract(cx: Context, factors: list[Array], inputs: list[str], output: str, dtype: Value) -> Value:
    summed = [c for c in dict.fromkeys("".join(inputs)) if c not in output]
    matrices = [len(set(term)) for term in inputs] == [f.ndim for f in factors] == [2, 2]
    if matrices and len(output) == 2 and len(summed) == 1 and all(summed[0] in term for term in inputs):
        pairs = zip(factors, inputs, strict=True)
        (a, left), (b, right) = sorted(pairs, key=lambda pair: output[0] not in pair[1])
        a = a.transposed((1, 0)) if left[0] in summed else a
        return cx.library("np_matmul", a, b.transposed((1, 0)) if right[1] in summed else b)
    widest = max(inputs, key=len)
    labels = list(dict.fromkeys("".join(c for c in output if c not in widest) + widest + "".join(inputs)))
    product: Value | None = None
    for factor, term in zip(factors, inputs, strict=True):
        for k, label in enumerate(term):
            arrays.match_extents(cx.build, factor.shape[k], factor.shape[term.index(label)])
        shape = tuple(factor.shape[term.index(c)] if c in term else ONE for c in labels)
        converted = arrays.as_array(cx.build, cast(cx, factor, dtype))
        spread = converted.view(shape, tuple(axis(labels.index(c)) for c in term))
        product = arrays.ufunc(cx.build, "multiply", [product, spread]) if product else spread
    assert product is not None
    total = reduce(
        cx, lift("add"), operand(cx, product), lift(tuple(map(labels.index, summed))), dtype, lift(True)
    )
    kept = [c for c in labels if c in output]
    return total.transposed(tuple(map(kept.index, output))) if isinstance(total, Array) else total


@implements(np.save)
def save(cx: Context, file: Value, arr: Value) -> Value:
    cx.python.helper("save", file, arr)
    return NONE


@implements(np.load)
def load(cx: Context, file: Value) -> Value:
    return Object(cx.python.helper("load", file))
