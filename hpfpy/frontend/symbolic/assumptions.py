"""What may be taken for granted: by proof, or by a guard tested when the function is entered.

Real programs rarely clamp a slice, wrap a subscript or stretch an axis by accident of size. So where
such a question depends only on the arguments, the code is built for the answer that the arguments at
hand give, and a guard sends calls with the other answer to another version.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from hpfpy.ir import algebra
from hpfpy.ir.nodes import Buffer, Const, Expr, Op, Var
from hpfpy.ir.polyhedra import project, satisfiable
from hpfpy.ir.types import INT
from hpfpy.ir.walk import loads, names, substitute

TYPICAL_EXTENT, TYPICAL_INTEGER = 1025, 3

MAX_CHOICES = 2
"""A proof uses so many facts with an `or` in them. Each doubles isl's work."""


class Assumptions:
    """`hints` holds the integer arguments' values, and `reals` the others'; with `cautious`, nothing is
    guarded."""

    def __init__(self, cautious: bool) -> None:
        self.cautious = cautious
        self.hints: dict[Var, Expr] = {}
        self.reals: dict[Var, Expr] = {}
        self.typical: dict[Var, Expr] = {}
        self.invented: set[Var] = set()
        self.equal: dict[Var, Expr] = {}
        self.contiguous: dict[Buffer, bool] = {}
        self.guards: dict[Expr, None] = {}
        self.facts: list[Expr] = []

    def declare(self, parameter: Var, value: int | None) -> None:
        """Let guards mention an integer parameter; `value` is None when building ahead of any call."""
        typical = TYPICAL_EXTENT if parameter.nonnegative else TYPICAL_INTEGER
        self.typical[parameter] = Const(parameter.type.python(typical), parameter.type)
        self.hints[parameter] = (
            self.typical[parameter] if value is None else Const(parameter.type.python(value), parameter.type)
        )
        if value is None:
            self.invented.add(parameter)

    def canonical(self, expr: Expr) -> Expr:
        return substitute(expr, self.equal) if self.equal else expr

    @contextmanager
    def scope(self, *facts: Expr) -> Iterator[None]:
        mark = len(self.facts)
        self.facts += facts
        try:
            yield
        finally:
            del self.facts[mark:]

    def proves(self, condition: Expr) -> bool:
        condition = self.canonical(condition)
        if isinstance(condition, Const):
            return bool(condition.value)
        return not satisfiable(self._counterexample(condition))

    def holds(self, condition: Expr) -> bool:
        """Whether the code that follows may rely on `condition`."""
        condition = self.canonical(condition)
        if isinstance(condition, Const):
            return bool(condition.value)
        if loads(condition):
            return False
        if condition in self.guards or self.proves(condition):
            return True
        if self.cautious:
            return False
        if self._on_entry(condition) and _value(condition, self.hints):
            match condition:
                case Op("equal", (Var() as extent, Const() as value)) if extent.nonnegative:
                    self.assume_equal(extent, value)
            self.guards[condition] = None
            return True
        fails = project(self._counterexample(condition), self._on_entry)
        if _value(fails, self.hints) is False:
            self.guards[algebra.negate(fails)] = None
            return True
        if _value(fails, self.hints) and _value(fails, self.typical) is False:
            # Keep ordinary calls out of a version that was made slow for an odd one.
            self.guards[fails] = None
        return False

    def unify(self, a: Expr, b: Expr) -> bool:
        """Try to make two extents one expression, by solving their equality for an argument's extent."""
        difference = self.canonical(algebra.sub(a, b))
        if isinstance(difference, Const):
            return bool(difference.value == 0)
        if self.cautious or not self._on_entry(difference):
            return False
        terms, _ = algebra.linear(difference)
        for unknown in reversed(self.hints):
            if not unknown.nonnegative or abs(terms.get(unknown, 0)) != 1:
                continue
            solution = algebra.sub(unknown, algebra.mul(difference, terms[unknown]))
            if unknown in names(solution):
                continue
            if unknown not in self.invented and not _value(algebra.eq(unknown, solution), self.hints):
                return False
            self.assume_equal(unknown, solution)
            return True
        return False

    def pin(self, expr: Expr) -> Expr:
        """A constant for an integer that depends only on the arguments, and that code cannot do without."""
        expr = self.canonical(expr)
        if not self._on_entry(expr):
            return expr
        for parameter in [parameter for parameter in self.hints if parameter in names(expr)]:
            guess = algebra.cast(algebra.ZERO, parameter.type)
            self.assume_equal(parameter, guess if parameter in self.invented else self.hints[parameter])
        return self.canonical(expr)

    def assume_equal(self, unknown: Var, solution: Expr) -> None:
        self.guards[algebra.eq(algebra.cast(unknown, INT), algebra.cast(solution, INT))] = None
        self.hints[unknown] = substitute(solution, self.hints)
        self.equal = {v: substitute(e, {unknown: solution}) for v, e in self.equal.items()}
        self.equal[unknown] = solution

    def is_contiguous(self, buffer: Buffer) -> bool:
        """Whether NumPy would find the array C-contiguous. Only an argument can be otherwise."""
        return self.contiguous.get(buffer, True)

    def on_entry(self, condition: Expr) -> bool | None:
        """The outcome for the values at hand, if a guard may test the condition."""
        values = self.hints | self.reals
        if self.cautious or loads(condition) or not names(condition) <= values.keys() - self.invented:
            return None
        return _value(self.canonical(condition), values)

    def essential_guards(self) -> tuple[Expr, ...]:
        """The guards, less the simple bounds that others imply."""
        kept = [guard for guard in self.guards if guard != algebra.TRUE]
        for guard in list(kept):
            related = [g for g in kept if g is not guard and names(g) <= names(guard) and _is_simple(g)]
            if related and not satisfiable([*related, algebra.negate(guard)]):
                kept.remove(guard)
        return tuple(kept)

    def _on_entry(self, expr: Expr) -> bool:
        return all(name in self.hints for name in names(expr))

    def _counterexample(self, condition: Expr) -> list[Expr]:
        facts = [self.canonical(fact) for fact in self.facts]
        relevant, mentioned = [algebra.negate(condition)], names(condition)
        choices = 0
        for fact in reversed(facts):  # Inner loops first: their bounds lead to the outer ones.
            if names(fact) & mentioned:
                choices += (is_choice := isinstance(fact, Op) and fact.name == "or")
                if is_choice and choices > MAX_CHOICES and fact != condition:
                    continue
                relevant.append(fact)
                mentioned |= names(fact)
        return relevant


def _is_simple(guard: Expr) -> bool:
    return isinstance(guard, Op) and guard.name in algebra.COMPARISONS and guard.args[0].type == INT


def _value(condition: Expr, values: Mapping[Var, Expr]) -> bool | None:
    known = algebra.constant(substitute(condition, values))
    return None if known is None else bool(known)
