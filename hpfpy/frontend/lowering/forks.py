"""Tail duplication: where a branch in a loop leaves an array on one path and a number on the other, say, each
arm gets its own copy of the statements that follow."""

import ast
from collections.abc import Hashable, Iterator
from contextlib import contextmanager

from hpfpy.frontend.lowering import control, expressions
from hpfpy.frontend.lowering.context import Context
from hpfpy.frontend.lowering.liveness import assigned
from hpfpy.frontend.symbolic.values import Divergence, Retry
from hpfpy_runtime.rewriting.control import Suite, changed

MAX_FORKS = 3
"""In one stretch. Each may double the code."""


def _site(node: ast.stmt) -> Hashable:
    return "fork", node.lineno, node.col_offset, node.end_lineno, node.end_col_offset


@contextmanager
def offered(cx: Context, node: ast.stmt) -> Iterator[None]:
    """Outside loops, a new stretch can begin after the branch instead."""
    try:
        yield
    except Divergence:
        forks = sum(isinstance(site, tuple) and site[0] == "fork" for site in cx.build.hosted)
        if cx.loops and cx.frame.function is not None and forks < MAX_FORKS and not is_wanted(cx, node):
            raise Retry(_site(node)) from None
        raise


def is_wanted(cx: Context, node: ast.stmt) -> bool:
    is_branch = isinstance(node, ast.If) or isinstance(node, ast.Assign) and isinstance(node.value, ast.IfExp)
    return is_branch and cx.frame.function is not None and _site(node) in cx.build.hosted


def lower(cx: Context, suite: Suite) -> bool:
    """Lower all of the suite, if it forks at its first statement."""
    first, *rest = suite
    if not rest or not is_wanted(cx, first):
        return False
    if isinstance(first, ast.If):
        test, arms = first.test, [first.body, first.orelse]
    else:
        assert isinstance(first, ast.Assign) and isinstance(choice := first.value, ast.IfExp)
        test, arms = choice.test, [[changed(first, value=value)] for value in (choice.body, choice.orelse)]
    dead = cx.locations(assigned(*suite) - cx.frame.definition.liveness.after[rest[-1]])
    paths = (lambda: cx.suite(arms[0] + rest), lambda: cx.suite(arms[1] + rest))
    control.branch(cx, expressions.test(cx, test), paths, dead)
    return True
