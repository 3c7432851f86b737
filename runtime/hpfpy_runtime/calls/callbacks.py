"""The user's functions that SciPy's solvers call back, which then run as twins too."""

from __future__ import annotations

import functools
import operator
import threading
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import Any

from hpfpy_runtime.calls.session import session
from hpfpy_runtime.rewriting import sources

_SOLVERS = ("scipy.optimize.", "scipy.integrate._ivp.", "scipy.integrate._odepack", "scipy.integrate._bvp")
_OPERATORS = "scipy.sparse.linalg._interface"


def calls_back(callee: Any, home: str, keywords: dict[str, Any]) -> bool:
    """Whether it only ever calls the functions that it is given, and does not return them."""
    if callee is map or home == _OPERATORS:
        return isinstance(callee, type)
    passes_on = "workers" in keywords or function_in(keywords.get("method")) is not None
    return is_solver(callee) and not passes_on


def is_solver(callee: Any) -> bool:
    return type(callee) is FunctionType and str(callee.__module__).startswith(_SOLVERS)


def function_in(value: Any) -> FunctionType | None:
    """The user's function, if the value is one, or a method or a partial application of one."""
    while type(value) in (MethodType, functools.partial):
        value = value.__func__ if type(value) is MethodType else value.func
    return value if type(value) is FunctionType and sources.is_users(value) else None


class StandIn:
    """What a solver gets for `callback`, given what to `call` instead. It has no state of its own."""

    __slots__ = ("__wrapped__", "_call", "_thread")

    def __init__(self, callback: Any, call: Callable[..., Any]) -> None:
        for name, value in zip(self.__slots__, (callback, call, threading.get_ident()), strict=True):
            object.__setattr__(self, name, value)

    def __call__(self, /, *args: Any, **keywords: Any) -> Any:
        if session.plain or session.busy or threading.get_ident() != self._thread:
            return self.__wrapped__(*args, **keywords)
        return self._call(*args, **keywords)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self.__wrapped__,), 0)
