"""A dry run of a call: the real host code and the real plans, with no kernels, storage or MPI."""

import contextlib
import ctypes
import io
import linecache
import math
import sys
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

import hpfpy_runtime as rt
from hpfpy import recovery
from hpfpy.codegen import edges, toolchain
from hpfpy.codegen.library import Library
from hpfpy.codegen.steering import Steering
from hpfpy.diagnostics import CompileError
from hpfpy.driver import Compiled, compile_version
from hpfpy.loading import Vetoed, without_writes
from hpfpy.report import sampling
from hpfpy.report.loops import BUDGET, Timeline
from hpfpy_runtime.calls import callees, controller, handover, stretches
from hpfpy_runtime.calls.callees import Manner
from hpfpy_runtime.calls.function import Function
from hpfpy_runtime.calls.geometry import is_writeable
from hpfpy_runtime.calls.hooks import Hooks
from hpfpy_runtime.calls.inputs import Inputs
from hpfpy_runtime.calls.reports import Obstacle
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.calls.survey import Survey, restore, state_of
from hpfpy_runtime.calls.versions import Request, Version
from hpfpy_runtime.data import layout, memory, parts, trace
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.job import units, world
from hpfpy_runtime.machine import cost

MAX_INTERPRETED_BYTES = 64 << 20
"""Up to this size, an interpreted statement is run on made-up values, to learn what it returns."""

MAX_TURNS = 2000
"""How many iterations of the loops that Python runs are followed."""

_COMPUTING = (
    "numpy",
    "scipy",
    "math",
    "cmath",
    "builtins",
    "random",
    "_random",
    "itertools",
    "collections",
    "time",
)
_WRITING_FILES = ("save", "savez", "savez_compressed", "savetxt", "tofile", "dump", "input", "sleep", "print")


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
    """Dry runs of one call, on any machine. They share what has been `compiled`, for which `requests`.

    With a `start`, the run is only of the stretch at that position of that activation. The values of the
    `invented` arguments are merely typical. `interpreted` collects the statements that need whole arrays.
    If the first machine is the one at hand, the kernels are `built`, so that they can be timed.
    """

    function: Function
    arguments: Mapping[str, Any]
    start: tuple[Hooks, int] | None = None
    invented: frozenset[str] = frozenset()
    library: Library = field(default_factory=lambda: Library(frozenset()))
    compiled: list[Compiled] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    interpreted: dict[Obstacle, None] = field(default_factory=dict)
    steered_by_data: bool = False
    needs_python: bool = False
    built: bool = False
    versions: dict[object, list[Version]] = field(default_factory=dict)

    def run(
        self,
        machine: cost.Machine,
        budget: float = BUDGET,
        turns: int = MAX_TURNS,
        merges: bool = True,
        rank: int | None = None,
    ) -> Outcome:
        """Raises what the call would raise before its first statement, such as TypeError or CompileError.

        With a `rank`, only that one's plans are made, and nothing is recorded.
        """
        timeline, failure = Timeline(budget), None
        if not self.compiled and sampling.is_at_hand(machine):
            with contextlib.suppress(toolchain.ToolchainError):
                self.library, self.built = Library(toolchain.vector_math()), True
        with cost.assume(machine), world.pretend(machine.size, rank or 0), controller.aside():
            made: dict[int, Any] = {}
            values = {name: _stand_in(value, machine.size, made) for name, value in self.arguments.items()}
            stage = _Stage(self, timeline, turns)
            try:
                options = rt.engine.options(frozenset(() if merges else ["merge"]))
                recording = trace.listen(timeline) if rank is None else contextlib.nullcontext()
                with stage.entered(self.function.python, values), recording, options:
                    self._perform(values)
            except (Exception, Vetoed) as error:
                failure = _failure(error, self.function.python)
        return Outcome(timeline.totals(), timeline.guesses, failure)

    def _perform(self, values: dict[str, Any]) -> None:
        if self.start is None:
            self.function.run(values, _DryHooks)
            return
        hooks, position = self.start
        dry = _DryHooks(hooks.routine, hooks.function, hooks.options, hooks.declared)
        version = dry.version(position, found := Inputs(hooks.function, values))
        if version.run is not None:
            stretches.run(version, found, hooks.options.disable)
            rt.flush()

    def compile(self, request: Request) -> Version:
        if request.position == 0 and request.inputs.function is self.function.python:
            request = replace(request, invented=self.invented)
        stretch = recovery.find_stretch(request)
        python, steering = edges.binder(stretch), Steering((), False)
        if not recovery.is_idle(stretch, request):
            self.compiled.append(compiled := compile_version(stretch, self.library, request.options.disable))
            self.requests.append(request)
            python, steering = compiled.host.text(is_dry=True), compiled.host.steering
        self.steered_by_data |= steering.by_data
        name = f"<hpfpy rehearsal {hash(python)}>"
        linecache.cache[name] = (len(python), None, python.splitlines(keepends=True), name)
        namespace: dict[str, Any] = {"rt": rt, "np": np, "math": math, "<steering>": steering.variables}
        exec(compile(python, name, "exec"), namespace)
        version: Version = namespace["bind"](self._kernels() if self.built else _NoKernels())
        return version

    def _kernels(self) -> ctypes.CDLL | None:
        if self.library.is_empty:
            return None
        with tempfile.TemporaryDirectory(prefix="hpfpy-") as folder:
            source, path = self.library.source(), Path(folder) / "kernels.c"
            path.write_text(source.text, encoding="utf-8")
            toolchain.compile_library(path, built := path.with_suffix(".so"), source=source)
            return ctypes.CDLL(str(built))


