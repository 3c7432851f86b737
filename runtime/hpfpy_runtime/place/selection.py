"""Picking one option for each of many variables, so that a sum of costs over few variables each is least.

This is dynamic programming by variable elimination. On a chain it is the recurrence of Kennedy and Kremer,
and a loop's back edge adds one variable to each table. It is exact while no table outgrows `MAX_TABLE`.
Past that it is greedy, as Anderson and Lam are: the costs that matter least are set aside, and then each
variable in turn takes the option that is best beside the others'.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_TABLE = 1 << 16
MAX_SWEEPS = 8


@dataclass(frozen=True, eq=False)
class Factor:
    """A cost for each combination of the options of some distinct `variables`."""

    variables: tuple[int, ...]
    table: NDArray[np.float64]

    @staticmethod
    def of(variables: tuple[int, ...], seconds: Any) -> Factor:
        """In whole nanoseconds, whose sums are exact, so that equal costs tie."""
        return Factor(variables, np.round(1e9 * np.asarray(seconds, float)))

    def over(self, variables: tuple[int, ...]) -> NDArray[np.float64]:
        """The table, minimized over what is not among `variables`, with an axis for each that is."""
        others = tuple(k for k, variable in enumerate(self.variables) if variable not in variables)
        kept = [variable for variable in self.variables if variable in variables]
        table = np.asarray(self.table.min(axis=others) if others else self.table)
        table = table.transpose([kept.index(variable) for variable in variables if variable in kept])
        return table[*(slice(None) if variable in kept else None for variable in variables), ...]

    def given(self, choices: Sequence[int], free: int) -> NDArray[np.float64]:
        """The cost of each option of one variable."""
        index: list[Any] = [
            slice(None) if variable == free else choices[variable] for variable in self.variables
        ]
        return np.asarray(self.table[tuple(index)])


def select(sizes: Sequence[int], factors: Sequence[Factor]) -> list[int]:
    """The option of each variable v, which has `sizes[v]`. Ties go to earlier options."""
    touching: list[dict[Factor, None]] = [{} for _ in sizes]
    for given in factors:
        open_ = tuple(variable for variable in given.variables if sizes[variable] > 1)
        factor = Factor(open_, given.over(open_))
        for variable in factor.variables:
            touching[variable][factor] = None
    original = [list(own) for own in touching]

    def scope(variable: int, among: Iterable[Factor]) -> tuple[int, ...]:
        return tuple(dict.fromkeys([variable, *(other for factor in among for other in factor.variables)]))

    def width(variable: int, among: Iterable[Factor]) -> int:
        return math.prod(sizes[other] for other in scope(variable, among))

    totals: dict[int, Factor] = {}
    exact = True
    waiting = sorted((width(v, touching[v]), -v) for v in range(len(sizes)))
    while waiting:
        expected, variable = heapq.heappop(waiting)
        variable = -variable
        if variable in totals or expected != width(variable, touching[variable]):
            continue
        present = kept = list(touching[variable])
        if expected > MAX_TABLE:
            exact, kept = False, []
            for factor in sorted(present, key=lambda f: f.table.min() - f.table.max()):
                kept += [factor] if width(variable, [*kept, factor]) <= MAX_TABLE else []
        for factor in present:
            for other in factor.variables:
                del touching[other][factor]
        variables = scope(variable, kept)
        total = sum((f.over(variables) for f in kept), np.zeros([sizes[v] for v in variables]))
        totals[variable], message = Factor(variables, total), Factor(variables[1:], total.min(axis=0))
        for other in message.variables:
            touching[other][message] = None
        for other in scope(variable, present)[1:]:
            heapq.heappush(waiting, (width(other, touching[other]), -other))
    choices = [0] * len(sizes)
    for variable, factor in reversed(totals.items()):
        choices[variable] = int(factor.given(choices, variable).argmin())
    for _ in range(0 if exact else MAX_SWEEPS):
        before = list(choices)
        for variable, own in enumerate(original):
            choices[variable] = int(np.argmin(sum(factor.given(choices, variable) for factor in own)))
        if choices == before:
            break
    return choices
