"""Verifying and timing one implementation of one kernel. This runs inside a `Session`'s processes."""

from __future__ import annotations

import ast
import contextlib
import gc
import importlib.util
import math
import pickle
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

import hpfpy_runtime as rt
from hpfpy.benchmarks import fingerprint
from hpfpy.benchmarks.inputs import Arguments
from hpfpy.benchmarks.session import Row
from hpfpy.benchmarks.suite import KERNELS, Kernel, Size
from hpfpy_runtime.data import trace
from hpfpy_runtime.job import agreement, world

THREADS = "threads"
_FEWEST_RUNS, _MOST_RUNS = 3, 7
_PATIENCE = 5
"""A first run also pays for fresh pages, so it stands alone only if it is this many times too long."""


@dataclass(frozen=True)
class Case:
    """One implementation of one kernel. For peers without MPI, and if `threaded`, `ranks` counts threads.

    `arguments` lists how hpfpy gets its arrays, "numpy" or "distarray"; each gives a row. `directives` is
    a key of `Kernel.directives`. Runs repeat for about `seconds`.
    """

    kernel: str
    implementation: str
    size: Size
    ranks: int
    seconds: float
    arguments: tuple[str, ...] = ()
    disable: tuple[str, ...] = ()
    directives: str | None = None
    threaded: bool = False

    @property
    def variant(self) -> str:
        if self.threaded:
            return THREADS
        return f"no {', '.join(self.disable)}" if self.disable else self.directives or ""


class Subject:
    """A function under test, with the way it takes arrays. `comm` is None without MPI."""

    def __init__(self, function: Callable[..., Any], comm: Any = None, place: Any = np.copy) -> None:
        self.function, self.comm, self._place = function, comm, place
        self.leads = comm is None or comm.rank == 0

    def copy(self, arguments: Arguments) -> Arguments:
        """Fresh arguments. Arrays much smaller than the largest are never distributed."""
        largest = max((a.size for a in arguments if isinstance(a, np.ndarray)), default=0)
        return tuple(
            (self._place if 16 * a.size >= largest else np.copy)(a) if isinstance(a, np.ndarray) else a
            for a in arguments
        )

    def run(self, arguments: Arguments) -> tuple[float, Any]:
        """The seconds until the last rank has finished, and the result."""
        if self.comm:
            self.comm.Barrier()
        start = time.perf_counter()
        result = self.function(*arguments)
        return max(self.everyone(time.perf_counter() - start)), result

    def everyone(self, value: Any) -> list[Any]:
        return list(self.comm.allgather(value)) if self.comm else [value]

    def fingerprints(self, result: Any, arguments: Arguments) -> list[fingerprint.Fingerprint]:
        """Of what was returned and of the arguments afterwards; on rank 0 only."""
        prints = []
        for value in (*(result if isinstance(result, tuple) else [result]), *arguments):
            whole = value.gather(root=0) if hasattr(value, "gather") else value
            if self.leads and whole is not None:
                prints.append(fingerprint.take(whole))
        return prints


class SelfTimed(Subject):
    """A function that returns the seconds that count, and has no other result."""

    def run(self, arguments: Arguments) -> tuple[float, Any]:
        return self.function(*arguments), None


def resident(field: str = "VmRSS") -> int:
    """Bytes of this process in memory: now, or at the peak with "VmHWM". 0 if the system does not say."""
    try:
        found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    except OSError:
        return 0
    return 1024 * int(found[1]) if found else 0


