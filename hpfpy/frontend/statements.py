"""Lowering statements, and handing those that cannot be compiled, or not yet, to the runtime."""

import ast
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from hpfpy.frontend import arrays, boxing, control, indexing, sequences
from hpfpy.frontend.annotations import declared
from hpfpy.frontend.calls import Calls
from hpfpy.frontend.definitions import Definition, Frame
from hpfpy.frontend.directives import Directive, Independent, OnHome, Serial
from hpfpy.frontend.expressions import OPERATORS
from hpfpy.frontend.liveness import Names, assigned, used
from hpfpy.frontend.mappings import Mappings
from hpfpy.frontend.normalize import RESULT, own_nodes
from hpfpy.frontend.values import (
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
    leaves,
    number,
    pack,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Const, For, Host, Load, Python, Var, While
from hpfpy.ir.types import BOOL, INT, OBJECT

# A constant range is unrolled if it is this short, and its body times its length has this many syntax nodes.
MAX_UNROLLED_RANGE, MAX_UNROLLED_NODES = 16, 2500
# Past this many IR variables in one function, nothing more is unrolled.
MAX_VARIABLES = 20_000
NEXT, BREAK, CONTINUE = range(3)
_NOTHING: Names = frozenset()


def _has_jumps(suite: Iterable[ast.AST]) -> bool:
    return any(
        isinstance(node, ast.Break | ast.Continue)
        or (
            not isinstance(node, ast.For | ast.While | ast.FunctionDef)
            and _has_jumps(ast.iter_child_nodes(node))
        )
        for node in suite
    )


def _may_store(statement: ast.stmt) -> bool:
    """Whether an element that the statement reads might change before its value is used."""
    headers = [getattr(statement, f) for f in ("test", "iter") if hasattr(statement, f)] or [statement]
    calls = (ast.unparse(n.func) for n in own_nodes(*headers) if isinstance(n, ast.Call))
    harmless = ("min", "max", "abs", "int", "float", "len", "range", "round")
    return any(not name.startswith(("math.", "np.")) and name not in harmless for name in calls)


class Statements(Calls):
    """`leave` ends a resumed block at a `break` or `continue` whose loop is in the caller."""

    leave: Callable[[int], Unreachable] | None = None

    def run(self, frame: Frame) -> Value:
        node = frame.definition.node
        if isinstance(node, ast.Lambda):
            return self.evaluate(node.body)
        self.open(frame, before=0)
        self.suite(node.body[:-1])
        return self.lookup(RESULT)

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

    def _directives(self, node: ast.stmt) -> tuple[Directive, ...]:
        return self.frame.definition.unit.directives.get(node, ())

    def suite(self, statements: list[ast.stmt]) -> None:
        frame, build = self.frame, self.build
        for k, statement in enumerate(statements):
            build.span, frame.done, self.eagerly = frame.span(statement), [], _may_store(statement)
            directives, intended = self._directives(statement), self.python.intended
            self.python.intended |= any(isinstance(d, Serial) for d in directives)
            env = dict(frame.env)
            try:
                with build.attempt():
                    try:
                        if directives:
                            self._mappings().place(self._mappings().declare(directives))
                        self.statement(statement)
                    except Suspend:
                        if frame.function is None or frame.parent:
                            raise
                        frame.env, build.span = env, frame.span(statement)
                        self._suspend(statements[k:])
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
            build.target = stored.id if isinstance(stored, ast.Name) else "tmp"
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
                    build, frame, assigned(node), self._live(node), (), lambda: self.suite(node.body), True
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

    def _jump(self, how: int) -> Unreachable:
        if not self.frame.loops:
            assert self.leave is not None
            return self.leave(how)
        return control.jump(self.build, self.frame, how == BREAK)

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
                else:
                    raise Unsupported("an attribute is assigned")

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
        if isinstance(base, Array):
            indexing.put(self.build, base, key, arrays.as_operand(self.build, value))
        elif isinstance(base, Selection):
            raise Unsupported("a selection is stored into")
        else:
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
            if not (isinstance(base, Array) and isinstance(old, Array) and old.buffer == base.buffer):
                self._store_item(base, key, new)
        else:
            raise Unsupported("an attribute is assigned")

    def _updated(self, op: type, old: Value, operand: Value) -> Value:
        """What an augmented assignment stores: for an array, the array itself, updated in place."""
        old = boxing.current(self.build, old)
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

    def _live(self, node: ast.stmt) -> tuple[Names, Names]:
        liveness = self.frame.definition.liveness
        return liveness.head[node], liveness.after[node]

    def _for(self, node: ast.For) -> None:
        iterable = self.evaluate(node.iter)
        directives = self._directives(node)
        independent = next((d for d in directives if isinstance(d, Independent)), None)
        home = next((d.reference for d in directives if isinstance(d, OnHome)), None)
        homes: list[Load] = []

        def body(item: Value) -> None:
            self.store(node.target, item)
            if independent:
                self._privatize(independent)
            if isinstance(home, ast.Subscript):
                homes[:] = self._home(home)
            self.suite(node.body)

        size = sum(1 for _ in ast.walk(node))
        indexed = (
            not isinstance(iterable, Sequence)
            or iterable.spelled[0] != "range"
            or assigned(node.target) & used(*node.body)
        )
        listed = self.frame.function is None or not _counts(iterable)
        limit = (
            sequences.MAX_UNROLL
            if listed
            else min(MAX_UNROLLED_RANGE, MAX_UNROLLED_NODES // size) * bool(indexed)
        )
        unroll = 0 if independent or _has_jumps(node.body) else limit
        if self.iterate(iterable, body, assigned(node), self._live(node), unroll):
            loop = self.build.block[-1]
            assert isinstance(loop, For)
            self.build.block[-1] = replace(loop, asserted=bool(independent), home=next(iter(homes), None))

    def _home(self, reference: ast.Subscript) -> list[Load]:
        try:
            with self.build.nested():
                self.eagerly = False
                value = self.evaluate(reference)
        except (Unsupported, Suspend, Unreachable):
            return []  # It is only advice.
        element = (
            value.at((algebra.ZERO,) * value.ndim)
            if isinstance(value, Array)
            else getattr(value, "expr", None)
        )
        return [element] if isinstance(element, Load) else []

    def _privatize(self, directive: Independent) -> None:
        for name in directive.new:
            if isinstance(array := self.frame.env.get(name), Array):
                self.build.target = name
                self.frame.env[name] = replace(self.build.allocate(array.shape, array.element), fresh=False)
        cells = (self.frame.cells[name].expr for name in directive.reductions if name in self.frame.cells)
        self.build.reducible |= {cell for cell in cells if isinstance(cell, Var)}

    def iterate(
        self,
        iterable: Value,
        body: Callable[[Value], None],
        written: Names,
        live: tuple[Names, Names],
        unroll: int,
    ) -> bool:
        """Lower a loop, unrolled if it has at most `unroll` iterations. Return whether it became a `For`."""
        build, frame, span = self.build, self.frame, self.build.span
        demand_types(*[iterable] * isinstance(iterable, Object))
        sequence = sequences.as_sequence(build, iterable, frame)
        if sequence is None:
            iterator = Object(self.python.helper("iterate", iterable), known=True)

            def advance() -> None:
                item = self.python.helper("advance", iterator)
                exhausted = build.host(Python("__0 is rt.UNBOUND", (item,)), "exhausted", BOOL)
                control.branch(
                    build, frame, exhausted, (lambda: self._throw(self._jump(BREAK)), lambda: None)
                )
                body(Object(item))

            build.emit(While(control.loop(build, frame, written, live, (), advance)[0], span))
            return False
        length = algebra.constant(build.assumptions.canonical(sequence.length))
        if length is not None and length <= unroll and len(build.born) < MAX_VARIABLES:
            for k in range(length):
                build.span = span
                body(sequence.item(algebra.integer(k)))
            return False
        counts = sequence.spelled[0] == "range" and sequence.spelled[1][2] == number(1)
        start = sequences.first_of(sequence) if counts else algebra.ZERO
        index = build.counter(min(written - live[0], default="k", key=len), algebra.is_nonnegative(start))
        stop = algebra.add(start, sequence.length)
        facts = (algebra.le(start, index), algebra.lt(index, stop))
        block, _ = control.loop(
            build, frame, written, live, facts, lambda: body(sequence.item(algebra.sub(index, start)))
        )
        build.emit(For(index, start, stop, block, span))
        return True

    @staticmethod
    def _throw(signal: Exception) -> None:
        raise signal

    def comprehension(self, node: ast.ListComp | ast.GeneratorExp | ast.DictComp) -> Value:
        outer = self.frame
        try:
            with self.build.attempt(Suspend):
                return self._comprehend(node)
        except Unsupported as problem:
            if outer.function is None:
                raise
            return self.interpret_expression(node, str(problem))

    def _comprehend(self, node: ast.ListComp | ast.GeneratorExp | ast.DictComp) -> Value:
        """Unroll into a known container; failing that, loop and fill a Python one."""
        build, outer = self.build, self.frame
        items: list[Value] = []
        listed: Var | None = None

        def generate(clauses: list[ast.comprehension], tests: list[ast.expr]) -> None:
            if tests:
                condition = self.test(tests[0])
                if listed is None and not isinstance(condition, Const):
                    raise _NotStatic
                control.branch(
                    build, self.frame, condition, (lambda: generate(clauses, tests[1:]), lambda: None), ()
                )
            elif clauses:
                iterable, clause = self.evaluate(clauses[0].iter), clauses[0]

                def body(item: Value) -> None:
                    if listed is None and build.depth > depth:
                        raise _NotStatic
                    self.store(clause.target, item)
                    generate(clauses[1:], clause.ifs)

                self.iterate(
                    iterable, body, assigned(clause.target), (_NOTHING, _NOTHING), sequences.MAX_UNROLL
                )
            else:
                element = ast.Tuple([node.key, node.value]) if isinstance(node, ast.DictComp) else node.elt
                value = build.settle(self.evaluate(element))
                if listed is None:
                    items.append(value)
                else:
                    build.emit(
                        Host((), Python("__0.append(__1)", (listed, boxing.box(build, value))), build.span)
                    )

        depth = build.depth
        try:
            with (
                build.attempt(_NotStatic),
                self.inside(Frame(outer.definition, outer.function, {}, outer, outer.caller)),
            ):
                generate(node.generators, [])
        except _NotStatic:
            listed = build.host(Python("[]"), build.target)
            with self.inside(Frame(outer.definition, outer.function, {}, outer, outer.caller)):
                generate(node.generators, [])
            if isinstance(node, ast.DictComp):
                listed = build.host(Python("{key: value for key, value in __0}", (listed,)), build.target)
            return Object(listed, known=True, container=True)
        if isinstance(node, ast.DictComp):
            return self.mapping(
                [(pair.items[0], pair.items[1]) for pair in items if isinstance(pair, Items)], node
            )
        if isinstance(node, ast.GeneratorExp):
            return pack(*items)
        return boxing.container(build, list, tuple(items), (), self.site(node))

    def _visible(self, names: Iterable[str]) -> dict[str, Value]:
        found: dict[str, Value] = {}
        frame: Frame | None = self.frame
        while frame:
            found = {
                n: boxing.current(self.build, frame.env[n]) for n in sorted(names) if n in frame.env
            } | found
            frame = frame.parent
        return found

    def _execute(self, node: ast.AST, source: str, outputs: list[str], reason: str) -> list[Var]:
        """Have the runtime interpret `source` with the variables that `node` uses."""
        variables = self._visible(used(node) | set(outputs))
        while closures := {name: v for name, v in variables.items() if isinstance(v, Closure)}:
            for name, closure in closures.items():
                text = ast.unparse(closure.node)
                source = (
                    f"{name} = {text}\n{source}"
                    if isinstance(closure.node, ast.Lambda)
                    else f"{text}\n{source}"
                )
                del variables[name]
                variables |= {
                    n: v for n, v in self._visible(used(closure.node)).items() if not isinstance(v, Closure)
                }
        assert self.frame.function is not None
        boxed = {name: boxing.box(self.build, value) for name, value in variables.items()}
        code = boxing.invoke(
            "call.execute",
            self.python.site(reason, *variables.values()),
            boxing.box(self.build, self.frame.function),
            boxing.literal(source),
            boxing.spell(dict, tuple(boxed.values()), tuple(boxed)),
            boxing.literal(tuple(outputs)),
        )
        targets = [self.build.variable(name, INT if name == "__jump" else OBJECT) for name in outputs]
        self.build.emit(Host(tuple(targets), code, self.build.span))
        return targets

    def interpret_expression(self, node: ast.expr, reason: str) -> Value:
        if self.frame.function is None:
            raise Unsupported(reason)
        return Object(self._execute(node, f"__value = {ast.unparse(node)}", ["__value"], reason)[0])

    def _outputs(self, block: list[ast.stmt]) -> list[str]:
        """The variables that the block may bind, and that are read afterwards."""
        liveness, env = self.frame.definition.liveness, self.frame.env
        live = liveness.after[block[-1]].union(*(self.frame.loops[-1][1:] if self.frame.loops else ()))
        if not self.frame.loops and _has_jumps(block):
            live = self.frame.definition.locals
        updated = {n.target for n in own_nodes(*block) if isinstance(n, ast.AugAssign)}
        rebound = {
            n.id
            for n in own_nodes(*block)
            if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load) and n not in updated
        }
        named = {n.id for n in updated if isinstance(n, ast.Name)}
        in_place = {name for name in named - rebound if isinstance(env.get(name), Array)}
        return sorted(assigned(*block) & live - in_place)

    def _receive(
        self, block: list[ast.stmt], outputs: list[str], targets: list[Var], signal: Var | None
    ) -> None:
        build, frame = self.build, self.frame
        certain = set() if signal else assigned(*(s for s in block if isinstance(s, ast.Assign)))
        for name, target in zip(outputs, targets, strict=True):
            frame.env[name] = Object(target)
            if name not in certain:
                frame.env[name] = Unsure(
                    Object(target),
                    build.host(Python("__0 is not rt.UNBOUND", (target,)), "is_set", BOOL, True),
                )
        for how in (BREAK, CONTINUE) if signal else ():
            assert signal is not None
            arms = (lambda how=how: self._throw(self._jump(how)), lambda: None)
            control.branch(build, frame, algebra.eq(signal, how), arms)

    def _interpret(self, node: ast.stmt, reason: str) -> None:
        outputs, source = self._outputs([node]), ast.unparse(node)
        jumps = _has_jumps([node])
        if jumps:
            body = "\n".join(f"    {line}" for line in source.splitlines())
            ending = f"    __jump = {NEXT}\n    break\nelse:\n    __jump = {CONTINUE}"
            source = f"__jump = {BREAK}\nfor __once in (0,):\n{body}\n{ending}"
        targets = self._execute(node, source, [*outputs, *["__jump"] * jumps], reason)
        if isinstance(node, ast.Raise):
            raise Unreachable
        self._receive([node], outputs, targets[: len(outputs)], targets[-1] if jumps else None)

    def _suspend(self, block: list[ast.stmt]) -> None:
        """Leave the rest of a block to be compiled when it is reached, for the types met then."""
        build, frame, definition = self.build, self.frame, self.frame.definition
        outputs = self._outputs(block)
        wanted = used(*block) | set(outputs) | definition.directive_names
        variables = self._visible(wanted) | {
            n: v for n, v in frame.extents.items() if n in wanted and n not in frame.env
        }
        given = dict(frame.done)
        values = [*variables.values(), *given.values()]
        unknown = [
            v
            for v in leaves(*values)
            if isinstance(v, Object) and not v.known or isinstance(v, Scalar) and v.tag
        ]
        if not unknown:
            raise Unsupported(
                "a value's type is known only inside a conditional expression or local function"
            )
        if any(isinstance(value, Closure) for value in values):
            raise Unsupported("a local function is used past a point where types are unknown")
        assert frame.function is not None
        changed = tuple(k for k, value in enumerate(values) if isinstance(value, Object) and value.container)
        spec = (
            definition.nodes.index(block[0]),
            tuple(variables),
            tuple(map(definition.nodes.index, given)),
            tuple(outputs),
            changed,
        )
        boxed = [boxing.box(build, value) for value in values]
        code = boxing.invoke("call.resume", boxing.box(build, frame.function), boxing.literal(spec), *boxed)
        signal, targets = build.variable("jump", INT), [build.variable(name, OBJECT) for name in outputs]
        build.emit(Host((signal, *targets), code, build.span))
        self._receive(block, outputs, targets, signal if _has_jumps(block) else None)


class _NotStatic(Exception):
    pass


def _counts(iterable: Value) -> bool:
    """Whether the items are those of a range, or of an array that is not constant."""
    if isinstance(iterable, Sequence):
        return iterable.spelled[0] == "range" or any(map(_counts, iterable.spelled[1][:1]))
    return isinstance(iterable, Array) and iterable.buffer.values is None


def suite_from(definition: Definition, first: ast.AST) -> list[ast.stmt]:
    """The statements from `first` to the end of its block."""
    for node in definition.nodes:
        for suite in (getattr(node, field, None) for field in ("body", "orelse")):
            if isinstance(suite, list) and first in suite:
                return [s for s in suite[suite.index(first) :] if not isinstance(s, ast.Return)]
    raise AssertionError("the statement is not in this function")
