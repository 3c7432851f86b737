"""Cache blocking inside a kernel: running its box as smaller boxes, which independent positions allow."""

from dataclasses import replace

from hpfpy.analysis.dependence import Access, accesses
from hpfpy.analysis.rows import joinable_rows
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Assign, Block, Dim, Expr, For, If, Launch, Load, Stmt, Var
from hpfpy.ir.types import INT
from hpfpy.ir.walk import blocks, effects, map_blocks, names, replace_statements, rewrite_block, statements
from hpfpy.transform.interchange import STRIDED, has_few_trips, is_innermost, is_short, stride_penalty

# Positions in a block: along a unit-stride loop whose data is used again, along a strided loop of
# interleaved recurrences, along each side of a transposition, of rows that every outer iteration reads, and
# of columns that go down their rows side by side.
RUN, LANES, SQUARE, PANEL, WIDE = 768, 8, 64, 32, 128
# Where only one array is stored into, longer runs fit, which stream the others better.
LONE_RUN = 2048

# The components of a tensor that are unrolled.
MAX_COPIES = 81

Bounds = tuple[Expr, Expr]


def box_bounds(dim: int) -> tuple[Var, Var]:
    return Var(f"lo{dim}.", INT, small=True), Var(f"hi{dim}.", INT, small=True)


def strips(name: str, bounds: Bounds, width: int, like: Stmt) -> tuple[For, Bounds]:
    """A loop, whose body only starts, over the strips of a range; and the bounds of each strip."""
    count = algebra.floordiv(algebra.add(algebra.sub(bounds[1], bounds[0]), width - 1), width)
    number, low, high = (Var(f"{name}.{part}", INT, small=True) for part in ("strip", "from", "to"))
    body = (
        Assign(low, algebra.add(bounds[0], algebra.mul(number, width)), like.span),
        Assign(high, algebra.least(algebra.add(low, width), bounds[1]), like.span),
    )
    return For(number, algebra.ZERO, count, body, like.span), (low, high)


def confine(launch: Launch) -> Block:
    """The region's code for the box that the kernel is given.

    A short last axis, such as one of coordinates, is hardly ever split. Whole, its loops can be unrolled.
    But rows that have been joined into one are long.
    """
    short = _whole_dims(launch)
    if not short or len(short) == len(launch.dims):
        return _confined(launch, [])
    ends = (zip(box_bounds(k), (launch.dims[k].start, launch.dims[k].stop), strict=True) for k in short)
    whole = algebra.both(*(algebra.eq(*pair) for pairs in ends for pair in pairs))
    other = clip_to_box(launch) if joinable_rows(launch) else _rare(clip_to_box(launch))
    return (If(whole, _confined(launch, short), other, launch.span),)


def _whole_dims(launch: Launch) -> list[int]:
    """Short rows, and other short dims if there are several: lanes can get past one, but not past two."""
    rows = {k for k, dim in enumerate(launch.dims) if _is_short_row(launch.body, dim)}
    unrolled = {s.index for s in statements(launch.body) if isinstance(s, For) and is_short(s)}
    short = {
        k: dim for k, dim in enumerate(launch.dims) if dim.shifts and dict(dim.shifts).keys() <= unrolled
    }
    copies = algebra.constant(algebra.product(algebra.sub(dim.stop, dim.start) for dim in short.values()))
    is_tensor = len(short.keys() - rows) > 1 and copies and copies <= MAX_COPIES
    return sorted(rows | short.keys() if is_tensor else rows)


def clip_to_box(launch: Launch) -> Block:
    body = launch.body
    for k, dim in enumerate(launch.dims):
        body = _clip(body, dim, box_bounds(k))
    return body


def _is_short_row(block: Block, dim: Dim) -> bool:
    shifts = dict(dim.shifts)
    found = [(a, loop) for a in accesses(block) if (loop := a.loop_of(shifts))]
    return (
        bool(shifts)
        and algebra.constant(algebra.sub(dim.stop, dim.start)) is not None
        and all(has_few_trips(loop) and loop.index not in names(*a.element.indices[:-1]) for a, loop in found)
    )


def _rare(block: Block) -> Block:
    inside = (map_blocks(s, _rare) for s in block)
    return tuple(replace(s, independent=False, rare=True) if isinstance(s, For) else s for s in inside)


