"""About how long Python would take over a stretch, in element operations, from what is known on entry."""

from collections import Counter
from collections.abc import Iterable
from functools import reduce
from typing import NamedTuple

from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.ir import algebra
from hpfpy.ir.nodes import (
    Alloc,
    Append,
    Assign,
    Block,
    Buffer,
    Const,
    Draw,
    Expr,
    For,
    Host,
    If,
    LibraryCall,
    Load,
    Op,
    Place,
    Product,
    Python,
    Return,
    Stmt,
    Store,
    Transform,
    Var,
    While,
)
from hpfpy.ir.operations import cost
from hpfpy.ir.types import FLOAT, INT
from hpfpy.ir.walk import (
    evaluated,
    loads,
    may_fail,
    names,
    rewrite,
    statements,
    subexpressions,
    substitute,
    trips,
)
from hpfpy_runtime.calls.stretches import UNKNOWN_TRIPS

ARRAY_STATEMENT = 1000
"""What NumPy's call costs before its first element."""

BLAS_SPEED = 16
"""How many of a product's multiplications take as long as one operation on an element."""

DETOUR, NOTE = 25_000, 200
"""What compiled code loses in having Python call a library, and add a number to a list."""

CACHED_WORK = 3_000_000
"""The most that the cache is taken to spare."""

SHORTCUT_ELEMENT = 4
"""The most that a shortcut saves on an element: NumPy too computes `exp` and the like in vectors."""

SCALAR_OPERATION, LIBRARY_ELEMENT, LOOK_UP = 40, 10, 3
UNKNOWN_EXTENT, UNKNOWN_STEPS = 1000, 8
MAX_TERMS, MAX_CHOICES = 6, 3

MAX_REAL_PARTS = 30
"""A formula in real numbers with more parts is no count, such as `int(end / dt)`."""

VECTOR_SPARES = 14
"""How much less than a sine the dear functions cost that NumPy computes in vectors."""

_IN_VECTORS = {("exp", "f"), ("log", "f"), ("tanh", "f"), ("absolute", "c")}
_SAFE = ("multiply", "greatest", "least", "cast", "promote")
_ABOUT = "rt.about(lambda: __0)"
_ARITHMETIC = ("add", "subtract", "multiply", "divide", "negative", "absolute")
_ROUNDING = ("cast", "promote", "floor", "ceil", "rint", "trunc")

Terms = Counter[tuple[Expr, ...]]


class Estimate(NamedTuple):
    """As in `rt.Version`. `work` is None if there is no array work, and no loop."""

    work: Expr | None = None
    largest: Expr | None = None
    guesses: bool = False


def estimate(build: Builder, parameters: Iterable[Var | Buffer], block: Block, is_shortcut: bool) -> Estimate:
    """The work is less what compiled code loses on detours to Python. In a shortcut, all numbers are C's."""
    everything, estimator = list(statements(block)), _Estimator(build, parameters, is_shortcut)
    if not any(isinstance(s, For | While | Store | Place | LibraryCall) for s in everything):
        return Estimate()
    work = estimator.total(block, in_kernel=is_shortcut)
    if is_shortcut:  # These need Python once in each call.
        work = algebra.sub(work, DETOUR * sum(isinstance(s, Draw | Append) for s in everything))
    elif not any(isinstance(s, While) or getattr(s, "index", None) in build.stepping for s in everything):
        work = algebra.sub(work, _spared_by_cache(work))
    if any(isinstance(s, Append | LibraryCall) for s in everything):
        work = algebra.sub(work, _Detours(build, parameters).total(block, in_kernel=False))
    loops = (s for s in everything if isinstance(s, For) and s.index in build.stepping)
    guesses = any(estimator.closed(trips(loop)) is None for loop in loops)
    return Estimate(work, _largest(estimator, everything), guesses)


def _spared_by_cache(work: Expr) -> Expr:
    """NumPy is four times as fast on arrays that are in cache, which decides whether a single pass pays."""
    elements = algebra.sub(work, algebra.linear(work)[1])
    return algebra.least(algebra.sub(elements, algebra.floordiv(elements, 4)), CACHED_WORK)


def _largest(estimator: "_Estimator", everything: list[Stmt]) -> Expr | None:
    """About the bytes of the largest array that it makes, unless one is loaded or placed.

    An extent that only the run tells is taken to be short: threads lose little on a long one, and ranks much
    on a short one.
    """
    given = {t for s in everything if isinstance(s, Host) for t in s.targets if isinstance(t, Buffer)}
    if given - estimator.shapes.keys() or any(isinstance(s, Place) for s in everything):
        return None
    sizes = Counter[tuple[Expr, ...]]()
    for alloc in (s for s in everything if isinstance(s, Alloc)):
        extents = [closed for extent in alloc.shape if (closed := estimator.closed(extent))]
        sizes |= Counter({tuple(extents): alloc.buffer.element.dtype.itemsize})
    products = (algebra.product([itemsize, *extents]) for extents, itemsize in sizes.items())
    return reduce(algebra.greatest, dict.fromkeys(products), algebra.integer(0))


