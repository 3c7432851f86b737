"""Running the body of one of the user's modules, and importing those beside a script."""

from __future__ import annotations

import ast
import builtins
import importlib
import importlib.abc
import importlib.machinery
import importlib.util
import linecache
import os
import sys
import tokenize
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from hpfpy_runtime.calls import handover, records, versions
from hpfpy_runtime.calls.function import Function
from hpfpy_runtime.calls.hooks import Hooks
from hpfpy_runtime.calls.routines import Routine
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.versions import Options
from hpfpy_runtime.rewriting import sources
from hpfpy_runtime.rewriting.control import assign, load
from hpfpy_runtime.rewriting.sources import Unit

Types = Mapping[int, Any]
"""The annotations of each function, by the line of its `def`."""

_DECLARE = ".declare"


def read(path: str | os.PathLike[str]) -> Unit:
    with tokenize.open(path) as stream:
        return carried(os.path.abspath(path), stream.read())


def carried(file: str, text: str) -> Unit:
    """Have tracebacks show this text, whatever becomes of the file."""
    linecache.cache[file] = (len(text), None, text.splitlines(keepends=True), file)
    return sources.register(file, text)


def is_hpy(path: str | os.PathLike[str]) -> bool:
    return os.fspath(path).lower().endswith(".hpy")


def types_of(unit: Unit) -> Types:
    """Raises CompileError for a mistake in a .hpy file."""
    return importlib.import_module(versions.COMPILER).annotations(unit) if is_hpy(unit.file) else {}


def execute(unit: Unit, namespace: dict[str, Any], options: Options, types: Types) -> None:
    """The functions of a .hpy file become compiled ones. In a script, so do the module's own loops."""

    def declare(function: FunctionType) -> Function:
        return Function(function, options, types.get(function.__code__.co_firstlineno))

    code = compile(unit.text, unit.file, "exec", dont_inherit=True)
    routine = Routine(unit, unit.tree, code)
    if session.is_script and not session.plain and routine.twin is not None:
        namespace.setdefault("__builtins__", vars(builtins))
        namespace["__doc__"] = ast.get_docstring(unit.tree, clean=False)
        is_eager = sys.version_info < (3, 14) or code.co_flags & sources.FUTURES
        if is_eager and any(isinstance(node, ast.AnnAssign) for node in routine.steps.nodes):
            namespace.setdefault("__annotations__", {})
        hooks = Hooks(routine, FunctionType(code, namespace), options, declared=False)
        hooks.declare = declare
        hooks.twin()()
    elif is_hpy(unit.file):
        handover.everything()
        namespace[_DECLARE] = declare
        exec(_declaring(unit), namespace)
        del namespace[_DECLARE]
    else:
        handover.everything()
        exec(code, namespace)


def _declaring(unit: Unit) -> CodeType:
    body: list[ast.stmt] = []
    for node in unit.tree.body:
        body.append(node)
        if isinstance(node, ast.FunctionDef) and not node.decorator_list:
            body.append(assign(node.name, ast.Call(load(_DECLARE), [load(node.name)], []), node))
    return compile(ast.Module(body, []), unit.file, "exec", dont_inherit=True)


def import_body(unit: Unit, namespace: dict[str, Any], options: Options, types: Types) -> None:
    """Whoever imports a module may look into it unseen."""
    try:
        execute(unit, namespace, options, types)
    finally:
        if not handover.is_idle():
            handover.keep([namespace])
            handover.publish()


class _Loader(importlib.abc.Loader):
    def exec_module(self, module: ModuleType) -> None:
        unit = read(module.__file__ or "")
        import_body(unit, vars(module), records.options_for(Path(unit.file)), types_of(unit))


class Neighbours(importlib.abc.MetaPathFinder):
    """Finds the .hpy and .py files under `root`. It writes nothing, not even byte code."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        folders = [folder for folder in (sys.path if path is None else path) if isinstance(folder, str)]
        usual = importlib.machinery.PathFinder.find_spec(name, folders)
        origin = usual and usual.origin and Path(usual.origin)
        if origin and not origin.is_relative_to(self.root):
            folders = folders[
                : next((k for k, f in enumerate(folders) if origin.is_relative_to(f or ".")), None)
            ]
        own = (Path(folder or ".").absolute() for folder in folders)
        stems = (folder / name.rpartition(".")[2] for folder in own if folder.is_relative_to(self.root))
        source = next(filter(None, (hpy_beside(stem) for stem in stems)), None)
        if source and not (origin and origin.parent == source.parent and records.prevails(origin, source)):
            return importlib.util.spec_from_file_location(name, source, loader=_Loader())
        if not (usual and origin and origin.suffix == ".py" and origin.is_relative_to(self.root)):
            return None
        usual.loader = _Uncached(name, str(origin)) if records.is_generated(origin) else _Loader()
        return usual if sources.is_users_file(name, str(origin)) else None


class _Uncached(importlib.machinery.SourceFileLoader):
    def set_data(self, *args: Any, **keywords: Any) -> None:
        pass


def hpy_beside(stem: Path) -> Path | None:
    found = (stem.with_name(stem.name + suffix) for suffix in (".hpy", ".HPY"))
    return next((path for path in found if path.is_file()), None)


def install(root: Path) -> None:
    sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), Neighbours(root))


def asks_for_ranks(unit: Unit, root: Path) -> bool:
    return not imported(unit, root).isdisjoint({"mpi4py", "hpfpy_runtime"})


@cache
def imported(unit: Unit, root: Path) -> set[str]:
    """The packages that it imports, itself or through modules under `root`."""
    pending, seen, packages = [(Path(unit.file), unit.text)], {Path(unit.file)}, set[str]()
    while pending:
        file, text = pending.pop()
        for base, parts in _imports(file, text, root):
            packages.update(parts[:1] if base == root else ())
            for stem in (base.joinpath(*parts[: length + 1]) for length in range(len(parts))):
                choices = (hpy_beside(stem), stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
                if (found := next((p for p in choices if p and p.is_file()), None)) and found not in seen:
                    seen.add(found)
                    pending.append((found, records.users_text(found)))
    return packages


def _imports(file: Path, text: str, root: Path) -> list[tuple[Path, list[str]]]:
    """The folder from which each import starts, and the parts of its dotted name."""
    try:
        tree = sources.Unit(str(file), text).tree
    except (SyntaxError, ValueError):
        return []  # Python will say so, if the program gets that far.
    found = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found += [(root, alias.name.split(".")) for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = file.parents[min(node.level, len(file.parents)) - 1] if node.level else root
            found += [
                (base, [*filter(None, (node.module or "").split(".")), alias.name]) for alias in node.names
            ]
    return found
