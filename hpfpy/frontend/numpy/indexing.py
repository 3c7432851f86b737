"""Subscripts of arrays: slices make views, index arrays gather and scatter, masks select."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from hpfpy.frontend.numpy import arrays, scalars, standins
from hpfpy.frontend.numpy.arrays import Operand, Subscripts
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Items,
    Masked,
    Scalar,
    Selection,
    Sequence,
    Static,
    Unsupported,
    Value,
    axis,
    is_static,
    lift,
    number,
    pack,
    static,
)
from hpfpy.ir import algebra
from hpfpy.ir.algebra import ONE, ZERO, add, le, lt, mul, sub
from hpfpy.ir.nodes import Expr, Host, Op, Python
from hpfpy.ir.types import INT
from hpfpy.ir.walk import names

EVERYTHING = lift(slice(None))
ELLIPSIS = Static(...)
_MAX_SUBSCRIPTS = 32  # NumPy has limits of its own beyond that.
_OUT_OF_BOUNDS = "index is out of bounds"


def position(build: Builder, index: Expr, extent: Expr) -> Expr:
    """Where a subscript lands: counted from the end if negative, and checked."""
    if build.holds(algebra.both(le(0, index), lt(index, extent))):
        return index
    if build.holds(algebra.both(le(mul(extent, -1), index), lt(index, 0))):
        return add(index, extent)
    is_inside = algebra.both(le(mul(extent, -1), index), lt(index, extent))
    if build.holds(is_inside):
        return algebra.mod(index, extent)
    if not build.depth and not any(name.name.startswith("@") for name in names(index)):
        # A kernel runs on past a wrong subscript, and outside loops nothing may be stored then.
        if build.is_handled:
            _name_if_outside(build, algebra.negate(is_inside), index, extent)
        build.require(is_inside, "IndexError", _OUT_OF_BOUNDS)
    build.require(lt(0, extent), "IndexError", _OUT_OF_BOUNDS)
    return Op("index", (index, extent), INT)


def _name_if_outside(build: Builder, condition: Expr, index: Expr, extent: Expr) -> None:
    """For a handler, which may read it, the message says which index is wrong."""
    with build.when(condition):
        build.emit(Host((), Python("rt.position(__0, __1)", (index, extent)), build.span))


def _check_first(build: Builder, indices: Array, extent: Expr) -> None:
    """NumPy stores nothing unless all the indices are in range."""
    for op in ("maximum", "minimum"):
        axes = tuple(range(indices.ndim))
        end = arrays.reduce(build, op, indices, axes, INT.strong, may_be_empty=True)
        with build.when(algebra.both(*(lt(0, length) for length in indices.shape))):
            position(build, build.let(scalars.as_integer(end)), extent)


def resolve_slice(build: Builder, key: Items, extent: Expr) -> tuple[Expr, Expr, Expr]:
    """The start, length and step of a slice. The start matters only if the length is positive."""
    start, stop, step = (
        None if part == NONE else build.recall(scalars.as_integer(part)) for part in key.items
    )
    step = step or ONE
    build.require(algebra.compare("not_equal", step, 0), "ValueError", "slice step cannot be zero")
    # Arrays that are cut alike, as the values and columns of a sparse row are, mostly have one length.
    if (earlier := build.memo.get(bounds := (start, stop, step))) and build.assumptions.unify(
        extent, earlier[0]
    ):
        return earlier[1], earlier[2], step
    mark = len(build.block)

    def from_end(bound: Expr) -> Expr:
        place = build.choose(le(0, bound), bound, add(bound, extent))
        return build.keep(place, "bound") if isinstance(place, Op) and place.name == "select" else place

    def forwards() -> tuple[Expr, Expr]:
        first = ZERO if start is None else _at_least(build, from_end(start), ZERO)
        end = extent if stop is None else _at_most(build, from_end(stop), extent)
        return first, _steps(sub(end, first), step)

    def backwards() -> tuple[Expr, Expr]:
        last = sub(extent, 1)
        first = last if start is None else _at_most(build, from_end(start), last)
        end = algebra.integer(-1) if stop is None else _at_least(build, from_end(stop), algebra.integer(-1))
        return first, _steps(sub(first, end), mul(step, -1))

    if build.holds(lt(0, step)):
        first, length = forwards()
    elif build.holds(lt(step, 0)):
        first, length = backwards()
    else:
        first, length = (
            algebra.select(lt(0, step), a, b) for a, b in zip(forwards(), backwards(), strict=True)
        )
    first, length = build.let(first, "start"), build.let(length, "length")
    if len(build.block) > mark:
        build.memo[bounds] = (extent, first, length)
    return first, length, step


def _steps(distance: Expr, step: Expr) -> Expr:
    if not algebra.is_small(step):  # Its sum with the distance might overflow.
        return add(algebra.floordiv(sub(distance, 1), step), 1)
    return algebra.floordiv(add(distance, step, -1), step)


def _at_least(build: Builder, value: Expr, floor: Expr) -> Expr:
    return value if build.holds(le(floor, value)) else algebra.greatest(value, floor)


def _at_most(build: Builder, value: Expr, ceiling: Expr) -> Expr:
    return value if build.holds(le(value, ceiling)) else algebra.least(value, ceiling)


def _width(key: Value) -> int:
    """How many axes a subscript consumes."""
    if isinstance(key, Array) and key.element.kind == "b":
        return key.ndim
    return 0 if key in (NONE, ELLIPSIS) else 1


def _keys(build: Builder, key: Value, ndim: int) -> list[Value]:
    """One subscript per axis or new axis, with lists turned into arrays."""
    keys: list[Value] = []
    copies = False
    for part in key.items if isinstance(key, Items) and key.kind is tuple else (key,):
        if isinstance(part, Sequence):
            part = arrays.as_array(build, part)
        if isinstance(part, Items) and part.kind is not slice:
            part = arrays.from_items(build, part, None if part.items else INT.strong)
        if isinstance(part, Selection):
            part = arrays.compact(build, part)
        if isinstance(part, Array) and part.ndim == 0:
            copies = True
            part = Scalar(part.at(()))
        if isinstance(part, Scalar | Array) and arrays.types_of(part)[0].kind not in "iu" + "b" * isinstance(
            part, Array
        ):
            raise Unsupported("a subscript is not an integer")
        if not isinstance(part, Scalar | Array | Items) and part not in (NONE, ELLIPSIS):
            raise Unsupported("a subscript is neither a number, a slice nor an array")
        keys.append(part)
    missing = ndim - sum(map(_width, keys))
    if missing < 0 or len(keys) > _MAX_SUBSCRIPTS or keys.count(ELLIPSIS) > 1:
        raise Unsupported("there are too many subscripts")
    at = keys.index(ELLIPSIS) if ELLIPSIS in keys else len(keys)
    if copies and (missing or not all(isinstance(part, Scalar) for part in keys)):
        raise Unsupported("an array without axes is a subscript")
    sides = (keys[:at], keys[at + 1 :])
    parted = all(any(isinstance(part, Scalar | Array) for part in side) for side in sides)
    if parted and not missing and any(isinstance(part, Array) for part in keys):
        raise Unsupported("an ellipsis that stands for no axis parts the index arrays")
    return [*keys[:at], *[EVERYTHING] * missing, *keys[at + 1 :]]


@dataclass(frozen=True)
class _Subscripted:
    """`view` has the slices and integers applied. Each array subscript is listed with its first axis in it;
    their common shape goes in at axis `anchor` of the result."""

    view: Array
    advanced: list[tuple[int, Array]]
    anchor: int


def _apply_basic(build: Builder, array: Array, keys: list[Value], keep: bool) -> _Subscripted:
    shape: list[Expr] = []
    subscripts: list[Expr] = []
    advanced: list[tuple[int, Array]] = []
    starts: list[int] = []
    is_alone = not build.depth and not build.in_prelude  # Its check then comes before any store.
    for key in keys:
        extent = array.shape[len(subscripts)] if key != NONE else ONE
        starts.append(len(shape))
        if isinstance(key, Scalar):
            place = position(build, scalars.as_integer(key), extent)
            subscripts.append(build.let(place, "at") if keep or is_alone else place)
        elif isinstance(key, Items):
            first, length, step = resolve_slice(build, key, extent)
            subscripts.append(add(first, mul(axis(len(shape)), step)))
            shape.append(length)
        elif isinstance(key, Array):
            advanced.append((len(shape), key))
            for _ in range(_width(key)):
                shape.append(array.shape[len(subscripts)])
                subscripts.append(axis(len(shape) - 1))
        else:
            shape.append(ONE)
    # NumPy counts integers among the array subscripts, and moves them to the front if a slice parts them.
    counted = [k for k, key in enumerate(keys) if isinstance(key, Scalar | Array)]
    together = bool(counted) and counted[-1] - counted[0] == len(counted) - 1
    return _Subscripted(
        array.view(tuple(shape), tuple(subscripts)), advanced, starts[counted[0]] if together else 0
    )


def _selection(build: Builder, parts: _Subscripted) -> Masked | None:
    """The selection, if one mask is the only array subscript. Its mask is a shared snapshot."""
    if (
        len(parts.advanced) != 1
        or parts.advanced[0][1].element.kind != "b"
        or parts.anchor != parts.advanced[0][0]
    ):
        return None
    first, mask = parts.advanced[0]
    _match_mask(build, parts.view, first, mask)
    keys = (mask, build.formula(mask))
    known = next(filter(None, map(build.memo.get, keys)), None)
    snapshot = known or (mask if mask.fresh else arrays.copy(build, mask))
    build.memo.update(dict.fromkeys(keys, snapshot))
    return Masked(parts.view, snapshot, first)


def _match_mask(build: Builder, view: Array, first: int, mask: Array) -> None:
    for a, b in zip(view.shape[first:], mask.shape, strict=False):
        if not build.assumptions.unify(a, b):
            fits = algebra.eq(algebra.size(a), algebra.size(b))
            build.require(fits, "IndexError", "boolean index did not match indexed array")


def nonzero(build: Builder, mask: Array) -> list[Array]:
    found = []
    for k in range(mask.ndim):
        coordinate = arrays.tabulate(build, mask.shape, INT, lambda at, k=k: at[k])  # type: ignore[misc]
        found.append(arrays.gather_selected(build, Masked(coordinate, mask, 0)))
    return found


def _gathered(
    build: Builder, parts: _Subscripted
) -> tuple[Subscripts, range, Callable[[Subscripts], Subscripts]]:
    """The shape of an advanced subscript, its axes from index arrays, and where each element lies."""
    view = parts.view
    indexed: dict[int, Array] = {}
    for first, key in parts.advanced:
        if key.element.kind == "b":
            _match_mask(build, view, first, key)
            indexed |= dict(enumerate(nonzero(build, key), first))
        else:
            indexed[first] = key if key.fresh else arrays.copy(build, key)
    indexed = dict(zip(indexed, arrays.broadcast(build, list(indexed.values()), "IndexError"), strict=True))
    common = next(iter(indexed.values())).shape
    plain = [k for k in range(view.ndim) if k not in indexed]
    inserted = range(parts.anchor, parts.anchor + len(common))
    shape = [view.shape[k] for k in plain]
    shape[parts.anchor : parts.anchor] = common
    nothing = algebra.either(*(le(extent, 0) for extent in common))
    for k in indexed:
        build.require(algebra.either(nothing, lt(0, view.shape[k])), "IndexError", _OUT_OF_BOUNDS)

    def locate(at: Subscripts) -> Subscripts:
        own = dict(zip(plain, at[: inserted.start] + at[inserted.stop :], strict=True))
        for k, index in indexed.items():
            value = algebra.cast(algebra.cast(index.at(at[inserted.start : inserted.stop]), INT.strong), INT)
            own[k] = Op("index", (value, view.shape[k]), INT)
        return tuple(own[k] for k in range(view.ndim))

    return tuple(shape), inserted, locate


def _within(build: Builder, selection: Selection, key: Value) -> Value | None:
    """Subscript the other axes of a selection, if the selected one is left whole."""
    if not arrays.is_unpacked(build, selection):
        return None
    keys = _keys(build, key, selection.ndim)
    consuming = [k for k, part in enumerate(keys) if part != NONE]
    advanced = [part for part in keys if isinstance(part, Array)]
    if len(consuming) != selection.ndim or keys[consuming[selection.first]] != EVERYTHING:
        return None
    if advanced and (
        len(advanced) > 1 or advanced[0].element.kind == "b" or any(isinstance(k, Scalar) for k in keys)
    ):
        return None
    at = consuming[selection.first]
    spread = pack(*keys[:at], *[EVERYTHING] * selection.mask.ndim, *keys[at + 1 :])
    result = get(build, selection.array, spread, hidden=True)
    assert isinstance(result, Array)
    first = sum(part.ndim if isinstance(part, Array) else not isinstance(part, Scalar) for part in keys[:at])
    if advanced:
        return arrays.select(build, Masked(result, selection.mask, first), _order(selection.packed, keys))
    packed = get(build, selection.packed, pack(*keys))
    assert isinstance(packed, Array)
    return Selection(result, selection.mask, first, packed)


def _through_selections(build: Builder, table: Array, key: Value) -> Selection | None:
    """`table[i[mask], j[mask]]` as a selection by that mask. What it leaves out looks at element 0."""
    parts = key.items if isinstance(key, Items) and key.kind is tuple else (key,)
    chosen = [p for p in parts if isinstance(p, Selection) and p.ndim == 1 and p.element.kind == "i"]
    if not chosen or not len(parts) == len(chosen) <= table.ndim:
        return None
    mask, count = chosen[0].mask, len(chosen)
    if not all(part.mask == mask and arrays.is_unpacked(build, part) for part in chosen):
        return None
    if not all(build.holds(lt(0, extent)) for extent in table.shape[:count]):
        return None

    def checked(part: Selection, extent: Expr) -> Array:
        def place(at: Subscripts) -> Expr:
            value = algebra.select(
                scalars.truth(mask.at(at)), part.array.at(at), algebra.cast(ZERO, part.element)
            )
            index = Op("index", (algebra.cast(algebra.cast(value, INT.strong), INT), extent), INT)
            return algebra.cast(index, INT.strong)

        return arrays.tabulate(build, mask.shape, INT, place)

    places = list(map(checked, chosen, table.shape))

    def element(at: Subscripts) -> Expr:
        return table.at((*(algebra.cast(p.at(at[: mask.ndim]), INT) for p in places), *at[mask.ndim :]))

    spread = arrays.tabulate(build, (*mask.shape, *table.shape[count:]), table.element, element)
    keys: list[Value] = [*(part.packed for part in chosen), *[EVERYTHING] * (table.ndim - count)]
    return arrays.select(build, Masked(spread, mask, 0), _order(table, keys))


def _order(array: Array, keys: list[Value]) -> list[int]:
    """The memory order that NumPy gives to an advanced subscript."""

    def stand_in(key: Value) -> Any:
        if isinstance(key, Array) and key.element.kind == "b":
            return np.arange(2**key.ndim).reshape((2,) * key.ndim) < 2
        if isinstance(key, Array):
            return standins.stand_in(key, value=0)
        return 0 if isinstance(key, Scalar) else slice(None) if isinstance(key, Items) else None

    source = standins.stand_in(replace(array, shape=(algebra.integer(2),) * array.ndim))
    return standins.order_of(source[tuple(map(stand_in, keys))])


def _is_element(key: Value, keys: list[Value]) -> bool:
    parts = key.items if isinstance(key, Items) else (key,)
    return all(isinstance(part, Scalar) for part in keys) and ELLIPSIS not in parts


def get(build: Builder, array: Array | Selection, key: Value, hidden: bool = False) -> Value:
    """`array[key]`. A `hidden` result, which the program cannot see, need not have NumPy's memory order."""
    if isinstance(array, Selection):
        return _within(build, array, key) or get(build, arrays.compact(build, array), key)
    if not hidden and (looked_up := _through_selections(build, array, key)):
        return looked_up
    keys = _keys(build, key, array.ndim)
    parts = _apply_basic(build, array, keys, keep=not _is_element(key, keys))
    if not parts.advanced:
        return Scalar(parts.view.at(())) if _is_element(key, keys) else parts.view
    order = None if hidden else _order(array, keys)
    if selection := _selection(build, parts):
        return arrays.select(build, replace(selection, array=arrays.copy(build, parts.view)), order)
    shape, _, locate = _gathered(build, parts)
    is_dense = build.assumptions.on_entry(
        le(algebra.product(parts.view.shape), mul(algebra.product(shape), 2))
    )
    source = arrays.undivided(build, parts.view) if is_dense else parts.view
    return arrays.tabulate(build, shape, array.element, lambda at: source.at(locate(at)), order)


