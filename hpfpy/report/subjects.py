"""The calls that a command line asks about: from `--signature`, or else from annotations."""

import ast
import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

import hpfpy_runtime as rt
from hpfpy import loading
from hpfpy.diagnostics import did_you_mean
from hpfpy.frontend import source as sources
from hpfpy.frontend.annotations import Declared, declared, parse_signature
from hpfpy.frontend.names import check_names
from hpfpy.report.rehearsal import Array, Rehearsal
from hpfpy_runtime.calls.function import Function
from hpfpy_runtime.calls.versions import Options

ASSUMED_EXTENTS = (1_000_000, 2000, 160, 40)
"""For an extent that is not given, by the most axes that an argument has."""

ASSUMED_INTEGER, ASSUMED_REAL = 10, 0.5


@dataclass(frozen=True)
class Question:
    """Arrays are NumPy's if `numpy`, and else DistArrays: under `dists`, by parameter, or by rows."""

    file: str
    signatures: Sequence[str] = ()
    disable: frozenset[str] = frozenset()
    numpy: bool = False
    dists: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Subject:
    rehearsal: Rehearsal
    notes: list[str]


@contextlib.contextmanager
def subjects(question: Question) -> Iterator[list[Subject]]:
    """Raises CompileError for a mistake in the source, and ValueError for one in the question."""
    source = sources.read(Path(question.file))
    check_names(source)
    nodes = {node.name: node for node in source.tree.body if isinstance(node, ast.FunctionDef)}
    with loading.load(source, Options(disable=question.disable), nodes) as namespace:
        functions = {name: namespace[name] for name in nodes if isinstance(namespace.get(name), Function)}
        if not functions:
            raise ValueError(f"{question.file} defines no function to compile")
        asked = [parse_signature(text) for text in question.signatures]
        for name, _ in asked:
            if name not in functions:
                hint = did_you_mean(name, functions) or f"it defines {', '.join(functions)}"
                raise ValueError(
                    f"--signature names `{name}`, which is not a function of {question.file}: {hint}"
                )
        types = {name: declared(source, nodes[name]) for name in functions}
        ready = [name for name in functions if types[name] and not _unknown(functions[name], types[name])]
        if not asked and not ready:
            raise ValueError(_how_to_ask(question.file, functions))
        found = [
            _subject(functions[name], types[name], given, question)
            for name, given in asked or [(name, ()) for name in ready]
        ]
        if stray := set(question.dists).difference(*(subject.rehearsal.arguments for subject in found)):
            raise ValueError(f"--dist names `{min(stray)}`, which is not a parameter")
        if not asked and (others := [name for name in functions if name not in ready]):
            found[-1].notes.append(f"Not shown, for lack of types (see --signature): {', '.join(others)}.")
        yield found


def _unknown(function: Function, known: Mapping[str, Any]) -> list[str]:
    return [
        name
        for name, p in function.signature.parameters.items()
        if name not in known and p.default is p.empty and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]


def _how_to_ask(file: str, functions: Mapping[str, Function]) -> str:
    name = list(functions)[-1]
    listed = ", ".join(f"{name}({', '.join(function.parameters)})" for name, function in functions.items())
    subscripted = re.findall(r"(\w+)[\[.]", inspect.getsource(functions[name].python))
    arrays = {*functions[name].parameters[:1], *subscripted}
    example = ", ".join("float64[2000, 2000]" if p in arrays else "10" for p in functions[name].parameters)
    return (
        f"the types of the arguments in {file} are not known. It defines {listed}.\n"
        f'Give a type or a value for each, in the form --signature "{name}({example})", or annotate them,\n'
        f"or let the program supply them: hpfpy run --explain {file}"
    )


def _subject(
    function: Function, types: Mapping[str, Declared], given: tuple[Any, ...], question: Question
) -> Subject:
    signature, called = function.signature, function.__name__
    function.types = {
        name: rt.Declared(np.dtype(each.dtype).name, each.extents) for name, each in types.items()
    }
    try:
        bound = signature.bind_partial(*given)
    except TypeError:
        takes = f"{called}({', '.join(function.parameters)})"
        raise ValueError(f"--signature gives {len(given)} arguments, which is too many for {takes}") from None
    if missing := _unknown(function, {**types, **bound.arguments}):
        raise ValueError(f"the signature of `{called}` lacks its argument `{missing[0]}`")
    bound.apply_defaults()
    values = {name: bound.arguments.get(name, types.get(name)) for name in function.parameters}
    arrays = {
        name: v.extents for name, v in values.items() if isinstance(v, Declared) and v.extents is not None
    }
    usual = ASSUMED_EXTENTS[min(max(map(len, arrays.values()), default=1), len(ASSUMED_EXTENTS)) - 1]
    sizes: dict[object, int] = {
        label: extent
        for name, extents in arrays.items()
        for label, extent in zip(types[name].extents or () if name in types else (), extents, strict=False)
        if isinstance(label, str) and isinstance(extent, int)
    }
    assumed = []
    for name, value in values.items():
        if not isinstance(value, Declared):
            continue
        if value.extents is None:
            kind = np.dtype(value.dtype).kind
            scalar: Any = value.dtype if isinstance(value.dtype, type) else value.dtype.type
            values[name] = scalar(ASSUMED_INTEGER if kind in "biu" else ASSUMED_REAL)
        else:
            shape = tuple(e if isinstance(e, int) else sizes.get(e, usual) for e in value.extents)
            distributed = bool(shape) and not question.numpy
            values[name] = Array(np.dtype(value.dtype), shape, distributed, question.dists.get(name))
        if value.extents is None or not all(isinstance(e, int) or e in sizes for e in value.extents):
            assumed.append(f"{name} = {values[name]}")
    notes = [f"Assumed: {', '.join(assumed)}. Give others with --signature."] * bool(assumed)
    if arrays and question.numpy:
        notes.append("Arguments are NumPy arrays: each rank also holds them whole, and gathers what changed.")
    elif arrays:
        notes.append(
            "Arguments are DistArrays, in blocks of rows unless --dist says otherwise; see also --numpy."
        )
    return Subject(Rehearsal(function, values), notes)
