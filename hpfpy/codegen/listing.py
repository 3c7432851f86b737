"""Laying out generated Python: lists, expressions and comments that break over lines when they must."""

import ast
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

INDENT = "    "
WIDTH = 120

_SUMS: dict[type, str] = {ast.Add: "+", ast.Sub: "-"}
_PRODUCTS: dict[type, str] = {ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%"}
_SIGNS: dict[type, str] = {
    **_SUMS,
    **_PRODUCTS,
    **{ast.Pow: "**", ast.LShift: "<<", ast.RShift: ">>", ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
    **{ast.And: "and", ast.Or: "or", ast.Not: "not ", ast.USub: "-", ast.UAdd: "+", ast.Invert: "~"},
}


def indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + line if line else line for line in lines] or [INDENT + "pass"]


def comment(text: str, margin: int) -> list[str]:
    return textwrap.wrap(
        text, max(WIDTH - margin, 40), initial_indent="# ", subsequent_indent="#   ", break_on_hyphens=False
    )


def _packed(parts: Iterable[str], margin: int, joint: str = " ") -> list[str]:
    """As many parts to a line as fit."""
    lines: list[str] = []
    for part in parts:
        if lines and margin + len(lines[-1] + joint + part) <= WIDTH:
            lines[-1] += joint + part
        else:
            lines.append(part)
    return lines


@dataclass(frozen=True)
class Names:
    """Names between `before` and `after`, such as the parameters of a lambda, that may break at any comma."""

    before: str
    names: Sequence[str]
    after: str

    def __str__(self) -> str:
        return self.before + ", ".join(self.names) + self.after

    def __add__(self, more: str) -> "Names":
        return Names(self.before, self.names, self.after + more)

    def lines(self, margin: int) -> list[str]:
        if margin + len(whole := str(self)) <= WIDTH or len(self.names) < 2:
            return [whole]
        head, *middle, tail = self.names
        parts = [f"{self.before}{head},", *(f"{name}," for name in middle), tail + self.after]
        first, *rest = _packed(parts, margin + 2 * len(INDENT))
        return [first, *(2 * INDENT + line for line in rest)]


def lambda_of(names: Sequence[str], opening: str, keyword: str = "") -> Names:
    return Names(f"{keyword}{'=' if keyword else ''}lambda ", names, f": {opening}")


def assigning(names: Sequence[str], unpacks: bool = False) -> Names:
    """The left side of an assignment, if there are any `names`."""
    comma = "," if unpacks and len(names) == 1 else ""
    if len(names) > 2:
        return Names("(", names, ") = ")
    return Names("", [", ".join(names)], f"{comma} = " if names else "")


@dataclass(frozen=True)
class Listing:
    """Items between brackets. On one line, `lone` follows a single item, as the comma of a tuple does."""

    opening: str | Names
    items: Sequence["Item"]
    closing: str
    lone: str = ""
    separator: str = ","

    def __str__(self) -> str:
        inside = f"{self.separator} ".join(map(str, self.items))
        return f"{self.opening}{inside}{self.lone if len(self.items) == 1 else ''}{self.closing}"

    def lines(self, margin: int) -> list[str]:
        """For text that will be indented by `margin`. Short items share lines, and long ones break too."""
        if margin + len(whole := str(self)) < WIDTH or not self.items:
            return [whole]
        inner = margin + len(INDENT)
        broken = [lines_of(item, inner) for item in self.items]
        body = [line for *first, last in broken for line in (*first, last + self.separator)]
        is_plain = len(body) == len(broken) and not any(isinstance(item, Listing) for item in self.items)
        if is_plain and self.separator:
            body = _packed(body, inner)
        return [*lines_of(self.opening, margin), *indented(body), self.closing]


@dataclass(frozen=True)
class Expression:
    """A tree between `before` and `after`, which breaks at its outermost operators or brackets."""

    tree: ast.expr
    before: str | Names = ""
    after: str = ""
    is_enclosed: bool = False

    @cached_property
    def _text(self) -> str:
        text = ascii(self.tree.value) if _is_string(self.tree) else ast.unparse(self.tree)  # type: ignore[attr-defined]
        return (
            f"{self.before}({text}){self.after}" if self.is_enclosed else f"{self.before}{text}{self.after}"
        )

    def __str__(self) -> str:
        return self._text

    def lines(self, margin: int) -> list[str]:
        if margin + len(self._text) < WIDTH:
            return [self._text]
        if self.is_enclosed and not _operands(self.tree):
            return self._between("(", [Expression(self.tree)], ")", margin, separator="")
        match self.tree:
            case ast.Call(
                ast.Name() | ast.Attribute(ast.Name() | ast.Attribute()) as function, args, keywords
            ):
                named = [Expression(word.value, f"{word.arg}=" if word.arg else "**") for word in keywords]
                return self._between(
                    f"{ast.unparse(function)}(", [*map(Expression, args), *named], ")", margin
                )
            case ast.Tuple(items) | ast.List(items):
                opening, closing = "()" if isinstance(self.tree, ast.Tuple) else "[]"
                return self._between(opening, list(map(Expression, items)), closing, margin)
            case ast.Dict(keys, values):
                labels = [f"{ast.unparse(key)}: " if key else "**" for key in keys]
                return self._between("{", list(map(Expression, values, labels)), "}", margin)
            case ast.Attribute(ast.Call() as value, name):
                return Expression(value, self.before, f".{name}{self.after}").lines(margin)
            case ast.Constant(str(text)):
                return self._between("(", pieces(text, margin + len(INDENT)), ")", margin, separator="")
        if operands := _operands(self.tree):
            return self._between("(", operands, ")", margin, separator="")
        return [self._text]

    def _between(
        self, opening: str, items: Sequence["Item"], closing: str, margin: int, separator: str = ","
    ) -> list[str]:
        lone = "," if isinstance(self.tree, ast.Tuple) else ""
        return Listing(self.before + opening, items, closing + self.after, lone, separator).lines(margin)


Item = str | Names | Listing | Expression


def lines_of(item: Item, margin: int) -> list[str]:
    return [item] if isinstance(item, str) else item.lines(margin)


def _is_string(tree: ast.expr) -> bool:
    return isinstance(tree, ast.Constant) and isinstance(tree.value, str)


def _looseness(tree: ast.expr) -> int:
    """Of two operators, the looser has the other for an operand without parentheses."""
    match tree:
        case ast.Name() | ast.Call() | ast.Attribute() | ast.Subscript() | ast.Constant() | ast.Tuple():
            return 0
        case ast.BinOp(op=op):
            return 2 if type(op) in _PRODUCTS else 3 if type(op) in _SUMS else -1
        case ast.Compare():
            return 4
    return 5 if isinstance(tree, ast.BoolOp) else -1


def _operands(tree: ast.expr) -> list[Expression]:
    """Each with the operator that comes before it."""

    def operand(part: ast.expr, sign: str = "") -> Expression:
        is_bare = _looseness(part) == 0 or 0 < _looseness(part) < _looseness(tree)
        return Expression(part, sign, is_enclosed=not is_bare)

    match tree:
        case ast.BinOp(left, op, right) if type(op) in _SIGNS:
            is_chain = _looseness(left) == _looseness(tree) > 0
            return [
                *(_operands(left) if is_chain else [operand(left)]),
                operand(right, f"{_SIGNS[type(op)]} "),
            ]
        case ast.Compare(left, [test], [right]) if type(test) in _SIGNS:
            return [operand(left), operand(right, f"{_SIGNS[type(test)]} ")]
        case ast.BoolOp(joint, [first, *rest]):
            return [operand(first), *(operand(part, f"{_SIGNS[type(joint)]} ") for part in rest)]
        case ast.IfExp(condition, chosen, other):
            return [operand(chosen), operand(condition, "if "), operand(other, "else ")]
        case ast.UnaryOp(unary, part):
            return [operand(part, _SIGNS[type(unary)])]
    return []


def pieces(text: str, margin: int) -> list[str]:
    """Literals that fit on a line each, and that make up the text."""
    for width in range(max(WIDTH - margin - 3, 40), 0, -4):  # Escapes take more room.
        parts = textwrap.wrap(text, width, expand_tabs=False, replace_whitespace=False, drop_whitespace=False)
        if all(len(ascii(part)) < max(WIDTH - margin, 44) for part in parts):
            break
    return list(map(ascii, parts or [""]))


def tuple_of(items: Sequence[Item], prefix: str | Names = "") -> Listing:
    return Listing(prefix + "(", items, ")", lone=",")


def prose(text: str, prefix: str = "") -> Expression:
    """A string literal, in several parts if it is long."""
    return Expression(ast.Constant(text), prefix)
