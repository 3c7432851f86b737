"""HPF directives as data. Expressions are Python's, names keep their case, and indices count from 0."""

import ast
from dataclasses import dataclass, field
from typing import Literal

from hpfpy.diagnostics import Span

RANKS = "NUMBER_OF_PROCESSORS()"
"""In a directive's expressions, the `id` of the `ast.Name` that stands for this call."""


@dataclass(frozen=True, slots=True)
class Processors:
    """A grid of ranks. An extent of None (`*`) is filled in from the number of ranks."""

    name: str
    extents: tuple[ast.expr | None, ...]
    span: Span = field(compare=False)


@dataclass(frozen=True, slots=True)
class Template:
    """An index space without storage, to align arrays with."""

    name: str
    extents: tuple[ast.expr, ...]
    span: Span = field(compare=False)


@dataclass(frozen=True, slots=True)
class Format:
    """How one axis is dealt out. The argument is a block size or, for GEN_BLOCK, a sequence of them."""

    kind: Literal["BLOCK", "CYCLIC", "GEN_BLOCK", "*"]
    argument: ast.expr | None
    span: Span = field(compare=False)


@dataclass(frozen=True, slots=True)
class Distribute:
    """DISTRIBUTE or, if `executable`, REDISTRIBUTE. Without `formats`, there is a grid to go `onto`."""

    names: tuple[str, ...]
    formats: tuple[Format, ...] | None
    onto: str | None
    executable: bool
    span: Span = field(compare=False)


@dataclass(frozen=True, slots=True)
class AlignSubscript:
    """`scale * i + offset`, where `i` indexes `axis` of the aligned array. With no axis, the scale is 0."""

    axis: int | None
    scale: ast.expr
    offset: ast.expr
    span: Span = field(compare=False)


@dataclass(frozen=True, slots=True)
class Align:
    """ALIGN or, if `executable`, REALIGN.

    There is a dummy for each axis of `name` (None collapses it) and a subscript for each axis of `target`
    (None replicates along it). In `ALIGN a WITH b` both tuples are None, and the axes correspond in order.
    """

    name: str
    dummies: tuple[str | None, ...] | None
    target: str
    subscripts: tuple[AlignSubscript | None, ...] | None
    span: Span = field(compare=False)
    executable: bool = False


@dataclass(frozen=True, slots=True)
class Independent:
    """No iteration of the next loop writes what another reads or writes, the listed variables aside."""

    new: tuple[str, ...]
    reductions: tuple[str, ...]
    span: Span = field(compare=False)


@dataclass(frozen=True, slots=True)
class OnHome:
    """Advice to run the next statement on the owners of `reference`: an `ast.Subscript` or an `ast.Name`."""

    reference: ast.expr
    span: Span = field(compare=False)


@dataclass(frozen=True, slots=True)
class Serial:
    """Interpreting the next statement is intended."""

    span: Span = field(compare=False)


Directive = Processors | Template | Distribute | Align | Independent | OnHome | Serial
