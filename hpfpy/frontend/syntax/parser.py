"""Python text to standard `ast` nodes, through the LALR grammar in `python.lark`."""

import ast
import keyword
from functools import cache
from typing import Any, NamedTuple

from lark import Lark, Token, Tree, UnexpectedToken

from hpfpy.frontend.syntax import fstrings, literals, nodes
from hpfpy.frontend.syntax.places import MAX_DEPTH, Malformed, Place, load_grammar
from hpfpy.frontend.syntax.tokens import Comment, Word, words

_HEADERS = ("if", "elif", "else", "for", "while", "def", "class", "try", "except", "finally", "with")
_SINGLETONS = {"None": None, "True": True, "False": False}


def parse_module(text: str, first_line: int = 1) -> tuple[ast.Module, list[Comment]]:
    """Parse a file whose lines end in `\\n`. Return its tree and its comments, or raise `Malformed`."""
    comments: list[Comment] = []
    tree: ast.Module = _parse(text + "\n", "module", Place(first_line, 0, first_line, 0), comments)
    return tree, comments


def parse_expression(text: str, place: Place) -> ast.expr:
    """Parse an expression that begins at `place`, as if it stood in parentheses."""
    origin = place._replace(col_offset=place.col_offset - 1)
    tree: ast.expr = _parse(f"({text})\n", "fragment", origin, [])
    return tree


class _Phrase(NamedTuple):
    """The value of a rule. Unlike its node's, its place includes parentheses around it."""

    value: Any
    place: Place
    depth: int


class _Builder:
    """Makes nodes as Lark reduces rules, so that no parse tree is built and nothing recurses."""

    def __default__(self, rule: str, children: list[Any], _meta: object) -> _Phrase | Tree[Any]:
        if rule.startswith("_"):
            return Tree(rule, children)  # Lark splices its children into the rule that uses it
        parts = [child.value if isinstance(child, Token) else child for child in children]
        present = [part for part in parts if part is not None]
        place = present[0].place.to(present[-1].place) if present else Place(1, 0, 1, 0)
        depth = max((part.depth for part in present if isinstance(part, _Phrase)), default=0)
        value = _value(rule, parts, place)
        if isinstance(value, ast.AST) and value._attributes and not hasattr(value, "lineno"):
            place.mark(value)
            depth += 1
            if depth > MAX_DEPTH:
                message = f"operations or `elif`s are chained more than {MAX_DEPTH} deep"
                raise Malformed(message, place, "split this into several statements, or write a loop")
        return _Phrase(value, place, depth)


def _value(rule: str, parts: list[Any], place: Place) -> Any:
    if rule in nodes.SPELLED:
        return " ".join(word.text for word in parts)
    if rule == "number":
        return literals.number(parts[0])
    if rule == "strings":
        return literals.strings(parts, parse_expression)
    if rule == "singleton":
        return ast.Constant(_SINGLETONS[parts[0].text])
    values = [
        part.text if isinstance(part, Word) else part and part.value
        for part in parts
        if not isinstance(part, Word) or part.type == "NAME"
    ]
    return nodes.PLACED[rule](place, *values) if rule in nodes.PLACED else nodes.RULES[rule](*values)


@cache
def _parser() -> Lark:
    return load_grammar(
        "python", start=["module", "fragment"], lexer="basic", keep_all_tokens=True, transformer=_Builder()
    )


def _parse(text: str, start: str, origin: Place, comments: list[Comment]) -> Any:
    parser = _parser().parse_interactive(fstrings.blank_out(text, origin), start)
    line: list[Word] = []  # the current logical line, or the last one until the next has a word
    tokens = parser.lexer_thread.lex(parser.parser_state)  # type: ignore[no-untyped-call]
    for word in words(tokens, text, origin, comments):
        try:
            result = parser.feed_token(Token(word.type, word))
        except UnexpectedToken as error:
            raise _explain(word, line, error.expected) from None
        if word.text and line and line[-1].type == "NEWLINE":
            line = []
        if word.text or word.type == "NEWLINE":
            line.append(word)
    return result.value


def _explain(word: Word, line: list[Word], expected: set[str]) -> Malformed:
    """Say why `word` cannot follow the words of `line`, and guess what was meant."""
    if expected == {"INDENT"}:
        message = f"expected an indented block after the `{line[0].text}` on line {line[0].place.lineno}"
        return Malformed(message, word.place, "indent the block, or write `pass` for an empty one")
    if word.type == "INDENT":
        return Malformed("unexpected indentation", word.place, "line this up with the statement before it")
    if "EXCEPT" in expected and "NAME" not in expected and "ELSE" not in expected:
        return Malformed("this `try` is incomplete", word.place, "add an `except` or a `finally` block")
    if not word.text:
        if (
            line[0].text in (*_HEADERS, "async", "match", "case")
            and line[-1].text != ":"
            and "COLON" in expected
        ):
            return Malformed(
                "expected `:`", word.place, f"the line that opens `{line[0].text}` ends with a colon"
            )
        hint = "complete it; to go on in the next line, put the expression in parentheses"
        return Malformed("the statement ends too early", word.place, hint)
    if line and line[-1].type == "NEWLINE":
        line = []
    shown = "string" if word.type == "STRING" else f"`{word.text[:40]}`"
    return Malformed(f"invalid syntax: unexpected {shown}", word.place, _guess(word, line, expected))


def _guess(word: Word, line: list[Word], expected: set[str]) -> str:
    if not line:
        if word.text in _HEADERS:
            return f"line `{word.text}` up with the statement that it continues"
        return "no statement begins like this; to continue the line above, put both in parentheses"
    first, last = line[0].text, line[-1].text
    if word.text == "=" and keyword.iskeyword(last):
        return f"`{last}` is a keyword; choose another name, such as `{last}_`"
    if word.text == "=" and first in ("if", "elif", "while", "assert"):
        return "to compare, write `==`"
    if (pair := last + " " + word.text) in (
        slips := {"& &": "and", "| |": "or", "else if": "elif", "< >": "!="}
    ):
        return f"write `{slips[pair]}`"
    if last == "print":
        return "`print` is a function: write `print(...)`"
    if word.text == "for":
        return "a generator expression needs parentheses of its own"
    if keyword.iskeyword(word.text) and "NAME" in expected:
        return f"`{word.text}` is a keyword; if you meant a name, choose another, such as `{word.text}_`"
    if word.type in ("NAME", "NUMBER", "STRING") and "NAME" not in expected:
        return "an operator, a comma or a colon is missing before it"
    if "NAME" in expected:
        return f"a {'value' if 'NUMBER' in expected else 'name'} is missing after `{last}`"
    return f"it cannot follow `{last[:40]}`; look for a missing or extra symbol"
