"""Located messages about a user's program."""

import difflib
import linecache
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

_EXCERPT_WIDTH = 160
_LINES: dict[str, dict[int, str]] = {}


@dataclass(frozen=True, slots=True)
class Span:
    """A stretch of source text. Lines count from 1, columns count characters from 0, the end is exclusive."""

    file: str
    line: int
    column: int
    end_line: int
    end_column: int

    def __str__(self) -> str:
        return f"{self.file}:{self.line}:{self.column + 1}"


@dataclass(frozen=True, slots=True)
class Diagnostic:
    """What is wrong (in lower case), where, and what to do about it."""

    message: str
    span: Span
    help: str | None = None

    def render(self, severity: str = "error") -> str:
        """Return the headline, the source line with a caret under the span, and the hint."""
        rows = [f"{self.span}: {severity}: {self.message}"]
        margin = " " * len(str(self.span.line))
        if line := source_line(self.span.file, self.span.line):
            text, carets = _underline(line, self.span)
            rows += [f"{margin} |", f"{self.span.line} | {text}", f"{margin} | {carets}"]
        if self.help:
            rows.append(f"{margin} = help: {self.help}")
        return "\n".join(rows)


class CompileError(Exception):
    """One or more independent mistakes in the program being compiled."""

    def __init__(self, *diagnostics: Diagnostic) -> None:
        super().__init__(*diagnostics)
        self.diagnostics = diagnostics

    def render(self) -> str:
        return "\n\n".join(diagnostic.render() for diagnostic in self.diagnostics)

    def __str__(self) -> str:
        return self.render()


def register(file: str, text: str, first_line: int = 1) -> None:
    """Remember the text that spans in `file` refer to; it may be one function of that file."""
    _LINES.setdefault(file, {}).update(enumerate(text.split("\n"), first_line))


def source_line(file: str, line: int) -> str:
    """Return a line without its ending: as it was parsed, else as it is on disk, else empty."""
    known = _LINES.get(file, {}).get(line)
    return linecache.getline(file, line).rstrip("\n") if known is None else known


def did_you_mean(word: str, choices: Iterable[str]) -> str | None:
    """Return a hint naming the choice that `word` most likely misspells, if there is one."""
    folded = {choice.lower(): choice for choice in sorted(choices)}
    close = difflib.get_close_matches(word.lower(), folded, n=1, cutoff=0.66)
    return f"did you mean `{folded[close[0]]}`?" if close else None


def _underline(line: str, span: Span) -> tuple[str, str]:
    """Return the line, cut down to the span's surroundings if it is long, and the carets to go below it."""
    end = span.end_column if span.end_line == span.line else len(line)
    first = max(0, span.column - _EXCERPT_WIDTH // 2) if len(line) > _EXCERPT_WIDTH else 0
    last = first + _EXCERPT_WIDTH
    lead = "..." if first else ""
    text = lead + _printable(line[first:last]) + ("..." if last < len(line) else "")
    indent = _width(lead + _printable(line[first : span.column]))
    return text.rstrip(), " " * indent + "^" * max(1, _width(_printable(line[span.column : min(end, last)])))


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text.replace("\t", "    "))


def _width(text: str) -> int:
    """Count terminal cells: none for a combining accent, two for a wide character."""
    return sum(
        0 if unicodedata.combining(char) else 2 if unicodedata.east_asian_width(char) in "WF" else 1
        for char in text
    )
