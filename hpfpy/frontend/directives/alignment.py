"""The subscripts of ALIGN, checked and brought into the form `a*i + b`."""

import ast
import operator
from collections.abc import Callable, Sequence

from hpfpy.diagnostics import Span
from hpfpy.frontend.directives.nodes import AlignSubscript
from hpfpy.frontend.syntax.places import Malformed, Place

# An entry of a directive's list is an expression, a triplet (`ast.Slice`), or the place of a `*` or `:`.
Entry = ast.expr | tuple[str, Place]
Dummies = tuple[str | None, ...]

_FOLDED: dict[type[ast.AST], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}


def integer(node: ast.expr) -> int | None:
    """Return the value of an expression made of integer literals, `+`, `-` and `*`; else None."""
    match node:
        case ast.Constant(value=int(value)):
            return value
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            inner = integer(operand)
            return -inner if inner is not None and isinstance(sign, ast.USub) else inner
        case ast.BinOp(left=left, op=op, right=right) if type(op) in _FOLDED:
            first, second = integer(left), integer(right)
            return None if first is None or second is None else _FOLDED[type(op)](first, second)
    return None


def resolve(
    source: Sequence[Entry] | None,
    target: Sequence[Entry] | None,
    place: Place,
    span: Callable[[Place], Span],
) -> tuple[Dummies | None, tuple[AlignSubscript | None, ...] | None]:
    """Return the dummies and the subscripts of `ALIGN a(source) WITH t(target)`. A missing list is `:`s."""
    if source is None:
        if target is None:
            return None, None
        source = [(":", place) for entry in target if _is_colon(entry)]
        if not source:
            raise Malformed("the aligned array has no dummies", place, "write `ALIGN a(i, j) WITH t(j, i)`")
    if triplet := next((entry for entry in source if isinstance(entry, ast.Slice)), None):
        raise Malformed("a triplet belongs on the target", triplet, "write `ALIGN a(:) WITH t(1:n:2)`")
    if target is None:
        # With no subscripts to say otherwise, the axes that are not collapsed correspond in order.
        source = [entry if isinstance(entry, tuple) else (":", Place.of(entry)) for entry in source]
        target = [entry for entry in source if _is_colon(entry)]
    dummies = _dummies(source, target)
    colons = [axis for axis, entry in enumerate(source) if _is_colon(entry)]
    if len(colons) != sum(map(_is_colon, target)):
        hint = "each `:` of the array pairs with one of the target; write `*` to collapse or replicate"
        raise Malformed("the two sides of ALIGN have different numbers of `:`", place, hint)
    subscripts: list[AlignSubscript | None] = []
    for entry in target:
        if isinstance(entry, ast.Slice):
            subscripts.append(
                AlignSubscript(colons.pop(0), *_progression(entry, dummies), span(Place.of(entry)))
            )
        elif isinstance(entry, ast.expr):
            subscript = _subscript(entry, dummies, span(Place.of(entry)))
            if subscript.axis is not None and any(s and s.axis == subscript.axis for s in subscripts):
                message = f"dummy `{dummies[subscript.axis]}` is used in two subscripts"
                raise Malformed(message, entry, "use each dummy once; write `*` to replicate along an axis")
            subscripts.append(subscript)
        elif entry[0] == ":":
            one, zero = entry[1].mark(ast.Constant(1)), entry[1].mark(ast.Constant(0))
            subscripts.append(AlignSubscript(colons.pop(0), one, zero, span(entry[1])))
        else:
            subscripts.append(None)
    return dummies, tuple(subscripts)


def _is_colon(entry: Entry) -> bool:
    return isinstance(entry, ast.Slice) or (isinstance(entry, tuple) and entry[0] == ":")


