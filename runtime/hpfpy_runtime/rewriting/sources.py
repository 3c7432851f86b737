"""Which code is the user's, and the text that it was compiled from."""

import __future__

import ast
import hashlib
import linecache
import os
import sys
import warnings
from collections.abc import Iterator
from functools import cache, cached_property
from types import CodeType, FunctionType, ModuleType

from hpfpy_runtime.rewriting.steps import Routine

_PACKAGE_FOLDERS = {"site-packages", "dist-packages"}
_LIBRARIES = {"hpfpy", "hpfpy_runtime", "numpy", "scipy", "mpi4py", "matplotlib", "h5py", "zarr", "tqdm"}
_COMPILED = ("hpfpy.benchmarks", "hpfpy_runtime.library.runge_kutta")
"""Modules of ours that count as the user's."""

FUTURES = __future__.annotations.compiler_flag

Address = tuple[int, int]
"""The line and column of a function's node. The module's body is at (0, 0)."""


class Unit:
    """The text of a file or a notebook's cell."""

    def __init__(self, file: str, text: str) -> None:
        self.file, self.text = file, text
        self._verified: dict[CodeType, Routine | None] = {}

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(self.text.encode(errors="replace")).hexdigest()[:24]

    @cached_property
    def tree(self) -> ast.Module:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(self.text, self.file)

    @cached_property
    def bound(self) -> set[str]:
        """The names that it binds anywhere."""
        nodes = (node for node in ast.walk(self.tree) if not isinstance(getattr(node, "ctx", None), ast.Load))
        return {getattr(node, field, "") for node in nodes for field in ("id", "name", "asname", "arg")}

    @cached_property
    def defined(self) -> frozenset[str]:
        """The names of its functions and methods."""
        return frozenset(node.name for node, _ in self._functions if isinstance(node, ast.FunctionDef))

    def routine(self, code: CodeType) -> Routine | None:
        """The function that `code` was compiled from. None if the text has changed since."""
        if code not in self._verified:
            candidates = self._candidates(code)
            self._verified[code] = candidates[0] if len(candidates) == 1 and self._gives(code) else None
        return self._verified[code]

    def routine_at(self, line: int) -> Routine:
        """The innermost function whose body holds the line."""
        around = (
            n
            for n, _ in self._functions
            if isinstance(n, ast.FunctionDef) and n.lineno < line <= (n.end_lineno or 0)
        )
        return max(around, key=address, default=self.tree)

    def class_around(self, routine: Routine) -> str | None:
        """The name of the innermost class, by which Python changes names that begin with two underscores."""
        return next((name for node, name in self._functions if node is routine), None)

    @cached_property
    def _functions(self) -> list[tuple[ast.FunctionDef | ast.Lambda, str | None]]:
        found: list[tuple[ast.FunctionDef | ast.Lambda, str | None]] = []
        pending: list[tuple[ast.AST, str | None]] = [(self.tree, None)]
        while pending:
            node, around = pending.pop()
            if isinstance(node, ast.FunctionDef | ast.Lambda):
                found.append((node, around))
            around = node.name if isinstance(node, ast.ClassDef) else around
            pending += [(child, around) for child in ast.iter_child_nodes(node)]
        return found

    def _candidates(self, code: CodeType) -> list[ast.FunctionDef | ast.Lambda]:
        starting = [node for node, _ in self._functions if _first_line(node) == code.co_firstlineno]
        named = [node for node in starting if getattr(node, "name", "<lambda>") == code.co_name]
        if len(named) > 1:  # Several lambdas on one line: the innermost whose body holds all instructions.
            spots = {(line, first) for line, _, first, last in code.co_positions() if first != last}
            named = [node for node in named if isinstance(node, ast.Lambda) and _holds(node.body, spots)]
            named = sorted(named, key=address)[-1:]
        return named

    def _gives(self, code: CodeType) -> bool:
        """A notebook compiles each statement of a cell by itself, which gives other instructions."""
        before = [s for s in self.tree.body if _first_line(s) <= code.co_firstlineno]
        flags = code.co_flags & FUTURES
        return _essence(code) in self._essences(tuple(self.tree.body), flags) or (
            _essence(code) in self._essences(tuple(before[-1:]), flags)
        )

    @cache  # noqa: B019  (units live as long as the process)
    def _essences(self, body: tuple[ast.stmt, ...], flags: int) -> set[CodeType]:
        flags |= ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        with warnings.catch_warnings(action="ignore"):
            compiled = compile(ast.Module(list(body), []), self.file, "exec", flags, dont_inherit=True)
        return set(map(_essence, nested_code(compiled)))


