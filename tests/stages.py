"""Running the compiler on a call without making it."""

from hpfpy import driver, loading
from hpfpy.frontend import source
from hpfpy.frontend.lowering.lower import lower
from hpfpy_runtime.calls import stretches
from hpfpy_runtime.calls.inputs import Inputs
from hpfpy_runtime.calls.routines import routine_of
from hpfpy_runtime.calls.versions import Options, Request


def stretch_of(function, args):
    """The first stretch of a call of a compiled function."""
    routine, inputs = routine_of(function.python), Inputs(function.python, function.bind(tuple(args), {}))
    try:
        return lower(Request(routine.unit, routine.address, 0, inputs, function.options, is_declared=True))
    finally:
        stretches.finish()


def plan_of(path, name, args, disable=()):
    """The host code and regions for a call of a file's function."""
    with loading.load(source.read(path), Options(disable=frozenset(disable)), [name]) as namespace:
        return driver.plan(stretch_of(namespace[name], args).function, frozenset(disable))[0].body
