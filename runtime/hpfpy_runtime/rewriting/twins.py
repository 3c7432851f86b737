"""The twin of a function: the same Python in a real frame, with a gate before each step and hooks inside.

A gate may run a stretch. It answers with `.at`, the position where Python goes on, and `.until`, before
which no gate need be asked. The hooks, which are methods of `.hooks`, hear of each value that a step is
about to hand to other code. A call is only prepared by its hook, so no frame of ours comes between.
"""

import ast
import hashlib
import warnings
from functools import cache
from pathlib import Path
from types import CodeType
from typing import Any

from hpfpy_runtime.rewriting.control import (
    SCOPES,
    Suite,
    assign,
    changed,
    detached,
    load,
    own_nodes,
    placed,
    suites,
)
from hpfpy_runtime.rewriting.sources import FUTURES, nested_code
from hpfpy_runtime.rewriting.steps import CURSOR, End, Routine, Steps

HOOKS, CELLS, AT, UNTIL = ".hooks", ".cells", ".at", ".until"
SOLVERS = {"solve_ivp": "scipy.integrate._ivp", "spsolve": "scipy.sparse.linalg._dsolve"}
"""The functions that the runtime has a faster way to call, and the packages that define them."""

_DECLARATIONS = (ast.Global, ast.Nonlocal)
_PLACES = (ast.Name, ast.Attribute, ast.Subscript)
_GATED = (ast.Assign, ast.AugAssign, ast.If, ast.For, ast.While)


def twin_code(
    routine: Routine,
    steps: Steps,
    original: CodeType,
    around: str | None,
    defined: frozenset[str] = frozenset(),
    wrapped: bool = False,
    traced: bool = False,
    plain: bool = False,
) -> CodeType:
    """Its free variables are those of `original`, and `HOOKS`. `around` names the class that it lies in,
    and `defined` the functions of its file.

    The twin of a module is a function all of whose variables are global. If `wrapped`, the functions at the
    top of the module go through the hook `compiled`. If `traced`, there are no gates: the hook `visit` is
    asked before every step where to go on. If `plain`, it is all like a burst.
    """
    is_module = isinstance(routine, ast.Module)
    writer = _Writer(steps, around, defined, is_module, wrapped, traced)
    first = steps.body[0]
    body: Suite = [s for s in steps.nodes if isinstance(s, _DECLARATIONS) and not is_module]
    if isinstance(routine, ast.Module) and (names := _global_names(routine, original)):
        body.append(placed(ast.Global(names), first))
    cells = ast.Tuple([load(name) for name in original.co_cellvars if not is_module], ast.Load())
    body += [assign(name, ast.Constant(0), first) for name in (AT, UNTIL) if not plain]
    body += [assign(CELLS, ast.Lambda(_no_parameters(), cells), first)] if cells.elts and not plain else []
    written = writer.plain(writer.diverted(steps.source)) if plain else writer.suite(steps.body)
    body += [*(assign(name, ast.Constant(None), first) for name in sorted(writer.cursors)), *written]
    parameters = _no_parameters() if isinstance(routine, ast.Module) else _bare(routine.args)
    definition: ast.stmt = _function(".twin", parameters, body, first)
    definition.lineno = min(original.co_firstlineno, first.lineno)
    if around:
        definition = ast.copy_location(
            changed(ast.parse("class C: pass").body[0], name=around, body=[definition]), first
        )
    outer = _no_parameters()
    outer.args = [ast.arg(name) for name in (HOOKS, *original.co_freevars)]
    hides = [placed(ast.Global([around]), first)] if around and around not in original.co_freevars else []
    module = ast.fix_missing_locations(
        ast.Module([_function(".outer", outer, [*hides, definition], first)], [])
    )
    with warnings.catch_warnings(action="ignore"):
        compiled = compile(module, original.co_filename, "exec", original.co_flags & FUTURES, True)
    return _renamed(next(code for code in nested_code(compiled) if code.co_name == ".twin"), original)


