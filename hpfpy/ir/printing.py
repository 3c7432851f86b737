"""IR expressions as Python, in which each value has at run time exactly the type that the IR gives it."""

import ast
import math
from collections.abc import Callable

import numpy as np

from hpfpy.ir.nodes import Buffer, Const, Expr, Load, Op, Python, Sum, Var
from hpfpy.ir.operations import LIBM, POWERS
from hpfpy.ir.types import Type

_BINARY = {
    **{"add": ast.Add, "subtract": ast.Sub, "multiply": ast.Mult, "divide": ast.Div},
    **dict.fromkeys(POWERS, ast.Pow),
    **{
        "floor_divide": ast.FloorDiv,
        "remainder": ast.Mod,
        "left_shift": ast.LShift,
        "right_shift": ast.RShift,
    },
    **{"bitwise_and": ast.BitAnd, "bitwise_or": ast.BitOr, "bitwise_xor": ast.BitXor},
}
_COMPARE = {
    **{"less": ast.Lt, "less_equal": ast.LtE, "greater": ast.Gt, "greater_equal": ast.GtE},
    **{"equal": ast.Eq, "not_equal": ast.NotEq},
}
_UNARY = {"negative": ast.USub, "positive": ast.UAdd, "invert": ast.Invert}
_FUNCTIONS = {"greatest": "max", "least": "min", "absolute": "abs", "index": "rt.position"}


def _parse(text: str) -> ast.expr:
    return ast.parse(text, mode="eval").body


def _wrapping(number: ast.expr, given: Type, to: Type) -> ast.expr:
    """One of Python's numbers in a form that NumPy's integer types wrap round, and do not refuse."""
    if given.kind in "fc":
        return _call("np.float64", ast.Attribute(number, "real") if given.kind == "c" else number)
    if given.kind == "b" or to.name == "int64":
        return number
    return _call("np.uint64", ast.BinOp(number, ast.Mod(), _number(2**64)))


def _call(function: str, *args: ast.expr) -> ast.expr:
    return ast.Call(_parse(function), list(args), [])


def class_name(of: Type) -> str:
    return of.python.__name__ if of.weak else "np.bool_" if of.name == "bool" else f"np.{of.name}"


def _number(value: bool | int | float | complex) -> ast.expr:
    if isinstance(value, complex):
        return _call("complex", _number(value.real), _number(value.imag))
    if isinstance(value, float) and not math.isfinite(value):
        return _parse("-" * (math.copysign(1, value) < 0) + ("math.nan" if math.isnan(value) else "math.inf"))
    return _parse(hex(value) if isinstance(value, int) and value.bit_length() > 64 else repr(value))


class _Filler(ast.NodeTransformer):
    def __init__(self, operands: list[ast.expr]) -> None:
        self.operands = operands

    def visit_Name(self, node: ast.Name) -> ast.expr:
        return self.operands[int(node.id[2:])] if node.id[:2] == "__" and node.id[2:].isdigit() else node


class Printer:
    """`element` prints a load; `name` a variable or buffer."""

    def __init__(
        self,
        element: Callable[[ast.expr, list[ast.expr]], ast.expr] = lambda buffer, at: _call(
            "rt.item", buffer, *at
        ),
        name: Callable[[Var | Buffer], str] = lambda variable: variable.name,
    ) -> None:
        self.element = element
        self.name = name

    def text(self, expr: Expr) -> str:
        return ast.unparse(self.tree(expr))

    def tree(self, expr: Expr) -> ast.expr:
        match expr:
            case Const() if expr.type.weak:
                return _number(expr.value)
            case Const():
                return _call(class_name(expr.type), _number(expr.value.item()))
            case Var() | Buffer():
                return ast.Name(self.name(expr))
            case Load():
                return self.element(self.tree(expr.buffer), [self.tree(index) for index in expr.indices])
            case Sum():
                return self._sum(expr)
            case Python():
                filled: ast.expr = _Filler([self.tree(arg) for arg in expr.args]).visit(_parse(expr.text))
                return filled
        return self._op(expr)

    def _sum(self, expr: Sum) -> ast.expr:
        terms = sorted(expr.terms, key=lambda term: term[1] < 0)
        parts = [
            (c < 0, self.tree(a) if abs(c) == 1 else ast.BinOp(_number(abs(c)), ast.Mult(), self.tree(a)))
            for a, c in terms
        ]
        if expr.constant:
            parts.insert(
                0 if parts[0][0] and expr.constant > 0 else len(parts),
                (expr.constant < 0, _number(abs(expr.constant))),
            )
        total = ast.UnaryOp(ast.USub(), parts[0][1]) if parts[0][0] else parts[0][1]
        for negative, part in parts[1:]:
            total = ast.BinOp(total, ast.Sub() if negative else ast.Add(), part)
        return total

    def _operand(self, expr: Expr, beside: Expr, compared: bool) -> ast.expr:
        """Leave out a conversion that Python or NumPy will make anyway, given the other operand."""
        if isinstance(expr, Op) and expr.name == "promote" and expr.type.weak and compared:
            return self.tree(expr.args[0])  # Python compares an int with a float exactly.
        if isinstance(beside, Const) or getattr(beside, "name", "") == "promote" or beside.type != expr.type:
            return self.tree(expr)
        if isinstance(expr, Const) and not expr.type.weak and expr.type.kind != "b":
            return _number(expr.value.item())
        if isinstance(expr, Op) and expr.name == "promote" and expr.type.kind != "b":
            given = expr.args[0].type
            if given.weak or np.can_cast(given.dtype, expr.type.dtype):
                return self.tree(expr.args[0])
        return self.tree(expr)

    def _op(self, op: Op) -> ast.expr:
        name, args = op.name, op.args
        if name in _BINARY or name in _COMPARE:
            left, right = (self._operand(args[k], args[1 - k], name in _COMPARE) for k in (0, 1))
            return (
                ast.BinOp(left, _BINARY[name](), right)
                if name in _BINARY
                else ast.Compare(left, [_COMPARE[name]()], [right])
            )
        trees = [self.tree(arg) for arg in args]
        match name:
            case "cast" if args[0].type.weak and not op.type.weak and op.type.kind in "iu":
                return _call(class_name(op.type), _wrapping(trees[0], args[0].type, op.type))
            case "cast" | "promote" | "widen":
                drops = args[0].type.kind == "c" and op.type.kind not in "cb"
                return _call(class_name(op.type), ast.Attribute(trees[0], "real") if drops else trees[0])
            case "select":
                return ast.IfExp(*trees)
            case "and" | "or":
                return ast.BoolOp(ast.And() if name == "and" else ast.Or(), trees)
            case "logical_and" | "logical_or" if op.type.weak:
                return ast.BoolOp(ast.And() if name == "logical_and" else ast.Or(), trees)
            case "real" | "imag":
                return ast.Attribute(trees[0], name)
            case "complex":
                return _call(class_name(op.type), *trees)
            case "logical_not" if op.type.weak:
                return ast.UnaryOp(ast.Not(), trees[0])
        if name in _UNARY:
            return ast.UnaryOp(_UNARY[name](), trees[0])
        if op.type.weak and name not in _FUNCTIONS:
            return _call(f"math.{'gamma' if name == 'gamma' else LIBM.get(name, name)}", *trees)
        return _call(_FUNCTIONS.get(name, f"np.{name}"), *trees)


def describe(expr: Expr) -> str:
    """An expression for people to read."""
    return Printer(lambda buffer, at: ast.Subscript(buffer, ast.Tuple(at) if len(at) != 1 else at[0])).text(
        expr
    )
