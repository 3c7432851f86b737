"""Calls: of the user's helpers, which are inlined, and of what the prelude and the intrinsics compile."""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import FunctionType
from typing import Any

import numpy as np

from hpfpy.frontend.lowering import (
    access,
    appending,
    bins,
    columns,
    comprehensions,
    containers,
    growing,
    objects,
    operators,
    pybuiltins,
    sequences,
)
from hpfpy.frontend.lowering.context import Consumer, Context, Frame
from hpfpy.frontend.lowering.definitions import Definition, prelude, unit_of
from hpfpy.frontend.numpy import dispatch
from hpfpy.frontend.symbolic.values import (
    Array,
    Closure,
    Items,
    Member,
    Ref,
    Retry,
    Scalar,
    Selection,
    Static,
    Unsupported,
    Value,
    is_static,
    leaves,
    pack,
    static,
)
from hpfpy.ir.types import TYPES
from hpfpy_runtime.calls.lookup import original
from hpfpy_runtime.rewriting import sources
from hpfpy_runtime.rewriting.control import LOOPS, own_nodes
from hpfpy_runtime.rewriting.steps import RESULT

Keywords = dict[str, Value]
MAX_INLINE_DEPTH, MAX_WASTED, LONG_LOOP = 40, 2000, 150
# Functions whose result on constants can be computed now, provided that it is a constant too.
_FOLDED = (
    np.dtype,
    np.finfo,
    np.iinfo,
    np.issubdtype,
    np.can_cast,
    np.prod,
    abs,
    min,
    max,
    round,
    sum,
    str,
    ord,
)
_remembered: dict[tuple[Definition, str], tuple[Value, int]] = {}
"""What the prelude's `@remembered` functions have given, and the statements that it took."""


def elements(cx: Context, nodes: list[ast.expr]) -> list[Value]:
    values: list[Value] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            values += sequences.unrolled(
                cx.build, access.iterable(cx, comprehensions.generated(cx, node.value))
            )
        else:
            values.append(cx.evaluate(node))
    return values


@lru_cache(maxsize=1024)
def _defaults(node: ast.Lambda | ast.FunctionDef) -> dict[str, ast.expr]:
    args = node.args
    named = [*zip(reversed(args.posonlyargs + args.args), reversed(args.defaults), strict=False)][::-1]
    named += [(a, d) for a, d in zip(args.kwonlyargs, args.kw_defaults, strict=True) if d]
    return {parameter.arg: default for parameter, default in named}


def closure(cx: Context, node: ast.Lambda | ast.FunctionDef) -> Closure:
    values = ((name, cx.build.settle(cx.evaluate(default))) for name, default in _defaults(node).items())
    return Closure(node, cx.frame, tuple(values))


def call(cx: Context, node: ast.Call) -> Value:
    if not isinstance(node.func, ast.Attribute):
        return apply(cx, _callable(cx.evaluate(node.func)), *arguments(cx, node))
    if binned := bins.append(cx, node):
        return binned
    receiver, name = cx.evaluate(node.func.value), node.func.attr
    is_text = isinstance(receiver, Static) and isinstance(receiver.value, str)
    if isinstance(receiver, Static) and not is_text or getattr(receiver, "form", "") in containers.HOLDERS:
        return apply(cx, _callable(access.attribute(cx, receiver, name)), *arguments(cx, node))
    if isinstance(receiver, Member) and receiver.form == "member":
        function, (args, keywords) = columns.method(cx, receiver, name), arguments(cx, node)
        return apply(cx, function, [receiver, *args], keywords)
    if isinstance(receiver, Ref) and objects.has_method(receiver, name):
        return objects.method(cx, receiver, name, *_plain(cx, *arguments(cx, node)))
    if isinstance(receiver, Ref) and not containers.is_container(receiver):
        raise Unsupported(f"`.{name}()` is not compiled")
    args, keywords = arguments(cx, node)
    if isinstance(receiver, Array | Selection | Scalar):
        return containers.adopt(cx, dispatch.method(cx, receiver, name, *_plain(cx, args, keywords)))
    is_view = name in ("keys", "values", "items") and not args and not keywords
    if is_view and isinstance(receiver, Ref) and receiver.form == "dict" and columns.is_long(cx, receiver):
        return columns.sequence(cx, receiver, name)
    if isinstance(receiver, Ref) and containers.is_container(receiver) and not keywords:
        if (receiver.form, name, len(args)) == ("list", "append", 1) and receiver.read is not None:
            return appending.append(cx, receiver, args[0])
        return containers.method(cx, receiver, name, args)
    is_known = all(map(is_static, (receiver, *args))) and not keywords
    if is_known and isinstance(known := static(receiver), str | tuple) and hasattr(known, name):
        return operators.fold(cx, getattr(known, name), *args)
    raise Unsupported(f"`.{name}()` is not compiled")