@cache
def identity() -> str:
    """Changes with the code that makes twins."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()


def _renamed(twin: CodeType, original: CodeType) -> CodeType:
    """Give the twin, and what it defines, the names that tracebacks and `__qualname__` would have shown."""
    inner = f"{twin.co_qualname}.<locals>."
    meant = "" if original.co_name == "<module>" else f"{original.co_qualname}.<locals>."

    def mend(item: Any) -> Any:
        if isinstance(item, CodeType):
            return item.replace(
                co_qualname=mend(item.co_qualname), co_consts=tuple(map(mend, item.co_consts))
            )
        return meant + item[len(inner) :] if isinstance(item, str) and item.startswith(inner) else item

    return twin.replace(
        co_name=original.co_name, co_qualname=original.co_qualname, co_consts=tuple(map(mend, twin.co_consts))
    )


def _global_names(module: ast.Module, original: CodeType) -> list[str]:
    assigned = {n.target.id for n in own_nodes(module) if isinstance(n, ast.NamedExpr)}
    stored = {n.id for n in own_nodes(module) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store)}
    return sorted(name for name in {*original.co_names, *assigned, *stored} if name.isidentifier())


def _no_parameters() -> ast.arguments:
    return ast.arguments([], [], None, [], [], None, [])


def _bare(parameters: ast.arguments) -> ast.arguments:
    """Without defaults and annotations, which the original function has evaluated."""

    def bare(parameter: ast.arg | None) -> Any:
        return parameter and changed(parameter, annotation=None)

    groups = {f: list(map(bare, getattr(parameters, f))) for f in ("posonlyargs", "args", "kwonlyargs")}
    defaults = {"defaults": [], "kw_defaults": [None] * len(parameters.kwonlyargs)}
    return changed(
        parameters, vararg=bare(parameters.vararg), kwarg=bare(parameters.kwarg), **groups, **defaults
    )


def _function(name: str, parameters: ast.arguments, body: Suite, at: ast.AST) -> ast.stmt:
    model = ast.parse("def f(): pass").body[0]
    return ast.copy_location(changed(model, name=name, args=parameters, body=body), at)


def _compare(name: str, op: ast.cmpop, position: int) -> ast.expr:
    return ast.Compare(load(name), [op], [ast.Constant(position)])


def _atoms(*nodes: ast.AST | None) -> list[ast.expr]:
    names = (n for node in nodes if node for n in ast.walk(node) if isinstance(n, ast.Name))
    return [load(name.id) for name in names]


class _Writer:
    def __init__(
        self,
        steps: Steps,
        around: str | None,
        defined: frozenset[str],
        is_module: bool,
        wrapped: bool,
        traced: bool,
    ) -> None:
        self.traced, self.defined = traced, defined
        self.steps, self.around, self.is_module, self.wrapped = steps, around, is_module, wrapped
        self.position = 0
        self.loop_end = 0
        self.cursors: set[str] = set()

    def hook(self, name: str, *args: ast.expr, keywords: list[ast.keyword] | None = None) -> ast.Call:
        method = ast.Attribute(load(HOOKS), name, ast.Load())
        return ast.Call(method, [ast.Constant(self.position), *args], keywords or [])

    def tell(self, name: str, *args: ast.expr) -> ast.stmt:
        return ast.Expr(self.hook(name, *args))

    def gate(self) -> ast.stmt:
        if self.traced:
            visit = ast.Assign([ast.Name(AT, ast.Store())], self.hook("visit"))
            return ast.If(_compare(AT, ast.LtE(), self.position), [visit], [])
        answers = ast.Tuple([ast.Name(name, ast.Store()) for name in (AT, UNTIL)], ast.Store())
        return ast.If(
            _compare(UNTIL, ast.LtE(), self.position), [ast.Assign([answers], self.hook("gate"))], []
        )

    def suite(self, suite: Suite) -> Suite:
        result: Suite = []
        for step in suite:
            if step in self.steps.positions and not isinstance(step, _DECLARATIONS):
                self.position = self.steps.positions[step]
                written = self.step(step) + self._releases(step)
                result += [ast.copy_location(statement, step) for statement in written]
        return result or [ast.Pass()]

    def _releases(self, step: ast.stmt) -> Suite:
        """Let go of temporaries after their last use, so that files close and arrays are freed in time."""
        spent: list[ast.expr] = [ast.Name(name, ast.Store()) for name in self.steps.spent.get(step, ())]
        # A stretch that has gone past the step may have given them new values.
        passed = _compare(AT, ast.Lt(), self.steps.end(step))
        return [ast.If(passed, [ast.Assign(spent, ast.Constant(None))], [])] if spent else []

    def step(self, s: ast.stmt) -> Suite:
        position = self.position
        if isinstance(s, ast.If):
            return self.branch(s)
        if isinstance(s, ast.For | ast.While):
            after = self.leaving(s)
            return [ast.Try([self.loop(s)], [], [], after) if after else self.loop(s)]
        gate = [self.gate()] if isinstance(s, _GATED) or s in self.steps.wholes or self.traced else []
        return [*gate, ast.If(_compare(AT, ast.LtE(), position), self.action(s), self.midway(s))]

    def midway(self, s: ast.stmt) -> Suite:
        """A traced twin may start inside a block. It stops there too, so it needs only the steps."""
        return [step for place in suites(s) if self.traced for step in self.suite(getattr(*place))]

    def branch(self, s: ast.If) -> Suite:
        position, end, gate = self.position, self.steps.end(s), self.gate()
        others = [self.steps.positions[step] for step in s.orelse if step in self.steps.positions]
        test = ast.IfExp(
            _compare(AT, ast.LtE(), position),
            self.hook("tested", s.test),
            _compare(AT, ast.Lt(), min(others, default=end)),
        )
        inner = ast.If(test, self.suite(s.body), self.suite(s.orelse))
        return [gate, ast.If(_compare(AT, ast.Lt(), end), [inner], [])]

    def loop(self, s: ast.For | ast.While) -> ast.stmt:
        """While no stretch runs in it, the loop takes bursts of iterations as plain Python."""
        position, outer, gate = self.position, self.loop_end, self.gate()
        self.loop_end = end = self.steps.end(s)
        item, advance = ast.Name(".item", ast.Store()), []
        cursor: ast.expr = ast.Constant(None)
        if isinstance(s, ast.For):
            item, cursor = changed(s.target), s.iter  # type: ignore[assignment]
            stored = ast.Tuple(
                [ast.Name(".item", ast.Store()), changed(cursor, ctx=ast.Store())], ast.Store()
            )
            advance = [
                ast.Assign([stored], self.hook("advance", cursor)),
                ast.If(ast.Compare(cursor, [ast.Is()], [ast.Constant(None)]), [ast.Break()], []),
                ast.Assign([item], load(".item")),
                ast.Assign([ast.Name(".item", ast.Store())], ast.Constant(None)),
            ]
        stored = ast.Tuple(
            [ast.Name(".burst", ast.Store()), ast.Name(_name(cursor), ast.Store())], ast.Store()
        )
        burst = ast.For(
            item, load(".burst"), self.plain([self.diverted(t) for t in self.steps.plain[s]]), self.again()
        )
        head = [
            ast.Assign([stored], self.hook("burst", cursor)),
            ast.If(load(".burst"), [burst, ast.Break()], []),
            *advance,
        ]
        body = [gate, ast.If(_compare(AT, ast.LtE(), position), head, []), *self.suite(s.body)]
        self.loop_end = outer
        return ast.While(_compare(AT, ast.Lt(), end), body, [])

    def leaving(self, s: ast.For | ast.While) -> Suite:
        """A generator is closed as soon as its loop is left, in whatever way."""
        source = getattr(self.steps.origins.get(s), "iter", None)
        if isinstance(s, ast.While) or getattr(getattr(source, "func", None), "id", "") == "range":
            return []
        self.cursors.add(_name(s.iter))
        forget = ast.Assign([ast.Name(".burst", ast.Store())], ast.Constant(None))
        return [forget, self.tell("left", s.iter)]

    def again(self) -> Suite:
        """Go back to the head of the loop. Gates stay shut if they are shut for all of it."""
        reopen = ast.If(
            _compare(UNTIL, ast.Lt(), self.loop_end),
            [ast.Assign([ast.Name(UNTIL, ast.Store())], ast.Constant(0))],
            [],
        )
        return [ast.Assign([ast.Name(AT, ast.Store())], ast.Constant(0)), reopen, ast.Continue()]

    def diverted(self, node: Any, is_apart: bool = False) -> Any:
        """With its calls of the file's functions going through the hook `diverted`, where that is wanted.

        If it `is_apart`, as in a generator expression, any code may run it, and the hook is `reentered`.
        """
        if isinstance(node, list):
            return [self.diverted(part, is_apart) for part in node]
        if not isinstance(node, ast.AST) or isinstance(node, SCOPES) or not node._fields:
            return node
        is_apart |= isinstance(node, ast.GeneratorExp)
        node = changed(node, **{name: self.diverted(part, is_apart) for name, part in ast.iter_fields(node)})
        if not isinstance(node, ast.Call):
            return node
        callee = node.func
        if isinstance(getattr(callee, "value", callee), _PLACES) and (name := self._named(callee)):
            hook = (
                self.hook("reentered", callee, ast.Constant(name))
                if is_apart
                else self.hook("diverted", callee)
            )
            node.func = _if_wanted(name, hook, callee, is_apart)
        elif not is_apart and (route := _route(callee)) and not any(map(_passes_on, node.keywords)):
            node.args = [*(self._passed(route, arg) for arg in node.args[:1]), *node.args[1:]]
            node.keywords = [
                k if k.arg == "args" else changed(k, value=self._passed(route, k.value))
                for k in node.keywords
            ]
        if not is_apart and getattr(callee, "id", getattr(callee, "attr", "")) in SOLVERS:
            prepared = self.hook("solver", node.func, *node.args, keywords=node.keywords)
            return placed(ast.Call(prepared, [], []), node)
        return node

    def _named(self, function: ast.expr) -> str | None:
        name = getattr(function, "id", getattr(function, "attr", None))
        return "<lambda>" if isinstance(function, ast.Lambda) else name if name in self.defined else None

    def _passed(self, route: list[ast.expr], argument: ast.expr) -> ast.expr:
        """One of the file's functions goes through the hook `passed`, which hears what it is given to."""
        name = self._named(argument)
        return _if_wanted(name, self.hook("passed", argument, *route), argument) if name else argument

    def plain(self, suite: Suite) -> Suite:
        """The statements as they were, less what a function that stands for a module cannot hold."""
        result: Suite = []
        for s in suite:
            if suites(s):
                s = detached(s)
                for holder, field in suites(s):
                    setattr(holder, field, self.plain(getattr(holder, field)))
            if self.is_module and isinstance(s, ast.AnnAssign):
                result += [placed(ast.Assign([s.target], s.value), s)] if s.value else []
            elif not isinstance(s, _DECLARATIONS):
                result.append(s)
        return result or [ast.Pass()]

    def action(self, s: ast.stmt) -> Suite:
        match s:
            case ast.Assign(targets=[ast.Name() as target]):
                return self.compute(s, target)
            case ast.Assign(targets=[ast.Tuple()]):
                return [self.tell("iterated", s.value), s]
            case ast.Assign(targets=[ast.Attribute() as target]):
                call = self.hook("store_attribute", target.value, self.attribute(target), s.value)
                return [ast.Expr(ast.Call(call, [], []))]
            case ast.Assign(targets=[ast.Subscript() as target]) | ast.Delete([ast.Subscript() as target]):
                stored = getattr(s, "value", ast.Constant(None))
                base = self.hook("store_item", target.value, _key(target), stored)
                return [changed(s, targets=[changed(target, value=placed(base, target.value))])]
            case ast.AugAssign(target=ast.Name() as target):
                return [self.tell("update", load(target.id), s.value), s]
            case ast.Continue():
                return self.again()
            case End():
                return [ast.Assign([ast.Name(name, ast.Store()) for name in (AT, UNTIL)], ast.Constant(0))]
            case ast.With() | ast.Try() | ast.TryStar() | ast.Match():
                return self.block(s)
            case ast.ImportFrom(module="__future__") | ast.AnnAssign() if self.is_module:
                return [self.tell("execute")]
            case ast.ImportFrom(names=[ast.alias(name="*")]):
                return [self.tell("anything"), self.tell("execute")]
            case ast.Import() | ast.ImportFrom() if self.is_module and _is_of_scipy(s):
                return [self.tell("anything"), ast.With([ast.withitem(self.hook("importing"))], [s])]
            case ast.FunctionDef() if s.decorator_list:
                kept = placed(ast.Attribute(load(HOOKS), "decorated", ast.Load()), s.decorator_list[-1])
                return [self.tell("anything"), changed(s, decorator_list=[*s.decorator_list, kept])]
            case ast.FunctionDef() if self.wrapped and s in self.steps.body:
                wrap = ast.Assign([ast.Name(s.name, ast.Store())], self.hook("compiled", load(s.name)))
                return [self.tell("anything"), s, wrap]
            case ast.Delete([ast.Name()]):
                return [s, self.tell("deleted")]
            case ast.Raise(exc=ast.expr()):
                return [self.tell("raised", *_atoms(s.exc, s.cause)), s]
            case ast.Return() | ast.Raise() | ast.Break():
                return [s]
        return [self.tell("anything"), s]

    def attribute(self, node: ast.Attribute) -> ast.expr:
        private = node.attr.startswith("__") and not node.attr.endswith("__")
        stem = (self.around or "").lstrip("_")
        return ast.Constant(f"_{stem}{node.attr}" if private and stem else node.attr)

    def compute(self, s: ast.Assign, target: ast.Name) -> Suite:
        made = ast.Assign([target], self.hook("made", load(target.id)))

        def prepared(call: ast.expr) -> Suite:
            unpacked = (k.value for k in getattr(s.value, "keywords", ()) if k.arg is None)
            return [
                *(self.tell("iterated", mapping) for mapping in unpacked),
                changed(s, value=placed(ast.Call(call, [], []), s.value)),
                made,
            ]

        match value := s.value:
            case ast.Name() if target.id.startswith(CURSOR):
                return [changed(s, value=placed(self.hook("cursor", value), value))]
            case ast.Name() | ast.Constant() | ast.Compare(ops=[ast.Is() | ast.IsNot()]):
                return [s]
            case ast.Tuple(elts=items) | ast.List(elts=items):
                return [*(self.tell("iterated", i.value) for i in items if isinstance(i, ast.Starred)), s]
            case ast.Dict() if None not in value.keys:
                return [self.tell("read", *_atoms(*value.keys)), s]
            case ast.Call(func=ast.Attribute() as method):
                args = [method.value, self.attribute(method), *value.args]
                return prepared(self.hook("method", *args, keywords=value.keywords))
            case ast.Call():
                return prepared(self.hook("call", value.func, *value.args, keywords=value.keywords))
            case ast.Attribute():
                return prepared(self.hook("attribute", value.value, self.attribute(value)))
            case ast.Subscript():
                base = self.hook("item", value.value, _key(value))
                return [changed(s, value=changed(value, value=placed(base, value.value))), made]
            case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.Set():
                return [self.tell("read", *_atoms(value)), s, made]
            case ast.JoinedStr():
                return [self.tell("shown", *_atoms(value)), s]
            case ast.GeneratorExp() | ast.ListComp() | ast.SetComp() | ast.DictComp():
                return [self.tell("anything"), self.diverted(s, is_apart=True)]
        return [self.tell("anything"), s]

    def block(self, s: ast.With | ast.Try | ast.TryStar | ast.Match) -> Suite:
        before = [self.tell("anything")] if isinstance(s, ast.Match) else []
        if isinstance(s, ast.With):
            before = [self.tell("managed", s.items[0].context_expr)]
        s, after = detached(s), self._abandoned(s)
        for holder, field in suites(s):
            is_handler = isinstance(holder, ast.ExceptHandler)
            setattr(holder, field, (after if is_handler else []) + self.suite(getattr(holder, field)))
        if isinstance(s, ast.With):
            s.body = [ast.Try(s.body, [], [], before)]
        return [*before, s, *after]

    def _abandoned(self, block: ast.stmt) -> Suite:
        """Let go of the temporaries of a statement in the block that an exception has cut short."""
        inside = self.steps.nodes[self.position + 1 : self.steps.end(block)]
        names = sorted({name for step in inside for name in self.steps.spent.get(step, ())})
        return [ast.Assign([ast.Name(n, ast.Store()) for n in names], ast.Constant(None))] if names else []


