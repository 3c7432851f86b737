"""All the hooks that a twin calls. Those here serve whole statements, attributes and calls."""

from __future__ import annotations

import ast
import functools
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import MISSING
from functools import partial
from types import FunctionType, MemberDescriptorType, MethodType, ModuleType, SimpleNamespace
from typing import Any, ClassVar

import numpy as np

from hpfpy_runtime.calls import (
    callbacks,
    callees,
    handover,
    lookup,
    mirrors,
    substitutes,
    walks,
)
from hpfpy_runtime.calls.callees import CONTAINERS, Manner
from hpfpy_runtime.calls.gates import MAX_DEPTH
from hpfpy_runtime.calls.handover import ATOMS
from hpfpy_runtime.calls.lookup import OPAQUE, UNBOUND
from hpfpy_runtime.calls.looping import LoopHooks
from hpfpy_runtime.calls.routines import PATIENCE, Routine, known_routine, routine_of
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.shortcuts import MISSED
from hpfpy_runtime.calls.stretches import HOOK_WORK
from hpfpy_runtime.calls.walks import Walk
from hpfpy_runtime.data import memory
from hpfpy_runtime.rewriting import sources

_FACTS = frozenset({"shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags"})
_VIEWS = frozenset({"T", "mT", "real", "imag", "base"})
_PLAIN = frozenset({np.ndarray, *CONTAINERS})


class _Keys:
    def __getitem__(self, key: Any) -> Any:
        return key


