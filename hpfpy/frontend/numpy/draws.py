"""Arrays of random numbers, from a Generator, a RandomState or the functions of `np.random`."""

from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np

from hpfpy.frontend.numpy import arrays, conformity
from hpfpy.frontend.numpy.intrinsics import Context, element_type, empty, primitive, reshape
from hpfpy.frontend.numpy.libraries import Arguments, stored
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Items,
    Scalar,
    Static,
    Unsupported,
    Value,
    has_arrays,
    lift,
    number,
    pack,
    static,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Draw, Expr, LibraryCall, Python, slots
from hpfpy.ir.types import INT
from hpfpy.ir.walk import names as names_in
from hpfpy_runtime.library.distributions import DISTRIBUTIONS
from hpfpy_runtime.library.streams import BOUNDED, KINDS

Keywords = dict[str, Value]
Key = tuple[bool, str, str]

MAX_BRIEF, MAX_SINGLY = 1 << 14, 1 << 10
"""With more draws than these, a call of NumPy does not count, nor one of Python to set new bounds."""

# The parameters of each method that gives one number for each element of `size`.
_SHARED = {
    **dict.fromkeys(("normal", "laplace", "logistic", "gumbel"), "loc scale size"),
    **dict.fromkeys(("exponential", "rayleigh"), "scale size"),
    **dict.fromkeys(("weibull", "pareto", "power"), "a size"),
    **dict.fromkeys(("chisquare", "standard_t"), "df size"),
    "uniform": "low high size",
    "lognormal": "mean sigma size",
    "gamma": "shape scale size",
    "beta": "a b size",
    "triangular": "left mode right size",
    "vonmises": "mu kappa size",
    "standard_cauchy": "size",
    "poisson": "lam size",
    "binomial": "n p size",
    "geometric": "p size",
    "negative_binomial": "n p size",
    "standard_gamma": "shape size",
    "wald": "mean scale size",
    "choice": "a size replace p",
    **dict.fromkeys(("permutation", "shuffle"), "x"),
}
_PARAMETERS: dict[type, dict[str, str]] = {
    np.random.Generator: _SHARED
    | dict.fromkeys(("random", "standard_normal"), "size dtype out")
    | {"standard_exponential": "size dtype method out", "integers": "low high size dtype endpoint"},
    np.random.RandomState: _SHARED
    | dict.fromkeys(("random", "random_sample", "standard_normal", "standard_exponential"), "size")
    | {"randint": "low high size dtype"},
}
# These take the extents as their arguments.
_SHORTHANDS = {"rand": "random_sample", "randn": "standard_normal"}
_CHOICE = {"a": NONE, "replace": lift(True), "p": NONE}
METHODS = frozenset(_SHORTHANDS).union(*_PARAMETERS.values())


@dataclass(frozen=True)
class Source:
    """A generator of class `kind`, which host code gets from `code`. If it `is_usual`, C knows its bits."""

    kind: type
    code: Expr
    is_usual: bool = True


_GLOBAL = Source(np.random.RandomState, Python("np.random"))


def is_global_draw(function: Any) -> bool:
    name = getattr(function, "__name__", "")
    known = name in _PARAMETERS[np.random.RandomState] or name in _SHORTHANDS
    return known and getattr(np.random, name) is function


def global_draw(cx: Context, function: Any, args: list[Value], keywords: Keywords) -> Value:
    return method(cx, _GLOBAL, function.__name__, args, keywords)