def _confined(launch: Launch, whole: list[int]) -> Block:
    widths = {k: width for k, width in _widths(launch).items() if k not in whole}
    bounds: list[Bounds] = [box_bounds(k) for k in range(len(launch.dims))]
    outer: list[For] = []
    for k in sorted(widths):
        loop, bounds[k] = strips(launch.dims[k].shifts[0][0].name, bounds[k], widths[k], launch)
        outer.append(loop)
    body = launch.body
    for k in sorted(widths, key=widths.__getitem__):
        body = _shrink(body, launch.dims[k], bounds[k][0], widths[k], not _is_batch(launch, launch.dims[k]))
    for k, dim in enumerate(launch.dims):
        body = body if k in whole else _clip(body, dim, bounds[k])
    # Each block runs the serial loops around it afresh, and so from the scalars that they started with.
    changed = [variable for variable in launch.inputs if outer and variable in effects(*body).writes]
    initial = {variable: Var(f"{variable.name}.initial", variable.type) for variable in changed}
    body = (*(Assign(variable, saved, launch.span) for variable, saved in initial.items()), *body)
    for loop in reversed(outer):
        body = (replace(loop, body=loop.body + body),)
    return (*(Assign(saved, variable, launch.span) for variable, saved in initial.items()), *body)


def _clip(block: Block, dim: Dim, bounds: Bounds) -> Block:
    shifts = dict(dim.shifts)

    def clipped(s: Stmt) -> Stmt:
        if not isinstance(s, For) or s.index not in shifts:
            return map_blocks(s, lambda body: _clip(body, dim, bounds))
        low, high = (algebra.sub(bound, shifts[s.index]) for bound in bounds)
        start = low if algebra.add(s.start, shifts[s.index]) == dim.start else algebra.greatest(s.start, low)
        stop = high if algebra.add(s.stop, shifts[s.index]) == dim.stop else algebra.least(s.stop, high)
        return replace(s, start=start, stop=stop)

    return tuple(map(clipped, block))


def _widths(launch: Launch) -> dict[int, int]:
    """The dims that are worth cutting, with the positions in a block of each."""
    dim_of = {
        index: k
        for k, dim in enumerate(launch.dims)
        if not dim.accumulated and not _repeats_work(launch.body, dim)
        for index, _ in dim.shifts
    }
    found = [a for a in accesses(launch.body) if any(loop.index in dim_of for loop in a.loops)]
    loops = [
        s for s in statements(launch.body) if isinstance(s, For) and s.index in dim_of and not is_short(s)
    ]
    depths = {loop.index: depth for a in found for depth, loop in enumerate(a.loops)}
    loops.sort(key=lambda loop: depths.get(loop.index, 0))
    batches = {k for k in dim_of.values() if _is_batch(launch, launch.dims[k])}
    vector = {dim_of[s.index]: s for s in loops if is_innermost(s) and dim_of[s.index] not in batches}
    strided = {k for k, loop in vector.items() if stride_penalty(loop, loop.body) >= STRIDED}
    nested = {
        dim_of[loop.index] for a in found for loop in a.loops if loop in loops and _around(a, loop, dim_of)
    }
    if strided & nested:
        return {k: LANES if k in strided else 1 for k in nested}
    if nested and (any(_is_revisited(a, dim_of) for a in found) or _hoards(launch, dim_of)):
        columns = {dim_of[loop.index] for loop in loops if stride_penalty(loop, loop.body) < STRIDED}
        run = LONE_RUN if len({a.buffer for a in found if a.writes}) == 1 else RUN
        columns -= batches
        return {k: run if k in vector else 1 if vector else WIDE if k in columns else LANES for k in nested}
    across = {
        dim_of[v] for a in found for v in names(*a.element.indices[-1:]) if isinstance(v, Var) and v in dim_of
    }
    if strided and across - strided:
        return dict.fromkeys(strided | across, SQUARE)
    return dict(panel for a in found if (panel := _panel(a, dim_of)))


def _is_batch(launch: Launch, dim: Dim) -> bool:
    """Whether a dim's loops hold rows that run in vectors by themselves, whatever is done at their ends."""
    split = {index for other in launch.dims for index, _ in other.shifts}
    loops = (s for s in statements(launch.body) if isinstance(s, For) and s.index in dict(dim.shifts))
    rows = [s for loop in loops for s in statements(loop.body) if isinstance(s, For) and is_innermost(s)]
    return bool(rows) and all(
        s.index not in split and s.independent and stride_penalty(s, s.body) < STRIDED for s in rows
    )


