"""Laying out generated Python: bracketed lists that break over lines when they must."""

import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

INDENT = "    "
WIDTH = 120


def indented(lines: Iterable[str]) -> list[str]:
    return [INDENT + line if line else line for line in lines] or [INDENT + "pass"]


@dataclass(frozen=True)
class Listing:
    """Items between brackets. On one line, `lone` follows a single item, as the comma of a tuple does."""

    opening: str
    items: Sequence["str | Listing"]
    closing: str
    lone: str = ""
    separator: str = ","

    def __str__(self) -> str:
        inside = f"{self.separator} ".join(map(str, self.items))
        return f"{self.opening}{inside}{self.lone if len(self.items) == 1 else ''}{self.closing}"

    def lines(self, margin: int) -> list[str]:
        """For text that will be indented by `margin`. Short items share lines, and long ones break too."""
        if margin + len(whole := str(self)) < WIDTH or not self.items:
            return [whole]
        margin += len(INDENT)
        body: list[str] = []
        plain = all(isinstance(item, str) for item in self.items) and bool(self.separator)
        for item in self.items:
            *first, last = item.lines(margin) if isinstance(item, Listing) else [item]
            if plain and body and margin + len(body[-1]) + len(last) + 2 <= WIDTH:
                body[-1] += f" {last}{self.separator}"
            else:
                body += [*first, last + self.separator]
        return [self.opening, *indented(body), self.closing]


def tuple_of(items: Sequence[str | Listing], prefix: str = "") -> Listing:
    return Listing(f"{prefix}(", items, ")", lone=",")


def prose(text: str) -> str | Listing:
    """A string literal, in several parts if it is long."""
    parts = textwrap.wrap(
        text, WIDTH - 30, expand_tabs=False, replace_whitespace=False, drop_whitespace=False
    )
    return Listing("(", [ascii(part) for part in parts], ")", separator="") if parts[1:] else ascii(text)
