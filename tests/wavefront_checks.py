"""Checks kernels/wavefronts.hpy against CPython: `wavefront_checks.py MODULE [NAME... | --lattices]`."""

import itertools
import runpy
import sys
from functools import partial
from pathlib import Path
from unittest import mock

import numpy as np
import oracle

import hpfpy_runtime as rt
from hpfpy_runtime.data import exchange, trace
from hpfpy_runtime.plan.tasks import runs

SOURCE = Path(__file__).parent / "kernels" / "wavefronts.hpy"
ROUNDING = 1e-11


def uniform(*shape):
    return np.random.default_rng(shape).random(shape)


def dominant(n):
    """Symmetric and positive definite, so that it needs no pivoting."""
    return (uniform(n, n) + uniform(n, n).T) / 2 + n * np.eye(n)


def unsymmetric(n):
    return uniform(n, n) + n * np.eye(n)


def letters(n, dtype=np.uint8):
    return (4 * uniform(n)).astype(dtype)


def scores(count):
    return 5 * np.eye(count, dtype=np.int32) - 2


# Arguments for a size, and the tolerance: none unless sums are reordered.
CASES = {
    **dict.fromkeys(
        ("lu_outer", "lu_loops", "lu_rows", "lu_dots", "crout"), (lambda n: [unsymmetric(n)], ROUNDING)
    ),
    **dict.fromkeys(
        ("cholesky_dots", "cholesky_columns", "cholesky_loops", "ldl"), (lambda n: [dominant(n)], ROUNDING)
    ),
    **dict.fromkeys(
        ("eliminate", "forward", "forward_loops", "backward"),
        (lambda n: [unsymmetric(n), uniform(n)], ROUNDING),
    ),
    "doolittle": (lambda n: [unsymmetric(n).astype(np.float32)], 1e-5),
    "sparse_pivots": (lambda n: [unsymmetric(n)], ROUNDING),
    **dict.fromkeys(
        ("forward_many", "backward_many"), (lambda n: [unsymmetric(n), uniform(n, n // 2 + 1)], ROUNDING)
    ),
    "rank_update": (lambda n: [uniform(n, n), uniform(n, n // 2 + 1), 1.5, 0.5], ROUNDING),
    "seidel5": (lambda n: [uniform(n, n + 3), 9], 0),
    "seidel9": (lambda n: [uniform(n, n), 4], 0),
    "sor": (lambda n: [uniform(n, n + 2), 1.5, 0.2], 0),
    "edit_distance": (lambda n: [letters(n), letters(n + 5)], 0),
    "nussinov": (lambda n: [letters(n, np.int32)], 0),
    "align": (lambda n: [letters(n), letters(n + 4), scores(4)], 0),
    "sweep": (lambda n: [uniform(n, n + 9), 1 + uniform(n, n + 9), 0.3], 0),
}
LAYOUTS = {
    "whole": None,
    "rows": lambda ndim: "BLOCK" + ", *" * (ndim - 1),
    "scattered": lambda ndim: "*, " * (ndim - 1) + "CYCLIC(3)",
}


DEALT = (
    "lu_outer",
    "eliminate",
    "crout",
    "cholesky_loops",
    "ldl",
    "backward_many",
    "rank_update",
    "sparse_pivots",
)


def check(compiled, reference, make, tolerance, dist, tiled, method=""):
    with trace.record() as events:
        oracle.check(compiled, reference, make, tolerance, dist=dist)
    graphs = [event for event in events if isinstance(event, trace.Schedule)]
    assert not tiled or graphs, "no task graph ran"
    if tiled and rt.size() > 1:
        assert any(f"scheduled as {method}" in graph.method for graph in graphs), graphs[0].method


def checks(module_path, *only):
    module, source = oracle.load(module_path), runpy.run_path(str(SOURCE))
    for name, (make, tolerance) in CASES.items():
        for n, layout in [(2, "rows"), (13, "scattered"), (21, "whole"), (75, "rows")]:
            tiled = n > 2 and name != "sweep"  # A sweep has the choice.
            arguments = getattr(module, name), source[name], partial(make, n), tolerance, LAYOUTS[layout]
            if name in only or not only:
                yield f"{name}, {n}, {layout}", partial(check, *arguments, tiled)
    # One letter has no score. It is met by the last tile only.
    broken = lambda: [np.append(letters(20), np.uint8(9)), letters(20), scores(4)]  # noqa: E731
    # What stands for messages past 2 GiB, which must go in pieces.
    with mock.patch.object(exchange, "MESSAGE_BYTES", 200):
        for name in ("eliminate", "seidel5"):
            make, tolerance = CASES[name]
            arguments = getattr(module, name), source[name], partial(make, 47), tolerance, LAYOUTS["rows"]
            yield f"{name} in short messages", partial(check, *arguments, True)
    yield "an error", partial(oracle.check, module.align, source["align"], broken, dist=LAYOUTS["rows"])


def lattices(module_path):
    """The plan that thousands of ranks get."""
    runs.MOST_SCHEDULED = 0
    module, source = oracle.load(module_path), runpy.run_path(str(SOURCE))
    for name, (n, layout) in zip(DEALT, itertools.cycle([(41, "rows"), (23, "scattered"), (30, "whole")])):
        make, tolerance = CASES[name]
        arguments = getattr(module, name), source[name], partial(make, n), tolerance, LAYOUTS[layout]
        yield name, partial(check, *arguments, True, "block-cyclic")


if __name__ == "__main__":
    oracle.run_all(lattices(sys.argv[1]) if sys.argv[2:] == ["--lattices"] else checks(*sys.argv[1:]))
