"""What the stages of parsing share: places in the text, their one error, the limits and the grammars."""

import ast
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, TypeVar

import lark
import platformdirs
from lark import Lark

MAX_CHARACTERS = 500_000
MAX_DIRECTIVE_CHARACTERS = 20_000
MAX_BRACKETS = 100
MAX_BLOCKS = 50
MAX_DEPTH = 1000  # of the syntax tree: each operator of a chain, and each `elif`, is one level
RECURSION_LIMIT = 20 * MAX_DEPTH

Node = TypeVar("Node", bound=ast.AST)


class Place(NamedTuple):
    """A stretch of text, measured as `ast` does: lines from 1, columns in UTF-8 bytes from 0."""

    lineno: int
    col_offset: int
    end_lineno: int
    end_col_offset: int

    @staticmethod
    def of(node: ast.AST) -> "Place":
        return Place(*(getattr(node, field) for field in Place._fields))

    def to(self, last: "Place") -> "Place":
        return Place(self.lineno, self.col_offset, last.end_lineno, last.end_col_offset)

    def end(self) -> "Place":
        return Place(self.end_lineno, self.end_col_offset, self.end_lineno, self.end_col_offset)

    def within(self, text: str, start: int, stop: int) -> "Place":
        """Return the place of `text[start:stop]`, given that `text` begins where this place does."""
        return Place(*self._after(text[:start]), *self._after(text[:stop]))

    def _after(self, text: str) -> tuple[int, int]:
        _, newline, last = text.rpartition("\n")
        return self.lineno + text.count("\n"), len(last.encode()) + (0 if newline else self.col_offset)

    def mark(self, node: Node) -> Node:
        """Give `node` this place, and return it."""
        vars(node).update(zip(self._fields, self, strict=True))
        return node


class Malformed(Exception):
    """A mistake in the text. `source.parse` knows the file, and makes a `CompileError` of it."""

    def __init__(self, message: str, where: Place | ast.AST, help: str) -> None:
        super().__init__(message)
        self.message = message
        self.place = where if isinstance(where, Place) else Place.of(where)
        self.help = help


def needs_newer_python(reason: str, where: Place) -> Malformed:
    version = f"{sys.version_info.major}.{sys.version_info.minor}"
    hint = "if this is the syntax of a later Python, install hpfpy under that one"
    return Malformed(f"Python {version} cannot read this: {reason}", where, hint)


def newer_node(name: str, place: Place, *fields: Any) -> Any:
    """Make a node of a class that only later versions of `ast` have."""
    if not hasattr(ast, name):
        typed = name.startswith(("Type", "Param"))
        raise needs_newer_python("`type` and `[T]` need 3.12" if typed else "t-strings need 3.14", place)
    return getattr(ast, name)(*fields)


@contextmanager
def deep_recursion() -> Iterator[None]:
    """Leave room for a recursive pass over any tree that the parser accepts."""
    previous = sys.getrecursionlimit()
    sys.setrecursionlimit(max(previous, RECURSION_LIMIT))
    try:
        yield
    finally:
        sys.setrecursionlimit(previous)


def load_grammar(name: str, **options: Any) -> Lark:
    """Return the LALR parser for `grammar/<name>.lark`. Lark keeps its tables in the user's cache."""
    text = (files("hpfpy.grammar") / f"{name}.lark").read_text(encoding="utf-8")
    # The tables depend on no program, so they stay warm when HPFPY_CACHE names a fresh directory.
    directory = platformdirs.user_cache_path("hpfpy") / "grammar"
    key = zlib.crc32(f"{text} {lark.__version__} {sys.version}".encode())
    tables = directory / f"{name}-{key:08x}.tables"
    with suppress(OSError):
        if tables.exists():
            return Lark(text, parser="lalr", cache=str(tables), **options)
        # Ranks start together, and none of them may read a half-written file.
        directory.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=directory) as drafts:
            draft = Path(drafts, tables.name)
            parser = Lark(text, parser="lalr", cache=str(draft), **options)
            draft.replace(tables)
            return parser
    return Lark(text, parser="lalr", **options)