def method(cx: Context, source: Source, name: str, args: list[Value], keywords: Keywords) -> Value:
    if source.kind is np.random.RandomState and name in _SHORTHANDS and not keywords:
        name, args = _SHORTHANDS[name], [pack(*args)] if args else []
    names = _PARAMETERS[source.kind].get(name, "").split()
    given = dict(zip(names, args, strict=False))
    if not names or len(args) > len(names) or not keywords.keys() <= set(names) - given.keys():
        raise Unsupported(f"`{name}` is not compiled with these arguments")
    given |= keywords
    size, out = given.pop("size", NONE), given.pop("out", NONE)
    if size == out == NONE and (single := _single(cx, source, name, given)):
        return single
    if out != NONE:
        if size != NONE:
            raise Unsupported("both `size` and `out` are given")
        return cx.library("drawn_into", out, Static(source), lift(name), given.get("dtype", Static(float)))
    if name == "choice" and "a" in given:
        return cx.library("draw_choice", Static(source), *(_CHOICE | given).values(), size)
    if name in ("permutation", "shuffle") and given:
        is_brief = bool(cx.build.depth) and cx.build.is_local and source.is_usual
        return cx.library(f"draw_{name}", Static(source), given["x"], lift(is_brief))
    if name == "exponential":
        return cx.library("draw_exponential", Static(source), given.get("scale", lift(1.0)), size)
    if name in ("normal", "uniform") and _rounds_twice():
        defaults = dict(zip(names, map(lift, (0.0, 1.0)), strict=False))
        return cx.library(f"draw_{name}", Static(source), *(defaults | given).values(), size)
    return drawn(cx, Static(source), lift(name), size, **given)


def _single(cx: Context, source: Source, name: str, given: Keywords) -> Value | None:
    """One number, drawn as an array of one would be, in a loop that one rank runs."""
    if not (cx.build.depth and cx.build.is_local and source.is_usual) or name in ("permutation", "shuffle"):
        return None
    if not given.keys().isdisjoint({"dtype", "method", "replace"}):
        return None
    items = given.get("a", lift(0))
    is_chosen = (
        items.ndim > 0 if isinstance(items, Array) else isinstance(items, Items) and not has_arrays(items)
    )
    is_weighted = name == "choice" and given.get("p", NONE) != NONE
    listed = ["a"] * is_chosen + ["p"] * is_weighted
    others = (value for key, value in given.items() if key not in listed)
    if not all(isinstance(value, Scalar) or value == NONE for value in others):
        return None
    drawn = arrays.as_array(cx.build, method(cx, source, name, [], given | {"size": lift(1)}))
    value = drawn.at((algebra.ZERO,))
    is_python = name != "integers" and not (name == "choice" and is_chosen)
    return Scalar(cx.build.let(algebra.cast(value, value.type._replace(weak=is_python))))


@cache
def _rounds_twice() -> bool:
    """Whether NumPy scales and shifts its draws as kernels would, without a fused multiply-add."""
    first, second = np.random.default_rng(0), np.random.default_rng(0)
    return np.array_equal(first.normal(0.1, 0.7, 64), 0.1 + 0.7 * second.standard_normal(64))


@primitive
def is_legacy(cx: Context, source: Value) -> Value:
    return lift(static(source).kind is np.random.RandomState)


def _dtype_of(build: Builder, kind: type, name: str, options: Keywords) -> np.dtype[Any]:
    """NumPy is asked with the constants that are given. It checks other parameters as the program runs."""
    if name in ("permutation", "choice"):
        items = options.get("x")
        return items.element.dtype if isinstance(items, Array) else np.dtype(int)
    settled: Keywords = {key: value for key, value in options.items() if isinstance(value, Static)}
    numbers = {key: 1 + (key in ("high", "right")) for key in options.keys() - settled.keys() - {"endpoint"}}
    trial = partial(getattr(kind(np.random.PCG64(0)), name), size=1, **numbers)
    dtype: np.dtype[Any] = np.asarray(conformity.ask(build, conformity.Call(trial, (), settled))).dtype
    return dtype


