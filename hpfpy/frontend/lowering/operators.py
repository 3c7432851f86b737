"""Operators, comparisons and truth, on values that are already evaluated."""

import ast
import operator
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from hpfpy.frontend.lowering import columns, containers, objects, sequences
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.numpy import arrays, scalars
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Closure,
    Items,
    Member,
    Ref,
    Scalar,
    Selection,
    Sequence,
    Static,
    Unsupported,
    Value,
    Word,
    has_arrays,
    is_static,
    leaves,
    lift,
    pack,
    static,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Const, Expr
from hpfpy.ir.types import BOOL
from hpfpy.ir.walk import may_fail

# For each operator: its ufunc, and its name in the `operator` module.
OPERATORS: dict[type, tuple[str, str]] = {
    ast.Add: ("add", "add"),
    ast.Sub: ("subtract", "sub"),
    ast.Mult: ("multiply", "mul"),
    ast.Div: ("divide", "truediv"),
    ast.FloorDiv: ("floor_divide", "floordiv"),
    ast.Mod: ("remainder", "mod"),
    ast.Pow: ("power", "pow"),
    ast.MatMult: ("matmul", "matmul"),
    ast.BitAnd: ("bitwise_and", "and_"),
    ast.BitOr: ("bitwise_or", "or_"),
    ast.BitXor: ("bitwise_xor", "xor"),
    ast.LShift: ("left_shift", "lshift"),
    ast.RShift: ("right_shift", "rshift"),
    ast.USub: ("negative", "neg"),
    ast.UAdd: ("positive", "pos"),
    ast.Invert: ("invert", "invert"),
    ast.Lt: ("less", "lt"),
    ast.LtE: ("less_equal", "le"),
    ast.Gt: ("greater", "gt"),
    ast.GtE: ("greater_equal", "ge"),
    ast.Eq: ("equal", "eq"),
    ast.NotEq: ("not_equal", "ne"),
}
_MAX_FOLDED_BITS = 4096
_NUMERIC = (Scalar, Array, Selection)
_OTHER = Static | Items | Ref | Sequence | Closure


def fold(cx: Context, function: Callable[..., Any], *operands: Value) -> Value:
    """Apply a pure function now. If it fails, so will the program."""
    try:
        with np.errstate(all="ignore"):
            result = function(*map(static, operands))
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        name = next(kind.__name__ for kind in type(error).__mro__ if kind.__module__ == "builtins")
        raise cx.build.fail(name, str(error)) from None
    if isinstance(result, list):
        return containers.make(cx, list, tuple(map(lift, result)))
    if isinstance(result, np.ndarray | dict | set):
        raise Unsupported("the result is not a constant")
    return lift(result)


def operate(cx: Context, op: type, *operands: Value) -> Value:
    if any(map(objects.is_sparse, operands)):
        return objects.operate(cx, op, *operands)
    name, python = OPERATORS[op]
    has_array, has_other = (
        any(isinstance(o, kinds) for o in operands) for kinds in (Array | Selection, _OTHER)
    )
    if op in (ast.Eq, ast.NotEq) and has_other and not has_array:
        cx.build.check(*operands)
        same = _equal(cx, *operands)
        return Scalar(same if op is ast.Eq else algebra.negate(same))
    if has_array:
        operands = tuple(containers.plain(cx, operand) for operand in operands)
    elif has_other:
        return _on_sequences(cx, op, operands)
    elif all(map(is_static, operands)) and not _explodes(op, operands):
        return fold(cx, getattr(operator, python), *operands)
    if op is ast.MatMult:
        return cx.apply(Static(np.matmul), list(operands), {})
    result = arrays.ufunc(cx.build, name, operands, operator=True)
    if isinstance(result, Scalar) and not may_fail(result.expr):
        cx.build.check(*operands)
    return result


