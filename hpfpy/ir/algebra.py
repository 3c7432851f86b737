"""Constructors that keep integer and logical expressions canonical, so that equal ones compare equal."""

import operator
from collections.abc import Callable, Iterable
from math import gcd
from typing import Any

import numpy as np

from hpfpy.ir.nodes import Buffer, Const, Expr, Load, Op, Sum, Var
from hpfpy.ir.types import BOOL, INT, Type

ZERO, ONE = Const(0, INT), Const(1, INT)
TRUE, FALSE = Const(True, BOOL), Const(False, BOOL)

COMPARISONS: dict[str, Callable[[Any, Any], Any]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": operator.eq,
    "not_equal": operator.ne,
}
_OPPOSITES = {"less": "greater_equal", "greater": "less_equal", "equal": "not_equal"}
_OPPOSITES |= {b: a for a, b in _OPPOSITES.items()}
_MARGINS = {"greater_equal": (1, 0), "greater": (1, 1), "less_equal": (-1, 0), "less": (-1, 1)}

Integer = Expr | int


def integer(value: Integer) -> Expr:
    return Const(value, INT) if isinstance(value, int) else value


def constant(expr: Expr) -> int | None:
    """The value of an integer or Boolean constant."""
    return int(expr.value) if isinstance(expr, Const) and expr.type.kind in "biu" else None


def linear(expr: Integer) -> tuple[dict[Expr, int], int]:
    """The coefficient of each atom, and the constant term."""
    if type(expr) is Sum:
        return dict(expr.terms), expr.constant
    if type(expr) is Const:
        return {}, int(expr.value)
    return ({}, expr) if isinstance(expr, int) else ({expr: 1}, 0)


def from_linear(terms: dict[Expr, int], offset: int) -> Expr:
    kept = [term for term in terms.items() if term[1]]
    if not kept:
        return Const(offset, INT)
    if len(kept) > 1:
        kept.sort(key=lambda term: _order(term[0]))
    elif kept[0][1] == 1 and offset == 0:
        return kept[0][0]
    return Sum(tuple(kept), offset)


def _order(atom: Expr) -> tuple[int, str]:
    return (0, atom.name) if isinstance(atom, Var) else (1, repr(atom))


def weighted(parts: Iterable[tuple[Integer, int]]) -> Expr:
    terms: dict[Expr, int] = {}
    total = 0
    for part, weight in parts:
        if type(part) is Sum:
            total += weight * part.constant
            for atom, coefficient in part.terms:
                terms[atom] = terms.get(atom, 0) + weight * coefficient
        elif type(part) is Const:
            total += weight * int(part.value)
        elif isinstance(part, int):
            total += weight * part
        else:
            terms[part] = terms.get(part, 0) + weight
    return from_linear(terms, total)


def add(*parts: Integer) -> Expr:
    return weighted((part, 1) for part in parts)


def sub(a: Integer, b: Integer) -> Expr:
    return weighted(((a, 1), (b, -1)))


def mul(a: Integer, b: Integer) -> Expr:
    a, b = integer(a), integer(b)
    for factor, other in ((a, b), (b, a)):
        if isinstance(factor, Const):
            return weighted([(other, int(factor.value))])
    return Op("multiply", tuple(sorted((a, b), key=_order)), INT)


def product(factors: Iterable[Integer]) -> Expr:
    result: Expr = ONE
    for factor in factors:
        result = mul(result, factor)
    return result


