"""Emitting IR: fresh names, the block under construction, loops over shapes, and checks."""

import keyword
import operator
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count
from typing import Any

from hpfpy.diagnostics import Span
from hpfpy.frontend.symbolic.assumptions import Assumptions
from hpfpy.frontend.symbolic.values import (
    Array,
    Failure,
    Items,
    Retry,
    Scalar,
    Selection,
    TooLarge,
    Unreachable,
    Unsupported,
    Value,
    leaves,
)
from hpfpy.ir import algebra
from hpfpy.ir.naming import RESERVED
from hpfpy.ir.nodes import (
    Alloc,
    Assign,
    Buffer,
    Check,
    Const,
    Expr,
    For,
    Host,
    If,
    Load,
    Op,
    Python,
    Stmt,
    Store,
    Var,
)
from hpfpy.ir.types import INT, OBJECT, Type
from hpfpy.ir.walk import can_raise, loads, may_fail, names, subexpressions, substitute

# Past this many statements lowered, the prelude's included, nothing more is unrolled or inlined.
MAX_EXPANSION = 30_000
# Past this many, the stretch is left to Python.
MAX_STATEMENTS = 150_000


class Builder:
    """`hosted` has the sites of the `Retry`s of earlier attempts, with their reasons.

    `effects` counts what Python could notice: stores, and assignments in place. The loops over the indices
    in `stepping` are the user's own, and those in `searching` the prelude's.

    `memo` has what was computed in this block or around it, and can be used again: snapshots of masks, and
    the bounds of slices. `formulas` tell how arrays were computed, for as long as nothing is stored.
    `undecided` arrays are copies where NumPy might have made views, so only the prelude may name them.

    `losses` counts the statements that can raise while that `would_lose` an assignment.
    """

    def __init__(self, span: Span, hosted: Mapping[Hashable, str], cautious: bool) -> None:
        self.span = span
        self.hosted = hosted
        self.assumptions = Assumptions(cautious)
        self.block: list[Stmt] = []
        self.top = self.block
        self.lowered = 0
        self.statement = 0  # How many names were `born` before the user's statement at hand.
        self.born: dict[str, int] = {}
        self.suffixes: dict[str, int] = {}
        self.stems: dict[str, str] = {}
        self.changing: set[Var] = set()
        self.depth = 0
        self.constants: dict[Buffer, Hashable] = {}
        self.copies: dict[Buffer, Hashable] = {}  # The constants that stand for Python's lists.
        self.memo: dict[Hashable, Any] = {}
        self.formulas: dict[Hashable, int] = {}
        self.serial = count()
        self.stores = 0
        self.effects = 0
        self.stepping: set[Var] = set()
        self.searching: set[Var] = set()
        self.reducible: set[Var] = set()
        self.target = "t"
        self.at_entry = False
        self.undecided: set[Buffer] = set()
        self.in_prelude = False
        self.is_handled = False  # Whether the function would go on after an error in the present statement.
        self.would_lose: Callable[[], bool] = bool
        self.action: Callable[[tuple[str, str]], str] = lambda _: "none"  # Of the filters on a warning.
        self.losses = 0
        self.draws = False
        self.is_local = False  # As in `Request`.
        self.is_repeated = False  # Whether all of the stretch is as good as in a loop.
        self.at_most: dict[Var, Expr] = {}  # For the counts of masks.

    def count_statement(self) -> None:
        self.lowered += 1
        if self.lowered > MAX_STATEMENTS:
            raise TooLarge(f"it expands to more than {MAX_STATEMENTS:,} statements")

    @property
    def is_large(self) -> bool:
        return self.lowered > MAX_EXPANSION

    def forget(self) -> None:
        """Any array may have changed."""
        self.memo.clear()
        self.formulas.clear()

    def formula(self, value: Value) -> Hashable:
        """Equal for operands that certainly hold the same values."""
        if isinstance(value, Array):
            return (self.formulas.get(value.buffer, value.buffer), value.index, value.shape, value.part)
        return repr(value) if isinstance(value, Scalar) and self.is_stable(value.expr) else next(self.serial)

    def record(self, result: Array, name: str, operands: Sequence[Value]) -> None:
        key = (name, *map(self.formula, operands))
        self.formulas[result.buffer] = self.formulas.setdefault(key, next(self.serial))

    def name(self, hint: str) -> str:
        stem = hint.lstrip("_") or "t"
        stem = stem if stem.isidentifier() else "t"
        name = stem
        while name in self.born or name in RESERVED or keyword.iskeyword(name):
            self.suffixes[stem] = self.suffixes.get(stem, 1) + 1
            name = f"{stem}_{self.suffixes[stem]}"
        self.born[name] = -1 if self.at_entry else len(self.born)
        self.stems[name] = stem
        return name

    def forget_names(self, mark: int) -> None:
        """Free the names taken since `born` had `mark` entries, except those of parameters met since."""
        for name in list(self.born)[mark:]:
            if self.born[name] >= 0:
                del self.born[name]

    def variable(self, hint: str, of: Type) -> Var:
        return Var(self.name(hint), of)

    def counter(self, hint: str, nonnegative: bool = True) -> Var:
        return Var(self.name(hint), INT, small=True, nonnegative=nonnegative)

    def emit(self, statement: Stmt) -> None:
        if isinstance(statement, Host) and not statement.pure:
            self.forget()
            self.effects += 1
        self.losses += can_raise(statement) and self.would_lose()
        self.block.append(statement)

    def assign(self, target: Var, value: Expr, op: str | None = None) -> None:
        if op or target != value:
            self.emit(Assign(target, value, self.span, op))

    def host(self, code: Python, hint: str = "t", of: Type = OBJECT, pure: bool = False) -> Var:
        target = self.variable(hint, of)
        self.emit(Host((target,), code, self.span, pure))
        return target

    def is_stable(self, expr: Expr) -> bool:
        """Whether the expression keeps its value whatever is stored or assigned later."""
        if type(expr) is Const or type(expr) is Var:
            return type(expr) is Const or expr not in self.changing
        if any(isinstance(e, Load | Python) for e in subexpressions(expr)):
            return False
        return not names(expr) & self.changing

    def let(self, expr: Expr, hint: str = "t") -> Expr:
        """Evaluate now. Index arithmetic stays symbolic, for the analyses to see."""
        if self.is_stable(expr) and (isinstance(expr, Const | Var) or _is_index(expr)):
            return expr
        if any(
            name.name[0] == "@" for name in names(expr)
        ):  # A view's index: only its variables can be kept.
            return substitute(
                expr, {v: self.let(v) for v in names(expr) & self.changing if isinstance(v, Var)}
            )
        if isinstance(expr, Python):
            return self.host(expr, hint, expr.type)
        return self.keep(expr, hint)

    def recall(self, expr: Expr) -> Expr:
        """Like `let`, but an element read before, with nothing stored since, gives the same variable."""
        if (
            not loads(expr)
            or names(expr) & self.changing
            or any(isinstance(e, Python) for e in subexpressions(expr))
        ):
            return self.let(expr)
        if (key := (expr, self.stores)) not in self.memo:
            self.memo[key] = self.let(expr)
        known: Expr = self.memo[key]
        return known

    def keep(self, expr: Expr, hint: str) -> Var:
        variable = Var(
            self.name(hint), expr.type, nonnegative=expr.type == INT and algebra.is_nonnegative(expr)
        )
        self.assign(variable, expr)
        return variable

    def check(self, *values: Value) -> None:
        """Make sure that the subscripts in numbers are checked, though the numbers may not matter."""
        for value in leaves(*values):
            if isinstance(value, Scalar) and may_fail(value.expr):
                self.keep(value.expr, "t")

    def require_decided(self, array: Array) -> None:
        """Call this before an array is named, stored into, or handed to Python."""
        if array.buffer in self.undecided:
            raise Unsupported("whether NumPy makes a view or a copy here depends on the run")

    def settle(self, value: Value, hint: str = "t") -> Value:
        """The value in a form that can be kept under a name."""
        match value:
            case Scalar():
                expr, tag = self.let(value.expr, hint), value.tag and self.let(value.tag, "tag")
                return value if (expr, tag) == (value.expr, value.tag) else replace(value, expr=expr, tag=tag)
            case Items():
                items = tuple(self.settle(item, hint) for item in value.items)
                return value if all(map(operator.is_, items, value.items)) else replace(value, items=items)
            case Array():
                if not self.in_prelude:
                    self.require_decided(value)
                return replace(value, fresh=False, derived=False) if value.fresh else value
            case Selection() if value.array.fresh:
                return replace(value, array=replace(value.array, fresh=False))
        return value

    @contextmanager
    def nested(self, *facts: Expr) -> Iterator[list[Stmt]]:
        """Collect a block, in which those of `facts` that cannot change are known."""
        parts = [part for f in facts for part in algebra.conjuncts(f)]
        outer, self.block = self.block, []
        memo = dict(self.memo)
        try:
            with self.assumptions.scope(*filter(self.is_stable, parts)):
                yield self.block
        finally:
            self.block = outer
            self.memo = {key: value for key, value in memo.items() if self.memo.get(key) is value}

    @contextmanager
    def attempt(self, *failures: type[Exception]) -> Iterator[None]:
        """Take back what was emitted if it turns out to be unsupported, or meets one of `failures`."""
        block = self.block[:]  # Directives insert as well as append.
        facts, losses = len(self.assumptions.facts), self.losses
        caught: tuple[type[Exception], ...] = (Unsupported, *failures)
        try:
            yield
        except caught:
            self.block[:], self.losses = block, losses
            del self.assumptions.facts[facts:]
            self.forget()
            raise

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.nested(condition) as body:
            yield
        if condition == algebra.TRUE:
            self.block += body
        elif body:
            self.emit(If(condition, tuple(body), (), self.span))

    def holds(self, condition: Expr) -> bool:
        return self.assumptions.holds(condition)

    def choose(self, condition: Expr, a: Expr, b: Expr) -> Expr:
        """`a if condition else b`, decided now if possible."""
        if self.holds(condition):
            return a
        return b if self.holds(algebra.negate(condition)) else algebra.select(condition, a, b)

    def require(self, condition: Expr, error: str, message: str) -> None:
        if not self.holds(condition):
            if self.is_handled and not self.depth and self.holds(algebra.negate(condition)):
                raise Unsupported(message)  # The handler may read the error, which NumPy words better.
            self.emit(Check(condition, error, message, self.span))
            if self.is_stable(condition) and condition != algebra.FALSE:
                self.assumptions.facts.append(condition)

    def fail(self, error: str, message: str) -> Unreachable:
        self.emit(Check(algebra.FALSE, error, message, self.span))
        return Failure(message)

    def allocate(self, shape: tuple[Expr, ...], element: Type, order: Sequence[int] | None = None) -> Array:
        """A new array whose axes lie in memory in `order`, outermost first."""
        order = list(order or range(len(shape)))
        extents = tuple(shape[k] for k in order)
        buffer = Buffer(self.name(self.target), element.strong, len(shape))
        self.emit(Alloc(buffer, extents, self.span))
        return Array.whole(buffer, extents, fresh=True).transposed(tuple(map(order.index, range(len(shape)))))

    def store(self, array: Array, subscripts: tuple[Expr, ...], value: Expr, op: str | None = None) -> None:
        if array.buffer in self.constants:
            raise Retry(self.constants[array.buffer])
        self.require_decided(array)
        if array.read_only:
            self.require(algebra.FALSE, "ValueError", "assignment destination is read-only")
        if not array.fresh:
            self.stores += 1
            self.effects += 1
            self.formulas.clear()
            if array.element.kind == "b":
                self.memo.clear()
        target = Load(array.buffer, array.locate(subscripts))
        value = algebra.cast(value, array.element)
        if array.part:
            if op:
                value, op = Op(op, (array.at(subscripts), value), array.element), None
            real, imag = (
                value if p == array.part else Op(p, (target,), value.type) for p in ("real", "imag")
            )
            value = Op("complex", (real, imag), target.type)
        self.emit(Store(target, value, self.span, op))

    def forall(
        self,
        shape: tuple[Expr, ...],
        body: Callable[[tuple[Expr, ...]], None],
        order: Sequence[int] | None = None,
        ordered: Sequence[int] = (),
    ) -> None:
        """Loop over `shape`, nested in `order`. Iterations are independent but along `ordered` axes."""
        looped = [k for k in (order or range(len(shape))) if shape[k] != algebra.ONE]
        indices = {k: self.counter("ijklmn"[min(depth, 5)]) for depth, k in enumerate(looped)}
        with self.nested(*(algebra.lt(index, shape[k]) for k, index in indices.items())) as block:
            body(tuple(indices.get(k, algebra.ZERO) for k in range(len(shape))))
        nest = tuple(block)
        for k in reversed(looped):
            nest = (For(indices[k], algebra.ZERO, shape[k], nest, self.span, independent=k not in ordered),)
        self.block += nest


def _is_index(expr: Expr) -> bool:
    """Integer arithmetic that is small enough to repeat, and that cannot fail."""
    parts = list(subexpressions(expr))
    if len(parts) > 40 or expr.type.kind not in "iub":
        return False
    return all(
        e.type.kind in "iub" and not (isinstance(e, Op) and e.name in ("index", "power", "left_shift"))
        for e in parts
    )
