"""The functions that are lowered, as the compiler sees their source: the user's, and the prelude's."""

import ast
import re
from collections import Counter
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

from hpfpy import diagnostics
from hpfpy.diagnostics import Span
from hpfpy.frontend import source as sources
from hpfpy.frontend.directives.nodes import Align, Directive, Distribute, Processors, Template
from hpfpy.frontend.lowering import handlers
from hpfpy.frontend.lowering.liveness import Liveness, Names, assigned, captured, local_names, used
from hpfpy.frontend.lowering.returns import single_exit
from hpfpy_runtime.calls.callees import FORMULAS, REFLECTING
from hpfpy_runtime.rewriting import sources as texts
from hpfpy_runtime.rewriting.control import LOOPS, Suite, is_hidden, load, own_nodes
from hpfpy_runtime.rewriting.steps import RESULT, Routine, Steps

_MARK = re.compile(r"#\s*HPF\$", re.IGNORECASE)
_CODE = re.compile(r"\w[(\[]|[@*+=]|\bimport\b")


class Definition:
    """A function that is inlined. `shared` are its variables that other code can use.

    So many statements were `wasted` on attempts to inline it, of which the last met that `obstacle`.
    """

    def __init__(self, unit: "Unit", node: Routine) -> None:
        self.unit, self.node = unit, node
        self.wasted, self.obstacle = 0, ""

    @cached_property
    def written(self) -> list[ast.AST]:
        return list(self.node.body) if isinstance(self.node.body, list) else [self.node.body]

    @cached_property
    def body(self) -> Suite:
        return single_exit(self.node) if isinstance(self.node, ast.FunctionDef) else []

    @cached_property
    def locals(self) -> Names:
        return frozenset() if isinstance(self.node, ast.Module) else local_names(self.node)

    @cached_property
    def shared(self) -> Names:
        return captured(*self.written)

    @cached_property
    def volatile(self) -> Names:
        """The variables that may change in the midst of an expression."""
        targets = (node.target for node in own_nodes(*self.written) if isinstance(node, ast.NamedExpr))
        return self.shared | assigned(*targets)

    @cached_property
    def is_generator(self) -> bool:
        return any(isinstance(node, ast.Yield | ast.YieldFrom) for node in own_nodes(*self.written))

    @cached_property
    def last_callee(self) -> str | None:
        """The outer name whose call gives its only result."""
        match [node.value for node in own_nodes(*self.written) if isinstance(node, ast.Return)]:
            case [ast.Call(ast.Name(name))] if name not in self.locals:
                return name if isinstance(self.written[-1], ast.Return) else None
        return None

    @cached_property
    def directives(self) -> list[Directive]:
        inside = (node for node in own_nodes(*self.written) if isinstance(node, ast.stmt))
        return [directive for node in inside for directive in self.unit.directives_of(node)]

    @cached_property
    def directive_names(self) -> Names:
        parts = [part for directive in self.directives for part in _parts(directive)]
        return used(*(p for p in parts if isinstance(p, ast.AST))) | {p for p in parts if isinstance(p, str)}

    @cached_property
    def liveness(self) -> Liveness:
        return Liveness([*self.body, ast.Return(load(RESULT))], self.shared | self.directive_names)


class Root(Definition):
    """A function, or a module's body, that Python is running. Its body is its steps."""

    def __init__(self, unit: "Unit", node: Routine, is_main: bool) -> None:
        super().__init__(unit, node)
        self.steps, self.is_main = Steps(node), is_main

    @cached_property
    def body(self) -> Suite:
        return self.steps.body

    @cached_property
    def liveness(self) -> Liveness:
        mentioned = {getattr(n, "id", getattr(n, "attr", "")) for n in ast.walk(self.node)}
        is_imported = isinstance(self.node, ast.Module) and not self.is_main
        is_open = is_imported or not mentioned.isdisjoint(REFLECTING | {"locals", "vars", "dir", "modules"})
        is_open |= not mentioned.isdisjoint(FORMULAS) and bool(
            re.search("numexpr|pandas", self.unit.source.text)
        )
        quoted = _quoted(self.node)
        exposed = {
            name for name in assigned(*self.body) if (is_open or name in quoted) and not is_hidden(name)
        }
        return Liveness(self.body, self.shared | self.directive_names | exposed, self._catches)

    def _catches(self, step: ast.stmt) -> bool:
        block = self.steps.origins.get(step, step)
        return handlers.catches(block, self.unit.source.tree, self.unit.bound)

    @cached_property
    def constants(self) -> Names:
        """Its variables that are assigned once, outside loops."""
        return self.unit.constants if isinstance(self.node, ast.Module) else _literals(self.written)


def _quoted(node: ast.AST) -> set[str]:
    """The words in what may be code that a library runs, as in `cProfile.run("solve(u)")`."""
    calls = (n for n in ast.walk(node) if isinstance(n, ast.Call) and getattr(n.func, "id", "") != "print")
    given = (arg for call in calls for arg in (*call.args, *(keyword.value for keyword in call.keywords)))
    texts = (arg.value for arg in given if isinstance(arg, ast.Constant) and isinstance(arg.value, str))
    return {word for text in texts if _CODE.search(text) for word in re.findall(r"\w+", text)}