def _explodes(op: type, operands: tuple[Value, ...]) -> bool:
    """Whether folding might build a huge number."""
    values = [static(operand) for operand in operands]
    if op not in (ast.Pow, ast.LShift) or not all(type(value) is int for value in values):
        return False
    return bool(values[1] * (values[0].bit_length() if op is ast.Pow else 1) > _MAX_FOLDED_BITS)


def _on_sequences(cx: Context, op: type, operands: tuple[Value, ...]) -> Value:
    """Concatenate, repeat or order tuples and lists."""
    words = [o for o in map(columns.as_word, operands) if isinstance(o, Word)]
    if op is ast.Add and len(words) == 2:
        return columns.word(words[0], words[0].codes + words[1].codes)
    if not any(isinstance(o, Ref) and o.form != "list" for o in operands):
        match [containers.opened(cx, operand) for operand in operands]:
            case [Items() as a, Items() as b] if (
                op is ast.Add and a.kind is b.kind and a.kind in (list, tuple)
            ):
                return sequence_like(cx, a, a.items + b.items)
            case [Items() as a, Scalar() as n] | [Scalar() as n, Items() as a] if op is ast.Mult:
                count = static(n)
                if a.kind in (list, tuple) and type(count) is int and count <= sequences.MAX_UNROLL:
                    return sequence_like(cx, a, a.items * count)
            case [a, b] if op is not ast.Mult and type(a) is type(b) and is_static(a) and is_static(b):
                return fold(cx, getattr(operator, OPERATORS[op][1]), a, b)
    raise Unsupported("an operand is a Python object")


def sequence_like(cx: Context, model: Items, items: tuple[Value, ...]) -> Value:
    return pack(*items) if model.kind is tuple else containers.make(cx, list, items)


def _equal(cx: Context, a: Value, b: Value) -> Expr:
    a, b = columns.as_word(a), columns.as_word(b)
    for text, other in ((a, b), (b, a)):
        match text, other:
            case Word(), _:
                return columns.equals(cx, text, other)
            case Ref("str", read=int(read)), Static(str() | None as known):
                return Const(cx.reader.ask("equals", read, known), BOOL)
    a, b = containers.plain(cx, a), containers.plain(cx, b)
    if has_arrays(a, b) or any(isinstance(part, Ref | Sequence | Closure) for part in leaves(a, b)):
        raise Unsupported("Python objects are compared")
    if isinstance(a, Scalar) and isinstance(b, Scalar):
        return truth(cx, operate(cx, ast.Eq, a, b))
    if any(isinstance(v, Scalar) and not v.expr.type.weak for v in (a, b)) and NONE not in (a, b):
        raise Unsupported("a NumPy scalar is compared with a Python object")
    if is_static(a) and is_static(b):
        return truth(cx, fold(cx, operator.eq, a, b))
    if isinstance(a, Items) and isinstance(b, Items) and (a.kind, len(a.items)) == (b.kind, len(b.items)):
        if a.keys != b.keys or any(map(_may_be_nan, leaves(a, b))):
            raise Unsupported("containers are compared whose items may be equal only by identity")
        return algebra.both(*(_equal(cx, x, y) for x, y in zip(a.items, b.items, strict=True)))
    return algebra.FALSE


def compare(cx: Context, op: ast.cmpop, left: Value, right: Value) -> Value:
    if not isinstance(op, ast.Is | ast.IsNot | ast.In | ast.NotIn):
        return operate(cx, type(op), left, right)
    found = (_identical if isinstance(op, ast.Is | ast.IsNot) else _within)(cx, left, right)
    cx.build.check(right, *([] if may_fail(found) else [left]))
    return Scalar(found if isinstance(op, ast.Is | ast.In) else algebra.negate(found))


