"""Compiled functions as users call them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import sys
import threading
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MethodType
from typing import Any

import numpy as np

from hpfpy_runtime.calls import (
    arguments,
    controller,
    handover,
    mirrors,
    profiling,
    reports,
    solo,
    spmd,
    stretches,
    tracebacks,
    verify,
    versions,
)
from hpfpy_runtime.calls.arguments import Declared
from hpfpy_runtime.calls.hooks import Hooks
from hpfpy_runtime.calls.inputs import Inputs
from hpfpy_runtime.calls.routines import Routine, known_routine, routine_of
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.shortcuts import MISSED
from hpfpy_runtime.calls.survey import Survey
from hpfpy_runtime.calls.versions import Options, Version
from hpfpy_runtime.job import agreement, floating
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.rewriting.steps import RESULT

# Like the compiler, it is called upon if it is there.
EXPLAINER = "hpfpy.report.interactive"

_distributing: list[None] = []


@contextlib.contextmanager
def distributed() -> Iterator[None]:
    """Inside the block, compiled functions return DistArrays even if they are given none."""
    _distributing.append(None)
    try:
        yield
    finally:
        _distributing.pop()


@functools.cache
def observers() -> frozenset[str]:
    return frozenset(filter(worlds.flag, ("HPFPY_VERIFY", "HPFPY_PROFILE", "HPFPY_EXPLAIN")))


def explaining(then: Any) -> Any:
    """An observer that explains each stretch of a script before its first run."""
    return importlib.import_module(EXPLAINER).Commentary(then)


class Function:
    """Where every rank runs the program, calls are collective. `python` is the function as it was written."""

    is_compiled = True

    def __init__(
        self, python: FunctionType, options: Options, types: Mapping[str, Declared] | None = None
    ) -> None:
        self.python, self.options, self.types, self.__name__ = python, options, types, python.__name__
        functools.update_wrapper(self, python)
        self._well_typed: object = None
        self._explained = False
        self._latest: tuple[worlds.World, CodeType, Version] | None = None
        routine_of(python)  # Its file may be edited before the first call.

    def __repr__(self) -> str:
        return f"<compiled function {self.python.__qualname__}>"

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> str:
        return self.python.__qualname__

    @property
    def __defaults__(self) -> tuple[Any, ...] | None:
        return self.python.__defaults__

    @__defaults__.setter
    def __defaults__(self, defaults: tuple[Any, ...] | None) -> None:
        self.python.__defaults__ = defaults

    @property
    def __annotations__(self) -> dict[str, Any]:
        return self.python.__annotations__

    @__annotations__.setter
    def __annotations__(self, annotations: dict[str, Any]) -> None:
        self.python.__annotations__ = annotations

    @property
    def signature(self) -> inspect.Signature:
        """Without annotations, which Python 3.14 would evaluate, and which may name what is undefined."""
        python = self.python
        bare = FunctionType(python.__code__, {}, None, python.__defaults__, python.__closure__)
        bare.__kwdefaults__ = python.__kwdefaults__
        return inspect.signature(bare)

    @property
    def parameters(self) -> tuple[str, ...]:
        return tuple(self.signature.parameters)

    def bind(self, args: tuple[Any, ...], keywords: Mapping[str, Any]) -> dict[str, Any]:
        """A value for each parameter."""
        code = self.python.__code__
        is_plain = not code.co_kwonlyargcount and not code.co_flags & (
            inspect.CO_VARARGS | inspect.CO_VARKEYWORDS
        )
        if is_plain and len(args) == code.co_argcount and not keywords:
            return dict(zip(code.co_varnames, args, strict=False))
        try:
            bound = self.signature.bind(*args, **keywords)
        except TypeError as error:
            raise TypeError(f"{self.__name__}({', '.join(self.parameters)}): {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)

    def explain(self, *args: Any, **keywords: Any) -> Any:
        """Line by line, how a call with these arguments would run: text to print, which has the figures too.

        No array is changed and nothing is sent. `ranks=P` asks about another number of ranks than this job's.
        """
        ranks = None if "ranks" in self.parameters else keywords.pop("ranks", None)
        return importlib.import_module(EXPLAINER).explain(self, self.bind(args, keywords), ranks)

    def announce(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """What comes before a call from a script."""
        if self.types or "HPFPY_EXPLAIN" in observers():
            self._check(variables := self.bind(args, keywords))
            self._show(variables)

    def _check(self, variables: Mapping[str, Any]) -> None:
        if self.types:
            form = [
                (type(v), getattr(v, "dtype", None), getattr(v, "shape", None)) for v in variables.values()
            ]
            if form != self._well_typed:
                arguments.check_types(self.__name__, self.types, variables)
                self._well_typed = form

    def _show(self, variables: dict[str, Any]) -> None:
        if "HPFPY_EXPLAIN" in observers() and not self._explained and worlds.current().rank == 0:
            self._explained = True
            # The call itself reports its mistakes, on every rank.
            with contextlib.suppress(Exception):
                print(importlib.import_module(EXPLAINER).explain(self, variables), file=sys.stderr)

    def __call__(*args: Any, **keywords: Any) -> Any:
        self: Function = args[0]
        if session.plain or session.busy or (not session.depth and _is_bystander()):
            return self.python(*args[1:], **keywords)
        if (result := self._by_shortcut(args[1:], keywords)) is not MISSED:
            return result
        variables = self.bind(args[1:], keywords)
        if not observers() or session.depth:
            return self.run(variables)
        self._show(variables)
        session.observer = verify.checked if "HPFPY_VERIFY" in observers() else None
        with profiling.profiled(self.python) if "HPFPY_PROFILE" in observers() else contextlib.nullcontext():
            return self.run(variables)

    def _by_shortcut(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        routine = known_routine(self.python)
        if routine is None or routine.shortcut is None or _distributing or observers():
            return MISSED
        if self.types:
            self._check(self.bind(args, keywords))
        return routine.shortcut.call(self.python, args, keywords)

    def run(self, variables: dict[str, Any], hooks_class: type[Hooks] = Hooks) -> Any:
        """Call with a value for each parameter."""
        session.depth += 1
        try:
            if session.depth > 1:
                return self._call_back(self._hooks(hooks_class, entry=False), variables)
            return self._enter(hooks_class, variables)
        finally:
            session.depth -= 1

    def _hooks(self, kind: type[Hooks], entry: bool) -> Hooks | None:
        routine = routine_of(self.python)
        return kind(routine, self.python, self.options, True, entry) if routine else None

    def _call_back(self, hooks: Hooks | None, variables: dict[str, Any]) -> Any:
        """A call by code that we did not rewrite, which rewritten code has called."""
        handover.keep([self.python, *variables.values()])
        try:
            result = self._through_python(hooks, variables)
            handover.keep([result])
            return result
        finally:
            handover.publish()

    def _enter(self, hooks_class: type[Hooks], variables: dict[str, Any]) -> Any:
        """A call that is one stretch runs on every rank directly. Any other has a controller. Collective."""
        world, found = worlds.current(), Inputs(self.python, variables)
        try:
            version = self._as_before(world, found) or self._whole(world, found, hooks_class)
            if version is not None:
                try:
                    taken, values = stretches.run(version, found, self.options.disable, bool(_distributing))
                except Exception as error:
                    if not self._gives_way(version, found, error):
                        raise
                else:
                    return stretches.store(taken, values, found.values)[RESULT]
        finally:
            checksums = found.checksums
            del found
            stretches.finish()
        together = world.size > 1 and world.comm is not None
        survey = Survey(self.python, variables, compares=together, checksums=checksums)
        if together:
            arguments.require_same(world, self._call, survey.facts, variables)

        def through_python() -> Any:
            # The caller holds the arguments, but not the arrays that stand for its DistArrays.
            handover.keep([self.python, *(v for v in variables.values() if type(v) is not np.ndarray)])
            return self._through_python(self._hooks(hooks_class, entry=True), variables)

        return spmd.call(survey, variables, through_python, bool(_distributing))

    @property
    def _call(self) -> str:
        return f"{self.__name__}(){' under rt.distributed()' if _distributing else ''}"

    def _as_before(self, world: worlds.World, found: Inputs) -> Version | None:
        """The version that was all of the last call, if it suits this one too. Collective."""
        if self._latest is None or not found.may_lend or floating.raises():
            return None
        before, code, version = self._latest
        if before is not world or code is not self.python.__code__ or version.run is None:
            return None
        if not stretches.suits(version, found, 0):
            return None
        if world.size > 1:
            arguments.compare(world, self._call, version, found)
        if self.types:
            self._check(found.variables)
        return version

    def _whole(self, world: worlds.World, found: Inputs, hooks_class: type[Hooks]) -> Version | None:
        """A version that is all of the call, if there is one. Collective."""
        hooks = self._hooks(hooks_class, entry=True)
        if hooks is not None and (not _has_twin(hooks.routine) or session.observer or floating.raises()):
            hooks = None
        together = world.size > 1 and world.comm is not None
        version = self._agree(hooks, found, world) if together else None
        self._check(found.variables)
        if hooks is not None and not together:
            version = hooks.version(0, found)
        if hooks is None or version is None or not _is_whole(version, hooks.routine):
            return None
        if together and version.largest is not None:
            is_for_one = world.comm.bcast(not _distributing and solo.would_pay(version, found))
            return None if is_for_one else version
        if session.rehearsal is None:
            self._latest = world, self.python.__code__, version
            hooks.offer_shortcut(version, stretches.work_of(version, found))
        return version

    def _gives_way(self, version: Version, found: Inputs, error: Exception) -> bool:
        """Whether Python should make the call after all. If not, the error gets its line."""
        is_repeated = worlds.current().size == 1 and stretches.is_repeated(version, found, error)
        if version.gives_way(error, is_declared=True) or is_repeated:
            return True
        routine = routine_of(self.python)
        assert routine is not None
        tracebacks.locate(error, None, routine.node)
        return False

    def _agree(self, hooks: Hooks | None, found: Inputs, world: worlds.World) -> Version | None:
        """The first stretch's version, once it is certain that all ranks have the same inputs for it."""
        # Kept by world, so that its ranks miss together.
        known: list[Version] = world.caches.setdefault((Function, hooks and hooks.routine, self.options), [])
        call, version = self._call, stretches.find(known, found, 0)
        if version is None:
            arguments.compare(world, call, None, found)
            if hooks is None:
                return None
            with agreement.shared_errors(world):
                artifact = hooks.version(0, found).artifact if world.rank == 0 else None
            if (artifact := world.comm.bcast(artifact)) is None:
                return None
            version, found.merges = versions.spread(artifact), 0
            mirrors.sweep()  # Compiling has left rank 0 others, and ranks must end theirs in one order.
            if agreement.any_rank(world, call, not stretches.suits(version, found, 0)):
                return None  # It needs merged mirrors, or the inputs differ, as the survey will tell.
            known.append(version)
        arguments.compare(world, call, version, found)
        return version

    def _through_python(self, hooks: Hooks | None, variables: dict[str, Any]) -> Any:
        function = self.python
        if hooks is None or not _has_twin(hooks.routine):
            self._report(hooks, variables)
            handover.everything()
        elif not hooks.rests(hooks.routine):
            function = hooks.twin()
        bound = inspect.BoundArguments(self.signature, variables)
        return function(*bound.args, **bound.kwargs)

    def _report(self, hooks: Hooks | None, variables: dict[str, Any]) -> None:
        """Say why none of the function is compiled."""
        code = self.python.__code__
        reason = "its source is not available, or has changed since it was defined"
        if hooks is not None:
            reason = "it is a generator" if hooks.routine.is_generator else "it asks for its own variables"
        obstacle = reports.Obstacle(
            code.co_filename, code.co_firstlineno, f"`{self.__name__}`: {reason}", False
        )
        strict = self.options.strict or worlds.flag("HPFPY_STRICT")
        reports.interpreted(obstacle, handover.reach(variables.values()).arrays, strict, warn=True)


def _is_bystander() -> bool:
    """Whether this is another thread than the one that the other ranks listen to."""
    return controller.is_in_charge() and threading.current_thread() is not threading.main_thread()


def _has_twin(routine: Routine) -> bool:
    return not routine.is_generator and not routine.sees_its_frame and routine.twin is not None


def _is_whole(version: Version, routine: Routine) -> bool:
    """Whether the stretch is all of the call."""
    return version.run is not None and all(taken.position in routine.returns for taken in version.exits)
