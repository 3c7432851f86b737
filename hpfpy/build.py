"""`hpfpy build`: from a .hpy file to a module, its C source and its library."""

import ast
import contextlib
import hashlib
import io
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from hpfpy.codegen import module, toolchain
from hpfpy.codegen.library import MARK, Library
from hpfpy.diagnostics import CompileError, Diagnostic, Span, did_you_mean
from hpfpy.driver import Compiled
from hpfpy.frontend import source as sources
from hpfpy.frontend.annotations import Declared, declared, parameters, parse_signature
from hpfpy.frontend.names import check_names
from hpfpy.frontend.signatures import request_for
from hpfpy.recovery import compile_or_interpret
from hpfpy.specialize import compiler_identity
from hpfpy_runtime.calls.fallback import ADVICE
from hpfpy_runtime.calls.function import Function, Program
from hpfpy_runtime.calls.versions import FORMAT, Options
from hpfpy_runtime.job.library import missing_features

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


def build_if_stale(path: str | os.PathLike[str]) -> Path:
    """The module beside the source, built again, with the options it had, if that is out of date."""
    path = Path(path)
    record = module.read_record(path.with_suffix(".py"))
    if record is None:
        return build(path)
    inputs = [path.parent / name for name in record.inputs]
    whole = not record.library or (path.parent / record.library).is_file()
    if (
        whole
        and all(p.is_file() for p in inputs)
        and record.digest == _digest(inputs)
        and not missing_features(record.features)
    ):
        return path.with_suffix(".py")
    return build(path, None, record.strict, record.cpu, record.disable, record.signatures)


@dataclass
class _Job:
    folder: Path
    options: Options
    warn: Warn
    started: set[Path]


def _digest(inputs: Iterable[Path]) -> str:
    return hashlib.sha256(
        b"\0".join([compiler_identity().encode(), *(p.read_bytes() for p in inputs)])
    ).hexdigest()[:32]


def _neighbours(source: sources.Source) -> list[Path]:
    """The .hpy files beside the source that it imports."""
    modules = [alias.name for n in ast.walk(source.tree) if isinstance(n, ast.Import) for alias in n.names]
    modules += [n.module for n in ast.walk(source.tree) if isinstance(n, ast.ImportFrom) and n.module]
    paths = (Path(source.file).with_name(f"{name}.hpy") for name in dict.fromkeys(modules))
    return [path for path in paths if path.is_file()]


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
    versions: dict[str, list[tuple[str, Compiled]]] = {}
    if wanted:
        with load(source, job.options, job.folder) as namespace:
            for name, arguments in wanted:
                if isinstance(function := namespace.get(name), Function):
                    binder = f"_bind_{name}" + "_" * len(versions.get(name, ()))
                    request = request_for(function, arguments)
                    versions.setdefault(name, []).append(
                        (binder, compile_or_interpret(request, library, binder))
                    )
    _report_fallbacks(job, [compiled for group in versions.values() for _, compiled in group])
    old = module.read_record(target)
    inputs = [path, *_neighbours(source)]
    record = module.Record(
        inputs=tuple(p.name for p in inputs),
        digest=_digest(inputs),
        library=_compile(library, c_file, job.options.cpu),
        features=toolchain.cpu_features(job.options.cpu) if library.functions else (),
        strict=job.options.strict,
        cpu=job.options.cpu,
        disable=tuple(sorted(job.options.disable)),
        signatures=signatures,
    )
    texts = {
        name: [(binder, compiled.python) for binder, compiled in group] for name, group in versions.items()
    }
    _write(target, module.assemble(source, record, texts))
    if (
        old
        and old.library not in ("", record.library)
        and re.fullmatch(rf"{re.escape(c_file.stem)}-\w+\.so", old.library)
    ):
        (job.folder / old.library).unlink(missing_ok=True)
    return target


def _refuse_foreign(path: Path) -> None:
    if path.exists() or path.is_symlink():
        with path.open("rb") as stream:
            if not re.match(rb"(#|/\*) " + MARK.encode(), stream.readline(200)):
                advice = "hpfpy will not overwrite a file that it did not write: move it, or use -o DIR"
                raise FileExistsError(17, advice, str(path))


def _write(path: Path, text: str) -> None:
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)
    for stale in path.parent.glob(f"__pycache__/{path.stem}.*.pyc"):  # Python goes by whole seconds.
        stale.unlink(missing_ok=True)


def _compile(library: Library, c_file: Path, cpu: str | None) -> str:
    """The name of the library, which changes with its contents since a process loads each path only once."""
    if not library.functions:
        return ""
    text = library.source()
    name = f"{c_file.stem}-{hashlib.sha256((text + toolchain.identity(cpu)).encode()).hexdigest()[:12]}.so"
    _write(c_file, text)
    toolchain.compile_library(c_file, c_file.with_name(name), cpu)
    return name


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


def _report_fallbacks(job: _Job, versions: list[Compiled]) -> None:
    unintended = {f.span: f.reason for v in versions for f in v.function.fallbacks if not f.intended}
    found = [
        Diagnostic(f"this statement is interpreted: {reason}", span, ADVICE)
        for span, reason in unintended.items()
    ]
    if found and job.options.strict:
        raise CompileError(*found)
    for diagnostic in found:
        job.warn(diagnostic)


@contextlib.contextmanager
def load(source: sources.Source, options: Options, folder: Path) -> Iterator[dict[str, Any]]:
    """Run the module's top level, but not its main block, for the values of its constants and imports."""
    namespace: dict[str, Any] = {"__name__": Path(source.file).stem, "__file__": source.file}
    program = Program(namespace, FORMAT, source.file, source.text, options=options)
    modules, search = set(sys.modules), sys.path[:]
    sys.path[:0] = homes = [str(folder.resolve()), str(Path(source.file).parent.resolve())]
    try:
        for node in source.tree.body:
            if not isinstance(node, ast.Expr) or ast.unparse(node).startswith("sys.path."):
                _execute(node, source, namespace)
            if isinstance(node, ast.FunctionDef) and not node.decorator_list:
                namespace[node.name] = program.function(node.lineno)(namespace[node.name])
        yield namespace
    finally:
        sys.path[:] = search
        for name in set(sys.modules) - modules:
            if os.path.dirname(getattr(sys.modules[name], "__file__", None) or "") in homes:
                del sys.modules[name]


def _execute(node: ast.stmt, source: sources.Source, namespace: dict[str, Any]) -> None:
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            exec(compile(ast.Module([node], []), source.file, "exec"), namespace)
    except (CompileError, toolchain.ToolchainError):
        raise
    except (Exception, SystemExit) as error:
        span: Span = source.span(node)
        hint = 'building runs imports and constants; put other work under `if __name__ == "__main__":`'
        raise CompileError(
            Diagnostic(traceback.format_exception_only(error)[-1].strip(), span, hint)
        ) from None
