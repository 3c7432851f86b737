"""The study of compile times, and of starting from the cache. Each figure comes from a new process."""

from __future__ import annotations

import pickle
import runpy
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from hpfpy.benchmarks import fingerprint
from hpfpy.benchmarks.harness import Options
from hpfpy.benchmarks.session import Row, Session
from hpfpy.benchmarks.suite import KERNELS

# A script of its own, so that no part of hpfpy has been imported before the clock starts.
_TIMED = """
import importlib, pathlib, pickle, sys, time
name, building = sys.argv[1:]
exchange = pathlib.Path(name + ".pickle")
arguments = pickle.loads(exchange.read_bytes())
start = time.perf_counter()
if building:
    importlib.import_module("hpfpy.build").build(name + ".hpy")
    importlib.invalidate_caches()
result = importlib.import_module(name).kernel(*arguments)
seconds = time.perf_counter() - start
loaded = ", ".join(module for module in ("lark", "islpy", "sympy") if module in sys.modules)
exchange.write_bytes(pickle.dumps((seconds, loaded, (result, *arguments))))
"""

_STATEMENTS = (
    "{a}[1:-1, 1:-1] = 0.2 * ({b}[2:, 1:-1] + {b}[:-2, 1:-1] + {b}[1:-1, 2:]) + {k} * 1e-3",
    "{a}[:] = np.where({b} > 0.5, {b} * {c}, np.sqrt(np.abs({c})) / {k})",
    "{a}[0] = {b}[-1] * 0.5 + {k} * 1e-3",
    "{a}[:, 1:] -= 0.1 * ({c}[:, 1:] - {c}[:, :-1]) / {k}",
    "largest = max(largest, np.abs({a} - {b}).max() / {k})",
)


def generated(count: int) -> str:
    """A time loop of `count` statements on three grids."""
    lines = [
        "import numpy as np",
        "def kernel(u, v, w, steps):",
        "    largest = 0.0",
        "    for _ in range(steps):",
    ]
    for k in range(count):
        a, b, c = "uvwuv"[k % 3 :][:3]
        lines.append(" " * 8 + _STATEMENTS[k % len(_STATEMENTS)].format(a=a, b=b, c=c, k=k + 1))
    return "\n".join([*lines, "    return largest", ""])


def compiling(session: Session, options: Options) -> list[Row]:
    """Seconds to the end of a tiny first call: building from an empty cache, and importing with a full one"""
    names, counts = (
        (("jacobi2d",), (5,))
        if options.preset == "tiny"
        else (("jacobi2d", "heat3d", "fdtd2d"), (30, 100, 300))
    )
    sources = {name: KERNELS[name].path.read_text() for name in names}
    sources |= {f"statements_{count}": generated(count) for count in counts}
    table = []
    for name, text in sources.items():
        folder = session.directory / f"compiling-{name}"
        folder.mkdir()
        (source := folder / f"{name}.hpy").write_text(text)
        row = {"program": name}
        for cold in True, False:
            for found in session.run("compiling.first_call", source, cold):
                row |= found
        table.append(row)
    return table


def first_call(source: Path, cold: bool) -> Iterator[Row]:
    grids = np.random.default_rng(0).random((3, 9, 9))
    arguments = KERNELS[source.stem].inputs("tiny") if source.stem in KERNELS else (*map(np.copy, grids), 2)
    exchange = source.with_suffix(".pickle")
    exchange.write_bytes(pickle.dumps(arguments))
    subprocess.run([sys.executable, "-c", _TIMED, source.stem, "build" * cold], cwd=source.parent, check=True)
    seconds, loaded, ours = pickle.loads(exchange.read_bytes())
    theirs = (runpy.run_path(str(source))["kernel"](*arguments), *arguments)
    found, expected = ([fingerprint.take(x) for x in side if x is not None] for side in (ours, theirs))
    fingerprint.compare(found, expected, 0)
    yield {"build s": seconds} if cold else {"cached s": seconds, "then loaded": loaded or "no compiler"}