def _key(node: ast.Subscript) -> ast.expr:
    return ast.Subscript(ast.Attribute(load(HOOKS), "key", ast.Load()), node.slice, ast.Load())


def _is_of_scipy(s: ast.Import | ast.ImportFrom) -> bool:
    names = [alias.name for alias in s.names] if isinstance(s, ast.Import) else [s.module or ""]
    return all(name.partition(".")[0] == "scipy" for name in names)


def _name(cursor: ast.expr) -> str:
    return cursor.id if isinstance(cursor, ast.Name) else ".item"


def _if_wanted(name: str, hook: ast.expr, otherwise: ast.expr, or_untried: bool = False) -> ast.expr:
    def is_among(test: ast.cmpop, names: str) -> ast.expr:
        return ast.Compare(ast.Constant(name), [test], [ast.Attribute(load(HOOKS), names, ast.Load())])

    test = is_among(ast.In(), "wanted")
    test = ast.BoolOp(ast.Or(), [test, is_among(ast.NotIn(), "tried")]) if or_untried else test
    return placed(ast.IfExp(test, hook, otherwise), otherwise)


def _route(callee: ast.expr) -> list[ast.expr]:
    """The variable and the attributes by which it is named, if it is."""
    if isinstance(callee, ast.Attribute) and (route := _route(callee.value)):
        return [*route, ast.Constant(callee.attr)]
    return [load(callee.id)] if isinstance(callee, ast.Name) else []


def _passes_on(keyword: ast.keyword) -> bool:
    """Whether a solver might, given this, hand its functions to other code of the user's."""
    if keyword.arg == "method":
        return not isinstance(keyword.value, ast.Constant)
    return keyword.arg in (None, "workers")
