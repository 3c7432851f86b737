"""`hpfpy run`: run a program in this process, or become the launcher of its ranks."""

import ast
import gc
import os
import sys
from pathlib import Path
from typing import NoReturn

import click

_SWITCHES = ("--verify", "--profile", "--explain", "--spmd")


@click.command(context_settings={"allow_interspersed_args": False})
@click.option(
    "-n",
    "ranks",
    type=click.IntRange(min=1),
    metavar="P",
    help="Ranks.  [default: one, or one per core if FILE asks for ranks]",
)
@click.option(
    "-t",
    "threads",
    type=click.IntRange(min=1),
    metavar="T",
    help="Threads per rank.  [default: its share of cores]",
)
@click.option(
    "--spmd", is_flag=True, help="Run the program's Python on every rank, as if it imported mpi4py."
)
@click.option(
    "--verify", is_flag=True, help="Also run compiled code in NumPy, and name the first difference."
)
@click.option(
    "--profile", is_flag=True, help="Report compute time, waiting and imbalance per line, and write a trace."
)
@click.option("--explain", is_flag=True, help="Show, when compiled code is first reached, how it will run.")
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(ranks: int | None, threads: int | None, file: str, args: tuple[str, ...], **switches: bool) -> None:
    """Do what `python FILE` does, sooner. FILE is a .hpy or a .py file.

    Everything after FILE goes to the program.
    """
    if Path(file).suffix.lower() not in (".hpy", ".py"):
        raise click.BadParameter(f"{file} is neither a .hpy nor a .py file", param_hint="FILE")
    if args and (args[0] in _SWITCHES or (args[0] == "-n" and not ranks)):
        click.echo(f"hpfpy: note: {args[0]} goes to the program; for hpfpy, put it before {file}", err=True)
    for name in (name for name, wanted in switches.items() if wanted):
        if not os.environ.get(variable := f"HPFPY_{name.upper()}", "").endswith(".json"):
            os.environ[variable] = "1"
    if threads:
        os.environ["HPFPY_THREADS"] = str(threads)
    # Idle threads of OpenBLAS spin for 2**28 cycles, on the cores that kernels or SciPy's own BLAS need next.
    os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "20")

    gc.disable()  # Imports leave no garbage, and looking for it would take a tenth of a short run.
    from hpfpy_runtime.job import launch

    if (job := launch.detect()) and job.size > 1:
        raise click.ClickException(
            "`hpfpy run` starts the ranks itself: run it without mpiexec or srun, "
            "or use `hpfpy build F.hpy` and then `mpiexec python F.py`"
        )
    if Path(file).suffix.lower() == ".hpy":
        _check(file)
    if (ranks := ranks or _default_ranks(file, threads)) == 1:
        _run_alone(file, args)
    from hpfpy.cli import launcher

    command = launcher.command(ranks, [sys.executable, "-P", "-m", "hpfpy_runtime", file, *args])
    sys.stdout.flush()
    sys.stderr.flush()
    # With no process in between, signals reach the launcher and its status is ours.
    os.execv(command[0], command)


def _default_ranks(file: str, threads: int | None) -> int:
    from hpfpy_runtime.calls import records, script
    from hpfpy_runtime.rewriting.sources import Unit

    is_allocated = "SLURM_NTASKS" in os.environ
    if not is_allocated and not script.is_spmd(Unit(file, records.users_text(Path(file)))):
        return 1
    from hpfpy.cli import launcher

    return max(launcher.default_ranks() // (1 if is_allocated else threads or 1), 1)


def _run_alone(file: str, args: tuple[str, ...]) -> NoReturn:
    """A single rank needs no launcher, and keeps the terminal."""
    from hpfpy_runtime.calls import script

    gc.freeze()
    gc.enable()
    if not sys.flags.safe_path:
        del sys.path[0]
    script.launch(file, *args)


def _check(file: str) -> None:
    """Report a mistake in the source once, before any rank starts."""
    from hpfpy_runtime.calls import modules

    try:
        unit = modules.read(file)
    except (SyntaxError, ValueError, LookupError):
        from hpfpy.frontend import source

        source.read(file)
        raise
    modules.types_of(unit)
    if all(map(_only_defines, unit.tree.body)):
        click.echo(f'hpfpy: note: {file} has no `if __name__ == "__main__":` block to run', err=True)


def _only_defines(node: ast.stmt) -> bool:
    is_call = any(isinstance(part, ast.Call) for part in ast.walk(getattr(node, "value", ast.Pass())))
    return (
        isinstance(node, ast.FunctionDef | ast.Import | ast.ImportFrom | ast.Assign | ast.Expr)
        and not is_call
    )
