"""Closed forms for the integer variables that hide a subscript's formula."""

from hpfpy.ir.nodes import Block


def close_forms(body: Block) -> Block:
    return body
