"""Tuples, lists, ranges and whatever else can be counted through."""

import ast
from collections.abc import Callable
from dataclasses import replace

from hpfpy.frontend.lowering import boxing, control
from hpfpy.frontend.lowering.definitions import Frame
from hpfpy.frontend.numpy import arrays, indexing, scalars
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    Array,
    Items,
    Scalar,
    Selection,
    Sequence,
    Static,
    Unsupported,
    Value,
    demand_types,
    is_static,
    lift,
    number,
    pack,
    static,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Expr

# The most iterations that are ever unrolled, and the longest tuple that is built item by item.
MAX_UNROLL = 64


def _pick(build: Builder, frame: Frame | None, items: tuple[Value, ...], index: Expr) -> Value:
    """An item chosen at run time, by an index that is in range."""
    if (known := algebra.constant(index)) is not None or len(items) == 1:
        return boxing.current(build, items[known or 0])
    if all(isinstance(item, Scalar) for item in items):
        chosen = scalars.as_scalar(items[-1])
        for k in reversed(range(len(items) - 1)):
            chosen = scalars.choose(algebra.eq(index, k), scalars.as_scalar(items[k]), chosen)
        return chosen
    rows = [item.items for item in items if isinstance(item, Items) and item.kind is tuple]
    if len(rows) == len(items) and len(set(map(len, rows))) == 1:
        return pack(*(_pick(build, frame, column, index) for column in zip(*rows, strict=True)))
    if frame is None:
        raise Unsupported("a list of unlike items is indexed at run time")
    arms = (lambda: items[0], lambda: _pick(build, frame, items[1:], algebra.sub(index, 1)))
    return control.branch(build, frame, algebra.eq(index, 0), arms)


def as_sequence(build: Builder, value: Value, frame: Frame | None = None) -> Sequence | None:
    match value:
        case Sequence():
            return value
        case Static(str(text)):
            return as_sequence(build, pack(*map(lift, text)), frame)
        case Items() if value.kind is not slice:
            items = tuple(map(lift, value.keys)) if value.kind is dict else value.items
            return Sequence(
                algebra.integer(len(items)), lambda k: _pick(build, frame, items, k), ("iter", (value,))
            )
        case Array() | Selection() if value.ndim:
            array = replace(arrays.as_array(build, value), fresh=False)
            return Sequence(
                array.shape[0], lambda k: indexing.get(build, array, number(k)), ("iter", (array,))
            )
    return None


def unrolled(build: Builder, value: Value, count: int | None = None) -> list[Value]:
    """The items, whose number must be known, or be checked to be `count`."""
    demand_types(*[value] * (not isinstance(value, Items)))
    sequence = as_sequence(build, value)
    length = algebra.constant(build.assumptions.canonical(sequence.length)) if sequence else None
    if sequence and count is not None:
        if not build.assumptions.unify(sequence.length, algebra.integer(count)):
            message = f"wrong number of values to unpack (expected {count})"
            if length is not None:
                raise build.fail("ValueError", message)
            build.require(algebra.eq(sequence.length, count), "ValueError", message)
        length = count
    if sequence is None or length is None or (length > MAX_UNROLL and not isinstance(value, Items)):
        raise Unsupported("the number of items is not known until run time")
    return [sequence.item(algebra.integer(k)) for k in range(length)]


def make_range(build: Builder, *args: Value) -> Sequence:
    if not 1 <= len(args) <= 3:
        raise Unsupported("`range` takes one to three arguments")
    bounds = [build.let(scalars.as_integer(arg), "bound") for arg in args]
    start, stop, step = (
        (algebra.ZERO, *bounds, algebra.ONE)[:3] if len(args) == 1 else (*bounds, algebra.ONE)[:3]
    )
    build.require(algebra.compare("not_equal", step, 0), "ValueError", "range() arg 3 must not be zero")
    up = algebra.floordiv(algebra.add(algebra.sub(stop, start), step, -1), step)
    down = algebra.floordiv(
        algebra.sub(algebra.sub(start, stop), algebra.add(step, 1)), algebra.mul(step, -1)
    )
    length = build.choose(algebra.lt(0, step), up, down)
    spelled = ("range", tuple(map(number, (start, stop, step))))
    return Sequence(length, lambda k: number(algebra.add(start, algebra.mul(k, step))), spelled)


