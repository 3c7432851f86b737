"""Compiled functions as users call them."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import numbers
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from hpfpy_runtime import engine
from hpfpy_runtime.calls import scopes, verify, versions
from hpfpy_runtime.calls.activation import Activation
from hpfpy_runtime.calls.fallback import State
from hpfpy_runtime.calls.kinds import Description, Kind
from hpfpy_runtime.calls.loans import Loans
from hpfpy_runtime.calls.versions import FORMAT, Options, Request, Version
from hpfpy_runtime.data.buffer import Buffer
from hpfpy_runtime.data.distarray import DistArray
from hpfpy_runtime.job import agreement, library
from hpfpy_runtime.job import world as worlds

SAMPLE = 61
"""How many elements of each NumPy argument are compared between ranks."""

_NUMBERS: dict[str, Any] = {
    "b": (numbers.Integral, np.bool_),
    "i": (numbers.Integral, np.bool_),
    "u": numbers.Integral,
}
_NUMBERS |= {"f": (numbers.Real, np.bool_), "c": (numbers.Complex, np.bool_)}
_distributing: list[None] = []

Declared = tuple[str, tuple[Any, ...] | None]
"""The name of a type, and for an array its extents: names, numbers or None."""


@contextlib.contextmanager
def distributed() -> Iterator[None]:
    """Inside the block, compiled functions return DistArrays even if they are given none."""
    _distributing.append(None)
    try:
        yield
    finally:
        _distributing.pop()


class Program:
    """What a generated module says of itself. `library` lies beside it, and needs the CPU `features`."""

    def __init__(
        self,
        namespace: dict[str, Any],
        format: int,
        source: str,
        text: str,
        library: str = "",
        features: tuple[str, ...] = (),
        options: Options = Options(),  # noqa: B008
        **later: Any,
    ) -> None:
        if not 1 <= format <= FORMAT:
            raise ImportError(
                f"this module was built for version {format} of the hpfpy runtime, and this is version {FORMAT}: "
                f"upgrade hpfpy, or run `hpfpy build {source}` again"
            )
        folder = os.path.dirname(os.path.abspath(namespace.get("__file__", "")))
        self.source, self.text, self.features, self.options = source, text, features, options
        self.library = library and os.path.join(folder, library)

    def function(
        self, line: int, types: Mapping[str, Declared] | None = None, built: Sequence[FunctionType] = ()
    ) -> Callable[[FunctionType], Function]:
        """Decorates the function defined on `line` of the source, for which the binders `built` exist."""
        return lambda python: Function(python, self.options, self, line, types or {}, built)


class Function:
    """Calls are collective. `python` is the function as it was written."""

    is_compiled = True
    __name__: str

    def __init__(
        self,
        python: FunctionType,
        options: Options,
        program: Program | None = None,
        line: int = 0,
        types: Mapping[str, Declared] | None = None,
        binders: Sequence[FunctionType] = (),
    ) -> None:
        functools.update_wrapper(self, python)
        self.python, self.options, self.program, self.line = python, options, program, line
        self.types, self.binders = types, binders
        self.parameters = tuple(inspect.signature(python, follow_wrapped=False).parameters)

    def __repr__(self) -> str:
        return f"<compiled function {self.python.__qualname__}>"

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def built(self, world: worlds.World) -> list[Version]:
        """The versions that `hpfpy build` made, unless some rank's CPU cannot run them. Collective."""
        if self.program is None or not self.binders:
            return []
        lacks = bool(library.missing_features(self.program.features))
        if agreement.any_rank(world, "load kernels", lacks):
            return []
        with agreement.shared_errors(world):
            return [versions.bind(binder, self.program.library) for binder in self.binders]

    def explain(self, *args: Any, **keywords: Any) -> Any:
        """Line by line, how a call with these arguments would run. Nothing is computed or sent."""
        return importlib.import_module(versions.COMPILER).explain(self, args, keywords)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if State.serial:
            return self.python(*args, **keywords)
        names, values = scopes.bind_arguments(self, args, keywords)
        if _verifying():
            return verify.checked(self, names, values, self.run)
        return self.run(names, values)

    def run(self, names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
        world, loans = worlds.current(), Loans()
        description = Description(loans)
        kinds = tuple([description.describe(value) for value in values])
        if world.size > 1:
            self._compare(world, names, values, kinds, description)
        if self.types:
            _check_types(self.__name__, self.types, dict(zip(names, values, strict=True)))
        failed = True
        try:
            with engine.options(self.options.disable) if self.options.disable else contextlib.nullcontext():
                result = Activation(self, loans, self.options).dispatch(
                    Request(self, names, kinds, description, self.options)
                )
                result = loans.settle(result, bool(_distributing or loans.handles))
            failed = False
        finally:
            engine.end_call(failed)
        return result

    def _compare(
        self,
        world: worlds.World,
        names: tuple[str, ...],
        values: tuple[Any, ...],
        kinds: tuple[Kind, ...],
        description: Description,
    ) -> None:
        """Raise ValueError on every rank unless all make the same call."""
        if agreement.same(
            world,
            repr((self.__name__, kinds, [*map(_summary, description.parts)], bool(_distributing))).encode(),
        ):
            return
        mine = [(self.__name__, bool(_distributing))] + [_summary_of(value) for value in values]
        everyone = world.comm.allgather(mine)
        rank = next((rank for rank, theirs in enumerate(everyone) if theirs != everyone[0]), 1)
        pairs = zip(("", *names), everyone[0], everyone[rank], strict=False)
        name, a, b = next((pair for pair in pairs if pair[1] != pair[2]), ("", "", ""))
        what = f"argument `{name}` differs" if name else "the call differs"
        detail = (
            "in its values"
            if a[:-1] == b[:-1] and isinstance(a, tuple) and name
            else f"{_shown(a)} against {_shown(b)}"
        )
        raise ValueError(
            f"{self.__name__}(): {what} between ranks 0 and {rank} ({detail}). Every rank must make the same call: "
            "seed random draws alike, or pass a DistArray"
        )


@functools.cache
def _verifying() -> bool:
    return worlds.flag("HPFPY_VERIFY")


def _summary(part: Any) -> Any:
    """What must be equal on all ranks."""
    if type(part) is Buffer:
        if not part.wrapped or part.storage is None or part.layout is not None:
            return None
        part = part.storage.array
    if isinstance(part, np.ndarray):
        if part.dtype.hasobject or not part.size:
            return part.shape
        return (
            str(part.dtype),
            part.shape,
            part.flat[:: part.size // SAMPLE | 1].tobytes() + part.flat[-1:].tobytes(),
        )
    return repr(part) if isinstance(part, numbers.Number | str | np.generic) else type(part).__name__


def _summary_of(value: Any) -> Any:
    if isinstance(value, DistArray):
        return f"DistArray {value.dtype}{list(value.shape)}"
    if type(value) in (tuple, list, dict):
        return repr([_summary_of(item) for item in (value.items() if type(value) is dict else value)])
    return _summary(value)


def _shown(summary: Any) -> str:
    return (
        f"{summary[0]}{list(summary[1])}"
        if isinstance(summary, tuple) and len(summary) == 3
        else str(summary)[:80]
    )


def _check_types(function: str, types: Mapping[str, Declared], values: Mapping[str, Any]) -> None:
    sizes: dict[str, tuple[str, int]] = {}
    for name, (declared, extents) in types.items():
        value, dtype = values[name], np.dtype(declared)
        is_array = isinstance(value, np.ndarray | DistArray)
        if extents is None:
            if (
                value is not None
                and not isinstance(value, _NUMBERS[dtype.kind])
                and not (is_array and value.ndim == 0)
            ):
                raise TypeError(
                    f"{function}(): `{name}` must be {declared}, not {type(value).__name__}: convert it, or change the annotation"
                )
            continue
        if not is_array or value.dtype != dtype or value.ndim != len(extents):
            if value is None:
                continue
            wanted = f"{declared}[{', '.join(':' if e is None else str(e) for e in extents)}]"
            got = f"{value.dtype}{list(value.shape)}" if is_array else type(value).__name__
            advice = (
                f"convert it with np.asarray({name}, dtype={declared!r})"
                if not is_array or value.ndim == len(extents)
                else "reshape it"
            )
            raise TypeError(
                f"{function}(): `{name}` must be an array {wanted}, not {got}: {advice}, or change the annotation"
            )
        for extent, size in zip(extents, value.shape, strict=True):
            other, expected = (
                ("the annotation", extent)
                if isinstance(extent, int)
                else sizes.setdefault(extent, (f"`{name}`", size))
            )
            if extent is not None and size != expected:
                raise ValueError(
                    f"{function}(): `{name}` has shape {value.shape}, but {other} makes extent {extent} equal to {expected}"
                )
