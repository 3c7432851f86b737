"""Control flow that the run decides: branches and loops over symbolic memory."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

from hpfpy.frontend.lowering import containers
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.lowering.joins import Former, Maybe, Moves, holds, is_bound, narrow, new_cell, parts_of
from hpfpy.frontend.lowering.memory import Env, Location, Owner, clock, hint
from hpfpy.frontend.numpy import arrays
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Divergence,
    Items,
    Ref,
    Scalar,
    Selection,
    Suspend,
    Unreachable,
    Unsupported,
    Unsure,
    Value,
    leaves,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Block, Buffer, Const, Expr, If, Jump, Stmt, Var
from hpfpy.ir.walk import names

MAX_WIDENINGS = 12
_VALUE = Location(None, "value")

Locations = frozenset[Location]


def made_before(build: Builder, mark: int) -> Callable[[Expr], bool]:
    return lambda expr: all(build.born.get(n.name, mark) < mark or n.name[0] == "@" for n in names(expr))


def branch(
    cx: Context,
    condition: Expr,
    arms: tuple[Callable[[], Value | None], Callable[[], Value | None]],
    dead: Locations = frozenset(),
) -> Value:
    """Lower both arms, and join their values and all that they assign but the `dead`."""
    if isinstance(condition, Const):
        return arms[not condition.value]() or NONE
    build, memory = cx.build, cx.memory
    entry, mark, span, time = memory.env, len(build.born), build.span, next(clock)
    blocks: list[list[Stmt]] = []
    ends: list[tuple[list[Stmt], Env]] = []
    for fact, arm in zip((condition, algebra.negate(condition)), arms, strict=True):
        memory.env = dict(entry)
        with build.nested(fact) as block, suppress(Unreachable):
            blocks.append(block)
            value = arm()
            ends.append((block, memory.env | {_VALUE: build.settle(value or NONE)}))
        build.span = span
    if len(ends) == 2:
        wanted = dict.fromkeys(at for _, env in ends for at in env if at.is_older(time))
        try:
            memory.env = _join(cx, ends, entry, list(wanted), dead, Former(build, made_before(build, mark)))
        except Suspend as problem:
            cx.want_known(Scalar(condition))
            raise Divergence(str(problem)) from None
    elif ends:
        memory.env = ends[0][1]
    joined, memory.env = memory.env, entry  # The test comes before the arms.
    # What a lone arm defines is used further on, so it must not stay inside the `If`.
    following = ends[0][0] if len(ends) == 1 else []
    body, orelse = (() if block is following else tuple(block) for block in blocks)
    build.emit(If(condition, body, orelse, span))
    build.block += following
    memory.env = joined
    if not ends:
        raise Unreachable
    if len(ends) == 1 and build.is_stable(condition):
        build.assumptions.facts.append(condition if ends[0][0] is blocks[0] else algebra.negate(condition))
    return memory.env.pop(_VALUE)


def _join(
    cx: Context,
    ends: list[tuple[list[Stmt], Env]],
    entry: Env,
    wanted: list[Location],
    dead: Locations,
    former: Former,
) -> Env:
    joined: Env = {}
    forms: dict[Location, Maybe] = {}
    for at in wanted:
        if at in entry and all(env.get(at) is entry[at] for _, env in ends):
            joined[at] = entry[at]
        elif at not in dead:
            for _, env in ends:
                if chosen := _movable(cx.build, env.get(at)):
                    env[at] = chosen
            values = [env.get(at) or cx.memory.first(at) for _, env in ends]
            if (cell := cx.memory.cells.get(at)) and all(holds(cell, value) for value in values):
                joined[at] = narrow(cell, [value for value in values if isinstance(value, Scalar)])
            else:
                forms[at] = former.form(hint(at), values)
    for block, env in ends:
        with cx.build.nested() as added:
            moves = Moves(cx.build, former.made)
            for at, form in forms.items():
                moves.add(form, env.get(at) or cx.memory.first(at))
            assert moves.fits
            moves.emit()
        block += added
    return joined | {at: form for at, form in forms.items() if form is not None}


class Flow(NamedTuple):
    """Of the variables that a loop is known to assign, those that are dead between iterations and after it,
    those that an iteration may read before it assigns them, those that it gives other objects, and those that
    are dead at its start."""

    assigned: Locations = frozenset()
    dead_between: Locations = frozenset()
    dead_after: Locations = frozenset()
    exposed: Locations = frozenset()
    rebound: Locations = frozenset()
    dead_at_start: Locations = frozenset()


@dataclass
class OpenLoop:
    """`seen` collects the values of each carried location at the ends of iterations, and `found` the further
    locations that turn out to be assigned, unless they are `private` to an iteration.

    `sides` are the exits to Python from inside the loop, and `block` is its body so far. Memory was as in
    `before` ahead of the loop, and is as in `entry` at the start of an iteration. The `unpacked` locations
    carry the items of a list or dict that each iteration makes.

    What is unbound before the loop, and dead at an iteration's start, gets its form `late`, from its first
    value. That spares lowering the body again.
    """

    flow: Flow
    forms: dict[Location, Maybe]
    targets: set[Var | Buffer]
    seen: dict[Location, list[Maybe]]
    before: Env
    entry: Env
    time: int
    mark: int
    form_of: Callable[[Location], Maybe]
    late: frozenset[Location] = frozenset()
    repeats: bool = False
    left: bool = False
    fits: bool = True
    found: set[Location] = field(default_factory=set)
    private: set[Location] = field(default_factory=set)
    unpacked: set[Location] = field(default_factory=set)
    sides: list[Any] = field(default_factory=list)
    block: list[Stmt] | None = None

    def arrive(self, cx: Context, dead: Locations) -> None:
        moves, env = Moves(cx.build, self.targets), cx.memory.env
        for at in self.forms:
            if at not in dead:
                value = _movable(cx.build, self._unpack(cx, at, env.get(at), dead))
                if isinstance(value, Array):
                    value = self._owned(cx, at, value, dead)
                self.seen[at].append(value)
                if at in self.late:
                    self.fits &= is_bound(value)
                    with suppress(Suspend):
                        self.forms[at] = self.forms[at] or self.form_of(at)
                moves.add(self.forms[at], value)
        self.fits &= moves.fits
        moves.emit()
        known = self.flow.assigned | self.private
        changed = (at for at, value in env.items() if value is not self.entry.get(at))
        self.found.update(
            at for at in changed if at.is_older(self.time) and at not in known and at not in self.forms
        )

    def _unpack(self, cx: Context, at: Location, value: Maybe, dead: Locations) -> Maybe:
        """The items, if nothing else holds the container, and only code after the loop will read it."""
        if isinstance(value, Unsure):
            inner = self._unpack(cx, at, value.value, dead)
            return value if inner is None or inner is value.value else replace(value, value=inner)
        if not isinstance(value, Ref) or not isinstance(value.identity, Owner) or cx.frame.function is None:
            return value
        env = cx.memory.env
        if value.identity.born < self.time or at not in self.flow.assigned - self.flow.exposed:
            return value
        held, others = (
            env.get(Location(value.identity, None), NONE),
            (env[k] for k in env.keys() - dead - {at}),
        )
        is_plain = getattr(held, "kind", None) in (list, dict)
        if not is_plain or not all(isinstance(item, Scalar | Array) for item in leaves(held)):
            return value
        if any(isinstance(other, Ref) and other == value for other in leaves(*others)):
            return value
        self.unpacked.add(at)
        return held

    def _owned(self, cx: Context, at: Location, value: Array, dead: Locations) -> Value:
        """In the form that the variable had at first, a view of all of an array that nothing else will see.

        For a new shape that takes a copy, which usually takes the place of that array.
        """
        source, form = value.reshaped or value, self.forms[at]
        if not (value.reshaped or value.derived) or not source.is_whole or value.read_only or value.part:
            return value
        if not (isinstance(form, Array) and form.is_whole and cx.is_lost(value, dead | {at})):
            return value
        if value.reshaped is None:
            return replace(value, derived=form.derived)
        return cx.build.settle(arrays.copy(cx.build, value, range(value.ndim)))


def jump(cx: Context, leaves: bool) -> Unreachable:
    loop: OpenLoop = cx.loops[-1]
    loop.arrive(cx, loop.flow.dead_after if leaves else loop.flow.dead_between)
    loop.left |= leaves
    loop.repeats |= not leaves
    cx.build.emit(Jump(leaves, cx.build.span))
    return Unreachable()


def loop(
    cx: Context,
    site: Hashable,
    flow: Flow,
    facts: tuple[Expr, ...],
    body: Callable[[], None],
    index: Var | None = None,
) -> tuple[Block, OpenLoop]:
    """Lower a loop's body until the forms of all that it carries are stable. The caller emits the loop."""
    build, memory = cx.build, cx.memory
    entry, outer_cells, span = dict(memory.env), memory.cells, build.span
    mark, time, exits = len(build.born), next(clock), len(cx.exits)
    outset = build.born[index.name] if index else mark
    others = cx.carried.setdefault((cx.inlining, site), set())
    seen: dict[Location, list[Maybe]] = {}
    for _ in range(MAX_WIDENINGS):
        carried = flow.assigned - (flow.dead_between & flow.dead_after) | {
            at for at in others if _exists(cx, at)
        }
        for at in sorted(carried, key=lambda at: (str(at.key), getattr(at.owner, "born", at.owner))):
            is_needed = at in flow.exposed or at in memory.initial or memory.is_read(at)
            if at not in entry and at not in flow.dead_between and is_needed and (first := memory.first(at)):
                entry[at] = first
                seen.pop(at, None)
            if at not in seen:
                seen[at] = (
                    []
                    if at in flow.dead_between
                    else _expected(_movable(build, entry.get(at)), at in flow.rebound)
                )
        former = Former(build, made_before(build, outset))
        form_of = partial(_carried_form, former, seen, outer_cells)
        forms = {at: form_of(at) for at in seen}
        cells = {at: cell for at, form in forms.items() if (cell := _cell(form, former.made))}
        inside = {at: value for at, value in entry.items() if at not in flow.assigned and at not in forms}
        state = OpenLoop(flow, forms, former.made, seen, entry, entry, time, outset, form_of)
        with build.nested() as prologue:
            memory.env = entry
            state.arrive(cx, flow.dead_between)
        state.late = frozenset(at for at in flow.dead_at_start & forms.keys() if not any(seen[at]))
        memory.env = inside | {at: form for at, form in forms.items() if form and at not in flow.dead_between}
        memory.cells = {at: c for at, c in outer_cells.items() if at not in flow.assigned} | cells
        state.entry = dict(memory.env)
        with _opened(cx, state, cells), build.nested(*facts) as block, suppress(Unreachable):
            state.block = block
            body()
            build.span, state.repeats = span, True
            state.arrive(cx, flow.dead_between)
        memory.cells, build.span = outer_cells, span
        if state.fits and not state.found:
            build.block += prologue
            _start_unbound(build, state, outer_cells)
            memory.env = inside | {
                at: form for at, form in forms.items() if form and at not in flow.dead_after
            }
            for at in sorted(state.unpacked & memory.env.keys(), key=lambda at: str(at.key)):
                memory.env[at] = _packed(cx, memory.env[at])
            return tuple(block), state
        others |= state.found
        if state.sides and site is cx.definition.steps.nodes[cx.request.position]:
            _loosen(cx, entry, seen)
        del cx.exits[exits:]
        build.forget_names(mark)
    raise Unsupported("the types of the loop's variables do not settle")


