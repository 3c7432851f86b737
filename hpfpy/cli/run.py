"""`hpfpy run`: build what is stale, then become the launcher."""

import ast
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import click

from hpfpy.cli import launcher
from hpfpy_runtime.job import launch, world


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("-n", "ranks", type=click.IntRange(min=1), metavar="P", help="Ranks.  [default: one per core]")
@click.option("--verify", is_flag=True, help="Also run each call in NumPy, and name the first difference.")
@click.option(
    "--profile", is_flag=True, help="Report compute time, waiting and imbalance per line, and write a trace."
)
@click.option("--explain", is_flag=True, help="Show, at the first call of each function, how it will run.")
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.argument("args", nargs=-1, type=click.UNPROCESSED)
def run(
    ranks: int | None, verify: bool, profile: bool, explain: bool, file: str, args: tuple[str, ...]
) -> None:
    """Run FILE (.hpy or .py) on P ranks, building it and the .hpy files it imports if they are stale.

    Only rank 0 prints. Everything after FILE goes to the program.
    """
    if Path(file).suffix not in (".hpy", ".py"):
        raise click.BadParameter(f"{file} is neither a .hpy nor a .py file", param_hint="FILE")
    job = launch.detect()
    if job and job.size > 1:
        raise click.ClickException(
            "`hpfpy run` starts the ranks itself: run it without mpiexec or srun, "
            "or use `hpfpy build F.hpy` and then `mpiexec python F.py`"
        )
    if args and (args[0] in ("--verify", "--profile", "--explain") or (args[0] == "-n" and not ranks)):
        click.echo(f"hpfpy: note: {args[0]} goes to the program; for hpfpy, put it before {file}", err=True)
    for name, wanted in (("HPFPY_VERIFY", verify), ("HPFPY_PROFILE", profile), ("HPFPY_EXPLAIN", explain)):
        if wanted and not world.flag(name):
            os.environ[name] = "1"

    code = _built(Path(file)) if file.endswith(".hpy") else Path(file)
    if file.endswith(".hpy") and _only_defines(Path(file)):
        click.echo(f'hpfpy: note: {file} has no `if __name__ == "__main__":` block to run', err=True)
    for source in imported_sources(Path(file)):
        _built(source)

    program = [sys.executable, "-P", "-m", "hpfpy_runtime.job.program", str(code), file, *args]
    ranks = ranks or launcher.default_ranks()
    # Alone, a rank needs no launcher and keeps the terminal, for debuggers and prompts.
    command = program if ranks == 1 else launcher.command(ranks, program)
    sys.stdout.flush()
    sys.stderr.flush()
    # With no process in between, signals reach the launcher and its status is ours.
    os.execv(command[0], command)


def _built(source: Path) -> Path:
    from hpfpy.build import build_if_stale

    return build_if_stale(source)


def _only_defines(source: Path) -> bool:
    definitions = (ast.FunctionDef, ast.Import, ast.ImportFrom, ast.Assign)
    return all(
        isinstance(node, definitions) or isinstance(getattr(node, "value", None), ast.Constant)
        for node in ast.parse(source.read_bytes()).body
    )


def imported_sources(program: Path) -> list[Path]:
    """The .hpy files under the folder of `program` that it imports, directly or through other such files."""
    root = program.resolve().parent if program.is_symlink() else program.parent
    files = [program]
    for file in files:  # grows while it is read
        for stem in _imported_paths(file, root):
            choices = (stem.with_name(stem.name + ".hpy"), stem.with_name(stem.name + ".py"))
            found = next((path for path in (*choices, stem / "__init__.py") if path.is_file()), None)
            if found and found not in files:
                files.append(found)
    return [file for file in files[1:] if file.suffix == ".hpy"]


def _imported_paths(file: Path, root: Path) -> Iterator[Path]:
    """Where, less a suffix, the modules and packages that `file` names would lie."""
    try:
        tree = ast.parse(file.read_bytes())
    except (SyntaxError, ValueError):
        return  # the compiler, or Python, will say so
    for node in ast.walk(tree):
        match node:
            case ast.Import(names):
                base, dotted = root, [alias.name for alias in names]
            case ast.ImportFrom(module, names, level):
                base = file.parent.joinpath(*[".."] * (level - 1)).resolve() if level else root
                dotted = [f"{module}.{alias.name}" if module else alias.name for alias in names]
            case _:
                continue
        for name in dotted:
            parts = name.split(".")
            yield from (base.joinpath(*parts[: length + 1]) for length in range(len(parts)))
