"""A report as a table for the terminal, and as JSON."""

import shutil
import textwrap
from dataclasses import asdict
from typing import Any

from hpfpy.decomposition.equations import NOTATION
from hpfpy.report.explanation import Line, Report
from hpfpy_runtime.job import units

JSON_VERSION = 1
HEADINGS = ("form", "runs", "messages", "bytes", "memory", "time")
MAX_EQUATIONS = 12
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


def _grid(lengths: tuple[int, ...]) -> str:
    return " x ".join(map(str, lengths))


def decomposition(report: Report) -> list[str]:
    """Paragraphs on the merged regions. Those that give equations are indented."""
    paragraphs = [f"Decomposition. {NOTATION}"] if report.regions else []
    for region in report.regions:
        lines = f"Line{'s' if region.lines[1:] else ''} {', '.join(map(str, region.lines))}"
        merged = f"{region.nests} nests merge into one region" if region.nests > 1 else "one nest"
        grids = f", on a grid of {' or '.join(map(_grid, region.grids))} ranks" if region.grids else ""
        shown, left = region.equations[:MAX_EQUATIONS], len(region.equations) - MAX_EQUATIONS
        paragraphs += [f"{lines}: {merged}{grids}.", *(f"  {equation}" for equation in shown)]
        paragraphs += [f"  and {left} more, which --json lists"] if left > 0 else []
        paragraphs += [f"  solution {k}: {text}" for k, text in enumerate(region.solutions, 1)]
        paragraphs += [] if region.solutions else ["  no solution: some of these arrays must move"]
    if (alone := report.unmerged) is not None:
        paragraphs.append(
            f"Merging saved {units.seconds(max(alone.seconds - report.seconds, 0))}. Without it, there are "
            f"{units.count(alone.total('messages'), 'message')}, {alone.total('bytes'):,} bytes and "
            f"{units.count(alone.total('reorganizations'), 'reorganization')}, "
            f"in {units.seconds(alone.seconds)}."
        )
    return paragraphs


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
    if grids := [grid for grid in line.grids if sum(length > 1 for length in grid) > 1]:
        layouts += f"; on a grid of {' or '.join(map(_grid, grids))}"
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
    if paragraphs := decomposition(report):
        rows += ["", *(textwrap.fill(text, width, subsequent_indent="    ") for text in paragraphs)]
    return "\n".join([*rows, "", *(textwrap.fill(text, width) for text in summary(report))]) + "\n"


def document(reports: list[Report]) -> dict[str, Any]:
    return {"version": JSON_VERSION, "calls": [_call(report) for report in reports]}


def _savings(report: Report, alone: Report) -> dict[str, Any]:
    without = {name: alone.total(name) for name in COUNTS[1:]} | {"seconds": alone.seconds}
    merged = {name: report.total(name) for name in COUNTS[1:]} | {"seconds": report.seconds}
    return {"without": without, "saved": {name: without[name] - merged[name] for name in without}}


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
        "decomposition": list(map(asdict, report.regions)),
        "merging": report.unmerged and _savings(report, report.unmerged),
        "lines": [
            asdict(line) | {name: round(getattr(line, name)) for name in COUNTS} for line in report.lines
        ],
        "traffic": [{"from": a, "to": b, "bytes": round(n)} for (a, b), n in sorted(report.traffic.items())],
    }
