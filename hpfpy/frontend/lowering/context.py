"""The state of lowering, and the few operations through which its modules call one another."""

import ast
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from hpfpy.diagnostics import Span
from hpfpy.frontend.directives.nodes import Align, Distribute, Processors, Template
from hpfpy.frontend.lowering.definitions import Definition, Root
from hpfpy.frontend.lowering.joins import parts_of
from hpfpy.frontend.lowering.liveness import Names
from hpfpy.frontend.lowering.memory import Env, Location, Memory, Owner, Source
from hpfpy.frontend.lowering.reading import Reader
from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import Array, Ref, Retry, Scalar, Suspend, Unsupported, Value
from hpfpy.ir.nodes import Alloc, Append, Buffer, Expr
from hpfpy.ir.walk import names
from hpfpy_runtime.calls.lookup import original
from hpfpy_runtime.calls.versions import Exit, Request
from hpfpy_runtime.rewriting.control import is_hidden

Consumer = Callable[[Value], None]


@dataclass(eq=False)
class Frame(Owner):
    """One activation, with the variables `locals`.

    It sees those of its `parent`, and the cells and globals of `function`. A frame of the prelude has no
    function, and takes the span of its `caller`. What it returns is named after the caller's `target`.
    What a generator yields goes to its `consumer`.
    """

    definition: Definition
    function: Ref | None
    locals: Names
    parent: "Frame | None" = None
    caller: Span | None = None
    mappings: dict[str, Distribute | Align] = field(default_factory=dict)
    templates: dict[str, Processors | Template] = field(default_factory=dict)
    extents: dict[str, Value] = field(default_factory=dict)
    target: str = "result"
    consumer: Consumer | None = None

    def span(self, node: ast.AST) -> Span:
        return self.caller or self.definition.unit.span(node)


@dataclass(frozen=True)
class Checkpoint:
    """The start of the statement of Python's frame that is being lowered."""

    position: int
    env: Env
    effects: int
    loops: int


