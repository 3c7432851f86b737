"""Check that each name in code and directives refers to something, and that directives agree on ranks."""

import ast
import builtins
import math
import re
import sys
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

import numpy as np

from hpfpy.diagnostics import CompileError, Diagnostic, Span, did_you_mean
from hpfpy.frontend import annotations
from hpfpy.frontend.directives.nodes import (
    RANKS,
    Align,
    Directive,
    Distribute,
    Independent,
    OnHome,
    Processors,
    Template,
)
from hpfpy.frontend.source import Source
from hpfpy.frontend.syntax.scopes import Scope, find_scopes

_MAX_ERRORS = 20
_PREDEFINED = frozenset(
    {
        *vars(builtins),
        "__file__",
        "__builtins__",
        "__annotations__",
        "__class__",
        "__module__",
        "__qualname__",
    }
) - {"_"}
_IMPORTS = {
    "np": "import numpy as np",
    "rt": "import hpfpy_runtime as rt",
    "plt": "import matplotlib.pyplot as plt",
    "MPI": "from mpi4py import MPI",
    **{name: f"import {name}" for name in ("numpy", "scipy", "hpfpy", "math", "cmath", "sys", "os", "time")},
}


@dataclass
class _Known:
    """What one scope can refer to. `ranks` holds numbers of axes, where a declaration fixes them."""

    variables: set[str]
    extents: set[str] = field(default_factory=set)
    grids: dict[str, Processors] = field(default_factory=dict)
    templates: set[str] = field(default_factory=set)
    ranks: dict[str, int] = field(default_factory=dict)

    def has(self, name: str) -> bool:
        return name in self.variables or "*" in self.variables


def check_directives(source: Source) -> None:
    """`check_names`, leaving the names in statements to Python, which complains if it gets there."""
    if source.directives:
        check_names(source, statements=False)


def check_names(source: Source, outer: Iterable[str] = (), statements: bool = True) -> None:
    """Raise `CompileError` for unknown names, wrong annotations and directives that contradict declarations.

    `outer` lists names that are bound outside the text, such as the globals of a function given to `jit`.
    """
    errors: list[Diagnostic] = []
    imports = [node for node in source.tree.body if isinstance(node, ast.ImportFrom)]
    lazy = any(
        node.module == "__future__" and alias.name == "annotations"
        for node in imports
        for alias in node.names
    )
    known: dict[Scope, _Known] = {}
    scopes = find_scopes(source.tree, lazy)
    scopes[0].bound.update(outer)
    if any(read.id in ("globals", "exec") for scope in scopes for read in scope.reads):
        scopes[0].bound.add("*")  # like `import *`, these can bind any name
    for scope in scopes:
        directives = [item for statement in scope.statements for item in source.directives.get(statement, ())]
        here = known[scope] = _inherit(scope, known)
        try:
            _declare(source, scope, here, directives)
        except CompileError as error:
            errors += error.diagnostics
            directives = []  # what they name may be in the declaration that failed
        unknown = {read.id: read for read in reversed(scope.reads) if not here.has(read.id)}
        for name, read in unknown.items():
            if statements and name not in _PREDEFINED and len(errors) < _MAX_ERRORS:
                errors.append(Diagnostic(f"unknown name `{name}`", source.span(read), _hint(name, here)))
        for directive in directives:
            errors += _check_directive(source, directive, here)
    if errors:
        raise CompileError(
            *sorted(errors, key=lambda error: (error.span.line, error.span.column))[:_MAX_ERRORS]
        )


def _inherit(scope: Scope, known: dict[Scope, _Known]) -> _Known:
    """Return what `scope` binds, together with what it sees of the scopes around it."""
    around = next((known[outer] for outer in scope.chain() if outer is not scope), _Known(set()))
    # Only a template's rank is sure to hold in another scope.
    templates = around.templates - scope.bound
    ranks = {name: around.ranks[name] for name in templates}
    return _Known(around.variables | scope.bound, set(around.extents), dict(around.grids), templates, ranks)


def _declare(source: Source, scope: Scope, here: _Known, directives: list[Directive]) -> None:
    """Enter the templates, the grids and the annotated parameters of `scope`."""
    if isinstance(scope.node, ast.FunctionDef):
        assigned = {name for statement in scope.statements for name in _rebinds(statement)}
        for name, declared in annotations.declared(source, scope.node).items():
            here.extents.update(extent for extent in declared.extents or () if isinstance(extent, str))
            if name not in assigned:  # otherwise it may change its shape
                here.ranks[name] = len(declared.extents or ())
    seen: dict[str, Span] = {}
    for directive in directives:
        if isinstance(directive, Processors | Template):
            name = directive.name
            if name in seen:
                message = f"`{name}` is already declared on line {seen[name].line}"
                raise CompileError(
                    Diagnostic(message, _locate(source, directive, name), "choose another name")
                )
            seen[name] = directive.span
            if isinstance(directive, Processors):
                here.grids[name] = directive
            elif name in scope.bound:
                message = f"template `{name}` has the name of a variable"
                raise CompileError(
                    Diagnostic(message, _locate(source, directive, name), "choose another name")
                )
            else:
                here.templates.add(name)
                here.ranks[name] = len(directive.extents)


def _rebinds(statement: ast.stmt) -> Iterator[str]:
    """Yield the names that a statement, apart from those inside it, binds to a new value."""
    if not isinstance(statement, ast.AugAssign):
        for child in ast.iter_child_nodes(statement):
            if isinstance(child, ast.expr | ast.withitem):
                for node in ast.walk(child):
                    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                        yield node.id


