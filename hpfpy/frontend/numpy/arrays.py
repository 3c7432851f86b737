"""The array primitives: broadcasting, map, store and reduce.

Every operation gets a temporary of its own, so it has read everything before anything is stored.
Later passes remove the temporaries where dependences allow.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from hpfpy.frontend.numpy import scalars
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    Array,
    Items,
    Scalar,
    Selection,
    Suspend,
    Unsupported,
    Value,
    axis,
    demand_types,
    leaves,
)
from hpfpy.frontend.symbolic.values import Sequence as Counted
from hpfpy.ir import algebra
from hpfpy.ir.algebra import ONE, ZERO
from hpfpy.ir.nodes import Expr, For, Op, Product
from hpfpy.ir.operations import identity
from hpfpy.ir.types import INT, Type
from hpfpy.ir.walk import names, subexpressions

Operand = Scalar | Array | Selection
Subscripts = tuple[Expr, ...]
MAX_LITERAL = 256
_AXES = frozenset(map(axis, range(32)))
_MISMATCH = "operands could not be broadcast together"


def memory_order(*arrays: Array) -> list[int]:
    """The axes from outermost to innermost in memory if the arrays agree, as NumPy's order "K"."""
    ndim = max((array.ndim for array in arrays), default=0)
    orders = set()
    for array in arrays:
        position = {
            k: p for p, index in enumerate(array.index) for k in range(ndim) if axis(k) in names(index)
        }
        if len(position) == ndim:
            orders.add(tuple(sorted(position, key=position.__getitem__)))
    return list(orders.pop() if len(orders) == 1 else range(ndim))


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


def stretch(build: Builder, array: Array, shape: Subscripts) -> Array:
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
            build.require(algebra.either(equal, algebra.eq(extent, 1)), "ValueError", _MISMATCH)
            moves = build.choose(algebra.compare("not_equal", extent, 1), ONE, ZERO)
            subscripts.append(algebra.mul(own, moves))
    return array.view(shape, tuple(subscripts))


def broadcast(build: Builder, arrays: Sequence[Array]) -> list[Array]:
    ndim = max(array.ndim for array in arrays)
    shape: list[Expr] = [ONE] * ndim
    for array in arrays:
        for k, extent in enumerate(array.shape, ndim - array.ndim):
            shape[k] = common_extent(build, shape[k], extent)
    return [stretch(build, array, tuple(shape)) for array in arrays]


def compact(build: Builder, selection: Selection) -> Array:
    """Pack the selected elements, in row-major order."""
    array, mask, first = selection.array, selection.mask, selection.first
    rest = first + mask.ndim
    result = build.allocate((*array.shape[:first], count(build, mask), *array.shape[rest:]), array.element)
    _walk_selected(build, selection, lambda full, packed: build.store(result, packed, array.at(full)))
    return result


def _walk_selected(
    build: Builder, selection: Selection, visit: Callable[[Subscripts, Subscripts], None]
) -> None:
    """Visit each selected element with its subscripts in the full array and in the packed one."""
    array, mask, first = selection.array, selection.mask, selection.first
    position = build.variable("position", INT)
    build.assign(position, ZERO)

    def keep(inner: Subscripts) -> None:
        with build.when(scalars.truth(mask.at(inner))):
            build.forall(
                array.shape[:first] + array.shape[first + mask.ndim :],
                lambda at: visit((*at[:first], *inner, *at[first:]), (*at[:first], position, *at[first:])),
            )
            build.assign(position, ONE, "add")

    build.forall(mask.shape, keep, ordered=range(mask.ndim))


def count(build: Builder, mask: Array) -> Expr:
    total = reduce(build, "add", mask, tuple(range(mask.ndim)), INT.strong)
    assert isinstance(total, Scalar)
    counted = build.counter("count")
    build.assign(counted, algebra.cast(total.expr, INT))
    return counted


