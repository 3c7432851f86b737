"""Tuples, lists, ranges and whatever else can be counted through."""

from dataclasses import replace

from hpfpy.frontend.numpy import arrays, indexing, scalars
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    Array,
    Items,
    Scalar,
    Selection,
    Sequence,
    Static,
    Suspend,
    Unsupported,
    Value,
    lift,
    number,
    pack,
    static,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Expr

# The most iterations that are ever unrolled, and the longest tuple that is built item by item.
MAX_UNROLL, MAX_AXES = 64, 4
ITERATORS = ("enumerate", "zip", "reversed", "product", "combinations")


def pick(build: Builder, items: tuple[Value, ...], index: Expr) -> Value:
    """An item chosen by an index that is in range."""
    if (known := algebra.constant(index)) is not None or len(items) == 1:
        return items[known or 0]
    if items and all(isinstance(item, Scalar) for item in items):
        chosen = scalars.as_scalar(items[-1])
        for k in reversed(range(len(items) - 1)):
            chosen = scalars.choose(algebra.eq(index, k), scalars.as_scalar(items[k]), chosen)
        for item in items:
            scalars.require_exact(build, scalars.as_scalar(item), chosen.expr.type)
        return chosen
    rows = [item.items for item in items if isinstance(item, Items) and item.kind is tuple]
    if len(rows) == len(items) and len(set(map(len, rows))) == 1:
        return pack(*(pick(build, column, index) for column in zip(*rows, strict=True)))
    raise Unsupported("a list of more than numbers is subscripted by what only the run tells")


def as_sequence(build: Builder, value: Value) -> Sequence | None:
    match value:
        case Sequence():
            return value
        case Static(str(text)):
            return as_sequence(build, pack(*map(lift, text)))
        case Items() if value.kind is not slice:
            items = tuple(map(lift, value.keys)) if value.kind is dict else value.items
            return Sequence(algebra.integer(len(items)), lambda k: pick(build, items, k), ("iter", (value,)))
        case Array() | Selection() if value.ndim:
            array = replace(arrays.as_array(build, value), fresh=False)
            return Sequence(
                array.shape[0], lambda k: indexing.get(build, array, number(k)), ("iter", (array,))
            )
    return None


def unrolled(build: Builder, value: Value, count: int | None = None) -> list[Value]:
    """The items, whose number must be known, or be checked to be `count`."""
    sequence = as_sequence(build, value)
    length = algebra.constant(build.assumptions.canonical(sequence.length)) if sequence else None
    if sequence and count is not None:
        if not build.assumptions.unify(sequence.length, algebra.integer(count)):
            message = f"wrong number of values to unpack (expected {count})"
            if length is not None:
                raise build.fail("ValueError", message)
            build.require(algebra.eq(sequence.length, count), "ValueError", message)
        length = count
    elif sequence and isinstance(value, Array):
        length = few(build, sequence)
    if sequence is None or length is None or (length > MAX_UNROLL and not isinstance(value, Items)):
        raise (Suspend if sequence else Unsupported)("the number of items is not known until run time")
    return [sequence.item(algebra.integer(k)) for k in range(length)]


def few(build: Builder, sequence: Sequence) -> int | None:
    """Its length, which becomes a constant if it is as short as the coordinates in `a[tuple(points.T)]`."""
    is_short = build.assumptions.on_entry(algebra.le(sequence.length, MAX_AXES))
    return algebra.constant(
        (build.assumptions.pin if is_short else build.assumptions.canonical)(sequence.length)
    )


