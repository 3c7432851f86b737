"""The hooks that a twin calls, which see each value that it hands to other code."""

from __future__ import annotations

import ast
import functools
import itertools
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.calls import (
    callbacks,
    callees,
    controller,
    handover,
    lookup,
    mirrors,
    reports,
    streams,
    substitutes,
    walks,
)
from hpfpy_runtime.calls.callees import CONTAINERS, Manner
from hpfpy_runtime.calls.gates import Gates
from hpfpy_runtime.calls.geometry import owner_of
from hpfpy_runtime.calls.handover import ATOMS
from hpfpy_runtime.calls.lookup import OPAQUE, UNBOUND
from hpfpy_runtime.calls.routines import MAX_CREDIT, MAX_UNASKED, Routine, routine_of
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.stretches import HOOK_WORK, PUBLISH_WORK, READ_WORK
from hpfpy_runtime.calls.walks import Walk
from hpfpy_runtime.data import trace
from hpfpy_runtime.job import threads
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.rewriting import sources

_FACTS = frozenset({"shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides", "flags"})
_VIEWS = frozenset({"T", "mT", "real", "imag", "base"})
_BASIC = (int, slice, type(None), type(...), np.int64, np.int32)
_STORES = ("h5py", "zarr")
_ONLY_READING = (Manner.READS, Manner.SHOWS)
_TAME = (*_ONLY_READING, Manner.WRITES)
_PLAIN = frozenset({np.ndarray, *CONTAINERS})
_END = object()


class _Handover(NamedTuple):
    """Other code has had the `values`, and the `arrays` in them, since the time `start`."""

    manner: Manner
    values: Sequence[Any]
    arrays: Sequence[Any]
    obstacle: reports.Obstacle | None
    start: float


class _Cursor:
    """An iteration in progress over `source`. If it is `plain`, advancing it only moves references."""

    __slots__ = ("iterator", "plain", "source")

    def __init__(self, source: Any) -> None:
        self.source = source
        self.plain = callees.is_structure(source) or (type(source) is np.ndarray and source.ndim > 1)
        self.iterator = itertools.chain(source)  # Once exhausted, the source is not asked again.


LIBRARY_BYTES = 256 << 10
"""A library that gets this much from the controller may use the cores of the ranks that wait for it."""


class _Keys:
    def __getitem__(self, key: Any) -> Any:
        return key


