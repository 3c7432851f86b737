"""Shortcuts: calls of small functions that go straight to C, with no twin, gate or queue.

On small arrays, the edge of a stretch takes longer than NumPy does. Yet such functions are what solvers call
back, and what loops that need Python spend their time in.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from hpfpy_runtime.calls import controller, finders, mirrors, stretches, tracebacks, versions
from hpfpy_runtime.calls.geometry import Geometry, owner_of
from hpfpy_runtime.calls.inputs import Inputs, is_permutation
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.stretches import COMPILING_WORK
from hpfpy_runtime.calls.versions import Options, Request, Version
from hpfpy_runtime.calls.views import Reshaped, View
from hpfpy_runtime.data import trace
from hpfpy_runtime.job import floating
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.rewriting import sources, steps

MISSED = object()
"""The result of a call that Python must make after all. Nothing has happened."""

ENTRY_WORK, READ_WORK, VALUE_WORK = 10_000, 80, 1000
"""NumPy does so many operations in the time of a call, and of each read and each array taken or given."""

MAX_WORK, MAX_BYTES = 2_000_000, 4 << 20
"""With more work, or a larger array of its own, a function can afford the edge of a stretch."""

MAX_ATTEMPTS = 4
"""So many times, calls that no version suits are looked into."""


def is_possible() -> bool:
    """Whether a rank may run a call by itself, and nobody wants to see what it does."""
    world = worlds.current()
    is_watched = session.observer or session.rehearsal or world.force_parallel or trace.recordings
    return not is_watched and (world.size == 1 or controller.is_leading())


def cost(version: Version) -> float:
    return ENTRY_WORK + READ_WORK * len(version.inputs) + VALUE_WORK * version.values


def pays(version: Version, work: float, most: float = MAX_WORK) -> bool:
    return cost(version) < work <= most


class Shortcut:
    """That of the function at `node`. Each call that misses it is taken to do this much `work`.

    A run ends well only at the steps in `returns`. The stretches that start the function are `usual`.
    The latest call `has_failed` if it ran, and Python must yet make it again.
    """

    most: float = MAX_WORK
    subject = ""
    has_failed = False

    def __init__(
        self,
        unit: sources.Unit,
        node: ast.FunctionDef | ast.Lambda,
        returns: frozenset[int],
        options: Options,
        usual: Sequence[Version],
        work: float,
    ) -> None:
        self.unit, self.node, self.returns, self.options = unit, node, returns, options
        self.usual, self.work = usual, work
        takes = node.args
        is_plain = not (takes.vararg or takes.kwarg or takes.kwonlyargs)
        self._count = len(takes.posonlyargs + takes.args) if is_plain else -1
        self.known: list[Version] = []
        self._entries: list[tuple[finders.Finder, Version, list[int | None]]] = []
        self._missed, self.attempts = 0.0, 0

    @property
    def is_ready(self) -> bool:
        return bool(self._entries)

    def call(self, function: FunctionType, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
        """The result, or MISSED."""
        self.has_failed = False
        if session.busy or session.plain or floating.raises() or not is_possible():
            return MISSED
        if (keywords or len(args) != self._count) and (args := _bound(function, args, keywords)) is None:
            return MISSED
        session.busy = True
        try:
            for find, version, results in self._entries:
                if found := find(function, *args):
                    return self._run(version, results, *found)
            if self._compiles(function, args):
                find, version, results = self._entries[-1]
                if found := find(function, *args):
                    return self._run(version, results, *found)
            return MISSED
        finally:
            session.busy = False
            while session.postponed:
                session.postponed.pop(0)()

    def _run(self, version: Version, results: list[int | None], values: Any, parts: Any) -> Any:
        assert version.run is not None
        if session.mirrors and any(map(_is_mirrored, parts)):
            return MISSED
        call = _Call(values, parts)
        try:
            if controller.is_leading():
                with controller.alone():
                    taken, *outputs = version.run(call, *parts)
            else:
                taken, *outputs = version.run(call, *parts)
        except Exception as error:
            if version.is_repeatable:
                self.has_failed = True
                return MISSED
            tracebacks.locate(error, None, self.node)
            raise
        if (result := results[taken]) is None:
            self.has_failed = True
            return MISSED
        if len(outputs) > 1:
            stretches.store(end := version.exits[taken], outputs[end.is_side :], values)
        return outputs[result]

    def _compiles(self, function: FunctionType, args: Sequence[Any]) -> bool:
        """Count a call that no version suits, and return whether that has led to one."""
        self._missed += self.work
        if self._missed < COMPILING_WORK or self.attempts >= MAX_ATTEMPTS:
            return False
        self._missed, self.attempts = 0, self.attempts + 1
        found, address = finders.DenseInputs(function, args), sources.address(self.node)
        request = Request(
            self.unit,
            address,
            0,
            found,
            self.options,
            1,
            session.stepwise,
            is_shortcut=True,
            subject=self.subject,
        )
        try:
            with trace.interval("compile"):
                request = versions.with_history(request, [*self.usual, *self.known])
                version = versions.obtain(request, lambda other: _suits(other, found, self.most))
            if version in self.known:
                return False
            self.known.append(version)
            if is_usable := version.run is not None and self.admits(version):
                limits = f"{cost(version)} < work <= {self.most} and largest <= {MAX_BYTES}"
                results = list(map(self._result_of, version.exits))
                self._entries.append((finders.finder(version, found, limits), version, results))
            return is_usable
        finally:
            found.restart()
            mirrors.sweep()

    def admits(self, version: Version) -> bool:
        return True

    def _result_of(self, taken: versions.Exit) -> int | None:
        """The place of the function's result among what a run gives, if it returns there."""
        result = versions.Output("variable", steps.RESULT)
        return taken.outputs.index(result) + taken.is_side if taken.position in self.returns else None


