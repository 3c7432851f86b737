"""From Lark's raw tokens to Python's: logical lines, indentation, soft keywords and comments."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lark import Token, UnexpectedCharacters

from hpfpy.frontend.syntax.places import MAX_BLOCKS, MAX_BRACKETS, Malformed, Place

_CLOSER = {"(": ")", "[": "]", "{": "}"}
_CLOSERS = frozenset(_CLOSER.values())
_INDENTATION = re.compile(r"[ \t\f]*")
_LOOK_ALIKES = {
    "“”„«»": '"',
    "‘’‚′´`": "'",
    "−–—‐‑": "-",
    "×·⋅∗": "*",
    "÷": "/",
    "≤": "<=",
    "≥": ">=",
    "≠": "!=",
    "²": "**2",
    "³": "**3",
}


class Word(NamedTuple):
    """A token with its place. `type` names a terminal of the grammar."""

    type: str
    text: str
    place: Place


class Comment(NamedTuple):
    text: str
    place: Place
    code_line: int  # where the last code before it ends; 0 if there is none
    in_brackets: bool


class _Block(NamedTuple):
    width: int  # with tab stops every 8 columns
    length: int  # with tabs counted as one column; Python requires the two to agree on the nesting
    holds_cases: bool


def words(tokens: Iterable[Token], text: str, origin: Place, comments: list[Comment]) -> Iterator[Word]:
    """Yield what the grammar expects for `text`, which begins at `origin`, and collect its comments.

    NEWLINE and DEDENT lie at the end of the code before them, so that no statement extends past its code.
    """
    blocks = [_Block(0, 0, False)]
    previous: list[Word] = []
    for indentation, line in _logical_lines(tokens, text, origin, comments):
        indentation = indentation.rpartition("\f")[2]
        opens_match = bool(previous) and previous[0].type == "MATCH"
        block = _Block(len(indentation.expandtabs(8)), len(indentation), opens_match)
        first = line[0].place
        if block.width > blocks[-1].width:
            if block.length <= blocks[-1].length:
                raise _mixed_indentation(first)
            blocks.append(block)
            if len(blocks) > MAX_BLOCKS + 1:
                message = f"blocks are nested more than {MAX_BLOCKS} deep"
                raise Malformed(message, first, "move the inner ones into a function")
            yield Word("INDENT", "", first)
        while block.width < blocks[-1].width:
            blocks.pop()
            yield Word("DEDENT", "", previous[-1].place)
        if block.width != blocks[-1].width:
            hint = "line it up with the block that it belongs to; do not mix tabs and spaces"
            raise Malformed("this indentation matches no enclosing block", first, hint)
        if block.length != blocks[-1].length:
            raise _mixed_indentation(first)
        _mark_context(line, blocks[-1].holds_cases)
        yield from line
        previous = line
    for _ in blocks[1:]:
        yield Word("DEDENT", "", previous[-1].place)
    yield Word("$END", "", previous[-1].place if previous else origin)


def _mixed_indentation(place: Place) -> Malformed:
    return Malformed("indentation mixes tabs and spaces", place, "indent the whole file with spaces")


def _logical_lines(
    tokens: Iterable[Token], text: str, origin: Place, comments: list[Comment]
) -> Iterator[tuple[str, list[Word]]]:
    """Yield the indentation and the words of each line of code, with lines in brackets joined."""
    line: list[Word] = []
    brackets: list[Word] = []
    line_start = code_line = 0
    for token, place in _placed(tokens, text, origin):
        if token.type != "NEWLINE":
            word = Word(token.type, text[token.start_pos : token.end_pos], place)
            if word.type == "NAME" and not word.text.isascii():
                word = _normalize_name(word)
            _match_brackets(word, brackets)
            line.append(word)
            code_line = place.end_lineno
            continue
        if comment := token.value[:-1]:
            comments.append(
                Comment(comment, place.within(comment, 0, len(comment)), code_line, bool(brackets))
            )
        if not brackets:
            if line:
                indentation = _INDENTATION.match(text, line_start)
                assert indentation
                yield indentation.group(), [*line, Word("NEWLINE", "", line[-1].place.end())]
            assert token.end_pos is not None
            line, line_start = [], token.end_pos
    if brackets:
        opener = brackets[-1]
        raise Malformed(f"`{opener.text}` is never closed", opener.place, f"add the `{_CLOSER[opener.text]}`")
    if line:
        raise Malformed("the file ends after a `\\`", line[-1].place.end(), "remove the backslash")


def _placed(tokens: Iterable[Token], text: str, origin: Place) -> Iterator[tuple[Token, Place]]:
    """Pair tokens with places. Lark counts characters from the start of `text`, which will not do."""
    line, column, position = origin.lineno, origin.col_offset, 0

    def advance(stop: int | None) -> tuple[int, int]:
        nonlocal line, column, position
        assert stop is not None
        passed, position = text[position:stop], stop
        if "\n" in passed:
            line, column, passed = line + passed.count("\n"), 0, passed.rpartition("\n")[2]
        column += len(passed.encode())
        return line, column

    try:
        for token in tokens:
            yield token, Place(*advance(token.start_pos), *advance(token.end_pos))
    except UnexpectedCharacters as error:
        start = error.pos_in_stream or 0
        raise _stray(text[start : start + 5], origin.within(text, start, start + 1)) from None


def _normalize_name(word: Word) -> Word:
    if not word.text.isidentifier():
        offset = next(k for k, char in enumerate(word.text) if not ("_" * bool(k) + char).isidentifier())
        raise _stray(word.text[offset], word.place.within(word.text, offset, offset + 1))
    return word._replace(text=unicodedata.normalize("NFKC", word.text))


def _stray(text: str, place: Place) -> Malformed:
    """Explain why no token begins with `text`."""
    char = text[0]
    if char in "'\"":
        if text.startswith(char * 3):
            return Malformed("this string is never closed", place, f"end it with {char * 3}")
        return Malformed("this string is not closed on its line", place, f"end it with {char}")
    if char == "\\":
        return Malformed("stray `\\`", place, "a backslash that continues a line must be its last character")
    if text.upper() == "!HPF$":
        return Malformed("a directive must be a Python comment", place, "write `#HPF$`")
    plain = next((plain for chars, plain in _LOOK_ALIKES.items() if char in chars), None)
    plain = plain or unicodedata.normalize("NFKC", char)
    if char == "!":
        hint = "write `not` to negate, and `#` to begin a comment"
    elif char.isspace():
        hint = "replace it with an ordinary space"
    elif plain != char and plain.isascii():
        hint = f"write {plain} instead; word processors and web pages substitute such characters"
    else:
        hint = "remove it"
    shown = f"`{char}` " if char.isprintable() else ""
    name = f"U+{ord(char):04X} {unicodedata.name(char, '')}".strip()
    return Malformed(f"invalid character {shown}({name})", place, hint)


def _match_brackets(word: Word, brackets: list[Word]) -> None:
    if word.text in _CLOSER:
        brackets.append(word)
        if len(brackets) > MAX_BRACKETS:
            message = f"brackets are nested more than {MAX_BRACKETS} deep"
            raise Malformed(message, word.place, "give the inner parts names of their own")
    elif word.text in _CLOSERS:
        if not brackets:
            raise Malformed(
                f"`{word.text}` closes nothing", word.place, "remove it, or add its opening bracket"
            )
        opener = brackets.pop()
        if word.text != _CLOSER[opener.text]:
            message = f"`{word.text}` does not match the `{opener.text}` on line {opener.place.lineno}"
            raise Malformed(message, word.place, f"close that with `{_CLOSER[opener.text]}` first")


def _mark_context(line: list[Word], among_cases: bool) -> None:
    """Retype the words whose meaning depends on the rest of their line."""
    first = line[0]
    if first.text == "match" and line[-2].text == ":":
        line[0] = first._replace(type="MATCH")
    elif first.text == "case" and among_cases:
        line[0] = first._replace(type="CASE")
    for position, (word, name, after) in enumerate(zip(line, line[1:], line[2:], strict=False)):
        if word.text == "type" and name.type == "NAME" and after.text in ("=", "["):
            line[position] = word._replace(type="TYPE")
    start = 1 if first.text == "async" else 0
    if line[start].text == "with" and line[start + 1].text == "(" and _encloses_items(line[start + 2 :]):
        line[start + 1] = line[start + 1]._replace(type="OPEN_ITEMS")


def _encloses_items(rest: list[Word]) -> bool:
    """Tell whether the words after `with (` are a list of items, rather than the start of one expression."""
    depth, previous = 0, ","
    for position, word in enumerate(rest):
        if depth == 0:
            if word.text == ")":
                return position > 0 and rest[position + 1].text == ":"
            if word.text in ("for", "yield", ":=") or (previous, word.text) == (",", "*"):
                return False
        depth += (word.text in _CLOSER) - (word.text in _CLOSERS)
        previous = word.text
    return False
