"""What a function sees outside itself: looking names up, and telling whether their values have changed."""

from __future__ import annotations

import builtins as builtins
import hashlib
import importlib
import inspect
import linecache
import sys
import sysconfig
from collections.abc import Collection, Sequence
from functools import cache, lru_cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

MAX_BAKED_ELEMENTS = 64

_PURE_PACKAGES = frozenset(
    {"numpy", "scipy", "math", "cmath", "operator", "_operator", "itertools", "functools", "_functools"}
    | {"collections", "fractions", "statistics", "copy", "bisect", "_bisect", "heapq", "_heapq", "builtins"}
)
_IMPURE_MODULES = ("numpy.random", "numpy.lib._npyio", "numpy.testing", "scipy.io", "scipy.stats")
_IMPURE_NAMES = frozenset(
    {
        "print",
        "open",
        "input",
        "exec",
        "eval",
        "id",
        "hash",
        "set",
        "frozenset",
        "breakpoint",
        "tofile",
        "dump",
        "memmap",
    }
    | {
        "save",
        "savez",
        "savez_compressed",
        "savetxt",
        "load",
        "loadtxt",
        "genfromtxt",
        "fromfile",
        "save_npz",
    }
    | {
        "random",
        "rand",
        "rvs",
        "eigs",
        "eigsh",
        "svds",
        "lobpcg",
        "differential_evolution",
        "basinhopping",
        "kmeans",
    }
)
_READING_MODULES = (
    "numpy.linalg",
    "numpy.fft",
    "scipy.linalg",
    "scipy.fft",
    "scipy.sparse.linalg",
    "scipy.signal",
)
_READING_FUNCTIONS = (
    np.sort,
    np.argsort,
    np.unique,
    np.median,
    np.percentile,
    np.histogram,
    np.savetxt,
    sorted,
    sum,
    str,
)


def _original(value: Any) -> Any:
    """The Python function behind a compiled one."""
    return value.python if hasattr(type(value), "is_compiled") else value


def is_function(value: Any) -> bool:
    return isinstance(_original(value), FunctionType) or type(value) is type(np.sum)


@cache
def _library_roots() -> tuple[str, ...]:
    return (*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), "<frozen")


def is_installed(value: Any) -> bool:
    """Whether it is a module of Python or of a package, whose attributes do not change."""
    if not isinstance(value, ModuleType) or value.__name__ == "__main__":
        return False
    file = getattr(value, "__file__", None)
    return file is None or file.startswith(_library_roots()) or value.__name__.startswith("hpfpy_runtime")


def is_users(value: Any) -> bool:
    """Whether it is a function that the compiler should read."""
    if value is not _original(value):
        return True
    if not isinstance(value, FunctionType):
        return False
    return not value.__code__.co_filename.startswith(_library_roots()) and not str(
        value.__module__
    ).startswith("hpfpy")


def is_record(value: Any) -> bool:
    """Whether it is a plain holder of attributes: a namespace, or an instance of a user's class."""
    kind = type(value)
    if kind.__name__ in ("SimpleNamespace", "Namespace"):
        return True
    plain = not hasattr(kind, "__getattr__") and not kind.__module__.startswith("hpfpy")
    return plain and not is_installed(sys.modules.get(kind.__module__)) and not isinstance(value, type)


def is_pure(function: Any) -> bool:
    """Whether all ranks may call it and get one result. It may write into its arguments."""
    owner = getattr(function, "__self__", None)
    home = function if owner is None or isinstance(owner, ModuleType) else type(owner)
    module = (
        "numpy"
        if isinstance(function, np.ufunc)
        else getattr(home, "__module__", None) or type(home).__module__
    )
    known = module.partition(".")[0] in _PURE_PACKAGES and not module.startswith(_IMPURE_MODULES)
    return (
        known
        and getattr(function, "__name__", "") not in _IMPURE_NAMES
        or (isinstance(function, type) and issubclass(function, BaseException))
    )


def only_reads(function: Any, keywords: Collection[str]) -> bool:
    """Whether it certainly neither writes into its arguments nor returns views of them."""
    module = getattr(function, "__module__", None) or ""
    reads = module.startswith(_READING_MODULES) or function in _READING_FUNCTIONS
    return reads and not any(key == "out" or key.startswith("overwrite") for key in keywords)


def source_of(function: Any) -> tuple[str, str, str, int] | None:
    """The file and text in which a function is defined, with its name and first line."""
    if (program := getattr(function, "program", None)) is not None:
        return program.source, program.text, function.__name__, function.line
    code = _original(function).__code__
    text = _text_of(code)
    return (code.co_filename, text, code.co_name, code.co_firstlineno) if text else None


@lru_cache(maxsize=1024)
def _text_of(code: CodeType) -> str:
    linecache.checkcache(code.co_filename)
    return "".join(linecache.getlines(code.co_filename))