def _identical(cx: Context, a: Value, b: Value) -> Expr:
    singletons = [v for v in (a, b) if v in (NONE, Static(...))]
    if singletons or (isinstance(a, Static) and isinstance(b, Static) and not isinstance(a.value, str)):
        return Const(isinstance(a, Static) and isinstance(b, Static) and a.value is b.value, BOOL)
    flags = [v for v in (a, b) if isinstance(v, Scalar) and v.types == (BOOL,)]
    if len(flags) == 2:
        return truth(cx, operate(cx, ast.Eq, a, b))
    if flags and not any(isinstance(v, Scalar) and v.tag for v in (a, b)):
        return algebra.FALSE
    if any(columns.is_row(v) or isinstance(v, Member | Word) for v in (a, b)):
        raise Unsupported("`is` asks about a part of a long list")
    if isinstance(a, Ref) and isinstance(b, Ref) and not isinstance(a.identity, tuple):
        if a == b and a.form == "record" and a.read is not None and a.read != b.read:
            return Const(cx.reader.ask("is", a.read, b.read), BOOL)  # Two objects may share their attributes.
        return Const(a == b, BOOL)
    is_vague = any(isinstance(v, Ref) and isinstance(v.identity, tuple) for v in (a, b))
    if type(a) is not type(b) and not is_vague and not (isinstance(a, _NUMERIC) and isinstance(b, _NUMERIC)):
        return algebra.FALSE
    if cx.frame.function is None:
        return Const(a is b, BOOL)
    raise Unsupported("`is` asks whether two values are one object")


def _within(cx: Context, item: Value, group: Value) -> Expr:
    if isinstance(group, Ref) and columns.is_looked_up(cx, group, item):
        return columns.has_key(cx, group, item)
    if isinstance(group, Ref) and group.form == "dict":
        return Const(containers.find(cx, group, containers.key_of(cx, item)) is not None, BOOL)
    is_integer = isinstance(item, Scalar) and all(kind.kind in "iu" for kind in item.types)
    if is_integer and isinstance(group, Ref) and group.form == "opaque":
        group = cx.reader.part("members", None, replace(group, steady=False), "members")
    if isinstance(group, Array):
        return truth(cx, cx.library("np_any", operate(cx, ast.Eq, group, item)))
    if isinstance(group := containers.plain(cx, group), Items) and not has_arrays(item, group):
        members = list(map(lift, group.keys)) if group.kind is dict else group.items
        # Python takes a NaN to be in a tuple that holds that very object.
        if not any(map(_may_be_nan, members)):
            return algebra.either(*(_equal(cx, item, member) for member in members))
    if isinstance(item, Word) and isinstance(group, Static) and isinstance(group.value, str):
        parts = {group.value[k : k + len(item.codes)] for k in range(len(group.value))}
        return algebra.either(*(columns.equals(cx, item, Static(part)) for part in sorted(parts)))
    if isinstance(group, Static) and is_static(item := containers.plain(cx, item)):
        return truth(cx, fold(cx, operator.contains, group, item))
    raise Unsupported("`in` looks into a Python object")


def _may_be_nan(value: Value) -> bool:
    is_inexact = isinstance(value, Scalar) and value.expr.type.kind in "fc"
    return is_inexact and not (is_static(value) and static(value) == static(value))


def truth(cx: Context, value: Value) -> Expr:
    match value:
        case Scalar():
            return scalars.truth(value.expr)
        case Array() | Selection():
            array = arrays.as_array(cx.build, value)
            single = algebra.both(*(algebra.eq(extent, 1) for extent in array.shape))
            cx.build.require(
                single, "ValueError", "the truth value of an array is ambiguous: use any() or all()"
            )
            return scalars.truth(array.at((algebra.ZERO,) * array.ndim))
        case Items():
            return Const(bool(value.items), BOOL)
        case Sequence():
            return algebra.TRUE if value.spelled[0] in sequences.ITERATORS else algebra.lt(0, value.length)
        case Static():
            return Const(bool(value.value), BOOL)
        case Ref("str"):
            return algebra.negate(_equal(cx, value, Static("")))
        case Ref("list" | "dict"):
            return truth(cx, containers.size(cx, value))
        case Ref("function" | "method" | "module") | Closure():
            return algebra.TRUE
    raise Unsupported("the truth of a Python object is asked for")
