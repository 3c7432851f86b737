"""Evaluating expressions symbolically: what is static folds, and the rest becomes IR."""

import ast
from collections.abc import Callable

from hpfpy.frontend.lowering import access, calls, comprehensions, constructs, containers, control, operators
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.lowering.memory import clock
from hpfpy.frontend.numpy import arrays, scalars
from hpfpy.frontend.symbolic.values import (
    NONE,
    Array,
    Items,
    Scalar,
    Unreachable,
    Unsupported,
    Value,
    lift,
    pack,
)
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Const, Expr, Op
from hpfpy.ir.types import BOOL
from hpfpy.ir.walk import loads


def evaluate(cx: Context, node: ast.expr) -> Value:
    constructs.admit(node)
    value = _evaluate(cx, node)
    is_read = cx.eagerly and isinstance(value, Scalar) and type(value.expr) is not Const and loads(value.expr)
    return access.taken(cx, value) if is_read else value


def _evaluate(cx: Context, node: ast.expr) -> Value:
    match node:
        case ast.Constant():
            return lift(node.value)
        case ast.Name():
            return access.variable(cx, node.id)
        case ast.Tuple():
            return pack(*calls.elements(cx, node.elts))
        case ast.List():
            return containers.make(cx, list, tuple(calls.elements(cx, node.elts)))
        case ast.Dict() if None not in node.keys:
            parts = calls.elements(
                cx, [n for pair in zip(node.keys, node.values, strict=True) for n in pair if n]
            )
            return comprehensions.mapping(cx, list(zip(parts[::2], parts[1::2], strict=True)))
        case ast.Slice():
            return Items(
                slice, tuple(cx.evaluate(p) if p else NONE for p in (node.lower, node.upper, node.step))
            )
        case ast.BinOp():
            return operators.operate(cx, type(node.op), cx.evaluate(node.left), cx.evaluate(node.right))
        case ast.UnaryOp(op=ast.Not()):
            return Scalar(algebra.negate(test(cx, node.operand)))
        case ast.UnaryOp():
            return operators.operate(cx, type(node.op), cx.evaluate(node.operand))
        case ast.Compare():
            return _compare(cx, cx.evaluate(node.left), node.ops, node.comparators)
        case ast.BoolOp():
            return _connect(cx, isinstance(node.op, ast.And), node.values)
        case ast.IfExp():
            return choose(
                cx, test(cx, node.test), lambda: cx.evaluate(node.body), lambda: cx.evaluate(node.orelse)
            )
        case ast.Subscript(value=ast.Attribute(value=source, attr="flat")):
            return cx.library("copied", access.subscript(cx, flat(cx, source), flat_key(cx, node.slice)))
        case ast.Subscript():
            return access.subscript(cx, cx.evaluate(node.value), cx.evaluate(node.slice))
        case ast.Attribute():
            return access.attribute(cx, cx.evaluate(node.value), node.attr)
        case ast.Call():
            return comprehensions.consumed(cx, node) or calls.call(cx, node)
        case ast.Lambda():
            return calls.closure(cx, node)
        case ast.NamedExpr():
            value = cx.build.settle(cx.evaluate(node.value))
            cx.store(node.target, value)
            return value
        case ast.ListComp() | ast.DictComp():
            return comprehensions.unrolled(cx, node)
    raise Unsupported("`**` in a dict is not compiled")


def iterated(cx: Context, node: ast.expr) -> Value:
    """The value of what a loop is about to walk."""
    return (
        flat(cx, node.value) if isinstance(node, ast.Attribute) and node.attr == "flat" else cx.evaluate(node)
    )


def flat(cx: Context, node: ast.expr) -> Value:
    """`node.flat`, which is compiled only where it is subscripted or walked at once."""
    if not isinstance(array := cx.evaluate(node), Array):
        raise Unsupported("`.flat` is not compiled")
    return cx.library("attribute_flat", array)


