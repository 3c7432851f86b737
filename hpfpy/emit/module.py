"""The emitted module: its edges, and the helpers that it needs."""

import ast
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np

from hpfpy import driver, recovery
from hpfpy.analysis.aliases import stored_buffers
from hpfpy.codegen.library import Library
from hpfpy.codegen.listing import Listing
from hpfpy.codegen.regions import Context
from hpfpy.diagnostics import Diagnostic
from hpfpy.emit.control import Control
from hpfpy.emit.knowledge import Known, Writer, refusal, safe
from hpfpy.emit.launches import Launcher
from hpfpy.frontend.lowering.lower import Stretch
from hpfpy.ir.nodes import Buffer, Var
from hpfpy.ir.printing import class_name
from hpfpy.report.explanation import machine_for
from hpfpy.report.rehearsal import Rehearsal
from hpfpy_runtime.calls.inputs import Kind
from hpfpy_runtime.calls.records import MARK
from hpfpy_runtime.calls.routines import routine_of
from hpfpy_runtime.calls.versions import Request, Version
from hpfpy_runtime.data.state import Facts
from hpfpy_runtime.job import world
from hpfpy_runtime.machine import cost

MAX_WRITTEN_OUT = 4096
"""The most elements of a global array that the module will spell out."""


class Emitted(NamedTuple):
    python: str
    notes: list[Diagnostic]


class _Reached(BaseException):
    """Ends a dry run at its first stretch, with the `values` that its reads gave and its `parts`."""

    def __init__(self, request: Request) -> None:
        self.stretch, self.disable = recovery.find_stretch(request), request.options.disable
        self.values, self.parts = list(request.inputs.values), list(request.inputs.parts)


@dataclass
class _FirstStretch(Rehearsal):
    def compile(self, request: Request) -> Version:
        raise _Reached(request)


def emit(rehearsal: Rehearsal, ranks: int, library: Library, library_file: str) -> Emitted:
    """Raises CompileError for what plain mpi4py cannot do. Kernels are added to `library`."""
    reached = _first_stretch(rehearsal)
    with cost.assume(machine_for(ranks)), world.pretend(ranks) as pretended:
        pretended.force_parallel = True
        return _Module(rehearsal, reached, ranks, library).text(library_file)


def _first_stretch(rehearsal: Rehearsal) -> _Reached:
    try:
        _FirstStretch(rehearsal.function, rehearsal.arguments).run(machine_for(1))
    except _Reached as reached:
        return reached
    raise ValueError(f"`{rehearsal.function.__name__}` has nothing to compile")


