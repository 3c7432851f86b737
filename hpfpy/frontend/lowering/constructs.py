"""The closed list: what a stretch may hold. Whatever is not here is run by CPython.

Operands are numbers, arrays, tuples, slices and ranges, and the attributes and items of modules, plain
objects, lists and dicts. Calls are of the functions in `frontend.numpy` and `pybuiltins`, and of those of
the user's own whose every statement is on this list. A `for` may walk such a function if it is a generator.
"""

import ast
from collections.abc import Iterable, Iterator

from hpfpy.frontend.symbolic.values import Unsupported
from hpfpy_runtime.rewriting.control import own_nodes, suites

STATEMENTS = (
    *(ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Expr, ast.Pass, ast.Global, ast.Nonlocal),
    *(ast.If, ast.For, ast.While, ast.Break, ast.Continue),
    ast.With,  # Only of an `np.errstate` that raises nothing.
)

LOCAL_STATEMENTS = (ast.FunctionDef, ast.Delete)
"""In a helper, whose variables Python never sees."""

EXPRESSIONS = (
    *(ast.Constant, ast.Name, ast.NamedExpr, ast.Attribute, ast.Subscript, ast.Slice, ast.Call),
    *(ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp),
    *(ast.Tuple, ast.List, ast.Dict, ast.ListComp, ast.DictComp),
    ast.Lambda,  # For as long as Python does not get hold of it.
)

_WORDS = {
    ast.JoinedStr: "formatting text",
    ast.GeneratorExp: "a generator expression",
    ast.Set: "a set",
    ast.SetComp: "a set",
    ast.Yield: "`yield`",
    ast.YieldFrom: "`yield`",
}


def admit(node: ast.stmt | ast.expr, is_local: bool = False) -> None:
    """Raise `Unsupported` unless the node itself is on the list."""
    if not isinstance(node, STATEMENTS + EXPRESSIONS) and not (
        is_local and isinstance(node, LOCAL_STATEMENTS)
    ):
        words = _WORDS.get(type(node)) or f"`{ast.unparse(node).split(maxsplit=1)[0].rstrip(':')}`"
        raise Unsupported(f"{words} is not compiled")


def reports(statement: ast.stmt) -> bool:
    """Whether it is plain to see that the statement is a log line, so that no time goes to lowering it."""
    return isinstance(statement, ast.Expr) and any(
        isinstance(node, ast.JoinedStr) or getattr(node, "id", "") == "print" for node in own_nodes(statement)
    )


def unswitched(*suite: ast.stmt) -> Iterator[ast.stmt]:
    """The statements at any depth, but for those under a test that looks like an option."""
    for statement in suite:
        yield statement
        if not (isinstance(statement, ast.If) and _is_option(statement.test)):
            for place in suites(statement):
                yield from unswitched(*getattr(*place))


def _is_option(test: ast.expr) -> bool:
    match test:
        case ast.BoolOp(values=parts):
            return any(map(_is_option, parts))
        case ast.UnaryOp(ast.Not(), inner):
            return _is_option(inner)
    return not isinstance(test, ast.Compare) or isinstance(test.ops[0], ast.Is | ast.IsNot)


def grown(statements: Iterable[ast.AST]) -> Iterator[str]:
    """The names of the lists that the statements plainly append to."""
    for statement in statements:
        match statement:
            case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), "append"))):
                yield name
