"""Leaving work to Python: the host statements that do it, and the record of which need whole arrays."""

from collections.abc import Mapping
from pathlib import PurePath

from hpfpy.frontend.lowering import boxing
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import Items, Object, Static, Value, has_arrays
from hpfpy.ir.nodes import Expr, Fallback, Python, Var
from hpfpy.ir.types import OBJECT, Type


class Interpreter:
    """While `intended`, a SERIAL directive is in force, and fallbacks are not warned about."""

    def __init__(self, build: Builder) -> None:
        self.build = build
        self.intended = False

    def site(self, reason: str, *operands: Value) -> Python:
        """Where and why, for the warning that the runtime gives if arrays are gathered."""
        span = self.build.span
        if has_arrays(*operands):
            self.build.fallbacks.append(Fallback(span, reason, self.intended))
        return boxing.literal((PurePath(span.file).name, span.line, None if self.intended else reason))

    def site_value(self, reason: str) -> Object:
        return Object(self.site(reason), known=True)

    def helper(self, name: str, *operands: Value, of: Type = OBJECT) -> Var:
        """Call a method of the activation that only reads its operands."""
        boxed = [boxing.box(self.build, operand, read_only=True) for operand in operands]
        return self.build.host(boxing.invoke(f"call.{name}", *boxed), "text" if of == OBJECT else name, of)

    def operator(self, name: str, *operands: Value) -> Object:
        """Apply a function of the `operator` module."""
        stores = name in ("setitem", "delitem") or name.startswith("i") and name != "invert"
        target = (
            self._changed(operands[0]) if stores else boxing.box(self.build, operands[0], name != "getitem")
        )
        holds = name == "setitem" and isinstance(operands[0], Items | Object) and not has_arrays(operands[1])
        site = self.site(
            "an operand is a Python object",
            *[] if holds else [o for o in operands if not isinstance(o, Items)],
        )
        rest = [
            boxing.box(self.build, operand, read_only=not stores and name != "add")
            for operand in operands[1:]
        ]
        return self._result(boxing.invoke("call.operate", site, boxing.literal(name), target, *rest))

    def attribute(self, base: Value, name: str) -> Object:
        site = self.site(f"`.{name}` is not compiled", base)
        return self._result(
            boxing.invoke("call.attribute", site, boxing.box(self.build, base), boxing.literal(name))
        )

    def late_global(self, function: Static, name: str) -> Object:
        """A global that some function rebinds, and that is therefore read when it is used."""
        return self._result(
            boxing.invoke("call.late_global", boxing.box(self.build, function), boxing.literal(name))
        )

    def call(
        self,
        function: Value,
        args: list[Value],
        keywords: Mapping[str, Value],
        reason: str,
        read_only: bool = False,
    ) -> Object:
        site = self.site(reason, *args, *keywords.values())
        return self._invoke(
            "call.python", [site, boxing.box(self.build, function)], args, keywords, read_only
        )

    def compiled(self, function: Value, args: list[Value], keywords: Mapping[str, Value]) -> Object:
        """Call a function that is compiled on its own, with its arrays left where they are."""
        return self._invoke("call.compiled", [boxing.box(self.build, function)], args, keywords, False)

    def method(
        self, receiver: Value, name: str, args: list[Value], keywords: Mapping[str, Value], reason: str
    ) -> Object:
        keeps = isinstance(receiver, Items) or (isinstance(receiver, Object) and receiver.container)
        site = self.site(reason, *[] if keeps else [receiver, *args, *keywords.values()])
        changes = name not in ("count", "index", "copy", "get", "keys", "values", "items")
        target = self._changed(receiver) if changes else boxing.box(self.build, receiver)
        return self._invoke("call.method", [site, target, boxing.literal(name)], args, keywords, False)

    def _changed(self, value: Value) -> Expr:
        if isinstance(value, Items) and value.site is not None:
            return boxing.escape(self.build, value, changed=True)
        return boxing.box(self.build, value)

    def _invoke(
        self,
        method: str,
        leading: list[Expr],
        args: list[Value],
        keywords: Mapping[str, Value],
        read_only: bool,
    ) -> Object:
        boxed = [boxing.box(self.build, arg, read_only) for arg in args]
        named = {key: boxing.box(self.build, value, read_only) for key, value in keywords.items()}
        return self._result(boxing.invoke(method, *leading, *boxed, **named))

    def _result(self, code: Python) -> Object:
        return Object(self.build.host(code, self.build.target))
