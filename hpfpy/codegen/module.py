"""The generated module: the code of the stretches that were built, then the source that is run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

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
    versions: Sequence[tuple[Request, str]],
) -> str:
    """`versions` has the text of each binder, with what it was made for."""
    binders, built = [], []
    for k, (request, python) in enumerate(versions):
        name = f"_bind_{re.sub(r'[^A-Za-z0-9_]', '_', request.inputs.function.__name__)}_{k}"
        binders.append(python.replace("def bind(", f"def {name}(", 1) + "\n")
        place = f"source={request.unit.digest!r}, function={request.address}, step={request.position}"
        built.append(f"        rt.Built({name}, {place}),")
    file = ascii(Path(source.file).name)
    options = f"strict={record.strict}, disable=frozenset({list(record.disable)}), cpu={record.cpu!a}"
    rest = [
        "import math\n\nimport numpy as np\n\nimport hpfpy_runtime as rt\n\n",
        *binders,
        "# This text is what runs. What was not foreseen above is compiled from it when it is reached.",
        "rt.Program(\n    globals(),",
        f"    format={FORMAT},\n    source={file},\n    text=(",
        *(f"        {line!a}" for line in re.findall(r"[^\n]*\n|[^\n]+", source.text) or [""]),
        f"    ),\n    library={kernels.name!a},\n    checksum={kernels.checksum!a},",
        f"    features={' '.join(kernels.features)!a}.split(),",
        f"    options=rt.Options({options}),",
        ").run(\n    types={",
        *(f"        {line}: {declared!a}," for line, declared in types.items()),
        "    },\n    built=[",
        *built,
        "    ],\n)\n",
    ]
    text = "\n".join(rest)
    record = replace(record, source=checksum(source.text.encode()), rest=checksum(text.encode()))
    header = f"# {MARK} from {file[1:-1]}; edit that file, not this one.\n{record.line()}\n"
    return re.sub("coding(?=[:=])", r"\\u0063oding", header) + text  # Python would take it for an encoding.
