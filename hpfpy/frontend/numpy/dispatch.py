"""Which code compiles a call of a function, a ufunc or an array's method: the prelude's or an intrinsic."""

import ast
import inspect
from collections.abc import Hashable
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np

from hpfpy.frontend.lowering.definitions import Definition, prelude
from hpfpy.frontend.numpy import arrays, draws, einsum, libraries  # noqa: F401  (einsum registers itself)
from hpfpy.frontend.numpy.conformity import Call, conform, refuse_narrow_sizes
from hpfpy.frontend.numpy.intrinsics import INTRINSICS, Context
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Scalar,
    Selection,
    Static,
    Unreachable,
    Unsupported,
    Value,
    has_arrays,
    lift,
)
from hpfpy.ir.operations import REDUCTIONS, UFUNCS
from hpfpy_runtime.calls.inputs import is_normal_distribution
from hpfpy_runtime.calls.lookup import exported

Keywords = dict[str, Value]
# The prefix that the prelude gives to the functions of each module.
_HOMES = {"np": "numpy", "linalg": "numpy.linalg", "fft": "numpy.fft", "math": "math", "py": "builtins"}
_HOMES |= {"scipyfft": "scipy.fft", "special": "scipy.special", "ndimage": "scipy.ndimage"}
_HOMES |= {
    "scipylinalg": "scipy.linalg",
    "integrate": "scipy.integrate",
    "polynomial": "numpy.polynomial.polynomial",
    "chebyshev": "numpy.polynomial.chebyshev",
    "signal": "scipy.signal",
    "sparselinalg": "scipy.sparse.linalg",
    "distance": "scipy.spatial.distance",
    "tricks": "numpy.lib.stride_tricks",
}
_METHODS = frozenset(
    {"sum", "prod", "min", "max", "mean", "var", "std", "any", "all", "argmin", "argmax", "cumsum", "cumprod"}
    | {"dot", "ravel", "clip", "repeat", "squeeze", "swapaxes", "trace", "round", "take"}
    | {"diagonal", "searchsorted"}
)
# Functions whose arguments are valid or not by the actual sizes, which stand-ins do not have.
_SIZED = frozenset(
    {"reshape", "squeeze", "split", "item", "fromfunction", "shape", "size", "ndim", "map_coordinates"}
    | {"solve_banded"}
)
# Functions that give a view or a copy by the actual strides.
_CONTIGUOUS = frozenset(
    {"ravel", "array", "asarray", "asanyarray", "ascontiguousarray", "asfortranarray", "astype", "meshgrid"}
)
_signature = cache(inspect.signature)


def title(function: Any) -> str:
    """The function's name as a user would write it."""
    module = (getattr(function, "__module__", None) or "builtins").replace("numpy", "np").partition("._")[0]
    name = getattr(function, "__name__", "this function")
    return name if module in ("builtins", "__main__") else f"{module}.{name}"


def knows(callee: Any) -> bool:
    """Whether some form of a call of it may be compiled."""
    is_ufunc = isinstance(callee, np.ufunc) or isinstance(getattr(callee, "__self__", None), np.ufunc)
    is_intrinsic = isinstance(callee, Hashable) and callee in INTRINSICS
    return (
        is_ufunc
        or is_intrinsic
        or bool(_in_prelude(callee) or draws.is_global_draw(callee) or libraries.look_up(callee))
    )


def call(cx: Context, callee: Any, args: list[Value], keywords: Keywords) -> Value:
    """Compile a call of a function that is not the user's, or raise `Unsupported`."""
    if _is_inlined(callee):
        try:
            with cx.build.attempt():
                return _ufunc(cx, callee, args, keywords)
        except Unsupported:
            if not has_arrays(*args):
                raise
            return libraries.by_library(cx, Static(callee), *args, **keywords)
    if isinstance(owner := getattr(callee, "__self__", None), np.ufunc):
        name, op = callee.__name__, owner.__name__
        compiled = {"outer": UFUNCS, "at": (*REDUCTIONS, "subtract")}.get(name, REDUCTIONS)
        if (definition := prelude(f"ufunc_{name}")) is None or op not in compiled or not _is_inlined(owner):
            raise Unsupported(f"`np.{op}.{name}` is not compiled")
        return _inline(cx, definition, Call(callee, args, keywords), Static(owner))
    if definition := _in_prelude(callee):
        return _inline(cx, definition, Call(callee, args, keywords))
    if intrinsic := INTRINSICS.get(callee) if isinstance(callee, Hashable) else None:
        try:
            _signature(intrinsic).bind(cx, *args, **keywords)
        except TypeError as error:
            raise Unsupported(f"`{title(callee)}` is not compiled with these arguments") from error
        return intrinsic(cx, *args, **keywords)
    if draws.is_global_draw(callee):
        return draws.global_draw(cx, callee, args, keywords)
    if libraries.look_up(callee):
        return libraries.by_library(cx, Static(callee), *args, **keywords)
    raise Unsupported(f"`{title(callee)}` is not compiled")


