"""Running cases on ranks that stay alive: rank 0 chooses them, and all compare the results with CPython's."""

import contextlib
import faulthandler
import hashlib
import inspect
import os
import runpy
import sys
import time
import traceback
from pathlib import Path
from unittest import mock

import numpy as np
from expressions import ARRAYS

import hpfpy
import hpfpy_runtime as rt
from hpfpy import driver
from hpfpy.analysis import parallel
from hpfpy.analysis.aliases import find_aliases
from hpfpy.diagnostics import CompileError
from hpfpy.ir.nodes import For
from hpfpy.ir.walk import statements
from hpfpy_runtime.execute import queue
from hpfpy_runtime.job import world

sys.path.insert(0, str(Path(__file__).parents[1]))
import oracle  # noqa: E402

PATIENCE = 100
"""Seconds after which a case counts as hung."""

STALE = []


def audited(*args, optimize=driver.optimize_loops):
    """A stale mark of independence gives a wrong answer only if that very loop is split, as it seldom is."""
    aliases = find_aliases(body := optimize(*args))
    for loop in statements(body):
        if isinstance(loop, For) and loop.independent and not loop.asserted:
            try:
                parallel._refute(loop, aliases)
            except CompileError as error:
                STALE.append(str(error))
    return body


driver.optimize_loops = audited


def arguments(case, call, names):
    """Small whole numbers and quarters, whose sums are exact in any order."""
    random, sizes = np.random.default_rng(call.sizes), dict(zip("nml", call.sizes, strict=True))
    n = sizes["n"]
    values = {"p": random.integers(-n, n, n), "r": random.permutation(n), "steps": call.steps, **sizes}
    values["o"] = np.sort(random.integers(0, n + 1, n + 1))
    values["p"][n // 2] += 2 * n * call.stray
    shapes = {name: [sizes[axis] for axis in axes] for name, axes in ARRAYS.items()}
    shapes["w"] = [max(call.sizes) ** 2 + max(call.sizes)]
    for name in sorted(shapes.keys() & names):
        dtype = np.dtype(case.dtypes.get(name, "float64"))
        numbers = random.integers(-20, 21, shapes[name])
        values[name] = (numbers / 4 if dtype.kind == "f" else numbers).astype(dtype)
        if case.order == "F":
            values[name] = np.asfortranarray(values[name])
        elif case.order == "strided":
            values[name] = values[name].repeat(2, axis=-1)[..., ::-2]
    values["g"] = 3 if any("int" in dtype for dtype in case.dtypes.values()) else 1.5
    return {name: values[name] for name in names}


def compare(case, call, compiled, reference):
    """Collective. Everything is gathered before anything is compared, so a mismatch leaves no rank behind."""
    names = list(inspect.signature(reference).parameters)
    theirs, ours = arguments(case, call, names), arguments(case, call, names)
    ours |= {name: rt.distribute(ours[name], dist) for name, dist in call.dists.items() if name in ours}
    if call.twice:  # The second call meets cached plans, and the halos that the first has left.
        compiled, reference = twice(compiled), twice(reference)
    expected, failure = oracle.outcome(reference, theirs.values())
    engine = queue.current()
    with (
        mock.patch.object(engine, "cache", call.cache or engine.cache),
        mock.patch.object(engine, "threads", {1: 3, 2: 2}.get(call.ranks, 1)),
        mock.patch.object(world.current(), "force_parallel", call.forced),
    ):
        actual, error = oracle.outcome(compiled, ours.values())
    if error and not (failure and isinstance(error, expected)):
        raise error
    assert bool(error) == bool(failure), f"NumPy raises {failure!r}"
    if not failure:
        actual, ours = gathered(actual), gathered(tuple(ours.values()))
        theirs = tuple(theirs.values())
        if call.dists:  # A DistArray has no memory order.
            actual, expected, ours, theirs = map(in_rows, (actual, expected, ours, theirs))
        oracle.assert_same(actual, expected, case.tolerance)
        oracle.assert_same(ours, theirs, case.tolerance, f"({', '.join(names)})")


def twice(function):
    return lambda *args: (function(*args), function(*args))[1]


def in_rows(value):
    if isinstance(value, tuple):
        return tuple(map(in_rows, value))
    return value.copy("C") if isinstance(value, np.ndarray) else value


def gathered(value):
    if isinstance(value, tuple):
        return tuple(map(gathered, value))
    return value.gather() if isinstance(value, rt.DistArray) else value


class Ranks:
    """`folder` receives the programs, and in `latest.txt` the case in hand, in case it ends the job."""

    def __init__(self, folder, compare=compare):
        rt.size()
        from mpi4py import MPI

        self.folder, self.comm, self.compare = Path(folder), MPI.COMM_WORLD, compare
        self.first = {k: self.comm.Split(self.comm.rank < k) for k in range(1, self.comm.size + 1)}

    def check(self, case):
        """What went wrong, or None."""
        path = self.folder / f"program_{hashlib.sha256(repr(case).encode()).hexdigest()[:12]}.py"
        path.write_text(case.source)
        (self.folder / "latest.txt").write_text(f"{case.source}\n{case!r}\n")
        self.meet()
        return self.run(*self.comm.bcast((case, path)))

    def check_all(self, cases):
        """Fail, naming those of the `cases` that do. Collective."""

        def main():
            problems = [f"{name}:\n{found}" for name, case in cases.items() if (found := self.check(case))]
            assert not problems, "\n".join(problems)

        self.lead(main)

    def lead(self, main):
        """Rank 0 runs `main`, and the others take part in each `check` that it makes. Collective."""
        if self.comm.rank == 0:
            main()
        while True:
            self.meet()
            if (order := self.comm.bcast(None)) is None:
                return
            self.run(*order)

    def meet(self):
        """A barrier that leaves the cores to the rank that is compiling."""
        request, start = self.comm.Ibarrier(), time.monotonic()
        while not request.Test():
            time.sleep(min((time.monotonic() - start) / 10, 0.02))

    def run(self, case, path):
        reference = runpy.run_path(str(path))["kernel"]
        compiled = hpfpy.jit(reference, strict=case.strict, disable=case.disable)
        for call in case.calls:
            problem = None
            faulthandler.dump_traceback_later(PATIENCE, exit=True)
            if self.comm.rank < call.ranks:
                # Most of the C compiler's time goes into optimizing, which few faults depend on.
                flags = {} if case.optimize else {"HPFPY_CFLAGS": "-O0"}
                quickly = contextlib.nullcontext() if case.optimize else oracle.in_one_piece()
                with rt.use(self.first[call.ranks]), mock.patch.dict(os.environ, flags), quickly:
                    try:
                        STALE.clear()
                        self.compare(case, call, compiled, reference)
                        assert not STALE, STALE[0]
                    except Exception:
                        problem = f"{case.source}\n{call}, rank {self.comm.rank}\n{traceback.format_exc(-5)}"
            self.meet()
            faulthandler.cancel_dump_traceback_later()
            if problem := next(filter(None, self.comm.allgather(problem)), None):
                return problem
        return None