def _hint(name: str, here: _Known) -> str:
    if name in _IMPORTS:
        return f"add `{_IMPORTS[name]}`"
    if name in here.extents:
        return f"an annotation's extent is not a variable; assign `{name}` from the array's `.shape`"
    if guess := did_you_mean(name, here.variables):
        return guess
    if len(name) > 1 and (hasattr(math, name) or name in np.__all__):
        return f"did you mean `{'np' if name in np.__all__ else 'math'}.{name}`?"
    if name in sys.stdlib_module_names:
        return f"add `import {name}`"
    return did_you_mean(name, _PREDEFINED) or "assign it, import it, or make it a parameter"


def _check_directive(source: Source, directive: Directive, here: _Known) -> Iterator[Diagnostic]:
    for expression in _expressions(directive):
        for scope in find_scopes(expression):
            for read in scope.reads:
                name = read.id
                local = any(name in outer.bound for outer in scope.chain())
                if not (
                    local or here.has(name) or name in {*here.extents, *here.templates, *_PREDEFINED, RANKS}
                ):
                    hint = "directives may use variables, constants and the extent names of annotations"
                    hint = did_you_mean(name, here.variables | here.extents) or hint
                    yield Diagnostic(f"unknown name `{name}` in a directive", source.span(read), hint)
    match directive:
        case Distribute(names=names, formats=formats):
            for name in names:
                count = (len(formats), "format") if formats else None
                yield from _check_array(source, directive, name, count, here)
            yield from _check_grid(source, directive, here)
        case Align(dummies=dummies, subscripts=subscripts):
            rank = here.ranks.get(directive.target) if dummies is None else len(dummies)
            count = (
                None if rank is None else (rank, "subscript" if dummies is not None else "target dimension")
            )
            yield from _check_array(source, directive, directive.name, count, here)
            count = None if subscripts is None else (len(subscripts), "subscript")
            yield from _check_array(source, directive, directive.target, count, here)
            if directive.name in here.templates:
                span, hint = (
                    _locate(source, directive, directive.name),
                    "distribute it, and align arrays with it",
                )
                yield Diagnostic(f"template `{directive.name}` cannot be aligned", span, hint)
        case Independent(new=new, reductions=reductions):
            for name in (*new, *reductions):
                if not here.has(name):
                    hint = did_you_mean(name, here.variables) or "list variables that the loop assigns"
                    yield Diagnostic(f"unknown variable `{name}`", _locate(source, directive, name), hint)


def _expressions(directive: Directive) -> list[ast.expr]:
    match directive:
        case Processors(extents=extents) | Template(extents=extents):
            return [extent for extent in extents if extent]
        case Distribute(formats=formats):
            return [format.argument for format in formats or () if format.argument]
        case Align(subscripts=subscripts):
            return [term for item in subscripts or () if item for term in (item.scale, item.offset)]
        case OnHome(reference=reference):
            return [reference]
    return []


def _check_array(
    source: Source, directive: Directive, name: str, count: tuple[int, str] | None, here: _Known
) -> Iterator[Diagnostic]:
    """Check that `name` is an array or a template, with an axis for each thing that `count` counts."""
    span, rank = _locate(source, directive, name), here.ranks.get(name)
    if not here.has(name) and name not in here.templates:
        hint = "put the directive inside the function that has the array, or declare a TEMPLATE"
        hint = did_you_mean(name, here.variables | here.templates) or hint
        if name in here.grids:
            hint = f"`{name}` is a processor grid, which goes after ONTO"
        yield Diagnostic(f"unknown array or template `{name}`", span, hint)
    elif rank == 0:
        yield Diagnostic(f"`{name}` is a scalar", span, "only arrays and templates are mapped; remove it")
    elif rank and count and rank != count[0]:
        message = f"`{name}` has {_count(rank, 'dimension')}, but the directive gives {_count(*count)}"
        yield Diagnostic(message, span, "give one for each dimension; `*` leaves a dimension whole")


def _check_grid(source: Source, directive: Distribute, here: _Known) -> Iterator[Diagnostic]:
    if directive.onto is None:
        return
    span, grid = _locate(source, directive, directive.onto), here.grids.get(directive.onto)
    split = sum(format.kind != "*" for format in directive.formats or ())
    if grid is None:
        hint = f"declare it: `#HPF$ PROCESSORS {directive.onto}({', '.join('*' * max(1, split))})`"
        hint = did_you_mean(directive.onto, here.grids) or hint
        yield Diagnostic(f"unknown processor grid `{directive.onto}`", span, hint)
    elif directive.formats and split != len(grid.extents):
        axes = _count(len(grid.extents), "dimension")
        message = f"grid `{grid.name}` has {axes}, but the directive splits {split}"
        yield Diagnostic(message, span, "each format other than `*` takes one dimension of the grid")


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def _locate(source: Source, directive: Directive, name: str) -> Span:
    """Narrow a directive's span to the first mention of `name`."""
    whole = directive.span
    for number in range(whole.line, whole.end_line + 1):
        start = whole.column if number == whole.line else 0
        if found := re.compile(rf"\b{re.escape(name)}\b").search(source.lines[number], start):
            return Span(whole.file, number, found.start(), number, found.end())
    return whole
