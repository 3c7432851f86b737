"""Index arrays whose values serve a region only as subscripts, so that the runtime may renumber them."""

from collections import Counter
from collections.abc import Collection, Set
from typing import NamedTuple

from hpfpy.ir.nodes import Assign, Buffer, Expr, Launch, Load, Op, Store, Var
from hpfpy.ir.types import INT
from hpfpy.ir.walk import Name, effects, evaluated, loads, names, operands, statements

Probe = tuple[Load, bool, int]
"""An element, whether it is written, and one of its axes."""


class Through(NamedTuple):
    """A subscript is an element of `buffer`, which is checked against `extent`."""

    buffer: Buffer
    extent: Expr


def index_arrays(launch: Launch, probes: Collection[Probe], variant: Set[Name]) -> dict[Probe, Through]:
    """The probes along first axes whose subscripts come from such arrays, directly or through scalars."""
    assignments = [s for s in statements(launch.body) if isinstance(s, Assign)]
    counts, outer = Counter(s.target for s in assignments), {*launch.inputs, *(v for v, _ in launch.results)}
    values = {s.target: s.value for s in assignments if counts[s.target] == 1 and not s.op}
    copies: dict[Expr, Expr] = {
        variable: value for variable, value in values.items() if variable not in outer
    }

    def passed(expr: Expr) -> Expr | None:
        """The expression whose value this one only hands on."""
        if isinstance(expr, Op) and expr.name in ("cast", "promote", "index") and expr.type.kind == "i":
            return expr.args[0] if expr.type.dtype == INT.dtype else None
        return copies.get(expr) if isinstance(expr, Var) else None

    def origin(expr: Expr) -> tuple[Buffer | None, set[Expr]]:
        extents: set[Expr] = set()
        while (inner := passed(expr)) is not None:
            extents.update(expr.args[1:] if isinstance(expr, Op) else ())
            expr = inner
        return (expr.buffer if isinstance(expr, Load) and expr.type.kind in "iu" else None), extents

    found = {}
    for probe in probes:
        buffer, extents = origin(probe[0].indices[0])
        if (
            buffer
            and not probe[2]
            and len(extents) == 1
            and not loads(*extents)
            and not names(*extents) & variant
        ):
            found[probe] = Through(buffer, *extents)
    escaped: set[object] = set(effects(*launch.body).writes)

    def visit(expr: Expr, is_subscript: bool, writes: bool = False) -> None:
        if not is_subscript:
            escaped.add(origin(expr)[0])
        for k, part in enumerate(operands(expr)):
            if isinstance(expr, Load):
                visit(part, not k and (expr, writes, 0) in found)
            else:
                visit(part, not k and passed(expr) is not None)

    for s in statements(launch.body):
        if isinstance(s, Store):
            visit(s.target, False, writes=True)
        for expr in (s.value,) if isinstance(s, Store) else evaluated(s):
            visit(expr, isinstance(s, Assign) and s.target in copies)
    return {probe: through for probe, through in found.items() if through.buffer not in escaped}
