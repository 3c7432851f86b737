"""The study of predicted against measured time. Calibration runs none of these kernels."""

from __future__ import annotations

import contextlib
import statistics
from collections.abc import Iterator
from pathlib import Path

from hpfpy.benchmarks import measure, namespaces
from hpfpy.benchmarks.harness import Options
from hpfpy.benchmarks.session import Row, Session
from hpfpy.benchmarks.suite import KERNELS
from hpfpy.cli import launcher
from hpfpy_runtime.job import world
from hpfpy_runtime.machine import profile

# Those whose work does not depend on their data, which a prediction never sees.
NAMES = (
    *("jacobi2d", "elementwise", "heat3d", "fdtd2d", "shallow_water", "matvec", "softmax", "transpose"),
    *("adi", "matmul_chain", "least_squares", "shortest_paths", "nbody", "polynomial_map"),
)
# The model's form was worked out on those above, so these are the fairer test.
HELD_OUT = (
    *("convolution", "horizontal_diffusion", "jacobi2d_inplace", "covariance"),
    *("recursive_filter", "vertical_mixing", "triangular_update", "butterfly"),
)
SCALES = (0.3, 1.0)
RUNS = 5


def prediction(session: Session, options: Options) -> list[Row]:
    """Predicted against measured time on 2 ranks, over shared memory and over TCP between namespaces"""
    rows = _compare(session, options, "shared memory", {})
    with contextlib.ExitStack() as stack:
        try:
            command = stack.enter_context(namespaces.two_hosts(launcher.find()[0], session.directory))
        except namespaces.Unavailable as reason:
            return [*rows, {"link": "TCP", "kernel": f"skipped: {reason}"}]
        remote = Session(session.directory, session.timeout, command)
        return rows + _compare(remote, options, "TCP", namespaces.OVER_TCP)


def _compare(session: Session, options: Options, link: str, env: dict[str, str]) -> list[Row]:
    tiny, path = options.preset == "tiny", session.directory / f"{link}.json"
    rows = session.run("prediction.calibrate", 0.1 if tiny else 10, path, ranks=2, env=env)
    for name in () if rows else NAMES[:1] if tiny else NAMES + HELD_OUT:
        arguments = (name, options.preset, session.directory)
        rows += session.run("prediction.compare", *arguments, ranks=2, env=env | {"HPFPY_MACHINE": str(path)})
    errors = [abs(row["off by %"]) for row in rows if "off by %" in row]
    if unseen := [abs(row["off by %"]) for row in rows if "off by %" in row and row["kernel"] in HELD_OUT]:
        rows += [{"kernel": "median of the held-out", "off by %": statistics.median(unseen)}]
    if errors:
        rows += [{"kernel": "median", "off by %": statistics.median(errors)}]
        rows += [{"kernel": "worst", "off by %": max(errors)}]
    return [{"link": link, **row} for row in rows]


def calibrate(seconds: float, output: Path) -> list[Row]:
    ranks = world.current()
    from hpfpy_runtime.machine import calibration

    measured = calibration.calibrate(ranks, seconds)
    if ranks.rank == 0:
        profile.save(measured, output)
    return []


def compare(name: str, preset: str, directory: Path) -> Iterator[Row]:
    kernel = KERNELS[name]
    function = measure.compiled(kernel, directory)
    subject = measure.Subject(function, world.current().comm, measure.by_rows)
    for scale in SCALES:
        arguments = kernel.make(*(size := kernel.size(preset, scale)))
        predicted = function.explain(*subject.copy(arguments)).seconds
        times = [subject.run(subject.copy(arguments))[0] for _ in range(1 + RUNS)]
        measured = statistics.median(times[1:])
        yield {
            "kernel": name,
            "size": " ".join(map(str, size)),
            "predicted ms": 1e3 * predicted,
            "measured ms": 1e3 * measured,
            "off by %": 100 * (predicted / measured - 1),
        }