def put(build: Builder, target: Array | Selection, key: Value, value: Operand, op: str | None = None) -> None:
    """`array[key] = value`; with `op`, the unbuffered update of `ufunc.at`."""
    array = arrays.as_array(build, target)
    if op is None and _put_listed(build, array, key, value):
        return
    keys = _keys(build, key, array.ndim)
    parts = _apply_basic(build, array, keys, keep=not _is_element(key, keys))
    if not parts.advanced:
        if _is_element(key, keys) and not isinstance(value, Scalar) and value.ndim:
            raise Unsupported("an array is stored in one element")
        arrays.assign(build, parts.view, arrays.ufunc(build, op, [parts.view, value]) if op else value)
        return
    if isinstance(value, Scalar):
        value = Scalar(arrays.convert(build, value, array.element))
    elif value.ndim > 1 and len(keys) == 1 and parts.advanced[0][1].element.kind == "b":
        raise Unsupported("a mask of the whole array takes a number or a vector")
    if op is None and (selected := _selection(build, parts)):
        arrays.assign_selected(build, selected, value)
        return
    shape, inserted, locate = _gathered(build, parts)
    if build.is_handled and not build.depth:
        for first, indices in parts.advanced:
            if indices.element.kind != "b":
                _check_first(build, indices, parts.view.shape[first])
    source = arrays.stretch(build, arrays.readable(build, value, array.element), shape)
    build.forall(shape, lambda at: build.store(parts.view, locate(at), source.at(at), op), ordered=inserted)


