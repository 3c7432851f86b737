"""`hpfpy build`: from a .hpy file to a module, its C source and its library."""

import ast
import hashlib
import inspect
import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hpfpy import loading
from hpfpy.codegen import module, toolchain
from hpfpy.codegen.library import Library
from hpfpy.diagnostics import CompileError, Diagnostic, Span, did_you_mean, source_line
from hpfpy.frontend import source as sources
from hpfpy.frontend.annotations import Declared, declared, parameters, parse_signature
from hpfpy.frontend.names import check_names
from hpfpy.report.rehearsal import Array, Rehearsal
from hpfpy_runtime.calls import records
from hpfpy_runtime.calls.function import Function
from hpfpy_runtime.calls.modules import hpy_beside
from hpfpy_runtime.calls.reports import ADVICE, Obstacle
from hpfpy_runtime.calls.versions import Options
from hpfpy_runtime.job import library as libraries
from hpfpy_runtime.machine import cost, profile

# The dry run that finds a function's stretches makes up what the signature leaves open, and is brief.
EXTENT, INTEGER, REAL = 24, 3, 0.5
BUDGET, TURNS = 1000, 20

Warn = Callable[[Diagnostic], None]


def build(
    path: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    strict: bool = False,
    cpu: str | None = None,
    disable: Iterable[str] = frozenset(),
    signatures: Iterable[str] = (),
    warn: Warn = lambda diagnostic: None,
) -> Path:
    """Build a file, and the .hpy files beside it that it imports. Return the path of the module.

    Raises CompileError for a mistake in the source, and FileExistsError rather than overwrite a user's file.
    """
    folder = Path(path).parent if output is None else Path(output)
    return _build(
        _Job(folder, Options(strict, frozenset(disable), cpu), warn, set()), Path(path), tuple(signatures)
    )


@dataclass
class _Job:
    folder: Path
    options: Options
    warn: Warn
    started: set[Path]


def _neighbours(source: sources.Source) -> list[Path]:
    """The .hpy files beside the source that it imports."""
    modules = [alias.name for n in ast.walk(source.tree) if isinstance(n, ast.Import) for alias in n.names]
    modules += [n.module for n in ast.walk(source.tree) if isinstance(n, ast.ImportFrom) and n.module]
    return list(
        filter(None, (hpy_beside(Path(source.file).with_name(name)) for name in dict.fromkeys(modules)))
    )


def _build(job: _Job, path: Path, signatures: tuple[str, ...]) -> Path:
    job.started.add(path.resolve())
    source = sources.read(path)
    target, c_file = job.folder / f"{path.stem}.py", job.folder / f"{path.stem}_kernels.c"
    for existing in (target, c_file):
        _refuse_foreign(existing)
    check_names(source)
    for warning in source.warnings:
        job.warn(warning)
    wanted = _wanted(source, signatures)
    job.folder.mkdir(parents=True, exist_ok=True)
    for neighbour in _neighbours(source):
        if neighbour.resolve() not in job.started:
            _build(job, neighbour, ())
    library = Library(toolchain.vector_math() if wanted else frozenset())
    rehearsals: list[Rehearsal] = []
    if wanted:
        with loading.load(source, job.options, [name for name, _ in wanted]) as namespace:
            for name, arguments in wanted:
                if isinstance(function := namespace.get(name), Function):
                    rehearsals.append(_rehearsed(function, arguments, library))
    _report_interpreted(job, [obstacle for rehearsal in rehearsals for obstacle in rehearsal.interpreted])
    old, options, kernels = records.read(target), job.options, _compile(library, c_file, job.options.cpu)
    record = records.Record(kernels.name, options.strict, options.cpu, tuple(sorted(options.disable)))
    versions = [(r, c.host) for each in rehearsals for r, c in zip(each.requests, each.compiled, strict=True)]
    _write(target, module.assemble(source, record, kernels, loading.types_in(source), versions))
    if (
        old
        and old.library != kernels.name
        and re.fullmatch(rf"{re.escape(c_file.stem)}-\w+\.so", old.library)
    ):
        (job.folder / old.library).unlink(missing_ok=True)
    return target


