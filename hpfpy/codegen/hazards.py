"""The loops that GCC would vectorize wrongly before version 14, by taking neighbours for lanes."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Set

from hpfpy.analysis import scalars
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Block, Buffer, Expr, For, If, Load, Op, Stmt, Store, Var
from hpfpy.ir.speculation import is_speculated
from hpfpy.ir.walk import (
    Name,
    blocks,
    effects,
    evaluated,
    jumps,
    map_blocks,
    names,
    operands,
    replacing,
    rewrite_block,
    statements,
    trips,
)
from hpfpy.transform.interchange import is_short


def must_stay_scalar(loop: For) -> bool:
    inner = (s for s in statements(loop.body) if isinstance(s, For))
    if not all(map(is_short, inner)):
        return False
    body = tuple(_unrolled(loop.body))
    motion, reads = _Motion(loop), list(_reads(body, False))
    if _mixes_lanes(motion, reads):
        return True
    apart = [load for load, _ in reads if motion.steps(*load.indices) and not motion.is_stream(load)]
    rows = [row for row in _rows(motion, apart) if len(row) > 1]
    has_pairs = any(_parts(load) > 1 for load, _ in reads)
    is_chained = (rows or has_pairs) and _has_chain(motion, body)
    return bool(is_chained or _reads_too_far(motion, rows, body) or _reads_backwards(motion, apart))


class _Motion:
    """How subscripts change from turn to turn. The `stepping` variables may grow evenly with the index."""

    def __init__(self, loop: For) -> None:
        self.index, self.variant = loop.index, effects(loop).writes
        assignments = (s for s in statements(loop.body) if isinstance(s, Assign))
        sums = (s.target for s in assignments if s.target.type.kind in "iu" and self._is_even(s.value))
        self.stepping: Set[Name] = {loop.index, *sums}

    def _is_even(self, expr: Expr) -> bool:
        is_arithmetic = expr.type.kind in "iu" and not isinstance(expr, Load)
        return not names(expr) & self.variant or (is_arithmetic and all(map(self._is_even, operands(expr))))

    def steps(self, *indices: Expr) -> bool:
        moving = [index for index in indices if names(index) & self.stepping]
        return bool(moving) and all(map(self._is_even, moving))

    def is_stream(self, load: Load) -> bool:
        *rows, last = load.indices
        rests = (algebra.sub(last, self.index), algebra.add(last, self.index))
        return any(not names(*rows, rest) & self.stepping for rest in rests)


def _mixes_lanes(motion: _Motion, reads: list[tuple[Load, bool]]) -> bool:
    """Under a condition, `q[2 * i + 1]` and `q[2 * i]` become one masked load, whose lanes are left unsorted.

    What every turn reads needs no mask, but a read of an integer may be folded away.
    """
    certain = {load for load, is_guarded in reads if not is_guarded and load.type.kind in "fc"}
    neighbours = Counter[Buffer]()
    for load, is_guarded in reads:
        if is_guarded and load not in certain and motion.steps(*load.indices):
            neighbours[load.buffer] += _parts(load) if _parts(load) > 1 or not motion.is_stream(load) else 0
    return any(count > 1 for count in neighbours.values())


def _has_chain(motion: _Motion, body: Block) -> bool:
    """The terms that a turn gives to one total become lanes, which are then summed or loaded wrongly."""
    carried = scalars.assigned(*body) & scalars.exposed(body) - motion.stepping
    updates = [s for s in statements(body) if isinstance(s, Assign) and s.target in carried]
    return len(updates) > len(carried) or not all(s.op and _is_one_term(s.value) for s in updates)


def _is_one_term(value: Expr) -> bool:
    """Real numbers, and their ranks, are not taken apart as integers are."""
    return value.type.kind in "fc" or (isinstance(value, Op) and value.name.startswith("rank_"))


def _reads_backwards(motion: _Motion, apart: list[Load]) -> bool:
    """Neighbours that move down a row are loaded with those beyond its start."""
    falling = (load for load in apart if algebra.linear(load.indices[-1])[0].get(motion.index, 0) < 0)
    return any(len(row) > 1 for row in _rows(motion, falling))


def _reads_too_far(motion: _Motion, rows: list[set[int]], body: Block) -> bool:
    """Where a turn fills more lanes than it reads from a row, a whole vector is loaded, from rows to come."""
    stored = _rows(motion, (s.target for s in statements(body) if isinstance(s, Store)))
    lanes = math.gcd(*map(len, stored), sum(map(_parts, scalars.reductions(*body))))
    lanes &= -lanes  # The vector's length is a multiple of no other factor.
    return lanes > 1 and any((max(row) - min(row) + 1) % lanes for row in rows)


def _rows(motion: _Motion, elements: Iterable[Load]) -> Iterable[set[int]]:
    """The columns of the numbers that lie side by side, and move on together."""
    rows = defaultdict[object, set[int]](set)
    for element in (e for e in elements if motion.steps(*e.indices)):
        column, parts = algebra.linear(element.indices[-1])[1], _parts(element)
        start = element if motion.is_stream(element) else algebra.sub(element.indices[-1], column)
        rows[element.buffer, *element.indices[:-1], start].update(range(column * parts, (column + 1) * parts))
    return rows.values()


def _parts(value: Load | Var) -> int:
    return 2 if value.type.kind == "c" else 1


def _unrolled(block: Block) -> Iterator[Stmt]:
    for s in block:
        if isinstance(s, For) and is_short(s):
            for k in range(algebra.constant(trips(s)) or 0):
                yield from _unrolled(rewrite_block(s.body, replacing({s.index: algebra.add(s.start, k)})))
        else:
            yield map_blocks(s, lambda inner: tuple(_unrolled(inner)))


def _reads(block: Block, is_guarded: bool) -> Iterator[tuple[Load, bool]]:
    """Each element that is read, and whether only under a condition."""
    for s in block:
        for expr in evaluated(s):
            yield from _read_by(expr, is_guarded)
        for inner in blocks(s):
            yield from _reads(inner, is_guarded or isinstance(s, If))
        is_guarded = is_guarded or bool(jumps([s]))


def _read_by(expr: Expr, is_guarded: bool) -> Iterator[tuple[Load, bool]]:
    if isinstance(expr, Load):
        yield expr, is_guarded
    name = expr.name if isinstance(expr, Op) else ""
    is_lazy = name in ("and", "or") or (name == "select" and not is_speculated(expr))
    for k, operand in enumerate(operands(expr)):
        yield from _read_by(operand, is_guarded or (is_lazy and k > 0))
