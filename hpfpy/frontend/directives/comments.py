"""Find the directives among a file's comments, and the statement that each belongs to."""

import ast
import re
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from hpfpy.diagnostics import CompileError, Diagnostic, Span
from hpfpy.frontend.directives.nodes import Directive, Independent, OnHome, Serial
from hpfpy.frontend.directives.parser import FORMS, parse_directive
from hpfpy.frontend.syntax.places import Malformed, Place
from hpfpy.frontend.syntax.tokens import Comment

_PREFIX = re.compile(r"#[ \t]*HPF\$", re.IGNORECASE)
_NEAR_MISS = re.compile(
    rf"#\s*(?:[!$]\s*HPF\s*\$?|HPF\s+\$|HPF:?(?=\s+(?-i:{'|'.join(FORMS)})\b))", re.IGNORECASE
)
_REMARK = re.compile(r"#.*|!(?!=).*")
_SUBJECT = {Independent: "INDEPENDENT", OnHome: "ON HOME", Serial: "SERIAL"}


def attach_directives(
    tree: ast.Module, comments: list[Comment], lines: Mapping[int, str], span: Callable[[Place], Span]
) -> tuple[dict[ast.stmt, tuple[Directive, ...]], tuple[Diagnostic, ...]]:
    """Return each statement's directives, and the warnings. Raise one `CompileError` for all mistakes.

    A `pass` is appended to each block of `tree` that ends in directives, to carry them.
    """
    attached: dict[ast.stmt, tuple[Directive, ...]] = {}
    warnings = [
        Diagnostic("this comment is not a directive", span(comment.place), "directives begin with `#HPF$`")
        for comment in comments
        if _NEAR_MISS.match(comment.text)
    ]
    errors = []
    groups = list(_continued(comments))
    outline = _Outline(tree, lines) if groups else None
    for group in groups:
        assert outline
        try:
            for item in parse_directive(_blank_out(group), group[0].place, span):
                if isinstance(item, Diagnostic):
                    warnings.append(item)
                else:
                    statement = outline.carrier(item, group[0])
                    attached[statement] = (*attached.get(statement, ()), item)
        except Malformed as error:
            errors.append(Diagnostic(error.message, span(error.place), error.help))
    if errors:
        raise CompileError(*errors)
    return attached, tuple(sorted(warnings, key=lambda warning: warning.span.line))


def _body(comment: Comment) -> str:
    """Return a directive's line with spaces for its prefix, and without a remark at its end."""
    return _REMARK.sub("", _PREFIX.sub(lambda prefix: " " * len(prefix[0]), comment.text, count=1)).rstrip()


def _continued(comments: list[Comment]) -> Iterator[list[Comment]]:
    """Yield the lines of each directive. An `&` ends the line that is continued, or begins the next one."""
    group: list[Comment] = []
    for comment in comments:
        if not _PREFIX.match(comment.text):
            continue
        if group:
            joined = _body(group[-1]).endswith("&") or _body(comment).lstrip().startswith("&")
            if not joined or comment.code_line != group[-1].code_line:
                yield group
                group = []
        group.append(comment)
    if group:
        yield group


def _blank_out(group: list[Comment]) -> str:
    """Return a directive's text with everything else turned into white space, so that positions hold."""
    first, last = group[0], group[-1]
    if first.code_line == first.place.lineno:
        hint = "move it to a line of its own, above the statement that it is meant for"
        raise Malformed("a directive cannot follow code on the same line", first.place, hint)
    if first.in_brackets:
        raise Malformed(
            "a directive cannot stand inside brackets", first.place, "move it above the statement"
        )
    if _body(last).endswith("&"):
        hint = "begin the next line with `#HPF$` too, or remove the `&`"
        raise Malformed("this directive ends in `&`, but nothing continues it", last.place, hint)
    text, line = "", first.place.lineno
    for comment in group:
        if comment is not first:
            text += "\n" * (comment.place.lineno - line) + " " * comment.place.col_offset
        text += re.sub(r"^(\s*)&", r"\1 ", _body(comment)).removesuffix("&")
        line = comment.place.lineno
    return text