def _packed(cx: Context, form: Value) -> Value:
    if isinstance(form, Unsure):
        return replace(form, value=_packed(cx, form.value))
    assert isinstance(form, Items)
    return containers.make(cx, form.kind, form.items, form.keys)


def _loosen(cx: Context, entry: Env, seen: dict[Location, list[Maybe]]) -> None:
    """Python will come back to this loop with NumPy's scalars where it now has its own numbers."""
    for at, values in seen.items():
        first = entry.get(at)
        if isinstance(first, Scalar) and first is cx.memory.initial.get(at) and isinstance(first.expr, Var):
            own, later = first.expr.type, {t for v in values if isinstance(v, Scalar) for t in v.types}
            if own.weak and later == {own, own.strong}:
                entry[at] = cx.memory.initial[at] = cx.reader.loosen(first)


def _movable(build: Builder, value: Maybe) -> Maybe:
    """Where paths meet, a selection is the array that it stands for."""
    if isinstance(value, Items) and any(isinstance(part, Selection) for part in leaves(value)):
        return replace(value, items=tuple(_movable(build, item) or item for item in value.items))
    return replace(arrays.compact(build, value), fresh=False) if isinstance(value, Selection) else value


def _expected(first: Maybe, is_rebound: bool) -> list[Maybe]:
    """An array's variable will hold others like it. To know that spares lowering the body once more."""
    if (
        not is_rebound
        or not isinstance(first, Array)
        or not first.is_whole
        or first.buffer.values is not None
    ):
        return [first]
    return [first, replace(first, buffer=replace(first.buffer, name="@other"))]