def _callable(function: Value) -> Value:
    """Refuse what no arguments would help, so that they are neither lowered nor guarded."""
    if isinstance(function, Static) and not isinstance(callee := function.value, Definition):
        is_known = dispatch.knows(callee) or any(callee is f for f in (*_FOLDED, *pybuiltins.STRUCTURAL))
        if not is_known and getattr(callee, "__module__", None) != "math":
            raise Unsupported(f"`{dispatch.title(callee)}` is not compiled")
    if isinstance(function, Ref) and function.form not in ("function", "method", "record"):
        raise Unsupported(f"{'a class' if function.form == 'class' else 'a Python object'} is called")
    return function


def arguments(cx: Context, node: ast.Call) -> tuple[list[Value], Keywords]:
    args, keywords = elements(cx, node.args), Keywords()
    for keyword in node.keywords:
        value = cx.evaluate(keyword.value)
        held = Items(dict, (value,), (keyword.arg,)) if keyword.arg else containers.opened(cx, value)
        if not isinstance(held, Items) or held.kind is not dict or not keywords.keys().isdisjoint(held.keys):
            raise Unsupported("`**` is applied to a Python object")
        if not all(isinstance(key, str) for key in held.keys):
            raise Unsupported("a keyword is no string")
        keywords |= dict(zip(held.keys, held.items, strict=True))
    return args, keywords


def _plain(cx: Context, args: list[Value], keywords: Keywords) -> tuple[list[Value], Keywords]:
    """Arguments for a library, which looks into lists and keeps none."""
    containers.require_lasting(*args, *keywords.values())
    return [access.subscripts(cx, arg) for arg in args], {
        k: containers.plain(cx, v) for k, v in keywords.items()
    }


def apply(
    cx: Context, function: Value, args: list[Value], keywords: Keywords, consumer: Consumer | None = None
) -> Value:
    """There is a `consumer` just if it is a generator."""
    match function:
        case Closure(node, home):
            definition = home.definition.unit.definition(node)
            frame = Frame(definition, home.function, definition.locals, home, home.caller, consumer=consumer)
            return _inline(cx, frame, args, keywords, dict(function.defaults).get)
        case Ref("function"):
            return _helper(cx, function, args, keywords, consumer)
        case Ref("method"):
            own, receiver = (cx.reader.part("attribute", name, function) for name in ("__func__", "__self__"))
            return apply(cx, own, [receiver, *args], keywords, consumer)
        case _ if consumer:
            raise Unsupported("a Python object is iterated over")
        case Ref("record") if cx.reader.ask("callable", function.read or 0):
            return apply(cx, containers.attribute(cx, function, "__call__"), args, keywords)
        case Static(Definition() as definition):
            return _from_prelude(cx, definition, args, keywords)
        case Static(callee):
            return pybuiltins.structural(cx, callee, args, keywords) or _library(cx, callee, args, keywords)
    raise Unsupported("a Python object is called")


