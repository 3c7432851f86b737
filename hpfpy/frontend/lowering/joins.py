"""Where paths meet: one form that can stand for a variable's value on each, and the moves into it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from hpfpy.frontend.numpy import arrays, scalars
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    Array,
    Items,
    Member,
    Retry,
    Scalar,
    Selection,
    Sliced,
    Suspend,
    Unsure,
    Value,
    Word,
    axis,
    holding,
    union,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Bind, Buffer, Const, Expr, Op, Var
from hpfpy.ir.types import BOOL, INT
from hpfpy.ir.walk import names

Maybe = Value | None
T = TypeVar("T")


def is_bound(value: Maybe) -> bool:
    """On every path."""
    return value is not None and not isinstance(value, Unsure)


def holds(cell: Scalar, value: Maybe) -> bool:
    """Whether `value` is just what the variable `cell` holds now."""
    if not isinstance(value, Scalar) or not value.is_narrowed:
        return value == cell
    expr = value.expr
    return (expr.args[0] if isinstance(expr, Op) and expr.name == "cast" else expr) == cell.expr and (
        set(value.types) <= set(cell.types)
    )


def narrow(cell: Scalar, values: Sequence[Scalar]) -> Scalar:
    """The cell, known to hold one of `values`."""
    types = tuple(t for value in values for t in value.types)
    return replace(union(cell.expr, types, cell.tagged), is_narrowed=True)


def new_cell(build: Builder, name: str, values: Sequence[Scalar]) -> Scalar:
    types = tuple(sorted({t for value in values for t in value.types}))
    variable = build.variable(name, holding(types))
    return Scalar(variable, types, build.variable(f"{name}_type", INT)) if types[1:] else Scalar(variable)


@dataclass
class Former:
    """Makes forms. An expression may stay in one only if all paths agree on it and it is `visible` there.

    Extents that are equal on every path, as those of arrays that one mask has thinned, are `shared`.
    """

    build: Builder
    visible: Callable[[Expr], bool]
    made: set[Var | Buffer] = field(default_factory=set)
    shared: dict[tuple[Expr, ...], Expr] = field(default_factory=dict)

    def form(self, name: str, values: Sequence[Maybe]) -> Maybe:
        bound = [v.value if isinstance(v, Unsure) else v for v in values if v is not None]
        if not bound:
            return None
        # What is unbound on some path gets no extents there, so it cannot share any.
        former = self if all(map(is_bound, values)) else replace(self, shared={})
        return self.unless_unbound(name, former._form(name, bound), values)

    def unless_unbound(self, name: str, form: Value, values: Sequence[Maybe]) -> Value:
        if not all(map(is_bound, values)):
            return Unsure(form, self._own(self.build.variable(f"{name}_is_set", BOOL)))
        return form

    def _own(self, variable: Var) -> Var:
        self.made.add(variable)
        return variable

    def _agreed(self, exprs: Sequence[Expr]) -> bool:
        return len(set(map(self.build.assumptions.canonical, exprs))) == 1 and self.visible(exprs[0])

    def _index(self, hint: str, exprs: Sequence[Expr]) -> Expr:
        return exprs[0] if self._agreed(exprs) else self._own(self.build.counter(hint, nonnegative=False))

    def _extent(self, hint: str, exprs: Sequence[Expr]) -> Expr:
        if (key := tuple(map(self.build.assumptions.canonical, exprs))) not in self.shared:
            self.shared[key] = self._index(hint, exprs)
        return self.shared[key]

    def _form(self, name: str, values: list[Value]) -> Value:
        first = values[0]
        if numbers := _all(values, Scalar):
            same = all(v == first and repr(v) == repr(first) for v in numbers)  # 0.0 equals -0.0
            if same and all(map(self.visible, parts_of(first))):
                return first
            cell = new_cell(self.build, name, numbers)
            self.made |= names(cell.expr, cell.tagged)
            return cell
        if (views := _all(values, Array)) and (form := self._array(name, views)):
            return form
        groups = _all(values, Items)
        if len({(g.kind, len(g.items), g.keys) for g in groups}) == 1:
            columns = zip(*(g.items for g in groups), strict=True)
            items = tuple(self._form(name, list(column)) for column in columns)
            return replace(groups[0], items=items, is_listed=any(group.is_listed for group in groups))
        if (
            not views
            and all(v is first or v == first for v in values)
            and all(map(self.visible, parts_of(first)))
        ):
            return first
        is_slice = bool(views) and views[-1].buffer.ndim > views[-1].ndim == views[0].buffer.ndim
        raise (Sliced if is_slice else Suspend)(f"what kind of value `{name}` has depends on the path taken")

    def _array(self, name: str, views: list[Array]) -> Array | None:
        first = views[0]
        if all(v is first for v in views) and all(map(self.visible, parts_of(first))):
            return first
        derived = all(view.derived for view in views)
        if len({_sort(v) for v in views}) > 1 or (not derived and any(map(_is_double, views))):
            return None
        if all(v.index == first.index for v in views) and all(self.visible(i) for i in first.index):
            index = first.index
        else:
            walks = [arrays.strides(view) or [] for view in views]
            if not walks[0] or len({tuple((k, step) for k, _, step in walk) for walk in walks}) > 1:
                return None
            index = tuple(
                algebra.add(
                    self._index(f"{name}_start", [walk[a][1] for walk in walks]),
                    algebra.mul(axis(k or 0), step),
                )
                for a, (k, _, step) in enumerate(walks[0])
            )
        buffer = first.buffer
        if any(v.buffer != buffer for v in views) or not self.visible(buffer):
            buffer = Buffer(self.build.name(name), buffer.element, buffer.ndim)
            self.made.add(buffer)
        extents = tuple(
            self._extent(f"{name}_n{k}", [v.extents[k] for v in views]) for k in range(buffer.ndim)
        )
        if all(v.shape == v.extents for v in views):
            shape = extents
        else:
            shape = tuple(
                self._extent(f"{name}_n{k}", [v.shape[k] for v in views]) for k in range(first.ndim)
            )
        form = Array(
            buffer, extents, index, shape, part=first.part, read_only=first.read_only, derived=derived
        )
        if derived or all(view.is_new == algebra.FALSE for view in views):
            return form
        return replace(form, renewed=self._own(self.build.variable(f"{name}_is_new", BOOL)))


def _sort(array: Array) -> object:
    return (array.buffer.element, array.buffer.ndim, array.ndim, array.part, array.read_only)


def _is_double(array: Array) -> bool:
    """Whether only its identity tells it from the array that it views, as with `x[:]`."""
    return array.derived and array.is_whole


def _all(values: Sequence[object], kind: type[T]) -> list[T]:
    chosen = [value for value in values if isinstance(value, kind)]
    return chosen if len(chosen) == len(values) else []


def parts_of(value: Value) -> list[Expr]:
    """What a value that cannot be moved piece by piece depends on."""
    match value:
        case Scalar():
            return [value.expr, value.tagged]
        case Array():
            return [value.buffer, *value.index, *value.shape, value.is_new]
        case Member():
            return [value.position]
        case Word():
            return list(value.codes)
        case Unsure():
            return [value.defined, *parts_of(value.value)]
        case Selection():
            return parts_of(value.array) + parts_of(value.mask) + parts_of(value.packed)
        case Items():
            return [expr for item in value.items for expr in parts_of(item)]
    return [expr for part in getattr(value, "spelled", ((), ()))[1] for expr in parts_of(part)]


class Moves:
    """The assignments, made all at once, that put values into forms. `fits` turns false if one cannot be."""

    def __init__(self, build: Builder, targets: set[Var | Buffer]) -> None:
        self.build = build
        self.targets = targets
        self.scalars: dict[Var, Expr] = {}
        self.buffers: dict[Buffer, Buffer | None] = {}
        self.fits = True

    def add(self, form: Maybe, value: Maybe) -> None:
        if isinstance(form, Unsure):
            defined = value.defined if isinstance(value, Unsure) else Const(value is not None, BOOL)
            self._expr(form.defined, defined)
            if value is None:
                self.clear(form.value)
            else:
                self.add(form.value, value.value if isinstance(value, Unsure) else value)
        elif form is None or value is None or isinstance(value, Unsure):
            self.fits &= form is None and value is None
        else:
            self._value(form, value)

    def clear(self, form: Value) -> None:
        for name in sorted(names(*parts_of(form)) & self.targets, key=lambda n: n.name):
            if isinstance(name, Buffer):
                self.buffers[name] = None
            else:
                self.scalars[name] = algebra.cast(algebra.ZERO, name.type)

    def _expr(self, form: Expr, value: Expr) -> None:
        if isinstance(form, Var) and form in self.targets:
            form = self.scalars.setdefault(form, value)
        canonical = self.build.assumptions.canonical
        self.fits &= form is value or canonical(form) == canonical(value)

    def _value(self, form: Value, value: Value) -> None:
        match form, value:
            case Scalar(), Scalar() if form.expr in self.targets and set(value.types) <= set(form.types):
                if not holds(form, value):
                    scalars.require_exact(self.build, value, form.expr.type)
                    self._expr(form.expr, algebra.cast(value.expr, form.expr.type))
                    self._expr(form.tagged, value.tagged)
            case Array(), Array():
                self._array(form, value)
            case Items(), Items() if (form.kind, form.keys) == (value.kind, value.keys):
                self.fits &= len(form.items) == len(value.items) and form.is_listed >= value.is_listed
                for part, item in zip(form.items, value.items, strict=False):
                    self._value(part, item)
            case _:
                self.fits &= form is value or form == value

    def _array(self, form: Array, value: Array) -> None:
        if _sort(form) != _sort(value) or (form.buffer not in self.targets and form.buffer != value.buffer):
            self.fits = False
            return
        self.fits &= form.derived or not _is_double(value)
        if not form.derived:
            self._expr(form.is_new, value.is_new)
        if form.buffer != value.buffer:
            if value.buffer in self.build.constants:  # It may be written from now on.
                raise Retry(self.build.constants[value.buffer])
            self.buffers[form.buffer] = value.buffer
        for mine, theirs in zip(form.extents + form.shape, value.extents + value.shape, strict=True):
            self._expr(mine, theirs)
        for mine, theirs in zip(form.index, value.index, strict=True):
            start = next((n for n in names(mine) & self.targets if isinstance(n, Var)), None)
            rest = theirs if start is None else algebra.sub(theirs, algebra.sub(mine, start))
            self._expr(start or mine, rest)
            self.fits &= start is None or not any(name.name.startswith("@") for name in names(rest))

    def emit(self) -> None:
        build = self.build
        moves = {target: value for target, value in self.scalars.items() if target != value}
        written = {*moves, *self.buffers}
        for target, value in moves.items():
            if names(value) & written - {target}:
                moves[target] = build.keep(value, target.name)
        if self.buffers:
            build.emit(Bind(tuple(self.buffers), tuple(self.buffers.values()), build.span))
        for target, value in moves.items():
            build.assign(target, value)
