"""A parallelizing compiler from serial NumPy to mpi4py and C."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any


def __getattr__(name: str) -> ModuleType:
    # Importing it here would make every start of the command load the runtime.
    if name == "scheduling":
        return importlib.import_module("hpfpy.scheduling")
    raise AttributeError(f"module 'hpfpy' has no attribute {name!r}")


def jit(
    function: Callable[..., Any] | None = None, *, strict: bool = False, disable: Iterable[str] = ()
) -> Any:
    """Compile a function of an ordinary module or notebook at its first call, directives included.

    Use it as `@hpfpy.jit`, or with the options of `hpfpy build` as `@hpfpy.jit(strict=True)`.
    """
    from hpfpy_runtime.calls.function import Function
    from hpfpy_runtime.calls.versions import Options

    options = Options(strict=strict, disable=frozenset(disable))

    def decorate(function: Callable[..., Any]) -> Function:
        if not isinstance(function, FunctionType) or function.__name__ == "<lambda>":
            raise TypeError(f"hpfpy.jit takes a function written with `def`, not {function!r}")
        return Function(function, options)

    return decorate if function is None else decorate(function)