def flat_key(cx: Context, node: ast.expr) -> Value:
    """A subscript of `.flat`, which has rules of its own for all but integers and slices."""
    key = access.subscripts(cx, cx.evaluate(node))
    if isinstance(key, Items) and key.kind is list:
        key = arrays.as_operand(cx.build, key)
    is_slice = isinstance(key, Items) and key.kind is slice
    if not is_slice and not (isinstance(key, Scalar | Array) and arrays.types_of(key)[0].kind in "iu"):
        raise Unsupported("`.flat` is not compiled with this subscript")
    return key


def _compare(cx: Context, left: Value, ops: list[ast.cmpop], rest: list[ast.expr]) -> Value:
    is_choice = isinstance(ops[0], ast.In | ast.NotIn) and isinstance(rest[0], ast.Set) and not rest[1:]
    members = getattr(rest[0], "elts", ())
    if is_choice and all(isinstance(member, ast.Constant) for member in members):
        right: Value = pack(*map(cx.evaluate, members))
    else:
        right = cx.evaluate(rest[0])
    value = operators.compare(cx, ops[0], left, right)
    return (
        _short_circuit(cx, True, value, lambda: _compare(cx, right, ops[1:], rest[1:])) if ops[1:] else value
    )


def _connect(cx: Context, conjunction: bool, nodes: list[ast.expr]) -> Value:
    first = cx.evaluate(nodes[0])
    return (
        _short_circuit(cx, conjunction, first, lambda: _connect(cx, conjunction, nodes[1:]))
        if nodes[1:]
        else first
    )


def _short_circuit(cx: Context, conjunction: bool, first: Value, rest: Callable[[], Value]) -> Value:
    arms = (rest, lambda: first)
    return choose(cx, cx.truth(first), *(arms if conjunction else arms[::-1]))


def test(cx: Context, node: ast.expr) -> Expr:
    """The truth of an expression."""
    if not isinstance(node, ast.BoolOp):
        return cx.truth(cx.evaluate(node))
    conjunction = isinstance(node.op, ast.And)
    condition = test(cx, node.values[0])
    for operand in node.values[1:]:
        arms = (lambda operand=operand: Scalar(test(cx, operand)), lambda: lift(not conjunction))
        condition = cx.truth(choose(cx, condition, *(arms if conjunction else arms[::-1])))
    return condition


class _Impure(Exception):
    pass


def choose(cx: Context, condition: Expr, a: Callable[[], Value], b: Callable[[], Value]) -> Value:
    """`a() if condition else b()`: one expression if both are plain numbers, otherwise a branch."""
    if isinstance(condition, Const):
        return a() if condition.value else b()
    before, time = dict(cx.memory.env), next(clock)
    try:
        with cx.attempt(_Impure, Unreachable):
            values = []
            for fact, arm in ((condition, a), (algebra.negate(condition), b)):
                with cx.build.nested(fact) as statements:
                    value = arm()
                changes = any(before.get(at) is not v for at, v in cx.memory.env.items() if at.is_older(time))
                if statements or changes or not isinstance(value, Scalar):
                    raise _Impure
                values.append(value)
            chosen = scalars.choose(condition, *values)
            for fact, value in zip((condition, algebra.negate(condition)), values, strict=True):
                with cx.build.nested(fact) as checks:
                    scalars.require_exact(cx.build, value, chosen.expr.type)
                if checks:
                    raise _Impure
            return _logical(chosen)
    except (_Impure, Unreachable):
        return control.branch(cx, condition, (a, b))


def _logical(value: Scalar) -> Scalar:
    """Spell a selection between truth values with `and` and `or`, which the analyses understand."""
    match value.expr:
        case Op("select", (condition, a, b)) if value.types == (BOOL,):
            if b in (algebra.FALSE, condition):
                return Scalar(algebra.both(condition, a))
            if a in (algebra.TRUE, condition):
                return Scalar(algebra.either(condition, b))
    return value
