"""Rows that a kernel may run as one, which spares short rows the start and the end of a vector loop."""

from hpfpy.ir import algebra
from hpfpy.ir.nodes import Alloc, Buffer, Dim, Expr, For, Launch, Load, Var
from hpfpy.ir.walk import effects, loads, names, perfect_nest, rewrite_block, statements, trips

MIN_ROWS = 28
"""A constant number of rows below this is better unrolled."""


def joinable_rows(launch: Launch) -> list[Buffer]:
    """The arrays that the last two dims walk, if those dims serve only as their last two subscripts.

    Where all of them have rows as long as the box's, running past the end of one row is running the next.
    """
    loops, body = perfect_nest(launch.body[0])
    if (
        launch.body[1:]
        or min(len(loops), len(launch.dims)) < 2
        or any(op == "last" for _, op in launch.results)
    ):
        return []
    if any(isinstance(s, For | Alloc) for s in statements(body)):
        return []
    rows = algebra.constant(trips(loops[-2]))
    if not all(map(_is_all_of, loops[-2:], launch.dims[-2:])) or (rows is not None and rows < MIN_ROWS):
        return []
    indices = [loop.index for loop in loops[-2:]]
    variant = {name.name for name in (*effects(*body).writes, *indices)}
    walked: dict[Buffer, None] = {}

    def taken_out(e: Expr) -> Expr | None:
        if not isinstance(e, Load) or len(e.indices) < 2 or e.buffer.values is not None:
            return None
        rest = (*e.indices[:-2], *map(algebra.sub, e.indices[-2:], indices))
        if any(name.name in variant for name in names(*rest)) or loads(*rest):
            return None
        walked[e.buffer] = None
        variant.add(
            name := f"element.{len(variant)}"
        )  # Equal names would let a choice between two fold away.
        return Var(name, e.type)

    left = effects(*rewrite_block(body, taken_out)).touched
    return [] if left.intersection(indices) else list(walked)


def _is_all_of(loop: For, dim: Dim) -> bool:
    """Whether the loop's bounds become the box's own."""
    shift = dict(dim.shifts).get(loop.index)
    if shift is None or dim.accumulated:
        return False
    return (algebra.add(loop.start, shift), algebra.add(loop.stop, shift)) == (dim.start, dim.stop)
