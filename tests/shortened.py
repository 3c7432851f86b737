"""Watching shortcuts, and having every function that can have one take it."""

from unittest import mock

from hpfpy_runtime.calls import function, routines, shortcuts
from hpfpy_runtime.job import world

taken = []
"""The name of the function, for each result that a shortcut has given."""


def count():
    run = shortcuts.Shortcut._run

    def counted(self, *args):
        if (result := run(self, *args)) is not shortcuts.MISSED:
            taken.append(getattr(self.node, "name", "<lambda>"))
        return result

    mock.patch.object(shortcuts.Shortcut, "_run", counted).start()


def install():
    """From the first call on, and however small the function is."""
    enter, usually = function.Function._by_shortcut, shortcuts.is_possible

    def offered(self, args, keywords):
        own = routines.routine_of(self.python)
        if own and not own.shortcut and function._has_twin(own):
            own.shortcut = shortcuts.Shortcut(own.unit, own.node, own.returns, self.options, [], 0)
        return enter(self, args, keywords)

    def is_possible():
        with mock.patch.object(world.current(), "force_parallel", False):
            return usually()

    count()
    mock.patch.multiple(shortcuts, ENTRY_WORK=-(10**9), COMPILING_WORK=0, is_possible=is_possible).start()
    mock.patch.object(function.Function, "_by_shortcut", offered).start()
