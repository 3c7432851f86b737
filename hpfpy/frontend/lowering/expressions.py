"""Evaluating expressions symbolically: what is static folds, and the rest becomes IR."""

import ast
import inspect
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from hpfpy.frontend.lowering import boxing, control, sequences
from hpfpy.frontend.lowering.definitions import Definition, Frame, definition_of, prelude
from hpfpy.frontend.lowering.interpreter import Interpreter
from hpfpy.frontend.lowering.scope import Scope
from hpfpy.frontend.numpy import arrays, indexing, scalars
from hpfpy.frontend.numpy.intrinsics import PRELUDE_NAMES
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Closure,
    Items,
    Object,
    Scalar,
    Selection,
    Sequence,
    Static,
    Suspend,
    Unreachable,
    Unsupported,
    Unsure,
    Value,
    demand_types,
    has_arrays,
    is_static,
    leaves,
    lift,
    number,
    pack,
    static,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Const, Expr, Op, Python
from hpfpy.ir.types import BOOL, OBJECT, Type
from hpfpy.ir.walk import loads
from hpfpy_runtime.calls import scopes

# For each operator: its ufunc, and its name in the `operator` module.
OPERATORS: dict[type, tuple[str, str]] = {
    ast.Add: ("add", "add"),
    ast.Sub: ("subtract", "sub"),
    ast.Mult: ("multiply", "mul"),
    ast.Div: ("divide", "truediv"),
    ast.FloorDiv: ("floor_divide", "floordiv"),
    ast.Mod: ("remainder", "mod"),
    ast.Pow: ("power", "pow"),
    ast.MatMult: ("matmul", "matmul"),
    ast.BitAnd: ("bitwise_and", "and_"),
    ast.BitOr: ("bitwise_or", "or_"),
    ast.BitXor: ("bitwise_xor", "xor"),
    ast.LShift: ("left_shift", "lshift"),
    ast.RShift: ("right_shift", "rshift"),
    ast.USub: ("negative", "neg"),
    ast.UAdd: ("positive", "pos"),
    ast.Invert: ("invert", "invert"),
    ast.Lt: ("less", "lt"),
    ast.LtE: ("less_equal", "le"),
    ast.Gt: ("greater", "gt"),
    ast.GtE: ("greater_equal", "ge"),
    ast.Eq: ("equal", "eq"),
    ast.NotEq: ("not_equal", "ne"),
}
_MAX_FOLDED_BITS = 4096


def _is_numeric(value: Value) -> bool:
    return isinstance(value, Scalar | Array | Selection)