class _Suite(NamedTuple):
    indentation: int
    statements: list[ast.stmt]


class _Outline:
    """Which statements begin, and which indented blocks end, on each line."""

    def __init__(self, tree: ast.Module, lines: Mapping[int, str]) -> None:
        self.lines = lines
        self.code_lines = [number for number, line in lines.items() if line.strip()[:1] not in ("", "#")]
        self.starts: dict[int, ast.stmt] = {}
        self.ends: dict[int, list[_Suite]] = {0: [_Suite(0, tree.body)]} if not tree.body else {}
        self.docstrings: dict[ast.stmt, list[ast.stmt]] = {}
        self.appended: set[ast.stmt] = set()
        for node in ast.walk(tree):  # breadth first, so each line's suites are listed from the outside in
            for field in ("body", "orelse", "finalbody"):
                if isinstance(suite := getattr(node, field, None), list) and suite:
                    self.add(suite)
            documented = isinstance(node, ast.Module | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef)
            if documented and ast.get_docstring(node) is not None:  # type: ignore[arg-type]
                self.docstrings[vars(node)["body"][0]] = vars(node)["body"]

    def add(self, suite: list[ast.stmt]) -> None:
        for statement in suite:
            line = self.lines[statement.lineno]
            begins_line = not line.encode()[: statement.col_offset].strip()
            if begins_line and not (isinstance(statement, ast.If) and line.lstrip().startswith("elif")):
                decorators = getattr(statement, "decorator_list", ())
                self.starts[decorators[0].lineno if decorators else statement.lineno] = statement
                if statement is suite[0]:
                    block = _Suite(self.indentation(statement.lineno), suite)
                    self.ends.setdefault(Place.of(suite[-1]).end_lineno, []).append(block)

    def indentation(self, number: int) -> int:
        line = self.lines[number].rpartition("\f")[2].expandtabs(8)
        return len(line) - len(line.lstrip())

    def carrier(self, directive: Directive, comment: Comment) -> ast.stmt:
        """Return the statement that `directive`, written in `comment`, stands before."""
        place = comment.place
        position = bisect_right(self.code_lines, place.lineno)
        following = self.starts.get(self.code_lines[position]) if position < len(self.code_lines) else None
        if following in self.docstrings:
            following = self.after_docstring(following, place)
        if subject := _SUBJECT.get(type(directive)):
            if isinstance(directive, Independent) and not isinstance(following, ast.For):
                hint = "put it on the line above the `for`; array statements are parallel without it"
                raise Malformed("INDEPENDENT must come before a `for` loop", place, hint)
            if following is None or following in self.appended:
                hint = "put it on the line above the statement that it is meant for"
                raise Malformed(f"{subject} must come before a statement", place, hint)
            return following
        ending = self.ends.get(comment.code_line, [])
        inside = [suite for suite in ending if suite.indentation <= self.indentation(place.lineno)]
        if following and not (inside and inside[-1].indentation > self.indentation(following.lineno)):
            return following
        if not ending:
            raise Malformed("a directive cannot stand here", place, "move it above a statement")
        return self.close((inside or ending[:1])[-1].statements, place)

    def after_docstring(self, docstring: ast.stmt, place: Place) -> ast.stmt:
        suite = self.docstrings[docstring]
        return suite[1] if len(suite) > 1 else self.close(suite, place)

    def close(self, suite: list[ast.stmt], place: Place) -> ast.stmt:
        """Return the `pass` that carries the directives at the end of `suite`."""
        if not suite or suite[-1] not in self.appended:
            suite.append(place.mark(ast.Pass()))
            self.appended.add(suite[-1])
        return suite[-1]
