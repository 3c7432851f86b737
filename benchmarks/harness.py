"""Planning a benchmark run as a list of cases, and carrying them out."""

from __future__ import annotations

import datetime
import importlib.metadata
import importlib.util
import json
import os
import platform
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from hpfpy.benchmarks import peers
from hpfpy.benchmarks.measure import THREADS, Case
from hpfpy.benchmarks.session import Row, Session
from hpfpy.benchmarks.suite import Kernel
from hpfpy.codegen import toolchain
from hpfpy_runtime.job.launch import cores
from hpfpy_runtime.machine import hardware

VERSION = 2
IMPLEMENTATIONS = ("numpy", *peers.IMPLEMENTED, "hpfpy", THREADS)
"""The last is hpfpy as plain `python` runs it: one rank, with a thread for each of the others' ranks."""

_SECONDS = {"tiny": 0.0, "quick": 0.4, "full": 0.8}


@dataclass(frozen=True)
class Options:
    """What to run of each kernel. With `weak`, work grows with the ranks, from the preset on the fewest.

    Each of `disable` adds a variant of hpfpy without those optimizations, and `directives` adds those
    that have directives. Empty `arguments` means NumPy arrays for whole programs and both kinds otherwise.
    Cases that need the same kind of process share one, unless each is `isolated`.
    """

    preset: str
    ranks: tuple[int, ...]
    implementations: tuple[str, ...] = IMPLEMENTATIONS
    weak: bool = False
    arguments: tuple[str, ...] = ()
    disable: tuple[tuple[str, ...], ...] = ()
    directives: bool = False
    seconds: float | None = None
    isolated: bool = False

    @property
    def effort(self) -> float:
        """The share of a study's full sizes and repetitions that the preset asks for."""
        return {"tiny": 0.002, "quick": 0.3, "full": 1.0}[self.preset]


def installed(implementation: str) -> bool:
    return (
        implementation not in ("numba", "scipy", "devito")
        or importlib.util.find_spec(implementation) is not None
    )


def plan(kernels: Sequence[Kernel], options: Options) -> list[Case]:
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
                workers = {"scipy": case.ranks, "c-mpi": ranks}.get(name, min(ranks, cores()))
                yield replace(case, implementation=name, ranks=workers)
        if THREADS in options.implementations and ranks <= cores():
            yield replace(case, implementation="hpfpy", ranks=ranks, arguments=("numpy",), threaded=True)
        if "hpfpy" in options.implementations:
            has_arrays = any(hasattr(argument, "shape") for argument in kernel.inputs("tiny"))
            usual = ("numpy", "distarray") if has_arrays and not kernel.is_program else ("numpy",)
            case = replace(case, implementation="hpfpy", ranks=ranks, arguments=options.arguments or usual)
            yield case
            yield from (replace(case, disable=disable) for disable in options.disable)
            yield from (replace(case, directives=key) for key in kernel.directives if options.directives)


def run(session: Session, cases: Sequence[Case], isolated: bool = False) -> Iterator[tuple[Case, list[Row]]]:
    """Each case with its rows. NumPy's cases go first, since the others are verified against them.

    A case that the session has run before, or a peer's that it has kept, is not run again.
    """
    batches: dict[tuple[int, int, int], list[Case]] = defaultdict(list)
    for number, case in enumerate(cases):
        if (stored := _stored(session, case)).exists():
            yield case, [row | {"reused": True} for row in json.loads(stored.read_text())]
        else:
            kind = IMPLEMENTATIONS.index(THREADS if case.threaded else case.implementation)
            batches[kind, case.ranks, number * isolated].append(case)
    for _, waiting in sorted(batches.items()):
        while waiting:  # A crash ends the process, and costs only the case that it was at.
            with_mpi = waiting[0].implementation in ("hpfpy", "c-mpi") and not waiting[0].threaded
            before = len(waiting)
            outcomes = session.stream(
                "measure.measure",
                *(waiting, session.directory, session.keep),
                ranks=waiting[0].ranks if with_mpi else None,
                threads=1 if with_mpi else waiting[0].ranks,
            )
            for outcome in outcomes:
                if waiting:
                    case = waiting.pop(0)
                    yield case, _record(session, case, outcome.get("rows", [outcome]))
            if len(waiting) == before:
                yield (case := waiting.pop(0)), _record(session, case, [{"error": "the job gave no result"}])


def _stored(session: Session, case: Case) -> Path:
    words = (case.kernel, *case.size, case.implementation, case.ranks, case.variant, *case.arguments)
    folder = session.directory if case.implementation == "hpfpy" else session.keep
    return folder / f"{'-'.join(map(str, words))}.json"


def _record(session: Session, case: Case, measured: list[Row]) -> list[Row]:
    label = {"kernel": case.kernel, "implementation": case.implementation, "variant": case.variant}
    rows = [label | {"size": list(case.size), "ranks": case.ranks} | row for row in measured]
    if not any("error" in row for row in rows):
        _stored(session, case).write_text(json.dumps(rows))
    return rows


def describe_machine() -> Row:
    """The node that the command runs on, and the software."""
    versions = {}
    for package in ("hpfpy", "numpy", "scipy", "numba", "devito", "mpi4py"):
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
