"""What a stretch reads from Python. Each read is logged, to be made again and compared at every entry."""

import math
from collections.abc import Hashable
from types import ModuleType
from typing import Any

import numpy as np

from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Items,
    Ref,
    Scalar,
    Static,
    Unsupported,
    Value,
    axis,
    either,
    lift,
    pack,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Buffer, Const, Var
from hpfpy.ir.types import Type
from hpfpy_runtime.calls import mirrors
from hpfpy_runtime.calls.inputs import QUESTIONS, Input, Kind
from hpfpy_runtime.calls.versions import Request, Route
from hpfpy_runtime.rewriting import sources

MAX_ITEMS = 64
"""The longest tuple, list or constant array that is read item by item."""

MAX_VARIANTS = 3
"""What has had this many values, and must be a constant to be compiled, is left to Python."""

MAX_COMPONENTS, LARGE_FIELD = 9, 1 << 15
MAX_COORDINATES, MANY_POINTS = 4, 64


class Reader:
    """`parameters` stand for the parts that the reads give at run time, in their order.

    A value is `steady` if it looks like a constant of the program. Integers and small arrays of that sort
    are compiled in, until they are seen to change.
    """

    def __init__(self, build: Builder, request: Request) -> None:
        self.build, self.request, self.inputs = build, request, request.inputs
        self.inputs.restart()
        self.log: list[Input] = []
        self.parameters: list[Var | Buffer] = []
        self.origins: dict[int, tuple[int, Array]] = {}
        self.routes: list[Route] = []
        self._numbers: dict[tuple[str, Any, int | None], int] = {}
        self._values: dict[int, Value | None] = {}
        self._buffers: dict[int | None, Array] = {}

    def _read(self, how: str, key: Any, of: int | None) -> int:
        if (how, key, of) not in self._numbers:
            self._numbers[how, key, of] = len(self.log)
            self.log.append(Input(how, key, of, self.inputs.read(how, key, of)))
            self.routes.append(self._route(how, key, of))
        return self._numbers[how, key, of]

    def _route(self, how: str, key: Any, of: int | None) -> Route:
        return (*(() if of is None else self.routes[of]), (how, key))

    def ask(self, question: str, of: int, key: Any = None) -> Any:
        return self.log[self._read(question, key, of)].found

    def _others(self, question: str, of: int) -> int:
        """How many other answers earlier versions have had."""
        answer = QUESTIONS[question](self.inputs.values[of], None)
        return len(self.request.history.get(self._route(question, None, of), frozenset()) - {answer})

    def keeps_changing(self, question: str, of: int) -> bool:
        return (question, None, of) not in self._numbers and self._others(question, of) >= MAX_VARIANTS

    def pin(self, question: str, of: int, what: str) -> Any:
        """An answer that code cannot do without."""
        if self.keeps_changing(question, of):
            raise Unsupported(f"{what} keeps changing")
        return self.ask(question, of)

    def _bakes(self, question: str, of: int) -> bool:
        if self.request.cautious or self._others(question, of):
            return False
        self.ask(question, of)
        return True

    def _bakes_table(self, of: int) -> bool:
        """Not zeros, which are about to be filled in, nor what earlier versions have done without."""
        history, table = self.request.history, self.inputs.values[of]
        if self.routes[of] in history and self._route("contents", None, of) not in history:
            return False
        mirrors.fetch(table)
        return bool(table.any()) and self._bakes("contents", of)

    def length(self, of: int) -> int:
        if len(self.inputs.values[of]) > MAX_ITEMS:
            raise Unsupported(f"a list or tuple has more than {MAX_ITEMS} items")
        return int(self.pin("length", of, "the length of a list or tuple"))

    def object(self, ref: Ref) -> Any:
        assert ref.read is not None
        return self.inputs.values[ref.read]

    def value(
        self,
        how: str,
        key: Any,
        of: int | None,
        hint: str,
        steady: bool = False,
        extents: tuple[Any, ...] = (),
    ) -> Value | None:
        """None if nothing is there. `extents` are those of an annotation."""
        first = len(self.inputs.parts)
        read = self._read(how, key, of)
        if read not in self._values:
            outer, self.build.at_entry = self.build.at_entry, True
            try:
                self._values[read] = self._receive(read, hint, steady, self.inputs.parts[first:], extents)
            finally:
                self.build.at_entry = outer
        return self._values[read]

    def part(self, how: str, key: Any, of: Ref, hint: str = "t") -> Value:
        """What is certainly there, and cannot be assigned."""
        found = self.value(how, key, of.read, hint, of.steady)
        assert found is not None
        return found

    def number(self, how: str, key: Any, of: Ref, hint: str) -> int:
        """That of the read."""
        self.part(how, key, of, hint)
        return self._numbers[how, key, of.read]

    def _receive(
        self, read: int, hint: str, steady: bool, parts: list[Any], extents: tuple[Any, ...]
    ) -> Value | None:
        kind: Kind = self.log[read].found
        actual = self.inputs.values[read]
        identity: Hashable = ("read", read) if kind.slot is None else kind.slot
        ref = Ref(kind.form, identity, read, steady)
        match kind.form:
            case "number" | "scalar":
                return self._number(read, kind, hint, steady)
            case "wide":
                self.parameters.append(self.build.variable(hint, Type(kind.name, True)))
                if self._others("value", read) >= MAX_VARIANTS:
                    return Ref("opaque", identity, read)
                self.ask("value", read)
                return lift(actual)
            case "array" | "transposed":
                array = self._array(read, kind, hint, steady, parts, extents)
                self.origins[id(array)] = (read, array)
                return array
            case "unbound":
                return None
            case "none" | "ellipsis":
                return NONE if actual is None else Static(...)
            case "list" | "dict" if self._is_installed(read):
                return Ref("opaque", identity, read)  # Its library could see what is put into it.
            case "library":
                return Static(actual, read)
            case "slice":
                return Items(
                    slice, tuple(self.part("attribute", n, ref, hint) for n in ("start", "stop", "step"))
                )
            case "tuple" if len(actual) <= MAX_ITEMS and self._others("length", read) < MAX_VARIANTS:
                return pack(*(self.part("item", k, ref, f"{hint}_{k}") for k in range(self.length(read))))
        return ref

    def _is_installed(self, read: int) -> bool:
        """Whether it is of an attribute of an installed package."""
        owner = None if (of := self.log[read].of) is None else self.inputs.values[of]
        return type(owner) is ModuleType and not sources.is_users(owner)

    def _number(self, read: int, kind: Kind, hint: str, steady: bool) -> Value:
        actual, is_installed = self.inputs.values[read], self._is_installed(read)
        self.parameters.append(variable := self.build.variable(hint, Type(kind.name, kind.form == "number")))
        is_whole = variable.type.kind in "iub"
        if is_installed:
            self.ask("value", read)
        if is_installed or (steady and is_whole and self._bakes("value", read)):
            return lift(actual)
        if is_whole:
            self.build.assumptions.declare(variable, None if self._is_invented(read) else actual)
        elif not self._is_invented(read):
            self.build.assumptions.reals[variable] = Const(actual, variable.type)
        return Scalar(variable)

    def loosen(self, number: Scalar) -> Scalar:
        """Take a NumPy scalar too where this Python number was found, and which nothing has used yet."""
        read, weak = next(k for k, value in self._values.items() if value is number), number.expr.type
        self.log[read] = self.log[read]._replace(found=Kind("either", weak.name))
        is_strong = self.value("strong", None, read, "is_strong")
        assert isinstance(is_strong, Scalar)
        self._values[read] = loose = either(number.expr, algebra.lt(0, is_strong.expr))
        return loose

    def _is_invented(self, read: int) -> bool:
        how, name = self.routes[read][0]
        return how == "variable" and name in self.request.invented

    def _count_components(self, shape: tuple[Var, ...]) -> None:
        """Know how many components a large field has, or coordinates many points. An extent that is not
        known counts as long: the ranks would be set to split it, and vectors to run along it."""
        sizes = [int(algebra.constant(self.build.assumptions.hints[extent]) or 0) for extent in shape]
        limits = [MAX_COMPONENTS if math.prod(sizes) >= LARGE_FIELD else -1] * len(shape)
        if math.prod(sizes[:-1]) >= MANY_POINTS:
            limits[-1] = max(limits[-1], MAX_COORDINATES)
        for extent, size, limit in zip(shape, sizes, limits, strict=True):
            if size <= limit and extent not in self.build.assumptions.invented:
                self.build.holds(algebra.eq(extent, size))

    def _array(
        self, read: int, kind: Kind, hint: str, steady: bool, parts: list[Any], extents: tuple[Any, ...]
    ) -> Array:
        build, actual = self.build, self.inputs.values[read]
        sizes = iter(parts)

        def extent(name: str, given: Any = None) -> Var:
            self.parameters.append(variable := build.counter(given if isinstance(given, str) else name))
            size = next(sizes)
            is_typical = self._is_invented(read) and not isinstance(given, int)
            build.assumptions.declare(variable, None if is_typical else size)
            return variable

        if kind.slot not in self._buffers:
            next(sizes)
            site = ("constant", self.routes[read])
            is_table = (
                steady and type(actual) is np.ndarray and kind.view is None and 0 < actual.size <= MAX_ITEMS
            )
            is_baked = is_table and kind.ndim and site not in build.hosted and self._bakes_table(read)
            buffer = Buffer(
                build.name(hint), Type(kind.name), kind.ndim, actual.tolist() if is_baked else None
            )
            self.parameters.append(buffer)
            build.assumptions.contiguous[buffer] = kind.contiguous
            named = extents if kind.view is None and len(extents) == kind.ndim else (None,) * kind.ndim
            shape = tuple(extent(f"{hint}_n{k}", given) for k, given in enumerate(named))
            if kind.ndim > 1 and build.assumptions.hints[shape[-1]] == algebra.ONE:
                build.holds(algebra.eq(shape[-1], 1))  # A column is known for one, so that loops run down it.
            self._count_components(shape)
            if is_baked:
                build.constants[buffer] = site
            self._buffers[kind.slot] = Array.whole(
                buffer, tuple(map(algebra.integer, actual.shape)) if is_baked else shape
            )
        array = whole = self._buffers[kind.slot]
        if kind.view is not None:
            ndim, walks = kind.view
            walked = [k for k, _ in walks]
            if kind.form == "transposed":
                array = whole.transposed(tuple(map(walked.index, range(ndim))))
            else:
                lengths = [extent(f"{hint}_n{k}") for k in range(ndim)]
                moves = [0 if k is None else algebra.mul(axis(k), step) for k, step in walks]
                index = tuple(algebra.add(extent(f"{hint}_start"), move) for move in moves)
                array = whole.view(
                    tuple(e if k in walked else algebra.ONE for k, e in enumerate(lengths)), index
                )
        return Array(array.buffer, array.extents, array.index, array.shape, read_only=not kind.writeable)