def _start_unbound(build: Builder, state: OpenLoop, outer: dict[Location, Scalar]) -> None:
    """A kernel takes in whatever it hands out, so even what only a `break` assigns needs a value before."""
    forms, dead = {at: form for at, form in state.forms.items() if form}, state.flow.dead_between
    moves = Moves(build, state.targets)
    for at in forms:
        if at in state.late - dead:
            moves.add(forms[at], None)
    moves.emit()
    started = [*outer.values(), *(forms[at] for at in forms.keys() - dead)]
    moves = Moves(build, state.targets - names(*(e for value in started for e in parts_of(value))))
    for at in forms:
        if at in dead:
            moves.clear(forms[at])
    moves.buffers.clear()
    moves.emit()


def _exists(cx: Context, at: Location) -> bool:
    """Whether a location that was found when the loop was last lowered is still about."""
    return at in cx.memory.sources or at in cx.memory.env or at.owner in _frames(cx)


def _frames(cx: Context) -> list[object]:
    frames, frame = [], cx.frame.parent
    while frame is not None:
        frames.append(frame)
        frame = frame.parent
    return [cx.frame, *frames]


@contextmanager
def _opened(cx: Context, state: OpenLoop, cells: dict[Location, Scalar]) -> Iterator[None]:
    build = cx.build
    changing = {v for cell in cells.values() for v in names(cell.expr, cell.tagged) if isinstance(v, Var)}
    changing -= build.changing
    cx.loops.append(state)
    build.depth += 1
    build.changing |= changing
    build.forget()
    try:
        yield
    finally:
        cx.loops.pop()
        build.depth -= 1
        build.changing -= changing
        build.forget()


def _cell(form: Maybe, made: set[Var | Buffer]) -> Scalar | None:
    form = form.value if isinstance(form, Unsure) else form
    return form if isinstance(form, Scalar) and form.expr in made else None


def _carried_form(
    former: Former, seen: dict[Location, list[Maybe]], cells: dict[Location, Scalar], at: Location
) -> Maybe:
    """Numbers always get a cell: the enclosing loop's if it will do, so that one variable spans the nest."""
    name, values, outer = hint(at), seen[at], cells.get(at)
    bound = [v.value if isinstance(v, Unsure) else v for v in values if v is not None]
    numbers = [value for value in bound if isinstance(value, Scalar)]
    if not bound or len(numbers) < len(bound):
        return former.form(name, values)
    fits = outer is not None and all(set(value.types) <= set(outer.types) for value in numbers)
    cell = outer if outer and fits else new_cell(former.build, name, numbers)
    former.made |= names(cell.expr, cell.tagged)
    return former.unless_unbound(name, cell, values)