def as_operand(build: Builder, value: Value) -> Operand:
    if isinstance(value, Scalar | Array | Selection):
        return value
    demand_types(value)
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
    demand_types(value)
    parts = leaves(value)
    if len(parts) > MAX_LITERAL or not all(isinstance(part, Scalar | Array) for part in parts):
        raise Unsupported("a list is too long to compile, or holds more than numbers and arrays")
    dtypes = [t.dtype for p in parts for t in (p.types if isinstance(p, Scalar) else ())]
    dtypes += [p.element.dtype for p in parts if isinstance(p, Array)]
    if element is None and any(isinstance(p, Scalar) and len({t.name for t in p.types}) > 1 for p in parts):
        raise Suspend
    stored = element or Type(np.result_type(*dtypes).name if dtypes else "float64")

    def describe(item: Value) -> tuple[Subscripts, Callable[[Subscripts], Expr]]:
        if isinstance(item, Scalar):
            number = build.let(scalars.promote(build, item.expr, stored))
            return (), lambda _: number
        if isinstance(item, Array):
            return item.shape, lambda at: algebra.cast(item.at(at), stored)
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


def _unpack(build: Builder, operands: Sequence[Operand]) -> tuple[list[Scalar | Array], Selection | None]:
    """Spread the operands over the full axes of a selection that they share, or else compact."""
    selections = [o for o in operands if isinstance(o, Selection)]
    if selections:
        lead = selections[0]
        behind = lead.ndim - lead.first
        shared = all(s.mask == lead.mask and s.ndim - s.first == behind for s in selections)
        if shared and all(
            o.ndim < behind or o.shape[-behind] == ONE for o in operands if isinstance(o, Array)
        ):
            spread = [_spread(o, lead, behind) for o in operands]
            ndim = max(o.ndim for o in spread if isinstance(o, Array))
            return spread, replace(lead, first=ndim - behind - lead.mask.ndim + 1)
    return [compact(build, o) if isinstance(o, Selection) else o for o in operands], None


def _spread(operand: Operand, lead: Selection, behind: int) -> Scalar | Array:
    if isinstance(operand, Selection):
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
    plain, selection = _unpack(build, operands)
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
    return replace(selection, array=result) if selection else result


def types_of(operand: Operand) -> tuple[Type, ...]:
    return operand.types if isinstance(operand, Scalar) else (operand.element,)


def ufunc(build: Builder, name: str, values: Sequence[Value], operator: bool = False) -> Operand:
    operands = [as_operand(build, value) for value in values]
    numbers = [o for o in operands if isinstance(o, Scalar)]
    if len(numbers) == len(operands):
        return scalars.operate(build, name, numbers, operator)
    if name == "power" and any(isinstance(o, Selection) and o.element.kind == "i" for o in operands[1:]):
        operands[1] = as_array(build, operands[1])  # A negative exponent that is not selected is no error.
    loops = {
        scalars.numpy_loop(name, tuple(types_of(o)[k % len(types_of(o))] for o in operands)) for k in range(4)
    }
    if len(loops) > 1:
        raise Suspend
    loop = loops.pop()
    result = elementwise(build, operands, *loop, lambda args: scalars.apply_loop(build, name, args, loop))
    if isinstance(result, Array):
        build.record(result, name, operands)
    return result


def assign(build: Builder, target: Array | Selection, value: Operand) -> None:
    """`target[...] = value`. A selection as the target is stored through."""
    if isinstance(target, Selection):
        _assign_selected(build, target, value)
        return
    element = _source(build, target, value)
    build.forall(target.shape, lambda at: build.store(target, at, element(at)), _storage_order(target))


def _storage_order(target: Array) -> list[int]:
    moving = [k for k in range(target.ndim) if target.shape[k] != ONE]
    squeezed = target.view(
        tuple(target.shape[k] for k in moving),
        tuple(axis(moving.index(k)) if k in moving else ZERO for k in range(target.ndim)),
    )
    return [moving[k] for k in memory_order(squeezed)]


