"""Coming by a source file's functions, and the constants that they use, with no statement run that writes."""

import ast
import contextlib
import io
import os
import sys
import threading
import traceback
from collections.abc import Collection, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from hpfpy.diagnostics import CompileError, Diagnostic
from hpfpy.frontend import source as sources
from hpfpy.frontend.annotations import declared
from hpfpy.frontend.lowering.definitions import unit_of
from hpfpy.frontend.lowering.liveness import assigned, used
from hpfpy.frontend.names import check_directives
from hpfpy_runtime.calls import modules
from hpfpy_runtime.calls.function import Function
from hpfpy_runtime.calls.versions import Options
from hpfpy_runtime.rewriting.sources import FUTURES, Unit

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_TRUNC
_EVENTS = frozenset(
    {f"os.{name}" for name in ("remove", "rename", "mkdir", "rmdir", "chmod", "chown", "link", "symlink")}
    | {f"os.{name}" for name in ("truncate", "utime", "system", "exec", "fork", "posix_spawn", "kill")}
    | {"subprocess.Popen", "socket.connect", "sqlite3.connect", "builtins.input"}
)
_WRITING_MODES = frozenset({"w", "w+", "w-", "a", "x", "r+"})


class Vetoed(BaseException):
    """The program was about to change something outside itself."""


class _Guard(threading.local):
    is_on = False


_guard = _Guard()


@cache
def _listen() -> None:
    def audit(event: str, args: tuple[Any, ...]) -> None:
        if _guard.is_on and (event in _EVENTS or (event == "open" and args[2] & _WRITING)):
            raise Vetoed(event)

    sys.addaudithook(audit)


@contextlib.contextmanager
def without_writes(is_on: bool = True) -> Iterator[None]:
    """Python tells of what its own functions are about to do. Libraries written in C do not."""
    _listen()
    outer = _guard.is_on, sys.dont_write_bytecode
    _guard.is_on, sys.dont_write_bytecode = is_on, True
    try:
        yield
    finally:
        _guard.is_on, sys.dont_write_bytecode = outer


def types_in(source: sources.Source) -> dict[int, dict[str, Any]]:
    """The annotations of the functions that are compiled, as the runtime takes them."""
    nodes = (n for n in source.tree.body if isinstance(n, ast.FunctionDef) and not n.decorator_list)
    found = {node.lineno: declared(source, node) for node in nodes}
    return {
        line: {name: (getattr(d.dtype, "__name__", str(d.dtype)), d.extents) for name, d in types.items()}
        for line, types in found.items()
        if types
    }


def checked_types(unit: Unit) -> dict[int, dict[str, Any]]:
    """Raises CompileError for a mistake in the syntax, a directive or an annotation."""
    try:
        compile(unit.text, unit.file, "exec", dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        sources.parse(unit.text, unit.file)
        raise
    check_directives(source := unit_of(unit).source)
    return types_in(source)


@contextlib.contextmanager
def load(source: sources.Source, options: Options, wanted: Collection[str]) -> Iterator[dict[str, Any]]:
    """A namespace with the `wanted` functions. Of the top level, only what they depend on is run."""
    unit = modules.carried(os.path.abspath(source.file), source.text)
    namespace: dict[str, Any] = {"__name__": Path(source.file).stem, "__file__": source.file}
    types, home = types_in(source), Path(source.file).parent.resolve()
    before = set(sys.modules), sys.path[:], sys.meta_path[:]
    sys.path.insert(0, str(home))
    modules.install(home)
    flags = compile(unit.tree, unit.file, "exec", dont_inherit=True).co_flags & FUTURES
    skipped: set[str] = set()
    try:
        for node in _needed(unit.tree.body, wanted):
            is_definition = isinstance(node, ast.FunctionDef)
            if (
                _opens_to_write(node)
                or (not is_definition and used(node) & skipped)
                or not _execute(node, source, unit, flags, namespace)
            ):
                skipped |= assigned(node)
            elif isinstance(node, ast.FunctionDef) and not node.decorator_list:
                namespace[node.name] = Function(namespace[node.name], options, types.get(node.lineno))
        yield namespace
    finally:
        sys.path[:], sys.meta_path[:] = before[1:]
        for name in set(sys.modules) - before[0]:
            if os.path.dirname(getattr(sys.modules[name], "__file__", None) or "") == str(home):
                del sys.modules[name]


def _needed(body: list[ast.stmt], wanted: Collection[str]) -> list[ast.stmt]:
    """The imports, and the statements that make or may change what the `wanted` names lead to."""
    names, chosen = set(wanted), set[ast.stmt]()
    while more := [node for node in body if node not in chosen and _is_needed(node, names)]:
        chosen.update(more)
        names |= used(*more)
    return [node for node in body if node in chosen]


def _is_needed(node: ast.stmt, names: set[str]) -> bool:
    if isinstance(node, ast.Expr):
        return ast.unparse(node).startswith("sys.path.")
    if isinstance(node, ast.If) and "__name__" in used(node.test):
        return False
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name in names
    stores = (
        n
        for n in ast.walk(node)
        if isinstance(n, ast.Subscript | ast.Attribute) and isinstance(n.ctx, ast.Store)
    )
    is_import = isinstance(node, ast.Import | ast.ImportFrom)
    return is_import or not names.isdisjoint(assigned(node) | used(*(n.value for n in stores)))


def _opens_to_write(node: ast.stmt) -> bool:
    """As `h5py.File(name, "w")` does, unheard."""
    calls = (
        n
        for n in ast.walk(node)
        if isinstance(n, ast.Call) and not isinstance(node, ast.FunctionDef | ast.ClassDef)
    )
    modes = (
        arg
        for call in calls
        for arg in [*call.args[1:2], *(k.value for k in call.keywords if k.arg == "mode")]
    )
    return any(isinstance(mode, ast.Constant) and mode.value in _WRITING_MODES for mode in modes)


def _execute(
    node: ast.stmt, source: sources.Source, unit: Unit, flags: int, namespace: dict[str, Any]
) -> bool:
    """Return whether the statement was allowed to finish."""
    code = compile(ast.Module([node], []), unit.file, "exec", flags, dont_inherit=True)
    try:
        with (
            contextlib.redirect_stdout(io.StringIO()),
            without_writes(not isinstance(node, ast.Import | ast.ImportFrom)),
        ):
            exec(code, namespace)
    except Vetoed:
        return False
    except (Exception, SystemExit) as error:
        if hasattr(error, "render"):
            raise
        hint = 'building runs imports and constants; put other work under `if __name__ == "__main__":`'
        message = traceback.format_exception_only(error)[-1].strip()
        raise CompileError(Diagnostic(message, source.span(node), hint)) from None
    return True
