"""Studies of libraries' calls: each entry by itself, and a 3-D transform beside mpi4py-fft."""

from __future__ import annotations

import ast
import importlib.util
import math
import runpy
import time
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import hpfpy
import hpfpy_runtime as rt
from hpfpy.benchmarks import fingerprint, measure
from hpfpy.benchmarks.harness import Options
from hpfpy.benchmarks.session import Row, Session
from hpfpy_runtime.job import agreement, world

ENTRIES = (
    *("np.fft.fft(z)", "np.fft.rfft(v)", "np.fft.fft(a, axis=0)", "np.fft.rfft2(a)", "scipy.fft.fftn(c)"),
    *("scipy.fft.dct(a)", "np.sort(v)", "np.sort(a)", "np.sort(a, 0)", "np.argsort(v)", "np.argsort(a)"),
    *("np.argsort(k, stable=True)", "np.partition(v, 999)[999]", "np.partition(a, 9)[:, 9]", "np.median(v)"),
    *("np.nanmedian(a, 0)", "np.percentile(v, [5, 95])", "np.unique(k)", "np.histogram(v, 50)"),
    *("np.histogram2d(v, u, 30)", "np.cov(a)", "np.corrcoef(v, u)", "np.polyfit(u, v, 3)"),
    *("rng.random(n)", "rng.normal(size=n)", "rng.integers(999, size=n)", "rng.poisson(3.0, n)"),
    *("old.rand(n)", "old.randn(n)", "csr @ v", "csc @ v", "coo @ v", "csr.T @ v", "csr @ block"),
    *("np.linalg.inv(stack)", "np.linalg.solve(stack, stack)", "np.linalg.det(stack)"),
    *(
        "np.linalg.inv(wider)",
        "np.linalg.det(wider)",
        "np.linalg.cholesky(wider)",
        "np.linalg.svdvals(stack)",
    ),
    *("np.linalg.eigvalsh(stack)", "stack @ stack", "np.linalg.solve(s, s[0])", "np.linalg.cholesky(s)"),
    *("scipy.special.j0(v)", "scipy.special.erf(v)", "scipy.ndimage.gaussian_filter(a, 2.0)"),
    *("scipy.ndimage.uniform_filter(a, 5)", "scipy.ndimage.median_filter(a, 3)"),
    *("scipy.ndimage.map_coordinates(a, (99 * u * u, 99 * v * v))", "scipy.stats.norm.cdf(v)"),
    *("scipy.signal.fftconvolve(a, a[:99, :99])", "scipy.signal.fftconvolve(v, u[:999])"),
    *("scipy.sparse.linalg.cg(csr, v, maxiter=20)[0]", "rng.permutation(v)"),
)

_IMPORTS = "import numpy as np, scipy.fft, scipy.ndimage, scipy.signal, scipy.sparse.linalg, scipy.stats\n"
_ROUND_TRIP = "np.fft.irfftn(np.fft.rfftn(c), c.shape, (0, 1, 2))"
_TOLERANCE = 1e-9


