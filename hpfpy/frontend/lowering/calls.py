"""Calls: inlined, taken from the prelude or the intrinsics, compiled on their own, or left to Python."""

import ast
import inspect
from abc import abstractmethod
from collections.abc import Callable, Hashable
from types import FunctionType, ModuleType
from typing import Any

import numpy as np

from hpfpy.frontend.lowering import boxing, containers, pybuiltins, sequences  # noqa: F401
from hpfpy.frontend.lowering.definitions import Definition, Frame, definition_of, prelude
from hpfpy.frontend.lowering.expressions import Expressions
from hpfpy.frontend.numpy import dispatch
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Closure,
    Items,
    Object,
    Scalar,
    Selection,
    Static,
    Suspend,
    Unsupported,
    Value,
    demand_types,
    is_static,
    lift,
    pack,
    static,
)
from hpfpy.ir.nodes import Python
from hpfpy.ir.types import type_of
from hpfpy_runtime.calls import scopes

Keywords = dict[str, Value]
MAX_INLINE_DEPTH = 40
# Functions whose result on constants can be computed now, provided that it is a constant too.
_FOLDED = (np.dtype, np.finfo, np.iinfo, np.issubdtype, np.can_cast, np.prod, abs, min, max, round, sum, str)


class Calls(Expressions):
    origin: Hashable = None

    @abstractmethod
    def run(self, frame: Frame) -> Value:
        """Lower a function's body."""

    @abstractmethod
    def folded(self, function: Value, node: ast.expr) -> Value | None:
        """The function of a comprehension, if it can be had without a list."""

    def call(self, node: ast.Call) -> Value:
        if isinstance(node.func, ast.Attribute):
            receiver = self.evaluate(node.func.value)
            if isinstance(receiver, Static) and isinstance(receiver.value, ModuleType):
                function = self.attribute(receiver, node.func.attr, node.func)
            else:
                return self._call(node, lambda *given: self.method(receiver, node.func.attr, *given))  # type: ignore[attr-defined]
        else:
            function = self.evaluate(node.func)
        if len(node.args) == 1 and not node.keywords and (value := self.folded(function, node.args[0])):
            return value
        return self._call(node, lambda *given: self.apply(function, *given))

    def _call(self, node: ast.Call, finish: Callable[[list[Value], Keywords], Value]) -> Value:
        args, keywords = self.elements(node.args), {}
        for keyword in node.keywords:
            value = self.evaluate(keyword.value)
            if keyword.arg:
                keywords[keyword.arg] = value
            elif isinstance(value, Items) and value.kind is dict:
                keywords |= dict(zip(value.keys, value.items, strict=True))
            else:
                demand_types(value)
                raise Unsupported("`**` is applied to a Python object")
        if self.frame.function is not None:
            self.origin = self.site(node)
        return finish(args, keywords)

    def apply(self, function: Value, args: list[Value], keywords: Keywords) -> Value:
        if isinstance(function, Closure):
            definition = function.frame.definition.unit.definition(function.node)
            frame = Frame(definition, function.frame.function, {}, function.frame, function.frame.caller)
            return self._inline(frame, args, keywords, dict(function.defaults).get)
        if not isinstance(function, Static):
            demand_types(function)
            if isinstance(function, Object) and function.record:
                return self.method(function, "__call__", args, keywords)
            return self.python.call(function, args, keywords, "the function is a Python object")
        callee = function.value
        if isinstance(callee, Definition):
            return self._inline_prelude(callee, args, keywords)
        if self.frame.function is None and not scopes.is_users(callee):
            return self._compiled(callee, args, keywords)
        if callee is print:
            return Object(
                self.python.helper(
                    "print", pack(*args), Items(dict, tuple(keywords.values()), tuple(keywords))
                )
            )
        try:
            with self.build.attempt():
                if scopes.is_users(callee):
                    return self._user(function, args, keywords)
                return self._compiled(callee, args, keywords)
        except Unsupported as problem:
            return self.python.call(
                function, args, keywords, str(problem), scopes.only_reads(callee, keywords)
            )

    def _compiled(self, callee: Any, args: list[Value], keywords: Keywords) -> Value:
        if not keywords and args and all(map(is_static, args)) and _folds(callee, args):
            return self.fold(callee, *args)
        return dispatch.call(self, callee, args, keywords)

    def library(self, name: str, *args: Value) -> Value:
        definition = prelude(name)
        assert definition is not None
        return self._inline_prelude(definition, list(args), {})

    def _user(self, function: Static, args: list[Value], keywords: Keywords) -> Value:
        definition = definition_of(function.value)
        if definition.obstacle:
            raise Unsupported(f"`{dispatch.title(function.value)}` uses {definition.obstacle}")
        too_much = len(self.inlining) > MAX_INLINE_DEPTH or self.build.is_large
        if (definition.recursive or definition in self.inlining or too_much) and definition.body:
            return self.python.compiled(function, args, keywords)
        frame = Frame(definition, function, {})
        return self._inline(frame, args, keywords, lambda name: self.scope.member(function, f"={name}"))

    def _inline_prelude(self, definition: Definition, args: list[Value], keywords: Keywords) -> Value:
        frame = Frame(definition, None, {}, caller=self.build.span)
        with self.inside(frame):
            defaults = dict(self.closure(definition.node).defaults)
        try:
            return self._inline(frame, args, keywords, defaults.get)
        except _Mismatch:
            title = getattr(definition.node, "name", "").replace("_", ".", 1)
            raise Unsupported(f"`{title}` is not compiled with these arguments") from None

    def _inline(
        self, frame: Frame, args: list[Value], keywords: Keywords, default: Callable[[str], Value | None]
    ) -> Value:
        if len(self.inlining) > 2 * MAX_INLINE_DEPTH:
            raise Unsupported("a local function is recursive")
        outer = self.inlining
        with self.build.attempt(Suspend), self.inside(frame):
            for name, value in _bind(frame.definition.node.args, args, keywords, default).items():
                keeps = frame.function is None and isinstance(value, Array)  # The prelude keeps no argument.
                frame.env[name] = value if keeps else self.build.settle(value, name)
            self.inlining = (*outer, frame.definition)
            try:
                return self.run(frame)
            finally:
                self.inlining = outer

    def method(self, receiver: Value, name: str, args: list[Value], keywords: Keywords) -> Value:
        reason = f"`.{name}()` is not compiled"
        if isinstance(receiver, Static) and isinstance(receiver.value, np.ufunc | np.dtype):
            return self.apply(self.attribute(receiver, name, ast.Pass()), args, keywords)
        if not keywords and (result := containers.change(self.build, receiver, name, *args)):
            return result
        if isinstance(receiver, Object) and (record := receiver.record) and self.is_steady(record, name):
            found = inspect.getattr_static(record.value, name)
            if name in getattr(record.value, "__dict__", ()) or isinstance(found, staticmethod):
                return self.apply(self.scope.member(record, name), args, keywords)
            if scopes.is_users(found):
                return self.apply(self.scope.of_class(record, name), [receiver, *args], keywords)
        if isinstance(receiver, Object) and name not in ("append", "extend", "write"):
            demand_types(receiver)
        try:
            with self.build.attempt():
                if (value := self._known_method(receiver, name, args, keywords)) is not None:
                    return value
        except Unsupported as problem:
            if self.frame.function is None:
                raise
            reason = str(problem)
        return self.python.method(receiver, name, args, keywords, reason)

    def _known_method(
        self, receiver: Value, name: str, args: list[Value], keywords: Keywords
    ) -> Value | None:
        if isinstance(receiver, Array | Selection | Scalar):
            return dispatch.method(self, receiver, name, args, keywords)
        if isinstance(receiver, Items) and receiver.kind is dict and not keywords:
            entries = dict(zip(receiver.keys, receiver.items, strict=True))
            if name == "get" and args and is_static(args[0]):
                return boxing.current(self.build, entries.get(static(args[0]), (*args, NONE)[1]))
            views = {"keys": [*map(lift, entries)], "values": [*entries.values()]}
            views["items"] = [pack(*pair) for pair in zip(*views.values(), strict=True)]
            return pack(*views[name]) if name in views and not args else None
        elif all(map(is_static, (receiver, *args))) and not keywords:
            known = static(receiver)
            if isinstance(known, str | tuple) and hasattr(known, name):
                return self.fold(getattr(known, name), *args)
        return None

    def unpack(self, value: Value, count: int) -> list[Value]:
        if isinstance(value, Object):
            demand_types(value)
            parts = self.python.helper("unpack", value, lift(count))
            return [Object(self.build.host(Python(f"__0[{k}]", (parts,)), pure=True)) for k in range(count)]
        return sequences.unrolled(self.build, value, count)