def method(
    cx: Context, receiver: Array | Selection | Scalar, name: str, args: list[Value], keywords: Keywords
) -> Value:
    """Compile a method of an array or a number, or raise `Unsupported`."""
    weak = isinstance(receiver, Scalar) and receiver.expr.type.weak
    definition = prelude(f"array_{name}") or (prelude(f"np_{name}") if name in _METHODS else None)
    if name == "nonzero" and not weak:
        return call(cx, np.nonzero, [receiver, *args], keywords)
    if definition is None or weak and name != "conjugate":
        raise Unsupported(f"`.{name}()` is not compiled")

    def function(array: Any, /, *args: Any, **keywords: Any) -> Any:
        return getattr(array, name)(*args, **keywords)

    return _inline(cx, definition, Call(function, [receiver, *args], keywords))


def _is_inlined(function: Any) -> bool:
    """Whether it is one of the ufuncs that kernels compute. SciPy has others of the same names."""
    name = function.__name__ if isinstance(function, np.ufunc) else ""
    return name in UFUNCS and getattr(np, name, None) is function


def _in_prelude(function: Any) -> Definition | None:
    name = getattr(function, "__name__", "")
    if is_normal_distribution(getattr(function, "__self__", None)):
        return prelude(f"normal_{name}")
    homes = (prefix for prefix, home in _HOMES.items() if exported(home, name) is function)
    found = (f"{prefix}_{name}" for prefix in homes)
    return next(filter(None, map(prelude, found)), None)


def _inline(cx: Context, definition: Definition, call: Call, *leading: Value) -> Value:
    """Apply a function of the prelude, and hold its result to NumPy's."""
    assert isinstance(definition.node, ast.FunctionDef)
    home, _, name = definition.node.name.partition("_")
    if home in ("math", "py"):
        return cx.apply(Static(definition), list(call.args), call.keywords)
    spec = definition.node.args
    parameters = [parameter.arg for parameter in spec.posonlyargs + spec.args][len(leading) :]
    call = replace(call, parameters=parameters)
    refuse_narrow_sizes(call)
    outer, cx.build.in_prelude = cx.build.in_prelude, name != "fromfunction"
    try:
        result = cx.apply(Static(definition), [*leading, *call.args], call.keywords)
    except Unreachable:
        raise Unsupported(f"`{name}` fails for these arguments") from None
    finally:
        cx.build.in_prelude = outer
    return result if name in _SIZED else conform(cx.build, call, result, name in _CONTIGUOUS)


def _ufunc(cx: Context, ufunc: np.ufunc, args: list[Value], keywords: Keywords) -> Value:
    if len(args) == ufunc.nin and not keywords:
        return arrays.ufunc(cx.build, ufunc.__name__, args)
    options = dict(keywords) | dict(zip(["out"], args[ufunc.nin :], strict=False))
    if not ufunc.nin <= len(args) <= ufunc.nin + 1 or options.keys() - {"out", "where", "dtype", "casting"}:
        raise Unsupported(f"`np.{ufunc.__name__}` is not compiled with these arguments")
    operands = args[: ufunc.nin]
    if options.get("dtype", NONE) != NONE:
        operands = [cx.library("as_dtype", operand, options["dtype"]) for operand in operands]
    result = arrays.ufunc(cx.build, ufunc.__name__, operands)
    if ufunc is np.power and "where" in options and arrays.types_of(result)[0].kind == "i":
        raise Unsupported("a negative exponent that `where` leaves out is no error")
    delivered = cx.library("deliver", result, options.get("out", NONE), options.get("where", lift(True)))
    return conform(cx.build, Call(ufunc, args, keywords), delivered)
