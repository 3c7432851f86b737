"""A report as a table for the terminal, and as JSON."""

import shutil
import textwrap
from dataclasses import asdict
from typing import Any

from hpfpy.report.explanation import Line, Report
from hpfpy_runtime.job import units

JSON_VERSION = 1
HEADINGS = ("form", "runs", "messages", "bytes", "memory", "time")
COUNTS = ("runs", "messages", "bytes", "reorganizations")


def headline(report: Report) -> str:
    return f"{report.call} on {units.count(report.machine.size, 'rank')}"


def summary(report: Report) -> list[str]:
    """The totals, and what they rest on."""
    profile = report.machine.profile
    basis = f"Times are modelled on the profile `{profile.name}`. {profile.description}".strip()
    if profile.name == "default":
        basis = "Times are modelled on typical hardware; `hpfpy calibrate` measures yours."
    totals = (
        f"{'In all' if report.exact else 'About'}: {units.count(report.total('messages'), 'message')}, "
        f"{report.total('bytes'):,} bytes, {units.count(report.total('reorganizations'), 'reorganization')}; "
        f"{units.size(report.memory)} of memory per rank; predicted time {units.seconds(report.seconds)}."
    )
    return [totals, *report.notes, basis]


def figures(line: Line) -> tuple[str, ...]:
    """The cells under `HEADINGS`."""
    if not (line.runs or line.bytes):
        return (line.form, *[""] * (len(HEADINGS) - 1))
    return (
        line.form,
        f"{line.runs:,.0f}" * bool(line.runs),
        f"{line.messages:,.0f}",
        units.size(line.bytes),
        units.size(line.memory) * bool(line.memory),
        units.seconds(line.seconds),
    )


def remarks(line: Line) -> list[str]:
    """The layouts, then the notes."""
    by_layout: dict[str, list[str]] = {}
    for name, layout in line.layouts.items():
        by_layout.setdefault(layout if layout == "replicated" else f"({layout})", []).append(name)
    layouts = "; ".join(f"{', '.join(names)} {layout}" for layout, names in by_layout.items())
    return [f"layout: {layouts}"] * bool(layouts) + line.notes


def table(report: Report) -> str:
    width = max(shutil.get_terminal_size((120, 24)).columns, 80)
    home = report.lines[0].file
    labels = [str(line.line) if line.file == home else f"{line.file}:{line.line}" for line in report.lines]
    margin = max(4, *map(len, labels))
    cells = units.columns([HEADINGS, *map(figures, report.lines)], "<>>>>>")
    room = max(width - margin - len(cells[0]) - 4, 20)
    room = min(room, max(6, *(len(line.text) for line in report.lines)))
    rows = [f"{home}: {headline(report)}", "", f"{'line':>{margin}}  {'source':{room}}  {cells[0]}"]
    for label, line, numbers in zip(labels, report.lines, cells[1:], strict=True):
        text = "".join(c if c.isprintable() else " " for c in line.text)
        text = text if len(text) <= room else text[: room - 3] + "..."
        rows.append(f"{label:>{margin}}  {text:{room}}  {numbers}".rstrip())
        indent = " " * (margin + 4 + min(len(text) - len(text.lstrip()), 16))
        for remark in remarks(line):
            rows += textwrap.wrap(
                remark, width, initial_indent=indent + "| ", subsequent_indent=indent + "|   "
            )
    return "\n".join([*rows, "", *(textwrap.fill(text, width) for text in summary(report))]) + "\n"


def document(reports: list[Report]) -> dict[str, Any]:
    return {"version": JSON_VERSION, "calls": [_call(report) for report in reports]}


def _call(report: Report) -> dict[str, Any]:
    return {
        "call": report.call,
        "ranks": report.machine.size,
        "machine": report.machine.profile.name,
        "exact": report.exact,
        **{name: report.total(name) for name in COUNTS[1:]},
        "memory": report.memory,
        "seconds": report.seconds,
        "notes": report.notes,
        "lines": [
            asdict(line) | {name: round(getattr(line, name)) for name in COUNTS} for line in report.lines
        ],
        "traffic": [{"from": a, "to": b, "bytes": round(n)} for (a, b), n in sorted(report.traffic.items())],
    }