def _library(cx: Context, callee: Any, args: list[Value], keywords: Keywords) -> Value:
    if callee is str and any(isinstance(arg, Ref) for arg in args):
        raise Unsupported("formatting text is not compiled")
    if args and isinstance(args[0], Ref) and growing.is_grown(cx, args[0]):
        if callee in (sum, any, all) and len(args) == 1 and not keywords:
            return library(cx, f"py_{callee.__name__}", args[0])
        args = [growing.given_to(cx, callee, args[0]), *args[1:]]
    if cx.frame.function is not None or any(
        isinstance(part, Ref) for part in leaves(*args, *keywords.values())
    ):
        args, keywords = _plain(cx, args, keywords)
    is_flat = not any(isinstance(part, Items) for arg in args for part in getattr(arg, "items", ()))
    if _folds(callee, args) and not keywords and args and is_flat and all(map(is_static, args)):
        return operators.fold(cx, callee, *args)
    constants = (static(part) for part in leaves(*args, *keywords.values()) if is_static(part))
    if any(type(value) is int and not -(2**63) <= value < 2**64 for value in constants):
        raise Unsupported("an argument does not fit in 64 bits")
    with cx.seal():
        result = dispatch.call(cx, callee, args, keywords)
    return result if cx.frame.function is None else containers.adopt(cx, result)


def library(cx: Context, name: str, *args: Value) -> Value:
    definition = prelude(name)
    assert definition is not None
    return _from_prelude(cx, definition, list(args), {})


def _from_prelude(cx: Context, definition: Definition, args: list[Value], keywords: Keywords) -> Value:
    if keywords or not getattr(definition.node, "decorator_list", None) or not all(map(_is_axis, args)):
        return _inline_prelude(cx, definition, args, keywords)
    before = cx.build.lowered
    if (key := (definition, repr(args))) not in _remembered:
        _remembered[key] = _inline_prelude(cx, definition, args, keywords), cx.build.lowered - before
    result, count = _remembered[key]
    cx.build.lowered = before + count  # No budget may depend on what was compiled before.
    return result


def _is_axis(value: Value) -> bool:
    """Whether it is a constant integer, a truth value, None, or a tuple of such."""
    if isinstance(value, Items):
        return value.kind is tuple and not value.is_listed and all(map(_is_axis, value.items))
    return is_static(value) and type(static(value)) in (int, bool, type(None))


def _inline_prelude(cx: Context, definition: Definition, args: list[Value], keywords: Keywords) -> Value:
    frame = Frame(definition, None, definition.locals, caller=cx.build.span)
    assert isinstance(definition.node, ast.FunctionDef)
    defaults = _defaults(definition.node)
    with cx.seal():
        result = _inline(
            cx, frame, args, keywords, lambda name: cx.evaluate(defaults[name]) if name in defaults else None
        )
    return containers.plain(cx, result) if cx.frame.function is not None else result


def _helper(
    cx: Context, function: Ref, args: list[Value], keywords: Keywords, consumer: Consumer | None
) -> Value:
    python = original(cx.reader.object(function))
    found = sources.find(python)
    assert found is not None
    definition = unit_of(found[0]).definition(sources.address(found[1]))
    if definition in cx.inlining or definition.node is cx.definition.node:
        raise Unsupported(f"`{python.__name__}` is recursive")
    if python is not cx.reader.object(function) and not cx.request.is_declared and not cx.loops:
        raise Unsupported(
            f"`{python.__name__}` is compiled on its own"
        )  # With its options, and perhaps ahead.
    if isinstance(made := python.__globals__.get(definition.last_callee), type) and sources.is_users(made):
        raise Unsupported("a class is called")  # Known before all of its body has been lowered in vain.
    if cx.build.is_large or len(cx.inlining) > MAX_INLINE_DEPTH:
        raise Unsupported("the calls are too many to inline")
    frame = Frame(definition, function, definition.locals, consumer=consumer)
    with cx.once((definition, cx.build.span.line)), _within_budget(cx, definition):
        return _inline(
            cx,
            frame,
            args,
            keywords,
            lambda name: cx.reader.value("default", name, function.read, name, True),
        )


@contextmanager
def _within_budget(cx: Context, definition: Definition) -> Iterator[None]:
    """A script's helper that has loops loses little by getting stretches of its own. So it is not tried for
    ever, and outside loops not at all if a long one would have to be lowered again after a failure."""
    loops = [node for node in own_nodes(*definition.written) if isinstance(node, LOOPS)]
    is_counted, before = bool(loops) and cx.frame is cx.root and not cx.request.is_declared, cx.build.lowered
    is_outermost = is_counted and not (cx.loops or cx.sealed)
    if is_outermost and any(sum(1 for _ in ast.walk(loop)) > LONG_LOOP for loop in loops):
        raise Unsupported(f"`{getattr(definition.node, 'name', '')}` is compiled on its own")
    if is_counted and definition.wasted > MAX_WASTED:
        raise Unsupported(definition.obstacle)
    try:
        yield
    except Unsupported as problem:
        definition.wasted += is_counted * (cx.build.lowered - before)
        definition.obstacle = str(problem)
        raise