def _failure(error: BaseException, function: FunctionType) -> tuple[int, str]:
    lines = [
        trace.cited(frame.f_code, number).line if frame.f_code.co_filename.startswith("<hpfpy ") else number
        for frame, number in traceback.walk_tb(error.__traceback__)
        if frame.f_code.co_filename.startswith(("<hpfpy ", function.__code__.co_filename))
    ]
    if isinstance(error, CompileError) or not lines:
        raise error
    if isinstance(error, Vetoed):
        return lines[-1], "it would change something outside the program"
    return lines[-1], str(error) if isinstance(error, _Unknowable) else f"{type(error).__name__}: {error}"


class _NoKernels:
    def __getattr__(self, name: str) -> Any:
        return ctypes.CFUNCTYPE(None)()


class _Unknowable(Exception):
    pass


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


class _Stage(stretches.Call):
    """`session.rehearsal`, and `call` in generated code. `undo` has how to put back what Python changes."""

    def __init__(self, rehearsal: Rehearsal, timeline: Timeline, turns: int) -> None:
        super().__init__(None)
        self.rehearsal, self.timeline, self.turns = rehearsal, timeline, turns
        self.undo: dict[int, tuple[Any, Any]] = {}

    def obtain(self, request: Request, suits: Callable[[Version], bool]) -> Version:
        with without_writes(False):
            suits(version := self.rehearsal.compile(request))
        return version

    def loop(self, values: range | None, line: int) -> Iterable[int]:
        frame = sys._getframe(1)
        return self.timeline.loop(values, line, frame, frame.f_globals["<steering>"])

    def remember(self, value: Any) -> None:
        if id(value) not in self.undo:
            is_copied = isinstance(value, np.ndarray) and is_writeable(value)
            if (state := np.array(value) if is_copied else state_of(value)) is not None:
                self.undo[id(value)] = (value, state)

    @contextlib.contextmanager
    def entered(self, function: FunctionType, values: dict[str, Any]) -> Iterator[None]:
        """With a session of its own, and nothing left to be seen afterwards."""
        outer = dict(vars(session))
        type(session).__init__(session)
        session.rehearsal = self
        survey = Survey(function, values, compares=False)
        survey.add_generators()
        for item in (item for item in survey.objects if not isinstance(item, np.ndarray)):
            self.remember(item)
        try:
            with (
                warnings.catch_warnings(action="ignore"),
                np.errstate(all="ignore"),
                without_writes(),
                contextlib.redirect_stdout(io.StringIO()),
            ):
                yield
        finally:
            vars(session).update(outer)
            for item, state in reversed(self.undo.values()):
                restore(item, state)


class _DryHooks(Hooks):
    """Python's steps are really run, but only libraries that compute are called."""

    def twin(self, plain: bool = False) -> FunctionType:
        session.rehearsal.rehearsal.needs_python = True
        return super().twin()

    def threshold(self, position: int) -> int:
        return 0

    def versions(self, position: int) -> list[Version]:
        known: list[Version] = session.rehearsal.rehearsal.versions.setdefault((self.routine, position), [])
        return known

    def rests(self, routine: Any) -> bool:
        return False

    def burst(self, position: int, cursor: Any) -> tuple[Any, Any]:
        session.rehearsal.turns -= 1
        if session.rehearsal.turns < 0:
            rt.flush()
            raise _Unknowable("Python runs this loop, and its further rounds are not followed")
        return None, cursor

    def report(self, obstacle: Obstacle, found: handover.Reach, home: str) -> None:
        if any(array.ndim and array.size > 1 for array in found.arrays) and self.is_warned(found, home):
            session.rehearsal.rehearsal.interpreted[obstacle] = None

    def hand(self, position: int, manner: Manner, values: Sequence[Any], home: str = "numpy") -> None:
        arrays = handover.reach(values).arrays if manner is not Manner.HOLDS else []
        if (nbytes := sum(array.nbytes for array in arrays)) > MAX_INTERPRETED_BYTES:
            if self.stopped and self.stopped[0] == position:
                self.report(self.stopped[1], handover.reach(values), home)
            rt.flush()  # The launches before the end count too.
            raise _Unknowable(f"only NumPy can tell what this gives, after gathering {units.size(nbytes)}")
        super().hand(position, manner, values, home)
        for array in arrays if manner not in (Manner.SHOWS, Manner.READS) else ():
            session.rehearsal.remember(array)

    def foreign(self, position: int, callee: Any, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if getattr(callee, "__name__", "") in _WRITING_FILES:
            return type(None)
        prepared = super().foreign(position, callee, args, keywords)
        manner, home = callees.classify(callee, args, keywords), callees.home(callee).partition(".")[0]
        if hasattr(callee, "is_collective") or manner is Manner.HOLDS or home == "tqdm":
            return prepared
        if home not in _COMPUTING or handover.reach([*args, *keywords.values()]).users_code:
            return type(None)
        return partial(callee, *_made_up(args), **_made_up(keywords)) if manner is Manner.READS else prepared


def _made_up(value: Any) -> Any:
    """In place of the blanks of a dry run, numbers that most of `linalg` accepts."""
    if type(value) in (tuple, list):
        return type(value)(map(_made_up, value))
    if type(value) is dict:
        return {key: _made_up(item) for key, item in value.items()}
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "fc":
        return value
    values = np.asarray(np.random.default_rng(0).random(value.shape))
    if value.ndim == 2 and value.shape[0] == value.shape[1]:
        values += values.T + len(values) * np.eye(len(values))
    return np.asarray(values, value.dtype)
