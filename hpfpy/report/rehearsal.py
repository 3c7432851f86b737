"""A dry run of a call: the real host code and the real plans, with no kernels, storage or MPI."""

import contextlib
import copy
import ctypes
import io
import linecache
import math
import random
import traceback
import warnings
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import hpfpy_runtime as rt
from hpfpy.codegen.library import Library
from hpfpy.diagnostics import CompileError
from hpfpy.driver import Compiled, compile_version
from hpfpy.report.loops import BUDGET, Timeline, instrument
from hpfpy_runtime.calls import fallback, scopes
from hpfpy_runtime.calls.activation import Activation
from hpfpy_runtime.calls.fallback import Site
from hpfpy_runtime.calls.function import Function
from hpfpy_runtime.calls.versions import Request, Version
from hpfpy_runtime.calls.views import HANDLES
from hpfpy_runtime.data import layout, memory, parts, trace
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.job import units, world
from hpfpy_runtime.machine import cost

MAX_INTERPRETED_BYTES = 64 << 20
"""Up to this size, an interpreted statement is run on made-up values, to learn what it returns."""


@dataclass(frozen=True, slots=True)
class Array:
    """An argument that exists only on paper: a DistArray under `dist` (None for rows), or else NumPy."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]
    distributed: bool = True
    dist: str | None = None

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


@dataclass(frozen=True)
class Outcome:
    """`totals` counts the events. `guesses` and `failure` say, by line, where that is not exact."""

    totals: list[tuple[trace.Event, float]]
    guesses: dict[int, str]
    failure: tuple[int, str] | None


@dataclass
class Rehearsal:
    """Dry runs of one call, on any machine. They share what has been `compiled`."""

    function: Function
    arguments: Mapping[str, Any]
    compiled: list[Compiled] = field(default_factory=list)
    steered_by_data: bool = False
    versions: dict[object, list[Version]] = field(default_factory=dict)

    def run(self, machine: cost.Machine, budget: float = BUDGET) -> Outcome:
        """Raises what the call would raise before its first statement, such as TypeError or CompileError."""
        timeline, failure = Timeline(budget), None
        with cost.assume(machine), world.pretend(machine.size) as ranks, _without_effects() as changed:
            ranks.caches[_Understudy] = _Stage(self, timeline, changed)
            made: dict[int, Any] = {}
            values = tuple(_stand_in(value, machine.size, made) for value in self.arguments.values())
            try:
                with trace.listen(timeline):
                    self.function.run(tuple(self.arguments), values, _Understudy)
            except Exception as error:
                frames = [(f.f_code, n) for f, n in traceback.walk_tb(error.__traceback__)]
                lines = [trace.cited_line(*at) for at in frames if at[0].co_filename.startswith("<rehearsal")]
                if isinstance(error, CompileError) or not lines:
                    raise
                reason = str(error) if isinstance(error, _Unknowable) else f"{type(error).__name__}: {error}"
                failure = (lines[-1], reason)
        return Outcome(timeline.totals(), timeline.guesses, failure)

    def compile(self, request: Request) -> Version:
        self.compiled.append(compiled := compile_version(request, Library(frozenset()), "bind"))
        tree, by_data = instrument(compiled.python)
        self.steered_by_data |= by_data
        name, lines = f"<rehearsal {hash(compiled.python)}>", compiled.python.splitlines(keepends=True)
        linecache.cache[name] = (len(compiled.python), None, lines, name)
        namespace: dict[str, Any] = {"rt": rt, "np": np, "math": math}
        exec(compile(tree, name, "exec"), namespace)
        version: Version = namespace["bind"](_NoKernels())
        return version


class _NoKernels:
    def __getattr__(self, name: str) -> Any:
        return ctypes.CFUNCTYPE(None)()


class _Unknowable(Exception):
    pass


@dataclass(frozen=True)
class _Stage:
    rehearsal: Rehearsal
    timeline: Timeline
    changed: dict[int, tuple[Any, Any]]


def _stand_in(value: Any, size: int, made: dict[int, Any]) -> Any:
    """The value, with arrays that belong to the dry run's ranks and take no memory."""
    if id(value) in made:
        return made[id(value)]
    if type(value) in (tuple, list):
        return type(value)(_stand_in(item, size, made) for item in value)
    if type(value) is dict:
        return {key: _stand_in(item, size, made) for key, item in value.items()}
    if isinstance(value, Array) and not value.distributed:
        untouched = memory.Pages(max(math.prod(value.shape) * value.dtype.itemsize, 1))
        return np.ndarray(value.shape, value.dtype, untouched.map)
    if isinstance(value, Array):
        where = parts.layout_for(value.dist, value.shape, size)
    elif isinstance(value, rt.DistArray):
        where = value.layout
        if where.size != size:
            kinds = [name.replace("GEN_", "").partition("(")[0] for name in where.formats]
            where = layout.distribute(list(map(layout.Format, kinds)), value.shape, size)
    else:
        return value
    buffer = Buffer(value.shape, value.dtype)
    buffer.place(where)
    buffer.touch()
    made[id(value)] = rt.DistArray(buffer)
    return made[id(value)]


