"""Nonlinear subscripts: in which order a loop nest visits elements, and which iterations touch a block.

A subscript is a SymPy expression in integer symbols, made of `+`, `-`, `*`, whole powers, powers such as
`2**k`, and `//` or `%` by constants. Loops are listed from the outside in. `facts` are such expressions,
known to be `>= 0`. Answers are proofs: None or False means that none was found.
SymPy is slow to load, so functions import it.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Literal, NamedTuple

from hpfpy.analysis.positivity import Expr, denominator, powers, proves, without_exact_floors

Form = Literal["linear", "quadratic", "exponential", "bisect"]


class Loop(NamedTuple):
    """`for index in range(start, stop)`. The bounds may use the indices of outer loops."""

    index: Expr
    start: Expr
    stop: Expr


class Monotony(NamedTuple):
    """A subscript never falls (`sign` 1) or never rises (-1). If `strict`, it never repeats either."""

    sign: int
    strict: bool


class Inverse(NamedTuple):
    """`text` is a Python expression `g(v)`, exact for Python ints, that may use `math` and `bisect`.

    It gives the first iteration whose subscript is `>= v` (if `sign` is -1, `< v`), or else the loop's end.
    So elements `lo` to `hi - 1` are touched by `range(g(lo), g(hi))`; if `sign` is -1, swap `lo` and `hi`.
    """

    sign: int
    form: Form
    text: str


def monotony(subscript: Expr, loops: Sequence[Loop], facts: Sequence[Expr] = ()) -> Monotony | None:
    """Return how the subscript moves through the whole nest, the carries from row to row included."""
    nest = _Nest.of(subscript, loops, facts)
    if nest is None:
        return None
    indices = [loop.index for loop in loops]
    return nest.trend([(indices[:depth], index) for depth, index in enumerate(indices)])


def is_injective(subscript: Expr, loops: Sequence[Loop], facts: Sequence[Expr] = ()) -> bool:
    """Tell whether different iterations touch different elements, in whichever order."""
    nest = _Nest.of(subscript, loops, facts)
    if nest is None:
        return False
    # Like the digits of a number: some index must be told by the subscript alone, the next given that one...
    told: list[Expr] = []
    while remaining := [loop.index for loop in loops if loop.index not in told]:
        digits = (index for index in remaining for sign in (1, -1) if nest.moves(told, index, sign, 1))
        if (digit := next(digits, None)) is None:
            return False
        told.append(digit)
    return True


def invert(
    subscript: Expr, loops: Sequence[Loop], facts: Sequence[Expr] = (), bound: str = "v"
) -> Inverse | None:
    """Solve the ownership inequality for the innermost loop, if the subscript is monotone in it.

    The text uses the variable `bound`, the outer indices and the parameters. To solve for an outer loop, pass
    the loops down to it and the subscript of its first or last inner iteration.
    """
    import sympy

    nest = _Nest.of(subscript, loops, facts)
    trend = nest and nest.trend([([loop.index for loop in loops[:-1]], loops[-1].index)], (0,))
    if nest is None or trend is None:
        return None
    index, start, stop = nest.loops[-1]
    rising, least = trend.sign * nest.subscript, sympy.Symbol(bound)
    least = least if trend.sign > 0 else 1 - least
    first, end = python(start), python(stop)
    if solved := nest.solve(rising, least):
        return Inverse(trend.sign, solved[0], f"{first} if {end} <= {first} else {solved[1]}")
    search = f"range({first}, {end}), {python(least)}, key=lambda {index}: {python(rising)}"
    return Inverse(trend.sign, "bisect", f"{first} + bisect.bisect_left({search})")


def touching(
    subscript: Expr, loops: Sequence[Loop], facts: Sequence[Expr], low: str, high: str
) -> str | None:
    """Return Python for the bounds of the outermost iterations that reach the elements `low` to `high - 1`.

    An iteration reaches from its least subscript to its greatest, and both must be monotone.
    """
    indices = [loop.index for loop in loops]
    # Without these there are no iterations at all.
    runs = [gap for _, start, stop in loops[1:] if not (gap := stop - 1 - start).has(*indices)]
    facts, ends = [*facts, *runs], [without_exact_floors(subscript)] * 2
    for depth in range(len(loops) - 1, 0, -1):
        index, start, stop = loops[depth]
        for side, end in enumerate(ends):
            nest = _Nest.of(end, loops[: depth + 1], facts)
            if nest is None or (trend := nest.trend([(indices[:depth], index)], (0,))) is None:
                return None
            ends[side] = end.xreplace({index: stop - 1 if side == (trend.sign > 0) else start})
    passed, reached = (
        invert(end, loops[:1], facts, bound) for end, bound in zip(ends, (high, low), strict=True)
    )
    if passed is None or reached is None or passed.sign != reached.sign:
        return None
    pair = f"({', '.join([reached.text, passed.text][:: passed.sign])})"
    guard = " and ".join(f"{python(gap)} >= 0" for gap in runs if not gap.is_nonnegative)
    return f"{pair} if {guard} else (0, 0)" if guard else pair


@lru_cache(maxsize=1024)
def are_apart(
    f: Expr,
    around_f: tuple[Loop, ...],
    g: Expr,
    around_g: tuple[Loop, ...],
    index: Expr,
    facts: tuple[Expr, ...],
) -> bool:
    """Tell whether two subscripts, each in its loops, differ whenever `index`, a loop of both, does."""
    nests = _Nest.of(f, around_f, facts), _Nest.of(g, around_g, facts)
    if nests[0] is None or nests[1] is None:
        return False
    orders = [(nests[0], nests[1])] + [(nests[1], nests[0])] * (nests[0] != nests[1])
    shared = [loop.index for loop in around_f if loop in around_g]
    # As in `is_injective`: if the subscripts differ whenever an index does, it may be taken to be equal.
    told: list[Expr] = []
    while index not in told:
        digits = (
            digit
            for digit in shared
            if digit not in told
            and all(any(a.moves(told, digit, sign, 1, b) for sign in (1, -1)) for a, b in orders)
        )
        if (found := next(digits, None)) is None:
            return False
        told.append(found)
    return True


def domain(loops: Sequence[Loop]) -> list[Expr]:
    """Return what is `>= 0` inside the loops."""
    return [gap for i, start, stop in loops for gap in (i - start, stop - 1 - i)]


class _Nest(NamedTuple):
    subscript: Expr
    loops: list[Loop]
    facts: list[Expr]

    @staticmethod
    def of(subscript: Expr, loops: Sequence[Loop], facts: Sequence[Expr]) -> "_Nest | None":
        """Return the nest, or None if its subscript or a bound is not of the kind that we reason about."""
        nest = _Nest(_without_mod(subscript), [], list(map(_without_mod, facts)))
        for loop in loops:
            loop = Loop(*map(_without_mod, loop))
            if not (nest.understands(loop.start) and nest.understands(loop.stop)):
                return None
            nest.loops.append(loop)
        return nest if nest.understands(nest.subscript) else None

    def understands(self, node: Expr) -> bool:
        import sympy

        if node.is_Pow and not node.exp.is_number:
            whole = node.base.is_Integer and node.base > 1
            return bool(whole) and self.understands(node.exp) and proves(node.exp, self.domain())
        if node.is_Pow:
            return bool(node.exp.is_Integer and node.exp > 0) and self.understands(node.base)
        if node.is_Add or node.is_Mul or isinstance(node, sympy.floor):
            return all(map(self.understands, node.args))
        return bool(node.is_Symbol or node.is_Rational)

    def domain(self) -> list[Expr]:
        return [*domain(self.loops), *self.facts]

    def trend(self, steps: list[tuple[list[Expr], Expr]], margins: Sequence[int] = (1, 0)) -> Monotony | None:
        """Return the best monotony over all `steps`, each the indices kept and the one that grows."""
        for margin in margins:
            for sign in (1, -1):
                if all(self.moves(kept, index, sign, margin) for kept, index in reversed(steps)):
                    return Monotony(sign, margin > 0)
        return None

    def moves(
        self, kept: Collection[Expr], index: Expr, sign: int, margin: int, to: "_Nest | None" = None
    ) -> bool:
        """Prove that `sign * subscript` gains at least `margin` when `index` grows and those `kept` stay.

        This is a forward difference in which the other indices change freely, which covers any carry.
        The difference is taken `to` another subscript, in its own loops, if one is given.
        """
        import sympy

        to = to or self
        later = {i: sympy.Dummy(f"{i}'", integer=True) for i, _, _ in to.loops if i not in kept}
        # Single steps are enough only if no empty inner loop can hide the values in between.
        coupled = to != self or any(start.has(*later) or stop.has(*later) for _, start, stop in self.loops)
        later[index] = index + 1 + (sympy.Dummy("skipped", integer=True, nonnegative=True) if coupled else 0)
        known = list(dict.fromkeys([*self.domain(), *(fact.xreplace(later) for fact in to.domain())]))
        return proves(sign * (to.subscript.xreplace(later) - self.subscript) - margin, known)

    def sign(self, expression: Expr) -> int:
        """Return 1 or -1 if `expression` has that sign wherever the innermost loop runs at all; else 0."""
        scaled = expression * denominator(expression)
        return next((sign for sign in (1, -1) if proves(sign * scaled - 1, self.domain())), 0)

    def solve(self, value: Expr, least: Expr) -> tuple[Form, str] | None:
        """Return in closed form where `value >= least` first holds in the innermost loop, if that runs."""
        import sympy

        index, start, stop = self.loops[-1]
        # Floors and powers stand aside as symbols, so that what is left is a polynomial.
        hidden = {part: sympy.Dummy() for part in (*value.atoms(sympy.floor), *powers(value))}
        shown = {symbol: part for part, symbol in hidden.items()}
        scale = denominator(value)
        polynomial, least = sympy.expand(scale * value.xreplace(hidden)), scale * least
        unknowns = [symbol for symbol in polynomial.free_symbols if shown.get(symbol, symbol).has(index)]
        if len(unknowns) != 1:
            return None
        terms = [term.xreplace(shown) for term in polynomial.as_poly(unknowns[0]).all_coeffs()]
        least -= terms[-1]
        if len(terms) > (3 if unknowns[0] == index else 2) or not (sign := self.sign(terms[0])):
            return None
        if unknowns[0] != index:
            return self.peel(shown[unknowns[0]], terms[0], sign, least)
        first, end = python(start), python(stop)
        if len(terms) == 2:
            return ("linear", f"max({first}, min({end}, {_ceiling(least, terms[0])}))") if sign > 0 else None
        # Completing the square turns `a*i**2 + b*i >= least` into a comparison of `(2*a*i + b)**2`.
        a, b, _ = terms
        square = python(b**2 + 4 * a * least - int(sign > 0))
        root = sympy.Symbol(f"math.isqrt({square})")
        if sign > 0:
            at_once = f"{python(a * start**2 + b * start)} >= {python(least)}"
            return "quadratic", f"{first} if {at_once} else min({end}, {_ceiling(root + 1 - b, 2 * a)})"
        never = f"{python(a * (stop - 1) ** 2 + b * (stop - 1))} < {python(least)}"
        return "quadratic", f"{end} if {never} else max({first}, {_ceiling(b - root, -2 * a)})"

    def peel(self, outer: Expr, factor: Expr, sign: int, least: Expr) -> tuple[Form, str] | None:
        """Solve `factor * outer >= least`, where `outer` is a floor or a power, by undoing it."""
        import sympy

        # With a negative factor, the inequality says that `outer` does not reach the threshold.
        threshold = _ceiling(least, factor) if sign > 0 else _ceiling(1 - least, -factor)
        if outer.is_Pow:
            inner, base = outer.exp, int(outer.base)
            below = f"(max({threshold}, 1) - 1)"
            digits = f"sum({base}**_power <= {below} for _power in range({below}.bit_length()))"
            needed = sympy.Symbol(f"{below}.bit_length()" if base == 2 else digits)
        else:
            divisor = denominator(outer.args[0])
            inner, needed = divisor * outer.args[0], divisor * sympy.Symbol(f"({threshold})")
        solved = self.solve(inner, needed) if sign > 0 else self.solve(-inner, 1 - needed)
        return solved and ("exponential" if outer.is_Pow else solved[0], solved[1])


def _without_mod(expression: Expr) -> Expr:
    import sympy

    return sympy.sympify(expression).replace(sympy.Mod, lambda a, b: a - b * sympy.floor(a / b))


def _ceiling(dividend: Expr, divisor: Expr) -> str:
    """Print the quotient, rounded up, for a positive divisor."""
    return python(dividend) if divisor == 1 else f"({python(dividend + divisor - 1)}) // ({python(divisor)})"


def python(expression: Expr) -> str:
    """Print the floor of `expression` in integer arithmetic."""
    import sympy

    spelled = {part: f"({python(part.args[0])})" for part in expression.atoms(sympy.floor)}
    spelled |= {part: f"({part.base}**({python(part.exp)}))" for part in powers(expression)}
    plain = expression.xreplace({part: sympy.Symbol(text) for part, text in spelled.items()})
    dividend, divisor = plain.as_numer_denom()
    return str(dividend) if divisor == 1 else f"({dividend}) // {divisor}"