def make_range(build: Builder, *args: Value) -> Sequence:
    if not 1 <= len(args) <= 3:
        raise Unsupported("`range` takes one to three arguments")
    bounds = [build.let(scalars.as_integer(arg), "bound") for arg in args]
    start, stop, step = (
        (algebra.ZERO, *bounds, algebra.ONE)[:3] if len(args) == 1 else (*bounds, algebra.ONE)[:3]
    )
    build.require(algebra.compare("not_equal", step, 0), "ValueError", "range() arg 3 must not be zero")
    if abs(algebra.constant(step) or 2**31) >= 2**31:  # Only long strides can cross so wide a range.
        fits = algebra.both(algebra.lt(-(2**62), span := algebra.sub(stop, start)), algebra.lt(span, 2**62))
        if build.assumptions.on_entry(fits) is not None and not build.assumptions.holds(fits):
            raise Unsupported("a range is wider than 64 bits can count")
    up = algebra.floordiv(algebra.add(algebra.sub(stop, start), step, -1), step)
    down = algebra.floordiv(
        algebra.sub(algebra.sub(start, stop), algebra.add(step, 1)), algebra.mul(step, -1)
    )
    length = build.choose(algebra.lt(0, step), up, down)
    spelled = ("range", tuple(map(number, (start, stop, step))))
    return Sequence(length, lambda k: number(algebra.add(start, algebra.mul(k, step))), spelled)


def _required(build: Builder, value: Value) -> Sequence:
    if (sequence := as_sequence(build, value)) is None:
        raise Unsupported("a Python object is iterated over")
    return sequence


def make_enumerate(build: Builder, iterable: Value, start: Value | None = None) -> Sequence:
    inner, first = _required(build, iterable), build.let(scalars.as_integer(start or number(0)))
    spelled = ("enumerate", (iterable, number(first)))
    return Sequence(inner.length, lambda k: pack(number(algebra.add(k, first)), inner.item(k)), spelled)


def make_reversed(build: Builder, iterable: Value, /) -> Sequence:
    if isinstance(iterable, Sequence) and iterable.spelled[0] in ITERATORS:
        raise Unsupported("an iterator is reversed")
    inner = _required(build, iterable)
    last = algebra.sub(inner.length, 1)
    return Sequence(inner.length, lambda k: inner.item(algebra.sub(last, k)), ("reversed", (iterable,)))


def make_zip(build: Builder, *iterables: Value, strict: Value | None = None) -> Sequence:
    inners = [_required(build, iterable) for iterable in iterables]
    length = inners[0].length if inners else algebra.ZERO
    for inner in inners[1:]:
        if strict and static(strict):
            if not build.assumptions.unify(length, inner.length):
                raise Unsupported("`zip` may find different lengths")
        elif not build.assumptions.unify(length, inner.length):
            length = algebra.least(length, inner.length)
    return Sequence(length, lambda k: pack(*(inner.item(k) for inner in inners)), ("zip", iterables))


def _taken_whole(build: Builder, iterable: Value) -> Sequence:
    """As `itertools` has it: later stores do not change the items."""
    if isinstance(iterable, Array) and iterable.ndim == 1:
        iterable = arrays.copy(build, iterable)
    elif not isinstance(iterable, Array) and getattr(iterable, "spelled", [""])[0] not in ("range", "row"):
        raise Unsupported("`itertools` combines more than ranges, arrays and long lists")
    return _required(build, iterable)


def make_combinations(build: Builder, iterable: Value, r: Value) -> Sequence:
    """Pairs, over which a loop must become a nest."""
    items = _taken_whole(build, iterable)
    if type(size := static(r)) is not int or size != 2:
        raise Unsupported("`combinations` is compiled for pairs")

    def item(position: Expr) -> Value:
        raise Unsupported("`combinations` is compiled for a `for` statement with no `break`")

    count = algebra.size(items.length)
    length = algebra.floordiv(algebra.mul(count, algebra.sub(count, 1)), 2)
    return Sequence(length, item, ("combinations", (items, items)))


def after(sequence: Sequence, position: Expr) -> Sequence:
    first = algebra.add(position, 1)
    spelled = ("after", (sequence, number(first)))
    return Sequence(
        algebra.sub(sequence.length, first), lambda k: sequence.item(algebra.add(k, first)), spelled
    )


