"""Who makes each version of a cell and who needs it, from the lines of tiles that touch the cell.

Every rank that has to do with a cell works out the same history, so nothing is negotiated.
"""

from __future__ import annotations

from typing import NamedTuple

from hpfpy_runtime.plan.tasks.lattice import STEP, Cell, Lattice, Line

INITIAL = -1
"""Stands for the turn at which the values that a cell had before were written."""


class Version(NamedTuple):
    """The first of `ranks` has it after the turn `written`. The others need it from `wanted` on."""

    written: int
    wanted: int
    ranks: list[int]


def history(lattice: Lattice, cell: Cell, lines: list[Line]) -> list[Version]:
    """The first version, those that leave their ranks, and the last. Empty if no tile touches the cell."""
    if not lines:
        return []
    writers = [line for line in lines if not line.reads]
    if _are_entangled(writers, lines):
        lines = [point for line in lines for point in lattice.points(line)]
    lines.sort()
    if writers:
        holder = min(writers).rank
    else:  # Lines of readers often start on the same ranks, which must not keep them all.
        readers = lattice.passed(lines[0])
        holder = readers[sum(cell) % len(readers)]
    versions, written, wanted, ranks = [], INITIAL, None, [holder]
    for line in lines:
        if (passed := lattice.passed(line)) != ranks[:1]:
            turn = line.second if line.first == written else line.first
            wanted = turn if wanted is None else min(wanted, turn)
            ranks += passed
        if not line.reads:
            if written == INITIAL or wanted is not None:
                versions.append(Version(written, wanted or 0, list(dict.fromkeys(ranks))))
            written, wanted, ranks = max(written, line.last), None, [line.rank]
    return [*versions, Version(written, wanted or 0, list(dict.fromkeys(ranks)))]


def _are_entangled(writers: list[Line], lines: list[Line]) -> bool:
    """Whether the cell is written during a line that involves another rank, so that lines are too coarse."""
    for writer in writers:
        if writer.dim != STEP and writer.length > 1:
            return True
        for line in lines if writer.length > 1 else (line for line in lines if line.length > 1):
            apart = line.rank != writer.rank or (line.dim != STEP and line.length > 1)
            if apart and line.first < writer.last and writer.first < line.last:
                return True
    return False
