"""The warnings that NumPy's functions give themselves, as for the mean of an empty slice.

Lowering notes each as a `Check`. Unless a filter makes it an error, Python must give it. Python in a loop
would keep that loop out of the kernels, so the loop only sets a flag and the warning follows it.
"""

from collections.abc import Iterator
from itertools import count

from hpfpy.frontend.symbolic.builder import Builder
from hpfpy.frontend.symbolic.values import Unsupported
from hpfpy.ir import algebra
from hpfpy.ir.nodes import Assign, Block, Check, Expr, Host, If, Python, Stmt, Var
from hpfpy.ir.types import BOOL
from hpfpy.ir.walk import map_blocks, statements


def warn_if(build: Builder, condition: Expr, message: str, category: str = "RuntimeWarning") -> None:
    if not build.holds(fine := algebra.negate(condition)):
        if (action := build.action((category, message))) == "perhaps":
            raise Unsupported("a filter may make one of NumPy's warnings an error")
        build.emit(Check(fine, category, message, build.span, warns=action != "error"))


def issue_warnings(body: Block) -> Block:
    """Turn the checks that only warn into code that does."""
    if not any(isinstance(s, Check) and s.warns for s in statements(body)):
        return body
    return _deferred(body, count())


def _warning(condition: Expr, check: Check) -> Stmt:
    call = Python(f"rt.warn({check.message!a}, {check.span.file!a}, {check.span.line}, {check.error})")
    return If(condition, (Host((), call, check.span),), (), check.span)


def _deferred(block: Block, numbers: Iterator[int]) -> Block:
    """Warnings wait until Python is about to run anyway, so that they part no loops that could fuse."""
    result: list[Stmt] = []
    flags: dict[Var, Check] = {}
    for s in block:
        if any(isinstance(inner, Host) and not inner.pure for inner in statements((s,))):
            result += [_warning(*pair) for pair in flags.items()]
            flags = {}
            result.append(map_blocks(s, lambda inner: _deferred(inner, numbers)))
        else:
            new: dict[Var, Check] = {}
            flagged = _flagged((s,), new, numbers)
            result += [*(Assign(flag, algebra.FALSE, s.span) for flag in new), *flagged]
            flags |= new
    return (*result, *(_warning(*pair) for pair in flags.items()))


def _flagged(block: Block, flags: dict[Var, Check], numbers: Iterator[int]) -> Block:
    result: list[Stmt] = []
    for s in block:
        if isinstance(s, Check) and s.warns:
            flag = Var(f"_warns{next(numbers)}", BOOL)  # No name of the user's keeps a leading underscore.
            flags[flag] = s
            result.append(Assign(flag, algebra.negate(s.condition), s.span, "logical_or"))
        else:
            result.append(map_blocks(s, lambda inner: _flagged(inner, flags, numbers)))
    return tuple(result)