@primitive
def drawn(cx: Context, source: Value, name: Value, size: Value, /, **options: Value) -> Value:
    """The array that a method gives for `size`, or for the shape of the arrays among its parameters."""
    build, origin = cx.build, static(source)
    shaped = {
        key: stored(build, arrays.as_array(build, value), in_c_order=True)
        for key, value in options.items()
        if not isinstance(value, Scalar | Static)
    }
    options |= shaped
    if size == NONE and any(array.ndim for array in shaped.values()):
        size = pack(*map(number, arrays.broadcast(build, list(shaped.values()))[0].shape))
    if size == NONE:
        raise Unsupported("single random numbers are drawn by Python")
    dtype = _dtype_of(build, origin.kind, static(name), options)
    result = arrays.as_array(build, empty(cx, size, Static(element_type(Static(dtype)).dtype)))
    build.draws = True
    build.effects += 1  # The generator has moved on.
    key = origin.kind is np.random.RandomState, static(name), result.element.name
    numeric = {key: value for key, value in options.items() if key != "dtype" and value != NONE}
    bounds = [
        value.expr for value in numeric.values() if isinstance(value, Scalar) and value.expr.type.kind in "bi"
    ]
    is_stream = key in KINDS and len(bounds) == len(numeric)
    is_steady = names_in(*bounds) <= build.assumptions.hints.keys() or _exceeds(build, result, MAX_SINGLY)
    parameters = [] if is_stream and is_steady else _parameters(cx, key, numeric, result)
    if is_stream and not parameters:
        values = (build.let(algebra.cast(bound, INT)) for bound in bounds)
        build.emit(_draw(build, result, origin, key, dict(zip(numeric, values, strict=True))))
    elif parameters:
        with build.when(is_valid := build.let(_are_valid(cx, key, parameters))):
            _by_routine(cx, result, origin, key, parameters)
        with build.when(algebra.negate(is_valid)):
            _by_numpy(build, result, origin, name, options)
    else:
        _by_numpy(build, result, origin, name, options)
    return result


def _draw(build: Builder, result: Array, source: Source, key: Key, options: dict[str, Expr]) -> Draw:
    args = (result.buffer, source.code, *options.values())
    code = Python(f"{key[1]}({', '.join(slots(len(args)))})", args)
    return Draw((result.buffer,), code, build.span, raises=bool(options), key=key, options=tuple(options))


def _exceeds(build: Builder, array: Array, size: int) -> bool:
    return bool(build.assumptions.on_entry(algebra.lt(size, algebra.product(array.shape))))


def _parameters(cx: Context, key: Key, given: Keywords, result: Array) -> list[Value]:
    """Those for NumPy's routine, if it has one for them, and a call of NumPy would hold up a loop."""
    build, own = cx.build, DISTRIBUTIONS.get(key[:2], ())
    is_large = _exceeds(build, result, MAX_BRIEF)
    if (
        not (build.depth and build.is_local and result.ndim and result.element.dtype.itemsize == 8)
        or is_large
    ):
        return []
    if key[1] in BOUNDED and "high" not in given:
        given = given | {"low": lift(0), "high": given["low"]}
    values = [given.get(parameter.name, lift(parameter.default)) for parameter in own]
    fit = (
        isinstance(value, Scalar | Array)
        and all(t.kind in ("i" if parameter.is_whole else "if") for t in arrays.types_of(value))
        for parameter, value in zip(own, values, strict=True)
    )
    return values if key[2] != "uint64" and given.keys() <= {p.name for p in own} and all(fit) else []


def _are_valid(cx: Context, key: Key, parameters: list[Value]) -> Expr:
    reals = [cx.library("as_dtype", value, Static(float)) for value in parameters]
    ranges = zip(reals, DISTRIBUTIONS[key[:2]], strict=True)
    tests = [cx.library("is_in_range", value, lift(own.low), lift(own.high)) for value, own in ranges]
    if key[1] in BOUNDED:
        tests.append(cx.library("is_ascending", *reals))
    return algebra.both(*map(cx.truth, tests))


def _by_routine(cx: Context, result: Array, source: Source, key: Key, parameters: list[Value]) -> None:
    build, shape = cx.build, pack(*map(number, result.shape))
    table = arrays.as_array(build, cx.library("table_of", shape, pack(*parameters)))
    count = build.let(algebra.product(result.shape))
    line = result if result.ndim == 1 else build.allocate((count,), result.element)
    build.emit(replace(_draw(build, line, source, key, {"parameters": table.buffer}), is_by_routine=True))
    if line is not result:
        arrays.assign(build, result, arrays.as_array(build, reshape(cx, line, shape)))


def _by_numpy(build: Builder, result: Array, origin: Source, name: Value, options: Keywords) -> None:
    arguments = Arguments(build)
    texts = [arguments.text(result), arguments.slot(origin.code), arguments.text(name)]
    texts += [f"{key}={arguments.text(value)}" for key, value in options.items()]
    code = Python(f"rt.draw({', '.join(texts)})", tuple(arguments.operands))
    build.emit(LibraryCall((result.buffer,), code, build.span, raises=True))