def _repeats_work(block: Block, dim: Dim) -> bool:
    """Whether some loop lies apart from those of the dim, so that every block would run all of it."""
    indices = dict(dim.shifts)
    for s in block:
        inside = [x for x in statements((s,)) if isinstance(x, For)]
        if not any(loop.index in indices for loop in inside):
            if not all(map(is_short, inside)):
                return True
        elif getattr(s, "index", None) not in indices and any(_repeats_work(b, dim) for b in blocks(s)):
            return True
    return False


def _around(access: Access, loop: For, dim_of: dict[Var, int]) -> list[For]:
    """The loops around `loop` that are not split."""
    outer = access.loops[: [inner.index for inner in access.loops].index(loop.index)]
    return [other for other in outer if other.index not in dim_of]


def _is_revisited(access: Access, dim_of: dict[Var, int]) -> bool:
    """Whether a sequential loop sweeps over the same elements again and again."""
    walked = names(*access.element.indices)
    split = [loop for loop in access.loops if loop.index in dim_of and loop.index in walked]
    return (
        bool(split)
        and access.writes
        and any(o.index not in walked for o in _around(access, split[-1], dim_of))
    )


def _hoards(launch: Launch, dim_of: dict[Var, int]) -> bool:
    """Whether a temporary spans all positions, though a block's worth would do."""
    inside = {
        id(s)
        for loop in statements(launch.body)
        if getattr(loop, "index", None) in dim_of
        for s in statements((loop,))
    }
    return any(isinstance(s, Alloc) and id(s) not in inside for s in statements(launch.body))


def _panel(access: Access, dim_of: dict[Var, int]) -> tuple[int, int] | None:
    """The dim and width of the lines that a reduction reads again at each position of an outer dim."""
    walked = names(*access.element.indices)
    match [loop for loop in access.loops if not is_short(loop)]:
        case [*_, outer, rows, inner] if (
            outer.index in dim_of and rows.index in dim_of and inner.index not in dim_of
        ):
            reused = outer.index not in walked and {rows.index, inner.index} <= walked
            along_rows = reused and inner.index in names(access.element.indices[-1])
            return (dim_of[rows.index], PANEL if along_rows else WIDE) if reused else None
    return None


def _shrink(block: Block, dim: Dim, first: Expr, width: int, in_lanes: bool) -> Block:
    """Cut the temporaries that span a dim down to one block of it, with that axis last if `in_lanes`."""
    shifts = dict(dim.shifts)
    for alloc in [s for s in statements(block) if isinstance(s, Alloc)]:
        uses = [a for a in accesses(block) if a.buffer == alloc.buffer]
        loops = [a.loop_of(shifts) for a in uses]
        if not uses or any(loop is None or alloc in statements(loop.body) for loop in loops):
            continue
        for axis in range(alloc.buffer.ndim):
            offsets = {
                algebra.sub(a.element.indices[axis], algebra.add(loop.index, shifts[loop.index]))
                for a, loop in zip(uses, loops, strict=True)
                if loop
            }
            if len(offsets) == 1 and (offset := algebra.constant(offsets.pop())) is not None:
                place = alloc.buffer.ndim - 1 if in_lanes else axis
                block = _move_axis(block, alloc, axis, place, algebra.add(first, offset), width)
                break
    return block


def _move_axis(block: Block, alloc: Alloc, axis: int, place: int, origin: Expr, width: int) -> Block:
    def arranged(parts: tuple[Expr, ...], own: Expr) -> tuple[Expr, ...]:
        others = parts[:axis] + parts[axis + 1 :]
        return (*others[:place], own, *others[place:])

    def moved(e: Expr) -> Expr | None:
        if not isinstance(e, Load) or e.buffer != alloc.buffer:
            return None
        return Load(e.buffer, arranged(e.indices, algebra.sub(e.indices[axis], origin)))

    resized = replace(alloc, shape=arranged(alloc.shape, algebra.integer(width)))
    return replace_statements(rewrite_block(block, moved), lambda s: resized if s == alloc else None)
