"""Fewer control structures: every `while` is `while True`, and loops have no `else`.

An `assert` tests nothing itself, and a `with` has one item. The trees given are not changed.
"""

import ast
import copy
from collections.abc import Iterator
from typing import TypeVar

Suite = list[ast.stmt]
Node = TypeVar("Node", bound=ast.AST)

SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
LOOPS = (ast.For, ast.While)


def is_hidden(name: str) -> bool:
    """Our own variables begin with a dot, so that none can be the user's."""
    return name.startswith(".")


def own_nodes(*roots: ast.AST) -> Iterator[ast.AST]:
    """Walk the trees, but not into the functions and classes that they define."""
    pending = list(reversed(roots))
    while pending:
        yield (node := pending.pop())
        if isinstance(node, SCOPES):
            continue
        for name in node._fields[::-1]:  # `ast.iter_child_nodes` takes thrice as long.
            if isinstance(child := getattr(node, name, None), ast.AST):
                pending.append(child)
            elif type(child) is list:
                pending += [part for part in reversed(child) if isinstance(part, ast.AST)]


def placed(node: Node, at: ast.AST) -> Node:
    """Give `node`, and its parts that have no place in the source, that of `at`."""
    return ast.fix_missing_locations(ast.copy_location(node, at))


def load(name: str) -> ast.Name:
    return ast.Name(name, ast.Load())


def assign(name: str, value: ast.expr, at: ast.AST) -> ast.stmt:
    return placed(ast.Assign([ast.Name(name, ast.Store())], value), at)


def unless(test: ast.expr, body: Suite) -> ast.stmt:
    return placed(ast.If(ast.UnaryOp(ast.Not(), test), body, []), test)


def changed(node: Node, **fields: object) -> Node:
    """A copy with other parts."""
    node = copy.copy(node)
    vars(node).update(fields)
    return node


def suites(statement: ast.stmt) -> list[tuple[ast.AST, str]]:
    """Where the blocks of a compound statement are, in the order of the source."""
    if isinstance(statement, SCOPES):
        return []
    clauses = [*getattr(statement, "handlers", ()), *getattr(statement, "cases", ())]
    places = [(statement, "body"), *((c, "body") for c in clauses), (statement, "orelse")]
    return [place for place in [*places, (statement, "finalbody")] if getattr(*place, None)]


def detached(statement: Node) -> Node:
    """A copy whose blocks can be replaced."""
    clauses = {
        field: [copy.copy(clause) for clause in getattr(statement, field)]
        for field in ("handlers", "cases")
        if hasattr(statement, field)
    }
    return changed(statement, **clauses)


def simplify(suite: Suite, finished: str | None = None, depth: int = 0) -> Suite:
    """`finished` is the flag that a `break` must clear, if its loop had an `else`."""
    return [new for statement in suite for new in _simplified(statement, finished, depth)]


def _simplified(s: ast.stmt, finished: str | None, depth: int) -> Suite:
    match s:
        case ast.Assert() if not __debug__:
            return [placed(ast.Pass(), s)]
        case ast.Assert():
            return [ast.copy_location(unless(s.test, [placed(ast.Assert(ast.Constant(False), s.msg), s)]), s)]
        case ast.Break() if finished:
            return [assign(finished, ast.Constant(False), s), s]
        case ast.With(items=[first, second, *rest]):
            inner = ast.copy_location(changed(s, items=[second, *rest]), second.context_expr)
            return _simplified(changed(s, items=[first], body=[inner]), finished, depth)
        case ast.For() | ast.While():
            flag = f".finished{depth}" if s.orelse else None
            loop = changed(s, body=simplify(s.body, flag, depth + 1), orelse=[])
            if isinstance(loop, ast.While):
                loop.body.insert(0, unless(loop.test, [placed(ast.Break(), loop.test)]))
                loop.test = placed(ast.Constant(True), loop.test)
            if flag is None:
                return [loop]
            otherwise = ast.If(load(flag), simplify(s.orelse, finished, depth + 1), [])
            return [assign(flag, ast.Constant(True), s), loop, placed(otherwise, s.orelse[0])]
    if not suites(s):
        return [s]
    s = detached(s)
    for holder, field in suites(s):
        setattr(holder, field, simplify(getattr(holder, field), finished, depth))
    return [s]
