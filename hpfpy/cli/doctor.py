"""`hpfpy doctor`: which MPI, launcher and C compiler are in use, and whether they fit together."""

import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path

import click

from hpfpy.cli import launcher
from hpfpy.codegen import probing, toolchain
from hpfpy_runtime.job import cache, launch, library, threads

TRIAL_SECONDS = 60

_TRIAL_JOB = """
from hpfpy_runtime.job.world import current
answers = current().comm.allreduce(1)
if current().rank == 0:
    print("answers:", answers)
"""


@click.command()
def doctor() -> None:
    """Show which MPI, launcher and C compiler are in use, and try them. Exits 1 if one does not work."""
    checks: dict[str, Callable[[], str]] = {
        "Python": _python,
        "MPI library": _mpi_library,
        "launcher": _launcher,
        "trial job": _trial_job,
        "cache": _cache,
        "C compiler": _compiler,
        "CPU": _cpu,
        "threads": _threads,
    }
    failed = []
    for name, check in checks.items():
        try:
            verdict, text = click.style("ok  ", fg="green"), check()
        except (click.ClickException, toolchain.ToolchainError, ImportError, OSError) as error:
            verdict, text = click.style("FAIL", fg="red"), str(error)
            failed.append(name)
        click.echo(f"{verdict} {name:<12} " + text.strip().replace("\n", "\n" + " " * 18))
    if failed:
        raise click.ClickException(f"not working: {', '.join(failed)}")
    click.echo("Everything fits together.")


def _python() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("hpfpy", "numpy", "mpi4py", "islpy"))
    return f"{platform.python_version()} ({sys.executable})\n{packages}"


def _mpi_library() -> str:
    return f"{launcher.library_name()} ({launcher.library_path() or 'path unknown'})"


def _launcher() -> str:
    command = launcher.find()
    text = shlex.join(command)
    on_path = shutil.which("mpiexec")
    if on_path and launcher.is_open_mpi(on_path) != ("Open MPI" in launcher.library_name()):
        text += (
            f"\nnote: {on_path}, the mpiexec on PATH, belongs to another MPI and cannot run these programs"
        )
    return text


def _trial_job() -> str:
    command = launcher.command(2, [sys.executable, "-P", "-c", _TRIAL_JOB])
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as job:
        try:
            output, _ = job.communicate(timeout=TRIAL_SECONDS)
        except subprocess.TimeoutExpired:
            job.terminate()  # unlike a kill, this lets the launcher end its ranks
            raise click.ClickException(f"2 ranks did not finish in {TRIAL_SECONDS} s") from None
    if job.returncode or "answers: 2" not in output:
        raise click.ClickException(f"2 ranks did not form one job:\n{output}")
    return "2 ranks started and exchanged a message"


def _cache() -> str:
    directory = cache.directory()
    directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise click.ClickException(f"{directory} is not writable: set HPFPY_CACHE to a directory that is")
    return str(directory)


def _compiler() -> str:
    command = toolchain.find_compiler()
    target = probing.probe(command, None)  # afresh: the compiler's libraries may have changed since
    # From the cache, because libraries will be loaded from there and a file system may forbid that.
    with tempfile.TemporaryDirectory(dir=_cache()) as scratch:
        source = Path(scratch) / "empty.c"
        source.write_text("int nothing;\n")
        toolchain.compile_library(source, source.with_suffix(".so"))
        library.load(source.with_suffix(".so"))
    vectorized = (
        f"{len(target.vector_math)} functions from libmvec" if target.vector_math else "none (slower)"
    )
    return (
        f"{target.compiler} ({command[0]})\n{' '.join(target.flags)}\n"
        f"a kernel passed the numerical self-test\nvector math: {vectorized}"
    )


def _cpu() -> str:
    present = library.host_features() or frozenset()
    widest = next(
        (name for name in ("avx512f", "avx2", "avx", "sve", "asimd") if name in present), "baseline"
    )
    return f"{platform.machine()}, {launch.cores()} cores, {widest} vectors"


def _threads() -> str:
    try:
        count = threads.count()
    except ValueError as error:
        raise click.ClickException(str(error)) from None
    if probing.NO_THREADS in toolchain.target().flags:
        return "1, since the C compiler cannot build POSIX threads: set CC to one that can"
    quota = f"; a quota allows {threads.quota():g} cores" if threads.quota() < launch.cores() else ""
    return f"{count} in a lone process, on POSIX threads, which need no OpenMP{quota}"
