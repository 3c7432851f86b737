"""What `explain` says of the decomposition: regions, their equations and grids, and what merging saved."""

import os

from hpfpy.decomposition import equations
from hpfpy.ir.nodes import Decide
from hpfpy.ir.walk import statements
from hpfpy.report.explanation import Merged, Report, report
from hpfpy.report.loops import BUDGET
from hpfpy.report.rehearsal import Rehearsal
from hpfpy_runtime.machine.cost import Machine


def explained(rehearsal: Rehearsal, machine: Machine, budget: float = BUDGET) -> Report:
    """The report, with its regions, and beside it that of a second dry run in which nothing is merged."""
    found = report(rehearsal, machine, budget)
    program = (s for compiled in rehearsal.compiled for s in statements(compiled.function.body))
    for system in (
        system for s in program if isinstance(s, Decide) for system in equations.systems(s.segment)
    ):
        places = {(os.path.basename(span.file), span.line) for span in system.nests}
        lines = [line for line in found.lines if (line.file, line.line) in places]
        if any(line.runs for line in lines):
            grids = list(dict.fromkeys(grid for line in lines for grid in line.grids))
            numbers = [line.line for line in lines]
            found.regions.append(
                Merged(numbers, len(system.nests), system.equations, system.solutions, grids)
            )
    if found.regions and machine.size > 1 and "merge" not in rehearsal.function.options.disable:
        found.unmerged = report(rehearsal, machine, budget / 4, merges=False)
    return found
