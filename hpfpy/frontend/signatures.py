"""Requests to compile that come from annotations or `--signature`, before any call."""

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from hpfpy.frontend.annotations import Declared
from hpfpy_runtime.calls.function import Function
from hpfpy_runtime.calls.kinds import Description, Kind
from hpfpy_runtime.calls.loans import Loans
from hpfpy_runtime.calls.versions import Request


def request_for(function: Function, arguments: Mapping[str, Any]) -> Request:
    """`arguments` has a `Declared` or a value for each parameter without a default."""
    description = Description(Loans())
    kinds: list[Kind] = []
    for name, parameter in inspect.signature(function.python).parameters.items():
        variadic: dict[Any, Any] = {parameter.VAR_POSITIONAL: (), parameter.VAR_KEYWORD: {}}
        given = arguments.get(name, variadic.get(parameter.kind, parameter.default))
        if given is parameter.empty:
            raise ValueError(f"the signature of `{function.__name__}` lacks its argument `{name}`")
        kinds.append(
            _declare(description, given) if isinstance(given, Declared) else description.describe(given)
        )
    return Request(function, function.parameters, tuple(kinds), description, function.options)


def _declare(description: Description, declared: Declared) -> Kind:
    """Like `Description.describe`, with None for the values that are not known."""
    name = np.dtype(declared.dtype).name
    if declared.extents is None:
        description.parts.append(None)
        return ("scalar", name, isinstance(declared.dtype, type))
    description.parts += [None, *(extent if isinstance(extent, int) else None for extent in declared.extents)]
    slot = description.slots[object()] = len(description.slots)
    return ("array", slot, name, len(declared.extents), None)
