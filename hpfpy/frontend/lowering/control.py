"""Control flow that the run decides: branches and loops over symbolic environments."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

from hpfpy.frontend.lowering.definitions import Frame
from hpfpy.frontend.lowering.joins import Former, Maybe, Moves, holds, narrow, new_cell
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import NONE, Scalar, Unreachable, Unsupported, Unsure, Value
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Block, Buffer, Const, Expr, If, Jump, Stmt, Var
from hpfpy.ir.walk import names

MAX_WIDENINGS = 12
_VALUE = " value"


def bind(build: Builder, frame: Frame, name: str, value: Value) -> None:
    """Assign to a variable: in place if a loop carries it, so that reductions keep their shape."""
    cell = frame.cells.get(name)
    if cell and isinstance(value, Scalar) and set(value.types) <= set(cell.types):
        if not holds(cell, value):
            assert isinstance(cell.expr, Var)
            tag = value.tagged if value.tagged == cell.tag else build.let(value.tagged, "tag")
            build.assign(cell.expr, algebra.cast(value.expr, cell.expr.type))
            if isinstance(cell.tag, Var):
                build.assign(cell.tag, tag)
        frame.env[name] = narrow(cell, [value])
    else:
        frame.env[name] = build.settle(value, name)


def _made_before(build: Builder, mark: int) -> Callable[[Expr], bool]:
    return lambda expr: all(build.born.get(n.name, mark) < mark or n.name[0] == "@" for n in names(expr))


@contextmanager
def _appending(build: Builder, block: list[Stmt]) -> Iterator[None]:
    with build.nested() as added:
        yield
    block += added


def branch(
    build: Builder,
    frame: Frame,
    condition: Expr,
    arms: tuple[Callable[[], Value | None], Callable[[], Value | None]],
    live: Iterable[str] | None = None,
) -> Value:
    """Lower both arms and join the `live` variables and the arms' values."""
    if isinstance(condition, Const):
        return arms[not condition.value]() or NONE
    entry, mark, span = frame.env, len(build.born), build.span
    blocks: list[list[Stmt]] = []
    ends: list[tuple[list[Stmt], dict[str, Value]]] = []
    for fact, arm in zip((condition, algebra.negate(condition)), arms, strict=True):
        frame.env = dict(entry)
        with build.nested(fact) as block, suppress(Unreachable):
            blocks.append(block)
            value = arm()
            ends.append((block, frame.env | {_VALUE: build.settle(value or NONE)}))
        build.span = span
    if len(ends) == 2:
        frame.env = _join(build, frame, ends, entry, Former(build, _made_before(build, mark)), live)
    elif ends:
        frame.env = ends[0][1]
    build.emit(If(condition, tuple(blocks[0]), tuple(blocks[1]), span))
    if not ends:
        raise Unreachable
    if len(ends) == 1 and build.is_stable(condition):
        build.assumptions.facts.append(condition if ends[0][0] is blocks[0] else algebra.negate(condition))
    return frame.env.pop(_VALUE)


def _join(
    build: Builder,
    frame: Frame,
    ends: list[tuple[list[Stmt], dict[str, Value]]],
    entry: dict[str, Value],
    former: Former,
    live: Iterable[str] | None,
) -> dict[str, Value]:
    joined: dict[str, Value] = {}
    forms: dict[str, Maybe] = {}
    wanted = None if live is None else {*live, _VALUE}
    for name in dict.fromkeys(name for _, env in ends for name in env):
        values = [env.get(name) for _, env in ends]
        cell = frame.cells.get(name)
        if name in entry and all(value is entry[name] for value in values):
            joined[name] = entry[name]
        elif cell and all(holds(cell, value) for value in values):
            joined[name] = narrow(cell, [value for value in values if isinstance(value, Scalar)])
        elif wanted is None or name in wanted:
            forms[name] = former.form(name.strip(), values)
    for block, env in ends:
        with _appending(build, block):
            moves = Moves(build, former.made)
            for name, form in forms.items():
                moves.add(form, env.get(name))
            assert moves.fits
            moves.emit()
    return joined | {name: form for name, form in forms.items() if form is not None}


