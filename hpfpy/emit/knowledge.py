"""What is known at a point of the emitted program: some scalars, and where each array's values are."""

import ast
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from hpfpy.analysis.aliases import Aliases
from hpfpy.codegen.listing import INDENT
from hpfpy.diagnostics import CompileError, Diagnostic, Span
from hpfpy.emit import messages
from hpfpy.emit.formulas import Constants
from hpfpy.ir.nodes import Buffer, Expr, Var
from hpfpy.ir.printing import Printer
from hpfpy.ir.walk import loads, names
from hpfpy_runtime.data import boxes, exchange
from hpfpy_runtime.data.state import Facts

HELPERS = {"rt.View": "view", "rt.Reshaped": "reshaped", "rt.position": "position", "rt.warn": "warn"}
RESERVED = {
    *HELPERS.values(),
    "accepts",
    "array",
    "number",
    "exactly",
    "Kernel",
    "shift",
    "broadcast",
    "follow",
}
RESERVED |= {"MPI", "RANKS", "comm", "rank", "box", "owner", "turn", "source", "destination", "part", "piece"}
RESERVED |= {"rows", "columns", "inner", "library", "ctypes", "functools", "inspect", "struct", "warnings"}


def safe(name: str) -> str:
    """The name itself, unless Python would not take it or the emitted module has its own use for it."""
    name = name.replace(".", "_")
    return (
        f"{name}_" if name.rstrip("_") in RESERVED or name.startswith(("BEFORE", "AFTER", "BOUNDS")) else name
    )


def refusal(reason: str, span: Span) -> CompileError:
    advice = "`hpfpy build` makes a module that runs on hpfpy's runtime, which can do this"
    return CompileError(Diagnostic(f"this cannot be emitted as plain mpi4py: {reason}", span, advice))


class Known(NamedTuple):
    """A value, which holds as long as the `arguments` are those of the signature."""

    value: Any
    arguments: frozenset[str] = frozenset()


@dataclass
class State:
    """An array has no facts if its shape is not known, and then every rank has all of its values."""

    scalars: dict[Var, Known] = field(default_factory=dict)
    arrays: dict[Buffer, Facts | None] = field(default_factory=dict)

    def copy(self) -> "State":
        return State(dict(self.scalars), dict(self.arrays))


class _Plain(ast.NodeTransformer):
    """Puts the module's own helpers in place of the runtime. `inputs` names what some reads gave."""

    def __init__(self, inputs: Mapping[int, str], span: Span, constants: Constants) -> None:
        self.inputs, self.span, self.constants = inputs, span, constants

    def visit_Call(self, node: ast.Call) -> ast.AST:
        match ast.unparse(node.func), node.args:
            case "rt.size" | "rt.engine.workers", _:
                return ast.Name("RANKS")
            case "rt.engine.is_spread", _:
                return ast.Constant(True)
            case "rt.Along", _:
                return ast.Tuple([self.visit(word.value) for word in node.keywords])
            case "rt.retag", [value, _]:
                return self.visit(value)  # type: ignore[no-any-return]
            case "call.input", [ast.Constant(int(read))] if read in self.inputs:
                return ast.Name(self.inputs[read])
            case name, _ if name in HELPERS:
                node.func = ast.Name(self.constants.helper(HELPERS[name]))
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in ("rt", "call", "library"):
            raise refusal("it needs a library or Python's own objects", self.span)
        return node


