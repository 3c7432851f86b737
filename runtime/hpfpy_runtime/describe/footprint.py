"""How generated code describes a region: its positions, and the elements that each one touches."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple


class Anywhere:
    """A subscript that may name any element of its axis, as may any arithmetic on it."""

    def _any(self, other: object = None) -> Anywhere:
        return ANY

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __floordiv__ = __mod__ = __neg__ = _any

    def __repr__(self) -> str:
        return "ANY"


ANY = Anywhere()


class Diagonal(Anywhere):
    """A sum of affine indices along different dims, such as the `i + k` of a convolution."""

    def __init__(self, *terms: Index) -> None:
        self.terms = terms

    def __add__(self, other: Any = None) -> Anywhere:
        if isinstance(other, Index) and other.affine and all(t.dim != other.dim for t in self.terms):
            return Diagonal(*self.terms, other)
        return (
            ANY if isinstance(other, (Index, Anywhere)) else Diagonal(self.terms[0] + other, *self.terms[1:])
        )

    def __radd__(self, other: Any = None) -> Anywhere:
        return self.__add__(other)

    def __sub__(self, other: Any = None) -> Anywhere:
        return self.__add__(-other)

    def window(self, space: Sequence[range]) -> Span:
        """The term that reaches furthest, widened by all the values of the others."""
        *others, longest = sorted(self.terms, key=lambda term: abs(term.scale) * len(space[term.dim]))
        ends = [sorted(t.scale * space[t.dim][k] + t.offset for k in (0, -1)) for t in others]
        return Span(longest + sum(low for low, _ in ends), longest + sum(high for _, high in ends))


class Index:
    """`((scale * i + offset) // divisor) % modulus + shift`, for position i along `dim`.

    A modulus of 0 stands for none. Arithmetic that leaves this form gives ANY.
    """

    __slots__ = ("dim", "divisor", "modulus", "offset", "scale", "shift")

    def __init__(
        self, dim: int, scale: int = 1, offset: int = 0, divisor: int = 1, modulus: int = 0, shift: int = 0
    ) -> None:
        self.dim, self.scale, self.offset = dim, scale, offset
        self.divisor, self.modulus, self.shift = divisor, modulus, shift

    @property
    def affine(self) -> bool:
        return self.divisor == 1 and not self.modulus

    def __add__(self, other: Any) -> Any:
        if isinstance(other, Index) and other.dim == self.dim and self.affine and other.affine:
            return Index(self.dim, self.scale + other.scale, self.offset + other.offset)
        if isinstance(other, Index) and self.affine and other.affine:
            return Diagonal(self, other)
        if isinstance(other, (Index, Anywhere)):
            return ANY
        if self.modulus:
            return Index(
                self.dim, self.scale, self.offset, self.divisor, self.modulus, self.shift + int(other)
            )
        return Index(self.dim, self.scale, self.offset + int(other) * self.divisor, self.divisor)

    def __mul__(self, other: Any) -> Any:
        if isinstance(other, (Index, Anywhere)) or not (self.affine or other == 1):
            return ANY
        return self if other == 1 else Index(self.dim, self.scale * int(other), self.offset * int(other))

    def __neg__(self) -> Any:
        if self.modulus:
            return ANY
        return Index(self.dim, -self.scale, self.divisor - 1 - self.offset, self.divisor)

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __floordiv__(self, other: Any) -> Any:
        if isinstance(other, (Index, Anywhere)) or self.modulus or other < 1:
            return ANY
        return Index(self.dim, self.scale, self.offset, self.divisor * int(other))

    def __mod__(self, other: Any) -> Any:
        if isinstance(other, (Index, Anywhere)) or self.modulus or other < 1:
            return ANY
        return Index(self.dim, self.scale, self.offset, self.divisor, int(other))

    __radd__ = __add__
    __rmul__ = __mul__


class Span(NamedTuple):
    first: Index | Anywhere | int
    last: Index | Anywhere | int
    modulus: int = 0


def span(first: Index | Anywhere | int, last: Index | Anywhere | int, modulus: int = 0) -> Span:
    """Some of the elements from `first` to `last` inclusive, each an int or `a * i + b`, perhaps wrapped."""
    return Span(first, last, int(modulus))


class Access:
    """What each position does to the elements that `subscripts` name in a buffer, given by name or number."""

    __slots__ = ("buffer", "name", "op", "subscripts")

    def __init__(self, buffer: str | int, *subscripts: Index | Span | Anywhere | range | int) -> None:
        self.name, self.buffer = (buffer, -1) if isinstance(buffer, str) else ("", operator.index(buffer))
        self.subscripts = subscripts
        self.op: str | None = None


class Read(Access):
    """The elements may be read."""

    __slots__ = ()


class Write(Access):
    """The elements are certainly written."""

    __slots__ = ()


class Overwrite(Write):
    """The elements are certainly written, before any read of them."""

    __slots__ = ()


class MayWrite(Access):
    """The elements may be written."""

    __slots__ = ()


class Scatter(MayWrite):
    """The elements may be written, by several positions, of which the last wins."""

    __slots__ = ()


class Accumulate(Access):
    """The elements may be updated with a commutative `op`, by several positions, and are not read."""

    __slots__ = ()

    def __init__(
        self, buffer: str | int, *subscripts: Index | Span | Anywhere | range | int, op: str = "sum"
    ) -> None:
        super().__init__(buffer, *subscripts)
        self.op = op


class Footprint(NamedTuple):
    """A region at given sizes. `work` is rough operations per position, or None if unknown."""

    space: Sequence[range] = ()
    work: float | None = None
    accesses: Sequence[Access] = ()
