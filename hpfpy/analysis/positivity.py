"""Prove that an integer expression is not negative, given others that are not.

Each step rewrites one symbol through one fact: from `n - i >= 0`, `i` becomes `n - t` for a new `t >= 0`.
The proof is complete once every term is plainly not negative. SymPy is slow to load, so functions import it.
"""

import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from heapq import heappop, heappush
from itertools import count, product
from typing import Any, TypeAlias

Expr: TypeAlias = Any  # SymPy has no type annotations

_MAX_REWRITINGS = 60
_MAX_SAMPLES = 1000


def proves(claim: Expr, facts: Sequence[Expr]) -> bool:
    """Tell whether `claim >= 0` follows if every fact is `>= 0`. False means only that no proof was found.

    All must have integer values, as must their symbols and powers. The symbols' own signs count as facts.
    """
    import sympy

    parts = [sympy.sympify(part) for part in (claim, *facts)]
    symbols = sorted(set().union(*(part.free_symbols for part in parts)), key=sympy.default_sort_key)
    parts += [symbol - int(bool(symbol.is_positive)) for symbol in symbols if symbol.is_nonnegative]
    # Names decide SymPy's order of terms, so numbering them makes the search the same in every run.
    names = (f"x{number:04}" for number in count())
    plain = {symbol: sympy.Symbol(next(names), integer=True) for symbol in symbols}
    parts = [part.xreplace(plain) for part in parts]
    if _refuted(parts[0], parts[1:], list(plain.values())):
        return False
    goal, *known = map(sympy.expand, _without_floors(parts, names))
    # Between integers `claim > -1` is enough, and that absorbs most of the slack that floors leave.
    queue = [(0, 0, goal + 1, known)]
    steps = count(1)
    if not _doubtful_terms(goal + 1):
        return True
    while queue:
        _, _, goal, known = heappop(queue)
        for new_goal, new_known in _rewritings(goal, known, names):
            doubtful, step = _doubtful_terms(new_goal), next(steps)
            if not doubtful or step >= _MAX_REWRITINGS:
                return not doubtful
            heappush(queue, (len(doubtful), step, new_goal, new_known))
    return False


def powers(expression: Expr) -> list[Expr]:
    """Return the parts such as `2**k`, whose exponent is not a number."""
    import sympy

    found = (power for power in expression.atoms(sympy.Pow) if not power.exp.is_number)
    return sorted(found, key=sympy.default_sort_key)


def denominator(expression: Expr) -> Expr:
    """Return a number that clears the fractions of `expression`, whose floors and powers are integers."""
    import sympy

    whole = {part: sympy.Dummy() for part in (*expression.atoms(sympy.floor), *powers(expression))}
    return expression.xreplace(whole).as_numer_denom()[1]


def without_exact_floors(expression: Expr) -> Expr:
    """Drop the rounding of quotients that are always whole, such as `i*(i + 1)/2`."""
    import sympy

    return expression.replace(sympy.floor, lambda x: x if _constant_fraction(x) == 0 else sympy.floor(x))


def _refuted(claim: Expr, facts: list[Expr], symbols: list[Expr]) -> bool:
    """Look for a counterexample among small numbers, which is far cheaper than a search that fails."""
    import sympy

    evaluate = sympy.lambdify(symbols, [claim, *facts], "math")
    choices = random.Random(0).choices
    for _ in range(_MAX_SAMPLES):
        with suppress(ArithmeticError):
            value, *premises = evaluate(*choices((-2, -1, 0, 0, 0, 1, 1, 1, 2, 2, 3, 4, 6), k=len(symbols)))
            if value < -0.5 and min(premises, default=0) >= 0:
                return True
    return False


def _doubtful_terms(goal: Expr) -> list[Expr]:
    """Return the terms that keep the expanded `goal` from being plainly positive."""
    import sympy

    # By Bernoulli's inequality, `b**t` is `1 + (b - 1)*t` and something more.
    bounds, excess = {}, dict[Expr, Expr]()
    for power in powers(goal):
        times, t = power.exp.as_coeff_Mul()
        if t.is_Symbol and t.is_nonnegative and times.is_Integer and times > 0:
            more = excess.setdefault((power.base, t), sympy.Dummy(nonnegative=True))
            bounds[power] = (1 + (power.base - 1) * t + more) ** times
    goal = sympy.expand(goal.xreplace(bounds)) if bounds else goal
    constant, terms = goal.as_coeff_add()
    return [term for term in terms if not term.is_nonnegative] + [constant] * bool(constant <= 0)


def _rewritings(goal: Expr, known: list[Expr], names: Iterator[str]) -> Iterator[tuple[Expr, list[Expr]]]:
    """Yield each goal, with its remaining facts, that comes of solving one fact for one symbol."""
    import sympy

    for position, fact in enumerate(known):
        for symbol in sorted(fact.free_symbols & goal.free_symbols, key=str):
            rest, dependent = fact.as_independent(symbol, as_Add=True)
            scale = dependent / symbol
            if not scale.is_Rational or fact.is_nonnegative:
                continue
            value = (sympy.Symbol(next(names), integer=True, nonnegative=True) - rest) / scale
            others = [*known[:position], *known[position + 1 :]]
            rewritten = [_substitute(part, symbol, value) for part in (goal, *others)]
            yield rewritten[0], rewritten[1:]


def _substitute(expanded: Expr, symbol: Expr, value: Expr) -> Expr:
    if symbol not in expanded.free_symbols:
        return expanded
    return expanded.xreplace({symbol: value}).expand(basic=False, log=False, power_base=False)


def _without_floors(parts: list[Expr], names: Iterator[str]) -> list[Expr]:
    """Write floors with new symbols, innermost first. The facts that bound those symbols are appended."""
    import sympy

    done: list[tuple[Expr, Expr]] = []
    bounds: list[Expr] = []

    def between(low: Expr, high: Expr) -> Expr:
        if low == high:
            return low
        symbol = sympy.Symbol(next(names), integer=True)
        bounds.extend((symbol - low, high - symbol))
        return symbol

    def rewrite(node: Expr) -> Expr:
        if not node.has(sympy.floor):
            return node
        if not isinstance(node, sympy.floor):
            return node.func(*map(rewrite, node.args))
        quotient, divisor = rewrite(node.args[0]), denominator(node.args[0])
        for earlier, value in done:
            if (shift := sympy.expand(quotient - earlier)).is_Rational:
                return value + between(math.floor(shift), math.ceil(shift))
        fraction = _constant_fraction(quotient)
        done.append(
            (quotient, quotient - (between(0, divisor - 1) / divisor if fraction is None else fraction))
        )
        return done[-1][1]

    return [*map(rewrite, parts), *bounds]


def _constant_fraction(quotient: Expr) -> Expr | None:
    """Return the fractional part of a polynomial if it is the same at all integers, as for `i*(i + 1)/2`."""
    symbols = list(quotient.free_symbols)
    if not symbols or not quotient.is_polynomial(*symbols):
        return None
    # A polynomial has integer values everywhere if it has them on a grid one wider than its degrees.
    polynomial = quotient.as_poly(*symbols)
    grid = [range(max(0, degree) + 1) for degree in polynomial.degree_list()]
    if math.prod(map(len, grid)) > _MAX_SAMPLES:
        return None
    fractions = {polynomial(*point) % 1 for point in product(*grid)}
    return fractions.pop() if len(fractions) == 1 else None
