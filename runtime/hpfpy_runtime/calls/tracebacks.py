"""Tracebacks that show the user's own files and lines, and none of ours."""

from __future__ import annotations

import ast
import contextlib
import os
from types import FrameType, TracebackType

from hpfpy_runtime.data import trace
from hpfpy_runtime.rewriting import sources
from hpfpy_runtime.rewriting.control import own_nodes

_RUNTIME = os.path.dirname(os.path.dirname(__file__)) + os.sep


def locate(error: Exception, frame: FrameType | None, routine: ast.AST) -> None:
    """Let the traceback of an error in compiled code end at the line that the code came from."""
    link, line, digest = error.__traceback__, 0, ""
    while link is not None:
        if (cited := trace.cited(link.tb_frame.f_code, link.tb_lineno)).line:
            line, digest = cited
        link = link.tb_next
    line, digest = vars(error).pop(trace.CITED, (line, digest))
    for unit in sources.units():
        if line and unit.digest == digest:
            inner = unit.routine_at(line)
            if inner is routine and frame is not None:
                error.__traceback__ = TracebackType(None, frame, -1, line)
                return
            helper = getattr(inner, "name", "<module>")
            link = _made_up(unit.file, line, helper)
            if frame is not None:
                link = TracebackType(link, frame, -1, _call_of(helper, routine, frame.f_lineno))
            error.__traceback__ = link
            return


def _call_of(helper: str, routine: ast.AST, first: int) -> int:
    """The line, from `first` on, that is most likely to have led to the helper."""
    calls = [
        n for n in own_nodes(*ast.iter_child_nodes(routine)) if isinstance(n, ast.Call) and n.lineno >= first
    ]
    named = (
        call.lineno for call in calls if getattr(call.func, "id", getattr(call.func, "attr", "")) == helper
    )
    return min(named, default=first)


def _made_up(file: str, line: int, name: str) -> TracebackType | None:
    """An entry for a function that was inlined, and so never had a frame."""
    try:
        exec(compile("1 / 0", file, "exec").replace(co_name=name, co_qualname=name), {})
    except ZeroDivisionError as error:
        assert error.__traceback__ and error.__traceback__.tb_next
        return TracebackType(None, error.__traceback__.tb_next.tb_frame, -1, line)
    return None


def tidy(error: BaseException | None, seen: frozenset[int] = frozenset()) -> None:
    """Drop the runtime's frames from an error, and from those that led to it."""
    if error is None or id(error) in seen or os.environ.get("HPFPY_DEBUG"):
        return
    links, link = list[TracebackType](), error.__traceback__
    while link is not None:
        if not link.tb_frame.f_code.co_filename.startswith((_RUNTIME, "<hpfpy ", "<frozen importlib")):
            if links and links[-1].tb_frame is link.tb_frame and link.tb_lasti < 0:
                links.pop()  # The gate's line gives way to the statement's.
            links.append(link)
        link = link.tb_next
    for kept in reversed(links):
        with contextlib.suppress(TypeError):
            link = TracebackType(link, kept.tb_frame, kept.tb_lasti, kept.tb_lineno)
    error.__traceback__ = link
    for other in (error.__cause__, error.__context__):
        tidy(other, seen | {id(error)})
