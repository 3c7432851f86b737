"""Lowering one statement, in any frame. What cannot be compiled raises `Unsupported`."""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache

import numpy as np

from hpfpy.frontend.lowering import (
    access,
    calls,
    columns,
    comprehensions,
    constructs,
    containers,
    control,
    exits,
    expressions,
    forks,
    generators,
    loops,
    operators,
    sequences,
)
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.lowering.liveness import assigned
from hpfpy.frontend.lowering.mappings import Mappings
from hpfpy.frontend.numpy import arrays, indexing
from hpfpy.frontend.symbolic.values import (
    Array,
    Failure,
    Items,
    Ref,
    Scalar,
    Selection,
    Static,
    Suspend,
    Unreachable,
    Unsupported,
    Unsure,
    Value,
    is_static,
    leaves,
    static,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Bind, Check, Const, Expr, Op, Stmt
from hpfpy.ir.operations import UFUNCS
from hpfpy.ir.types import INT
from hpfpy.ir.walk import can_raise, names
from hpfpy.ir.walk import statements as inside
from hpfpy_runtime.rewriting.control import Suite, is_hidden, own_nodes, suites
from hpfpy_runtime.rewriting.steps import RESULT

_HARMLESS = ("min", "max", "abs", "int", "float", "len", "range", "round")
_LOST = "an error here would undo an assignment"


@lru_cache(maxsize=4096)
def _may_store(statement: ast.stmt) -> bool:
    """Whether it looks as if a number that the statement reads might change before its value is used."""
    headers = [getattr(statement, f) for f in ("test", "iter") if hasattr(statement, f)] or [statement]
    return any(
        isinstance(node, ast.NamedExpr) or (isinstance(node, ast.Call) and not _is_harmless(node))
        for node in own_nodes(*headers)
    )


def _is_harmless(call: ast.Call) -> bool:
    home, _, name = ast.unparse(call.func).rpartition(".")
    if home == "np" and name in UFUNCS:
        return len(call.args) <= getattr(getattr(np, name), "nin", 0) and not call.keywords
    return home == "math" or (not home and name in _HARMLESS)


def begin(cx: Context, node: ast.stmt, obeys: bool = True) -> None:
    """What comes before each statement: if it `obeys`, its directives."""
    build, frame = cx.build, cx.frame
    build.span = frame.span(node)
    cx.eagerly = ("eager", build.span) in build.hosted or _may_store(node)
    build.count_statement()
    if frame.function is not None:
        build.statement = len(build.born)
        stored = getattr(node, "targets", [getattr(node, "target", None)])[0]
        name = getattr(stored, "id", getattr(stored, "attr", "tmp"))
        build.target = frame.target if name == RESULT else "tmp" if is_hidden(name) else name
        if obeys and (directives := frame.definition.unit.directives_of(node)):
            mappings = Mappings(cx)
            mappings.place(mappings.declare(directives))


@contextmanager
def watched(cx: Context, node: ast.stmt) -> Iterator[None]:
    """An error in compiled code loses what the stretch has assigned. Outside loops, nobody may miss that."""
    build, position = cx.build, cx.checkpoint.position
    mark, losses, is_watched = len(build.block), build.losses, not cx.loops and cx.frame.function is not None
    try:
        yield
    except Unreachable as end:
        if is_watched and build.losses > losses and not isinstance(end, Failure):
            raise Suspend(_LOST) from None
        raise
    if cx.frame is cx.root and not cx.sealed and not suites(node):
        _leave_failure_to_python(cx, build.block[mark:])
    if is_watched and build.losses > losses:
        raise Suspend(_LOST)
    if is_watched and cx.frame is cx.root and isinstance(node, ast.For | ast.While):
        handled = cx.definition.liveness.handled.get(cx.definition.steps.nodes[position], frozenset())
        if assigned(node) & handled and any(map(can_raise, inside(build.block[mark:]))):
            raise Unsupported("a handler needs to know how far the loop got")


def _leave_failure_to_python(cx: Context, added: list[Stmt]) -> None:
    """With these shapes it would fail, and Python does that with all variables set."""
    build = cx.build
    for check in (s for s in added if isinstance(s, Check) and not s.warns):
        if (outcome := build.assumptions.on_entry(check.condition)) is not None and not outcome:
            build.assumptions.guards[algebra.negate(check.condition)] = None
            raise Unsupported(check.message)


def lower(cx: Context, node: ast.stmt) -> None:
    if cx.frame.function is None and isinstance(node, ast.Raise):
        assert isinstance(node.exc, ast.Call)
        raise cx.build.fail(ast.unparse(node.exc.func), static(cx.evaluate(node.exc.args[0])))
    constructs.admit(node, is_local=cx.frame is not cx.root)
    match node:
        case ast.Assign(value=ast.IfExp()) if cx.frame is not cx.root:
            with forks.offered(cx, node):
                _assign(cx, node)
        case ast.Assign():
            _assign(cx, node)
        case ast.AnnAssign(value=None) if isinstance(cx.frame.definition.node, ast.Module):
            raise Unsupported("an annotation is stored")
        case ast.AnnAssign(value=ast.expr() as given):
            store(cx, node.target, cx.evaluate(given))
        case ast.AugAssign():
            _update(cx, node)
        case ast.Expr(ast.Yield(value=ast.expr() as given)) if cx.frame.consumer:
            cx.frame.consumer(cx.build.settle(cx.evaluate(given)))
        case ast.Expr():
            cx.evaluate(node.value)
        case ast.If():
            branch(cx, node, expressions.test(cx, node.test), lambda arm: _arm_of_helper(cx, arm))
        case ast.For() if generators.walks_one(cx, node):
            generators.lower_for(cx, node, node.iter)
        case ast.For():
            loops.lower_for(cx, node, expressions.iterated(cx, node.iter))
        case ast.While():
            loops.lower_while(cx, node)
        case ast.Break() | ast.Continue():
            raise control.jump(cx, isinstance(node, ast.Break))
        case ast.With():
            _with(cx, node)
        case ast.FunctionDef():
            if node.decorator_list:
                raise Unsupported("a decorator is applied")
            cx.memory.bind(cx.locate(node.name), calls.closure(cx, node))
        case ast.Delete():
            for name in (getattr(target, "id", "") for target in node.targets):
                if name not in cx.frame.locals:
                    raise Unsupported("`del` is not compiled")
                access.variable(cx, name)
                del cx.memory.env[cx.locate(name)]


def _assign(cx: Context, node: ast.Assign) -> None:
    unpacks = len(node.targets) == 1 and isinstance(node.targets[0], ast.Tuple)
    value = comprehensions.generated(cx, node.value) if unpacks else cx.evaluate(node.value)
    value = cx.build.settle(value) if node.targets[1:] else value
    for target in node.targets:
        store(cx, target, value)


def branch(cx: Context, node: ast.If, condition: Expr, arm: Callable[[Suite], None]) -> None:
    """If an arm would need Python, and the values on entry say which is taken, a guard makes sure of that."""
    if not isinstance(condition, Const) and isinstance(node.body[-1], ast.Raise | ast.Assert):
        _trust_shapes(cx, algebra.negate(condition))
        condition = cx.build.assumptions.canonical(condition)
    if isinstance(condition, Const):
        cx.suite(node.body if condition.value else node.orelse)
        return
    dead = cx.locations(assigned(node) - cx.frame.definition.liveness.after[node])
    arms = (lambda: arm(node.body), lambda: arm(node.orelse))
    assumptions = cx.build.assumptions
    if _is_settled(cx, node, condition) and (taken := assumptions.on_entry(condition)) is not None:
        try:
            with cx.attempt(), cx.seal():
                control.branch(cx, condition, arms, dead)
        except Unsupported:
            assumptions.guards[condition if taken else algebra.negate(condition)] = None
            cx.suite(node.body if taken else node.orelse)
    else:
        with forks.offered(cx, node):
            control.branch(cx, condition, arms, dead)


def _trust_shapes(cx: Context, valid: Expr) -> None:
    """Extents that the user requires to be equal become one, so that the loops over them can be fused."""
    if cx.build.assumptions.on_entry(valid):
        for part in algebra.conjuncts(valid):
            if isinstance(part, Op) and part.name == "equal" and all(a.type == INT for a in part.args):
                cx.build.assumptions.unify(*part.args)


def _is_settled(cx: Context, node: ast.If, condition: Expr) -> bool:
    """Whether the test is of a switch or of the arguments' validity, and not of a counter."""
    ends = any(isinstance(s, ast.Raise | ast.Assert | ast.Return) for s in (*node.body, *node.orelse))
    is_switch = all(name.type.kind == "b" for name in names(condition))
    return cx.frame.function is not None and (
        ends or is_switch or cx.frame is not cx.root and not cx.loops and cx.request.position == 0
    )


def _arm_of_helper(cx: Context, arm: Suite) -> None:
    """Python cannot take over inside a helper.

    But if nothing has happened yet, it can make the whole call.
    """
    start = cx.checkpoint
    is_repeatable = (cx.build.effects, len(cx.loops)) == (start.effects, start.loops)
    if cx.sealed or not is_repeatable or cx.request.is_verified:
        cx.suite(arm)
        return
    try:
        with cx.attempt():
            cx.suite(arm)
    except Unsupported:
        cx.memory.env = dict(start.env)
        raise exits.leave(cx, start.position, repeats=True) from None


def _with(cx: Context, node: ast.With) -> None:
    """Compiled code gives no floating-point warnings anyway."""
    (item,) = node.items
    call = item.context_expr
    if (
        isinstance(call, ast.Call)
        and item.optional_vars is None
        and cx.evaluate(call.func) == Static(np.errstate)
    ):
        args, keywords = calls.arguments(cx, call)
        ways = [containers.opened(cx, way) for way in keywords.values()]
        is_silent = all(is_static(way) and static(way) in ("ignore", "warn") for way in ways)
        if is_silent and not args and keywords.keys() <= {"all", "divide", "over", "under", "invalid"}:
            with cx.seal():
                cx.suite(node.body)
            return
    raise Unsupported("`with` is not compiled")


def store(cx: Context, target: ast.expr, value: Value) -> None:
    match target:
        case ast.Name():
            if cx.frame.function is not None and (target.id == RESULT or not is_hidden(target.id)):
                containers.require_lasting(value)
            elif cx.frame is cx.root and columns.is_walked_by(cx, value):  # The whole loop has been refused.
                raise Unsupported("a Python object is iterated over")
            at = cx.locate(target.id)
            is_new = isinstance(value, Array) and value.buffer != getattr(
                cx.memory.env.get(at), "buffer", None
            )
            cx.memory.bind(at, value)
            if is_new and target.id in cx.frame.mappings:
                Mappings(cx).place({target.id})
        case ast.Tuple() | ast.List():
            for part, item in zip(target.elts, _parts(cx, target.elts, value), strict=True):
                store(cx, part.value if isinstance(part, ast.Starred) else part, item)
        case ast.Subscript():
            _store_item(cx, *_place(cx, target, value), value)
        case ast.Attribute():
            _store_attribute(cx, cx.evaluate(target.value), target.attr, value)


def _place(cx: Context, target: ast.Subscript, value: Value | None = None) -> tuple[Value, Value]:
    """What is subscripted, and by what."""
    match target.value:
        case ast.Attribute(value=source, attr="flat"):
            base, key = expressions.flat(cx, source), expressions.flat_key(cx, target.slice)
            if value is not None and not isinstance(value, Scalar):
                ours, theirs = (getattr(v, "shape", ()) for v in (access.subscript(cx, base, key), value))
                if not len(ours) == len(theirs) == 1 or not cx.build.assumptions.unify(*ours, *theirs):
                    raise Unsupported("`.flat` repeats or drops the values that it is given")
            return base, key
    return cx.evaluate(target.value), cx.evaluate(target.slice)


def _parts(cx: Context, targets: list[ast.expr], value: Value) -> list[Value]:
    stars = [k for k, target in enumerate(targets) if isinstance(target, ast.Starred)]
    items = sequences.unrolled(cx.build, access.iterable(cx, value), None if stars else len(targets))
    items = [cx.build.settle(item) for item in items]
    if not stars:
        return items
    end = len(items) - (len(targets) - stars[0] - 1)
    if end < stars[0]:
        raise cx.build.fail("ValueError", "not enough values to unpack")
    return [*items[: stars[0]], containers.make(cx, list, tuple(items[stars[0] : end])), *items[end:]]


def _store_item(cx: Context, base: Value, key: Value, value: Value) -> None:
    if (view := access.field(cx, base, key)) is not None:
        base, key = view, Static(...)
    if isinstance(base, Array | Selection):
        operand = arrays.as_operand(cx.build, access.subscripts(cx, value))
        indexing.put(cx.build, base, access.subscripts(cx, access.listed(cx, key)), operand)
    elif isinstance(base, Ref) and containers.is_container(base):
        containers.store_item(cx, base, key, value)
    else:
        raise Unsupported("an item of a Python object is assigned")


def _store_attribute(cx: Context, base: Value, name: str, value: Value) -> None:
    if isinstance(base, Array) and (name == "real" or (name == "imag" and base.element.kind == "c")):
        _store_item(cx, access.attribute(cx, base, name), Static(...), value)
    elif isinstance(base, Array) and name == "shape":
        _reshape_in_place(cx, base, value)
    elif isinstance(base, Ref) and base.read is not None:
        containers.store_attribute(cx, base, name, value)
    else:
        raise Unsupported(f"`.{name}` is assigned")


def _reshape_in_place(cx: Context, array: Array, shape: Value) -> None:
    """Rebind all that holds the array, which Python must not have seen yet."""
    is_new = any(isinstance(s, Alloc) and s.buffer == array.buffer for s in cx.build.block)
    is_new &= not any(isinstance(s, Bind) and array.buffer in s.sources for s in inside(cx.build.block))
    reshaped = is_new and cx.apply(Static(np.reshape), [array, shape], {})
    if not isinstance(reshaped, Array) or reshaped.buffer != array.buffer or cx.frame is not cx.root:
        raise Unsupported("the shape of an array is assigned")

    def renewed(value: Value) -> Value:
        if isinstance(value, Items):
            return replace(value, items=tuple(map(renewed, value.items)))
        return reshaped if value is array else value

    for at, value in list(cx.memory.env.items()):
        if any(part is array for part in leaves(value)):
            if isinstance(value, Unsure):
                raise Unsupported("the shape of an array is assigned")
            cx.memory.bind(at, renewed(value))


def _update(cx: Context, node: ast.AugAssign) -> None:
    target, op = node.target, type(node.op)
    if isinstance(target, ast.Name):
        old = cx.evaluate(target)
        store(cx, target, _updated(cx, op, old, cx.evaluate(node.value)))
    elif isinstance(target, ast.Subscript):
        base, key = _place(cx, target)
        old = access.taken(cx, access.subscript(cx, base, key))
        new = _updated(cx, op, old, cx.evaluate(node.value))
        if not (isinstance(base, Array) and isinstance(old, Array) and old.buffer == base.buffer):
            _store_item(cx, base, key, new)
    elif isinstance(target, ast.Attribute):
        base = cx.evaluate(target.value)
        new = _updated(cx, op, access.attribute(cx, base, target.attr), cx.evaluate(node.value))
        _store_attribute(cx, base, target.attr, new)


def _updated(cx: Context, op: type, old: Value, operand: Value) -> Value:
    """What an augmented assignment stores: for an array or a list, that very object, updated in place."""
    if isinstance(old, Ref):
        if op is not ast.Add or old.form != "list" or old.read is not None:
            raise Unsupported("a Python object is updated")
        containers.change(cx, old, "extend", operand)
        return old
    new = operators.operate(cx, op, old, operand)
    if not isinstance(old, Array | Selection):
        return new
    result = arrays.as_operand(cx.build, new)
    if not np.can_cast(arrays.types_of(result)[0].dtype, old.element.dtype, "same_kind"):
        raise Unsupported(f"the result cannot be cast to {old.element.name}")
    if not isinstance(result, Scalar) and result.ndim > old.ndim:
        raise Unsupported("the result has more axes than its target")
    if op is ast.MatMult:
        ours, theirs = (getattr(value, "shape", ()) for value in (old, result))
        if len(ours) != len(theirs) or not all(map(cx.build.assumptions.unify, ours, theirs)):
            raise Unsupported("a product is not broadcast into its target")
    arrays.assign(cx.build, old, result)
    return old