def floordiv(a: Integer, b: Integer) -> Expr:
    divisor = constant(integer(b))
    if divisor is None or divisor <= 0:
        return Op("floor_divide", (integer(a), integer(b)), INT)
    terms, offset = linear(a)
    whole = {atom: c // divisor for atom, c in terms.items() if c % divisor == 0}
    rest = {atom: c for atom, c in terms.items() if c % divisor}
    quotient = from_linear(whole, offset // divisor)
    if not rest:
        return quotient
    common = gcd(divisor, *rest.values())
    numerator = from_linear({atom: c // common for atom, c in rest.items()}, offset % divisor // common)
    return add(quotient, Op("floor_divide", (numerator, integer(divisor // common)), INT))


def mod(a: Integer, b: Integer) -> Expr:
    a, b = integer(a), integer(b)
    if isinstance(a, Const) and isinstance(b, Const) and b.value:
        return Const(a.value % b.value, INT)
    terms, offset = linear(a)
    terms.pop(b, None)  # (i + n) % n is i % n
    return ZERO if b == ONE else Op("remainder", (from_linear(terms, offset), b), INT)


def is_nonnegative(expr: Expr) -> bool:
    """Whether the form of the expression alone shows it."""
    match expr:
        case Const():
            return bool(expr.value >= 0)
        case Var():
            return expr.nonnegative
        case Sum():
            return expr.constant >= 0 and all(c > 0 and is_nonnegative(atom) for atom, c in expr.terms)
        case Op("greatest"):
            return any(map(is_nonnegative, expr.args))
        case Op("least" | "multiply" | "floor_divide") if expr.type == INT:
            return all(map(is_nonnegative, expr.args))
        case Op("power" | "left_shift" | "right_shift") if expr.type == INT:
            return is_nonnegative(expr.args[0])
        case Op("remainder" | "index"):
            return is_nonnegative(expr.args[1])
    return False


def greatest(a: Integer, b: Integer) -> Expr:
    return _extreme("greatest", integer(a), integer(b), 1)


def least(a: Integer, b: Integer) -> Expr:
    return _extreme("least", integer(a), integer(b), -1)


def _extreme(name: str, a: Expr, b: Expr, sign: int) -> Expr:
    if is_nonnegative(weighted(((a, sign), (b, -sign)))):
        return a
    return b if is_nonnegative(weighted(((b, sign), (a, -sign)))) else Op(name, (a, b), INT)


def size(extent: Expr) -> Expr:
    """The number of elements along an extent, which may be negative."""
    return extent if is_nonnegative(extent) else greatest(extent, 0)


def compare(name: str, a: Integer, b: Integer) -> Expr:
    """Compare Python integers."""
    difference = sub(a, b)
    if isinstance(difference, Const):
        return Const(COMPARISONS[name](difference.value, 0), BOOL)
    match difference:
        case Op("power" | "left_shift", (Const(base), _)) if base and name in ("equal", "not_equal"):
            return Const(name == "not_equal", BOOL)
    for outcome, tested in ((TRUE, name), (FALSE, _OPPOSITES[name])):
        sign, margin = _MARGINS.get(tested, (0, 0))
        if sign and is_nonnegative(weighted(((difference, sign), (margin, -1)))):
            return outcome
    return Op(name, (integer(a), integer(b)), BOOL)


def le(a: Integer, b: Integer) -> Expr:
    return compare("less_equal", a, b)


def lt(a: Integer, b: Integer) -> Expr:
    return compare("less", a, b)


def eq(a: Integer, b: Integer) -> Expr:
    return compare("equal", a, b)


def negate(condition: Expr) -> Expr:
    match condition:
        case Const():
            return Const(not condition.value, BOOL)
        case Op(name, (a, b)) if name in _OPPOSITES and a.type == b.type == INT:
            return compare(_OPPOSITES[name], a, b)
        case Op("logical_not", (inner,)) if inner.type == BOOL:
            return inner
    return Op("logical_not", (condition,), BOOL)


def both(*conditions: Expr) -> Expr:
    return _connect("and", conditions, neutral=True)


def conjuncts(condition: Expr) -> tuple[Expr, ...]:
    return condition.args if isinstance(condition, Op) and condition.name == "and" else (condition,)


def either(*conditions: Expr) -> Expr:
    return _connect("or", conditions, neutral=False)


def _connect(name: str, conditions: tuple[Expr, ...], neutral: bool) -> Expr:
    kept = tuple(dict.fromkeys(c for c in conditions if constant(c) != neutral))
    if any(isinstance(c, Const) for c in kept):
        return Const(not neutral, BOOL)
    if len(kept) < 2:
        return kept[0] if kept else Const(neutral, BOOL)
    return Op(name, kept, BOOL)


def select(condition: Expr, a: Expr, b: Expr) -> Expr:
    if isinstance(condition, Const):
        return a if condition.value else b
    return a if a == b and a.type.kind in "biu" else Op("select", (condition, a, b), a.type)


def cast(value: Expr, to: Type, name: str = "cast") -> Expr:
    """Convert as C and `astype` do."""
    if value.type == to:
        return value
    if isinstance(value, Const) and to == INT and value.type.kind in "uf" and not abs(value.value) < 2**63:
        return Op(name, (value,), to)  # It overflows when it is reached.
    if isinstance(value, Const) and (value.type.kind != "c" or to.kind in "cb"):
        wide = value.type == INT and not -(2**63) <= value.value < 2**64
        if not wide or to.kind in "fcb" and abs(value.value) < 2**1023:
            with np.errstate(all="ignore"):
                return Const(to.python(np.asarray(value.value).astype(to.dtype)[()]), to)
    if isinstance(value, Op) and value.name in ("cast", "promote"):
        inner = value.args[0]
        if np.can_cast(inner.type.dtype, value.type.dtype) and value.type.kind == inner.type.kind:
            return cast(inner, to)
    if to == INT and value.type.name == "int64" and isinstance(value, Op) and value.name in _RING:
        exact = _RING[value.name](*(cast(arg, INT) for arg in value.args))
        if all(_stays_in_range(*term) for term in linear(exact)[0].items()):
            return exact
    return Op(name, (value,), to)


def _stays_in_range(atom: Expr, coefficient: int) -> bool:
    """Whether a term of an int64 is of the kind found in subscripts, rather than in hashes, which wrap."""
    match atom:
        case Op("cast" | "promote", (inner,)) if inner.type.dtype.itemsize == 8:
            return abs(coefficient) <= 2
        case Op("multiply", factors) if not all(map(_counts, factors)):
            return False
    return abs(coefficient) < 2**20


def _counts(value: Expr) -> bool:
    """Whether a Python int is linear in what were always Python ints."""
    terms, offset = linear(value)
    is_made = (isinstance(atom, Op) and atom.name in ("cast", "promote", "multiply") for atom in terms)
    return abs(offset) < 2**31 and not any(is_made)


def _cannot_wrap(value: Expr) -> bool:
    """Whether an int64 may be compared as a Python int. An element may yet be replaced by a hash."""
    widened = isinstance(value, Op) and value.name in ("cast", "promote") and value.args[0].type.kind in "biu"
    plain = value.type == INT or isinstance(value, Var | Const) or widened
    return value.type.name == "int64" and (plain or _counts(cast(value, INT)))


def load(buffer: Buffer, indices: tuple[Expr, ...]) -> Expr:
    """An element, which for a constant array at constant subscripts is a constant."""
    value = buffer.values
    for index in map(constant, indices):
        if value is None or index is None or not 0 <= index < len(value):
            return Load(buffer, indices)
        value = value[index]
    return Load(buffer, indices) if value is None else Const(buffer.element.python(value), buffer.element)


_RING: dict[str, Callable[..., Expr]] = {
    "add": add,
    "subtract": sub,
    "multiply": mul,
    "negative": lambda a: mul(a, -1),
}
_INTEGER = _RING | {"floor_divide": floordiv, "remainder": mod, "greatest": greatest, "least": least}


def apply(name: str, args: tuple[Expr, ...], result: Type) -> Expr:
    """An operation, simplified where that is exact."""
    if all(arg.type == INT for arg in args):
        if name in _INTEGER and result == INT:
            return _INTEGER[name](*args)
        if name in COMPARISONS and result == BOOL:
            return compare(name, *args)
    if name in COMPARISONS and all(map(_cannot_wrap, args)):
        return cast(compare(name, *(cast(arg, INT) for arg in args)), result)
    match name:
        case "cast" | "promote":
            return cast(args[0], result, name)
        case "select":
            return select(*args)
        case "and":
            return both(*args)
        case "or":
            return either(*args)
        case "logical_not" if result == BOOL:
            return negate(args[0])
        case "index" if isinstance(args[0], Const) and isinstance(args[1], Const):
            if -args[1].value <= args[0].value < args[1].value:
                return mod(*args)
    return Op(name, args, result)


def is_small(expr: Expr) -> bool:
    """Whether it is far from the ends of 64 bits, being made of extents, indices and narrow integers."""
    match expr:
        case Const():
            return bool(abs(expr.value) < 2**31)
        case Var():
            return expr.small
        case Sum():
            return abs(expr.constant) < 2**52 and all(
                abs(c) < 2**20 and is_small(atom) for atom, c in expr.terms
            )
        case Op("cast" | "promote", (inner,)):
            is_narrow = inner.type.kind in "biu" and inner.type.dtype.itemsize <= 4
            return is_narrow or (inner.type.name == "int64" and isinstance(inner, Op) and is_small(inner))
        case Op("index" | "remainder", (_, extent)):
            return is_small(extent)
        case Op("greatest" | "least" | "floor_divide", args):
            return all(map(is_small, args))
    return False