def of_iteration(build: Builder, parameters: Iterable[Var | Buffer], loop: For | While) -> Expr:
    estimator = _Estimator(build, parameters)
    estimator.total(tuple(s for s in build.top + build.block if s is not loop), in_kernel=False)
    return estimator.total(loop.body, _is_kernel(loop))


def _per_element(s: Assign | Store) -> int:
    """A sine or a complex quotient is worth many additions, and a look-up a few."""
    stand_in = rewrite(s.value, lambda e: Var("_element", e.type) if isinstance(e, Load) else None)
    operations = {(e.name, e.args[0].type.kind) for e in subexpressions(stand_in) if isinstance(e, Op)}
    spared = VECTOR_SPARES * len(operations & _IN_VECTORS)
    return max(cost(stand_in) - spared, 1) + LOOK_UP * may_fail(s.target, s.value)


def _is_kernel(loop: Stmt) -> bool:
    """Whether its numbers are worked out in C."""
    hosted = (s for s in statements((loop,)) if isinstance(s, Host) and not s.pure)
    return all(isinstance(s, Append) and not _copies(s) for s in hosted)


def _by_nonzero(expr: Expr) -> Expr | None:
    if isinstance(expr, Op) and expr.name == "floor_divide" and not algebra.constant(expr.args[1]):
        return Op(expr.name, (expr.args[0], algebra.greatest(expr.args[1], 1)), expr.type)
    return None


def _ends(arm: Block) -> bool:
    return bool(arm) and isinstance(arm[-1], Return)


def _has_loops(s: Stmt) -> bool:
    return any(isinstance(inner, For | While) for inner in statements((s,)))


def _copies(append: Append) -> bool:
    return any(isinstance(name, Buffer) for name in names(append.code))