class Hooks(Gates):
    """Each hook is first given the position of its step.

    `pending` is the hand-over in progress, and `instance` the step and object of a running `__init__`.
    """

    key = _Keys()
    declare: Callable[[FunctionType], Any]
    """For a module: makes a compiled function of one that a .hpy file defines."""

    pending: _Handover | None = None
    instance: tuple[int, Any] | None = None

    # Loops.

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
        if position not in looping:  # What was gained before the loop began does not pay for its hooks.
            looping.append(position)
            site.balance = routine.balance
        positions = cursor.positions if type(cursor) is Walk else cursor
        left = len(positions[: site.calm + 1]) if type(positions) is range else None
        if not (count := site.burst(routine.balance, left)):
            return None, cursor
        site.is_stale = (count if left is None else left) > MAX_UNASKED
        self.pending = _Handover(Manner.HOLDS, (), (), routine.latest, time.perf_counter())
        if type(cursor) is range:
            return cursor[:count], cursor[count:]
        if type(cursor) is Walk:
            return iter(cursor.cut(slice(count))), cursor.cut(slice(count, None))
        if cursor is None:
            self.burst_of = position, count, iter(range(count))
            return self.burst_of[2], None
        return itertools.islice(cursor.iterator, count), cursor

    def diverted(self, position: int, callee: Any) -> Any:
        """What a burst calls in place of one of the file's functions."""
        function: Any = callee.__func__ if type(callee) is MethodType else callee
        bound = () if function is callee else (callee.__self__,)
        routine = routine_of(function) if type(function) is FunctionType and _is_users(function) else None
        if routine is None or routine.twin is None or routine.is_generator:
            return callee
        return partial(
            self._enter, routine, type(self)(routine, function, self.options, self.declared), *bound
        )

    def _enter(self, routine: Routine, hooks: Hooks, /, *args: Any, **keywords: Any) -> Any:
        """The loop's own balance and time are left as they were, and all arrays current."""
        before, start = (session.balance, session.portable), time.perf_counter()
        try:
            return hooks.twin()(*args, **keywords)
        finally:
            handover.everything()
            if not routine.entries.repays(session.balance - before[0] - HOOK_WORK):
                self.wanted.discard(routine.code.co_name)
            session.balance, session.portable = before
            if self.pending is not None:
                self.pending = self.pending._replace(start=self.pending.start + time.perf_counter() - start)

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
        item = next(cursor.iterator, _END)
        return (None, None) if item is _END else (self.made(position, item), cursor)

    # Hand-overs.

    def hand(self, position: int, manner: Manner, values: Sequence[Any], home: str = "numpy") -> None:
        """Prepare for code from the module `home`, which treats the values in that manner."""
        if manner is Manner.HOLDS:
            return
        obstacle = self.stopped[1] if self.stopped and self.stopped[0] == position else None
        found = handover.reach(values)
        session.balance -= HOOK_WORK + READ_WORK * found.count
        if obstacle is not None and manner is not Manner.SHOWS and found.arrays:
            self.report(obstacle, found, home)
        if found.users_code or found.unknown_code or manner not in _TAME:
            manner = _prepare_for_more(manner, values, found)
        handover.lend(found, manner in _ONLY_READING)
        if found.arrays or manner is Manner.UNKNOWN or home.startswith(("numpy", "scipy", "h5py", "zarr")):
            if found.arrays and (home.startswith("scipy") or controller.is_in_charge()):
                _lend_cores(found, home)
            self.pending = _Handover(manner, values, found.arrays, obstacle, time.perf_counter())

    def report(self, obstacle: reports.Obstacle, found: handover.Reach, home: str) -> None:
        strict = self.declared and (self.options.strict or worlds.flag("HPFPY_STRICT"))
        is_interpreted = reports.interpreted(obstacle, found.arrays, strict, self.is_warned(found, home))
        if is_interpreted and (self.declared or trace.recordings):  # Hooks go on counting these.
            session.balance += MAX_CREDIT

    def is_warned(self, found: handover.Reach, home: str) -> bool:
        """Only computing could be written in a way that is compiled."""
        return self.declared and (
            self.options.strict or found.users_code or home.startswith(("numpy", "scipy"))
        )

    def made(self, position: int, result: Any) -> Any:
        """The result of a step, once it is known who else may have it."""
        if self.instance is not None and self.instance[0] == position:  # Or its `__init__` has raised.
            if result is not None:
                raise TypeError(f"__init__() should return None, not {type(result).__name__!r}")
            result, self.instance = self.instance[1], None
        if self.pending is None:
            return result
        (manner, values, arrays, obstacle, start), self.pending = self.pending, None
        if obstacle is not None:
            reports.seconds[obstacle] += (spent := time.perf_counter() - start)
            if trace.recordings:
                trace.emit(trace.Interval("interpreted", obstacle.file, obstacle.line, start, spent))
        if type(result) in ATOMS:
            return result
        parts = result if type(result) is tuple else (result,)
        if manner is Manner.UNKNOWN:
            handover.keep(parts)
        elif type(result) is not np.ndarray and not all(type(p) in ATOMS or _is_plain(p) for p in parts):
            handover.keep([value for value in values if type(value) is np.ndarray])  # It may hold them.
        elif manner is not Manner.HOLDS:
            given = [id(array if array.base is None else owner_of(array)) for array in arrays]
            for part in parts:
                if (
                    type(part) is np.ndarray
                    and (owner := owner_of(part)).base is None
                    and id(owner) not in given
                ):
                    handover.own(owner)
        return result

    def read(self, position: int, *values: Any) -> None:
        self.pending = None
        if not ATOMS.issuperset(map(type, values)):
            self.hand(position, Manner.READS, values)

    def shown(self, position: int, *values: Any) -> None:
        self.hand(position, Manner.SHOWS, values, "builtins")
        self.pending = None

    def tested(self, position: int, value: Any) -> Any:
        if type(value) not in ATOMS and type(value) not in CONTAINERS:
            self.shown(position, value)
        return value

    def iterated(self, position: int, value: Any) -> None:
        self.pending = None
        if not callees.is_structure(value) and not (type(value) is np.ndarray and value.ndim > 1):
            self.hand(position, Manner.SHOWS, [value], "builtins")

    def update(self, position: int, target: Any, operand: Any) -> None:
        if type(target) not in ATOMS and not (type(target) in CONTAINERS and callees.is_structure(operand)):
            self.hand(position, Manner.WRITES, [target])
            self.stopped = None
        if type(target) not in CONTAINERS or not callees.is_structure(operand):
            self.read(position, operand)
        self.pending = None

    def item(self, position: int, base: Any, key: Any) -> Any:
        """Prepare for `base[key]`, and return what to subscript."""
        self.pending = None
        keys = key if type(key) is tuple else (key,)
        if type(base) in CONTAINERS:
            self.read(position, key)
        elif type(base) is not np.ndarray or not all(type(part) in _BASIC for part in keys):
            if handover.package(type(base)) in _STORES and (read := streams.reader(base, key)):
                return streams.Streamed(read)
            if type(base) not in ATOMS:
                self.hand(position, Manner.READS, [base, key], type(base).__module__)
        elif session.mirrors and len(keys) == base.ndim:
            pairs = zip(keys, base.shape, strict=True)
            if all(isinstance(k, int | np.integer) and -n <= k < n for k, n in pairs):
                handover.show(base[(*keys, ...)])
        return base

    def store_item(self, position: int, base: Any, key: Any, value: Any) -> Any:
        """Prepare for `base[key] = value`, and return what to subscript."""
        if type(base) in CONTAINERS:
            self.read(position, key)
        elif handover.package(type(base)) in _STORES and (write := streams.writer(base, key, value)):
            base = streams.Streamed(write)
        else:
            self.hand(position, Manner.WRITES, [base], type(base).__module__)
            is_known = isinstance(base, np.ndarray) or handover.package(type(base)) in _STORES
            self.hand(position, Manner.READS if is_known else Manner.UNKNOWN, [value, key], "builtins")
        self.pending = None
        return base

    def managed(self, position: int, manager: Any) -> None:
        if type(manager) is not np.errstate:
            self.hand(position, Manner.WRITES, [manager], "builtins")
            self.pending = None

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

    # Attributes and calls, which are prepared here and made by the twin.

    def attribute(self, position: int, base: Any, name: str) -> Any:
        self.pending, kind = None, type(base)
        if kind is np.ndarray:
            if name not in _FACTS and name not in _VIEWS:
                self.hand(position, Manner.UNKNOWN, [base])
        elif kind in (ModuleType, super) or isinstance(base, type) or lookup.is_record(base):
            found = lookup.attribute(base, name)
            if type(found) is property and not isinstance(base, type) and found.fget is not None:
                return self.call(position, found.fget, base)
            if found is OPAQUE or (found is UNBOUND and hasattr(kind, "__getattr__")):
                self.hand(position, Manner.UNKNOWN, [base], "builtins")
        elif kind not in ATOMS and kind not in CONTAINERS and not lookup.is_part_of_sparse(base, name):
            self.hand(position, Manner.READS, [base], "builtins")
        return partial(getattr, base, name)

    def store_attribute(self, position: int, base: Any, name: str, value: Any) -> Any:
        is_plain = type(base) is ModuleType or lookup.is_record(base)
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
            if (twin := self._twin_of(callee, args, keywords)) is not None:
                return partial(twin, *args, **keywords)
        elif kind is type and sources.is_users(callee) or callee is SimpleNamespace or _is_abstract(callee):
            if (prepared := self._construct(position, callee, args, keywords)) is not None:
                return prepared
        elif lookup.is_record(callee) and _is_users(method := lookup.of_class(kind, "__call__")):
            return self.call(position, method, callee, *args, **keywords)
        return self.foreign(position, callee, args, keywords) if callable(callee) else callee

    def _twin_of(self, callee: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        function = lookup.original(callee)
        routine, is_declared = routine_of(function), function is not callee
        if is_declared and not self.declared:
            callee.announce(args, keywords)
        if routine is None or routine.twin is None or (routine.is_generator and not session.is_script):
            return None
        if self.rests(routine):
            return function
        if routine.is_generator:  # Any code may resume it.
            handover.keep([function, *args, *keywords.values()])
        options = callee.options if is_declared and not self.declared else self.options
        hooks = type(self)(routine, function, options, self.declared or is_declared)
        hooks.caller, hooks.probes = self, self.probes
        return hooks.twin()

    def rests(self, routine: Routine) -> bool:
        """Whether this call should run as plain Python."""
        site = routine.calls
        if self.probes:
            routine.entries.calm = 0
            return False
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
        is_data = "__dataclass_fields__" in vars(kind) and not hasattr(kind, "__post_init__")
        is_data = is_data and _is_users(start) and kind.__setattr__ is object.__setattr__
        return partial(kind, *args, **keywords) if kind is SimpleNamespace or is_fields or is_data else None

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
                args = tuple([self._called_back(position, arg) for arg in args])
                keywords |= {
                    k: self._called_back(position, arg) for k, arg in keywords.items() if k != "args"
                }
        return partial(callee, *args, **keywords)

    def _called_back(self, position: int, value: Any) -> Any:
        function = callbacks.function_in(value)
        routine = function and routine_of(function)
        if routine is None or routine.is_generator or (routine.calls.resting > 1 and self.rests(routine)):
            return value
        if self.pending is not None:  # The solver's time is no longer that of code which is not compiled.
            self.pending = self.pending._replace(obstacle=None)
        hooks = type(self)(self.routine, self.function, self.options, self.declared)
        return callbacks.StandIn(value, partial(hooks.call, position))


def _prepare_for_more(manner: Manner, values: Sequence[Any], found: handover.Reach) -> Manner:
    """Prepare for code that may look beyond its arguments. Return the manner that it is taken to have."""
    if manner is Manner.REFLECTS:
        handover.everything()
    if manner is Manner.TIMES or found.users_code:
        handover.drain()
    if manner is Manner.TIMES and not (found.users_code or found.unknown_code):
        return manner
    session.balance -= PUBLISH_WORK
    handover.keep([*values, *found.arrays])
    handover.publish()
    return Manner.UNKNOWN


def _lend_cores(found: handover.Reach, home: str) -> None:
    is_large = sum([array.nbytes for array in found.arrays]) >= LIBRARY_BYTES
    if is_large and controller.is_leading():
        threads.widen_blas()
    if home.startswith("scipy"):
        threads.set_fft_workers(is_large, controller.is_leading())


def _operands(callee: Any, args: Iterable[Any], keywords: Mapping[str, Any]) -> list[Any]:
    owner = getattr(callee, "__self__", None)
    if owner is not None and not isinstance(owner, ModuleType) and not isinstance(callee, MethodType):
        callee = owner
    elif handover.is_library_code(callee):
        callee = None
    return [callee, *args, *keywords.values()]


def _is_users(callee: Any) -> bool:
    return sources.is_users(callee) if type(callee) is FunctionType else hasattr(type(callee), "is_compiled")


def _is_abstract(callee: Any) -> bool:
    return type(callee).__name__ == "ABCMeta" and sources.is_users(callee)


def _is_plain(result: Any) -> bool:
    """Whether a library's result can hold no array but as a view does."""
    return type(result) in (np.ndarray, list, dict) or handover.package(type(result)) in ("h5py", "zarr")