def _first_line(node: ast.stmt | ast.Lambda) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _holds(node: ast.expr, spots: set[tuple[int | None, int | None]]) -> bool:
    first, last = (node.lineno, node.col_offset), (node.end_lineno, node.end_col_offset)
    return all(first <= spot < last for spot in spots if None not in spot)


def _essence(code: CodeType) -> CodeType:
    """Equal for one function, whether it was defined by the original of the code around it or by its twin."""
    constants = (_essence(item) if isinstance(item, CodeType) else item for item in code.co_consts)
    nested = 0x10  # CO_NESTED
    return code.replace(co_flags=code.co_flags & ~nested, co_consts=tuple(constants))


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code, and that of all that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def address(routine: Routine) -> Address:
    return (0, 0) if isinstance(routine, ast.Module) else (routine.lineno, routine.col_offset)


_units: dict[str, list[Unit]] = {}


def register(file: str, text: str) -> Unit:
    """Remember a text as it is imported, since its file may be edited while the program runs."""
    known = _units.setdefault(file, [])
    if not any(unit.text == text for unit in known):
        known.insert(0, Unit(file, text))
    return next(unit for unit in known if unit.text == text)


def units() -> list[Unit]:
    return [known[0] for known in _units.values()]


def find(function: FunctionType) -> tuple[Unit, Routine] | None:
    """The source of a function, if there is any that its code was compiled from."""
    code = function.__code__
    for fresh in (False, True):
        if fresh:
            linecache.checkcache(code.co_filename)
            register(code.co_filename, "".join(linecache.getlines(code.co_filename, function.__globals__)))
        for unit in _units.get(code.co_filename, ()):
            try:
                if (routine := unit.routine(code)) is not None:
                    return unit, routine
            except (SyntaxError, ValueError, RecursionError):
                continue
    return None


@cache
def _is_library(name: str, file: str | None) -> bool:
    package = name.partition(".")[0]
    if package in _LIBRARIES and not name.startswith(_COMPILED):
        return True
    if package in sys.stdlib_module_names:  # Unless a file of the user's hides it.
        return file is None or file.startswith(os.path.dirname(os.__file__)) or not file.endswith(".py")
    return name != "__main__" and file is not None and not _PACKAGE_FOLDERS.isdisjoint(file.split(os.sep))


def is_users_file(module: str, file: str) -> bool:
    return not _is_library(module, file)


def is_users(value: FunctionType | ModuleType | type) -> bool:
    """Whether it is part of the program, and not of Python or of an installed package."""
    if isinstance(value, type):
        if not value.__flags__ & (1 << 9):  # Py_TPFLAGS_HEAPTYPE: classes without it are written in C.
            return False
        name = str(value.__module__)
        return not _is_library(name, getattr(sys.modules.get(name), "__dict__", {}).get("__file__"))
    names = value.__globals__ if isinstance(value, FunctionType) else vars(value)
    return not _is_library(str(names.get("__name__")), names.get("__file__"))


_identities: dict[int, tuple[CodeType, str | None]] = {}


def identify(function: FunctionType) -> str | None:
    """Text that changes with the function's source. None if that is not to be had."""
    code = function.__code__
    if id(code) not in _identities:
        found = find(function)
        name = found and f"{code.co_qualname} at {address(found[1])} of {found[0].digest}"
        _identities[id(code)] = (code, name)
    return _identities[id(code)][1]
