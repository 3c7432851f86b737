"""Comprehensions: unrolled, or folded into the call that consumes them."""

import ast
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

import numpy as np

from hpfpy.frontend.lowering import containers, control, growing, loops, operators, sequences
from hpfpy.frontend.lowering.context import Context, Frame
from hpfpy.frontend.lowering.control import Flow
from hpfpy.frontend.lowering.liveness import assigned
from hpfpy.frontend.lowering.memory import Location
from hpfpy.frontend.numpy import arrays
from hpfpy.frontend.symbolic.values import (
    Array,
    Items,
    Scalar,
    Sequence,
    Static,
    Unsupported,
    Value,
    leaves,
    lift,
    number,
    pack,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Const, Expr

Comprehension = ast.ListComp | ast.GeneratorExp | ast.DictComp
Listing = ast.ListComp | ast.GeneratorExp
_TOTAL = ".total"
_CHANGING = "an item may change before the list is complete"
_UNCOUNTED = "the length of a comprehension is not known until run time"
_STARTS: dict[Any, Any] = {sum: 0, any: False, all: True}
_STACKING = (np.array, np.asarray, np.stack)


@contextmanager
def _scope(cx: Context, node: Comprehension) -> Iterator[Sequence]:
    """Yields what the first `for` walks, which Python evaluates outside."""
    with cx.attempt():
        first, outer = loops.walked(cx, cx.evaluate(node.generators[0].iter)), cx.frame
        own = assigned(*(clause.target for clause in node.generators)) | {_TOTAL}
        frame = Frame(outer.definition, outer.function, own, outer, outer.caller)
        with cx.inside(frame), cx.seal():
            yield first


def _generate(
    cx: Context,
    clauses: list[ast.comprehension],
    walked: Sequence,
    visit: Callable[[], None],
    limit: int = sequences.MAX_UNROLL,
) -> None:
    """Lower the loops and conditions around `visit`."""
    clause, *inner = clauses
    targets = cx.locations(assigned(*(each.target for each in clauses)))

    def passing(tests: list[ast.expr]) -> None:
        if tests:
            control.branch(
                cx, cx.truth(cx.evaluate(tests[0])), (lambda: passing(tests[1:]), lambda: None), targets
            )
        elif inner:
            _generate(cx, inner, loops.walked(cx, cx.evaluate(inner[0].iter)), visit)
        else:
            visit()

    def body(position: Expr) -> None:
        cx.store(clause.target, walked.item(position))
        passing(clause.ifs)

    if not limit or not loops.unroll(cx, walked, body, limit):
        _roll(cx, clause, walked, targets, body)


def _roll(
    cx: Context,
    clause: ast.comprehension,
    walked: Sequence,
    targets: frozenset[Location],
    body: Callable[[Expr], None],
) -> None:
    flow = Flow(targets | {cx.locate(_TOTAL)}, targets, targets)
    cx.build.emit(loops.roll(cx, clause, walked, flow, body, getattr(clause.target, "id", "k"))[0])


def mapping(cx: Context, pairs: list[tuple[Value, Value]]) -> Value:
    entries = {containers.new_key(cx, key): value for key, value in pairs}
    return containers.make(cx, dict, tuple(entries.values()), tuple(entries))


def _items(cx: Context, node: Comprehension) -> list[Value]:
    items: list[Value] = []
    block = cx.build.block

    def visit() -> None:
        if cx.build.block is not block:
            raise Unsupported(_UNCOUNTED)
        parts = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
        values = [cx.build.settle(cx.evaluate(part)) for part in parts]
        items.append(pack(*values) if values[1:] else values[0])

    with _scope(cx, node) as walked:
        sequences.few(cx.build, walked)
        _generate(cx, node.generators, walked, visit)
    return items


def unrolled(cx: Context, node: ast.ListComp | ast.DictComp) -> Value:
    try:
        items = _items(cx, node)
    except Unsupported as problem:
        is_inner = cx.frame.function is not None and (cx.loops or cx.frame is not cx.root)
        if (
            str(problem) != _UNCOUNTED
            or not is_inner
            or isinstance(node, ast.DictComp)
            or node.generators[1:]
        ):
            raise
        return _grown(cx, node)
    if isinstance(node, ast.DictComp):
        return mapping(cx, [(pair.items[0], pair.items[1]) for pair in items if isinstance(pair, Items)])
    return containers.make(cx, list, tuple(items))


def _grown(cx: Context, node: ast.ListComp) -> Value:
    made, site = containers.make(cx, list, ()), ("dtype", cx.inlining, node.lineno, node.col_offset)
    with _scope(cx, node) as walked, growing.reserved(cx, Counter([made]), walked.length, site):
        _generate(cx, node.generators, walked, lambda: growing.append(cx, made, cx.evaluate(node.elt)), 0)
    return made


def generated(cx: Context, node: ast.expr) -> Value:
    """The value of what is about to be walked to its end, which may therefore be a generator expression."""
    return pack(*_items(cx, node)) if isinstance(node, ast.GeneratorExp) else cx.evaluate(node)


def consumed(cx: Context, call: ast.Call) -> Value | None:
    """The value of a call whose one argument is a comprehension, if that needs no list."""
    if len(call.args) != 1 or call.keywords or not isinstance(node := call.args[0], Listing):
        return None
    if not isinstance(call.func, ast.Name) and not isinstance(getattr(call.func, "value", None), ast.Name):
        return None
    try:
        with cx.attempt():
            function = cx.evaluate(call.func)
    except Unsupported:
        return None
    known = (*_STARTS, min, max, tuple, list, *(_STACKING if isinstance(node, ast.ListComp) else ()))
    callee = next((f for f in known if isinstance(function, Static) and f is function.value), None)
    if callee is None:
        return None
    if cx.frame.function is not None and (value := _folded(cx, callee, node)):
        return value
    if isinstance(node, ast.GeneratorExp) and callee in (any, all) and cx.frame.function is not None:
        raise Unsupported(f"`{callee.__name__}` stops early")
    return cx.apply(function, [generated(cx, node)], {})


def _folded(cx: Context, callee: Any, node: Listing) -> Value | None:
    for way in (
        [_stacked] if callee in _STACKING else [] if callee in (tuple, list) else [_accumulated, _peeled]
    ):
        with suppress(Unsupported), _scope(cx, node) as walked:
            return way(cx, callee, node, walked)
    return None


def _combine(cx: Context, callee: Any, item: Value) -> None:
    total = cx.memory.env[at := cx.locate(_TOTAL)]
    if callee is sum:
        total = operators.operate(cx, ast.Add, total, item)
    elif callee in (any, all):
        total = Scalar((algebra.either if callee is any else algebra.both)(cx.truth(total), cx.truth(item)))
    else:
        total = cx.apply(Static(callee), [total, item], {})
    cx.memory.bind(at, total)


def _accumulated(cx: Context, callee: Any, node: Listing, walked: Sequence) -> Value:
    """Numbers are added to a variable, under any loops and conditions."""
    at = cx.locate(_TOTAL)

    def add() -> None:
        if not isinstance(item := cx.evaluate(node.elt), Scalar):
            raise Unsupported("the items are not numbers")
        _combine(cx, callee, item)

    def add_unless_decided() -> None:
        undecided = cx.truth(cx.memory.env[at])
        control.branch(cx, algebra.negate(undecided) if callee is any else undecided, (add, lambda: None))

    stops = callee is not sum and isinstance(node, ast.GeneratorExp)
    if callee not in _STARTS or (stops and (node.generators[1:] or node.generators[0].ifs)):
        raise Unsupported("there is no value to start from")
    cx.memory.env[at] = lift(_STARTS[callee])
    _generate(cx, node.generators, walked, add_unless_decided if stops else add)
    return cx.memory.env[at]


def _first(cx: Context, node: Listing, walked: Sequence) -> None:
    """Bind the first item of a lone `for` that is too long to unroll."""
    length = cx.build.assumptions.canonical(walked.length)
    is_short = isinstance(length, Const) and length.value <= sequences.MAX_UNROLL
    if node.generators[1:] or node.generators[0].ifs or is_short or not cx.build.holds(algebra.lt(0, length)):
        raise Unsupported("there may be no first item")
    cx.store(node.generators[0].target, walked.item(algebra.ZERO))


def _after_first(cx: Context, node: Listing, walked: Sequence, visit: Callable[[Expr], None]) -> None:
    clause = node.generators[0]

    def body(taken: Expr) -> None:
        cx.store(clause.target, walked.item(position := algebra.add(taken, 1)))
        visit(position)

    rest = sequences.make_range(cx.build, number(1), number(walked.length))
    _roll(cx, clause, rest, cx.locations(assigned(clause.target)), body)


def _is_borrowed(cx: Context, item: Value) -> bool:
    """Whether it holds an array that other code can change."""
    return any(isinstance(part, Array) and not part.fresh for part in leaves(containers.plain(cx, item)))


def _peeled(cx: Context, callee: Any, node: Listing, walked: Sequence) -> Value:
    """The first item gives the total its type and shape."""
    if callee in (any, all):
        raise Unsupported(f"`{callee.__name__}` stops early")
    effects = cx.build.effects

    def item() -> Value:
        value = cx.evaluate(node.elt)
        if isinstance(node, ast.ListComp) and _is_borrowed(cx, value) and cx.build.effects != effects:
            raise Unsupported(_CHANGING)
        return value

    _first(cx, node, walked)
    first = cx.build.settle(item())
    cx.memory.env[cx.locate(_TOTAL)] = lift(0) if callee is sum else first
    _combine(cx, callee, first)
    _after_first(cx, node, walked, lambda _: _combine(cx, callee, item()))
    return cx.memory.env[cx.locate(_TOTAL)]


def _stacked(cx: Context, callee: Any, node: Listing, walked: Sequence) -> Value:
    """The items are stored into an array, which the first gives its type and shape."""
    build, effects, borrowed = cx.build, cx.build.effects, list[Value]()

    def row() -> Array:
        inner = _folded(cx, np.array, node.elt) if isinstance(node.elt, ast.ListComp) else None
        item = inner or containers.plain(cx, cx.evaluate(node.elt))
        borrowed.extend([item] * _is_borrowed(cx, item))
        if borrowed and build.effects != effects:
            raise Unsupported(_CHANGING)
        return arrays.as_array(build, item)

    def put(position: Expr, item: Array) -> None:
        if (item.element, item.ndim) != (first.element, first.ndim):
            raise Unsupported("the items differ in type")
        for a, b in zip(item.shape, first.shape, strict=True):
            arrays.match_extents(build, a, b, "all input arrays must have the same shape")
        build.forall(first.shape, lambda at: build.store(result, (position, *at), item.at(at)))

    _first(cx, node, walked)
    first = row()
    result = build.allocate((walked.length, *first.shape), first.element)
    put(algebra.ZERO, first)
    _after_first(cx, node, walked, lambda position: put(position, row()))
    return replace(result, fresh=False) if borrowed else result  # It stands for them in an outer list.