def _put_listed(build: Builder, array: Array, key: Value, value: Operand) -> bool:
    """Store through a short constant list, as in `a[[0, -1], :] = ...`, by slices: they are affine."""
    keys = list(key.items) if isinstance(key, Items) and key.kind is tuple else [key]
    listed = [k for k, part in enumerate(keys) if not (isinstance(part, Items) and part.kind is slice)]
    if len(listed) != 1 or not isinstance(keys[listed[0]], Items) or not is_static(keys[listed[0]]):
        return False
    at, rows = listed[0], static(keys[listed[0]])
    if not 0 < len(rows) <= 4 or any(type(row) is not int for row in rows):
        return False
    targets = [get(build, array, pack(*keys[:at], number(row), *keys[at + 1 :], ELLIPSIS)) for row in rows]
    if isinstance(value, Scalar):
        value = Scalar(build.let(arrays.convert(build, value, array.element)))
    else:
        assert isinstance(targets[0], Array)
        shape = (*targets[0].shape[:at], algebra.integer(len(rows)), *targets[0].shape[at:])
        value = arrays.stretch(build, arrays.readable(build, value, array.element), shape)
    for k, target in enumerate(targets):
        part = (
            value
            if isinstance(value, Scalar)
            else get(build, value, pack(*[EVERYTHING] * at, number(k), ELLIPSIS))
        )
        assert isinstance(target, Array) and isinstance(part, Scalar | Array)
        arrays.assign(build, target, part)
    return True
