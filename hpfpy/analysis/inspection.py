"""How the runtime learns what irregular subscripts touch: from a solved formula, or else from an inspector.

An inspector is the slice of a region that evaluates those subscripts, and marks each value in an array.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from hpfpy.analysis import formulas
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import Access, Dependences, accesses, allocated
from hpfpy.analysis.footprints import Reference, position
from hpfpy.analysis.index_arrays import Probe, index_arrays
from hpfpy.analysis.slicing import backward_slice, preceded
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Block, Buffer, Const, Expr, For, If, Launch, Load, Op, Python, Stmt, Store, While
from hpfpy.ir.printing import Printer
from hpfpy.ir.types import Type
from hpfpy.ir.walk import Name, evaluated, loads, names, operands, statements, substitute, trips

_BYTE = Type("uint8")


@dataclass(frozen=True)
class Inspection:
    """`references` have a `Solved` or a `Found` for their irregular subscripts, wherever that is possible.

    Probe k sets `marks[k]`, in the inspector's `bodies[levels[k] - 1]`. `notes` are for users.
    """

    references: list[Reference]
    marks: tuple[Buffer, ...]
    levels: tuple[int, ...]
    bodies: tuple[Block, ...]
    notes: tuple[str, ...]


def uninspected(references: list[Reference]) -> Inspection:
    """Each irregular subscript stands for its whole axis."""
    return Inspection(list(dict.fromkeys(replace(r, access=None) for r in references)), (), (), (), ())


def inspect(launch: Launch, references: list[Reference], aliases: Aliases, symbolic: bool) -> Inspection:
    """With `symbolic` off, formulas are inspected too."""
    if not any(r.irregular for r in references):
        return uninspected(references)
    variant = Dependences(aliases, *launch.body).variant
    chosen: dict[tuple[Reference, int], Expr] = {}
    notes: dict[str, None] = {}
    wanted: dict[tuple[Reference, int], Probe] = {}
    for reference, access, axis in (
        (r, r.access, axis) for r in references for axis in r.irregular if r.access
    ):
        element = _named(access.element, access.writes, axis)
        if access.writes and not access.op and not _is_exact(access, axis, variant):
            notes[f"{element}: whole axis, as the elements stored to form no product of sets"] = None
        elif symbolic and (solution := _solve(access, axis, launch, variant)):
            chosen[reference, axis] = solution.code
            formula, iterations = map(Printer().text, (solution.formula, solution.iterations))
            notes[f"{element}: symbolic; lo <= {formula} < hi only for outer iterations in {iterations}"] = (
                None
            )
        else:
            wanted[reference, axis] = access.element, access.writes, axis
    levels = _levels(launch.body, list(dict.fromkeys(wanted.values())), aliases)
    through = index_arrays(launch, levels, variant)
    for key, probe in wanted.items():
        if probe in through:
            buffer, extent = through[probe]
            text = f"rt.engine.Found({list(levels).index(probe)}, through={buffer.name!a}, extent=__0)"
            chosen[key] = Python(text, (extent,))
        elif probe in levels:
            chosen[key] = Python(f"rt.engine.Found({list(levels).index(probe)})")
        form = "inspector" if probe in levels else "whole axis, as the loop itself changes the indices"
        notes[f"{_named(*probe)}: {form}"] = None
    marks = {probe: Buffer(f"marks.{number}", _BYTE, 1) for number, probe in enumerate(levels)}
    bodies = (
        _inspector(launch.body, {probe: marks[probe] for probe in marks if levels[probe] == level}, aliases)
        for level in range(1, max(levels.values(), default=0) + 1)
    )
    refined = (
        replace(r, subscripts=tuple(chosen.get((r, k), e) for k, e in enumerate(r.subscripts)), access=None)
        for r in references
    )
    return Inspection(
        list(dict.fromkeys(refined)),
        tuple(marks.values()),
        tuple(levels.values()),
        tuple(body or () for body in bodies),
        tuple(notes),
    )


def _named(element: Load, writes: bool, axis: int) -> str:
    along = f" along axis {axis}" * (len(element.indices) > 1)
    return f"{'store to' if writes else 'read of'} `{element.buffer.name}`{along}"


def _across(access: Access, axis: int, variant: frozenset[Name]) -> list[Expr]:
    """The subscripts of the other axes that vary."""
    return [e for k, e in enumerate(access.element.indices) if k != axis and names(e) & variant]


def _is_exact(access: Access, axis: int, variant: frozenset[Name]) -> bool:
    """Whether each value of one subscript goes with the same whole slices along the other axes."""
    others, own = _across(access, axis, variant), access.element.indices[axis]
    inner = access.loops[len(access.loops) - len(others) :]
    fixed = (e for k, e in enumerate(access.element.indices) if k != axis)
    return (
        len(inner) == len(others)
        and not loads(*fixed)
        and all(
            len(loop.body) == 1
            and not isinstance(loop.body[0], If)
            and loop.index not in names(own)
            and not names(loop.start, loop.stop) & variant
            and not loads(loop.start, loop.stop)
            and any(not names(algebra.sub(e, loop.index)) & variant for e in others)
            for loop in inner
        )
    )


def _solve(access: Access, axis: int, launch: Launch, variant: frozenset[Name]) -> formulas.Solution | None:
    subscript = access.element.indices[axis]
    loops = formulas.governing(subscript, access.loops)
    if formulas.is_from_data(subscript, loops, variant):
        return None
    if access.writes and not access.op:
        # Stores are sent home, so each must certainly happen. Competing ones need the inspector.
        everywhere = len(loops) + len(_across(access, axis, variant)) == len(access.loops)
        if not (access.certain and everywhere) or any(access.buffer in d.accumulated for d in launch.dims):
            return None
    shifts = {index: (k, shift) for k, dim in enumerate(launch.dims) for index, shift in dim.shifts}
    placed = {index: algebra.sub(position(k), shift) for index, (k, shift) in shifts.items()}
    nest = []
    for loop in loops:
        number, shift = shifts.get(loop.index, (None, algebra.ZERO))
        start, stop = (algebra.add(substitute(e, placed), shift) for e in (loop.start, loop.stop))
        nest.append(For(loop.index if number is None else position(number), start, stop, (), loop.span))
    dims = {position(k): k for k in range(len(launch.dims))}
    return formulas.solve(substitute(subscript, placed), nest, dims, variant)


def _levels(body: Block, probes: list[Probe], aliases: Aliases) -> dict[Probe, int]:
    """One more than the level of the probes that a probe's slice reads through.

    Left out are those that have no slice, and those that need themselves, as in following a linked list.
    """
    needs: dict[Probe, set[Probe]] = {}
    spelled = {access.element for access in accesses(body)}
    for probe in probes:
        if (sliced := _inspector(body, {probe: Buffer("marks.", _BYTE, 1)}, aliases)) is not None:
            read = {access.element for access in accesses(sliced) if not access.writes}
            # Where the slice holds a subscript in a variable, that may be any of the array's reads.
            vague = {element.buffer for element in read - spelled}
            reading = (other for other in probes if not other[1])
            needs[probe] = {other for other in reading if other[0] in read or other[0].buffer in vague}
    levels: dict[Probe, int] = {}
    while waiting := [probe for probe in needs if probe not in levels]:
        ready = [probe for probe in waiting if needs[probe].isdisjoint(waiting)]
        for probe in ready:
            levels[probe] = 1 + max((levels.get(other, 0) for other in needs[probe]), default=0)
        if not ready:
            del needs[next((probe for probe in waiting if probe in needs[probe]), waiting[0])]
    return levels


def _inspector(body: Block, marks: dict[Probe, Buffer], aliases: Aliases) -> Block | None:
    def marking(s: Stmt) -> Iterator[Stmt]:
        touched = [(e, False, guard) for expr in evaluated(s) for e, guard in _guarded(expr, algebra.TRUE)]
        touched += [(s.target, True, algebra.TRUE)] if isinstance(s, Store) else []
        for element, writes, guard in dict.fromkeys(touched):
            for axis, subscript in enumerate(element.indices):
                if (element, writes, axis) in marks:
                    mark = Store(Load(marks[element, writes, axis], (subscript,)), Const(1, _BYTE), s.span)
                    yield mark if guard == algebra.TRUE else If(guard, (mark,), (), s.span)

    return backward_slice(preceded(body, marking), marks.values(), aliases)


def _guarded(expr: Expr, guard: Expr) -> Iterator[tuple[Load, Expr]]:
    """Each load in an expression, with the condition under which it is evaluated."""
    if isinstance(expr, Load):
        yield expr, guard
    parts = operands(expr)
    for k, part in enumerate(parts):
        match expr:
            case Op("select") if k:
                earlier = [parts[0] if k == 1 else algebra.negate(parts[0])]
            case Op("and" | "or" as name):
                earlier = [e if name == "and" else algebra.negate(e) for e in parts[:k]]
            case _:
                earlier = []
        yield from _guarded(part, algebra.both(guard, *earlier))


def weigher(launch: Launch, total: Load, aliases: Aliases) -> For | None:
    """A loop like the region's outermost that adds up, in `total`, inner trip counts that depend on data."""
    root = launch.body[0]
    if not launch.order or not isinstance(root, For) or len(launch.body) > 1:
        return None
    if launch.dims[launch.order[0]].shifts != ((root.index, algebra.ZERO),) or not algebra.is_nonnegative(
        root.start
    ):
        return None
    test = Dependences(aliases, root)

    def counting(s: Stmt) -> Iterator[Stmt]:
        if isinstance(s, For) and s is not root and (loads(trips(s)) or names(trips(s)) & test.unsteady):
            yield Store(total, algebra.cast(algebra.size(trips(s)), total.type), s.span, "add")

    match backward_slice(preceded((root,), counting), (total.buffer,), aliases):
        case (For() as loop,) if not any(isinstance(s, For | While) for s in statements(loop.body)):
            read = [a.element for a in accesses(loop.body) if not a.writes]
            direct = not any(loads(*e.indices) or names(*e.indices) & test.unsteady for e in read)
            return replace(loop, independent=False) if read and direct and not allocated(loop) else None
    return None
