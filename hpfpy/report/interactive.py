"""Explanations that a running program asks for: by `.explain(...)`, or under `hpfpy run --explain`."""

import contextlib
import sys
from collections.abc import Mapping
from typing import Any

from hpfpy.report.explanation import Report, machine_for
from hpfpy.report.merging import explained
from hpfpy.report.page import framed, page
from hpfpy.report.rehearsal import Rehearsal
from hpfpy.report.text import COUNTS, document, table
from hpfpy_runtime.calls import stretches
from hpfpy_runtime.calls.function import Function
from hpfpy_runtime.calls.hooks import Hooks
from hpfpy_runtime.calls.inputs import Inputs
from hpfpy_runtime.calls.versions import Version
from hpfpy_runtime.job import world


class Explanation(str):
    """The table, with the totals over all ranks as attributes. A notebook shows it with pictures."""

    report: Report
    messages: int
    bytes: int
    reorganizations: int
    memory: int
    seconds: float

    def __new__(cls, report: Report) -> "Explanation":
        self = super().__new__(cls, table(report))
        self.report, self.memory, self.seconds = report, report.memory, report.seconds
        self.messages, self.bytes, self.reorganizations = map(report.total, COUNTS[1:])
        return self

    def __repr__(self) -> str:
        return str(self)

    def json(self) -> dict[str, Any]:
        return document([self.report])

    def html(self) -> str:
        return page([self.report])

    def _repr_html_(self) -> str:
        return framed(self.html())


def explain(function: Function, arguments: Mapping[str, Any], ranks: int | None = None) -> str:
    """What `Function.explain` returns."""
    if ranks is not None and (not isinstance(ranks, int) or ranks < 1):
        raise ValueError(f"`ranks` must be a positive whole number, not {ranks!r}")
    return Explanation(explained(Rehearsal(function, arguments), machine_for(ranks or world.size())))


class Commentary:
    """For `--explain`: explains each stretch of a script before its first run, which `then` makes."""

    def __init__(self, then: Any) -> None:
        self.then, self.seen = then, set[object]()

    def __call__(self, hooks: Hooks, version: Version, found: Inputs, position: int) -> Any:
        if (
            not hooks.declared
            and (hooks.routine, position) not in self.seen
            and version.artifact
            and version.artifact.library
        ):
            self.seen.add((hooks.routine, position))
            rehearsal = Rehearsal(
                Function(hooks.function, hooks.options), dict(found.variables), (hooks, position)
            )
            with contextlib.suppress(Exception):  # The run itself reports its mistakes.
                print(Explanation(explained(rehearsal, machine_for(world.size()))), file=sys.stderr)
        if self.then is not None:
            return self.then(hooks, version, found, position)
        return stretches.run(version, found, hooks.options.disable)
