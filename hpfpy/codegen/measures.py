"""The `hp_measure` of a region whose sizes keep changing, from which the executor works out each launch."""

from collections.abc import Sequence

from hpfpy.analysis import footprints
from hpfpy.analysis.footprints import Reference, position
from hpfpy.codegen.c_expressions import CPrinter
from hpfpy.codegen.c_statements import Writer
from hpfpy.codegen.kernels import slot_field
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Const, Expr, Launch, Op, Sum, Var
from hpfpy.ir.walk import names, subexpressions

_ANYWHERE = "-1, -1, 0, INT64_MAX - 1"


def emit_measure(
    launch: Launch, sizes: tuple[Var, ...], work: Expr, references: Sequence[Reference]
) -> str | None:
    """Its body, unless C would have to check the arithmetic of the box."""
    bounds = [bound for dim in launch.dims for bound in (dim.start, dim.stop)]
    if not _is_plain(work, *bounds):
        return None
    out = Writer(c := CPrinter(frozenset()), {}, algebra.ZERO, set())
    for k, size in enumerate(sizes):
        out.declare(size, f"args[{k}].{slot_field(size.type)}")
    for k, bound in enumerate(bounds):
        out.line(f"box[{k}] = {c.index(bound)};")
    forms: dict[Expr, int] = {}
    if subscripts := [subscript for reference in references for subscript in reference.subscripts]:
        with out.braces("if (hp_reach)"):
            for k, subscript in enumerate(subscripts):
                fields = _fields(subscript, len(launch.dims), forms, c)
                out.line(f"hp_reach[{k}] = (hp_subscript){{{fields}}};")
    out.line(f"return {c.index(work)};")
    return "\n".join(out.lines)


def _is_plain(*expressions: Expr) -> bool:
    if not all(isinstance(e, Const | Var | Sum | Op) for e in subexpressions(*expressions)):
        return False
    trial = CPrinter(frozenset())
    for expression in expressions:
        trial.index(expression)
    return not trial.errors


def _fields(subscript: Expr, dims: int, forms: dict[Expr, int], c: CPrinter) -> str:
    """Those of an `hp_subscript`. `forms` numbers the variable parts of the offsets."""
    if (ends := footprints.ends_of(subscript)) is None:
        return _ANYWHERE
    positions = [position(dim) for dim in range(dims)]
    dim = next((dim for dim, at in enumerate(positions) if at in names(*ends)), -1)
    first, last = (algebra.sub(end, positions[dim]) if dim >= 0 else end for end in ends)
    if not names(first, last).isdisjoint(positions) or not _is_plain(first, last):
        return _ANYWHERE
    form = -1
    if algebra.constant(algebra.sub(last, first)) is not None:
        form = forms.setdefault(algebra.from_linear(algebra.linear(first)[0], 0), len(forms))
    return f"{dim}, {form}, {c.index(first)}, {c.index(last)}"
