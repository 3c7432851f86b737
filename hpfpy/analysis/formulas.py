"""The bridge to SymPy: nonlinear subscripts of the IR as formulas, and what can be proved about them."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from hpfpy.analysis import nonlinear
from hpfpy.analysis.bounds import Interval, extremes
from hpfpy.analysis.dependence import Access, Dependences
from hpfpy.analysis.positivity import proves
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Const, Expr, For, Op, Python, Sum, Var
from hpfpy.ir.types import INT
from hpfpy.ir.walk import Name, loads, may_fail, names, rewrite, subexpressions, substitute

_GROWING = ("power", "left_shift")


class NoFormula(Exception):
    """An expression is beyond the polynomials, powers and constant divisions that proofs are about."""


def is_nonlinear(*exprs: Expr) -> bool:
    return any(isinstance(e, Op) and e.name in ("multiply", *_GROWING) for e in subexpressions(*exprs))


def is_irregular(subscript: Expr, access: Access, test: Dependences) -> bool:
    """Whether a subscript, or a bound of a loop that it depends on, comes from data or is not affine."""
    bounds = (e for loop in governing(subscript, access.loops) for e in (loop.start, loop.stop))
    parts = [subscript, *bounds]
    moving = [e for e in subexpressions(*parts) if isinstance(e, Op) and names(e) & test.variant]
    growing = any(e.name in ("multiply", *_GROWING) for e in moving)
    return bool(growing or loads(*parts) or names(*parts) & test.unsteady)


def governing(subscript: Expr, loops: Sequence[For]) -> list[For]:
    """The loops on which a subscript depends, also through the bounds of others, from the outside in."""
    wanted, found = names(subscript), list[For]()
    for loop in reversed(loops):
        if loop.index in wanted:
            wanted |= names(loop.start, loop.stop)
            found.insert(0, loop)
    return found


def is_from_data(subscript: Expr, loops: Sequence[For], variant: Collection[Name]) -> bool:
    """Whether it plainly has no formula over the loops that govern it. SymPy would take long to load."""
    parts = [subscript, *(e for loop in loops for e in (loop.start, loop.stop))]
    indices = {loop.index for loop in loops}
    return bool(names(*loads(*parts)) & indices or names(*parts).intersection(variant) - indices)


def unwrapped(subscript: Expr) -> Expr:
    """A checked subscript as it was written."""
    return subscript.args[0] if isinstance(subscript, Op) and subscript.name == "index" else subscript


def reach(expr: Expr, loops: Sequence[For], variant: Collection[Name]) -> Interval | None:
    """Like `extremes`, with invariant powers such as `2**k` allowed in the result."""
    moving = {*variant, *(loop.index for loop in loops)}
    hidden: dict[Expr, Var] = {}

    def hide(e: Expr) -> Expr | None:
        if not (isinstance(e, Op) and e.name in _GROWING and e.type == INT) or names(e) & moving:
            return None
        return None if loads(e) or may_fail(e) else hidden.setdefault(e, Var(f"@power{len(hidden)}", INT))

    plain = [replace(loop, start=rewrite(loop.start, hide), stop=rewrite(loop.stop, hide)) for loop in loops]
    ends = extremes(rewrite(expr, hide), plain, variant)
    for power, variable in reversed(hidden.items()):
        ends = ends and (substitute(ends[0], {variable: power}), substitute(ends[1], {variable: power}))
    return ends


class Translator:
    """Turns integer expressions into SymPy. Whatever is not `variant` and has no formula is a parameter.

    The k-th of `parameters` is the symbol `__k`, so that printed formulas are the text of a `Python` node.
    """

    def __init__(self, variant: Collection[Name]) -> None:
        self.variant = variant
        self.parameters: dict[Expr, Any] = {}
        self.indices: dict[Var, Any] = {}
        self.facts: list[Any] = []

    def loops(self, loops: Iterable[For], name: Callable[[Var], str]) -> list[nonlinear.Loop]:
        import sympy

        found = []
        for loop in loops:
            start, stop = self(loop.start), self(loop.stop)
            self.indices[loop.index] = sympy.Symbol(name(loop.index), integer=True)
            found.append(nonlinear.Loop(self.indices[loop.index], start, stop))
        return found

    def __call__(self, expr: Expr) -> Any:
        import sympy

        match expr if expr.type == INT else None:
            case Const(value):
                return sympy.Integer(value)
            case Var() as index if index in self.indices:
                return self.indices[index]
            case Sum(terms, constant):
                return sympy.Add(constant, *(weight * self(atom) for atom, weight in terms))
            case Op("multiply", (a, b)):
                return self(a) * self(b)
            case Op("floor_divide" | "remainder" as name, (a, Const(divisor))) if divisor > 0:
                quotient = sympy.floor(self(a) / divisor)
                return quotient if name == "floor_divide" else self(a) - divisor * quotient
            case Op("power", (a, Const(exponent))) if exponent > 0:
                return self(a) ** exponent
            case Op("power", (Const(base), exponent)) if base > 1:
                return base ** self._exponent(exponent)
            case Op("left_shift", (a, exponent)):
                return self(a) * 2 ** self._exponent(exponent)
        if any(name in self.variant or name in self.indices for name in names(expr)):
            raise NoFormula
        if expr not in self.parameters:
            self.parameters[expr] = sympy.Symbol(f"__{len(self.parameters)}", integer=True)
            self.facts += [self.parameters[expr]] * algebra.is_nonnegative(expr)
        return self.parameters[expr]

    def _exponent(self, exponent: Expr) -> Any:
        """A power of type int has no negative exponent."""
        formula = self(exponent)
        self.facts += [formula] * formula.free_symbols.isdisjoint(self.indices.values())
        return formula

    def back(self, polynomial: Any) -> Expr:
        """The IR of a polynomial, in indices and parameters, that has integer values."""
        known: dict[Expr, Any] = {**self.parameters, **dict[Expr, Any](self.indices.items())}
        dividend, divisor = polynomial.expand().as_numer_denom()
        if not divisor.is_Integer or (poly := dividend.as_poly(*known.values())) is None:
            raise NoFormula
        terms = (
            (algebra.product(e for e, power in zip(known, powers, strict=True) for _ in range(power)), int(c))
            for powers, c in poly.terms()
        )
        return algebra.floordiv(algebra.weighted(terms), int(divisor))


def are_apart(a: Access, b: Access, index: Var, variant: Collection[Name], outer: Sequence[For] = ()) -> bool:
    """Prove that `a` and `b` touch different elements when the loop `index`, around both, is at different
    iterations. That holds during one iteration of the loops `outer`, which are around all of theirs."""
    for x, y in zip(a.element.indices, b.element.indices, strict=True):
        nests = governing(x, a.loops), governing(y, b.loops)
        bounds = [e for nest in nests for loop in nest for e in (loop.start, loop.stop)]
        if not is_nonlinear(x, y, *bounds) or not all(index in (loop.index for loop in n) for n in nests):
            continue
        if is_from_data(x, nests[0], variant) or is_from_data(y, nests[1], variant):
            continue
        translate = Translator(variant)
        try:
            first, second = (translate.loops(access.loops, lambda v: v.name) for access in (a, b))
            f, g = translate(unwrapped(x)), translate(unwrapped(y))
        except NoFormula:
            continue
        for loop in outer:
            for gap in (
                algebra.sub(loop.index, loop.start),
                algebra.sub(algebra.sub(loop.stop, 1), loop.index),
            ):
                steady = all(isinstance(name, Var) and name.small for name in names(gap))
                translate.facts += [translate(gap)] if steady and not names(gap) & set(variant) else []
        facts = tuple(translate.facts)
        # A negative subscript wraps, and might then meet another.
        wraps = any(
            unwrapped(e) != e and not proves(h, [*nonlinear.domain(nest), *facts])
            for e, h, nest in ((x, f, first), (y, g, second))
        )
        if not wraps and nonlinear.are_apart(
            f, tuple(first), g, tuple(second), translate.indices[index], facts
        ):
            return True
    return False


@dataclass(frozen=True)
class Solution:
    """`code` makes the runtime's `Solved`. The `iterations` may have a `formula` from lo to hi - 1."""

    code: Python
    formula: Python
    iterations: Python