class _Mismatch(Unsupported):
    pass


def _bind(
    spec: ast.arguments, args: list[Value], keywords: Keywords, default: Callable[[str], Value | None]
) -> Keywords:
    """Match arguments to parameters as Python does. Where that fails, Python itself will say so."""
    positional = [a.arg for a in spec.posonlyargs + spec.args]
    named = [a.arg for a in spec.args + spec.kwonlyargs]
    bound = dict(zip(positional, args, strict=False))
    extra = {key: value for key, value in keywords.items() if key not in named}
    if (args[len(positional) :] and not spec.vararg) or (extra and not spec.kwarg) or bound.keys() & keywords:
        raise _Mismatch("the arguments do not fit the function")
    bound |= {key: value for key, value in keywords.items() if key in named}
    for name in positional + named:
        try:
            value = bound.get(name) or default(name)
        except NameError:
            value = None
        if value is None:
            raise _Mismatch(f"the argument `{name}` is missing")
        bound[name] = value
    if spec.vararg:
        bound[spec.vararg.arg] = pack(*args[len(positional) :])
    if spec.kwarg:
        bound[spec.kwarg.arg] = Items(dict, tuple(extra.values()), tuple(extra))
    return bound


def _folds(callee: Any, args: list[Value]) -> bool:
    if any(callee is function for function in _FOLDED):
        return True
    numbers = all(isinstance(arg, Scalar) for arg in args)
    if isinstance(callee, np.ufunc):
        return (
            numbers
            and callee.nout == 1
            and len(args) == callee.nin
            and all(a.expr.type.dtype.itemsize > 2 for a in args if isinstance(a, Scalar))
        )
    converts = isinstance(callee, type) and callee is not range and type_of(_zero(callee)) is not None
    pure = getattr(callee, "__module__", None) == "math" and not isinstance(callee, FunctionType)
    return (
        converts
        and not isinstance(args[0], Items)
        or pure
        and numbers
        and callee.__name__ not in ("factorial", "comb", "perm")
    )


def _zero(kind: type) -> object:
    return kind(0) if kind in (bool, int, float, complex) or issubclass(kind, np.number | np.bool_) else None
