"""The gates before a twin's steps, where a stretch takes over if there is one and it pays."""

from __future__ import annotations

import ast
import ctypes
import operator
import sys
from collections.abc import Iterator, Mapping
from types import CellType, FrameType, FunctionType
from typing import Any, ClassVar, Self

from hpfpy_runtime.calls import (
    handover,
    reports,
    shortcuts,
    solo,
    stretches,
    tracebacks,
    versions,
)
from hpfpy_runtime.calls.inputs import Inputs
from hpfpy_runtime.calls.routines import MAX_CREDIT, PATIENCE, PORTABLE, Routine
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.shortcuts import Shortcut
from hpfpy_runtime.calls.stretches import GATE_WORK, READ_WORK
from hpfpy_runtime.calls.versions import Exit, Options, Request, Version
from hpfpy_runtime.data import trace
from hpfpy_runtime.job import floating
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.rewriting.twins import CELLS, HOOKS

MAX_DEPTH = 32
"""Deeper calls are plain Python. Those of twins take C's stack, and may take more of Python's too."""


def assign(frame: FrameType, variables: dict[str, Any]) -> None:
    frame.f_locals.update(variables)
    if sys.version_info < (3, 13):
        ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)


class Gates:
    """One activation of the twin of `function`.

    The function is `declared` if the user asked for it, or for its caller, to be compiled. At an `entry`
    from outside, work is compiled however little it is. `burst_of` has the position of the latest `while`
    loop to run as plain Python, with the number of its turns and what is left of them. While it
    `probes`, every gate looks and no call rests. Its `depth` counts the twins around it.
    """

    burst_of: tuple[int, int, Iterator[int]] | None = None
    caller: Gates | None = None
    depth = 0
    probes = False
    wanted: ClassVar[set[str]] = set()
    """The names of the functions whose twins or shortcuts are worth calling from a resting loop."""

    def __init__(
        self, routine: Routine, function: FunctionType, options: Options, declared: bool, entry: bool = False
    ) -> None:
        self.routine, self.function, self.options = routine, function, options
        self.declared, self.entry = declared, entry
        self.stopped: tuple[int, reports.Obstacle] | None = None
        self.looping: list[int] = []  # The heads of the loops that may be running, from the outermost.

    def inner(self, routine: Routine, function: FunctionType, options: Options | None = None) -> Self:
        """For a call that this activation makes. With `options`, the callee is declared."""
        hooks = type(self)(routine, function, options or self.options, self.declared or bool(options))
        hooks.depth = self.depth + 1
        return hooks

    def twin(self, plain: bool = False) -> FunctionType:
        code, function = self.routine.plain_twin if plain else self.routine.twin, self.function
        assert code is not None
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        cells[HOOKS] = CellType(self)
        closure = tuple([cells[name] for name in code.co_freevars])
        twin = FunctionType(code, function.__globals__, function.__name__, function.__defaults__, closure)
        twin.__kwdefaults__, twin.__qualname__ = function.__kwdefaults__, function.__qualname__
        return twin

    def threshold(self, position: int) -> int:
        """The least work that is worth compiling at a step."""
        world = worlds.current()
        if world.force_parallel or (self.entry and position not in self.routine.repeated):
            return 0
        first = (
            0 if self.declared else stretches.COMPILING_WORK if world.size == 1 else stretches.SPREADING_WORK
        )
        return max(stretches.MIN_WORK, int(first - self.routine.sites[position].work))

    def version(self, position: int, found: Inputs) -> Version:
        """The version for a step, whose reads `found` then holds."""
        routine, threshold, known = self.routine, self.threshold(position), self.versions(position)
        if (version := stretches.find(known, found, threshold)) is not None:
            return version
        site = routine.sites[position]
        if (
            threshold
            and not self.declared
            and sum([v.size for v in known]) > stretches.FREE_SIZE + site.work / stretches.SIZE_WORK
        ):
            site.work += site.latest
            found.restart()
            return Version((), max(known, key=lambda other: other.size).exits, lambda: True)
        request = Request(
            routine.unit,
            routine.address,
            position,
            found,
            self.options,
            threshold,
            session.stepwise,
            is_declared=self.declared,
            is_verified=worlds.flag("HPFPY_VERIFY"),
            is_local=self._is_local(),
            is_alone=worlds.current().size == 1 and session.rehearsal is None,
        )
        return stretches.obtain(known, request)

    def _is_local(self) -> bool:
        return (
            not trace.recordings if worlds.current().size == 1 else not self.declared and solo.is_possible()
        )

    def versions(self, position: int) -> list[Version]:
        key = (position, self.options.disable, self.options.cpu, session.stepwise, worlds.current().size == 1)
        known = self.routine.sites[key].versions
        if not known and not session.stepwise and not worlds.flag("HPFPY_VERIFY"):
            known += versions.from_build(self.routine.unit, self.routine.address, position, self.options)
        return known

    def gate(self, position: int) -> tuple[int, float]:
        """Run the stretch that starts here, if there is one. Return where Python, and then gates, go on."""
        if session.busy or session.plain:
            return position, position + 1
        if (site := self.routine.sites[position]).unasked and not session.mirrors and not self.probes:
            site.unasked -= 1
            gates, self.stopped = site.answer
            return gates
        if floating.raises():
            reason = "NumPy is set to raise or report floating-point errors"
            return self._stop(position, Exit(position, reason=reason, intended=True))
        frame = sys._getframe(1)
        variables = frame.f_locals
        found, session.busy = Inputs(self.function, variables, _cells(variables)), True
        try:
            return self._pass(position, found, frame)
        except Exception as error:
            tracebacks.locate(error, frame, self.routine.node)
            raise
        finally:
            found.restart()  # The compiler's garbage may refer to it for a while.
            session.busy = False
            if sys.version_info < (3, 13):
                variables.clear()  # This copy of the variables would keep their old values alive.
            while session.postponed:
                session.postponed.pop(0)()

    def _pass(self, position: int, found: Inputs, frame: FrameType) -> tuple[int, float]:
        threshold = self.threshold(position)
        if self.burst_of and self.burst_of[0] == position:
            # A loop that has lasted for a whole burst will probably last as long again.
            (_, count, left), self.burst_of = self.burst_of, None
            found.longer = 1 if operator.length_hint(left) else max(count / stretches.UNKNOWN_TRIPS, 1)
        version = stretches.find(self.versions(position), found, threshold) or self.version(position, found)
        work = stretches.work_of(version, found)
        site = self.routine.sites[position]
        if not position:
            self.offer_shortcut(version, work)
        is_resting = bool(threshold) and stretches.is_resting(version)
        session.balance -= GATE_WORK + READ_WORK * len(version.inputs)
        is_forced = worlds.current().force_parallel
        gain = stretches.gain(version, work)
        is_gainful = gain > 0 or is_forced
        if not is_resting and version.work and is_gainful:
            self._credit(MAX_CREDIT / (1 - PORTABLE) if is_forced else gain)
            turns = (
                stretches.UNKNOWN_TRIPS if position in self.routine.open_ended and found.longer == 1 else 1
            )
            site.latest = max(work / turns, stretches.MIN_WORK)
            site.work += site.latest
        if threshold > stretches.SPREADING_WORK and version.work and stretches.is_resident(version, found):
            site.work += stretches.COMPILING_WORK / PATIENCE
        pays = stretches.outruns_hooks(version, found, work) or stretches.is_worthwhile(
            version, found, work, threshold
        )
        if is_resting or version.run is None or not pays:
            at, until = self._stop(position, min(version.exits, key=lambda taken: taken.position))
            gates = (
                at,
                until if is_resting or not version.work else self._reconsidered(position, until, version),
            )
            has_loop = any(position <= head < until for head in self.routine.heads)
            if threshold and not is_gainful and not has_loop:
                site.decline(gates, self.stopped)
            else:
                site.declined = 0
            return gates
        site.declined = 0
        session.balance += 0 if is_gainful else gain
        try:
            taken, values = self.run(version, found, position)
        except Exception as error:
            if not version.gives_way(error, self.declared) and not stretches.is_repeated(
                version, found, error
            ):
                raise
            return position, position + 1
        if taken.is_side and is_gainful and not is_forced:  # The rest of the loop is credited when it runs.
            self._credit(min(stretches.gain(version, version.spent) - gain, 0))
        if variables := stretches.store(taken, values, found.values):
            assign(frame, variables)
        if session.finalizes:
            handover.publish()
        return self._stop(taken.position, taken)

    def _credit(self, gain: float) -> None:
        """Resting loops may call this function's twin, and so get most of the gain without their hooks."""
        session.balance += gain
        if not self._is_local():
            return
        session.portable += gain * PORTABLE
        self.routine.portable += gain * PORTABLE
        hooks: Gates | None = self
        while hooks is not None:
            if hooks.routine.entries.calm < PATIENCE:
                hooks.routine.gains = True
                self.wanted.add(hooks.routine.code.co_name)
            hooks = hooks.caller

    def offer_shortcut(self, version: Version, work: float) -> None:
        """Count the calls from now on, if this version of that much work is all of one."""
        routine, node = self.routine, self.routine.node
        if routine.shortcut or isinstance(node, ast.Module) or routine.is_generator or versions.built:
            return
        done = min(version.spent or work, work)  # A loop that ends on a test may take few of its turns.
        if shortcuts.pays(version, done) and shortcuts.is_possible() and routine.only_returns(version):
            usual = self.versions(0)
            routine.shortcut = Shortcut(routine.unit, node, routine.returns, self.options, usual, done)
            routine.shortcut.most *= work / done
            self.lead()

    def lead(self) -> None:
        """Have resting code find its way to a shortcut, through this function and its callers."""
        hooks: Gates | None = self
        while hooks is not None:
            hooks.routine.leads = True
            self.wanted.add(hooks.routine.code.co_name)
            hooks = hooks.caller

    def _reconsidered(self, position: int, until: int, version: Version) -> float:
        """Where gates open again after too little work: at each turn of a loop that may run for long."""
        loops = self.routine.open_ended
        if position in loops and until >= loops[position]:
            return loops[position] - 0.5  # Past its last step, and yet within it.
        return min(
            [until, *(head for head in (self.routine.heads if version.guesses else loops) if head > position)]
        )

    def run(self, version: Version, found: Inputs, position: int) -> tuple[Exit, list[Any]]:
        if observer := session.observer:
            return observer(self, version, found, position)  # type: ignore[no-any-return]
        run = solo.run if solo.pays(version, found) else stretches.run
        return run(version, found, self.options.disable)

    def _stop(self, at: int, taken: Exit) -> tuple[int, int]:
        if not taken.reason:
            return at, taken.position + taken.repeats
        self.routine.latest = self.routine.obstacle(taken.position, taken.reason, taken.intended)
        self.stopped = (taken.position, self.routine.latest)
        return at, taken.position + 1


def _cells(variables: Mapping[str, Any]) -> dict[int, str] | None:
    if (holder := variables.get(CELLS)) is None:
        return None
    return dict(zip(map(id, holder.__closure__), holder.__code__.co_freevars, strict=True))
