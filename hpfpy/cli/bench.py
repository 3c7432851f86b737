"""`hpfpy bench`."""

from __future__ import annotations

import json
import shlex
import sys
import tempfile
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn

from hpfpy.benchmarks import harness, markdown, peers, report, suite
from hpfpy.benchmarks.plots import plot
from hpfpy.benchmarks.session import Row, Session
from hpfpy.benchmarks.studies import STUDIES
from hpfpy_runtime.job import launch

OPTIMIZATIONS = ("merge", "fuse", "overlap", "time-tile", "symbolic", "tasks")


class Several(click.ParamType[Any]):
    """Values of one type, separated by commas."""

    name = "list"

    def __init__(self, item: click.ParamType[Any]) -> None:
        self._item = item

    def convert(
        self, value: Any, param: click.Parameter | None, ctx: click.Context | None
    ) -> tuple[Any, ...]:
        if isinstance(value, tuple):
            return value
        return tuple(self._item.convert(word.strip(), param, ctx) for word in value.split(","))


@click.command()
@click.argument("names", nargs=-1)
@click.option("--list", "listing", is_flag=True, help="Show the kernels, groups and studies.")
@click.option("--preset", type=click.Choice(suite.PRESETS), default="quick", show_default=True)
@click.option(
    "-n", "--ranks", type=Several(click.IntRange(1)), metavar="P,...", help="[default: the cores, up to 8]"
)
@click.option("--weak", is_flag=True, help="Grow the work with the ranks.")
@click.option(
    "--only",
    type=Several(click.Choice(harness.IMPLEMENTATIONS)),
    metavar="NAME,...",
    help="Of hpfpy (on ranks), threads, numba, scipy, devito and c-mpi. NumPy always runs, as the reference.",
)
@click.option(
    "--arguments",
    type=Several(click.Choice(["numpy", "distarray"])),
    metavar="KIND,...",
    help="numpy, distarray.",
)
@click.option(
    "--disable",
    type=Several(click.Choice(OPTIMIZATIONS)),
    multiple=True,
    metavar="OPT,...",
    help="Add rows without these optimizations. May be repeated.",
)
@click.option(
    "--directives", is_flag=True, help="Add rows with layouts fixed by directives, where a kernel has some."
)
@click.option("--isolate", is_flag=True, help="Run each case in a process or MPI job of its own.")
@click.option("--seconds", type=click.FloatRange(0), help="How long to repeat each measurement.")
@click.option(
    "--timeout",
    type=click.FloatRange(0, min_open=True),
    default=120,
    show_default=True,
    help="For each case.",
)
@click.option(
    "--launcher", default="", metavar="COMMAND", help='Such as "srun --cpu-bind=cores"; -n P is appended.'
)
@click.option(
    "--keep",
    type=click.Path(file_okay=False, path_type=Path),
    help="Keep the peers' results here, for reuse.",
)
@click.option("--batch-script", is_flag=True, help="Print a Slurm script for this run instead.")
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="bench-results",
    show_default=True,
)
def bench(names: tuple[str, ...], listing: bool, output: Path, keep: Path | None, **given: Any) -> int:
    """Verify and time kernels beside NumPy, Numba, Devito, LAPACK and C with MPI.

    NAMES are kernels, groups of them, studies, `all` (kernels) or `studies`.
    """
    console = Console(highlight=False, markup=False, width=None if sys.stdout.isatty() else 180)
    if listing:
        _show_contents(console)
        return 0
    options = harness.Options(
        preset=given["preset"],
        ranks=tuple(sorted(set(given["ranks"] or [min(launch.cores(), 8)]))),
        implementations=given["only"] or harness.IMPLEMENTATIONS,
        weak=given["weak"],
        arguments=given["arguments"] or (),
        disable=given["disable"],
        directives=given["directives"],
        seconds=given["seconds"],
        isolated=given["isolate"],
    )
    studies = [name for name in STUDIES if name in names or "studies" in names]
    others = tuple(name for name in names if name not in (*STUDIES, "studies"))
    try:
        kernels = suite.select(others, options.preset) if others or not studies else []
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    if given["batch_script"]:
        click.echo(_batch_script(max(options.ranks), given["launcher"]))
        return 0
    for name in options.implementations:
        if kernels and not harness.installed(name):
            console.print(f"{name} is left out: install it to compare with it")

    for directory in filter(None, (output, keep)):
        directory.mkdir(parents=True, exist_ok=True)
    # Beside the output, because on a cluster the nodes do not share the temporary directory.
    with tempfile.TemporaryDirectory(prefix="work-", dir=output.absolute()) as work:
        session = Session(
            Path(work), given["timeout"], shlex.split(given["launcher"]), keep and keep.absolute()
        )
        results = _run(session, kernels, studies, options, output / "results.json")
    return _show_results(console, results, output)


