"""Reports as one HTML page that needs no other file, and runs no script."""

from collections.abc import Iterator, Sequence
from html import escape
from pathlib import Path

from hpfpy.report import pictures, text
from hpfpy.report.explanation import Line, Report
from hpfpy_runtime.data import trace
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.job import units

MAX_LAYOUTS = 24


def page(reports: Sequence[Report]) -> str:
    style = Path(__file__).with_name("page.css").read_text(encoding="utf-8")
    return "\n".join(
        [
            '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"<title>{escape(reports[0].lines[0].file)}: hpfpy explain</title>",
            f"<style>\n{style}</style>\n</head>\n<body>",
            *(part for report in reports for part in _section(report)),
            "</body>\n</html>\n",
        ]
    )


def framed(html: str) -> str:
    """A page inside another, whose styles it leaves alone."""
    return f'<iframe srcdoc="{escape(html)}" sandbox style="width: 100%; height: 40rem; border: 0"></iframe>'


def _heading(title: str, explanation: str) -> str:
    return f'<h2>{escape(title)}</h2>\n<p class="aside">{escape(explanation)}</p>'


def _section(report: Report) -> Iterator[str]:
    totals, *notes = text.summary(report)
    yield f"<h1>{escape(report.lines[0].file)}: {escape(text.headline(report))}</h1>"
    yield f'<p>{escape(totals)}</p>\n<p class="aside">{escape(" ".join(notes))}</p>'
    yield '<div class="scroll"><table>'
    yield f"<tr>{''.join(f'<th>{name}</th>' for name in ('line', 'source', *text.HEADINGS))}</tr>"
    yield from (_row(line, report) for line in report.lines)
    yield "</table></div>"
    if paragraphs := text.decomposition(report):
        yield _heading("Decomposition", paragraphs[0].removeprefix("Decomposition. "))
        yield f"<pre>{escape(chr(10).join(paragraphs[1:]))}</pre>"
    if figures := list(_owners(report)):
        yield _heading(
            "Who owns what", "Each block is marked with its rank; a + means that others have it too."
        )
        yield from figures[:MAX_LAYOUTS]
    if report.steps:
        yield _heading(
            "Regions",
            "In order of first appearance, coloured by layout. Arrows are transfers, with their bytes over "
            "the whole call; red ones change a layout.",
        )
        yield pictures.regions(report)
    if report.traffic:
        yield _heading("Traffic between ranks", "Bytes over the whole call.")
        yield pictures.traffic(report)
    schedules = {line.line: e for line, e, _ in report.steps if isinstance(e, trace.Schedule) and e.tasks}
    for number, schedule in schedules.items():
        count = units.count(len(schedule.tasks), "task")
        yield _heading(
            f"Schedule of line {number}",
            f"{count}, in predicted time. Red is the critical path; grey is idle.",
        )
        yield pictures.gantt(schedule, report.machine.size)


def _row(line: Line, report: Report) -> str:
    label = str(line.line) if line.file == report.lines[0].file else f"{line.file}:{line.line}"
    remarks = "".join(f"<li>{escape(remark)}</li>" for remark in text.remarks(line))
    form, *numbers = map(escape, text.figures(line))
    return (
        f'<tr class="{"busy" * bool(form)}"><td>{escape(label)}</td>'
        f"<td><code>{escape(line.text)}</code>{f'<ul>{remarks}</ul>' * bool(remarks)}</td>"
        f'<td class="{form.replace(" ", "-")}">{form}</td>{"".join(f"<td>{n}</td>" for n in numbers)}</tr>'
    )


def _owners(report: Report) -> Iterator[str]:
    names: dict[Layout, dict[str, None]] = {}
    for _, event, _ in report.steps:
        for operand in getattr(event, "operands", ()):
            if operand.layout and operand.shape and all(operand.shape):
                names.setdefault(operand.layout, {})[operand.name] = None
    for layout, arrays in names.items():
        picture, remark = pictures.owners(layout)
        caption = f"<b>{escape(', '.join(arrays))}</b><br>{list(layout.shape)} ({escape(str(layout))[:60]})"
        yield f"<figure>{picture}<figcaption>{caption}<br><small>{remark}</small></figcaption></figure>"