class _Module:
    def __init__(self, rehearsal: Rehearsal, reached: _Reached, ranks: int, library: Library) -> None:
        self.python, self.arguments, self.reached = rehearsal.function.python, rehearsal.arguments, reached
        self.stretch: Stretch = reached.stretch
        if not self.stretch.function.body:
            raise refusal(self.stretch.exits[0].reason, self.stretch.function.span)
        self.function, aliases = driver.plan(self.stretch.function, reached.disable)
        self.variables = {k: read.key for k, read in enumerate(self.stretch.inputs) if read.how == "variable"}
        names = {k: safe(name) for k, name in self.variables.items()}
        self.out = Writer(ranks, aliases, names, self.function.span)
        self.launcher = Launcher(
            self.out, Context(self.function, aliases, library, True, has_runtime=False), self.function.name
        )
        self.checks: dict[str, tuple[str, str]] = {}

    def text(self, library_file: str) -> Emitted:
        out = self.out
        routine = routine_of(self.python)
        assert routine is not None
        self._receive()
        out.fix(*self.function.guards)
        Control(self.function, self.stretch.exits, self.launcher, routine.steps).block(self.function.body)
        checks = [
            f"{safe(name)}={self._check(name)}" for name in self.arguments if name in self.variables.values()
        ]
        body = [
            *Listing(f"@{out.constants.helper('accepts')}(", checks, ")").lines(0),
            *Listing(f"def {self.python.__name__}(", list(self._parameters()), "):").lines(0),
            *out.lines,
        ]
        definitions = [
            line for lines in self.launcher.kernels.values() for line in lines
        ] + out.constants.lines
        source = PurePath(self.function.span.file).name
        head = [
            f"# {MARK} from {ascii(source)[1:-1]}.",
            '"""Every rank passes whole NumPy arrays, and sees them updated."""',
            *("import ctypes", "import functools", "import inspect", "import math", "import struct"),
            *(
                "import warnings",
                "from pathlib import Path",
                "",
                "import numpy as np",
                "from mpi4py import MPI",
                "",
            ),
            f"RANKS = {out.size}",
            "comm = MPI.COMM_WORLD.Dup()",
            "rank = comm.rank",
            f"library = ctypes.CDLL(str(Path(__file__).resolve().with_name({library_file!a})))",
            "box = np.index_exp",
        ]
        parts = ["\n".join(head), *_helpers(out.constants.helpers), "\n".join(definitions), "\n".join(body)]
        return Emitted("\n\n\n".join(filter(None, parts)) + "\n", list(out.notes.values()))

    def _parameters(self) -> Iterator[str]:
        starred = False
        for name, parameter in inspect.signature(self.python).parameters.items():
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                raise refusal("the function takes any number of arguments", self.function.span)
            if parameter.kind is parameter.KEYWORD_ONLY and not starred:
                starred = True
                yield "*"
            default = "" if parameter.default is parameter.empty else f"={self._literal(parameter.default)}"
            yield safe(name) + default

    def _check(self, name: str) -> str:
        if name in self.checks and name not in self.out.fixed:
            helper, arguments = self.checks[name]
        else:
            helper, arguments = "exactly", self._literal(self.arguments[name])
        return f"{self.out.constants.helper(helper)}({arguments})"

    def _literal(self, value: Any) -> str:
        if isinstance(value, np.ndarray) and value.size <= MAX_WRITTEN_OUT:
            return f"np.array({self._literal(value.tolist())}, {value.dtype.name!r}).reshape({value.shape})"
        if isinstance(value, np.generic):
            return f"np.{type(value).__name__}({self._literal(value.item())})"
        if type(value) in (list, tuple):
            items = "".join(f"{self._literal(item)}, " for item in value)
            return f"[{items[:-2]}]" if type(value) is list else f"({items[:-1]})"
        if isinstance(value, float | complex) and not np.isfinite(value):
            return f"{type(value).__name__}({str(value)!r})"
        if value is None or type(value) in (bool, int, float, complex, str):
            return ascii(value)
        raise refusal(f"it reads a {type(value).__name__} that cannot be written out", self.function.span)

    def _receive(self) -> None:
        """Bind the parameters of the stretch: to arguments, or to the values that it found elsewhere."""
        out, parameters, slots = (
            self.out,
            iter(zip(self.function.parameters, self.reached.parts, strict=True)),
            set(),
        )
        for number, read in enumerate(self.stretch.inputs):
            kind, argument = read.found, self.variables.get(number)
            if read.of in self.variables and read.how == "contents":
                raise refusal("the values of an array are compiled in", self.function.span)
            if read.of in self.variables and read.how in ("value", "equals"):
                out.fixed.add(self.variables[read.of])
            if not isinstance(kind, Kind) or kind.form not in ("number", "scalar", "array", "transposed"):
                continue
            if kind.view is not None or (kind.slot is not None and kind.slot in slots):
                raise refusal("it reads a view, or one array under two names", self.function.span)
            (parameter, part), value = next(parameters), self.reached.values[number]
            given = safe(argument) if argument else self._literal(value)
            if given != safe(parameter.name):
                out.add(f"{safe(parameter.name)} = {given}")
            if isinstance(parameter, Var):
                out.state.scalars[parameter] = Known(part, frozenset([argument] if argument else []))
                self.checks[argument or ""] = "number", class_name(parameter.type)
                continue
            slots.add(kind.slot)
            self._receive_array(parameter, [next(parameters)[0] for _ in value.shape], value, argument)

    def _receive_array(self, array: Buffer, extents: list[Any], value: Any, argument: str | None) -> None:
        out, written = self.out, array in stored_buffers(self.function.body)
        if written and not argument:
            raise refusal("it changes an array that is not an argument", self.function.span)
        out.state.arrays[array] = Facts(value.shape, value.dtype, defined=True, replicated=True)
        out.state.scalars |= {extent: Known(n) for extent, n in zip(extents, value.shape, strict=True)}
        if extents:
            targets = ", ".join(safe(extent.name) for extent in extents) + ("," if len(extents) == 1 else "")
            out.add(f"{targets} = {safe(array.name)}.shape")
        fields = [repr(value.dtype.name), *map(str, value.shape), *(["written=True"] if written else [])]
        self.checks[argument or ""] = "array", ", ".join(fields)


def _helpers(used: set[str]) -> list[str]:
    """Their definitions in support.py."""
    source = (files("hpfpy.emit") / "support.py").read_text(encoding="utf-8")
    found = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef | ast.ClassDef))
    return [ast.get_source_segment(source, node) or "" for node in found if node.name in used]
