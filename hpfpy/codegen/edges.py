"""The Python that describes the edges of a stretch: what it reads, when it applies, and where it ends."""

import ast
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import PurePath
from typing import Any

from hpfpy.analysis.aliases import stored_buffers
from hpfpy.codegen.listing import INDENT, Expression, Item, Listing, indented, lines_of, prose, tuple_of
from hpfpy.diagnostics import Span
from hpfpy.frontend.lowering.lower import Stretch
from hpfpy.ir.nodes import Buffer
from hpfpy.ir.printing import Printer
from hpfpy.ir.walk import effects
from hpfpy_runtime.rewriting import sources

_MARGIN = len(INDENT)


def binder(stretch: Stretch, run: Iterable[str] = (), fields: Iterable[Item] = (), name: str = "bind") -> str:
    """A function `name(library)` that returns the `rt.Version`. With nothing to `run`, Python works."""
    tree, parameters = Printer().tree, [parameter.name for parameter in stretch.function.parameters]

    def function(name: str, result: ast.expr) -> list[str]:
        head = Listing(f"def {name}(", parameters, "):").lines(_MARGIN)
        return [*head, *indented(Expression(result, "return ").lines(2 * _MARGIN)), ""]

    guards = list(map(tree, stretch.function.guards)) or [ast.Constant(True)]
    lines = [*run, *function("guard", ast.BoolOp(ast.And(), guards) if guards[1:] else guards[0])]
    fields = ["guard=guard", *fields]
    if stretch.work is not None:
        lines += function("work", tree(stretch.work))
        fields += ["work=work", *["guesses=True"] * stretch.guesses]
        fields += [f"size={stretch.size}"] * stretch.recurs
    if run and stretch.largest is not None:
        lines += function("largest", tree(stretch.largest))
        fields.append("largest=largest")
    reads = [line for k, read in enumerate(stretch.inputs) for line in _numbered(_record(read), k)]
    exits = [line for k, taken in enumerate(stretch.exits) for line in _numbered(_record(taken), k)]
    parts = ["inputs=(", *(indented(reads) if reads else ()), "),", "exits=(", *indented(exits), "),"]
    for field in fields:
        *first, last = lines_of(field, 2 * _MARGIN)
        parts += [*first, f"{last},"]
    version = ["return rt.Version(", *indented(parts), ")"]
    return "\n".join([f"def {name}(library):", *indented([*lines, *version]), ""])


def changes(stretch: Stretch) -> list[Item]:
    """The fields that tell what its code does to its inputs."""
    function, fields = stretch.function, list[Item]()
    arrays = [parameter for parameter in function.parameters if isinstance(parameter, Buffer)]
    stored, touched = stored_buffers(function.body), effects(*function.body).touched
    if stores := [ascii(array.name) for array in arrays if array in stored]:
        fields.append(tuple_of(stores, "stores="))
    if unused := [ascii(array.name) for array in arrays if array not in touched]:
        fields.append(tuple_of(unused, "unused="))
    return fields + ["appends=True"] * stretch.appends


def citations(spans: Sequence[Span | None]) -> Listing:
    """The field that ties each line of a function, given what it comes from, to the source."""
    starts: dict[str, list[str]] = defaultdict(list)
    for offset, (before, span) in enumerate(pairwise([None, *spans])):
        if span and span is not before:
            starts[span.file].append(f"{offset}: {span.line}")
    digests = {unit.file: unit.digest for unit in sources.units()}
    files = []
    for file, lines in starts.items():
        source = [f"source={PurePath(file).name!a}", f"digest={digests.get(file, '')!r}"]
        files.append(Listing("rt.Citations(", [*source, Listing("lines={", lines, "}")], ")"))
    return tuple_of(files, "cites=")


def _numbered(record: Listing, number: int) -> list[str]:
    *first, last = record.lines(6 * _MARGIN)
    return [*first, f"{last},  # {number}"]


def _record(record: Any, prefix: str = "") -> Listing:
    """With the fields that differ from their defaults; the leading strings need no names."""
    shown: list[Item] = []
    for k, (name, value) in enumerate(record._asdict().items()):
        if name not in record._field_defaults or ascii(value) != ascii(record._field_defaults[name]):
            label = "" if k == len(shown) < 2 and isinstance(record[0], str) else f"{name}="
            if hasattr(value, "_fields"):
                shown.append(_record(value, label))
            elif name == "outputs":
                shown.append(tuple_of(list(map(_record, value)), label))
            elif isinstance(value, str):
                shown.append(prose(value, label))
            elif type(value) is tuple:
                shown.append(tuple_of(list(map(ascii, value)), label))
            else:
                shown.append(label + ascii(value))
    return Listing(f"{prefix}rt.{type(record).__name__}(", shown, ")")