@contextlib.contextmanager
def _without_effects() -> Iterator[dict[int, tuple[Any, Any]]]:
    """Undo, at the end, draws of random numbers, and changes to the containers entered with their copies."""
    changed: dict[int, tuple[Any, Any]] = {}
    states, warned = (random.getstate(), np.random.get_state()), set(fallback.State.warned)
    try:
        with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            yield changed
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        fallback.State.warned = warned
        for container, before in changed.values():
            container.clear()
            (container.extend if hasattr(container, "extend") else container.update)(before)


class _Understudy(Activation):
    """Does nothing that could be seen afterwards."""

    @property
    def _stage(self) -> _Stage:
        stage: _Stage = world.current().caches[_Understudy]
        return stage

    def prepared(self, world: world.World, request: Request) -> list[Version]:
        return self._stage.rehearsal.versions.setdefault((request.function, request.block, request.kinds), [])

    def obtain(self, world: world.World, request: Request) -> Version:
        return self._stage.rehearsal.compile(request)

    def loop(self, values: range | None, steering: tuple[str, ...]) -> Iterable[int]:
        return self._stage.timeline.loop(values, steering)

    def _remember(self, value: Any) -> None:
        if hasattr(value, "clear") and hasattr(value, "copy") and id(value) not in self._stage.changed:
            self._stage.changed[id(value)] = (value, value.copy())

    def method(self, site: Site, receiver: Any, name: str, /, *args: Any, **keywords: Any) -> Any:
        self._remember(receiver)
        return super().method(site, receiver, name, *args, **keywords)

    def operate(self, site: Site, name: str, *operands: Any) -> Any:
        self._remember(operands[0])
        return super().operate(site, name, *operands)

    def print(self, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        super().print(args, {})

    def _interpret(self, site: Site | None, pure: bool, action: Any, *operands: Any) -> Any:
        inside = list(fallback.contents(operands))
        arrays = [item for item in inside if type(item) in HANDLES]
        nbytes = sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)
        if nbytes > MAX_INTERPRETED_BYTES:
            rt.flush()  # The launches before the end count too.
            raise _Unknowable(f"only NumPy can tell what this gives, after gathering {units.size(nbytes)}")
        harmless = pure or any(map(_draws, operands[:1]))
        harmless &= not any(callable(item) and scopes.is_users(item) for item in inside)

        def pretend(*given: Any) -> Any:
            return action(*_made_up(given)) if harmless else None

        return super()._interpret(site, pure, pretend, *operands)


def _draws(value: Any) -> bool:
    """Whether it is a generator of random numbers, or a function of the global one."""
    owner = getattr(value, "__self__", value)
    if isinstance(owner, np.random.Generator | np.random.RandomState | random.Random):
        return True
    return value is np.random.default_rng


def _made_up(value: Any) -> Any:
    """A copy. In place of the ones of a dry run, it has numbers that most of `linalg` accepts."""
    if type(value) in (tuple, list):
        return type(value)(map(_made_up, value))
    if type(value) is dict:
        return {key: _made_up(item) for key, item in value.items()}
    if not isinstance(value, np.ndarray):
        shared = isinstance(getattr(value, "__self__", None), np.random.Generator)
        return copy.deepcopy(value) if shared or isinstance(value, np.random.Generator) else value
    if value.dtype.kind not in "fc" or (value.size and np.ptp(abs(value))):
        return np.array(value)
    values = np.asarray(np.random.default_rng(0).random(value.shape))
    if value.ndim == 2 and value.shape[0] == value.shape[1]:
        values += values.T + len(values) * np.eye(len(values))
    return np.asarray(values, value.dtype)
