"""Running sums in parallel."""

from hpfpy.analysis.aliases import Aliases
from hpfpy.ir.nodes import Block


def split_scans(body: Block, aliases: Aliases) -> Block:
    return body
