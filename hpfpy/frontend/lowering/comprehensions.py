"""Comprehensions: unrolled, folded into the call that consumes them, or filling a Python list."""

import ast
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from hpfpy.frontend.lowering import boxing, control, sequences
from hpfpy.frontend.lowering.definitions import Frame
from hpfpy.frontend.lowering.liveness import Names
from hpfpy.frontend.lowering.loops import Loops
from hpfpy.frontend.numpy import arrays
from hpfpy.frontend.symbolic.values import (
    Array,
    Items,
    Object,
    Scalar,
    Sequence,
    Static,
    Suspend,
    Unsupported,
    Value,
    demand_types,
    lift,
    number,
    pack,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Const, Expr, Host, Python

Comprehension = ast.ListComp | ast.GeneratorExp | ast.DictComp
Given = dict[ast.AST, Value]
_TOTAL = "__total"
_STARTS: dict[Any, Any] = {sum: 0, any: False, all: True}
_STACKING = (np.array, np.asarray, np.stack)


class _Otherwise(Exception):
    """This way of lowering the comprehension does not apply."""


class Comprehensions(Loops):
    def comprehension(self, node: Comprehension) -> Value:
        try:
            with self.build.attempt():
                # As in Python, this is evaluated outside; so the statement can wait for its type.
                source = node.generators[0].iter
                given: Given = {source: self.evaluate(source)}
                try:
                    return self._unrolled(node, given)
                except _Otherwise:
                    return self._listed(node, given)
        except Unsupported as problem:
            return self.interpret_expression(node, str(problem))

    @contextmanager
    def _scope(self, given: Given) -> Iterator[Frame]:
        outer = self.frame
        inner = Frame(outer.definition, outer.function, {}, outer, outer.caller, given=given)
        with self.build.attempt(_Otherwise, Suspend), self.inside(inner):
            yield inner

    def _generate(
        self, clauses: list[ast.comprehension], tests: list[ast.expr], visit: Callable[[], None]
    ) -> None:
        """Lower the loops and conditions around `visit`."""
        carried: Names = frozenset({_TOTAL} & self.frame.env.keys())
        if tests:
            condition = self.truth(self.deferred(tests[0], own_scope=True))
            arms = (lambda: self._generate(clauses, tests[1:], visit), lambda: None)
            control.branch(self.build, self.frame, condition, arms, carried)
        elif clauses:

            def body(item: Value) -> None:
                # What Python hands out is unpacked by Python, since nothing here can wait for its type.
                if isinstance(item, Object) and not isinstance(clauses[0].target, ast.Name):
                    item = replace(item, known=True)
                self.store(clauses[0].target, item)
                self._generate(clauses[1:], clauses[0].ifs, visit)

            self.iterate(
                self.evaluate(clauses[0].iter), body, clauses[0], (carried, carried), sequences.MAX_UNROLL
            )
        else:
            visit()

    def _element(self, node: Comprehension) -> Value:
        elements = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
        parts = [self.build.settle(self.deferred(element, own_scope=True)) for element in elements]
        return pack(*parts) if parts[1:] else parts[0]

    def _unrolled(self, node: Comprehension, given: Given) -> Value:
        items: list[Value] = []
        block = self.build.block

        def visit() -> None:
            if self.build.block is not block:
                raise _Otherwise
            items.append(self._element(node))

        with self._scope(given):
            self._generate(node.generators, [], visit)
        if isinstance(node, ast.DictComp):
            return self.mapping([(p.items[0], p.items[1]) for p in items if isinstance(p, Items)], node)
        if isinstance(node, ast.GeneratorExp):
            return pack(*items)
        return boxing.container(self.build, list, tuple(items), (), self.site(node))

    def _listed(self, node: Comprehension, given: Given) -> Value:
        build = self.build
        listed = build.host(Python("[]"), build.target)

        def visit() -> None:
            item = boxing.box(build, self._element(node))
            build.emit(Host((), Python("__0.append(__1)", (listed, item)), build.span))

        with self._scope(given):
            self._generate(node.generators, [], visit)
        if isinstance(node, ast.DictComp):
            listed = build.host(Python("{key: value for key, value in __0}", (listed,)), build.target)
        return Object(listed, known=True, container=True)

    def folded(self, function: Value, node: ast.expr) -> Value | None:
        if not isinstance(function, Static) or not isinstance(node, ast.ListComp | ast.GeneratorExp):
            return None
        callee = next((f for f in (*_STARTS, min, max, *_STACKING) if f is function.value), None)
        if callee is None or node in self.frame.given or self.frame.function is None:
            return None
        for way in (self._stacked,) if callee in _STACKING else (self._accumulated, self._peeled):
            try:
                with self._scope(self.frame.given):
                    return way(callee, node)
            except (_Otherwise, Unsupported, Suspend):
                continue
        return None

    def _combine(self, callee: Any, item: Value) -> None:
        total = self.frame.env[_TOTAL]
        demand_types(total, item)
        if callee is sum:
            total = self.operate(ast.Add, total, item)
        elif callee in (any, all):
            total = Scalar(
                (algebra.either if callee is any else algebra.both)(self.truth(total), self.truth(item))
            )
        else:
            total = self.apply(Static(callee), [total, item], {})
        control.bind(self.build, self.frame, _TOTAL, total)

    def _accumulated(self, callee: Any, node: ast.ListComp | ast.GeneratorExp) -> Value:
        """Numbers are added to a variable, under any loops and conditions."""

        def visit() -> None:
            if not isinstance(item := self.evaluate(node.elt), Scalar):
                raise _Otherwise
            self._combine(callee, item)

        if callee not in _STARTS:
            raise _Otherwise
        self.frame.env[_TOTAL] = lift(_STARTS[callee])
        self._generate(node.generators, [], visit)
        return self.frame.env[_TOTAL]

    def _long_sequence(self, node: ast.ListComp | ast.GeneratorExp) -> Sequence:
        """What a lone `for` walks, if that is too long to unroll and so has a first item."""
        clause, *others = node.generators
        if others or clause.ifs:
            raise _Otherwise
        sequence = sequences.as_sequence(self.build, self.evaluate(clause.iter), self.frame)
        if sequence is None or not self.build.holds(algebra.lt(0, sequence.length)):
            raise _Otherwise
        length = self.build.assumptions.canonical(sequence.length)
        if isinstance(length, Const) and length.value <= sequences.MAX_UNROLL:
            raise _Otherwise
        return sequence

    def _after_first(
        self, sequence: Sequence, clause: ast.comprehension, visit: Callable[[Expr], None]
    ) -> None:
        def body(position: Value) -> None:
            assert isinstance(position, Scalar)
            self.store(clause.target, sequence.item(position.expr))
            visit(position.expr)

        carried = frozenset({_TOTAL} & self.frame.env.keys())
        rest = sequences.make_range(self.build, number(1), number(sequence.length))
        self.iterate(rest, body, clause, (carried, carried), 0)

    def _peeled(self, callee: Any, node: ast.ListComp | ast.GeneratorExp) -> Value:
        """The first item gives the total its type and shape."""
        sequence, clause = self._long_sequence(node), node.generators[0]
        self.store(clause.target, sequence.item(algebra.ZERO))
        first = self.build.settle(self.evaluate(node.elt))
        self.frame.env[_TOTAL] = lift(_STARTS[callee]) if callee in _STARTS else first
        self._combine(callee, first)
        self._after_first(sequence, clause, lambda _: self._combine(callee, self.evaluate(node.elt)))
        return self.frame.env[_TOTAL]

    def _stacked(self, callee: Any, node: ast.ListComp | ast.GeneratorExp) -> Value:
        """The items are stored into an array, which the first gives its type and shape."""
        build, sequence, clause = self.build, self._long_sequence(node), node.generators[0]

        def row() -> Array:
            return arrays.as_array(build, self.folded(Static(callee), node.elt) or self.evaluate(node.elt))

        def put(position: Expr, item: Array) -> None:
            if (item.element, item.ndim) != (first.element, first.ndim):
                raise _Otherwise
            for a, b in zip(item.shape, first.shape, strict=True):
                arrays.match_extents(build, a, b, "all input arrays must have the same shape")
            build.forall(first.shape, lambda at: build.store(result, (position, *at), item.at(at)))

        self.store(clause.target, sequence.item(algebra.ZERO))
        first = row()
        result = build.allocate((sequence.length, *first.shape), first.element)
        put(algebra.ZERO, first)
        self._after_first(sequence, clause, lambda position: put(position, row()))
        return result
