"""Operations on numbers. NumPy is asked for the types; among Python's own numbers, Python's rules hold."""

import itertools
import math
import sys
from collections.abc import Sequence
from functools import cache

import numpy as np

from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    Array,
    Scalar,
    Suspend,
    Unsupported,
    Value,
    holding,
    union,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import BEYOND, OVERFLOW, Const, Expr, Op, Var
from hpfpy.ir.operations import UFUNCS
from hpfpy.ir.types import BOOL, COMPLEX, DTYPES, FLOAT, INT, TYPES, Type

Loop = tuple[tuple[Type, ...], Type]

_INT_LIMIT = Const(2.0**63, FLOAT)
_DIVISIONS = ("divide", "floor_divide", "remainder")
_GROWING = ("multiply", "power", "left_shift")
_BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor", "invert", "left_shift", "right_shift")


@cache
def numpy_loop(name: str, types: tuple[Type, ...]) -> Loop:
    """The types to which ufunc `name` converts its operands, and that of its result."""
    if name in algebra.COMPARISONS and INT in types and all(t.kind in "iub" for t in types):
        # NumPy compares a Python int by value, even one that the other type cannot hold.
        return tuple(t if t.name == "uint64" else INT.strong for t in types), BOOL.strong
    weak = not all(t.weak for t in types)
    given = tuple(t.python if t.weak and weak and t != BOOL else t.dtype for t in types)
    try:
        *inputs, output = (Type(d.name) for d in getattr(np, name).resolve_dtypes((*given, None)))
    except TypeError as error:
        raise Unsupported(f"NumPy has no `{name}` for these types") from error
    if any(t.name not in DTYPES for t in (*inputs, output)) or inputs[0].kind not in UFUNCS.get(name, ""):
        raise Unsupported(f"`{name}` is not compiled for {inputs[0].name}")
    return tuple(inputs), output


def python_loop(name: str, types: tuple[Type, ...]) -> Loop:
    common = max(types, key=TYPES.index)
    if name in _BITWISE and common not in (BOOL, INT) or common.kind not in UFUNCS[name] + "bi":
        raise Unsupported(f"Python has no `{name}` for these types")
    if common == BOOL and name not in _BITWISE[:3]:
        common = INT
    if name == "divide" and common == INT:
        common = FLOAT
    result = (
        BOOL if name in algebra.COMPARISONS else FLOAT if (name, common) == ("absolute", COMPLEX) else common
    )
    return (common,) * len(types), result


def loop_for(name: str, types: tuple[Type, ...], operator: bool) -> Loop:
    return python_loop(name, types) if operator and all(t.weak for t in types) else numpy_loop(name, types)


def promote(build: Builder, value: Expr, to: Type) -> Expr:
    """Convert an operand; a Python int that does not fit is an error."""
    if value.type == INT and to.kind in "iu" and to.name != "int64":
        limits = np.iinfo(to.dtype)
        below = algebra.le(value, int(limits.max)) if to.name != "uint64" else algebra.TRUE
        fits = algebra.both(algebra.le(int(limits.min), value), below)
        build.require(fits, "OverflowError", f"Python integer out of bounds for {to.name}")
    return algebra.cast(value, to, "promote")


def fits(value: Expr, to: Type) -> bool:
    """Whether the form of an integer expression shows that `to` can hold it."""
    match value:
        case Const():
            return bool(np.iinfo(to.dtype).min <= value.value <= np.iinfo(to.dtype).max)
        case Op("cast" | "promote" | "greatest" | "least", args) if args[0].type.kind in "biu":
            return all(fits(arg, to) for arg in args)
        case Op("select", (_, a, b)):
            return fits(a, to) and fits(b, to)
    return np.can_cast(value.type.dtype, to.dtype)


def apply_loop(build: Builder, name: str, args: Sequence[Expr], loop: Loop) -> Expr:
    inputs, result = loop
    converted = tuple(promote(build, arg, to) for arg, to in zip(args, inputs, strict=True))
    last = converted[-1]
    if result.weak and name in _DIVISIONS:
        build.require(truth(args[-1]), "ZeroDivisionError", "division by zero")
    if result == INT and name in ("left_shift", "right_shift"):
        build.require(algebra.le(0, last), "ValueError", "negative shift count")
    if result == FLOAT and name == "power":
        _check_power(build, args[0], args[1])
    if result == COMPLEX and name == "power":
        real, imag = (Op(part, (last,), FLOAT) for part in ("real", "imag"))
        is_plain = algebra.both(
            algebra.negate(truth(imag)), Op("less_equal", (Const(0.0, FLOAT), real), BOOL)
        )
        if not (isinstance(args[1], Const) and args[1].type.kind != "c" and args[1].value >= 0):
            message = "zero to a negative or complex power"
            build.require(algebra.either(truth(converted[0]), is_plain), "ZeroDivisionError", message)
        blows = Op("isinf", (power := build.let(algebra.apply(name, converted, result)),), BOOL)
        build.require(algebra.negate(blows), "OverflowError", "complex exponentiation")
        return power
    if name == "power" and not result.weak and result.kind == "i":
        negative = "Integers to negative integer powers are not allowed."
        build.require(algebra.le(0, algebra.cast(args[-1], INT)), "ValueError", negative)
    if result == INT and name == "power" and algebra.constant(last) in (2, 3):
        return algebra.product([converted[0]] * (algebra.constant(last) or 0))
    return algebra.apply(name, converted, result)