def _inline(
    cx: Context, frame: Frame, args: list[Value], keywords: Keywords, default: Callable[[str], Value | None]
) -> Value:
    definition, node, outer = frame.definition, frame.definition.node, cx.inlining
    assert not isinstance(node, ast.Module)
    if len(outer) > 2 * MAX_INLINE_DEPTH:
        raise Unsupported("a local function is recursive")
    if definition.is_generator != bool(frame.consumer):
        raise Unsupported("a Python object is iterated over" if frame.consumer else "a generator is called")
    if frame.function is not None:
        containers.require_lasting(*args, *keywords.values())
    site, effects = ("eager", cx.build.span), cx.build.effects
    with cx.inside(frame):
        for name, value in _bind(cx, node, args, keywords, default).items():
            keeps = frame.function is None and isinstance(value, Array)  # The prelude keeps no argument.
            cx.memory.env[cx.locate(name)] = value if keeps else cx.build.settle(value, name)
        cx.inlining = (*outer, definition)
        try:
            if isinstance(node, ast.Lambda):
                cx.eagerly = frame.function is not None and (
                    site in cx.build.hosted or any(isinstance(n, ast.Call) for n in ast.walk(node))
                )
                result = cx.evaluate(node.body)
            else:
                if frame.function is not None:
                    cx.open(before=0)
                cx.suite(definition.body)
                result = access.variable(cx, RESULT)
        finally:
            cx.inlining = outer
    # A property, or a helper with a built-in's name, has stored where the statement expected no stores.
    if frame.function and not cx.eagerly and cx.build.effects != effects and site not in cx.build.hosted:
        raise Retry(site)
    if not definition.shared:
        cx.memory.env = {at: value for at, value in cx.memory.env.items() if at[0] is not frame}
    return result


def _bind(
    cx: Context,
    function: ast.FunctionDef | ast.Lambda,
    args: list[Value],
    keywords: Keywords,
    default: Callable[[str], Value | None],
) -> Keywords:
    """Match arguments to parameters as Python does. Where that fails, Python itself will say so."""
    spec, title = function.args, getattr(function, "name", "lambda")
    title = title.replace("_", ".", 1) if cx.frame.function is None else title
    mismatch = Unsupported(f"`{title}` is not compiled with these arguments")
    positional = [a.arg for a in spec.posonlyargs + spec.args]
    named = [a.arg for a in spec.args + spec.kwonlyargs]
    bound = dict(zip(positional, args, strict=False))
    extra = {key: value for key, value in keywords.items() if key not in named}
    if (args[len(positional) :] and not spec.vararg) or (extra and not spec.kwarg) or bound.keys() & keywords:
        raise mismatch
    bound |= {key: value for key, value in keywords.items() if key in named}
    for name in positional + named:
        if (value := bound.get(name) or default(name)) is None:
            raise mismatch
        bound[name] = value
    if spec.vararg:
        bound[spec.vararg.arg] = pack(*args[len(positional) :])
    if spec.kwarg:
        bound[spec.kwarg.arg] = containers.make(cx, dict, tuple(extra.values()), tuple(extra))
    return bound


def _folds(callee: Any, args: list[Value]) -> bool:
    if any(callee is function for function in _FOLDED):
        return True
    numbers = all(isinstance(arg, Scalar) for arg in args)
    if isinstance(callee, np.ufunc):
        wide = all(arg.expr.type.dtype.itemsize > 2 for arg in args if isinstance(arg, Scalar))
        return numbers and wide and callee.nout == 1 and len(args) == callee.nin
    if isinstance(callee, type):
        return any(callee is t.python for t in TYPES) and all(
            isinstance(arg, Scalar | Static) for arg in args
        )
    is_pure = getattr(callee, "__module__", None) == "math" and not isinstance(callee, FunctionType)
    return is_pure and numbers and callee.__name__ not in ("factorial", "comb", "perm")