@cache
def _operands(side: int) -> dict[str, Any]:
    """Most have `side` squared elements."""
    import scipy.sparse

    rng, n = np.random.default_rng(0), side * side
    v, u = rng.normal(size=(2, n))
    a, edge = v.reshape(side, side).copy(), round(n ** (1 / 3) / 8) * 8
    grid = scipy.sparse.diags([-1.0, -1, 4, -1, -1], [-side, -1, 0, 1, side], (n, n))
    dense = {"v": v.copy(), "u": u.copy(), "z": v + 1j * u, "k": rng.integers(n // 8, size=n), "a": a}
    dense |= {"c": rng.normal(size=(edge,) * 3), "block": rng.normal(size=(n, 4))}
    dense |= {"stack": rng.random((n // 9, 3, 3)) + 3 * np.eye(3), "s": a + a.T + side * np.eye(side)}
    dense |= {"wider": rng.random((n // 64, 8, 8)) + 8 * np.eye(8)}
    return dense | {"n": n} | {form: grid.asformat(form) for form in ("csr", "csc", "coo")}


def _function(text: str, names: Sequence[str], directory: Path) -> Any:
    """A function that returns the expression. It is in a file, which the compiler must read. Collective."""
    path = directory / f"entry_{text.encode().hex()[:200]}.py"
    with agreement.shared_errors(world.current()):
        if rt.rank() == 0:
            path.write_text(f"{_IMPORTS}\n\ndef entry({', '.join(names)}):\n    return {text}\n")
    return runpy.run_path(str(path))["entry"]


def _best(subject: measure.Subject, arguments: Any, seconds: float) -> float:
    times = [subject.run(arguments)[0] for _ in range(3)]
    return min(times + [subject.run(arguments)[0] for _ in range(min(int(seconds / min(times)), 50))])


def time_entries(texts: Sequence[str], side: int, seconds: float, directory: Path) -> Iterator[Row]:
    """On several ranks the operands are DistArrays, and the library is not timed."""
    comm = world.current().comm if rt.size() > 1 else None
    for text in texts:
        used = {node.id for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Name)}
        names = sorted(used - {"np", "scipy"})
        plain = _function(text, names, directory)
        ours = measure.Subject(hpfpy.jit(plain), comm, measure.by_rows if comm else np.copy)
        runs, row = [], {"call": text}
        for subject in ours, measure.Subject(plain):
            given = _operands(side) | {"rng": np.random.default_rng(0), "old": np.random.RandomState(0)}
            arguments = subject.copy(tuple(given[name] for name in names))
            runs.append((subject, arguments, subject.fingerprints(subject.run(arguments)[1], ())))
        if ours.leads:
            fingerprint.compare(runs[0][2], runs[1][2], _TOLERANCE)
        times = [1e3 * _best(subject, arguments, seconds) for subject, arguments, _ in runs[: 2 - bool(comm)]]
        yield row | dict(zip(("ours", "library"), times, strict=False))


def libraries(session: Session, options: Options) -> list[Row]:
    """Each call of a library by itself, in ms: the library's own, on threads, and on ranks with DistArrays"""
    side, most = {"tiny": 32, "quick": 1024, "full": 2048}[options.preset], max(options.ranks)
    call = ("libraries.time_entries", ENTRIES, side, 0.2 * options.effort, session.directory)
    threads = session.run(*call, threads=most)
    ranks = session.run(*call, ranks=most) if most > 1 and "hpfpy" in options.implementations else []
    on_ranks = {row.get("call"): row.get("ours") for row in ranks}
    return [
        {
            "call": f"`{row['call']}`",
            "library": row["library"],
            "threads": row["ours"],
            "ranks": on_ranks.get(row["call"]),
            "threads, × the library": row["library"] / row["ours"],
        }
        for row in threads
        if "call" in row
    ] + [row for row in threads + ranks if "error" in row]


def _our_round_trip(shape: tuple[int, ...], directory: Path) -> Callable[[], float]:
    function = hpfpy.jit(_function(_ROUND_TRIP, ["c"], directory))
    return _checked(rt.random(0, shape, "BLOCK, *, *"), function, lambda array: array.local)


def _their_round_trip(shape: tuple[int, ...], directory: Path) -> Callable[[], float]:
    import mpi4py_fft

    plan = mpi4py_fft.PFFT(world.current().comm, shape, dtype=float, grid=(-1,))
    field = mpi4py_fft.newDistArray(plan, False)
    np.random.default_rng(rt.rank()).random(out=field)
    return _checked(field, lambda array: plan.backward(plan.forward(array)), np.asarray)


def _checked(field: Any, round_trip: Callable[[Any], Any], own: Callable[[Any], Any]) -> Callable[[], float]:
    """What times one round trip, and sees that it gives the field back."""
    subject = measure.Subject(round_trip, world.current().comm)

    def once() -> float:
        seconds, result = subject.run((field,))
        if not all(map(np.allclose, own(result), own(field))):
            raise fingerprint.WrongResult("the inverse does not give the field back")
        return seconds

    return once


def time_round_trip(who: str, n: int, directory: Path) -> Iterator[Row]:
    comm, shape = world.current().comm, (n, n, n)
    if who == "hpfpy":
        hpfpy.jit(_function(_ROUND_TRIP, ["c"], directory))(rt.random(0, (24, 24, 24), "BLOCK, *, *"))
    idle, start = measure.resident(), time.perf_counter()
    measure.forget_peak()
    once = (_our_round_trip if who == "hpfpy" else _their_round_trip)(shape, directory)
    once()
    set_up, seconds = time.perf_counter() - start, min(once() for _ in range(5))
    share, peak = 8 * math.prod(shape) / comm.size, max(comm.allgather(measure.resident("VmHWM") - idle))
    figures = {"ms": 1e3 * seconds, "first, with planning": 1e3 * set_up, "peak MB": peak / 1e6}
    yield {"by": who, "n": n, "ranks": comm.size} | figures | {"in shares of the field": peak / share}


def transforms(session: Session, options: Options) -> list[Row]:
    """A real 3-D transform and its inverse on slabs, beside mpi4py-fft if that is installed"""
    n = {"tiny": 32, "quick": 192, "full": 256}[options.preset]
    return [
        row
        for ranks in sorted({1, *options.ranks})
        for who in ("hpfpy", "mpi4py-fft")
        if importlib.util.find_spec(who.replace("-", "_"))
        for row in session.run("libraries.time_round_trip", who, n, session.directory, ranks=ranks)
    ]