def _rehearsed(function: Function, arguments: Mapping[str, Any], library: Library) -> Rehearsal:
    """`arguments` has a `Declared` or a value for each parameter without a default."""
    signature = function.signature
    for name, parameter in signature.parameters.items():
        is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
        if name not in arguments and parameter.default is parameter.empty and not is_variadic:
            raise ValueError(f"the signature of `{function.__name__}` lacks its argument `{name}`")
    bound = inspect.BoundArguments(signature, {name: _made_up(given) for name, given in arguments.items()})
    bound.apply_defaults()
    invented = frozenset(name for name, given in arguments.items() if _is_open(given))
    rehearsal = Rehearsal(function, bound.arguments, invented=invented, library=library)
    function.types = None
    rehearsal.run(cost.Machine(profile.default(1), 1), BUDGET, TURNS)
    return rehearsal


def _is_open(given: Any) -> bool:
    return isinstance(given, Declared) and not all(isinstance(e, int) for e in given.extents or [None])


def _made_up(given: Any) -> Any:
    if not isinstance(given, Declared):
        return given
    dtype = np.dtype(given.dtype)
    if given.extents is not None:
        return Array(
            dtype, tuple(e if isinstance(e, int) else EXTENT for e in given.extents), distributed=False
        )
    scalar = given.dtype if isinstance(given.dtype, type) else dtype.type
    return scalar(INTEGER if dtype.kind in "biu" else REAL)


def _refuse_foreign(path: Path) -> None:
    is_taken = path.is_symlink() or (path.exists() and path.stat().st_size > 0)
    if is_taken and not records.is_generated(path):
        advice = "hpfpy will not overwrite a file that it did not write: move it, or use -o DIR"
        raise FileExistsError(17, advice, str(path))


def _write(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
    for stale in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):  # Python goes by whole seconds.
        stale.unlink(missing_ok=True)


def _compile(library: Library, c_file: Path, cpu: str | None) -> module.Kernels:
    """The library's name changes with its contents, since a process loads each path only once."""
    if library.is_empty:
        return module.Kernels()
    text = (source := library.source()).text
    name = f"{c_file.stem}-{hashlib.sha256((text + toolchain.identity(cpu)).encode()).hexdigest()[:12]}.so"
    _write(c_file, text)
    toolchain.compile_library(c_file, c_file.with_name(name), cpu, source)
    return module.Kernels(name, libraries.checksum(c_file.with_name(name)), toolchain.cpu_features(cpu))


def _wanted(source: sources.Source, signatures: tuple[str, ...]) -> list[tuple[str, dict[str, Any]]]:
    """The functions to compile now, each with a type or a value for the parameters that have one."""
    functions = {node.name: node for node in source.tree.body if isinstance(node, ast.FunctionDef)}
    types = {name: declared(source, node) for name, node in functions.items()}
    wanted: list[tuple[str, dict[str, Any]]] = []
    for name, arguments in map(parse_signature, signatures):
        if name not in functions:
            hint = did_you_mean(name, functions) or f"it defines {', '.join(functions) or 'none'}"
            raise ValueError(f"--signature names `{name}`, which is not a function of {source.file}: {hint}")
        given = [parameter.arg for parameter in parameters(functions[name])]
        if len(arguments) > len(given):
            raise ValueError(
                f"--signature gives `{name}` {len(arguments)} arguments, but it takes {len(given)}"
            )
        wanted.append((name, dict(zip(given, arguments, strict=False))))
    for name, node in functions.items():
        plain = not (node.args.vararg or node.args.kwarg or node.decorator_list)
        if plain and types[name] and len(types[name]) == len(parameters(node)):
            wanted.append((name, dict[str, Declared](types[name])))
    return wanted


def _report_interpreted(job: _Job, obstacles: list[Obstacle]) -> None:
    found = []
    for file, line, reason, _ in dict.fromkeys(obstacle for obstacle in obstacles if not obstacle.intended):
        text = source_line(file, line)
        span = Span(os.path.relpath(file), line, len(text) - len(text.lstrip()), line, len(text.rstrip()))
        found.append(Diagnostic(f"this statement is interpreted: {reason}", span, ADVICE))
    if found and job.options.strict:
        raise CompileError(*found)
    for diagnostic in found:
        job.warn(diagnostic)