def _check_power(build: Builder, base: Expr, exponent: Expr) -> None:
    known = exponent.value if isinstance(exponent, Const) else None
    x, y, zero = algebra.cast(base, FLOAT), algebra.cast(exponent, FLOAT), Const(0.0, FLOAT)
    if known is None or known < 0:
        defined = algebra.either(truth(x), algebra.negate(Op("less", (y, zero), BOOL)))
        build.require(defined, "ZeroDivisionError", "0.0 cannot be raised to a negative power")
    if (
        exponent.type == FLOAT
        and (known is None or known % 1)
        and not (isinstance(x, Const) and x.value >= 0)
    ):
        whole = Op("equal", (Op("floor", (y,), FLOAT), y), BOOL)
        real = algebra.either(algebra.negate(Op("less", (x, zero), BOOL)), whole)
        build.require(real, BEYOND, "a negative float to a fractional power is complex: use complex(x)")
    if known == 2:  # The test of a square is quick, and for an input only a guard.
        size, most = Op("fabs", (x,), FLOAT), math.sqrt(sys.float_info.max)
        too_large = Op("greater", (size, Const(most, FLOAT)), BOOL)
        fits = algebra.negate(algebra.both(too_large, Op("less", (size, Const(math.inf, FLOAT)), BOOL)))
        given = build.assumptions.reals.get(x, x) if isinstance(x, Var) else x
        if not isinstance(given, Const) or abs(given.value) > most:
            build.require(fits, "OverflowError", "Numerical result out of range")
        elif given is not x:
            build.assumptions.guards[algebra.negate(too_large)] = None
    elif known is None or not 0 <= known <= 1:
        finite = algebra.both(*(Op("isfinite", (operand,), BOOL) for operand in (x, y)))
        blows = algebra.both(finite, Op("isinf", (algebra.apply("power", (x, y), FLOAT),), BOOL))
        build.require(algebra.negate(blows), "OverflowError", "Numerical result out of range")


def operate(build: Builder, name: str, operands: Sequence[Scalar], operator: bool) -> Scalar:
    """Apply a ufunc, or with `operator` the Python operator of that name."""
    if operator and name == "power" and all(set(s.types) <= {INT, BOOL} for s in operands):
        base, exponent = (algebra.cast(s.expr, INT) for s in operands)
        whole = algebra.le(0, exponent)
        if not build.holds(whole):
            real = apply_loop(build, name, (base, exponent), ((FLOAT, FLOAT), FLOAT))
            exact = Op(name, (base, algebra.greatest(exponent, 0)), INT)
            return choose(whole, Scalar(exact), Scalar(real))
    combinations = list(itertools.product(*(s.types for s in operands)))
    loops = [loop_for(name, types, operator) for types in combinations]
    if operator and name == "power" and all(result.kind == "f" and not result.weak for _, result in loops):
        name = "float_power"  # Only the ufunc takes a square root for 0.5.
    is_alike = len({tuple(t.name for t in inputs) for inputs, _ in loops}) == 1
    outgrows = name in _GROWING and len(loops) > 1 and any(result == INT for _, result in loops)
    is_shared = is_alike and not outgrows  # One value serves all paths, but Python's numbers have checks.
    results, stored = [], holding(tuple({result for _, result in loops}))
    for types, loop in zip(combinations, loops, strict=True):
        if is_shared and (len(loops) == 1 or not (loop[1].weak or INT in types)):
            continue
        with build.when(_has_types(operands, types)):
            narrowed = [algebra.cast(s.expr, t) for s, t in zip(operands, types, strict=True)]
            results.append(Scalar(apply_loop(build, name, narrowed, loop)))
            if not is_shared:
                require_exact(build, results[-1], stored)
            elif loop[1] == INT:
                _require_unwrapped(build, name, narrowed)
    if not is_shared:
        return _by_tags(operands, combinations, results)
    value = apply_loop(build, name, [s.expr for s in operands], min(loops, key=lambda loop: loop[1].weak))
    results = [Scalar(algebra.cast(value, result)) for _, result in loops]
    return union(value, tuple(r for _, r in loops), _by_tags(operands, combinations, results).tagged)


def _require_unwrapped(build: Builder, name: str, operands: Sequence[Expr]) -> None:
    """Python's ints must fit where the same operation serves NumPy's, which wrap."""
    wide = INT.strong
    if name in ("negative", "absolute"):
        wraps = algebra.eq(algebra.cast(operands[0], INT), -(2**63))
    elif name in ("add", "subtract"):
        a, b = (algebra.cast(operand, wide) for operand in operands)
        result = Op(name, (a, b), wide)
        pairs = (a, result), (b, result if name == "add" else a)
        signs = Op("bitwise_and", tuple(Op("bitwise_xor", pair, wide) for pair in pairs), wide)
        wraps = Op("less", (signs, algebra.cast(algebra.ZERO, wide)), BOOL)
    else:
        return
    build.require(algebra.negate(wraps), *OVERFLOW)


