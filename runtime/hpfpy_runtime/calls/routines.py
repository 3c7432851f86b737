"""A function or a module's body as the runtime knows it: its steps, its twin, and where stretches start."""

from __future__ import annotations

import ast
import inspect
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache as remembered
from functools import cached_property, partial
from types import CodeType, FunctionType
from typing import Any

from hpfpy_runtime.calls import handover, mirrors, reports
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.shortcuts import Shortcut
from hpfpy_runtime.calls.versions import Version
from hpfpy_runtime.job import cache
from hpfpy_runtime.rewriting import sources, steps, twins
from hpfpy_runtime.rewriting.control import SCOPES, own_nodes

PATIENCE = 8
"""After this many turns in which stretches saved less than hooks cost, a loop or function begins to run as
plain Python."""

MAX_CREDIT = 3_000_000
"""The most that earlier turns can have saved for later ones, in operations."""

FADING = 0.75
"""The share of a debt that the next turn inherits."""

PORTABLE = 0.9
"""The share of a function's gain that a resting loop gets. It loses the queue from one call to the next."""

LONGEST_BURST, MAX_UNASKED, MIN_SIZE = 16384, 32, 16
BYTES_PER_TURN = 20_000
"""What could be gathered in the time that the hooks of a short turn take. A byte costs about an operation."""


