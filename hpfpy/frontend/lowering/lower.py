"""The front end's entry: from a step of a running function to the IR of the stretch that starts there."""

import ast
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from hpfpy.frontend.annotations import declared
from hpfpy.frontend.lowering import (
    appending,
    bins,
    calls,
    copies,
    exits,
    expressions,
    forks,
    operators,
    statements,
    stretch,
    work,
)
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.lowering.definitions import unit_of
from hpfpy.frontend.lowering.mappings import Mappings
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import Array, Retry, Unreachable, Value
from hpfpy.ir import algebra, walk
from hpfpy.ir.nodes import Alloc, Expr, Function, Var
from hpfpy_runtime.calls.inputs import Input
from hpfpy_runtime.calls.mirrors import Overlap
from hpfpy_runtime.calls.versions import Exit, Request


@dataclass(frozen=True)
class Stretch:
    """`function` takes the parts that the `inputs` give.

    `work` is None if it does nothing worth compiling. `largest`, `guesses` and `size` are as in `rt.Version`.

    It `is_whole` if it is all of a call, and `appends` if it adds to Python's lists, or draws, as it goes. If
    it `recurs`, Python may enter it again and again, with other sizes each time.
    """

    function: Function
    inputs: tuple[Input, ...]
    exits: tuple[Exit, ...]
    work: Expr | None
    is_whole: bool = False
    appends: bool = False
    recurs: bool = False
    largest: Expr | None = None
    guesses: bool = False
    size: int = 0
    is_declared: bool = False
    is_alone: bool = False


class _Lowering(Context):
    evaluate = expressions.evaluate
    truth = operators.truth
    apply = calls.apply
    library = calls.library
    store = statements.store

    def suite(self, body: list[ast.stmt]) -> None:
        if self.frame is self.root:
            stretch.lower_suite(self, body)
            return
        for k, statement in enumerate(body):
            with statements.watched(self, statement):
                statements.begin(self, statement)
                if forks.lower(self, body[k:]):
                    return
                statements.lower(self, statement)

    def open(self, before: int) -> None:
        Mappings(self).open(before)


def lower(request: Request) -> Stretch:
    """Raises CompileError for a wrong directive."""
    hosted: dict[Hashable, str] = {}
    while True:
        try:
            return _attempt(request, hosted)
        except Retry as retry:
            assert retry.site not in hosted
            hosted[retry.site] = retry.reason
        except Overlap:
            continue


def _attempt(request: Request, hosted: dict[Hashable, str]) -> Stretch:
    unit = unit_of(request.unit)
    root = unit.root(request.address, request.is_main)
    build = Builder(unit.span(root.node), hosted, request.cautious)
    build.is_local, build.is_repeated = request.is_local, request.is_shortcut
    span, cx = build.span, _Lowering(build, request, root)
    build.would_lose, build.action = partial(exits.would_be_missed, cx), partial(cx.reader.ask, "action", 0)
    if request.position == 0 and request.is_declared and isinstance(root.node, ast.FunctionDef):
        _receive_annotated(cx, root.node)
    with suppress(Unreachable):
        stretch.lower_from(cx, request.position)
    appending.require_left_alone(cx, tuple(build.block))
    body, parameters = (
        walk.rewrite_block(tuple(build.block), walk.replacing(build.assumptions.equal)),
        cx.reader.parameters,
    )
    function = Function(
        getattr(root.node, "name", "script" if isinstance(root.node, ast.Module) else "function"),
        tuple(parameters),
        build.assumptions.essential_guards(),
        body,
        frozenset(build.reducible),
        {name: build.stems[name] for name in build.born.keys() - {p.name for p in parameters}},
        span,
    )
    estimate, largest, guesses = work.estimate(build, parameters, body, request.is_shortcut)
    estimate = bins.net_work(cx, copies.net_work(cx, body, estimate))
    ends = (root.steps.nodes[taken.position] for taken in cx.exits)
    is_whole = (
        request.position == 0
        and request.address != (0, 0)
        and all(isinstance(end, ast.Return) for end in ends)
    )
    appends = bool(cx.appended) or build.draws
    recurs = not (is_whole and request.is_declared)
    inputs, size = tuple(cx.reader.log), sum(isinstance(s, Alloc) for s in walk.statements(body))
    return Stretch(
        function,
        inputs,
        tuple(cx.exits),
        estimate,
        is_whole,
        appends,
        recurs,
        largest,
        guesses,
        size,
        request.is_declared,
        request.is_alone,
    )


def _receive_annotated(cx: Context, node: ast.FunctionDef) -> None:
    """Extents of one name in the annotations are one extent."""
    named: dict[object, Expr] = {}
    for name, declaration in declared(cx.definition.unit.source, node).items():
        extents = declaration.extents or ()
        value: Value | None = (
            cx.reader.value("variable", name, None, name, extents=extents) if extents else None
        )
        for label, extent in zip(extents, value.shape if isinstance(value, Array) else (), strict=False):
            meant = algebra.integer(label) if isinstance(label, int) else named.setdefault(label, extent)
            if label is not None and meant != extent and isinstance(extent, Var):
                cx.build.assumptions.unify(extent, meant)