def _bound(function: FunctionType, args: Sequence[Any], keywords: Mapping[str, Any]) -> Any:
    """A value for each parameter, or None."""
    binder: Callable[..., Any] = FunctionType(
        finders.binder(function.__code__), {}, None, function.__defaults__
    )
    binder.__kwdefaults__ = function.__kwdefaults__
    try:
        return binder(*args, **keywords)
    except TypeError:
        return None


def _suits(version: Version, found: Inputs, most: float) -> bool:
    """Whether it applies, and is not a mere estimate of work that deserves code."""
    while True:
        try:
            fits = version.suits(found)
        except mirrors.Overlap:
            continue
        if not fits or version.run is not None or version.work is None:
            return fits
        return not (finders.is_findable(version) and pays(version, version.work(*found.parts), most))


def _is_mirrored(part: Any) -> bool:
    return type(part) is np.ndarray and next(mirrors.meeting(part, owner_of(part)), None) is not None


class _Call(stretches.Call):
    """Gives Python's own objects, which need no exporting."""

    __slots__ = ("parts",)

    def __init__(self, values: Sequence[Any], parts: Sequence[Any]) -> None:
        self.values, self.parts = values, parts

    input = stretches.Call.held  # type: ignore[assignment]

    def view(self, handle: View | Reshaped) -> NDArray[Any]:
        """Its `buffer` is an array."""
        array = cast("NDArray[Any]", handle.buffer)
        where = Geometry(0, array.shape, array.strides, array.dtype).viewed(handle)
        view = np.ndarray(
            where.shape, where.dtype, array, where.address, where.strides if array.size else None
        )
        if isinstance(handle, Reshaped):
            view.flags.writeable = handle.writeable
        elif not handle.new and view.size == array.size:
            if (view.shape, view.strides) == (array.shape, array.strides):
                return array
            is_given = any(array is part for part in self.parts)
            order = (view.ndim, tuple([(k, step) for k, _, step in handle.walks]))
            return view.copy("K") if is_permutation(order, array.ndim) and not is_given else view
        return view