def _required(build: Builder, frame: Frame, value: Value) -> Sequence:
    demand_types(*[value] * (not isinstance(value, Items)))
    if (sequence := as_sequence(build, value, frame)) is None:
        raise Unsupported("a Python object is iterated over")
    return sequence


def make_enumerate(build: Builder, frame: Frame, iterable: Value, start: Value | None = None) -> Sequence:
    inner, first = _required(build, frame, iterable), build.let(scalars.as_integer(start or number(0)))
    spelled = ("enumerate", (iterable, number(first)))
    return Sequence(inner.length, lambda k: pack(number(algebra.add(k, first)), inner.item(k)), spelled)


def make_reversed(build: Builder, frame: Frame, iterable: Value, /) -> Sequence:
    inner = _required(build, frame, iterable)
    last = algebra.sub(inner.length, 1)
    return Sequence(inner.length, lambda k: inner.item(algebra.sub(last, k)), ("reversed", (iterable,)))


def make_zip(build: Builder, frame: Frame, *iterables: Value, strict: Value | None = None) -> Sequence:
    inners = [_required(build, frame, iterable) for iterable in iterables]
    length = inners[0].length if inners else algebra.ZERO
    for inner in inners[1:]:
        if strict and static(strict):
            arrays.match_extents(build, length, inner.length, "zip() arguments have different lengths")
        elif not build.assumptions.unify(length, inner.length):
            length = algebra.least(length, inner.length)
    return Sequence(length, lambda k: pack(*(inner.item(k) for inner in inners)), ("zip", iterables))


def _rebuilt(build: Builder, like: Items, items: tuple[Value, ...]) -> Value:
    if like.kind is tuple:
        return pack(*items)
    return boxing.container(build, list, items, (), (build.span, "derived"))


def operate(build: Builder, op: type, operands: tuple[Value, ...]) -> Value | None:
    """Concatenate or repeat tuples and lists."""
    match operands:
        case (Items() as a, Items() as b) if op is ast.Add and a.kind is b.kind and a.kind in (list, tuple):
            return _rebuilt(build, a, a.items + b.items)
        case (Items() as a, Scalar() as n) | (Scalar() as n, Items() as a) if op is ast.Mult and is_static(n):
            if a.kind in (list, tuple) and isinstance(static(n), int) and static(n) <= MAX_UNROLL:
                return _rebuilt(build, a, a.items * static(n))
    return None


def subscript(build: Builder, frame: Frame, base: Items | Sequence, key: Value) -> Value | None:
    if isinstance(base, Items) and base.kind is dict:
        if not is_static(key):
            return None
        if static(key) not in base.keys:
            raise build.fail("KeyError", str(static(key)))
        return boxing.current(build, base.items[base.keys.index(static(key))])
    if isinstance(base, Items) and isinstance(key, Items) and key.kind is slice:
        return _rebuilt(build, base, base.items[static(key)]) if is_static(key) else None
    sequence = as_sequence(build, base, frame)
    if sequence is None or not isinstance(key, Scalar):
        return None
    item: Callable[[Expr], Value] = sequence.item
    index = scalars.as_integer(key)
    length = algebra.size(sequence.length)
    inside = algebra.both(algebra.le(algebra.mul(length, -1), index), algebra.lt(index, length))
    if inside == algebra.FALSE or length == algebra.ZERO:
        raise build.fail("IndexError", "index out of range")
    build.require(inside, "IndexError", "index out of range")
    return item(build.let(build.choose(algebra.le(0, index), index, algebra.add(index, length))))


def first_of(sequence: Sequence) -> Expr:
    """Where a range starts."""
    return scalars.as_integer(sequence.spelled[1][0])
