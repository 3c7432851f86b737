"""When the compiler cannot go on, the function is interpreted, and the warning says why."""

import os
from dataclasses import replace

from hpfpy.codegen.library import Library
from hpfpy.diagnostics import CompileError
from hpfpy.driver import Compiled, compile_version
from hpfpy.frontend.lowering.definitions import definition_of
from hpfpy.frontend.symbolic.values import TooLarge, Unsupported
from hpfpy_runtime.calls.versions import Request


def compile_or_interpret(request: Request, library: Library, binder: str) -> Compiled:
    """Raises CompileError for a mistake in the source, and TypeError if there is no source."""
    try:
        definition_of(request.function)
    except Unsupported as problem:
        raise TypeError(f"{problem}: define it in a file or a notebook cell") from None
    try:
        return compile_version(request, library, binder)
    except CompileError:
        raise
    except Unsupported as problem:
        reason = str(problem)
    except (TooLarge, RecursionError) as problem:
        reason = f"the function is too large to compile ({problem})"
    except Exception as error:
        reason = fault(error)
    return compile_version(replace(request, refusal=reason), library, binder)


def fault(error: Exception) -> str:
    """The reason to give for a bug in the compiler. HPFPY_DEBUG raises it instead."""
    if os.environ.get("HPFPY_DEBUG"):
        raise error
    detail = str(error).partition("\n")[0][:100]
    return f"hpfpy has a bug ({type(error).__name__}: {detail}; HPFPY_DEBUG=1 shows where)"
