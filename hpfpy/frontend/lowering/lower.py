"""The front end's entry: from a function and the kinds of its arguments to the IR."""

import ast
from collections.abc import Hashable
from contextlib import suppress
from itertools import chain, repeat

from hpfpy.frontend.annotations import declared
from hpfpy.frontend.lowering import boxing, continuations
from hpfpy.frontend.lowering.definitions import Definition, Frame, definition_of
from hpfpy.frontend.lowering.handoffs import NEXT
from hpfpy.frontend.lowering.normalize import RESULT
from hpfpy.frontend.lowering.scope import Scope
from hpfpy.frontend.lowering.statements import Statements
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    Array,
    Items,
    Object,
    Retry,
    Static,
    Unreachable,
    Value,
    number,
    pack,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Expr, Function, Host, Python, Var
from hpfpy.ir.walk import replacing, rewrite_block
from hpfpy_runtime.calls.versions import Request


def lower(request: Request) -> Function:
    """Raises CompileError for a wrong directive, and Unsupported if the source is not to be had."""
    hosted: frozenset[Hashable] = frozenset()
    while True:
        try:
            return _attempt(request, hosted)
        except Retry as retry:
            assert retry.site not in hosted
            hosted |= {retry.site}


def _attempt(request: Request, hosted: frozenset[Hashable]) -> Function:
    definition = definition_of(request.function)
    definition = definition.unit.at(request.block[0][0]) if request.block else definition
    node = definition.node
    span = definition.unit.source.span(node)
    build = Builder(span, hosted, request.cautious)
    parameters = boxing.Parameters(build, request.description.loans)
    scope = Scope(build, parameters, request.description.fork())
    frame = Frame(definition, Static(request.function, ()), {})
    lowering = Statements(build, scope, frame)
    received = _receive(request, definition, parameters)
    with suppress(Unreachable):
        if request.block is not None:
            _resume(lowering, request, received)
        else:
            frame.env = {name: value for name, value in zip(request.names, received, strict=True) if value}
            _return(build, boxing.box(build, _run(lowering, request), read_only=True))
    body = rewrite_block((*scope.prologue, *build.block), replacing(build.assumptions.equal))
    return Function(
        getattr(node, "name", "function"),
        tuple(parameters.variables),
        tuple(scope.globals),
        build.assumptions.essential_guards(),
        body,
        tuple(dict.fromkeys(build.fallbacks)),
        frozenset(build.reducible),
        {name: build.stems[name] for name in build.born.keys() - {p.name for p in parameters.variables}},
        span,
    )


def _receive(request: Request, definition: Definition, parameters: boxing.Parameters) -> list[Value | None]:
    """Give the arguments their compile-time form. Extents of one name in the annotations are one extent."""
    node, source = definition.node, definition.unit.source
    annotations = declared(source, node) if isinstance(node, ast.FunctionDef) and not request.block else {}
    parts = chain(request.description.parts, repeat(None))
    received: list[Value | None] = []
    named: dict[object, Expr] = {}
    for name, kind in zip(request.names, request.kinds, strict=True):
        extents = (annotations[name].extents or ()) if name in annotations else ()
        received.append(value := parameters.receive(kind, name, parts, extents))
        for label, extent in zip(extents, value.shape if isinstance(value, Array) else (), strict=False):
            meant = algebra.integer(label) if isinstance(label, int) else named.setdefault(label, extent)
            if label is not None and meant != extent and isinstance(extent, Var):
                parameters.build.assumptions.assume_equal(extent, meant)
    return received


def _run(lowering: Statements, request: Request) -> Value:
    frame = lowering.frame
    obstacle = frame.definition.obstacle
    if reason := request.refusal or (obstacle and f"`{request.function.__name__}` uses {obstacle}"):
        arguments = Items(dict, tuple(frame.env.values()), tuple(frame.env))
        site = lowering.python.site(reason, arguments)
        return Object(
            lowering.build.host(boxing.invoke("call.original", site, boxing.box(lowering.build, arguments)))
        )
    lowering.inlining = (frame.definition,)
    return lowering.run(frame)


def _resume(lowering: Statements, request: Request, received: list[Value | None]) -> None:
    assert request.block is not None
    (_, first), names, given, outputs, _, templates = request.block
    build, frame = lowering.build, lowering.frame
    nodes = frame.definition.nodes
    received = [continuations.unpack(lowering, *pair) for pair in zip(templates, received, strict=True)]
    frame.env = {name: value for name, value in zip(names, received, strict=False) if value}
    frame.given = {nodes[k]: value for k, value in zip(given, received[len(names) :], strict=True) if value}
    block = _suite_from(frame.definition, nodes[first])

    def leave(how: int) -> Unreachable:
        values = [
            boxing.current(build, frame.env[n]) if n in frame.env else Object(boxing.UNBOUND) for n in outputs
        ]
        _return(build, boxing.box(build, pack(number(how), *values), read_only=outputs == (RESULT,)))
        return Unreachable()

    lowering.leave, lowering.inlining = leave, (frame.definition,)
    lowering.refusal = request.refusal
    if isinstance(node := nodes[first], ast.expr):
        build.span, lowering.eagerly = frame.span(node), True
        frame.env[RESULT] = lowering.evaluate_or_interpret(node)
    else:
        lowering.open(frame, before=block[0].lineno)
        lowering.suite(block)
    raise leave(NEXT)


def _suite_from(definition: Definition, first: ast.AST) -> list[ast.stmt]:
    """The statements from `first` to the end of its block; none if it is an expression."""
    suites = (getattr(node, field, None) for node in definition.nodes for field in ("body", "orelse"))
    suite = next((suite for suite in suites if isinstance(suite, list) and first in suite), [first])
    return [
        s for s in suite[suite.index(first) :] if isinstance(s, ast.stmt) and not isinstance(s, ast.Return)
    ]


def _return(build: Builder, value: Expr) -> None:
    build.emit(Host((), Python("return __0", (value,)), build.span))
