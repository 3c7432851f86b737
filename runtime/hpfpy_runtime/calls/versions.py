"""The compiled versions of a function, and how the ranks come by one that suits a call."""

from __future__ import annotations

import builtins
import importlib
import linecache
import math
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path
from types import FunctionType
from typing import Any

import numpy as np

from hpfpy_runtime.calls import scopes
from hpfpy_runtime.calls.kinds import Description, Kind
from hpfpy_runtime.job import agreement, cache, library
from hpfpy_runtime.job.world import World

FORMAT = 1
"""The version of generated modules and cache entries. This runtime runs every format up to it."""

OPTIMIZATIONS = ("merge", "fuse", "overlap", "time-tile", "symbolic", "tasks")

# The runtime does not depend on the compiler; it calls upon it, if it is there, for what was not built.
COMPILER = "hpfpy.specialize"

Block = tuple[Any, tuple[str, ...], tuple[int, ...], tuple[str, ...], tuple[int, ...], tuple[Any, ...]]
"""The rest of a suspended block: where it starts, the variables and the evaluated expressions that it is
given, the variables that it returns, which values given are containers being filled, and their templates."""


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
    """What the compiler needs. Unless `cautious`, the values in `description` guide its assumptions."""

    function: Any
    names: tuple[str, ...]
    kinds: tuple[Kind, ...]
    description: Description
    options: Options
    block: Block | None = None
    cautious: bool = False
    refusal: str | None = None
    """If given, why nothing is to be compiled."""


@dataclass(frozen=True, slots=True)
class Artifact:
    """Python text that defines `bind`, the path of its library if any, and the CPU features needed."""

    python: str
    library: str
    features: tuple[str, ...]


class Version:
    """Code for arguments of given `kinds` that pass `guard`, while the names `outside` are as they were.

    Each of those is a path, whether its value is baked in, and its fingerprint or kind.
    `stores` numbers the parameters that may be written.
    """

    def __init__(
        self,
        run: Callable[..., Any],
        guard: Callable[..., bool],
        kinds: tuple[Kind, ...],
        outside: tuple[tuple[tuple[str | int, ...], bool, Any], ...] = (),
        stores: tuple[int, ...] = (),
    ) -> None:
        self.run, self.guard, self.kinds, self.outside, self.stores = run, guard, kinds, outside, stores
        self._seen: list[Any] = [self] * len(outside)

    def arguments(self, call: Any, description: Description) -> list[Any] | None:
        """All that `run` takes after `call`, or None if this version does not apply."""
        extended = description
        for k, (path, baked, expected) in enumerate(self.outside):
            try:
                value = scopes.lookup(call.function, extended.parts, path)
            except (NameError, AttributeError, ValueError):
                return None
            if not baked:
                extended = description.fork() if extended is description else extended
                if extended.describe(value) != expected:
                    return None
            elif value is not self._seen[k]:
                if scopes.fingerprint(value) != expected:
                    return None
                self._seen[k] = self if isinstance(value, list | np.ndarray) else value
        try:
            return extended.parts if self.guard(call, *extended.parts) else None
        except ZeroDivisionError:
            return None


def bind(binder: FunctionType, path: str) -> Version:
    """Run a binder under the names that generated code expects, whatever the user's module binds."""
    names = {"rt": importlib.import_module("hpfpy_runtime"), "np": np, "math": math, "__builtins__": builtins}
    version: Version = FunctionType(binder.__code__, names)(library.load(path) if path else None)
    return version


@lru_cache(maxsize=1024)
def _load(artifact: Artifact) -> Version:
    if lacking := library.missing_features(artifact.features):
        raise ImportError(
            f"this node's CPU lacks {', '.join(lacking)}, which rank 0 compiled for: "
            "build with `--cpu` naming the oldest CPU of the job"
        )
    name, namespace = f"<hpfpy {Path(artifact.library).stem or id(artifact)}>", dict[str, Any]()
    linecache.cache[name] = (len(artifact.python), None, artifact.python.splitlines(keepends=True), name)
    exec(compile(artifact.python, name, "exec"), namespace)
    return bind(namespace["bind"], artifact.library)


def obtain(world: World, call: Any, request: Request) -> Version:
    """Have rank 0 find or compile a version for the call, and every rank load it. Collective."""
    artifact = None
    with agreement.shared_errors(world):
        if world.rank == 0 or world.comm is None:
            compiler = importlib.import_module(COMPILER)
            artifact = compiler.find_or_compile(
                request, lambda a: _load(a).arguments(call, request.description) is not None
            )
    if world.size > 1 and world.comm is not None:
        artifact = _shared(world, artifact)
    assert artifact is not None
    with agreement.shared_errors(world):
        version = _load(artifact)
        if version.arguments(call, request.description) is None:
            raise ValueError(
                f"the global variables that `{request.function.__name__}` reads differ between ranks"
            )
    return version


def _shared(world: World, artifact: Artifact | None) -> Artifact:
    """Send rank 0's artifact, and its library to the ranks that do not share its file system."""
    sent: Artifact = world.comm.bcast(artifact)
    lacks = bool(sent.library) and not os.path.isfile(sent.library)
    if not agreement.any_rank(world, "load kernels", lacks):
        return sent
    code = world.comm.bcast(Path(sent.library).read_bytes() if world.rank == 0 else None)
    with agreement.shared_errors(world):
        if lacks:
            sent = replace(sent, library=str(cache.store_library("received", code)))
    return sent