def _run(
    session: Session,
    kernels: list[suite.Kernel],
    studies: list[str],
    options: harness.Options,
    path: Path,
) -> Row:
    """Run everything. `path` is kept up to date, so that an interrupted run leaves its results."""
    machine = harness.describe_machine()
    results: Row = {"version": harness.VERSION, "machine": machine, "options": asdict(options)}
    results |= {"rows": [], "summary": [], "studies": {}}
    cases, start = harness.plan(kernels, options), time.monotonic()
    console = Console(stderr=True, highlight=False, markup=False)
    columns = (*Progress.get_default_columns()[:2], MofNCompleteColumn(), TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True, refresh_per_second=1) as progress:
        task = progress.add_task("measuring", total=len(cases) + len(studies))

        def done(name: str, rows: list[Row]) -> None:
            progress.update(task, advance=1, refresh=True)
            count = f"{progress.tasks[0].completed:.0f}/{len(cases) + len(studies)}"
            outcomes = [report.milliseconds(row) for row in rows if row.keys() & {"error", "time"}]
            console.print(
                f"[{count}, {time.monotonic() - start:.0f} s] {name}", *outcomes, sep="  ", soft_wrap=True
            )
            path.write_text(json.dumps(results, indent=1) + "\n")

        machine |= session.run("experiments.software", ranks=1)[0]
        found: dict[object, list[Row]] = {case: [] for case in cases}
        for case, rows in harness.run(session, cases, options.isolated):
            found[case] = rows
            results["rows"] = [row for some in found.values() for row in some]
            results["summary"] = report.summarize(results["rows"])
            done(
                f"{case.kernel}: {case.implementation} on {case.ranks} {case.variant}".strip() + ", ms:", rows
            )
        for name in studies:
            results["studies"][name] = STUDIES[name](session, options)
            done(name, results["studies"][name])
    return results


def _show_results(console: Console, results: Row, output: Path) -> int:
    if results["rows"]:
        console.print(report.kernel_table(results["rows"], console.width))
    if results["summary"]:
        console.print(report.plain_table("Speed-ups", results["summary"]))
    failures = [
        (f"{row['kernel']}, {report.label(row)} on {row['ranks']}", row)
        for row in results["rows"]
        if "error" in row
    ]
    for name, rows in results["studies"].items():
        if good := [row for row in rows if "error" not in row]:
            console.print(report.plain_table(STUDIES[name].__doc__ or name, good))
        failures += [(name, row) for row in rows if "error" in row]
    for name, row in failures:
        console.print(f"FAILED {name}: {row['error']}", soft_wrap=True)
    plots = plot(results["rows"], output, results["options"]["weak"])
    titles = {name: study.__doc__ or name for name, study in STUDIES.items()}
    (output / "results.md").write_text(markdown.page(results, titles), encoding="utf-8")
    written = [output / "results.json", output / "results.md", *plots]
    console.print("Wrote", ", ".join(map(str, written)), soft_wrap=True)
    return 1 if failures else 0


def _show_contents(console: Console) -> None:
    kernels = [
        {
            "name": kernel.name,
            "group": kernel.group,
            "peers": ", ".join(name for name, known in peers.IMPLEMENTED.items() if kernel.name in known),
            "what it is": kernel.path.read_text().split('"""')[1],
        }
        for kernel in suite.KERNELS.values()
    ]
    console.print(report.plain_table("Kernels", kernels))
    studies = [{"name": name, "what it measures": study.__doc__} for name, study in STUDIES.items()]
    console.print(report.plain_table("Studies", studies))


def _batch_script(ranks: int, launcher: str) -> str:
    """This very command, as a Slurm job."""
    words = [sys.executable, "-m", "hpfpy", *(word for word in sys.argv[1:] if word != "--batch-script")]
    if not launcher:
        words += ["--launcher", "srun --cpu-bind=cores"]
    settings = ("job-name=hpfpy-bench", f"ntasks={ranks}", "exclusive", "time=01:00:00")
    return "\n".join(["#!/bin/sh", *(f"#SBATCH --{setting}" for setting in settings), shlex.join(words)])
