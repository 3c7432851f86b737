"""The names that a function reads from outside itself."""

import importlib
from typing import Any

import numpy as np

from hpfpy.frontend.lowering import boxing
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import Array, Items, Static, Value, lift
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Buffer, Global, Host, Stmt
from hpfpy.ir.types import DTYPES, Type
from hpfpy_runtime.calls import scopes
from hpfpy_runtime.calls.kinds import Description

Path = tuple[str | int, ...]


class Scope:
    """Integers, tuples and small arrays are baked in, since code depends on their values. Anything else is
    passed like an argument. Either way the version records what it found, and each call checks it."""

    def __init__(self, build: Builder, parameters: boxing.Parameters, description: Description) -> None:
        self.build = build
        self.parameters = parameters
        self.description = description
        self.found: dict[Path, Value] = {}
        self.globals: list[Global] = []
        self.prologue: list[Stmt] = []

    def member(self, owner: Static, name: str) -> Value:
        """A function's global, or a module's or record's attribute. Raises NameError or AttributeError."""
        assert owner.path is not None
        path = (*owner.path, name)
        if path not in self.found:
            value = scopes.member(owner.value, name)
            if scopes.is_installed(owner.value):
                lifted = lift(value)
                return Static(value, path) if isinstance(lifted, Static) else lifted
            self.build.at_entry = True
            self.found[path] = self._receive(path, name.lstrip("="), value, scopes.is_record(owner.value))
            self.build.at_entry = False
        return self.found[path]

    def of_class(self, record: Static, *names: str) -> Value:
        """A function of a record's class."""
        assert record.path is not None
        path = (*record.path, "__class__", *names[:-1])
        return self.member(
            Static(scopes.lookup(record.value, (), ("__class__", *names[:-1])), path), names[-1]
        )

    def imported(self, module: str) -> Static:
        return Static(importlib.import_module(module), (f"import {module}",))

    def _receive(self, path: Path, name: str, value: Any, varies: bool) -> Value:
        build = self.build
        fingerprint = scopes.fingerprint(value)
        hosted = ("global", path) in build.hosted or boxing.is_hosted(build, ("global", path))
        wary = (varies or build.assumptions.cautious) and isinstance(value, int | np.ndarray)
        if fingerprint is not None and not wary and not hosted:
            self.globals.append(Global(path, True, fingerprint))
            if isinstance(value, np.ndarray) and value.dtype.name in DTYPES:
                return self._constant(path, name, value)
            if isinstance(value, list):
                return Items(list, tuple(map(lift, value)), site=("global", path))
            return _with_path(lift(value), path)
        first = len(self.description.parts)
        kind = self.description.describe(value)
        self.globals.append(Global(path, False, kind))
        received = self.parameters.receive(kind, name, iter(self.description.parts[first:]))
        assert received is not None
        return received

    def _constant(self, path: Path, name: str, value: np.ndarray[Any, Any]) -> Array:
        buffer = Buffer(self.build.name(name), Type(value.dtype.name), value.ndim, value.tolist())
        code = boxing.invoke("call.constant", *map(boxing.literal, path))
        self.prologue.append(Host((buffer,), code, self.build.span, pure=True))
        self.build.constants[buffer] = ("global", path)
        return Array.whole(buffer, tuple(map(algebra.integer, value.shape)))


def _with_path(value: Value, path: Path) -> Value:
    return Static(value.value, path) if isinstance(value, Static) else value
