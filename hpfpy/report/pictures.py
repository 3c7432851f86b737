"""SVG pictures of a report: owners, regions, traffic and task schedules."""

import itertools
from collections.abc import Iterator, Sequence
from html import escape

from hpfpy.report.explanation import Report
from hpfpy_runtime.data import trace
from hpfpy_runtime.data.layout import Layout
from hpfpy_runtime.data.mapping import AxisMap
from hpfpy_runtime.job import units

MAX_CELLS = 32
MAX_REGIONS = 60
MAX_TASKS = 5000


def colour(number: int) -> str:
    return f"hsl({(205 + 137.5 * number) % 360:.0f} 55% 72%)"


def _svg(width: float, height: float, label: str, parts: Sequence[str]) -> str:
    size = f'width="{width:.0f}" height="{height:.0f}" viewBox="0 0 {width:.0f} {height:.0f}"'
    return f'<svg role="img" aria-label="{escape(label)}" {size}>{"".join(parts)}</svg>'


def _rect(x: float, y: float, width: float, height: float, fill: str, tip: str = "", kind: str = "") -> str:
    place = f'x="{x:.2f}" y="{y:.2f}" width="{width:.2f}" height="{height:.2f}"'
    return f'<rect class="{kind}" {place} fill="{fill}"><title>{escape(tip)}</title></rect>'


def _text(x: float, y: float, text: str, anchor: str = "middle", kind: str = "") -> str:
    return f'<text class="{kind}" x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escape(text)}</text>'


def _stretches(axis: AxisMap | None, extent: int) -> list[range]:
    """Stretches of an axis that have one owner each, from its start, and at most `MAX_CELLS` of them."""
    if axis is None:
        return [range(extent)]
    found, start = list[range](), 0
    while start < extent and len(found) < MAX_CELLS:
        stop = min(extent, start + axis.deal.block * axis.divisor) if axis.deal.cyclic else extent
        length = len(axis.held(axis.deal.place(axis.position(start)), range(start, stop)))
        found.append(range(start, start + length))
        start += length
    return found


def owners(layout: Layout) -> tuple[str, str]:
    """A picture of two axes of an array, the split ones first, and what it shows."""
    shape, mapping = layout.shape, layout.mapping
    shown = sorted(sorted(range(len(shape)), key=lambda k: mapping.axes[k] is None)[:2])
    *down, across = (_stretches(mapping.axes[k], shape[k]) for k in shown)
    rows, (width, height) = down[0] if down else [range(1)], (180, 180 if down else 36)
    parts = []
    for row, column in itertools.product(rows, across):
        corner = dict(zip(reversed(shown), (column.start, row.start), strict=False))
        ranks = mapping.holders(
            tuple(range(corner.get(k, 0), corner.get(k, 0) + 1) for k in range(len(shape)))
        )
        x, w = (width * n / across[-1].stop for n in (column.start, len(column)))
        y, h = (height * n / rows[-1].stop for n in (row.start, len(row)))
        who = f"{ranks[0]}{'+' * (len(ranks) > 1)}"
        box = ", ".join(f"{part.start}:{part.stop}" for part in (row, column)[not down :])
        parts.append(_rect(x, y, w, h, colour(ranks[0]), f"[{box}] on rank {who}", "cell"))
        if w > 8 * len(who) + 2 and h > 12:
            parts.append(_text(x + w / 2, y + h / 2 + 4, who))
    remarks = [f"axes {shown[0]} and {shown[1]}"] if len(shape) > 2 else []
    if across[-1].stop < shape[shown[-1]] or (down and rows[-1].stop < shape[shown[0]]):
        remarks.append("the first blocks only")
    return _svg(width, height, f"owners under ({layout})", parts), "; ".join(remarks)


def _stages(report: Report) -> Iterator[tuple[str, str, str]]:
    """For each region or transfer, once and in order of first appearance: its kind, title and layout."""
    moved: dict[tuple[str, str, str], float] = {}
    for line, event, times in report.steps:
        if isinstance(event, trace.Transfer):
            nbytes = times * event.traffic.totals(report.machine.size)[1]
            kind = "reorganization" if event.reorganizations else "transfer"
            what = "reorganize" if event.reorganizations else event.kind
            where = f"for line {line.line}" if event.line else "at the end"
            if nbytes:
                key = (kind, " ".join(filter(None, (what, ", ".join(dict.fromkeys(event.names)), where))), "")
                moved[key] = moved.get(key, 0) + nbytes
        else:
            operands = sorted(getattr(event, "operands", ()), key=lambda o: (not o.layout, not o.written))
            layout = f"({operands[0].layout})" if operands and operands[0].layout else line.form
            moved.setdefault(("region", f"{line.line}: {line.text.strip()}", layout), 0)
    for (kind, title, layout), nbytes in moved.items():
        yield kind, title, layout or units.size(nbytes)