def solve(
    subscript: Expr, loops: Sequence[For], dims: dict[Var, int], variant: Collection[Name]
) -> Solution | None:
    """Solve the ownership inequalities of a subscript, over the `loops` that govern it, for the outermost."""
    taken = {name.name for name in names(subscript, *(e for loop in loops for e in (loop.start, loop.stop)))}
    taken -= {loop.index.name for loop in loops}

    def unused(stem: str) -> str:
        taken.add(name := next(stem + "_" * k for k in range(len(taken) + 1) if stem + "_" * k not in taken))
        return name

    translate, letters = Translator(variant), iter("ijklmn" * len(loops))
    try:
        nest = translate.loops(loops, lambda _: unused(next(letters)))
        formula = translate(unwrapped(subscript))
    except NoFormula:
        return None
    parameters = tuple(translate.parameters)
    if not nest or not all(reach(e, (), ()) for e in parameters):
        return None
    low, high = unused("lo"), unused("hi")
    touching = nonlinear.touching(formula, nest, translate.facts, low, high)
    if touching is None:
        return None
    indices, text = [str(loop.index) for loop in nest], nonlinear.python
    levels = [
        f"({dims.get(loop.index)}, lambda {', '.join(indices[:k])}: ({text(start)}, {text(stop)})), "
        for k, (loop, (_, start, stop)) in enumerate(zip(loops, nest, strict=True))
    ]
    unit = not (formula - nest[-1].index).expand().has(nest[-1].index)
    code = (
        f"rt.engine.Solved(({''.join(levels)}), lambda {', '.join(indices)}: {text(formula)}, "
        f"lambda {low}, {high}: {touching.replace('bisect.', 'rt.engine.Solved.')}, unit={unit})"
    )
    return Solution(Python(code, parameters), Python(text(formula), parameters), Python(touching, parameters))