class Hooks(LoopHooks):
    key = _Keys()
    tried: ClassVar[set[str]] = set()
    """The names of the functions that generator expressions call as they are, unless they are `wanted`."""
    declare: Callable[[FunctionType], Any]
    """For a module: makes a compiled function of one that a .hpy file defines."""

    def anything(self, position: int) -> None:
        """A step that was not taken apart can reach whatever it names."""
        step, frame = self.routine.steps.nodes[position], sys._getframe(1)
        parts: list[Any] = [step]
        if isinstance(step, ast.FunctionDef):
            parts = [*step.decorator_list, *step.args.defaults, *filter(None, step.args.kw_defaults)]
        elif isinstance(step, ast.Match):
            parts = [step.subject, *(p for case in step.cases for p in (case.pattern, case.guard) if p)]
        elif isinstance(step, ast.Assign) and isinstance(step.value, ast.Lambda):
            parts = [step.value.args]
        if parts == [step]:
            self.unseen(position, frame, only_scopes=True)
        nodes = [node for part in parts for node in ast.walk(part)]
        names = {node.id for node in nodes if isinstance(node, ast.Name)}
        if names or isinstance(step, ast.Import | ast.ImportFrom):
            variables = frame.f_locals
            values = [variables.get(name, frame.f_globals.get(name)) for name in names]
            self.hand(position, Manner.UNKNOWN, values, "builtins")
            self.pending = None
            if sys.version_info < (3, 13):
                variables.clear()

    def deleted(self, position: int) -> None:
        self.pending = None
        mirrors.sweep()

    def decorated(self, function: Any) -> Any:
        handover.keep([function])
        return function

    def compiled(self, position: int, function: FunctionType) -> Any:
        return self.declare(function)

    def execute(self, position: int) -> None:
        """Run a statement that only the top level of a module may hold."""
        module = ast.Module([self.routine.steps.nodes[position]], [])
        flags = self.routine.code.co_flags & sources.FUTURES
        names, annotators = self.function.__globals__, self.routine.annotators
        earlier = names.get("__annotate__")
        exec(compile(module, self.routine.unit.file, "exec", flags, True), names)
        if names.get("__annotate__") is not earlier:  # Python 3.14 has deferred this statement's annotation.
            annotators[position] = names["__annotate__"]
            names["__annotate__"] = lambda how: {k: v for f in annotators.values() for k, v in f(how).items()}

    def importing(self, position: int) -> AbstractContextManager[None]:
        """SciPy's imports leave no garbage, and looking for it would take a tenth of their time."""
        return memory.without_collection()

    # Attributes and calls, which are prepared here and made by the twin.

    def attribute(self, position: int, base: Any, name: str) -> Any:
        self.pending, kind = None, type(base)
        if kind is np.ndarray:
            if name not in _FACTS and name not in _VIEWS:
                self.hand(position, Manner.UNKNOWN, [base])
        elif kind in (ModuleType, super) or isinstance(base, type) or lookup.is_record(base):
            found = lookup.attribute(base, name)
            if type(found) in CONTAINERS and kind is ModuleType and not sources.is_users(base):
                handover.keep([found])
            if type(found) is property and not isinstance(base, type) and found.fget is not None:
                return self.call(position, found.fget, base)
            if found is OPAQUE or (found is UNBOUND and hasattr(kind, "__getattr__")):
                self.hand(position, Manner.UNKNOWN, [base], "builtins")
        elif kind not in ATOMS and kind not in CONTAINERS and not lookup.is_part_of_sparse(base, name):
            self.hand(position, Manner.READS, [base], "builtins")
        return partial(getattr, base, name)

    def store_attribute(self, position: int, base: Any, name: str, value: Any) -> Any:
        is_plain = (type(base) is ModuleType and sources.is_users(base)) or lookup.is_record(base)
        member = lookup.of_class(type(base), name) if is_plain else None
        if type(member) is property and member.fset and lookup.QUESTIONS["settable"](base, None):
            return self.call(position, member.fset, base, value)
        if not is_plain or not lookup.is_plain_store(base, name):
            manner = Manner.WRITES if type(base) is np.ndarray else Manner.UNKNOWN
            self.hand(position, manner, [base, value], "builtins")
            self.pending = None
        return partial(setattr, base, name, value)

    def method(self, position: int, base: Any, name: str, /, *args: Any, **keywords: Any) -> Any:
        is_plain = type(base) in _PLAIN
        callee = getattr(base, name) if is_plain else self.attribute(position, base, name)()
        return self.call(position, callee, *args, **keywords)

    def call(self, position: int, callee: Any, /, *args: Any, **keywords: Any) -> Any:
        self.pending = self.instance = None
        session.balance -= HOOK_WORK
        kind = type(callee)
        if kind is MethodType and _is_users(callee.__func__):
            return self.call(position, callee.__func__, callee.__self__, *args, **keywords)
        if kind is functools.partial:
            return self.call(position, callee.func, *callee.args, *args, **(callee.keywords | keywords))
        if _is_users(callee):
            if (twin := self._twin_of(position, callee, args, keywords)) is not None:
                return partial(twin, *args, **keywords)
        elif kind is type and sources.is_users(callee) or callee is SimpleNamespace or _is_abstract(callee):
            if (prepared := self._construct(position, callee, args, keywords)) is not None:
                return prepared
        elif lookup.is_record(callee) and _is_users(method := lookup.of_class(kind, "__call__")):
            return self.call(position, method, callee, *args, **keywords)
        return self.foreign(position, callee, args, keywords) if callable(callee) else callee

    def _twin_of(self, position: int, callee: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        function = lookup.original(callee)
        routine, is_declared = routine_of(function), function is not callee
        if is_declared and not self.declared:
            callee.announce(args, keywords)
        if routine is None or routine.twin is None or (routine.is_generator and not session.is_script):
            return None
        if self.depth >= MAX_DEPTH:
            handover.everything()
            return function
        # What other callers have taught, as with single numbers, need not hold for this one's arrays.
        is_new = (self.routine, position) not in routine.callers
        routine.callers.add((self.routine, position))
        if routine.leads and not self.routine.leads:
            self.lead()
        if routine.shortcut and (result := routine.shortcut.call(function, args, keywords)) is not MISSED:
            return lambda *args, **keywords: result
        if is_resting := not is_new and self.rests(routine):
            handover.keep([function])  # It may give away the functions that it makes.
        if is_resting and (routine.is_generator or not routine.leads):
            return function
        if routine.is_generator:  # Any code may resume it.
            handover.keep([function, *args, *keywords.values()])
        hooks = self.inner(routine, function, callee.options if is_declared and not self.declared else None)
        hooks.caller, hooks.probes = self, self.probes or is_new
        return hooks.twin(plain=is_resting)

    def rests(self, routine: Routine) -> bool:
        """Whether this call should run as plain Python."""
        site = routine.calls
        if self.probes:
            routine.entries.calm = 0
            return False
        if not routine.gains and session.mirrors and not handover.has_privacy():
            mirrors.sweep()
        if not routine.gains and self._is_local() and handover.is_idle():
            # Its rest holds up nothing, so what its callers gain is no reason for its hooks.
            site.balance, site.credit = session.balance + HOOK_WORK, 0
        if site.resting > 1 and session.balance <= site.balance and handover.is_idle():
            site.resting, site.balance = site.resting - 1, session.balance
            return True
        return bool(site.burst(session.balance))

    def _construct(self, position: int, kind: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Make an instance of a user's class so that its arguments stay private, if that can be done."""
        start = lookup.of_class(kind, "__init__")
        if hasattr(kind, "__del__"):
            return None
        if kind.__new__ is object.__new__ and _is_users(start) and routine_of(lookup.original(start)):
            instance = object.__new__(kind)
            prepared = self.call(position, start, instance, *args, **keywords)
            self.instance = position, instance
            return prepared
        is_fields = issubclass(kind, tuple) and "_fields" in vars(kind)
        only_holds = kind is SimpleNamespace or is_fields or (_is_users(start) and _is_plain_dataclass(kind))
        return partial(kind, *args, **keywords) if only_holds else None

    def foreign(self, position: int, callee: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """Prepare a call of code that we did not rewrite."""
        if (callee is enumerate or callee is zip) and position in self.routine.walking:
            if (walk := walks.made_by(callee, args, keywords)) is not None:
                return lambda: walk
            args = tuple([iter(arg) if type(arg) is Walk else arg for arg in args])
        if (substitute := substitutes.instead_of(self, callee, args, keywords)) is not None:
            return substitute
        callee = lookup.original(callee)
        manner = callees.classify(callee, args, keywords)
        if manner is not Manner.HOLDS:
            self.hand(position, manner, _operands(callee, args, keywords), home := callees.home(callee))
            if session.is_script and callbacks.calls_back(callee, home, keywords):
                first = next((k for k, arg in enumerate(args) if callable(arg)), -1)  # Others may be `args`.
                args = tuple(
                    [self._called_back(position, a) if k == first else a for k, a in enumerate(args)]
                )
                keywords |= {
                    k: self._called_back(position, arg) for k, arg in keywords.items() if k != "args"
                }
            if home.startswith("scipy"):
                return self.solver(position, callee, *args, **keywords)
        return partial(callee, *args, **keywords)

    def reentered(self, position: int, callee: Any, name: str) -> Any:
        """What a generator expression calls in place of the file's function of that name."""
        function = callbacks.function_in(callee)
        routine = function and known_routine(function)
        if function is None or (routine and (routine.calls.calm >= PATIENCE or routine.is_generator)):
            self.tried.add(name)
        is_ours = session.is_script and not (session.plain or session.busy)
        return self._called_back(position, callee) if is_ours else callee

    def _called_back(self, position: int, value: Any) -> Any:
        function = callbacks.function_in(value)
        routine = function and routine_of(function)
        if routine is None or not self.may_enter(routine):
            return value
        if routine.leads and not self.routine.leads:
            self.lead()
        if routine.calls.resting > 1 and self.rests(routine):
            way = self.diverted(position, value)
            return value if way is value else callbacks.StandIn(value, way)
        if self.pending is not None:  # The solver's time is no longer that of code which is not compiled.
            self.pending = self.pending._replace(obstacle=None)
        hooks = self.inner(self.routine, self.function)
        hooks.caller = self.caller
        return callbacks.StandIn(value, partial(hooks._call_back, position, routine, value))

    def _call_back(
        self, position: int, routine: Routine, callback: Any, /, *args: Any, **keywords: Any
    ) -> Any:
        is_bound = type(callback) is MethodType
        function, given = (callback.__func__, (callback.__self__, *args)) if is_bound else (callback, args)
        shortcut = routine.shortcut if type(function) is FunctionType else None
        if shortcut and shortcut.is_ready and not session.mirrors:
            result = shortcut.call(function, given, keywords)
            if result is not MISSED:
                return result
        handover.keep([callback, *args, *keywords.values()])
        try:
            result = self.call(position, callback, *args, **keywords)()
            handover.keep([result])
            return result
        finally:
            handover.publish()


def _operands(callee: Any, args: Iterable[Any], keywords: Mapping[str, Any]) -> list[Any]:
    owner = getattr(callee, "__self__", None)
    if owner is not None and not isinstance(owner, ModuleType) and not isinstance(callee, MethodType):
        callee = owner
    elif handover.is_library_code(callee):
        callee = None
    elif callee is print and sys.stdout is not sys.__stdout__:
        callee = sys.stdout
    return [callee, *args, *keywords.values()]


def _is_users(callee: Any) -> bool:
    return sources.is_users(callee) if type(callee) is FunctionType else hasattr(type(callee), "is_compiled")


def _is_abstract(callee: Any) -> bool:
    return type(callee).__name__ == "ABCMeta" and sources.is_users(callee)


def _is_plain_dataclass(kind: Any) -> bool:
    """Whether making one runs none of the user's code."""
    fields = vars(kind).get("__dataclass_fields__")
    if fields is None or hasattr(kind, "__post_init__") or kind.__new__ is not object.__new__:
        return False
    members = (type(lookup.of_class(kind, name)) for name in fields)
    return (
        kind.__setattr__ is object.__setattr__
        and all(field.default_factory in (MISSING, list, dict, set) for field in fields.values())
        and all(member is MemberDescriptorType or not hasattr(member, "__set__") for member in members)
    )
