"""What is known of the libraries' functions: a short list of those that keep nothing, or only read."""

from __future__ import annotations

import collections
import dis
import enum
import inspect
from collections.abc import Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from hpfpy_runtime.calls.handover import ATOMS
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.rewriting.sources import is_users


class Manner(enum.Enum):
    HOLDS = "moves references about, and looks at no array's elements"
    SHOWS = "turns its arguments into text or numbers"
    READS = "only reads its arguments, and reaches nothing else"
    WRITES = "may also write into its arguments"
    TIMES = "reads a clock"
    REFLECTS = "can reach its caller's variables"
    UNKNOWN = "may keep its arguments, and use what it was given before"


CONTAINERS = (list, tuple, dict, collections.deque)
_KEEPING_NOTHING = frozenset(
    {"numpy", "scipy", "math", "cmath", "h5py", "zarr", "tqdm", "logging", "_io", "io", "pathlib", "re"}
    | {
        "os",
        "posix",
        "posixpath",
        "genericpath",
        "resource",
        "random",
        "_random",
        "statistics",
        "_csv",
        "copy",
    }
)
_ONLY_READING = ("numpy.linalg", "numpy.fft", "scipy.fft", "math", "cmath", "logging", "tqdm", "_io", "h5py")
WRITING = frozenset(
    {"readinto", "readinto1", "read_direct", "shuffle", "put", "place", "putmask", "put_along_axis"}
    | {"copyto", "fill_diagonal", "assign_fields_by_name", "recursive_fill_fields"}
)
_READING_METHODS = frozenset(
    {
        "sum",
        "mean",
        "max",
        "min",
        "std",
        "var",
        "any",
        "all",
        "argmax",
        "argmin",
        "argsort",
        "nonzero",
        "copy",
    }
    | {"tolist", "item", "tobytes", "flatten", "astype", "tofile", "round", "cumsum", "dot"}
)
_READING_PAIRS = frozenset(
    {"save", "savetxt", "savez", "savez_compressed", "percentile", "quantile", "histogram"}
)
_STRUCTURE = frozenset(
    {"append", "appendleft", "insert", "pop", "popleft", "popitem", "clear", "reverse", "rotate", "copy"}
    | {"get", "setdefault", "keys", "values", "items", "extend", "update"}
)
_LOGGING = frozenset({"debug", "info", "warning", "error", "exception", "critical", "log"})
_OVER_CONTAINERS = (enumerate, zip, reversed, iter, list, tuple, dict)
_BUILTINS = {
    **dict.fromkeys(("print", "str", "repr", "format", "int", "float", "complex", "bool"), Manner.SHOWS),
    **dict.fromkeys(("abs", "round", "sum", "min", "max", "sorted", "any", "all", "divmod"), Manner.READS),
    **dict.fromkeys(("range", "slice", "open", "input", "pow", "len", "list", "tuple", "set"), Manner.READS),
    **dict.fromkeys(("enumerate", "zip", "reversed", "iter", "next", "dict"), Manner.WRITES),
    **dict.fromkeys(("isinstance", "id", "callable", "super"), Manner.HOLDS),
}
REFLECTING = frozenset(
    {"globals", "eval", "exec", "timeit", "breakpoint", "set_trace", "interact", "embed"}
    | {"_getframe", "currentframe", "bmat"}
)
FORMULAS = frozenset({"evaluate", "query"})
"""In numexpr and pandas, these take text that names the caller's variables."""

_RUNNING_TEXT = frozenset({"timeit", "cProfile", "profile", "pdb", "bdb", "trace", "code", "doctest"})


def home(callee: Any) -> str:
    """The module that a function, class or method comes from."""
    owner = getattr(callee, "__self__", None)
    if isinstance(callee, np.ufunc):
        return "numpy"
    if owner is not None and not isinstance(owner, ModuleType):
        return str((owner if isinstance(owner, type) else type(owner)).__module__)
    return str(getattr(callee, "__module__", None) or getattr(owner, "__name__", type(callee).__module__))


def classify(callee: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Manner:
    """Whatever this says, the user's code that the arguments bring along is dealt with by `handover`."""
    manner = _by_itself(callee, args, keywords)
    if manner is Manner.READS and any(map(_is_function, (*args, *keywords.values()))):
        return Manner.WRITES  # As in `np.apply_along_axis(np.random.shuffle, ...)`.
    return manner


def _is_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, type)


