"""The hooks that see the operands of a twin's steps, before other code gets them."""

from __future__ import annotations

import sys
import time
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.calls import (
    callees,
    controller,
    handover,
    reports,
    streams,
)
from hpfpy_runtime.calls.callees import CONTAINERS, Manner
from hpfpy_runtime.calls.gates import Gates
from hpfpy_runtime.calls.geometry import owner_of
from hpfpy_runtime.calls.handover import ATOMS
from hpfpy_runtime.calls.routines import MAX_CREDIT
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.stretches import HOOK_WORK, PUBLISH_WORK
from hpfpy_runtime.data import trace
from hpfpy_runtime.job import threads
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.rewriting import sources
from hpfpy_runtime.rewriting.twins import CELLS

_BASIC = (int, type(None), type(...), np.int64, np.int32)
_STORES = ("h5py", "zarr")
_ONLY_READING = (Manner.READS, Manner.SHOWS)
_TAME = (*_ONLY_READING, Manner.WRITES)

SEARCH_WORK = 2000
"""NumPy does so many operations while one object is searched for arrays."""

LIBRARY_BYTES = 256 << 10
"""A library that gets this much from the controller may use the cores of the ranks that wait for it."""


class Handover(NamedTuple):
    """Other code has had the `values`, and the `arrays` in them, since the time `start`."""

    manner: Manner
    values: Sequence[Any]
    arrays: Sequence[Any]
    obstacle: reports.Obstacle | None
    start: float


