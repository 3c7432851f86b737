"""Giving a helper one exit, so that it can be inlined. The trees given are not changed."""

import ast

from hpfpy_runtime.rewriting.control import (
    LOOPS,
    Suite,
    assign,
    changed,
    detached,
    load,
    own_nodes,
    placed,
    simplify,
    suites,
    unless,
)
from hpfpy_runtime.rewriting.steps import RESULT

DONE = ".done"


def single_exit(function: ast.FunctionDef) -> Suite:
    """The body, in which each `return` has become an assignment to `RESULT`."""
    body = simplify(function.body)
    if not _always_leaves(body):
        body.append(placed(ast.Return(None), body[-1]))
    return [assign(DONE, ast.Constant(False), function), *_flagged(body, in_loop=False)]


def _always_leaves(suite: Suite) -> bool:
    last = suite[-1] if suite else None
    if isinstance(last, ast.If):
        return _always_leaves(last.body) and _always_leaves(last.orelse)
    return isinstance(last, ast.Return | ast.Raise | ast.Assert)


def _flagged(suite: Suite, in_loop: bool) -> Suite:
    for k, s in enumerate(suite):
        if not any(isinstance(node, ast.Return) for node in own_nodes(s)):
            continue
        before, rest, leave = suite[:k], suite[k + 1 :], placed(ast.Break(), s)
        if isinstance(s, ast.Return):
            stores = [assign(RESULT, s.value or ast.Constant(None), s), assign(DONE, ast.Constant(True), s)]
            return [*before, *stores, leave] if in_loop else [*before, *stores]
        if isinstance(s, ast.If) and not in_loop and _always_leaves(s.body):
            s, rest = changed(s, orelse=s.orelse + rest), []
        elif isinstance(s, ast.If) and not in_loop and _always_leaves(s.orelse):
            s, rest = changed(s, body=s.body + rest), []
        s = detached(s)
        for holder, field in suites(s):
            setattr(holder, field, _flagged(getattr(holder, field), in_loop or isinstance(s, LOOPS)))
        rest, done = _flagged(rest, in_loop), placed(load(DONE), s)
        if in_loop and any(isinstance(node, LOOPS) for node in own_nodes(s)):
            rest = [placed(ast.If(done, [leave], []), s), *rest]
        elif rest and not in_loop:
            rest = [unless(done, rest)]
        return [*before, s, *rest]
    return suite
