"""The Python around a call of a kernel: its scalar arguments, and what becomes of its results."""

from collections.abc import Callable
from typing import NamedTuple

from hpfpy.codegen.kernels import Interface, result_slots
from hpfpy.codegen.listing import INDENT
from hpfpy.ir.nodes import Launch, Op, Python
from hpfpy.ir.operations import REDUCTIONS
from hpfpy.ir.printing import Printer, class_name


class Receipt(NamedTuple):
    """`assignment` goes before the call, and the `lines` after it fold the results into their variables."""

    assignment: str
    lines: list[str]


def scalar_arguments(interface: Interface, printer: Printer) -> list[str]:
    arguments = []
    for variable in interface.sizes + interface.scalars:
        name = printer.text(variable)
        if variable.type.kind == "c":
            arguments += [f"{name}.real", f"{name}.imag"]
        else:
            arguments.append(f"int({name})" if variable.type.kind == "b" else name)
    return arguments


def receipt(launch: Launch, printer: Printer, fresh: Callable[[str], str]) -> Receipt:
    targets, lines = [], []
    for variable, op in launch.results:
        name = printer.text(variable)
        targets += (parts := [fresh(f"{name}_part") for _ in result_slots(variable, op)])
        value = f"{class_name(variable.type)}({parts[0]})" if variable.type.weak else parts[0]
        if op in REDUCTIONS:
            value = f"({value} << 32) + int({parts[1]})" if parts[1:] else value
            total = Op(op, (variable, Python(value, (), variable.type)), variable.type)
            lines.append(f"{name} = {printer.text(total)}")
        elif op == "same":
            lines.append(f"{name} = {value}")
        else:
            lines += [f"if {parts[0]} is not None:", f"{INDENT}{name} = {value}"]
    return Receipt(f"{', '.join(targets)}{',' if len(targets) == 1 else ''} = " if targets else "", lines)
