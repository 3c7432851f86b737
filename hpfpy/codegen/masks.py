"""The loops that GCC must not vectorize.

Under a condition it loads through a mask. Before version 14 it makes one such load of neighbours in an
interleaved array, as of `q[2 * i + 1]` and `q[2 * i]`, and then forgets to put the lanes in order.
"""

from collections import Counter
from collections.abc import Iterator

from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Block, Buffer, Expr, For, If, Load, Op, Var, While
from hpfpy.ir.speculation import is_speculated
from hpfpy.ir.walk import evaluated, jumps, names, operands, statements, trips


def reads_interleaved(loop: For) -> bool:
    """Whether it may read neighbours under a condition, with a fixed step that is longer than one number."""
    inside = list(statements(loop.body))
    inner = [s for s in inside if isinstance(s, For | While)]
    if not all(isinstance(s, For) and algebra.constant(trips(s)) is not None for s in inner):
        return False
    reads = list(_reads(loop.body, False))
    certain = {load for load, is_guarded in reads if not is_guarded}
    masked = [load for load, _ in reads if load not in certain]
    if not masked:
        return False
    stepping = _stepping(loop.index, [s for s in inside if isinstance(s, Assign)])
    unrolled = {s.index for s in inner if isinstance(s, For)}
    neighbours = Counter[Buffer]()
    for load in masked:
        is_pair = load.type.kind == "c"
        if _steps(load, stepping) and (is_pair or not _is_stream(load, loop.index, stepping)):
            neighbours[load.buffer] += 2 if is_pair or names(*load.indices) & unrolled else 1
    return any(count > 1 for count in neighbours.values())


def _reads(block: Block, is_guarded: bool) -> Iterator[tuple[Load, bool]]:
    """Each element that is read, and whether only under a condition."""
    for s in block:
        for expr in evaluated(s):
            yield from _read_by(expr, is_guarded)
        yield from _reads((*getattr(s, "body", ()), *getattr(s, "orelse", ())), is_guarded or type(s) is If)
        is_guarded = is_guarded or bool(jumps([s]))


def _read_by(expr: Expr, is_guarded: bool) -> Iterator[tuple[Load, bool]]:
    if isinstance(expr, Load):
        yield expr, is_guarded
    name = expr.name if isinstance(expr, Op) else ""
    is_lazy = name in ("and", "or") or (name == "select" and not is_speculated(expr))
    for k, operand in enumerate(operands(expr)):
        yield from _read_by(operand, is_guarded or (is_lazy and k > 0))


def _stepping(index: Var, assignments: list[Assign]) -> set[Expr]:
    """The variables that may grow evenly with the index: those that are no more than sums of integers."""
    sums = (s for s in assignments if s.target.type.kind in "iu" and _is_arithmetic(s.value))
    return {index, *(s.target for s in sums)}


def _is_arithmetic(expr: Expr) -> bool:
    return expr.type.kind in "iu" and not isinstance(expr, Load) and all(map(_is_arithmetic, operands(expr)))


def _steps(load: Load, stepping: set[Expr]) -> bool:
    moving = [index for index in load.indices if names(index) & stepping]
    return bool(moving) and all(map(_is_arithmetic, moving))


def _is_stream(load: Load, index: Var, stepping: set[Expr]) -> bool:
    *rows, last = load.indices
    rests = (algebra.sub(last, index), algebra.add(last, index))
    return any(not names(*rows, rest) & stepping for rest in rests)
