"""Python's built-in functions and its `math` module."""

import itertools
import math
import numbers
import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np

from hpfpy.frontend.lowering import access, containers, context, sequences
from hpfpy.frontend.numpy import arrays, scalars
from hpfpy.frontend.numpy.intrinsics import INTRINSICS, Context, implements
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Items,
    Ref,
    Scalar,
    Selection,
    Sequence,
    Static,
    Suspend,
    Unsupported,
    Value,
    Word,
    leaves,
    lift,
    number,
    pack,
    static,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Const, Expr, Op
from hpfpy.ir.operations import LIBM
from hpfpy.ir.types import BOOL, COMPLEX, DTYPES, FLOAT, INT, Type
from hpfpy_runtime.calls.lookup import original

_ITERATORS: dict[Any, Callable[..., Sequence]] = {
    enumerate: sequences.make_enumerate,
    reversed: sequences.make_reversed,
    zip: sequences.make_zip,
    itertools.product: sequences.make_product,
    itertools.combinations: sequences.make_combinations,
    np.ndindex: sequences.make_ndindex,
}
STRUCTURAL = (*_ITERATORS, dict, tuple, list, super, isinstance, ord)
_TOTAL = ("tanh", "arctan", "arctan2", "arcsinh", "fabs", "copysign", "erf", "erfc", "cbrt", "hypot")
"""The functions of `math` that never raise."""
_FORMS = {"list": list, "dict": dict, "str": str, "tuple": tuple, "range": range}


def structural(
    cx: context.Context, callee: Any, args: list[Value], keywords: dict[str, Value]
) -> Value | None:
    """The functions that move references about, and so must keep the identity of what a container holds."""
    if isinstance(callee, type) and callee in _ITERATORS:
        try:
            return _ITERATORS[callee](cx.build, *(access.iterable(cx, arg) for arg in args), **keywords)
        except TypeError as error:
            raise Unsupported("the arguments do not fit") from error
    if callee is dict and not args:
        return containers.make(cx, dict, tuple(keywords.values()), tuple(keywords))
    if keywords:
        return None
    if callee is dict and len(args) == 1 and isinstance(args[0], Ref) and args[0].form == "dict":
        return containers.method(cx, args[0], "copy", [])
    if (callee is tuple or callee is list) and len(args) <= 1:
        items = sequences.unrolled(cx.build, access.iterable(cx, args[0])) if args else []
        return pack(*items) if callee is tuple else containers.make(cx, list, tuple(items))
    if callee is super and not args:
        return _super(cx)
    if len(args) == 1 and isinstance(args[0], Ref) and (callee is len or callee is bool):
        return containers.size(cx, args[0]) if callee is len else Scalar(cx.truth(args[0]))
    if callee is ord and len(args) == 1 and isinstance(args[0], Word) and not args[0].codes[1:]:
        return number(args[0].codes[0])
    if callee is isinstance and len(args) == 2:
        return _isinstance(cx, *args)
    return None


def _super(cx: context.Context) -> Value:
    frame, node = cx.frame, cx.frame.definition.node
    first = [*node.args.posonlyargs, *node.args.args][:1] if hasattr(node, "args") else []
    receiver = access.variable(cx, first[0].arg) if first and frame.parent is None else None
    cells = original(cx.reader.object(frame.function)).__code__.co_freevars if frame.function else ()
    if isinstance(receiver, Ref) and receiver.form == "record" and frame.function and "__class__" in cells:
        return cx.reader.part("super", frame.function.read, receiver)
    raise Unsupported("`super` is not compiled here")


@implements(range)
def _range(cx: Context, *args: Value) -> Value:
    return sequences.make_range(cx.build, *args)


@implements(operator.index)
def _operator_index(cx: Context, value: Value, /) -> Value:
    return number(scalars.as_integer(value))


@implements(len)
def _len(cx: Context, value: Value, /) -> Value:
    if isinstance(value, Array | Selection) and value.ndim:
        return number(arrays.shape_of(cx.build, value)[0])
    if (sequence := sequences.as_sequence(cx.build, value)) is None:
        raise Unsupported("the value has no length")
    cx.build.check(value)
    return number(algebra.size(sequence.length))


@implements(slice)
def _slice(cx: Context, first: Value, stop: Value | None = None, step: Value = NONE, /) -> Value:
    return Items(slice, (NONE, first, NONE) if stop is None else (first, stop, step))