def convert(build: Builder, value: Scalar, to: Type) -> Expr:
    """A number as an array element takes it."""
    if value.expr.type.kind == "c" and to.kind not in "cb":
        raise Unsupported("a complex number is stored in a real array")
    if value.expr.type.kind == "f" and to.kind == "i":
        return scalars.promote(build, scalars.to_integer(build, value.expr), to)
    return algebra.cast(scalars.promote(build, value.expr, to) if value.expr.type == INT else value.expr, to)


def _source(build: Builder, target: Array, value: Operand) -> Callable[[Subscripts], Expr]:
    if isinstance(value, Scalar):
        number = convert(build, value, target.element)
        number = build.let(number) if target.shape else number
        return lambda _: number
    array = as_array(build, value)
    return stretch(build, array if array.fresh else copy(build, array), target.shape).at


def _assign_selected(build: Builder, target: Selection, value: Operand) -> None:
    (_, spread), shared = _unpack(build, [target, value]) if _aligns(target, value) else ((None, None), None)
    array = target.array
    if shared and spread:
        element = _source(build, array, spread)

        def store(at: Subscripts) -> None:
            with build.when(scalars.truth(target.keeps(at))):
                build.store(array, at, element(at))

        build.forall(array.shape, store, _storage_order(array))
        return
    rest = target.first + target.mask.ndim
    packed = (*array.shape[: target.first], count(build, target.mask), *array.shape[rest:])
    source = stretch(build, copy(build, as_array(build, value)), packed)
    _walk_selected(build, target, lambda full, at: build.store(array, full, source.at(at)))


def _aligns(target: Selection, value: Operand) -> bool:
    behind = target.ndim - target.first
    if isinstance(value, Selection):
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
    """Reduce `axes` away. Single precision is summed in double."""
    array = value.array if isinstance(value, Selection) else value
    if isinstance(value, Selection):
        first, spanned = value.first, value.mask.ndim
        if first not in axes:
            kept = reduce(
                build, op, array, tuple(k + (spanned - 1) * (k > first) for k in axes), result, may_be_empty
            )
            assert isinstance(kept, Array)
            return Selection(kept, value.mask, first - sum(k < first for k in axes))
        axes = (
            *(k + (spanned - 1) * (k > first) for k in axes if k != first),
            *range(first, first + spanned),
        )
    if op in ("maximum", "minimum") and not may_be_empty:
        extents = [count(build, value.mask)] if isinstance(value, Selection) else []
        filled = algebra.both(*(algebra.lt(0, extent) for extent in extents + [array.shape[k] for k in axes]))
        build.require(
            filled, "ValueError", f"zero-size array to reduction operation {op} which has no identity"
        )
    wide = Type({"float32": "float64", "complex64": "complex128"}.get(result.name, result.name))
    working = wide if op == "add" else result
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
        term = algebra.cast(algebra.cast(array.at(at), result), working)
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
    a, b = (x if is_strided(x) else copy(build, x) for x in (a, b))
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
    if isinstance(value, Selection):
        shape = shape_of(build, value.array)
        return (*shape[: value.first], count(build, value.mask), *shape[value.first + value.mask.ndim :])
    return tuple(e if build.holds(algebra.le(0, e)) else algebra.size(e) for e in value.shape)


def is_divided(index: Expr) -> bool:
    return any(
        isinstance(e, Op) and e.name in ("floor_divide", "remainder") and names(e) & _AXES
        for e in subexpressions(index)
    )


def is_contiguous(build: Builder, array: Array) -> bool:
    """Whether the view is a run of whole rows, or has been reshaped from one."""
    if array.reshaped and not array.part:
        return is_contiguous(build, array.reshaped)
    walks = strides(array) or []
    moving = [k for k, (walked, _, _) in enumerate(walks) if walked is not None]
    if not moving or [walks[k][0] for k in moving] != list(range(array.ndim)):
        return False
    inner = range(moving[0] + 1, len(walks))
    rows = all(walks[k][1:] == (ZERO, 1) and array.shape[walks[k][0] or 0] == array.extents[k] for k in inner)
    return rows and walks[moving[0]][2] == 1 and build.assumptions.is_contiguous(array.buffer)
