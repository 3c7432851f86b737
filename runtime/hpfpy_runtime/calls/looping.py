"""The hooks of a twin's loops, which advance them and let them rest."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from hpfpy_runtime.calls import (
    callbacks,
    callees,
    handover,
    lookup,
    reports,
    walks,
)
from hpfpy_runtime.calls.callees import Manner
from hpfpy_runtime.calls.gates import MAX_DEPTH, Gates
from hpfpy_runtime.calls.operands import Handover, OperandHooks
from hpfpy_runtime.calls.routines import MAX_UNASKED, PATIENCE, Routine, known_routine
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.shortcuts import MISSED
from hpfpy_runtime.calls.stretches import HOOK_WORK
from hpfpy_runtime.calls.walks import Walk
from hpfpy_runtime.rewriting.twins import SOLVERS

_END = object()

UNSEEN_TURNS = 256


class _Cursor:
    """An iteration in progress over `source`. If it is `plain`, advancing it only moves references."""

    __slots__ = ("iterator", "plain", "source")

    def __init__(self, source: Any) -> None:
        self.source = source
        self.plain = callees.is_structure(source) or (type(source) is np.ndarray and source.ndim > 1)
        self.iterator = itertools.chain(source)  # Once exhausted, the source is not asked again.


class LoopHooks(OperandHooks):
    def burst(self, position: int, cursor: Any) -> tuple[Any, Any]:
        """The items for some iterations as plain Python, if they are due, and the cursor after them."""
        if self.pending is not None:
            self.made(position, None)
        routine = self.routine
        if type(cursor) not in (range, Walk, _Cursor, type(None)) or (
            routine.is_module and routine.sees_its_frame
        ):
            return None, cursor
        site, looping = routine.sites[position], self.looping
        while looping and looping[-1] > position:
            looping.pop()
        self.probes, site.is_stale = site.is_stale or (self.probes and position not in looping), False
        positions = cursor.positions if type(cursor) is Walk else cursor
        left = len(positions[: site.calm + 1]) if type(positions) is range else None
        if position not in looping:  # What was gained before the loop began does not pay for its hooks.
            looping.append(position)
            site.balance = routine.balance
            # It may have larger arrays than the last time, so a long burst begins only after a look.
            self.probes |= (site.calm if left is None else left) > UNSEEN_TURNS and site.calm > UNSEEN_TURNS
            self.probes |= site.has_grown(self._sizes(position, sys._getframe(1)))
            if self.probes and site.calm >= PATIENCE:
                site.forgive()
                return None, cursor
        if not (count := site.burst(routine.balance, left)):
            return None, cursor
        site.is_stale = (count if left is None else left) > MAX_UNASKED
        self.unseen(position, sys._getframe(1), only_scopes=False)
        self.pending = Handover(Manner.HOLDS, (), (), routine.latest, reports.clock())
        if type(cursor) is range:
            return cursor[:count], cursor[count:]
        if type(cursor) is Walk:
            return iter(cursor.cut(slice(count))), cursor.cut(slice(count, None))
        if cursor is None:
            self.burst_of = position, count, iter(range(count))
            return self.burst_of[2], None
        return itertools.islice(cursor.iterator, count), cursor

    def _sizes(self, position: int, frame: FrameType) -> dict[str, int]:
        """The integers that a loop names, and the sizes of its arrays."""
        variables, sizes = frame.f_locals, dict[str, int]()
        for name in self.routine.named(position, False):
            value: Any = variables.get(name, frame.f_globals.get(name))
            if type(value) in (int, np.ndarray):
                sizes[name] = getattr(value, "size", value)
        if sys.version_info < (3, 13):
            variables.clear()
        return sizes

    def diverted(self, position: int, callee: Any) -> Any:
        """What a burst calls in place of one of the file's functions."""
        function: Any = callee.__func__ if type(callee) is MethodType else callee
        routine = known_routine(function) if type(function) is FunctionType else None
        if routine is None or not (routine.gains or routine.leads) or not self.may_enter(routine):
            return callee
        way = (
            partial(self._shortened, routine, function) if routine.shortcut else self._way(routine, function)
        )
        return way if function is callee else MethodType(way, callee.__self__)

    def may_enter(self, routine: Routine) -> bool:
        """Whether frames of ours may come between the function and its caller."""
        return not (routine.is_generator or routine.sees_its_caller) and self.depth < MAX_DEPTH

    def _way(self, routine: Routine, function: FunctionType) -> Callable[..., Any]:
        hooks = self.inner(routine, function)
        return partial(self._enter, routine, hooks) if routine.gains else hooks.twin(plain=True)

    def _shortened(self, routine: Routine, function: FunctionType, /, *args: Any, **keywords: Any) -> Any:
        assert routine.shortcut is not None
        result = routine.shortcut.call(function, args, keywords)
        return self._way(routine, function)(*args, **keywords) if result is MISSED else result

    def passed(self, position: int, value: Any, callee: Any, *attributes: str) -> Any:
        """What a burst gives to a function in place of one of the file's."""
        for name in attributes:
            callee = vars(callee).get(name) if type(callee) is ModuleType else None
        if type(value) in (FunctionType, MethodType) and callbacks.is_solver(callee):
            return callbacks.StandIn(value, self.diverted(position, value))
        return value

    def solver(self, position: int, callee: Any, /, *args: Any, **keywords: Any) -> Callable[[], Any]:
        """Prepare a call of what may be one of the twins' `SOLVERS`."""
        home = callee.__globals__.get("__package__") if type(callee) is FunctionType else None
        if home not in SOLVERS.values():
            return partial(callee, *args, **keywords) if callable(callee) else callee
        if session.is_script and callee is lookup.exported("scipy.integrate", "solve_ivp"):
            from hpfpy_runtime.calls import integration

            self.lead()
            callee = partial(integration.solve, self.options, callee)
        elif callee is lookup.exported("scipy.sparse.linalg", "spsolve") and len(args) == 2 and not keywords:
            from hpfpy_runtime.library import banded

            if (solution := banded.solve(*args)) is not None:
                self.lead()
                return lambda: solution
        return partial(callee, *args, **keywords)

    def _enter(self, routine: Routine, hooks: Gates, /, *args: Any, **keywords: Any) -> Any:
        """The loop's own balance and time are left as they were, and all arrays current."""
        before, start = (session.balance, session.portable), reports.clock()
        try:
            return hooks.twin()(*args, **keywords)
        finally:
            handover.everything()
            if not routine.entries.repays(session.balance - before[0] - HOOK_WORK):
                routine.gains = False
                if not routine.leads:
                    self.wanted.discard(routine.code.co_name)
            session.balance, session.portable = before
            reports.excuse(start)

    def cursor(self, position: int, iterable: Any) -> Any:
        walk = walks.over(iterable) if type(iterable) is np.ndarray else None
        return iterable if walk is None else walk

    def advance(self, position: int, cursor: Any) -> tuple[Any, Any]:
        """The next item and the cursor after it, which is None at the end."""
        if type(cursor) is range:
            return (cursor[0], cursor[1:]) if cursor else (None, None)
        if type(cursor) is Walk:
            if session.mirrors:
                self.shown(position, *cursor.vectors())
            return (cursor.first(), cursor.cut(slice(1, None))) if cursor.positions else (None, None)
        if type(cursor) is not _Cursor:
            self.iterated(position, cursor)
            cursor = _Cursor(cursor)
        if not cursor.plain:
            self.iterated(position, cursor.source)
        balance, item = session.balance, next(cursor.iterator, _END)
        if self.pending is not None and session.balance != balance:  # A generator's twin accounts for itself.
            self.pending = self.pending._replace(obstacle=None)
        return (None, None) if item is _END else (self.made(position, item), cursor)

    def left(self, position: int, cursor: Any) -> None:
        """Let go of an unfinished iterator, whose `finally` may then run."""
        if type(cursor) is _Cursor and not cursor.plain:
            self.iterated(position, cursor.source)
            self.pending = None
            del cursor.source, cursor.iterator
            handover.prune()
