"""Host code as a tree of lines, which gives its text, real or dry, and the source of each line."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from hpfpy.codegen.library import quote
from hpfpy.codegen.listing import INDENT, Item, comment, lines_of
from hpfpy.diagnostics import Span


class Line(NamedTuple):
    """A statement, or the head of a `suite`. Without a `span`, it belongs to the line before.

    A dry run has the line `dry` in its place, if there is one.
    """

    code: Item
    span: Span | None = None
    suite: Sequence["Line"] | None = None
    dry: "Line | None" = None


def render(block: Sequence[Line], margin: int, is_dry: bool) -> Iterator[tuple[str, Span | None]]:
    """The text, indented by `margin`, and what each line comes from. A comment cites each new source line."""
    cited: Span | None = None

    def lines(block: Sequence[Line], margin: int) -> Iterator[tuple[str, Span | None]]:
        nonlocal cited
        for given in block or [Line("pass")]:
            line, text = given.dry if is_dry and given.dry else given, []
            if (span := given.span) and not (cited and (span.file, span.line) == (cited.file, cited.line)):
                cited, text = span, comment(quote(span), margin)
            yield from ((" " * margin + part, cited) for part in (*text, *lines_of(line.code, margin)))
            if line.suite is not None:
                yield from lines(line.suite, margin + len(INDENT))

    return lines(block, margin)
