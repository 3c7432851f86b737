"""From a live Python function to its normalized syntax tree, and the frames in which trees are evaluated."""

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

from hpfpy.diagnostics import Span
from hpfpy.frontend import source as sources
from hpfpy.frontend.directives.nodes import Align, Directive, Distribute, Processors, Template
from hpfpy.frontend.lowering.liveness import Liveness, Names, assigned, used
from hpfpy.frontend.lowering.normalize import DONE, normalize, own_nodes
from hpfpy.frontend.symbolic.values import Scalar, Static, Unsupported, Value
from hpfpy_runtime.calls.scopes import source_of

_NOT_COMPILED = {
    ast.Global: "`global`",
    ast.Nonlocal: "`nonlocal`",
    ast.Yield: "`yield`",
    ast.YieldFrom: "`yield`",
    ast.Await: "`await`",
}
_RESIZING = ("append", "extend", "insert", "pop")


class Definition:
    """A function of `source`, already normalized."""

    def __init__(self, unit: "Unit", node: ast.FunctionDef | ast.Lambda) -> None:
        self.unit = unit
        self.node = node
        self.body = node.body if isinstance(node, ast.FunctionDef) else []
        self.locals = assigned(*self.body) | {n.arg for n in ast.walk(node.args) if isinstance(n, ast.arg)}
        self.obstacle = next((_NOT_COMPILED[type(n)] for n in self.nodes if type(n) in _NOT_COMPILED), None)
        self.position = (node.lineno, node.col_offset)
        self.recursive = isinstance(node, ast.FunctionDef) and node.name in used(*self.body) - self.locals

    @cached_property
    def nodes(self) -> list[ast.AST]:
        """A numbering of the tree, by which a suspended block is found again."""
        return list(ast.walk(self.node))

    @cached_property
    def growing(self) -> Names:
        """The variables that may be lists whose length changes."""
        methods = (n for n in self.nodes if isinstance(n, ast.Attribute) and n.attr in _RESIZING)
        added = (n for n in self.nodes if isinstance(n, ast.AugAssign) and isinstance(n.value, ast.List))
        owners = (*(n.value for n in methods), *(n.target for n in added))
        return frozenset(owner.id for owner in owners if isinstance(owner, ast.Name))

    @cached_property
    def directives(self) -> list[Directive]:
        inside = (node for node in own_nodes(*self.body) if isinstance(node, ast.stmt))
        return [directive for node in inside for directive in self.unit.directives.get(node, ())]

    @cached_property
    def liveness(self) -> Liveness:
        assert isinstance(self.node, ast.FunctionDef)
        return Liveness(self.node, self.directive_names)

    @cached_property
    def directive_names(self) -> Names:
        parts = [part for directive in self.directives for part in _parts(directive)]
        return used(*(p for p in parts if isinstance(p, ast.AST))) | {p for p in parts if isinstance(p, str)}