class Expressions(ABC):
    """While `testing` a condition, operators on Python objects stay Python: truth needs no type.
    Elements are read `eagerly` in statements that call a function, which might store into them."""

    def __init__(self, build: Builder, scope: Scope, frame: Frame) -> None:
        self.build = build
        self.scope = scope
        self.frame = frame
        self.python = Interpreter(build)
        self.testing = False
        self.eagerly = False
        self.inlining: tuple[Definition, ...] = ()

    @abstractmethod
    def call(self, node: ast.Call) -> Value: ...

    @abstractmethod
    def library(self, name: str, *args: Value) -> Value:
        """Apply a function of the prelude."""

    @abstractmethod
    def comprehension(self, node: ast.ListComp | ast.GeneratorExp | ast.DictComp) -> Value: ...

    @abstractmethod
    def interpret_expression(self, node: ast.expr, reason: str) -> Value: ...

    @abstractmethod
    def deferred(self, node: ast.expr, own_scope: bool = False) -> Value:
        """Evaluate what may not run, or run many times, so that its statement cannot wait for its types."""

    @abstractmethod
    def apply(self, function: Value, args: list[Value], keywords: dict[str, Value]) -> Value: ...

    @contextmanager
    def inside(self, frame: Frame) -> Iterator[None]:
        outer = self.frame, self.testing, self.eagerly, self.build.span, self.build.target
        self.frame, self.testing = frame, False
        frame.target = self.build.target
        try:
            yield
        finally:
            self.frame, self.testing, self.eagerly, self.build.span, self.build.target = outer

    def evaluate(self, node: ast.expr) -> Value:
        frame = self.frame
        mark = len(frame.done)
        value = frame.given[node] if node in frame.given else self._evaluate(node)
        if isinstance(value, Scalar) and self.eagerly and loads(value.expr):
            value = self.build.settle(value)
        del frame.done[mark:]
        if not isinstance(node, ast.Name | ast.Constant | ast.Lambda) and not isinstance(value, Static):
            frame.done.append((node, value))
        return boxing.current(self.build, value)

    def site(self, node: Hashable) -> Hashable:
        return (self.frame.caller, node)

    def _evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant():
                return lift(node.value)
            case ast.Name():
                return self.lookup(node.id)
            case ast.Tuple():
                return pack(*self.elements(node.elts))
            case ast.List():
                items = tuple(map(self.build.settle, self.elements(node.elts)))
                return boxing.container(self.build, list, items, (), self.site(node))
            case ast.Dict():
                return self._dict(node)
            case ast.Slice():
                return Items(
                    slice, tuple(self.evaluate(p) if p else NONE for p in (node.lower, node.upper, node.step))
                )
            case ast.BinOp():
                return self.operate(type(node.op), self.evaluate(node.left), self.evaluate(node.right))
            case ast.UnaryOp(op=ast.Not()):
                return Scalar(algebra.negate(self.test(node.operand)))
            case ast.UnaryOp():
                return self.operate(type(node.op), self.evaluate(node.operand))
            case ast.Compare():
                return self._compare(self.evaluate(node.left), node.ops, node.comparators)
            case ast.BoolOp():
                return self._connect(isinstance(node.op, ast.And), node.values)
            case ast.IfExp():
                return self.choose(
                    self.test(node.test), lambda: self.deferred(node.body), lambda: self.deferred(node.orelse)
                )
            case ast.Subscript(value=ast.Attribute(attr="flat")):
                return self.library(
                    "copied", self.subscript(self.evaluate(node.value), self.evaluate(node.slice))
                )
            case ast.Subscript():
                return self.subscript(self.evaluate(node.value), self.evaluate(node.slice))
            case ast.Attribute():
                return self.attribute(self.evaluate(node.value), node.attr, node)
            case ast.Call():
                return self.call(node)
            case ast.Lambda():
                return self.closure(node)
            case ast.NamedExpr():
                control.bind(self.build, self.frame, node.target.id, self.evaluate(node.value))
                return self.build.settle(self.frame.env[node.target.id])
            case ast.ListComp() | ast.GeneratorExp() | ast.DictComp():
                return self.comprehension(node)
            case ast.JoinedStr():
                return self._format(node)
        return self.interpret_expression(node, f"`{type(node).__name__}` expressions are not compiled")

    def elements(self, nodes: list[ast.expr]) -> list[Value]:
        values: list[Value] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                values += sequences.unrolled(self.build, self.evaluate(node.value))
            else:
                values.append(self.evaluate(node))
        return values

    def closure(self, node: ast.Lambda | ast.FunctionDef) -> Closure:
        args = node.args
        named = [*zip(reversed(args.posonlyargs + args.args), reversed(args.defaults), strict=False)]
        named += [(a, d) for a, d in zip(args.kwonlyargs, args.kw_defaults, strict=True) if d]
        return Closure(
            node, self.frame, tuple((a.arg, self.build.settle(self.evaluate(d))) for a, d in named)
        )

    def lookup(self, name: str) -> Value:
        frame: Frame | None = self.frame
        while frame:
            value = frame.env.get(name) or frame.extents.get(name)
            unbound = f"cannot access local variable {name!r} where it is not associated with a value"
            if isinstance(value, Unsure):
                self.build.require(value.defined, "UnboundLocalError", unbound)
                return value.value
            if value:
                return value
            if name in frame.definition.locals and not (
                frame.parent and frame.parent.definition is frame.definition
            ):
                raise self.build.fail("UnboundLocalError", unbound)
            frame = frame.parent
        function = self.frame.function
        if function is None:
            return Static(definition) if (definition := prelude(name)) else PRELUDE_NAMES[name]
        if name in self.frame.definition.unit.rebound:
            return self.python.late_global(function, name)
        try:
            return self.scope.member(function, name)
        except NameError as error:
            raise self.build.fail("NameError", str(error)) from None

    def _dict(self, node: ast.Dict) -> Value:
        if None in node.keys:
            return self.interpret_expression(node, "`**` in a dict is not compiled")
        pairs = [
            (self.evaluate(k), self.evaluate(v)) for k, v in zip(node.keys, node.values, strict=True) if k
        ]
        return self.mapping(pairs, node)

    def mapping(self, pairs: list[tuple[Value, Value]], node: ast.AST) -> Value:
        if all(is_static(key) and isinstance(static(key), str | int) for key, _ in pairs):
            entries = {static(key): self.build.settle(value) for key, value in pairs}
            return boxing.container(
                self.build, dict, tuple(entries.values()), tuple(entries), self.site(node)
            )
        boxed = boxing.box(self.build, pack(*(pack(*pair) for pair in pairs)))
        return Object(self.build.host(Python("{key: value for key, value in __0}", (boxed,))), True, True)

    def _format(self, node: ast.JoinedStr) -> Value:
        parts: list[Value] = []
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                value, spec = self.evaluate(part.value), self.evaluate(part.format_spec or ast.Constant(""))
                parts.append(pack(value, lift(part.conversion), spec))
            else:
                parts.append(self.evaluate(part))
        return Object(self.python.helper("format", *parts), known=True)

    def fold(self, function: Callable[..., Any], *operands: Value) -> Value:
        """Apply a pure function now."""
        try:
            with np.errstate(all="ignore"):
                result = function(*map(static, operands))
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise self.build.fail(_builtin_name(error), str(error)) from None
        if isinstance(result, list):
            return boxing.container(
                self.build, list, tuple(map(lift, result)), (), (self.build.span, "folded")
            )
        return lift(result)

    def operate(self, op: type, *operands: Value) -> Value:
        name, python = OPERATORS[op]
        nests = any(
            isinstance(o, Items) and Items in map(type, o.items) for o in operands
        )  # Lists keep their identity.
        foldable = all(map(is_static, operands)) and not (nests and op in (ast.Add, ast.Mult))
        if foldable and not (op in (ast.Pow, ast.LShift, ast.Mult) and _explodes(op, operands)):
            return self.fold(getattr(operator, python), *operands)
        if any(
            isinstance(o, Object) for o in leaves(*operands) if op in (ast.Eq, ast.NotEq) or o in operands
        ):
            if not (self.testing and not has_arrays(*operands)) and not any(map(_is_text, operands)):
                demand_types(*operands)
            return self.python.operator(python, *operands)
        if any(isinstance(o, Array | Selection) for o in operands) or all(map(_is_numeric, operands)):
            if op is ast.MatMult:
                return self.library("np_matmul", *operands)
            return arrays.ufunc(self.build, name, operands, operator=True)
        if (joined := sequences.operate(self.build, op, operands)) is not None:
            return joined
        if op in (ast.Eq, ast.NotEq):
            same = self._equal(*operands)
            return Scalar(same if op is ast.Eq else algebra.negate(same))
        if op is ast.Mod and _is_text(operands[0]):
            return Object(self.python.helper("interpolate", *operands), known=True)
        return self.python.operator(python, *operands)

    def _equal(self, a: Value, b: Value) -> Expr:
        if (
            isinstance(a, Items)
            and isinstance(b, Items)
            and a.kind is b.kind
            and len(a.items) == len(b.items)
        ):
            if a.keys != b.keys:
                raise Unsupported("dicts are compared")
            return algebra.both(
                *(self.truth(self.operate(ast.Eq, x, y)) for x, y in zip(a.items, b.items, strict=True))
            )
        if any(isinstance(value, Scalar) and not value.expr.type.weak for value in (a, b)) and Items in (
            type(a),
            type(b),
        ):
            raise Unsupported("a NumPy scalar is compared with a list")
        return algebra.FALSE

    def _compare(self, left: Value, ops: list[ast.cmpop], rest: list[ast.expr]) -> Value:
        right = self.evaluate(rest[0])
        match ops[0]:
            case ast.Is() | ast.IsNot() | ast.In() | ast.NotIn():
                found = (
                    self._identical(left, right)
                    if isinstance(ops[0], ast.Is | ast.IsNot)
                    else self._within(left, right)
                )
                value: Value = Scalar(found if isinstance(ops[0], ast.Is | ast.In) else algebra.negate(found))
            case _:
                value = self.operate(type(ops[0]), left, right)
        if len(ops) == 1:
            return value
        return self._short_circuit(True, value, lambda: self._compare(right, ops[1:], rest[1:]))

    def _identical(self, a: Value, b: Value) -> Expr:
        if isinstance(a, Object) or isinstance(b, Object) or type(a) is type(b) is Array:
            return self.build.host(
                boxing.invoke("rt.is_same", *(boxing.box(self.build, v, True) for v in (a, b))), of=BOOL
            )
        if is_static(a) and is_static(b):
            return Const(a == b, BOOL)
        if type(a) is type(b) is Scalar and all(isinstance(v, Scalar) and v.types == (BOOL,) for v in (a, b)):
            return self.truth(self.operate(ast.Eq, a, b))
        return Const(a is b, BOOL)

    def _within(self, item: Value, group: Value) -> Expr:
        if is_static(item) and is_static(group):
            return self.truth(self.fold(operator.contains, group, item))
        if isinstance(group, Items) and not has_arrays(item, group):
            members = map(lift, group.keys) if group.kind is dict else group.items
            return algebra.either(*(self.truth(self.operate(ast.Eq, item, member)) for member in members))
        if isinstance(group, Array):
            return self.truth(self.library("np_any", self.operate(ast.Eq, group, item)))
        return self.truth(self.python.operator("contains", group, item))

    def _connect(self, conjunction: bool, nodes: list[ast.expr]) -> Value:
        first = self.deferred(nodes[0])
        if len(nodes) == 1:
            return first
        return self._short_circuit(conjunction, first, lambda: self._connect(conjunction, nodes[1:]))

    def _short_circuit(self, conjunction: bool, first: Value, rest: Callable[[], Value]) -> Value:
        condition = self.truth(first)
        if not conjunction:
            return self.choose(condition, lambda: first, rest)
        return self.choose(condition, rest, lambda: first)

    def test(self, node: ast.expr) -> Expr:
        """The truth of an expression."""
        outer, self.testing = self.testing, True
        try:
            if not isinstance(node, ast.BoolOp):
                return self.truth(self.deferred(node) if outer else self.evaluate(node))
            conjunction = isinstance(node.op, ast.And)
            condition = self.test(node.values[0])
            for operand in node.values[1:]:
                arms = (lambda operand=operand: Scalar(self.test(operand)), lambda: lift(not conjunction))
                condition = self.truth(self.choose(condition, *(arms if conjunction else arms[::-1])))
            return condition
        finally:
            self.testing = outer

    def truth(self, value: Value) -> Expr:
        match value:
            case Scalar():
                return scalars.truth(value.expr)
            case Array() | Selection():
                array = arrays.as_array(self.build, value)
                single = algebra.both(*(algebra.eq(extent, 1) for extent in array.shape))
                self.build.require(
                    single, "ValueError", "the truth value of an array is ambiguous: use any() or all()"
                )
                return scalars.truth(array.at((algebra.ZERO,) * array.ndim))
            case Object():
                return self.python.helper("truth", value, of=BOOL)
            case Items():
                return Const(bool(value.items), BOOL)
            case Sequence():
                return algebra.lt(0, value.length)
        return Const(bool(value.value) if isinstance(value, Static) else True, BOOL)

    def choose(self, condition: Expr, a: Callable[[], Value], b: Callable[[], Value]) -> Value:
        """`a() if condition else b()`: one expression if both are plain numbers, otherwise a branch."""
        if isinstance(condition, Const):
            return a() if condition.value else b()
        build, frame = self.build, self.frame
        env, done = dict(frame.env), len(frame.done)
        try:
            values = []
            for fact, arm in ((condition, a), (algebra.negate(condition), b)):
                with build.nested(fact) as statements:
                    values.append(arm())
                if statements or not isinstance(values[-1], Scalar):
                    break
            else:
                assert isinstance(values[0], Scalar) and isinstance(values[1], Scalar)
                return _logical(scalars.choose(condition, values[0], values[1]))
        except Unreachable:
            pass
        except Suspend:  # Nothing of an arm is kept: it runs, or not, after the suspension.
            frame.env = env
            del frame.done[done:]
            raise
        frame.env = env
        try:
            return control.branch(build, frame, condition, (a, b))
        finally:
            del frame.done[done:]

    def subscript(self, base: Value, key: Value) -> Value:
        if isinstance(base, Array | Selection):
            return indexing.get(self.build, base, key)
        if isinstance(base, Object):
            if not (self.testing and not has_arrays(key)):
                demand_types(base)
            return self.python.operator("getitem", base, key)
        for name in ("mgrid", "ogrid", "r_", "c_"):
            if isinstance(base, Static) and base.value is getattr(np, name):
                return self.library(f"subscript_{name}", key)
        if isinstance(base, Static) and (
            base.value is np.s_ or (isinstance(base.value, str) and is_static(key))
        ):
            return key if base.value is np.s_ else self.fold(operator.getitem, base, key)
        if isinstance(base, Items | Sequence):
            demand_types(key)
            if (item := sequences.subscript(self.build, self.frame, base, key)) is not None:
                return item
        return self.python.operator("getitem", base, key)

    def attribute(self, base: Value, name: str, node: Hashable) -> Value:
        match base:
            case Array() | Selection() | Scalar():
                if (value := self._numeric_attribute(base, name, node)) is not None:
                    return value
            case Static(ModuleType()) if base.path is not None:
                try:
                    return self.scope.member(base, name)
                except AttributeError as error:
                    raise self.build.fail("AttributeError", str(error)) from None
            case Static(np.dtype() | np.finfo() | np.iinfo() | np.ufunc()) if hasattr(base.value, name):
                value = lift(getattr(base.value, name))
                return (
                    replace(value, path=base.path and (*base.path, name))
                    if isinstance(value, Static)
                    else value
                )
            case Items() if base.kind is slice and name in ("start", "stop", "step"):
                return base.items[("start", "stop", "step").index(name)]
            case Object(record=Static() as record) if self.is_steady(record, name):
                found = inspect.getattr_static(record.value, name)
                if isinstance(found, property):
                    return self.apply(self.scope.of_class(record, name, "fget"), [base], {})
                if not hasattr(found, "__get__") or inspect.isdatadescriptor(found):
                    return self.scope.member(record, name)
            case Object(known=False) if not self.testing:
                raise Suspend
        return self.python.attribute(base, name)

    def is_steady(self, record: Static, name: str) -> bool:
        """Whether the attribute exists, and neither this code nor the record's class assigns it."""
        own = (member for kind in type(record.value).__mro__ for member in vars(kind).values())
        users = {definition.unit for definition in (*self.inlining, self.frame.definition)}
        with suppress(Unsupported):
            users |= {
                definition_of(member).unit
                for member in own
                if scopes.is_users(member) and scopes.digest(member)
            }
            exists = inspect.getattr_static(record.value, name, None) is not None
            return exists and not any(name in unit.assigned_attributes for unit in users)
        return False

    def _numeric_attribute(self, base: Array | Selection | Scalar, name: str, node: Hashable) -> Value | None:
        types = arrays.types_of(base)
        if len({t.name for t in types}) > 1:
            raise Suspend
        element = types[0]
        if name in ("real", "imag"):
            if element.kind != "c":
                return base if name == "real" else self.library("zero_like", base)
            if isinstance(base, Scalar):
                return Scalar(Op(name, (base.expr,), Type(np.finfo(element.dtype).dtype.name, element.weak)))
            if self.site(node) in self.build.hosted:
                return None
            array = base.array if isinstance(base, Selection) else base
            half = replace(array, part=name, site=self.site(node), reshaped=None)
            return replace(base, array=half) if isinstance(base, Selection) else half
        if element.weak or element == OBJECT:
            return None
        shape = (
            ()
            if isinstance(base, Scalar) or name not in ("shape", "size", "nbytes")
            else arrays.shape_of(self.build, base)
        )
        match name:
            case "shape":
                return pack(*map(number, shape))
            case "size" | "nbytes":
                return number(algebra.product((*shape, 1 if name == "size" else element.dtype.itemsize)))
            case "ndim":
                return number(0 if isinstance(base, Scalar) else base.ndim)
            case "dtype":
                return Static(element.dtype)
            case "itemsize":
                return number(element.dtype.itemsize)
            case "T":
                return base if isinstance(base, Scalar) else self.library("np_transpose", base)
            case "mT" | "flat":
                return self.library(f"attribute_{name}", base)
        return None


def _is_text(value: Value) -> bool:
    return isinstance(value, Static) and isinstance(value.value, str)


def _explodes(op: type, operands: tuple[Value, ...]) -> bool:
    """Whether folding might build a huge number or sequence."""
    values = [static(operand) for operand in operands]
    if op is ast.Mult:
        large = any(isinstance(value, int) and value > sequences.MAX_UNROLL for value in values)
        return large and any(isinstance(value, list | tuple | str) for value in values)
    if not all(type(value) is int for value in values):
        return False
    return bool(values[1] * (values[0].bit_length() if op is ast.Pow else 1) > _MAX_FOLDED_BITS)


def _builtin_name(error: Exception) -> str:
    return next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")


def _logical(value: Scalar) -> Scalar:
    """Spell a selection between truth values with `and` and `or`, which the analyses understand."""
    match value.expr:
        case Op("select", (condition, a, b)) if value.types == (BOOL,):
            if b in (algebra.FALSE, condition):
                return Scalar(algebra.both(condition, a))
            if a in (algebra.TRUE, condition):
                return Scalar(algebra.either(condition, b))
    return value