def _isinstance(cx: object, value: Value, classes: Value, /) -> Value:
    match value:
        case Scalar():
            own = [t.python for t in value.types]
        case Array() | Selection():
            own = [np.ndarray]
        case Items():
            own = [value.kind]
        case Static():
            own = [type(value.value)]
        case Ref() if value.form in _FORMS:
            own = [_FORMS[value.form]]
        case _:
            raise Unsupported("the class of a Python object is asked for")
    if not all(isinstance(part, Static) and isinstance(part.value, type) for part in leaves(classes)):
        raise Unsupported("`isinstance` asks about a class of the program's")
    answers = {issubclass(kind, static(classes)) for kind in own}
    if len(answers) > 1:
        raise Suspend
    return lift(answers.pop())


@implements(np.isscalar)
def _isscalar(cx: Context, element: Value) -> Value:
    return _isinstance(cx, element, lift((numbers.Number, np.generic, str)))


def _convert(to: Type, cx: Context, value: Value, /) -> Value:
    """`int`, `float`, `complex` and NumPy's scalar types."""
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
    operands = list(map(scalars.as_scalar, values))
    result = reduce(partial(scalars.extreme, cx.build, name), operands)
    for operand in operands:
        scalars.require_exact(cx.build, operand, result.expr.type)
    return result


INTRINSICS[max] = partial(_extreme, "greatest")
INTRINSICS[min] = partial(_extreme, "least")


def _real(value: Value) -> Expr:
    scalar = scalars.as_scalar(value)
    if scalar.expr.type.kind == "c":
        raise Unsupported("a real number is needed here")
    return algebra.cast(scalar.expr, FLOAT, "promote")


def _rounding(name: str, cx: Context, value: Value, /) -> Value:
    scalar = scalars.as_scalar(value)
    method = "__round__" if name == "rint" else f"__{name}__"
    is_own = all(hasattr(kind.python, method) for kind in scalar.types)
    if not is_own and name in ("rint", "trunc"):
        raise Unsupported(f"the number has no `{method}`")
    if is_own and scalar.expr.type.kind in "biu":  # Otherwise `floor` and `ceil` convert it to a float.
        return Scalar(algebra.cast(scalar.expr, INT))
    return Scalar(scalars.to_integer(cx.build, Op(name, (_real(value),), FLOAT.strong)))


@implements(round)
def _round(cx: Context, value: Value, ndigits: Value = NONE, /) -> Value:
    if ndigits == NONE:
        return _rounding("rint", cx, value)
    if any(kind.weak or kind.kind != "f" for kind in scalars.as_scalar(value).types):
        raise Unsupported("Python rounds its own numbers to digits by way of decimals")
    return scalars.as_scalar(cx.library("np_round", value, ndigits))


def _function(name: str, arity: int, cx: Context, *args: Value) -> Value:
    """A function of `math`, which raises where its ufunc would give NaN or infinity."""
    if name == "log" and len(args) == 2:
        logarithms = [_function(name, 1, cx, arg) for arg in args]
        return arrays.ufunc(cx.build, "divide", logarithms, operator=True)
    if name == "hypot" and len(args) == 3:
        args = _function(name, 2, cx, *args[:2]), args[2]
    if len(args) != arity:
        raise Unsupported("the number of arguments is not compiled")
    build = cx.build
    operands = tuple(build.let(_real(arg)) for arg in args)
    result = build.let(Op(name, operands, FLOAT))

    def test(predicate: str, *values: Expr) -> Expr:
        return algebra.either(*(Op(predicate, (value,), BOOL) for value in values))

    if name not in _TOTAL:
        finite = algebra.both(*(test("isfinite", operand) for operand in operands))
        blows = algebra.both(finite, test("isinf", result))
        invalid = algebra.both(test("isnan", result), algebra.negate(test("isnan", *operands)))
        if name.startswith(("log", "arctanh")):
            invalid, blows = algebra.either(invalid, blows), algebra.FALSE
        elif name in ("gamma", "lgamma", "power"):
            x = operands[0]
            pole = Op(
                "less_equal", (Op("fabs", (x,), FLOAT) if name == "power" else x, Const(0.0, FLOAT)), BOOL
            )
            invalid = algebra.either(invalid, algebra.both(blows, pole))
        build.require(algebra.negate(invalid), "ValueError", "math domain error")
        if name.startswith(("exp", "sinh", "cosh", "power", "gamma", "lgamma")):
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
INTRINSICS[math.radians] = partial(_scaled, math.pi / 180)
INTRINSICS[math.degrees] = partial(_scaled, 180 / math.pi)
