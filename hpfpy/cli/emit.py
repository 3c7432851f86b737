"""`hpfpy emit`."""

from pathlib import Path

import click

from hpfpy.cli.explain import asking

MAX_RANKS = 4096


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option("-n", "ranks", type=click.IntRange(1, MAX_RANKS), required=True, metavar="P", help="Ranks.")
@click.option("--signature", metavar='"f(...)"', help='The call, as in "relax(float64[2000, 2000], 500)".')
@click.option(
    "-o", "output", type=click.Path(dir_okay=False), required=True, metavar="OUT.py", help="The module."
)
@click.option("--cpu", metavar="NAME", help="The CPU to compile the kernels for.  [default: this one]")
def emit(file: str, ranks: int, signature: str | None, output: str, cpu: str | None) -> None:
    """Write a function of FILE.hpy as a plain mpi4py module, for the given sizes and ranks.

    Its kernels go beside it, as OUT_kernels.c and OUT_kernels.so. It imports nothing of hpfpy.
    """
    from hpfpy.codegen import toolchain
    from hpfpy.codegen.library import Library
    from hpfpy.emit import module
    from hpfpy_runtime.calls.records import MARK

    path = Path(output)
    if path.suffix != ".py":
        raise click.BadParameter("the module's name must end in .py", param_hint="-o")
    c_file = path.with_name(f"{path.stem}_kernels.c")
    for existing in (path, c_file):
        if existing.exists() and existing.stat().st_size and MARK.encode() not in existing.read_bytes()[:100]:
            raise click.ClickException(f"{existing} was not written by hpfpy, so it is left alone")
    library = Library(toolchain.vector_math())
    with asking(file, (signature,) if signature else (), (), True, frozenset()) as subjects:
        if len(subjects) > 1:
            raise click.UsageError(f"{file} has several functions: choose one with --signature")
        emitted = module.emit(subjects[0].rehearsal, ranks, library, c_file.with_suffix(".so").name)
        assumed = [note for note in subjects[0].notes if note.startswith("Assumed")]
    for text in [*assumed, *(note.render("warning") for note in emitted.notes)]:
        click.echo(text, err=True)
    path.parent.mkdir(parents=True, exist_ok=True)
    c_file.write_text((source := library.source()).text, encoding="utf-8")
    toolchain.compile_library(c_file, c_file.with_suffix(".so"), cpu, source)
    path.write_text(emitted.python, encoding="utf-8")
    click.echo(f"wrote {path}, {c_file} and {c_file.with_suffix('.so')}", err=True)