def _by_itself(callee: Any, args: Sequence[Any], keywords: Mapping[str, Any]) -> Manner:
    name, owner, module = getattr(callee, "__name__", ""), getattr(callee, "__self__", None), home(callee)
    if type(owner) in CONTAINERS:
        return Manner.HOLDS if name in _STRUCTURE and not _looks_into(name, args) else Manner.WRITES
    is_function = isinstance(owner, ModuleType) or (owner is None and not hasattr(callee, "__objclass__"))
    if module == "builtins" and is_function:
        if callee is len and all(type(arg) in (*CONTAINERS, np.ndarray) for arg in args):
            return Manner.HOLDS
        if callee in _OVER_CONTAINERS and all(map(is_of_pairs if callee is dict else is_structure, args)):
            return Manner.HOLDS
        if name in _BUILTINS or (callee is type and len(args) == 1):
            return _BUILTINS.get(name, Manner.HOLDS)
    if name in REFLECTING or module in _RUNNING_TEXT or (name in FORMULAS and not module.startswith("scipy")):
        return Manner.REFLECTS
    if module.startswith("logging"):  # A handler may format its records much later.
        session.logs_objects |= not ATOMS.issuperset(map(type, args)) and name in _LOGGING
        if session.logs_objects:
            return Manner.UNKNOWN
    session.numpy_calls_back |= name == "frompyfunc" or (
        name in ("set_printoptions", "printoptions") and bool(keywords.get("formatter"))
    )
    session.finalizes |= (
        name == "finalize" or (module == "weakref" and len(args) > 1) or _has_finalizer(callee)
    )
    if module in ("time", "datetime"):
        return Manner.TIMES
    if type(owner) in ATOMS and owner is not None and module == "builtins":
        return Manner.SHOWS
    if module.partition(".")[0] not in _KEEPING_NOTHING or name.startswith(("fork", "exec", "spawn")):
        return Manner.UNKNOWN
    return Manner.READS if _only_reads(callee, name, owner, module, args, keywords) else Manner.WRITES


def _looks_into(method: str, args: Sequence[Any]) -> bool:
    """Whether a container's method takes its first argument apart, or for a key or a number."""
    if not args or method in ("append", "appendleft"):
        return False
    if method == "update":
        return not is_of_pairs(args[0])
    return type(args[0]) not in (CONTAINERS if method == "extend" else ATOMS)


def _has_finalizer(callee: Any) -> bool:
    """Whether it makes an object with `__del__`, or a generator with a `try` or a `with`."""
    if type(callee) is FunctionType and inspect.isgeneratorfunction(callee) and is_users(callee):
        return dis.opmap["PUSH_EXC_INFO"] in callee.__code__.co_code[::2]
    return isinstance(callee, type) and any(
        "__del__" in vars(base) and is_users(base) for base in callee.__mro__
    )


def _only_reads(
    callee: Any, name: str, owner: Any, module: str, args: Sequence[Any], keywords: Mapping[str, Any]
) -> bool:
    if name in WRITING or any(key.startswith(("out", "overwrite", "copy", "inplace")) for key in keywords):
        return False
    if isinstance(callee, np.ufunc):
        return len(args) == callee.nin
    if isinstance(owner, np.ufunc):
        return name != "at" and len(args) <= 2
    if isinstance(owner, np.ndarray):
        return name in _READING_METHODS and len(args) <= 1
    if module.startswith(_ONLY_READING):
        return len(args) <= 2 or "fft" not in module
    is_method = "." in getattr(callee, "__qualname__", "")  # It may be called through its class.
    is_function = (owner is None or isinstance(owner, ModuleType)) and not is_method
    return is_function and module.startswith("numpy") and len(args) <= 1 + (name in _READING_PAIRS)


_SAMPLES: tuple[Any, ...] = ([], (), {}, {}.values(), {}.items(), range(0), "", collections.deque())
_STRUCTURES = frozenset(type(x) for sample in _SAMPLES for x in (sample, iter(sample), reversed(sample)))


def is_table(value: Any) -> bool:
    """Whether subscripting it only hashes the key, and moves references."""
    if (kind := type(value)) is collections.defaultdict:
        return any(value.default_factory is empty for empty in (list, dict, set, int, float))
    return kind in CONTAINERS or kind is collections.Counter


def is_structure(value: Any) -> bool:
    """Whether iterating over it, or using it as a count, only moves references."""
    kind = type(value)
    if kind in (enumerate, zip, reversed):
        return all(map(is_structure, value.__reduce__()[1]))
    if kind.__module__.startswith("tqdm"):
        return is_structure(getattr(value, "iterable", None))
    return kind in _STRUCTURES or kind is int


def is_of_pairs(value: Any) -> bool:
    """Whether making a dict of it only moves references."""
    if type(value) in (list, tuple):
        return all(type(pair) in (list, tuple) for pair in value)
    return type(value) in (dict, zip, enumerate, type({}.items())) and is_structure(value)