@lru_cache(maxsize=1024)
def digest(function: Any) -> str | None:
    """Changes with the function's source file."""
    found = source_of(function)
    return found and hashlib.sha256(ascii(found[1:]).encode()).hexdigest()[:24]


def member(owner: Any, name: str) -> Any:
    """A name as a function's code sees it, its default for a parameter `=name`, or else an attribute."""
    function = _original(owner)
    if not isinstance(function, FunctionType):
        return getattr(owner, name)
    if name[0] == "=":
        default = _defaults(function).get(name[1:], inspect.Parameter.empty)
    elif name in function.__code__.co_freevars:
        assert function.__closure__ is not None
        default = function.__closure__[function.__code__.co_freevars.index(name)].cell_contents
    else:
        default = function.__globals__.get(name, inspect.Parameter.empty)
        default = getattr(builtins, name, default) if default is inspect.Parameter.empty else default
    if default is inspect.Parameter.empty:
        raise NameError(f"name {name!r} is not defined")
    return default


@lru_cache(maxsize=1024)
def _defaults(function: FunctionType) -> dict[str, Any]:
    return {name: parameter.default for name, parameter in inspect.signature(function).parameters.items()}


def lookup(function: Any, parts: Sequence[Any], path: Sequence[str | int]) -> Any:
    """Follow a path from a function, from one of its call's `parts`, or from an import."""
    value = function
    for step in path:
        if isinstance(step, int):
            value = parts[step]
        else:
            value = importlib.import_module(step[7:]) if step.startswith("import ") else member(value, step)
    return value


def fingerprint(value: Any) -> str | None:
    """Text that tells the value from any other, if it is of the sort that is baked into code.

    Floats are not: code rarely depends on them, and users change them between calls.
    """
    if isinstance(value, ModuleType):
        return f"module {value.__name__}"
    if is_users(value):
        return (found := digest(value)) and f"function {found}"
    if isinstance(value, np.ndarray):
        small = (
            type(value) is np.ndarray and 0 < value.size <= MAX_BAKED_ELEMENTS and value.dtype.kind in "biufc"
        )
        baked = small and value.ndim and value.dtype.isnative and value.dtype.char not in "egG"
        return (
            f"{value.dtype}{value.shape} {hashlib.sha256(value.tobytes()).hexdigest()[:24]}"
            if baked
            else None
        )
    if isinstance(value, float | complex | np.inexact):
        return None
    if _is_literal(value) or (type(value) is list and value and _is_literal(tuple(value))):
        return ascii(value)
    module = (
        "numpy"
        if isinstance(value, np.ufunc) and hasattr(np, value.__name__)
        else getattr(value, "__module__", None)
    )
    name = getattr(value, "__name__", None)
    if (
        isinstance(name, str)
        and isinstance(module, str)
        and getattr(sys.modules.get(module), name, None) is value
    ):
        return f"{module}.{name}"
    return None


def _is_literal(value: Any) -> bool:
    if type(value) is tuple:
        return len(value) <= MAX_BAKED_ELEMENTS and all(map(_is_literal, value))
    if type(value) is slice:
        return _is_literal((value.start, value.stop, value.step))
    plain = type(value) in (bool, int, float, complex, str) or isinstance(
        value, np.number | np.bool_ | np.dtype
    )
    return plain or value is None or value is ...


def namespace(function: Any) -> dict[str, Any]:
    """A copy of all that the function sees outside itself."""
    plain = _original(function)
    cells = zip(plain.__code__.co_freevars, plain.__closure__ or (), strict=True)
    return dict(plain.__globals__) | {name: cell.cell_contents for name, cell in cells}


@lru_cache(maxsize=1024)
def _signature(function: Any) -> tuple[inspect.Signature, tuple[str, ...], int]:
    signature = inspect.signature(_original(function), follow_wrapped=False)
    plain = all(p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) for p in signature.parameters.values())
    return signature, tuple(signature.parameters), len(signature.parameters) if plain else -1


def bind_arguments(
    function: Any, args: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[str, ...], tuple[Any, ...]]:
    """The parameters' names, and a value for each."""
    signature, names, count = _signature(function)
    if len(args) == count and not keywords:
        return names, args
    try:
        bound = signature.bind(*args, **keywords)
    except TypeError as error:
        raise TypeError(f"{function.__name__}({', '.join(names)}): {error}") from None
    bound.apply_defaults()
    return names, tuple(bound.arguments.values())


def call_with(function: Any, arguments: dict[str, Any]) -> Any:
    """Call the Python function with a value for each parameter."""
    bound = inspect.BoundArguments(_signature(function)[0], arguments)
    return _original(function)(*bound.args, **bound.kwargs)
