"""The compiled versions of a stretch, and how the ranks come by one."""

from __future__ import annotations

import importlib
import linecache
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from hpfpy_runtime.calls import matching
from hpfpy_runtime.calls.inputs import Input, Inputs
from hpfpy_runtime.calls.session import session
from hpfpy_runtime.data import trace
from hpfpy_runtime.job import agreement, library
from hpfpy_runtime.job import cache as caches
from hpfpy_runtime.job import world as worlds
from hpfpy_runtime.rewriting.sources import Address, Unit

FORMAT = 2
"""The version of built modules and cache entries. A module of an earlier one is compiled from its source."""

OPTIMIZATIONS = ("merge", "fuse", "overlap", "time-tile", "symbolic", "tasks")

# The runtime does not depend on the compiler; it calls upon it, if it is there, for what was not built.
COMPILER = "hpfpy.specialize"

OFTEN = 8
"""A version whose inputs have been found this many times gets code of its own to read them."""

Route = tuple[tuple[str, Any], ...]
"""The steps by which a read gets to its value."""


@dataclass(frozen=True, slots=True)
class Options:
    strict: bool = False
    disable: frozenset[str] = frozenset()
    cpu: str | None = None

    def __post_init__(self) -> None:
        if unknown := sorted(self.disable - set(OPTIMIZATIONS)):
            raise ValueError(f"cannot disable {unknown[0]!r}: the choices are {', '.join(OPTIMIZATIONS)}")


@dataclass(frozen=True, slots=True)
class Request:
    """What the compiler needs for the stretch that starts at step `position` of a function.

    With less work than `threshold`, it is left to Python. `history` has what the reads of earlier versions
    found. Unless `cautious`, the values at hand guide its assumptions; those of `invented` variables are only
    typical. If `stepwise`, Python must get a turn in each step of a time loop. The function `is_declared` if
    the user asked for it to be compiled. If it `is_verified`, nothing may be run again by Python.
    If it `is_local`, small arrays are worked on by this rank alone, and if it `is_alone`, all are.
    If it `is_shortcut`, the code is for `shortcuts`. A function of ours is cached apart for each `subject` of
    the user's that it serves.
    """

    unit: Unit
    address: Address
    position: int
    inputs: Inputs
    options: Options
    threshold: int = 0
    stepwise: bool = False
    history: Mapping[Route, Set[Any]] = field(default_factory=dict)
    cautious: bool = False
    invented: frozenset[str] = frozenset()
    is_declared: bool = False
    is_verified: bool = False
    is_local: bool = False
    is_alone: bool = False
    is_shortcut: bool = False
    subject: str = ""

    @property
    def is_main(self) -> bool:
        """Whether the function is in the script itself, whose variables no other module sees."""
        return self.inputs.function.__globals__.get("__name__") == "__main__" and not session.is_imported


@dataclass(frozen=True, slots=True)
class Artifact:
    """Python text that defines `bind`, its library's path and checksum, and the CPU features needed."""

    python: str
    library: str = ""
    checksum: str = ""
    features: tuple[str, ...] = ()


class BeyondCompiledCode(OverflowError, ValueError):
    """A number has come up that its variable cannot hold in C, though it could in Python."""


class Output(NamedTuple):
    """Where a value goes: a "variable", or an "attribute" or "item" of what read number `of` gave."""

    how: str
    key: Any
    of: int | None = None


class Exit(NamedTuple):
    """Python goes on at step `position`, once the `outputs` are stored.

    `reason` says why that step is not compiled, if it is not; a SERIAL directive makes that `intended`.
    Otherwise another stretch may start there, unless Python `repeats` a call that turned out to need it.
    If the exit `is_side`, it is from inside a loop, and the work done before it precedes the outputs' values.
    Where outputs are lists and the like, they hold so many `extra` arrays.
    """

    position: int
    outputs: tuple[Output, ...] = ()
    reason: str = ""
    intended: bool = False
    repeats: bool = False
    is_side: bool = False
    extra: int = 0


