"""Python's built-in functions and its `math` module."""

import math
import numbers
import operator
from collections.abc import Callable
from functools import partial, reduce

import numpy as np

from hpfpy.frontend.lowering import boxing, sequences
from hpfpy.frontend.numpy import arrays, scalars
from hpfpy.frontend.numpy.intrinsics import INTRINSICS, Context, implements
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Items,
    Object,
    Scalar,
    Selection,
    Sequence,
    Static,
    Suspend,
    Unsupported,
    Value,
    demand_types,
    lift,
    number,
    pack,
    static,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Const, Expr, Op
from hpfpy.ir.operations import LIBM
from hpfpy.ir.types import BOOL, COMPLEX, DTYPES, FLOAT, INT, Type


def _index(cx: Context, value: Value) -> Value:
    return Scalar(cx.python.helper("index", value, of=INT)) if isinstance(value, Object) else value


@implements(range)
def _range(cx: Context, *args: Value) -> Value:
    return sequences.make_range(cx.build, *(_index(cx, arg) for arg in args))


@implements(operator.index)
def _operator_index(cx: Context, value: Value, /) -> Value:
    return number(scalars.as_integer(_index(cx, value)))


def _iterator(make: Callable[..., Sequence], cx: Context, *args: Value, **keywords: Value) -> Value:
    try:
        return make(cx.build, cx.frame, *args, **keywords)
    except TypeError as error:
        raise Unsupported("the arguments do not fit") from error


INTRINSICS[enumerate] = partial(_iterator, sequences.make_enumerate)
INTRINSICS[reversed] = partial(_iterator, sequences.make_reversed)
INTRINSICS[zip] = partial(_iterator, sequences.make_zip)


@implements(len)
def _len(cx: Context, value: Value, /) -> Value:
    if isinstance(value, Object):
        return Scalar(cx.python.helper("length", value, of=INT))
    if isinstance(value, Array | Selection) and value.ndim:
        return number(arrays.shape_of(cx.build, value)[0])
    if (sequence := sequences.as_sequence(cx.build, value)) is None:
        raise Unsupported("the value has no length")
    return number(algebra.size(sequence.length))


@implements(tuple)
def _tuple(cx: Context, iterable: Value = pack(), /) -> Value:  # noqa: B008
    return pack(*sequences.unrolled(cx.build, iterable))


@implements(list)
def _list(cx: Context, iterable: Value = pack(), /) -> Value:  # noqa: B008
    items = tuple(map(cx.build.settle, sequences.unrolled(cx.build, iterable)))
    return boxing.container(cx.build, list, items, (), cx.origin)


@implements(dict)
def _dict(cx: Context, **entries: Value) -> Value:
    return boxing.container(
        cx.build, dict, tuple(map(cx.build.settle, entries.values())), tuple(entries), cx.origin
    )


@implements(slice)
def _slice(cx: Context, first: Value, stop: Value | None = None, step: Value = NONE, /) -> Value:
    return Items(slice, (NONE, first, NONE) if stop is None else (first, stop, step))


@implements(isinstance)
def _isinstance(cx: Context, value: Value, classes: Value, /) -> Value:
    demand_types(*[value] * isinstance(value, Object))
    match value:
        case Scalar():
            own = [t.python for t in value.types]
        case Array() | Selection():
            own = [np.ndarray]
        case Items():
            own = [value.kind]
        case Static():
            own = [type(value.value)]
        case _:
            raise Unsupported("the class of a Python object is asked for")
    answers = {issubclass(kind, static(classes)) for kind in own}
    if len(answers) > 1:
        raise Suspend
    return lift(answers.pop())


@implements(np.isscalar)
def _isscalar(cx: Context, element: Value) -> Value:
    return _isinstance(cx, element, lift((numbers.Number, np.generic, str)))


def _convert(to: Type, cx: Context, value: Value, /) -> Value:
    """`int`, `float`, `complex` and NumPy's scalar types."""
    if isinstance(value, Object) and to.weak:
        return Scalar(cx.python.helper("convert", Static(to.python), value, of=to))
    if not to.weak and isinstance(value, Array | Selection | Items):
        return cx.library("np_asarray", value, Static(to.dtype))
    scalar = scalars.as_scalar(value)
    if to == INT:
        return Scalar(scalars.to_integer(cx.build, scalar.expr))
    return Scalar(arrays.convert(cx.build, scalar, to))


INTRINSICS.update({t.python: partial(_convert, t) for t in (INT, FLOAT, *map(Type, DTYPES))})


