"""Lowering statements. One that cannot be compiled, or not yet, is handed to the runtime."""

import ast

import numpy as np

from hpfpy.frontend.annotations import declared
from hpfpy.frontend.directives.nodes import Serial
from hpfpy.frontend.lowering import boxing, containers, control, sequences
from hpfpy.frontend.lowering.comprehensions import Comprehensions
from hpfpy.frontend.lowering.definitions import Frame
from hpfpy.frontend.lowering.expressions import OPERATORS
from hpfpy.frontend.lowering.handoffs import BREAK, CONTINUE
from hpfpy.frontend.lowering.liveness import assigned
from hpfpy.frontend.lowering.mappings import Mappings
from hpfpy.frontend.lowering.normalize import RESULT, own_nodes
from hpfpy.frontend.numpy import arrays, indexing
from hpfpy.frontend.symbolic.values import (
    Array,
    Items,
    Object,
    Scalar,
    Selection,
    Static,
    Suspend,
    Unreachable,
    Unsupported,
    Value,
    demand_types,
    leaves,
    number,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Host, Python, While


def _may_store(statement: ast.stmt) -> bool:
    """Whether an element that the statement reads might change before its value is used."""
    headers = [getattr(statement, f) for f in ("test", "iter") if hasattr(statement, f)] or [statement]
    calls = (ast.unparse(n.func) for n in own_nodes(*headers) if isinstance(n, ast.Call))
    harmless = ("min", "max", "abs", "int", "float", "len", "range", "round")
    return any(not name.startswith(("math.", "np.")) and name not in harmless for name in calls)


class Statements(Comprehensions):
    """With a `refusal`, nothing is compiled: each statement is interpreted for that reason."""

    refusal: str | None = None

    def run(self, frame: Frame) -> Value:
        node = frame.definition.node
        if isinstance(node, ast.Lambda):
            return self.deferred(node.body, own_scope=True)
        self.open(frame, before=0)
        self.suite(node.body[:-1])
        return boxing.current(self.build, self.lookup(RESULT))

    def evaluate_or_interpret(self, node: ast.expr) -> Value:
        """The value of an expression that is resumed on its own."""
        try:
            with self.build.attempt(Suspend):
                if self.refusal:
                    raise Unsupported(self.refusal)
                return self.deferred(node, own_scope=True)
        except (Unsupported, Suspend) as problem:
            return self.interpret_expression(node, str(problem) or "a type depends on the run")

    def open(self, frame: Frame, before: int) -> None:
        """Bind the extent names of annotations, and note the directives above line `before`."""
        definition = frame.definition
        assert isinstance(definition.node, ast.FunctionDef)
        if definition.directives:
            for name, declaration in declared(definition.unit.source, definition.node).items():
                if isinstance(array := frame.env.get(name), Array):
                    sizes = zip(declaration.extents or (), array.shape, strict=False)
                    frame.extents |= {
                        e: number(algebra.size(size)) for e, size in sizes if isinstance(e, str)
                    }
            earlier = [d for d in definition.directives if d.span.line < before]
            self._mappings().declare(definition.unit.shared + earlier)

    def _mappings(self) -> Mappings:
        return Mappings(self.build, self.frame, self.evaluate)

    def suite(self, statements: list[ast.stmt]) -> None:
        frame, build = self.frame, self.build
        for k, statement in enumerate(statements):
            build.span, frame.done, self.eagerly = frame.span(statement), [], _may_store(statement)
            directives, intended = self._directives(statement), self.python.intended
            self.python.intended |= any(isinstance(d, Serial) for d in directives)
            env, done = dict(frame.env), frame.done
            build.count_statement()
            try:
                with build.attempt():
                    try:
                        if self.refusal:
                            raise Unsupported(self.refusal)
                        if directives:
                            self._mappings().place(self._mappings().declare(directives))
                        self.statement(statement)
                    except Suspend:
                        if frame.function is None:
                            raise
                        frame.env, build.span = env, frame.span(statement)
                        self._suspend(statements[k:], done)
                        return
            except Unsupported as problem:
                if frame.function is None:
                    raise
                frame.env, build.span = env, frame.span(statement)
                self._interpret(statement, str(problem))
            finally:
                self.python.intended = intended

    def statement(self, node: ast.stmt) -> None:
        build, frame = self.build, self.frame
        if frame.function is not None:
            stored = getattr(node, "targets", [getattr(node, "target", None)])[0]
            name = stored.id if isinstance(stored, ast.Name) else "tmp"
            build.target = frame.target if name == RESULT else name
        match node:
            case ast.Assign():
                value = self.evaluate(node.value)
                for target in node.targets:
                    self.store(target, build.settle(value) if len(node.targets) > 1 else value)
            case ast.AnnAssign():
                if node.value:
                    self.store(node.target, self.evaluate(node.value))
            case ast.AugAssign():
                self._update(node)
            case ast.Expr():
                self.evaluate(node.value)
            case ast.If():
                arms = (lambda: self.suite(node.body), lambda: self.suite(node.orelse))
                control.branch(
                    build, frame, self.test(node.test), arms, frame.definition.liveness.after[node]
                )
            case ast.For():
                self._for(node)
            case ast.While():
                span = build.span
                body, ends = control.loop(
                    build,
                    frame,
                    assigned(node),
                    self._live(node),
                    (),
                    lambda: self.suite(node.body),
                    endless=True,
                )
                build.emit(While(body, span))
                if not ends:
                    raise Unreachable
            case ast.Break() | ast.Continue():
                raise self._jump(BREAK if isinstance(node, ast.Break) else CONTINUE)
            case ast.Raise(exc=ast.expr() as error, cause=None):
                raise self._raise(error)
            case ast.FunctionDef(decorator_list=[]):
                frame.env[node.name] = self.closure(node)
            case ast.Import() | ast.ImportFrom(level=0):
                self._import(node)
            case ast.Delete() if all(isinstance(target, ast.Name) for target in node.targets):
                for name in assigned(node):
                    self.lookup(name)
                    del frame.env[name]
            case ast.Pass():
                pass
            case _:
                raise Unsupported(
                    f"`{ast.unparse(node).split(maxsplit=1)[0].rstrip(':')}` statements are not compiled"
                )

    def _import(self, node: ast.Import | ast.ImportFrom) -> None:
        try:
            for alias in node.names:
                if isinstance(node, ast.ImportFrom):
                    value = self.scope.member(self.scope.imported(node.module or ""), alias.name)
                else:
                    value = self.scope.imported(alias.name)
                    value = value if alias.asname else self.scope.imported(alias.name.partition(".")[0])
                self.frame.env[alias.asname or alias.name.partition(".")[0]] = value
        except (ImportError, AttributeError) as error:
            raise Unsupported("the import fails") from error

    def _raise(self, error: ast.expr) -> Unreachable:
        kind = self.evaluate(error.func if isinstance(error, ast.Call) else error)
        args = error.args if isinstance(error, ast.Call) else []
        if (
            isinstance(kind, Static)
            and getattr(kind.value, "__module__", "") == "builtins"
            and len(args) <= 1
        ):
            text = args[0].value if args and isinstance(args[0], ast.Constant) else None if args else ""
            if isinstance(text, str):
                return self.build.fail(kind.value.__name__, text)
        self.build.emit(
            Host((), Python("raise __0", (boxing.box(self.build, self.evaluate(error)),)), self.build.span)
        )
        return Unreachable()

    def store(self, target: ast.expr, value: Value) -> None:
        build = self.build
        match target:
            case ast.Name():
                new = isinstance(value, Array) and value.buffer != getattr(
                    self.frame.env.get(target.id), "buffer", None
                )
                control.bind(build, self.frame, target.id, value)
                if new and target.id in self.frame.mappings:
                    self._mappings().place({target.id})
            case ast.Tuple() | ast.List():
                for part, item in zip(target.elts, self._parts(target.elts, value), strict=True):
                    self.store(part.value if isinstance(part, ast.Starred) else part, item)
            case ast.Subscript():
                self._store_item(self.evaluate(target.value), self.evaluate(target.slice), value)
            case ast.Attribute():
                base = self.evaluate(target.value)
                if isinstance(base, Array) and target.attr in ("real", "imag"):
                    self._store_item(self.attribute(base, target.attr, target), Static(...), value)
                elif isinstance(base, Array) and target.attr == "shape":
                    self._reshape_in_place(target.value, base, value)
                elif isinstance(base, Object):
                    self.python.call(
                        Static(setattr),
                        [base, Static(target.attr), value],
                        {},
                        "an array is stored in an object",
                    )
                else:
                    raise Unsupported("an attribute is assigned")

    def _reshape_in_place(self, name: ast.expr, array: Array, shape: Value) -> None:
        """`x.shape = ...` rebinds `x`, provided that nothing else can see the array."""
        build, frame = self.build, self.frame
        holders = [v for v in leaves(*frame.env.values()) if isinstance(v, Array) and v.may_overlap(array)]
        given = array.buffer in build.assumptions.contiguous or len(self.inlining) > 1
        if not isinstance(name, ast.Name) or given or len(holders) > 1 or build.block is not build.top:
            raise Unsupported("the shape of a shared array is assigned")
        frame.env[name.id] = build.settle(self.library("reshaped_copy", array, shape))

    def _parts(self, targets: list[ast.expr], value: Value) -> list[Value]:
        stars = [k for k, target in enumerate(targets) if isinstance(target, ast.Starred)]
        if not stars:
            return [self.build.settle(item) for item in self.unpack(value, len(targets))]
        items = [self.build.settle(item) for item in sequences.unrolled(self.build, value)]
        end = len(items) - (len(targets) - stars[0] - 1)
        if end < stars[0]:
            raise self.build.fail("ValueError", "not enough values to unpack")
        rest = boxing.container(
            self.build, list, tuple(items[stars[0] : end]), (), self.site(targets[stars[0]])
        )
        return [*items[: stars[0]], rest, *items[end:]]

    def _store_item(self, base: Value, key: Value, value: Value) -> None:
        if isinstance(base, Array | Selection):
            indexing.put(self.build, base, key, arrays.as_operand(self.build, value))
        elif containers.change(self.build, base, "__setitem__", key, value) is None:
            demand_types(*[base] * isinstance(base, Object))
            self.python.operator("setitem", base, key, value)

    def _update(self, node: ast.AugAssign) -> None:
        target = node.target
        if isinstance(target, ast.Name):
            self.store(
                target, self._updated(type(node.op), self.lookup(target.id), self.evaluate(node.value))
            )
        elif isinstance(target, ast.Subscript):
            base, key = self.evaluate(target.value), self.evaluate(target.slice)
            old = self.frame.given.get(target) or self.subscript(base, key)
            if not isinstance(base, Array) or self.eagerly:
                old = self.build.settle(old) if isinstance(old, Scalar) else old
                self.frame.done += [(target, old)] * isinstance(old, Object)
            new = self._updated(type(node.op), old, self.evaluate(node.value))
            if not isinstance(old, Array) or (isinstance(base, Array) and old.buffer != base.buffer):
                self._store_item(base, key, new)
            elif isinstance(base, Items) and base.kind is tuple:
                raise self.build.fail("TypeError", "'tuple' object does not support item assignment")
        else:
            old = self.evaluate(target)
            new = self._updated(type(node.op), old, self.evaluate(node.value))
            if not isinstance(old, Array):
                self.store(target, new)

    def _updated(self, op: type, old: Value, operand: Value) -> Value:
        """What an augmented assignment stores: for an array, the array itself, updated in place."""
        old = boxing.current(self.build, old)
        if op is ast.Add and containers.change(self.build, old, "extend", operand):
            return old
        if isinstance(old, Object) or (isinstance(old, Items) and old.kind is not tuple):
            demand_types(*[old] * isinstance(old, Object))
            return self.python.operator(f"i{OPERATORS[op][1].rstrip('_')}", old, operand)
        new = self.operate(op, old, operand)
        if not isinstance(old, Array | Selection):
            return new
        demand_types(new)
        result = arrays.as_operand(self.build, new)
        if not np.can_cast(arrays.types_of(result)[0].dtype, old.element.dtype, "same_kind"):
            raise Unsupported(f"the result cannot be cast to {old.element.name}")
        if not isinstance(result, Scalar) and result.ndim > old.ndim:
            raise Unsupported("the result has more axes than its target")
        arrays.assign(self.build, old, result)
        return old
