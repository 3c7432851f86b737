"""What a module that `hpfpy build` wrote does when it is imported or run."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping
from types import FunctionType
from typing import Any, NamedTuple

from hpfpy_runtime.calls import modules, script, versions
from hpfpy_runtime.calls.arguments import Declared
from hpfpy_runtime.calls.function import Function
from hpfpy_runtime.calls.versions import FORMAT, Artifact, Options
from hpfpy_runtime.rewriting import sources


class Built(NamedTuple):
    """The version of a stretch that `binder` makes, with the digest of its source and its function's
    address."""

    binder: FunctionType
    source: str
    function: sources.Address
    step: int


class Program:
    """The `text` of the file `source`. `library` lies beside the module, and needs the CPU `features`."""

    def __init__(
        self,
        namespace: dict[str, Any],
        format: int,
        source: str,
        text: str,
        library: str = "",
        checksum: str = "",
        features: Iterable[str] = (),
        options: Options = Options(),  # noqa: B008
        **later: Any,
    ) -> None:
        if not 1 <= format <= FORMAT:
            raise ImportError(
                f"this module was built for version {format} of the hpfpy runtime, "
                f"and this is version {FORMAT}: upgrade hpfpy, or run `hpfpy build {source}` again"
            )
        folder = os.path.dirname(os.path.abspath(namespace.get("__file__", "")))
        self.namespace, self.options = namespace, options
        self.unit = modules.carried(os.path.join(folder, source), text)
        self.kernels = (
            library and os.path.join(folder, library),
            checksum,
            tuple(features) if library else (),
        )
        if format == 1 and self._is_main and not script.is_spmd(self.unit):
            self.run(modules.types_of(self.unit))
            raise SystemExit  # The lines that follow would run the program again.

    @property
    def _is_main(self) -> bool:
        return bool(self.namespace.get("__name__") == "__main__")

    def run(self, types: modules.Types, built: Iterable[Built] = ()) -> None:
        for binder, digest, address, position in built:
            python = inspect.getsource(binder).replace(binder.__name__, "bind", 1)
            known = versions.built.setdefault((digest, address, position, self.options.disable), [])
            known += {Artifact(python, *self.kernels)} - set(known)
        for name in [name for name in self.namespace if not name.startswith("__")]:
            del self.namespace[name]
        if self._is_main:
            script.main(self.unit, self.namespace, self.options, types)
        else:
            modules.import_body(self.unit, self.namespace, self.options, types)

    def function(
        self, line: int, types: Mapping[str, Declared] | None = None, built: Any = ()
    ) -> Callable[..., Any]:
        """In format 1, this decorates the function on `line` of the source, which is compiled afresh."""
        codes = sources.nested_code(compile(self.unit.text, self.unit.file, "exec", dont_inherit=True))

        def decorate(python: FunctionType) -> Function:
            python.__code__ = next(
                c for c in codes if (c.co_qualname, c.co_firstlineno) == (python.__name__, line)
            )
            return Function(python, self.options, types)

        return decorate
