"""The generated module: SPMD code, then the source as written, with its functions handed to the runtime."""

import ast
import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path

from hpfpy.codegen.library import MARK
from hpfpy.frontend.annotations import declared
from hpfpy.frontend.source import Source
from hpfpy_runtime.calls.versions import FORMAT

_RECORD = "# Built from: "


@dataclass(frozen=True)
class Record:
    """How a module was built, kept in its second line to tell when it is stale."""

    inputs: tuple[str, ...]
    digest: str
    library: str
    features: tuple[str, ...]
    strict: bool
    cpu: str | None
    disable: tuple[str, ...]
    signatures: tuple[str, ...]


def read_record(path: Path) -> Record | None:
    try:
        with path.open(encoding="utf-8") as stream:
            stream.readline()
            fields = json.loads(stream.readline().removeprefix(_RECORD))
        fields.update({key: tuple(value) for key, value in fields.items() if isinstance(value, list)})
        return Record(**fields)
    except (OSError, ValueError, TypeError, AttributeError):
        return None


def assemble(source: Source, record: Record, versions: Mapping[str, list[tuple[str, str]]]) -> str:
    """`versions` has, for each function built now, the name and text of each binder."""
    lines = source.text.split("\n")
    body = source.tree.body
    latest = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
    for node in reversed(body):
        if isinstance(node, ast.FunctionDef) and not node.decorator_list:
            binders = (
                [binder for binder, _ in versions.get(node.name, ())] if latest[node.name] is node else []
            )
            types = {name: _spelled(d.dtype, d.extents) for name, d in declared(source, node).items()}
            arguments = [
                f"line={node.lineno}",
                *[f"types={types!a}"] * bool(types),
                *[f"built=[{', '.join(binders)}]"] * bool(binders),
            ]
            lines.insert(node.lineno - 1, f"@_program.function({', '.join(arguments)})")
    # A docstring and imports from __future__ must stay first.
    leading = [
        n
        for k, n in enumerate(body)
        if getattr(n, "module", "") == "__future__" or (k == 0 and ast.get_docstring(source.tree))
    ]
    split = (leading[-1].end_lineno or 0) if leading else 0
    options = f"strict={record.strict}, disable=frozenset({list(record.disable)}), cpu={record.cpu!a}"
    text = "".join(f"        {line + chr(10)!a}\n" for line in source.text.removesuffix("\n").split("\n"))
    file = ascii(Path(source.file).name)
    header = (
        f"# {MARK} from {file[1:-1]}; edit that file, not this one.\n{_RECORD}{json.dumps(asdict(record))}"
    )
    return "\n".join(
        [
            re.sub("coding(?=[:=])", r"\\u0063oding", header),  # Python would take it for an encoding.
            *lines[:split],
            "import math\n\nimport numpy as np\n\nimport hpfpy_runtime as rt\n\n",
            *(python + "\n" for group in versions.values() for _, python in group),
            "# Functions are compiled from this text for any kinds of arguments that were not foreseen.",
            f"_program = rt.Program(\n    globals(),\n    format={FORMAT},\n    source={file},",
            f"    text=(\n{text}    ),\n    library={record.library!a},",
            f"    features={record.features!a},\n    options=rt.Options({options}),\n)\n",
            *lines[split:],
        ]
    )


def _spelled(dtype: object, extents: tuple[object, ...] | None) -> object:
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    return (name, extents)
