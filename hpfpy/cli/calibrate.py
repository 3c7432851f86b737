"""`hpfpy calibrate`."""

from __future__ import annotations

import os
import sys
from pathlib import Path

import click
from rich import box
from rich.console import Console
from rich.filesize import decimal
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.table import Table

from hpfpy.cli import launcher
from hpfpy_runtime.job import launch, world
from hpfpy_runtime.machine import profile
from hpfpy_runtime.machine.cost import Machine


@click.command()
@click.option("-n", "ranks", type=click.IntRange(min=1), metavar="P", help="Ranks.  [default: one per core]")
@click.option(
    "-o",
    "--output",
    type=click.Path(dir_okay=False, path_type=Path),
    default="machine.json",
    help="Where to write the profile.",
    show_default=True,
)
@click.option(
    "--seconds",
    type=click.FloatRange(0, min_open=True),
    default=10,
    metavar="S",
    show_default=True,
    help="How long to measure.",
)
def calibrate(ranks: int | None, output: Path, seconds: float) -> None:
    """Measure the ranks and their links, and write a profile for HPFPY_MACHINE and `hpfpy predict`.

    It starts the ranks itself, unless mpiexec or srun has started it. Place the ranks as your jobs will.
    """
    job = launch.detect()
    if job and job.size > 1 and ranks not in (None, job.size):
        raise click.ClickException(
            f"-n asks for {ranks} ranks, but the launcher started {job.size}; leave -n out"
        )
    ranks = ranks or (job.size if job else launcher.default_ranks())
    if ranks == (job.size if job else 1):
        _measure(output, seconds)
        return
    if sys.stderr.isatty():
        os.environ["TTY_COMPATIBLE"] = "1"  # Rank 0 sees only the launcher's pipe.
    program = [sys.executable, "-m", "hpfpy", "calibrate", "-o", str(output), "--seconds", str(seconds)]
    command = launcher.command(ranks, program)
    os.execv(command[0], command)


def _measure(output: Path, seconds: float) -> None:
    ranks = world.current()
    from hpfpy_runtime.machine import calibration

    if not ranks.comm.bcast(os.access(output if output.exists() else output.parent, os.W_OK)):
        if ranks.rank == 0:
            raise click.ClickException(f"cannot write {output}")
        sys.exit(1)

    console = Console(stderr=True, highlight=False, quiet=ranks.rank != 0)
    columns = ("{task.description:22}", BarColumn(), MofNCompleteColumn(), TimeElapsedColumn())
    # A thread that redraws the bar would disturb the measurements.
    with Progress(*columns, console=console, auto_refresh=False, transient=True) as progress:
        task = progress.add_task("starting", total=len(calibration.STAGES))

        def begin(stage: str) -> None:
            progress.update(task, description=stage, completed=calibration.STAGES.index(stage), refresh=True)
            if not console.is_terminal:
                console.print(progress.get_renderable())

        measured = calibration.calibrate(ranks, seconds, begin)
    if ranks.rank == 0:
        profile.save(measured, output)
        _show(measured, output)


def _show(measured: profile.Profile, output: Path) -> None:
    console = Console(highlight=False, markup=False)
    processors = Table("ranks", "from rank", "Gflop/s", "memory GB/s", "caches", box=box.SIMPLE_HEAD)
    for group in Machine(measured).groups:
        each = group.processor
        rates = (f"{each.flops / 1e9:.3g}", f"{each.bandwidth / 1e9:.3g}")
        processors.add_row(
            str(group.count), str(group.first_rank), *rates, ", ".join(map(decimal, each.caches))
        )
    links = Table("link", "L µs", "o µs", "g µs", "1/G GB/s", box=box.SIMPLE_HEAD)
    for name, link in measured.networks.items():
        times = (f"{1e6 * time:.3g}" for time in (link.latency, link.overhead, link.gap))
        links.add_row(name, *times, f"{link.bandwidth / 1e9:.3g}")
    console.print(measured.description, processors, links)
    for pattern, size in measured.synchronized.items():
        console.print(f"The synchronized {pattern} is the faster from {decimal(size)} a message.")
    console.print(f"To use the profile: export HPFPY_MACHINE={output.absolute()}", soft_wrap=True)
