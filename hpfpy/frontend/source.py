"""A parsed source file: its syntax tree, its directives and the positions of both."""

import ast
import os
import tokenize
import warnings
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from hpfpy import diagnostics
from hpfpy.diagnostics import CompileError, Diagnostic, Span
from hpfpy.frontend.directives.comments import attach_directives
from hpfpy.frontend.directives.nodes import Directive
from hpfpy.frontend.syntax.parser import parse_module
from hpfpy.frontend.syntax.places import MAX_CHARACTERS, Malformed, Place, deep_recursion, needs_newer_python

_SAVE_AS_UTF8 = "save the file as UTF-8 text"
_NUL = "the source contains a NUL character"

# Hints for the rules of Python that no grammar expresses, by words of CPython's message.
_RULE_HINTS = {
    "outside function": "indent it into a function, or remove it",
    "loop": "indent it into a `for` or `while` loop, or remove it",
    "duplicate argument": "give each parameter its own name",
    "keyword argument repeated": "pass each keyword once",
    "global": "put the declaration at the top of the function, and do not name a parameter in it",
    "nonlocal": "`nonlocal` comes first in a nested function, and names a variable of an enclosing one",
    "starred": "a `*` unpacks into a tuple, a list or a call, and one target at most may have it",
    "nested blocks": "move the inner loops into a function",
    "async": "use it only inside `async def`",
    "__future__": "imports from `__future__` come first in the file",
}


@dataclass(frozen=True, eq=False)
class Source:
    """`directives` maps a statement to those that stand before it, in order. `lines` is keyed by number."""

    file: str
    text: str
    tree: ast.Module
    directives: dict[ast.stmt, tuple[Directive, ...]]
    warnings: tuple[Diagnostic, ...]
    lines: Mapping[int, str]

    def span(self, node: ast.AST) -> Span:
        """Return where a node of the tree, or of a directive's expression, is written."""
        return _span(self.file, self.lines, Place.of(node))


def read(path: str | os.PathLike[str]) -> Source:
    """Parse a file, decoded as Python does. Raise `CompileError`, or `OSError` if it is unreadable."""
    file = os.fspath(path)
    try:
        with tokenize.open(path) as stream:
            text = stream.read(MAX_CHARACTERS + 1)
    except (SyntaxError, UnicodeError, LookupError) as error:
        raise CompileError(_undecodable(file, error)) from None
    return parse(text, file)


def parse(text: str, file: str, first_line: int = 1) -> Source:
    """Parse `text`, a module or a dedented function, which begins on `first_line` of `file`."""
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    diagnostics.register(file, text, first_line)
    lines = dict(enumerate(text.split("\n"), first_line))
    span = partial(_span, file, lines)
    try:
        _check_text(text, Place(first_line, 0, first_line, 0))
        with deep_recursion():
            tree, comments = parse_module(text, first_line)
            _check_version(text, lines, first_line)
            _check_rules(tree)
            directives, notes = attach_directives(tree, comments, lines, span)
    except Malformed as error:
        raise CompileError(Diagnostic(error.message, span(error.place), error.help)) from None
    return Source(file, text, tree, directives, notes, lines)


def _span(file: str, lines: Mapping[int, str], place: Place) -> Span:
    def column(number: int, offset: int) -> int:
        return len(lines.get(number, "").encode()[: max(0, offset)].decode(errors="ignore"))

    return Span(file, place.lineno, column(*place[:2]), place.end_lineno, column(*place[2:]))


def _undecodable(file: str, error: Exception) -> Diagnostic:
    """Locate the first byte that is not UTF-8; if there is none, the declared encoding is at fault."""
    with Path(file).open("rb") as stream:
        text = stream.read(4 * MAX_CHARACTERS).decode(errors="replace")
    diagnostics.register(file, text)
    before, found, _ = text.partition("\ufffd")
    if not found and (offset := text.find("\0")) >= 0:  # From Python 3.14, decoding notices it.
        line, column = text.count("\n", 0, offset) + 1, len(text[:offset].rpartition("\n")[2])
        return Diagnostic(_NUL, Span(file, line, column, line, column), _SAVE_AS_UTF8)
    if not found:
        message = f"the declared encoding does not fit: {str(error).replace(f' for {file!r}', '')}"
        return Diagnostic(
            message, Span(file, 1, 0, 1, 0), f"remove the `coding` comment, and {_SAVE_AS_UTF8}"
        )
    line, column = before.count("\n") + 1, len(before.rpartition("\n")[2])
    return Diagnostic("this is not valid UTF-8", Span(file, line, column, line, column + 1), _SAVE_AS_UTF8)


def _check_text(text: str, origin: Place) -> None:
    if len(text) > MAX_CHARACTERS:
        message = f"the source is longer than {MAX_CHARACTERS:,} characters"
        raise Malformed(message, origin, "split it into modules, and load tables with `np.load`")
    if (offset := text.find("\0")) >= 0:
        raise Malformed(_NUL, origin.within(text, offset, offset), _SAVE_AS_UTF8)


def _check_version(text: str, lines: Mapping[int, str], first_line: int) -> None:
    """The grammar takes the syntax of every supported Python, but it is this one that will run the text."""
    try:
        # CPython's parser has depth limits of its own, which say nothing about versions.
        with warnings.catch_warnings(action="ignore"), suppress(MemoryError, RecursionError):
            ast.parse(text)
    except SyntaxError as error:
        line, column = first_line - 1 + (error.lineno or 1), max(1, error.offset or 1) - 1
        place = Place(line, 0, line, 0).within(lines.get(line, ""), column, column + 1)
        raise needs_newer_python(error.msg, place) from None


def _check_rules(tree: ast.Module) -> None:
    """Have CPython's code generator apply the rules beyond the grammar, such as where `return` may stand."""
    try:
        with warnings.catch_warnings(action="ignore"):
            compile(tree, "<hpfpy>", "exec", dont_inherit=True)
    except SyntaxError as error:
        line, column = max(1, error.lineno or 1), max(1, error.offset or 1) - 1
        place = Place(line, column, error.end_lineno or line, (error.end_offset or 1) - 1)
        hints = (hint for words, hint in _RULE_HINTS.items() if words in error.msg)
        raise Malformed(error.msg, place, next(hints, "a .hpy file must be valid Python")) from None