class Writer:
    """The `lines` of a function so far, and the `state` that they lead to.

    `fixed` collects the arguments whose values the messages depend on, and `notes` warnings by their line.
    """

    def __init__(self, size: int, aliases: Aliases, inputs: Mapping[int, str], span: Span) -> None:
        self.size, self.aliases, self.inputs, self.span = size, aliases, inputs, span
        self.constants, self.state = Constants(size), State()
        self.lines: list[str] = []
        self.margin = len(INDENT)
        self.fixed: set[str] = set()
        self.notes: dict[int, Diagnostic] = {}
        self.printer = Printer(
            lambda array, at: ast.Subscript(array, ast.Tuple(at) if len(at) != 1 else at[0]),
            lambda v: safe(v.name),
        )

    def add(self, *lines: str) -> None:
        self.lines += [" " * self.margin + line for line in lines]

    @contextmanager
    def under(self, header: str) -> Iterator[None]:
        self.add(header)
        self.margin += len(INDENT)
        first = len(self.lines)
        yield
        if all(line.lstrip().startswith("#") for line in self.lines[first:]):
            self.add("pass")
        self.margin -= len(INDENT)

    @contextmanager
    def trial(self) -> Iterator[None]:
        """Whatever is written or learnt inside is forgotten."""
        kept = self.lines, self.constants, self.state, self.fixed, self.notes
        self.lines, self.constants, self.fixed, self.notes = [], Constants(self.size), set(), {}
        self.state = self.state.copy()
        yield
        self.lines, self.constants, self.state, self.fixed, self.notes = kept

    def text(self, expr: Expr) -> str:
        """An expression, after the messages that bring every rank the elements that it reads."""
        for element in loads(expr):
            at = [self.known(index) for index in element.indices]
            facts = self.state.arrays[element.buffer]
            if facts is not None and all(index and not index.arguments for index in at):
                places = [index.value % n for index, n in zip(filter(None, at), facts.shape, strict=True)]
                self.gather(element.buffer, tuple(range(k, k + 1) for k in places))
            else:
                self.gather(element.buffer)
        return ast.unparse(_Plain(self.inputs, self.span, self.constants).visit(self.printer.tree(expr)))

    def known(self, expr: Expr, **namespace: Any) -> Known | None:
        """The value of an expression. It may use the runtime if the `namespace` stands in for that."""
        scalars = {name: self.state.scalars.get(name) for name in names(expr) if isinstance(name, Var)}
        if loads(expr) or None in scalars.values():
            return None
        given = {safe(name.name): found for name, found in scalars.items() if found}
        code = self.printer.text(expr) if namespace else self.text(expr)
        namespace |= {"np": np, "math": math, "RANKS": self.size, "position": lambda k, n: range(n)[k]}
        namespace |= {safe(array.name): array for array in names(expr) if isinstance(array, Buffer)}
        try:
            with np.errstate(all="ignore"):
                value = eval(code, namespace | {name: found.value for name, found in given.items()})
        except (ArithmeticError, IndexError, ValueError):
            if "rt" in namespace:
                raise
            return None  # The program itself will raise, if it gets here.
        return Known(value, frozenset().union(*(found.arguments for found in given.values())))

    def fix(self, *exprs: Expr, **namespace: Any) -> list[Any] | None:
        """The values of expressions, on which messages will depend, if they are all known."""
        found = [known for expr in exprs if (known := self.known(expr, **namespace))]
        if len(found) < len(exprs):
            return None
        self.fixed.update(*(known.arguments for known in found))
        return [known.value for known in found]

    def exchange(self, purpose: str, part: Any, arrays: list[Buffer]) -> None:
        if text := messages.lines(self.constants, part, [safe(array.name) for array in arrays], self.margin):
            self.add(f"# {purpose}", *text)

    def gather(self, array: Buffer, block: boxes.Block | None = None) -> None:
        """Bring every rank all of an array, or a block of it."""
        facts = self.state.arrays[array]
        if facts is None or facts.home is None or not facts.volume:
            return
        asked: list[boxes.Box] = [block or boxes.whole(facts.shape)]
        wanted = [(0, facts, asked)]
        purpose = f"Every rank gets {'an element' if block else 'all'} of {safe(array.name)}."
        self.exchange(purpose, lambda rank: exchange.gather(wanted, rank, self.size, [facts.dtype]), [array])
        if not block:
            self.state.arrays[array] = facts._replace(replicated=True, copies=())

    def convert(self, array: Buffer, wanted: Facts | None) -> None:
        """Move what it takes for the `wanted` facts to hold."""
        facts = self.state.arrays[array]
        if wanted is None or wanted.replicated:
            self.gather(array)
        elif (
            facts
            and facts.home
            and wanted.home
            and facts.home.mapping != wanted.home.mapping
            and facts.volume
        ):
            demand = exchange.move(0, facts, wanted.home, boxes.whole(facts.shape))
            purpose = f"Reorganize {safe(array.name)} as ({wanted.home})."
            self.exchange(
                purpose, lambda rank: exchange.satisfy([demand], rank, self.size, [facts.dtype]), [array]
            )
        self.state.arrays[array] = wanted

    def reach(self, wanted: State) -> None:
        """Come to a state that several paths share."""
        for array, facts in wanted.arrays.items():
            if array in self.state.arrays:
                self.convert(array, facts)

    def before_writing(self, array: Buffer, after: Facts | None) -> None:
        """Each variable that may name the same array gets facts that hold whether it does or not."""
        for other, facts in list(self.state.arrays.items()):
            if other == array or not self.aliases.overlap(other, array):
                continue
            if after is None or after.home is None:
                defined = facts and facts._replace(defined=True, replicated=facts.home is None)
                self.state.arrays[other] = defined
            elif facts is None:
                raise refusal("it writes an array whose size is not known", self.span)
            elif facts.shape == after.shape:
                self.convert(other, after._replace(copies=()))
