"""The sizes of later phases, and how often they run, as formulas in what the host knows at one point."""

from collections.abc import Iterable
from copy import copy
from typing import NamedTuple

from hpfpy.analysis import scalars
from hpfpy.analysis.dependence import accesses, allocated
from hpfpy.decomposition.phases import TRIPS, Phase, batch_buffers
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Bind,
    Buffer,
    Expr,
    For,
    Launch,
    LibraryCall,
    Load,
    Place,
    Python,
    Stmt,
    Transform,
    Var,
    While,
)
from hpfpy.ir.walk import Name, blocks, defined, names, statements, subexpressions, substitute, trips

MAX_FORMULA = 60
"""Substitution can double a formula with every assignment, so one with more nodes counts as unknown."""

Shape = tuple[Expr, ...] | Buffer
"""Extents, or a known buffer that has them."""

Rounds = tuple[tuple[int, Expr], ...]
"""The identity and the length of each loop around a phase."""


class Sized(NamedTuple):
    """A phase with the `values` of those of its inputs that can be told, and the `shapes` of its buffers."""

    values: dict[Var, Expr]
    shapes: dict[Buffer, Shape]
    rounds: Rounds


class Estimates:
    """Follows host code from where the names in `known` are bound. A loop's index is taken at its middle."""

    def __init__(self, known: Iterable[Name], phases: dict[int, Phase]) -> None:
        self.phases = phases
        self.values: dict[Var, Expr] = {name: name for name in known if isinstance(name, Var)}
        self.shapes: dict[Buffer, Shape] = {name: name for name in known if isinstance(name, Buffer)}
        self.sized: dict[Phase, Sized] = {}

    def after(self, s: Stmt) -> "Estimates":
        later = copy(self)
        later.values, later.shapes, later.sized = dict(self.values), dict(self.shapes), dict(self.sized)
        later._follow(s, ())
        return later

    def _value(self, expr: Expr) -> Expr | None:
        if any(isinstance(e, Load | Python | Buffer) for e in subexpressions(expr)):
            return None
        if not names(expr) <= self.values.keys():
            return None
        value = substitute(expr, self.values)
        return value if sum(1 for _ in subexpressions(value)) <= MAX_FORMULA else None

    def _forget(self, changed: Iterable[Name]) -> None:
        for name in changed:
            self.values.pop(name, None) if isinstance(name, Var) else self.shapes.pop(name, None)

    def _follow(self, s: Stmt, rounds: Rounds) -> None:
        if id(s) in self.phases:
            self._size(self.phases[id(s)], rounds)
        match s:
            case Assign(target, value, op=None) if (known := self._value(value)) is not None:
                self.values[target] = known
            case Alloc(buffer, shape):
                self._forget([buffer])
                if len(extents := tuple(filter(None, map(self._value, shape)))) == len(shape):
                    self.shapes[buffer] = extents
            case Bind(targets, sources):
                pairs = zip(targets, sources, strict=True)
                shapes = {new: self.shapes[old] for new, old in pairs if old and old in self.shapes}
                self._forget(targets)
                self.shapes |= shapes
            case Launch():
                self._forget(scalars.assigned(s))
            case LibraryCall():
                pass
            case For() | While():
                self._loop(s, rounds)
            case _:
                self._forget(defined(s))
                for inner in (t for block in blocks(s) for t in block):
                    self._follow(inner, rounds)

    def _loop(self, loop: For | While, rounds: Rounds) -> None:
        length = middle = None
        if isinstance(loop, For):
            length = self._value(algebra.size(trips(loop)))
            middle = self._value(algebra.floordiv(algebra.add(loop.start, loop.stop), 2))
        self._forget(scalars.assigned(loop))
        if isinstance(loop, For) and middle is not None:
            self.values[loop.index] = middle
        for s in loop.body:
            self._follow(s, (*rounds, (id(loop), length or algebra.integer(TRIPS))))

    def _size(self, phase: Phase, rounds: Rounds) -> None:
        s, inputs, needed = phase.statement, tuple[Var, ...](), set[Name]()
        if isinstance(s, Launch):
            elements = [access.element for access in accesses(s.body)]
            buffers = list({element.buffer for element in elements} - allocated(*s.body))
            bounds = (end for t in statements(s.body) if isinstance(t, For) for end in (t.start, t.stop))
            needed = names(*bounds).intersection(s.inputs)
            shifting = names(*(index for element in elements for index in element.indices))
            inputs = tuple(v for v in s.inputs if v in needed or (v in shifting and v.type.kind in "iub"))
        else:
            buffers = [s.buffer] if isinstance(s, Place) else batch_buffers(s)
        if isinstance(s, Transform):
            needed = names(s.code).difference(buffers)
            inputs = tuple(name for name in needed if isinstance(name, Var))
        if needed <= self.values.keys() and set(buffers) <= self.shapes.keys():
            values = {variable: self.values[variable] for variable in inputs if variable in self.values}
            self.sized[phase] = Sized(values, {buffer: self.shapes[buffer] for buffer in buffers}, rounds)
