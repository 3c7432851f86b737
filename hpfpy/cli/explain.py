"""`hpfpy explain`, and the options that it shares with `hpfpy predict`."""

from __future__ import annotations

import contextlib
import json
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from hpfpy.cli.build import disable_option, signature_option
from hpfpy_runtime.machine import profile

if TYPE_CHECKING:
    from hpfpy.report.subjects import Subject

MAX_RANKS = 10_000_000


def question_options(command: Callable[..., Any]) -> Any:
    """FILE, and how its functions are called."""
    for decorate in (
        click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table."),
        disable_option,
        click.option("--numpy", is_flag=True, help="Pass NumPy arrays, whole on every rank, not DistArrays."),
        click.option(
            "--dist",
            "dists",
            multiple=True,
            metavar="NAME=DIST",
            help='The layout in which an argument arrives, as in "u=BLOCK, BLOCK".  [default: by rows]',
        ),
        signature_option,
        click.argument("file", type=click.Path(exists=True, dir_okay=False)),
    ):
        command = decorate(command)
    return command


@contextlib.contextmanager
def asking(
    file: str, signatures: tuple[str, ...], dists: tuple[str, ...], numpy: bool, disable: frozenset[str]
) -> Iterator[list[Subject]]:
    """The calls to report on. Arguments that do not suit them end the command with a message."""
    from hpfpy.report.subjects import Question, subjects

    if not file.lower().endswith(".hpy"):
        advice = "for a .py file, use `hpfpy run --explain`, or the .explain(*args) of a compiled function"
        raise click.BadParameter(f"{file} is not a .hpy file; {advice}", param_hint="FILE")
    if not all("=" in text for text in dists):
        raise click.BadParameter('write a name and a layout, as in "u=BLOCK, *"', param_hint="--dist")
    layouts = {name.strip(): dist for name, _, dist in (text.partition("=") for text in dists)}
    try:
        with subjects(Question(file, signatures, disable, numpy, layouts)) as found:
            yield found
    except (ValueError, TypeError, MemoryError) as error:
        raise click.ClickException(str(error)) from error


@click.command()
@click.option(
    "-n", "ranks", type=click.IntRange(1, MAX_RANKS), default=4, metavar="P", help="Ranks.  [default: 4]"
)
@question_options
@click.option(
    "--html", type=click.Path(dir_okay=False), metavar="OUT", help="Also write a page with pictures."
)
@click.option(
    "--machine", metavar="M.json", help="The profile for times.  [default: HPFPY_MACHINE, or typical figures]"
)
@click.option("--exact", is_flag=True, help="Never sample a long loop, however long that takes.")
def explain(
    ranks: int, as_json: bool, html: str | None, machine: str | None, exact: bool, **question: Any
) -> None:
    """Show, for each line of FILE.hpy: layout, parallel or why not, messages, bytes, memory and time.

    Nothing is run and no array is allocated. Types and sizes come from --signature, or else from the
    annotations, with sizes assumed.
    """
    from hpfpy.report import explanation, loops, merging, text

    target = explanation.machine_for(ranks, profile.load(machine) if machine else None)
    reports = []
    with asking(**question) as subjects:
        for subject in subjects:
            reports.append(merging.explained(subject.rehearsal, target, math.inf if exact else loops.BUDGET))
            reports[-1].notes[:0] = subject.notes
    if html:
        from hpfpy.report.page import page

        write_output(html, page(reports).encode())
    if as_json:
        click.echo(json.dumps(text.document(reports), indent=2))
    else:
        click.echo("\n".join(map(text.table, reports)), nl=False)


def write_output(path: str, content: bytes) -> None:
    if Path(path).suffix.lower() in (".hpy", ".py", ".json"):
        raise click.ClickException(f"{path} is not a name for a page or a picture, so it is left alone")
    Path(path).write_bytes(content)
    click.echo(f"wrote {path}", err=True)
