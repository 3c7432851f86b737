"""The generated module: the code of the stretches that were built, then the source that is run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from hpfpy.codegen.host import HostCode
from hpfpy.codegen.listing import Item, Listing, pieces, prose
from hpfpy.frontend.source import Source
from hpfpy_runtime.calls.records import MARK, Record
from hpfpy_runtime.calls.versions import FORMAT, Request
from hpfpy_runtime.job.cache import checksum


@dataclass(frozen=True)
class Kernels:
    """The shared library beside the module, and the CPU features that it needs."""

    name: str = ""
    checksum: str = ""
    features: tuple[str, ...] = ()


def assemble(
    source: Source,
    record: Record,
    kernels: Kernels,
    types: Mapping[int, Any],
    versions: Sequence[tuple[Request, HostCode]],
) -> str:
    """`versions` has the code of each binder, with what it was made for."""
    binders, built = [], []
    for k, (request, host) in enumerate(versions):
        name = f"_bind_{re.sub(r'[^A-Za-z0-9_]', '_', request.inputs.function.__name__)}_{k}"
        binders.append(host.text(name) + "\n")
        place = [f"source={request.unit.digest!r}", f"function={request.address}", f"step={request.position}"]
        built.append(Listing("rt.Built(", [name, *place], ")"))
    file = ascii(Path(source.file).name)
    options = [f"strict={record.strict}", f"disable=frozenset({list(record.disable)})", f"cpu={record.cpu!a}"]
    lines = re.findall(r"[^\n]*\n|[^\n]+", source.text) or [""]
    program: list[Item] = [
        "globals()",
        f"format={FORMAT}",
        f"source={file}",
        Listing("text=(", [piece for line in lines for piece in pieces(line, 8)], ")", separator=""),
        prose(kernels.name, "library="),
        f"checksum={kernels.checksum!a}",
        Listing("features=[", list(map(ascii, kernels.features)), "]"),
        Listing("options=rt.Options(", options, ")"),
    ]
    declared = [
        Listing(f"{line}: {{", [_declared(name, *each) for name, each in own.items()], "}")
        for line, own in types.items()
    ]
    run = [Listing("types={", declared, "}"), Listing("built=[", built, "]")]
    rest = [
        "import math\n\nimport numpy as np\n\nimport hpfpy_runtime as rt\n\n",
        *binders,
        "# This text is what runs. What was not foreseen above is compiled from it when it is reached.",
        *Listing("rt.Program(", program, "").lines(0)[:-1],
        *Listing(").run(", run, ")\n").lines(0),
    ]
    text = "\n".join(rest)
    record = replace(record, source=checksum(source.text.encode()), rest=checksum(text.encode()))
    header = f"# {MARK} from {file[1:-1]}; edit that file, not this one.\n{record.line()}\n"
    return re.sub("coding(?=[:=])", r"\\u0063oding", header) + text  # Python would take it for an encoding.


def _declared(name: str, kind: str, extents: tuple[Any, ...] | None) -> Listing:
    fields = [repr(kind)] if extents is None else [repr(kind), f"extents={extents!a}"]
    return Listing(f"{name!a}: rt.Declared(", fields, ")")
