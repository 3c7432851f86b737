"""Picking one option for each of many variables, so that a sum of costs over few variables each is least.

This is dynamic programming by variable elimination. On a chain it is the recurrence of Kennedy and Kremer,
and a loop's back edge adds one variable to each table. It is exact while no table outgrows `MAX_TABLE`.
Past that it is greedy, as Anderson and Lam are: the costs that matter least are set aside.
"""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_TABLE = 4096


@dataclass(frozen=True, eq=False)
class Factor:
    """A cost for each combination of the options of some distinct `variables`, in exact integers."""

    variables: tuple[int, ...]
    table: NDArray[Any]

    @staticmethod
    def of(variables: tuple[int, ...], costs: Any) -> "Factor":
        return Factor(variables, np.array(costs, dtype=object))

    def over(self, variables: tuple[int, ...]) -> NDArray[Any]:
        """The table, minimized over what is not among `variables`, with an axis for each that is."""
        others = tuple(k for k, variable in enumerate(self.variables) if variable not in variables)
        kept = [variable for variable in self.variables if variable in variables]
        table = np.asarray(self.table.min(axis=others) if others else self.table, dtype=object)
        table = table.transpose([kept.index(variable) for variable in variables if variable in kept])
        return np.expand_dims(table, [k for k, variable in enumerate(variables) if variable not in kept])


@dataclass(frozen=True)
class Selection:
    """`regrets[v][k]` is how much the least total cost rises if variable v must take option k."""

    choices: list[int]
    regrets: list[list[int]]
    exact: bool


def select(sizes: Sequence[int], factors: Sequence[Factor]) -> Selection:
    """Variable v has `sizes[v]` options. Ties go to earlier options."""
    touching: list[dict[Factor, None]] = [{} for _ in sizes]
    for given in factors:
        open_ = tuple(variable for variable in given.variables if sizes[variable] > 1)
        factor = Factor(open_, given.over(open_))
        for variable in factor.variables:
            touching[variable][factor] = None

    def scope(variable: int, among: Any) -> tuple[int, ...]:
        return tuple(dict.fromkeys([variable, *(other for factor in among for other in factor.variables)]))

    def width(variable: int, among: Any) -> int:
        return math.prod(sizes[other] for other in scope(variable, among))

    buckets: dict[int, tuple[Factor, Factor]] = {}
    parents: dict[Factor, int] = {}
    exact = True
    waiting = sorted((width(v, touching[v]), -v) for v in range(len(sizes)))
    while waiting:
        expected, variable = heapq.heappop(waiting)
        variable = -variable
        if variable in buckets or expected != width(variable, touching[variable]):
            continue
        present, kept = list(touching[variable]), list[Factor]()
        for factor in sorted(present, key=lambda f: f.table.min() - f.table.max()):
            if expected <= MAX_TABLE or width(variable, [*kept, factor]) <= MAX_TABLE:
                kept.append(factor)
                parents[factor] = variable
            for other in factor.variables:
                del touching[other][factor]
        exact &= len(kept) == len(present)
        variables = scope(variable, kept)
        total = sum((f.over(variables) for f in kept), np.zeros([sizes[v] for v in variables], dtype=object))
        message = Factor(variables[1:], np.asarray(total.min(axis=0), dtype=object))
        buckets[variable] = Factor(variables, total), message
        for other in message.variables:
            touching[other][message] = None
        for other in scope(variable, present)[1:]:
            heapq.heappush(waiting, (width(other, touching[other]), -other))
    return Selection(*_decide(buckets, parents), exact)


def _decide(
    buckets: dict[int, tuple[Factor, Factor]], parents: dict[Factor, int]
) -> tuple[list[int], list[list[int]]]:
    """Go back through the eliminations, giving each table the costs of everything outside it."""
    choices = [0] * len(buckets)
    regrets: list[list[int]] = [[] for _ in buckets]
    beliefs: dict[int, Factor] = {}
    for variable, (own, message) in reversed(buckets.items()):
        row: tuple[slice | int, ...] = (slice(None), *(choices[other] for other in message.variables))
        given = own.table[row]
        choices[variable] = int(given.argmin())
        table = own.table
        if message in parents:
            table = table + (beliefs[parents[message]].over(message.variables) - message.table)
        beliefs[variable] = Factor(own.variables, table)
        least = beliefs[variable].over((variable,))
        regrets[variable] = (least - least.min()).tolist()
    return choices, regrets