class Context(ABC):
    """`root` is the frame that Python is running. While `sealed`, control cannot be given back to Python.

    Elements are read `eagerly` in statements that call a function, which might store into them.
    `unrolled` is how many times the statement at hand is being lowered by the loops around it. What was
    `refused` in a whole statement is not lowered again when its steps are tried.
    """

    def __init__(self, build: Builder, request: Request, definition: Root) -> None:
        self.build, self.request, self.definition = build, request, definition
        self.reader = Reader(build, request)
        self.memory = Memory(build, self.reader)
        function = self.reader.value("function", None, None, "function")
        assert isinstance(function, Ref)
        self.root = self.frame = Frame(definition, function, definition.locals)
        self.inlining: tuple[Definition, ...] = ()
        self.loops: list[Any] = []
        self.exits: list[Exit] = []
        self.checkpoint = Checkpoint(request.position, {}, 0, 0)
        self.carried: dict[Hashable, set[Location]] = {}
        self.refused: dict[Hashable, Unsupported] = {}
        #: The short loops that are open, by their indices. One is unrolled if its index picks from a list.
        self.unrollable: dict[Hashable, Hashable] = {}
        self.appended: set[Hashable] = set()
        self.listed: list[tuple[Append, set[Buffer]]] = []  # Each append, with the arrays that it copies.
        #: The tables of lists that are appended to, and the cost of finding those, by what stands for each.
        self.bins: dict[Ref, tuple[Ref, Expr]] = {}
        self.inspected: set[Hashable] = set()
        self.copied: set[Hashable] = set()
        #: The containers that are read as arrays, each with the sort of its items and what the copy costs.
        self.columns: dict[tuple[int, str], Expr] = {}
        self.stored: set[Hashable] = set()
        self.counted_back: set[Hashable] = set()
        self.ends: set[Hashable] = set()  # The last items and the lengths of lists that have been read.
        self.sealed = self.eagerly = False
        self.unrolled = 1

    @abstractmethod
    def evaluate(self, node: ast.expr) -> Value: ...

    @abstractmethod
    def truth(self, value: Value) -> Expr: ...

    @abstractmethod
    def apply(self, function: Value, args: list[Value], keywords: dict[str, Value]) -> Value: ...

    @abstractmethod
    def library(self, name: str, *args: Value) -> Value:
        """Apply a function of the prelude."""

    @abstractmethod
    def store(self, target: ast.expr, value: Value) -> None: ...

    @abstractmethod
    def suite(self, statements: list[ast.stmt]) -> None: ...

    @abstractmethod
    def open(self, before: int) -> None:
        """Note the present frame's directives above line `before`."""

    def want_known(self, key: Value) -> None:
        """Start again with a loop unrolled, if that might make the key a constant."""
        for name in sorted(names(key.expr), key=lambda name: name.name) if isinstance(key, Scalar) else ():
            if name in self.unrollable:
                raise Retry(self.unrollable[name])

    def locate(self, name: str) -> Location:
        """Where a name of the user's lives."""
        if name.startswith("__") and not name.endswith("__"):
            raise Unsupported("Python changes names that begin with two underscores")
        frame = self.frame
        while name not in frame.locals and frame.parent:
            frame = frame.parent
        if name in frame.locals or is_hidden(name):
            return self._variable(frame if name in frame.locals else self._body_frame(), name)
        assert frame.function is not None
        code = self.reader.object(frame.function)
        if name in original(code).__code__.co_freevars:
            cell = self.reader.part("cell", name, frame.function)
            assert isinstance(cell, Ref) and cell.read is not None
            own = self.reader.log[cell.read].found.name
            return (
                self._variable(self.root, own)
                if own
                else self.memory.outside(cell, "attribute", "cell_contents", True)
            )
        names = self.reader.part("globals", None, frame.function)
        assert isinstance(names, Ref)
        return self.memory.outside(names, "global", name, name not in frame.definition.unit.variables)

    def _body_frame(self) -> Frame:
        """The frame whose statements are being lowered: that of a comprehension has none."""
        frame = self.frame
        while frame.parent and frame.parent.definition is frame.definition:
            frame = frame.parent
        return frame

    def _variable(self, frame: Frame, name: str) -> Location:
        location = Location(frame, name)
        if frame is self.root and location not in self.memory.sources:
            self.memory.sources[location] = Source("variable", name, None, name in self.definition.constants)
        return location

    def locations(self, names: Names) -> frozenset[Location]:
        """Those of the names that only the present frame's own statements can read."""
        frame = self.frame
        is_module = isinstance(frame.definition.node, ast.Module)
        return frozenset(
            self.locate(n) for n in sorted(names) if n in frame.locals or is_hidden(n) or is_module
        )

    def is_lost(self, array: Array, dead: Container[Location]) -> bool:
        """Whether it was made in the present block, and only the `dead` locations lead to its memory."""
        if not any(isinstance(s, Alloc) and s.buffer == array.buffer for s in self.build.block):
            return False
        kept = (at for at in self.memory.env if at not in dead)
        # A function of the prelude may leave its variables behind, but keeps nothing.
        others = (self.memory.env[at] for at in kept if getattr(at.owner, "function", True) is not None)
        return not any(array.buffer in names(*parts_of(other)) for other in others)

    @contextmanager
    def inside(self, frame: Frame) -> Iterator[None]:
        outer = self.frame, self.eagerly, self.build.span, self.build.target
        self.frame, frame.target = frame, self.build.target
        try:
            yield
        finally:
            self.frame, self.eagerly, self.build.span, self.build.target = outer

    @contextmanager
    def seal(self, sealed: bool = True) -> Iterator[None]:
        outer, self.sealed = self.sealed, self.sealed or sealed
        try:
            yield
        finally:
            self.sealed = outer

    @contextmanager
    def once(self, site: Hashable) -> Iterator[None]:
        """Refuse at once what has been refused before, where Python can take over."""
        is_open = self.frame is self.root and not self.sealed
        if is_open and site in self.refused:
            raise self.refused[site]
        try:
            yield
        except Unsupported as problem:
            if is_open and not isinstance(problem, Suspend):
                self.refused[site] = Unsupported(str(problem))
            raise

    @contextmanager
    def attempt(self, *failures: type[Exception]) -> Iterator[None]:
        """Take back all that was done if it turns out to be unsupported, or meets one of `failures`."""
        build, memory = self.build, self.memory
        state = dict(memory.env), memory.cells, build.effects, build.span, self.checkpoint
        exits, sides = len(self.exits), [len(loop.sides) for loop in self.loops]
        caught: tuple[type[Exception], ...] = (Unsupported, *failures)
        try:
            with build.attempt(*failures):
                yield
        except caught:
            memory.env, memory.cells, build.effects, build.span, self.checkpoint = state
            del self.exits[exits:]
            for loop, count in zip(self.loops, sides, strict=True):
                del loop.sides[count:]
            raise