class Version:
    """Code for the frames in which the `inputs` are found, and pass `guard`.

    `run` returns the number of one of the `exits`, and a value for each of its outputs. It is None if Python
    runs all up to the first exit. `work` counts operations. `stores` names the arrays that it may write,
    and `unused` those that it never touches. If it `appends`, it adds to Python's lists as it goes.
    `largest` estimates the bytes of the largest array that it makes, if rank 0 might run it alone.
    If it `guesses`, its work rests on the length of a `for` loop that is not known until that starts.
    Its `size` is the number of its array operations, by which the time to compile it goes. A shortcut can
    do with copies of the arrays that it only `consults`.
    """

    def __init__(
        self,
        inputs: tuple[Input, ...],
        exits: tuple[Exit, ...],
        guard: Callable[..., bool],
        work: Callable[..., float] | None = None,
        run: Callable[..., Any] | None = None,
        cites: tuple[trace.Citations, ...] = (),
        stores: tuple[str, ...] = (),
        unused: tuple[str, ...] = (),
        appends: bool = False,
        largest: Callable[..., float] | None = None,
        guesses: bool = False,
        size: int = 0,
        consults: tuple[str, ...] = (),
    ) -> None:
        self.inputs, self.exits, self.guard = inputs, exits, guard
        self.work, self.run, self.appends, self.largest = work, run, appends, largest
        self.guesses, self.size = guesses, size
        parameters = run.__code__.co_varnames[1:] if run else ()
        self.stores, self.unused, self.consults = (
            tuple(map(parameters.index, names)) for names in (stores, unused, consults)
        )
        if run is not None:
            trace.citations[run.__code__.co_filename, run.__name__] = cites
        #: How many arrays it takes, and how many values it gives at most.
        self.values = sum(getattr(read.found, "form", "") in ("array", "transposed") for read in inputs)
        self.values += max(len(taken.outputs) + taken.extra for taken in exits) if exits else 0
        #: How many of its latest runs in a row have left by a side exit before they had done much.
        self.brief = 0
        #: The work that it had done when it last left by a side exit.
        self.spent = 0
        #: Whether it expects a view in a mirror that only the compiler's own reading has ever made.
        self.widens = False
        self.artifact: Artifact | None = None
        self.name = ""
        #: The places among its parameters of the arrays, once it has run.
        self.arrays: list[int] | None = None
        self._matches = 0
        self._matcher: matching.Matcher | None = None

    @property
    def is_repeatable(self) -> bool:
        """Whether a run that fails has changed nothing."""
        return not self.stores and not self.appends

    def gives_way(self, error: Exception, is_declared: bool) -> bool:
        """After an error that Python need not have: leave the stretch to it, if nothing has happened yet."""
        is_ours = isinstance(error, BeyondCompiledCode if is_declared else OverflowError)
        if is_ours and self.is_repeatable:
            self.run = self.work = None
        return self.run is None

    def suits(self, inputs: Inputs) -> bool:
        try:
            if self._matcher is not None:
                return self._matcher(inputs, self.widens) and self.guard(*inputs.parts)
            if not inputs.match(self.inputs, self.widens):
                return False
            self._matches += 1
            if self._matches >= OFTEN:
                self._matcher = matching.unrolled(self.inputs, inputs.values)
            return self.guard(*inputs.parts)
        except ArithmeticError:
            return False

    def is_like(self, other: Version) -> bool:
        """Whether both apply to the same frames."""
        tests = [(v.inputs, v.guard.__code__.co_code, v.guard.__code__.co_consts) for v in (self, other)]
        return tests[0] == tests[1]

    def findings(self) -> dict[Route, Any]:
        routes: list[Route] = []
        for read in self.inputs:
            routes.append((*(() if read.of is None else routes[read.of]), (read.how, read.key)))
        return {route: read.found for route, read in zip(routes, self.inputs, strict=True)}


named: dict[str, Version] = {}
"""The versions that this process has loaded."""

built: dict[tuple[str, Address, int, frozenset[str]], list[Artifact]] = {}
"""What built modules have brought, by the digest of the source, the function, the step and what is
disabled."""


def about(count: Callable[[], float]) -> int:
    """For estimates of work: a count that is found from real numbers, or zero if the program will fail."""
    try:
        return round(count())
    except (ArithmeticError, ValueError):
        return 0


@cache  # Ranks keep state by its regions, so none may load them afresh by itself.
def load(artifact: Artifact) -> Version:
    """Raises ImportError if its library is missing, damaged or for another CPU."""
    if lacking := library.missing_features(artifact.features):
        raise ImportError(
            f"this node's CPU lacks {', '.join(lacking)}, which the code was compiled for: "
            "build with `--cpu` naming the oldest CPU of the job"
        )
    name = f"<hpfpy {caches.checksum((artifact.python + artifact.checksum).encode())}>"
    namespace: dict[str, Any] = {"rt": importlib.import_module("hpfpy_runtime"), "np": np, "math": math}
    linecache.cache[name] = (len(artifact.python), None, artifact.python.splitlines(keepends=True), name)
    make = partial(compile, artifact.python, name, "exec")
    exec(
        caches.byte_code(name, make) if artifact.library and worlds.current().rank == 0 else make(), namespace
    )
    kernels = library.load(artifact.library, artifact.checksum) if artifact.library else None
    version: Version = namespace["bind"](kernels)
    version.artifact, version.name, named[name] = artifact, name, version
    return version


def from_build(unit: Unit, address: Address, position: int, options: Options) -> list[Version]:
    """What `hpfpy build` made for a step, unless it cannot be loaded here."""
    try:
        return [
            load(artifact) for artifact in built.get((unit.digest, address, position, options.disable), ())
        ]
    except ImportError as error:
        complain(f"hpfpy: {os.path.basename(unit.file)} is compiled again: {error}")
        return []


@cache
def complain(message: str) -> None:
    if worlds.current().rank == 0:
        print(message, file=sys.stderr)


def with_history(request: Request, earlier: Sequence[Version]) -> Request:
    history = defaultdict(set, {route: set(found) for route, found in request.history.items()})
    for version in earlier:
        for route, found in version.findings().items():
            history[route].add(found)
    return replace(request, history=history)


def obtain(request: Request, suits: Callable[[Version], bool]) -> Version:
    """Find in the cache, or compile, a version that `suits`."""
    version: Version = importlib.import_module(COMPILER).find_or_compile(request, suits)
    return version


def spread(artifact: Artifact) -> Version:
    """Load rank 0's artifact, and send its library to the ranks that cannot see it. Collective."""
    world = worlds.current()
    lacks = bool(artifact.library) and not os.path.isfile(artifact.library)
    if agreement.any_rank(world, "load kernels", lacks):
        code = world.comm.bcast(Path(artifact.library).read_bytes() if world.rank == 0 else None)
        with agreement.shared_errors(world):
            if lacks:
                artifact = replace(artifact, library=str(caches.store_library("received", code)))
    with agreement.shared_errors(world):
        return load(artifact)
