"""Running nests with dependences as statically scheduled graphs of tiles."""

from hpfpy_runtime.tasks.graph import TaskGraph, is_brief

__all__ = ["TaskGraph", "is_brief"]
