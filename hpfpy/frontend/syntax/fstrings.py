"""Splitting f-strings and t-strings into text and fields.

From Python 3.12 a field may hold any expression, the string's own quotes included, so no regular expression
can tell where such a string ends.
"""

import re
from typing import NamedTuple

from hpfpy.frontend.syntax.places import MAX_BRACKETS, Malformed, Place

# What begins a comment or a string. Names are matched so that their last letters are not taken for prefixes.
_OPENING = re.compile(r"""#.*|(?P<prefix>(?i:[bft]r?|r[bft]?|u)?)(?P<quote>"{3}|'{3}|"|')|\w+""")
_OPERATOR = re.compile(r"[!=<>]=|[\s\S]")
_SPACE = re.compile(r"(?:\s|\\\n|#.*+)*+")


class Field(NamedTuple):
    """`{expression=!conversion:format}`. `echo` reaches past the `=`, if there is one."""

    expression: slice
    echo: slice | None
    conversion: str | None
    format: "list[slice | Field] | None"


def is_formatted(prefix: str) -> bool:
    return bool(set(prefix) & set("fFtT"))


def blank_out(text: str, origin: Place) -> str:
    """Return `text` with underscores for the contents of its formatted strings."""
    scanner, pieces, copied = _Scanner(text, origin), [], 0
    while opening := _OPENING.search(text, scanner.position):
        scanner.skip_token(opening)
        if is_formatted(opening["prefix"] or ""):
            stop = scanner.position - len(opening["quote"])
            pieces += [text[copied : opening.end()], "_" * (stop - opening.end())]
            copied = stop
    return "".join([*pieces, text[copied:]])


def split(literal: str, place: Place) -> list[slice | Field]:
    """Return the text and the fields of one formatted string."""
    opening = _OPENING.match(literal)
    assert opening
    return _Scanner(literal, place).formatted(opening)


def without_comments(code: str, place: Place) -> str:
    """Return the text of a field as `=` echoes it."""
    scanner, pieces, copied = _Scanner(code, place), [], 0
    while opening := _OPENING.search(code, scanner.position):
        scanner.skip_token(opening)
        if opening[0].startswith("#"):
            pieces.append(code[copied : opening.start()])
            copied = opening.end()
    return "".join([*pieces, code[copied:]])


class _Scanner:
    """A cursor in `text`, which begins at `origin`."""

    def __init__(self, text: str, origin: Place) -> None:
        self.text = text
        self.origin = origin
        self.position = 0
        self.depth = 0

    def skip_token(self, opening: re.Match[str]) -> None:
        """Move past a comment, a name or a string. The lexer reports a plain string that is not closed."""
        self.position = opening.end()
        if (quote := opening["quote"]) and is_formatted(opening["prefix"]):
            self.formatted(opening)
        elif quote:
            character = r"[^\\]" if len(quote) == 3 else r"[^\\\n]"
            rest = re.compile(rf"(?:{character}|\\[\s\S])*?{quote}").match(self.text, self.position)
            self.position = rest.end() if rest else self.position

    def formatted(self, opening: re.Match[str]) -> list[slice | Field]:
        self.position = opening.end()
        parts = self.parts(opening, in_format=False)
        if not self.skip(quote := opening["quote"]):
            self.position = opening.start("quote")
            ending = "never closed" if len(quote) == 3 else "not closed on its line"
            raise self.error(f"this string is {ending}", f"end it with {quote}")
        return parts

    def parts(self, opening: re.Match[str], in_format: bool) -> list[slice | Field]:
        """Read up to the closing quote or, in the format of a field, up to its `}`."""
        quote = opening["quote"]
        named = "" if "r" in opening["prefix"].lower() else r"\\N\{[^{}\n]*\}|"
        newline = "" if len(quote) == 3 else r"\n"
        plain = re.compile(rf"(?:{named}\\[^{{}}]|(?!{quote})[^{{}}{newline}])+")
        parts: list[slice | Field] = []
        while True:
            if run := plain.match(self.text, self.position):
                parts.append(slice(*run.span()))
                self.position = run.end()
            elif not in_format and (self.skip("{{") or self.skip("}}")):
                parts.append(slice(self.position - 1, self.position))
            elif self.skip("{"):
                parts.append(self.field(opening))
            elif not in_format and self.text.startswith("}", self.position):
                raise self.error("a single `}` in an f-string", "write `}}` for a brace")
            else:
                return parts

    def field(self, opening: re.Match[str]) -> Field:
        start = self.position
        self.depth += 1
        if self.depth > MAX_BRACKETS:
            raise self.error("f-string fields are nested too deeply", "compute the inner ones beforehand")
        self.skip_expression()
        expression, echo, conversion = slice(start, self.position), None, None
        if _SPACE.fullmatch(self.text, start, self.position) and self.position < len(self.text):
            raise self.error("an f-string field is empty", "put an expression in it, or write `{{}}`")
        if self.skip("="):
            self.skip_space()
            echo = slice(start, self.position)
        if self.skip("!"):
            if not (self.skip("r") or self.skip("s") or self.skip("a")):
                raise self.error("unknown conversion in an f-string", "write `!r`, `!s` or `!a`")
            conversion = self.text[self.position - 1]
            self.skip_space()
        format = self.parts(opening, in_format=True) if self.skip(":") else None
        self.skip_space()
        if not self.skip("}"):
            self.position = start - 1
            raise self.error("this f-string field is never closed", "add the `}`, or write `{{` for a brace")
        self.depth -= 1
        return Field(expression, echo, conversion, format)

    def skip_expression(self) -> None:
        brackets = 0
        while operator := _OPERATOR.match(self.text, self.position):
            if opening := _OPENING.match(self.text, self.position):
                self.skip_token(opening)
            elif brackets == 0 and operator[0] in ("!", "=", ":", ")", "]", "}"):
                return
            else:
                brackets += (operator[0] in ("(", "[", "{")) - (operator[0] in (")", "]", "}"))
                self.position = operator.end()

    def skip_space(self) -> None:
        space = _SPACE.match(self.text, self.position)
        assert space
        self.position = space.end()

    def skip(self, text: str) -> bool:
        if found := self.text.startswith(text, self.position):
            self.position += len(text)
        return found

    def error(self, message: str, hint: str) -> Malformed:
        return Malformed(message, self.origin.within(self.text, self.position, self.position + 1), hint)