class OperandHooks(Gates):
    """Each hook is first given the position of its step.

    `pending` is the hand-over in progress, and `instance` the step and object of a running `__init__`.
    """

    pending: Handover | None = None
    instance: tuple[int, Any] | None = None

    def hand(self, position: int, manner: Manner, values: Sequence[Any], home: str = "numpy") -> None:
        """Prepare for code from the module `home`, which treats the values in that manner."""
        if manner is Manner.HOLDS:
            return
        obstacle = self.stopped[1] if self.stopped and self.stopped[0] == position else None
        is_reported = obstacle is not None and (self.declared or bool(trace.recordings))
        found = handover.reach(values, is_brief=not is_reported and not home.startswith("logging"))
        session.balance -= HOOK_WORK + SEARCH_WORK * found.count
        if obstacle is not None and manner is not Manner.SHOWS and found.arrays:
            self.report(obstacle, found, home)
        session.logs_objects |= found.users_code and home.startswith("logging")  # A filter, or a handler.
        if (
            found.users_code
            or found.unknown_code
            or found.everything
            or manner not in _TAME
            or session.numpy_calls_back
        ):
            manner = _prepare_for_more(manner, values, found)
        handover.lend(found, manner in _ONLY_READING)
        if found.arrays or manner is Manner.UNKNOWN or home.startswith(("numpy", "scipy", "h5py", "zarr")):
            if found.arrays and (home.startswith("scipy") or controller.is_in_charge()):
                _lend_cores(found, home)
            self.pending = Handover(manner, values, found.arrays, obstacle, reports.clock())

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
            reports.seconds[obstacle] += (spent := reports.clock() - start)
            if trace.recordings:
                trace.emit(
                    trace.Interval(
                        "interpreted", obstacle.file, obstacle.line, time.perf_counter() - spent, spent
                    )
                )
        if type(result) in ATOMS:
            return result
        parts = result if type(result) is tuple else (result,)
        if manner is Manner.UNKNOWN:
            handover.keep(parts)
        elif type(result) is not np.ndarray and not all(type(p) in ATOMS or _is_plain(p) for p in parts):
            handover.keep([*values, *arrays])  # It may hold them.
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
        takes = callees.is_of_pairs if type(target) is dict else callees.is_structure
        only_holds = type(target) in CONTAINERS and takes(operand)
        if type(target) not in ATOMS and not only_holds:
            is_ours = type(target) is np.ndarray or type(target) in CONTAINERS
            self.hand(position, Manner.WRITES, [target] if is_ours else [target, operand])
            self.stopped = None
        if not only_holds:
            self.read(position, operand)
        self.pending = None

    def item(self, position: int, base: Any, key: Any) -> Any:
        """Prepare for `base[key]`, and return what to subscript."""
        self.pending = None
        keys = key if type(key) is tuple else (key,)
        if type(base) is not np.ndarray and callees.is_table(base):
            self._hashed(position, key)
        elif type(base) is not np.ndarray or not all(map(_is_basic, keys)):
            if handover.package(type(base)) in _STORES and (read := streams.reader(base, key)):
                return streams.Streamed(read)
            if type(base) not in ATOMS or type(key) not in ATOMS:
                self.hand(position, Manner.READS, [base, key], str(type(base).__module__))
        elif session.mirrors and len(keys) == base.ndim:
            pairs = zip(keys, base.shape, strict=True)
            if all(isinstance(k, int | np.integer) and -n <= k < n for k, n in pairs):
                handover.show(base[(*keys, ...)])
        return base

    def store_item(self, position: int, base: Any, key: Any, value: Any) -> Any:
        """Prepare for `base[key] = value`, and return what to subscript."""
        if callees.is_table(base):
            self._hashed(position, key)
            if type(key) is slice:
                self.iterated(position, value)
        elif handover.package(type(base)) in _STORES and (write := streams.writer(base, key, value)):
            base = streams.Streamed(write)
        else:
            self.hand(position, Manner.WRITES, [base], str(type(base).__module__))
            is_known = isinstance(base, np.ndarray) or handover.package(type(base)) in _STORES
            self.hand(position, Manner.READS if is_known else Manner.UNKNOWN, [value, key], "builtins")
        self.pending = None
        return base

    def _hashed(self, position: int, key: Any) -> None:
        kind: Any = type(key)
        if (
            kind.__hash__ is not object.__hash__
            or kind.__eq__ is not object.__eq__
            or hasattr(kind, "__index__")
        ):
            self.read(position, key)

    def raised(self, position: int, *errors: Any) -> None:
        """A class is called."""
        self.read(
            position, *[error for error in errors if isinstance(error, type) and sources.is_users(error)]
        )
        self.pending = None

    def unseen(self, position: int, frame: FrameType, only_scopes: bool) -> None:
        """The step has no hooks, and may give away the functions that it makes, or all that it names."""
        if not handover.has_privacy() or not (names := self.routine.named(position, only_scopes)):
            return
        handover.keep_globals(frame.f_globals, names)
        if not self.routine.is_module:
            variables = frame.f_locals
            named = [variables[name] for name in names if name in variables]
            cells = getattr(variables.get(CELLS), "__closure__", ()) + (self.function.__closure__ or ())
            is_making = self.routine.named(position, True)
            handover.keep([*handover.reach(named).objects, *(cells if is_making else ())])
            if sys.version_info < (3, 13):
                variables.clear()

    def managed(self, position: int, manager: Any) -> None:
        if type(manager) is not np.errstate:
            self.hand(position, Manner.WRITES, [manager], "builtins")
            self.pending = None


def _prepare_for_more(manner: Manner, values: Sequence[Any], found: handover.Reach) -> Manner:
    """Prepare for code that may look beyond its arguments. Return the manner that it is taken to have."""
    if manner is Manner.REFLECTS:
        handover.everything()
    if manner is Manner.TIMES or found.users_code:
        handover.drain()
    if manner is Manner.TIMES and not (found.users_code or found.unknown_code):
        return manner
    session.balance -= PUBLISH_WORK
    handover.keep([*values, *found.arrays, *found.objects])  # It may take them out of their containers.
    handover.publish()
    return Manner.UNKNOWN


def _lend_cores(found: handover.Reach, home: str) -> None:
    is_large = sum([array.nbytes for array in found.arrays]) >= LIBRARY_BYTES
    if is_large and controller.is_leading():
        threads.widen_blas()
    if home.startswith("scipy"):
        threads.set_fft_workers(is_large, controller.is_leading())


def _is_basic(key: Any) -> bool:
    if type(key) is slice:
        return type(key.start) in _BASIC and type(key.stop) in _BASIC and type(key.step) in _BASIC
    return type(key) in _BASIC


def _is_plain(result: Any) -> bool:
    """Whether a library's result can hold no array but as a view does."""
    return type(result) in (np.ndarray, list, dict) or handover.package(type(result)) in ("h5py", "zarr")