class _Estimator:
    """`known` has a typical value for each integer variable that has one in terms of the parameters, and
    `reals` one for the others."""

    def __init__(self, build: Builder, parameters: Iterable[Var | Buffer], is_shortcut: bool = False) -> None:
        self.build, self.is_shortcut = build, is_shortcut
        self.parameters = set(parameters)
        self.shapes: dict[Var | Buffer, tuple[Expr, ...]] = {}
        self.known: dict[Var, Expr] = {}
        self.reals: dict[Expr, Expr | None] = {}

    def total(self, block: Block, in_kernel: bool, choices: int = MAX_CHOICES) -> Expr:
        """Of so many `choices` that the inputs make, it counts only the arm that is taken."""
        for k, s in enumerate(block if choices else ()):
            if isinstance(s, If) and self._is_known(s.condition) and (_ends(s.body) or _has_loops(s)):
                before = self.total(block[:k], in_kernel, 0)
                arms = [self.total(arm, in_kernel, choices - 1) for arm in (s.body, s.orelse)]
                rest = self.total(block[k + 1 :], in_kernel, choices - 1)
                if _ends(s.body):
                    arms[1], rest = algebra.add(arms[1], rest), algebra.ZERO
                return algebra.add(before, algebra.select(s.condition, *arms), rest)
        terms = self._block(block, in_kernel, in_array=False)
        largest = sorted(terms, key=lambda factors: (-len(factors), -terms[factors]))[:MAX_TERMS]
        return algebra.add(0, *(algebra.product([terms[factors], *factors]) for factors in largest))

    def _is_known(self, condition: Expr) -> bool:
        operations = {e.name for e in subexpressions(condition) if isinstance(e, Op)}
        is_safe = operations <= {*_SAFE, *algebra.COMPARISONS, "and", "or", "logical_not"}
        return is_safe and names(condition) <= self.parameters and not loads(condition)

    def closed(self, expr: Expr) -> Expr | None:
        expr = self.build.assumptions.canonical(substitute(rewrite(expr, self._counted), self.known))
        counts = (e for e in subexpressions(expr) if isinstance(e, Python) and e.text == _ABOUT)
        inside = set(subexpressions(*counts))
        operations = (e for e in subexpressions(expr) if isinstance(e, Op) and e not in inside)
        is_safe = all(e.name in (*_SAFE, "floor_divide") for e in operations)
        is_closed = is_safe and expr.type == INT and not loads(expr) and names(expr) <= self.parameters
        return rewrite(expr, _by_nonzero) if is_closed else None

    def _counted(self, expr: Expr) -> Expr | None:
        """About the integer that a real number or a test is turned into."""
        if not (isinstance(expr, Op) and expr.name == "cast" and expr.type == INT):
            return None
        if (inner := expr.args[0]).type.kind == "b":
            return algebra.ZERO if all(self._real(name) for name in names(inner)) else None
        real = self._real(inner) if inner.type.kind == "f" else None
        return real and Python(_ABOUT, (real,), INT)

    def _real(self, expr: Expr) -> Expr | None:
        """About its value, in Python's floats, which give no warnings."""
        if expr.type.kind in "biu":
            return (whole := self.closed(algebra.cast(expr, INT))) and algebra.cast(whole, FLOAT)
        match expr:
            case Op(name, (inner,)) if name in _ROUNDING and inner.type.kind in "iuf":
                return self._real(inner)
            case Op(name, args) if name in _ARITHMETIC and args[0].type.kind == "f":
                reals = tuple(filter(None, map(self._real, args)))
                is_short = len([*subexpressions(*reals)]) < MAX_REAL_PARTS
                return algebra.apply(name, reals, FLOAT) if len(reals) == len(args) and is_short else None
        is_given = expr.type.kind == "f" and (isinstance(expr, Const) or expr in self.parameters)
        return algebra.cast(expr, FLOAT) if is_given else self.reals.get(expr)

    def _note(self, s: Assign) -> None:
        if s.target.type.kind == "f":
            # A total, or what a loop changes, is not typically at its first value.
            self.reals[s.target] = None if s.op or s.target in self.reals else self._real(s.value)
        elif s.target not in self.known and (value := self.closed(self.build.at_most.get(s.target, s.value))):
            self.known[s.target] = value

    def _block(self, block: Block, in_kernel: bool, in_array: bool) -> Terms:
        terms = Terms()
        for s in block:
            match s:
                case For() | While():
                    terms += self._loop(s, in_array)
                case Alloc():
                    self.shapes[s.buffer] = s.shape
                case LibraryCall():
                    extents = (self.closed(e) for t in s.targets[:1] for e in self.shapes.get(t, ()))
                    terms[tuple(algebra.size(e) for e in extents if e)] += LIBRARY_ELEMENT
                    terms[()] += ARRAY_STATEMENT
                case Product():
                    for factors, weight in self._loop(s.nest, in_array).items():
                        size = algebra.floordiv(algebra.product([weight, *factors]), BLAS_SPEED)
                        terms += (
                            {(size,): 1}
                            if factors
                            else {(): min(weight, ARRAY_STATEMENT) + weight // BLAS_SPEED}
                        )
                case If():
                    terms += self._block(s.body, in_kernel, in_array) | self._block(
                        s.orelse, in_kernel, in_array
                    )
                case Assign() | Store():
                    if isinstance(s, Assign):
                        self._note(s)
                    parts = list(evaluated(s))
                    operations = (
                        1 + len(loads(*parts)) + sum(isinstance(e, Op) for e in subexpressions(*parts))
                    )
                    if not in_array:
                        terms[()] += SCALAR_OPERATION * operations * in_kernel
                    elif self.is_shortcut:
                        terms[()] += min(_per_element(s), SHORTCUT_ELEMENT)
                    else:
                        terms[()] += _per_element(s)
        return terms

    def _loop(self, loop: For | While, in_array: bool) -> Terms:
        is_users = isinstance(loop, While) or loop.index in self.build.stepping
        count = self.closed(trips(loop)) if isinstance(loop, For) else None
        if isinstance(loop, For) and (middle := self.closed(algebra.add(loop.start, loop.stop))):
            self.known[loop.index] = algebra.floordiv(middle, 2)
        is_search = in_array and isinstance(loop, For) and loop.index in self.build.searching
        count = count or algebra.integer(
            UNKNOWN_TRIPS if is_users else UNKNOWN_STEPS if is_search else UNKNOWN_EXTENT
        )
        body = self._block(loop.body, _is_kernel(loop), in_array=not is_users)
        if (times := algebra.constant(count)) is not None:
            terms = Terms({factors: weight * max(times, 0) for factors, weight in body.items()})
        else:
            terms = Terms({(algebra.size(count), *factors): weight for factors, weight in body.items()})
        terms[()] += 0 if is_users or in_array else ARRAY_STATEMENT
        return terms


class _Detours(_Estimator):
    def _block(self, block: Block, in_kernel: bool, in_array: bool) -> Terms:
        terms = Terms()
        for s in block:
            if isinstance(s, Assign):
                super()._block((s,), in_kernel, in_array)  # It may tell a later loop's length.
            elif isinstance(s, If):
                terms += self._block(s.body, False, False) & self._block(s.orelse, False, False)
            elif isinstance(s, While) or (isinstance(s, For) and s.index in self.build.stepping):
                terms += self._loop(s, in_array)
            elif isinstance(s, Append):
                terms[()] += DETOUR if _copies(s) else NOTE
            elif isinstance(s, LibraryCall) and not isinstance(s, Draw | Transform):
                terms[()] += DETOUR
        return terms
