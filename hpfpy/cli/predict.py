"""`hpfpy predict`."""

import json
import os
from pathlib import Path
from typing import Any

import click

from hpfpy.cli.explain import MAX_RANKS, asking, question_options, write_output
from hpfpy_runtime.machine import profile

PLOT_FORMATS = (".png", ".svg", ".pdf")


def _counts(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    words = [word.strip() for text in texts for word in text.split(",") if word.strip()]
    for word in words:
        if not (word.isdecimal() and 1 <= int(word) <= MAX_RANKS):
            raise click.BadParameter(f"{word!r} is not a number from 1 to {MAX_RANKS}; write, say, 1,16,256")
    return list(map(int, words))


@click.command()
@click.option(
    "--machine", metavar="M.json", help="The profile.  [default: HPFPY_MACHINE, or typical figures]"
)
@click.option(
    "-n",
    "counts",
    multiple=True,
    callback=_counts,
    metavar="P,...",
    help="Numbers of ranks.  [default: powers of 4, up to all]",
)
@question_options
@click.option(
    "--plot", type=click.Path(dir_okay=False), metavar="OUT", help="Also write a plot: .png, .svg or .pdf."
)
def predict(machine: str | None, counts: list[int], as_json: bool, plot: str | None, **question: Any) -> None:
    """Predict the time and efficiency of FILE.hpy, and the best part and split of the hardware.

    The profile comes from `hpfpy calibrate`, or describes a cluster on paper. Accelerators in it are
    modelled for planning only: no code is generated for them.
    """
    from hpfpy.report import prediction

    if plot and Path(plot).suffix not in PLOT_FORMATS:
        raise click.BadParameter(
            f"the name must end in one of {', '.join(PLOT_FORMATS)}", param_hint="--plot"
        )
    path = machine or os.environ.get("HPFPY_MACHINE")
    described = profile.load(path) if path else profile.default(max(counts, default=256))
    counts = counts or [described.ranks, *(4**k for k in range(12) if 4**k < described.ranks)]
    predictions = []
    with asking(**question) as subjects:
        for subject in subjects:
            predictions.append(prediction.predict(subject.rehearsal, described, counts))
            predictions[-1].rows[-1].report.notes[:0] = subject.notes
    if plot:
        write_output(plot, prediction.plot(predictions, Path(plot).suffix[1:]))
    if as_json:
        click.echo(json.dumps(prediction.document(predictions), indent=2))
    else:
        click.echo("\n".join(map(prediction.table, predictions)), nl=False)