@implements(complex)
def _complex(cx: Context, real: Value, imag: Value | None = None) -> Value:
    if imag is None:
        return _convert(COMPLEX, cx, real)
    return Scalar(Op("complex", (_real(real), _real(imag)), COMPLEX))


@implements(bool)
def _bool(cx: Context, value: Value, /) -> Value:
    return Scalar(cx.truth(value))


@implements(abs)
def _abs(cx: Context, value: Value, /) -> Value:
    return arrays.ufunc(cx.build, "absolute", [value], operator=True)


@implements(pow)
def _pow(cx: Context, base: Value, exp: Value) -> Value:
    return arrays.ufunc(cx.build, "power", [base, exp], operator=True)


@implements(divmod)
def _divmod(cx: Context, a: Value, b: Value, /) -> Value:
    return pack(
        *(arrays.ufunc(cx.build, name, [a, b], operator=True) for name in ("floor_divide", "remainder"))
    )


def _extreme(name: str, cx: Context, *args: Value) -> Value:
    if len(args) == 1 and isinstance(args[0], Array | Selection) and args[0].ndim == 1:
        return cx.library("array_extreme", args[0], lift(name))
    values = sequences.unrolled(cx.build, args[0]) if len(args) == 1 else args
    if not values:
        raise Unsupported("the sequence is empty")
    return reduce(partial(scalars.extreme, name, in_loop=cx.build.depth > 0), map(scalars.as_scalar, values))


INTRINSICS[max] = partial(_extreme, "greatest")
INTRINSICS[min] = partial(_extreme, "least")


def _real(value: Value) -> Expr:
    scalar = scalars.as_scalar(value)
    if scalar.expr.type.kind == "c":
        raise Unsupported("a real number is needed here")
    return algebra.cast(scalar.expr, FLOAT, "promote")


def _rounding(name: str, cx: Context, value: Value, /) -> Value:
    if scalars.as_scalar(value).expr.type.kind in "biu":
        return Scalar(algebra.cast(scalars.as_scalar(value).expr, INT))
    return Scalar(scalars.to_integer(cx.build, Op(name, (_real(value),), FLOAT.strong)))


def _function(name: str, arity: int, cx: Context, *args: Value) -> Value:
    """A function of `math`, which raises where its ufunc would give NaN or infinity."""
    if len(args) != arity:
        raise Unsupported("the number of arguments is not compiled")
    build = cx.build
    operands = tuple(build.let(_real(arg)) for arg in args)
    result = build.let(Op(name, operands, FLOAT))

    def test(predicate: str, *values: Expr) -> Expr:
        return algebra.either(*(Op(predicate, (value,), BOOL) for value in values))

    if name not in (
        "tanh",
        "arctan",
        "arctan2",
        "arcsinh",
        "fabs",
        "copysign",
        "erf",
        "erfc",
        "cbrt",
        "hypot",
    ):
        finite = algebra.both(*(test("isfinite", operand) for operand in operands))
        blows = algebra.both(finite, test("isinf", result))
        invalid = algebra.both(test("isnan", result), algebra.negate(test("isnan", *operands)))
        if name.startswith(("log", "arctanh")):
            invalid, blows = algebra.either(invalid, blows), algebra.FALSE
        build.require(algebra.negate(invalid), "ValueError", "math domain error")
        if name.startswith(("exp", "sinh", "cosh", "power", "gamma")):
            build.require(algebra.negate(blows), "OverflowError", "math range error")
    return Scalar(result)


def _predicate(name: str, cx: Context, value: Value, /) -> Value:
    return Scalar(Op(name, (_real(value),), BOOL))


def _scaled(factor: float, cx: Context, value: Value, /) -> Value:
    return Scalar(Op("multiply", (_real(value), Const(factor, FLOAT)), FLOAT))


_BINARY = ("arctan2", "hypot", "copysign", "nextafter", "power", "fmod")
for _name, _c_name in (LIBM | {"gamma": "gamma", "power": "pow", "fmod": "fmod"}).items():
    if hasattr(math, _c_name):
        INTRINSICS[getattr(math, _c_name)] = partial(_function, _name, 1 + (_name in _BINARY))
INTRINSICS.update({getattr(math, name): partial(_rounding, name) for name in ("floor", "ceil", "trunc")})
INTRINSICS.update({getattr(math, name): partial(_predicate, name) for name in ("isnan", "isinf", "isfinite")})
INTRINSICS[round] = partial(_rounding, "rint")
INTRINSICS[math.radians] = partial(_scaled, math.pi / 180)
INTRINSICS[math.degrees] = partial(_scaled, 180 / math.pi)