def _literals(body: list[ast.AST]) -> Names:
    stores = (n for n in own_nodes(*body) if isinstance(n, ast.Assign) and isinstance(n.value, ast.Constant))
    return assigned(*stores) & _assigned_once(body)


def _assigned_once(body: list[ast.AST]) -> Names:
    inside = list(own_nodes(*body))
    counts = Counter(n.id for n in inside if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
    repeated = assigned(*(node for node in inside if isinstance(node, LOOPS)))
    return frozenset(name for name, count in counts.items() if count == 1) - repeated


def _parts(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [part for item in value for part in _parts(item)]
    if hasattr(value, "span"):
        return _parts(tuple(getattr(value, name) for name in value.__slots__))
    return [value]


class Unit:
    """A source file. `shared` are the directives at its top level."""

    def __init__(self, source: sources.Source) -> None:
        self.source = source
        self._directives = {(s.lineno, s.col_offset): found for s, found in source.directives.items()}
        top = (d for statement in source.tree.body for d in self.directives_of(statement))
        self.shared = [d for d in top if isinstance(d, Processors | Template | Distribute | Align)]
        self._definitions: dict[ast.AST, Definition] = {}
        self._roots: dict[tuple[texts.Address, bool], Root] = {}

    def directives_of(self, statement: ast.stmt) -> tuple[Directive, ...]:
        """They go by position, since statements are copied as they are simplified."""
        return self._directives.get((statement.lineno, statement.col_offset), ())

    def span(self, node: ast.AST) -> Span:
        return Span(self.source.file, 1, 0, 1, 0) if isinstance(node, ast.Module) else self.source.span(node)

    @cached_property
    def constants(self) -> Names:
        """The globals that look as if they never change."""
        rebound = (n for n in ast.walk(self.source.tree) if isinstance(n, ast.Global))
        return _assigned_once([*self.source.tree.body]) - {name for n in rebound for name in n.names}

    @cached_property
    def variables(self) -> Names:
        return assigned(*self.source.tree.body) - self.constants

    @cached_property
    def bound(self) -> Names:
        """The names, in any scope, of what is neither defined nor imported."""
        nodes = list(ast.walk(self.source.tree))
        stored = (n.id for n in nodes if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Store))
        return frozenset(stored) | {n.arg for n in nodes if isinstance(n, ast.arg)}

    @cached_property
    def generators(self) -> Names:
        functions = (node for node in self._routines.values() if isinstance(node, ast.FunctionDef))
        return frozenset(node.name for node in functions if self.definition(node).is_generator)

    @cached_property
    def finalizes(self) -> bool:
        """Whether it has code for when an object is let go of: `__del__`, or a generator's `finally`."""
        functions = [node for node in self._routines.values() if isinstance(node, ast.FunctionDef)]
        bare = (node for node in functions if node.name in self.generators and not node.decorator_list)
        tidies = any(isinstance(s, ast.Try | ast.With) for node in bare for s in own_nodes(*node.body))
        return tidies or any(node.name == "__del__" for node in functions)

    @cached_property
    def _routines(self) -> dict[texts.Address, Routine]:
        nodes = ast.walk(self.source.tree)
        return {
            texts.address(n): n for n in nodes if isinstance(n, ast.Module | ast.FunctionDef | ast.Lambda)
        }

    def definition(self, node: Routine | texts.Address) -> Definition:
        node = self._routines[node] if isinstance(node, tuple) else node
        if node not in self._definitions:
            self._definitions[node] = Definition(self, node)
        return self._definitions[node]

    def root(self, address: texts.Address, is_main: bool) -> Root:
        if (address, is_main) not in self._roots:
            self._roots[address, is_main] = Root(self, self._routines[address], is_main)
        return self._roots[address, is_main]


@cache
def unit_of(text: texts.Unit) -> Unit:
    """Raises CompileError for a wrong directive.

    With none, Python's own parser will do, and is far quicker.
    """
    if _MARK.search(text.text):
        return Unit(sources.parse(text.text, text.file))
    diagnostics.register(text.file, text.text)
    lines = dict(enumerate(text.text.split("\n"), 1))
    return Unit(sources.Source(text.file, text.text, text.tree, {}, (), lines))


@cache
def _prelude() -> dict[str, tuple[int, str]]:
    """The text of each function, and how many lines come before it. A program needs few of them parsed."""
    paths = sorted((files("hpfpy.frontend.numpy") / "prelude").iterdir(), key=str)
    text = "\n".join(path.read_text(encoding="utf-8") for path in paths if path.name.endswith(".hpy"))
    named, before = {}, 0
    for part in re.split(r"(?<!@remembered\n)^(?=def |@remembered)", text, flags=re.MULTILINE):
        name = part.removeprefix("@remembered\n").removeprefix("def ").partition("(")[0]
        assert name not in named, f"two functions of the prelude are called {name}"
        named[name], before = (before, part), before + part.count("\n")
    return named


_PRELUDE = Unit(sources.Source("<prelude>", "", ast.Module([], []), {}, (), {}))


@cache
def prelude(name: str) -> Definition | None:
    """One of NumPy's functions that are written in the language itself."""
    if name not in _prelude():
        return None
    before, text = _prelude()[name]
    function = ast.parse("\n" * before + text).body[0]
    assert isinstance(function, ast.FunctionDef)
    return _PRELUDE.definition(function)
