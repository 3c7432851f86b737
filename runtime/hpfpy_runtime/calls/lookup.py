"""Reading Python's objects without running any of the user's code."""

from __future__ import annotations

import builtins
import enum
import gc
import operator
import sys
import warnings
from collections import defaultdict
from types import (
    CellType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import xxhash

from hpfpy_runtime.calls import mirrors
from hpfpy_runtime.calls.walks import Walk
from hpfpy_runtime.rewriting import sources

_ITEMWISE = [f"__{name}__" for name in ("iter", "getitem", "len", "eq", "ne", "contains", "bool", "array")]
_COMPRESSED = ("scipy.sparse._csr", "scipy.sparse._csc")
_PLAIN_ACCESS: set[object] = {kind.__getattribute__ for kind in (object, SimpleNamespace, tuple)}
_PLAIN_STORES: set[object] = {kind.__setattr__ for kind in (object, SimpleNamespace, ModuleType)}


class _Marker(enum.Enum):
    UNBOUND = "the value of a variable that has none"
    OPAQUE = "a value that only Python can get"


UNBOUND, OPAQUE = _Marker
_DEFAULTS = frozenset({_Marker, type(None), bool, int, float, complex, str, tuple})


def exported(module: str, name: str) -> Any:
    """A name of a module that is loaded. Asking the module itself might give a warning."""
    return getattr(sys.modules.get(module), "__dict__", {}).get(name)


def original(value: Any) -> Any:
    """The Python function behind a compiled one."""
    return value.python if hasattr(type(value), "is_compiled") else value


def is_record(value: Any) -> bool:
    """Whether it is a plain holder of attributes: a namespace, or an instance of a user's class."""
    kind = type(value)
    if kind.__getattribute__ not in _PLAIN_ACCESS or isinstance(value, np.ndarray | list | dict):
        return False
    return kind is SimpleNamespace or kind.__module__ == "argparse" or sources.is_users(kind)


def is_part_of_sparse(value: Any, name: str) -> bool:
    """Whether the attribute is just one of the arrays of a SciPy matrix, or its shape."""
    return name in ("data", "indices", "indptr", "shape") and type(value).__module__ in _COMPRESSED


def is_named_tuple(kind: type) -> bool:
    """Whether it is one that behaves as any tuple does."""
    return hasattr(kind, "_fields") and all(
        of_class(kind, name) is of_class(tuple, name) for name in _ITEMWISE
    )


def of_class(kind: type, name: str) -> Any:
    for base in kind.__mro__:
        if name in (members := base.__dict__):
            return members[name]
    return UNBOUND


def attribute(value: Any, name: str) -> Any:
    """What `getattr` gives, if that runs no code. A property is given itself."""
    kind = type(value)
    if kind is ModuleType:
        found = vars(value).get(name, UNBOUND)
        return getattr(value, name, OPAQUE) if found is UNBOUND and not sources.is_users(value) else found
    if kind is CellType:
        return value.cell_contents if value != CellType() else UNBOUND
    if kind in (MethodType, slice, range, property, Walk) or isinstance(value, enum.EnumType):
        return getattr(value, name, UNBOUND)
    if kind is super:
        bases = value.__self_class__.__mro__
        later = (vars(base) for base in bases[bases.index(value.__thisclass__) + 1 :])
        member = next((members[name] for members in later if name in members), UNBOUND)
        return getattr(value, name) if type(member) is FunctionType else OPAQUE
    is_class = isinstance(value, type)
    member = of_class(value if is_class else kind, name)
    sort = type(member)
    if not is_class:
        if sort is property:
            return member
        if sort is MemberDescriptorType or sort.__name__ == "_tuplegetter":
            return getattr(value, name, UNBOUND)
        if sort in _DEFAULTS and kind.__getattribute__ in _PLAIN_ACCESS:
            return _stored(value, name)
        if not hasattr(sort, "__set__") and name in (own := getattr(value, "__dict__", {})):
            return OPAQUE if type(own[name]) is property else own[name]
    if sort in (FunctionType, staticmethod, classmethod) or hasattr(sort, "is_compiled"):
        return member.__get__(None, value) if is_class else member.__get__(value, kind)
    return OPAQUE if hasattr(sort, "__get__") else member


def field(record: Any, name: str) -> Any:
    """`attribute` of a record, which is quick if its class has no such member, or just a default."""
    return (
        _stored(record, name) if type(of_class(type(record), name)) in _DEFAULTS else attribute(record, name)
    )


def _stored(record: Any, name: str) -> Any:
    try:
        found = object.__getattribute__(record, name)
    except AttributeError:
        return UNBOUND
    return OPAQUE if type(found) is property else found


def members(value: Any) -> Any:
    """Its `__dict__`, which other objects may share, or itself if it has none yet.

    CPython makes that dict when it is first asked for, and is then slower at the object's attributes.
    """
    may_have_one = any(isinstance(part, dict) for part in gc.get_referents(value))
    return getattr(value, "__dict__", value) if may_have_one else value


def is_plain_store(value: Any, name: str) -> bool:
    """Whether assigning the attribute runs no code, and cannot fail."""
    kind = type(value)
    if kind.__setattr__ not in _PLAIN_STORES:
        return False
    sort = type(of_class(kind, name))
    return sort is MemberDescriptorType or (not hasattr(sort, "__set__") and kind.__dictoffset__ != 0)


def _is_assignable(value: Any, name: str) -> bool:
    """A stretch could not tell an attribute that it has left alone from the class's, which it would hide."""
    if type(value) is ModuleType:
        return sources.is_users(value) and is_plain_store(value, name)
    member = of_class(type(value), name)
    hides = member is not UNBOUND and type(member) is not MemberDescriptorType and not _has(value, name)
    return not hides and is_plain_store(value, name)


def _has(holder: Any, key: Any) -> bool:
    return key in (holder if type(holder) is dict else getattr(holder, "__dict__", (key,)))


def _action(_: Any, warning: tuple[str, str]) -> str:
    """Whether the filters make a warning of that class and text an "error", "perhaps" one, or "none"."""
    name, text = warning
    kind = getattr(np.exceptions, name.rpartition(".")[2], RuntimeWarning)
    actions = set()
    for action, message, category, module, line in warnings.filters:
        if issubclass(kind, category) and (message is None or message.match(text)):
            actions.add(action)
            if module is None and not line:
                return "error" if actions == {"error"} else "perhaps" if "error" in actions else "none"
    return "perhaps" if "error" in actions else "none"


def _global(names: dict[str, Any], name: str) -> Any:
    found = names.get(name, UNBOUND)
    return vars(builtins).get(name, UNBOUND) if found is UNBOUND else found


def _cell(function: Any, name: str) -> Any:
    function = original(function)
    return function.__closure__[function.__code__.co_freevars.index(name)]


def super_of(function: Any, instance: Any) -> Any:
    return super(_cell(function, "__class__").cell_contents, instance)


def _default(function: Any, name: str) -> Any:
    function = original(function)
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    defaults = dict(zip(reversed(positional), reversed(function.__defaults__ or ()), strict=False))
    return (defaults | (function.__kwdefaults__ or {})).get(name, UNBOUND)


def _item(container: Any, key: Any) -> Any:
    if type(container) is dict:
        return container.get(key, UNBOUND)
    return container[key] if -len(container) <= key < len(container) else UNBOUND


def _named(array: Any, name: str) -> Any:
    """A field of a structured array."""
    return array[name] if type(array) is np.ndarray and name in (array.dtype.names or ()) else OPAQUE


def _present(table: Any, key: Any) -> Any:
    """What a `defaultdict` already holds."""
    return table.get(key, OPAQUE) if type(table) is defaultdict else OPAQUE


def _keys(mapping: dict[Any, Any], _: None) -> Any:
    parts = (part for key in mapping for part in (key if type(key) is tuple else (key,)))
    plain = len(mapping) <= 64 and all(type(part) in (str, int) for part in parts)
    return tuple(mapping) if plain else None


def _contents(array: Any, _: None) -> str:
    mirrors.fetch(array)
    return f"{array.shape} {xxhash.xxh3_64_hexdigest(array.tobytes())}" if array.size <= 64 else ""


STEPS: dict[str, Any] = {
    "attribute": attribute,
    "global": _global,
    "globals": lambda function, _: original(function).__globals__,
    "cell": _cell,
    "default": _default,
    "item": _item,
    "last": _item,
    "field": _named,
    "present": _present,
    "sparse": getattr,
    "strong": lambda number, _: int(isinstance(number, np.generic)),
    "size": lambda container, _: len(container),
}
QUESTIONS: dict[str, Any] = {
    "value": lambda value, _: repr(value),
    "equals": operator.eq,
    "is": operator.is_,
    "length": lambda container, _: len(container),
    "keys": _keys,
    "bits": lambda generator, _: f"{type(generator).__name__} {type(generator._bit_generator).__name__}",
    "contents": _contents,
    "assignable": _is_assignable,
    "has": _has,
    "action": _action,
    "settable": lambda value, _: type(value).__setattr__ in _PLAIN_STORES,
    "stored": lambda value, name: attribute(value, name) is not OPAQUE,
    "callable": lambda value, _: callable(value) and "__call__" not in getattr(value, "__dict__", ()),
}
