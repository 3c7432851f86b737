"""How the other ranks make again what `pickle` refuses: closures, and the user's own exceptions."""

import marshal
import pickle
from types import CellType, FunctionType
from typing import Any

from hpfpy_runtime.calls import lookup
from hpfpy_runtime.calls.survey import Survey

_TRAITS = ("__defaults__", "__kwdefaults__", "__name__", "__qualname__", "__module__", "__doc__", "__dict__")


def can_send(value: Any) -> bool:
    try:
        pickle.loads(pickle.dumps(value))
    except Exception:
        return False
    return True


def recipe(item: Any, survey: Survey) -> tuple[Any, ...] | None:
    """What `__reduce__` would give. It may refer to what the survey has found on every rank."""
    if type(item) is CellType:
        contents = lookup.attribute(item, "cell_contents")
        return _cell, (), {} if contents is lookup.UNBOUND else {"cell_contents": contents}, None, None, _fill
    if isinstance(item, BaseException):
        kind = next(base for base in type(item).__mro__ if id(base) in survey.positions or can_send(base))
        return _exception, (kind,), {"args": item.args, **vars(item)}, None, None, _fill
    if not isinstance(item, FunctionType) or (home := survey.home_of(item)) is None:
        return None
    traits = {name: getattr(item, name) for name in _TRAITS}
    return _function, (marshal.dumps(item.__code__), home, item.__closure__), traits, None, None, _fill


def _cell() -> CellType:
    return CellType()


def _exception(kind: type[BaseException]) -> BaseException:
    return kind.__new__(kind)


def _function(code: bytes, home: Any, closure: tuple[CellType, ...] | None) -> FunctionType:
    return FunctionType(marshal.loads(code), home.space, closure=closure)


def _fill(item: Any, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        setattr(item, name, value)