def make_product(build: Builder, *iterables: Value, repeat: Value | None = None) -> Sequence:
    """A loop over it becomes a nest where it can."""
    if type(times := static(repeat or number(1))) is not int or not iterables or not 0 < times <= MAX_AXES:
        raise Unsupported("a product has no factors, or too many")
    factors = [_taken_whole(build, iterable) for iterable in iterables] * times
    lengths = [algebra.size(factor.length) for factor in factors]

    def item(position: Expr) -> Value:
        parts: list[Value] = []
        for factor, length in zip(factors[:0:-1], lengths[:0:-1], strict=True):
            parts.insert(0, factor.item(algebra.mod(position, length)))
            position = algebra.floordiv(position, length)
        return pack(factors[0].item(position), *parts)

    return Sequence(algebra.product(lengths), item, ("product", tuple(factors)))


def make_ndindex(build: Builder, *shape: Value) -> Sequence:
    extents = shape[0].items if len(shape) == 1 and isinstance(shape[0], Items) else shape
    for extent in extents:
        build.require(
            algebra.le(0, scalars.as_integer(extent)), "ValueError", "negative dimensions are not allowed"
        )
    return make_product(build, *(make_range(build, extent) for extent in extents))


def subscript(build: Builder, sequence: Sequence, key: Value) -> Expr:
    """The position of an item, counted from the front and checked."""
    index, length = scalars.as_integer(key), algebra.size(sequence.length)
    inside = algebra.both(algebra.le(algebra.mul(length, -1), index), algebra.lt(index, length))
    if inside == algebra.FALSE or length == algebra.ZERO:
        raise build.fail("IndexError", "index out of range")
    build.require(inside, "IndexError", "index out of range")
    return build.let(build.choose(algebra.le(0, index), index, algebra.add(index, length)))


def bounds(sequence: Sequence) -> list[Expr]:
    """The start, stop and step of a range."""
    return [scalars.as_integer(part) for part in sequence.spelled[1]]


def _range(start: Expr, stop: Expr) -> Sequence:
    spelled = ("range", tuple(map(number, (start, stop, algebra.ONE))))
    return Sequence(algebra.sub(stop, start), lambda k: number(algebra.add(start, k)), spelled)


def make_walk(build: Builder, positions: Sequence, parts: Value) -> Sequence:
    """The runtime's `Walk`."""

    def item(part: Value, position: Expr) -> Value:
        if isinstance(part, Items):
            return pack(*(item(inner, position) for inner in part.items))
        return _required(build, part).item(position)

    spelled = ("walk", (positions, parts))
    return Sequence(positions.length, lambda k: item(parts, scalars.as_integer(positions.item(k))), spelled)


def _parts(value: Value, length: Expr) -> Value | None:
    """Those of a `Walk` over it, if it is made of arrays and ranges."""
    match value:
        case Array() | Sequence(spelled=("range", _)):
            return value
        case Sequence(spelled=("iter", (Array() as array,))):
            return array
        case Sequence(spelled=("enumerate", (inner, Scalar(first)))):
            return _parts(
                Sequence(length, value.item, ("zip", (_range(first, algebra.add(first, length)), inner))),
                length,
            )
        case Sequence(spelled=("zip", inners)):
            parts = [part for inner in inners if (part := _parts(inner, length))]
            return pack(*parts) if inners and len(parts) == len(inners) else None
    return None


def rest_of(sequence: Sequence, taken: Expr) -> Sequence:
    """What is left of it, for Python to go on with, which it can only if that is a range or a walk."""
    spelled: tuple[str, tuple[Value, ...]]
    match sequence.spelled:
        case ("range", _):
            start, stop, step = bounds(sequence)
            spelled = (
                "range",
                tuple(map(number, (algebra.add(start, algebra.mul(taken, step)), stop, step))),
            )
        case ("walk", (Sequence() as positions, parts)):
            spelled = ("walk", (rest_of(positions, taken), parts))
        case _ if whole := _parts(sequence, sequence.length):
            spelled = ("walk", (_range(taken, sequence.length), whole))
        case _:
            return sequence
    return Sequence(
        algebra.sub(sequence.length, taken), lambda k: sequence.item(algebra.add(k, taken)), spelled
    )
