"""The array primitives: broadcasting, map, store and reduce.

Every operation gets a temporary of its own, so it has read everything before anything is stored.
Later passes remove the temporaries where dependences allow.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from hpfpy.frontend.numpy import scalars
from hpfpy.frontend.numpy.standins import memory_order
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    Array,
    Items,
    Masked,
    Scalar,
    Selection,
    Suspend,
    Unsupported,
    Value,
    axis,
    is_static,
    leaves,
    static,
)
from hpfpy.frontend.symbolic.values import Sequence as Counted
from hpfpy.ir import algebra
from hpfpy.ir.algebra import ONE, ZERO
from hpfpy.ir.nodes import Const, Expr, For, Op, Product
from hpfpy.ir.operations import identity
from hpfpy.ir.types import BOOL, INT, TYPES, Type
from hpfpy.ir.walk import names, subexpressions

Operand = Scalar | Array | Selection
Subscripts = tuple[Expr, ...]
MAX_LITERAL, MAX_WRITTEN_OUT = 256, 4
SUM_BLOCK = 128
"""So many terms NumPy too adds one after another."""
_MISMATCH = "operands could not be broadcast together"


def tabulate(
    build: Builder,
    shape: Subscripts,
    element: Type,
    value: Callable[[Subscripts], Expr],
    order: Sequence[int] | None = None,
) -> Array:
    result = build.allocate(shape, element, order)
    build.forall(shape, lambda at: build.store(result, at, value(at)), order)
    return result


def copy(build: Builder, array: Array, order: Sequence[int] | None = None) -> Array:
    return tabulate(build, array.shape, array.element, array.at, order or memory_order(array))


def undivided(build: Builder, array: Array) -> Array:
    """For reading at random places: a copy, if each would take a division, as in a flattened matrix."""
    divides = any(isinstance(e, Op) and e.name == "remainder" for e in subexpressions(*array.index))
    return copy(build, array) if divides else array


def match_extents(build: Builder, a: Expr, b: Expr, message: str = _MISMATCH) -> None:
    if not build.assumptions.unify(a, b):
        build.require(algebra.eq(algebra.size(a), algebra.size(b)), "ValueError", message)


def common_extent(build: Builder, a: Expr, b: Expr) -> Expr:
    a, b = build.assumptions.canonical(a), build.assumptions.canonical(b)
    if a == b or ONE in (a, b):
        return b if a == ONE else a
    if build.assumptions.unify(a, b):
        return build.assumptions.canonical(a)
    if build.holds(algebra.eq(algebra.size(a), algebra.size(b))):
        return a
    extent = build.choose(algebra.compare("not_equal", a, 1), a, b)
    if extent in (a, b):
        return extent
    build.assign(length := build.counter("n", nonnegative=False), extent)
    return length


def stretch(build: Builder, array: Array, shape: Subscripts, error: str = "ValueError") -> Array:
    """Broadcast to `shape`. An axis of length one stretches, even if only the run shows its length."""
    extra = len(shape) - array.ndim
    subscripts: list[Expr] = []
    for k, extent in enumerate(array.shape):
        wanted, own = (shape[k + extra], axis(k + extra)) if k + extra >= 0 else (ONE, ZERO)
        equal = algebra.eq(algebra.size(extent), algebra.size(wanted))
        if build.assumptions.canonical(extent) == ONE:
            subscripts.append(ZERO)
        elif build.assumptions.unify(extent, wanted) or build.holds(equal):
            subscripts.append(own)
        else:
            build.require(algebra.either(equal, algebra.eq(extent, 1)), error, _MISMATCH)
            moves = build.choose(algebra.compare("not_equal", extent, 1), ONE, ZERO)
            subscripts.append(algebra.mul(own, moves))
    return array.view(shape, tuple(subscripts))


def broadcast(build: Builder, arrays: Sequence[Array], error: str = "ValueError") -> list[Array]:
    ndim = max((array.ndim for array in arrays), default=0)
    shape: list[Expr] = [ONE] * ndim
    for array in arrays:
        for k, extent in enumerate(array.shape, ndim - array.ndim):
            shape[k] = common_extent(build, shape[k], extent)
    return [stretch(build, array, tuple(shape), error) for array in arrays]


def gather_selected(build: Builder, selected: Masked, order: Sequence[int] | None = None) -> Array:
    """A new array of the selected elements, in row-major order."""
    array, mask, first = selected.array, selected.mask, selected.first
    shape = (*array.shape[:first], count(build, mask), *array.shape[first + mask.ndim :])
    packed = build.allocate(shape, array.element, order)
    _pack(build, selected, packed)
    return packed


def _pack(build: Builder, selected: Masked, packed: Array) -> None:
    _walk_selected(build, selected, lambda full, at: build.store(packed, at, selected.array.at(full)))


def select(build: Builder, selected: Masked, order: Sequence[int] | None = None) -> Selection:
    """The selected elements of a new array, in both forms. Whichever goes unused is dead code."""
    packed = replace(gather_selected(build, selected, order), derived=False)
    build.memo["unpacked", packed.buffer] = True
    return Selection(selected.array, selected.mask, selected.first, packed)


def is_unpacked(build: Builder, selection: Selection) -> bool:
    """Whether nothing can have stored into the packed form alone."""
    return ("unpacked", selection.packed.buffer) in build.memo


def _packed(selection: Selection) -> Array:
    return replace(selection.packed, fresh=selection.array.fresh, part=selection.array.part)


def compact(build: Builder, selection: Selection) -> Array:
    """The selection as an ordinary array, which from now on is the only form that counts."""
    build.memo.pop(("unpacked", selection.packed.buffer), None)
    return _packed(selection)


def _walk_selected(build: Builder, selected: Masked, visit: Callable[[Subscripts, Subscripts], None]) -> None:
    """Visit each selected element with its subscripts in the full array and in the packed one."""
    array, mask, first = selected.array, selected.mask, selected.first
    position = build.counter("position")
    build.assign(position, ZERO)
    others = array.shape[:first] + array.shape[first + mask.ndim :]
    known = [int(algebra.constant(build.assumptions.canonical(extent)) or 0) for extent in others]

    def keep(inner: Subscripts) -> None:
        def each(at: Subscripts) -> None:
            visit((*at[:first], *inner, *at[first:]), (*at[:first], position, *at[first:]))

        with build.when(scalars.truth(mask.at(inner))):
            if not 0 < math.prod(known) <= MAX_WRITTEN_OUT:
                build.forall(others, each)
            else:  # Or the work would be split by coordinates, and every thread go through the whole mask.
                for at in itertools.product(*map(range, known)):
                    each(tuple(map(algebra.integer, at)))
            build.assign(position, ONE, "add")

    build.forall(mask.shape, keep, ordered=range(mask.ndim))


def count(build: Builder, mask: Array) -> Expr:
    if (key := ("count", mask)) not in build.memo:
        total = reduce(build, "add", mask, tuple(range(mask.ndim)), INT.strong)
        assert isinstance(total, Scalar)
        build.memo[key] = build.counter("count")
        build.assign(build.memo[key], algebra.cast(total.expr, INT))
        build.at_most[build.memo[key]] = algebra.product(mask.shape)
    counted: Expr = build.memo[key]
    return counted


def as_operand(build: Builder, value: Value) -> Operand:
    if isinstance(value, Selection) and not is_unpacked(build, value):
        return _packed(value)
    if isinstance(value, Scalar | Array | Selection):
        return value
    if isinstance(value, Items) and value.kind in (list, tuple):
        return from_items(build, value, None)
    if isinstance(value, Counted) and value.spelled[0] == "range":
        return tabulate(build, (value.length,), INT, lambda at: scalars.as_integer(value.item(at[0])))
    raise Unsupported("an operand is neither a number nor an array of a compiled dtype")


def as_array(build: Builder, value: Value) -> Array:
    operand = as_operand(build, value)
    if isinstance(operand, Scalar):
        if len({t.name for t in operand.types}) > 1:
            raise Suspend
        return tabulate(build, (), operand.expr.type, lambda _: operand.expr)
    return compact(build, operand) if isinstance(operand, Selection) else operand


def from_items(build: Builder, value: Items, element: Type | None) -> Array:
    """What `np.array` makes of nested lists and tuples of numbers or arrays."""
    parts = [_packed(part) if isinstance(part, Selection) else part for part in leaves(value)]
    if len(parts) > MAX_LITERAL or not all(isinstance(part, Scalar | Array) for part in parts):
        raise Unsupported("a list is too long to compile, or holds more than numbers and arrays")
    dtypes = [t.dtype for p in parts for t in (p.types if isinstance(p, Scalar) else ())]
    dtypes += [p.element.dtype for p in parts if isinstance(p, Array)]
    if element is None and any(isinstance(p, Scalar) and len({t.name for t in p.types}) > 1 for p in parts):
        raise Suspend
    stored = element or Type(np.result_type(*dtypes).name if dtypes else "float64")

    def describe(item: Value) -> tuple[Subscripts, Callable[[Subscripts], Expr]]:
        if isinstance(item, Scalar):
            number = build.let(convert(build, item, stored, as_item=True))
            return (), lambda _: number
        if isinstance(item, Array | Selection):
            array = _packed(item) if isinstance(item, Selection) else item
            return array.shape, lambda at: algebra.cast(array.at(at), stored)
        assert isinstance(item, Items)
        rows = [describe(row) for row in item.items] or [((), lambda _: algebra.cast(ZERO, stored))]
        if item.kind not in (list, tuple) or len({len(shape) for shape, _ in rows}) > 1:
            raise Unsupported("the nested lists are ragged")
        for shape, _ in rows[1:]:
            for a, b in zip(rows[0][0], shape, strict=True):
                match_extents(build, a, b, "setting an array element with a sequence")

        def pick(at: Subscripts) -> Expr:
            chosen = rows[-1][1](at[1:])
            for k in reversed(range(len(rows) - 1)):
                chosen = algebra.select(algebra.eq(at[0], k), rows[k][1](at[1:]), chosen)
            return chosen

        return (algebra.integer(len(item.items)), *rows[0][0]), pick

    shape, pick = describe(value)
    return tabulate(build, shape, stored, pick)


def _unpack(operands: Sequence[Operand | Masked]) -> tuple[list[Scalar | Array], Masked] | None:
    """Spread the operands over the full axes of a mask, if all that are selected share it."""
    selections = [o for o in operands if isinstance(o, Masked)]
    if not selections or not all(_aligns(selections[0], operand) for operand in operands):
        return None
    lead = selections[0]
    behind = lead.ndim - lead.first
    spread = [_spread(o, lead, behind) for o in operands]
    ndim = max(o.ndim for o in spread if isinstance(o, Array))
    return spread, Masked(lead.array, lead.mask, ndim - behind - lead.mask.ndim + 1)


def _plain(operand: Operand) -> Scalar | Array:
    """For reading only: a selection keeps both its forms."""
    return _packed(operand) if isinstance(operand, Selection) else operand


def _spread(operand: Operand | Masked, lead: Masked, behind: int) -> Scalar | Array:
    if isinstance(operand, Masked):
        return operand.array
    if isinstance(operand, Scalar) or operand.ndim < behind:
        return operand
    at, extra = operand.ndim - behind, lead.mask.ndim - 1
    shape = (*operand.shape[:at], *[ONE] * extra, *operand.shape[at:])
    return operand.view(shape, tuple(axis(k + extra * (k >= at)) for k in range(operand.ndim)))


def elementwise(
    build: Builder,
    operands: Sequence[Operand],
    inputs: Sequence[Type],
    output: Type,
    value: Callable[[list[Expr]], Expr],
) -> Operand:
    """Map `value` over the broadcast operands, once they are converted to `inputs`."""
    # A selection that is repeated along new axes is better packed once than tested at each repetition.
    widest = max((o for o in operands if not isinstance(o, Scalar)), key=_reach, default=None)
    unpacked = _unpack(operands) if isinstance(widest, Selection) and not _is_repeated(operands) else None
    plain, selection = unpacked or (list(map(_plain, operands)), None)
    shaped = [o for o in plain if isinstance(o, Array)]
    stretched = iter(broadcast(build, shaped) if shaped else ())
    sources = [
        next(stretched) if isinstance(o, Array) else build.let(scalars.promote(build, o.expr, to))
        for o, to in zip(plain, inputs, strict=True)
    ]
    views = [source for source in sources if isinstance(source, Array)]

    def element(at: Subscripts) -> Expr:
        args = [s.at(at) if isinstance(s, Array) else s for s in sources]
        return value([algebra.cast(arg, to, "promote") for arg, to in zip(args, inputs, strict=True)])

    if not views or not views[0].shape:
        return Scalar(element(()))
    result = tabulate(build, views[0].shape, output, element, memory_order(*views))
    if selection is None:
        return result
    order = memory_order(*(o for o in map(_plain, operands) if isinstance(o, Array)))
    return select(build, replace(selection, array=result), order)


def _reach(operand: Array | Selection) -> tuple[int, bool]:
    return operand.ndim, isinstance(operand, Selection)


def _is_repeated(operands: Sequence[Operand]) -> bool:
    """Whether an array stretches an axis on which all the selections have one element."""
    shapes = [o.packed.shape for o in operands if isinstance(o, Selection)]
    others = (enumerate(o.shape, -o.ndim) for o in operands if isinstance(o, Array))
    long = (k for pairs in others for k, n in pairs if not 0 < (algebra.constant(n) or 0) <= MAX_WRITTEN_OUT)
    return any(all(len(shape) < -k or shape[k] == ONE for shape in shapes) for k in long)


def types_of(operand: Operand) -> tuple[Type, ...]:
    return operand.types if isinstance(operand, Scalar) else (operand.element,)


def _by_value(operand: Operand) -> Operand:
    """NumPy compares with any Python int, even one beyond int64."""
    known = algebra.constant(operand.expr) if isinstance(operand, Scalar) else None
    if known is None or -(2**63) <= known < 2**63:
        return operand
    if not 0 < known < 2**64:
        raise Unsupported("an integer is beyond 64 bits")
    return Scalar(Const(np.uint64(known), Type("uint64")))


def ufunc(build: Builder, name: str, values: Sequence[Value], operator: bool = False) -> Operand:
    operands = [as_operand(build, value) for value in values]
    if name in algebra.COMPARISONS and any(not types_of(o)[0].weak for o in operands):
        operands = list(map(_by_value, operands))
    numbers = [o for o in operands if isinstance(o, Scalar)]
    if len(numbers) == len(operands):
        return scalars.operate(build, name, numbers, operator)
    if name == "power" and types_of(operands[1])[0].kind == "i" and not isinstance(operands[1], Scalar):
        # A negative exponent that is not selected is no error.
        operands = list(map(_plain, operands))
    flags = types_of(operands[0]) == (BOOL.strong,)
    if name == "power" and operator and flags and INT in types_of(operands[1]):
        if not is_static(operands[1]):
            raise Unsupported("the dtype of a power of truth values depends on the exponent")
        if static(operands[1]) == 2:  # NumPy's short cut, which has another dtype.
            name, operands = "square", operands[:1]
    loops = {
        scalars.numpy_loop(name, tuple(types_of(o)[k % len(types_of(o))] for o in operands)) for k in range(4)
    }
    if len(loops) > 1:
        raise Suspend
    loop = loops.pop()
    if name == "power" and loop[1].kind == "f" and not isinstance(operands[1], Scalar) and operands[1].ndim:
        name = "float_power"  # Even if they all turn out to be 0.5, no square root stands in for it.
    result = elementwise(build, operands, *loop, lambda args: scalars.apply_loop(build, name, args, loop))
    if isinstance(result, Array):
        build.record(result, name, operands)
    return result


def assign(build: Builder, target: Array | Selection, value: Operand) -> None:
    """`target[...] = value`."""
    if isinstance(target, Selection):
        if is_unpacked(build, target) and _aligns(target, value):
            assign_selected(build, target, value)
            _pack(build, target, _packed(target))
            return
        target = compact(build, target)
    if any(e != ONE and axis(k) not in names(*target.index) for k, e in enumerate(target.shape)):
        raise Unsupported("a broadcast view is stored into")
    element = _source(build, target, value)
    build.forall(target.shape, lambda at: build.store(target, at, element(at)), memory_order(target))


def convert(build: Builder, value: Scalar, to: Type, as_item: bool = False) -> Expr:
    """A number in another type. A Python number must fit, and so must any that becomes a signed item."""
    own = value.expr.type
    if own.kind == "c" and to.kind not in "cb":
        raise Unsupported("a complex number is stored in a real array")
    if to.kind not in "iu" or not (own.weak or as_item and to.kind == "i"):
        for kind in (t for t in value.types if t.weak and to.kind in "iu" and to != INT.strong):
            with build.when(algebra.eq(value.tagged, TYPES.index(kind))):
                convert(build, Scalar(algebra.cast(value.expr, kind)), to)
        return algebra.cast(value.expr, to)
    if own.kind == "f":
        return scalars.promote(build, scalars.to_integer(build, value.expr), to)
    if all(t != INT and np.can_cast(t.dtype, to.dtype) for t in value.types) or own == INT.strong == to:
        return algebra.cast(value.expr, to)
    if own == INT:
        return algebra.cast(scalars.promote(build, value.expr, to), to)
    if scalars.fits(value.expr, to):
        return algebra.cast(value.expr, to)
    whole = algebra.cast(build.let(value.expr), INT)
    if to.name == "int64":
        build.require(algebra.le(whole, 2**63 - 1), "OverflowError", "Python integer out of bounds for int64")
    return scalars.promote(build, whole, to)


def readable(build: Builder, value: Operand, to: Type) -> Array:
    """The right side of an assignment, which the stores cannot change."""
    array = _packed(value) if isinstance(value, Selection) else as_array(build, value)
    if array.element.kind == "c" and to.kind not in "cb":
        raise Unsupported("complex numbers are stored in a real array")
    return array if array.fresh else copy(build, array)


def _source(build: Builder, target: Array, value: Operand) -> Callable[[Subscripts], Expr]:
    if isinstance(value, Scalar):
        number = convert(build, value, target.element, as_item=True)
        number = build.let(number) if target.shape else number
        return lambda _: number
    return stretch(build, readable(build, value, target.element), target.shape).at


def assign_selected(build: Builder, target: Masked, value: Operand) -> None:
    """Store into those elements of `target.array` that the mask selects."""
    array = target.array
    if _aligns(target, value):
        element = _source(build, array, _spread(value, target, target.ndim - target.first))

        def store(at: Subscripts) -> None:
            with build.when(scalars.truth(target.keeps(at))):
                build.store(array, at, element(at))

        build.forall(array.shape, store, memory_order(array))
        return
    rest = target.first + target.mask.ndim
    packed = (*array.shape[: target.first], count(build, target.mask), *array.shape[rest:])
    source = stretch(build, readable(build, value, array.element), packed)
    _walk_selected(build, target, lambda full, at: build.store(array, full, source.at(at)))


def _aligns(target: Masked, value: Operand | Masked) -> bool:
    behind = target.ndim - target.first
    if isinstance(value, Masked):
        return value.mask == target.mask and value.ndim - value.first == behind
    return isinstance(value, Scalar) or value.ndim < behind or value.shape[-behind] == ONE


def reduce(
    build: Builder,
    op: str,
    value: Array | Selection,
    axes: tuple[int, ...],
    result: Type,
    may_be_empty: bool = False,
) -> Operand:
    """Reduce `axes` away. A long sum in single precision is made in double."""
    array = value.array if isinstance(value, Selection) else value
    if isinstance(value, Selection):
        first, spanned = value.first, value.mask.ndim
        if first not in axes:
            kept = reduce(
                build, op, array, tuple(k + (spanned - 1) * (k > first) for k in axes), result, may_be_empty
            )
            assert isinstance(kept, Array)
            left = [k for k in range(value.ndim) if k not in axes]
            order = [left.index(k) for k in memory_order(value.packed) if k in left]
            return select(build, Masked(kept, value.mask, left.index(first)), order)
        axes = (
            *(k + (spanned - 1) * (k > first) for k in axes if k != first),
            *range(first, first + spanned),
        )
    if op in ("maximum", "minimum") and not may_be_empty:
        extents = [value.packed.shape[value.first]] if isinstance(value, Selection) else []
        filled = algebra.both(*(algebra.lt(0, extent) for extent in extents + [array.shape[k] for k in axes]))
        build.require(
            filled, "ValueError", f"zero-size array to reduction operation {op} which has no identity"
        )
    wide = Type({"float32": "float64", "complex64": "complex128"}.get(result.name, result.name))
    terms = algebra.product(array.shape[k] for k in axes)
    is_long = op == "add" and wide != result and not build.holds(algebra.le(terms, SUM_BLOCK))
    working = wide if is_long else result
    remaining = [k for k in range(array.ndim) if k not in axes]
    shape, order = tuple(array.shape[k] for k in remaining), memory_order(array)
    total = build.variable(build.target, working)
    totals = None
    if remaining:
        kept_order = [remaining.index(k) for k in order if k in remaining]
        totals = tabulate(build, shape, working, lambda _: identity(op, working), kept_order)
    else:
        build.assign(total, identity(op, working))

    def accumulate(at: Subscripts) -> None:
        term = algebra.cast(algebra.cast(array.at(at), result), working, "widen")
        with build.when(scalars.truth(value.keeps(at)) if isinstance(value, Selection) else algebra.TRUE):
            if totals:
                build.store(totals, tuple(at[k] for k in remaining), term, op)
            else:
                build.assign(total, term, op)

    build.forall(array.shape, accumulate, order, ordered=axes)
    if totals and working != result:
        return tabulate(build, shape, result, totals.at, memory_order(totals))
    return totals or Scalar(algebra.cast(total, result))


def matrix_product(build: Builder, a: Array, b: Array) -> Array:
    """`a @ b` for two matrices of one floating-point dtype whose inner extents agree."""
    a, b = (x if is_strided(x) and x.buffer.values is None else copy(build, x) for x in (a, b))
    result = build.allocate((a.shape[0], b.shape[1]), a.element)
    i, j, k = (build.counter(name) for name in "ijk")
    with build.nested() as body:
        build.store(result, (i, j), algebra.apply("multiply", (a.at((i, k)), b.at((k, j))), a.element), "add")
    inner = For(k, ZERO, a.shape[1], tuple(body), build.span)
    middle = For(j, ZERO, b.shape[1], (inner,), build.span, independent=True)
    build.emit(Product(For(i, ZERO, a.shape[0], (middle,), build.span, independent=True), build.span))
    return result


def strides(array: Array) -> list[tuple[int | None, Expr, int]] | None:
    """For each buffer axis the view's axis, start and step, if the view only slices and transposes."""
    found: list[tuple[int | None, Expr, int]] = []
    own = {axis(k): k for k in range(array.ndim)}
    for index in array.index:
        terms, offset = algebra.linear(index)
        moving = [atom for atom in terms if names(atom) & own.keys()]
        if len(moving) > 1 or (moving and moving[0] not in own):
            return None
        step = terms.pop(moving[0]) if moving else 0
        walked = next((k for variable, k in own.items() if moving == [variable]), None)
        found.append((walked, algebra.from_linear(terms, offset), step))
    walked_axes = [k for k, _, _ in found if k is not None]
    idle = [array.shape[k] for k in range(array.ndim) if k not in walked_axes]
    if array.part or len(set(walked_axes)) < len(walked_axes) or any(extent != ONE for extent in idle):
        return None
    return found


def is_strided(array: Array) -> bool:
    """Whether each of the view's axes walks an axis of the buffer."""
    found = strides(array)
    return found is not None and sum(k is not None for k, _, _ in found) == array.ndim


def shape_of(build: Builder, value: Array | Selection) -> Subscripts:
    """The lengths that Python sees."""
    shape = (value.packed if isinstance(value, Selection) else value).shape
    return tuple(e if build.holds(algebra.le(0, e)) else algebra.size(e) for e in shape)
