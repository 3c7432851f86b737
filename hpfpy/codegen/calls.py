"""A call of a kernel: its scalar arguments, and what becomes of its results.

Host code, steady loops in C and emitted programs all take both from here.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from hpfpy.codegen.kernels import Interface, result_slots
from hpfpy.codegen.listing import Expression, Names, assigning
from hpfpy.codegen.suites import Line
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Expr, Launch, Op, Var
from hpfpy.ir.operations import REDUCTIONS
from hpfpy.ir.printing import Printer


class Outcome(NamedTuple):
    """One result: the variables for its `parts`, and the `update` that folds them in.

    One that `may_be_absent` has a value only if some position has stored it.
    """

    parts: list[Var]
    update: Assign
    may_be_absent: bool


class Receipt(NamedTuple):
    """In Python, `assignment` goes before the call, and the `lines` after it."""

    assignment: Names
    lines: list[Line]


def scalar_arguments(interface: Interface, printer: Printer) -> list[str]:
    arguments = []
    for variable in interface.sizes + interface.scalars:
        name = printer.text(variable)
        if variable.type.kind == "c":
            arguments += [f"{name}.real", f"{name}.imag"]
        else:
            arguments.append(f"int({name})" if variable.type.kind == "b" else name)
    return arguments


def outcomes(
    launch: Launch, name: Callable[[Var, int], str], value: Callable[[Var], Expr] = lambda part: part
) -> list[Outcome]:
    """`name` names each part of a result, and `value` reads it."""
    found = []
    for variable, op in launch.results:
        count = len(result_slots(variable, op))
        parts = [replace(variable, name=name(variable, k), small=False) for k in range(count)]
        values: Sequence[Expr] = list(map(value, parts))
        total = algebra.weighted(zip(values, (1 << 32, 1), strict=True)) if parts[1:] else values[0]
        update = Assign(variable, total, launch.span, op if op in REDUCTIONS else None)
        found.append(Outcome(parts, update, op == "last"))
    return found


def assignment(s: Assign, printer: Printer) -> Line:
    value = Op(s.op, (s.target, s.value), s.target.type) if s.op else s.value
    return Line(Expression(printer.tree(value), f"{printer.text(s.target)} = "), s.span)


def receipt(launch: Launch, printer: Printer, fresh: Callable[[str], str]) -> Receipt:
    def converted(part: Var) -> Expr:
        """The runtime gives NumPy's scalars."""
        return Op("cast", (part,), part.type) if part.type.weak else part

    targets, lines = list[str](), []
    for parts, update, may_be_absent in outcomes(
        launch, lambda v, _: fresh(f"{printer.text(v)}_part"), converted
    ):
        targets += map(printer.text, parts)
        line = assignment(update, printer)._replace(span=None)
        lines.append(Line(f"if {targets[-1]} is not None:", suite=[line]) if may_be_absent else line)
    return Receipt(assigning(targets, unpacks=True), lines)