@dataclass(slots=True)
class Site:
    """A step at which stretches start. A loop has been `calm` for so many turns since its `credit` ran out.
    That is as of that `balance`.

    `work` is what Python has done from here that a stretch would have done faster, and `latest` the part of
    the last visit. The gate has `declined` so many times in a row to run anything, and gives that `answer` to
    its next `unasked` visits. After a long burst, what a loop's gates and calls have found `is_stale`: its
    arrays may have grown since.
    """

    versions: list[Version] = field(default_factory=list)
    work: float = 0
    latest: float = 0
    calm: int = 0
    balance: float = 0
    credit: float = 0
    resting: int = 0
    is_stale: bool = False
    sizes: dict[str, int] = field(default_factory=dict)
    declined: int = 0
    unasked: int = 0
    answer: tuple[tuple[int, float], tuple[int, reports.Obstacle] | None] = (0, 0), None

    def decline(self, gates: tuple[int, float], stopped: tuple[int, reports.Obstacle] | None) -> None:
        """Python is always right, so a gate that keeps leaving the work to it need look only now and then."""
        self.declined += 1
        self.unasked, self.answer = min(self.declined // PATIENCE, MAX_UNASKED), (gates, stopped)

    def _book(self, gain: float) -> None:
        """A debt fades, but lasts long enough that a small gain now and then does not end a rest."""
        carried = self.credit if self.credit > 0 else max(self.credit, -MAX_CREDIT) * FADING
        self.credit = min(carried + gain, MAX_CREDIT)

    def has_grown(self, sizes: dict[str, int]) -> bool:
        """Whether any has doubled since it was noted, as in a study of ever finer grids."""
        grown = {name: n for name, n in sizes.items() if n >= 2 * self.sizes.get(name, MIN_SIZE)}
        self.sizes |= grown
        return bool(grown) and self.calm >= PATIENCE

    def forgive(self) -> None:
        self.credit = 0

    def repays(self, gain: float) -> bool:
        """Whether calls from resting loops should go on to the twin, of which the latest had this gain."""
        self._book(gain)
        self.calm = 0 if self.credit > 0 else self.calm + 1
        return self.calm < PATIENCE

    def burst(self, balance: float, left: int | None = None) -> int:
        """How many of the turns `left` to take as plain Python, for which all arrays are then current.

        Hooks make Python many times slower, so they are left out where stretches do not make up for them.
        """
        loss, self.balance = self.balance - balance, balance
        self._book(-loss)
        if self.credit > 0 or self.resting:
            self.calm, self.resting = self.calm * (self.credit <= 0), 0
            return 0
        self.calm += 1
        if self.calm < PATIENCE:
            return 0
        apart = mirrors.bytes_apart()
        # A short loop that was calm on small arrays must not gather large ones.
        turns = self.calm if left is None else min(self.calm, left)
        if apart > turns * max(loss, BYTES_PER_TURN) or (apart and 4 * apart > reports.gather_limit()):
            return 0
        handover.everything()
        self.resting = min(self.calm, LONGEST_BURST)
        self.calm += self.resting
        return self.resting


class Routine:
    """`calls` is the site that stands for calls from twins, and `entries` for those from resting loops.

    Its own stretches have made so much of the session's `portable` gain. It `gains` if they or those of its
    callees have, and it `leads` to a `shortcut` if it has one or calls what does.
    """

    def __init__(self, unit: sources.Unit, node: steps.Routine, code: CodeType) -> None:
        self.unit, self.node, self.code = unit, node, code
        self.address = sources.address(node)
        self.is_module = isinstance(node, ast.Module)
        self.is_generator = bool(code.co_flags & inspect.CO_GENERATOR)
        self.sites: dict[Any, Site] = defaultdict(Site)
        self.calls, self.entries, self.portable = Site(), Site(), 0.0
        self.callers: set[tuple[Routine, int]] = set()
        self.shortcut: Shortcut | None = None
        self.gains = self.leads = False
        self.annotators: dict[int, Any] = {}
        self.latest: reports.Obstacle | None = None

    @property
    def balance(self) -> float:
        """What the hooks of its loops are measured by."""
        return session.balance - session.portable + self.portable

    @cached_property
    def steps(self) -> steps.Steps:
        return steps.Steps(self.node)

    @cached_property
    def repeated(self) -> frozenset[int]:
        """The positions of the steps in loops, their heads included."""
        loops = (step for step in self.steps.nodes if isinstance(step, ast.For | ast.While))
        return frozenset(k for loop in loops for k in range(self.steps.positions[loop], self.steps.end(loop)))

    @cached_property
    def heads(self) -> frozenset[int]:
        loops = (step for step in self.steps.nodes if isinstance(step, ast.For | ast.While))
        return frozenset(self.steps.positions[loop] for loop in loops)

    @cached_property
    def open_ended(self) -> dict[int, int]:
        """Where each `while` loop begins and ends. No estimate of work knows how long it runs."""
        loops = (step for step in self.steps.nodes if isinstance(step, ast.While))
        return {self.steps.positions[loop]: self.steps.end(loop) for loop in loops}

    @cached_property
    def walking(self) -> frozenset[int]:
        """The positions of the calls of `enumerate` and `zip` whose results only a `for` loop sees."""
        pending = [s.iter for s in self.steps.origins.values() if isinstance(s, ast.For)]
        spans = set()
        for node in pending:  # grows while it is read
            if isinstance(node, ast.Call) and getattr(node.func, "id", "") in _WALKERS - self.unit.bound:
                spans.add(_span(node))
                pending += node.args
        calls = ((k, getattr(step, "value", None)) for step, k in self.steps.positions.items())
        return frozenset(k for k, call in calls if isinstance(call, ast.Call) and _span(call) in spans)

    @cached_property
    def returns(self) -> frozenset[int]:
        return frozenset(k for step, k in self.steps.positions.items() if isinstance(step, ast.Return))

    @remembered  # noqa: B019  (routines live as long as the process)
    def named(self, position: int, only_scopes: bool) -> frozenset[str]:
        """The variables and attributes in a step, or in just the functions and classes inside it."""
        step = self.steps.nodes[position]
        roots = [node for node in own_nodes(step) if isinstance(node, SCOPES)] if only_scopes else [step]
        nodes = (node for root in roots for node in ast.walk(root))
        return frozenset(getattr(node, "id", getattr(node, "attr", "")) for node in nodes) - {""}

    def only_returns(self, version: Version) -> bool:
        """Whether the version ends the call, if only by raising an error."""
        ends = [self.steps.origins[self.steps.nodes[taken.position]] for taken in version.exits]
        pairs = zip(version.exits, ends, strict=True)
        return any(taken.position in self.returns for taken in version.exits) and all(
            taken.position in self.returns or isinstance(end, ast.Raise | ast.Assert) for taken, end in pairs
        )

    @cached_property
    def sees_its_caller(self) -> bool:
        """Whether it warns or logs in its caller's name."""
        return any(isinstance(n, ast.keyword) and n.arg == "stacklevel" for n in ast.walk(self.node))

    @cached_property
    def sees_its_frame(self) -> bool:
        """Whether it asks for its own variables, among which it would find ours."""
        calls = (n for n in own_nodes(*self.steps.body) if isinstance(n, ast.Call))
        least = {"locals": 1, "vars": 1, "dir": 1, "eval": 2, "exec": 2}
        return any(len(call.args) < least.get(getattr(call.func, "id", ""), 0) for call in calls)

    @cached_property
    def twin(self) -> CodeType | None:
        """None if the function must run as it is."""
        try:
            if self.sees_its_frame and not self.is_module:
                return None
            around = self.unit.class_around(self.node)
            wrapped = self.unit.file.lower().endswith(".hpy") and self.is_module
            make = partial(
                twins.twin_code, self.node, self.steps, self.code, around, self.unit.defined, wrapped
            )
            if not session.is_script:
                return make()
            code, unit = self.code, self.unit
            facts = (unit.file, unit.digest, self.address, code.co_qualname, code.co_freevars, code.co_flags)
            return cache.byte_code(ascii((*facts, twins.identity())), make)
        except (RecursionError, SyntaxError):  # It nests more deeply than Python allows.
            return None

    @cached_property
    def plain_twin(self) -> CodeType:
        around = self.unit.class_around(self.node)
        return twins.twin_code(self.node, self.steps, self.code, around, self.unit.defined, plain=True)

    @cached_property
    def traced_twin(self) -> CodeType:
        around = self.unit.class_around(self.node)
        return twins.twin_code(self.node, self.steps, self.code, around, traced=True)

    def obstacle(self, position: int, reason: str, intended: bool = False) -> reports.Obstacle:
        return reports.Obstacle(self.unit.file, self.steps.nodes[position].lineno, reason, intended)


_WALKERS = {"enumerate", "zip"}


def _span(node: ast.expr) -> tuple[int | None, ...]:
    return node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


_routines: dict[int, tuple[CodeType, Routine | None]] = {}


def routine_of(function: FunctionType) -> Routine | None:
    """None if there is no source that the function was compiled from."""
    code = function.__code__
    if (known := _routines.get(id(code))) is None:
        found = sources.find(function)
        known = _routines[id(code)] = (code, found and Routine(*found, code))
    return known[1]


def known_routine(function: FunctionType) -> Routine | None:
    """Only if it has been asked for before."""
    return _routines.get(id(function.__code__), (None, None))[1]
