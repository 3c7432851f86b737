"""Compiled functions as users call them."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

from hpfpy_runtime import engine
from hpfpy_runtime.calls import arguments, profiling, scopes, verify, versions
from hpfpy_runtime.calls.activation import Activation
from hpfpy_runtime.calls.arguments import Declared
from hpfpy_runtime.calls.fallback import State
from hpfpy_runtime.calls.kinds import Description, Kind
from hpfpy_runtime.calls.loans import Loans
from hpfpy_runtime.calls.versions import FORMAT, Options, Request, Version
from hpfpy_runtime.job import agreement, library
from hpfpy_runtime.job import world as worlds

# Like the compiler, it is called upon if it is there.
EXPLAINER = "hpfpy.report.explanation"

_distributing: list[None] = []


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
                f"this module was built for version {format} of the hpfpy runtime, "
                f"and this is version {FORMAT}: upgrade hpfpy, or run `hpfpy build {source}` again"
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
        self._well_typed: object = None
        self._explained = False
        #: Whether what was built is for another CPU than some node's.
        self.stranded = False
        self.parameters = tuple(inspect.signature(python, follow_wrapped=False).parameters)

    def __repr__(self) -> str:
        return f"<compiled function {self.python.__qualname__}>"

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    def built(self, world: worlds.World) -> list[Version]:
        """The versions that `hpfpy build` made, unless some rank's CPU cannot run them. Collective."""
        if self.program is None or not self.binders:
            return []
        lacking = library.missing_features(self.program.features)
        if agreement.any_rank(world, "load kernels", bool(lacking)):
            self.stranded = True
            if world.size > 1:
                lacking = max(world.comm.allgather(lacking), key=len)
            if world.rank == 0:
                print(
                    f"hpfpy: {self.program.source} was built for a CPU with {', '.join(lacking)}, which a "
                    f"node lacks, so `{self.__name__}` is compiled again; `hpfpy build --cpu` avoids that",
                    file=sys.stderr,
                )
            return []
        with agreement.shared_errors(world):
            return [versions.bind(binder, self.program.library) for binder in self.binders]

    def explain(self, *args: Any, **keywords: Any) -> Any:
        """Line by line, how a call with these arguments would run: text to print, which has the figures too.

        No array is changed and nothing is sent. `ranks=P` asks about another number of ranks than this job's.
        """
        ranks = None if "ranks" in self.parameters else keywords.pop("ranks", None)
        given = dict(zip(*scopes.bind_arguments(self, args, keywords), strict=True))
        return importlib.import_module(EXPLAINER).explain(self, given, ranks)

    def __call__(self, *args: Any, **keywords: Any) -> Any:
        if State.serial:
            return self.python(*args, **keywords)
        names, values = scopes.bind_arguments(self, args, keywords)
        return self._observe(names, values) if _observers() else self.run(names, values)

    def _observe(self, names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
        """`run`, under what the environment asks for."""
        if "HPFPY_EXPLAIN" in _observers() and not self._explained and worlds.current().rank == 0:
            self._explained = True
            given = dict(zip(names, values, strict=True))
            # The call itself reports its mistakes, on every rank.
            with contextlib.suppress(Exception):
                print(importlib.import_module(EXPLAINER).explain(self, given), file=sys.stderr)
        run = self._profile if "HPFPY_PROFILE" in _observers() else self.run
        return (
            verify.checked(self, names, values, run) if "HPFPY_VERIFY" in _observers() else run(names, values)
        )

    def _profile(self, names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
        return profiling.profiled(self, lambda: self.run(names, values))

    def run(self, names: tuple[str, ...], values: tuple[Any, ...], activation: Any = Activation) -> Any:
        """Call with a value for each parameter. Collective."""
        world, loans, options = worlds.current(), Loans(), self.options
        description = Description(loans)
        kinds = tuple(map(description.describe, values))
        if world.size > 1:
            topic = _topic(self.__name__, kinds, bool(_distributing)) + arguments.digest(description.parts)
            if not agreement.same(world, topic):
                call = f"{self.__name__}(){' under rt.distributed()' * bool(_distributing)}"
                arguments.raise_difference(world, call, names, values)
        if self.types:
            form = (*map(type, values), kinds, *[getattr(value, "shape", None) for value in values])
            if form != self._well_typed:
                arguments.check_types(self.__name__, self.types, dict(zip(names, values, strict=True)))
                self._well_typed = form
        call, request = activation(self, loans, options), Request(self, names, kinds, description, options)
        failed = True
        try:
            if options.disable:
                with engine.options(options.disable):
                    result = loans.settle(call.dispatch(request), bool(_distributing or loans.handles))
            else:
                result = loans.settle(call.dispatch(request), bool(_distributing or loans.handles))
            failed = False
        finally:
            engine.end_call(failed)
            for array in loans.handles.values():
                array.restore()
        return result


@functools.cache
def _observers() -> frozenset[str]:
    return frozenset(filter(worlds.flag, ("HPFPY_VERIFY", "HPFPY_PROFILE", "HPFPY_EXPLAIN")))


@functools.lru_cache(maxsize=256)
def _topic(name: str, kinds: tuple[Kind, ...], distributing: bool) -> bytes:
    return hashlib.blake2b(ascii((name, kinds, distributing)).encode(), digest_size=8).digest()