@dataclass
class _OpenLoop:
    """`seen` collects each carried variable's values at the ends of iterations."""

    forms: dict[str, Maybe]
    targets: set[Var | Buffer]
    seen: dict[str, list[Maybe]]
    left: bool = False
    misfits: set[str] = field(default_factory=set)

    def arrive(self, build: Builder, frame: Frame, wanted: frozenset[str]) -> None:
        moves = Moves(build, self.targets)
        for name in (name for name in self.forms if name in wanted):
            moves.fits = True
            moves.add(self.forms[name], frame.env.get(name))
            self.seen[name].append(frame.env.get(name))
            if not moves.fits:
                self.misfits.add(name)
        moves.emit()


def jump(build: Builder, frame: Frame, leaves: bool) -> Unreachable:
    loop, head, after = frame.loops[-1]
    loop.arrive(build, frame, after if leaves else head)
    loop.left |= leaves
    build.emit(Jump(leaves, build.span))
    return Unreachable()


def loop(
    build: Builder,
    frame: Frame,
    assigned: frozenset[str],
    live: tuple[frozenset[str], frozenset[str]],
    facts: tuple[Expr, ...],
    body: Callable[[], None],
    index: Var | None = None,
    endless: bool = False,
) -> tuple[Block, bool]:
    """Lower a loop's body until the forms of the variables it carries are stable.

    `live` gives the variables live between iterations and after the loop. The second result tells whether
    control gets past the loop. The caller emits the loop statement around the body.
    """
    head, after = live
    carried = sorted(set(assigned) & (head | after))
    entry, outer_cells, span = frame.env, frame.cells, build.span
    seen: dict[str, list[Maybe]] = {name: [entry.get(name)] if name in head else [] for name in carried}
    mark, fallbacks = len(build.born), len(build.fallbacks)
    for _ in range(MAX_WIDENINGS):
        former = Former(build, _made_before(build, build.born[index.name] if index else mark))
        forms = {name: _carried_form(former, name, seen[name], outer_cells.get(name)) for name in carried}
        state = _OpenLoop(forms, former.made, seen)
        cells = {name: cell for name, form in forms.items() if (cell := _cell(form, former.made))}
        changing = {v for cell in cells.values() for v in names(cell.expr, cell.tagged) if isinstance(v, Var)}
        changing -= build.changing
        inside = {n: v for n, v in entry.items() if n not in assigned}
        with build.nested() as prologue:
            frame.env = entry
            state.arrive(build, frame, head)
        frame.env = inside | {n: form for n, form in forms.items() if form is not None and n in head}
        frame.cells = {n: c for n, c in outer_cells.items() if n not in assigned} | cells
        with (
            _opened(build, frame, (state, head, after), changing),
            build.nested(*facts) as block,
            suppress(Unreachable),
        ):
            body()
            build.span = span
            state.arrive(build, frame, head)
        frame.cells, build.span = outer_cells, span
        if not state.misfits:
            build.block += prologue
            frame.env = inside | {n: form for n, form in forms.items() if form is not None and n in after}
            return tuple(block), state.left or not endless
        del build.fallbacks[fallbacks:]
        build.forget_names(mark)
    frame.env = entry
    raise Unsupported("the types of the loop's variables do not settle")


@contextmanager
def _opened(build: Builder, frame: Frame, entry: object, changing: set[Var]) -> Iterator[None]:
    frame.loops.append(entry)
    build.depth += 1
    build.changing |= changing
    build.forget()
    try:
        yield
    finally:
        frame.loops.pop()
        build.depth -= 1
        build.changing -= changing
        build.forget()


def _cell(form: Maybe, made: set[Var | Buffer]) -> Scalar | None:
    form = form.value if isinstance(form, Unsure) else form
    return form if isinstance(form, Scalar) and form.expr in made else None


def _carried_form(former: Former, name: str, values: list[Maybe], outer: Scalar | None) -> Maybe:
    """Numbers always get a cell: the enclosing loop's if it will do, so that one variable spans the nest."""
    bound = [v.value if isinstance(v, Unsure) else v for v in values if v is not None]
    numbers = [value for value in bound if isinstance(value, Scalar)]
    if not bound or len(numbers) < len(bound):
        return former.form(name, values)
    fits = outer is not None and all(set(value.types) <= set(outer.types) for value in numbers)
    cell = outer if outer and fits else new_cell(former.build, name, numbers)
    former.made |= names(cell.expr, cell.tagged)
    return former.unless_unbound(name, cell, values)
