"""Appends that C notes down, for the runtime's `notes` to carry out."""

from hpfpy.codegen.listing import Expression, Listing, lambda_of
from hpfpy.ir.nodes import Append, Var
from hpfpy.ir.printing import Printer
from hpfpy.ir.walk import names
from hpfpy_runtime.execute.notes import NOTE_WORDS


def is_noted(append: Append) -> bool:
    """Whether it needs only a few real numbers."""
    needed = names(append.code)
    return len(needed) < NOTE_WORDS and all(isinstance(n, Var) and n.type.kind != "c" for n in needed)


def noted_variables(append: Append) -> list[Var]:
    return sorted((v for v in names(append.code) if isinstance(v, Var)), key=lambda v: v.name)


def describe_note(append: Append) -> Listing:
    parameters = [variable.name for variable in noted_variables(append)]
    item = Expression(Printer().tree(append.code.args[0]), lambda_of(parameters, ""))
    return Listing("rt.engine.Note(", [str(append.read), item], ")")
