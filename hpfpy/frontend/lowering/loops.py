"""Lowering `for` loops, unrolled or not."""

import ast
from abc import abstractmethod
from collections.abc import Callable
from dataclasses import replace

from hpfpy.frontend.directives.nodes import Directive, Independent, OnHome
from hpfpy.frontend.lowering import boxing, control, sequences
from hpfpy.frontend.lowering.handoffs import BREAK, Handoffs
from hpfpy.frontend.lowering.liveness import Names, assigned, has_jumps, used
from hpfpy.frontend.lowering.normalize import own_nodes
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    Array,
    Items,
    Object,
    Retry,
    Sequence,
    Suspend,
    Unreachable,
    Unsupported,
    Value,
    demand_types,
    number,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import For, Load, Python, Var, While
from hpfpy.ir.operations import UFUNCS
from hpfpy.ir.types import BOOL

# A constant range is unrolled if it is this short, and its body times its length has this many syntax nodes.
MAX_UNROLLED_RANGE, MAX_UNROLLED_NODES = 16, 2500


class Loops(Handoffs):
    @abstractmethod
    def store(self, target: ast.expr, value: Value) -> None: ...

    @abstractmethod
    def suite(self, statements: list[ast.stmt]) -> None: ...

    def _directives(self, node: ast.stmt) -> tuple[Directive, ...]:
        return self.frame.definition.unit.directives.get(node, ())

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

        unroll = 0 if independent or has_jumps(node.body) else self._unroll_limit(node, iterable)
        if self.iterate(iterable, body, node, self._live(node), unroll):
            loop = self.build.block[-1]
            assert isinstance(loop, For)
            self.build.block[-1] = replace(loop, asserted=bool(independent), home=next(iter(homes), None))

    def _unroll_limit(self, node: ast.For, iterable: Value) -> int:
        """Unrolling pays where it makes subscripts or items constant, or lets a chain of arrays fuse."""
        if self.frame.function is None or not _counts(iterable):
            return sequences.MAX_UNROLL
        repeats = isinstance(iterable, Sequence) and iterable.spelled[0] == "range"
        if repeats and not assigned(node.target) & used(*node.body) and not _is_pointwise(node.body):
            return 0
        return min(MAX_UNROLLED_RANGE, MAX_UNROLLED_NODES // sum(1 for _ in ast.walk(node)))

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
        node: ast.For | ast.comprehension,
        live: tuple[Names, Names],
        unroll: int,
    ) -> bool:
        """Lower a loop, unrolled if it has at most `unroll` iterations. Return whether it became a `For`."""
        build, frame, span = self.build, self.frame, self.build.span
        written = assigned(node) if isinstance(node, ast.For) else assigned(node.target) | live[0]
        demand_types(*[iterable] * isinstance(iterable, Object))
        sequence = sequences.as_sequence(build, iterable, frame)
        if sequence is None:
            iterator = Object(self.python.helper("iterate", iterable), known=True)

            def advance() -> None:
                item = self.python.helper("advance", iterator)
                exhausted = build.host(Python("__0 is rt.UNBOUND", (item,)), "exhausted", BOOL)
                self.jump_if(exhausted, BREAK)
                body(Object(item))

            build.emit(While(control.loop(build, frame, written, live, (), advance)[0], span))
            return False
        length = algebra.constant(build.assumptions.canonical(sequence.length))
        if length is not None and length <= unroll and not build.is_large:
            for k in range(length):
                build.span = span
                body(sequence.item(algebra.integer(k)))
                _check_unchanged(build, iterable)
            return False
        counts = sequence.spelled[0] == "range" and sequence.spelled[1][2] == number(1)
        start = sequences.first_of(sequence) if counts else algebra.ZERO
        hint = next((n.id for n in ast.walk(node.target) if isinstance(n, ast.Name) and counts), "k")
        index = build.counter(hint.lstrip("_") or "step", algebra.is_nonnegative(start))
        stop = algebra.add(start, sequence.length)
        facts = (algebra.le(start, index), algebra.lt(index, stop))
        block, _ = control.loop(
            build, frame, written, live, facts, lambda: body(sequence.item(algebra.sub(index, start))), index
        )
        build.emit(For(index, start, stop, block, span))
        return True


def _check_unchanged(build: Builder, iterable: Value) -> None:
    """A list that grows while it is walked must be walked by Python."""
    if isinstance(iterable, Sequence):
        for part in iterable.spelled[1]:
            _check_unchanged(build, part)
    elif isinstance(iterable, Items) and iterable.site is not None:
        now = boxing.current(build, iterable)
        if now.container if isinstance(now, Object) else iterable.home and now != iterable:
            raise Retry(("object", iterable.site, True))


def _is_pointwise(body: list[ast.stmt]) -> bool:
    """Whether the statements only rebind names, with no subscripts and no calls but of NumPy's ufuncs."""
    inside = list(own_nodes(*body))
    called = (ast.unparse(node.func) for node in inside if isinstance(node, ast.Call))
    plain = all(isinstance(statement, ast.Assign | ast.AugAssign) for statement in body)
    return (
        plain
        and not any(isinstance(node, ast.Subscript | ast.MatMult) for node in inside)
        and all(name.removeprefix("np.") in UFUNCS for name in called)
    )


def _counts(iterable: Value) -> bool:
    """Whether the items are those of a range, or of an array that is not constant."""
    if isinstance(iterable, Sequence):
        return iterable.spelled[0] == "range" or any(map(_counts, iterable.spelled[1][:1]))
    return isinstance(iterable, Array) and iterable.buffer.values is None