def _parts(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [part for item in value for part in _parts(item)]
    if hasattr(value, "span"):
        return _parts(tuple(getattr(value, name) for name in value.__slots__))
    return [value]


class Unit:
    """A source file whose functions are normalized as they are asked for."""

    def __init__(self, source: sources.Source) -> None:
        self.source = source
        self.directives = dict(source.directives)
        self.definitions: dict[ast.AST, Definition] = {}
        top = (d for statement in source.tree.body for d in source.directives.get(statement, ()))
        self.shared = [d for d in top if isinstance(d, Processors | Template | Distribute | Align)]

    @cached_property
    def functions(self) -> list[ast.FunctionDef | ast.Lambda]:
        return [node for node in ast.walk(self.source.tree) if isinstance(node, ast.FunctionDef | ast.Lambda)]

    @cached_property
    def rebound(self) -> Names:
        """The globals that a function may assign."""
        return frozenset(
            name for n in ast.walk(self.source.tree) if isinstance(n, ast.Global) for name in n.names
        )

    @cached_property
    def assigned_attributes(self) -> Names:
        """The attributes that may be assigned once their object is made."""
        later = (
            node for node in self.functions if getattr(node, "name", "") not in ("__init__", "__post_init__")
        )
        attributes = (
            node for function in later for node in ast.walk(function) if isinstance(node, ast.Attribute)
        )
        return frozenset(node.attr for node in attributes if not isinstance(node.ctx, ast.Load))

    def at(self, position: tuple[int, int]) -> Definition:
        """The function that starts at a line and column. The outermost one around it must be normalized."""
        node = next(node for node in self.functions if (node.lineno, node.col_offset) == position)
        return self.definition(node)

    def definition(self, node: ast.FunctionDef | ast.Lambda) -> Definition:
        if node not in self.definitions:
            if isinstance(node, ast.FunctionDef) and not _is_normalized(node):
                for old, new in normalize(node).items():
                    self.directives[new] = self.directives.pop(old, ()) + self.directives.get(new, ())
            self.definitions[node] = Definition(self, node)
        return self.definitions[node]


@cache
def _unit(file: str, text: str) -> Unit:
    return Unit(sources.parse(text, file))


@cache
def definition_of(function: Any) -> Definition:
    """Raises Unsupported if the function's source is not to be had."""
    if (found := source_of(function)) is not None:
        file, text, name, line = found
        unit = _unit(file, text)
        nodes = [
            n for n in unit.functions if getattr(n, "name", "<lambda>") == name and line in _first_lines(n)
        ]
        if len(nodes) == 1:
            return unit.definition(nodes[0])
    raise Unsupported(f"the source of `{getattr(function, '__name__', function)}` is not available")


def _first_lines(node: ast.FunctionDef | ast.Lambda) -> list[int]:
    return [node.lineno, *(decorator.lineno for decorator in getattr(node, "decorator_list", ()))]


def _is_normalized(node: ast.FunctionDef) -> bool:
    """A nested function is normalized along with the one around it."""
    return assigned(node.body[0]) == {DONE}


@cache
def _prelude() -> tuple[Unit, dict[str, ast.FunctionDef]]:
    # It has no directives and no mistakes to explain, so Python's own parser will do, and is far quicker.
    paths = sorted((files("hpfpy.frontend.numpy") / "prelude").iterdir(), key=str)
    tree = ast.parse(
        "\n".join(path.read_text(encoding="utf-8") for path in paths if path.name.endswith(".hpy"))
    )
    unit = Unit(sources.Source("<prelude>", "", tree, {}, (), {}))
    return unit, {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


def prelude(name: str) -> Definition | None:
    """One of NumPy's functions that are written in the language itself."""
    unit, functions = _prelude()
    return unit.definition(functions[name]) if name in functions else None


@dataclass
class Frame:
    """One activation. Globals are those of `function`; a frame of the prelude has none, and takes the
    span of its `caller`. `cells` are the variables that the loops now open assign in place. `done` holds
    the largest subexpressions of the current statement that are evaluated, and `given` those that
    were when it was suspended. What it returns is named after the caller's `target`."""

    definition: Definition
    function: Static | None
    env: dict[str, Value]
    parent: "Frame | None" = None
    caller: Span | None = None
    cells: dict[str, Scalar] = field(default_factory=dict)
    loops: list[Any] = field(default_factory=list)
    done: list[tuple[ast.AST, Value]] = field(default_factory=list)
    given: dict[ast.AST, Value] = field(default_factory=dict)
    mappings: dict[str, Distribute | Align] = field(default_factory=dict)
    templates: dict[str, Processors | Template] = field(default_factory=dict)
    extents: dict[str, Value] = field(default_factory=dict)
    target: str = "result"

    def visible(self, names: Iterable[str]) -> dict[str, Value]:
        """Those of the variables that are bound here or in an enclosing frame."""
        outer = self.parent.visible(names) if self.parent else {}
        return outer | {name: self.env[name] for name in sorted(names) if name in self.env}

    def span(self, node: ast.AST) -> Span:
        return self.caller or self.definition.unit.source.span(node)
