"""Loops cut into chunks at run time: running sums in two parallel passes, and the weighing of uneven rows."""

from collections.abc import Callable
from dataclasses import replace
from itertools import count

from hpfpy.analysis import scalars
from hpfpy.analysis.aliases import Aliases
from hpfpy.analysis.dependence import accesses, allocated
from hpfpy.analysis.parallel import Splitter
from hpfpy.analysis.slicing import backward_slice
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Block,
    Buffer,
    Dim,
    For,
    If,
    Launch,
    Load,
    Op,
    Python,
    Stmt,
    Store,
    Var,
)
from hpfpy.ir.operations import REDUCTIONS, identity
from hpfpy.ir.types import BOOL, INT
from hpfpy.ir.walk import effects, map_blocks, names, statements


def chunked(
    loop: For, chunk: Var, width: Var, before: Block, after: Block, shared: frozenset[Buffer] = frozenset()
) -> Launch:
    """A region whose positions each run `width` iterations of a loop, between `before` and `after`.

    Chunks are counted from iteration 0, so that they line up with the blocks of the arrays.
    """
    first = algebra.mul(chunk, width)
    start, stop = algebra.greatest(first, loop.start), algebra.least(algebra.add(first, width), loop.stop)
    chunks = algebra.floordiv(algebra.add(loop.stop, width, -1), width)
    body = (*before, replace(loop, start=start, stop=stop), *after)
    outer = For(chunk, algebra.ZERO, chunks, body, loop.span, independent=not shared)
    dim = Dim(((chunk, algebra.ZERO),), algebra.ZERO, chunks, shared)
    return Launch((outer,), (dim,), (0,), _inputs(outer), (), None, loop.span)


def chunk_width(loop: For, width: Var, per_rank: int) -> Assign:
    return Assign(
        width, Python(f"max(-(-__0 // ({per_rank} * rt.engine.workers())), 1)", (loop.stop,), INT), loop.span
    )


def _inputs(loop: For) -> tuple[Var, ...]:
    return tuple(sorted(scalars.exposed((loop,)), key=lambda variable: variable.name))


def split_scans(body: Block, aliases: Aliases) -> Block:
    """Give each serial loop that carries nothing but a running sum a parallel form, for distributed data.

    Each rank adds up its chunk; the totals give the sum at which each chunk starts; then the loop runs.
    """
    taken = {name.name for name in effects(*body).touched}

    def fresh(stem: str) -> str:
        taken.add(name := next(name for k in count(1) if (name := f"{stem}_{k}") not in taken))
        return name

    def visit(block: Block) -> Block:
        return tuple(_scan(s, aliases, fresh) or map_blocks(s, visit) for s in block)

    return visit(body)


def _scan(serial: Stmt, aliases: Aliases, fresh: Callable[[str], str]) -> If | None:
    match serial:
        case Launch((For() as loop,), ()) if algebra.is_nonnegative(loop.start):
            first, loop = _carried_in_variable(loop, fresh)
        case _:
            return None
    carried = scalars.assigned(loop) & scalars.exposed(loop.body)
    ops = {s.op for s in statements(loop.body) if isinstance(s, Assign) and s.target in carried}
    if len(carried) != 1 or len(ops) != 1 or (op := ops.pop()) is None:
        return None
    (total,), span = carried, loop.span
    adding = backward_slice((loop,), carried, aliases)
    if not adding or scalars.reductions(*adding).get(total) != op or {v for v, _ in serial.results} - carried:
        return None
    chunk, width = (Var(fresh(stem), INT, small=True, nonnegative=True) for stem in ("chunk", "width"))
    totals, starts = (Buffer(fresh(stem), total.type, 1) for stem in ("totals", "starts"))
    resume = Assign(total, Load(starts, (chunk,)), span)
    given = replace(loop, body=(replace(resume, value=Load(starts, (loop.index,))), *loop.body))
    dims = [d for d in Splitter(given, frozenset(), aliases).dims() if d.shifts[0][0] == loop.index]
    if not dims or not isinstance(adding[0], For):
        return None
    reset, keep = Assign(total, identity(op, total.type), span), Store(Load(totals, (chunk,)), total, span)
    summing = chunked(adding[0], chunk, width, (reset,), (keep,))
    chunks = summing.dims[0].stop
    step = (Store(Load(starts, (chunk,)), total, span), Assign(total, Load(totals, (chunk,)), span, op))
    prefix = For(chunk, algebra.ZERO, chunks, step, span)
    parallel = (
        *first,
        chunk_width(loop, width, 1),
        *(Alloc(buffer, (chunks,), span) for buffer in (totals, starts)),
        summing,
        Launch((prefix,), (), (), _inputs(prefix), serial.results, None, span),
        chunked(loop, chunk, width, (resume,), (), dims[0].accumulated),
    )
    buffers = dict.fromkeys(a.buffer for a in accesses(serial.body) if a.buffer not in allocated(serial))
    spread = Python(
        f"rt.engine.is_spread({', '.join(f'__{k}' for k in range(len(buffers)))})", (*buffers,), BOOL
    )
    why = "a running sum, which takes two parallel passes if its data are distributed"
    return If(
        algebra.both(algebra.lt(loop.start, loop.stop), spread),
        parallel,
        (replace(serial, obstacle=why),),
        span,
    )


def _carried_in_variable(loop: For, fresh: Callable[[str], str]) -> tuple[Block, For]:
    """Turn `a[i] = op(a[i - 1], a[i])` into a scalar's start, and a loop that carries it."""
    match loop.body:
        case (Store(Load(array, (index,)) as target, value, span, op),) if index == loop.index:
            previous = Load(array, (algebra.sub(index, 1),))
            if op in ("greatest", "least") and array.element.kind == "f":
                return (), loop  # `max(a[i], a[i - 1])` starts afresh after a NaN.
            if op is None and isinstance(value, Op) and value.args == (previous, target):
                op, value = value.name, previous
            if op in REDUCTIONS and value == previous and loop.index not in names(loop.start):
                total = Var(fresh("total"), array.element)
                body = (Assign(total, target, span, op), Store(target, total, span))
                first = Assign(total, Load(array, (algebra.sub(loop.start, 1),)), span)
                return (first,), replace(loop, body=body)
    return (), loop
