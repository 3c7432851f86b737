"""Planning a benchmark run as a list of cases, and carrying them out."""

from __future__ import annotations

import datetime
import importlib.metadata
import importlib.util
import json
import os
import platform
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hpfpy.benchmarks import peers
from hpfpy.benchmarks.measure import Case
from hpfpy.benchmarks.session import Row, Session
from hpfpy.benchmarks.suite import Kernel
from hpfpy.codegen import toolchain
from hpfpy_runtime.job.launch import cores
from hpfpy_runtime.machine import hardware

VERSION = 1
IMPLEMENTATIONS = ("numpy", *peers.IMPLEMENTED, "hpfpy")

_SECONDS = {"tiny": 0.0, "quick": 0.7, "full": 1.5}


@dataclass(frozen=True)
class Options:
    """What to run of each kernel. With `weak`, work grows with the ranks, from the preset on the fewest.

    Each of `disable` adds a variant of hpfpy without those optimizations, and `directives` adds those
    that have directives. Empty `arguments` means NumPy arrays for whole programs and both kinds otherwise.
    """

    preset: str
    ranks: tuple[int, ...]
    implementations: tuple[str, ...] = IMPLEMENTATIONS
    weak: bool = False
    arguments: tuple[str, ...] = ()
    disable: tuple[tuple[str, ...], ...] = ()
    directives: bool = False
    seconds: float | None = None


def installed(implementation: str) -> bool:
    return implementation not in ("numba", "scipy") or importlib.util.find_spec(implementation) is not None


def plan(kernels: Sequence[Kernel], options: Options) -> list[Case]:
    """The cases in the order in which they must run: for each size, NumPy's comes first."""
    return list(dict.fromkeys(case for kernel in kernels for case in _cases(kernel, options)))


def _cases(kernel: Kernel, options: Options) -> Iterator[Case]:
    seconds = _SECONDS[options.preset] if options.seconds is None else options.seconds
    for ranks in options.ranks:
        size = kernel.size(options.preset, ranks / min(options.ranks) if options.weak else 1)
        case = Case(
            kernel.name, "numpy", size, min(ranks if options.weak else max(options.ranks), cores()), seconds
        )
        yield case
        for name, implemented in peers.IMPLEMENTED.items():
            if name in options.implementations and kernel.name in implemented and installed(name):
                workers = {"scipy": case.ranks, "numba": min(ranks, cores()), "c-mpi": ranks}[name]
                yield replace(case, implementation=name, ranks=workers)
        if "hpfpy" in options.implementations:
            has_arrays = any(hasattr(argument, "shape") for argument in kernel.inputs("tiny"))
            usual = ("numpy", "distarray") if has_arrays and kernel.group != "programs" else ("numpy",)
            case = replace(case, implementation="hpfpy", ranks=ranks, arguments=options.arguments or usual)
            yield case
            yield from (replace(case, disable=disable) for disable in options.disable)
            yield from (replace(case, directives=key) for key in kernel.directives if options.directives)


class Runner:
    """Runs cases in a session. Peers' rows and references found in `keep` are used again."""

    def __init__(self, session: Session, keep: Path | None = None) -> None:
        self._session = session
        self._keep = keep or session.directory
        self._compile_times: dict[tuple[str, str], float] = {}

    def run(self, case: Case) -> list[Row]:
        kept = (
            self._keep
            / f"{case.kernel}-{'-'.join(map(str, case.size))}-{case.implementation}-{case.ranks}.json"
        )
        if kept.exists():
            return [row | {"reused": True} for row in json.loads(kept.read_text())]

        with_mpi = case.implementation in ("hpfpy", "c-mpi")
        measured = self._session.run(
            "measure.measure",
            *(case, self._session.directory, self._keep),
            ranks=case.ranks if with_mpi else None,
            threads=1 if with_mpi else case.ranks,
        )
        label = {"kernel": case.kernel, "implementation": case.implementation, "variant": case.variant}
        rows = [label | {"size": case.size, "ranks": case.ranks} | row for row in measured]
        for row in rows:
            if case.implementation == "hpfpy" and "compile_time" in row:
                # Later rank counts find the code in the cache.
                key = (case.kernel, case.variant)
                row["compile_time"] = self._compile_times.setdefault(key, row["compile_time"])
        if case.implementation != "hpfpy" and not any("error" in row for row in rows):
            kept.write_text(json.dumps(rows))
        return rows


def describe_machine() -> Row:
    """The node that the command runs on, and the software."""
    versions = {}
    for package in ("hpfpy", "numpy", "scipy", "numba", "mpi4py"):
        if importlib.util.find_spec(package):
            versions[package] = importlib.metadata.version(package)
    return {
        "date": datetime.datetime.now().isoformat(timespec="seconds"),
        "host": platform.node(),
        "system": platform.platform(),
        "cpu": hardware.cpu_name(),
        "cores": cores(),
        "caches": hardware.caches(1),
        "memory": hardware.memory(),
        "load": os.getloadavg()[0],
        "python": platform.python_version(),
        "versions": versions,
        "compiler": toolchain.identity(None),
        "settings": {name: value for name, value in os.environ.items() if name.startswith("HPFPY_")},
    }
