"""Choosing which dim of each region the ranks split."""

from hpfpy.analysis.aliases import Aliases
from hpfpy.ir.nodes import Block


def choose_layouts(body: Block, aliases: Aliases, disable: frozenset[str]) -> Block:
    return body
