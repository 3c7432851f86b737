"""Numbers, strings and f-strings."""

import ast
import re
import warnings
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

from hpfpy.frontend.syntax.places import Malformed, Place
from hpfpy.frontend.syntax.tokens import Word

ExpressionParser = Callable[[str, Place], ast.expr]

_OPENING = re.compile(r"""(\w*)("{3}|'{3}|"|')""")
_RAW_TEXT = re.compile(r"[^{}]+")
_TEXT = re.compile(r"(?:\\N\{[^{}]*\}|\\[^{}]|[^{}])+")
# The units of a replacement field's expression. A `!`, `=` or `:` that is part of none may end it.
_UNIT = re.compile(r"""'{3}.*?'{3}|"{3}.*?"{3}|'[^']*'|"[^"]*"|[!=<>]=|.""", re.DOTALL)


def number(word: Word) -> ast.Constant:
    hint = "write numbers like 12, 1_000, 1.5e-3, 2j or 0xff; integers take no leading zeros"
    return ast.Constant(_evaluate(word.text, word.place, "number", hint))


def strings(words: Sequence[Word], parse: ExpressionParser) -> ast.expr:
    """Join adjacent string literals into one node."""
    place = words[0].place.to(words[-1].place)
    parts: list[Any] = []
    formatted = False
    for word in words:
        opening = _OPENING.match(word.text)
        assert opening
        if "f" in opening[1].lower():
            formatted = True
            parts += _FormatString(word, opening, parse).parts(0)
        else:
            parts.append(_decode(word.text, word.place))
    if len({"b" in re.split("['\"]", word.text, maxsplit=1)[0].lower() for word in words}) > 1:
        raise Malformed("bytes and text cannot be joined", place, "give all of the parts a `b`, or none")
    kind = "u" if words[0].text[0] == "u" else None
    return _joined(parts, place, kind) if formatted else ast.Constant(parts[0][:0].join(parts), kind)


def _joined(parts: list[Any], place: Place, kind: str | None = None) -> ast.JoinedStr:
    values: list[ast.expr] = []
    for is_text, run in groupby(parts, lambda part: isinstance(part, str)):
        if not is_text:
            values += run
        elif text := "".join(run):
            values.append(ast.Constant(text, kind))
    return place.mark(ast.JoinedStr([place.mark(value) for value in values]))


def _decode(literal: str, place: Place) -> Any:
    return _evaluate(literal, place, "string", 'double each backslash, or write a raw string: r"..."')


def _evaluate(literal: str, place: Place, kind: str, hint: str) -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(literal)
    except SyntaxError as error:
        reason = error.msg.split(";")[0].rpartition(": ")[2]
        raise Malformed(f"invalid {kind}: {reason}", place, hint) from None


class _FormatString:
    """A cursor that splits one f-string into text and replacement fields."""

    def __init__(self, word: Word, opening: re.Match[str], parse: ExpressionParser) -> None:
        self.word = word
        self.parse = parse
        self.raw = "r" in opening[1].lower()
        self.quote = opening[2]
        self.text = word.text[: -len(self.quote)]
        self.position = opening.end()

    def parts(self, nesting: int) -> list[str | ast.FormattedValue]:
        """Read to the end of the string or, inside a field, of its format."""
        parts: list[str | ast.FormattedValue] = []
        while self.position < len(self.text):
            if run := (_RAW_TEXT if self.raw else _TEXT).match(self.text, self.position):
                # The added space keeps a final backslash or quote from running into the closing quote.
                literal = f"{self.quote}{run.group()} {self.quote}"
                parts.append(run.group() if self.raw else _decode(literal, self.word.place)[:-1])
                self.position = run.end()
            elif nesting == 0 and (self.skip("{{") or self.skip("}}")):
                parts.append(self.text[self.position - 1])
            elif self.skip("{"):
                parts += self.field(nesting)
            elif nesting:
                break
            else:
                raise self.error("a single `}` in an f-string", "write `}}` for a brace")
        return parts

    def field(self, nesting: int) -> list[str | ast.FormattedValue]:
        if nesting > 1:
            raise self.error("f-string fields are nested too deeply", "compute the format beforehand")
        start = self.position
        value = self.expression()
        echo: list[str] = []
        if self.skip("="):
            self.position = len(self.text) - len(self.text[self.position :].lstrip())
            echo = [self.text[start : self.position]]
        conversion = -1
        if self.skip("!"):
            if not (self.skip("r") or self.skip("s") or self.skip("a")):
                raise self.error("unknown conversion in an f-string", "write `!r`, `!s` or `!a`")
            conversion = ord(self.text[self.position - 1])
        spec = _joined(self.parts(nesting + 1), self.word.place) if self.skip(":") else None
        if not self.skip("}"):
            raise self.error("this f-string field is never closed", "add the `}`, or write `{{` for a brace")
        if echo and conversion == -1 and spec is None:
            conversion = ord("r")
        return [*echo, ast.FormattedValue(value, conversion, spec)]

    def expression(self) -> ast.expr:
        start, depth = self.position, 0
        for unit in _UNIT.findall(self.text, start):
            if depth <= 0 and unit in ("!", "=", ":", "}"):
                break
            if unit == "#" or "\\" in unit:
                raise self.error("an f-string field cannot hold `#` or `\\`", "compute the value beforehand")
            depth += (unit in ("(", "[", "{")) - (unit in (")", "]", "}"))
            self.position += len(unit)
        else:
            hint = "add the `}`, and use the other kind of quotes inside the field"
            raise self.error("this f-string field is never closed", hint)
        text = self.text[start : self.position]
        if not text.strip():
            raise self.error("an f-string field is empty", "put an expression in it, or write `{{}}`")
        return self.parse(text, self.word.place.within(self.text, start, self.position))

    def skip(self, text: str) -> bool:
        found = self.text.startswith(text, self.position)
        self.position += len(text) * found
        return found

    def error(self, message: str, hint: str) -> Malformed:
        return Malformed(
            message, self.word.place.within(self.word.text, self.position, self.position + 1), hint
        )