def _progression(triplet: ast.Slice, dummies: Dummies) -> tuple[ast.expr, ast.expr]:
    """Return the stride and the first index. The array's own extent decides where the triplet ends."""
    stride, first = triplet.step or _constant(1, triplet), triplet.lower or _constant(0, triplet)
    if used := sorted(name for name in _names(triplet) if name in dummies):
        raise Malformed(f"a triplet cannot use the dummy `{used[0]}`", triplet, "write `a*i + b` instead")
    if integer(stride) == 0:
        raise Malformed("the stride of a triplet cannot be 0", stride, "give one index instead")
    if (integer(first) or 0) < 0 or (triplet.lower is None and (integer(stride) or 0) < 0):
        raise Malformed(
            "a triplet does not count from the end", triplet, "name its first index: `n - 1:0:-1`"
        )
    return stride, first


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def _dummies(source: Sequence[Entry], target: Sequence[Entry]) -> Dummies:
    taken = {name for entry in (*source, *target) if isinstance(entry, ast.expr) for name in _names(entry)}
    dummies: list[str | None] = []
    for axis, entry in enumerate(source):
        if isinstance(entry, tuple):
            fresh = f"_{axis}"
            while fresh in taken:
                fresh += "_"
            dummies.append(fresh if entry[0] == ":" else None)
        elif not isinstance(entry, ast.Name):
            hint = "put offsets on the target: `ALIGN a(i) WITH t(i - 1)`"
            raise Malformed("a dummy of ALIGN must be a name, `*` or `:`", entry, hint)
        elif entry.id in dummies:
            raise Malformed(f"dummy `{entry.id}` names two axes", entry, "give each axis its own dummy")
        else:
            dummies.append(entry.id)
    return tuple(dummies)


def _subscript(node: ast.expr, dummies: Dummies, span: Span) -> AlignSubscript:
    used = sorted(name for name in _names(node) if name in dummies)
    if len(used) > 1:
        message = f"a subscript of ALIGN uses both `{used[0]}` and `{used[1]}`"
        raise Malformed(message, node, "each subscript has the form `a*i + b`, in one dummy")
    if not used:
        return AlignSubscript(None, _constant(0, node), node, span)
    scale, offset = _linear(node, used[0])
    return AlignSubscript(None if integer(scale) == 0 else dummies.index(used[0]), scale, offset, span)


def _linear(node: ast.expr, dummy: str) -> tuple[ast.expr, ast.expr]:
    """Return `a` and `b` such that `node` is `a*dummy + b`."""
    if dummy not in _names(node):
        return _constant(0, node), node
    match node:
        case ast.Name():
            return _constant(1, node), _constant(0, node)
        case ast.UnaryOp(op=ast.UAdd() | ast.USub() as sign, operand=operand):
            factor = _constant(-1 if isinstance(sign, ast.USub) else 1, node)
            return _scaled(factor, _linear(operand, dummy))
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as op, right=right):
            (a, b), (c, d) = _linear(left, dummy), _linear(right, dummy)
            return _combine(a, op, c), _combine(b, op, d)
        case ast.BinOp(left=left, op=ast.Mult(), right=right) if dummy not in _names(left):
            return _scaled(left, _linear(right, dummy))
        case ast.BinOp(left=left, op=ast.Mult(), right=right) if dummy not in _names(right):
            return _scaled(right, _linear(left, dummy))
    message = f"this subscript of ALIGN is not linear in `{dummy}`"
    raise Malformed(message, node, f"each subscript has the form `a*{dummy} + b`")


def _scaled(factor: ast.expr, form: tuple[ast.expr, ast.expr]) -> tuple[ast.expr, ast.expr]:
    return _combine(factor, ast.Mult(), form[0]), _combine(factor, ast.Mult(), form[1])


def _combine(left: ast.expr, op: ast.operator, right: ast.expr) -> ast.expr:
    """Build `left op right`, leaving out what is trivial."""
    node = Place.of(left).mark(ast.BinOp(left, op, right))
    if (value := integer(node)) is not None:
        return _constant(value, left)
    neutral = 1 if isinstance(op, ast.Mult) else 0
    if isinstance(op, ast.Mult) and 0 in (integer(left), integer(right)):
        return _constant(0, left)
    if integer(right) == neutral:
        return left
    return right if integer(left) == neutral and not isinstance(op, ast.Sub) else node


def _constant(value: int, like: ast.expr) -> ast.expr:
    """Write a number as the parser would: a negative one is a negated literal."""
    place = Place.of(like)
    literal = place.mark(ast.Constant(abs(value)))
    return literal if value >= 0 else place.mark(ast.UnaryOp(ast.USub(), literal))
