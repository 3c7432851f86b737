"""What each Python thread keeps while it runs rewritten code."""

from __future__ import annotations

import threading
import weakref
from typing import Any


class Session(threading.local):
    def __init__(self) -> None:
        #: The mirrors of each array that owns memory, by its id. Those of one owner share no memory.
        self.mirrors: dict[int, list[Any]] = {}
        #: Whether an array has had a mirror though no array owns its memory, which may yet be another's.
        self.is_tangled = False
        #: The owners that only rewritten code can reach, and the objects that other code may hold.
        self.private: dict[int, weakref.ref[Any]] = {}
        self.kept: dict[int, Any] = {}
        #: How many more times those objects are taken to reach every array.
        self.unsearched = 0
        #: The DistArrays that stretches have worked on.
        self.borrowed: dict[Any, Any] = {}
        #: How many calls from code that we did not rewrite are under way. A script counts as one.
        self.depth = 0
        #: Whether a script is running, and whether one of its modules imports `__main__`.
        self.is_script = self.is_imported = False
        #: What stretches have saved, less what hooks have cost, in operations.
        self.balance = 0.0
        #: The part of those savings that callers would get without any hooks of their own.
        self.portable = 0.0
        #: While `busy`, a stretch is running. While `plain`, nothing is compiled.
        self.busy = self.plain = False
        #: Whether the program has a signal handler, which must get a turn in each step of a time loop.
        self.stepwise = False
        #: Whether the program has code that runs when an object dies, and has given objects to a logger.
        self.finalizes = self.logs_objects = False
        #: Whether NumPy holds a function of the program's, which any of its operations might call.
        self.numpy_calls_back = False
        self.postponed: list[Any] = []
        #: Runs each stretch in place of the gate, to check or explain it.
        self.observer: Any = None
        #: The dry run in progress.
        self.rehearsal: Any = None


session = Session()
