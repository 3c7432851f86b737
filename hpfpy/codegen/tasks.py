"""Host code for nests that run as graphs of tile tasks."""

from collections.abc import Iterator
from typing import Any

from hpfpy.ir.nodes import Tasks


def emit_tasks(emitter: Any, tasks: Tasks) -> Iterator[str]:
    yield from emitter.block(tasks.body)
