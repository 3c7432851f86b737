"""The Python that describes the edges of a stretch: what it reads, when it applies, and where it ends."""

from collections.abc import Iterable, Mapping
from typing import Any

from hpfpy.codegen.listing import INDENT, Listing, indented, prose, tuple_of
from hpfpy.frontend.lowering.lower import Stretch
from hpfpy.ir.nodes import Sum
from hpfpy.ir.printing import Printer

_MARGIN = len(INDENT)


def binder(stretch: Stretch, run: Iterable[str] = (), fields: Mapping[str, str] | None = None) -> str:
    """A function `bind(library)` that returns the `rt.Version`.

    With no code to `run`, Python does the work.
    """
    text, parameters = Printer().text, [parameter.name for parameter in stretch.function.parameters]

    def function(name: str, parts: list[str], joint: str) -> list[str]:
        rest = [
            f"{joint} ({part})" if " or " in part or " if " in part else f"{joint} {part}" for part in parts
        ]
        result = Listing("return (", [rest[0].removeprefix(joint).strip(), *rest[1:]], ")", separator="")
        return [
            *Listing(f"def {name}(", parameters, "):").lines(_MARGIN),
            *indented(result.lines(2 * _MARGIN)),
            "",
        ]

    lines = [*run, *function("guard", list(map(text, stretch.function.guards)) or ["True"], "and")]
    fields = {"guard": "guard", **(fields or {})}
    if (work := stretch.work) is not None:
        terms = [Sum((term,), 0) for term in work.terms] if isinstance(work, Sum) else [work]
        lines += function(
            "work", [*map(text, terms), *filter("0".__ne__, [str(getattr(work, "constant", 0))])], "+"
        )
        fields["work"] = "work"
    reads = [line for k, read in enumerate(stretch.inputs) for line in _numbered(_record(read), k)]
    exits = [line for k, taken in enumerate(stretch.exits) for line in _numbered(_record(taken), k)]
    parts = ["inputs=(", *(indented(reads) if reads else ()), "),", "exits=(", *indented(exits), "),"]
    parts += [f"{name}={value}," for name, value in fields.items() if value not in ("()", "False")]
    return "\n".join(
        ["def bind(library):", *indented([*lines, "return rt.Version(", *indented(parts), ")"]), ""]
    )


def _numbered(record: Listing, number: int) -> list[str]:
    *first, last = record.lines(5 * _MARGIN)
    return [*first, f"{last},  # {number}"]


def _record(record: Any, prefix: str = "") -> Listing:
    """With the fields that differ from their defaults; the leading strings need no names."""
    shown: list[str | Listing] = []
    for k, (name, value) in enumerate(record._asdict().items()):
        if name not in record._field_defaults or ascii(value) != ascii(record._field_defaults[name]):
            label = "" if k == len(shown) < 2 and isinstance(record[0], str) else f"{name}="
            if hasattr(value, "_fields"):
                shown.append(_record(value, label))
            elif name == "outputs":
                shown.append(tuple_of([str(_record(output)) for output in value], label))
            elif isinstance(value, str) and isinstance(parts := prose(value), Listing):
                shown.append(Listing(f"{label}(", parts.items, ")", separator=""))
            else:
                shown.append(label + ascii(value))
    return Listing(f"{prefix}rt.{type(record).__name__}(", shown, ")")