def _has_types(operands: Sequence[Scalar], types: tuple[Type, ...]) -> Expr:
    return algebra.both(*(_is(s.tagged, TYPES.index(t)) for s, t in zip(operands, types, strict=True)))


def _is(tag: Expr, number: int) -> Expr:
    match tag:
        case Op("select", (test, Const(first), Const(second))) if first != second and number in (
            first,
            second,
        ):
            return test if number == first else algebra.negate(test)
    return algebra.eq(tag, number)


def _by_tags(
    operands: Sequence[Scalar], combinations: list[tuple[Type, ...]], results: list[Scalar]
) -> Scalar:
    chosen = usual = max(results, key=results.count)
    for types, result in zip(combinations, results, strict=True):
        if result != usual:
            chosen = choose(_has_types(operands, types), result, chosen)
    return chosen


def require_exact(build: Builder, value: Scalar, stored: Type) -> None:
    """Call this before a number goes where, on other paths, those of type `stored` do."""
    own = value.expr.type
    if (
        stored.name == "uint64"
        and own.kind == "i"
        and not build.holds(algebra.le(0, algebra.cast(value.expr, INT)))
    ):
        raise Unsupported("a number may be negative or uint64, depending on the path taken")
    if (
        stored.kind in "fc"
        and own.kind in "iu"
        and own.dtype.itemsize == 8
        and not algebra.is_small(value.expr)
    ):
        size = Op("fabs", (algebra.cast(value.expr, FLOAT),), FLOAT)
        message = "an integer beyond 2**53 shares a variable with floats: give it one type"
        build.require(Op("less", (size, Const(2.0**53, FLOAT)), BOOL), BEYOND, message)


def choose(condition: Expr, a: Scalar, b: Scalar) -> Scalar:
    if isinstance(condition, Const):
        return a if condition.value else b
    types = tuple(sorted({*a.types, *b.types}))
    first, second = (algebra.cast(s.expr, holding(types)) for s in (a, b))
    return union(
        algebra.select(condition, first, second), types, algebra.select(condition, a.tagged, b.tagged)
    )


def extreme(build: Builder, name: str, a: Scalar, b: Scalar) -> Scalar:
    """Python's `max` ("greatest") or `min` ("least"): the first operand unless the second beats it."""
    types = tuple(sorted({*a.types, *b.types}))
    stored = holding(types)
    if stored.kind == "c":
        raise Unsupported("complex numbers have no order")
    first, second = algebra.cast(a.expr, stored), algebra.cast(b.expr, stored)
    value = algebra.apply(name, (first, second), stored)
    if build.in_prelude and build.depth and len({t.name for t in types}) == 1:
        return Scalar(value)  # NumPy's own code has only NumPy's numbers.
    comparison = "greater" if name == "greatest" else "less"
    beats = Op(comparison, (second, first), BOOL)
    is_running = build.depth and a.tag  # It must keep the form of a reduction.
    if not is_running and set(types) == {FLOAT, single := Type("float32")}:  # Compared in single precision.
        beats = Op(comparison, (algebra.cast(second, single), algebra.cast(first, single)), BOOL)
        value = algebra.select(beats, second, first)
    return union(value, types, algebra.select(beats, b.tagged, a.tagged))


def truth(value: Expr) -> Expr:
    if value.type == INT:
        return algebra.compare("not_equal", value, 0)
    return algebra.cast(value, BOOL)


def as_scalar(value: Value) -> Scalar:
    if isinstance(value, Array) and value.ndim == 0:
        return Scalar(value.at(()))
    if not isinstance(value, Scalar):
        raise Unsupported("a number is needed here")
    return value


def as_integer(value: Value) -> Expr:
    """What `operator.index` gives."""
    scalar = as_scalar(value)
    if not all(t.kind in "iu" or t == BOOL for t in scalar.types):
        raise Suspend if scalar.tag else Unsupported("an integer is needed here")
    return algebra.cast(scalar.expr, INT)


def to_integer(build: Builder, value: Expr) -> Expr:
    """What `int` gives."""
    if value.type.kind == "c":
        raise Unsupported("a complex number has no integer value")
    if value.type.kind == "f":
        value = build.let(value)
        build.require(Op("equal", (value, value), BOOL), "ValueError", "cannot convert float NaN to integer")
        fits = Op(
            "less_equal", (Op("fabs", (value,), value.type), algebra.cast(_INT_LIMIT, value.type)), BOOL
        )
        fits = fits if build.depth else Op("isfinite", (value,), BOOL)
        build.require(fits, "OverflowError", "the float is infinite, or too large for a 64-bit integer")
    return algebra.cast(value, INT)