def regions(report: Report) -> str:
    """Regions from top to bottom, coloured by layout, with what travels between them."""
    stages, parts, y = list(_stages(report)), [], 0.0
    layouts = list(dict.fromkeys(detail for kind, _, detail in stages if kind == "region"))
    for kind, title, detail in stages[:MAX_REGIONS]:
        if kind == "region":
            parts += [
                _rect(0, y, 760, 26, colour(layouts.index(detail)), title, "cell"),
                _text(8, y + 17, title if len(title) < 76 else title[:73] + "...", "start", "code"),
                _text(752, y + 17, detail[:26], "end"),
            ]
            y += 26
        else:
            parts += [
                f'<path class="{kind}" d="M30 {y + 4}v20m-5 -6l5 6l5 -6"/>',
                _text(46, y + 19, f"{title}: {detail}", "start", kind),
            ]
            y += 28
    if len(stages) > MAX_REGIONS:
        parts.append(_text(8, (y := y + 24) - 6, f"and {len(stages) - MAX_REGIONS} more", "start"))
    return _svg(760, y, "regions and the transfers between them", parts)


def traffic(report: Report) -> str:
    """Bytes from the rank of each row to the rank of each column."""
    size, most = report.machine.size, max(report.traffic.values())
    cell, margin = min(64, 520 / size), 44
    side = size * cell
    parts = [_rect(margin, margin, side, side, "white", "nothing", "frame")]
    parts += [_text(margin + side / 2, 14, "to rank"), _text(0, margin - 8, "from", "start")]
    for rank in range(0, size, -(-size // 16)):
        middle = margin + (rank + 0.5) * cell
        parts += [_text(middle, margin - 8, str(rank)), _text(margin - 8, middle + 4, str(rank), "end")]
    for (sender, receiver), nbytes in report.traffic.items():
        x, y, shade = margin + receiver * cell, margin + sender * cell, 92 - 32 * nbytes / most
        tip = f"{sender} to {receiver}: {nbytes:,.0f} bytes"
        parts.append(_rect(x, y, cell, cell, f"hsl(24 90% {shade:.0f}%)", tip, "cell"))
        if cell > 56:
            parts.append(_text(x + cell / 2, y + cell / 2 + 4, units.size(nbytes)))
    return _svg(margin + side + 2, margin + side + 2, "traffic between ranks", parts)


def gantt(schedule: trace.Schedule, size: int) -> str:
    """A row of tasks for each rank, with the critical path marked and each rank's idle time beside it."""
    makespan = max(task.end for task in schedule.tasks) or 1.0
    ranks = range(size) if size <= trace.ALL_RANKS else sorted({task.rank for task in schedule.tasks})
    rows = {rank: row for row, rank in enumerate(ranks[: trace.ALL_RANKS])}
    size, left, width = len(rows), 56, 620
    height = max(min(26, 520 / size), 13)
    parts = []
    for rank, row in rows.items():
        busy = sum(task.end - task.start for task in schedule.tasks if task.rank == rank)
        y = (row + 0.5) * height + 3
        parts += [
            _rect(left, row * height, width, height - 2, "#e4e4e4", "idle"),
            _text(left - 6, y, f"rank {rank}", "end"),
            _text(left + width + 6, y, f"{max(1 - busy / makespan, 0):.0%} idle", "start"),
        ]
    for task in _coalesced(schedule.tasks):
        if task.rank in rows:
            x, length = left + width * task.start / makespan, width * (task.end - task.start) / makespan
            fill, tip = "#d9534f" if task.critical else colour(0), units.seconds(task.end - task.start)
            parts.append(
                _rect(x, rows[task.rank] * height, length, height - 2, fill, tip, "cell" * (length > 4))
            )
    parts += [
        _text(left + width * k / 4, size * height + 14, units.seconds(makespan * k / 4)) for k in range(5)
    ]
    return _svg(left + width + 80, size * height + 20, "schedule of tasks", parts)


def _coalesced(tasks: Sequence[trace.Task]) -> list[trace.Task]:
    """The tasks; of very many, those that follow each other closely as one."""
    gap = max(task.end for task in tasks) / 2000 if len(tasks) > MAX_TASKS else -1
    merged: list[trace.Task] = []
    for task in sorted(tasks):
        last = merged[-1] if merged and gap > 0 else None
        if last and (last.rank, last.critical) == (task.rank, task.critical) and task.start - last.end < gap:
            merged[-1] = last._replace(end=task.end)
        else:
            merged.append(task)
    return merged