def forget_peak() -> None:
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def compiled(
    kernel: Kernel, directory: Path, disable: tuple[str, ...] = (), directives: str | None = None
) -> Any:
    """Build a kernel on rank 0 and import it on all. Returns its entry function. Collective."""
    directory = directory / "-".join([kernel.name, directives or "automatic", *disable])
    with agreement.shared_errors(world.current()):
        if rt.rank() == 0 and not (directory / f"{kernel.name}.py").exists():
            from hpfpy.build import build

            directory.mkdir(exist_ok=True)
            source = directory / kernel.path.name
            source.write_text(_directed(kernel, directives) if directives else kernel.path.read_text())
            build(source, output=directory, disable=frozenset(disable))
    spec = importlib.util.spec_from_file_location(kernel.name, directory / f"{kernel.name}.py")
    assert spec and spec.loader
    module = sys.modules[kernel.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.kernel


def _directed(kernel: Kernel, directives: str) -> str:
    """The kernel's source with directives at the top of its entry function."""
    lines = kernel.path.read_text().splitlines(keepends=True)
    functions = (node for node in ast.parse("".join(lines)).body if isinstance(node, ast.FunctionDef))
    entry = next(function for function in functions if function.name == "kernel")
    lines.insert(
        entry.body[0].lineno - 1, "".join(f"    #HPF$ {line}\n" for line in kernel.directives[directives])
    )
    return "".join(lines)


def by_rows(array: Any) -> Any:
    return rt.distribute(array, ", ".join(["BLOCK", *"*" * (array.ndim - 1)]))


def verified(kernel: Kernel, subject: Subject, pristine: Arguments) -> Arguments:
    """Fresh arguments for a subject, which has just agreed with NumPy on them. Collective."""
    prints = []
    for one in subject, Subject(kernel.function()):
        arguments = one.copy(pristine)
        prints.append(one.fingerprints(one.run(arguments)[1], arguments))
    if subject.leads:
        fingerprint.compare(prints[0], prints[1], kernel.tolerance)
    return subject.copy(pristine)


def measure(cases: Sequence[Case], directory: Path, references: Path) -> Iterator[Row]:
    """{"rows": ...} for each case. NumPy's case must have run before any other of its kernel and size."""
    for case in cases:
        yield {"rows": list(_rows(case, directory, references))}
        gc.collect()


def _rows(case: Case, directory: Path, references: Path) -> Iterator[Row]:
    kernel = KERNELS[case.kernel]
    size = kernel.reference_size(case.size) if case.implementation == "numpy" else case.size
    subjects, seconds = _prepare(case, directory)
    if case.implementation in ("hpfpy", "numba"):
        # The first call compiles, and a tiny one does little else.
        seconds += next(iter(subjects.values())).run(kernel.inputs("tiny"))[0]
    if case.implementation == "hpfpy":
        # On another number of ranks the code is in the cache, so the first time counts.
        noted = directory / f"{case.kernel}-{replace(case, threaded=False).variant}.seconds"
        if rt.rank() == 0:
            seconds = float(noted.read_text()) if noted.exists() else seconds
            noted.write_text(str(seconds))
    pristine = kernel.make(*size)

    for passed, subject in subjects.items():
        row: Row = {"arguments": passed}
        if case.implementation not in ("numpy", "scipy", "devito"):
            row["compile_time"] = seconds
        try:
            row |= _time(case, subject, size, pristine, references)
        except fingerprint.WrongResult as error:
            row["error"] = f"wrong result: {error}"
        if size != case.size and "time" in row:
            row |= {"time": row["time"] * (case.size[0] / size[0]) ** kernel.power, "extrapolated_from": size}
        yield row


def _prepare(case: Case, directory: Path) -> tuple[dict[str, Subject], float]:
    """The subject for each way of passing arrays, and the seconds that building took."""
    kernel = KERNELS[case.kernel]
    if case.implementation == "numpy":
        return {"numpy": Subject(kernel.function())}, 0
    if case.implementation in ("scipy", "numba", "devito"):
        peers = importlib.import_module(f"hpfpy.benchmarks.peers.with_{case.implementation}")
        return {
            "numpy": (SelfTimed if case.implementation == "devito" else Subject)(getattr(peers, case.kernel))
        }, 0

    comm = None if case.threaded else world.current().comm
    start = time.perf_counter()
    if case.implementation == "c-mpi":
        from hpfpy.benchmarks.peers import with_mpi

        library = directory / "with_mpi.so"
        with agreement.shared_errors(world.current()):
            if rt.rank() == 0:
                with_mpi.build(library)
        subjects = {"rows": Subject(with_mpi.load(library, case.kernel), comm, with_mpi.Rows)}
    else:
        function = compiled(kernel, directory, case.disable, case.directives)
        places = {"numpy": np.copy, "distarray": by_rows}
        subjects = {passed: Subject(function, comm, places[passed]) for passed in case.arguments}
    return subjects, time.perf_counter() - start


def _time(case: Case, subject: Subject, size: Size, pristine: Arguments, references: Path) -> Row:
    kernel = KERNELS[case.kernel]
    verified = []
    if (small := kernel.reference_size(size)) != size:
        arguments = subject.copy(kernel.make(*small))
        _verify(case, subject, small, subject.fingerprints(subject.run(arguments)[1], arguments), references)
        verified.append(f"numpy at {small[0]}")

    idle = resident()
    arguments = subject.copy(pristine)
    forget_peak()
    with _observed(case, subject) as row:
        first, result = subject.run(arguments)
    row["peak_memory"] = max(subject.everyone(resident("VmHWM") - idle)) if idle else None
    if authority := _verify(case, subject, size, subject.fingerprints(result, arguments), references):
        verified.append(authority)
    returned = result if isinstance(result, tuple) else (result,)
    row["arrays"] = [
        math.prod(a.shape) * a.dtype.itemsize for a in (*pristine, *returned) if hasattr(a, "shape")
    ]
    del result, returned, arguments

    times = [first]
    start = time.perf_counter()
    # hpfpy's first run at a new size may compile.
    fewest = _FEWEST_RUNS if first < _PATIENCE * case.seconds else 1 + (case.implementation == "hpfpy")
    while len(times) < fewest or (
        len(times) < _MOST_RUNS and max(subject.everyone(time.perf_counter() - start)) + first < case.seconds
    ):
        times.append(subject.run(subject.copy(pristine))[0])
    if case.implementation == "hpfpy":
        row["forms"] = _forms(subject, pristine)
    return row | {"time": min(times), "times": times, "verified": ", ".join(verified)}


def _forms(subject: Subject, pristine: Arguments) -> list[str]:
    """How the regions ran, most time first. Recording takes time, so it gets a run of its own."""
    arguments = subject.copy(pristine)
    with trace.record() as events:
        subject.run(arguments)
    launches = [event for event in events if isinstance(event, trace.Launch)]
    seconds: dict[str, float] = defaultdict(float)
    for launch in launches:
        seconds[launch.form] += launch.compute
    for graph in (event for event in events if isinstance(event, trace.Schedule)):
        seconds["tasks"] += graph.compute
    forms = sorted(seconds, key=seconds.__getitem__, reverse=True)
    if (depth := max((launch.depth for launch in launches), default=0)) > 1:
        forms.append(f"halo {depth} deep")
    return forms


@contextlib.contextmanager
def _observed(case: Case, subject: Subject) -> Iterator[Row]:
    """Fill a row with what hpfpy's runtime did inside the block."""
    row: Row = {}
    if case.implementation != "hpfpy":
        yield row
        return
    with rt.stats() as counts:
        yield row
    row["bytes"], row["messages"] = (
        sum(subject.everyone(counts.bytes)),
        sum(subject.everyone(counts.messages)),
    )
    row["reorganizations"], row["interpreted"] = counts.reorganizations, counts.interpreted


def _verify(
    case: Case, subject: Subject, size: Size, found: list[fingerprint.Fingerprint], references: Path
) -> str:
    """Compare with the reference of this size, and return who made that. Collective.

    NumPy makes it. At a size beyond NumPy's reach, the first implementation to get there does.
    """
    kernel = KERNELS[case.kernel]
    path = references / f"{case.kernel}-{'-'.join(map(str, size))}.pickle"
    authority, problem = "", None
    if subject.leads:
        try:
            if case.implementation != "numpy" and path.exists():
                authority, expected = pickle.loads(path.read_bytes())
                exact = (case.implementation, authority) == ("hpfpy", "numpy")
                fingerprint.compare(found, expected, kernel.tolerance or (0 if exact else None))
            elif case.implementation == "numpy" or size != kernel.reference_size(size):
                path.write_bytes(pickle.dumps((case.implementation, found)))
            else:
                problem = "NumPy's run failed, so there is nothing to compare with"
        except fingerprint.WrongResult as error:
            problem = f"{error} (against {authority}, at size {size[0]})"
    if problem := subject.everyone(problem)[0]:
        raise fingerprint.WrongResult(problem)
    return authority
