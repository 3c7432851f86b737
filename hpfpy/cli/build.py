"""`hpfpy build`."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

from hpfpy_runtime.calls.versions import OPTIMIZATIONS

Command = TypeVar("Command", bound=Callable[..., Any])


def _optimizations(
    context: click.Context, parameter: click.Parameter, values: tuple[str, ...]
) -> frozenset[str]:
    chosen = frozenset(name.strip().lower() for value in values for name in value.split(",") if name.strip())
    if unknown := sorted(chosen - set(OPTIMIZATIONS)):
        raise click.BadParameter(f"{unknown[0]!r} is not one of {', '.join(OPTIMIZATIONS)}")
    return chosen


disable_option = click.option(
    "--disable",
    multiple=True,
    metavar="OPT,...",
    callback=_optimizations,
    help=f"Switch off some of: {', '.join(OPTIMIZATIONS)}.",
)
signature_option = click.option(
    "--signature",
    "signatures",
    multiple=True,
    metavar="CALL",
    help='Types and sizes, as in "relax(float64[4000, 4000], 500)". Repeatable.',
)


@click.command()
@click.argument("file", type=click.Path(exists=True, dir_okay=False))
@click.option(
    "-o",
    "output",
    type=click.Path(file_okay=False),
    metavar="DIR",
    help="Where to write.  [default: beside FILE]",
)
@click.option("--strict", is_flag=True, help="Make it an error to interpret a statement.")
@click.option(
    "--cpu", metavar="NAME", help="The CPU to build for, as the C compiler names it.  [default: this one]"
)
@disable_option
@signature_option
def build(
    file: str,
    output: str | None,
    strict: bool,
    cpu: str | None,
    disable: frozenset[str],
    signatures: tuple[str, ...],
) -> None:
    """Compile FILE.hpy to a module FILE.py, with its C source and shared library.

    Functions that are fully annotated, or named by --signature, are compiled now; others at their first call.
    """
    from hpfpy.build import build as build_file

    if not file.lower().endswith(".hpy"):
        raise click.BadParameter(
            f"{file} is not a .hpy file; in a .py file, use @hpfpy.jit", param_hint="FILE"
        )
    try:
        module = build_file(
            file,
            output,
            strict,
            cpu,
            disable,
            signatures,
            lambda d: click.echo(d.render("warning"), err=True),
        )
    except ValueError as error:
        raise click.ClickException(str(error)) from error
    click.echo(f"built {module}")
