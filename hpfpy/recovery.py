"""When the compiler cannot go on, Python runs the step, and the reason is kept for the user."""

import ast
import os
from collections.abc import Sequence
from dataclasses import replace

from hpfpy.diagnostics import CompileError, Span
from hpfpy.frontend.lowering.definitions import unit_of
from hpfpy.frontend.lowering.lower import Stretch, lower
from hpfpy.frontend.symbolic.values import TooLarge
from hpfpy.frontend.syntax.places import deep_recursion
from hpfpy.ir.nodes import Function
from hpfpy_runtime.calls.versions import Exit, Request, Version


def find_stretch(request: Request) -> Stretch:
    """Raises CompileError for a mistake in the source."""
    try:
        with deep_recursion():
            return lower(request)
    except CompileError:
        raise
    except (TooLarge, RecursionError) as problem:
        reason = f"the code is too large to compile ({problem})"
    except Exception as error:
        reason = fault(error)
    return _unconditional(request, reason)


def _unconditional(request: Request, reason: str) -> Stretch:
    nothing = Function("function", (), (), (), frozenset(), {}, Span(request.unit.file, 1, 0, 1, 0))
    return refused(Stretch(nothing, (), (), None), request, reason)


def refused(stretch: Stretch, request: Request, reason: str) -> Stretch:
    """With the same conditions, but leaving its first step to Python."""
    return replace(stretch, exits=(Exit(request.position, reason=reason),), work=None)


def for_good(stretch: Stretch, request: Request, earlier: Sequence[Version]) -> Stretch:
    """A script's loop that is refused twice for one reason is refused whatever it reads: trying takes long.

    Its body still gets stretches of its own.
    """
    if stretch.work is not None or request.is_declared or any(version.run for version in earlier):
        return stretch
    match stretch.exits:
        case (Exit(request.position, reason=reason),) if reason and stretch.exits in [
            v.exits for v in earlier
        ]:
            steps = unit_of(request.unit).root(request.address, request.is_main).steps
            if isinstance(steps.nodes[request.position], ast.For | ast.While):
                return _unconditional(request, reason)
    return stretch


def is_idle(stretch: Stretch, request: Request) -> bool:
    """Whether no code is needed. A whole call gets some even so, to run on all ranks at once."""
    return stretch.work is None and not (stretch.is_whole and not request.threshold)


def fault(error: Exception) -> str:
    """The reason to give for a bug in the compiler. HPFPY_DEBUG raises it instead."""
    if os.environ.get("HPFPY_DEBUG"):
        raise error
    detail = str(error).partition("\n")[0][:100]
    return f"hpfpy has a bug ({type(error).__name__}: {detail}; HPFPY_DEBUG=1 shows where)"
