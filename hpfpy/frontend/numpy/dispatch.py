"""Which code compiles a call of a function, a ufunc or an array's method: the prelude's or an intrinsic."""

import builtins
import inspect
import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from hpfpy.frontend.lowering.definitions import Definition, prelude
from hpfpy.frontend.numpy import arrays, indexing
from hpfpy.frontend.numpy.intrinsics import INTRINSICS, Context
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Scalar,
    Selection,
    Static,
    Unsupported,
    Value,
    demand_types,
    lift,
    static,
)
from hpfpy.ir.operations import REDUCTIONS, UFUNCS

Keywords = dict[str, Value]
_METHODS = frozenset(
    {"sum", "prod", "min", "max", "mean", "var", "std", "any", "all", "argmin", "argmax", "cumsum", "cumprod"}
    | {"dot", "ravel", "clip", "repeat", "nonzero", "squeeze", "swapaxes", "trace", "round", "take"}
    | {"diagonal", "searchsorted"}
)


def title(function: Any) -> str:
    """The function's name as a user would write it."""
    module = (getattr(function, "__module__", None) or "builtins").replace("numpy", "np").partition("._")[0]
    name = getattr(function, "__name__", "this function")
    return name if module in ("builtins", "__main__") else f"{module}.{name}"


def call(cx: Context, callee: Any, args: list[Value], keywords: Keywords) -> Value:
    """Compile a call of a function that is not the user's, or raise `Unsupported`."""
    if isinstance(callee, np.ufunc) and callee.__name__ in UFUNCS:
        return _ufunc(cx, callee, args, keywords)
    if isinstance(owner := getattr(callee, "__self__", None), np.ufunc):
        return _ufunc_method(cx, owner, callee.__name__, args, keywords)
    if definition := _in_prelude(callee):
        return cx.apply(Static(definition), args, keywords)
    if isinstance(callee, Hashable) and (intrinsic := INTRINSICS.get(callee)):
        try:
            inspect.signature(intrinsic).bind(cx, *args, **keywords)
        except TypeError as error:
            raise Unsupported(f"`{title(callee)}` is not compiled with these arguments") from error
        return intrinsic(cx, *args, **keywords)
    raise Unsupported(f"`{title(callee)}` is not compiled")


def method(
    cx: Context, receiver: Array | Selection | Scalar, name: str, args: list[Value], keywords: Keywords
) -> Value:
    """Compile a method of an array or a number, or raise `Unsupported`."""
    weak = isinstance(receiver, Scalar) and receiver.expr.type.weak
    if (definition := prelude(f"array_{name}")) and (not weak or name == "conjugate"):
        return cx.apply(Static(definition), [receiver, *args], keywords)
    if name in _METHODS and not weak:
        return call(cx, getattr(np, name), [receiver, *args], keywords)
    raise Unsupported(f"`.{name}()` is not compiled")


def _in_prelude(function: Any) -> Definition | None:
    name = getattr(function, "__name__", "")
    homes = (("np", np), ("linalg", np.linalg), ("math", math), ("py", builtins))
    found = (f"{prefix}_{name}" for prefix, home in homes if getattr(home, name, None) is function)
    return next(filter(None, map(prelude, found)), None)


def _ufunc(cx: Context, ufunc: np.ufunc, args: list[Value], keywords: Keywords) -> Value:
    options = dict(keywords) | dict(zip(["out"], args[ufunc.nin :], strict=False))
    if not ufunc.nin <= len(args) <= ufunc.nin + 1 or options.keys() - {
        "out",
        "where",
        "dtype",
        "casting",
    }:
        raise Unsupported(f"`np.{ufunc.__name__}` is not compiled with these arguments")
    operands = args[: ufunc.nin]
    if options.get("dtype", NONE) != NONE:
        operands = [cx.library("as_dtype", operand, options["dtype"]) for operand in operands]
    result = arrays.ufunc(cx.build, ufunc.__name__, operands)
    defaults = {"out": NONE, "where": lift(True), "casting": lift("same_kind")}
    return cx.library("deliver", result, *(options.get(name, value) for name, value in defaults.items()))


def _ufunc_method(cx: Context, ufunc: np.ufunc, name: str, args: list[Value], keywords: Keywords) -> Value:
    op = ufunc.__name__
    if name == "at" and len(args) == 3 and not keywords and op in (*REDUCTIONS, "subtract"):
        target, key, value = args[0], args[1], arrays.as_operand(cx.build, args[2])
        demand_types(target)
        if isinstance(target, Array) and static(cx.library("keeps_dtype", target, value)):
            if op == "subtract":
                op, value = (
                    "add",
                    arrays.ufunc(
                        cx.build,
                        "negative",
                        [cx.library("as_dtype", value, Static(target.element.dtype))],
                    ),
                )
            if target.element.kind != "b" or op not in ("add", "multiply"):
                indexing.put(cx.build, target, key, value, op)
                return NONE
    elif (definition := prelude(f"ufunc_{name}")) and op in (UFUNCS if name == "outer" else REDUCTIONS):
        return cx.apply(Static(definition), [Static(ufunc), *args], keywords)
    raise Unsupported(f"`np.{op}.{name}` is not compiled with these arguments")
