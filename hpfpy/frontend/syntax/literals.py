"""Numbers, strings, f-strings and t-strings."""

import ast
import re
import warnings
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from hpfpy.frontend.syntax import fstrings
from hpfpy.frontend.syntax.fstrings import Field
from hpfpy.frontend.syntax.places import Malformed, Place, newer_node
from hpfpy.frontend.syntax.tokens import Word

ExpressionParser = Callable[[str, Place], ast.expr]

_OPENING = re.compile(r"""(\w*)("{3}|'{3}|"|')""")


def number(word: Word) -> ast.Constant:
    hint = "write numbers like 12, 1_000, 1.5e-3, 2j or 0xff; integers take no leading zeros"
    return ast.Constant(_evaluate(word.text, word.place, "number", hint))


def strings(words: Sequence[Word], parse: ExpressionParser) -> ast.expr:
    """Join adjacent string literals into one node."""
    place = words[0].place.to(words[-1].place)
    parts: list[Any] = []
    prefixes = [re.split("['\"]", word.text, maxsplit=1)[0].lower() for word in words]
    for letter, kinds in (("b", "bytes and text"), ("t", "t-strings and other strings")):
        if len({letter in prefix for prefix in prefixes}) > 1:
            raise Malformed(
                f"{kinds} cannot be joined", place, f"give all of the parts a `{letter}`, or none"
            )
    template = "t" in prefixes[0]
    for word, prefix in zip(words, prefixes, strict=True):
        if fstrings.is_formatted(prefix):
            parts += _formatted(word, fstrings.split(word.text, word.place), parse, template)
        else:
            parts.append(_decode(word.text, word.place))
    kind = "u" if words[0].text[0] == "u" else None
    if template:
        node: ast.expr = newer_node("TemplateStr", place, _merged(parts, place))
        return node
    if any(map(fstrings.is_formatted, prefixes)):
        return ast.JoinedStr(_merged(parts, place, kind))
    return ast.Constant(parts[0][:0].join(parts), kind)


def _merged(parts: list[Any], place: Place, kind: str | None = None) -> list[ast.expr]:
    values: list[ast.expr] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if not is_text:
            values += run
        elif text := "".join(run):
            values.append(ast.Constant(text, kind))
    return [place.mark(value) for value in values]


def _decode(literal: str, place: Place) -> Any:
    return _evaluate(literal, place, "string", 'double each backslash, or write a raw string: r"..."')


def _evaluate(literal: str, place: Place, kind: str, hint: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(literal)
    except SyntaxError as error:
        reason = error.msg.split(";")[0].rpartition(": ")[2]
        raise Malformed(f"invalid {kind}: {reason}", place, hint) from None


def _formatted(word: Word, pieces: list[slice | Field], parse: ExpressionParser, template: bool) -> list[Any]:
    """Return strings for the text among `pieces`, which are part of `word`, and nodes for the fields."""
    opening = _OPENING.match(word.text)
    assert opening
    parts: list[Any] = []
    for piece in pieces:
        if isinstance(piece, Field):
            parts += _field(word, piece, parse, template)
        elif "r" in opening[1].lower():
            parts.append(word.text[piece])
        else:
            # The added space keeps a final backslash or quote from running into the closing quote.
            parts.append(_decode(f"{opening[2]}{word.text[piece]} {opening[2]}", word.place)[:-1])
    return parts


def _field(word: Word, field: Field, parse: ExpressionParser, template: bool) -> list[Any]:
    code = word.text[field.expression]
    place = word.place.within(word.text, field.expression.start, field.expression.stop)
    value, conversion, format = parse(code, place), field.conversion, None
    if field.format is not None:
        format = word.place.mark(ast.JoinedStr(_merged(_formatted(word, field.format, parse, False), place)))
    elif field.echo:
        conversion = conversion or "r"
    echo = [fstrings.without_comments(word.text[field.echo], place)] if field.echo else []
    code_point = ord(conversion) if conversion else -1
    if not template:
        return [*echo, ast.FormattedValue(value, code_point, format)]
    spelled = fstrings.without_comments(code, place)
    return [*echo, newer_node("Interpolation", word.place, value, spelled, code_point, format)]
